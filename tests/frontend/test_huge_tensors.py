"""Tensors of more than 2^32 elements, so that neither a signed nor an unsigned 32-bit offset reaches their ends.

Their rows repeat with a prime period. An offset that wraps lands on another row of the pattern, and one small product
gives the whole of the right answer.
"""

import pytest
import torch

import einfold
from einfold import Config
from einfold.testing import assert_equal, fill_integers

pytestmark = pytest.mark.gpu

PERIOD = 1021
REPEATS = 8 * (2**26 // PERIOD + 8)
ROWS = REPEATS * PERIOD  # a little over 2^29


@pytest.fixture(autouse=True)
def with_the_memory_to_spare():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB of free GPU memory")
    yield
    torch.cuda.empty_cache()


def small_ints(*shape, dtype=torch.bfloat16):
    return fill_integers(torch.empty(shape, dtype=dtype, device="cuda"), seed=shape)


def tall_matrix(columns, column_major):
    shape = (columns, ROWS) if column_major else (ROWS, columns)
    matrix = torch.full(shape, torch.nan, dtype=torch.bfloat16, device="cuda")
    return matrix.T if column_major else matrix


def periods(matrix):
    return matrix.unflatten(0, (REPEATS, PERIOD))


@pytest.mark.parametrize("family", ["wgmma", "mma.sync", "streaming", "general"])
@pytest.mark.parametrize(
    ("k", "n", "column_major"), [(8, 4, False), (4, 8, False), (8, 8, True)], ids=["operand", "result", "strides"]
)
def test_a_huge_product(family, k, n, column_major):
    pattern, b = small_ints(PERIOD, k), small_ints(k, n)
    a, out = tall_matrix(k, column_major), tall_matrix(n, column_major)
    periods(a).copy_(pattern)
    einfold.gemm(a, b, out=out, config=Config(family=family), workspace=0)
    assert_equal(periods(out), (pattern @ b).expand(REPEATS, PERIOD, n))


@pytest.mark.parametrize("family", ["streaming", "general"])
def test_a_huge_sum(family):
    pattern = small_ints(PERIOD, dtype=torch.int8)
    a = pattern.repeat(8 * REPEATS)
    a[-1] += 100
    total = einfold.contract("i->", a, accumulate="int64", out_dtype="int64", config=Config(family=family)).item()
    assert total == 8 * REPEATS * pattern.sum().item() + 100
