"""An image before it is fitted to a model's input, so that any part of it can be classified."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import TYPE_CHECKING

from opl.protocol.schema import Box, Region
from opl.trainers.core.model import Array

if TYPE_CHECKING:
    from PIL import Image


@dataclass(frozen=True)
class Frame:
    """A whole, upright image."""

    key: int  # equals the key of a sample with the same content
    pixels: Array  # uint8 (height, width, channels), possibly reduced
    size: tuple[int, int]  # the original height and width

    @classmethod
    def from_pixels(cls, key: int, pixels: Array) -> "Frame":
        return cls(key, pixels, pixels.shape[:2])

    def convert_to_box(self, region: Region) -> Box:
        """Return `region` in the pixels of the original image."""
        return convert_region_to_box(region, self.size)

    @cached_property
    def image(self) -> "Image.Image":
        from opl.trainers.data.image_transforms import convert_to_image

        return convert_to_image(self.pixels)


def convert_region_to_box(region: Region, size: tuple[int, int]) -> Box:
    """Return `region` in the pixels of an image of `size`, which is its height and width."""
    height, width = size
    left, top, right, bottom = region
    x, y = int(left * width), int(top * height)
    return Box(x=x, y=y, width=ceil(right * width) - x, height=ceil(bottom * height) - y)
