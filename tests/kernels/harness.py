"""Runs one contraction through the planner and the launcher, with no front end, and checks every byte of D.

check("emulator", "mk,nk->mn", dict(m=200, n=72, k=80), "bfloat16", config=Config(tile=(128, 64, 64)))
check("cuda", "mk,kn->mn", extents, Tensor("float16", pad=1), d=Tensor("float32", flip="n"), alpha=2)
"""

from dataclasses import replace

import numpy as np
import pytest
from devices import open_device
from views import GUARD_BYTE, MARGIN, NAN_BYTE, Tensor, View

from einfold import dtypes
from einfold.config import Config
from einfold.cuda.launcher import Launcher
from einfold.cuda.planner import plan_problem
from einfold.problem import Element, Mode, Problem, alignment_of

IN_PLACE = "C is D"
PLANNERS_CHOICE = Config()

# Tests share these where they can, as each new tile is a new compile. Neither exists the other way round, so the
# planner cannot swap A and B.
WGMMA_TILE, MMA_TILE = (128, 64, 64), (128, 24, 16)
TILES = {"bfloat16": WGMMA_TILE, "float64": MMA_TILE}
on_both_families = pytest.mark.parametrize("dtype", TILES)


class Case:
    """A contraction with its data. Each tensor is a `Tensor` or a dtype's name; B and D default to A's dtype."""

    def __init__(self, equation, extents, a, b=None, c=None, d=None, *, alpha=1, beta=1, accumulator=None):
        inputs, output = equation.split("->")
        subscripts = dict(zip("ab", inputs.split(","), strict=False)) | {"d": output} | ({"c": output} if c else {})
        a = _as_tensor(a)
        tensors = {"a": a, "b": b or a.dtype, "c": c, "d": d or a.dtype}
        random = np.random.default_rng(0)
        self.views = {}
        for role, labels in subscripts.items():
            if role == "c" and c is IN_PLACE:
                view = self.views["d"]
            else:
                view = View(_as_tensor(tensors[role]), labels, extents, GUARD_BYTE if role == "d" else NAN_BYTE)
            if role != "d":
                view.fill(random)
            self.views[role] = view
        self.operands = [self.views[role] for role in "ab" if role in self.views]
        self.extents = {label: extents[label] for view in self.views.values() for label in view.labels}
        self.alpha, self.beta = alpha, beta if c else 0
        self.accumulator = np.dtype(accumulator or _accumulator([view.dtype for view in self.operands]))

    def problem(self):
        modes = [
            Mode(label, extent, **{role: view.strides.get(label, 0) for role, view in self.views.items()})
            for label, extent in self.extents.items()
        ]
        elements = dict.fromkeys("abcd") | {
            role: Element(dtypes.BY_NAME[view.dtype.name], alignment_of(view.origin), view.tensor.conjugate)
            for role, view in self.views.items()
        }
        return Problem.of(
            [mode for mode in modes if mode.label in self.views["d"].labels],
            [mode for mode in modes if mode.label not in self.views["d"].labels],
            **elements,
            accumulator=dtypes.BY_NAME[self.accumulator.name],
            scalar=dtypes.BY_NAME[self.scalar().name],
        )

    def scalar(self):
        """The accumulator, widened until it holds C, alpha and beta."""
        source = [_accumulator([self.views["c"].dtype])] if "c" in self.views else []
        factors = [factor for factor in (self.alpha, self.beta) if not isinstance(factor, int)]
        return np.result_type(self.accumulator, *source, *factors)

    def expected(self):
        d = self.views["d"]
        equation = ",".join(view.labels for view in self.operands) + "->" + d.labels
        sums = np.einsum(equation, *(view.values(self.accumulator) for view in self.operands), optimize=True)
        scalar = self.scalar().type
        result = sums.astype(scalar) if self.alpha == 1 else scalar(self.alpha) * sums.astype(scalar)
        if "c" in self.views:
            result = result + scalar(self.beta) * self.views["c"].values(scalar)
        return (result if d.dtype.kind in "cb" else result.real).astype(d.dtype)

    def plan(self, gpu, config=PLANNERS_CHOICE, workspace_limit=None):
        return plan_problem(self.problem(), gpu, config=config, workspace_limit=workspace_limit)

    def run(self, launcher, memory_type, workspace_size):
        """D, after checking that nothing else was written."""
        memories = {view: memory_type(view.buffer) for view in set(self.views.values())}
        scratch = np.full(MARGIN + workspace_size + MARGIN, GUARD_BYTE, np.uint8)
        scratch[MARGIN : MARGIN + workspace_size] = NAN_BYTE
        workspace = memory_type(scratch)
        addresses = {role: memories[view].address + view.origin for role, view in self.views.items()}
        launcher(*(addresses.get(role, 0) for role in "abcd"), workspace.address + MARGIN, self.alpha, self.beta, 0)

        margins = np.delete(workspace.read(), slice(MARGIN, MARGIN + workspace_size))
        assert (margins == GUARD_BYTE).all(), "bytes around the workspace were written"
        d = self.views["d"]
        after = memories.pop(d).read()
        result = d.within(after).copy()
        d.within(after)[...] = d.array
        assert (after == d.buffer).all(), f"bytes around D were written: {np.flatnonzero(after != d.buffer) - d.origin}"
        assert all((memory.read() == view.buffer).all() for view, memory in memories.items()), "an operand was written"
        return result

    def compute(self, device, config=PLANNERS_CHOICE, workspace_limit=None, multiprocessors=4):
        """The schedule and D. Planned for few multiprocessors, persistent blocks go round their loops on a GPU too."""
        device, memory_type = open_device(device)
        schedule = self.plan(replace(device.gpu, multiprocessors=multiprocessors), config, workspace_limit)
        return schedule, self.run(Launcher(schedule, device), memory_type, schedule.workspace_size)

    def check(self, device, *planning, **options):
        schedule, result = self.compute(device, *planning, **options)
        assert_same_numbers(result, self.expected(), _text_of(schedule))
        return schedule


def check(device, *arguments, config=PLANNERS_CHOICE, workspace_limit=None, multiprocessors=4, **keywords):
    """Compare a `Case` with NumPy, and return its schedule."""
    return Case(*arguments, **keywords).check(device, config, workspace_limit, multiprocessors)


def assert_plan_has(schedule, *phrases):
    """A test says what it means to reach, in the words of the printed plan or of `kernels_of`."""
    text = _text_of(schedule)
    assert all(phrase in text for phrase in phrases), f"expected {phrases} in\n{text}"


def assert_same_numbers(actual, expected, context=""):
    np.testing.assert_array_equal(_comparable(actual), _comparable(expected), context)


def kernels_of(schedule):
    """Each launch's instantiation, without spaces."""
    return [launch.kernel.instantiation.replace(" ", "") for launch in schedule.launches]


def _text_of(schedule):
    return "\n".join([*schedule.describe(), *kernels_of(schedule)])


def _as_tensor(tensor):
    return Tensor(tensor) if isinstance(tensor, str) else tensor


def _is_narrow_float(dtype):
    return "float" in dtype.name and dtype.itemsize < 4


def _accumulator(types):
    common = np.result_type(*(np.float32 if _is_narrow_float(dtype) else dtype for dtype in types))
    return np.dtype(f"{common.kind}4") if common.kind in "iu" and common.itemsize < 4 else common


def _comparable(array):
    if array.dtype == bool:
        return array.view(np.uint8)  # a guard byte would pass for True
    return array.astype(np.float32) if _is_narrow_float(array.dtype) else array
