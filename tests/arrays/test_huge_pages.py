"""Large torch results on the CPU ask for huge pages."""

import re
from pathlib import Path

import pytest
import torch

import einfold
from einfold.frontend.dispatch import forget_warm_calls

pytestmark = pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages")


def has_asked(address):
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    (flags,) = (flags for start, end, flags in mappings if int(start, 16) <= address < int(end, 16))
    return "hg" in flags.split()


@pytest.mark.parametrize("setting", ["1", "0"])
def test_a_large_result_follows_numpys_setting(monkeypatch, setting):
    monkeypatch.setenv("NUMPY_MADVISE_HUGEPAGE", setting)
    forget_warm_calls()
    x = torch.arange(4100.0)
    result = einfold.einsum("i,j->ij", x, x)  # so large that malloc maps it afresh
    assert torch.equal(result, torch.outer(x, x))
    assert has_asked(result[len(x) // 2].data_ptr()) == (setting == "1")
