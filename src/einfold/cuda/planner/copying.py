"""Launches of the kernel that copies a tensor to another layout."""

from math import gcd

from ... import dtypes
from ...dtypes import DType
from ...problem import Element, Mode, Modes, Problem, size
from ..gpu import BANDWIDTH
from ..launch import Kernel, Launch, Places
from . import params, rates
from .family import TF32, Form
from .params import template
from .tiling import WORD_BYTES, Tiling, by_stride, contiguous_prefix, without

_THREADS = 256
_TILES = {1: (128, 128), 2: (64, 128), 4: (64, 64), 8: (32, 64), 16: (32, 32)}  # X and Y, by the source's size
_BITS = {1: dtypes.uint8, 2: dtypes.uint16, 4: dtypes.uint32, 8: dtypes.uint64, 16: dtypes.complex128}
MOST_ELEMENTS = params.MAX_INDEX - 128


def ideal_seconds(bytes_moved: float) -> float:
    return rates.EXTRA_LAUNCH_SECONDS + bytes_moved / (rates.COPY_SHARE * BANDWIDTH)


def seconds(modes: Modes, source: DType, form: Form) -> float:
    """A block that is mostly past the edges takes about a third as long as a full one."""
    x, y, _ = _tilings(by_stride(modes, "d"), source, form)
    return ideal_seconds(max(size(modes), x.tiles * x.size * y.tiles * y.size / 3) * (source.size + form.size))


def launch(
    modes: Modes,
    source: Element,
    target: Element,
    places: Places,
    *,
    planes: int = 1,
    plane_stride: int = 0,
    padded: Modes = (),
    fills_words: bool = False,
) -> Launch:
    """From A's strides to D's. The `padded` modes are D's innermost, and followed by room for a whole word.

    With `fills_words`, the rest of that word is sure to be written too.
    """
    problem = Problem(by_stride(modes, "d"), (), (), (), source, None, None, target, dtypes.float32, dtypes.float32)
    source_word, target_word = WORD_BYTES // source.dtype.size, WORD_BYTES // target.dtype.size
    form = Form(target.dtype, planes)
    x, y, along_y = _tilings(problem.m, source.dtype, form)
    written = y if along_y else x
    packed = params.PackParams(
        operands=params.operands(problem),
        x_tiles=params.divisor(x.tiles),
        reads_words=x.word("a", problem) == source_word,
        writes_words=written.axes[:1] == ((padded, written.size),) or written.word("d", problem) == target_word,
        writes_along_y=along_y,
        plane_stride=plane_stride * target.dtype.size,
    )
    line_bytes, lines = size(padded) * target.dtype.size, size(modes) // size(padded)
    if fills_words and line_bytes % WORD_BYTES and not packed.writes_words:
        packed.tails = params.Tails(line_bytes, packed.plane_stride // lines, lines, -line_bytes % WORD_BYTES)
    params.fill_space(packed, (x, y), problem)
    return Launch(
        Kernel("pack.cuh", template("Pack", _form_type(source, form), x.size, y.size)),
        bytes(packed),
        places,
        problem.scalar,
        scales=False,
        blocks=x.tiles * y.tiles,
        threads=_THREADS,
        shared_memory=x.size * y.size * source.dtype.size + 2 * (x.size + y.size) * 8,
    )


def _form_type(source: Element, form: Form) -> str:
    if form.planes > 1:
        return template("Pieces", form.planes // 3)
    if form.dtype in (source.dtype, TF32):  # TMA does the rounding to TF32
        return template("Converted", _BITS[form.dtype.size], _BITS[form.dtype.size])
    return template("Converted", source.dtype, form.dtype)


def _tilings(modes: Modes, source: DType, form: Form) -> tuple[Tiling, Tiling, bool]:
    x_size, y_size = (64, 64) if form.planes > 1 else _TILES[source.size]
    x, y, along_y = _directions(modes, WORD_BYTES // form.dtype.size, y_size)
    if 2 * size(x) <= x_size:
        y, x = _lend(y, x, y_size)
    elif 2 * size(y) <= y_size:
        x, y = _lend(x, y, x_size)
    return Tiling.of(x_size, (x, x_size)), Tiling.of(y_size, (y, y_size)), along_y


def _lend(long: Modes, short: Modes, tile: int) -> tuple[Modes, Modes]:
    """Move what the long side has beyond a whole number of tiles to the short side, to fill its tiles."""
    for index, mode in enumerate(long):
        before = size(long[:index])
        kept = tile // gcd(before, tile)
        if mode.extent > kept and mode.extent % kept == 0:
            outer = Mode(mode.label, mode.extent // kept, a=mode.a * kept, d=mode.d * kept)
            inner = (mode._replace(extent=kept),) if kept > 1 else ()
            return long[:index] + inner, (*short, outer, *long[index + 1 :])
        if before >= 2 * tile:
            return long[:index], short + long[index:]
    return long, short


def _directions(modes: Modes, word: int, y_size: int) -> tuple[Modes, Modes, bool]:
    """Share the modes, given in the copy's order, between X and Y. The flag says that writes run along Y."""
    if not modes:
        return (), (), False
    by_source = by_stride(modes, "a")
    if by_source[0] == modes[0] and (modes[0].extent >= 2 * word or len(modes) == 1):
        x = contiguous_prefix(contiguous_prefix(modes, "a"), "d")
        return x, without(by_source, x), False
    # Each side takes the modes that lengthen its own runs, in turn, until its tile is full.
    x = y = modes[:0]
    for_x, for_y, in_x, in_y = list(by_source), list(modes), 1, 1
    while for_y and in_y < y_size:
        if in_y <= in_x:
            for_x.remove(mode := for_y.pop(0))
            y, in_y = (*y, mode), in_y * mode.extent
        else:
            for_y.remove(mode := for_x.pop(0))
            x, in_x = (*x, mode), in_x * mode.extent
    return (*x, *for_x), y, True
