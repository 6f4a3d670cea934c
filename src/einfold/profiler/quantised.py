"""Scales multiplied into their operands, which is how the reference and most peers compute a quantised case."""

from dataclasses import replace
from typing import Any

import numpy as np

from einfold.arrays import Array
from einfold.core import dtypes
from einfold.core.dtypes import DType, accumulator_for, is_inexact
from einfold.core.problem import SCALES, Role

from .case import DTYPE_FIELDS, OPERANDS, Case, Inputs, along
from .machine import Machine


def has_8_bit_weights(case: Case) -> bool:
    """Whether one operand has 8 bits, and the other is a wider float."""
    narrow, *wide = sorted(case.operand_dtypes, key=lambda dtype: dtype.size)
    return narrow.size == 1 and any(dtype.kind == "float" and dtype.size > 1 for dtype in wide)


def widened_dtype(case: Case) -> DType:
    """The type in which a library that has no 8-bit products would keep both operands."""
    floats = [dtype for dtype in case.operand_dtypes if is_inexact(dtype) and dtype.size > 1]
    return max(floats, key=lambda dtype: (dtype.kind == "complex", dtype.size), default=dtypes.bfloat16)


def dequantised_case(case: Case, dtype: DType) -> Case:
    """With operands of this type, and without the scales that can be multiplied into them."""
    gone = _scales_of_operands(case)
    fields: dict[str, Any] = {role: None if role in gone else case.labels.get(role) for role in SCALES}
    fields |= {DTYPE_FIELDS[role]: None for role in gone}
    fields |= {"dtype": dtype, "b_dtype": None, "out_dtype": case.result_dtype, "accumulate": None}
    for name in ("strides", "alignment"):
        fields[name] = {role: each for role, each in getattr(case, name).items() if role not in (*OPERANDS, *gone)}
    conj = tuple(role for role in case.conj if role not in gone)
    return replace(case, **fields, scales=None, scale_blocks=None, conj=conj)


def dequantised(machine: Machine, case: Case, inputs: Inputs, dtype: DType) -> Inputs:
    """The inputs of `dequantised_case`."""
    gone, wide, operands = _scales_of_operands(case), accumulator_for(dtype), []
    for role, scale, values in zip(OPERANDS, SCALES, inputs.operands, strict=False):
        if scale in gone:
            factors = machine.convert(getattr(inputs, scale), wide)
            values = _scaled(machine, case, role, machine.convert(values, wide), scale, factors)
        operands.append(machine.convert(values, dtype))
    scale_a, scale_b = (None if scale in gone else getattr(inputs, scale) for scale in SCALES)
    return inputs._replace(operands=tuple(operands), scale_a=scale_a, scale_b=scale_b)


def _scales_of_operands(case: Case) -> list[Role]:
    """Those for blocks, and the real ones that have only labels of their own operand."""

    def fits(role: Role, scale: Role) -> bool:
        term = case.labels[role]
        is_as_stored = role != case.gathered and len(set(term)) == len(term)
        return is_as_stored and set(case.labels[scale]) <= set(term) and case.tensors[scale][1].kind == "float"

    pairs = [(role, scale) for role, scale in zip(OPERANDS, SCALES, strict=True) if {role, scale} <= case.labels.keys()]
    return [scale for role, scale in pairs if scale in case.blocks or fits(role, scale)]


def _scaled(machine: Machine, case: Case, role: Role, values: Array, scale: Role, factors: Array) -> Array:
    term, extents = case.labels[role], case.extents_of(role)
    if scale not in case.blocks:
        own = "".join(label for label in case.modes_of(scale) if label in case.labels[scale])
        return machine.einsum(f"{term},{own}->{term}", values, factors.reshape([extents[label] for label in own]))
    for axis, (label, length) in enumerate(case.blocks[scale].items()):
        if length > 1:
            factors = along(factors, axis, np.arange(extents[label]) // length)
    return values * factors
