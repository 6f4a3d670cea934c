"""Running programs as a user would, away from the checkout."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
TOUR = Path(__file__).with_name("tour.py")


def run(*command, folder, **variables):
    """The output of a command that must succeed."""
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
