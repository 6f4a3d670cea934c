"""Parses a Call into a Contraction, and makes every check that needs no addresses."""

from collections.abc import Sequence
from typing import NamedTuple

from einfold.arrays import Operand, Spec
from einfold.arrays.spec import broadcasts, dense_strides, exact_spec, fortran_strides
from einfold.core.dtypes import DType
from einfold.core.problem import Equation, Shape

from . import notation
from .call import Call
from .groups import grouped_equation
from .notation import Subscripts
from .operand_order import Product, find_products, memory_limit
from .overlap import overlaps_itself
from .request import UNSCALED, Request
from .scales import check_epilogue_inputs
from .tensors import RESULT, Term, operand_terms, outermost_first
from .type_rules import Types, resolve_types

MAX_TERMS = 2**58  # so that byte counts fit in 64 bits
MAX_SPAN = 2**62  # and byte offsets
_LEAST_LIMIT = 4096  # bytes. NumPy takes a limit of 0 too, but slices need some memory.


class Contraction(NamedTuple):
    """A call that has been parsed and checked."""

    call: Call
    equation: Equation
    types: Types
    result: Spec
    products: Sequence[Product]

    @property
    def result_term(self) -> Term:
        return Term.of(RESULT, self.equation.output, self.call.out or Operand(self.result))


def parse_call(call: Call) -> Contraction:
    shapes, out = [operand.spec.shape for operand in call.operands], call.out and call.out.spec.shape
    if call.request.groups:
        equation = _fitted_to_out(call.request, grouped_equation(call, _subscripts_of(call.request, shapes)), out)
    else:
        equation = equation_of(call.request, shapes, out, torch_rules=call.torch_rules)
    shape = equation.shape
    _check_arguments(call, equation, shape)
    types = resolve_types(call, equation)
    products = find_products(equation, call.request.optimize)
    result = call.out.spec if call.out else _new_result(call, equation, shape, types.result)
    return Contraction(_with_optimizes_limit(call, types), equation, types, result, products)


def _with_optimizes_limit(call: Call, types: Types) -> Call:
    """The limit in `optimize` becomes `max_bytes`. As in NumPy, it is for intermediates, so it needs three operands."""
    request = call.request
    if len(call.operands) < 3 or (elements := memory_limit(request.optimize)) is None:
        return call
    limit = max(elements * types.intermediate.size, _LEAST_LIMIT)
    if call.out and call.out_overlaps:
        limit += call.out.spec.nbytes
    bound = limit if request.max_bytes is None else min(limit, request.max_bytes)
    return call._replace(request=request._replace(max_bytes=bound))


def equation_of(request: Request, shapes: list[Shape], out: Shape | None, *, torch_rules: bool) -> Equation:
    equation = notation.bind(_subscripts_of(request, shapes), shapes, may_sum_ellipsis=torch_rules)
    return _fitted_to_out(request, equation, out)


def _subscripts_of(request: Request, shapes: list[Shape]) -> Subscripts:
    written = request.subscripts
    if request.function == "matmul":
        return notation.of_matmul(shapes)
    if request.function == "tensordot":
        return notation.of_tensordot(written, shapes)
    if request.function == "gemm":
        return notation.of_gemm(written, shapes)
    if isinstance(written, str):
        return notation.parse(written)
    if isinstance(written, Subscripts):
        return written
    raise TypeError(f"The subscripts must be a string, not {type(written).__name__}.")


def _fitted_to_out(request: Request, equation: Equation, out: Shape | None) -> Equation:
    if out is None or out == equation.shape:
        return equation
    if request.function != "einsum" or len(out) != len(equation.shape) or not broadcasts(equation.shape, out):
        raise ValueError(f"out has shape {out}, but the result has shape {equation.shape}.")
    return equation._replace(extents=equation.extents | dict(zip(equation.output, out, strict=True)))  # as NumPy does


def is_view(contraction: Contraction) -> bool:
    call, equation, types = contraction.call, contraction.equation, contraction.types
    if len(call.operands) > 1 or call.request.function != "einsum":
        return False
    only_relabels = not equation.summed and types.result == call.operands[0].spec.dtype
    any_layout = not call.out and call.request.order in (None, "K")
    return only_relabels and any_layout and call.scaling == UNSCALED


def _check_arguments(call: Call, equation: Equation, shape: Shape) -> None:
    request = call.request
    for operand in filter(None, call.operands + call.extras):
        low, high = operand.spec.span
        if high - low > MAX_SPAN:
            name = next(name for name, each in call.arrays.items() if each is operand)
            raise ValueError(f"{name} would span more than 2**62 bytes: it is {operand.spec}.")
    if call.out and overlaps_itself(call.out.spec):
        raise ValueError(f"out overlaps itself: it has shape {shape} and strides {call.out.spec.strides}.")
    if call.epilogue_inputs or request.scales:
        check_epilogue_inputs(call, equation)
    if request.conj_b and len(call.operands) < 2:
        raise ValueError("conj_b is set, but there is no b.")
    for label, _ in (request.config and request.config.tile_by_label) or ():
        if label not in equation.extents:
            raise ValueError(f"{request.config} tiles index {label}, which is not in the equation.")


def _new_result(call: Call, equation: Equation, shape: Shape, dtype: DType) -> Spec:
    order = call.request.order
    if order == "F" or (order == "A" and all(map(_is_fortran, call.operands))):
        strides = fortran_strides(shape)
    elif order == "K":
        labels = outermost_first(equation.output, operand_terms(call, equation))
        strides = dense_strides(shape, map(equation.output.index, labels))
    else:
        strides = dense_strides(shape)
    return exact_spec(shape, dtype, strides, call.device)


def _is_fortran(operand: Operand) -> bool:
    return operand.spec.has_strides(fortran_strides(operand.spec.shape))
