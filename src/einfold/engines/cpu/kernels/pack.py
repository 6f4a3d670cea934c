"""Packing and unpacking: moving a block between a tensor, with any strides and type, and a dense panel."""

from collections.abc import Callable, Iterator
from typing import Any

from einfold.core.dtypes import DType
from einfold.engines.cpu.target import Target, piece_lanes

from .code import Code, Record, Value, Variable, concatenate
from .numbers import broadcast, conjugated, convert, elements, vector_type
from .records import Access, Sweep

_PAIR_BYTES, _PREFETCH_BYTES = 16, 768
_IN_PIECES = Access.PIECES, Access.ACROSS


def pack(module: Any, target: Target, stored: DType, held: DType, lanes: int, conjugate: bool) -> None:
    """kernel(sweep, tensor, panel), where the tensor has type `stored` and the panel type `held`."""

    def converted(x: Value) -> Value:
        return convert(conjugated(x) if conjugate else x, stored, held, target)

    def gathered(addresses: list[Value], run: int) -> Value:
        return converted(concatenate([address.load(vector_type(stored, run)) for address in addresses]))

    def move(access: Access, addresses: list[Value], places: list[Value]) -> None:
        piece = piece_lanes(held.size)
        if access == Access.WHOLE:
            vectors = [gathered(addresses[:1], lanes)]
        elif access == Access.SAME:
            vectors = [converted(broadcast(addresses[0], stored, lanes))]
        elif access == Access.PIECES:
            vectors = [gathered(addresses[::piece], piece)]
        elif access == Access.ACROSS:
            vectors = transposed([gathered(addresses[first::piece], piece) for first in range(piece)], held)
        else:
            vectors = [gathered(addresses, 1)]
        for vector, place in zip(vectors, places, strict=True):
            place.store(elements(vector, held, range(lanes)))

    _sweeps(module, held, lanes, move)


def unpack(module: Any, target: Target, stored: DType, held: DType, lanes: int) -> None:
    """kernel(sweep, tensor, panel). Lanes are written last to first, so one that pads a vector loses to a real one."""

    def move(access: Access, addresses: list[Value], places: list[Value]) -> None:
        vectors = transposed([place.load(vector_type(held, lanes)) for place in places], held)
        vectors = [convert(vector, held, stored, target) for vector in vectors]
        run = lanes if access == Access.WHOLE else piece_lanes(held.size) if access in _IN_PIECES else 1
        for lane in reversed(range(0, lanes, 1 if access == Access.ACROSS else run)):
            first = lane - lane % run
            addresses[lane].store(elements(vectors[lane % run], stored, range(first, first + run)))

    _sweeps(module, held, lanes, move)


def _sweeps(module: Any, held: DType, lanes: int, move: Callable[[Access, list[Value], list[Value]], None]) -> None:
    """Call `move` with the address of each lane in the tensor, and the place of each vector in the panel."""
    code = Code(module, "kernel", 3)
    first_sweep, tensor, panel = code.arguments
    current = Variable(first_sweep)
    with code.repeat_while(lambda: current.value.differs(0)):
        sweep = Record(Sweep, current.value)
        outer, inner, across = (sweep.outer, sweep.outer_end), (sweep.inner, sweep.inner_end), sweep.across
        for access in map(Access, code.switch(sweep.access, list(Access))):
            # Shuffles want a power of two, so the last lane is repeated.
            padded = range(1 << (lanes - 1).bit_length())
            offsets = [(sweep.lanes + 8 * min(lane, lanes - 1)).load() for lane in padded]
            vectors = range(piece_lanes(held.size) if access == Access.ACROSS else 1)
            for row, row_place in _entries(*outer, tensor, panel):
                for address, place in _entries(*inner, row, row_place):
                    if access == Access.WHOLE:
                        (address + _PREFETCH_BYTES).prefetch()
                    addresses = [address, *(address + offset for offset in offsets[1:])]
                    move(access, addresses, [place + across * vector for vector in vectors])
        current.value = sweep.next
    code.leave()


def _entries(start: Value, end: Value, tensor: Value, panel: Value) -> Iterator[tuple[Value, Value]]:
    for entry in start.code.range(start, end, _PAIR_BYTES):
        yield tensor + entry.load(), panel + (entry + 8).load()


def transposed(vectors: list[Value], dtype: DType) -> list[Value]:
    """Transpose each of the squares that lie side by side in the vectors, by rounds of perfect shuffles."""
    side = len(vectors)
    count = len(vectors[0]) // vector_type(dtype, 1).count
    halves = [
        [lane - lane % side + half + lane % side // 2 + lane % 2 * count for lane in range(count)]
        for half in (0, side // 2)
    ]
    for _ in range(side.bit_length() - 1):
        pairs = zip(vectors[: side // 2], vectors[side // 2 :], strict=True)
        vectors = [elements(low, dtype, half, high) for low, high in pairs for half in halves]
    return vectors
