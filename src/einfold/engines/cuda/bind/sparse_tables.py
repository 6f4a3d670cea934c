"""The structs of sectors.cuh as NumPy types, and the one image that holds a problem's tables of them."""

from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from einfold.core.array_types import Ints
from einfold.core.rounding import round_up
from einfold.engines.cuda.gpu import LINE_BYTES

Records: TypeAlias = NDArray[Any]

NOWHERE = -(2**61)  # operands.cuh
PARAMS = np.dtype(
    [
        ("operands", "u1", 108),  # the launcher fills these in
        ("conjugates", "u4"),
        *[("first_units", "u8"), ("sectors", "u8"), ("blocks", "u8", 4)],
        ("pieces", [("starts", "u8"), ("pieces", "u8"), ("rank", "u4"), ("gap", "u4")], 4),
        *[(name, "u4") for name in ("sector_count", "batch_rank", "has_factors", "adds_partials")],
        *[("fastest", "u4", 4), ("order", "u4", 3), ("gap", "u4")],
    ]
)


class Structs(NamedTuple):
    piece: np.dtype[Any]
    block: np.dtype[Any]
    sector: np.dtype[Any]


@cache
def structs(rank: int) -> Structs:
    piece = np.dtype([("block", "u4"), ("extent", "u4", rank)])
    span = np.dtype([("size", "i8"), ("first", "u4"), ("count", "u4")])
    block = [("offset", "i8"), ("stride", "i4", (3, rank)), ("gap", "u4"), ("factor", "c16")]
    sector = [
        *[("m", span), ("n", span), ("k", span), ("batch", piece)],
        *[("batch_size", "i8"), ("split_depth", "i8"), ("first_partial", "i8")],
        *[("first_result", "u4"), ("result_step", "u4", 2), ("splits", "u4")],
        *[("tile", "u4", 2), ("tiles", "u4", 2), ("gap", "u8")],
    ]
    return Structs(piece, np.dtype(block), np.dtype(sector))


def piece_records(rank: int, extents: Ints, blocks: Ints | int = 0) -> Records:
    records = np.zeros(len(extents), structs(rank).piece)
    records["block"], records["extent"][:, : extents.shape[1]] = blocks, extents
    return records


def block_records(rank: int, strides: list[Ints]) -> Records:
    """With the strides of each Side, and as yet no offsets or factors."""
    records = np.zeros(len(strides[0]), structs(rank).block)
    for side, along in enumerate(strides):
        records["stride"][:, side, : along.shape[1]] = along
    return records


def relocate(params: Records, address: int) -> None:
    """Turn offsets in the image into pointers."""
    pieces = params["pieces"]
    for pointers in params["first_units"], params["sectors"], params["blocks"], pieces["starts"], pieces["pieces"]:
        pointers[pointers > 0] += address


class Image:
    """Tables one after another. None is at offset 0, which stands for a null pointer."""

    def __init__(self) -> None:
        self._tables: dict[int, Records] = {}
        self._size = LINE_BYTES

    def add(self, table: Records) -> int:
        at = self._size
        self._tables[at] = table
        self._size += round_up(table.nbytes + 1, LINE_BYTES)
        return at

    def joined(self) -> NDArray[np.uint8]:
        image = np.zeros(self._size, np.uint8)
        for at, table in self._tables.items():
            image[at : at + table.nbytes] = table.view(np.uint8)
        return image
