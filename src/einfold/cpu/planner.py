"""Chooses how the CPU runs a Problem: through BLAS or NumPy's loops, in place or in blocks of bounded size."""

from dataclasses import dataclass, replace
from math import prod
from typing import Literal

from ..dtypes import DType, float64, is_inexact
from ..problem import EPILOGUE_INPUTS, ROLES, Mode, Modes, Problem, Role, size

# The most that one panel takes. Panels are the engine's own, as caches are, and are not part of the workspace.
MATMUL_PANEL_BYTES = 4 << 20
LOOPS_PANEL_BYTES = 512 << 10
LEAST_PANEL_BYTES = 16 << 10
PANELS_ALIVE = 6  # A, B, a partial sum, the running sum, and two terms of the epilogue


@dataclass(frozen=True)
class Schedule:
    """The route, and the block of each mode that is worked on at once. The problem's modes are outermost first."""

    problem: Problem
    route: Literal["matmul", "loops"]
    copied: tuple[Role, ...]  # the tensors that pass through a panel
    blocks: tuple[int, ...]  # along `modes`
    workspace_size: int = 0

    @property
    def modes(self) -> Modes:
        return _all_modes(self.problem)

    @property
    def multiplied_in(self) -> DType:
        """Matrices of narrow integers borrow BLAS: a panel has too few terms for their sum to be rounded in float64."""
        problem = self.problem
        if self.route != "matmul" or _is_blas_type(problem) or not (problem.m and problem.n):
            return problem.accumulator
        return float64 if max(problem.dtype("a").size, problem.dtype("b").size) <= 2 else problem.accumulator

    def describe(self) -> list[str]:
        blas = self.route == "matmul" and is_inexact(self.multiplied_in)
        lines = [f"route {'BLAS' if blas else 'NumPy loops'}"]
        if self.copied:
            blocks = " ".join(f"{mode.label}={block}" for mode, block in zip(self.modes, self.blocks, strict=True))
            lines.append(f"copies {', '.join(self.copied).upper()} through panels, in blocks of {blocks or 1}")
        else:
            lines.append("copies 0")
        return lines


def plan_problem(problem: Problem, *, workspace_limit: int | None = None) -> Schedule:
    problem = problem.fused()
    route: Literal["matmul", "loops"]
    copied: tuple[Role, ...]
    if problem.b and problem.k and size(problem.k):
        problem = _outermost_first(problem)
        route, panel_bytes = "matmul", MATMUL_PANEL_BYTES
        copied = tuple(role for role in ("a", "b", "d") if not _is_matrix(problem, role))
        if not copied:
            return Schedule(problem, route, (), tuple(mode.extent for mode in _all_modes(problem)))
        if "d" not in copied:
            copied += ("d",)
    else:
        # Elementwise work has no use for the groups.
        problem = _outermost_first(replace(problem, m=(), n=(), l=problem.kept))
        route, panel_bytes = "loops", LOOPS_PANEL_BYTES
        copied = (*(role for role in ("a", "b") if _is_converted(problem, role)), "d")
    if workspace_limit is not None:
        panel_bytes = max(LEAST_PANEL_BYTES, min(panel_bytes, workspace_limit // PANELS_ALIVE))
    schedule = Schedule(problem, route, copied, ())
    capacity = panel_bytes // max(problem.scalar.size, schedule.multiplied_in.size)
    return replace(schedule, blocks=_blocks(problem, copied, capacity))


def axes_of(problem: Problem, role: Role) -> list[int]:
    """Where a tensor's modes are in `Schedule.modes`: A has L, M, K; B has L, N, K; the others have L, M, N."""
    lacks = {"a": "n", "b": "m"}.get(role, "k")
    return [axis for axis, group in enumerate(_groups(problem)) if group != lacks]


def _all_modes(problem: Problem) -> Modes:
    return problem.l + problem.m + problem.n + problem.k


def _groups(problem: Problem) -> str:
    return "l" * len(problem.l) + "m" * len(problem.m) + "n" * len(problem.n) + "k" * len(problem.k)


def _outermost_first(problem: Problem) -> Problem:
    """Order each group as it lies in the largest tensor that has it, so that the longest copies run in order."""

    def ordered(modes: Modes, *roles: Role) -> Modes:
        largest = max(roles, key=problem.bytes_of)
        return tuple(sorted(modes, key=lambda mode: -abs(mode.stride(largest))))

    return replace(
        problem,
        m=ordered(problem.m, "a", "d"),
        n=ordered(problem.n, "b", "d"),
        k=ordered(problem.k, "a", "b"),
        l=ordered(problem.l, "d", "a", "b"),
    )


def _is_blas_type(problem: Problem) -> bool:
    return is_inexact(problem.accumulator)


def _is_converted(problem: Problem, role: Role) -> bool:
    element = problem.element(role)
    return element is not None and (element.dtype != problem.accumulator or element.conjugate)


def _has_epilogue(problem: Problem) -> bool:
    """Whether there is more to do to the sum than BLAS's own scaling."""
    has_inputs = any(map(problem.element, EPILOGUE_INPUTS))
    return has_inputs or problem.activation is not None or problem.scalar != problem.accumulator


def _is_matrix(problem: Problem, role: Role) -> bool:
    """Whether BLAS can use the tensor where it lies."""
    if not _is_blas_type(problem) or _is_converted(problem, role):
        return False
    if role == "d" and _has_epilogue(problem):
        return False
    rows, columns = {"a": (problem.m, problem.k), "b": (problem.n, problem.k), "d": (problem.m, problem.n)}[role]
    if len(rows) > 1 or len(columns) > 1:
        return False
    modes = sorted(rows + columns, key=lambda mode: mode.stride(role))
    if len(modes) < 2:
        return all(mode.stride(role) > 0 for mode in modes)
    inner, outer = modes
    return inner.stride(role) == 1 and outer.stride(role) >= inner.extent


def _least_stride(mode: Mode) -> float:
    return min((abs(mode.stride(role)) for role in ROLES if mode.stride(role)), default=float("inf"))


def _blocks(problem: Problem, copied: tuple[Role, ...], capacity: int) -> tuple[int, ...]:
    """Halve modes until every panel fits: the batch first, then the longest group, at its widest reach in memory."""
    modes, groups = _all_modes(problem), _groups(problem)
    blocks = [max(mode.extent, 1) for mode in modes]
    panels = [axes_of(problem, role) for role in copied]

    def volume(axes: list[int]) -> int:
        return prod(blocks[axis] for axis in axes)

    def priority(axis: int) -> tuple[bool, int, float]:
        group = [other for other in range(len(modes)) if groups[other] == groups[axis]]
        is_batch = groups[axis] == "l" and bool(problem.b)
        return is_batch, volume(group) if problem.b else 0, blocks[axis] * _least_stride(modes[axis])

    while volume(largest := max(panels, key=volume)) > capacity:
        axis = max((axis for axis in largest if blocks[axis] > 1), key=priority)
        blocks[axis] = -(-blocks[axis] // 2)
    return tuple(blocks)
