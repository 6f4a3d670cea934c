"""Decides whether einfold takes a call from torch. The decision depends on the call alone."""

import marshal
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from einfold.arrays.torch_tensors import AUTOCAST_FROM
from einfold.core.dtypes import BY_NAME, DType
from einfold.core.problem import Equation
from einfold.frontend import notation

from . import reasons
from .matrix_products import CPU, HOPPER, Rates, Strides, is_product_of_matrices
from .torch_lowering import Lowered, lower_einsum, lower_tensordot

if TYPE_CHECKING:
    from .torch_products import Products


class _Operand(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


def decide(
    written: Any, path: Sequence[int] | None, records: bool, autocast: torch.dtype | None, tf32: bool, *described: Any
) -> "Products | str":
    """A string is the reason to hand the call back.

    `written` is einsum's equation, or tensordot's axes marshalled. `described` has each operand's fields in turn.
    """
    count = len(_Operand._fields)
    operands = [_Operand(*described[start : start + count]) for start in range(0, len(described), count)]
    if len(operands) == 1:
        return reasons.ONE_OPERAND
    device, given = operands[0].device, [operand.dtype for operand in operands]
    if not (rates := rates_of(device)) or any(operand.device != device for operand in operands):
        return reasons.DEVICE
    dtype, *others = {autocast if autocast and each in AUTOCAST_FROM else each for each in given}
    name, is_einsum = str(dtype).removeprefix("torch."), isinstance(written, str)
    casts_as_einfold_would = is_einsum and device.type == "cuda"  # elsewhere torch casts in the middle, or not at all
    if others or name not in rates.flop or (set(given) != {dtype} and not casts_as_einfold_would):
        return reasons.TYPE

    shapes = [operand.shape for operand in operands]
    try:
        written = written if is_einsum else _axes(written)
        subscripts = notation.parse(written) if is_einsum else notation.of_tensordot(written, shapes)
        equation = notation.bind(subscripts, shapes, may_sum_ellipsis=True)
    except (ValueError, TypeError):
        return reasons.FORM
    is_valid = not is_einsum or (written.isascii() and (path is None or len(path) == 2 * (len(operands) - 1)))
    if not is_valid or not is_product_of_matrices(equation):
        return reasons.FORM
    lowered = lower_einsum(equation, path) if is_einsum else lower_tensordot(equation, written[0])
    if not lowered.steps[-1].product.summed:  # torch multiplies elementwise, in one pass
        return reasons.FORM

    wanted = [records and operand.requires_grad for operand in operands]
    saving, copied = _saving(equation, lowered, operands, wanted, BY_NAME[name], rates, tf32)
    if saving < rates.least_saving:
        return reasons.TOO_SMALL if saving > 0 else reasons.NO_FASTER
    from .torch_products import products_of  # most of einfold, which a program that gains nothing need not import

    return products_of(equation, lowered, dtype, copied)


def _axes(marshalled: bytes) -> Any:
    axes = marshal.loads(marshalled)
    if not all(type(side) in (list, tuple) and all(type(axis) is int for axis in side) for side in axes):
        raise TypeError(axes)
    return axes


def rates_of(device: torch.device) -> Rates | None:
    if device.type == "cuda":
        return HOPPER if torch.version.cuda and torch.cuda.get_device_capability(device) == (9, 0) else None
    return CPU if device.type == "cpu" else None


def _saving(
    equation: Equation,
    lowered: Lowered,
    operands: Sequence[_Operand],
    wanted: list[bool],
    dtype: DType,
    rates: Rates,
    tf32: bool,
) -> tuple[float, set[int]]:
    """The seconds saved, the backward pass included, and the operands of which torch would save a copy."""
    strides: list[Strides] = [
        dict(zip(term, operand.strides, strict=True)) for term, operand in zip(equation.inputs, operands, strict=True)
    ]
    saving, copied = 0.0, set()
    for left, right, product in lowered.steps:
        strides.append(product.dense_strides(*product.result))
        wanted.append(wanted[left] or wanted[right])
        if not product.summed:
            continue
        saving += (1 + wanted[left] + wanted[right]) * product.gemm_saving(dtype, rates, tf32=tf32)
        for number, other, groups in (left, right, product.left), (right, left, product.right):
            is_programs = number < len(operands) and str(operands[number].dtype) == f"torch.{dtype.name}"  # not a cast
            if is_programs and wanted[other] and not product.flattens(strides[number], groups):
                copied.add(number)
            if not product.suits_blas(strides[number], groups):
                saving += product.copy_saving(strides[number], groups, dtype, rates, is_kept=number in copied)
    cotangent = product.dense_strides(equation.output)  # as it most likely lies
    if wanted[-1] and not product.suits_blas(cotangent, product.result):
        saving += product.copy_saving(cotangent, product.result, dtype, rates, is_kept=False)
    return saving, copied
