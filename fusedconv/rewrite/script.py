"""A program in a form that torch.compile can trace.

Each convolution becomes the registered op, with a fixed norm folded in. The compiler fuses the rest
by itself: the folding, live batch norm and the casts.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedconv.backends import reference
from fusedconv.graph.layout import is_channels_last
from fusedconv.ops.conv import conv_bias_act
from fusedconv.ops.conv_checks import check_conv
from fusedconv.rewrite import layout
from fusedconv.rewrite.program import Program
from fusedconv.rewrite.steps import fits
from fusedconv.rewrite.trace import CHILD, CONV, INPUT, Node, nodes_in
from fusedconv.rewrite.training import TrainableConv


class _Slot:
    """The place of an earlier result."""

    def __init__(self, index: int) -> None:
        self.index = index


def _substitute(value: Any, cls: type, replace: Callable[[Any], Any]) -> Any:
    if isinstance(value, cls):
        return replace(value)
    if type(value) in (tuple, list):
        return type(value)([_substitute(item, cls, replace) for item in value])
    if isinstance(value, dict):
        return type(value)({key: _substitute(item, cls, replace) for key, item in value.items()})
    if type(value) is slice:
        return slice(*_substitute((value.start, value.stop, value.step), cls, replace))
    return value


def _convolve(step: TrainableConv, converts: bool, x: Tensor, *residuals: Any) -> Any:
    is_live = step.is_live
    is_fixed = step.norm is not None and not is_live
    weight, bias = step.folded() if is_fixed else (step.conv.weight, step.conv.bias)
    if converts and x.dim() == 4:
        x, weight = (t.contiguous(memory_format=torch.channels_last) for t in (x, weight))
    options = *step.geometry, "linear", None, 1.0, None
    result = check_conv((x, weight, None, None, None, None), options, cache=False).problem.result
    bias = None if bias is None else bias.to(result.dtype)
    residual = residuals[0] if residuals else None
    if not is_live and (not residuals or (x.dim() == 4 and fits(residual, result))):
        keywords = step.activation.keywords
        return conv_bias_act(x, weight, bias, *step.geometry, residual=residual, **keywords)
    y = conv_bias_act(x, weight, bias, *step.geometry, act="linear")
    y = nn.BatchNorm2d.forward(step.norm, y) if is_live else y  # type: ignore[arg-type]
    y = y if step.add is None else step.add(y, *residuals)
    return reference.activate(y, step.activation)


class Script:
    def __init__(self, module: nn.Module) -> None:
        self.program = program = Program(module, grouped=False)
        self.may_convert = program.opens_region(True, ())
        slots = {node: _Slot(index) for index, node in enumerate(program.nodes)}
        slotted = functools.partial(_substitute, cls=Node, replace=slots.__getitem__)
        self._steps = [
            (node.kind == CONV, node.function, slotted(node.args), slotted(node.kwargs))
            for node in program.nodes
            if node.kind != INPUT
        ]
        self._output = slotted(program.output)
        # A child that the trace could not enter may return anything, in any layout.
        self.may_convert &= not any(node.kind == CHILD for node in program.nodes)
        self.is_usable = program.failure is None and not nodes_in(self._output)

    def run(self, arguments: Sequence[Tensor], channels_last: bool) -> Any:
        converts = channels_last and self.may_convert and not any(map(is_channels_last, arguments))
        values = list(arguments)

        def fetch(slot: _Slot) -> Any:
            return values[slot.index]

        for is_conv, function, args, kwargs in self._steps:
            args, kwargs = _substitute((args, kwargs), _Slot, fetch)
            if is_conv:
                values.append(_convolve(function, converts, *args))
            elif function is layout.view_in_any_layout:
                x = args[0].contiguous() if converts else args[0]
                values.append(x.view(*args[1:], **kwargs))
            else:
                values.append(function(*args, **kwargs))
        output = _substitute(self._output, _Slot, fetch)
        return _substitute(output, Tensor, layout.as_before) if converts else output
