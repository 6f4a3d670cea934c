"""What the guards for NumPy arrays share: remembering each decision, and running the calls that are taken."""

import sys
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy import ndarray

from einfold.core.forks import delays_fork

from . import numpy_gains, reasons
from .numpy_equations import Contraction, Tensor, einsum_terms, tensordot_terms

_T = TypeVar("_T")
_CAPACITY = 16_384
_SEQUENCES = frozenset({tuple, list, range, ndarray})
_SAMPLE = 512  # elements of a result that are looked at for Inf and NaN


class Taken(NamedTuple):
    """A call that einfold takes, and the result that the library would have made."""

    subscripts: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    follows_errstate: bool  # whether the library would report floating-point errors

    @classmethod
    def of(cls, contraction: Contraction, strides: tuple[int, ...], *, follows_errstate: bool = False) -> "Taken":
        shape = tuple(contraction.extents[label] for label in contraction.output)
        subscripts = f"{','.join(contraction.inputs)}->{contraction.output}"
        return cls(subscripts, shape, contraction.dtype, strides, follows_errstate)


# Takes what the call says besides its arrays, and the operands. Returns a reason to hand it back, or a Taken.
Decide = Callable[[Any, Sequence[Tensor]], Taken | str]
decisions: dict[Hashable, Taken | str] = {}


def hidden_from_dynamo(function: Callable[..., _T]) -> Callable[..., _T | str]:
    """Under `torch.compile`, every function that gets NumPy arrays is traced, and would compute on torch's copies."""

    def hiding(*arguments: Any) -> _T | str:
        if "torch._dynamo" not in sys.modules:
            return function(*arguments)
        compiler = sys.modules["torch"].compiler
        return reasons.COMPILING if compiler.is_dynamo_compiling() else compiler.disable(function)(*arguments)

    return hiding


def decide_pair(decide: Decide, form: Any, a: Any, b: Any) -> Taken | str:
    """`decision` for a matrix product, in fewer microseconds. Its form may be `tensordot`'s axes, with lists."""
    if type(a) is not ndarray or type(b) is not ndarray:
        return reasons.NOT_PLAIN
    if a.nbytes + b.nbytes < numpy_gains.LEAST_BYTES:
        return reasons.TOO_SMALL
    try:
        if type(form) in _SEQUENCES:
            first, second = form
            first = tuple(first) if type(first) in _SEQUENCES else first
            form = first, tuple(second) if type(second) in _SEQUENCES else second
        key = decide, form, a.shape, a.strides, a.dtype, b.shape, b.strides, b.dtype
        return decisions.get(key) or _decide_anew(key, decide, form, (a, b))
    except (TypeError, ValueError):
        return reasons.FORM


def decision(decide: Decide, form: Any, operands: Sequence[Any]) -> Taken | str:
    """For plain arrays."""
    key: tuple[Any, ...]
    if len(operands) == 2:  # quicker than the loop
        a, b = operands
        key = decide, form, a.shape, a.strides, a.dtype, b.shape, b.strides, b.dtype
    else:
        key = decide, form, *[(operand.shape, operand.strides, operand.dtype) for operand in operands]
    try:
        return decisions.get(key) or _decide_anew(key, decide, form, operands)
    except TypeError:  # the form has no hash
        return reasons.FORM


@hidden_from_dynamo
def _decide_anew(key: Hashable, decide: Decide, form: Any, operands: Sequence[Tensor]) -> Taken | str:
    try:
        decided = decide(form, operands)
    except (TypeError, ValueError, IndexError, MemoryError):
        decided = reasons.FORM
    if len(decisions) >= _CAPACITY:
        decisions.clear()
    decisions[key] = decided
    return decided


@hidden_from_dynamo
def run(call: Taken, operands: Sequence[Tensor], out: Any = None) -> Any:
    """The result, or the reason to hand the call back after all."""
    if out is not None:
        if type(out) is not ndarray or (out.shape, out.dtype, out.flags.behaved) != (call.shape, call.dtype, True):
            return reasons.OPTIONS
        if any(np.may_share_memory(out, operand) for operand in operands):  # the library must find them unchanged
            return reasons.OPTIONS
    if call.follows_errstate and watches_errors():
        return reasons.FLOATING_POINT
    try:
        result = ndarray(call.shape, call.dtype, strides=call.strides) if out is None else out
        _einsum()(call.subscripts, *operands, out=result)
    except Exception as error:  # the library either manages, or raises its own
        return f"einfold raised {type(error).__name__}: {error}"
    if call.follows_errstate and seems_to_overflow(result, operands):
        return reasons.FLOATING_POINT
    return result if call.shape or out is not None else result[()]


@cache
@delays_fork
def _einsum() -> Callable[..., Any]:
    from einfold.functions import einsum  # a program with only small calls never imports it

    return einsum


def watches_errors() -> bool:
    settings = np.geterr()
    return settings["under"] != "ignore" or not {settings["over"], settings["invalid"]} <= {"ignore", "warn"}


def seems_to_overflow(result: Tensor, operands: Sequence[Tensor]) -> bool:
    """By a sample, as a whole pass would cost what einfold saves. NumPy too misses errors, on BLAS's other threads."""
    sample = result.ravel("K")[:: result.size // _SAMPLE | 1]
    if np.isfinite(sample).all():
        return False
    return bool(np.isinf(sample).any()) or not any(np.isnan(operand).any() for operand in operands)


def as_matrix_product(contraction: Contraction, summed: str, layout: str) -> Taken | str:
    """For a library that reshapes two operands into matrices, and calls `numpy.dot` or `numpy.matmul`."""
    if contraction.size(summed) < 2 or contraction.size(contraction.output) < 2:
        return reasons.NO_FASTER
    reason = numpy_gains.against_blas(contraction, summed)
    return reason or Taken.of(contraction, contraction.strides(layout), follows_errstate=True)


def decide_matmul_einsum(form: tuple[str, str], operands: Sequence[Tensor]) -> Taken | str:
    """For NumPy's and cotengra's einsum by `matmul`. In the order "K", it returns a transposed view of the product."""
    subscripts, order = form
    contraction = Contraction(einsum_terms(subscripts, (operands[0].ndim, operands[1].ndim)), operands)
    batch, rows, columns, summed = contraction.groups()
    if "->" not in subscripts or "." in subscripts or " " in subscripts:
        return reasons.FORM
    if len({operand.dtype for operand in operands}) > 1 and len(batch + rows + columns + summed) < len(
        contraction.extents
    ):
        return reasons.TYPE  # a sum over one operand's own label would come first, in that operand's type
    layouts = {"K": batch + rows + columns, "C": contraction.output, "F": contraction.output[::-1]}
    return as_matrix_product(contraction, summed, layouts[order]) if order in layouts else reasons.OPTIONS


def decide_tensordot(axes: Any, operands: Sequence[Tensor]) -> Taken | str:
    terms, summed = tensordot_terms(axes, operands[0].ndim, operands[1].ndim)
    return as_matrix_product(Contraction(terms, operands), summed, terms.output)
