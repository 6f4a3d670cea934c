"""Each case's rate against its arithmetic intensity, under the roofs that the floors lie on."""

import math
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullLocator
from matplotlib.transforms import ScaledTranslation

from .points import Point
from .style import INK, LOSS, MUTED, Look, plain_number

_PEER = "#a9b1ba"
_SAME_RATE = 1e-4  # a CSV keeps 7 digits


def draw_roofline(axes: Axes, points: Sequence[Point], looks: Mapping[str, Look], bandwidth: float) -> None:
    rates = [point.flops / time for point in points for time in (point.seconds, point.floor, _peer_time(point))]
    unit, prefix = (1e12, "T") if max(rates) >= 5e12 else (1e9, "G")
    peaks = _peaks(points, bandwidth)
    has_roofs = len(peaks) <= len(looks) + 1  # float32 has a second, for TF32. Measured floors would each have one.
    ridges = [peak / bandwidth for peak in peaks] if has_roofs else []
    left, right = _padded([point.intensity for point in points] + ridges, 2.5)
    left = min([left, *(ridge * (ridge / right) ** 0.55 for ridge in ridges)])  # room for the roofs' labels
    axes.set(xscale="log", yscale="log", xlim=(left, right), ylim=_padded([r / unit for r in rates], 2))
    axes.set(title="Roofline", xlabel="flops per byte", ylabel=f"{prefix}FLOP/s")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set(major_formatter=FuncFormatter(plain_number), minor_locator=NullLocator())
    axes.grid()

    key = _draw_cases(axes, points, looks, unit)
    if has_roofs:
        _draw_roofs(axes, peaks, bandwidth, unit)
    else:
        floors = [point.flops / point.floor / unit for point in points]
        key += axes.plot([point.intensity for point in points], floors, "_", color=INK, markersize=12, label="floor")
    axes.legend(handles=key, loc="best", ncols=1 + (len(key) > 8), handletextpad=0.2, columnspacing=0.8)


def _draw_cases(axes: Axes, points: Sequence[Point], looks: Mapping[str, Look], unit: float) -> list[Line2D]:
    """The result is the legend's entries."""
    size = 7 if len(points) <= 40 else 5

    def mark(some: Sequence[Point], times: Sequence[float], marker: str, name: str, **style: object) -> list[Line2D]:
        heights = [point.flops / time / unit for point, time in zip(some, times, strict=True)]
        return axes.plot([point.intensity for point in some], heights, marker, label=name, **style) if some else []  # type: ignore[arg-type]

    key = []
    for dtype, (marker, colour) in looks.items():
        some = [point for point in points if point.dtype == dtype]
        key += mark(
            some, [p.seconds for p in some], marker, dtype, color=colour, ms=size, mec="white", mew=0.4, zorder=3
        )
    raced = [point for point in points if point.peers]
    axes.vlines(
        [point.intensity for point in raced],
        [point.flops / _peer_time(point) / unit for point in raced],
        [point.flops / point.seconds / unit for point in raced],
        color=_PEER,
        linewidth=0.5,
    )
    key += mark(raced, list(map(_peer_time, raced)), "x", "best peer", color=_PEER, ms=size * 0.6, mew=0.8)
    lost = [point for point in raced if point.speedup < 1]
    ring = {"ms": size + 1.5, "mfc": "none", "mec": LOSS, "mew": 0.9, "zorder": 4}
    return key + mark(lost, [point.seconds for point in lost], "o", "einfold is slower", **ring)


def _draw_roofs(axes: Axes, peaks: Mapping[float, Sequence[str]], bandwidth: float, unit: float) -> None:
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    slope = bandwidth / unit
    start, end = max(left, bottom / slope), min(right, max(peaks, default=top * unit) / bandwidth)
    axes.plot([start, end], [start * slope, end * slope], color=INK, linewidth=1)
    rate = f"{bandwidth / 1e12:.3g} TB/s" if bandwidth >= 1e12 else f"{bandwidth / 1e9:.3g} GB/s"
    foot = start**0.9 * end**0.1
    above = axes.transData + ScaledTranslation(-0.06, 0.08, axes.figure.dpi_scale_trans)
    text = axes.text(foot, foot * slope, rate, color=MUTED, size=8, transform=above, rotation_mode="anchor")
    text.set(rotation=math.degrees(math.atan(slope)), transform_rotates_text=True)
    for peak, dtypes in peaks.items():
        axes.plot([peak / bandwidth, right], [peak / unit] * 2, color=INK, linewidth=1)
        names = ", ".join(dtypes) if len(dtypes) <= 2 else f"{dtypes[0]} and {len(dtypes) - 1} more"
        axes.annotate(
            f"{names}: {plain_number(peak / unit)}",
            (peak / bandwidth, peak / unit),
            xytext=(-7, 0),
            textcoords="offset points",
            ha="right",
            va="center",
            color=MUTED,
            fontsize=8,
        )


def _peaks(points: Sequence[Point], bandwidth: float) -> dict[float, list[str]]:
    """The rates of arithmetic that set the floors which memory does not, and the types that have each."""
    peaks: dict[float, list[str]] = {}
    for point in points:
        if not math.isclose(point.bytes / point.floor, bandwidth, rel_tol=_SAME_RATE):
            rate = point.flops / point.floor
            dtypes = peaks.setdefault(next((p for p in peaks if math.isclose(p, rate, rel_tol=_SAME_RATE)), rate), [])
            if point.dtype not in dtypes:
                dtypes.append(point.dtype)
    return peaks


def _peer_time(point: Point) -> float:
    return min(point.peers.values(), default=point.seconds)


def _padded(values: Sequence[float], factor: float) -> tuple[float, float]:
    """At least two decades, so that an axis has ticks."""
    low, high = min(values) / factor, max(values) * factor
    stretch = max(1.0, (100 * low / high) ** 0.5)
    return low / stretch, high * stretch
