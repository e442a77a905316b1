"""What the tuner chooses among, and what it concludes."""

from typing import NamedTuple

FUSED = "fused"  # One cuDNN graph.
SPLIT = "split"  # A bare cuDNN convolution, then the epilogue kernel.
TORCH = "torch"  # PyTorch's convolution, then the epilogue kernel.
APART = "apart"  # Neighbouring layers, each in its own best way.
# Our kernels in include/fusedconv/hopper.
OWN = WIDE, CLUSTER, HALO, STEM = "wide", "cluster", "halo", "stem"
# Those that take any prologue and epilogue.
COMPOSED = GENERAL, PATCH, DEPTHWISE, IMAGE = "general", "patch", "depthwise", "image"
GROUPED = "grouped"  # Our kernel for the weight gradient of small groups.
KINDS = (FUSED, SPLIT, TORCH, APART, *OWN, *COMPOSED, GROUPED)

# The neighbours that a convolution's kernel can take in, as bits.
SHORTCUT, FOLLOWER, POOL, PROLOGUE, EPILOGUE, MOMENTS = 1, 2, 4, 8, 16, 32
_NEIGHBOURS = {SHORTCUT: "shortcut", FOLLOWER: "next 1x1", POOL: "max pool"}


class Choice(NamedTuple):
    """A way to run a convolution. It names no size, so a similar problem can borrow it."""

    kind: str
    padded: bool = False
    engine: int = -1  # cuDNN's, or the tile of our own kernel.
    knobs: tuple[tuple[int, int], ...] = ()  # cuDNN's word for an engine's settings.
    compiled: bool = False  # At run time, which takes up to seconds for each size.
    mirrored: bool = False  # A data gradient as a forward convolution with the weight turned round.
    joins: int = 0
    pitched: bool = False  # cuDNN reads and writes slices where they lie, and not dense copies.
    rounded: bool = False  # It computes a round number of filters, and copies the real ones.

    def __str__(self) -> str:
        if self.kind == TORCH:
            return "PyTorch convolution + epilogue kernel"
        if self.kind == APART:
            return "layer by layer"
        if self.kind in (*OWN, *COMPOSED, GROUPED):
            name = f"{self.kind} kernel" + (f" {self.engine}" if self.engine > 0 else "")
            name = " + ".join([name, *(n for bit, n in _NEIGHBOURS.items() if self.joins & bit)])
        else:
            name = f"cuDNN engine {self.engine}" + (", compiled" if self.compiled else "")
            name = f"fused {name}" if self.kind == FUSED else f"{name} + epilogue kernel"
            name += ", on slices" if self.pitched else ""
        name = f"pad to 4 channels + {name}" if self.padded else name
        name = f"pad the filters + {name} + copy" if self.rounded else name
        return f"mirrored weight + {name}" if self.mirrored else name


class Verdict(NamedTuple):
    best: Choice
    microseconds: float
    best_precompiled: Choice
