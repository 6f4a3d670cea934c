"""A bar for each case, from 1 to its speed-up. Few cases are named, and many are summed up by group."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.ticker import NullLocator

from .points import Point
from .style import GRID, INK, LOSS, LOSS_GROUND, MUTED, Look, label

MAX_LINES = 50  # of text beside the bars
_LINES_FOR_BARS = 22  # the room that the bars of many cases share
_GAP = 0.3
_TIMES = "\N{MULTIPLICATION SIGN}"


class Band(NamedTuple):
    """A case or a group. Its height is in lines of text."""

    title: str
    points: Sequence[Point]
    height: float


def bands_of(points: Sequence[Point]) -> list[Band]:
    """For cases that have a peer, each from the fastest to the slowest."""
    if len(points) <= MAX_LINES:
        repeats = Counter((point.name, point.dtype) for point in points), Counter(point.name for point in points)
        return [Band(_case_title(point, *repeats), [point], 1) for point in _fastest_first(points)]
    return [
        Band(title, _fastest_first(group), max(1, _LINES_FOR_BARS * len(group) / len(points)) + _GAP)
        for title, group in _groups(points).items()
    ]


def draw_speedups(axes: Axes, bands: Sequence[Band], looks: Mapping[str, Look]) -> None:
    speedups = [point.speedup for band in bands for point in band.points]
    left, right = _limits(speedups)
    lines = sum(band.height for band in bands)
    margin = max(0, 8 - lines) / 2  # or two bars would fill the picture
    axes.set(xscale="log", xlim=(left, right), ylim=(lines + margin, -margin), xlabel="best peer's time / einfold's")
    ticks = _ticks(left, right)
    axes.set_xticks(ticks, [f"{tick:.3g}{_TIMES}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.grid(axis="x")
    axes.spines["left"].set_visible(False)
    axes.axvspan(left, 1, color=LOSS_GROUND, linewidth=0, zorder=0)
    axes.axvline(1, color=INK, linewidth=0.8, zorder=3)
    axes.set_title(f"Speed-up: {_summary(speedups)}")

    top, middles = 0.0, []
    for band in bands:
        _draw_bars(axes, band, top + _GAP / 2, looks)
        middles.append(top + band.height / 2)
        _write_figures(axes, band, middles[-1], is_case=len(bands) == len(speedups))
        if top and len(bands) < len(speedups):
            axes.axhline(top, color=GRID, linewidth=0.6, zorder=1)
        top += band.height
    axes.set_yticks(middles, [band.title for band in bands], color=INK, fontsize=8.5)
    axes.tick_params(axis="y", length=0)


def _draw_bars(axes: Axes, band: Band, top: float, looks: Mapping[str, Look]) -> None:
    step = (band.height - _GAP) / len(band.points)
    bars, colours = [], []
    for place, point in enumerate(band.points):
        upper, lower = top + place * step, top + (place + 1) * step
        bars.append([(1, upper), (point.speedup, upper), (point.speedup, lower), (1, lower)])
        colours.append(LOSS if point.speedup < 1 else looks[point.dtype].colour)
    axes.add_collection(PolyCollection(bars, facecolors=colours, edgecolors="face", linewidths=0.3, zorder=2))
    if (best := band.points[0].speedup) > (right := axes.get_xlim()[1]):
        text, middle = f"to {best:.0f}{_TIMES} \N{RIGHTWARDS ARROW}", top + (band.height - _GAP) / 2
        axes.text(right, middle, text, ha="right", va="center", size=7.5, bbox={"color": "white", "pad": 1})


def _write_figures(axes: Axes, band: Band, middle: float, is_case: bool) -> None:
    speedups = [point.speedup for point in band.points]
    mean, losses = geometric_mean(speedups), sum(speedup < 1 for speedup in speedups)
    cells = [(6, _figure(mean), LOSS if mean < 1 else INK)]
    if losses and not is_case:
        cells.append((36, f"{losses} of {len(speedups)} slower, worst {_figure(min(speedups))}", LOSS))
    elif not is_case:
        cells.append((36, f"0 of {len(speedups)} slower", MUTED))
    for offset, text, colour in cells:
        place = {"xycoords": axes.get_yaxis_transform(), "xytext": (offset, 0), "textcoords": "offset points"}
        axes.annotate(text, (1, middle), va="center", color=colour, fontsize=8.5, **place)  # type: ignore[arg-type]


def _summary(speedups: Sequence[float]) -> str:
    losses = sum(speedup < 1 for speedup in speedups)
    return f"mean {_figure(geometric_mean(speedups))}, slower in {losses} of {len(speedups)}"


def _figure(speedup: float) -> str:
    """A loss is never rounded up to 1.00."""
    return f"{min(speedup, 0.99):.2f}" if speedup < 1 else f"{speedup:.{2 if speedup < 10 else 1}f}"


def _groups(points: Sequence[Point]) -> dict[str, list[Point]]:
    """By suite and group, and by type where a suite's cases were run in several. Too many groups become one."""
    types = defaultdict(set)
    for point in points:
        types[point.suite, point.name].add(point.dtype)
    rerun = {suite for (suite, _), dtypes in types.items() if len(dtypes) > 1}
    groups = defaultdict(list)
    for point in points:
        parts = label(point.suite, 24), label(point.group, 24), point.dtype if point.suite in rerun else ""
        groups[", ".join(filter(None, parts))].append(point)
    return groups if len(groups) <= MAX_LINES else {"all": list(points)}


def _case_title(point: Point, with_type: Counter[tuple[str, str]], alone: Counter[str]) -> str:
    """The name, and whatever else tells it from its namesakes."""
    dtype = point.dtype if alone[point.name] > with_type[point.name, point.dtype] else ""
    suite = label(point.suite, 24) if with_type[point.name, point.dtype] > 1 else ""
    return ", ".join(filter(None, (label(point.name), suite, dtype)))


def _fastest_first(points: Sequence[Point]) -> list[Point]:
    return sorted(points, key=lambda point: -point.speedup)


def _limits(speedups: Sequence[float]) -> tuple[float, float]:
    """A few huge wins are cut short, as they would squeeze the losses out of sight."""
    ninth_tenth = sorted(speedups)[len(speedups) * 9 // 10]
    least, most = min(*speedups, 1), max(1.5, min(max(speedups), 2.5 * ninth_tenth))
    return least / (most / least) ** 0.06, most * (most / least) ** 0.02


def _ticks(left: float, right: float) -> list[float]:
    octaves = math.log2(right / left)
    if octaves < 1:
        ticks = [0.8, 0.9, 1, 1.1, 1.2, 1.3, 1.4, 1.5]
    elif octaves < 3:
        ticks = [0.2, 0.3, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6]
    else:
        ticks = [2.0 ** (power * math.ceil(octaves / 8)) for power in range(-8, 9)]
    return [tick for tick in ticks if left <= tick <= right]
