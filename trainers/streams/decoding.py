"""Frames and waveforms from a PyAV container. Importing this needs the `media` extra."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from time import monotonic
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import Array
from opl.trainers.data.limits import MAX_PIXELS
from opl.trainers.data.sound import validate_audio_rate
from opl.trainers.streams.inputs import PictureInput, RateLimiter

# These hold media themselves, unlike a playlist, which could name any other file or URL.
FILE_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,h264,hevc,mjpeg,gif,wav,flac,mp3,aiff,aac"
_INDEPENDENT_FRAME_CODECS = ("mjpeg", "rawvideo", "png")


class FrameScaler:
    """Keeps a scaling context for each kind of output, since creating one takes a millisecond."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reformatters = {"gray": VideoReformatter(), "rgb24": VideoReformatter()}

    def scale_frame(self, frame: av.VideoFrame, size: tuple[int, int], pixel_format: str) -> Array:
        height, width = size
        with self._lock:
            scaled_frame = self._reformatters[pixel_format].reformat(
                frame, width, height, pixel_format, interpolation="AREA", threads=1
            )
        return scaled_frame.to_ndarray()


@dataclass
class VideoInput(PictureInput):
    frame: av.VideoFrame
    turn_count: int  # of 90 degrees counterclockwise, to make the frame upright
    scaler: FrameScaler

    @property
    def size_bytes(self) -> int:
        return sum(plane.buffer_size for plane in self.frame.planes)

    def render_pixels(self, width: int, *, is_grey: bool = False) -> Array:
        height = max(1, round(width * self.size[0] / self.size[1]))
        size = (width, height) if self.turn_count % 2 else (height, width)
        pixels = self.scaler.scale_frame(self.frame, size, "gray" if is_grey else "rgb24")
        return np.ascontiguousarray(np.rot90(pixels, self.turn_count))


@contextmanager
def open_media_file(path: Path) -> Iterator[InputContainer]:
    """Yield the file's container. FFmpeg's errors in the block are raised as invalid input."""
    try:
        with av.open(f"file:{path}", "r", options={"format_whitelist": FILE_FORMATS}) as container:
            yield container
    except av.FFmpegError as error:
        raise InvalidInputError(f"it is not a video or sound file: {error.strerror}") from None


def iter_video_inputs(
    container: InputContainer,
    get_time: Callable[[float | None], float],
    limiter: RateLimiter,
    max_width: int | None = None,
    is_behind: Callable[[float], bool] = lambda _: False,
) -> Iterator[VideoInput]:
    """Yield the frames that `limiter` admits. `get_time` receives each frame's timestamp.

    `is_behind` receives the seconds that each packet took to read. If it returns true, decoding
    resumes at the next key frame.
    """
    if not container.streams.video:
        raise InvalidInputError("it has no video")
    stream = container.streams.video[0]
    context = stream.codec_context
    if context is None:
        raise InvalidInputError("its video codec is not supported")
    context.options = {"max_pixels": str(MAX_PIXELS)}
    context.thread_count = 1
    has_independent_frames = context.name in _INDEPENDENT_FRAME_CODECS
    scaler = FrameScaler()
    is_skipping = False
    read_time = monotonic()
    for packet in container.demux(stream):
        is_skipping = is_behind(monotonic() - read_time) or is_skipping
        if has_independent_frames:  # so a frame that is not admitted need not be decoded
            timestamp = None if packet.pts is None else float(packet.pts * (packet.time_base or 0))
            if packet.size and limiter.admit_time(time := get_time(timestamp)):
                # A raw frame would point into a V4L2 buffer, which closing the device unmaps.
                packet_copy = av.Packet(packet.size)
                packet_copy.update(packet)
                packet_copy.stream = stream
                for frame in _decode_packet(packet_copy):
                    yield _create_video_input(time, frame, scaler, max_width)
        elif packet.is_keyframe or not is_skipping:
            is_skipping = False
            for frame in _decode_packet(packet):
                if limiter.admit_time(time := get_time(frame.time)):
                    yield _create_video_input(time, frame, scaler, max_width)
        read_time = monotonic()


def _create_video_input(
    time: float, frame: av.VideoFrame, scaler: FrameScaler, max_width: int | None
) -> VideoInput:
    turn_count = round(frame.rotation / 90) % 4
    height, width = (frame.width, frame.height) if turn_count % 2 else (frame.height, frame.width)
    if max_width and width > max_width:
        height, width = max(1, round(height * max_width / width)), max_width
    return VideoInput(time, (height, width), frame, turn_count, scaler)


def open_waveform(container: InputContainer) -> tuple[int, Iterator[Array]]:
    """Return the sample rate and the mono float32 blocks of the container's first sound track."""
    packets = container.demux(audio=0) if container.streams.audio else ()
    frames = (frame for packet in packets for frame in _decode_packet(packet))
    first_frame = next(frames, None)
    if first_frame is None:
        raise InvalidInputError("it has no sound")
    validate_audio_rate(first_frame.sample_rate)
    resampler = av.AudioResampler("fltp", rate=first_frame.sample_rate)
    blocks = (
        np.nan_to_num(converted.to_ndarray().mean(axis=0), posinf=0, neginf=0)
        for frame in chain([first_frame], frames)
        for converted in resampler.resample(frame)
    )
    return first_frame.sample_rate, blocks


def _decode_packet(packet: "av.Packet[Any]") -> list[Any]:
    """Return the packet's frames, or none if it is damaged, as after a loss on the network."""
    with suppress(av.InvalidDataError):
        return list(packet.decode())
    return []
