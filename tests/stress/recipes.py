"""What is asked of each kernel family. Kinds take the recipes in turn, so a short run meets them all."""

from typing import NamedTuple

FP8 = ("float8_e4m3fn", "float8_e5m2")
HALVES = ("bfloat16", "float16")
SINGLES = ("float32", "complex64")
DOUBLES = ("float64", "complex128")
BYTES = ("int8", "uint8")
WIDE_INTEGERS = ("int16", "int32", "int64", "uint16", "uint32", "uint64")
INTEGERS = BYTES + WIDE_INTEGERS
DTYPES = ("bool", *INTEGERS, *FP8, *HALVES, *SINGLES, *DOUBLES)


def alike(*dtypes):
    return [(dtype, dtype) for dtype in dtypes]


def pairs(*dtypes):
    return [(a, b) for a in dtypes for b in dtypes]


def alone(*dtypes):
    return [(dtype,) for dtype in dtypes]


class Sizes(NamedTuple):
    """The range of each group's typical size. A group of size 1 has no labels."""

    m: tuple[int, int]
    n: tuple[int, int]
    k: tuple[int, int]
    l: tuple[int, int] = (1, 1)


MATRIX = Sizes((40, 400), (20, 300), (16, 300), (1, 3))
ROOMY = Sizes((200, 600), (100, 400), (100, 400), (1, 2))  # smaller ones go to the general kernel, unless forced
DEEP = Sizes((20, 150), (8, 100), (400, 2500), (1, 2))
PIECES = Sizes((60, 300), (30, 200), (220, 600), (1, 2))  # shorter sums are not split into bfloat16 pieces
BATCH = Sizes((12, 40), (8, 32), (16, 100), (140, 300))  # more tiles than an H100 has multiprocessors
RAGGED = Sizes((400, 600), (300, 400), (900, 1400))  # a wave or two of 128 x 8 tiles
LARGE = Sizes((900, 1500), (600, 900), (60, 200))
SKINNY = Sizes((1000, 20_000), (1, 6), (1, 8), (1, 3))
THIN = Sizes((10, 300), (2, 40), (8, 1500), (1, 12))
GATES = Sizes((1000, 8000), (8, 16), (36, 56))  # too many terms for the pointwise kernel
LONG = Sizes((1, 40), (1, 3), (500, 8000), (1, 3))
ELEMENTWISE = Sizes((1, 30), (1, 10), (1, 1), (30, 1000))
TINY = Sizes((1, 20), (1, 20), (1, 30), (1, 6))
PERMUTE = Sizes((500, 100_000), (1, 1), (1, 1))
SUM = Sizes((1, 300), (1, 1), (8, 1000))


class Recipe(NamedTuple):
    operands: list[tuple[str, ...]]
    sizes: Sizes
    family: str | None = None
    tiles: list[tuple[int, int, int]] | None = None
    precision: str = "highest"
    is_stream_k: bool = False  # which the planner takes only where it is left to cut the sum itself
    ragged: str = ""  # the groups of labels, of which one has a label that `Groups` cut
    scaled: str = ""  # the operands that have a `Scale` along K


def _tiles(shapes, depths):
    return [(*shape, depth) for shape in shapes for depth in depths]


_NARROW = [(128, 128), (128, 96), (128, 64), (128, 24), (128, 8), (256, 64), (256, 128), (64, 128)]
_WGMMA = [*_NARROW, (128, 256), (128, 224), (128, 192), (128, 160), (512, 16)]
_WARP = [(128, 64), (128, 56), (128, 32), (128, 8), (256, 16), (64, 64), (64, 96), (64, 16)]
_WIDE_WARP = [*_WARP, (128, 128), (128, 96), (256, 48)]

_HALF_WGMMA = alike(*HALVES), "wgmma", _tiles(_WGMMA, (64, 64, 32, 48, 96))
_HALF_AND_BYTE = [(half, byte) for half in HALVES for byte in ("int8", *FP8)] + [("int8", "bfloat16")]
_DOUBLE_MMA = alike("float64"), "mma.sync", _tiles(_WIDE_WARP, (16, 32))
_FMA = alike(*WIDE_INTEGERS, "float32", "complex64"), "fma", _tiles(_WARP, (16, 32))


def _forced(choices, sizes):
    operands, family, tiles = choices
    return Recipe(operands, sizes, family, tiles)


_DENSE = (
    _forced(_HALF_WGMMA, MATRIX),
    _forced(_DOUBLE_MMA, MATRIX),
    Recipe(alike(*DTYPES), SKINNY, "streaming"),
    Recipe(pairs(*DTYPES), TINY, "general"),
    Recipe(alike("float32"), PIECES, "wgmma", _tiles([(128, 128), (128, 96), (128, 64)], [32])),
    _forced(_FMA, MATRIX),
    Recipe(alike(*DTYPES), LONG, "streaming"),
    Recipe(alike(*HALVES), ROOMY),
    Recipe(pairs(*FP8), MATRIX, "wgmma", _tiles(_NARROW, (128, 64))),
    Recipe(alone(*DTYPES), PERMUTE, "streaming"),
    _forced(_HALF_WGMMA, DEEP),
    Recipe(pairs(*SINGLES, *DOUBLES), MATRIX, "mma.sync", _tiles(_WARP, (16,))),
    Recipe(pairs(*DTYPES), TINY),
    Recipe(pairs(*BYTES), MATRIX, "wgmma", _tiles(_WGMMA, (128, 64))),
    Recipe(alike("complex64"), PIECES, "wgmma", _tiles([(128, 64), (128, 32)], [16])),
    Recipe(alike(*DTYPES), LONG, "general"),
    _forced(_HALF_WGMMA, BATCH),
    Recipe(alike(*SINGLES, *DOUBLES), ROOMY),
    Recipe(alike("float32"), MATRIX, "wgmma", _tiles(_WGMMA, (32,)), "high"),
    Recipe(pairs(*DTYPES), ELEMENTWISE, "streaming"),
    _forced(_DOUBLE_MMA, DEEP),
    Recipe(alike(*HALVES), MATRIX, "mma.sync", _tiles(_WIDE_WARP, (64, 32))),
    Recipe(alone(*DTYPES), SUM, "streaming"),
    Recipe(_HALF_AND_BYTE, MATRIX, "wgmma", _tiles(_NARROW, (64,))),
    Recipe(pairs(*DTYPES), ROOMY),
    _forced(_DOUBLE_MMA, BATCH),
    Recipe(pairs(*DTYPES), SKINNY, "streaming"),
    Recipe(alike(*SINGLES), MATRIX, "mma.sync", _tiles(_WARP, (16, 32)), "high"),
    Recipe(alike(*HALVES, "float32", "int8"), DEEP),
    _forced(_FMA, DEEP),
    Recipe(alike(*HALVES, "int8", "float64", "int32"), RAGGED, tiles=[(128, 8, 32)], is_stream_k=True),
    Recipe(alike("bfloat16", "float32"), LARGE),
    Recipe(alike(*HALVES, *SINGLES, *DOUBLES), THIN),
    Recipe(alike(*HALVES, *SINGLES, *DOUBLES), TINY),
    Recipe(alike(*HALVES, *SINGLES, *DOUBLES), THIN, "direct"),
    Recipe(alike(*DTYPES), GATES, "streaming"),
)

EXPERTS = Sizes((60, 1200), (24, 300), (24, 300))
GRADIENT = Sizes((24, 200), (24, 200), (60, 1200))
LAYER = Sizes((30, 400), (60, 400), (150, 900))
DECODING = Sizes((4, 60), (200, 1000), (300, 1500))

_GROUPED_TILES = _tiles([(32, 128), (64, 128), (128, 128), (192, 128), (256, 128)], (64, 128))
_SCALED_TILES = _tiles([(128, 64), (128, 96), (128, 128), (64, 128), (256, 128)], (128, 64))
_WEIGHTS = [(half, byte) for half in HALVES for byte in (*BYTES, *FP8)]

RECIPES = {
    "dense": _DENSE,
    "groups": (
        Recipe(alike(*HALVES), EXPERTS, ragged="m"),
        Recipe(alike(*HALVES), GRADIENT, ragged="k"),
        Recipe(alike(*HALVES), EXPERTS, "wgmma", _GROUPED_TILES, ragged="m"),
        Recipe(alike(*SINGLES, *DOUBLES), MATRIX, ragged="mnk"),
        Recipe(alike(*FP8, *BYTES), MATRIX, ragged="mnk"),
        Recipe(alike(*HALVES), MATRIX, "mma.sync", ragged="mnk"),
        Recipe(alike(*HALVES, "int32"), MATRIX, ragged="nk"),
    ),
    "scales": (
        Recipe(pairs(*FP8), LAYER, scaled="ab"),
        Recipe(pairs(*FP8), EXPERTS._replace(k=LAYER.k), ragged="m", scaled="ab"),
        Recipe(pairs(*FP8), LAYER, "wgmma", _SCALED_TILES, scaled="ab"),
        Recipe(alike(*HALVES, *FP8), DEEP, scaled="a"),
        Recipe(alike(*HALVES, *FP8, *SINGLES), MATRIX, scaled="b"),
    ),
    "weights": (
        Recipe(_WEIGHTS, DECODING),
        Recipe(_WEIGHTS, DECODING, scaled="b"),
        Recipe(_WEIGHTS, EXPERTS, ragged="m"),
        Recipe(_WEIGHTS, LAYER, "wgmma", _tiles([(16, 128), (64, 128), (256, 128)], (128, 64))),
        Recipe(_WEIGHTS, EXPERTS._replace(k=LAYER.k), ragged="m", scaled="b"),
    ),
}
