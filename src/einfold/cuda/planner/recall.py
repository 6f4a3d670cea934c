"""Schedules from the tuning file. What is wrong with the file is a warning, and costs only the tuning."""

import warnings
from dataclasses import replace
from math import inf

from ...problem import Problem
from .. import tuning_file
from ..gpu import Gpu
from ..launch import Schedule
from ..tuning_file import Key
from .following import follow


def tuned_schedule(problem: Problem, gpu: Gpu, workspace_limit: int | None) -> Schedule | None:
    """One that was tuned under this very limit, or else one that was tuned under none and keeps to it."""
    path = tuning_file.location()
    try:
        entries = tuning_file.read(path)
    except ValueError as error:
        warnings.warn(f"{error} Calls are planned without it.", RuntimeWarning, stacklevel=1)
        return None
    if not entries:
        return None
    problem = problem.fused()
    for limit in dict.fromkeys((workspace_limit, None)):
        key = Key.of(gpu, problem, limit)
        if not (entry := entries.get(key)):
            continue
        if not (route := follow(problem, gpu, entry.choice, inf if limit is None else limit)):
            complaint = f"The tuning file {path} chooses {entry.choice} for [{key.problem}], which cannot be followed."
            warnings.warn(f"{complaint} Tune it again.", RuntimeWarning, stacklevel=1)
        elif workspace_limit is None or route.schedule.workspace_size <= workspace_limit:
            note = f"tuned: {entry.seconds * 1e6:.1f} us, and {entry.untuned_seconds * 1e6:.1f} us untuned"
            return replace(route.schedule, summary=(*route.schedule.summary, note), is_tuned=True)
    return None
