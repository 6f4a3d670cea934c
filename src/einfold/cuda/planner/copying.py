"""Launches of the kernel that copies a tensor to another layout."""

from ... import dtypes
from ...problem import Element, Modes, Problem, size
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


def seconds(bytes_moved: float) -> float:
    return rates.EXTRA_LAUNCH_SECONDS + bytes_moved / (rates.COPY_SHARE * BANDWIDTH)


def launch(
    modes: Modes,
    source: Element,
    target: Element,
    places: Places,
    *,
    planes: int = 1,
    plane_stride: int = 0,
    padded: Modes = (),
) -> Launch:
    """From A's strides to D's. The `padded` modes are D's innermost, and followed by room for a whole word."""
    problem = Problem(by_stride(modes, "d"), (), (), (), source, None, None, target, dtypes.float32, dtypes.float32)
    source_word, target_word = WORD_BYTES // source.dtype.size, WORD_BYTES // target.dtype.size
    x_size, y_size = (64, 64) if planes > 1 else _TILES[source.dtype.size]
    x, y, along_y = _directions(problem.m, target_word, y_size)
    tilings = Tiling.of(x_size, (x, x_size)), Tiling.of(y_size, (y, y_size))
    packed = params.PackParams(
        operands=params.operands(problem),
        x_tiles=params.divisor(tilings[0].tiles),
        reads_words=tilings[0].word("a", problem) == source_word,
        writes_words=(x, y)[along_y] == padded != () or tilings[along_y].word("d", problem) == target_word,
        writes_along_y=along_y,
        plane_stride=plane_stride * target.dtype.size,
    )
    params.fill_space(packed, tilings, problem)
    return Launch(
        Kernel("pack.cuh", template("Pack", _form_type(source, Form(target.dtype, planes)), x_size, y_size)),
        bytes(packed),
        places,
        problem.scalar,
        scales=False,
        blocks=tilings[0].tiles * tilings[1].tiles,
        threads=_THREADS,
        shared_memory=x_size * y_size * source.dtype.size + 2 * (x_size + y_size) * 8,
    )


def _form_type(source: Element, form: Form) -> str:
    if form.planes > 1:
        return template("Pieces", form.planes // 3)
    if form.dtype in (source.dtype, TF32):  # TMA does the rounding to TF32
        return template("Converted", _BITS[form.dtype.size], _BITS[form.dtype.size])
    return template("Converted", source.dtype, form.dtype)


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
    while rest := without(modes, x + y):
        if size(y) <= size(x) and size(y) < y_size:
            y += rest[:1]
        else:
            x += by_stride(rest, "a")[:1]
    return x, y, True
