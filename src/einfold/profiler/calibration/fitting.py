"""Fits the cost model's constants to timings, and judges a set of rates by the designs that it would pick."""

from collections.abc import Sequence
from concurrent.futures import Executor
from itertools import repeat
from math import exp, log, nan
from typing import NamedTuple

import numpy as np

from einfold.core.array_types import Floats
from einfold.core.problem import Problem
from einfold.engines.cuda.decide.calibration_file import CONSTANTS, with_constants
from einfold.engines.cuda.decide.choice import Choice
from einfold.engines.cuda.decide.planner import route_for
from einfold.engines.cuda.gpu import Gpu

from .timings import Sample

FEWEST_PROBLEMS = 12
_HELD_OUT_EVERY = 3
# The unknowns are the logarithms of the constants' ratios to their first values. Errors are of logarithms too.
_FURTHEST = log(8)
_PENALTY = 0.1  # the error of one design that weighs as much as a change of 1 in an unknown
_SHARED_WEIGHT = 0.3  # of the error that all of a problem's designs share, which changes no choice
_OUTLIER = 0.1  # larger errors count in proportion, not by their squares
_STEP = 0.05  # for derivatives. The model has kinks, which a tiny step would not see past.
_MOST_EVALUATIONS, _TOLERANCE = 10, 0.01


class Score(NamedTuple):
    """Regret is the time of the design with the least estimate, over that of the fastest one that was timed."""

    regret: float  # the geometric mean
    worst_regret: float
    error: float  # the median ratio of an estimate and its time, the larger over the smaller


def split(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Those to fit to, and those that are held out to judge the fit."""
    if len(samples) < FEWEST_PROBLEMS:
        raise ValueError(f"A fit needs the times of {FEWEST_PROBLEMS} problems, and there are only {len(samples)}.")
    training = list(samples)
    del training[::_HELD_OUT_EVERY]
    return training, list(samples[::_HELD_OUT_EVERY])


def score(samples: Sequence[Sample], gpu: Gpu, workers: Executor) -> Score:
    regrets, errors = [], []
    for sample, [estimates] in zip(samples, _log_estimates(samples, [gpu], workers), strict=True):
        times = _log_times(sample)
        regrets.append(times[np.nan_to_num(estimates, nan=np.inf).argmin()] - times.min())
        errors += [abs(error) for error in estimates - times if not np.isnan(error)]
    if not errors:
        raise ValueError(f"None of the timed designs is one that this einfold has for an {gpu.name}.")
    return Score(exp(np.mean(regrets)), exp(max(regrets)), exp(np.median(errors)))


def fit(samples: Sequence[Sample], start: Gpu, workers: Executor, names: Sequence[str] = CONSTANTS) -> Gpu:
    """By robust least squares, with a penalty that keeps each constant near its start unless the times object."""
    from scipy.optimize import least_squares

    def gpu_at(point: Floats) -> Gpu:
        pairs = zip(names, point.clip(-_FURTHEST, _FURTHEST), strict=True)
        return with_constants(start, {name: getattr(start.rates, name) * exp(each) for name, each in pairs})

    # Other rates may lay a tile out otherwise, so that a timed design is gone. It then keeps its first error.
    times = [_log_times(sample) for sample in samples]
    first_estimates = _log_estimates(samples, [start], workers)
    first_errors = [np.nan_to_num(first[0] - own) for first, own in zip(first_estimates, times, strict=True)]

    def residuals(point: Floats) -> Floats:
        found = zip(_log_estimates(samples, [gpu_at(point)], workers), times, first_errors, strict=True)
        errors = (np.where(np.isnan(estimates[0]), first, estimates[0] - own) for estimates, own, first in found)
        return np.concatenate([*map(_weighted, errors), _PENALTY * point])

    def jacobian(point: Floats) -> Floats:
        identity = np.eye(len(names))
        found = _log_estimates(samples, [gpu_at(each) for each in (point, *(point + _STEP * identity))], workers)
        # No time grows faster than in proportion to a constant, except at a jump.
        slopes = (np.nan_to_num((estimates[1:] - estimates[0]).T / _STEP).clip(-1, 1) for estimates in found)
        return np.concatenate([*map(_weighted, slopes), _PENALTY * identity])

    options = {"loss": "soft_l1", "f_scale": _OUTLIER, "ftol": _TOLERANCE, "max_nfev": _MOST_EVALUATIONS}
    best = least_squares(residuals, np.zeros(len(names)), jacobian, **options).x
    rates, moved = gpu_at(best).rates, (name for name, each in zip(names, best, strict=True) if abs(each) > 1e-3)
    return with_constants(start, {name: float(f"{getattr(rates, name):.4g}") for name in moved})


def _weighted(errors: Floats) -> Floats:
    """A row for each of one problem's designs."""
    weighted: Floats = errors - (1 - _SHARED_WEIGHT) * errors.mean(axis=0)
    return weighted


def _log_times(sample: Sample) -> Floats:
    return np.array([log(seconds) for seconds in sample.seconds.values()])


def _log_estimates(samples: Sequence[Sample], gpus: Sequence[Gpu], workers: Executor) -> list[Floats]:
    """For each sample, a row for each GPU and a column for each design. NaN is for a design that the GPU lacks."""
    problems, choices = [each.case.problem.fused() for each in samples], [[*each.seconds] for each in samples]
    return [np.log(each) for each in workers.map(_estimates, problems, choices, repeat(gpus))]


def _estimates(problem: Problem, choices: Sequence[Choice], gpus: Sequence[Gpu]) -> list[list[float]]:
    return [[route.seconds if (route := route_for(problem, gpu, each)) else nan for each in choices] for gpu in gpus]
