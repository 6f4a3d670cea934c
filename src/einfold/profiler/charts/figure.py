"""The whole picture, as the bytes of a file."""

import io
import warnings

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from PIL import Image

from .points import Measurements
from .roofline import draw_roofline
from .speedups import bands_of, draw_speedups
from .style import LOSS, MUTED, SETTINGS, label, looks_of

_WIDTH, _LEAST_HEIGHT, _FRAME_HEIGHT, _LINE_HEIGHT = 11, 4.6, 1.3, 0.155  # in inches
_DOTS_PER_INCH = 150
_UNDATED = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}


def render(measurements: Measurements, bandwidth: float, file_format: str) -> bytes:
    file = io.BytesIO()
    with matplotlib.style.context(["default", SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # it is drawn as a box
        figure = compose(measurements, bandwidth)
        figure.savefig(file, format=file_format, dpi=_DOTS_PER_INCH, metadata=_UNDATED[file_format])
    return _with_a_palette(file) if file_format == "png" else file.getvalue()


def compose(measurements: Measurements, bandwidth: float) -> Figure:
    points = measurements.points
    looks, bands = looks_of(point.dtype for point in points), bands_of([point for point in points if point.peers])
    height = max(_LEAST_HEIGHT, _FRAME_HEIGHT + _LINE_HEIGHT * sum(band.height for band in bands))
    figure = Figure((_WIDTH, height), layout=ConstrainedLayoutEngine(w_pad=0.1, h_pad=0.07))
    figure.suptitle(f"einfold on {label(measurements.device, 80)}", x=0.01, ha="left", size=13, weight="bold")
    colour = LOSS if measurements.left_out else MUTED
    figure.supxlabel(" ".join(_notes(measurements)), x=0.01, ha="left", size=8.5, color=colour, wrap=True)
    if bands:
        roofline, speedups = figure.subplots(1, 2, width_ratios=(4, 3))
        draw_speedups(speedups, bands, looks)
        draw_roofline(roofline, points, looks, bandwidth)
    elif points:
        draw_roofline(figure.subplots(), points, looks, bandwidth)
    return figure


def _with_a_palette(png: io.BytesIO) -> bytes:
    """It looks the same at a third of the size."""
    smaller = io.BytesIO()
    # The default method would lose the colour of a type that has few cases.
    picture = Image.open(png).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=5000)
    picture.save(smaller, "png", optimize=True)
    return smaller.getvalue()


def _notes(measurements: Measurements) -> list[str]:
    points, notes = measurements.points, []
    if measurements.left_out:
        total = measurements.left_out + len(points)
        notes.append(f"Not drawn: {measurements.left_out} of {total} cases, which were wrong or did not run.")
    if peers := dict.fromkeys(peer for point in points for peer in point.peers):
        names = (f"{label(peer)} (recorded times)" if peer in measurements.recorded else label(peer) for peer in peers)
        notes.append(f"Peers: {', '.join(names)}. Means are geometric.")
    if alone := sum(not point.peers for point in points):
        notes.append(f"No peer ran {alone} of the cases, which are only in the roofline.")
    return notes
