"""Installs into new environments, from the package index. `make test-installs` runs these, in a few minutes.

EINFOLD_PYTHONS has the versions or paths of the interpreters to use, oldest first.
"""

import os
import sys
import tomllib

import pytest
from installing import ROOT, TOUR, run

PYTHONS = os.environ.get("EINFOLD_PYTHONS", "").split()
UV = sys.executable, "-m", "uv"
ON_A_CPU = "functions", "commands", "refusals"

pytestmark = pytest.mark.skipif(not PYTHONS, reason="needs the network: run `make test-installs`")


class Environment:
    def __init__(self, folder, python):
        self._folder, self._venv = folder, folder / "venv"
        run(*UV, "venv", "--seed", "--python", python, self._venv, folder=folder)

    def run(self, program, *arguments):
        cache = self._folder / "cache"
        return run(self._venv / "bin" / program, *arguments, folder=self._folder, EINFOLD_CACHE_DIR=cache)

    def install(self, *requirements):
        run(*UV, "pip", "install", "--python", self._venv, *requirements, folder=self._folder)

    def tour(self, *stops):
        return self.run("python", TOUR, self._venv, *stops)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(*UV, "build", "--out-dir", folder, ROOT, folder=folder)
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz"))}


def lowest(extra=None):
    """uv's arguments for the lowest versions that the package, or an extra, admits."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    requirements = project["optional-dependencies"][extra] if extra else project["dependencies"]
    return ["--resolution=lowest-direct", *requirements]


@pytest.mark.parametrize("python", PYTHONS)
def test_the_wheel_works_on_each_python(built, tmp_path, python):
    environment = Environment(tmp_path, python)
    environment.install(built["wheel"])
    environment.tour(*ON_A_CPU)


@pytest.mark.parametrize("source", ["sdist", "last commit"])
def test_pip_installs_from_source(built, tmp_path, source):
    environment = Environment(tmp_path, PYTHONS[0])
    environment.run("pip", "install", "--no-compile", built["sdist"] if source == "sdist" else f"git+{ROOT.as_uri()}")
    assert "TFLOP/s" in environment.run("einfold", "explain", "gemm", "--filter", "sq4096_nn")
    environment.tour(*ON_A_CPU)


def test_the_lowest_versions_work(built, tmp_path):
    environment = Environment(tmp_path, PYTHONS[0])
    environment.install(built["wheel"], *lowest())
    environment.tour(*ON_A_CPU)


@pytest.mark.parametrize("versions", ["lowest", "newest"])
def test_the_bench_extra_brings_a_peer_and_pictures(built, tmp_path, versions):
    environment = Environment(tmp_path, PYTHONS[0])
    environment.install(f"{built['wheel']}[bench]", *(lowest("bench") if versions == "lowest" else []))
    flags = "--quick --device cpu --max-mb 1 --repeats 1 --plot tccg.png"
    assert "tblis" in environment.run("einfold", "bench", "tccg", *flags.split()).lower()
    assert (tmp_path / "tccg.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("versions", ["lowest", "newest"])
@pytest.mark.parametrize("cuda", [12, 13])
def test_each_cuda_extra_compiles_every_family(built, tmp_path, cuda, versions):
    environment = Environment(tmp_path, PYTHONS[0])
    environment.install(f"{built['wheel']}[cu{cuda}]", *(lowest(f"cu{cuda}") if versions == "lowest" else []))
    assert environment.tour("compiling").startswith(f"NVRTC {cuda}.")
