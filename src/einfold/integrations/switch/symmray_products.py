"""What symmray's `tensordot` makes of two arrays' sectors, and the same product by way of `Blocks`.

symmray calls the charges of a block its *sector*. In the mode "blockwise" it multiplies each pair of blocks. In
"fused" it copies the blocks into one matrix for each charge, and cuts the products of those into blocks again.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from autoray import do
from symmray import FermionicArray
from symmray.array_common import maybe_keep_label, parse_tensordot_axes
from symmray.sparse.sparse_array_common import get_permuter

Sector = tuple[Any, ...]
Axes = tuple[int, ...]
Chargemaps = Sequence[Mapping[Any, int]]  # for each mode, the extent of each charge


class Work(NamedTuple):
    """About what symmray would do for one call, and what einfold would."""

    products: int  # symmray's calls of the array library's product
    copies: float  # the blocks that it copies or negates
    copied_elements: float
    cuts: int  # the blocks that it cuts out of a matrix
    blocks: int  # of the operands and the result, which einfold wraps
    terms: int


class _Side:
    """One operand. Its `sectors` are grouped by their charges along the summed axes."""

    def __init__(self, array: Any, kept: Axes, summed: Axes) -> None:
        self.kept, self.summed, self.kept_of = kept, summed, get_permuter(kept)
        self.chargemaps = [index.chargemap for index in array.indices]
        self.sectors: dict[Sector, list[Sector]] = defaultdict(list)
        for part, sector in zip(map(get_permuter(summed), array.blocks), array.blocks, strict=True):
            self.sectors[part].append(sector)

    def meeting(self, parts: Iterable[Sector]) -> list[Sector]:
        return [sector for part in parts for sector in self.sectors[part]]

    def lines(self, parts: Iterable[Sector]) -> set[Sector]:
        """The block rows or block columns that those sectors lie in."""
        return set(map(self.kept_of, self.meeting(parts)))

    def extent(self, axes: Axes, parts: Iterable[Sector]) -> int:
        chargemaps = [self.chargemaps[axis] for axis in axes]
        return sum(prod(map(dict.__getitem__, chargemaps, part)) for part in parts)


class Matching:
    """Which blocks meet. It is quick, since calls that are handed back pay for it too. A mismatch raises ValueError."""

    def __init__(self, a: Any, b: Any, axes: Any, mode: str) -> None:
        left, of_a, of_b, right = parse_tensordot_axes(axes, a.ndim, b.ndim)
        if len({*of_a}) < len(of_a) or len({*of_b}) < len(of_b) or a.symmetry != b.symmetry:
            raise ValueError("An axis is repeated, or the symmetries differ.")
        self.a, self.b = _Side(a, left, of_a), _Side(b, right, of_b)
        self.is_fused = mode == "fused" or (mode == "auto" and bool(of_a))
        self._is_fermionic = isinstance(a, FermionicArray)
        for i, j in zip(of_a, of_b, strict=True):  # each index may have dropped other charges
            ours, theirs = self.a.chargemaps[i], self.b.chargemaps[j]
            shared = {charge: extent for charge, extent in ours.items() if charge in theirs}
            if a.indices[i].dual == b.indices[j].dual or not shared.items() <= theirs.items():
                raise ValueError(f"Axes {i} and {j} do not match.")
            self.a.chargemaps[i] = self.b.chargemaps[j] = shared

        self.parts = [part for part in self.a.sectors if part in self.b.sectors]  # charges along the summed axes
        if not self.parts or not left + right:
            raise ValueError("The result has no blocks, or no modes.")
        self.by_charge: dict[Any, list[Sector]] = defaultdict(list)
        duals = [a.indices[axis].dual for axis in of_a]
        for part in self.parts:
            self.by_charge[a.symmetry.combine(*map(a.symmetry.sign, part, duals))].append(part)

    def work(self) -> Work:
        a, b = self.a, self.b
        results = terms = elements_a = elements_b = 0
        for parts in self.by_charge.values():
            rows, columns = a.lines(parts), b.lines(parts)
            m, n, k = a.extent(a.kept, rows), b.extent(b.kept, columns), a.extent(a.summed, parts)
            results, terms = results + len(rows) * len(columns), terms + m * n * k
            elements_a, elements_b = elements_a + m * k, elements_b + n * k
        blocks_a, blocks_b = (len(side.meeting(self.parts)) for side in (a, b))
        # The copies of each block. About a quarter of the blocks of fermions are negated.
        of_a, of_b = ((self.is_fused and max(len(x.kept), len(x.summed)) > 1) + self._is_fermionic / 4 for x in (a, b))
        is_cut = self.is_fused and max(len(a.kept), len(b.kept)) > 1
        pairs = sum(len(a.sectors[part]) * len(b.sectors[part]) for part in self.parts)
        return Work(
            products=len(self.by_charge) if self.is_fused else pairs,
            copies=of_a * blocks_a + of_b * blocks_b,
            copied_elements=of_a * elements_a + of_b * elements_b,
            cuts=is_cut * results,
            blocks=blocks_a + blocks_b + results,
            terms=terms,
        )

    def result_sectors(self) -> list[Sector]:
        """A fused matrix also has the blocks that no pair reaches."""
        sectors = []
        for parts in self.by_charge.values() if self.is_fused else ([part] for part in self.parts):
            rows, columns = sorted(self.a.lines(parts)), sorted(self.b.lines(parts))
            sectors += [row + column for column in columns for row in rows]
        return sectors


class _Numbered:
    """Sectors as the keys of `Blocks`."""

    def __init__(self, sectors: Iterable[Sector], chargemaps: Chargemaps) -> None:
        places = [{charge: place for place, charge in enumerate(chargemap)} for chargemap in chargemaps]
        self.sections = [tuple(chargemap.values()) for chargemap in chargemaps]
        self.keys = {sector: tuple(map(dict.__getitem__, places, sector)) for sector in sectors}

    def shape_of(self, key: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(along[at] for along, at in zip(self.sections, key, strict=True))

    def blocks_of(self, array: Any, signs: Mapping[Sector, int]) -> Any:
        from einfold.blocks import Blocks  # a program with only small calls never imports it

        blocks, keys = array.blocks, self.keys.items()
        factors = {key: -1.0 for sector, key in keys if signs and signs[sector] != array.phases.get(sector, 1)}
        return Blocks.from_blocks({key: blocks[sector] for sector, key in keys}, self.sections, factors=factors or None)


class Product:
    """For any arrays with the sectors and indices of these two. It keeps none of their data."""

    def __init__(self, a: Any, b: Any, matching: Matching) -> None:
        sides = matching.a, matching.b
        self._kept, self._summed = [side.kept_of for side in sides], tuple(side.summed for side in sides)
        self._operands = [_Numbered(side.meeting(matching.parts), side.chargemaps) for side in sides]
        self._signs = _signs(a, b, self._summed)
        chargemaps = [side.chargemaps[axis] for side in sides for axis in side.kept]
        self._result = _Numbered(matching.result_sectors(), chargemaps)
        used = zip(*self._result.keys, strict=True)
        self._unused = [chargemap.keys() - charges for chargemap, charges in zip(chargemaps, used, strict=True)]
        self.blocks = sum(len(each.keys) for each in (*self._operands, self._result))

    def __call__(self, a: Any, b: Any) -> tuple[Any, Any]:
        """symmray's result, and the `Blocks` that it shares its memory with."""
        from einfold.functions import tensordot

        first, second = map(_Numbered.blocks_of, self._operands, (a, b), self._signs)
        result = tensordot(first, second, self._summed)
        reached, like = dict(zip(result.keys(), result.values(), strict=True)), a.get_any_array()
        blocks = {
            sector: reached[key] if key in reached else do("zeros", self._result.shape_of(key), like=like)
            for sector, key in self._result.keys.items()
        }
        kept = zip(self._kept[0](a.indices) + self._kept[1](b.indices), self._unused, strict=True)
        indices = tuple(index.drop_charges(unused) if unused else index for index, unused in kept)
        charge, label = a.symmetry.combine(a.charge, b.charge), maybe_keep_label(a.label, b.label)
        array = a.new_with(indices=indices, charge=charge, blocks=blocks, label=label)
        if isinstance(array, FermionicArray):
            array._resolve_dummy_modes_combine(a, b)
        return array, result


def _signs(a: Any, b: Any, axes: Any) -> tuple[Mapping[Sector, int], Mapping[Sector, int]]:
    """Those that the contraction gives the blocks of fermions. symmray works them out, on arrays whose blocks are 1."""
    if not isinstance(a, FermionicArray):
        return {}, {}
    first, second = (array.copy_with(blocks=dict.fromkeys(array.blocks, 1), phases={}) for array in (a, b))
    first, second, *_ = first._prepare_for_tensordot_fermionic(second, axes)
    return first.blocks, second.blocks
