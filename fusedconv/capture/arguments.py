"""A call's arguments as its tensors, and a signature of all else that a plan takes for granted."""

from collections import OrderedDict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedconv.capture.purity import CONSTANTS, full_name
from fusedconv.graph.obstacle import Obstacle

_STRIDED = torch.strided


class Arguments(NamedTuple):
    tensors: list[Tensor]  # Each once.
    kind: tuple[Any, ...]  # The structure, the constants, and each tensor's dtype and device.
    sizes: tuple[Any, ...]  # Each tensor's shape and strides.
    containers: list[Any]  # The mutable ones.


def check_tensor(tensor: Tensor) -> None:
    if type(tensor) is not Tensor and type(tensor) is not nn.Parameter:
        raise Obstacle(f"uses a {full_name(type(tensor))}, which is a subclass of Tensor")
    # The memory of these does not simply hold their values.
    is_dense = tensor.layout is _STRIDED and not (tensor.is_nested or tensor.is_quantized)
    if not is_dense or tensor.is_neg() or tensor.is_conj():
        raise Obstacle("uses a tensor that is not an ordinary strided one")
    if not (tensor.is_cuda or tensor.is_cpu):
        raise Obstacle(f"uses a tensor on {tensor.device.type}")


def flatten(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    tensors: list[Tensor] = []
    kind: list[Any] = [len(args), *kwargs]
    sizes: list[Any] = []
    containers: list[Any] = []
    places: dict[int, int] = {}
    pending = [*args, *kwargs.values()]
    for value in pending:
        cls = type(value)
        if id(value) in places:
            kind += "again", places[id(value)]
        elif isinstance(value, Tensor):
            check_tensor(value)
            places[id(value)] = len(kind)
            tensors.append(value)
            kind += cls, value.dtype, value.device, value.requires_grad, tuple(vars(value))
            sizes += value.shape, value.stride()
        elif cls in CONSTANTS:
            kind += cls, repr(value) if cls in (float, complex) else value  # NaN, and -0.0.
        elif cls in (tuple, list, dict, OrderedDict):
            kind += cls, len(value)
            pending += [*value, *value.values()] if isinstance(value, dict) else value
            if cls is not tuple:
                places[id(value)] = len(kind)
                containers.append(value)
        else:
            raise Obstacle(f"is given a {full_name(cls)}")
    return Arguments(tensors, tuple(kind), tuple(sizes), containers)
