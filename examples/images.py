"""Reads and writes pictures as float32 RGB arrays `[height, width, 3]` in [0, 1]."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import (
    BITSPERSAMPLE,
    COMPRESSION,
    MM,
    PHOTOMETRIC_INTERPRETATION,
    SAMPLEFORMAT,
)

Pixels = NDArray[np.float32]


def read_image(path: Path) -> Pixels:
    """The picture as a viewer shows it: upright, and on white where it is transparent."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(path) as stored:
                image = ImageOps.exif_transpose(stored)
                tiff_tags: Any = getattr(stored, "tag_v2", {})
    except Image.DecompressionBombError:
        most = 2 * Image.MAX_IMAGE_PIXELS
        raise ValueError(f"{path} has more than {most:,} pixels; scale it down") from None
    except (OSError, SyntaxError, ValueError) as error:  # Pillow's ways to say "damaged"
        raise ValueError(f"cannot read {path} as a picture: {error}") from error
    # Pillow would swap the bytes of these twice.
    if image.mode in ("F", "I") and tiff_tags.get(COMPRESSION, 1) != 1 and tiff_tags.prefix == MM:
        raise ValueError(f"{path} is a deep TIFF, compressed and big-endian; save it uncompressed")
    # Pillow's own conversion would clip these deep greys at 255.
    if image.mode == "F" or image.mode.startswith("I"):
        grey = _deep_grey(image, tiff_tags)
        return np.repeat(grey[..., None], 3, axis=2)
    if not image.has_transparency_data:
        return np.asarray(image.convert("RGB"), np.float32) / np.float32(255)
    rgba = np.asarray(image.convert("RGBA"), np.float32) / np.float32(255)
    colour, alpha = rgba[..., :3], rgba[..., 3:]
    return colour * alpha + (1 - alpha)


def _deep_grey(image: Image.Image, tiff_tags: Mapping[int, Any]) -> Pixels:
    """The scale ends at 1 for floats and at 65535 for integers, unless a pixel is beyond that.

    At these depths, Pillow gives a TIFF's samples as they are stored, whatever its tags say.
    """
    samples, bits = np.asarray(image), tiff_tags.get(BITSPERSAMPLE, (16,))[0]
    if bits == 32 and tiff_tags.get(SAMPLEFORMAT, (1,))[0] == 1:
        samples = samples.view(np.uint32)
    grey = np.nan_to_num(samples.astype(np.float32), posinf=0).clip(min=0)
    grey /= np.float32(max(1 if image.mode == "F" else 2 ** min(bits, 16) - 1, grey.max()))
    if tiff_tags.get(PHOTOMETRIC_INTERPRETATION) == 0:  # the lowest value is white
        grey = 1 - grey
    if "transparency" in image.info:
        grey[samples == image.info["transparency"]] = 1
    return grey


def check_writable(path: Path) -> None:
    """Raises if `write_image` plainly would, so that a script can fail before its work."""
    if Image.registered_extensions().get(path.suffix.lower()) not in Image.SAVE:
        raise ValueError(f"{path} does not end in an image format's extension, such as .png")
    if not path.parent.is_dir():
        raise ValueError(f"there is no directory {path.parent}")


def write_image(path: Path, pixels: Pixels) -> None:
    """Writes 8-bit RGB, in the format that the extension names."""
    Image.fromarray(np.rint(pixels.clip(0, 1) * 255).astype(np.uint8)).save(path)
