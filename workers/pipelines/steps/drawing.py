"""The colours, fonts and labels of the outputs' pictures."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from pydantic import PlainValidator, ValidationInfo

# Steps of the golden angle keep neighbouring hues far apart.
PALETTE = np.array([colorsys.hsv_to_rgb(n * 0.618034 % 1, 0.85, 200) for n in range(256)]).astype("uint8")


@dataclass(frozen=True)
class Typeface:
    """With no path, Pillow's own, which has Latin letters only."""

    path: Path | None = None


@lru_cache(maxsize=64)
def font_of(typeface: Typeface, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.truetype(typeface.path, size) if typeface.path else ImageFont.load_default(size)


def _typeface(path: str | None, info: ValidationInfo) -> Typeface:
    assert info.context is not None
    typeface = Typeface(info.context.find(path) if path else None)
    if path and not typeface.path:
        info.context.notice(f'the font "{path}" was not uploaded, so pictures show Latin letters only')
    try:
        font_of(typeface, 12)
    except OSError:
        raise ValueError("the file is no font; upload a TrueType or OpenType one, or none") from None
    return typeface


Font = Annotated[Typeface, PlainValidator(_typeface)]
PLAIN = Typeface()


def colour_of(number: int) -> tuple[int, ...]:
    return tuple(PALETTE[number % len(PALETTE)].tolist())


def label(picture: Image.Image, x: float, y: float, text: str, colour: tuple[int, ...], typeface: Typeface) -> float:
    """Where the next goes."""
    draw, font = ImageDraw.Draw(picture), font_of(typeface, max(min(picture.size) // 40, 11))
    _, _, width, height = draw.textbbox((0, 0), text, font)
    x, y = max(min(x, picture.width - width - 4), 0), max(min(y, picture.height - height - 3), 0)
    draw.rectangle((x, y, x + width + 4, y + height + 3), colour)
    draw.text((x + 2, y), text, "white", font)
    return y + height + 4


def outline(picture: Image.Image, box: Sequence[float], colour: tuple[int, ...]) -> None:
    left, top, right, bottom = box
    corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
    ImageDraw.Draw(picture).line([*corners, *corners[:2]], colour, max(min(picture.size) // 240, 2), "curve")
