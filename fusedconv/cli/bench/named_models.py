"""Finds the network and the input that the command line names."""

import difflib
import functools
import importlib
import inspect
import os
import re
import sys
from typing import Any

import torch
from torch import Tensor, nn

from fusedconv.cli.bench import zoo
from fusedconv.cli.errors import CommandError, briefly, require

Shape = tuple[int, ...]
_IMAGE = 3, 224, 224
_FITTING_BATCH = 4


def parse_shape(text: str) -> Shape:
    if not re.fullmatch(r"[1-9][0-9]{0,8}([x,][1-9][0-9]{0,8})+", text):
        raise CommandError(f"--input takes sizes above 0, such as 32x3x224x224, got {text!r}")
    return tuple(map(int, re.split("[x,]", text)))


def _from_callable(name: str) -> nn.Module:
    path, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found: Any = functools.reduce(getattr, attribute.split("."), importlib.import_module(path))
        model = found if isinstance(found, nn.Module) else found()
    except Exception as error:  # The user's code may raise anything.
        raise CommandError(f"cannot get a model from {name}: {briefly(error)}") from None
    if not isinstance(model, nn.Module):
        raise CommandError(f"{name} must return a torch.nn.Module, got {type(model).__name__}")
    return model


def _from_library(name: str) -> nn.Module:
    vision = require("torchvision").models
    if name in vision.list_models():
        # Detectors and segmenters would download their backbones.
        build = vision.get_model_builder(name)
        has_backbone = "weights_backbone" in inspect.signature(build).parameters
        return build(weights_backbone=None) if has_backbone else build()
    timm, in_timm = require("timm"), name.removeprefix("timm/")
    if timm.is_model(in_timm):
        try:
            return timm.create_model(in_timm)
        except RuntimeError as error:
            raise CommandError(f"timm cannot make {in_timm}: {briefly(error)}") from None
    close = difflib.get_close_matches(name, [*vision.list_models(), *timm.list_models()], 1)
    hint = f"did you mean {close[0]}?" if close else "name your own as package.module:callable"
    raise CommandError(f"neither torchvision nor timm has a model {name!r}; {hint}")


@torch.no_grad()
def load(name: str, shape: Shape | None, batch: int = 32) -> tuple[nn.Module, Tensor]:
    """The model in eval mode and an input, in float32 on the CPU. A callable's weights are kept."""
    is_own = ":" in name
    model = (_from_callable if is_own else _from_library)(name).cpu().float().eval()
    shape = shape or (batch, *getattr(model, "pretrained_cfg", {}).get("input_size", _IMAGE))
    try:
        x = torch.randn(shape)
        if not is_own:
            model(x[:1])  # The fitting skips a model without norms.
            zoo.as_if_trained(model, torch.randn(_FITTING_BATCH, *shape[1:]))
    except Exception as error:
        raise wrong_shape(name, shape, error) from None
    return model, x


def wrong_shape(name: str, shape: Shape, error: Exception) -> CommandError:
    sizes = "x".join(map(str, shape))
    return CommandError(f"{name} does not run on --input {sizes}: {briefly(error)}")
