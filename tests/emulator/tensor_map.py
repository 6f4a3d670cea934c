"""cuTensorMapEncodeTiled: its rules, and the emulator's own 128 bytes, which `runtime/copies.cpp` reads."""

import struct
from math import prod

from .fault import require

_MAP = struct.Struct("Q5Q5Q5III12x")


def encode(tensor_map, address, shared_memory):
    extents, strides, box, swizzle = tensor_map.extents, tensor_map.strides, tensor_map.box, tensor_map.swizzle
    element = tensor_map.element_size
    line = box[0] * element
    rules = {
        "the kernels copy boxes of five dimensions": (len(extents), len(strides), len(box)) == (5, 4, 5),
        "elements must be UINT8, UINT16 or TFLOAT32": element in (1, 2, 4),
        "the address must be a multiple of 16": address and address % 16 == 0,
        "extents must be from 1 to 2^32": all(1 <= extent <= 2**32 for extent in extents),
        "strides must be multiples of 16 below 2^40": all(0 <= step < 2**40 and step % 16 == 0 for step in strides),
        "box sizes must be from 1 to 256": all(1 <= size <= 256 for size in box),
        "the box must fit in shared memory": prod(box) * element <= shared_memory,
        "a line of the box must be a multiple of 16 bytes": line % 16 == 0,
        "the swizzle must be 16 (none), 32, 64 or 128 bytes": swizzle in (16, 32, 64, 128),
        "a line of the box must be no wider than the swizzle": swizzle == 16 or line <= swizzle,
        "a line narrower than the swizzle has a layout that is not emulated": line >= swizzle,
        "L2 promotion must be 0, 64, 128 or 256 bytes": tensor_map.promotion in (0, 64, 128, 256),
    }
    for rule, holds in rules.items():
        require(holds, f"{rule}: {tensor_map} at {address:#x}")
    return _MAP.pack(address, *extents, element, *strides, *box, swizzle, element == 4)
