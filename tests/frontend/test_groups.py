"""`contract` with Groups, against a loop over the groups."""

import pickle
from unittest import mock

import array_api_strict
import numpy as np
import pytest
import torch
from backends import CUDA, CUPY, NUMPY, TORCH, capturing, everywhere, ints, on_hosts, on_torch, to_numpy
from frontend.by_hand import check_contract, moved, product_by_hand, scale_of

import einfold
from einfold import Groups, Spec
from einfold.engines.cuda.engine import CudaEngine
from einfold.engines.protocol import Schedule
from einfold.frontend import dispatch

KEPT, KEPT_IN_B, SUMMED = "tk,enk->tn", "enk,tk->tn", "tn,tk->enk"
SIZES = [9, 0, 1, 20, 0]  # and the last 10 rows are in no group
EXTENTS = {"t": 40, "e": 5, "n": 16, "k": 24}
ROWS = np.random.default_rng(0).integers(13, size=40)
gpu = pytest.mark.gpu
each_equation = pytest.mark.parametrize("subscripts", [KEPT, KEPT_IN_B, SUMMED])
kept_and_summed = pytest.mark.parametrize("subscripts", [KEPT, SUMMED])


def by_expert(**arrays):
    return Groups("t", by="e", **arrays)


def operands(subscripts, dtype="float32", source_rows=None, **extents):
    """`source_rows` is the extent of t in the first operand that has it."""
    terms, extents = subscripts.split("->")[0].split(","), EXTENTS | extents
    shapes = [[extents[label] for label in term] for term in terms]
    if source_rows:
        first = "t" not in terms[0]
        shapes[first][terms[first].index("t")] = source_rows
    return [ints(*shape, dtype=dtype, seed=index) for index, shape in enumerate(shapes)]


@everywhere
@each_equation
def test_each_group_meets_its_own_slice(on, subscripts):
    check_contract(on, subscripts, *operands(subscripts), "float32", groups=by_expert(sizes=SIZES))


@on_hosts
@kept_and_summed
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "complex64", "int8", "int64"])
def test_types(on, subscripts, dtype):
    result = "int32" if dtype == "int8" else dtype
    check_contract(on, subscripts, *operands(subscripts, dtype), result, groups=by_expert(sizes=SIZES))


@everywhere
@pytest.mark.parametrize(
    "form",
    [list, tuple, np.int8, np.uint64, lambda x: list(np.int8(x)), torch.tensor, array_api_strict.asarray],
    ids=["list", "tuple", "int8", "uint64", "list of int8", "torch", "DLPack"],
)
def test_runs_on_the_host_may_be_of_any_library(on, form):
    a, b = operands(KEPT, t=200)
    for runs in {"sizes": [100, 0, 50, 1, 9]}, {"ends": [3, 3, 70, 100, 127]}:
        groups = by_expert(**{name: form(numbers) for name, numbers in runs.items()})
        expected = product_by_hand(KEPT, a, b, groups=by_expert(**runs))
        on.check(einfold.contract(KEPT, on(a), on(b), groups=groups), expected.astype("float32"))


@everywhere
@each_equation
def test_rows_gather_the_first_operand_that_has_the_label(on, subscripts):
    a, b = operands(subscripts, source_rows=13)
    for rows in ROWS, np.repeat(ROWS, 2).astype("int32")[::2]:
        check_contract(on, subscripts, a, b, "float32", groups=by_expert(sizes=SIZES, rows=rows))


@everywhere
def test_a_gathered_operands_scale_is_gathered_and_other_scales_are_not(on):
    a, b = operands(KEPT, source_rows=13)
    scales = {"scale_a": scale_of("t", {"t": 13}), "scale_b": scale_of("t", EXTENTS)}
    check_contract(on, KEPT, a, b, "float32", groups=by_expert(sizes=SIZES, rows=ROWS), **scales)


@everywhere
def test_a_bias_and_a_scale_for_each_group(on):
    (a, b), bias, scale = operands(KEPT), ints(5, 1, 16), ints(5, 1, 1, seed=1)
    groups, controls = by_expert(sizes=SIZES), {"activation": "relu"}
    result = einfold.contract(KEPT, on(a), on(b), on(bias), scale_b=on(scale), groups=groups, beta=2, **controls)
    expected = product_by_hand(KEPT, a, b, c=bias, scale_b=scale, groups=groups, beta=2)
    assert not expected[30:].any()
    on.check(result, np.maximum(expected, 0).astype("float32"))


@everywhere
@pytest.mark.parametrize("count", [1, 5])
def test_a_bias_for_each_group_is_zero_past_the_last_end_whatever_its_strides(on, count):
    (a, b), bias = operands(KEPT, e=count), np.broadcast_to(abs(ints(16)) + 1, (count, 1, 16))
    result = einfold.contract(KEPT, on(a), on(b), on(bias), groups=by_expert(sizes=[4] * count))
    expected = product_by_hand(KEPT, a, b, c=bias, groups=by_expert(sizes=[4] * count))
    assert not expected[4 * count :].any()
    on.check(result, expected.astype("float32"))


@everywhere
@kept_and_summed
def test_what_no_group_reads_cannot_reach_the_result(on, subscripts):
    (a, b), groups = operands(subscripts), by_expert(sizes=SIZES)
    c, scale = (ints(40, 16), ints(40, 1)) if subscripts == KEPT else (ints(5, 16, 24), ints(5, 1, 1))
    expected = product_by_hand(subscripts, a, b, c=c, scale_a=scale, groups=groups).astype("float32")
    a[30:] = np.nan
    if subscripts == KEPT:
        b[1] = b[4] = scale[30:] = np.nan
    else:
        b[30:] = scale[1] = scale[4] = np.nan
    on.check(einfold.contract(subscripts, on(a), on(b), on(c), scale_a=on(scale), groups=groups), expected)


@everywhere
@kept_and_summed
@pytest.mark.parametrize("empty", "tenk")
def test_empty_modes(on, subscripts, empty):
    extents = EXTENTS | {empty: 0}
    sizes = [] if empty == "e" else [0] * 5 if empty == "t" else SIZES
    c = ints(extents["e"], 1, extents["n"]) if subscripts == KEPT else ints(extents["n"], 1)
    a, b = operands(subscripts, **extents)
    check_contract(on, subscripts, a, b, "float32", c=c, groups=by_expert(sizes=sizes))


@everywhere
def test_out_may_be_c_or_an_operand(on):
    (a, b), c, groups = operands(KEPT, n=24), ints(40, 24, seed=2), by_expert(sizes=SIZES)
    expected = product_by_hand(KEPT, a, b, c=c, groups=groups).astype("float32")
    for overwritten in 0, 2:
        arrays = [on(x.copy()) for x in (a, b, c)]
        on.check(einfold.contract(KEPT, *arrays, out=arrays[overwritten], groups=groups), expected)


@on_hosts
def test_out_may_cover_the_rows_or_the_sizes(on):
    (a, b), memory = operands(KEPT, "int64", source_rows=13), on(np.zeros((40, 16), "int64"))
    expected = product_by_hand(KEPT, a, b, groups=by_expert(sizes=SIZES, rows=ROWS)).astype("int64")
    memory[:, 0], memory[:5, 1] = on(ROWS), on(np.array(SIZES))
    groups = by_expert(sizes=memory[:5, 1], rows=memory[:, 0])
    on.check(einfold.contract(KEPT, on(a), on(b), out=memory, groups=groups), expected)


@on_torch
def test_conjugates_and_lazy_views(on):
    a, b = operands(KEPT, "complex64")
    out, groups = on(np.zeros((40, 16), "complex64")).conj(), by_expert(sizes=SIZES)
    einfold.contract(KEPT, on(a).conj(), on(b), conj_b=True, alpha=1j, out=out, groups=groups)
    on.check(out, product_by_hand(KEPT, a.conj(), b.conj(), alpha=1j, groups=groups).astype("complex64"))


def test_arrays_that_only_speak_dlpack():
    (a, b), lent = operands(KEPT, source_rows=13), array_api_strict.asarray
    groups = by_expert(sizes=SIZES, rows=ROWS)
    result = einfold.contract(KEPT, lent(a), lent(b), groups=moved(lent, groups, runs_too=True))
    NUMPY.check(np.from_dlpack(result), product_by_hand(KEPT, a, b, groups=groups).astype("float32"))


@everywhere
def test_a_new_routing_is_a_warm_call(on):
    a, b = operands(KEPT)
    check_contract(on, KEPT, a, b, "float32", groups=by_expert(sizes=SIZES))
    with mock.patch.object(dispatch, "load_call", side_effect=AssertionError):
        for sizes in [8] * 5, np.array([0, 0, 40, 0, 0]), [0] * 5:
            check_contract(on, KEPT, a, b, "float32", groups=by_expert(sizes=sizes))


@everywhere
def test_a_plan_takes_any_routing_and_its_own_workspace(on):
    a, b = operands(KEPT, source_rows=13)
    plan = einfold.plan(KEPT, on(a), on(b), groups=by_expert(ends=Spec(5, "int32"), rows=on(ROWS)))
    buffer = on(np.zeros(plan.workspace_size, "uint8"))
    for groups in by_expert(sizes=SIZES, rows=ROWS), by_expert(ends=[1, 2, 3, 4, 40], rows=ROWS[::-1].copy()):
        result = plan(on(a), on(b), groups=moved(on, groups), workspace=buffer)
        on.check(result, product_by_hand(KEPT, a, b, groups=groups).astype("float32"))


def test_a_plan_prints_its_groups_and_can_be_pickled():
    (a, b), groups = operands(KEPT, source_rows=13), by_expert(sizes=SIZES, rows=ROWS)
    plan = pickle.loads(pickle.dumps(einfold.plan(KEPT, a, b, groups=groups)))
    assert "groups of t by e | checked on the host | int64 rows gather from the 13 of A" in str(plan)
    NUMPY.check(plan(a, b, groups=groups), product_by_hand(KEPT, a, b, groups=groups).astype("float32"))


@pytest.mark.parametrize(("subscripts", "group"), [(KEPT, "m"), (KEPT_IN_B, "n"), (SUMMED, "k")])
def test_the_engine_finds_both_modes_even_with_extent_1(subscripts, group, monkeypatch):
    monkeypatch.setattr(CudaEngine, "schedule", lambda *_: Schedule(None, ()))
    specs = [Spec(x.shape, "bfloat16", device="h100") for x in operands(subscripts, t=1, e=1)]
    plan = einfold.plan(subscripts, *specs, groups=by_expert(sizes=Spec(1, "int32", device="h100")))
    (step,) = plan._program.steps
    assert "t" in [mode.label for mode in getattr(step.problem, group)]
    assert [mode.label for mode in step.problem.l] == ["e"]
    assert step.problem.grouping.are_sizes and not step.problem.grouping.on_host


@everywhere
@pytest.mark.parametrize(
    ("runs", "error", "message"),
    [
        ({"sizes": [9, -1, 1, 20, 0]}, ValueError, "sizes of index t must not be negative, but that of group 1 is -1"),
        ({"sizes": [9, 9, 9, 9, 5]}, ValueError, "sizes of index t add up to 41, which is more than its extent, 40"),
        ({"sizes": np.full(5, 2**62)}, ValueError, "sizes of index t add up to"),
        ({"sizes": [2**70, 0, 0, 0, 0]}, ValueError, "sizes of index t add up to"),
        ({"ends": [-1, 2, 3, 4, 5]}, ValueError, "ends of index t must start from 0 and never fall, .* group 0 is -1"),
        ({"ends": [1, 2, 3, 2, 5]}, ValueError, "never fall, but that of group 3 is 2"),
        ({"ends": [1, 2, 3, 4, 41]}, ValueError, "ends of index t reach 41"),
        ({"ends": [1, 2, 3, 4]}, ValueError, "ends of index t are 4 numbers, but index e is 5"),
        ({"ends": np.ones((5, 1), int)}, (TypeError, ValueError), "ends of index t must be a .*vector"),
        ({"ends": np.ones(5)}, TypeError, "ends of index t must be a list or a vector of integers"),
        ({"sizes": [1, 2, 3, 4, None]}, TypeError, "vector of integers"),
        ({"sizes": 5}, TypeError, "vector of integers"),
    ],
)
def test_bad_runs_on_the_host_leave_out_as_it_was(on, runs, error, message):
    a, b = map(on, operands(KEPT))
    out = on(np.zeros((40, 16), "float32"))
    einfold.contract(KEPT, a, b, out=out, groups=by_expert(**dict.fromkeys(runs, SIZES[1:2] * 5)))  # now it is warm
    out[...] = 7
    with pytest.raises(error, match=message):
        einfold.contract(KEPT, a, b, out=out, groups=by_expert(**runs))
    assert (to_numpy(out) == 7).all()


@on_hosts
@pytest.mark.parametrize("bad", [-1, 13, 2**40])
def test_a_bad_row_on_the_cpu_leaves_out_as_it_was(on, bad):
    (a, b), out, rows = operands(KEPT, source_rows=13), on(np.full((40, 16), 7, "float32")), ROWS.copy()
    rows[25] = bad
    with pytest.raises(ValueError, match=rf"rows of index t must be from 0 to 12, but rows\[25\] is {bad}"):
        einfold.contract(KEPT, on(a), on(b), out=out, groups=by_expert(sizes=SIZES, rows=on(rows)))
    assert (to_numpy(out) == 7).all()


@pytest.mark.parametrize(
    ("subscripts", "shapes", "options", "error", "message"),
    [
        ("tk,enk->etn", [(4, 3), (2, 5, 3)], {}, ValueError, "To cut index t into groups by e"),
        ("tk,nk->tn", [(4, 3), (5, 3)], {}, ValueError, "and e once in the third alone"),
        ("tk,tek->t", [(4, 3), (4, 2, 3)], {}, ValueError, "t must be once in each of two"),
        ("ttk,ek->t", [(4, 4, 3), (2, 3)], {}, ValueError, "t must be once in each of two"),
        ("t,t->ez", [(4,), (4,)], {}, ValueError, "Index z is in the output but in no operand"),
        ("te->t", [(4, 2)], {}, ValueError, "Groups of index t need two operands, not 1"),
        ("t,e,n->tn", [(4,), (2,), (3,)], {}, ValueError, "need two operands, not 3"),
        (KEPT, [(4, 3), (1, 5, 3)], {}, ValueError, "are 2 numbers, but index e is 1"),
        (KEPT, [(4, 3), (2, 5, 3)], {"c": ints(2, 5)}, ValueError, r"the shape \(2, 1, 5\). c\[:, None\]"),
        (KEPT, [(4, 3), (2, 5, 3)], {"c": ints(2, 4, 5)}, ValueError, "may not vary along both e and t"),
        (KEPT, [(4, 3), (2, 5, 3)], {"scale_a": scale_of("te", {"t": 4, "e": 2})}, ValueError, "along both e and t"),
        (KEPT, [(4, 3), (2, 5, 3)], {"rows": np.ones(4)}, TypeError, "rows of index t must be int32 or int64"),
        (KEPT, [(4, 3), (2, 5, 3)], {"rows": np.ones((4, 1), int)}, ValueError, "rows of index t must be a vector"),
        (KEPT, [(0, 3), (2, 5, 3)], {"rows": np.ones(4, int)}, ValueError, "all out of range"),
        (KEPT, [(4, 3), (2, 5, 3)], {"rows": TORCH(np.ones(4, int))}, TypeError, "but rows is from torch"),
        (KEPT, [(4, 3), (2, 5, 3)], {"rows": np.ones(4, int), "workspace": 8}, ValueError, "needs 12 bytes"),
        (SUMMED, [(4, 3), (4, 5)], {"rows": np.ones(1, int)}, ValueError, "t is 4 in operand 1, but there is 1 row"),
        (SUMMED, [(4, 3), (4, 5)], {"rows": np.ones(6, int)}, ValueError, "t is 6 in operand 0 but 4 in operand 1"),
    ],
)
def test_bad_calls(subscripts, shapes, options, error, message):
    options = dict(options)
    groups = by_expert(sizes=[0, 1], rows=options.pop("rows", None))
    with pytest.raises(error, match=message):
        einfold.contract(subscripts, *(ints(*shape) for shape in shapes), groups=groups, **options)


def test_bad_groups():
    a, b = operands(KEPT, "bool")
    with pytest.raises(ValueError, match="either sizes or ends"):
        by_expert()
    with pytest.raises(ValueError, match="either sizes or ends"):
        by_expert(sizes=[1], ends=[1])
    with pytest.raises(ValueError, match="one letter"):
        Groups("tk", by="e", sizes=[1])
    with pytest.raises(TypeError, match=r"groups must be an einfold\.Groups, not list"):
        einfold.contract(KEPT, a, b, groups=SIZES)
    with pytest.raises(TypeError, match="do not take a sum in bool"):
        einfold.contract(KEPT, a, b, groups=by_expert(sizes=SIZES))
    with pytest.raises(ValueError, match="add up to 45"):
        einfold.plan(KEPT, a, b, accumulate="int32", groups=by_expert(sizes=[9] * 5))


def test_a_workspace_may_not_cover_the_rows():
    (a, b), memory = operands(KEPT, source_rows=13), np.zeros(4096, "int64")
    with pytest.raises(ValueError, match="workspace overlaps rows"):
        einfold.contract(KEPT, a, b, workspace=memory, groups=by_expert(sizes=SIZES, rows=memory[:40]))


def test_a_plan_refuses_other_groups():
    a, b = operands(KEPT)
    plan = einfold.plan(KEPT, a, b, groups=by_expert(sizes=SIZES))
    with pytest.raises(ValueError, match="plan is for groups of t by e with runs on the host, not a call without"):
        plan(a, b)
    with pytest.raises(ValueError, match="not groups of t by e with runs on the host and with rows"):
        plan(a, b, groups=by_expert(sizes=SIZES, rows=ROWS))
    with pytest.raises(ValueError, match="plan is for a call without groups"):
        einfold.plan(KEPT, a, b)(a, b, groups=by_expert(sizes=SIZES))


@gpu
@pytest.mark.parametrize("on", [CUDA, CUPY], ids=["cuda", "cupy"])
@kept_and_summed
def test_runs_on_the_gpu(on, subscripts):
    a, b = operands(subscripts, source_rows=13)
    for runs in {"sizes": np.int32(SIZES)}, {"ends": np.repeat(np.cumsum(SIZES), 2)[::2]}:
        for runs_too in True, False:
            check_contract(on, subscripts, a, b, "float32", runs_too=runs_too, groups=by_expert(**runs, rows=ROWS))


@gpu
@kept_and_summed
def test_a_graph_sees_new_ends_and_rows(subscripts):
    a, b = operands(subscripts, source_rows=13)
    x, y, ends, rows = map(CUDA, (a, b, np.int32([1, 2, 3, 4, 5]), ROWS))
    einfold.contract(subscripts, x, y, groups=by_expert(ends=ends, rows=rows))
    graph = torch.cuda.CUDAGraph()
    with capturing(graph):
        result = einfold.contract(subscripts, x, y, groups=by_expert(ends=ends, rows=rows))
    for shift, sizes in enumerate([SIZES, [0, 40, 0, 0, 0], [0] * 5]):
        groups = by_expert(ends=np.cumsum(sizes), rows=np.roll(ROWS, shift))
        ends.copy_(CUDA(groups.ends)), rows.copy_(CUDA(groups.rows))
        graph.replay()
        CUDA.check(result, product_by_hand(subscripts, a, b, groups=groups).astype("float32"))


@gpu
@kept_and_summed
def test_the_gpu_clamps_bad_runs_and_reads_bad_rows_as_zeros(subscripts):
    (a, b), rows = operands(subscripts, source_rows=13), ROWS.copy()
    rows[[2, 11, 29]] = -1, 13, 2**40
    padded, good_rows = np.concatenate([a, 0 * a[:1]]), np.where((rows < 0) | (rows > 12), 13, rows)
    for runs, ends in [
        ({"ends": np.int64([-5, 12, 3, 2**40, 20])}, [0, 12, 12, 40, 40]),
        ({"sizes": np.int32([9, -4, 1, 2**31 - 1, 2**31 - 1])}, [9, 9, 10, 40, 40]),
    ]:
        groups = moved(CUDA, by_expert(**runs, rows=rows), runs_too=True)
        expected = product_by_hand(subscripts, padded, b, groups=by_expert(ends=ends, rows=good_rows))
        CUDA.check(einfold.contract(subscripts, CUDA(a), CUDA(b), groups=groups), expected.astype("float32"))


@gpu
def test_arrays_on_the_wrong_device_or_of_the_wrong_type():
    (a, b), sizes = operands(KEPT), np.array(SIZES)
    with pytest.raises(ValueError, match="operand 0 is on cpu but runs is on cuda"):
        einfold.contract(KEPT, TORCH(a), TORCH(b), groups=by_expert(sizes=CUDA(sizes)))
    with pytest.raises(ValueError, match="but rows is on cpu"):
        einfold.contract(KEPT, CUDA(a), CUDA(b), groups=by_expert(sizes=SIZES, rows=TORCH(ROWS)))
    with pytest.raises(TypeError, match="sizes of index t must be int32 or int64, not int16"):
        einfold.contract(KEPT, CUDA(a), CUDA(b), groups=by_expert(sizes=CUDA(sizes.astype("int16"))))
