"""The one debug dial, EINFOLD_DEBUG. Each level adds to the one below."""

import os
import sys

PLANS, COMPILES, LAUNCHES, SOURCE = 1, 2, 3, 4

_setting = os.environ.get("EINFOLD_DEBUG") or "0"
if not _setting.isdecimal():
    raise ValueError(f"EINFOLD_DEBUG must be a level from 0 to {SOURCE}, not {_setting!r}.")
level = int(_setting)


def trace(at: int, message: object) -> None:
    if level >= at:
        print(f"einfold: {message}", file=sys.stderr)
