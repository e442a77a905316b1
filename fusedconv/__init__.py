"""Fused convolution + bias + activation for PyTorch."""

from fusedconv import nn
from fusedconv.backends.cuda.cudnn import gate as _gate
from fusedconv.backends.cuda.cudnn.gate import check_cudnn_version_and_warn
from fusedconv.ops.apex import (
    ConvBias,
    ConvBias_,
    ConvBiasMaskReLU,
    ConvBiasMaskReLU_,
    ConvBiasReLU,
    ConvBiasReLU_,
    ConvFrozenScaleBiasReLU,
    ConvFrozenScaleBiasReLU_,
)
from fusedconv.ops.bias_act import bias_act
from fusedconv.ops.conv import conv_bias_act
from fusedconv.ops.filters import downsample2d, filter2d, setup_filter, upsample2d
from fusedconv.ops.upfirdn2d import upfirdn2d
from fusedconv.runtime.explain import explain
from fusedconv.runtime.models import freeze, fuse, unfuse
from fusedconv.version import __version__

__all__ = [
    "ConvBias",
    "ConvBiasMaskReLU",
    "ConvBiasMaskReLU_",
    "ConvBiasReLU",
    "ConvBiasReLU_",
    "ConvBias_",
    "ConvFrozenScaleBiasReLU",
    "ConvFrozenScaleBiasReLU_",
    "__version__",
    "bias_act",
    "check_cudnn_version_and_warn",
    "conv_bias_act",
    "downsample2d",
    "explain",
    "filter2d",
    "freeze",
    "fuse",
    "nn",
    "setup_filter",
    "unfuse",
    "upfirdn2d",
    "upsample2d",
]

_gate.check_on_import()
