"""The `SampleFormat` of recordings."""

import io

import soundfile

from opl.protocol.errors import InvalidInputError
from opl.protocol.schema import DataSchema
from opl.trainers.core.model import Array
from opl.trainers.data.audio_decoding import open_audio
from opl.trainers.data.formats.npy import load_array
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.sound import (
    convert_waveform,
    infer_audio_schema,
    infer_waveform_schema,
    to_waveform,
)
from opl.trainers.data.transforms import DecodeTarget


def inspect_sample(content: bytes, options: DataOptions) -> tuple[DataSchema, int | None]:
    with open_audio(content) as (sample_rate, blocks):
        return infer_audio_schema(sum(map(len, blocks)), sample_rate), None


def decode_sample(content: bytes, target: DecodeTarget) -> Array:
    target.validate_kind("audio")
    with open_audio(content) as (sample_rate, blocks):
        return convert_waveform(blocks, sample_rate, target.recipe)


def convert_npy_to_wav(content: bytes, rate_hz: float) -> bytes:
    """Encode the waveform array in `content` as a mono WAV file."""
    array = load_array(content)
    if array.dtype.kind not in "iuf":
        raise InvalidInputError(f"a waveform must hold numbers, got an array of {array.dtype.name}")
    infer_waveform_schema(array.shape, rate_hz)  # validates both
    stream = io.BytesIO()
    soundfile.write(stream, to_waveform(array), round(rate_hz), format="WAV", subtype="FLOAT")
    return stream.getvalue()
