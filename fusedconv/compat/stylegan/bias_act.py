"""Stands in for `torch_utils.ops.bias_act`."""

from typing import Any

from torch import Tensor

from fusedconv.activations import CODES, KINDS
from fusedconv.ops.bias_act import bias_act

__all__ = ["activation_funcs", "bias_act"]


class _ActivationSpec(dict[str, Any]):
    """Readable by key or by attribute, like the EasyDict that it replaces."""

    def __init__(self, code: int) -> None:
        kind = KINDS[code]

        def func(x: Tensor, alpha: float = kind.default_alpha, **_: Any) -> Tensor:
            return kind.function(x, alpha)

        super().__init__(func=func, def_alpha=kind.default_alpha, def_gain=kind.default_gain)
        # What StyleGAN's own kernel would save for the gradient.
        saves = "x" if kind.name in ("swish", "gelu", "hardswish") else "y"
        self.update(ref="" if kind.name == "linear" else saves, has_2nd_grad=kind.smooth)
        self.__dict__ = self


activation_funcs: dict[str, Any] = {name: _ActivationSpec(code) for name, code in CODES.items()}


def _init() -> bool:
    """Forks call this at start-up to build the plugin, and there is nothing to build."""
    return True
