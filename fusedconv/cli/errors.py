"""Failures that the user can mend, which the command line prints without a traceback."""

import importlib
from types import ModuleType


class CommandError(Exception):
    pass


def briefly(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def require(name: str, extra: str = "demo") -> ModuleType:
    """Imports one of the demo's and the benchmark's optional dependencies."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise CommandError(
            f"this needs {name} ({error}); in the checkout, run: pip install '.[{extra}]'"
        ) from None
