"""The wheel, built from the sdist with no network, and run from another folder.

Where hatchling is missing, EINFOLD_WHEEL names a wheel that was built elsewhere from the same sources.
"""

import os
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest
from installing import ROOT, TOUR, run

EXTRAS = ["cuda", "cupy", "jax", "matplotlib", "pytblis", "scipy", "torch"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    if ready := os.environ.get("EINFOLD_WHEEL"):
        return Path(ready).resolve()
    pytest.importorskip("hatchling", reason="needs hatchling, or a wheel in EINFOLD_WHEEL")
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT, folder=folder)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture
def tour(wheel, tmp_path):
    """Runs the tour on the unpacked wheel, which comes before the checkout on the path."""
    site = tmp_path / "site"
    with ZipFile(wheel) as archive:
        archive.extractall(site)
    path = os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])])

    def take(*stops, hidden=()):
        if hidden:
            (site / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({hidden!r}))")
        run(sys.executable, TOUR, site, *stops, folder=tmp_path, PYTHONPATH=path)

    return take


def test_it_holds_every_file_of_the_package_and_nothing_else(wheel):
    sources = {path for path in (ROOT / "src" / "einfold").rglob("*.*") if "__pycache__" not in path.parts}
    with ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {ROOT / "src" / name for name in names if ".dist-info/" not in name} == sources
    assert {"py.typed", "ptx.cuh", "tccg.jsonl", "SOURCES.md", "LICENSE"} <= {Path(name).name for name in names}


def test_it_runs_on_a_cpu_with_no_extra(tour):
    tour("functions", "commands", "refusals", hidden=EXTRAS)


@pytest.mark.gpu
def test_it_runs_on_a_gpu(tour):
    tour("gpu")
