"""Reads photos as a viewer would show them."""

from pathlib import Path
from typing import Any

from fusedconv.cli.errors import CommandError, require


def sample_photo() -> Any:
    return require("PIL.Image").fromarray(require("skimage.data").chelsea())


def read_photo(path: Path) -> Any:
    """An upright RGB image, with white behind anything transparent."""
    image_module, operations = require("PIL.Image"), require("PIL.ImageOps")
    try:
        with image_module.open(path) as stored:
            image = operations.exif_transpose(stored)
    except (OSError, ValueError, SyntaxError, image_module.DecompressionBombError) as error:
        raise CommandError(f"cannot read {path} as an image: {error}") from None
    if image.mode == "F" or (image.mode == "I" and stored.format == "TIFF"):
        kind = "floats" if image.mode == "F" else "signed or 32-bit integers"
        raise CommandError(
            f"{path} holds {kind}, whose white is unknown; save it with 8 or 16 bits"
        )
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey at 255, not scale it.
        image = image.convert("I").point(lambda value: value * (1 / 256)).convert("L")
    white = image_module.new("RGBA", image.size, "white")
    return image_module.alpha_composite(white, image.convert("RGBA")).convert("RGB")
