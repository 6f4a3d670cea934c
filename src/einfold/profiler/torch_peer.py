"""torch's best way to a case's result, on any device."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

from .. import dtypes
from ..dtypes import DType, is_exact, is_fp8
from ..frontend.type_rules import promote
from ..problem import Activation
from .case import Case
from .machine import Inputs

ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}

Product = Callable[[], torch.Tensor]


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def bind(case: Case, inputs: Inputs) -> Product:
    """A function that makes a new contiguous result."""
    product, result_dtype = _product(case, inputs), torch_dtype(case.result_dtype)

    def run() -> torch.Tensor:
        result = product()
        if case.activation:
            result = ACTIVATIONS[case.activation](result if result.is_floating_point() else result.float())
        result = result.to(result_dtype).contiguous()
        return result.clone() if result.data_ptr() == inputs.operands[0].data_ptr() else result

    return run


def _product(case: Case, inputs: Inputs) -> Product:
    """All but the activation, in as few of torch's calls as can do it."""
    types = set(case.operand_dtypes)
    if case.is_matrix_product:
        (a_term, b_term, d_term), (a, b) = case.terms, inputs.operands
        a, b = a if a_term[0] == d_term[0] else a.T, b if b_term[1] == d_term[1] else b.T
        if all(map(is_fp8, types)):
            return _scaled_mm(case, a, b, inputs)
        if types == {dtypes.int8}:
            return lambda: inputs.finish(torch._int_mm(a, b))
        if case.bias and not case.scales and types == {case.result_dtype}:
            return partial(torch.addmm, inputs.bias, a, b)
    common = torch_dtype(_einsum_dtype(case))
    return lambda: inputs.finish(torch.einsum(case.equation, *(x.to(common) for x in inputs.operands)))


def _scaled_mm(case: Case, a: torch.Tensor, b: torch.Tensor, inputs: Inputs) -> Product:
    one, result_dtype = torch.ones((), device=a.device), torch_dtype(case.result_dtype)
    scale_a, scale_b = (inputs.scale_a, inputs.scale_b) if case.scales else (one, one)
    # It takes only operands that are contiguous along K.
    return lambda: torch._scaled_mm(
        a.contiguous(), b.T.contiguous().T, scale_a, scale_b, inputs.bias, out_dtype=result_dtype
    )


def _einsum_dtype(case: Case) -> DType:
    """torch.einsum takes operands of one type, and sums in that type."""
    common, result = promote(case.operand_dtypes, torch_rules=True), case.result_dtype
    if common.size > 1 or common == result:
        return common
    return case.problem.accumulator if is_exact(common) else dtypes.bfloat16
