"""A grid drawn in the terminal or as SVG. A cell's colour is its bank, and a mark says that it is in a conflict."""

from collections.abc import Iterator, Sequence
from colorsys import hls_to_rgb
from dataclasses import dataclass
from functools import cache
from html import escape

from rich.style import Style
from rich.text import Text

from .banks import BANKS, lanes_per_phase
from .grid import Conflicts, Direction, Grid

_MARK = "*"
_WAYS = {Direction.DOWN: "down the columns", Direction.ALONG: "along the rows"}
_LETTER, _LINE, _MARGIN = 8, 22, 10  # pixels, for a font of 13


@cache
def _colour(bank: int) -> str:
    return "#" + bytes(round(255 * part) for part in hls_to_rgb(bank / BANKS, 0.78, 0.8)).hex()


@dataclass(frozen=True)
class Drawing:
    """The cells are marked by the first of the `conflicts`, and hold their offsets unless it `shows_banks`."""

    grid: Grid
    conflicts: Sequence[Conflicts]
    shows_banks: bool = False

    def caption(self) -> list[str]:
        grid, marked = self.grid, self.conflicts[0]
        lines = [
            f"{grid.rows} x {grid.columns} elements of {8 * grid.element_size} bits, coloured by bank",
            f"{grid.access_bytes}-byte accesses, {lanes_per_phase(grid.access_bytes)} threads to a phase",
        ]
        for each in self.conflicts:
            verdict = f"{each.worst}-way conflicts" if each.cells else "no conflicts"
            mark = f", marked {_MARK}" if each is marked and each.cells else ""
            lines.append(
                f"threads {_WAYS[each.direction]}: {verdict}{mark} "
                f"(wavefronts {each.wavefronts:,}, phases {each.phases:,})"
            )
        return lines

    def lines(self, most_characters: int) -> Iterator[Text]:
        """Columns that do not fit go into further panels below."""
        grid, labels = self.grid, self._labels()
        width, margin = self._cell_characters(labels), len(str(grid.rows - 1)) + 1
        styles = [Style(color="#000000", bgcolor=_colour(bank)) for bank in range(BANKS)]
        at_once = 1 << max((most_characters - margin) // width, 1).bit_length() - 1
        yield Text(str(grid.layout))
        for first in range(0, grid.columns, at_once):
            columns = range(first, min(first + at_once, grid.columns))
            yield Text()
            yield Text(" " * margin + "".join(f"{column} ".rjust(width) for column in columns), "dim")
            for row in range(grid.rows):
                cells = (grid.cell(row, column) for column in columns)
                painted = ((labels[cell].rjust(width), styles[grid.bank(cell)]) for cell in cells)
                yield Text.assemble((f"{row} ".rjust(margin), "dim"), *painted)
        yield Text()
        yield from map(Text, self.caption())

    def svg(self) -> str:
        grid, labels, heading = self.grid, self._labels(), [str(self.grid.layout), *self.caption()]
        cell_width = self._cell_characters(labels) * _LETTER
        left, top = _MARGIN + (len(str(grid.rows - 1)) + 1) * _LETTER, _MARGIN + (len(heading) + 1) * _LINE
        width = max(left + grid.columns * cell_width, _MARGIN + max(map(len, heading)) * _LETTER) + _MARGIN
        height = top + grid.rows * _LINE + _MARGIN

        def text(words: object, x: int, line_top: int, style: str = "") -> str:
            return f'<text x="{x}" y="{line_top + _LINE * 2 // 3 + 1}"{style}>{escape(str(words))}</text>'

        parts = [text(words, _MARGIN, _MARGIN + line * _LINE) for line, words in enumerate(heading)]
        parts.append('<g text-anchor="middle">')
        grey, centres = ' fill="#666"', range(left + cell_width // 2, width, cell_width)
        parts += (text(column, centres[column], top - _LINE, grey) for column in range(grid.columns))
        for row in range(grid.rows):
            y = top + row * _LINE
            parts.append(text(row, (_MARGIN + left) // 2, y, grey))
            for column in range(grid.columns):
                cell = grid.cell(row, column)
                parts.append(
                    f"<g><title>({row},{column}): offset {grid.offsets[cell]}, bank {grid.bank(cell)}</title>"
                    f'<rect x="{left + column * cell_width}" y="{y}" width="{cell_width - 1}" height="{_LINE - 1}" '
                    f'fill="{_colour(grid.bank(cell))}"/>{text(labels[cell].strip(), centres[column], y)}</g>'
                )
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="monospace" font-size="13">\n'
            '<rect width="100%" height="100%" fill="#fff"/>\n' + "\n".join(parts) + "\n</g>\n</svg>\n"
        )

    def _labels(self) -> list[str]:
        grid, marked = self.grid, self.conflicts[0].cells
        numbers = map(grid.bank, range(len(grid.offsets))) if self.shows_banks else grid.offsets
        return [f"{number}{_MARK if cell in marked else ' '}" for cell, number in enumerate(numbers)]

    def _cell_characters(self, labels: list[str]) -> int:
        return 1 + max(len(f"{self.grid.columns - 1} "), *map(len, labels))
