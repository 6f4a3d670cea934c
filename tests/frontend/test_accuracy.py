"""What each precision promises on the GPU, against products in double precision and beside cuBLAS."""

import pytest
import torch
from backends import torch_fp32_precision

import einfold
from einfold.testing import assert_allclose

pytestmark = pytest.mark.gpu

single_precision = pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=["f32", "c64"])
COMPUTE_BOUND = (2048, 2048, 512)
SHAPES = [COMPUTE_BOUND, (512, 512, 2**20), (2048, 2048, 16), (8, 4096, 4096), (16, 32, 2**20)]  # M, N, K
PIECE = 2**16  # of K, so that the wide copies stay small


@pytest.fixture(autouse=True)
def repeatable_and_without_tf32():
    torch.manual_seed(0)
    with torch_fp32_precision("ieee"):
        yield
    torch.cuda.empty_cache()


def normal(m, n, k, dtype):
    return torch.randn(m, k, dtype=dtype, device="cuda"), torch.randn(k, n, dtype=dtype, device="cuda")


def positive(m, n, k, dtype):
    """Nothing cancels, so a sum that truncates drifts."""
    return torch.rand(m, k, dtype=dtype, device="cuda"), torch.rand(k, n, dtype=dtype, device="cuda")


def spread_over(values, lowest, highest):
    return values.mul_(torch.empty(values.shape, device="cuda").uniform_(lowest, highest).exp2_())


def wide(m, n, k, dtype):
    return [spread_over(values, -20, 20) for values in normal(m, n, k, dtype)]


def extreme(m, n, k, dtype):
    return [spread_over(values, -120, 60) for values in normal(m, n, k, dtype)]


def extreme_rows(m, n, k, dtype):
    """A whole row is tiny, so that no large term hides what happens to the small ones."""
    a, b = normal(m, n, k, dtype)
    rows, columns = torch.linspace(-120, 60, m, device="cuda"), torch.linspace(0, 40, n, device="cuda")
    return a.mul_(rows.exp2()[:, None]), b.mul_(columns.exp2())


def errors(a, b, *results):
    """For each result, the RMS and the largest of its elements' errors over |A| |B|."""
    double = torch.complex128 if a.is_complex() else torch.float64
    exact = magnitude = 0
    for x, y in zip(a.split(PIECE, 1), b.split(PIECE, 0), strict=True):
        x, y = x.to(double), y.to(double)
        exact, magnitude = exact + x @ y, magnitude + x.abs() @ y.abs()
    relative = [(result - exact).abs() / magnitude for result in results]
    return [(each.square().mean().sqrt().item(), each.max().item()) for each in relative]


def parts(values):
    return torch.view_as_real(values) if values.is_complex() else values


@single_precision
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "x".join(map(str, shape)))
@pytest.mark.parametrize("operands", [normal, positive, wide, extreme, extreme_rows])
def test_highest_has_at_most_twice_the_error_of_cublas(operands, shape, dtype):
    a, b = operands(*shape, dtype)
    (rms, largest), (cublas_rms, cublas_largest) = errors(a, b, einfold.gemm(a, b, precision="highest"), a @ b)
    assert rms <= 2 * cublas_rms
    assert largest <= 2 * cublas_largest


@single_precision
@pytest.mark.parametrize(
    "exponents", [(100, 150), (0, 0), (0, 30), (254, 254), (0, 254)], ids=["usual", "subnormal", "tiny", "huge", "any"]
)
def test_multiplying_by_an_identity_is_exact(exponents, dtype):
    """`exponents` is the range of the biased exponent field. All the other bits are random."""
    identity = torch.eye(2048, dtype=dtype, device="cuda")
    a = torch.empty_like(identity)
    bits, (lowest, highest) = parts(a).view(torch.int32), exponents
    bits.random_(lowest << 23, (highest + 1) << 23)
    parts(a)[torch.rand(bits.shape, device="cuda") < 0.5] *= -1
    assert torch.equal(einfold.gemm(a, identity, precision="highest"), a)
    assert torch.equal(einfold.gemm(identity, a, precision="highest"), a)


@single_precision
@pytest.mark.parametrize("shape", [COMPUTE_BOUND, (8, 4096, 4096)], ids=["compute-bound", "skinny"])
def test_inf_and_nan_land_where_they_should(shape, dtype):
    a, b = normal(*shape, dtype)
    a[1, 3] = a[5, 7] = torch.inf
    a[5, 300] = b[11, 1500] = -torch.inf
    a[6, 400] = b[9, 100] = torch.nan
    b[3, 200], b[3, 201] = 0, 1  # Inf times 0 is NaN, but Inf times a number whose low bits are 0 is not
    if a.is_complex():  # by parts, as cuBLAS's multiplication by an alpha of 1 + 0j turns Inf into NaN
        (a_re, a_im), (b_re, b_im) = (parts(values).double().unbind(-1) for values in (a, b))
        expected = torch.stack([a_re @ b_re - a_im @ b_im, a_re @ b_im + a_im @ b_re], -1)
    else:
        expected = a.double() @ b.double()
    result = parts(einfold.gemm(a, b, precision="highest"))
    assert all(kind(expected).any() for kind in (torch.isnan, torch.isposinf, torch.isneginf))
    assert_allclose(result, expected, rtol=0, atol=2e-3)


@single_precision
@pytest.mark.parametrize("operands", [normal, positive, wide])
def test_high_is_within_the_error_of_tf32(operands, dtype):
    a, b = operands(*COMPUTE_BOUND, dtype)
    [(_, largest)] = errors(a, b, einfold.gemm(a, b, precision="high"))
    assert largest <= 2 * 2**-10 + 2**-14  # each factor keeps 10 fraction bits, and the sum is rounded


def test_none_follows_torchs_setting_from_call_to_call():
    a, b = normal(*COMPUTE_BOUND, torch.float32)
    results = {"ieee": einfold.gemm(a, b, precision="highest"), "tf32": einfold.gemm(a, b, precision="high")}
    assert not torch.equal(*results.values())
    plan = einfold.plan("ik,kj", a, b)
    for setting in ("ieee", "tf32", "ieee"):
        with torch_fp32_precision(setting):
            assert torch.equal(einfold.gemm(a, b), results[setting])
            assert torch.equal(einfold.matmul(a, b), results[setting])
            assert torch.equal(einfold.gemm(a, b, precision="highest"), results["ieee"])
            # A plan keeps to its workspace, so its TF32 kernel need not be the same one.
            assert torch.equal(plan(a, b), results["ieee"]) == (setting == "ieee")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=["e4m3", "e5m2"])
def test_a_long_fp8_sum_does_not_drift(dtype):
    """The tensor cores keep about 14 bits of an fp8 sum. Left there to the end, this one loses several per cent."""
    a, b = (torch.rand(2048, 2**16, device="cuda").to(dtype) for _ in range(2))
    result = einfold.contract("mk,nk->mn", a, b, out_dtype=torch.float32, config=einfold.Config(split_k=1))
    [(_, largest)] = errors(a.float(), b.float().T, result)
    assert largest <= 2**-9  # less than rounding to bfloat16 costs
