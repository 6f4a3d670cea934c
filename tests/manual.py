"""The code blocks of README.md and docs/, and how each kind is run.

A page runs from top to bottom in one namespace. A word after a block's language, which readers do not see, says when a
block is no plain example:

    ```python gpu                  it means nothing with the CPU in the GPU's place
    ```python signatures einfold   signatures of that module's functions, where a last `...` stands for more keywords
    ```python fragment             part of a larger program
"""

import doctest
from functools import cache as once
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").rglob("*.md"))]


class Block(NamedTuple):
    page: str
    line: int  # of the opening fence
    language: str
    marks: list[str]
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


@once
def tokens(path):
    return MarkdownIt().enable("table").parse(path.read_text("utf-8"))


def blocks(*languages, pages=PAGES):
    for page in pages:
        for token in tokens(ROOT / page):
            language, *marks = token.info.split() or [""]
            if token.type == "fence" and language in languages:
                yield Block(page, token.map[0] + 1, language, marks, token.content)


def examples(page):
    return [block for block in blocks("python", "pycon", pages=[page]) if block.marks in ([], ["gpu"])]


def run_examples(page, device):
    """Raises if one does, or if a session prints other than the page shows."""
    names = {"__name__": "__main__"}
    for block in examples(page):
        if block.marks and device != "cuda":
            continue
        text, path = block.text.replace('"cuda"', f'"{device}"'), str(ROOT / page)
        if text.startswith(">>>"):
            session, report = doctest.DocTestParser().get_doctest(text, {}, page, path, block.line), []
            session.globs = names
            runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
            assert not runner.run(session, out=report.append, clear_globs=False).failed, "".join(report)
        else:
            exec(compile("\n" * block.line + text, path, "exec"), names)
