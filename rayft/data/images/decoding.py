"""Turns an image file into what a person sees in it: upright, in RGB, and on white where it is transparent."""

from __future__ import annotations

import base64
import io
import math

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from rayft.data.rows import BadRow
from rayft.errors import first_line

# Decoded, this is a third of a gigabyte.
MOST_PIXELS = 80_000_000
TOO_LARGE = "image too large"
# Pillow has further formats, for some of which it starts other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
THUMBNAIL_BEGINNING = "data:image/jpeg;base64,"
_THUMBNAIL_SIZE = (160, 160)


def decode(content: bytes, name: str) -> Image.Image:
    """Of an animation, the first frame."""
    too_large = BadRow(TOO_LARGE, f"{name} has more than {MOST_PIXELS:,} pixels; scale it down")
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MOST_PIXELS:
            raise too_large
        return as_rgb(ImageOps.exif_transpose(image))
    except BadRow:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise BadRow("broken image", f"{name} is no JPEG, PNG, WebP, GIF, BMP or TIFF") from None
    except Exception as error:  # Each of Pillow's decoders has errors of its own for a damaged file.
        raise BadRow("broken image", f"{name}: {first_line(error)}") from None


def as_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F"):
        raise ValueError("its values have 32 bits, and no fixed range; save it with 8")
    if image.mode.startswith("I;16"):
        # Pillow would clip these at 255, which leaves a white image.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def fitted_size(size: tuple[int, int], max_pixels: int | None) -> tuple[int, int]:
    """Each side times sqrt(max_pixels / pixels), rounded down."""
    width, height = size
    if not max_pixels or width * height <= max_pixels:
        return size
    factor = math.sqrt(max_pixels / (width * height))
    # A side that stays at one pixel leaves less for the other.
    return min(max(1, int(width * factor)), max_pixels), min(max(1, int(height * factor)), max_pixels)


def as_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    as_rgb(ImageOps.exif_transpose(image)).save(file, "PNG", compress_level=1)
    return file.getvalue()


def thumbnail_url(image: Image.Image) -> str:
    small = image.copy()
    small.thumbnail(_THUMBNAIL_SIZE)
    file = io.BytesIO()
    small.save(file, "JPEG")
    return THUMBNAIL_BEGINNING + base64.b64encode(file.getvalue()).decode()
