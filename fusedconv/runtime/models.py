"""fuse, unfuse and freeze: they make a model's calls run as recorded plans, and undo that."""

import copy
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedconv import torch_private
from fusedconv.rewrite import runtime as old_pickles
from fusedconv.runtime import methods
from fusedconv.runtime.workspace import Options, Workspaces

Model = TypeVar("Model", bound=nn.Module)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"model must be a Python torch.nn.Module, got {type(model).__name__}")


def _may_gain(module: nn.Module) -> bool:
    """Whether it is worth a plan of its own, should its parent have none."""
    return not isinstance(module, torch.jit.ScriptModule) and any(
        isinstance(member, nn.modules.conv._ConvNd | nn.MaxPool2d)
        or any(weight.dim() > 3 for weight in member.parameters(recurse=False))
        for member in module.modules()
    )


class _CopyComputedTensors(TorchFunctionMode):
    """deepcopy refuses them, such as a kept feature map or the weight that weight_norm leaves."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **kwargs or {})


def copy_of(model: Model, shared: Iterable[Tensor] = ()) -> Model:
    """A plain one."""
    members = {id(member) for member in model.modules()}
    memo: dict[int, Any] = {id(tensor): tensor for tensor in shared}
    for member in model.modules():
        # A copied hook would report to a copy of the caller's recorder.
        for table in torch_private.HOOK_TABLES:
            for hook in getattr(member, table).values():
                if id(getattr(hook, "__self__", None)) not in members:
                    memo[id(hook)] = hook
    with torch.inference_mode(False), _CopyComputedTensors():
        return unfuse(copy.deepcopy(model, memo))


def _install(model: Model, options: Options, dtype: torch.dtype | None) -> Model:
    for module in model.modules():
        if module is model or _may_gain(module):
            methods.install(module, options, dtype if module is model else None)
    return model


def fuse(model: Model, *, channels_last: bool = True) -> Model:
    """Fuses the layers of `model`, forward and backward, in place, and returns it.

    Parameters, their strides and the `state_dict` stay as they are. `channels_last=False` keeps the
    layout of the feature maps inside it too.
    """
    return _install(unfuse(model), Options(channels_last, True, Workspaces()), None)


def unfuse(model: Model) -> Model:
    """Undoes `fuse` or `freeze`, in place, and returns the model."""
    check_model(model)
    for module in model.modules():
        old_pickles.uninstall(module)
        methods.uninstall(module)
    return model


def freeze(
    model: Model,
    dtype: torch.dtype | None = None,
    *,
    channels_last: bool = True,
    cuda_graphs: bool | None = None,
) -> Model:
    """Returns a copy of `model` that computes what `model.eval()` does, faster.

    With a `dtype` the copy runs under autocast to it. The first call at each input size records a
    plan and tunes it, and later ones replay the plan. `channels_last=False` keeps the layout of
    the feature maps inside it. `cuda_graphs=False` launches its kernels one by one.
    """
    check_model(model)
    if dtype not in (None, torch.float16, torch.bfloat16, torch.float32):
        raise ValueError(f"dtype must be None, torch.float16, bfloat16 or float32, got {dtype!r}")
    if any(nn.parameter.is_lazy(t) for t in (*model.parameters(), *model.buffers())):
        raise ValueError("model must be initialised: call it once, so its lazy layers get weights")
    frozen = copy_of(model)
    frozen.eval()
    frozen.requires_grad_(False)
    options = Options(channels_last, cuda_graphs is None or bool(cuda_graphs), Workspaces())
    return _install(frozen, options, None if dtype == torch.float32 else dtype)
