"""Runs a function in a new process, and lets such processes take turns on the GPU."""

import fcntl
import importlib
import json
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fusedconv
from fusedconv.cli.errors import CommandError


def call(function: Callable[..., Any], *arguments: Any, **environment: str) -> Any:
    """The arguments and the result travel as JSON. Any failure becomes a CommandError."""
    home = str(Path(fusedconv.__file__).parents[1])
    code = f"import sys; sys.path.append({home!r}); import {__name__} as m; m._serve(*sys.argv[1:])"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "answer.json")
        request = [function.__module__, function.__name__, json.dumps(arguments), str(path)]
        done = subprocess.run([sys.executable, "-c", code, *request], env=os.environ | environment)
        if not path.exists():
            raise CommandError(f"its process ended with status {done.returncode}")
        answer = json.loads(path.read_text())
    if "error" in answer:
        raise CommandError(answer["error"])
    return answer["result"]


def _serve(module: str, name: str, arguments: str, path: str) -> None:
    try:
        answer = {"result": getattr(importlib.import_module(module), name)(*json.loads(arguments))}
    except CommandError as error:
        answer = {"error": str(error)}
    except Exception as error:
        traceback.print_exc()
        answer = {"error": f"{type(error).__name__}: {error}".splitlines()[0]}
    Path(path).write_text(json.dumps(answer))


class Turn:
    """A lock between processes. Taking it twice is harmless, and a crash gives it up."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)

    def take(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    def give_up(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
