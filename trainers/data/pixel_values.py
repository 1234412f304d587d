"""Mapping pixel values of more than 8 bits to the 256 levels that a model takes.

A thermal or 10-bit camera uses a small part of its data type's range. One range for the whole data
set keeps both the contrast within an image and the absolute level, such as a temperature.
"""

import numpy as np

from opl.protocol.schema import PixelRange
from opl.trainers.core.model import Array

UINT16_RANGE = (0.0, 65535.0)

_UINT8_RANGE = (0.0, 255.0)
_RANGE_PERCENTILES = (0.1, 99.9)  # these exclude defective pixels
_MIN_USED_FRACTION = 0.25  # of the nominal range; data that uses less gets a measured range
# Values outside the range, which another node's labels may have, are compressed logarithmically
# into this many levels at each end.
_TAIL_LEVELS = 32
_LEVELS_PER_LOG_UNIT = 4.5
_CHUNK_VALUES = 1 << 18


def get_nominal_range(dtype: np.dtype[np.generic]) -> PixelRange | None:
    """Return the range of `dtype` for a model with no `pixel_range`, or None if it has 8 bits."""
    if dtype.itemsize == 1:
        return None
    return UINT16_RANGE if dtype.kind == "u" and dtype.itemsize == 2 else _UINT8_RANGE


def select_pixel_values(values: Array | None, shape: tuple[int, ...]) -> Array:
    """Return evenly spaced `values` as float32 of `shape`. An 8-bit image gives only NaN."""
    if values is None or get_nominal_range(values.dtype) is None:
        return np.full(shape, np.nan, np.float32)
    indices = np.linspace(0, values.size - 1, np.prod(shape)).astype(np.int64)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(values.flat[indices], np.float32).reshape(shape)


def estimate_pixel_range(values: Array, nominal_range: PixelRange) -> PixelRange | None:
    """Return the range of `values`, or None if `nominal_range` suits them.

    It is quantised, so that similar data gives an equal range and no single value is revealed.
    """
    # Sensors write 0 or 65535 for a pixel that has no measurement.
    values = values[np.isfinite(values) & ~np.isin(values, UINT16_RANGE)]
    if not values.size:
        return None
    low, high = np.percentile(values.astype(np.float64), _RANGE_PERCENTILES).tolist()
    nominal_high = 1.0 if nominal_range == _UINT8_RANGE and high <= 1 else nominal_range[1]
    if low >= 0 and high <= nominal_high and high - low >= _MIN_USED_FRACTION * nominal_high:
        return None
    step = 2.0 ** np.ceil(np.log2(high - low or 1)) / 4
    return float(np.floor(low / step) * step), float((np.floor(high / step) + 1) * step)


def exclude_tails(black_value: float, white_value: float) -> PixelRange:
    """Return the `pixel_range` whose linear part, extended, maps these values to 0 and 255."""
    margin = (white_value - black_value) * _TAIL_LEVELS / 255
    return black_value + margin, white_value - margin


def convert_to_uint8(values: Array, pixel_range: PixelRange | None) -> Array:
    """Map `values` to uint8 by `pixel_range`, or else by their nominal range.

    Without a `pixel_range`, floats range over 0 to 1 or 0 to 255, or else over their own range.
    """
    nominal_range = get_nominal_range(values.dtype)
    if values.dtype == np.uint8:
        return values
    if pixel_range and nominal_range:
        return _compress_range(values, pixel_range)
    if nominal_range == UINT16_RANGE:
        return (values >> 8).astype(np.uint8)
    max_value = values.max()
    if not 0 <= values.min() <= max_value <= 255:
        return stretch_to_uint8(values)
    is_fraction = values.dtype.kind in "bf" and max_value <= 1
    levels: Array = np.rint(values * 255.0 if is_fraction else values)
    return levels.astype(np.uint8)


def stretch_to_uint8(values: Array) -> Array:
    """Map `values` to uint8 by their own range, unless they have 8 bits."""
    if values.dtype == np.uint8:
        return values
    is_finite = np.isfinite(values)
    finite_values = values if is_finite.all() else values[is_finite]
    if not finite_values.size:
        return np.zeros(values.shape, np.uint8)
    return _compress_range(values, (float(finite_values.min()), float(finite_values.max())))


def _compress_range(values: Array, pixel_range: PixelRange) -> Array:
    """Map `pixel_range` linearly to the middle levels, other values to the tails, and NaN to 0."""
    low, high = pixel_range
    linear_levels = 255 - 2 * _TAIL_LEVELS
    flat_values = values.reshape(-1)
    pixels = np.empty(values.size, np.uint8)
    for start in range(0, values.size, _CHUNK_VALUES):
        chunk = slice(start, start + _CHUNK_VALUES)
        with np.errstate(over="ignore", invalid="ignore"):
            levels = (flat_values[chunk].astype(np.float64) - low) / (high - low or 1)
            levels *= linear_levels
            clipped = levels.clip(0, linear_levels)
            excess = (levels - clipped) / _LEVELS_PER_LOG_UNIT
            tail = np.copysign(np.log1p(np.abs(excess)), excess) * _LEVELS_PER_LOG_UNIT
        pixels[chunk] = np.rint(np.nan_to_num(_TAIL_LEVELS + clipped + tail).clip(0, 255))
    return pixels.reshape(values.shape)
