"""Finds what moves in a fixed camera's frames, by comparing small grey copies with a background."""

import numpy as np

from opl.protocol.schema import Region
from opl.trainers.core.model import Array

MOTION_WIDTH_PIXELS = 256
MAX_MOTION_REGIONS = 32

_MIN_CONTRAST = 0.21  # of the scene's mean brightness; shadows mostly stay below it
_MIN_DIFFERENCE = 10.0  # in grey levels, of 255
_NOISE_FACTOR = 5.0  # times a pixel's mean change between frames, while it is background
_NOISE_SECONDS = 20.0
_BACKGROUND_LEVELS_PER_SECOND = 4.0  # the background follows each pixel's median at this speed
_MAX_STILL_SECONDS = 4.0  # a difference that has not changed for so long becomes background
_MIN_AREA_PIXELS = 24
_MIN_CHANGING_FRACTION = 0.04  # of a region's pixels; otherwise it is at rest
_MAX_FOREGROUND_FRACTION = 0.7  # more than this is a change of the light or of the view
_MAX_RUN_COUNT = 4000  # bounds the time for a frame full of snow or rain
_MAX_STEP_SECONDS = 2.0
_VALLEY_FRACTION = 0.7  # of the lower of two objects' heights, at which they are separated
_TRIM_FRACTION = 0.2  # of the fullest column; emptier ones at the sides are shadows or noise


class MotionDetector:
    """`region` limits where motion counts. A higher `sensitivity` admits fainter and smaller."""

    def __init__(self, region: Region | None = None, sensitivity: float = 1.0) -> None:
        self._region = region or (0, 0, 1, 1)
        self._sensitivity = sensitivity
        self._previous: Array = np.zeros((0, 0), np.float32)
        self._time = 0.0

    def find_motion(self, grey_pixels: Array, time: float) -> list[Region]:
        """Return the regions that move in the frame at `time`, the largest first."""
        pixels = grey_pixels.astype(np.float32)
        if pixels.shape != self._previous.shape:
            self._reset_background(pixels, time)
            return []
        step_seconds, self._time = min(time - self._time, _MAX_STEP_SECONDS), time
        # Automatic exposure and clouds scale the whole picture.
        pixels *= np.median((self._background[::8, ::8] + 1) / (pixels[::8, ::8] + 1))
        offsets = pixels - self._background
        changes = np.abs(pixels - self._previous)
        self._previous = pixels
        min_difference = max(_MIN_CONTRAST * float(pixels[::8, ::8].mean()), _MIN_DIFFERENCE)
        thresholds = np.maximum(_NOISE_FACTOR * self._noise, min_difference) / self._sensitivity
        is_foreground = np.abs(offsets) > thresholds
        is_changing = changes > thresholds
        if np.count_nonzero(is_foreground) > _MAX_FOREGROUND_FRACTION * pixels.size:
            self._reset_background(grey_pixels.astype(np.float32), time)
            return [self._region]

        max_step = _BACKGROUND_LEVELS_PER_SECOND * step_seconds
        self._background += offsets.clip(-max_step, max_step)
        self._noise += (np.minimum(changes, thresholds) - self._noise) * (
            step_seconds / _NOISE_SECONDS
        )
        self._still_seconds += step_seconds
        self._still_seconds *= is_foreground & ~is_changing
        np.copyto(self._background, pixels, where=self._still_seconds > _MAX_STILL_SECONDS)
        self._follow_exposure(grey_pixels, step_seconds)

        is_foreground &= self._is_watched
        min_area = _MIN_AREA_PIXELS / self._sensitivity
        if np.count_nonzero(is_foreground) < min_area or not is_changing.any():
            return []
        return _find_regions(is_foreground, is_changing, min_area)

    def _reset_background(self, pixels: Array, time: float) -> None:
        self._previous, self._background, self._time = pixels, pixels.copy(), time
        self._noise = np.zeros_like(pixels)
        self._still_seconds = np.zeros_like(pixels)
        height, width = pixels.shape
        left, top, right, bottom = self._region
        self._is_watched = np.zeros(pixels.shape, bool)
        self._is_watched[
            int(top * height) : int(np.ceil(bottom * height)),
            int(left * width) : int(np.ceil(right * width)),
        ] = True

    def _follow_exposure(self, grey_pixels: Array, step_seconds: float) -> None:
        """Move the background towards the frame's own brightness, or dusk would amplify noise."""
        ratio = (grey_pixels[::8, ::8].mean() + 1) / (self._previous[::8, ::8].mean() + 1)
        factor = np.float32(ratio ** (step_seconds / _MAX_STEP_SECONDS))
        self._background *= factor
        self._previous *= factor


def _find_regions(is_foreground: Array, is_changing: Array, min_area: float) -> list[Region]:
    height, width = is_foreground.shape
    mask = _clean_mask(is_foreground)
    boxes = []
    for top, left, component in _find_components(mask, min_area):
        for start, stop in _split_columns(component.sum(axis=0)):
            part = component[:, start:stop]
            rows = np.flatnonzero(part.any(axis=1))
            area = np.count_nonzero(part)
            changing = is_changing[top : top + len(part), left + start : left + stop] & part
            if area >= min_area and np.count_nonzero(changing) >= _MIN_CHANGING_FRACTION * area:
                boxes.append((area, left + start, top + rows[0], left + stop, top + rows[-1] + 1))
    return [
        (left / width, float(top / height), right / width, float(bottom / height))
        for _, left, top, right, bottom in sorted(boxes, reverse=True)[:MAX_MOTION_REGIONS]
    ]


def _clean_mask(mask: Array) -> Array:
    """Remove isolated pixels, and fill short vertical gaps, as where clothes match the ground."""
    padded = np.pad(mask, 1).astype(np.uint8)
    row_sums = padded[:-2] + padded[1:-1] + padded[2:]
    mask = mask & (row_sums[:, :-2] + row_sums[:, 1:-1] + row_sums[:, 2:] >= 4)
    padded = np.pad(mask, ((3, 3), (0, 0)))
    is_set_above = padded[:-6] | padded[1:-5] | padded[2:-4]
    is_set_below = padded[4:-2] | padded[5:-1] | padded[6:]
    cleaned: Array = mask | (is_set_above & is_set_below)
    return cleaned


def _find_components(mask: Array, min_area: float) -> list[tuple[int, int, Array]]:
    """Return the top, the left and the pixels of each connected part of `mask`."""
    stride = mask.shape[1] + 2
    edges = np.flatnonzero(np.diff(np.pad(mask, ((0, 0), (1, 1))).ravel()))
    starts, stops = edges[::2], edges[1::2]  # of each horizontal run, as row * stride + column
    if len(starts) > _MAX_RUN_COUNT:
        return [(0, 0, mask)]
    parents = list(range(len(starts)))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    first_above = np.searchsorted(stops, starts - stride).tolist()
    stop_above = np.searchsorted(starts, stops - stride, "right").tolist()
    for index, neighbours in enumerate(map(range, first_above, stop_above)):
        for neighbour in neighbours:
            parents[find_root(neighbour)] = find_root(index)
    roots = np.array([find_root(index) for index in range(len(parents))], int)
    components = []
    for root in np.flatnonzero(np.bincount(roots, stops - starts) >= min_area):
        rows, lefts = np.divmod(starts[roots == root], stride)
        rights = stops[roots == root] - rows * stride
        top, left = int(rows.min()), int(lefts.min())
        component = np.zeros((rows.max() + 1 - top, rights.max() - left), bool)
        for row, start, stop in zip(rows - top, lefts - left, rights - left, strict=True):
            component[row, start:stop] = True
        components.append((top, left, component))
    return components


def _split_columns(heights: Array, offset: int = 0) -> list[tuple[int, int]]:
    """Return the column ranges of objects that stand side by side, from each column's height."""
    lower_peaks = np.minimum(
        np.maximum.accumulate(heights), np.maximum.accumulate(heights[::-1])[::-1]
    )
    depths = np.where(2 * lower_peaks >= heights.max(), heights / lower_peaks.clip(1), 1)
    valley = int(depths.argmin())
    if depths[valley] < _VALLEY_FRACTION and lower_peaks[valley]:
        return [
            *_split_columns(heights[:valley], offset),
            *_split_columns(heights[valley:], offset + valley),
        ]
    columns = np.flatnonzero(heights >= _TRIM_FRACTION * heights.max())
    return [(offset + int(columns[0]), offset + int(columns[-1]) + 1)]
