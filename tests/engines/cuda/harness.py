"""Runs one contraction through the launcher, with no front end, and checks every byte of D.

check("emulator", "mk,nk->mn", dict(m=200, n=72, k=80), "bfloat16", how=Forced("wgmma", (128, 64, 64)))
check("cuda", "mk,kn->mn", extents, Tensor("float16", pad=1), d=Tensor("float32", flip="n"), alpha=2)

`how` is a `Forced` in a test of a kernel. In a test of the planner it is a `Config`, or is left out.
"""

from dataclasses import replace

import numpy as np
import pytest
from activations import ACTIVATIONS
from cuda_planning import plan_problem
from devices import HostMemory, open_device
from forcing import AXES_RULES, Forced
from variants import kernels_of
from views import GUARD_BYTE, MARGIN, NAN_BYTE, Tensor, View

from einfold.core import dtypes
from einfold.core.config import Config
from einfold.core.problem import EPILOGUE_INPUTS, ROLES, Element, Mode, Problem, alignment_of
from einfold.engines.cuda.runtime.launcher import KernelLauncher
from einfold.testing import assert_equal

IN_PLACE = "C is D"
PLANNERS_CHOICE = Config()

# Tests share these where they can, as each new tile is a new compile. Neither exists the other way round, so A
# and B are never swapped.
WGMMA_TILE, MMA_TILE = (128, 64, 64), (128, 24, 16)
TILES = {"bfloat16": WGMMA_TILE, "float64": MMA_TILE}
ON_WGMMA, ON_MMA = Forced("wgmma", WGMMA_TILE), Forced("mma.sync", MMA_TILE)
FORCED = {"bfloat16": ON_WGMMA, "float64": ON_MMA}
on_both_families = pytest.mark.parametrize("dtype", TILES)


class Workspace:
    """Scratch that starts as NaN, between guard bytes."""

    def __init__(self, memory_type, size):
        buffer = np.full(MARGIN + size + MARGIN, GUARD_BYTE, np.uint8)
        self._inside = slice(MARGIN, MARGIN + size)
        buffer[self._inside] = NAN_BYTE
        self._memory = memory_type(buffer)
        self.address = self._memory.address + MARGIN

    def read(self):
        buffer = self._memory.read()
        assert (np.delete(buffer, self._inside) == GUARD_BYTE).all(), "bytes around the workspace were written"
        return buffer[self._inside]


class Case:
    """A contraction with its data. Each tensor is a `Tensor` or a dtype's name; B and D default to A's dtype.

    C and the scales have D's labels, so a bias or a scale per row is a `Tensor` with a `broadcast`.
    """

    def __init__(
        self,
        equation,
        extents,
        a,
        b=None,
        c=None,
        d=None,
        *,
        alpha=1,
        beta=1,
        accumulator=None,
        scale_a=None,
        scale_b=None,
        activation=None,
        tf32=False,
    ):
        inputs, output = equation.split("->")
        a = _as_tensor(a)
        tensors = {"a": a, "b": b or a.dtype, "c": c, "d": d or a.dtype, "scale_a": scale_a, "scale_b": scale_b}
        subscripts = dict(zip("ab", inputs.split(","), strict=False))
        subscripts |= {role: output for role in ("d", *EPILOGUE_INPUTS) if tensors[role]}
        self.views = {}
        for role, labels in subscripts.items():
            if role == "c" and c is IN_PLACE:
                view = self.views["d"]
            else:
                view = View(_as_tensor(tensors[role]), labels, extents, GUARD_BYTE if role == "d" else NAN_BYTE)
            if role != "d":
                view.fill(ROLES.index(role))
            self.views[role] = view
        self.operands = [self.views[role] for role in "ab" if role in self.views]
        self.extents = {label: extents[label] for view in self.views.values() for label in view.labels}
        self.alpha, self.beta = alpha, beta if c else 0
        self.activation, self.tf32 = activation, tf32
        self.accumulator = np.dtype(accumulator or _accumulator([view.dtype for view in self.operands]))

    def problem(self):
        modes = [
            Mode(label, extent, **{role: view.strides.get(label, 0) for role, view in self.views.items()})
            for label, extent in self.extents.items()
        ]
        elements = dict.fromkeys(ROLES) | {
            role: Element(dtypes.BY_NAME[view.dtype.name], alignment_of(view.origin), view.tensor.conjugate)
            for role, view in self.views.items()
        }
        return Problem.of(
            [mode for mode in modes if mode.label in self.views["d"].labels],
            [mode for mode in modes if mode.label not in self.views["d"].labels],
            **elements,
            accumulator=dtypes.BY_NAME[self.accumulator.name],
            scalar=dtypes.BY_NAME[self.scalar().name],
            activation=self.activation,
            tf32=self.tf32,
        )

    def scalar(self):
        """The accumulator, widened until it holds C, the scales, alpha and beta. As in torch, an integer sum that
        meets floats and becomes a narrow float is scaled in float32."""
        types = [_accumulator([self.views[role].dtype]) for role in EPILOGUE_INPUTS if role in self.views]
        types += [np.dtype(np.float32)] * bool(self.activation)
        factors = [factor for factor in (self.alpha, self.beta) if not isinstance(factor, int)]
        d = self.views["d"].dtype
        if self.accumulator.kind in "iu" and "float" in d.name and d.itemsize <= 4 and np.float32 in types:
            return np.result_type(*types, *factors)
        return np.result_type(self.accumulator, *types, *factors)

    def expected(self):
        d = self.views["d"]
        equation = ",".join(view.labels for view in self.operands) + "->" + d.labels
        operands = [view.values(self.accumulator) for view in self.operands]
        # BLAS multiplies a complex sum by 1 + 0j, which turns an infinite part into a NaN in the other.
        sums = np.einsum(equation, *operands, optimize=all(np.isfinite(operand).all() for operand in operands))
        scalar = self.scalar().type
        result = sums.astype(scalar) if self.alpha == 1 else scalar(self.alpha) * sums.astype(scalar)
        for role in self.views.keys() & {"scale_a", "scale_b"}:
            result = result * self.views[role].values(scalar)
        if "c" in self.views:
            result = result + scalar(self.beta) * self.views["c"].values(scalar)
        if self.activation:
            result = ACTIVATIONS[self.activation](result)
        return (result if d.dtype.kind in "cb" else result.real).astype(d.dtype)

    def plan(self, gpu, how=PLANNERS_CHOICE, workspace_limit=None):
        if isinstance(how, Forced):
            return how.schedule(self.problem(), gpu, workspace_limit)
        return plan_problem(self.problem(), gpu, config=how, workspace_limit=workspace_limit)

    def more_memories(self, memory_type, host_memory_type):
        """Those whose addresses follow the workspace's."""
        return []

    def run(self, launcher, memory_type, workspace):
        """D, after checking that nothing else was written. `workspace` is a `Workspace` or the size of a new one."""
        memories = {view: memory_type(view.buffer) for view in set(self.views.values())}
        workspace = workspace if isinstance(workspace, Workspace) else Workspace(memory_type, workspace)
        addresses = {role: memories[view].address + view.origin for role, view in self.views.items()}
        more = self.more_memories(memory_type, HostMemory)
        table = *(addresses.get(role, 0) for role in ROLES), workspace.address, *(each.address for each in more)
        launcher(table, self.alpha, self.beta, 0)

        workspace.read()
        d = self.views["d"]
        after = memories.pop(d).read()
        result = d.within(after).copy()
        d.within(after)[...] = d.array
        assert (after == d.buffer).all(), f"bytes around D were written: {np.flatnonzero(after != d.buffer) - d.origin}"
        assert all((memory.read() == view.buffer).all() for view, memory in memories.items()), "an operand was written"
        return result

    def compute(self, device, how=PLANNERS_CHOICE, workspace_limit=None, multiprocessors=4, gpu=None):
        """The schedule and D. Planned for few multiprocessors, persistent blocks go round their loops on a GPU too.

        A schedule that is planned for another `gpu` runs on the device all the same.
        """
        device, memory_type = open_device(device)
        schedule = self.plan(replace(gpu or device.gpu, multiprocessors=multiprocessors), how, workspace_limit)
        assert workspace_limit is None or schedule.workspace_size <= workspace_limit, _text_of(schedule)
        return schedule, self.run(KernelLauncher(schedule.passes, device), memory_type, schedule.workspace_size)

    def check(self, device, *planning, **options):
        schedule, result = self.compute(device, *planning, **options)
        assert_same_numbers(result, self.expected(), _text_of(schedule))
        return schedule

    def check_by_each_rule(self, device, forced):
        """A group of several modes can be cut into tiles in several ways."""
        gpu = open_device(device)[0].gpu
        distinct = {self.plan(gpu, each).choice: each for each in (forced.but(axes=rule) for rule in AXES_RULES)}
        for each in distinct.values():
            self.check(device, each)


def check(device, *arguments, how=PLANNERS_CHOICE, workspace_limit=None, multiprocessors=4, gpu=None, **keywords):
    """Compare a `Case` with NumPy, and return its schedule."""
    return Case(*arguments, **keywords).check(device, how, workspace_limit, multiprocessors, gpu)


def assert_same_numbers(actual, expected, context=""):
    assert_equal(_comparable(actual), _comparable(expected), message=context)


def _text_of(schedule):
    return "\n".join([str(schedule.choice), *kernels_of(schedule)])


def _as_tensor(tensor):
    return Tensor(tensor) if isinstance(tensor, str) else tensor


def _is_narrow_float(dtype):
    return "float" in dtype.name and dtype.itemsize < 4


def _accumulator(types):
    common = np.result_type(*(np.float32 if _is_narrow_float(dtype) else dtype for dtype in types))
    return np.dtype(f"{common.kind}4") if common.kind in "iu" and common.itemsize < 4 else common


def _comparable(array):
    return array.view(np.uint8) if array.dtype == bool else array  # a guard byte would pass for True
