"""freeze: a copy of a model whose calls run as recorded plans, for inference."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedconv import torch_private
from fusedconv.rewrite import runtime as rewriter
from fusedconv.runtime import methods
from fusedconv.runtime.planner import Options
from fusedconv.runtime.workspace import Workspaces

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


def _copy(model: Model) -> Model:
    members = {id(member) for member in model.modules()}
    memo: dict[int, Any] = {}
    for member in model.modules():
        # A copied hook would report to a copy of the caller's recorder.
        for table in torch_private.HOOK_TABLES:
            for hook in getattr(member, table).values():
                if id(getattr(hook, "__self__", None)) not in members:
                    memo[id(hook)] = hook
    with torch.inference_mode(False), _CopyComputedTensors():
        return copy.deepcopy(model, memo)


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
    frozen = _copy(model)
    frozen.eval()
    frozen.requires_grad_(False)
    options = Options(channels_last, cuda_graphs is None or bool(cuda_graphs), Workspaces())
    for module in frozen.modules():
        rewriter.uninstall(module)
        methods.uninstall(module)
        if module is frozen:
            methods.install(module, options, None if dtype == torch.float32 else dtype)
        elif _may_gain(module):
            methods.install(module, options, None)
    return frozen
