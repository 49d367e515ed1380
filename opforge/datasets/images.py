"""An image file as one sample of a model's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

from opforge.errors import InputError, invalid

ENDINGS = (".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
MODES = {1: "L", 3: "RGB"}
Fit = Literal["stretch", "crop", "pad"]


@dataclass(frozen=True)
class ImageSteps:
    """As `preprocess`: pixels from 0 to 255, their channels reversed, and then `(x - mean) / std`."""

    fit: Fit = "stretch"
    reverse_channels: bool = False
    mean: Sequence[float] = ()
    std: Sequence[float] = ()

    def sample(self, path: Path, shape: Sequence[int]) -> np.ndarray:
        height, width, channels, is_first = _image_sizes(shape)
        for flag, numbers in (("--mean", self.mean), ("--std", self.std)):
            if len(numbers) not in (0, 1, channels):
                raise invalid("bad_request", flag, f"give one value, or one for each of the {channels} channels")
        image, size, smooth = _opened(path, MODES[channels]), (width, height), Image.Resampling.BILINEAR
        if self.fit == "stretch":
            image = image.resize(size, smooth)
        else:
            image = (ImageOps.fit if self.fit == "crop" else ImageOps.pad)(image, size, smooth)
        pixels = np.asarray(image).reshape(height, width, channels)[..., :: -1 if self.reverse_channels else 1]
        if self.mean or self.std:
            pixels = (pixels - np.array(self.mean or 0.0)) / np.array(self.std or 1.0)
        return (pixels.transpose(2, 0, 1) if is_first else pixels).reshape(shape)


def _image_sizes(shape: Sequence[int]) -> tuple[int, int, int, bool]:
    """Height, width, channels, and whether those come first."""
    match [1, *shape] if len(shape) == 2 else list(shape[1:] if len(shape) == 4 and shape[0] == 1 else shape):
        case [1 | 3 as channels, height, width] if height and width:
            return height, width, channels, True
        case [height, width, 1 | 3 as channels] if height and width:
            return height, width, channels, False
    problem = f"{'x'.join(map(str, shape))} is not one image of 1 or 3 channels"
    raise invalid("bad_shape", "--input", f"{problem}; write it as 1x3x224x224 or 1x224x224x3, or give .npy files")


def _opened(path: Path, mode: str) -> Image.Image:
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):
                # Pillow would clip 16 bits to 255.
                image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype("uint8"))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError("bad_input", f'"{path}" cannot be read as an image ({error}); move it out') from None
