"""Whether a fused model learns as the plain one does."""

import copy
import statistics
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedconv.cli.bench import harness
from fusedconv.cli.bench.harness import Bench, Row
from fusedconv.cli.errors import require
from fusedconv.runtime.models import fuse

_PHOTOS = ("astronaut", "chelsea", "coffee", "rocket", "retina", "immunohistochemistry")
_SIDE, _CELLS, _CROP = 384, 4, 64  # The task is to tell which cell of which photo a crop is from.
_STEPS, _BATCH, _SEEDS = 200, 64, 12


def _photos() -> Tensor:
    samples = require("skimage.data")
    photos = [torch.tensor(getattr(samples, name)()).permute(2, 0, 1)[None] for name in _PHOTOS]
    resized = [F.interpolate(photo.cuda().float(), (_SIDE, _SIDE), mode="area") for photo in photos]
    return torch.cat(resized) / 64 - 2


def _batches(photos: Tensor) -> list[tuple[Tensor, Tensor]]:
    corners = _SIDE - _CROP + 1
    crops = photos.unfold(2, _CROP, 1).unfold(3, _CROP, 1)
    photo, top, left = (
        torch.randint(count, (_STEPS, _BATCH), device="cuda")
        for count in (len(photos), corners, corners)
    )
    labels = (photo * _CELLS + top * _CELLS // corners) * _CELLS + left * _CELLS // corners
    return list(zip(crops[photo, :, top, left].contiguous(), labels, strict=True))


def _train(
    model: nn.Module, batches: list[tuple[Tensor, Tensor]], dtype: torch.dtype
) -> list[float]:
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True)
    scaler, losses = torch.amp.GradScaler(init_scale=1024, enabled=dtype == torch.float16), []
    for x, labels in batches:
        with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
            loss = F.cross_entropy(model(x), labels)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def losses(bench: Bench) -> Iterator[Row]:
    """ResNet-18 trained on crops of photos: the loss's mean distance from that of an fp32 run"""
    for seed in range(_SEEDS):
        if not bench.wants(f"seed {seed}"):
            continue
        torch.manual_seed(seed)
        model = require("torchvision").models.resnet18(num_classes=len(_PHOTOS) * _CELLS**2).cuda()
        batches = _batches(_photos())
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            exact = _train(copy.deepcopy(model), batches, torch.float32)
        for dtype in (torch.float16, torch.bfloat16):
            # Shows how far a run strays when only PyTorch's own kernels change.
            control = copy.deepcopy(model).to(memory_format=torch.channels_last)
            curves = {
                "fused": _train(fuse(copy.deepcopy(model)), batches, dtype),
                "unfused": _train(copy.deepcopy(model), batches, dtype),
                "unfused, channels-last": _train(control, batches, dtype),
            }
            distances = {
                name: statistics.fmean(abs(a - b) for a, b in zip(curve, exact, strict=True))
                for name, curve in curves.items()
            }
            yield {
                "case": f"{harness.dtype_name(dtype)} seed {seed}",
                **distances,
                "curves": curves | {"fp32": exact},
            }
