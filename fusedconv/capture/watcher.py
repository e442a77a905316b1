"""Watches which lines of Python a call runs, and tells `Reach` of each one before it runs."""

import ctypes
import functools
import inspect
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn

from fusedconv import torch_private
from fusedconv.capture import bytecode, purity
from fusedconv.capture.reach import Reach
from fusedconv.graph.obstacle import Obstacle

# Frames that only pass a call on, so that what they call is watched.
_FORWARDING_MODULES = ("fusedconv.runtime.methods", "fusedconv.runtime.compiler")

_python = ctypes.PyDLL(None)
_python.PyThreadState_Get.restype = ctypes.c_void_p


class Watcher:
    """`on_obstacle` must call `stop`."""

    def __init__(self, reach: Reach, on_obstacle: Callable[[Obstacle], None]) -> None:
        self._reach, self._on_obstacle = reach, on_obstacle
        self.modules: list[nn.Module] = []  # Those being called, from the outermost.
        # One that a mode met. It is reported once PyTorch has left the mode, which can then go.
        self.obstacle: Obstacle | None = None
        self._is_muted = self._is_watching = self._has_seen_call = False
        self._earlier: Any = None
        # Tracing slows even unwatched code. Unlike `sys.settrace`, these cost next to nothing.
        thread = ctypes.c_void_p(_python.PyThreadState_Get())
        self.pause = functools.partial(_python.PyThreadState_EnterTracing, thread)
        self.resume = functools.partial(_python.PyThreadState_LeaveTracing, thread)

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._earlier, self._is_watching = sys.gettrace(), True
        sys.settrace(self._on_call)
        try:
            (lambda: None)()
            if not self._has_seen_call:  # As at a debugger's prompt.
                self._on_obstacle(Obstacle("was called where Python does not allow tracing"))
            return function(*args, **kwargs)
        finally:
            self.stop()

    def stop(self) -> None:
        if self._is_watching:
            self._is_watching = False
            sys.settrace(self._earlier)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._has_seen_call = True
        if self._is_muted:
            return None
        code, module = frame.f_code, frame.f_globals.get("__name__") or ""
        if self.obstacle and code.co_name not in ("__torch_function__", "__torch_dispatch__"):
            self._on_obstacle(self.obstacle)
            return None
        if code in torch_private.MODULE_PLUMBING or module in _FORWARDING_MODULES:
            return None
        try:
            # Attention layers ask which arguments a processor takes.
            if code is inspect.signature.__code__:
                self._reach.add_signature(frame.f_locals["obj"])
            if code is inspect.signature.__code__ or purity.is_trusted(module, code):
                self._is_muted, frame.f_trace_lines = True, False
                return self._on_trusted_event
            if code is torch_private.MODULE_CALL:
                self._enter_module(frame.f_locals["self"])
                frame.f_trace_lines = False
                return self._on_module_event
            if module == "torch.autograd.function" and code.co_name == "apply":
                if _needs_gradient(frame.f_locals["args"], frame.f_locals["kwargs"]):
                    raise Obstacle("calls an autograd.Function whose gradient is needed")
                self._reach.add_names(("forward", "setup_context"))
                return None
            self._reach.add_code(code)
        except Obstacle as obstacle:
            self._on_obstacle(located(obstacle, frame))
        return self._on_line

    def _enter_module(self, module: nn.Module) -> None:
        self.modules.append(module)
        if any(map(vars(module).get, torch_private.HOOK_TABLES)):
            raise Obstacle(f"calls a {type(module).__name__} that has a hook")

    def _on_module_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "return":
            self.modules.pop()
        return self._on_module_event

    def _on_trusted_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "return":
            self._is_muted = False
        return self._on_trusted_event

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self._is_watching:
            return None
        if self.obstacle:
            self._on_obstacle(self.obstacle)
            return None
        reach, key = self._reach, (id(frame.f_code), frame.f_lineno, id(frame.f_globals))
        try:
            if event == "line" and key not in reach.lines:
                line = bytecode.lines_of(frame.f_code).get(frame.f_lineno) or bytecode.Line()
                if line.obstacle:
                    raise Obstacle(line.obstacle)
                for chain in line.globals:
                    reach.add_global(frame, *chain)
                reach.add_names(line.attributes)
                if line.reads_any_attribute:
                    reach.add_all_names()
                reach.lines.add(key)
        except Obstacle as obstacle:
            self._on_obstacle(located(obstacle, frame))
        return self._on_line


def _needs_gradient(args: Any, kwargs: Any) -> bool:
    with torch_private.without_function_modes():
        tensors = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor))
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def located(obstacle: Obstacle, frame: FrameType | None) -> Obstacle:
    """Adds the line of the user's code, if that is where the obstacle was met."""
    while frame and frame.f_code is not Watcher.run.__code__:
        if not str(frame.f_globals.get("__name__")).startswith(("torch.", "fusedconv.")):
            file = os.path.basename(frame.f_code.co_filename)
            return Obstacle(f"{obstacle} ({file}:{frame.f_lineno})")
        frame = frame.f_back
    return Obstacle(str(obstacle))
