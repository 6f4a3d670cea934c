"""Every private name of torch that einfold uses. Each is bound here once, so a call through it costs nothing more."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pkgutil import resolve_name
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from .library import require_version

require_version("torch", torch.__version__)


def _lacking(name: str) -> ImportError:
    return ImportError(
        f"einfold needs {name}, which torch {torch.__version__} lacks. "
        "Upgrade einfold, or install a version of torch that its manual lists."
    )


def _required(name: str) -> Any:
    """`name` is "module:attribute", or a module's."""
    try:
        return resolve_name(name)
    except (AttributeError, ImportError) as error:
        raise _lacking(name.replace(":", ".")) from error


def _required_if_called(name: str) -> Any:
    """A function that only some builds have or only some features need, so its absence must not stop the rest."""
    try:
        return _required(name)
    except ImportError as error:
        message = str(error)

    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise ImportError(message)

    return refuse


# What watches a call.
are_transforms_active = _required("torch._C:_are_functorch_transforms_active")
is_any_autocast_enabled = _required("torch._C:_is_any_autocast_enabled")
is_tracing = _required("torch._C:_is_tracing")
dispatch_mode_count = _required("torch._C:_len_torch_dispatch_stack")
# torch rebinds the level of forward-mode AD, so it is read as FORWARD_AD[DUAL_LEVEL]. It is -1 outside that mode.
FORWARD_AD, DUAL_LEVEL = vars(forward_ad), "_current_level"
_required(f"{forward_ad.__name__}:{DUAL_LEVEL}")
is_batched = _required("torch._C:_functorch.is_batchedtensor")
unwrapped = _required("torch._C:_functorch.get_unwrapped")
_transforms = _required("torch._C:_functorch.get_interpreter_stack")
_FUNCTIONALIZE = _required("torch._C:_functorch.TransformType.Functionalize")
_dispatch_modes = _required("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
_compile_context = _required("torch._guards:CompileContext.try_get")
_tracing_state, _set_tracing_state = _required("torch._C:_get_tracing_state"), _required("torch._C:_set_tracing_state")
# Before torch had is_exporting, only export made is_compiling true in code that runs.
is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)


def is_compiling() -> bool:
    """Whether torch.compile, and not torch.export, is running this code to record it."""
    return _compile_context() is not None and not is_exporting()


def is_functionalizing() -> bool:
    return are_transforms_active() and any(transform.key() == _FUNCTIONALIZE for transform in _transforms())


def is_counting_flops() -> bool:
    return _has_mode_from("torch.utils.flop_counter")


def is_selecting_checkpoints() -> bool:
    return _has_mode_from("torch.utils.checkpoint")


def _has_mode_from(module: str) -> bool:
    return any(type(mode).__module__ == module for mode in _dispatch_modes())


@contextmanager
def untraced() -> Iterator[None]:
    """While torch.jit.trace runs, a tensor's extents are tensors, and to read one is to be warned."""
    state = _tracing_state()
    _set_tracing_state(None)
    try:
        yield
    finally:
        _set_tracing_state(state)


def outside_dynamo(function: Any) -> Callable[..., Any]:
    """`torch.compiler.disable`, which would take seconds to import Dynamo, and microseconds in each call.

    After a graph break, Dynamo tries to compile every function that runs, and einfold's cannot be.
    """
    frames: Any = _required("torch._C:_dynamo.eval_frame")
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        function._torchdynamo_disable = True
        return function  # type: ignore[no-any-return]
    disabled = _required("torch:_disable_dynamo")(function)

    def in_older_torch(*arguments: Any, **keywords: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*arguments, **keywords)

    _required("torch._C:_dynamo.eval_frame.skip_code")(in_older_torch.__code__)
    return in_older_torch


untracked_view = _required("torch:ops.aten._unsafe_view.default")  # autograd takes its result for a new tensor
# Compares tensors' shapes, strides, types, devices, lazy bits and requires_grad with earlier ones, in one C++ loop.
TensorGuards = _required("torch._C:_dynamo.guards.TensorGuards")
# What torch.einsum calls last.
einsum_along_path = _required("torch._C:_VariableFunctions.einsum")

# The switch.
BUILTINS = _required("torch:_VF")
is_view = _required("torch:Tensor._is_view")
register_script_builtin = _required("torch.jit._builtins:_register_builtin")
_top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)


def has_saved_tensor_hooks() -> bool:
    if _top_hooks:
        return _top_hooks(True) is not None
    try:  # an older torch tells only by refusing this
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


# Tensors without memory.
FakeTensor = _required("torch._subclasses.fake_tensor:FakeTensor")
FunctionalTensor = _required("torch._subclasses.functional_tensor:FunctionalTensor")
has_storage = _required("torch._C:_has_storage")
is_zero_tensor = _required("torch:Tensor._is_zerotensor")
check_sizes = _required("torch:_check")

# What torch.compile's own code allocates with. They skip the dispatcher, which takes longer than the allocation.
empty_on_cpu = _required("torch._C:_dynamo.guards._empty_strided_cpu")
empty_on_current_gpu = _required_if_called("torch._C:_dynamo.guards._empty_strided_cuda")

# GPUs.
current_gpu = _required_if_called("torch._C:_cuda_getDevice")
current_raw_stream = _required_if_called("torch._C:_cuda_getCurrentRawStream")
fp32_precision = getattr(torch._C, "_get_fp32_precision_getter", None)  # older versions have only allow_tf32

# Timers and peers.
spin_gpu = _required_if_called("torch.cuda:_sleep")
grouped_mm = _required_if_called("torch:_grouped_mm")
int_mm = _required_if_called("torch:_int_mm")
scaled_mm = _required_if_called("torch:_scaled_mm")

# Tensor-parallel products.
storage_at = _required_if_called("torch._C:_construct_storage_from_data_pointer")
assert_on_device = _required_if_called("torch:_assert_async")


def timeout_of(group: Any) -> timedelta:
    """The shortest of a process group's backends'."""
    try:
        timeout: timedelta = min(group._get_backend(device).options._timeout for device in group._device_types)
    except AttributeError as error:
        raise _lacking(f"{type(error.obj).__name__}.{error.name}") from error
    return timeout


def symmetric_memory() -> Any:
    return _required("torch._C:_distributed_c10d._SymmetricMemory")


def symmetric_memory_operators() -> Any:
    _required("torch.distributed._symmetric_memory")  # importing it registers them
    return torch.ops.symm_mem
