"""The one function that decides how a call runs, and the ops behind torch.compile's route."""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from fusedconv.torch_private import (
    has_storage,
    is_recording,
    is_transformed,
    is_transformed_in_compiler,
)

_STRIDED = torch.strided
_library = torch.library.Library("fusedconv", "DEF")


class Route(enum.Enum):
    PLAIN = enum.auto()  # A composition of PyTorch's operators.
    REGISTERED = enum.auto()  # torch.ops.fusedconv, for torch.compile and for our own recorder.
    AUTOGRAD = enum.auto()  # A classic Function, which costs a fraction of a registered op.
    DIRECT = enum.auto()  # The backend alone.


PLAIN, REGISTERED, AUTOGRAD, DIRECT = Route


def choose_route(*tensors: Tensor | None) -> Route:
    """A raw launch would go unrecorded by tracers and drop tangents, so those get PLAIN."""
    if is_dynamo_compiling():
        ordinary = all(t is None or type(t) in (Tensor, Parameter) for t in tensors)
        return REGISTERED if ordinary and not is_transformed_in_compiler() else PLAIN
    if is_transformed():
        ordinary = all(t is None or type(t) in (Tensor, Parameter) for t in tensors)
        return REGISTERED if ordinary and is_recording() else PLAIN
    needs_grad = False
    for tensor in tensors:
        if tensor is not None:
            cls = type(tensor)
            if cls is not Tensor and cls is not Parameter:
                return PLAIN
            # The memory of a negated view or a sparse or nested tensor does not hold its values.
            if tensor.is_neg() or tensor.layout is not _STRIDED or tensor.is_nested:
                return PLAIN
            needs_grad = needs_grad or tensor.requires_grad
    return AUTOGRAD if needs_grad and torch.is_grad_enabled() else DIRECT


def choose_backward_route(grad: Tensor, *others: Tensor | None) -> Route:
    """Never PLAIN: what the forward kernel saved is for the backward kernel to read."""
    route = choose_route(grad, *others)
    return REGISTERED if route is PLAIN or not has_storage(grad) else route


def register(
    schema: str,
    forward: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[..., None],
    backward: Callable[..., Any],
) -> None:
    """Defines torch.ops.fusedconv.<name>. Unlike custom_op, this never imports torch._dynamo."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, forward, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fusedconv::{name}", fake, lib=_library)
    torch.library.register_autograd(
        f"fusedconv::{name}", backward, setup_context=save, lib=_library
    )
