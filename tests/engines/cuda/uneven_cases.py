"""Cases with groups, or with scales that have labels and blocks of their own. The reference is a loop over groups."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from activations import ACTIVATIONS
from harness import Case
from views import NAN_BYTE, Tensor, View

from einfold.core import dtypes
from einfold.core.problem import Grouping, Indices, Mode, ScaleBlock


class Labelled(NamedTuple):
    """C or a scale."""

    labels: str
    blocks: dict | None = None
    tensor: Tensor = Tensor("float32")


class Runs(NamedTuple):
    """How t is cut, by e. The values need not be valid."""

    values: tuple
    are_sizes: bool = True
    dtype: str = "int32"
    stride: int = 1
    on_host: bool = False


class UnevenCase(Case):
    """With `rows`, the first operand that has t is read through them, and so is its scale."""

    def __init__(self, equation, extents, *tensors, runs=None, rows=None, inputs=None, **keywords):
        self.runs, self.rows, self.inputs = runs, rows, inputs or {}
        extents = {**extents, "e": len(runs.values)} if runs else extents
        super().__init__(equation, extents, *tensors, **keywords)
        self.beta = keywords.get("beta", 1) if "c" in self.views | self.inputs else 0
        operand = "a" if "t" in self.views["a"].labels else "b"
        self.gathered = () if rows is None else (operand, f"scale_{operand}")
        for seed, (role, (labels, blocks, tensor)) in enumerate(self.inputs.items()):
            own = {label: -(-extents[label] // (blocks or {}).get(label, 1)) for label in labels}
            self.views[role] = View(tensor, labels, own, NAN_BYTE)
            self.views[role].fill(10 + seed)
        self.source_rows = extents.get("t")
        if rows is not None:
            self.extents["t"] = len(rows)
            self.views |= {
                role: self._with_extent(role, view)
                for role, view in self.views.items()
                if role not in self.gathered and "t" in view.labels
            }

    def _with_extent(self, role, view):
        extents = dict(zip(view.labels, view.shape, strict=True)) | {"t": self.extents["t"]}
        resized = View(view.tensor, view.labels, extents, view.buffer[-1] if role == "d" else NAN_BYTE)
        if role != "d":
            resized.fill(20)
        return resized

    def ends(self):
        values, end, ends = self.runs.values, 0, []
        for value in values:
            end = min(end + max(value, 0) if self.runs.are_sizes else max(end, value), self.extents["t"])
            ends.append(end)
        return ends

    def problem(self):
        plain = super().problem()
        blocks = tuple(
            ScaleBlock(role, *block) for role, each in self.inputs.items() for block in (each.blocks or {}).items()
        )
        present = {mode.label for mode in plain.kept + plain.k}
        plain = replace(plain, blocks=tuple(block for block in blocks if block.label in present))
        if not self.runs:
            return plain
        t, e = (
            Mode(label, self.extents[label], **{role: view.strides.get(label, 0) for role, view in self.views.items()})
            for label in "te"
        )
        groups = {name: tuple(mode for mode in getattr(plain, name) if mode.label not in "te") for name in "mnkl"}
        groups["k" if "t" not in self.views["d"].labels else "m" if "t" in self.views["a"].labels else "n"] += (t,)
        groups["l"] += (e,)
        _, are_sizes, dtype, stride, on_host = self.runs
        runs = Indices(dtypes.int64) if on_host else Indices(dtypes.BY_NAME[dtype], stride)
        grouping = Grouping("t", "e", runs, are_sizes and not on_host, on_host)
        if self.rows is not None:
            gathered = tuple(role for role in self.gathered if role in self.views)
            rows = Indices(dtypes.BY_NAME[self.rows.dtype.name])
            grouping = grouping._replace(rows=rows, gathered=gathered, source_rows=self.source_rows)
        return replace(plain, **groups, grouping=grouping)

    def more_memories(self, memory_type, host_memory_type):
        if not self.runs:
            return []
        values, _, dtype, stride, on_host = self.runs
        runs = np.array(self.ends(), np.int64) if on_host else np.repeat(np.array(values, dtype), stride)
        rows = np.zeros(1) if self.rows is None else self.rows
        return [(host_memory_type if on_host else memory_type)(runs.view(np.uint8)), memory_type(rows.view(np.uint8))]

    def _values(self, role):
        """With a whole extent for each label."""
        view = self.views[role]
        values = view.values(np.complex128 if view.dtype.kind == "c" else np.float64)
        for axis, label in enumerate(view.labels):
            if label == "t" and role in self.gathered:
                padded = np.insert(values, self.source_rows, 0, axis)
                is_valid = (self.rows >= 0) & (self.rows < self.source_rows)
                values = padded.take(np.where(is_valid, self.rows, self.source_rows), axis)
            elif role in self.inputs:
                block = (self.inputs[role].blocks or {}).get(label, 1)
                values = values.take(np.arange(self.extents[label]) // block, axis)
        return values

    def expected(self):
        d, values = self.views["d"], {role: self._values(role) for role in self.views if role != "d"}
        result = np.zeros(d.shape, np.result_type(*values.values()))

        def part(array, labels, group, run):
            index = tuple({"t": run, "e": slice(group, group + 1)}.get(label, slice(None)) for label in labels)
            return array[index] if self.runs else array

        def add(roles, factor, group, run):
            terms = [self.views[role].labels for role in roles]
            arrays = [part(values[role], term, group, run) for role, term in zip(roles, terms, strict=True)]
            output = "".join(label for label in d.labels if label in "".join(terms))
            sums = np.einsum(",".join(terms) + "->" + output, *arrays, optimize=True)
            lacking = [axis for axis, label in enumerate(d.labels) if label not in output]
            part(result, d.labels, group, run)[...] += factor * np.expand_dims(sums, lacking)

        ends = self.ends() if self.runs else [None]
        for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            add([role for role in values if role != "c"], self.alpha, group, slice(start, end))
            if "c" in values:
                add(["c"], self.beta, group, slice(start, end))
        if self.runs and "t" in d.labels and "c" in values and "e" not in self.views["c"].labels:
            add(["c"], self.beta, 0, slice(ends[-1], None))
        return (ACTIVATIONS[self.activation](result) if self.activation else result).astype(d.dtype)
