"""The tiled kernel's epilogue: how it meets C and the scales, what it stages, and its parameters."""

from dataclasses import dataclass
from typing import Any, Literal

from ...dtypes import DType
from ...layout.nested import column_major
from ...problem import EPILOGUE_INPUTS, ROLES, Problem
from ...rounding import ceil_div, round_up
from . import params
from .params import divisor
from .shared_memory import BARRIER_PAIR_BYTES, OFFSET_BYTES, SharedMemory
from .tiling import WORD_BYTES, Tiling
from .traffic import Store


@dataclass(frozen=True)
class Epilogue:
    """See `Inputs` in epilogue.cuh. Its tables are those of D, then the inputs' tables or vectors."""

    inputs: Literal["none", "vectors", "matrices"]
    staged_size: int
    bytes_per_position: int  # of tables, for each row and each column

    @classmethod
    def of(cls, problem: Problem, sum_type: DType) -> "Epilogue":
        roles = [role for role in EPILOGUE_INPUTS if problem.element(role)]
        if not roles:
            return cls("none", problem.d.dtype.size, OFFSET_BYTES)
        if any(all(any(mode.stride(role) for mode in modes) for modes in (problem.m, problem.n)) for role in roles):
            return cls("matrices", sum_type.size, OFFSET_BYTES * (1 + len(roles)))
        return cls("vectors", problem.d.dtype.size, OFFSET_BYTES + 2 * problem.scalar.size)

    def table_bytes(self, rows: int, columns: int) -> int:
        return round_up(BARRIER_PAIR_BYTES + (rows + columns) * self.bytes_per_position, WORD_BYTES)

    def encode(
        self, problem: Problem, m: Tiling, n: Tiling, store: Store, shared: SharedMemory, threads: int, slice_bytes: int
    ) -> Any:
        word = min(store.word, 8, WORD_BYTES // max(self.staged_size, problem.d.dtype.size))
        line = shared.chunk_columns if store.lines_are_rows else m.size
        run_words = min(store.run_positions or line, line) // word
        while run_words > threads:
            run_words = ceil_div(run_words, 2)
        # A short run that carries on in the next line goes down a few lines, and the other threads take other runs.
        runs = max(min(line // word // run_words, threads // (8 * run_words)), 1)
        lines = threads // (run_words * runs)
        tables_at = shared.tables_at + BARRIER_PAIR_BYTES
        return params.EpilogueParams(
            chunks=params.RingPlace(shared.chunks, shared.chunk_bytes, shared.chunks_at, shared.chunk_barriers_at),
            vectors=params.RingPlace(1, 0, tables_at + (m.size + n.size) * OFFSET_BYTES, shared.tables_at),
            varies_with_row=sum(any(mode.stride(role) for mode in problem.m) << bit for bit, role in enumerate(ROLES)),
            tables_at=tables_at,
            word_elements=word,
            run_words=divisor(run_words),
            lines_at_once=divisor(lines if runs == 1 else 1 << lines.bit_length() - 1),
            runs_at_once=runs,
            slice_stride=slice_bytes,
            row_digits=_row_digits(m, store.staged_rows),
        )


def _row_digits(rows: Tiling, staged: Tiling) -> tuple[Any, ...]:
    """The layout that takes a row of the tile to its place among the staged rows."""
    weights = dict(zip(staged.axes, column_major(axis.tile for axis in staged.axes), strict=False))
    digits = [(axis.tile, weights[axis]) for axis in rows.axes if axis.tile > 1] if staged.axes != rows.axes else []
    digits += [(1, 0)] * (params.MAX_ROW_DIGITS - len(digits))
    return tuple(params.RowDigit(divisor(count), weight) for count, weight in digits)
