"""The block-sparse operation: D = alpha * sum_K A * B + beta * C, as a list of dense products with their strides."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from einfold.core.array_types import Ints
from einfold.core.dtypes import DType, complex64, complex128, float32, float64
from einfold.core.forks import cached_property
from einfold.core.problem import Labels

from .index_arrays import find, joint_ranks, starts_of
from .sectors import Pairing, Pieces, Sectors, SparseEquation, Terms, sectors_of
from .structure import BlockLayout, Placement, extents_of

SPARSE_TYPES = float64, complex128, float32, complex64
GROUPS_OF = {"a": "lmk", "b": "lnk", "c": "lmn", "d": "lmn"}
Placements = Mapping[str, Placement]  # for each tensor of a problem. D has no factors.


class Table(NamedTuple):
    """A tensor's blocks, in the order in which the sectors count them."""

    blocks: Ints  # each as an index into the structure, and so into a Placement; -1 where C lacks a block of D
    sizes: Ints
    strides: dict[str, Ints]  # for each of its groups, a row for each block, in elements
    span: int  # the most elements between two of one block


@dataclass(frozen=True, eq=False)
class SparseProblem:
    """All tensors have one type. Each of the groups "l", "m", "n" and "k" has one mode or more, the fastest first.

    Element (l, m, k) of a block of A is at its offset plus the indices times `tables["a"].strides`, and so on.
    """

    dtype: DType
    sectors: Sectors
    extents: dict[str, Ints]  # for each group, a row for each piece; for "l", one for each sector
    tables: dict[str, Table]  # "a" and "d", and "b" and "c" if there are such. C may be D, block for block.
    conjugated: frozenset[str]

    @cached_property
    def starts(self) -> dict[str, Ints]:
        """For "m", "n" and "k", the running total of the pieces' sizes, from 0."""
        return {group: starts_of(self.extents[group].prod(axis=1)) for group in "mnk"}

    @cached_property
    def sizes(self) -> dict[str, Ints]:
        """For each group, each sector's size along it."""
        sizes = {"l": self.extents["l"].prod(axis=1)}
        for group, pieces in self.pieces.items():
            sizes[group] = self.starts[group][pieces.first + pieces.count] - self.starts[group][pieces.first]
        return sizes

    @property
    def pieces(self) -> dict[str, Pieces | Terms]:
        return {"m": self.sectors.rows, "n": self.sectors.columns, "k": self.sectors.terms}

    @property
    def flops(self) -> int:
        terms = np.prod([*self.sizes.values()], axis=0, dtype=np.float64).sum()
        return int(terms) * (2 * self.dtype.parts**2 if "b" in self.tables else self.dtype.parts)

    @property
    def bytes(self) -> int:
        """Of each tensor, once."""
        return sum(int(table.sizes.sum()) for table in self.tables.values()) * self.dtype.size


def sparse_problem(
    equation: SparseEquation,
    layouts: Mapping[str, BlockLayout],
    dtype: DType,
    conjugated: Collection[str] = (),
    pairing: Pairing | None = None,
) -> SparseProblem:
    """`layouts` has one for each tensor. C has the labels of D, and its blocks that D lacks are ignored."""
    a, d = layouts["a"].structure, layouts["d"].structure
    sectors = sectors_of(equation, a, layouts["b"].structure if "b" in layouts else None, d, pairing)
    labels = {"a": equation.a, "b": equation.b or (), "c": equation.d, "d": equation.d}
    blocks = {role: sectors.tables[role] for role in layouts if role != "c"}
    if "c" in layouts:
        (of_c, of_d), _ = joint_ranks([layouts["c"].structure.keys, d.keys])
        blocks["c"] = find(of_c, of_d)[blocks["d"]]
    tensors = {role: _Tensor(layouts[role], labels[role], blocks[role]) for role in blocks}
    sections: dict[str, tuple[int, ...]] = {}
    for role, layout in layouts.items():
        sections.update(zip(labels[role], layout.structure.sections, strict=True))

    keys = {"l": sectors.batch_keys, "m": sectors.rows.keys, "n": sectors.columns.keys, "k": sectors.terms.keys}
    extents, tables = {}, {role: Table(blocks[role], tensor.sizes, {}, tensor.span) for role, tensor in tensors.items()}
    for group, members in equation.groups.items():
        having = {role: tensor for role, tensor in tensors.items() if group in GROUPS_OF[role]}
        modes, strides = _fused(members, having)
        unfused = extents_of([sections[label] for label in members], keys[group])
        extents[group] = np.stack([unfused[:, [*map(members.index, mode)]].prod(axis=1) for mode in modes], axis=1)
        for role in having:
            tables[role].strides[group] = np.stack(strides[role], axis=1)
    return SparseProblem(dtype, sectors, extents, tables, frozenset(conjugated if dtype.kind == "complex" else ()))


class _Tensor:
    """The extents and strides of a table's blocks, by label. A block that is missing or empty has strides of 0."""

    def __init__(self, layout: BlockLayout, labels: Labels, blocks: Ints) -> None:
        def in_table(rows: Ints) -> Ints:
            return np.concatenate([rows, np.zeros((1, *rows.shape[1:]), np.int64)])[blocks]

        self.sizes, extents, strides = map(in_table, (layout.structure.sizes, layout.structure.extents, layout.strides))
        extents[self.sizes == 0] = 1
        self.span = int((np.abs(strides) * (extents - 1)).sum(axis=1).max(initial=0))
        self.extents = dict(zip(labels, extents.T, strict=True))
        self.strides = dict(zip(labels, strides.T, strict=True))
        # The modes in the order of their strides, averaged over the elements.
        weights = self.sizes[:, None] * (extents > 1.0)
        spread = (weights * np.log2(np.abs(strides) + 1)).sum(axis=0) + 64  # a mode that never moves goes last
        self.order = [labels[mode] for mode in np.argsort(spread / (weights.sum(axis=0) + 1), kind="stable")]


def _fused(labels: Labels, tensors: dict[str, _Tensor]) -> tuple[list[Labels], dict[str, list[Ints]]]:
    """A group's modes, each as the labels that it is made of, and their strides in each tensor.

    The order is that of the largest tensor whose innermost mode is in the group, or else of the largest.
    """
    lead = max(tensors.values(), key=lambda each: (any(x in labels for x in each.order[:1]), each.sizes.sum()))
    modes: list[Labels] = [()]
    extents = {role: np.ones_like(tensor.sizes) for role, tensor in tensors.items()}
    strides = {role: [np.zeros_like(tensor.sizes)] for role, tensor in tensors.items()}

    def carries_on(role: str, label: str) -> bool:
        inner, outer = extents[role], tensors[role].extents[label]
        return bool(np.all((tensors[role].strides[label] == strides[role][-1] * inner) | (inner == 1) | (outer == 1)))

    for label in (label for label in lead.order if label in labels):
        fuses = all(carries_on(role, label) for role in tensors)
        modes[-1:] = [(*modes[-1], label)] if fuses else [modes[-1], (label,)]
        for role, tensor in tensors.items():
            if fuses:
                strides[role][-1] = np.where(extents[role] == 1, tensor.strides[label], strides[role][-1])
            else:
                strides[role].append(tensor.strides[label])
            extents[role] = tensor.extents[label] * (extents[role] if fuses else 1)
    return modes, strides
