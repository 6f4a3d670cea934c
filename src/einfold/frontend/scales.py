"""The labels of c and the scales, the blocks of a Scale, and the checks of their shapes."""

from einfold.arrays.spec import broadcasts
from einfold.core.problem import SCALES, Equation, Labels, Role
from einfold.core.rounding import ceil_div

from .call import Call
from .groups import stored_extents
from .notation import labels_of_tensor

MAX_BLOCKED = 6  # labels of one Scale. Each that has a partial block doubles the steps that apply the scale.


def is_labelled(call: Call, role: Role) -> bool:
    """Whether the caller gave it as a Scale."""
    return bool(call.request.scales and role != "c" and call.request.scales[SCALES.index(role)])


def labels_of(call: Call, equation: Equation, role: Role) -> Labels:
    """A Scale has its own. Any other array broadcasts from the right, against `by` and the result."""
    rank = len(getattr(call, role).spec.shape)
    if is_labelled(call, role):
        return labels_of_tensor(role, call.request.scales[SCALES.index(role)][0], rank, equation)
    labels = _epilogue_labels(call, equation)
    return labels[len(labels) - rank :]


def blocks_of(call: Call, role: Role) -> dict[str, int]:
    """Their lengths, by label."""
    return dict(call.request.scales[SCALES.index(role)][1]) if is_labelled(call, role) else {}


def term_scales(call: Call, equation: Equation) -> list[Role]:
    """The Scales that have a summed label, whatever its extent."""
    kept = _epilogue_labels(call, equation)
    return [
        role for role in SCALES if is_labelled(call, role) and set(labels_of(call, equation, role)).difference(kept)
    ]


def _epilogue_labels(call: Call, equation: Equation) -> Labels:
    groups = call.request.groups
    return (groups[1], *equation.output) if groups and groups[1] not in equation.output else equation.output


def check_epilogue_inputs(call: Call, equation: Equation) -> None:
    inputs = call.epilogue_inputs
    for role in SCALES if call.request.scales else ():
        if is_labelled(call, role) and role not in inputs:
            raise TypeError(f"The values of {role}'s Scale must be an array.")
    for role, operand in inputs.items():
        (_check_scale if is_labelled(call, role) else _check_broadcast)(call, equation, role)
        if call.request.groups and call.request.groups[1] not in equation.output:
            label, by, _ = call.request.groups
            extents = dict(zip(labels_of(call, equation, role), operand.spec.shape, strict=True))
            if extents.get(label, 1) != 1 and extents.get(by, 1) != 1:
                raise ValueError(
                    f"{role} has shape {operand.spec.shape}, but may not vary along both {by} and {label}."
                )


def _check_broadcast(call: Call, equation: Equation, role: Role) -> None:
    given, labels = getattr(call, role).spec.shape, _epilogue_labels(call, equation)
    if not broadcasts(given, shape := [equation.extents[label] for label in labels]):
        hint = ""
        if labels != equation.output:
            example = tuple(1 if label == call.request.groups[0] else equation.extents[label] for label in labels)
            hint = f" To vary by group it needs one more mode, for {labels[0]}, in front: the shape {example}."
            hint += f" {role}[:, None] makes that of a matrix." * (len(shape) == 3 and given == example[::2])
        raise ValueError(
            f"{role} has shape {given}, which does not broadcast to the result's shape {equation.shape}.{hint}"
        )


def _check_scale(call: Call, equation: Equation, role: Role) -> None:
    operand, labels, blocks = SCALES.index(role), labels_of(call, equation, role), blocks_of(call, role)
    for label in labels:
        if label not in equation.extents:
            raise ValueError(f"{role} has index {label}, which is not in the equation.")
        if labels.count(label) > 1:
            raise ValueError(f"{role} has index {label} more than once.")
    for label in blocks:
        if label not in labels:
            raise ValueError(f"{role} has a block for index {label}, which is not one of its labels.")
    if len(blocks) > MAX_BLOCKED:
        raise ValueError(
            f"A Scale may have blocks along {MAX_BLOCKED} labels, but {role} has them along {len(blocks)}."
        )

    kept, own = _epilogue_labels(call, equation), equation.inputs[operand] if operand < len(call.operands) else ()
    summed = [label for label in labels if label not in kept]
    if len(call.operands) > 2 and (refused := summed or [label for label in blocks if blocks[label] > 1]):
        raise ValueError(
            f"With three or more operands, a Scale may have no summed index and no blocks, but {role} has {refused[0]}."
        )
    if summed and (foreign := [label for label in labels if label not in own]):
        raise ValueError(
            f"{role} has the summed index {summed[0]}, so it may have only those of operand {operand}, "
            f"and {foreign[0]} is not one."
        )

    extents, shape = stored_extents(call, equation, operand), getattr(call, role).spec.shape
    for label, given in zip(labels, shape, strict=True):
        length = blocks.get(label, 1)
        if given != (needed := ceil_div(extents[label], length)):
            in_blocks = f", in blocks of {length}," * (length > 1)
            raise ValueError(
                f"{role} has shape {shape}, but index {label} is {extents[label]} and{in_blocks} needs {needed} "
                f"values, not {given}."
            )
