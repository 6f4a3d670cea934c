"""What a call's Groups mean for its equation, and the checks that need only shapes."""

from einfold.arrays import Operand
from einfold.core.dtypes import int32, int64
from einfold.core.problem import Equation, Labels, Shape

from . import notation
from .call import Call
from .host_runs import name_of_runs
from .notation import Subscripts


def gathered_operand(call: Call, inputs: tuple[Labels, ...]) -> int | None:
    """The position of the operand that the rows index, if there are any."""
    return None if call.rows is None else int(call.request.groups[0] not in inputs[0])


def stored_extents(call: Call, equation: Equation, operand: int) -> dict[str, int]:
    """The labels' extents as one operand and its Scale lie in memory, before any rows are gathered."""
    if operand != gathered_operand(call, equation.inputs):
        return equation.extents
    label = call.request.groups[0]
    return equation.extents | {label: call.operands[operand].spec.shape[equation.inputs[operand].index(label)]}


def varies_by_group(call: Call, equation: Equation, shape: Shape) -> bool:
    """Whether a c or a plain scale of this shape has a slice for each group, even if there is only one."""
    if not call.request.groups or len(shape) != len(equation.output) + 1:
        return False
    label, by, _ = call.request.groups
    return (
        by not in equation.output and shape[0] == equation.extents[by] and shape[1 + equation.output.index(label)] == 1
    )


def grouped_equation(call: Call, subscripts: Subscripts) -> Equation:
    """The operand that the rows index has the shape that it would have if it were gathered."""
    label, by, _ = call.request.groups
    if len(call.operands) != 2:
        raise ValueError(f"The Groups of index {label} need two operands, not {len(call.operands)}.")
    shapes = [operand.spec.shape for operand in call.operands]
    inputs, output = notation.labels_with(by, subscripts, shapes, may_sum_ellipsis=call.torch_rules)
    _check_labels(label, by, (*inputs, output))
    if (gathered := gathered_operand(call, inputs)) is not None:
        shapes[gathered] = _gathered_shape(call, shapes[gathered], inputs[gathered].index(label))
    extents = notation.extents_of(inputs, shapes)
    if call.rows and call.rows.spec.size != extents[label]:  # one row does not broadcast
        raise ValueError(f"Index {label} is {extents[label]} in operand 1, but there is 1 row.")
    if call.runs is None:
        raise TypeError(f"{name_of_runs(call.request)} are missing.")
    _check_runs(call, call.runs, extents.setdefault(by, call.runs.spec.size))  # nothing else gives a result's `by`
    return Equation(inputs, output, extents, tuple(shapes))


def _check_labels(label: str, by: str, tensors: tuple[Labels, ...]) -> None:
    uses = sorted((tensor.count(label), tensor.count(by)) for tensor in tensors)
    if uses != [(0, 1), (1, 0), (1, 0)]:
        raise ValueError(
            f"To cut index {label} into groups by {by}, {label} must be once in each of two of the operands and the "
            f"result, and {by} once in the third alone."
        )


def _gathered_shape(call: Call, shape: Shape, axis: int) -> Shape:
    assert call.rows
    rows, name = call.rows.spec, f"The rows of index {call.request.groups[0]}"
    _check_indices(name, call.rows)
    if rows.size and not shape[axis]:
        raise ValueError(f"{name} are all out of range: the operand has none.")
    return *shape[:axis], rows.size, *shape[axis + 1 :]


def _check_runs(call: Call, runs: Operand, count: int) -> None:
    name = name_of_runs(call.request)
    _check_indices(name, runs)
    if runs.spec.size != count:
        raise ValueError(f"{name} are {runs.spec.size} numbers, but index {call.request.groups[1]} is {count}.")


def _check_indices(name: str, indices: Operand) -> None:
    shape, dtype = indices.spec.shape, indices.spec.dtype
    if len(shape) != 1:
        raise ValueError(f"{name} must be a vector, but have shape {shape}.")
    if dtype not in (int32, int64) or indices.negative:
        raise TypeError(f"{name} must be int32 or int64, not {'lazily negated ' * indices.negative}{dtype}.")
