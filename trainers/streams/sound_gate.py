"""Finds the part of a window of sound that stands out from the noise floor in any octave."""

from collections import deque

import numpy as np

from opl.trainers.core.model import Array
from opl.trainers.streams.inputs import SoundInput

_FRAME_SECONDS = 0.05
_BAND_EDGES_HZ = (80, *(250 * 2**octave for octave in range(1, 10)))
_MARGIN_DB = 10.0  # steady noise exceeds its median by up to about half of this
_MIN_FLOOR_DB = -80.0  # of full scale, in one band
_INITIAL_FLOOR_DB = -60.0
_FLOOR_WINDOW_COUNT = 30


class SoundGate:
    """The floor is the lowest median level of recent windows, so a steady noise closes the gate."""

    def __init__(self, sensitivity: float = 1.0) -> None:
        self._margin_db = _MARGIN_DB / sensitivity
        self._median_levels: deque[Array] = deque(maxlen=_FLOOR_WINDOW_COUNT)

    def find_sound(self, window: SoundInput, holds_floor: bool) -> tuple[float, float] | None:
        """Return the start and the end of the sound in `window`, or None if it is quiet.

        With `holds_floor`, the floor does not rise, so that a long sound remains one event.
        """
        frame_length = round(_FRAME_SECONDS * window.sample_rate)
        frame_count = len(window.waveform) // frame_length
        if not frame_count:
            return None
        frames = window.waveform[-frame_count * frame_length :].reshape(frame_count, -1)
        levels = _compute_band_levels(frames, window.sample_rate)
        medians = np.median(levels, axis=0).clip(_MIN_FLOOR_DB)
        if not self._median_levels or self._median_levels[0].shape != medians.shape:
            # A recording may start with a sound.
            self._median_levels.clear()
            self._median_levels.append(np.minimum(medians, _INITIAL_FLOOR_DB))
        floor = np.minimum(np.min(self._median_levels, axis=0), medians)
        self._median_levels.append(floor if holds_floor else medians)
        indices = np.flatnonzero((levels > floor + self._margin_db).any(axis=1))
        if not len(indices):
            return None
        frame_seconds = frame_length / window.sample_rate
        start_time = window.time - frame_count * frame_seconds
        return (
            start_time + int(indices[0]) * frame_seconds,
            start_time + (int(indices[-1]) + 1) * frame_seconds,
        )


def _compute_band_levels(frames: Array, sample_rate: int) -> Array:
    """Return (frames, bands), in decibels of full scale."""
    frame_length = frames.shape[1]
    taper = np.hanning(frame_length).astype(np.float32)
    spectrum = np.fft.rfft(frames * taper, norm="forward")
    edges = [
        edge * frame_length // sample_rate for edge in _BAND_EDGES_HZ if edge < sample_rate / 3
    ]
    power = np.add.reduceat(spectrum.real**2 + spectrum.imag**2, edges, axis=1)
    levels: Array = 10 * np.log10(2 * power / np.mean(taper**2) + 1e-12)
    return levels
