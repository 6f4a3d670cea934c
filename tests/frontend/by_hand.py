"""What Groups and Scales mean, in plain NumPy: a loop over the groups, and scales with a value for each index."""

from itertools import pairwise

import numpy as np
from backends import ints

from einfold import Groups, Scale, contract


def wide(array):
    return np.asarray(array).astype(complex if np.iscomplexobj(array) else float)


def expanded(scale, extents):
    values = wide(scale.values)
    for axis, label in enumerate(scale.labels):
        values = values.take(np.arange(extents[label]) // scale.block.get(label, 1), axis)
    return values


def scale_of(labels, extents, block=None, dtype="float32", seed=0):
    """Its values are 1 to 3, and seldom the same in neighbouring blocks."""
    shape = [-(-extents[label] // (block or {}).get(label, 1)) for label in labels]
    return Scale(np.asarray(abs(ints(*shape, dtype="int8", seed=seed)) + 1).astype(dtype), labels, block=block)


def product_by_hand(subscripts, a, b, *, groups=None, scale_a=None, scale_b=None, c=None, alpha=1, beta=1):
    """The result in double precision."""
    terms, output = subscripts.split("->")
    terms = terms.split(",")
    extents = dict(zip("".join(terms), a.shape + b.shape, strict=True))
    gathered = None
    if groups:
        ends = list(np.cumsum(groups.sizes) if groups.ends is None else groups.ends)
        extents[groups.by] = len(ends)
        if groups.rows is not None:
            gathered, extents[groups.label] = int(groups.label not in terms[0]), len(groups.rows)
    factors = []
    for index, (labels, operand, scale) in enumerate(zip(terms, (a, b), (scale_a, scale_b), strict=True)):
        side = [(wide(operand), labels)]
        if isinstance(scale, Scale):
            side.append((expanded(scale, extents | dict(zip(labels, operand.shape, strict=True))), scale.labels))
        factors += [_gathered(*each, groups) for each in side] if index == gathered else side
    by_first = (groups.by if groups and groups.by not in output else "") + output
    factors += [_from_the_right(x, by_first) for x in (scale_a, scale_b) if isinstance(x, np.ndarray)]
    addend = _from_the_right(np.zeros(()) if c is None else c, by_first)

    def evaluate(factors, addend, output, extents):
        ones = np.ones([extents[label] for label in output]), output
        total = _einsum([*factors, ones], output) if all(x.size for x, _ in factors) else 0
        return alpha * total + beta * _einsum([addend, ones], output)

    if not groups:
        return evaluate(factors, addend, output, extents)
    label, by = groups.label, groups.by
    result = np.zeros([extents[x] for x in output], np.result_type(addend[0], alpha, *(x for x, _ in factors)))
    c_is_by_group = by in addend[1] and by not in output and addend[0].shape[0] == extents[by]
    if not (c_is_by_group and addend[0].shape[addend[1].index(label)] == 1):
        result[...] = beta * _einsum([addend, (np.ones(result.shape), output)], output)
    for group, (start, end) in enumerate(pairwise([0, *ends])):
        cuts = {label: slice(start, end), by: slice(group, group + 1)}
        *own, own_addend = (_cut(*each, cuts, extents) for each in (*factors, addend))
        sizes = extents | {label: end - start, by: 1}
        result[tuple(cuts.get(x, slice(None)) for x in output)] = evaluate(own, own_addend, output, sizes)
    return result


def _gathered(array, labels, groups):
    return array.take(groups.rows, labels.index(groups.label)) if groups.label in labels else array, labels


def _from_the_right(array, labels):
    return wide(array), labels[len(labels) - array.ndim :]


def _cut(array, labels, cuts, extents):
    whole = np.broadcast_to(array, [extents[label] for label in labels])
    return whole[(*(cuts.get(label, slice(None)) for label in labels), ...)], labels


def _einsum(tensors, output):
    arrays, terms = zip(*tensors, strict=True)
    return np.einsum(f"{','.join(terms)}->{output}", *arrays, optimize=sum(x.size for x in arrays) > 5000)


def moved(on, value, *, runs_too=False):
    """An argument of `contract` with its arrays in another library. Sizes and ends stay on the host, unless asked."""
    if isinstance(value, Scale):
        return Scale(on(value.values), value.labels, block=value.block)
    if isinstance(value, Groups):
        sizes, ends = (on(np.asarray(x)) if runs_too and x is not None else x for x in (value.sizes, value.ends))
        return Groups(value.label, by=value.by, sizes=sizes, ends=ends, rows=moved(on, value.rows))
    return on(value) if isinstance(value, np.ndarray) else value


def check_contract(on, subscripts, a, b, dtype, *, runs_too=False, controls=None, **arguments):
    """`arguments` are those that `product_by_hand` takes too."""
    given = {name: moved(on, value, runs_too=runs_too) for name, value in arguments.items()}
    result = contract(subscripts, on(a), on(b), **given, **controls or {})
    on.check(result, product_by_hand(subscripts, a, b, **arguments).astype(dtype))
