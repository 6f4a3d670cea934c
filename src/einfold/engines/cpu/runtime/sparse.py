"""Loads a block-sparse pass, and runs it on the pool of threads. Importing this module loads LLVM."""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from einfold.core.array_types import Ints
from einfold.core.dtypes import DType
from einfold.core.interop import numpy_dtype
from einfold.core.sparse.problem import Placements
from einfold.engines.cpu.bind.sparse import SparsePass
from einfold.engines.cpu.decide.sparse_route import Route, SparseMainloop
from einfold.engines.cpu.kernels.records import Job, Nest
from einfold.engines.cpu.kernels.sparse_records import GROUPS, Contraction, Task, Tensor
from einfold.engines.cpu.target import HUGE_PAGE_BYTES, Target, host
from einfold.engines.protocol import Addresses

from .jit import Kernel, kernel_address
from .launcher import shared_pool

_UNFETCHED_CACHES = 2  # a tensor that fills no more of the cores' caches is not worth fetching ahead


class _Kind(NamedTuple):
    """What a pass's kernels depend on."""

    mainloop: SparseMainloop
    dtype: DType
    target: Target
    roles: frozenset[str]

    @classmethod
    def of(cls, route: Route) -> "_Kind":
        return cls(route.mainloop, route.dtype, route.target, frozenset(route.tensors))


def sparse_kernels(only: SparsePass) -> tuple[Kernel, ...]:
    return tuple(dict.fromkeys([*_kernels(_Kind.of(only.route)).values(), _scheduler()]))


def _scheduler() -> Kernel:
    return Kernel("scheduler.scheduler", host())


def _kernels(kind: _Kind) -> dict[str, Kernel]:
    """By their fields in a `Contraction`, or by the tensor that they move."""
    mainloop, dtype, target, roles = kind
    kernels = {
        "work": Kernel("sparse_loops.loops", host()),
        "compensate": Kernel("reductions.compensate", target, (dtype,)),
        "epilogue": Kernel("epilogue.epilogue", target, (dtype, dtype, ("c",) * ("c" in roles), None)),
        "add": Kernel("epilogue.epilogue", target, (dtype, dtype, ("c",), None)),
        **dict.fromkeys(sorted(roles), Kernel("sparse_pack.pack", target, (dtype, target.lanes(dtype)))),
    }
    kernels["d"] = Kernel("sparse_pack.unpack", target, (dtype,))
    if mainloop == "tiles":
        kernels["b"] = Kernel("sparse_pack.pack", target, (dtype, target.tile(dtype)[1]))
        return kernels | {"compute": Kernel("mainloops.multiply", target, (dtype, False))}
    return kernels | {"compute": Kernel(f"reductions.reduce_{mainloop}", target, (dtype, "b" in roles))}


@cache
def _kernel_addresses(kind: _Kind) -> dict[str, int]:
    addresses = {name: kernel_address(kernel) for name, kernel in _kernels(kind).items()}
    return addresses | {name: kernel_address(_scheduler(), name) for name in ("recruit", "poll")}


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
        route, kernels = only.route, _kernel_addresses(_Kind.of(only.route))
        self.only, self.scalar, self.touched = only, numpy_dtype(route.dtype), _bytes_to_touch(only)
        self._memory = _Memory()
        address = self._memory.address
        lanes, (height, width) = route.target.lanes(route.dtype), route.target.tile(route.dtype)
        groups = [(address(starts), address(extents), extents.shape[1]) for extents, starts, _ in route.groups.values()]
        self.record = Contraction(
            Nest(**{name: kernels[name] for name in ("work", "compute", "compensate", "epilogue")}),
            *(address(groups), address(only.tasks), only.tasks.shape[1], address(only.claims), len(only.claims) - 1),
            has_tiles=route.mainloop == "tiles",
            may_copy=route.mainloop == "rows" and "b" not in route.tensors,
            element_bytes=route.dtype.size,
            lanes=lanes,
            tile_rows=height * lanes,
            width=width,
            ones=address([1, 1], self.scalar),
            zero=address([0], self.scalar),
            **{name: kernels[name] for name in ("add", "recruit", "poll")},
            **{name: self._tensor(name, kernels[name]) for name in route.tensors},
        )
        shared_pool()

    def launcher(self, placements: Placements) -> "SparseLauncher":
        return SparseLauncher(self, placements)

    def _tensor(self, name: str, move: int) -> Tensor:
        """C's panel is laid out as D's, and in a loop nest B's is as A's."""
        problem, route, address = self.only.problem, self.only.route, self._memory.address
        (role, shares, strides), size = route.tensors[name], route.dtype.size
        panel, axes = {"b": "b" if route.mainloop == "tiles" else "a", "c": "d"}.get(name, name), []
        for group, share in shares.items():
            in_panel = getattr(Task, f"{panel}_{group}").offset
            axes.append((GROUPS.index(group), in_panel, address(share), address(strides[group] * size)))
        table = problem.tables[role]
        return Tensor(
            *(move, getattr(Job, role).offset, address(axes), address(table.blocks)),
            conjugates=role in problem.conjugated,
            is_fetched=int(table.sizes.sum()) * size > _UNFETCHED_CACHES * route.target.cache_bytes,
        )


class SparseLauncher:
    """Nothing in it changes once it is made, so any number of threads may call it at once."""

    def __init__(self, tables: SparseTables, placements: Placements) -> None:
        only, self._record, self._memory = tables.only, Contraction.from_buffer_copy(tables.record), _Memory()
        self._tables, self._address, self._has_c = tables, ctypes.addressof(self._record), "c" in only.route.tensors
        self._threads, self._cycles, self._counters_bytes = only.threads, only.cycles, only.counters_bytes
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
        shared_pool().run(self._address, (a, b, c, d, workspace, 0), scalars, self._threads, self._cycles)


def _bytes_to_touch(only: SparsePass) -> Ints | None:
    """Those of each block of D, if enough threads will write enough of them to get in each other's way."""
    d = only.problem.tables["d"]
    if only.threads <= 2 or any(strides.min() < 0 for strides in d.strides.values()):
        return None
    nbytes = np.empty_like(d.sizes)
    nbytes[d.blocks] = d.sizes * only.route.dtype.size
    return nbytes if nbytes.sum() >= 2 * HUGE_PAGE_BYTES else None
