"""`Groups` and `Scale`, and how a call takes them apart into options and arrays.

torch.compile reads all of this file, so it keeps to plain classes and tuples.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from einfold.arrays import Array
from einfold.core.config import positive_integer


class Groups:
    """Cuts `label` into consecutive runs, each of which meets only its own index of `by`.

    `label` is in two of the three tensors, and `by` is in the third. Give the runs' `sizes` or their `ends`, on the
    host or on the operands' GPU. With `rows`, the first operand that has `label` is read as if indexed by them.
    """

    def __init__(self, label: str, *, by: str, sizes: Array = None, ends: Array = None, rows: Array = None) -> None:
        self.label, self.by = _label("Groups label", label), _label("Groups by", by)
        if (sizes is None) == (ends is None):
            raise ValueError(f"The Groups of index {label} need either sizes or ends, and not both.")
        self.sizes, self.ends, self.rows = sizes, ends, rows

    def __repr__(self) -> str:
        arrays = {"sizes": self.sizes, "ends": self.ends, "rows": self.rows}
        given = ", ".join(f"{name}={array!r}" for name, array in arrays.items() if array is not None)
        return f"Groups({self.label!r}, by={self.by!r}, {given})"


class Scale:
    """A `scale_a` or `scale_b` whose modes have `labels`, which may be summed ones.

    `block` says how many consecutive indices of a label share one of the `values`, as in `{"k": 128}`.
    """

    def __init__(self, values: Array, labels: str | Sequence[str], *, block: Mapping[str, int] | None = None) -> None:
        if not isinstance(labels, (str, list, tuple)):
            raise TypeError(f"Scale labels must be a string, or a list of labels, not {labels!r}.")
        if not (block is None or isinstance(block, Mapping)):
            raise TypeError(f"Scale block must map labels to lengths, as {{'k': 128}} does, not {block!r}.")
        self.values = values
        self.labels = labels if isinstance(labels, str) else tuple([_label("A Scale's label", x) for x in labels])
        self.block = {
            _label("A Scale's label", x): positive_integer(f"The block of index {x}", length)
            for x, length in (block or {}).items()
        }

    def __repr__(self) -> str:
        return f"Scale({self.values!r}, {self.labels!r}{f', block={self.block}' if self.block else ''})"


def needs_taking_apart(groups: Groups | None, scale_a: Any, scale_b: Any) -> bool:
    return groups is not None or isinstance(scale_a, Scale) or isinstance(scale_b, Scale)


def take_apart(groups: Groups | None, scale_a: Any, scale_b: Any) -> tuple[tuple[Any, Any], tuple[Any, ...]]:
    """A Request's `groups` and `scales`; and the `scale_a`, `scale_b`, `runs` and `rows` of `Dispatcher.run`."""
    labels_a = labels_b = None
    if isinstance(scale_a, Scale):
        scale_a, labels_a = scale_a.values, (scale_a.labels, tuple(scale_a.block.items()))
    if isinstance(scale_b, Scale):
        scale_b, labels_b = scale_b.values, (scale_b.labels, tuple(scale_b.block.items()))
    scales = None if labels_a is None and labels_b is None else (labels_a, labels_b)
    if groups is None:
        return (None, scales), (scale_a, scale_b, None, None)
    if not isinstance(groups, Groups):
        raise TypeError(f"groups must be an einfold.Groups, not {type(groups).__name__}.")
    are_sizes = groups.sizes is not None
    runs = groups.sizes if are_sizes else groups.ends
    return ((groups.label, groups.by, are_sizes), scales), (scale_a, scale_b, runs, groups.rows)


def _label(name: str, label: Any) -> str:
    if not isinstance(label, str):
        raise TypeError(f"{name} must be a letter of the subscripts, not {label!r}.")
    if len(label) != 1:
        raise ValueError(f"{name} must be one letter of the subscripts, not {label!r}.")
    return label
