"""Loads a block-sparse pass, and runs it on the pool of threads. Importing this module loads LLVM."""

import ctypes
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from einfold.core.dtypes import DType
from einfold.core.interop import numpy_dtype
from einfold.core.sparse.index_arrays import Ints
from einfold.core.sparse.problem import Placements
from einfold.engines.cpu.bind.sparse import SparsePass
from einfold.engines.cpu.decide.sparse_route import SparseMainloop
from einfold.engines.cpu.decide.sparse_tasks import ACCUMULATORS_BYTES, CHUNK_BYTES, COLUMNS_BYTES
from einfold.engines.cpu.kernels.records import Job, Nest
from einfold.engines.cpu.kernels.sparse_records import GROUPS, Contraction, Task, Tensor
from einfold.engines.cpu.target import HUGE_PAGE_BYTES, Target, host
from einfold.engines.protocol import Addresses

from .jit import Kernel, kernel_address
from .launcher import shared_pool

_FRAME_BYTES = 4096
_PANEL_BYTES = {
    "tables": (1 << 20) - _FRAME_BYTES,
    "a": CHUNK_BYTES,
    "c": CHUNK_BYTES,
    "b": COLUMNS_BYTES,
    "accumulators": ACCUMULATORS_BYTES // 2,
    "totals": ACCUMULATORS_BYTES // 2,
}
_PANELS = {
    f"panel_{name}": _FRAME_BYTES + sum([*_PANEL_BYTES.values()][:index]) for index, name in enumerate(_PANEL_BYTES)
}


def _kernels(mainloop: SparseMainloop, dtype: DType, target: Target, roles: frozenset[str]) -> dict[str, Kernel]:
    lanes, has_tiles = target.lanes(dtype), mainloop == "tiles"
    kernels = {
        "work": Kernel("sparse_loops.loops", host()),
        "compute": Kernel("mainloops.multiply", target, (dtype, False))
        if has_tiles
        else Kernel(f"reductions.reduce_{mainloop}", target, (dtype, "b" in roles)),
        "compensate": Kernel("reductions.compensate", target, (dtype,)),
        "epilogue": Kernel("epilogue.epilogue", target, (dtype, dtype, ("c",) * ("c" in roles), None)),
        "add": Kernel("epilogue.epilogue", target, (dtype, dtype, ("c",), None)),
        "d": Kernel("sparse_pack.unpack", target, (dtype,)),
    }
    for role in sorted(roles - {"d"}):
        width = target.tile(dtype)[1] if has_tiles and role == "b" else lanes
        kernels[role] = Kernel("sparse_pack.pack", target, (dtype, width))
    return kernels


def _kind(only: SparsePass) -> tuple[SparseMainloop, DType, Target, frozenset[str]]:
    return only.route.mainloop, only.route.dtype, only.route.target, frozenset(only.route.tensors)


def all_kernels(only: SparsePass) -> tuple[Kernel, ...]:
    return tuple(dict.fromkeys([*_kernels(*_kind(only)).values(), Kernel("scheduler.scheduler", host())]))


@lru_cache(256)
def _kernel_addresses(*kind: Any) -> dict[str, int]:
    addresses = {name: kernel_address(kernel) for name, kernel in _kernels(*kind).items()}
    return addresses | {
        name: kernel_address(Kernel("scheduler.scheduler", host()), name) for name in ("recruit", "poll")
    }


class _Memory:
    """Keeps arrays alive for the kernels."""

    def __init__(self) -> None:
        self._arrays: list[NDArray[Any]] = []

    def address(self, values: Any, dtype: Any = np.int64) -> int:
        self._arrays.append(array := np.ascontiguousarray(values, dtype))
        address: int = array.__array_interface__["data"][0]
        return address


class SparseTables:
    """Owns all of a `Contraction` that does not depend on where the blocks are."""

    def __init__(self, only: SparsePass) -> None:
        problem, route, kernels = only.problem, only.route, _kernel_addresses(*_kind(only))
        self.only, self._memory, self.scalar = only, _Memory(), numpy_dtype(route.dtype)
        address, size, has_tiles = self._memory.address, route.dtype.size, route.mainloop == "tiles"
        groups = [
            (address(each.starts), address(each.extents), each.extents.shape[1]) for each in route.groups.values()
        ]
        self.record = Contraction(
            Nest(**{name: kernels[name] for name in ("work", "compute", "compensate", "epilogue")}),
            *(address(groups), address(only.tasks), only.tasks.shape[1], address(only.claims), len(only.claims) - 1),
            has_tiles=has_tiles,
            may_copy=route.mainloop == "rows" and "b" not in route.tensors,
            element_bytes=size,
            lanes=route.target.lanes(route.dtype),
            width=route.target.tile(route.dtype)[1],
            ones=address([1, 1], self.scalar),
            zero=address([0, 0]),
            **{name: kernels[name] for name in ("add", "recruit", "poll")},
            **_PANELS,
        )
        for name, tensor in route.tensors.items():
            panel, axes = "d" if name == "c" else "a" if name == "b" and not has_tiles else name, []
            for group, blocks in tensor.blocks.items():
                in_panel = getattr(Task, f"{panel}_{group}").offset
                axes.append((GROUPS.index(group), in_panel, address(blocks), address(tensor.strides[group] * size)))
            in_job, blocks = getattr(Job, tensor.role).offset, problem.tables[tensor.role].blocks
            record = Tensor(kernels[name], in_job, address(axes), address(blocks))
            record.conjugates = tensor.role in problem.conjugated
            setattr(self.record, name, record)
        self.touched = _bytes_to_touch(only)
        shared_pool()

    def launcher(self, placements: Placements) -> "SparseLauncher":
        return SparseLauncher(self, placements)


class SparseLauncher:
    """Nothing in it changes once it is made, so any number of threads may call it at once."""

    def __init__(self, tables: SparseTables, placements: Placements) -> None:
        only, self._record, self._memory = tables.only, Contraction.from_buffer_copy(tables.record), _Memory()
        self._tables, self._address, self._has_c = tables, ctypes.addressof(self._record), "c" in only.route.tensors
        self._threads, self._counters_bytes = only.threads, only.counters_bytes
        for name, tensor in only.route.tensors.items():
            record, (offsets, factors) = getattr(self._record, name), placements[tensor.role]
            record.offsets = self._memory.address(offsets)
            if factors is not None:
                record.factors = self._memory.address(factors, tables.scalar)
        starts, nbytes = placements["d"].offsets, tables.touched
        if nbytes is not None and (starts[:-1] + nbytes[:-1] == starts[1:]).all():  # or its gaps might not be memory
            self._record.touched_from, self._record.touched_bytes = starts[0], starts[-1] + nbytes[-1] - starts[0]

    def __call__(self, addresses: Addresses, alpha: Any, beta: Any, stream: int) -> None:
        a, b, c, d, _, _, workspace = addresses
        scalars = np.array([alpha, beta], self._tables.scalar).tobytes() if self._has_c or alpha != 1 else None
        if self._counters_bytes:
            ctypes.memset(workspace, 0, self._counters_bytes)
        shared_pool().run(self._address, (a, b, c, d, workspace, 0), scalars, self._threads)


def _bytes_to_touch(only: SparsePass) -> Ints | None:
    """Those of each block of D, if enough threads will write enough of them to get in each other's way."""
    d = only.problem.tables["d"]
    if only.threads <= 2 or any(strides.min() < 0 for strides in d.strides.values()):
        return None
    nbytes = np.empty_like(d.sizes)
    nbytes[d.blocks] = d.sizes * only.route.dtype.size
    return nbytes if nbytes.sum() >= 2 * HUGE_PAGE_BYTES else None
