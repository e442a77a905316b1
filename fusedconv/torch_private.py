"""The private parts of PyTorch that we depend on."""

import contextlib
import ctypes
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C

# What this file takes from `torch._C`. The import checks it, so that no call fails half-way.
_NEEDED = """
    DisableTorchFunction DispatchKey TensorBase _DisableAutocast _DisableTorchDispatch _FunctionBase
    _TensorMeta _VariableFunctions _are_functorch_transforms_active
    _autograd._get_current_graph_task_keep_graph _autograd._pop_saved_tensors_default_hooks
    _autograd._push_saved_tensors_default_hooks _autograd._top_saved_tensors_default_hooks
    _conv_determine_backend_memory_format _disabled_torch_dispatch_impl
    _disabled_torch_function_impl _dispatch_has_kernel_for_dispatch_key
    _dispatch_tls_is_dispatch_key_included _dynamo.eval_frame.get_eval_frame_callback
    _dynamo.guards.TensorGuards _dynamo.guards._empty_strided_cuda _fft
    _get_cublas_allow_bf16_reduced_precision_reduction _get_cublas_allow_fp16_accumulation
    _get_cublas_allow_fp16_reduced_precision_reduction _get_cudnn_benchmark _get_cudnn_deterministic
    _get_cudnn_enabled _get_cudnn_sdp_enabled _get_default_device _get_deterministic_algorithms
    _get_dispatch_stack_at _get_flash_sdp_enabled _get_function_stack_at _get_math_sdp_enabled
    _get_mem_efficient_sdp_enabled _get_tracing_state _has_storage _has_torch_function
    _has_torch_function_unary _has_torch_function_variadic _is_alias_of _is_tracing
    _len_torch_dispatch_stack _len_torch_function_stack _linalg _log_api_usage_once _nn
    _pop_torch_dispatch_stack _pop_torch_function_stack _push_on_torch_dispatch_stack
    _push_on_torch_function_stack _select_conv_backend _special is_grad_enabled
"""
_NEEDED_FOR_CUDA = """
    _accelerator_synchronizeDevice _cuda_beginAllocateCurrentStreamToPool _cuda_emptyCache
    _cuda_endAllocateToPool _cuda_getCurrentRawStream _cuda_getDevice _cuda_isCurrentStreamCapturing
    _cuda_releasePool _cuda_synchronize
"""


def _lacking(name: str) -> str:
    return (
        f"fusedconv needs {name}, which PyTorch {torch.__version__} lacks; upgrade fusedconv, or "
        "install a PyTorch that its README lists"
    )


for _name in (_NEEDED + _NEEDED_FOR_CUDA * torch.backends.cuda.is_built()).split():
    try:
        attrgetter(_name)(_C)
    except AttributeError:
        raise ImportError(_lacking(f"torch._C.{_name}")) from None

_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")

Operator = torch._ops.OpOverload
OPERATOR_TYPES = (Operator, torch._ops.OpOverloadPacket)
has_storage = _C._has_storage
share_memory = _C._is_alias_of
version_of = attrgetter("_version")
without_autocast = _C._DisableAutocast
without_function_modes = _C.DisableTorchFunction

# Modules

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(torch_module, f"_global{name}") for name in HOOK_TABLES]
# The code between `module(x)` and `forward`, and the attributes that it reads.
MODULE_CALL = nn.Module._call_impl.__code__
MODULE_PLUMBING = (nn.Module._wrapped_call_impl.__code__, nn.Module.__getattr__.__code__)
MODULE_ATTRIBUTES = (
    *("forward", "_call_impl", "_compiled_call_impl", "_parameters", "_buffers", "_modules"),
    *HOOK_TABLES,
)


def has_global_hooks() -> bool:
    return any(_GLOBAL_HOOKS)


# Native code that is pure, or reads only what `modes` returns.
NATIVE_BASES = (_C.TensorBase, _C._TensorMeta, _C._FunctionBase)
OPERATOR_NAMESPACES = (_C._VariableFunctions, _C._nn, _C._fft, _C._linalg, _C._special)
PURE_FUNCTIONS = (
    *(_C._get_tracing_state, _C._is_tracing, _C._log_api_usage_once, _C._get_cudnn_enabled),
    *(_C._has_torch_function, _C._has_torch_function_unary, _C._has_torch_function_variadic),
    *(_C._disabled_torch_function_impl, _C._disabled_torch_dispatch_impl),
    *(_C._get_cudnn_deterministic, _C._get_deterministic_algorithms),
    _C._are_functorch_transforms_active,
)

# Modes


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would first import it, which takes seconds.


def push_modes(function_mode: Any, dispatch_mode: DispatchMode) -> None:
    """Unlike `with mode`, this sets no flag that other threads share."""
    _C._push_on_torch_function_stack(function_mode)
    _C._push_on_torch_dispatch_stack(dispatch_mode)


def pop_modes() -> None:
    _C._pop_torch_dispatch_stack(None)
    _C._pop_torch_function_stack()


def is_recording() -> bool:
    """Whether the only dispatch mode is our own."""
    is_alone = _C._len_torch_dispatch_stack() == 1
    return is_alone and isinstance(_C._get_dispatch_stack_at(0), DispatchMode)


def is_transformed() -> bool:
    """Whether a tracer or a transform of PyTorch's wants to see each operator."""
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._is_tracing()
        or _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch)
    )


def is_transformed_in_compiler() -> bool:
    """The same for code that `torch.compile` traces, and true for an export."""
    transformed = _C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    # In older releases is_exporting() is true under torch.compile too. The newest lack the flag.
    return transformed or (
        torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()
    )


def gradient_modes() -> tuple[bool, int]:
    return _C.is_grad_enabled(), forward_ad._current_level


def _precision_in_2_8(_backend: str, operation: str) -> str:
    allowed = _C._get_cudnn_allow_tf32() if operation == "conv" else _C._get_cublas_allow_tf32()
    return "tf32" if allowed else "ieee"


# From PyTorch 2.9 the older getters raise once the newer setters have been used.
_precision_of = getattr(_C, "_get_fp32_precision_getter", _precision_in_2_8)


_benchmark_is_paused = False


def cudnn_benchmark() -> bool:
    """The user's setting, also while another thread has paused it."""
    return _C._get_cudnn_benchmark() or _benchmark_is_paused


@contextlib.contextmanager
def pausing_cudnn_benchmark() -> Iterator[None]:
    """For one thread at a time. PyTorch's gradient of a convolution has no argument for it."""
    global _benchmark_is_paused
    _benchmark_is_paused = was_on = _C._get_cudnn_benchmark()
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_on
        _benchmark_is_paused = False


def convolution_settings(dtype: torch.dtype, tune: bool) -> tuple[bool, bool, bool, bool]:
    """The fields of the tuner's `Settings`. The public getters cost several times as much."""
    return (
        tune or cudnn_benchmark(),
        _C._get_cudnn_deterministic() or _C._get_deterministic_algorithms(),
        dtype is torch.float32 and _precision_of("cuda", "conv") == "tf32",
        _C._get_cudnn_enabled(),
    )


def is_compiler_watching() -> bool:
    """True within `torch.compile`, even in a frame that it gave up on."""
    return bool(_C._dynamo.eval_frame.get_eval_frame_callback())


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch():
        yield


@contextlib.contextmanager
def dispatching_to(mode: DispatchMode) -> Iterator[None]:
    _C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        _C._pop_torch_dispatch_stack(None)


def modes() -> tuple[Any, ...] | None:
    """All switches that bear on what a call computes. None under a function mode of the user's."""
    default_device = None
    for position in range(_C._len_torch_function_stack()):
        mode = _C._get_function_stack_at(position)
        if type(mode) is not DeviceContext:
            return None
        default_device = mode.device
    return (
        default_device,
        _C._get_default_device(),
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        *(torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")),
        *(torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")),
        _precision_of("cuda", "conv"),
        _precision_of("cuda", "matmul"),
        _C._get_cublas_allow_fp16_reduced_precision_reduction(),
        _C._get_cublas_allow_bf16_reduced_precision_reduction(),
        _C._get_cublas_allow_fp16_accumulation(),
        *(_C._get_cudnn_enabled(), _C._get_cudnn_deterministic(), cudnn_benchmark()),
        _C._get_deterministic_algorithms(),
        *(_C._get_flash_sdp_enabled(), _C._get_mem_efficient_sdp_enabled()),
        *(_C._get_math_sdp_enabled(), _C._get_cudnn_sdp_enabled()),
    )


# Operators and tensors


def schema_of(operator: Operator) -> Any:
    return operator._schema


def is_composite(operator: Operator) -> bool:
    """Whether it only calls other operators. Those reach a mode only under `inference_mode`."""
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return has(_COMPOSITE) and not (has("CPU") or has("CUDA"))


def run_composite(operator: Operator, mode: DispatchMode, args: Any, kwargs: Any) -> Any:
    with dispatching_to(mode):
        return operator._op_dk(_COMPOSITE, *args, **kwargs)


def convolution_layout(x: Tensor, weight: Tensor, *others: Any) -> tuple[torch.memory_format, bool]:
    """That of `aten.convolution`'s result, and whether cuDNN makes it. Checks its arguments."""
    backend = _C._select_conv_backend(x, weight, *others)
    is_cudnn = backend.name in ("Cudnn", "CudnnTranspose")  # type: ignore[attr-defined]
    return _C._conv_determine_backend_memory_format(x, weight, backend), is_cudnn


def guard_for(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Says whether as many tensors are like these. It refuses a tensor that comes twice.

    It compares class, dtype, device, requires_grad, sizes, strides, and the dispatch keys with the
    thread's modes (autocast, tracing, transforms), all in C++.
    """
    guards = _C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@functools.cache
def tensor_getters() -> list[int]:
    """The fields of `TensorGetters` in csrc/tensor_watch.h."""
    library, example = ctypes.CDLL(_C.__file__), torch.empty(0, device="cpu")
    stable = "data_ptr", "dim", "sizes", "strides", "dtype", "device_index"
    names = [f"aoti_torch_get_{name}" for name in stable]
    names += "_ZNK2at10TensorBase8_versionEv", "_ZNK3c1010TensorImpl13requires_gradEv"
    for name in names:
        if not hasattr(library, name):
            raise RuntimeError(_lacking(f"the symbol {name}"))
    words = (ctypes.c_size_t * 4).from_address(id(example))
    offset = list(words).index(example._cdata) * ctypes.sizeof(ctypes.c_size_t)
    return [*(ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names), offset]


def is_static_input(example: Any) -> bool:
    """Whether `torch.compile` found this input of its graph in a module."""
    return isinstance(example, nn.Parameter) or hasattr(example, "_dynamo_static_input_type")


# Autograd

push_saved_tensor_hooks = _C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks = _C._autograd._pop_saved_tensors_default_hooks
is_retaining_graph = _C._autograd._get_current_graph_task_keep_graph


def saved_tensor_hooks() -> Any:
    """The innermost pair, such as a checkpoint's, or None."""
    return _C._autograd._top_saved_tensors_default_hooks(False)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` outside torch.func's transforms, whose Python visits every argument."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def check_version(tensor: Tensor, expected: int) -> None:
    if tensor._version != expected:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a {tensor.dtype} tensor of shape {list(tensor.shape)} is at version "
            f"{tensor._version}; expected version {expected} instead."
        )


# CUDA. A build without it lacks some of these, and never calls them.

# Fifty times cheaper than torch.cuda.current_stream().
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
current_device: Any = getattr(_C, "_cuda_getDevice", None)
empty_on_current_device = _C._dynamo.guards._empty_strided_cuda
spin_gpu = torch.cuda._sleep


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and _C._cuda_isCurrentStreamCapturing()


def cudnn_version() -> int:
    return int(_C._cudnn.getVersionInt())


def release_pool(device: int, pool: Any) -> None:
    _C._cuda_releasePool(device, pool)


@contextlib.contextmanager
def allocating_from(device: int, pool: Any) -> Iterator[None]:
    """Gives this stream's allocations to a private pool, which lasts until a `release_pool`."""
    _C._cuda_beginAllocateCurrentStreamToPool(device, pool)
    try:
        yield
    finally:
        _C._cuda_endAllocateToPool(device, pool)


_DEVICE_WIDE = {
    "_cuda_synchronize": torch.cuda.synchronize,
    "_cuda_emptyCache": torch.cuda.empty_cache,
    "_accelerator_synchronizeDevice": torch.accelerator.synchronize,
}
_DEVICE_WIDE_CODE = {function.__code__ for function in _DEVICE_WIDE.values()}
_capturing = threading.RLock()


def _after_capture(function: Callable[..., Any]) -> Callable[..., Any]:
    def wait_and_call(*args: Any) -> Any:
        with _capturing:
            return function(*args)

    return wait_and_call


@contextlib.contextmanager
def holding_back_device_waits() -> Iterator[None]:
    """CUDA fails a wait for the whole device during a capture, so other threads' waits pause."""
    with _capturing:
        originals = {name: getattr(_C, name) for name in _DEVICE_WIDE}
        try:
            for name, function in originals.items():
                setattr(_C, name, _after_capture(function))
            while any(f.f_code in _DEVICE_WIDE_CODE for f in sys._current_frames().values()):
                time.sleep(1e-4)
            yield
        finally:
            for name, function in originals.items():
                setattr(_C, name, function)
