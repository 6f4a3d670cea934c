"""Grouped products that are large enough for BLAS and the compiled kernels, and the memory that they take."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from backends import NUMPY, ints, on_hosts
from frontend.by_hand import check_contract

import einfold
from einfold import Groups, Spec
from einfold.engines.cpu.runtime import groups as runtime

KEPT, SUMMED = "tk,enk->tn", "tn,tk->enk"
SIZES = [700, 0, 1, 3, 150, 40]
ROWS = np.random.default_rng(0).integers(300, size=1500)


@on_hosts
@pytest.mark.parametrize("rows", [None, ROWS], ids=["in place", "gathered"])
def test_groups_of_every_route(on, rows):
    x, groups = ints(1500 if rows is None else 300, 96), Groups("t", by="e", sizes=SIZES, rows=rows)
    for c in None, ints(80):
        check_contract(on, KEPT, x, ints(6, 80, 96), "float32", c=c, groups=groups)
    check_contract(on, SUMMED, x, ints(1500, 80), "float32", groups=groups)


@pytest.mark.parametrize("order", "CF")
def test_a_small_workspace_gathers_a_few_rows_at_a_time(order):
    x, groups = np.asarray(ints(300, 8), order=order), Groups("t", by="e", sizes=SIZES, rows=ROWS)
    assert einfold.plan(KEPT, x, ints(6, 4, 8), groups=groups, workspace=1000).workspace_size == 31 * 8 * 4
    check_contract(NUMPY, KEPT, x, ints(6, 4, 8), "float32", controls={"workspace": 1000}, groups=groups)


def test_the_workspace_does_not_grow_with_the_rows():
    def workspace_size(rows):
        groups = Groups("t", by="e", ends=Spec(8, "int64"), rows=Spec(rows, "int64"))
        return einfold.plan(
            KEPT, Spec((99, 1024), "float32"), Spec((8, 64, 1024), "float32"), groups=groups
        ).workspace_size

    assert workspace_size(10**4) == workspace_size(10**7) == 8 << 20


def test_a_size_is_bound_once_whatever_the_routing_and_the_number_of_rows():
    w = ints(3, 11, 13)
    with mock.patch.object(runtime, "bind_group", wraps=runtime.bind_group) as bind_group:
        for sizes in [5, 9, 5], [9, 9, 9], [0, 5, 9]:
            check_contract(NUMPY, KEPT, ints(sum(sizes), 13), w, "float32", groups=Groups("t", by="e", sizes=sizes))
    assert bind_group.call_count == 2


def test_threads_with_routings_of_their_own_get_the_same_bits_as_one_thread():
    random = np.random.default_rng(1)
    x, w = random.standard_normal((300, 96), "float32"), random.standard_normal((6, 80, 96), "float32")

    def layer(shift):
        groups = Groups("t", by="e", sizes=np.roll(SIZES, shift), rows=np.roll(ROWS, shift))
        return einfold.contract(KEPT, x, w, groups=groups)

    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(layer, range(6)))
    for shift, result in enumerate(together):
        NUMPY.check(result, layer(shift))
