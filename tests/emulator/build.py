"""Builds the runtime and the kernels with g++, into a folder that parallel test processes share."""

import fcntl
import hashlib
import os
import re
import subprocess
import tempfile
from functools import cache as once
from pathlib import Path

from einfold.engines.cuda.runtime import compiler

SANITIZING = os.environ.get("EINFOLD_EMULATOR_SANITIZE") == "1"

_HERE = Path(__file__).parent
_FOLDER = _HERE.parents[1] / "build" / "emulator"
_COMMON_FLAGS = ("-shared", "-fPIC", "-pipe", "-fno-exceptions", "-fno-strict-aliasing", "-ffp-contract=off")
# A fiber that is abandoned would leave its stack poisoned, so only the heap and shared memory are watched.
_SANITIZER_FLAGS = ("-g1", "-fsanitize=address", "--param=asan-stack=0") if SANITIZING else ()
_RUNTIME_FLAGS = ("-std=c++20", "-O1" if SANITIZING else "-O3", "-fno-semantic-interposition", "-Wall")
_KERNEL_FLAGS = ("-std=c++17", "-Og", "-fvisibility=hidden", "-fsanitize=alignment", "-nodefaultlibs", "-Wno-psabi")
# Most kernels run for less time than they take to compile, and these passes gain next to nothing.
_SKIPPED_PASSES = (
    *("-fno-forward-propagate", "-fno-dce", "-fno-dse", "-fno-cprop-registers", "-fno-reorder-blocks"),
    *("-fdisable-rtl-combine", "-fdisable-rtl-cse1", "-fdisable-rtl-postreload"),
)
# A third of a kernel's compile would go on the calls that say where a word is misaligned.
_TRAP_FLAGS = ("-fsanitize-undefined-trap-on-error",)


@once
def runtime_library():
    files = _read("runtime") | {"machine.h": _read("host")["machine.h"]}
    unit = "".join(f'#include "{name}"\n' for name in files if name.endswith(".cpp"))
    return _build(unit, files, _RUNTIME_FLAGS)


def kernel_library(source, names_lines=False):
    """It links to nothing: the runtime must be loaded first, with its symbols global."""
    whole = f'#include "keywords.h"\n{source}#include "entry.h"\n'
    includes, unit = re.fullmatch(r'((?:#include ".+?"\n)+)(.*)', whole, re.DOTALL).groups()
    flags = (*_KERNEL_FLAGS, *_SKIPPED_PASSES, *(() if names_lines else _TRAP_FLAGS))
    return _build(unit, _included(unit), (*flags, "-include", str(_precompiled_header(includes, flags))))


def sanitizing_environment():
    """The environment for a Python process that runs the emulator under AddressSanitizer."""
    libraries = [_gxx(f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
    settings = {"EINFOLD_EMULATOR_SANITIZE": "1", "LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    return os.environ | settings


@once
def _read(folder):
    return {path.name: path.read_text("utf-8") for path in sorted((_HERE / folder).iterdir())}


@once
def _precompiled_header(includes, flags):
    """The name to include it by. Parsing the headers again would be a fifth of each kernel's compile."""
    return _build(includes, _included(includes), (*flags, "-c", "-x", "c++-header"), ".gch").with_suffix("")


def _included(unit):
    """Only these go into the key, so editing one kernel does not rebuild the others."""
    headers, found, unread = compiler.headers() | _read("host"), {}, [unit]
    while unread:
        for name in re.findall(r'#include "(.+)"', unread.pop()):
            if name not in found:
                found[name] = headers[name]
                unread.append(found[name])
    return found


def _build(unit, files, own_flags, suffix=".so"):
    flags = (*_COMMON_FLAGS, *_SANITIZER_FLAGS, *own_flags)
    key = repr((unit, files, flags, _gxx("--version")))
    built = _FOLDER / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}{suffix}"
    _FOLDER.mkdir(parents=True, exist_ok=True)
    with built.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # whoever comes second waits, and finds it built
        if not built.exists():
            # A quoted include looks beside its own file first, so the headers are staged together.
            with tempfile.TemporaryDirectory(dir=_FOLDER) as name:
                stage = Path(name)
                for file, text in (files | {"unit.cpp": unit}).items():
                    (stage / file).write_text(text, "utf-8")
                _gxx(*flags, "unit.cpp", "-o", "output", folder=stage)
                (stage / "output").replace(built)
    return built


@once
def _gxx(*arguments, folder=None):
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    result = subprocess.run(["g++", *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"g++ failed:\n{result.stderr}")
    return result.stdout
