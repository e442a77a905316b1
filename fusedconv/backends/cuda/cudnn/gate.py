"""Whether PyTorch's cuDNN is new enough. Nothing here initialises CUDA."""

import warnings

import torch

from fusedconv import torch_private

REQUIRED_CUDNN = 90000


def cudnn_version() -> int | None:
    # torch.backends.cudnn.version() would initialise CUDA, and can raise.
    if torch.version.cuda is None:
        return None
    try:
        return torch_private.cudnn_version()
    except (AttributeError, RuntimeError):
        return None


def format_version(version: int) -> str:
    major, rest = divmod(version, 10000 if version >= 10000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def shortfall(required: int) -> str | None:
    """The end of a sentence on why PyTorch's cuDNN does not reach `required`, if it does not."""
    found = cudnn_version()
    if found is not None and found >= required:
        return None
    has = "no cuDNN" if found is None else f"cuDNN {format_version(found)} ({found})"
    return f"needs cuDNN {format_version(required)} ({required}) or later, but PyTorch has {has}"


def check_cudnn_version_and_warn(name: str, required: int) -> bool:
    """Returns whether the cuDNN that PyTorch loaded is at least `required`, and warns if not.

    Versions are cuDNN's integers: 8400 is 8.4.0 and 91900 is 9.19.0.
    """
    if not isinstance(required, int):
        raise TypeError(f"required must be an int such as 90000, got {type(required).__name__}")
    reason = shortfall(required)
    if reason is not None:
        warnings.warn(f"{name} {reason}.", stacklevel=2)
    return reason is None


def check_on_import() -> None:
    if torch.version.cuda is not None:
        check_cudnn_version_and_warn("fusedconv's fused convolution", REQUIRED_CUDNN)


def crashes(engine: int, is_forward: bool, capability: int, version: int) -> bool:
    """The engines that PyTorch bans for illegal memory accesses. `capability` is the major one."""
    if is_forward and engine == 5:
        return 92301 <= version < 92400
    return capability == 12 and version >= 92300 and engine == (58 if is_forward else 63)
