"""Stands in for `torch_utils.ops.upfirdn2d`."""

from fusedconv.compat.stylegan.bias_act import _init
from fusedconv.ops.filters import downsample2d, filter2d, setup_filter, upsample2d
from fusedconv.ops.upfirdn2d import upfirdn2d
from fusedconv.ops.upfirdn2d_checks import filter_size as _get_filter_size
from fusedconv.ops.upfirdn2d_checks import parse_padding as _parse_padding

__all__ = [
    "_get_filter_size",
    "_init",
    "_parse_padding",
    "downsample2d",
    "filter2d",
    "setup_filter",
    "upfirdn2d",
    "upsample2d",
]
