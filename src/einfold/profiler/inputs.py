"""A case's data, and einfold's call on it."""

import math
from collections.abc import Callable
from functools import partial

from einfold.arrays import Array, Operand
from einfold.core import dtypes
from einfold.core.dtypes import is_exact
from einfold.core.problem import ROLES, SCALES, Role, size
from einfold.frontend.arguments import Groups, Scale
from einfold.functions import contract
from einfold.testing import fill_integers, fill_normal, fill_uniform

from .case import OPERANDS, Case, Inputs
from .machine import Machine
from .routing import random_rows

Fill = Callable[[Array, Role], object]  # fills A, B or C in place, as the functions of `einfold.testing` do

INTEGER_LIMIT = 128  # random integers are smaller than this in magnitude


def random_inputs(machine: Machine, case: Case, fill: Fill | None = None) -> Inputs:
    """The arrays, laid out as the case says. The scales are random even with a `fill`."""

    def tensor(role: Role) -> Array:
        if role not in case.labels:
            return None
        operand = case.operand(role)
        array = blank(machine, operand._replace(conjugate=False) if role in OPERANDS else operand)  # the call's job
        unbroadcast = array[(*(slice(None if stride else 1) for stride in operand.spec.strides), ...)]
        (fill if fill and role not in SCALES else partial(_fill_randomly, machine, case))(unbroadcast, role)
        return array

    operands = tuple(tensor(role) for role in OPERANDS if role in case.labels)
    out = blank(machine, case.operand("d")) if case.has_out else None
    inputs = Inputs(operands, tensor("c"), tensor("scale_a"), tensor("scale_b"), out, fill is not None)
    if not (groups := case.groups):
        return inputs
    rows = machine.indices(random_rows(case.extents[groups.label], groups.source_rows)) if groups.source_rows else None
    return inputs._replace(ends=machine.indices([run.stop for run in case.runs]), rows=rows)


def blank(machine: Machine, operand: Operand) -> Array:
    """Full of NaN, where the type has one. That stays in the gaps, so a read from one shows."""
    return machine.laid_out(operand, 1 if is_exact(operand.spec.dtype) else math.nan)


def einfold_call(case: Case, inputs: Inputs) -> Callable[..., Array]:
    """A function that fills `inputs.out`, or makes a new result even of a permute. It takes `contract`'s keywords."""

    def scale(role: Role, values: Array) -> Array | Scale:
        return Scale(values, case.labels[role], block=case.blocks[role]) if role in case.blocks else values

    routing = case.groups
    return partial(
        contract,
        case.equation,
        inputs.operands[0],
        inputs.operands[1] if len(inputs.operands) == 2 else None,
        c=inputs.c,
        alpha=case.alpha,
        beta=case.beta,
        out=inputs.out,
        out_dtype=case.result_dtype,
        accumulate=case.accumulate,
        conj_a="a" in case.conj,
        conj_b="b" in case.conj,
        scale_a=scale("scale_a", inputs.scale_a),
        scale_b=scale("scale_b", inputs.scale_b),
        activation=case.activation,
        precision=case.precision,
        groups=routing and Groups(routing.label, by=routing.by, ends=inputs.ends, rows=inputs.rows),
    )


def _fill_randomly(machine: Machine, case: Case, array: Array, role: Role) -> None:
    dtype, seed = case.tensors[role][1], ROLES.index(role)
    if dtype == dtypes.bool_:
        # This leaves about half of the results false, however long the sum.
        density = (0.5 / size(case.problem.k)) ** (1 / len(case.operand_dtypes)) if role in OPERANDS else 0.5
        array[...] = fill_uniform(machine.full(tuple(array.shape), 0, dtypes.float32), seed=seed) < density
    elif is_exact(dtype):
        fill_integers(array, 1 - INTEGER_LIMIT, INTEGER_LIMIT - 1, seed=seed)
    elif role in SCALES:
        fill_uniform(array, 0.25, 0.7, seed=seed)  # below 1, so that the sum's tolerance serves the scaled sum too
    else:
        fill_normal(array, seed=seed)
