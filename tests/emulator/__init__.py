"""A Hopper GPU on the host, for the shipped kernel source.

`host/ptx.cuh` takes the place of the kernels' own, and calls the machine in `runtime/`. It checks indexing, layouts,
alignment and barriers. It knows nothing of speed, registers or memory ordering, so a missing proxy fence goes unseen.
Its tensor cores truncate their sums, but not bit for bit as the hardware does.

With EINFOLD_EMULATOR_SANITIZE=1 everything is built with AddressSanitizer, which Python must then preload:
`sanitizing_environment()` sets both.
"""

from .build import SANITIZING, sanitizing_environment
from .device import Emulator
from .fault import Fault
from .limits import require_launchable

__all__ = ["SANITIZING", "Emulator", "Fault", "require_launchable", "sanitizing_environment"]
