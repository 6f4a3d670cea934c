"""The tiled kernel's epilogue: how it meets C and the scales, what it stages, and its parameters."""

from dataclasses import dataclass
from typing import Any, Literal

from ...dtypes import DType
from ...layout.nested import column_major
from ...problem import EPILOGUE_INPUTS, ROLES, Problem
from ...rounding import ceil_div, round_up
from . import params, rates
from .params import divisor
from .shared_memory import BARRIER_PAIR_BYTES, OFFSET_BYTES, SharedMemory
from .tiling import WORD_BYTES, Tiling
from .traffic import Store


@dataclass(frozen=True)
class Epilogue:
    """See `Inputs` in epilogue.cuh. The tables of offsets come first, D's before the inputs', and then any vectors."""

    inputs: Literal["none", "vectors", "staged_c", "matrices"]
    staged_size: int
    tables: int = 1
    affine_bytes: int = 0

    @classmethod
    def of(cls, problem: Problem, sum_type: DType) -> "Epilogue":
        roles = [role for role in EPILOGUE_INPUTS if problem.element(role)]
        sides = problem.m, problem.n
        matrices = [role for role in roles if all(any(mode.stride(role) for mode in modes) for modes in sides)]
        size, affine_bytes = problem.d.dtype.size, 2 * problem.scalar.size * (roles != matrices)
        if not matrices:
            return cls("vectors" if roles else "none", size, 1, affine_bytes)
        if matrices == ["c"] and problem.dtype("c").size == size:
            return cls("staged_c", size, 2, affine_bytes)
        return cls("matrices", sum_type.size, 1 + len(roles))

    @property
    def may_overlay(self) -> bool:
        """A staged C needs the chunks while the stages are still in use."""
        return self.inputs != "staged_c"

    def finishing_cycles(self, elements: float) -> float:
        """How long a storer waits for the matrices, as it finishes so many elements."""
        return elements * self.staged_size / WORD_BYTES * rates.PER_FINISHED_WORD if self.inputs == "matrices" else 0

    def table_bytes(self, rows: int, columns: int) -> int:
        per_position = self.tables * OFFSET_BYTES + self.affine_bytes
        return round_up(BARRIER_PAIR_BYTES + (rows + columns) * per_position, WORD_BYTES)

    def encode(
        self, problem: Problem, m: Tiling, n: Tiling, store: Store, shared: SharedMemory, threads: int, slice_bytes: int
    ) -> Any:
        widest = min(8, WORD_BYTES // max(self.staged_size, problem.d.dtype.size))
        line = shared.chunk_columns if store.lines_are_rows else m.size
        tables_at = shared.tables_at + BARRIER_PAIR_BYTES
        vectors_at = tables_at + (m.size + n.size) * self.tables * OFFSET_BYTES
        encoded = params.EpilogueParams(
            chunks=params.RingPlace(shared.chunks, shared.chunk_bytes, shared.chunks_at, shared.chunk_barriers_at),
            vectors=params.RingPlace(1, 0, vectors_at, shared.tables_at),
            varies_with_row=sum(any(mode.stride(role) for mode in problem.m) << bit for bit, role in enumerate(ROLES)),
            tables_at=tables_at,
            d=_walk(min(store.word, widest), store.run_positions, line, threads),
            slice_stride=slice_bytes,
            row_digits=_row_digits(m, store.staged_rows),
        )
        if self.inputs != "staged_c":
            return encoded
        assert store.fill is not None
        walk = _walk(min(store.fill.word, widest), store.fill.run_positions, line, threads)
        return params.StagedCParams(encoded, walk)


def _walk(word: int, run_positions: int | None, line: int, threads: int) -> Any:
    run_words = ceil_div(min(run_positions or line, line), word)
    while run_words > threads:
        run_words = ceil_div(run_words, 2)
    # A short run that carries on in the next line goes down a few lines, and the other threads take other runs.
    runs = max(min(line // word // run_words, threads // (8 * run_words)), 1)
    lines = threads // (run_words * runs)
    return params.Walk(word, divisor(run_words), divisor(lines if runs == 1 else 1 << lines.bit_length() - 1), runs)


def _row_digits(rows: Tiling, staged: Tiling) -> tuple[Any, ...]:
    """The layout that takes a row of the tile to its place among the staged rows."""
    weights = dict(zip(staged.axes, column_major(axis.tile for axis in staged.axes), strict=False))
    digits = [(axis.tile, weights[axis]) for axis in rows.cut_axes] if staged.axes != rows.axes else []
    digits += [(1, 0)] * (params.MAX_ROW_DIGITS - len(digits))
    return tuple(params.RowDigit(divisor(count), weight) for count, weight in digits)
