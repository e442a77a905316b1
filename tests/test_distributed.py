"""DDP and FSDP2 with two gloo processes, against one process that takes both batches."""

import copy
import datetime
import os
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fusedconv import explain, fuse
from tests.helpers import DOUBLE
from tests.models import Block, image


def train(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for batches in steps:
        optimizer.zero_grad()
        for x in batches:
            (model(x).square().mean() / len(batches)).backward()
        optimizer.step()
    return [getattr(p, "full_tensor", p.detach)() for p in model.parameters()]


def replicated(model):
    return nn.parallel.DistributedDataParallel(model)


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def worker(rank, rendezvous):
    warnings.filterwarnings("error", "Grad strides")
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{rendezvous}", timeout, world_size=2, rank=rank)
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block()).double()
    steps = [[image("cpu", dtype=DOUBLE) for _ in range(2)] for _ in range(3)]
    expected = train(copy.deepcopy(model), steps)
    for wrap in (replicated, sharded):
        for before in (True, False):
            network = copy.deepcopy(model)
            wrapped = wrap(fuse(network)) if before else fuse(wrap(network))
            torch.testing.assert_close(train(wrapped, [[step[rank]] for step in steps]), expected)
            report = explain(network)
            assert all("batch norm" in layer.pattern for layer in report.layers)
            assert [plan.segments for plan in report.plans] == ([1, 1] if wrap is sharded else [1])
    dist.destroy_process_group()
    # After FSDP2, gloo's threads outlive their group. One that drops its last tensor while Python
    # shuts down aborts the process, with plain PyTorch too. Every check has passed by now.
    os._exit(0)


def test_ddp_and_fsdp2_with_fuse_before_or_after(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(worker, (tmp_path / "rendezvous",), nprocs=2)
