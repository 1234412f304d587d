"""Decoding a recording to a mono waveform, in blocks: M4A with PyAV, the rest with libsndfile."""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import BinaryIO, TypeAlias

import soundfile

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import Array
from opl.trainers.data.limits import (
    MAX_AUDIO_SECONDS,
    MAX_AUDIO_VALUES,
)
from opl.trainers.data.media_types import M4A_PATTERN, has_magic_bytes, validate_decoder_installed
from opl.trainers.data.sound import to_waveform, validate_audio_rate

_BLOCK_VALUES = 1 << 18
# A recorder that writes to a pipe declares a size of about 2 or 4 GiB.
_MIN_STREAMED_SIZE_BYTES = 0x7F00_0000
_MAX_REPAIRED_BYTES = 16 << 20
_FIRST_CHUNK_OFFSET = 12
_CHUNK_HEADER_BYTES = 8
_MAX_HEADER_CHUNKS = 64
_METADATA_CHUNK_IDS = (b"LIST", b"id3 ", b"ID3 ", b"cue ", b"JUNK", b"iXML", b"bext")
_RF64_DATA_SIZE = slice(28, 36)
_MP3_HEADER_PATTERN = re.compile(rb"\0*(\xff[\xe2\xe3\xf2\xf3\xfa\xfb]..)", re.DOTALL)  # layer III

# A sample rate in Hz, and the blocks of a waveform.
AudioStream: TypeAlias = tuple[int, Iterator[Array]]


@contextmanager
def open_audio(content: bytes) -> Iterator[AudioStream]:
    """Yield the sample rate and the mono float32 blocks of the file `content`."""
    if not has_magic_bytes(content, "audio"):
        raise InvalidInputError(
            f"content of {len(content)} bytes is not a WAV, FLAC, MP3, Ogg, Opus, AIFF or M4A file"
        )
    open_stream = _open_m4a if M4A_PATTERN.match(content) else _open_sound_file
    with open_stream(content) as (sample_rate, blocks):
        validate_audio_rate(sample_rate)
        yield sample_rate, _iter_mono_blocks(blocks, sample_rate)


@contextmanager
def open_long_audio(path: Path) -> Iterator[AudioStream]:
    """Like `open_audio`, for a file of any length that libsndfile reads."""
    is_mp3 = path.suffix.lower() == ".mp3"
    with path.open("rb") as file:
        # Only a file in memory can have its header repaired.
        is_in_memory = is_mp3 or path.stat().st_size <= _MAX_REPAIRED_BYTES
        with _open_sound_file(file.read() if is_in_memory else file) as (sample_rate, blocks):
            validate_audio_rate(sample_rate)
            yield sample_rate, _iter_mono_blocks(blocks, sample_rate, is_limited=False)


def _iter_mono_blocks(
    blocks: Iterator[Array], sample_rate: int, is_limited: bool = True
) -> Iterator[Array]:
    """Mix `blocks` of (frames, channels), and limit their length, which a header may not give."""
    frame_count = 0
    for block in blocks:
        frame_count += len(block)
        max_frames = min(MAX_AUDIO_SECONDS * sample_rate, MAX_AUDIO_VALUES // block.shape[1])
        if is_limited and frame_count > max_frames:
            raise InvalidInputError(
                f"audio is too long; cut it into clips of under {max_frames / sample_rate:g} s"
            )
        yield to_waveform(block.ravel()).reshape(block.shape).mean(axis=1)
    if not frame_count:
        raise InvalidInputError("audio file has 0 frames")


@contextmanager
def _open_sound_file(source: bytes | BinaryIO) -> Iterator[AudioStream]:
    def iter_blocks(audio: soundfile.SoundFile) -> Iterator[Array]:
        while len(block := audio.read(_BLOCK_VALUES // audio.channels, "float32", always_2d=True)):
            yield block

    if isinstance(source, bytes):
        stream = _ClampedBytesIO(_add_mp3_length_frame(source))
        if source.startswith((b"RIFF", b"RF64", b"FORM")):
            _repair_declared_length(source, stream)
        source = stream
    try:
        with _SequentialSoundFile(source) as audio:
            yield audio.samplerate, iter_blocks(audio)
    except soundfile.LibsndfileError as error:
        raise InvalidInputError(f"audio file is damaged: {error.error_string}") from error


def _add_mp3_length_frame(content: bytes) -> bytes:
    """Give an MP3 file that has no Xing frame one with an upper bound of its length.

    Otherwise libsndfile extrapolates the length from the first frame's bit rate, and stops there.
    """
    start = 0
    if content.startswith(b"ID3"):  # the tag's size has 7 bits in each byte
        start = 10 + sum(byte << 7 * (3 - index) for index, byte in enumerate(content[6:10]))
    match = _MP3_HEADER_PATTERN.match(content, start)
    if match is None or re.search(b"Xing|Info", content[start : start + 48]):
        return content
    _, version_byte, rate_byte, mode_byte = match[1]
    version = version_byte >> 3 & 3
    is_mpeg1 = version == 3
    is_mono = mode_byte >> 6 == 3
    sample_rate = (44_100, 48_000, 32_000, 1 << 30)[rate_byte >> 2 & 3] >> min(3 - version, 2)
    frame_bytes = (144 * 128_000 if is_mpeg1 else 72 * 80_000) // sample_rate  # bit rate index 9
    side_info_bytes = ((17, 9), (32, 17))[is_mpeg1][is_mono]
    header = bytes([0xFF, version_byte | 1, 0x90 | rate_byte & 0x0C, mode_byte])
    frame = header + bytes(side_info_bytes) + b"Xing" + struct.pack(">II", 1, len(content))
    return frame.ljust(frame_bytes, b"\0") + content[match.start(1) :]


def _repair_declared_length(content: bytes, stream: io.BytesIO) -> None:
    """Write the length into `stream` if the WAV or AIFF `content` declares none.

    A recorder writes it last, so it is 0 after a power cut. A truncated file is refused.
    """
    is_aiff = content.startswith(b"FORM")
    size_field = struct.Struct(">I" if is_aiff else "<I")
    data_id, empty_size = (b"SSND", 8) if is_aiff else (b"data", 0)
    offset = _FIRST_CHUNK_OFFSET
    for _ in range(_MAX_HEADER_CHUNKS):
        start = offset + _CHUNK_HEADER_BYTES
        if start > len(content):
            return
        (chunk_bytes,) = size_field.unpack_from(content, offset + 4)
        if content.startswith(data_id, offset):
            break
        offset = start + chunk_bytes + chunk_bytes % 2
    else:
        return
    actual_bytes = len(content) - start
    if content.startswith(b"RF64"):
        if not any(content[_RF64_DATA_SIZE]) and len(content) >= _RF64_DATA_SIZE.stop:
            stream.getbuffer()[_RF64_DATA_SIZE] = actual_bytes.to_bytes(8, "little")
    elif chunk_bytes <= empty_size:
        if not content.startswith(_METADATA_CHUNK_IDS, start + chunk_bytes):
            size_field.pack_into(stream.getbuffer(), 4, len(content) - _CHUNK_HEADER_BYTES)
            size_field.pack_into(stream.getbuffer(), offset + 4, actual_bytes)
    else:
        # libsndfile would read a truncated file without an error.
        (declared_bytes,) = size_field.unpack_from(content, 4)
        if len(content) < declared_bytes < _MIN_STREAMED_SIZE_BYTES:
            raise InvalidInputError(
                f"{'AIFF' if is_aiff else 'WAV'} file is truncated: its header declares"
                f" {declared_bytes} bytes, got {len(content)}"
            )


@contextmanager
def _open_m4a(content: bytes) -> Iterator[AudioStream]:
    validate_decoder_installed(content)
    import av

    try:
        with av.open(io.BytesIO(content), "r", "mp4") as container:
            frames = container.decode(audio=0) if container.streams.audio else iter(())
            first_frame = next(frames, None)
            if first_frame is None:
                raise InvalidInputError("M4A file has no audio track with frames")
            resampler = av.AudioResampler("fltp")
            blocks = (
                converted.to_ndarray().T
                for frame in chain([first_frame], frames)
                for converted in resampler.resample(frame)
            )
            yield first_frame.sample_rate, blocks
    except (av.FFmpegError, ValueError, OSError) as error:
        raise InvalidInputError(f"audio file is damaged: {error}") from error


class _SequentialSoundFile(soundfile.SoundFile):  # type: ignore[misc]
    """A file that is read without the seek after each block, which needs the header's length."""

    def seekable(self) -> bool:
        return False


class _ClampedBytesIO(io.BytesIO):
    """A stream that accepts any seek offset.

    A damaged header can request any position, and an exception cannot propagate through libsndfile.
    """

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        offset = max(offset, 0) if whence == io.SEEK_SET else min(offset, 1 << 62)
        return super().seek(offset, whence)
