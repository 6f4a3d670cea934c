"""From an equation to a sequence of Problems, and the temporaries between them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from math import gcd, prod
from typing import Any, NamedTuple

from einfold.arrays.spec import dense_strides
from einfold.core.dtypes import DType, accumulator_for, complex64, float32, holds, is_inexact, real_type
from einfold.core.problem import Element, Mode, Problem, Role, grouped
from einfold.core.rounding import ceil_div
from einfold.engines.protocol import Schedule

from . import tensors
from .contraction import Contraction
from .fusion import ClosingDot, LastProducts, may_fuse
from .notation import Subscripts
from .operand_order import Product
from .request import UNSCALED
from .tensors import FIRST_OPERAND, NO_TERM, Temporary, Term

PRESUM_SAVING = 1 << 15  # the multiplications that a pass of its own must save
_SINGLE = (float32, complex64)
_EMPTY = "()"  # a label of extent 0: a sum over it reads nothing and writes zeros
_UNSCHEDULED: Schedule[Any, Any] = Schedule(None, ())


class Step(NamedTuple):
    """One Problem. Its alpha and beta are `scalars`, times the caller's if it `has_epilogue`.

    The planner adds the engine's `schedule`, and the offset in the workspace from which that may keep its scratch.
    """

    verb: str
    labels: tuple[Collection[str], ...]  # of each factor, and then of D
    problem: Problem
    slots: tuple[int, ...]  # one for each of ROLES
    scalars: tuple[int, int]
    main: bool  # whether it is the last product
    has_epilogue: bool
    schedule: Schedule[Any, Any] = _UNSCHEDULED
    scratch_offset: int = 0
    shifts: tuple[int, ...] = ()  # in bytes, for each of ROLES, if the step covers only a part of its tensors

    @property
    def title(self) -> str:
        *inputs, output = map(tuple, self.labels)
        return f"{self.verb} {Subscripts(tuple(inputs), output)}"


def could_use_tf32(a: Element, b: Element | None, accumulator: DType) -> bool:
    return b is not None and accumulator in _SINGLE and (a.dtype in _SINGLE or b.dtype in _SINGLE)


class Lowering:
    """Writes the `steps` for a result that is not empty, and their `temporaries`, by slot, in an `arena`.

    With `pieces`, they are the steps of one slice, in which each of those labels has that extent. If one of the labels
    is summed, the first step clears a total, and the main one adds to it. The epilogue then runs on the total.
    """

    may_slice = True

    def __init__(self, contraction: Contraction, pieces: Mapping[str, int], *, presum: bool) -> None:
        self.steps: list[Step] = []
        self.temporaries: dict[int, Temporary] = {}
        self.layouts: dict[int, list[str]] = {}  # of the products but the last, by number
        self._call, self._equation, self._types, _, products = contraction
        self.pieces, self._presum = pieces, presum
        self._extents = {**self._equation.extents, **pieces, _EMPTY: 0}
        self._result = self._sliced(contraction.result_term)
        self._total: Term | None = None
        self._diagonal: dict[Role, Term] = {}  # a factor that the main step applies to its terms
        self._lower(products)
        self.arena = tensors.place(self.temporaries, [step.slots for step in self.steps])

    def _lower(self, products: Sequence[Product]) -> None:
        if not all(self._equation.extents.values()):
            self._finish([self._nothing])  # not even a NaN elsewhere can reach the result
        else:
            if self.pieces and self.pieces.keys() - self._equation.output:
                self._total = self._cleared_total()
            self._terms = dict(enumerate(map(self._sliced, tensors.operand_terms(self._call, self._equation))))
            if len(products) > 1:
                self._form_intermediates(products)
            self._finish(self._factors(products[-1]) if len(self._terms) > 1 else [self._take(0)])

    def _form_intermediates(self, products: Sequence[Product]) -> None:
        consumers = {factor: product for product in products for factor in product.factors}
        labels = {product.number: product.labels for product in products}
        for product in products[:-1]:
            factors, consumer = self._factors(product), consumers[product.number]
            other = sum(consumer.factors) - product.number
            partner = self._terms.get(other) or labels[other]
            layout = tensors.suiting_next_step(product.labels, factors, partner, consumer.labels, self._extents)
            self.layouts[product.number] = layout
            is_fusable = product is products[-2] and not self.pieces and may_fuse(self._call)
            if not (is_fusable and self._fuse(LastProducts(factors, product, self._terms[other], self._result))):
                self._terms[product.number] = self._reduced("multiply", factors, layout, self._types.intermediate)

    def _fuse(self, last: LastProducts) -> bool:
        """Whether the engine takes the last two products as one. If so, the terms are now those of the main step."""

        def problem_of(factors: list[Term], d: Term, scale: Term) -> Problem:
            return self._scaled_product(factors, d, scale).problem

        if pair := last.tensor_and_diagonal(self._call.engine, problem_of):
            self._terms[last.product.number], self._diagonal["scale_a"] = pair
        elif dot := last.closing_dot(self._call.engine, problem_of, self._extents, self._types.accumulator):
            self._terms = {0: self._sums_of_blocks(last, dot)}
        else:
            return False
        return True

    def _sums_of_blocks(self, last: LastProducts, dot: ClosingDot) -> Term:
        """Writes the step that ends in the dot. Its sums are all that is left to add."""
        label, *others = dot.whole.strides
        blocks = f"({label})"
        self._extents[blocks] = ceil_div(self._extents[label], dot.block.length)
        sums = self._temporary([blocks, *others], self._types.accumulator)
        step = self._scaled_product(last.factors, dot.whole._replace(slot=sums.slot), last.partner)
        self.steps.append(step._replace(problem=replace(step.problem, blocks=(dot.block,))))
        return sums._replace(strides={each: by for each, by in sums.strides.items() if self._extents[each] > 1})

    def _scaled_product(self, factors: list[Term], d: Term, scale: Term) -> Step:
        return self._step("multiply", factors, d, self._types.accumulator, {"scale_a": scale}, self._extents)

    @property
    def _nothing(self) -> Term:
        return Term(FIRST_OPERAND, {_EMPTY: 0}, Element(self._types.common))

    def _sliced(self, term: Term) -> Term:
        """With an alignment that every slice of it has."""
        if not self.pieces:
            return term
        element = term.element
        steps = (stride * self.pieces.get(label, 0) * element.dtype.size for label, stride in term.strides.items())
        return term._replace(element=Element(element.dtype, gcd(element.alignment, *steps), element.conjugate))

    def _take(self, number: int) -> Term:
        term = self._terms.pop(number)
        if self._call.request.dtype is None or number >= len(self._call.operands) or self._is_read_as_is(term):
            return term
        converted = self._temporary(term.layout, self._types.common)
        self._copy("convert", term, converted)
        return converted

    def _is_read_as_is(self, term: Term) -> bool:
        """Whether converting straight to the accumulator, as engines do, serves. Only einsum's `dtype` can narrow."""
        common, dtype = self._types.common, term.element.dtype
        is_integer_to_float = dtype.kind in ("int", "uint") and is_inexact(common)
        return holds(common, dtype) or (is_integer_to_float and common == self._types.accumulator)

    def _factors(self, product: Product) -> list[Term]:
        """Each is first summed over the labels that it alone has, where that is cheaper."""
        first, second = product.factors
        pair = [self._take(first), self._take(second)]
        for index, term in enumerate(pair if self._presum else ()):
            alone = (term.strides.keys() - pair[1 - index].strides).difference(product.labels)
            if not alone:
                continue
            needed = [label for label in term.layout if label not in alone]
            work, size = self._volume(pair[0].strides | pair[1].strides), self._volume(term.strides)
            if work - work * self._volume(needed) // size - size >= PRESUM_SAVING:
                pair[index] = self._reduced("sum", [term], needed, self._types.accumulator)
        return pair

    def _reduced(self, verb: str, factors: list[Term], layout: list[str], dtype: DType) -> Term:
        """A temporary with the factors' product, summed over the labels that the layout lacks."""
        accumulator = self._types.accumulator
        if dtype.kind == "complex" and all(term.element.dtype.kind != "complex" for term in factors):
            dtype = accumulator = real_type(dtype)
        product = self._temporary(layout, dtype)
        self._emit(verb, factors, product, accumulator)
        return product

    @property
    def _is_staged(self) -> bool:
        result, types = self._result, self._types
        return self._call.out_overlaps or result.element.conjugate or result.sign < 0 or types.rounded != types.result

    @property
    def _may_have_epilogue(self) -> bool:
        """It goes by the function where it can, so that a Plan's workspace serves any alpha and beta."""
        call = self._call
        return call.request.is_contract or call.scaling != UNSCALED or bool(call.epilogue_inputs)

    def _cleared_total(self) -> Term:
        """Slices are added up in the accumulator's type, so that the result is rounded once."""
        accumulator = self._types.accumulator
        is_in_place = accumulator == self._types.result and not (self._is_staged or self._may_have_epilogue)
        total = self._result if is_in_place else self._temporary(self._result.layout, accumulator)
        self._emit("clear", [self._nothing], total, accumulator)
        return total

    def _finish(self, factors: list[Term]) -> None:
        types, result, total = self._types, self._result, self._total
        inputs = tensors.epilogue_terms(self._call, self._equation) | self._diagonal
        if self.pieces:
            inputs = {role: self._sliced(term) for role, term in inputs.items()}
        if len(factors) == 2:
            verb = "multiply"
        else:
            verb = "permute" if factors[0].strides.keys() <= result.strides.keys() else "sum"
        if total and total.element.dtype == types.rounded and not self._may_have_epilogue:
            target = total
        else:
            target = self._temporary(result.layout, types.rounded) if self._is_staged else result
        if total:
            self._emit(f"{verb} and add", factors, total, types.accumulator, {"c": total}, main=True)
            if self._may_have_epilogue:
                self._emit("apply the epilogue", [total], target, types.accumulator, inputs, has_epilogue=True)
            elif target is not total:
                self._copy("round", total, target)
        else:
            self.steps.append(self._main_step(verb, factors, target, inputs))
        if target is not result:
            # What a lazy view stores is the conjugate, or the negative, of what it shows.
            conjugate = result.element.conjugate and types.rounded.kind == "complex"
            source = target._replace(element=replace(target.element, conjugate=conjugate), sign=result.sign)
            self._copy("copy to out", source, result._replace(element=replace(result.element, conjugate=False)))

    def _main_step(self, verb: str, factors: list[Term], d: Term, inputs: Mapping[Role, Term]) -> Step:
        """Any steps that must come before it have been written when it returns."""
        return self._step(
            verb, factors, d, self._types.accumulator, inputs, self._extents, main=True, has_epilogue=True
        )

    def _copy(self, verb: str, source: Term, target: Term) -> None:
        self._emit(verb, [source], target, accumulator_for(source.element.dtype))

    def _temporary(self, labels: list[str], dtype: DType, extents: Mapping[str, int] | None = None) -> Term:
        slot = FIRST_OPERAND + len(self._call.operands) + len(self.temporaries)
        shape = [(extents or self._extents)[label] for label in labels]
        self.temporaries[slot] = Temporary(labels, prod(shape) * dtype.size)
        return Term(slot, dict(zip(labels, dense_strides(shape), strict=True)), Element(dtype))

    def _volume(self, labels: Iterable[str]) -> int:
        return prod(map(self._extents.__getitem__, labels))

    def _emit(
        self,
        verb: str,
        factors: list[Term],
        d: Term,
        accumulator: DType,
        inputs: Mapping[Role, Term] = {},
        *,
        main: bool = False,
        has_epilogue: bool = False,
    ) -> None:
        step = self._step(verb, factors, d, accumulator, inputs, self._extents, main=main, has_epilogue=has_epilogue)
        self.steps.append(step)

    def _step(
        self,
        verb: str,
        factors: list[Term],
        d: Term,
        accumulator: DType,
        inputs: Mapping[Role, Term],
        extents: Mapping[str, int],
        *,
        main: bool = False,
        has_epilogue: bool = False,
    ) -> Step:
        """`inputs` are the step's c and scales."""
        a, b = factors if len(factors) == 2 else (factors[0], NO_TERM)
        c, scale_a, scale_b = inputs.get("c", NO_TERM), inputs.get("scale_a", NO_TERM), inputs.get("scale_b", NO_TERM)
        in_a, in_b, in_c, in_d = a.strides, b.strides, c.strides, d.strides
        alpha, beta = a.sign * b.sign * scale_a.sign * scale_b.sign, 0 if c is NO_TERM else c.sign
        kept, summed = [], []
        for label in in_d | in_a | in_b:
            mode = Mode(
                label,
                extents[label],
                in_a.get(label, 0),
                in_b.get(label, 0),
                in_c.get(label, 0),
                in_d.get(label, 0),
                scale_a.strides.get(label, 0),
                scale_b.strides.get(label, 0),
            )
            if label in in_d:
                kept.append(mode)
            elif mode.a or mode.b or not mode.extent or accumulator.kind != "float" or label in self.pieces:
                summed.append(mode)
            else:  # A sum of equal real terms is one product, which is quicker and rounds once.
                alpha *= mode.extent

        scalar = self._types.scalar if has_epilogue else accumulator
        activation = self._call.request.activation if has_epilogue else None
        tf32 = self._call.tf32 and could_use_tf32(a.element, b.element, accumulator)
        m, n, k, l = grouped(kept, summed)
        types = a.element, b.element, c.element, d.element, accumulator, scalar, scale_a.element, scale_b.element
        problem = Problem(m, n, k, l, *types, activation, tf32)
        slots = a.slot, b.slot, c.slot, d.slot, scale_a.slot, scale_b.slot
        labels = (in_a, in_d) if b is NO_TERM else (in_a, in_b, in_d)
        return Step(verb, labels, problem, slots, (alpha, beta), main, has_epilogue)
