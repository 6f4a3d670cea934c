"""The mainloops that sum in vectors with no tiles: the loop nest's two, and a thin product's two. Kahan summation."""

from collections.abc import Sequence
from functools import reduce
from math import inf
from typing import Any

from llvmlite import ir

from einfold.core.dtypes import DType
from einfold.engines.cpu.decide.design import CHAINS, LONGEST_CHAIN, STEPS_PER_COMPENSATION
from einfold.engines.cpu.target import LINE_BYTES, Target

from .code import INT32, Code, Record, Value, Variable, concatenate
from .mainloops import Arguments
from .numbers import broadcast, elements, factors, join, multiply_add, plus, vector_type
from .records import Nest, Places

_AHEAD_BYTES = 2048
_RUNS_AT_ONCE = 4, 1  # more would outrun the processor's prefetching, and crowd one set of its cache


class _Sum:
    """A vector of running totals, of A's terms or of the products of A's and B's."""

    def __init__(self, step: Arguments, dtype: DType, lanes: int, has_b: bool) -> None:
        self._dtype, self._zero = dtype, step.a.code.constant(0, vector_type(dtype, lanes))
        self._panels = [step.a, step.b] if has_b else [step.a]
        self._totals = [Variable(self._zero) for _ in range(dtype.parts if has_b else 1)]

    def add(self, offset: Value, only: Value | None = None) -> None:
        self.add_terms(*(_load(panel + offset, self._zero.type, only) for panel in self._panels))

    def add_terms(self, x: Value, y: Value | None = None) -> None:
        if y is None:
            self._totals[0].value = plus(x, self._totals[0].value, self._dtype)
            return
        for factor, total in zip(factors(y, self._dtype), self._totals, strict=True):
            total.value = multiply_add(x, factor, total.value, self._dtype)

    @property
    def value(self) -> Value:
        return join([total.value for total in self._totals])


def reduce_rows(module: Any, target: Target, dtype: DType, has_b: bool) -> None:
    """Each lane has a row of its own. The panels are [k][row]."""
    (code, step), lanes = Arguments.begin(module), target.lanes(dtype)
    pitch, vector_bytes = step.nest.a_pitch, lanes * dtype.size
    end = step.block.depth * pitch
    for row in code.range(0, step.block.rows * dtype.size, CHAINS * vector_bytes):
        totals = [Variable(code.constant(0, vector_type(dtype, lanes))) for _ in range(CHAINS)]
        for first in code.range(0, end, LONGEST_CHAIN * pitch):
            chains = [_Sum(step, dtype, lanes, has_b) for _ in range(CHAINS)]
            for k in code.range(first, (first + LONGEST_CHAIN * pitch).at_most(end), pitch):
                for chain, each in enumerate(chains):
                    each.add(k + row + chain * vector_bytes)
            for total, each in zip(totals, chains, strict=True):
                total.value = plus(total.value, each.value, dtype)
        for chain, total in enumerate(totals):
            _put(step, row + chain * vector_bytes, total.value, dtype)
    code.leave()


def reduce_terms(module: Any, target: Target, dtype: DType, has_b: bool) -> None:
    """The lanes share the terms of one row. The panels are [row][k]."""
    (code, step), lanes = Arguments.begin(module), target.lanes(dtype)
    pitch, depth, width = step.nest.a_pitch, step.block.depth, CHAINS * lanes
    whole = depth - depth % width
    for row in code.range(0, step.block.rows):
        rest = _Sum(step, dtype, lanes, has_b)
        for k in code.range(whole, depth, lanes):
            rest.add(row * pitch + k * dtype.size, only=first_lanes(depth - k, dtype, lanes))
        totals = Variable(rest.value)
        for first in code.range(0, whole, LONGEST_CHAIN * width):
            chains = [_Sum(step, dtype, lanes, has_b) for _ in range(CHAINS)]
            for k in code.range(first, (first + LONGEST_CHAIN * width).at_most(whole), width):
                for chain, each in enumerate(chains):
                    each.add(row * pitch + (k + chain * lanes) * dtype.size)
            totals.value = reduce(lambda x, y: plus(x, y, dtype), [*(each.value for each in chains), totals.value])
        _put(step, row * dtype.size, _sums_of_lanes([totals.value], dtype, lanes), dtype)
    code.leave()


def dots(module: Any, target: Target, dtype: DType, has_b: bool) -> None:
    """The lanes share the terms of one result, for a few rows and columns at once. B's panel is [batch][column][k]."""
    code, step = Arguments.begin(module)
    nest, block, width = step.nest, step.block, max(target.registers // (CHAINS + 1) // dtype.parts, 1) if has_b else 1
    in_a, in_accumulators = Record(Places, block.in_a).columns, Record(Places, step.places).columns
    for index in code.range(0, block.batch):
        for row in code.range(0, block.rows, CHAINS):
            offsets = ((in_a + 8 * (row + each).at_most(block.rows - 1)).load() for each in range(CHAINS))
            rows = [step.a + index * nest.a_layer + offset for offset in offsets]
            for first in code.range(0, block.columns, width):
                for count in code.switch((block.columns - first).at_most(width), range(1, width + 1)):
                    columns = [step.b + index * nest.b_layer + (first + each) * nest.b_pitch for each in range(count)]
                    results = _dots(step, rows, columns if has_b else [None], dtype, target.lanes(dtype))
                    for each, totals in enumerate(results):
                        column = index * nest.accumulator_layer + (in_accumulators + 8 * (first + each)).load()
                        _put(step, column + row * dtype.size, totals, dtype)
    code.leave()


def _dots(step: Arguments, rows: list[Value], columns: Sequence[Value | None], dtype: DType, lanes: int) -> list[Value]:
    """For each column, a vector of its products with the rows. For None, one of the rows' sums."""
    code, depth, vector = step.a.code, step.block.depth, vector_type(dtype, lanes)
    totals = [Variable(code.constant(0, vector_type(dtype, len(rows)))) for _ in columns]
    whole = depth - depth % lanes

    def add(sums: list[list[_Sum]], k: Value, only: Value | None = None) -> None:
        of_b = [None if column is None else _load(column + k * dtype.size, vector, only) for column in columns]
        for index, row in enumerate(rows):
            of_a = _load(row + k * dtype.size, vector, only)
            for term, of_column in zip(of_b, sums, strict=True):
                of_column[index].add_terms(of_a, term)

    for first in code.range(0, depth, LONGEST_CHAIN * lanes):
        sums = [[_Sum(step, dtype, lanes, has_b=column is not None) for _ in rows] for column in columns]
        end = (first + LONGEST_CHAIN * lanes).at_most(depth)
        for k in code.range(first, end.at_most(whole), lanes):
            add(sums, k)
        with code.when(whole < end):
            # The last vector steps back so as to stay inside a row. Only a row in the panel can be shorter than it.
            k = (depth - lanes).at_least(0)
            add(sums, k, only=first_lanes(depth - k, dtype, lanes) ^ first_lanes(whole - k, dtype, lanes))
        for total, of_column in zip(totals, sums, strict=True):
            total.value = plus(total.value, _sums_of_lanes([each.value for each in of_column], dtype, lanes), dtype)
    return [total.value for total in totals]


def axpys(module: Any, target: Target, dtype: DType, has_b: bool) -> None:
    """A few runs of A at a time are read from end to end, scaled by B's terms and added to a column of the result.

    B's panel is [batch][column][k].
    """
    code, step = Arguments.begin(module)
    nest, block, columns = step.nest, step.block, Record(Places, step.places).columns
    for index in code.range(0, block.batch):
        for column in code.range(0, block.columns):
            a, b = step.a + index * nest.a_layer, step.b + index * nest.b_layer + column * nest.b_pitch
            results = step.accumulators + index * nest.accumulator_layer + (columns + 8 * column).load()
            of_column, done = step._replace(a=a, b=b, accumulators=results), Variable(code.constant(0))
            for count in _RUNS_AT_ONCE:
                for k in code.range(done.value, block.depth - count + 1, count):
                    _axpys(of_column, k, count, dtype, target.lanes(dtype), has_b)
                    done.value = k + count
    code.leave()


def _axpys(step: Arguments, first: Value, count: int, dtype: DType, lanes: int, has_b: bool) -> None:
    code, vector, vectors = step.a.code, vector_type(dtype, lanes), step.block.vectors
    in_a, in_results, zero = Record(Places, step.block.in_a), Record(Places, step.places), code.constant(0)
    runs = [step.a + (in_a.columns + 8 * (first + k)).load() for k in range(count)]
    terms = [broadcast(step.b + (first + k) * dtype.size, dtype, lanes) if has_b else None for k in range(count)]
    # The processor prefetches runs that lie in pages of their own, but not several in one page.
    rows, results, spacing = in_a.vectors, in_results.vectors, runs[-1] - runs[0]
    ahead = (spacing < (count - 1) * _AHEAD_BYTES).select(spacing + _AHEAD_BYTES, 0)

    def subtotal(row: Value) -> Value:
        total = _Sum(step, dtype, lanes, has_b)
        for run, term in zip(runs, terms, strict=True):
            total.add_terms((run + row).load(vector), term)
            if count > 1:
                (run + (row + ahead)).prefetch()
        return total.value

    def row_of(index: Value) -> Value:
        return (rows + 8 * index).load()

    def place(index: Value) -> Value:
        return step.accumulators + (results + 8 * index).load()

    def store_adjacent() -> Value:
        """Whole cache lines of an outer product's D, which need no tables. Returns the vectors that it has stored."""
        vector_bytes = lanes * dtype.size
        stored = in_a.adjacent.at_most(in_results.adjacent)
        stored -= stored % (LINE_BYTES // vector_bytes)
        row, result = row_of(zero), place(zero)
        for line in code.range(0, stored * vector_bytes, LINE_BYTES):
            (result + line + _AHEAD_BYTES).prefetch()
            for offset in range(0, LINE_BYTES, vector_bytes):
                (result + line + offset).store(subtotal(row + line + offset))
        return stored

    with code.when((step.adds | first).equals(0)):
        for index in code.range(store_adjacent() if count == 1 else 0, vectors):
            if count == 1:  # in an outer product, this is D
                (place(index) + _AHEAD_BYTES).prefetch()
            place(index).store(subtotal(row_of(index)))
    with code.when((step.adds | first).differs(0)):
        # A run's last vector may overlap the one before it, so it is loaded before that one is stored.
        before = Variable(place(zero).load(vector))
        for index in code.range(0, vectors):
            total = plus(before.value, subtotal(row_of(index)), dtype)
            before.value = place((index + 1).at_most(vectors - 1)).load(vector)
            place(index).store(total)


def _load(address: Value, vector: Any, only: Value | None) -> Value:
    return address.load(vector) if only is None else only.select(address.load(vector), 0)


def first_lanes(count: Value, dtype: DType, lanes: int) -> Value:
    positions = [lane // dtype.parts for lane in range(lanes * dtype.parts)]
    return count.cast("trunc", INT32).cast("bitcast", ir.VectorType(INT32, 1)).take([0] * len(positions)) > positions


def _sums_of_lanes(vectors: list[Value], dtype: DType, lanes: int) -> Value:
    """One lane for each vector. Each round adds the second half of a vector's lanes to the first."""
    totals = concatenate(vectors)
    for half in (lanes >> shift for shift in range(1, lanes.bit_length())):
        low = [2 * half * vector + lane for vector in range(len(vectors)) for lane in range(half)]
        totals = plus(elements(totals, dtype, low), elements(totals, dtype, [lane + half for lane in low]), dtype)
    return totals


def _put(step: Arguments, offset: Value, total: Value, dtype: DType) -> None:
    address, result = step.accumulators + offset, Variable(total)
    with offset.code.when(step.adds.differs(0)):
        result.value = plus(total, address.load(total.type), dtype)
    address.store(result.value)


def compensate(module: Any, target: Target, dtype: DType) -> None:
    """kernel(nest, scratch, steps done, steps): Kahan summation, so that a sum's error does not grow with its length.

    It adds the accumulators to the totals, and leaves in them what rounding lost. After the last step they get the
    totals. Those are kept in D's panel, which only the epilogue needs.
    """
    code, lanes = Code(module, "kernel", 4), target.lanes(dtype)
    nest_address, scratch, done, steps = code.arguments
    nest, vector = Record(Nest, nest_address), vector_type(dtype, lanes)
    accumulators, totals = scratch + nest.panel_accumulators, scratch + nest.panel_d
    for offset in code.range(0, nest.accumulator_count * dtype.size, lanes * dtype.size):
        addend = (accumulators + offset).load(vector)
        before = (done > STEPS_PER_COMPENSATION).select((totals + offset).load(vector), 0)
        total = before + addend
        lost = (abs(total) < inf).select(addend - (total - before), 0)  # Inf - Inf would turn an Inf into NaN
        (totals + offset).store(total)
        (accumulators + offset).store((done < steps).select(lost, total))
    code.leave()
