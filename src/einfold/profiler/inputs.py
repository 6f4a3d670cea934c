"""A case's random data, and einfold's call on it."""

from collections.abc import Callable
from functools import partial
from statistics import NormalDist

from .. import contract, dtypes
from ..problem import EPILOGUE_INPUTS, Role, size
from .case import Case
from .machine import Array, Inputs, Machine


def random_inputs(machine: Machine, case: Case) -> Inputs:
    def random(role: Role) -> Array:
        term, dtype = case.tensors[role]
        shape = tuple(case.extents[label] for label in term)
        if dtype == dtypes.bool_:
            return machine.convert(machine.random(shape, dtypes.float16) < _bool_threshold(case), dtype)
        if role not in ("scale_a", "scale_b"):
            return machine.random(shape, dtype)
        # Below 1, so that the sum's tolerance serves the scaled sum too.
        scale = machine.convert(1 / (1.5 + abs(machine.random(shape, dtype))), dtype)
        return scale.reshape([case.extents[label] if label in term else 1 for label in case.terms[-1]] if term else ())

    return Inputs(
        tuple(random(role) for role in ("a", "b") if role in case.tensors),
        *(random(role) if role in case.tensors else None for role in EPILOGUE_INPUTS),
    )


def einfold_call(case: Case, inputs: Inputs) -> Callable[..., Array]:
    """A function that makes a new contiguous result, even of a permute. It takes more of `contract`'s keywords."""
    return partial(
        contract,
        case.equation,
        inputs.operands[0],
        inputs.operands[1] if len(inputs.operands) == 2 else None,
        c=inputs.bias,
        scale_a=inputs.scale_a,
        scale_b=inputs.scale_b,
        activation=case.activation,
        out_dtype=case.result_dtype,
        precision=case.precision,
    )


def _bool_threshold(case: Case) -> float:
    """Normal values below this are true, which leaves about half of the results false however long the sum."""
    density = (0.5 / size(case.problem.k)) ** (1 / len(case.operand_dtypes))
    return NormalDist().inv_cdf(density)
