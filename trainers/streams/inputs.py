"""The inputs of a stream. Each is converted or encoded only if something asks for that."""

import io
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from opl.trainers.core.model import Array, Recipe
from opl.trainers.data import sound
from opl.trainers.data.frames import Frame
from opl.trainers.data.inputs import decode_frame, decode_input
from opl.trainers.data.transforms import DecodeTarget, convert_array

DEFAULT_FRAME_RATE = 5.0

# A longer window would more often hold two sounds.
_MAX_WINDOW_SECONDS = 2.56
_MAX_HOP_SECONDS = 1.0
_JPEG_QUALITY = 85
_MAX_STEP_SECONDS = 60.0  # a larger or negative step between timestamps is a discontinuity
_DEFAULT_STEP_SECONDS = 0.04

_frame_keys = itertools.count()


@dataclass
class StreamInput(ABC):
    time: float  # in seconds, on a clock of the stream that never goes back

    @property
    @abstractmethod
    def size_bytes(self) -> int:
        """The memory that this input holds."""

    @abstractmethod
    def encode_sample(self) -> tuple[bytes, str]:
        """Return the content and the extension of a sample file that holds this input."""

    @abstractmethod
    def convert_input(self, target: DecodeTarget) -> Array | Frame:
        """Return the model's input, or a `Frame` if `target` keeps frames."""


@dataclass
class PictureInput(StreamInput):
    """A frame of a video, of `size` (height, width)."""

    size: tuple[int, int]

    @abstractmethod
    def render_pixels(self, width: int, *, is_grey: bool = False) -> Array:
        """Return the upright picture at `width`, as uint8 (height, width) or (height, width, 3)."""

    def encode_sample(self) -> tuple[bytes, str]:
        from PIL import Image

        stream = io.BytesIO()
        image = Image.fromarray(self.render_pixels(self.size[1]))
        image.save(stream, "JPEG", quality=_JPEG_QUALITY)
        return stream.getvalue(), "jpg"

    def convert_input(self, target: DecodeTarget) -> Array | Frame:
        target.validate_kind("image")
        # A sample file is reduced no further than this either, since a crop is enlarged.
        scale = min(1, 3 * max(target.recipe.shape[:2]) / min(self.size))
        pixels = self.render_pixels(round(scale * self.size[1]))
        if target.keeps_frame:
            return Frame(next(_frame_keys), pixels, self.size)
        return convert_array(pixels, target)


@dataclass
class SoundInput(StreamInput):
    """The mono float32 `waveform` that ends at `time`."""

    waveform: Array
    sample_rate: int

    @property
    def size_bytes(self) -> int:
        return self.waveform.nbytes

    def encode_sample(self) -> tuple[bytes, str]:
        import soundfile

        stream = io.BytesIO()
        soundfile.write(stream, self.waveform.clip(-1, 1), self.sample_rate, format="WAV")
        return stream.getvalue(), "wav"

    def convert_input(self, target: DecodeTarget) -> Array:
        target.validate_kind("audio")
        return sound.convert_waveform([self.waveform], self.sample_rate, target.recipe)


@dataclass
class ReadingsInput(StreamInput):
    """A row (columns,) or a window (steps, columns) of sensor readings."""

    values: Array

    @property
    def size_bytes(self) -> int:
        return self.values.nbytes

    def encode_sample(self) -> tuple[bytes, str]:
        stream = io.BytesIO()
        np.save(stream, self.values)
        return stream.getvalue(), "npy"

    def convert_input(self, target: DecodeTarget) -> Array:
        if target.recipe.kind != "rows":
            target.validate_kind("series")
        return target.fill_missing_values(convert_array(self.values, target))


@dataclass
class FileInput(StreamInput):
    """A sample file that another program has already selected, so that no gate applies."""

    content: bytes
    suffix: str

    @property
    def size_bytes(self) -> int:
        return len(self.content)

    def encode_sample(self) -> tuple[bytes, str]:
        return self.content, self.suffix

    def convert_input(self, target: DecodeTarget) -> Array | Frame:
        if target.keeps_frame:
            return decode_frame(self.content, self.suffix, target.recipe)
        return decode_input(
            self.content, self.suffix, target.recipe, target.tokenizer, target.default_columns
        )


class TimestampClock:
    """Turns a container's timestamps into a time from `start_time` that never goes back."""

    def __init__(self, start_time: float = 0.0) -> None:
        self.time = start_time
        self._last_timestamp: float | None = None

    def advance_to(self, timestamp: float | None) -> float:
        if timestamp is None:
            self.time += _DEFAULT_STEP_SECONDS
        elif self._last_timestamp is not None:
            step = timestamp - self._last_timestamp
            self.time += step if 0 <= step <= _MAX_STEP_SECONDS else _DEFAULT_STEP_SECONDS
        self._last_timestamp = timestamp
        return self.time


class RateLimiter:
    """Selects inputs at an average interval, which need not be a multiple of theirs."""

    def __init__(self, get_interval_seconds: Callable[[], float]) -> None:
        self._get_interval_seconds = get_interval_seconds
        self._last_time = -np.inf

    def admit_time(self, time: float) -> bool:
        interval_seconds = self._get_interval_seconds()
        due_time = self._last_time + interval_seconds
        if time < due_time - interval_seconds / 10:
            return False
        self._last_time = max(due_time, time - interval_seconds / 2)
        return True


def get_window_seconds(recipe: Recipe | None) -> float:
    """Return the length of the sound that a model of `recipe` is given at a time."""
    if recipe is None or recipe.kind != "audio":
        return _MAX_WINDOW_SECONDS
    row_rate = recipe.sample_rate if recipe.front_end == "waveform" else sound.FRAMES_PER_SECOND
    return min(recipe.shape[0] / row_rate, _MAX_WINDOW_SECONDS)


def iter_sound_windows(
    blocks: Iterable[Array],
    sample_rate: int,
    get_length_seconds: Callable[[], float],
    start_time: float = 0.0,
) -> Iterator[SoundInput]:
    """Yield overlapping windows of the mono `blocks`. The first ones are shorter."""
    window = np.zeros(0, np.float32)
    pending_blocks: list[Array] = []
    pending_count = total_count = 0

    def append_hop(hop: Array, length_seconds: float) -> SoundInput:
        nonlocal window, total_count
        window = np.concatenate([window, hop])[-max(1, round(length_seconds * sample_rate)) :]
        total_count += len(hop)
        return SoundInput(start_time + total_count / sample_rate, window, sample_rate)

    for block in blocks:
        pending_blocks.append(block)
        pending_count += len(block)
        length_seconds = get_length_seconds()
        hop_length = max(1, round(min(length_seconds / 2, _MAX_HOP_SECONDS) * sample_rate))
        if pending_count >= hop_length:
            *hops, rest = np.split(
                np.concatenate(pending_blocks), range(hop_length, pending_count + 1, hop_length)
            )
            pending_blocks, pending_count = [rest], len(rest)
            for hop in hops:
                yield append_hop(hop, length_seconds)
    if pending_count:
        yield append_hop(np.concatenate(pending_blocks), get_length_seconds())
