"""Decoding images, audio, text, arrays and tables as the input of a model."""

import io
import struct
import zlib

import numpy as np
import pytest
import soundfile
from PIL import Image

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import Recipe
from opl.trainers.data.inputs import decode_input, read_inputs
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.transforms import DecodeTarget, convert_array
from tests.trainers.data.sample_files import (
    AUDIO_RECIPE,
    IMAGE_RECIPE,
    TEXT_RECIPE,
    build_tokenizer,
    encode_image,
    encode_wav,
    generate_pixels,
    generate_tone,
    read_all_samples,
    write_file,
)


def list_inputs(path, recipe):
    return list(read_inputs(path, recipe, b"", DataOptions()))


def decode_waveform(waveform, sample_rate):
    return convert_array(waveform, DecodeTarget(AUDIO_RECIPE, array_rate_hz=sample_rate))


def decode_array(array, recipe):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return decode_input(buffer.getvalue(), ".npy", recipe, b"")


@pytest.mark.parametrize(
    ("image", "image_format", "colour"),
    [
        (Image.new("RGB", (900, 500), (200, 40, 90)), "JPEG", (200, 40, 90)),
        (Image.new("CMYK", (20, 20), (255, 0, 0, 0)), "JPEG", (0, 255, 255)),
        (Image.new("RGB", (3, 50), (200, 40, 90)), "WEBP", (200, 40, 90)),
        (Image.new("L", (1, 1), 77), "PNG", (77, 77, 77)),
        (Image.new("I;16", (9, 9), 0x8000), "PNG", (128, 128, 128)),
        (Image.new("RGBA", (9, 9), (0, 0, 255, 128)), "PNG", (127, 127, 255)),
        (Image.new("RGB", (9, 9), (255, 0, 0)).convert("P"), "PNG", (255, 0, 0)),
    ],
)
def test_images_of_any_mode_and_size_are_decoded(image, image_format, colour):
    sample = decode_input(encode_image(image, image_format), image_format, IMAGE_RECIPE, b"")
    assert (sample.shape, sample.dtype) == ((8, 8, 3), np.uint8)
    assert np.abs(sample - np.array(colour)).max() <= 3


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_exif_orientation_is_applied(image_format):
    pixels = np.zeros((64, 64, 3), np.uint8)
    pixels[:, :32] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    sample = decode_input(
        encode_image(pixels, image_format, exif=exif), image_format, IMAGE_RECIPE, b""
    )
    assert sample[:3].min() > 200
    assert sample[5:].max() < 50


@pytest.mark.parametrize("side", [9000, 60_000])
def test_oversized_image_is_rejected_from_its_header(side):
    small_png = encode_image(generate_pixels(0))
    header = b"IHDR" + struct.pack(">II", side, side) + small_png[24:29]
    content = small_png[:12] + header + struct.pack(">I", zlib.crc32(header)) + small_png[33:]
    with pytest.raises(InvalidInputError, match="million pixels"):
        decode_input(content, ".png", IMAGE_RECIPE, b"")


def test_array_and_image_file_decode_identically():
    frame = generate_pixels(0, 50)[:, :30]
    grey_recipe = Recipe(kind="image", shape=(8, 6, 1))
    assert np.array_equal(
        decode_array(frame, grey_recipe),
        decode_input(encode_image(frame), ".png", grey_recipe, b""),
    )


def test_spectrogram_is_independent_of_rate_gain_and_channel_count():
    flac = io.BytesIO()
    soundfile.write(flac, generate_tone(1000, 22_050) / 4, 22_050, format="FLAC")
    reference = decode_input(encode_wav(generate_tone(1000, 8000), 8000), ".wav", AUDIO_RECIPE, b"")
    assert (reference.shape, reference.dtype) == ((64, 40), np.float32)
    assert reference[32].argmax() == 18  # 1000 Hz is 1000 mel, and 40 bands span 32 to 2146 mel
    for variant in (
        decode_input(
            encode_wav(generate_tone(1000, 44_100), 44_100, channels=2), ".wav", AUDIO_RECIPE, b""
        ),
        decode_input(flac.getvalue(), ".flac", AUDIO_RECIPE, b""),
        decode_waveform((generate_tone(1000, 44_100) * 32767).astype(np.int16), 44_100),
    ):
        assert np.abs(variant - reference).mean() < 0.02


def test_long_clip_is_cropped_to_loudest_segment():
    clip = np.concatenate([np.zeros(30_000), generate_tone(1000, 8000, 0.3), np.zeros(9000)])
    assert decode_waveform(clip, 8000)[32].max() > 1.9


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (encode_wav(generate_tone(440, 8000), 8000)[:999], "truncated"),
        (encode_wav(np.zeros(0), 8000), "0 frames"),
        (encode_wav(np.zeros(301_000), 1000), "too long"),
    ],
    ids=["truncated", "empty", "long"],
)
def test_invalid_audio_is_rejected(content, expected_message):
    with pytest.raises(InvalidInputError, match=expected_message):
        decode_input(content, ".wav", AUDIO_RECIPE, b"")


def test_audio_and_text_directories_are_indexed(data_directory, start_catalog):
    write_file(
        data_directory / "audio/low/1.wav", encode_wav(generate_tone(300, 48_000, 1.0), 48_000)
    )
    catalog = start_catalog(data_directory / "audio")
    schema = catalog.inventory().schema_
    assert (schema.kind, schema.shape, schema.sample_rate) == ("audio", (128, 40), 16_000)
    assert read_all_samples(catalog, AUDIO_RECIPE)[0, 32].argmax() == 6
    write_file(data_directory / "text/colours/1.txt", "\ufeffblue red red green blue")
    assert read_all_samples(
        start_catalog(data_directory / "text"), TEXT_RECIPE, tokenizer_json=build_tokenizer()
    ).tolist() == [[4, 2, 2, 3]]


def test_inputs_are_sorted_and_include_errors(data_directory):
    write_file(data_directory / "b/1.png", encode_image(generate_pixels(1)))
    write_file(data_directory / "a.png", encode_image(generate_pixels(0)))
    write_file(data_directory / "b/0.png", b"broken")
    write_file(data_directory / "c.txt", "words")
    write_file(data_directory / ".DS_Store", b"ignored")
    inputs = list_inputs(data_directory, IMAGE_RECIPE)
    assert [entry.path for entry in inputs] == [
        str(data_directory / name) for name in ("a.png", "b/0.png", "b/1.png", "c.txt")
    ]
    assert [bool(entry.error) for entry in inputs] == [False, True, False, True]
    assert np.array_equal(inputs[2].sample, generate_pixels(1))
    with pytest.raises(InvalidInputError, match="does not exist"):
        list_inputs(data_directory / "absent", IMAGE_RECIPE)


def test_table_and_archive_inputs_need_no_labels(data_directory):
    rows_recipe = Recipe(kind="rows", shape=(2,), columns=("x", "y"), mean=(7,))
    inputs = list_inputs(
        write_file(data_directory / "rows.csv", "Y,X,z\n1,2,0\nwhat,3,0\n,4,0\n"), rows_recipe
    )
    assert [(entry.path, entry.row) for entry in inputs] == [(None, 0), (None, 1), (None, 2)]
    assert [inputs[0].sample.tolist(), inputs[2].sample.tolist()] == [[2, 1], [4, 7]]
    assert "line 3: 'what'" in inputs[1].error
    assert (
        "no column 'x'"
        in list_inputs(write_file(data_directory / "other.csv", "y\n1\n"), rows_recipe)[0].error
    )

    series_recipe = Recipe(kind="series", shape=(4, 1), columns=("x",))
    inputs = list_inputs(
        write_file(data_directory / "log.csv", "x\n" + "\n".join(map(str, range(8)))), series_recipe
    )
    assert [(entry.row, entry.sample[0, 0]) for entry in inputs] == [(0, 0), (2, 2), (4, 4)]
    np.savez(data_directory / "set.npz", x=np.arange(12.0).reshape(2, 6))
    inputs = list_inputs(data_directory / "set.npz", series_recipe)
    assert [entry.sample.ravel().tolist() for entry in inputs] == [[1, 2, 3, 4], [7, 8, 9, 10]]


@pytest.mark.parametrize(
    ("array", "recipe", "expected_message"),
    [
        (np.zeros(3), Recipe(kind="rows", shape=(2,)), "takes 2 columns"),
        (np.zeros(3), IMAGE_RECIPE, "not an image"),
        (np.zeros((0, 4, 3)), IMAGE_RECIPE, "has no samples"),
        (np.zeros(3), TEXT_RECIPE, "takes text"),
    ],
)
def test_incompatible_array_is_rejected(array, recipe, expected_message):
    with pytest.raises(InvalidInputError, match=expected_message):
        decode_array(array, recipe)
