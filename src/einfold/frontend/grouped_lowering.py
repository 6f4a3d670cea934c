"""Lowers a call that has Groups. Its product is one step, whose Problem has a Grouping."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from einfold.arrays import Operand
from einfold.core.dtypes import accumulator_for, int64
from einfold.core.problem import MAX_ALIGNMENT, ROLES, SCALES, Grouping, Indices, Mode, Role

from . import tensors
from .groups import gathered_operand, stored_extents, varies_by_group
from .lowering import Step
from .operand_order import Product
from .scaled_lowering import ScaledLowering
from .scales import is_labelled
from .tensors import Term


class GroupedLowering(ScaledLowering):
    def _lower(self, products: Sequence[Product]) -> None:
        (label, by, _), extents = self._call.request.groups, self._equation.extents
        # Even where the sums have no terms, a c that varies by group depends on the runs.
        is_grouped = all(extents.values()) or (extents[label] and extents[by] and self._has_c_by_group)
        self._finish(tensors.operand_terms(self._call, self._equation) if is_grouped else [self._nothing])

    @property
    def _has_c_by_group(self) -> bool:
        c = self._call.epilogue_reads.get("c")
        return bool(c and varies_by_group(self._call, self._equation, c.spec.shape))

    def _main_step(self, verb: str, factors: list[Term], d: Term, inputs: Mapping[Role, Term]) -> Step:
        if self._has_c_by_group:
            inputs = {**inputs, "c": self._strided_by_group(inputs["c"])} if len(factors) == 2 else {}
        return super()._main_step(verb, factors, d, inputs)

    def _strided_by_group(self, c: Term) -> Term:
        """Only a stride along `by` tells an engine that c counts as zero past the last end."""
        by = self._call.request.groups[1]
        if c.strides.get(by):
            return c
        if self._extents[by] == 1:
            return c._replace(strides=c.strides | {by: MAX_ALIGNMENT})  # it is never stepped along
        dtype = c.element.dtype if c.sign > 0 else self._types.scalar
        copy = self._temporary([by, *(label for label in c.layout if label != by)], dtype)
        self._emit("copy c", [c], copy, accumulator_for(dtype))
        return copy

    def _product(self, verb: str, factors: list[Term], d: Term, inputs: Mapping[Role, Term]) -> Step:
        if len(factors) == 1:
            return super()._product(verb, factors, d, inputs)
        (label, by, _), (a, b) = self._call.request.groups, factors
        terms: dict[Role, Term] = {"a": a, "b": b, "d": d, **inputs}
        ragged, group = (
            Mode(
                name, self._extents[name], *(terms[role].strides.get(name, 0) if role in terms else 0 for role in ROLES)
            )
            for name in (label, by)
        )
        # The other modes are sorted by their strides, as in any product.
        rest = {role: _without(term, label, by) for role, term in terms.items()}
        step = super()._product(verb, [rest.pop("a"), rest.pop("b")], rest.pop("d"), rest)
        m, n, k, l = step.problem.m, step.problem.n, step.problem.k, (*step.problem.l, group)
        if label not in self._equation.output:
            k += (ragged,)
        elif label in self._equation.inputs[0]:
            m += (ragged,)
        else:
            n += (ragged,)
        problem = replace(step.problem, m=m, n=n, k=k, l=l, grouping=self._grouping(ragged))
        return step._replace(problem=problem, labels=(*self._equation.inputs, self._equation.output))

    def _grouping(self, ragged: Mode) -> Grouping:
        call, (label, by, are_sizes) = self._call, self._call.request.groups
        assert call.runs
        if call.runs.spec.device == "cpu":
            grouping = Grouping(label, by, Indices(int64), on_host=True)
        else:
            grouping = Grouping(label, by, _indices(call.runs), are_sizes)
        if not call.rows or (operand := gathered_operand(call, self._equation.inputs)) is None:
            return grouping
        role, scale = ROLES[operand], SCALES[operand]
        gathered = (role, scale) if is_labelled(call, scale) and ragged.stride(scale) else (role,)
        source_rows = stored_extents(call, self._equation, operand)[label]
        return grouping._replace(rows=_indices(call.rows), gathered=gathered, source_rows=source_rows)


def _indices(vector: Operand) -> Indices:
    return Indices(vector.spec.dtype, vector.spec.strides[0] if vector.spec.size > 1 else 1)


def _without(term: Term, *labels: str) -> Term:
    return term._replace(strides={label: stride for label, stride in term.strides.items() if label not in labels})
