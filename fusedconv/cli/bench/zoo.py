"""Networks from several libraries, with random weights that behave like trained ones."""

import copy
import os
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedconv.cli.errors import require

# As in trained networks. At full strength, random residual blocks amplify rounding errors.
_BRANCH_SCALE = 0.2
_LARGEST_FITTING_SIDE = 256
_SCALE_NAMES, _LARGEST_SILENT_SCALE = ("weight", "gamma", "gain", "scale"), 1e-3


def _yolo() -> nn.Module:
    # On import it would look for the network, and write settings into the user's folders.
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0", YOLO_CONFIG_DIR=folder
        )
        return require("ultralytics.nn.tasks", "bench").DetectionModel(
            "yolov8s.yaml", verbose=False
        )


def _unet() -> nn.Module:
    model = require("segmentation_models_pytorch", "bench").Unet("resnet34", encoder_weights=None)
    return _with_weak_branches(model, "bn2.weight")


class _RetinaNet(nn.Module):
    """Without the post-processing."""

    def __init__(self) -> None:
        super().__init__()
        detection = require("torchvision").models.detection
        whole = detection.retinanet_resnet50_fpn(weights=None, weights_backbone=None)
        self.backbone, self.head = _with_weak_branches(whole.backbone, "bn3.weight"), whole.head

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        return self.head(list(self.backbone(x).values()))


def _vae_decoder() -> nn.Module:
    return require("diffusers.models.autoencoders.vae", "bench").Decoder(
        in_channels=4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )


def _unet_3d() -> nn.Module:
    return require("monai.networks.nets", "bench").DynUNet(
        3, 4, 3, [3] * 5, [1, 2, 2, 2, 2], [2] * 4
    )


def _torchvision(name: str) -> Any:
    return require("torchvision").models.get_model(name)


def _regnet() -> nn.Module:
    return _with_weak_branches(require("timm").create_model("regnety_032"), "conv3.bn.weight")


def _with_weak_branches(model: nn.Module, suffix: str) -> nn.Module:
    """Also for the libraries that start a branch at zero, where an error in it would not show."""
    for name, parameter in model.named_parameters():
        if name.endswith(suffix):
            nn.init.constant_(parameter, _BRANCH_SCALE)
    return model


class Network(NamedTuple):
    create: Callable[[], nn.Module]
    side: int
    channels: int = 3
    dimensions: int = 2


NETWORKS = {
    "YOLOv8s": Network(_yolo, 640),
    "U-Net": Network(_unet, 512),
    "ResNet-34": Network(lambda: _with_weak_branches(_torchvision("resnet34"), "bn2.weight"), 224),
    "DenseNet-121": Network(lambda: _torchvision("densenet121"), 224),
    "RetinaNet": Network(_RetinaNet, 800),
    "ESRGAN": Network(lambda: require("spandrel.architectures.ESRGAN", "bench").ESRGAN(), 256),
    "VAE decoder": Network(_vae_decoder, 64, channels=4),
    "3-D U-Net": Network(_unet_3d, 128, channels=4, dimensions=3),
    "EfficientNet-B0": Network(lambda: _torchvision("efficientnet_b0"), 224),
    "MobileNetV3-Large": Network(lambda: _torchvision("mobilenet_v3_large"), 224),
    "RegNetY-3.2GF": Network(_regnet, 224),
    "ConvNeXt-T": Network(
        lambda: _with_weak_branches(_torchvision("convnext_tiny"), "layer_scale"), 224
    ),
}


def _fit_norms(model: nn.Module, x: Tensor) -> None:
    """On a copy, since a call may leave more behind than statistics."""
    if not any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
        return
    fitted = copy.deepcopy(model)
    for norm in fitted.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.train().momentum = 1.0
            # Centred on the activation's bend, a deep chain of random layers is chaotic.
            nn.init.uniform_(norm.bias, 0.5, 1.5)
    fitted(x)
    model.load_state_dict(fitted.state_dict())


@torch.no_grad()
def as_if_trained(model: nn.Module, x: Tensor) -> nn.Module:
    """Any library's new model in eval mode, with statistics that fit inputs like `x`."""
    for name, parameter in model.named_parameters():
        is_scale = parameter.squeeze().dim() <= 1 and any(word in name for word in _SCALE_NAMES)
        if is_scale and parameter.abs().max() <= _LARGEST_SILENT_SCALE:
            parameter.fill_(_BRANCH_SCALE)
    _fit_norms(model.eval(), x)
    return model


def layout_of(x: Tensor) -> torch.memory_format:
    return torch.channels_last_3d if x.dim() == 5 else torch.channels_last


@torch.no_grad()
def build(name: str, batch: int = 1, side: int | None = None) -> tuple[nn.Module, Tensor]:
    """One of `NETWORKS` in eval mode, and a channels-last input, both in float32 on the CPU.

    `side` defaults to the benchmark's. Every network takes a multiple of 32.
    """
    network = NETWORKS[name]
    side = side or network.side

    def noise(batch: int, side: int) -> Tensor:
        x = torch.randn(batch, network.channels, *[side] * network.dimensions)
        return x.contiguous(memory_format=layout_of(x))

    model = network.create().eval().requires_grad_(False)
    _fit_norms(model, noise(4 if side >= 128 else 16, min(side, _LARGEST_FITTING_SIDE)))
    return model, noise(batch, side)
