"""From a kernel's generator to machine code in this process, by way of LLVM and the disk cache."""

import ctypes
import threading
from collections.abc import Hashable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

import llvmlite
import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir

from einfold.core import debug, disk_cache
from einfold.core.forks import delays_fork
from einfold.engines.cpu.kernels.records import PYTHON_FUNCTIONS
from einfold.engines.cpu.target import Target

_KERNELS = "einfold.engines.cpu.kernels"
# Every module that can change a kernel's code. Their text is in the disk cache's key, so a hit need not write the IR.
GENERATORS = (
    *(f"einfold.core.{name}" for name in ("array_types", "dtypes", "problem", "rounding", "values")),
    *(f"einfold.engines.cpu.{name}" for name in ("activations", "target", "decide.design", "runtime.jit")),
    *(f"{_KERNELS}.{name}" for name in ("arrays", "code", "numbers", "records", "sweeps", "tables")),
    *(f"{_KERNELS}.{name}" for name in ("epilogue", "mainloops", "pack", "peak", "reductions", "scheduler", "vnni")),
    *(f"{_KERNELS}.sparse_{name}" for name in ("loops", "pack", "records", "walk")),
)


def _digest_of_generators() -> str:
    specs: list[Any] = [find_spec(name) for name in GENERATORS]
    return disk_cache.digest(b"\0".join(spec.loader.get_data(spec.origin) for spec in specs)).hex()


_DIGEST = _digest_of_generators()
_LIBRARIES = llvmlite.__version__, np.__version__  # NumPy fits gelu's polynomial

_lock = threading.RLock()  # llvmlite lets only one thread into LLVM anyway
_linker: Any = None  # owns the kernels' memory
_addresses: dict[tuple["Kernel", str], int] = {}
_linked: set["Kernel"] = set()

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
for _name in PYTHON_FUNCTIONS:
    llvm.add_symbol(_name, ctypes.cast(ctypes.pythonapi[_name], ctypes.c_void_p).value)


@cache
def _generators() -> dict[str, ModuleType]:
    modules = {name: import_module(name) for name in GENERATORS}
    if _digest_of_generators() != _DIGEST:  # their code would be kept under the old key, and run beside the old code
        raise RuntimeError("einfold's files have changed since it was imported. Restart Python to compile a kernel.")
    return modules


class Kernel(NamedTuple):
    """One unit of compiling. The generators are imported only when one has to be compiled."""

    generator: str  # "module.function" in `kernels/`, which takes an LLVM module, the target and the parameters
    target: Target
    parameters: tuple[Hashable, ...] = ()

    def __str__(self) -> str:
        return f"{self.generator.partition('.')[2]}{list(self.parameters)} for {self.target.cpu}"

    def source(self) -> str:
        module = ir.Module()
        module.triple = self.target.triple
        file, function = self.generator.split(".")
        getattr(_generators()[f"{_KERNELS}.{file}"], function)(module, self.target, *self.parameters)
        return str(module)

    def symbol(self, function: str) -> str:
        """All kernels share one table of symbols."""
        return f"{function}_{disk_cache.digest(f'{self} {self.target}'.encode()).hex()}"


@delays_fork
def kernel_address(kernel: Kernel, function: str = "kernel") -> int:
    global _linker
    if address := _addresses.get((kernel, function)):
        return address
    with _lock:
        if _linker is None:
            _linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine_for(kernel.target))
        if kernel not in _linked:
            _linker.add_object_file(llvm.ObjectFileRef.from_data(binary_of(kernel)))
            _linked.add(kernel)
        _linker.finalize_object()
        return _addresses.setdefault((kernel, function), _linker.get_function_address(kernel.symbol(function)))


@delays_fork
def binary_of(kernel: Kernel) -> bytes:
    """From the disk cache, which gets it now if it lacks it."""

    def compile_() -> Any:
        machine = machine_for(kernel.target)
        module = optimised(kernel.source(), machine)
        for function in module.functions:
            if not function.is_declaration:
                function.name = kernel.symbol(function.name)
        return machine.emit_object(module)

    if debug.level >= debug.SOURCE:
        debug.trace(debug.SOURCE, kernel.source())
    with _lock:
        name = str(kernel)
        return disk_cache.compiled(name, name, (kernel.target, _DIGEST, _LIBRARIES), compile_, traced_at=debug.PLANS)


def machine_for(target: Target) -> Any:
    return llvm.Target.from_triple(target.triple).create_target_machine(target.cpu, target.features, opt=3, jit=True)


def optimised(source: str, machine: Any) -> Any:
    module = llvm.parse_assembly(source)
    module.data_layout = str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False  # the kernels do their own
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module
