"""Image transforms that need Pillow. They are separate so that other data never imports it."""

import numpy as np
from PIL import Image

from opl.protocol.schema import Region
from opl.trainers.core.model import Array, Recipe


def convert_to_image(pixels: Array) -> Image.Image:
    """Convert uint8 `pixels` (height, width, 1 to 4 channels) to an image in mode L or RGB."""
    return remove_transparency(Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels))


def remove_transparency(image: Image.Image) -> Image.Image:
    """Return `image` in mode L or RGB, composited on white if it has transparency."""
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        foreground = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(foreground, mask=foreground)
    return image if image.mode == mode else image.convert(mode)


def fit_image(image: Image.Image, recipe: Recipe) -> Array:
    """Resize all of `image`, or its largest centred part with the aspect ratio of `recipe`."""
    if recipe.framing == "whole":
        return resize_region(image, recipe.shape)
    height, width, _ = recipe.shape
    scale = min(image.width / width, image.height / height)
    left = max(image.width - width * scale, 0) / 2
    top = max(image.height - height * scale, 0) / 2
    return _resize_box(image, recipe.shape, (left, top, image.width - left, image.height - top))


def resize_region(
    image: Image.Image, shape: tuple[int, ...], region: Region | None = None
) -> Array:
    """Resize `region`, or else all of `image`, to an array of `shape`."""
    left, top, right, bottom = region or (0, 0, 1, 1)
    width, height = image.size
    return _resize_box(image, shape, (left * width, top * height, right * width, bottom * height))


def _resize_box(
    image: Image.Image, shape: tuple[int, ...], box: tuple[float, float, float, float]
) -> Array:
    height, width, channel_count = shape
    if image.size != (width, height) or box != (0, 0, width, height):
        image = image.resize((width, height), Image.Resampling.BICUBIC, box, reducing_gap=2)
    mode = "L" if channel_count == 1 else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode)).reshape(shape)
