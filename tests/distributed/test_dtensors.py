import pytest
import torch
from sharded_problems import Problem, assert_equal
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from einfold.distributed import Schedule, contract, gemm

# Of A, B and the result.
PLACEMENTS = {
    Schedule.ALL_GATHER_A: (Shard(0), Shard(1), Shard(1)),
    Schedule.ALL_GATHER_B: (Shard(0), Shard(1), Shard(0)),
    Schedule.REDUCE_SCATTER_A: (Shard(1), Shard(0), Shard(0)),
    Schedule.REDUCE_SCATTER_B: (Shard(1), Shard(0), Shard(1)),
}


def spread(group, whole, placement, device="cpu"):
    mesh = DeviceMesh.from_group(group, device)
    return distribute_tensor(whole.float(), mesh, [placement], src_data_rank=None)


def train_a_layer(group, schedule, device="cpu", transport=None):
    problem = Problem.gemm(schedule, 7, 5, 4, c_term="n")
    *whole, upstream = problem.draw(0)
    *of_operands, of_result = PLACEMENTS[schedule]
    of_bias = Shard(0) if of_result == Shard(1) else Replicate()
    pairs = zip(whole, (*of_operands, of_bias), strict=True)
    inputs = [spread(group, *pair, device).requires_grad_() for pair in pairs]

    d = gemm(*inputs, schedule=schedule, transport=transport)
    d.backward(spread(group, upstream, Replicate(), device))

    a_gradient, b_gradient, _, wanted = problem.solve(*whole, upstream)
    assert isinstance(d, DTensor)
    assert (d.placements, d.device.type) == ((of_result,), device)
    found = [x.full_tensor().double().cpu() for x in (d, *(x.grad for x in inputs))]
    assert_equal(found, [wanted, a_gradient, b_gradient, upstream.sum(0)])


@pytest.mark.parametrize("schedule", Schedule)
def test_uneven_dtensors_in_and_out_forward_and_backward(pool, schedule):
    pool.run(3, train_a_layer, schedule)


def project_heads(group, device="cpu", transport=None):
    problem = Problem("bshd,hde->bse", dict(zip("bshde", (2, 3, 2, 2, 3), strict=True)), "reduce-scatter-a", "s", "h")
    whole = problem.draw(0)
    x = spread(group, whole[0], Shard(0), device).redistribute(placements=[Replicate()], async_op=True)
    x, weight = x.redistribute(placements=[Shard(2)]), spread(group, whole[1], Shard(0), device)
    out, options = spread(group, whole[-1], Shard(1), device), {"schedule": problem.schedule, "transport": transport}
    assert contract(problem.equation, x, weight, along="s", out=out, **options) is out
    assert_equal(out.full_tensor().double().cpu(), problem.solve(*whole)[-1])


def test_an_equation_into_a_dtensor(pool):
    pool.run(2, project_heads)


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["symmetric", "nccl"])
def test_dtensors_on_a_gpu_between_torchs_own_collectives(fresh_pool, transport):
    for schedule in Schedule:
        fresh_pool.run(3, train_a_layer, schedule, "cuda", transport, backend="nccl")
    fresh_pool.run(3, project_heads, "cuda", transport, backend="nccl")


def misplace(group):
    rows, columns, copies = (spread(group, torch.ones(4, 4), each) for each in (Shard(0), Shard(1), Replicate()))
    for operands, options, error, message in (
        ((rows, copies), {}, ValueError, r"needs a sharded along m, and b along a label that a lacks, .* Replicate"),
        ((rows, rows), {}, ValueError, "along a label that a lacks"),
        ((rows, columns), {"schedule": "reduce-scatter-a"}, ValueError, "along the same summed label"),
        ((rows, torch.ones(4, 2)), {}, TypeError, "b must be one too"),
        ((rows, columns, copies), {}, ValueError, r"c must .* Shard\(dim=1\)"),
        ((rows, columns), {"out": rows}, ValueError, r"out must .* Shard\(dim=1\)"),
        ((rows, columns), {"group": group}, ValueError, "leave out group"),
    ):
        with pytest.raises(error, match=message):
            gemm(*operands, **{"schedule": "all-gather-a"} | options)


def test_placements_that_do_not_suit_the_schedule_are_refused(pool):
    pool.run(2, misplace)
