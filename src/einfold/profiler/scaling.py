"""Making a case smaller without changing its character."""

from dataclasses import replace
from math import prod

from .case import Case


def shrink(case: Case, max_bytes: int) -> Case:
    """Trim the longest mode of the largest tensor until the case fits. Short modes are the last to change."""
    extents = dict(case.extents)

    def elements(term: str) -> int:
        return prod(extents[label] for label in term)

    while case.footprint_at(extents) > max_bytes and any(extent > 1 for extent in extents.values()):
        longest = max(max(case.terms, key=elements), key=extents.__getitem__)
        extents[longest] = _trimmed(extents[longest])
    return replace(case, extents=extents)


def _trimmed(extent: int) -> int:
    # Steps of 8 leave an aligned extent aligned and an odd one odd.
    return extent - 8 * max(1, extent // 256) if extent > 16 else extent - 1
