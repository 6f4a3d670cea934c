"""torch as a peer: its fastest calls for a case, on any device."""

from collections.abc import Callable
from functools import partial

import torch

from einfold.arrays.torch_private import grouped_mm, int_mm, scaled_mm
from einfold.arrays.torch_tensors import ACTIVATIONS
from einfold.core import dtypes
from einfold.core.dtypes import DType, accumulator_for, is_exact, is_fp8, is_inexact
from einfold.core.problem import Role
from einfold.core.rounding import round_up
from einfold.frontend.type_rules import promote

from .case import Case, Inputs

Product = Callable[[], torch.Tensor]

_BLOCK = 128  # of cuBLASLt's scales on Hopper


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def bind(case: Case, inputs: Inputs) -> Product:
    """A function that fills `inputs.out`, or makes a new contiguous result.

    It takes groups only if `grouped_mm_takes` them, and block scales only if `scaled_mm_takes_blocks`.
    """
    product, result_dtype = _product(case, inputs), torch_dtype(case.result_dtype)
    out: torch.Tensor | None = inputs.out

    def run() -> torch.Tensor:
        result = product()
        if case.activation:
            result = ACTIVATIONS[case.activation](result if result.is_floating_point() else result.float())
        if out is not None:
            return result if result is out else out.copy_(result)
        result = result.to(result_dtype).contiguous().resolve_conj()
        return result.clone() if result.data_ptr() == inputs.operands[0].data_ptr() else result

    return run


def _product(case: Case, inputs: Inputs) -> Product:
    """All but the activation, in as few of torch's calls as can do it."""
    types, operands = set(case.operand_dtypes), inputs.factors(case)
    if case.groups:
        return _grouped_mm(case, inputs)
    if case.blocks:
        return _block_scaled_mm(case, inputs)
    if case.is_matrix_product and not case.accumulate:
        (a_term, b_term, d_term), (a, b) = case.terms, operands
        a, b = a if a_term[0] == d_term[0] else a.T, b if b_term[1] == d_term[1] else b.T
        is_8_bit = all(map(is_fp8, types)) or (types == {dtypes.int8} and case.result_dtype == dtypes.int32)
        if is_8_bit and not case.has_epilogue and (product := _8_bit_into(inputs.out, a, b)):
            return product
        if all(map(is_fp8, types)):
            return _scaled_mm(case, a, b, inputs)
        if types == {dtypes.int8}:
            return lambda: inputs.finish(case, int_mm(a, b))
    if (labels := _gemm_labels(case)) and _needs_gemm(case, operands[0].is_cuda):
        return _gemm(case, inputs, *labels)
    common = torch_dtype(_einsum_dtype(case))
    return lambda: inputs.finish(case, torch.einsum(case.equation, *(x.to(common) for x in operands)))


def _gemm_labels(case: Case) -> tuple[str, str, str] | None:
    """For a matrix product, with or without one batch mode: the labels of A, B and D in the order of `torch.bmm`."""
    if len(case.terms) != 3 or any(len(set(term)) != len(term) for term in case.terms):
        return None
    a, b, d = map(set, case.terms)
    l, m, n, k = ("".join(group) for group in (a & b & d, a - b, b - a, (a & b) - d))
    is_gemm = len(m) == len(n) == len(k) == 1 and len(l) <= 1 and d == set(l + m + n)
    return (l + m + k, l + k + n, l + m + n) if is_gemm else None


def _needs_gemm(case: Case, is_on_gpu: bool) -> bool:
    """Whether BLAS can do in one call what einsum would need a further pass for."""
    a, b = case.operand_dtypes
    result, problem = case.result_dtype, case.problem
    is_widened = is_on_gpu and a.size == 2 and result == dtypes.float32
    has_types = a == b and is_inexact(a) and a.size > 1 and (a == result or is_widened)
    has_types = has_types and problem.scalar == accumulator_for(a) and (not problem.c or problem.c.dtype == result)
    is_scaled = problem.scale_a or problem.scale_b
    return has_types and not is_scaled and (case.scalars != (1, 0) or case.has_out or is_widened)


def _gemm(case: Case, inputs: Inputs, a_labels: str, b_labels: str, d_labels: str) -> Product:
    def ordered(tensor: torch.Tensor, role: Role, labels: str) -> torch.Tensor:
        return tensor.permute([case.labels[role].index(label) for label in labels])

    (a, b), (alpha, beta), shape = inputs.factors(case), case.scalars, case.shapes[-1]
    a, b, result_dtype = ordered(a, "a", a_labels), ordered(b, "b", b_labels), torch_dtype(case.result_dtype)
    widening = {} if a.dtype == result_dtype else {"out_dtype": result_dtype}
    c = ordered(inputs.c.expand(shape), "d", d_labels) if beta else None
    if c is not None and case.labels["c"] == d_labels[1:] and a.ndim == 2 and not widening:
        c = c[0]  # cuBLAS fuses a bias that is given as a vector
    function: Callable[..., object] = torch.addmm if a.ndim == 2 else torch.baddbmm

    def run() -> torch.Tensor:
        result: torch.Tensor = a.new_empty(shape, dtype=result_dtype) if inputs.out is None else inputs.out
        d = ordered(result, "d", d_labels)
        function(d if c is None else c, a, b, alpha=alpha, beta=beta, out=d, **widening)
        return result

    return run


def _8_bit_into(out: torch.Tensor | None, a: torch.Tensor, b: torch.Tensor) -> Product | None:
    """With no copy of the result, if `out` is dense. torch writes rows, so columns take the transposed product."""
    if out is None or not (out.is_contiguous() or out.T.is_contiguous()):
        return None
    d, a, b = (out, a, b) if out.is_contiguous() else (out.T, b.T, a.T)
    one = torch.ones((), device=a.device)

    def run() -> torch.Tensor:
        if a.is_floating_point():
            scaled_mm(a.contiguous(), b.T.contiguous().T, one, one, out_dtype=d.dtype, out=d)
        else:
            int_mm(a, b, out=d)
        return out

    return run


def _scaled_mm(case: Case, a: torch.Tensor, b: torch.Tensor, inputs: Inputs) -> Product:
    def multiply(scale_a: torch.Tensor, scale_b: torch.Tensor, bias: torch.Tensor | None, dtype: DType) -> torch.Tensor:
        # It takes only operands that are contiguous along K.
        product: torch.Tensor = scaled_mm(
            a.contiguous(), b.T.contiguous().T, scale_a, scale_b, bias, out_dtype=torch_dtype(dtype)
        )
        return product

    (m, n), labels, (alpha, beta) = tuple(case.terms[-1]), case.labels, case.scalars
    one, scales = torch.ones((), device=a.device), (labels.get("scale_a"), labels.get("scale_b"))
    is_fused = alpha == 1 and (not beta or (beta == 1 and labels["c"] == n))
    if is_fused and scales in ((None, None), ("", ""), (m, n)):
        scale_a, scale_b = (one if scale is None else scale for scale in (inputs.scale_a, inputs.scale_b))
        return partial(multiply, scale_a, scale_b, inputs.c[0] if beta else None, case.result_dtype)
    return lambda: inputs.finish(case, multiply(one, one, None, dtypes.float32))


def scaled_mm_takes_blocks(case: Case) -> bool:
    """Whether it is an fp8 matrix product with 1x128 blocks of A and 128x128 blocks of B."""
    if not case.is_matrix_product or case.groups or case.accumulate or not all(map(is_fp8, case.operand_dtypes)):
        return False
    m, n = tuple(case.terms[-1])
    k = case.terms[0].replace(m, "")
    has_blocks = case.blocks == {"scale_a": {m: 1, k: _BLOCK}, "scale_b": {n: _BLOCK, k: _BLOCK}}
    return has_blocks and all(case.tensors[role][1] == dtypes.float32 for role in case.blocks)


def _block_scaled_mm(case: Case, inputs: Inputs) -> Product:
    """The scales are laid out beforehand: A's by columns, and B's along K, padded to a multiple of four."""
    (a_term, b_term, (m, n)), (a, b) = (case.terms[0], case.terms[1], tuple(case.terms[2])), inputs.operands
    a, of_a = (a, inputs.scale_a) if a_term[0] == m else (a.T, inputs.scale_a.T)
    b, of_b = (b, inputs.scale_b) if b_term[0] == n else (b.T, inputs.scale_b.T)
    scale_a = of_a.new_empty(of_a.T.shape).T.copy_(of_a)
    scale_b = of_b.new_zeros(len(of_b), round_up(of_b.shape[1], 4))[:, : of_b.shape[1]].copy_(of_b).T
    rest = inputs._replace(scale_a=None, scale_b=None)
    dtype = torch_dtype(case.result_dtype if case.scalars == (1, 0) else dtypes.float32)
    return lambda: rest.finish(case, scaled_mm(a.contiguous(), b.contiguous().T, scale_a, scale_b, out_dtype=dtype))


def grouped_mm_takes(case: Case) -> bool:
    """A plain bfloat16 matrix product for each group, with the ragged label or `by` first in every tensor.

    If the ragged label is innermost, the kernel asserts that each size is a multiple of 8, which ends the process.
    """
    assert case.groups
    label, by = case.groups.label, case.groups.by
    a, b, d = (term.replace(by, "") for term in case.terms)
    are_matrices = len(a) == len(b) == len(d) == 2 and len({*a, *b}) == 3 and set(d) == set(a) ^ set(b)
    is_ordered = all(term[0] in (label, by) for term in case.terms)
    has_rows = all(case.operand(role).spec.strides[0] > 1 for role in ("a", "b"))
    is_plain = not (case.has_epilogue or case.accumulate or case.has_out)
    is_bfloat16 = {*case.operand_dtypes, case.result_dtype} == {dtypes.bfloat16}
    return are_matrices and is_ordered and has_rows and is_plain and is_bfloat16


def _grouped_mm(case: Case, inputs: Inputs) -> Product:
    assert case.groups
    by, (m, n) = case.groups.by, tuple(case.terms[-1][-2:])

    def run() -> torch.Tensor:
        pairs = zip(case.terms, inputs.gathered(case).operands, strict=False)
        (a_term, a), (b_term, b) = sorted(pairs, key=lambda pair: m not in pair[0])
        a, b = a if a_term[0] == m else a.T, b if b_term.replace(by, "")[1] == n else b.mT
        product: torch.Tensor = grouped_mm(a, b, offs=inputs.ends)
        return product

    return run


def _einsum_dtype(case: Case) -> DType:
    """torch.einsum takes operands of one type, and sums in that type."""
    common, result = promote(case.operand_dtypes, torch_rules=True), case.result_dtype
    if case.accumulate or common.size > 1 or common == result:
        return case.accumulate or common
    return case.problem.accumulator if is_exact(common) else dtypes.bfloat16
