"""Captures launches as CUDA graphs, for one stream to replay."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from fusedconv import torch_private
from fusedconv.backends.cuda import native


@functools.cache
def _capture_stream(device: int, replaying_stream: int) -> torch.cuda.Stream:
    """One for each, as a graph keeps the cuBLAS workspace of the stream that captured it."""
    return torch.cuda.ExternalStream(native.kernels[device].create_stream(device), device)


@functools.cache
def _lasting_pool(device: int) -> Any:
    return torch.cuda.graph_pool_handle()


def _capture(device: int, stream: torch.cuda.Stream, pool: Any, launch: Callable[[], Any]) -> Any:
    cudnn = native.cudnn[device]
    with torch.cuda.stream(stream), torch_private.allocating_from(device, pool):
        graph = native.kernels[device].CudaGraph(device, stream.cuda_stream)
        try:
            cudnn.set_graph_owner_holds_plans(True)
            launch()
        except BaseException:
            with contextlib.suppress(RuntimeError):
                graph.end_capture()
            raise
        finally:
            cudnn.set_graph_owner_holds_plans(False)
        graph.end_capture()
    return graph


def _multiply(device: int) -> None:
    square = torch.empty(16, 16, dtype=torch.float16, device=torch.device("cuda", device))
    F.linear(square @ square, square, square[0])


class Capturer:
    """Its graphs share the memory for their temporaries, so they must not run side by side."""

    def __init__(self, device: int, replaying_stream: int) -> None:
        self._device, self._stream = device, _capture_stream(device, replaying_stream)
        self._pool = torch.cuda.graph_pool_handle()
        self._release: Any = None

    def capture(self, launch: Callable[[], Any], uses_cublas: bool) -> Any:
        """The graph must not outlive this object, nor the cuDNN plans that `launch` uses."""
        device, stream = self._device, self._stream
        with torch_private.holding_back_device_waits():
            if uses_cublas:
                # Its workspace outlives our pool, and PyTorch may free it while a graph uses it.
                _capture(device, stream, _lasting_pool(device), lambda: _multiply(device))
            try:
                return _capture(device, stream, self._pool, launch)
            finally:
                # Each capture takes a reference to the pool, and one is enough to keep.
                if self._release:
                    torch_private.release_pool(device, self._pool)
                else:
                    self._release = weakref.finalize(
                        self, torch_private.release_pool, device, self._pool
                    )
                    self._release.atexit = False
