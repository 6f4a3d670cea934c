"""The block-sparse kernels, each forced, on blocks with NaN between them."""

import numpy as np
import pytest
from devices import on_every_device, open_device
from sparse_problems import SparseCase, random_case

from einfold.core.dtypes import BY_NAME
from einfold.engines.cuda.bind.sparse import sparse_schedule
from einfold.engines.cuda.decide.sparse import decide_sparse
from einfold.engines.cuda.decide.sparse_tilings import tilings
from einfold.engines.cuda.engine import CudaEngine
from einfold.engines.cuda.gpu import H100

GUARD = 64


def run(case, device_name, kernels=None, gpu=None):
    """Returns the choice."""
    device, memory = open_device(device_name)
    choice = decide_sparse(case.problem, gpu or device.gpu, kernels if "b" in case.tensors else None)
    schedule = sparse_schedule(choice)
    launch = CudaEngine(device.gpu, device).load_sparse(schedule)(case.placements)
    copies = {id(tensor.buffer): memory(tensor.buffer) for tensor in case.tensors.values()}
    workspace = memory(np.full(schedule.workspace_size + GUARD, 255, np.uint8))
    launch(case.addresses(lambda buffer: copies[id(buffer)].address, workspace.address), case.alpha, case.beta, 0)
    case.check(copies[id(case.tensors["d"].buffer)].read())
    assert (workspace.read()[-GUARD:] == 255).all()
    return choice


KERNELS = [
    pytest.param(dtype, tiling, id=f"{dtype}-{tiling.rows}x{tiling.columns}" if tiling else f"{dtype}-loop")
    for dtype in ("float64", "complex128", "float32", "complex64")
    for tiling in (None, *tilings(BY_NAME[dtype], 3, H100))
]


@on_every_device
@pytest.mark.parametrize(("dtype", "tiling"), KERNELS)
def test_random_structures(device, dtype, tiling):
    for seed in range(25):
        run(random_case(seed, dtype, most=1500), device, [tiling])


@on_every_device
@pytest.mark.parametrize(("dtype", "tiling"), KERNELS)
@pytest.mark.parametrize(("order", "subscripts"), [("C", "mik,kjn->mijn"), ("F", "mik,kjn->mijn")])
def test_sectors_of_many_tiles_and_stages(device, dtype, tiling, order, subscripts):
    sections = {"m": (67, 3), "i": (2, 1), "k": (150, 9, 0, 2, 35), "j": (1, 2), "n": (37, 21)}
    run(SparseCase(subscripts, sections, dtype, order=order, c="own", factors="a", conjugated="b"), device, [tiling])


@on_every_device
@pytest.mark.parametrize(("dtype", "tiling"), KERNELS)
def test_a_long_sum_is_split(device, dtype, tiling):
    case = SparseCase("mkq,kqn->mn", {"m": (3, 2), "k": (700, 1, 90), "q": (5, 3), "n": (2, 3)}, dtype, c="out")
    assert run(case, device, [tiling], H100).parts[0].splits.max() > 1
