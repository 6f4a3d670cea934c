"""EINFOLD_DEBUG is read at import, so each level needs a process of its own."""

import os
import subprocess
import sys

import pytest

CALL = "import einfold, numpy; einfold.einsum('ik,kj->ij', numpy.ones((2, 3)), numpy.ones((3, 4)))"


def stderr_at(level, program):
    environment = os.environ | {"EINFOLD_DEBUG": level, "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True
    ).stderr


def test_level_0_is_silent_and_level_1_prints_the_plan():
    assert stderr_at("0", CALL) == ""
    assert "ik,kj->ij" in stderr_at("1", CALL)


def test_a_bad_level_is_named_and_ignored():
    assert "EINFOLD_DEBUG='yes' is ignored" in stderr_at("yes", CALL)


@pytest.mark.gpu
def test_level_3_traces_compiles_and_launches():
    trace = stderr_at("3", "import einfold, torch; x = torch.ones(8, 8, device='cuda'); einfold.matmul(x, x)")
    assert "einfold: compiled in" in trace or "einfold: cached" in trace
    assert "einfold: launch" in trace
