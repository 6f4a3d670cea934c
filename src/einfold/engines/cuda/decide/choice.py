"""What the planner decided for one problem. It is small and plain, so a tuning file can hold it."""

from dataclasses import field, fields
from typing import Any

from einfold.core.config import REDUCTIONS, Reduction
from einfold.core.values import quick_dataclass

TILED = ("wgmma", "mma.sync", "fma")
STREAMING = ("box", "pointwise", "reduce")
KERNELS = (*TILED, "direct", *STREAMING, "general")
_STORED_AS = {"reduce": "fold", "raster_height": "band"}  # in version 1 of the tuning file

# The axes of one group's tiling. An axis is its tile's size, then its modes' places in the group.
Axes = tuple[tuple[int, ...], ...]


@quick_dataclass
class Choice:
    """With the problem, this determines the launches. M, N, A and B are the caller's."""

    kernel: str
    tile: tuple[int, ...] = ()  # M, N and K; for a box or a thread of the pointwise kernel, each kept mode
    cluster: tuple[int, ...] = (1, 1)
    stages: int = 0
    split_k: int = 1
    reduction: Reduction | None = None
    stream_k: tuple[int, ...] = ()  # the tiles that are shared and the shares, unless all tiles are cut alike
    packs: str = ""  # the tensors that are copied through the workspace, of "ABD"
    swapped: bool = False  # whether the kernel takes B as its A
    axes: tuple[Axes, ...] = ()  # of M, N and K
    raster_height: int = 0  # tiles are rasterised down so many rows before moving along N
    threads: int = 0  # of a block, in the box, direct and pointwise kernels
    team: int = 0  # the warps that share a tile of the direct kernel
    rounds: int = 0  # the boxes that a block takes
    stock: bool = False  # whether the tiled kernel is the one that serves every layout, or is compiled for this one
    widens: bool = False  # whether an 8-bit operand gets the other's type in registers, and not on its way there
    note: str = field(default="", compare=False)  # on how it was decided, for the printed plan

    @property
    def family(self) -> str:
        """As `Config` names it."""
        return "streaming" if self.kernel in STREAMING else self.kernel

    def __str__(self) -> str:
        sizes = [size for size in self.tile if size > 1 or self.kernel not in STREAMING]
        parts = [f"{self.kernel} {'x'.join(map(str, sizes))}".strip()]
        if self.kernel in TILED:
            cuts = ("*".join(str(size) for size, *_ in axes if size > 1) or "1" for axes in self.axes)
            if (cut := "x".join(cuts)).count("*"):
                parts[0] += f" as {cut}"
            parts += ["swapped"] * self.swapped + ["widened in registers"] * self.widens
            parts += ["cluster {}x{}".format(*self.cluster)] * (self.cluster != (1, 1))
            parts += f"{self.stages} stages", f"raster height {self.raster_height}"
        if self.kernel == "box":
            parts += f"{self.threads} threads", f"{self.rounds} a block"
        if self.kernel == "direct":
            parts += ["swapped"] * self.swapped + [f"{self.threads} threads", f"teams of {self.team}"]
        if self.stream_k:
            parts.append("stream-K of {} tiles in {} shares".format(*self.stream_k))
        elif self.reduction:
            parts.append(f"split-K {self.split_k} {self.reduction}")
        return ", ".join(parts + [f"copies {self.packs}"] * bool(self.packs))

    def to_json(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.compare}
        changed = {name: value for name, value in values.items() if value != getattr(Choice, name, None)}
        return {_STORED_AS.get(name, name): _STORED_AS.get(value, value) for name, value in changed.items()}

    @classmethod
    def from_json(cls, record: Any) -> "Choice":
        """Raises ValueError unless each field is of its kind. Whether it suits a problem is the planner's to say."""
        if not isinstance(record, dict) or "kernel" not in record:
            raise ValueError("a choice must be an object that names a kernel")
        names, values = {stored: name for name, stored in _STORED_AS.items()}, {}
        for key, stored in record.items():
            name, value = (names.get(each, each) if isinstance(each, str) else each for each in (key, stored))
            if not _is_valid(name, value) or name in values:
                raise ValueError(f"a choice cannot have {key!r:.40} = {stored!r:.40}")
            values[name] = _frozen(value)
        return cls(**values)


_NESTING = {"tile": 1, "cluster": 1, "stream_k": 1, "axes": 3}
_NESTING |= dict.fromkeys(("stages", "split_k", "raster_height", "threads", "team", "rounds"), 0)
_ALLOWED = {"kernel": KERNELS, "reduction": REDUCTIONS, "packs": ("A", "B", "D", "AB", "AD", "BD", "ABD")}


def _is_valid(name: str, value: Any) -> bool:
    if name in _NESTING:
        return _holds_counts(value, _NESTING[name]) and (name not in ("cluster", "stream_k") or len(value) == 2)
    return isinstance(value, bool) if name in ("swapped", "stock", "widens") else value in _ALLOWED.get(name, ())


def _holds_counts(value: Any, depth: int) -> bool:
    if depth:
        return isinstance(value, list | tuple) and all(_holds_counts(each, depth - 1) for each in value)
    return type(value) is int and value >= 0


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
