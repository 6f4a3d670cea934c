"""Classes of problems that get the same decision, so that new extents need none.

A class keeps a problem's types, its modes and how they follow each other in memory. It rounds long extents and
strides into buckets. The decision is made for a representative that is built from the class alone, so it does not
depend on which problem came first.
"""

from itertools import repeat
from math import gcd
from operator import mul
from typing import Any, NamedTuple

from einfold.core.dtypes import float64
from einfold.core.problem import Mode, Problem, size
from einfold.engines.cuda.gpu import VECTOR_BYTES, Gpu


class Grain(NamedTuple):
    """How finely the classes tell problems apart."""

    seconds: float  # it serves those whose floor is below this
    exact_to: int  # extents up to this one are kept as they are
    bits: int  # the tops of the longer ones' buckets have so many significant bits
    alignment: int  # in bytes: the alignment of strides is kept up to this


# Where little time is at stake, a near miss costs little. Beyond the last, a search takes less than a few runs.
GRAINS = (
    Grain(2e-6, 10, 1, 1),
    Grain(30e-6, 24, 2, 1),
    Grain(150e-6, 128, 2, VECTOR_BYTES),
    Grain(1e-3, 128, 4, VECTOR_BYTES),
)
# TMA takes only whole vectors, which decides much for the types that it loads as they are.
_GRAINS_FOR_TMA = tuple(grain._replace(alignment=max(grain.alignment, VECTOR_BYTES)) for grain in GRAINS)
# With block scales there are few tiles, and which is best turns on how they fill the first wave.
_GRAINS_FOR_SCALES = (Grain(1e-3, 16, 3, VECTOR_BYTES),)


class After(NamedTuple):
    """In place of a stride: the mode carries on where the one at this place ends."""

    place: int


class ProblemClass(NamedTuple):
    counts: tuple[int, int, int]  # of the modes in M, N and K. The rest are L's.
    extents: tuple[int, ...]
    strides: tuple[tuple[int | After, ...], ...]  # for each of ROLES that has any
    types: tuple[Any, ...]  # the Problem's other fields

    def representative(self) -> Problem:
        def stride(strides: tuple[int | After, ...], place: int) -> int:
            if isinstance(each := strides[place] if strides else 0, After):
                return stride(strides, each.place) * self.extents[each.place]
            return each

        modes = [
            Mode(str(place), extent, *(stride(strides, place) for strides in self.strides))
            for place, extent in enumerate(self.extents)
        ]
        m, n, k, l = [tuple(modes.pop(0) for _ in range(count)) for count in self.counts] + [tuple(modes)]
        return Problem(m, n, k, l, *self.types)


_WIDE_BUCKET = 32
_JOINED_LINES = 4  # TMA is up to speed if so many lines of one vector can be joined
_AFTER = [After(place) for place in range(128)]
_AS_THEY_ARE = {0: 0, 1: 1, -1: -1}


def class_of(problem: Problem, gpu: Gpu) -> ProblemClass | None:
    """For a fused problem. None if it is worth a decision of its own, or has nothing to do."""
    modes = problem.m + problem.n + problem.k + problem.l
    if not (grain := _grain(problem, gpu)) or not 0 < len(modes) <= len(_AFTER):
        return None
    _, extents, *all_strides = zip(*modes, strict=True)
    elements = problem.a, problem.b, problem.c, problem.d, problem.scale_a, problem.scale_b
    multiples = [1] * len(modes)  # the power of two up to which an extent has a say in the alignment of a stride
    kept: list[tuple[Any, ...]] = []
    lengths = [extent * (extent > 1) for extent in extents] if problem.grouping else extents  # no mode follows itself
    for element, strides in zip(elements, all_strides, strict=True):
        if not element:
            kept.append(())
            continue
        if (aligned := grain.alignment // element.dtype.size or 1) > 1:
            for place, stride in enumerate(strides):
                if stride % aligned:
                    multiples[place] = max(multiples[place], aligned // gcd(stride, aligned))
                elif stride == aligned and element.dtype.size <= 2:
                    multiples[place] = max(multiples[place], _JOINED_LINES)
        ends = dict(zip(map(mul, strides, lengths), _AFTER, strict=False)) | _AS_THEY_ARE
        if None in (found := tuple(map(ends.get, strides))):  # the tensor has gaps
            found = tuple([ends[each] if each in ends else _bucket(each, aligned, grain) for each in strides])
        kept.append(found)
    rounded = tuple(map(_bucket, extents, multiples, repeat(grain)))
    types: tuple[Any, ...] = (
        *elements[:4],
        problem.accumulator,
        problem.scalar,
        *elements[4:],
        problem.activation,
        problem.tf32,
    )
    if problem.grouping or problem.blocks:
        types += _relabelled(problem, {mode.label: str(place) for place, mode in enumerate(modes)})
    return ProblemClass((len(problem.m), len(problem.n), len(problem.k)), rounded, tuple(kept), types)


def _relabelled(problem: Problem, labels: dict[str, str]) -> tuple[Any, ...]:
    """The grouping and the blocks, as the representative has them."""
    if grouping := problem.grouping:
        grouping = grouping._replace(label=labels[grouping.label], by=labels[grouping.by], source_rows=0)
    return grouping, tuple([block._replace(label=labels[block.label]) for block in problem.blocks])


def _grain(problem: Problem, gpu: Gpu) -> Grain | None:
    if problem.grouping:  # its runs are unknown, so a finer class could decide no better
        return _GRAINS_FOR_TMA[2] if size(problem.k) else None
    m, n, k, l = size(problem.m), size(problem.n), size(problem.k), size(problem.l)
    rates, dtype = gpu.rates, problem.a.dtype
    moving = l * ((m + n) * k + m * n) * dtype.size / rates.bandwidth
    floor = max(moving, 2 * dtype.parts**2 * m * n * k * l / rates.peak_for_width(dtype.part_size))
    grains: tuple[Grain, ...] = GRAINS
    if problem.term_scales:
        grains = _GRAINS_FOR_SCALES
    elif dtype.size <= 2 or problem.tf32:
        # Where boxes span several modes of both M and N, the best tiling depends on how the extents divide.
        grains = _GRAINS_FOR_TMA[:2] if len(problem.m) > 1 and len(problem.n) > 1 else _GRAINS_FOR_TMA
    elif dtype == float64:  # it has many tiles, and the one that pads least changes within a bucket
        grains = GRAINS[:3]
    for grain in grains:
        if 0 < floor < grain.seconds:
            return grain
    return None


def _bucket(number: int, multiple: int, grain: Grain) -> int:
    """A number inside the bucket. The top would fill every tile and vector, which few of the others do.

    If alignment is no matter, it is odd and above the middle: what suits a longer problem suits a shorter one better
    than the reverse. Otherwise the top is a class of its own. The rest go to just under the middle of a wide bucket,
    and keep their common divisor with `multiple`, a power of two.
    """
    if number < 0:
        return -_bucket(-number, multiple, grain)
    if number <= grain.exact_to:
        return number
    step = 1 << (number - 1).bit_length() - grain.bits
    top = -(-number // step) * step
    if grain.alignment == 1:
        return top - step // 4 - 1
    divisor = gcd(number, multiple)
    if divisor >= step or number == top:
        return number
    return (top - step // 2 if step >= _WIDE_BUCKET else top) - divisor
