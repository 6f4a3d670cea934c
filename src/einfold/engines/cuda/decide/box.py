"""Routes through the box kernel, stream_box.cuh, which takes permutes and short sums.

A box is a tile over all the modes, which one block copies to shared memory, works out, and copies back.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import inf

from einfold.core.config import Config
from einfold.core.forks import cached_property
from einfold.core.problem import Problem, Role, size
from einfold.engines.cuda import limits
from einfold.engines.cuda.gpu import VECTOR_BYTES, WARP, Gpu, term_instructions

from .box_copies import Copy
from .box_digits import count
from .box_shape import Shape, evened, tensors_of
from .box_threads import Pattern, staging_for
from .choice import Choice

# In bytes. Six usual boxes fit a multiprocessor, and keep it busier than three large ones do.
_SMALLEST_BOX, _USUAL_BOX, _LARGE_BOX = 2 * 1024, 36 * 1024, 68 * 1024
_MANY_VECTORS = 4096  # a box with more has narrow ones, and needs twice the threads
_THREADS, _ROUNDS = (128, 256), (1, 2, 4)
_MOST_OF_A_KIND = 4  # of a box's neighbours
_FEW_TERMS = 2**14  # for one multiprocessor, which would work them out twice over in less than a microsecond


class BoxRoute:
    workspace_size = 0

    def __init__(
        self, problem: Problem, swapped: bool, gpu: Gpu, shape: Shape, threads: int, rounds: int, stock: bool
    ) -> None:
        """The problem has A and B exchanged if `swapped`."""
        self.problem, self.swapped, self.gpu, self.shape = problem, swapped, gpu, shape
        self.threads, self.rounds, self.stock = threads, rounds, stock
        self.staging = staging_for(Pattern.of(problem, shape, threads, stock))
        self.boxed_axes = _boxed_axes(shape)

    @property
    def choice(self) -> Choice:
        tile = self.shape.tiles[: len(self.problem.kept)]
        return Choice("box", tile, threads=self.threads, rounds=self.rounds, stock=self.stock)

    @property
    def copies(self) -> Mapping[Role, Copy]:
        return self.staging.copies

    def fitted_to(self, problem: Problem) -> "BoxRoute | None":
        """The same box, cut to the extents of another problem of the class."""
        if not _suits(problem):
            return None
        problem, swapped = _oriented(problem)
        tiles, m, n = self.shape.tiles[: len(problem.kept)], len(self.problem.m), len(self.problem.n)
        if swapped != self.swapped:
            tiles = tiles[m : m + n] + tiles[:m] + tiles[m + n :]
        tensors, extents = tensors_of(problem)
        tiles = tuple([evened(tensors, axis, extents[axis], tile) for axis, tile in enumerate(tiles)])
        shape = Shape(tensors, extents, tiles + extents[len(tiles) :])
        return _fitting(problem, swapped, self.gpu, shape, self.threads, self.rounds, self.stock)

    @cached_property
    def seconds(self) -> float:
        shape, staging, (rows, columns) = self.shape, self.staging, self.staging.products.block
        copy_steps, wavefronts, narrowest = 0, float(staging.wavefronts), VECTOR_BYTES
        for (role, copy), (moved, _, vector, unfinished) in zip(staging.copies.items(), shape.shares, strict=True):
            if unfinished is not None:  # the others are loaded only once
                copy_steps, wavefronts = copy_steps + count(copy.steps), wavefronts + moved / 128
                narrowest = narrowest if role == "d" else min(narrowest, vector)
        rates, warps = self.gpu.rates, self.threads // WARP
        per_step: float = 20 + 2 * sum(map(staging.products.accesses, staging.copies))
        per_step += rows * columns * (3 + staging.products.terms * term_instructions(self.problem, rates))
        per_warp = 100 + 16 * len(self.boxed_axes) + 8 * copy_steps
        instructions = staging.products.warp_steps * per_step + warps * per_warp
        terms = staging.products.terms * staging.products.warp_steps / warps
        waiting = rates.box_start_seconds + terms * rates.per_box_term / rates.clock  # for the first box
        return waiting + self.gpu.streaming_seconds(shape.traffic(), narrowest, shape.boxes, instructions, wavefronts)


def lower_bound(problem: Problem, gpu: Gpu) -> float:
    """Seconds that no box can beat: the bytes are moved once, and every thread has the largest block of results."""
    if not _suits(problem):
        return inf
    terms = size(problem.k)
    reads = terms / 2 if problem.b else terms  # from shared memory, for each result
    instructions = 6 + 2 * reads + terms * term_instructions(problem, gpu.rates)
    narrowest = min(problem.a.dtype.size, (problem.b or problem.a).dtype.size)
    wavefronts = reads * max(narrowest // 4, 1) + 1
    warps = size(problem.kept) / (WARP * gpu.multiprocessors)
    work = warps * instructions, warps * wavefronts
    return gpu.rates.box_start_seconds + gpu.streaming_seconds(problem.bytes, VECTOR_BYTES, gpu.multiprocessors, *work)


def best_route(problem: Problem, gpu: Gpu, config: Config, limit: float) -> BoxRoute | None:
    if not _suits(problem):
        return None
    problem, swapped = _oriented(problem)
    stock = size(problem.kept + problem.k) <= _FEW_TERMS * gpu.multiprocessors
    for shape in _shapes(problem, gpu):
        if route := _fitting(problem, swapped, gpu, shape, _threads(shape), _rounds(shape, gpu), stock):
            return route
    return None


def route_for(problem: Problem, gpu: Gpu, choice: Choice) -> BoxRoute | None:
    problem, swapped = _oriented(problem)
    shape = _shape_for(problem, choice) if _suits(problem) else None
    if not (shape and choice.threads in _THREADS and choice.rounds in _ROUNDS):
        return None
    return _fitting(problem, swapped, gpu, shape, choice.threads, choice.rounds, choice.stock)


def neighbours(problem: Problem, gpu: Gpu, choice: Choice) -> Iterator[Choice]:
    """The other launches of the box, and the boxes with a mode halved, or doubled, or one of each."""
    choice = replace(choice, stock=False)
    yield from (replace(choice, threads=threads, rounds=rounds) for threads in _THREADS for rounds in _ROUNDS)
    shape = _shape_for(_oriented(problem)[0], choice)
    assert shape is not None
    smaller = shape.halvings(len(choice.tile))
    traded = sorted((other for each in smaller for other in each.doublings()), key=Shape.traffic)
    for other in *smaller[:_MOST_OF_A_KIND], *shape.doublings(), *traded[: 2 * _MOST_OF_A_KIND]:
        yield replace(choice, tile=other.tiles[: len(choice.tile)], threads=_threads(other))


def _fitting(
    problem: Problem, swapped: bool, gpu: Gpu, shape: Shape, threads: int, rounds: int, stock: bool
) -> BoxRoute | None:
    """None if the box is too large for shared memory, or for the tables of the kernel's parameters."""
    if shape.bytes > gpu.shared_memory or shape.boxes > limits.MAX_INDEX:
        return None
    route = BoxRoute(problem, swapped, gpu, shape, threads, rounds, stock)
    has_room = route.staging.fits_tables and route.staging.shared_bytes <= gpu.shared_memory
    return route if has_room and len(route.boxed_axes) <= limits.MAX_BOXED_MODES else None


def _boxed_axes(shape: Shape) -> list[int]:
    """Those with several boxes. Boxes that run at once should be neighbours in every large tensor, above all in D.

    The modes that a large tensor lacks thus come first, and L2 still has what is read again.
    """
    tiles = shape.tiles
    axes = [axis for axis, extent in enumerate(shape.extents) if tiles[axis] < extent]
    if len(axes) < 2:
        return axes
    largest = max([tensor.bytes for tensor in shape.tensors])
    large = [(each.strides, 0.4 if each.role == "d" else 1) for each in shape.tensors if 8 * each.bytes >= largest]
    return sorted(axes, key=lambda axis: tiles[axis] * min([abs(strides[axis]) * weight for strides, weight in large]))


def _suits(problem: Problem) -> bool:
    return 0 < size(problem.k) <= limits.MAX_TERMS and all(mode.extent <= limits.MAX_INDEX for mode in problem.kept)


def _oriented(problem: Problem) -> tuple[Problem, bool]:
    swap = size(problem.n) > size(problem.m)
    return problem.swapped() if swap else problem, swap


def _shape_for(problem: Problem, choice: Choice) -> Shape | None:
    (tensors, extents), kept = tensors_of(problem), len(problem.kept)
    is_inside = all(0 < tile <= extent for tile, extent in zip(choice.tile, extents, strict=False))
    return Shape(tensors, extents, choice.tile + extents[kept:]) if is_inside and len(choice.tile) == kept else None


def _threads(shape: Shape) -> int:
    return 256 if shape.bytes > _USUAL_BOX or shape.vectors > _MANY_VECTORS else 128


def _rounds(shape: Shape, gpu: Gpu) -> int:
    """A second box repays a block's setting up. Any more, and the blocks drift apart in memory, which slows DRAM."""
    return 2 if shape.boxes > 24 * gpu.multiprocessors and shape.vectors <= _MANY_VECTORS else 1


def _shapes(problem: Problem, gpu: Gpu) -> Iterator[Shape]:
    """The best shape, then ever smaller ones in case its tables are too long."""
    most = max(problem.bytes // (2 * gpu.multiprocessors), _SMALLEST_BOX)
    *smaller, usual = Shape.single(problem).growth(min(most, _USUAL_BOX))
    if most > _USUAL_BOX:
        *_, large = usual.growth(min(most, _LARGE_BOX, gpu.shared_memory // 3))
        if large.traffic() < 0.95 * usual.traffic():
            yield large
    yield usual
    yield from reversed(smaller)
