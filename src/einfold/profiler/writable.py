"""Finding out before a long run that its results can be saved."""

from pathlib import Path


def check_writable(path: Path) -> None:
    """Raises OSError if not. It leaves the place as it was."""
    is_new = not path.exists()
    path.open("ab").close()
    if is_new:
        path.resolve().unlink()
