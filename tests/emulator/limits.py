"""What the driver checks before it launches a kernel."""

from . import tensor_map
from .fault import require

_MAX_PARAMS_BYTES = 32764  # since CUDA 12.1
_ALIGNED_BASE = 2**20


def require_launchable(launch, gpu):
    """It needs no compiled kernel, and takes the call's addresses to be aligned."""
    blocks, threads, cluster = launch.blocks, launch.threads, launch.cluster
    require(1 <= threads <= 1024, f"a block cannot have {threads} threads")
    require(1 <= blocks < 2**31, f"a grid cannot have {blocks} blocks")
    require(1 <= cluster <= 8 and blocks % cluster == 0, f"{blocks} blocks do not make clusters of {cluster}")
    require(0 <= launch.shared_memory <= gpu.shared_memory, f"no block has {launch.shared_memory} bytes")
    require(len(launch.params) <= _MAX_PARAMS_BYTES, f"{len(launch.params)} bytes of parameters are too many")
    require(gpu.capability >= (9, 0) or (cluster == 1 and not launch.maps), f"{gpu.name} has no clusters and no TMA")
    for description in launch.maps:
        tensor_map.encode(description, _ALIGNED_BASE + description.place.offset, gpu.shared_memory)
