"""Runs a CPU schedule on data at given addresses."""

from collections.abc import Callable, Iterator
from itertools import product
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import Spec
from ..arrays.dtype_names import numpy_dtype
from ..problem import ROLES, Modes, Role, size
from .activations import ACTIVATIONS
from .memory import viewer
from .planner import Schedule, axes_of

Block = tuple[slice, ...]
Tensor = NDArray[Any]


class Launcher:
    """Holds no data, so any number of threads may call it at once."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._problem = problem = schedule.problem
        self._accumulator, self._scalar = numpy_dtype(problem.accumulator), numpy_dtype(problem.scalar)
        self._multiplied_in = numpy_dtype(schedule.multiplied_in)
        self._axes = {role: axes_of(problem, role) for role in ROLES}
        self._views: dict[Role, Callable[[int], Tensor]] = {}
        self._has_terms = size(problem.k) > 0
        for role in ROLES if self._has_terms else ROLES[2:]:
            if element := problem.element(role):
                modes = [schedule.modes[axis] for axis in self._axes[role]]
                strides = [mode.stride(role) for mode in modes]
                self._views[role] = viewer(Spec([mode.extent for mode in modes], element.dtype, strides=strides))
        batch = tuple(mode.extent for mode in problem.l)
        m, n, k = size(problem.m), size(problem.n), size(problem.k)
        self._matrix_shapes = (*batch, m, k), (*batch, n, k), (*batch, m, n)

    @np.errstate(all="ignore")  # Inf, NaN and wrapping are results, as they are on the GPU
    def __call__(
        self,
        a: int,
        b: int,
        c: int,
        d: int,
        workspace: int,
        alpha: Any,
        beta: Any,
        stream: int,
        scale_a: int,
        scale_b: int,
    ) -> None:
        if self._schedule.copied:
            self._run_in_blocks(dict(zip(ROLES, (a, b, c, d, scale_a, scale_b), strict=True)), alpha, beta)
            return
        a_shape, b_shape, d_shape = self._matrix_shapes
        views = self._views
        result = views["d"](d).reshape(d_shape)
        np.matmul(views["a"](a).reshape(a_shape), views["b"](b).reshape(b_shape).mT, out=result)
        if alpha != 1:
            result *= alpha

    def _run_in_blocks(self, addresses: dict[Role, int], alpha: Any, beta: Any) -> None:
        tensors = {role: view(addresses[role]) for role, view in self._views.items()}
        modes, blocks, kept_count = self._schedule.modes, self._schedule.blocks, len(self._problem.kept)
        for kept in _each_block(modes[:kept_count], blocks[:kept_count]):
            result = _part(tensors["d"], kept)
            total = None if self._has_terms else np.zeros(result.shape, self._accumulator)
            for summed in _each_block(modes[kept_count:], blocks[kept_count:]):
                partial = self._sum_block(tensors, kept + summed)
                total = partial if total is None else np.add(total, partial)
            value = self._finished(np.reshape(np.asarray(total), result.shape), tensors, kept, alpha, beta)
            drops_imaginary = self._scalar.kind == "c" and result.dtype.kind not in "cb"
            result[...] = value.real if drops_imaginary else value

    def _finished(self, total: Tensor, tensors: dict[Role, Tensor], kept: Block, alpha: Any, beta: Any) -> Tensor:
        """activation(alpha * scale_a * scale_b * total + beta * C), for one block of D."""
        problem = self._problem

        def read(role: Role) -> Tensor:
            element, values = problem.element(role), _part(tensors[role], kept)
            return values.conj() if element and element.conjugate else values

        value = self._scaled(total, alpha)
        for role in ("scale_a", "scale_b"):
            if role in tensors:
                value = np.multiply(value, read(role), dtype=self._scalar, casting="unsafe")
        if problem.c:
            value = np.add(value, self._scaled(read("c"), beta))
        return ACTIVATIONS[problem.activation](value) if problem.activation else value

    def _scaled(self, values: Tensor, factor: Any) -> Tensor:
        values = values.astype(self._scalar, copy=False)
        if factor == 1:
            return values
        return np.asarray(values * self._scalar.type(factor))

    def _sum_block(self, tensors: dict[Role, Tensor], block: Block) -> Any:
        problem = self._problem
        if self._schedule.route == "matmul":
            total = np.matmul(self._matrices("a", tensors, block), self._matrices("b", tensors, block).mT)
            # By way of int64, so that a sum too large for the accumulator wraps.
            return total if total.dtype == self._accumulator else total.astype(np.int64).astype(self._accumulator)
        a = self._converted("a", _part(tensors["a"], block))
        if problem.b:
            return np.multiply(a, self._converted("b", _part(tensors["b"], block)))
        return a.sum(tuple(range(-len(problem.k), 0)), self._accumulator) if problem.k else a

    def _converted(self, role: Role, values: Tensor, *, dense: bool = False) -> Tensor:
        values = values.astype(self._multiplied_in, order="C" if dense else "K", copy=False)
        element = self._problem.element(role)
        return values.conj() if element and element.conjugate else values

    def _matrices(self, role: Role, tensors: dict[Role, Tensor], block: Block) -> Tensor:
        """A block of A or B as a stack of matrices, with K along the rows."""
        values = tensors[role][*(block[axis] for axis in self._axes[role])]
        first_free, first_k = len(self._problem.l), values.ndim - len(self._problem.k)
        batch = values.shape[:first_free]
        free, depth = prod(values.shape[first_free:first_k]), prod(values.shape[first_k:])
        if role not in self._schedule.copied:
            return values.reshape(*batch, free, depth)
        # BLAS takes either orientation, so keep the one that copies in address order. NumPy's loops want K innermost.
        if self._multiplied_in.kind in "fc" and free > 1 and abs(values.strides[first_k - 1]) < abs(values.strides[-1]):
            values = values.transpose(*range(first_free), *range(first_k, values.ndim), *range(first_free, first_k))
            return self._converted(role, values, dense=True).reshape(*batch, depth, free).mT
        return self._converted(role, values, dense=True).reshape(*batch, free, depth)


def _part(tensor: Tensor, block: Block) -> Tensor:
    return tensor[block] if block else tensor  # indexing a 0-d view would give a copy


def _each_block(modes: Modes, blocks: tuple[int, ...]) -> Iterator[Block]:
    return product(
        *(
            [slice(start, start + block) for start in range(0, mode.extent, block)]
            for mode, block in zip(modes, blocks, strict=True)
        )
    )
