"""How a group of modes is cut into tiles, and what a tile looks like in memory."""

from collections.abc import Iterable, Mapping
from math import ceil, gcd, inf
from typing import NamedTuple

from einfold.core.problem import Mode, Modes, Problem, Role, by_stride, size
from einfold.core.rounding import ceil_div
from einfold.engines.cuda.decide.choice import Axes
from einfold.engines.cuda.gpu import VECTOR_BYTES


class Axis(NamedTuple):
    """Modes counted through as one index, the first fastest, and cut into tiles. Only its last tile is ragged."""

    modes: Modes
    tile: int

    @property
    def extent(self) -> int:
        return size(self.modes)

    @property
    def tiles(self) -> int:
        return ceil_div(self.extent, self.tile)


class Coverage(NamedTuple):
    """How much of a mode one tile covers, and how many tiles later the next part of it comes."""

    covered: float
    extent: int
    lag: int


class Tiling:
    """A tile is a box over the axes, padded to `size` positions."""

    __slots__ = "_coverage", "axes", "changing_modes", "filled", "size", "tiles", "used"

    def __init__(self, axes: tuple[Axis, ...], positions: int) -> None:
        tiles = filled = elements = 1
        mode_count = 0
        for modes, tile in axes:
            extent = size(modes)
            tiles, filled, elements = tiles * -(-extent // tile), filled * tile, elements * extent
            mode_count += len(modes)
        self.axes, self.size, self.tiles, self.filled = axes, positions, tiles, filled
        self.used = elements / tiles  # the positions of an average tile that exist
        self.changing_modes = mode_count if tiles > 1 else 0  # that a thread counts through, for each new tile
        self._coverage: dict[tuple[Role, int], dict[int, Coverage]] = {}

    @classmethod
    def of(cls, size: int, *axes: tuple[Iterable[Mode], int]) -> "Tiling":
        return cls(tuple([Axis(whole, tile) for modes, tile in axes if (whole := tuple(modes))]), size)

    @classmethod
    def along(cls, mode: Mode, size: int, group: Modes, problem: Problem) -> "Tiling":
        """Of one mode of the group. A ragged one comes last, and any other first."""
        others, own = _axes_of_one(without(group, (mode,)), problem), (Axis((mode,), size),)
        return cls(others + own if problem.grouping and mode.label == problem.grouping.label else own + others, size)

    @classmethod
    def of_batch(cls, problem: Problem) -> "Tiling":
        if problem.grouping or problem.blocks:
            by = problem.grouping and problem.grouping.by
            last = tuple([mode for mode in problem.l if mode.label == by])
            return cls(_axes_of_one(without(problem.l, last), problem) + _axes_of_one(last, problem), 1)
        return cls((Axis(by_stride(problem.l, "d"), 1),), 1) if problem.l else _NO_BATCH

    @classmethod
    def among(cls, group: Modes, axes: Axes, size: int) -> "Tiling":
        """The inverse of `axes_among`."""
        if len(group) == 1:  # as most are, and every call with new extents comes here
            return cls((Axis(group, axes[0][0]),), size)
        return cls(tuple([Axis(tuple([group[place] for place in axis[1:]]), axis[0]) for axis in axes]), size)

    @property
    def cut_axes(self) -> tuple[Axis, ...]:
        """Those that a tile has more than one position of."""
        return tuple([axis for axis in self.axes if axis.tile > 1])

    def axes_among(self, group: Modes) -> Axes:
        """As a `Choice` holds them, with no labels."""
        return tuple([(tile, *map(group.index, modes)) for modes, tile in self.axes])

    def in_order_of(self, role: Role) -> "Tiling":
        if len(self.axes) < 2:
            return self
        return Tiling(tuple(sorted(self.axes, key=lambda axis: abs(axis.modes[0].stride(role)) or inf)), self.size)

    def with_modes(self, replacements: Mapping[Mode, Mode]) -> "Tiling":
        return Tiling.of(self.size, *((map(replacements.__getitem__, modes), tile) for modes, tile in self.axes))

    def coverage(self, role: Role, window: int) -> dict[int, Coverage]:
        """By each mode's stride in the tensor, for `window` neighbouring positions."""
        key = role, min(window, self.size)
        if key not in self._coverage:
            found, lag = {}, 1
            for axis in self.axes:
                left: float = min(axis.tile, window)
                window = max(window // axis.tile, 1)
                for mode in axis.modes:
                    if mode.extent == 1:  # only a grouping's modes are kept so, and a run would never get past one
                        continue
                    found[abs(getattr(mode, role))] = Coverage(max(min(left, mode.extent), 1), mode.extent, lag)
                    lag *= ceil(mode.extent / max(left, 1))
                    left /= mode.extent
            self._coverage[key] = found
        return self._coverage[key]

    def run(self, role: Role, window: int, stride: int = 1) -> float:
        """How many of `window` neighbouring positions lie evenly `stride` apart in the tensor."""
        coverage, length = self.coverage(role, window), 1.0
        while along := coverage.get(stride):
            length, stride = length * along.covered, stride * along.extent
            if along.covered < along.extent:
                break
        return length

    def vector_width(self, role: Role, problem: Problem) -> int:
        """The most neighbouring positions that are always one aligned vector of the tensor."""
        element = problem.element(role)
        if not (element and self.axes and self.axes[0].modes[0].stride(role) == 1):
            return 1
        line = contiguous_prefix(self.axes[0].modes, role)
        others = [getattr(mode, role) for mode in problem.kept + problem.k if mode not in line]
        aligned = max(min(element.alignment, VECTOR_BYTES) // element.dtype.size, 1)
        return gcd(aligned, self.axes[0].tile, size(line), *others)

    def __str__(self) -> str:
        axes = ("".join(mode.label for mode in reversed(modes)) + f":{tile}" for modes, tile in self.cut_axes)
        return f"({', '.join(axes)})"


_NO_BATCH = Tiling((), 1)


def _axes_of_one(modes: Modes, problem: Problem) -> tuple[Axis, ...]:
    """A mode that a scale has in blocks needs an axis of its own."""
    blocked = tuple([mode for mode in modes if mode.label in problem.blocked_labels])
    return tuple([Axis(each, 1) for each in (without(modes, blocked), *zip(blocked)) if each])


def contiguous_prefix(modes: Modes, role: Role) -> Modes:
    """The leading modes that the tensor would let fuse."""
    for count in range(1, len(modes)):
        inner = modes[count - 1]
        if getattr(modes[count], role) != getattr(inner, role) * inner.extent:
            return modes[:count]
    return modes


def without(modes: Modes, taken: Modes) -> Modes:
    rest = list(modes)
    for mode in taken:
        rest.remove(mode)
    return tuple(rest)
