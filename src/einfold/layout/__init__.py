"""The layout algebra of CuTe: nested shapes and strides, their composition and tiling, and swizzles."""

from .algebra import coalesce, complement, composition, left_inverse, right_inverse
from .notation import parse
from .strided import Layout
from .swizzle import Swizzle, SwizzledLayout
from .tiles import (
    blocked_product,
    flat_divide,
    flat_product,
    logical_divide,
    logical_product,
    raked_product,
    tiled_divide,
    tiled_product,
    zipped_divide,
    zipped_product,
)

__all__ = [
    "Layout",
    "Swizzle",
    "SwizzledLayout",
    "blocked_product",
    "coalesce",
    "complement",
    "composition",
    "flat_divide",
    "flat_product",
    "left_inverse",
    "logical_divide",
    "logical_product",
    "parse",
    "raked_product",
    "right_inverse",
    "tiled_divide",
    "tiled_product",
    "zipped_divide",
    "zipped_product",
]
