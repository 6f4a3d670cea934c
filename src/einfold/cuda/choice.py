"""A choice: what the planner decided for one problem. It is small and plain, so a tuning file can hold it."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from ..config import REDUCTIONS, Reduction

TILED = ("wgmma", "mma.sync", "fma")
KERNELS = (*TILED, "box", "fold", "general")

# For each of M, N and K, the axes of its tiling. An axis is its tile's size, then its modes' places in the group.
Axes = tuple[tuple[tuple[int, ...], ...], ...]


@dataclass(frozen=True)
class Choice:
    """The planner makes the same schedule again from this and the problem. M, N, A and B are the caller's."""

    kernel: str
    tile: tuple[int, ...] = ()  # M, N and K; for a box, each kept mode
    cluster: tuple[int, ...] = (1, 1)
    stages: int = 0
    split_k: int = 1
    reduction: Reduction | None = None
    stream_k: tuple[int, ...] = ()  # the tiles that are shared and the shares, unless all tiles are cut alike
    packs: str = ""  # the tensors that are copied through the workspace, of "ABD"
    swapped: bool = False  # whether the kernel takes B as its A
    axes: Axes = ()
    band: int = 0  # the rows of tiles that are dealt out together
    threads: int = 0  # of a box's block
    rounds: int = 0  # the boxes that a block takes

    @property
    def family(self) -> str:
        """As `Config` names it."""
        return "streaming" if self.kernel in ("box", "fold") else self.kernel

    def __str__(self) -> str:
        sizes = [size for size in self.tile if size > 1 or self.kernel != "box"]
        parts = [f"{self.kernel} {'x'.join(map(str, sizes))}".strip()]
        if self.kernel in TILED:
            cuts = ("*".join(str(size) for size, *_ in axes if size > 1) or "1" for axes in self.axes)
            if (cut := "x".join(cuts)).count("*"):
                parts[0] += f" as {cut}"
            parts += ["swapped"] * self.swapped
            parts += ["cluster {}x{}".format(*self.cluster)] * (self.cluster != (1, 1))
            parts += f"{self.stages} stages", f"band {self.band}"
        if self.kernel == "box":
            parts += f"{self.threads} threads", f"{self.rounds} a block"
        if self.stream_k:
            parts.append("stream-K of {} tiles in {} shares".format(*self.stream_k))
        elif self.reduction:
            parts.append(f"split-K {self.split_k} {self.reduction}")
        return ", ".join(parts + [f"copies {self.packs}"] * bool(self.packs))

    def to_json(self) -> dict[str, Any]:
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name)) != each.default}

    @classmethod
    def from_json(cls, record: Any) -> "Choice":
        """Raises ValueError unless each field is of its kind. Whether it suits a problem is the planner's to say."""
        if not isinstance(record, dict) or "kernel" not in record:
            raise ValueError("a choice must be an object that names a kernel")
        for name, value in record.items():
            if not _is_valid(name, value):
                raise ValueError(f"a choice cannot have {name!r:.40} = {value!r:.40}")
        return cls(**{name: _frozen(value) for name, value in record.items()})


class Estimate(NamedTuple):
    seconds: float  # on an H100, by the cost model
    choice: Choice


_NESTING = {"tile": 1, "cluster": 1, "stream_k": 1, "axes": 3}
_NESTING |= dict.fromkeys(("stages", "split_k", "band", "threads", "rounds"), 0)
_WORDS = {"kernel": KERNELS, "reduction": REDUCTIONS, "packs": ("A", "B", "D", "AB", "AD", "BD", "ABD")}


def _is_valid(name: str, value: Any) -> bool:
    if name in _NESTING:
        return _holds_counts(value, _NESTING[name]) and (name not in ("cluster", "stream_k") or len(value) == 2)
    return isinstance(value, bool) if name == "swapped" else value in _WORDS.get(name, ())


def _holds_counts(value: Any, depth: int) -> bool:
    if depth:
        return isinstance(value, list | tuple) and all(_holds_counts(each, depth - 1) for each in value)
    return type(value) is int and value >= 0


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
