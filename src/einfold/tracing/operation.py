"""A call as one operator of a framework, and the framework's own views and conversions around it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any, NamedTuple

from einfold.arrays import Array, Library, Spec
from einfold.core.dtypes import holds
from einfold.core.problem import SCALES, Activation, Labels, Role
from einfold.frontend.call import Call, describe_call
from einfold.frontend.contraction import Contraction, is_view, parse_call
from einfold.frontend.loading import ArrayFunction, viewer_for
from einfold.frontend.notation import Subscripts
from einfold.frontend.operand_order import path_of
from einfold.frontend.request import Number, Request, Scaling
from einfold.frontend.scales import blocks_of, is_labelled, labels_of

UNMAPPABLE_GROUPS = "vmap cannot map over the sizes, ends or rows of Groups."


class Operation(NamedTuple):
    """A pure function of arrays, with a new C-contiguous result.

    It takes the operands, and then an array for each of `epilogue` and of `indices`. Alpha and beta are passed
    separately.

    The subscripts and a Scale's labels are explicit, and the types are named. No operand is broadcast: a mode of
    extent 1 that would be has a label of its own.
    """

    request: Request
    result: str
    epilogue: tuple[Role, ...] = ()
    workspace_limit: int | None = None
    cotangent: str | None = None  # the type in which derivatives with respect to the result are multiplied
    has_rows: bool = False

    @property
    def inputs(self) -> tuple[Labels, ...]:
        inputs: tuple[Labels, ...] = self.request.subscripts.inputs
        return inputs

    @property
    def output(self) -> Labels:
        output: Labels = self.request.subscripts.output
        return output

    @property
    def has_groups_or_scales(self) -> bool:
        """A plain array is no Scale."""
        return bool(self.request.groups or self.request.scales)

    @property
    def indices(self) -> tuple[str, ...]:
        return ("runs", "rows")[: bool(self.request.groups) + self.has_rows]

    @property
    def gathered(self) -> int | None:
        """The position of the operand that the rows index."""
        return int(self.request.groups[0] not in self.inputs[0]) if self.has_rows else None

    def scale(self, role: Role) -> tuple[Labels, dict[str, int]] | None:
        """A Scale's labels and the lengths of its blocks."""
        scale = self.request.scales and role != "c" and self.request.scales[SCALES.index(role)]
        return (scale[0], dict(scale[1])) if scale else None

    def extras(self, arrays: Sequence[Array]) -> dict[str, Array]:
        """Those after the operands, by name."""
        return dict(zip(self.epilogue + self.indices, arrays[len(self.inputs) :], strict=True))

    def modes(self, arrays: Sequence[Array]) -> list[tuple[str, Any]]:
        """Each mode's label and extent, once any rows are gathered. The extents may be symbols."""
        shapes = [list(array.shape) for array in arrays[: len(self.inputs)]]
        of_runs = []
        if self.request.groups:
            (label, by, _), extras = self.request.groups, self.extras(arrays)
            of_runs = [(by, extras["runs"].shape[0])]
            if (index := self.gathered) is not None:
                shapes[index][self.inputs[index].index(label)] = extras["rows"].shape[0]
        return [*zip(chain(*self.inputs), chain(*shapes), strict=True), *of_runs]

    def result_shape(self, arrays: Sequence[Array]) -> list[Any]:
        return list(map(dict(self.modes(arrays)).__getitem__, self.output))

    def describe(self, library: Library, specs: Sequence[Spec], scaling: Scaling) -> Call:
        names = *(f"operand {index}" for index in range(len(self.inputs))), *self.epilogue, *self.indices
        return describe_call(self.request, library, dict(zip(names, specs, strict=True)), self.workspace_limit, scaling)


@dataclass(frozen=True)
class Framework:
    """What torch and JAX do alike."""

    library: Library
    xp: Any  # has the functions that they both name as NumPy does
    # Takes the arrays, alpha and beta. It can be differentiated, for an operation that `derivatives.decomposed` gives.
    apply: Callable[[Operation, Sequence[Array], Number, Number], Array]
    cast: Callable[[Array, str], Array]
    broadcast: Callable[[Array, Sequence[Any]], Array]
    positions: Callable[[Array, int], Array]  # 0, 1, 2 and so on, for as long as a mode of the array is
    activations: Mapping[Activation, Callable[[Array], Array]]


def batched(
    framework: Framework, operation: Operation, arrays: Sequence[Array], axes: Sequence[int | None]
) -> tuple[Operation, list[Array]]:
    """For vmap: the same over one more mode, which is at `axes` in the arrays that have it, and first in the result."""
    operands = len(operation.inputs)
    used = set(chain(*operation.inputs, operation.output))
    if any(axis is not None for axis in axes[operands + len(operation.epilogue) :]):
        raise ValueError(UNMAPPABLE_GROUPS)
    label = next(label for label in map("batch{}".format, count()) if label not in used)
    moved = [
        array if axis is None else framework.library.permute(array, [axis, *range(axis), *range(axis + 1, array.ndim)])
        for array, axis in zip(arrays, axes, strict=True)
    ]
    has_it = [axis is not None for axis in axes]
    extent, scales = moved[has_it.index(True)].shape[0], list(operation.request.scales or ())
    needing_it = set() if any(has_it[:operands]) else {0}
    for index, role in enumerate(operation.epilogue, operands):
        array = moved[index]
        if scale := operation.scale(role):
            if has_it[index]:  # a Scale of the terms may have only its operand's labels
                scales[SCALES.index(role)] = (label, *scale[0]), tuple(scale[1].items())
                needing_it.add(min(SCALES.index(role), operands - 1))
        elif array.ndim - has_it[index] > len(operation.output):  # the groups' mode stays first
            moved[index] = framework.xp.swapaxes(array, 0, 1) if has_it[index] else array[:, None]
        elif has_it[index]:  # it broadcasts from the right
            moved[index] = array[(slice(None), *[None] * (len(operation.output) + 1 - array.ndim))]
    for index in needing_it:
        if not has_it[index]:
            moved[index], has_it[index] = framework.broadcast(moved[index], (extent, *moved[index].shape)), True
    inputs = tuple((label,) * has + term for has, term in zip(has_it, operation.inputs, strict=False))
    subscripts = Subscripts(inputs, (label, *operation.output))
    return operation._replace(
        request=operation.request._replace(subscripts=subscripts, scales=(*scales,) or None)
    ), moved


# Prepares an Operation, given the Specs of its arrays.
Evaluator = Callable[[Operation, Sequence[Spec]], ArrayFunction]


def translate(framework: Framework, call: Call, evaluator: Evaluator) -> ArrayFunction:
    """The function gives a new result, which the caller copies to `out` if there is one."""
    contraction = parse_call(_without_buffers(call))
    call, equation, types, result, _ = contraction
    library, operands = framework.library, len(call.operands)
    if is_view(contraction):
        return viewer_for(equation, library)

    order = sorted(range(len(result.shape)), key=lambda axis: -result.strides[axis])
    is_permuted = order != sorted(order)
    operation = _operation(contraction, order)
    given = [*call.operands, *call.epilogue_inputs.values(), *filter(None, (call.runs, call.rows))]
    taken = [*range(operands), *(operands + list(call.epilogue_inputs).index(role) for role in operation.epilogue)]
    taken += range(len(given) - len(operation.indices), len(given))
    specs = [given[index].spec for index in taken]
    may_narrow = call.request.dtype is not None
    narrowed = [index for index in range(operands) if may_narrow and not holds(types.common, specs[index].dtype)]
    for index in narrowed:
        specs[index] = Spec(specs[index].shape, types.common, strides=specs[index].strides, device=call.device)
    reordered = {}  # the arrays that broadcast against the result, with the new order of their modes
    for index, role in enumerate(operation.epilogue, operands) if is_permuted else ():
        if not operation.scale(role):
            shape = (1,) * (len(order) - len(specs[index].shape)) + specs[index].shape
            reordered[index] = order if len(shape) == len(order) else [0, *(axis + 1 for axis in order)]
            specs[index] = Spec([shape[axis] for axis in reordered[index]], specs[index].dtype, device=call.device)
    stretched = _stretched_modes(contraction, operation)
    for index, axis in stretched:
        shape = specs[index].shape
        shape = *shape[:axis], equation.extents[equation.inputs[index][axis]], *shape[axis + 1 :]
        specs[index] = Spec(shape, specs[index].dtype, device=call.device)
    evaluate = evaluator(operation, specs)
    if len(taken) == len(given) and not (narrowed or is_permuted or stretched):
        return evaluate

    def run(arrays: tuple[Array, ...], alpha: Number, beta: Number) -> Array:
        inputs = [arrays[index] for index in taken]
        for index in narrowed:
            inputs[index] = framework.cast(inputs[index], types.common.name)
        for index, axis in stretched:
            shape, label = list(inputs[index].shape), operation.inputs[index][axis]
            shape[axis] = next(extent for name, extent in operation.modes(inputs) if name == label and extent != 1)
            inputs[index] = framework.broadcast(inputs[index], shape)
        if not is_permuted:
            return evaluate(tuple(inputs), alpha, beta)
        for index, axes in reordered.items():
            inputs[index] = library.permute(inputs[index][(None,) * (len(axes) - inputs[index].ndim)], axes)
        return library.permute(evaluate(tuple(inputs), alpha, beta), sorted(range(len(order)), key=order.__getitem__))

    return run


def _without_buffers(call: Call) -> Call:
    """Checks what it takes away, and names the types that depended on `out`. A workspace buffer becomes a limit."""
    if not (call.request.is_contract or call.out or call.buffer) and call.request.dtype is None:
        return call
    request, types = call.request, parse_call(call).types
    if request.is_contract:
        accumulate = None if request.accumulate is None else types.accumulator.name
        request = request._replace(out_dtype=types.result.name, accumulate=accumulate)
    elif call.out or request.dtype is not None:
        request = request._replace(dtype=types.common.name, casting="unsafe", order="C" if call.out else request.order)
    limit = call.buffer.spec.nbytes if call.buffer else call.workspace_limit
    return call._replace(request=request, out=None, buffer=None, workspace_limit=limit)


def _stretched_modes(contraction: Contraction, operation: Operation) -> list[tuple[int, int]]:
    """The operand and the axis of each mode that is broadcast, but kept its label."""
    equation = contraction.equation
    return [
        (index, axis)
        for index, term in enumerate(operation.inputs if operation.has_groups_or_scales else ())
        for axis, label in enumerate(term)
        if label in equation.extents and equation.shapes[index][axis] != equation.extents[label]
    ]


def _operation(contraction: Contraction, order: list[int]) -> Operation:
    call, equation, _, result, products = contraction
    scales = tuple(
        (labels_of(call, equation, role), tuple(blocks_of(call, role).items())) if is_labelled(call, role) else None
        for role in SCALES
    )
    named = {*(call.request.groups or ())[:1], *chain(*(scale[0] for scale in scales if scale))}  # these must stay
    inputs = tuple(
        tuple(
            label if own == equation.extents[label] or label in named else f"{label}:{i}"
            for label, own in zip(*modes, strict=True)
        )
        for i, modes in enumerate(zip(equation.inputs, equation.shapes, strict=True))
    )
    request = call.request._replace(
        function="contract" if call.request.is_contract else "einsum",
        subscripts=Subscripts(inputs, tuple(equation.output[axis] for axis in order)),
        order="C",
        optimize=path_of(products) if len(inputs) > 2 else True,
        conj_a=bool(call.request.conj_a),
        conj_b=bool(call.request.conj_b),
        scales=scales if any(scales) else None,
    )
    epilogue = tuple(call.epilogue_reads)
    return Operation(request, result.dtype.name, epilogue, call.workspace_limit, has_rows=call.rows is not None)
