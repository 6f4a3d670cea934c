"""The kernels besides the tiled one that plain products, sums and permutes in one type use, but for rare layouts."""

from collections.abc import Iterator

from einfold.core.dtypes import DType, complex64, complex128, float32, float64
from einfold.core.problem import Element, Problem
from einfold.engines.cuda.decide.box_threads import block_for
from einfold.engines.cuda.decide.direct_tiling import tiles_for
from einfold.engines.cuda.decide.reduce import widest_vector
from einfold.engines.cuda.decide.tiled.mainloops import Form
from einfold.engines.cuda.gpu import Gpu
from einfold.engines.cuda.runtime.launch import Source

from .box import box_source
from .copy import copy_source
from .direct import direct_source
from .fields import Types
from .pointwise import pointwise_source
from .untiled import general_source, reduce_source

_WIDER = {float32: float64, complex64: complex128}  # the tiled kernel may sum in these


def common_kernels(dtype: DType, accumulator: DType, gpu: Gpu) -> list[Source]:
    """The few that a program of products will probably need, whatever their extents. The likeliest come first."""
    product = _plain(dtype, dtype, accumulator)
    found = [
        *direct_kernels(dtype, accumulator, gpu),
        *_pointwise_kernels(Types.of(product)),
        box_source(Types.of(product), *block_for(accumulator.size, 4, is_sum=True, stock=True)),
        reduce_source(Types.of(product), 1, b_has_vectors=False, along_k=True),
        *_adding_kernels(dtype, accumulator, accumulator),
        *_adding_kernels(dtype, accumulator, _WIDER.get(dtype, accumulator)),
        copy_source(dtype, Form(dtype)),
    ]
    return list(dict.fromkeys(found))


def direct_kernels(dtype: DType, accumulator: DType, gpu: Gpu) -> list[Source]:
    return [direct_source(dtype, Types.of(_plain(dtype, dtype, accumulator)), tile) for tile in tiles_for(dtype, gpu)]


def _pointwise_kernels(types: Types) -> list[Source]:
    return [pointwise_source(types, has_runs) for has_runs in (False, True)]


def _adding_kernels(dtype: DType, scalar: DType, partials: DType) -> list[Source]:
    """The second passes of a parallel reduction whose partial sums are of that type."""
    problem = Problem((), (), (), (), Element(partials), None, None, Element(dtype), partials, scalar)
    widths = dict.fromkeys([widest_vector(problem, in_batch=False), 1])
    return [reduce_source(Types.of(problem), width, b_has_vectors=False, along_k=False) for width in widths]


def stock_kernels(dtype: DType, accumulator: DType, gpu: Gpu) -> list[Source]:
    """The common ones first. The copies into another form than the operand's own are the tiled kernel's to list."""
    found = common_kernels(dtype, accumulator, gpu)
    for b in dtype, None:
        types = Types.of(problem := _plain(dtype, b, accumulator))
        blocks = [(1, False), (1, True), *([(2, True), (4, True)] if b else [])]
        found += (box_source(types, *block_for(accumulator.size, *each, stock=False)) for each in blocks)
        found += *_pointwise_kernels(types), general_source(types), *_reduce_kernels(problem)
    return list(dict.fromkeys(found))


def _reduce_kernels(problem: Problem) -> Iterator[Source]:
    """Every width along M or K, since a long sum takes the widest vector that its extents allow."""
    types, has_b, widest = Types.of(problem), bool(problem.b), widest_vector(problem, in_batch=False)
    for width in (widest >> halvings for halvings in range(widest.bit_length())):
        yield reduce_source(types, width, b_has_vectors=False, along_k=False)
        yield reduce_source(types, width, b_has_vectors=has_b, along_k=True)
    if has_b:
        yield reduce_source(types, widest_vector(problem, in_batch=True), b_has_vectors=True, along_k=False)


def _plain(a: DType, b: DType | None, accumulator: DType) -> Problem:
    return Problem((), (), (), (), Element(a), Element(b) if b else None, None, Element(a), accumulator, accumulator)
