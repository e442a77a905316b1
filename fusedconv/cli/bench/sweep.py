"""Sixty timm architectures beside eager PyTorch, to find the kinds that we run badly."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fusedconv import freeze
from fusedconv.cli.bench import contest, harness, named_models, networks, profiles
from fusedconv.cli.bench.harness import FAILURE, Bench, Row
from fusedconv.cli.bench.processes import Turn

_PLAIN = """
    resnet50d wide_resnet50_2 resnetv2_50 resnetblur50 res2net50_26w_4s densenet121 dla34
    cspdarknet53 vgg16_bn repvgg_a2 inception_v3 inception_resnet_v2 hrnet_w18_small_v2 selecsls42b
    ese_vovnet39b hgnetv2_b2 gernet_m
"""
_GROUPED = """
    resnext50_32x4d seresnet50 ecaresnet50d gcresnet33ts skresnet18 resnest26d regnetx_016
    regnety_016 regnetz_b16 dpn68 nfnet_l0 tresnet_m
"""
_DEPTHWISE = """
    mobilenetv2_100 mobilenetv3_large_100 mobilenetv4_conv_small mnasnet_100 efficientnet_b0
    tf_efficientnetv2_s mixnet_m ghostnet_100 lcnet_100 repvit_m1 xception41 mobileone_s1
    repghostnet_100 fasternet_t1 starnet_s2 convnext_tiny convnextv2_nano inception_next_tiny
    mambaout_femto focalnet_tiny_srf
"""
_HYBRID = """
    botnet26t_256 halonet26t coatnet_nano_rw_224 maxvit_nano_rw_256 mobilevit_s edgenext_small
    efficientformerv2_s1 tiny_vit_5m_224 fastvit_sa12 levit_128 caformer_s18
"""
ARCHITECTURES = (_PLAIN + _GROUPED + _DEPTHWISE + _HYBRID).split()
BATCHES = 1, 32
_COLUMNS = "eager / ours", "ours Python", "eager Python", "ours error", "eager error"
_DETAILS = "first call, s", "plans", "in Python", "reasons", FAILURE


@torch.no_grad()
def measure(model: nn.Module, x: Tensor, turn: Turn) -> Row:
    # No CUDA graph can hold a forward that copies a tensor from the CPU, as EdgeNeXt's does.
    row = contest.measure(model, x, False, False, turn, with_replay=False)
    uncaptured = harness.warm_up(lambda: freeze(model, x.dtype, cuda_graphs=False), x)
    return {
        **{column: row[column] for column in _COLUMNS},
        "% in PyTorch": profiles.percent_in_pytorch(uncaptured.call),
        **{column: row[column] for column in _DETAILS if column in row},
    }


def on_the_gpu(name: str, batch: int, with_compile: bool, lock: str) -> Row:
    torch.manual_seed(0)
    model, x = named_models.load(f"timm/{name}", None, batch)
    contest.prepare_gpu()
    x = x.to("cuda", torch.float16, memory_format=torch.channels_last)
    return measure(model.requires_grad_(False).cuda(), x, Turn(lock))


def sweep(bench: Bench) -> Iterator[Row]:
    """fp16 channels-last inference in microseconds, and the GPU's time in PyTorch's own kernels"""
    cases = list(itertools.product(ARCHITECTURES, BATCHES))
    return networks.in_processes(bench, on_the_gpu, cases, with_compile=False)
