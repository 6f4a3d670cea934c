"""The order in which operands are multiplied, from opt_einsum."""

import operator
from typing import Any

import numpy as np

from .notation import Equation

# Each entry names positions in the list of remaining operands. They leave it, and their product joins its end.
Path = list[tuple[int, ...]]


def find_path(equation: Equation, optimize: Any) -> Path:
    count = len(equation.inputs)
    if isinstance(optimize, bool | np.bool_) or optimize is None:
        if not optimize or count <= 2:
            return [tuple(range(count))]
        optimize = "auto"
    if isinstance(optimize, tuple):
        if optimize[:1] == ("einsum_path",):
            return _checked(optimize[1:], count)
        if not (len(optimize) == 2 and isinstance(optimize[0], str) and isinstance(optimize[1], int | float)):
            return _checked(optimize, count)
        optimize = optimize[0]  # NumPy's memory limit would ask for steps of more than two operands

    import opt_einsum

    if isinstance(optimize, str):
        try:
            optimize = opt_einsum.paths.get_path_fn(optimize)
        except KeyError as error:
            raise ValueError(f"optimize: {error.args[0]}") from None
    if not callable(optimize):
        raise TypeError(f"optimize must be a bool, a name, a path or an optimizer, not {optimize!r}.")
    if count <= 2:
        return [tuple(range(count))]
    symbols = {label: opt_einsum.get_symbol(index) for index, label in enumerate(equation.extents)}
    inputs = [frozenset(symbols[label] for label in term) for term in equation.inputs]
    output = frozenset(symbols[label] for label in equation.output)
    sizes = {symbols[label]: max(extent, 1) for label, extent in equation.extents.items()}
    return _checked(optimize(inputs, output, sizes, None), count)


def _checked(entries: Any, count: int) -> Path:
    try:
        path = [tuple(map(operator.index, entry)) for entry in entries]
    except TypeError:
        raise TypeError(f"A path must be a sequence of tuples of positions, not {entries!r}.") from None
    for entry in path:
        if not entry or len(set(entry)) < len(entry) or not all(0 <= position < count for position in entry):
            raise ValueError(f"The path's step {entry} must name distinct positions among {count} operands.")
        count -= len(entry) - 1
    if count != 1:
        raise ValueError(f"The path leaves {count} operands unmultiplied.")
    return path
