"""Finds where the last two products of a call can be one: a diagonal factor in the loads, or a closing dot."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from einfold.arrays.spec import dense_strides
from einfold.core.dtypes import DType
from einfold.core.problem import Element, Problem, ScaleBlock
from einfold.engines.protocol import Engine

from . import tensors
from .call import Call
from .operand_order import Product
from .tensors import ABSENT, Term

# From two factors, D and a scale to the problem of their product.
ProblemOf = Callable[[list[Term], Term, Term], Problem]


def may_fuse(call: Call) -> bool:
    """A Config is for the last product, as it stands."""
    return not (call.request.config or call.request.dtype or call.epilogue_inputs)


class ClosingDot(NamedTuple):
    """A product whose results are multiplied by a third tensor, and added up in blocks along one label."""

    whole: Term  # the results, which are never stored. That label is their first.
    block: ScaleBlock


class LastProducts(NamedTuple):
    """The `factors` form `product`, which the last product then multiplies by `partner` to give `result`."""

    factors: list[Term]
    product: Product
    partner: Term
    result: Term

    def tensor_and_diagonal(self, engine: Engine[Any, Any], problem_of: ProblemOf) -> tuple[Term, Term] | None:
        """If the product only weights the terms of the last one, and the engine would sooner do that in its loads."""
        diagonal, tensor = sorted(self.factors, key=lambda term: len(term.strides))
        is_shared = all(tensor.strides.get(label) and self.partner.strides.get(label) for label in diagonal.strides)
        if not is_shared or tensor.strides.keys() - self.product.labels:
            return None
        problem = problem_of([tensor, self.partner], self.result, diagonal)
        return (tensor, diagonal) if problem.term_scales and engine.scales_terms(problem) else None

    def closing_dot(
        self, engine: Engine[Any, Any], problem_of: ProblemOf, extents: Mapping[str, int], accumulator: DType
    ) -> ClosingDot | None:
        """If the last product only multiplies this one by `partner` and sums, and the engine would do most of that."""
        a, b = (term.strides for term in self.factors)
        layout = tensors.outermost_first(self.product.labels, self.factors)
        summed = [label for label in layout if label not in self.result.strides]
        own = [label for label in summed if bool(a.get(label)) != bool(b.get(label))]
        if not own or self.partner.strides.keys() - self.product.labels:
            return None
        label = max(own, key=extents.__getitem__)
        layout = [label, *(other for other in layout if other != label)]
        strides = dense_strides([extents[each] for each in layout])
        whole = Term(ABSENT, dict(zip(layout, strides, strict=True)), Element(accumulator))
        width = engine.dot_width(problem_of(self.factors, whole, self.partner), label)
        return ClosingDot(whole, ScaleBlock("d", label, width)) if width else None
