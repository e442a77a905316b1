"""Show the caches of tuning results and compiled kernels, or empty them."""

import argparse

from fusedconv.backends.cuda.cache_folder import CacheFolder, default_folder
from fusedconv.backends.cuda.jit.kernel_cache import KernelCache
from fusedconv.backends.cuda.tuning.disk_cache import DiskCache
from fusedconv.cli.errors import CommandError


def _folders() -> dict[str, CacheFolder]:
    root = default_folder()
    return {"tuning cache": DiskCache(root).folder, "kernel cache": KernelCache(root).folder}


def _state(folder: CacheFolder) -> str:
    if folder.path is None:
        return "off"
    sizes = [status.st_size for status in folder.files().values()]
    state = f"{folder.path}, {len(sizes)} files, {sum(sizes) / 2**20:.1f} MiB"
    if reason := folder.why_unwritable():
        state += f"; it cannot be written ({reason}), so each process does its work again"
    return state


def describe() -> dict[str, str]:
    return {name: _state(folder) for name, folder in _folders().items()}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="delete the files of both")


def run(arguments: argparse.Namespace) -> None:
    for name, folder in _folders().items():
        try:
            if arguments.clear:
                folder.clear()
        except OSError as error:
            raise CommandError(
                f"cannot clear the {name} in {folder.path}: {error.strerror}"
            ) from None
        print(f"{name}  {_state(folder)}")
