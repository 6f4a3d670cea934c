"""A block-sparse contraction to measure. docs/suites.md describes its fields."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from einfold.core.array_types import Ints
from einfold.core.dtypes import DType
from einfold.core.forks import cached_property
from einfold.core.rounding import ceil_div
from einfold.core.sparse.problem import SPARSE_TYPES, SparseProblem, sparse_problem
from einfold.core.sparse.sectors import SparseEquation, reached
from einfold.core.sparse.structure import BlockLayout, Sections, Structure, extents_of

from .case import MAX_BYTES, Case, check_limits

Key = tuple[int, ...]

MAX_PAIRS = 2**21  # the check takes them one by one
_EQUATION = re.compile(r"([a-zA-Z]+),([a-zA-Z]+)->([a-zA-Z]+)")


@dataclass(frozen=True)
class SparseCase:
    """A call of `einsum` on two `Blocks`, without their data. The result has the blocks that some pair reaches."""

    name: str
    equation: str
    dtype: DType
    sections: Mapping[str, tuple[int, ...]]
    a_blocks: tuple[Key, ...]
    b_blocks: tuple[Key, ...]
    suite: str = ""
    group: str = ""

    def __post_init__(self) -> None:
        self._check_sections()
        self._check_blocks("a_blocks", self.a_blocks, self.terms[0])
        self._check_blocks("b_blocks", self.b_blocks, self.terms[1])
        if self.dtype not in SPARSE_TYPES:
            raise ValueError(f"a block-sparse dtype is one of {', '.join(map(str, SPARSE_TYPES))}, not {self.dtype}.")
        check_limits(self.name, self.footprint, lambda: self.flops)
        if not self.flops:
            raise ValueError("no element of a_blocks meets one of b_blocks, so there is nothing to measure.")
        if self.pair_count > MAX_PAIRS:
            raise ValueError(f"{self.name:.80} has {self.pair_count:,} pairs of blocks. The limit is {MAX_PAIRS:,}.")

    @cached_property
    def terms(self) -> tuple[str, ...]:
        """The labels of A, B and the result."""
        match = _EQUATION.fullmatch(self.equation)
        if not match or any(len(set(term)) < len(term) or self._has_lone_label(term) for term in match.groups()):
            raise ValueError(
                f"eq {self.equation!r:.80} must be like 'mk,kn->mn': three tensors that have labels, "
                "with each label in two of them or in all, and none twice in one."
            )
        return match.groups()

    @property
    def extents(self) -> dict[str, int]:
        return {label: sum(sections) for label, sections in self.sections.items()}

    @property
    def labelled(self) -> SparseEquation:
        a, b, d = map(tuple, self.terms)
        return SparseEquation(a, b, d)

    def sections_of(self, term: str) -> Sections:
        return tuple(self.sections[label] for label in term)

    @cached_property
    def keys(self) -> tuple[Ints, ...]:
        """Of A, B and the result, in lexicographic order."""
        a, b = (np.array(sorted(blocks), np.int64) for blocks in (self.a_blocks, self.b_blocks))
        operands = Structure(self.sections_of(self.terms[0]), a), Structure(self.sections_of(self.terms[1]), b)
        return a, b, reached(self.labelled, *operands).keys

    @cached_property
    def problem(self) -> SparseProblem:
        """With every block in C order."""
        structures = map(Structure, map(self.sections_of, self.terms), self.keys)
        return sparse_problem(self.labelled, dict(zip("abd", map(BlockLayout, structures), strict=True)), self.dtype)

    @property
    def pair_count(self) -> int:
        return self.problem.sectors.pairs

    @property
    def flops(self) -> int:
        return self.problem.flops

    @property
    def bytes(self) -> int:
        return self.problem.bytes

    @property
    def footprint(self) -> int:
        """The bytes that the blocks of the operands and of the result occupy."""
        return self._footprint_at(self.sections)

    def shrunk(self, max_bytes: int) -> "SparseCase":
        """With the same blocks, and the longest labels' sections scaled down until it fits. None becomes empty."""
        sections, limit = dict(self.sections), max(self.extents.values())
        while self._footprint_at(sections) > max_bytes and limit > 1:
            limit -= ceil_div(limit, 64)
            for label, extent in self.extents.items():
                if extent > limit:
                    sections[label] = tuple(ceil_div(each * limit, extent) for each in self.sections[label])
        return self if sections == self.sections else replace(self, sections=sections)

    def _footprint_at(self, sections: Mapping[str, tuple[int, ...]]) -> int:
        extents = (
            extents_of([sections[x] for x in term], keys) for term, keys in zip(self.terms, self.keys, strict=True)
        )
        return sum(sum(map(prod, each.tolist())) for each in extents) * self.dtype.size

    def _has_lone_label(self, term: str) -> bool:
        return any(self.equation.count(label) < 2 for label in term)

    def _check_sections(self) -> None:
        labels = set("".join(self.terms))
        if missing := labels - self.sections.keys():
            raise ValueError(f"label {min(missing)} of {self.equation!r} has no sections.")
        for label, sections in self.sections.items():
            if label not in labels:
                raise ValueError(f"sections has {label!r:.40}, which is not a label of {self.equation!r}.")
            if not sections or any(type(each) is not int or not 0 <= each <= MAX_BYTES for each in sections):
                raise ValueError(
                    f"the sections of {label} must be one or more integers from 0 to {MAX_BYTES:.0e}, "
                    f"not {list(sections)!r:.80}."
                )

    def _check_blocks(self, name: str, blocks: tuple[Key, ...], term: str) -> None:
        if not blocks:
            raise ValueError(f"{name} must list at least one block.")
        for key in blocks:
            if len(key) != len(term):
                raise ValueError(f"block {list(key)!r:.80} of {name} needs an index for each label of {term!r}.")
            for label, index in zip(term, key, strict=True):
                if type(index) is not int or not 0 <= index < len(self.sections[label]):
                    last = len(self.sections[label]) - 1
                    raise ValueError(f"block {list(key)!r:.80} of {name} needs an index from 0 to {last} for {label}.")
        [(commonest, count)] = Counter(blocks).most_common(1)
        if count > 1:
            raise ValueError(f"{name} lists block {list(commonest)} more than once.")


AnyCase = Case | SparseCase
