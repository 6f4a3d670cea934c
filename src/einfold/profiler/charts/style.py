"""The look that the two charts share."""

from collections import Counter
from collections.abc import Iterable
from itertools import cycle, product
from typing import Any, NamedTuple

INK, MUTED, GRID = "#1f2328", "#6e7781", "#e6e8eb"
LOSS, LOSS_GROUND = "#d1242f", "#fdeeee"  # no type is red
_COLOURS = ("#2a6fbb", "#1b9e77", "#e6a117", "#7e57c2", "#35b6d9", "#8c6d4f", "#8fb339", "#34495e")

SETTINGS: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a name stays a $
    "font.size": 9,
    "text.color": INK,
    "axes.edgecolor": MUTED,
    "axes.labelcolor": MUTED,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "grid.color": GRID,
    "grid.linewidth": 0.6,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "svg.fonttype": "none",
    "svg.hashsalt": "einfold",  # the same results give the same file
}


class Look(NamedTuple):
    marker: str
    colour: str


def looks_of(dtypes: Iterable[str]) -> dict[str, Look]:
    """The commonest type comes first. Colours come round again with another marker."""
    looks = cycle(product("osD", _COLOURS))
    return {dtype: Look(*next(looks)) for dtype, _ in Counter(dtypes).most_common()}


def label(text: str, limit: int = 44) -> str:
    """A user's text, on one line and cut in the middle to fit."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[1 - limit // 2 :]}"


def plain_number(value: float, _position: object = None) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
