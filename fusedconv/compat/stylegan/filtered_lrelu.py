"""Stands in for `torch_utils.ops.filtered_lrelu`."""

from fusedconv.compat.stylegan.bias_act import _init
from fusedconv.ops.filtered_lrelu import filtered_lrelu

__all__ = ["_init", "filtered_lrelu"]
