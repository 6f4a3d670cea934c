"""quimb's networks of symmray's arrays reach einfold under the switch."""

import pytest
import symmray

import einfold
from einfold.integrations.switch import report, symmray_guards


def test_the_norm_of_a_fermionic_peps_stays_the_same():
    norm = symmray.PEPS_fermionic_rand(
        "U1", 3, 3, bond_dim=4, site_charge=lambda site: sum(site) % 2, seed=0
    ).make_norm()
    calls = report.calls["symmray's fermionic tensordot"]
    expected, before = norm.contract(optimize="greedy"), calls[report.TAKEN]
    with einfold.enable(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(symmray_guards, "decisions", type(symmray_guards.decisions)())
        patch.setattr(symmray_guards, "_saving", lambda *arguments: 1.0)
        assert norm.contract(optimize="greedy") == pytest.approx(expected, rel=1e-10)
    assert calls[report.TAKEN] > before + 5
