"""The `SampleFormat` of images. Of an animation or a file of several pages, the first is read."""

import io
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from math import isqrt
from typing import Any

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from opl.hwprobe.cgroups import read_total_memory_bytes
from opl.protocol.errors import InvalidInputError, OplError
from opl.protocol.limits import MEBIBYTE
from opl.protocol.schema import DataSchema, PixelRange
from opl.trainers.core.model import Array, Recipe
from opl.trainers.data.frames import Frame
from opl.trainers.data.hashing import hash_to_int64
from opl.trainers.data.image_transforms import fit_image, remove_transparency
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.limits import MAX_PIXELS
from opl.trainers.data.media_types import (
    HEIC_PATTERN,
    MissingResourceError,
    validate_decoder_installed,
)
from opl.trainers.data.pixel_values import (
    convert_to_uint8,
    get_nominal_range,
    select_pixel_values,
    stretch_to_uint8,
)
from opl.trainers.data.split import THUMBNAIL_SIZE, compute_image_fingerprint
from opl.trainers.data.transforms import DecodeTarget, quantise_image_shape

_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "TIFF", "AVIF")
_BITS_PER_SAMPLE_TAG = 0x0102
_PHOTOMETRIC_TAG = 0x0106
_PLANAR_CONFIGURATION_TAG = 0x011C
_EXIF_ORIENTATION_TAG = 0x0112
_TRANSPOSES_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_MIN_SIDEWAYS_ORIENTATION = 5  # this and higher ones swap height and width
_RGB48_RAW_MODE_PATTERN = re.compile(r"RGB[AX]?;16[BLN]")

# Each of a node's two workers may decode an image at the same time.
_DECODE_MEMORY_DIVISOR = 4
# The daemon, its workers and the models leave only an eighth of a smaller board's memory.
_MAX_SMALL_BOARD_BYTES = 640 * MEBIBYTE
# The peak memory of a decoder for each pixel, including Pillow's image.
_DECODER_BYTES_PER_PIXEL = {"WEBP": 17, "AVIF": 14, "HEIF": 10, "TIFF": 8}
_HIGH_DEPTH_BYTES_PER_PIXEL = 24
_MAX_COPIED_PIXELS = 4_000_000  # a larger image is reduced in strips instead of being copied
_STRIP_PIXELS = 1 << 20
_MIN_REDUCED_SIDE_PIXELS = 1024
_FRAME_RESOLUTION_FACTOR = 2  # times the size of the model's input, because a crop is enlarged


def inspect_sample(content: bytes, options: DataOptions) -> tuple[DataSchema, int | None]:
    with _translate_errors(content):
        source = _ImageSource(content, 4 * THUMBNAIL_SIZE)
        image = source.render_image(stretch_to_uint8)
    grey_image = image if image.mode == "L" else image.convert("L")
    thumbnail = grey_image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BOX)
    shape = quantise_image_shape(*source.upright_size, len(image.getbands()))
    nominal_range = None if source.values is None else get_nominal_range(source.values.dtype)
    return _get_schema(shape, nominal_range), compute_image_fingerprint(np.asarray(thumbnail))


def decode_sample(content: bytes, target: DecodeTarget) -> Array:
    target.validate_kind("image")
    recipe = target.recipe
    if target.keeps_frame:
        return decode_frame(content, recipe).pixels
    with _translate_errors(content):
        source = _ImageSource(content, max(recipe.shape[:2]))
        if target.keeps_pixel_values:
            return select_pixel_values(source.values, recipe.shape)
        image = source.render_image(partial(convert_to_uint8, pixel_range=recipe.pixel_range))
    return fit_image(image, recipe)


def decode_frame(content: bytes, recipe: Recipe) -> Frame:
    with _translate_errors(content):
        source = _ImageSource(content, _FRAME_RESOLUTION_FACTOR * max(recipe.shape[:2]))
        image = source.render_image(partial(convert_to_uint8, pixel_range=recipe.pixel_range))
    return Frame(hash_to_int64(content), np.atleast_3d(np.asarray(image)), source.upright_size)


@lru_cache(maxsize=64)
def _get_schema(shape: tuple[int, ...], nominal_range: PixelRange | None) -> DataSchema:
    return DataSchema(kind="image", shape=shape, pixel_range=nominal_range)


@contextmanager
def _translate_errors(content: bytes) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except OplError:
        raise
    except Image.DecompressionBombError as error:
        raise InvalidInputError(
            f"image has more than {MAX_PIXELS // 1_000_000} million pixels"
        ) from error
    except UnidentifiedImageError as error:
        raise InvalidInputError(
            f"content of {len(content)} bytes is not a JPEG, PNG, WebP, BMP, GIF, TIFF, AVIF or"
            " HEIC image with a supported pixel format"
        ) from error
    except Exception as error:  # Pillow's decoders raise many types for damaged files
        raise InvalidInputError(f"image is damaged: {str(error).strip()}") from error


class _ImageSource:
    """A decoded image file, which keeps at least `min_side_pixels` if it is reduced."""

    def __init__(self, content: bytes, min_side_pixels: int) -> None:
        self._min_side_pixels = min_side_pixels
        self._image = image = _open_image(content)
        width, height = image.size
        if width * height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if image.format in ("JPEG", "MPO"):
            image.draft(None, (min_side_pixels, min_side_pixels))  # saves most of the work
        is_rgb48 = _is_rgb48(image)
        has_high_depth = is_rgb48 or image.mode.startswith(("I", "F"))
        _validate_memory(image, width * height, has_high_depth, len(content))
        image.load()
        self._orientation = _read_orientation(image)
        if image.format == "TIFF":  # loading has applied the orientation
            width, height = image.size
        is_sideways = self._orientation >= _MIN_SIDEWAYS_ORIENTATION
        self.upright_size = (width, height) if is_sideways else (height, width)
        self.values: Array | None = None  # the pixels, if they have more than 8 bits
        if is_rgb48:
            self.values = _read_rgb48_values(content, image)
        elif has_high_depth:
            self.values = np.asarray(image)
            if image.mode.startswith("I;16") and _get_tiff_tag(image, _PHOTOMETRIC_TAG) == 0:
                self.values = ~self.values  # white is zero, which Pillow applies only to 8 bits

    def render_image(self, convert_values: Callable[[Array], Array]) -> Image.Image:
        """Return the upright image in mode L or RGB. `convert_values` maps `values` to uint8."""
        image: Image.Image = self._image
        if self.values is not None:
            image = Image.fromarray(convert_values(self.values))
            if self._image.mode == "RGBA":
                image.putalpha(self._image.getchannel("A"))
        transpose = _TRANSPOSES_BY_ORIENTATION.get(self._orientation)
        needs_copy = transpose is not None or image.mode not in ("L", "RGB")
        if image.width * image.height > _MAX_COPIED_PIXELS and (
            needs_copy or image.has_transparency_data
        ):
            image = _reduce_in_strips(image, max(self._min_side_pixels, _MIN_REDUCED_SIDE_PIXELS))
        image = remove_transparency(image)
        return image if transpose is None else image.transpose(transpose)


def _open_image(content: bytes) -> ImageFile.ImageFile:
    if not HEIC_PATTERN.match(content):
        return Image.open(io.BytesIO(content), formats=_PILLOW_FORMATS)
    validate_decoder_installed(content)
    from pillow_heif import HeifImageFile

    return HeifImageFile(io.BytesIO(content))  # type: ignore[no-untyped-call]


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1 if it cannot be read. The pixels are valid regardless."""
    try:
        orientation = image.getexif().get(_EXIF_ORIENTATION_TAG) if "exif" in image.info else 1
    except Exception:  # Pillow's parser raises many types for damaged metadata
        return 1
    return next((known for known in _TRANSPOSES_BY_ORIENTATION if known == orientation), 1)


def _get_tiff_tag(image: Image.Image, tag: int) -> Any:
    """Return the value of `tag`, or None if `image` lacks it or is not a TIFF."""
    return getattr(image, "tag_v2", {}).get(tag)


def _is_rgb48(image: ImageFile.ImageFile) -> bool:
    """Return whether `image`, which is not loaded yet, has 16 bits for each colour."""
    is_planar = len(image.getbands()) > 1 and _get_tiff_tag(image, _PLANAR_CONFIGURATION_TAG) == 2
    if is_planar and np.max(_get_tiff_tag(image, _BITS_PER_SAMPLE_TAG) or 8) > 8:
        raise InvalidInputError(  # Pillow would return wrong pixels
            "a 16-bit TIFF with a plane for each colour is not supported; save it interleaved"
        )
    return any(_RGB48_RAW_MODE_PATTERN.search(str(tile.args)) for tile in image.tile[:1])


def _read_rgb48_values(content: bytes, high_byte_image: Image.Image) -> Array:
    """Return uint16 (height, width, 3).

    Pillow keeps only the high bytes, so the low ones are decoded with the byte order reversed.
    """

    def reverse_byte_order(raw_mode: str) -> str:
        return raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")  # N is little-endian

    image = _open_image(content)
    for index, tile in enumerate(image.tile):
        if isinstance(tile.args, tuple):
            image.tile[index] = tile._replace(
                args=(reverse_byte_order(tile.args[0]), *tile.args[1:])
            )
        else:
            image.tile[index] = tile._replace(args=reverse_byte_order(str(tile.args)))
    values = np.asarray(high_byte_image)[..., :3].astype(np.uint16)
    values <<= 8
    values |= np.asarray(image)[..., :3]
    return values


def _validate_memory(
    image: Image.Image, full_pixel_count: int, has_high_depth: bool, content_bytes: int
) -> None:
    """Refuse an image whose decoding could get a process killed, from its header alone."""
    bytes_per_pixel = _DECODER_BYTES_PER_PIXEL.get(str(image.format), 4)
    if has_high_depth:
        bytes_per_pixel = _HIGH_DEPTH_BYTES_PER_PIXEL
    elif image.mode in ("1", "L", "P") and image.format in ("PNG", "BMP", "TIFF"):
        bytes_per_pixel //= 4
    required_bytes = image.width * image.height * bytes_per_pixel + content_bytes
    if image.info.get("progressive"):  # libjpeg holds every coefficient, at the full size
        required_bytes += 2 * len(image.getbands()) * full_pixel_count
    total_bytes = read_total_memory_bytes()
    limit_bytes = total_bytes // _DECODE_MEMORY_DIVISOR
    if total_bytes <= _MAX_SMALL_BOARD_BYTES:
        limit_bytes //= 2
    if required_bytes > limit_bytes:
        raise MissingResourceError(
            f"a {image.format} image of {full_pixel_count / 1e6:.0f} million pixels needs"
            f" {required_bytes // MEBIBYTE} MiB to decode, over this machine's limit of"
            f" {limit_bytes // MEBIBYTE} MiB; reduce its size, or save it as a baseline JPEG"
        )


def _reduce_in_strips(image: Image.Image, min_side_pixels: int) -> Image.Image:
    """Return `image` without transparency, reduced by a whole factor to about `min_side_pixels`."""
    # The second term bounds the copy of a very narrow image.
    factor = max(
        min(image.size) // min_side_pixels,
        isqrt(image.width * image.height // _MAX_COPIED_PIXELS),
    )
    strip_height = max(_STRIP_PIXELS // image.width // factor, 1) * factor
    reduced_size = (-(-image.width // factor), -(-image.height // factor))
    reduced = Image.new(remove_transparency(image.crop((0, 0, 1, 1))).mode, reduced_size)
    for top in range(0, image.height, strip_height):
        strip = image.crop((0, top, image.width, min(top + strip_height, image.height)))
        reduced.paste(remove_transparency(strip).reduce(factor), (0, top // factor))
    return reduced
