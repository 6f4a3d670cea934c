"""The caller's overrides of the GPU planner."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

Reduction = Literal["parallel", "serial", "stream"]
REDUCTIONS: tuple[Reduction, ...] = get_args(Reduction)
FAMILIES = ("wgmma", "mma.sync", "fma", "direct", "streaming", "general")


@dataclass(frozen=True, init=False)
class Config:
    """Choices taken away from the planner. It decides whatever is left as None.

    `tile` is the sizes of M, N and K, `(128, 128, 64)`, or sizes by label, `{"a": 32, "b": 4, "i": 128, "k": 64}`.
    `cluster` is the blocks along M and N that share their loads: `(1, 1)`, `(2, 1)` or `(1, 2)`.
    `split_k` is the slices that the sum is cut into, and `reduction`, one of REDUCTIONS, how they are added.
    `family` is the kind of kernel, one of FAMILIES.
    """

    tile: tuple[int, ...] | None
    tile_by_label: tuple[tuple[str, int], ...] | None
    cluster: tuple[int, ...] | None
    stages: int | None
    split_k: int | None
    reduction: Reduction | None
    family: str | None

    def __init__(
        self,
        *,
        tile: Iterable[int] | Mapping[str, int] | Mapping[int, int] | None = None,
        cluster: Iterable[int] | None = None,
        stages: int | None = None,
        split_k: int | None = None,
        reduction: str | None = None,
        family: str | None = None,
    ) -> None:
        by_label = None
        if isinstance(tile, Mapping):
            by_label = tuple(
                (str(label), positive_integer(f"Config tile[{label!r}]", size)) for label, size in tile.items()
            )
            tile = None
        fields = {
            "tile": None if tile is None else _sizes("tile", tile, "MNK"),
            "tile_by_label": by_label,
            "cluster": None if cluster is None else _sizes("cluster", cluster, "MN"),
            "stages": None if stages is None else positive_integer("Config stages", stages),
            "split_k": None if split_k is None else positive_integer("Config split_k", split_k),
            "reduction": _one_of(REDUCTIONS, "reduction", reduction),
            "family": _one_of(FAMILIES, "family", family),
        }
        for name, value in fields.items():  # torch.compile can read this, but not `vars`
            object.__setattr__(self, name, value)

    @property
    def shapes_tiles(self) -> bool:
        """Whether it asks for something that only the tiled kernel has."""
        return any((self.tile, self.tile_by_label, self.cluster, self.stages))

    @property
    def reductions(self) -> tuple[Reduction, ...]:
        """Those that it leaves open."""
        return (self.reduction,) if self.reduction else REDUCTIONS

    @property
    def keywords(self) -> dict[str, Any]:
        """Those that make it again."""
        fields = {name: getattr(self, name) for name in ("tile", "cluster", "stages", "split_k", "reduction", "family")}
        if self.tile_by_label:
            fields["tile"] = dict(self.tile_by_label)
        return {name: value for name, value in fields.items() if value is not None}

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in self.keywords.items())})"


def _one_of(choices: tuple[str, ...], name: str, value: str | None) -> str | None:
    if value is not None and value not in choices:
        raise ValueError(f"Config {name} must be one of {choices}, not {value!r}.")
    return value and choices[choices.index(value)]  # an enum's member would print its own name


def positive_integer(name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}.") from None
    if number < 1:
        raise ValueError(f"{name} must be at least 1, not {number}.")
    return number


def _sizes(name: str, values: Any, groups: str) -> tuple[int, ...]:
    sizes = tuple(values) if isinstance(values, Iterable) else ()
    if len(sizes) != len(groups):
        raise ValueError(f"Config {name} must give one size for each of {', '.join(groups)}, not {values!r}.")
    return tuple(positive_integer(f"Config {name}", size) for size in sizes)
