"""Launches of pack.cuh, which makes the copies around the tiled kernel."""

from functools import lru_cache
from itertools import pairwise
from struct import Struct

from einfold.core import dtypes
from einfold.core.dtypes import DType
from einfold.core.problem import Element, Modes, Problem, by_stride, size
from einfold.core.rounding import ceil_div
from einfold.engines.cuda import limits
from einfold.engines.cuda.decide.tiled.loads_and_stores import Producer
from einfold.engines.cuda.decide.tiled.mainloops import TF32, Form
from einfold.engines.cuda.decide.tiled.packing import copy_tilings
from einfold.engines.cuda.decide.tiled.tiling import Axis
from einfold.engines.cuda.gpu import VECTOR_BYTES
from einfold.engines.cuda.runtime.launch import Kernel, Launch, Places, Source

from . import params
from .fields import DIVISOR, OPERANDS, divisor

_THREADS = 256
_WIDEST_STRIP = 16  # in tiles. The blocks that run at once then cover long runs along both X and Y.
_BITS = {1: dtypes.uint8, 2: dtypes.uint16, 4: dtypes.uint32, 8: dtypes.uint64, 16: dtypes.complex128}

_HEAD = Struct(f"{OPERANDS} 4I {2 * DIVISOR} 3I q 2q2I")  # up to `space`
_A_AND_D = "q16xq16x"  # of the strides in each role
_AXIS, _CARRY = Struct(f"{2 * DIVISOR} 3I {_A_AND_D}"), Struct(f"{DIVISOR} {_A_AND_D}")
_CARRIES_AT = _HEAD.size + 3 * _AXIS.size
_NO_TAILS = 0, 0, 0, 0


def copy_launch(modes: Modes, source: Element, target: Element, places: Places, into: Producer | None = None) -> Launch:
    """From A's strides to D's. `into` is the producer that will load the copy, if it is an operand's."""
    problem = Problem(by_stride(modes, "d"), (), (), (), source, None, None, target, dtypes.float32, dtypes.float32)
    packing, from_size, to_size = into.packing if into else None, source.dtype.size, target.dtype.size
    form, padded = (packing.form, packing.padded_modes) if packing else (Form(target.dtype), ())
    x, y, along_y = copy_tilings(problem.m, source.dtype, form, padded)
    written = y if along_y else x
    has_padding = bool(padded) and written.axes[0].modes == padded  # which has space for a whole vector
    reads_vectors = x.vector_width("a", problem) == VECTOR_BYTES // from_size
    writes_vectors = has_padding or written.vector_width("d", problem) == VECTOR_BYTES // to_size
    plane_stride, tails = packing.elements * to_size if packing else 0, _NO_TAILS
    # TMA stops at the end of a line, but a gather reads whole vectors, so the rest of the last one must be written.
    if into and not (into.load.boxes or writes_vectors) and (line_bytes := size(padded) * to_size) % VECTOR_BYTES:
        lines = size(modes) // size(padded)
        tails = line_bytes, plane_stride // lines, lines, -line_bytes % VECTOR_BYTES

    groups = 0, len(x.axes), len(x.axes), len(x.axes) + len(y.axes)
    flags = reads_vectors, writes_vectors, along_y
    conjugates = source.conjugate | target.conjugate << 3
    strips = ceil_div(x.tiles, _WIDEST_STRIP) if along_y else 1
    strip_width = ceil_div(x.tiles, strips)
    blocks = strips * strip_width * y.tiles
    head = _HEAD.pack(conjugates, *groups, *divisor(strip_width), *divisor(y.tiles), *flags, plane_stride, *tails)
    axes, carries = _index_space(x.axes + y.axes, from_size, to_size)
    kernel, params_size = copy_source(source.dtype, form)
    packed = ((head + axes).ljust(_CARRIES_AT, b"\0") + carries).ljust(params_size, b"\0")
    shared_bytes = x.size * y.size * from_size + 2 * (x.size + y.size) * 8
    return Launch(kernel, packed, places, problem.scalar, False, blocks, _THREADS, shared_bytes)


@lru_cache(256)
def copy_source(source: DType, form: Form) -> Source:
    if form.planes > 1:
        conversion = params.template("Pieces", form.planes // 3)
    elif form.dtype in (source, TF32):  # TMA does the rounding to TF32
        conversion = params.template("Converted", _BITS[form.dtype.size], _BITS[form.dtype.size])
    else:
        conversion = params.template("Converted", source, form.dtype)
    x, y, _ = copy_tilings((), source, form)
    name = params.template("Pack", conversion, x.size, y.size)
    return Source(Kernel("pack.cuh", name), _CARRIES_AT + limits.MAX_MODES * _CARRY.size)


def _index_space(axes: tuple[Axis, ...], from_size: int, to_size: int) -> tuple[bytes, bytes]:
    """The axes and the carries."""
    packed = b""
    carries: list[bytes] = []
    for modes, tile in axes:
        first_carry, period = len(carries), 1
        for inner, outer in pairwise(modes):
            period *= inner.extent
            jump = (outer.a - inner.extent * inner.a) * from_size, (outer.d - inner.extent * inner.d) * to_size
            carries.append(_CARRY.pack(*divisor(period), *jump))
        extent = period * modes[-1].extent
        counts = *divisor(tile), *divisor(-(-extent // tile)), extent, first_carry, len(carries)
        packed += _AXIS.pack(*counts, modes[0].a * from_size, modes[0].d * to_size)
    return packed, b"".join(carries)
