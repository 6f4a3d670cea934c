"""Every product that einfold leaves to NumPy and its BLAS. Nothing here is compiled.

A pass runs on views of addresses, so it serves any library's arrays. A shortcut takes NumPy arrays as they are.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, product
from string import ascii_lowercase, ascii_uppercase
from typing import Any

import numpy as np
from numpy.typing import NDArray

from einfold.core.forks import delays_fork
from einfold.core.interop import numpy_dtype, viewer
from einfold.core.problem import ROLES, Equation, Labels, Mode, Modes, Problem, Role, size
from einfold.engines.cpu.activations import ACTIVATIONS
from einfold.engines.cpu.decide.planner import Choice, Summation, is_tiny
from einfold.engines.protocol import Addresses, Launcher, Shortcut

Tensor = NDArray[Any]
_LETTERS = ascii_uppercase + ascii_lowercase  # in the order in which NumPy sorts them
_CHUNK = 1024  # terms
_quietly = np.errstate(all="ignore")  # Inf, NaN and wrapping are results, as they are on the GPU


@delays_fork  # as must every call of BLAS, which holds locks
def _matmul(a: Tensor, b: Tensor, out: Tensor | None = None) -> Any:
    return np.matmul(a, b, out, order="C")


def _gemv(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """A matrix-vector product for each row or column of the result. BLAS sums those in vectors along K."""
    if b.strides[-2] != b.itemsize:  # a small problem's B may have been copied with N innermost
        b = np.ascontiguousarray(b.mT).mT
    out = np.empty((*a.shape[:-1], b.shape[-1]), a.dtype) if out is None else out
    vectors, matrix, results = (a, b.mT, out) if a.shape[-2] <= b.shape[-1] else (b.mT, a, out.mT)
    _matmul(matrix[..., None, :, :], vectors[..., None], results[..., None])
    return out


@delays_fork
def _chunks(a: Tensor, b: Tensor, out: Tensor | None = None) -> Any:
    """For one contiguous dot product. BLAS sums each chunk, and NumPy adds up their results in pairs."""
    x, y, whole = a.ravel(), b.ravel(), a.size - a.size % _CHUNK
    chunks = np.matmul(x[:whole].reshape(-1, 1, _CHUNK), y[:whole].reshape(-1, _CHUNK, 1))
    total = np.add.reduce(chunks.ravel()) + x[whole:].dot(y[whole:])
    if out is not None:
        out.fill(total)
    return total


def _pairwise(a: Tensor, b: Tensor) -> Any:
    """For dot products. NumPy's `sum` adds in pairs along the innermost mode."""
    return np.multiply(a, b.mT, order="C").sum(-1, a.dtype)


_PRODUCTS: dict[Summation, Any] = {"matmul": _matmul, "gemv": _gemv, "chunks": _chunks, "pairwise": _pairwise}


def numpy_launcher(problem: Problem, choice: Choice) -> Launcher:
    return _in_place(problem, choice) if choice.route == "blas" else _with_copies(problem, choice)


def _in_place(problem: Problem, choice: Choice) -> Launcher:
    """For tensors that already lie as matrices, so that M, N and K have one mode each at most."""
    l, multiply = problem.l, _PRODUCTS[choice.summation]
    m, n, k = (modes or (Mode("", 1),) for modes in (problem.m, problem.n, problem.k))
    a_at, b_at = _viewer(problem, "a", l + m + k), _viewer(problem, "b", l + k + n)
    d_at = _viewer(problem, "d", l + m + n)
    cuts = [
        [slice(start, start + block) for start in range(0, mode.extent, block)]
        for mode, block in zip(l + m + n, choice.blocks, strict=False)
    ]

    def blocks(a: Tensor, b: Tensor, d: Tensor) -> Any:
        for *batch, rows, columns in product(*cuts):
            yield a[*batch, rows], b[*batch, :, columns], d[*batch, rows, columns]

    @_quietly
    def launch(addresses: Addresses, alpha: Any, beta: Any, stream: int) -> None:
        whole = a_at(addresses[0]), b_at(addresses[1]), d_at(addresses[3])
        for a, b, d in blocks(*whole) if cuts else (whole,):
            multiply(a, b, d)
            if alpha != 1:
                d *= alpha

    return launch


def matmul_of_groups(problem: Problem) -> Callable[[Addresses, Iterable[tuple[int, int, int]]], None] | None:
    """For a grouped problem whose tensors lie as matrices. It multiplies some groups, each an index, start and end.

    A group costs a fraction of what a launcher of its own would, as the tensors are viewed only once.
    """
    grouping = problem.grouping
    if not grouping or grouping.rows or any(len(modes) != 1 for modes in (problem.m, problem.n, problem.k)):
        return None
    ragged, by, m, n, k = problem.ragged_mode, problem.group_mode, problem.m, problem.n, problem.k
    l = by, *(mode for mode in problem.l if mode != by)
    a_at, b_at = _viewer(problem, "a", l + m + k), _viewer(problem, "b", l + k + n)
    d_at = _viewer(problem, "d", l + m + n)
    cuts_m, cuts_n, cuts_k, whole = ragged in m, ragged in n, ragged in k, slice(None)

    @delays_fork
    @_quietly
    def multiply(addresses: Addresses, groups: Iterable[tuple[int, int, int]]) -> None:
        a, b, d = a_at(addresses[0]), b_at(addresses[1]), d_at(addresses[3])
        for index, start, end in groups:
            run = slice(start, end)
            rows, columns, terms = run if cuts_m else whole, run if cuts_n else whole, run if cuts_k else whole
            np.matmul(a[index, ..., rows, terms], b[index, ..., terms, columns], d[index, ..., rows, columns])

    return multiply


def _with_copies(problem: Problem, choice: Choice) -> Launcher:
    """For any small problem. NumPy copies what it must to convert and reshape the tensors."""
    accumulator, scalar = numpy_dtype(problem.accumulator), numpy_dtype(problem.scalar)
    m, n, k, l = (modes[::-1] for modes in (problem.m, problem.n, problem.k, problem.l))  # outermost first
    multiply = _PRODUCTS[choice.summation] if k else np.multiply
    # A copy is quick if its innermost mode stays innermost. So a matrix may be held transposed, as BLAS allows.
    may_turn = bool(problem.b and k) and choice.summation == "matmul"
    sides: dict[Role, tuple[Modes, Modes]] = {"a": (m, k), "b": (k, n), "d": (m, n)}
    turned = {role for role, (rows, _) in sides.items() if may_turn and 1 in [mode.stride(role) for mode in rows]}
    sides |= {role: sides[role][::-1] for role in turned}
    views, shapes = {}, {role: (size(l), size(rows), size(columns)) for role, (rows, columns) in sides.items()}
    for role in filter(problem.element, ROLES if size(k) else ROLES[2:]):
        rows, columns = sides.get(role, sides["d"])
        views[role] = _viewer(problem, role, l + rows + columns)

    def read(addresses: Addresses, role: Role, dtype: np.dtype[Any]) -> Tensor:
        element, values = problem.element(role), views[role](addresses[ROLES.index(role)])
        return (values.conj() if element and element.conjugate else values).astype(dtype, copy=False)

    def matrices(addresses: Addresses, role: Role) -> Tensor:
        values = read(addresses, role, accumulator).reshape(shapes[role])
        return values.mT if role in turned else values

    def scaled(values: Tensor, factor: Any) -> Tensor:
        return values if factor == 1 else values * scalar.type(factor)

    @_quietly
    def launch(addresses: Addresses, alpha: Any, beta: Any, stream: int) -> None:
        result = views["d"](addresses[ROLES.index("d")])
        if "a" not in views:
            total = np.zeros(result.shape, accumulator)
        else:
            total = matrices(addresses, "a")
            if problem.b:
                b = matrices(addresses, "b")
                total = multiply(b.mT, total.mT) if "d" in turned else multiply(total, b)
            elif k:
                total = total.sum(-1, accumulator)

        value = scaled(total.reshape(result.shape).astype(scalar, copy=False), alpha)
        for role in ("scale_a", "scale_b"):
            if role in views:
                value = value * read(addresses, role, scalar)
        if problem.c:
            value = value + scaled(read(addresses, "c", scalar), beta)
        if problem.activation:
            value = ACTIVATIONS[problem.activation](value)
        drops_imaginary = scalar.kind == "c" and result.dtype.kind not in "cb"
        result[...] = np.asarray(value.real if drops_imaginary else value)  # a bare scalar would not wrap

    return launch


def _viewer(problem: Problem, role: Role, modes: Modes) -> Callable[[int], Tensor]:
    return viewer([mode.extent for mode in modes], [mode.stride(role) for mode in modes], problem.dtype(role))


def shortcut(equation: Equation, choices: Sequence[Choice]) -> Shortcut | None:
    """For a tiny call, and for one call of BLAS. Reading three addresses takes longer than a 4 x 4 product."""
    inputs, output, extents = equation.inputs, equation.output, equation.extents
    if is_tiny(len(inputs), extents):
        subscripts = _in_letters(inputs, output)
        return Shortcut("numpy.einsum's own loop", lambda arrays, *_: np.einsum(subscripts, *arrays, order="C"))
    is_one_call = len(choices) == 1 and choices[0].route == "blas" and not choices[0].blocks
    is_broadcast = equation.shapes != tuple(tuple(map(extents.__getitem__, term)) for term in inputs)
    return _as_matmul(inputs, output, choices[0]) if is_one_call and not is_broadcast else None


def _as_matmul(inputs: Sequence[Labels], output: Labels, choice: Choice) -> Shortcut | None:
    """For two matrices or vectors, either of which may be transposed."""
    summed = set(chain(*inputs)).difference(output)
    if len(inputs) != 2 or len(summed) != 1:
        return None
    (first, second), (k,) = inputs, summed
    m, n = (tuple(label for label in term if label != k) for term in inputs)
    if max(len(m), len(n)) > 1 or m + n != output or first.count(k) != 1 or second.count(k) != 1:
        return None
    if choice.summation == "chunks" and output:  # it would return a scalar, without the modes of extent 1
        return None
    transposes_a, transposes_b, multiply = first[-1] != k, second[0] != k, _PRODUCTS[choice.summation]

    @_quietly
    def run(arrays: tuple[Tensor, ...], *_: Any) -> Any:
        a, b = arrays
        return multiply(a.T if transposes_a else a, b.T if transposes_b else b)

    return Shortcut("numpy.matmul", run)


def einsum_loop(tensors: Sequence[tuple[Tensor, Labels]], output: Labels, **options: Any) -> Tensor:
    """For the types that only NumPy has, which no Problem can describe. Returns the `out` among the options."""
    arrays, inputs = zip(*tensors, strict=True)
    if (count := len(set(chain(*inputs)))) > len(_LETTERS):
        raise ValueError(f"NumPy's loop for {options['dtype']} takes {len(_LETTERS)} labels a step, not {count}.")
    np.einsum(_in_letters(inputs, output), *arrays, **options)
    out: Tensor = options["out"]
    return out


def _in_letters(inputs: Sequence[Labels], output: Labels) -> str:
    letters = dict(zip(dict.fromkeys(chain(*inputs)), _LETTERS, strict=False))
    *terms, result = ("".join(map(letters.__getitem__, term)) for term in (*inputs, output))
    return f"{','.join(terms)}->{result}"
