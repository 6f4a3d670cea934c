"""Every product that einfold leaves to NumPy and its BLAS. Nothing here is compiled.

A pass runs on views of addresses, so it serves any library's arrays. A shortcut takes NumPy arrays as they are.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, product
from operator import attrgetter, methodcaller
from string import ascii_lowercase, ascii_uppercase
from typing import Any

import numpy as np
from numpy.typing import NDArray

from einfold.core.forks import delays_fork
from einfold.core.interop import numpy_dtype, viewer
from einfold.core.problem import ROLES, UNIT_MODE, Equation, Labels, Modes, Problem, Role, size
from einfold.engines.cpu.activations import ACTIVATIONS
from einfold.engines.cpu.decide.design import FACTORS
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
    m, n, k = (modes or (UNIT_MODE,) for modes in (problem.m, problem.n, problem.k))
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
    batch = (size(l),) if l or choice.summation != "matmul" else ()
    shapes = {role: (*batch, size(rows), size(columns)) for role, (rows, columns) in sides.items()}

    def reader(role: Role) -> Callable[[int], Tensor] | None:
        """From an address to a factor's matrices, or to values in D's shape. It leaves out needless steps."""
        if not (element := problem.element(role)) or (role in FACTORS and not size(k)):
            return None
        rows, columns = sides.get(role, sides["d"])
        read, dtype = _viewer(problem, role, l + rows + columns), accumulator if role in FACTORS else scalar
        if element.conjugate:
            read = _then(read, methodcaller("conj"))
        if numpy_dtype(element.dtype) != dtype:
            read = _then(read, methodcaller("astype", dtype))
        if role in FACTORS and shapes[role] != tuple(mode.extent for mode in l + rows + columns):
            read = _then(read, methodcaller("reshape", shapes[role]))
        return _then(read, attrgetter("mT")) if role in turned and role in FACTORS else read

    a_at, b_at, c_at, scale_a_at, scale_b_at = (reader(role) for role in ROLES if role != "d")
    d_at, is_d_turned = _viewer(problem, "d", l + sides["d"][0] + sides["d"][1]), "d" in turned
    activation = ACTIVATIONS[problem.activation] if problem.activation else None
    drops_imaginary = scalar.kind == "c" and numpy_dtype(problem.d.dtype).kind not in "cb"

    @_quietly
    def launch(addresses: Addresses, alpha: Any, beta: Any, stream: int) -> None:
        a, b, c, d, scale_a, scale_b, _ = addresses
        result = d_at(d)
        if not a_at:
            total = np.zeros(result.shape, accumulator)
        elif b_at:
            total = multiply(b_at(b).mT, a_at(a).mT) if is_d_turned else multiply(a_at(a), b_at(b))
        else:
            total = a_at(a).sum(-1, accumulator) if k else a_at(a)

        value = total.reshape(result.shape).astype(scalar, copy=False)
        if alpha != 1:
            value = value * scalar.type(alpha)
        if scale_a_at:
            value = value * scale_a_at(scale_a)
        if scale_b_at:
            value = value * scale_b_at(scale_b)
        if c_at:
            value = value + (c_at(c) if beta == 1 else c_at(c) * scalar.type(beta))
        if activation:
            value = activation(value)
        result[...] = np.asarray(value.real if drops_imaginary else value)  # a bare scalar would not wrap

    return launch


def _then(read: Callable[[int], Tensor], step: Callable[[Tensor], Tensor]) -> Callable[[int], Tensor]:
    return lambda address: step(read(address))


def _viewer(problem: Problem, role: Role, modes: Modes) -> Callable[[int], Tensor]:
    return viewer([mode.extent for mode in modes], [mode.stride(role) for mode in modes], problem.dtype(role))


def shortcut(equation: Equation, choices: Sequence[Choice]) -> Shortcut | None:
    """For a tiny call, and for one call of BLAS. Reading three addresses takes longer than a 4 x 4 product."""
    if is_tiny(len(equation.inputs), equation.extents):
        subscripts = _in_letters(equation.inputs, equation.output)
        return Shortcut("numpy.einsum's own loop", lambda arrays, *_: np.einsum(subscripts, *arrays, order="C"))
    is_one_call = len(choices) == 1 and choices[0].route == "blas" and not choices[0].blocks
    product = is_one_call and _as_matmul(equation, choices[0])
    return Shortcut("numpy.matmul", _quietly(product)) if product else None


def gemm_shortcut(equation: Equation, choice: Choice, *, has_out: bool) -> Shortcut | None:
    """For a small product of matrices. `out` may overlap anything, since NumPy checks for that in the last step."""
    is_small_gemm = choice.route == "numpy" and choice.summation == "matmul" and len(equation.output) == 2
    if not (product := is_small_gemm and _as_matmul(equation, choice)):
        return None

    @_quietly
    def run(arrays: tuple[Tensor, ...], alpha: Any, beta: Any) -> Tensor:
        value: Tensor = product(arrays)
        result = arrays[-1] if has_out else value
        if alpha != 1:
            value *= value.dtype.type(alpha)
        if beta:
            np.add(value, arrays[2] if beta == 1 else arrays[2] * value.dtype.type(beta), result)
        else:
            result[...] = value
        return result

    return Shortcut("numpy.matmul", run)


def _as_matmul(equation: Equation, choice: Choice) -> Callable[..., Any] | None:
    """For two matrices or vectors, either of which may be transposed. The function takes a call's arrays."""
    inputs, output, extents = equation.inputs, equation.output, equation.extents
    summed = set(chain(*inputs)).difference(output)
    is_broadcast = equation.shapes != tuple(tuple(map(extents.__getitem__, term)) for term in inputs)
    if len(inputs) != 2 or len(summed) != 1 or is_broadcast:
        return None
    (first, second), (k,) = inputs, summed
    m, n = (tuple(label for label in term if label != k) for term in inputs)
    if max(len(m), len(n)) > 1 or m + n != output or first.count(k) != 1 or second.count(k) != 1:
        return None
    if choice.summation == "chunks" and output:  # it would return a scalar, without the modes of extent 1
        return None
    transposes_a, transposes_b, multiply = first[-1] != k, second[0] != k, _PRODUCTS[choice.summation]

    def product(arrays: tuple[Tensor, ...], *_: Any) -> Any:
        a, b = arrays[0], arrays[1]
        return multiply(a.T if transposes_a else a, b.T if transposes_b else b)

    return product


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
