"""Image and audio formats, lengths that a header lacks, and images of more than 8 bits."""

import random
import struct
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import Recipe
from opl.trainers.data.formats import image as image_format_module
from opl.trainers.data.inputs import decode_input
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.pixel_values import convert_to_uint8
from opl.trainers.data.writer import add_sample
from opl.trainers.models.options import RecipeOptions
from opl.trainers.models.source import load_model, rebuild_initial_model
from tests.trainers.data.sample_files import (
    AUDIO_RECIPE,
    IMAGE_RECIPE,
    encode_audio,
    encode_image,
    encode_npy,
    encode_rgb48_png,
    generate_pixels,
    generate_tone,
    read_all_samples,
    scan_catalog,
    write_file,
)

IMAGE_FORMATS = {"jfif": "JPEG", "gif": "GIF", "tif": "TIFF", "avif": "AVIF", "heic": "HEIF"}
AUDIO_FORMATS = [
    ("mp3", "MP3", "MPEG_LAYER_III"),
    ("ogg", "OGG", "VORBIS"),
    ("opus", "OGG", "OPUS"),
    ("aif", "AIFF", "PCM_24"),
    ("m4a", "M4A", "aac"),
    ("m4a", "M4A", "alac"),
]


def generate_quadrants(seed, height=64, width=96):
    colours = np.random.default_rng(seed).integers(30, 226, (2, 2, 3), np.uint8)
    return colours.repeat(height // 2, axis=0).repeat(width // 2, axis=1)


def decode_image(content, recipe=IMAGE_RECIPE):
    return decode_input(content, "png", recipe, b"").astype(int)


def decode_audio(content):
    return decode_input(content, "wav", AUDIO_RECIPE, b"")


@pytest.mark.parametrize("suffix", IMAGE_FORMATS)
def test_added_image_is_scanned_and_decoded(data_directory, start_catalog, suffix):
    pixels = generate_quadrants(1)
    data_directory.mkdir(exist_ok=True)
    content = encode_image(pixels, IMAGE_FORMATS[suffix])
    add_sample(DataOptions(path=data_directory), "tile", content, suffix.upper())
    (sample,) = read_all_samples(start_catalog(), IMAGE_RECIPE)
    assert np.abs(sample - decode_image(encode_image(pixels))).mean() < 4


@pytest.mark.parametrize(("suffix", "audio_format", "subtype"), AUDIO_FORMATS)
def test_added_recording_is_scanned_and_decoded(
    data_directory, start_catalog, suffix, audio_format, subtype
):
    data_directory.mkdir(exist_ok=True)
    content = encode_audio(generate_tone(1000, 48_000), 48_000, audio_format, subtype=subtype)
    add_sample(DataOptions(path=data_directory), "beep", content, suffix)
    (sample,) = read_all_samples(start_catalog(), AUDIO_RECIPE)
    assert set(sample[12:52].argmax(axis=1)) == {18}


def test_missing_extra_is_named_and_files_are_read_once_installed(
    data_directory, start_catalog, monkeypatch
):
    photo = encode_image(generate_quadrants(0), "HEIF")
    memo = encode_audio(generate_tone(440, 16_000), 16_000, "M4A")
    write_file(data_directory / "cat/photo.heic", photo)
    with monkeypatch.context() as patch:
        for module_name in ("av", "pillow_heif"):
            patch.setitem(sys.modules, module_name, None)
        catalog = start_catalog()
        assert "HEIC files need the extra opl[media]" in catalog.inventory().problem
        with pytest.raises(InvalidInputError, match=r"M4A files need the extra opl\[media\]"):
            decode_audio(memo)
        with pytest.raises(InvalidInputError, match=r"opl\[media\]"):
            add_sample(DataOptions(path=data_directory), "cat", photo, "heic")
    assert scan_catalog(catalog).labels.keys() == {"cat"}


@pytest.mark.parametrize("image_format", ["JPEG", "TIFF", "AVIF", "HEIF"])
def test_every_orientation_is_applied_once(image_format):
    for orientation in range(1, 9):
        image = Image.fromarray(generate_quadrants(orientation))
        image.getexif()[0x0112] = orientation
        expected = decode_image(encode_image(np.asarray(ImageOps.exif_transpose(image))))
        content = encode_image(image, image_format, exif=image.getexif().tobytes())
        assert np.abs(decode_image(content) - expected).mean() < 4, orientation


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_mistyped_exif_tag_changes_nothing(image_format):
    rng = random.Random(image_format)
    pixels = generate_quadrants(2, 16, 16)

    def encode_photo(*entries):
        entries = sorted([(0x0112, 3, 1, b"\6\0\0\0"), *entries])
        directory = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + directory + bytes(68)
        return encode_image(pixels, image_format, exif=exif)

    expected = decode_image(encode_photo())
    # Make, XResolution, ResolutionUnit, DateTime, XMP, and the EXIF and GPS directories.
    for tag in (0x010F, 0x011A, 0x0128, 0x0132, 0x02BC, 0x8769, 0x8825):
        for value_type in range(1, 13):
            value = rng.choice([b"7\0\0\0", b"2\0\0\0", b"\x28\0\0\0"])
            entries = [(tag, value_type, rng.choice([1, 2]), value)]
            if tag == 0x011A:
                entries.append((0x0128, 3, 1, b"\2\0\0\0"))
            assert np.array_equal(decode_image(encode_photo(*entries)), expected), entries


def remove_declared_length(content, audio_format, size):
    content = bytearray(content)
    if audio_format == "FLAC":  # the sample count and the checksum
        content[22:42] = bytes(20)
    elif audio_format == "RF64":
        content[20:44] = bytes(24)
    else:
        offset = content.find(b"SSND" if audio_format == "AIFF" else b"data")
        content[4:8] = content[offset + 4 : offset + 8] = size
        if audio_format == "AIFF":
            offset = content.find(b"COMM")
            content[offset + 10 : offset + 14] = bytes(4)
    return bytes(content)


@pytest.mark.parametrize("audio_format", ["WAV", "WAVEX", "RF64", "AIFF", "FLAC"])
def test_recording_without_declared_length_is_read_whole(audio_format):
    rng = random.Random(audio_format)
    for _ in range(8):
        sample_rate = rng.choice([8000, 22_050])
        tone = generate_tone(rng.uniform(300, 3000), sample_rate, rng.uniform(0.05, 0.6))
        waveform = np.tile(tone[:, None], rng.choice([1, 2]))
        subtype = rng.choice(["PCM_16", "PCM_24"])
        content = encode_audio(waveform, sample_rate, audio_format, subtype=subtype)
        size = rng.choice([bytes(4), bytes(4), b"\xff" * 4])
        unfinished = remove_declared_length(content, audio_format, size)
        assert np.array_equal(decode_audio(unfinished), decode_audio(content))


@pytest.mark.parametrize("sample_rate", [8000, 22_050, 48_000])
@pytest.mark.parametrize("channel_count", [1, 2])
def test_mp3_without_length_frame_is_read_whole(sample_rate, channel_count):
    noise = np.random.default_rng(0).normal(0, 0.02, sample_rate // 4)
    waveform = np.concatenate([noise, np.zeros(2 * sample_rate), generate_tone(1000, sample_rate)])
    content = encode_audio(
        np.tile(waveform[:, None], channel_count),
        sample_rate,
        "MP3",
        bitrate_mode="VARIABLE",
        compression_level=0.1,
    )
    tag = b"ID3\3\0\0\0\0\1\0" + bytes(128) if channel_count == 2 else b""
    without_length = tag + content[content.index(content[:2], content.index(b"LAME")) :]
    assert set(decode_audio(without_length)[20:44].argmax(axis=1)) == {18}


def test_metadata_after_empty_recording_is_not_sound():
    content = encode_audio(np.zeros(0), 8000, "WAV") + b"LIST\4\0\0\0INFO"
    with pytest.raises(InvalidInputError, match="0 frames"):
        decode_audio(content)


@pytest.mark.parametrize(
    ("suffix", "dtype", "channel_count", "base_value", "step"),
    [
        ("png", "uint16", 1, 7900, 40),
        ("png", "uint16", 3, 300, 200),
        ("tif", ">u2", 1, 30_100, 90),
        ("tif", "float32", 1, 291.5, 0.4),
        ("tif", "int32", 1, -900, 70),
        ("npy", "uint16", 3, 100, 60),
        ("npy", "float32", 1, -18.5, 0.3),
        ("npy", "float64", 1, 21.2, 0.3),
    ],
)
def test_narrow_range_keeps_level_and_contrast(
    data_directory, start_catalog, suffix, dtype, channel_count, base_value, step
):
    rng = np.random.default_rng(0)
    for label, offset in (("cold", 0), ("warm", 2 * step)):
        for index in range(14):
            values = base_value + offset + rng.normal(0, step / 20, (16, 16, channel_count))
            values[:8] += step
            values = values.astype(dtype)
            if suffix == "npy":
                content = encode_npy(values)
            elif channel_count == 3:
                content = encode_rgb48_png(values)
            else:
                content = encode_image(values[..., 0], "PNG" if suffix == "png" else "TIFF")
            write_file(data_directory / label / f"{index}.{suffix}", content)
    catalog = start_catalog()
    model = load_model("cnn", catalog.inventory().schema_, seed=0, options=RecipeOptions())
    architecture = model.trunk.architecture
    samples = read_all_samples(catalog, architecture.recipe)
    half_levels = samples.reshape(2, 14, 2, -1).mean(axis=(1, 3))[:, ::-1].ravel()
    assert np.diff(half_levels).min() > 30
    assert rebuild_initial_model(architecture, 0).trunk.digest == model.trunk.digest


def edit_tiff_tag(content, tag, old_value, new_value):
    old_entry, new_entry = (
        struct.pack("<HHI2H", tag, 3, 1, value, 0) for value in (old_value, new_value)
    )
    assert old_entry in content
    return content.replace(old_entry, new_entry)


def test_16_bit_tiff_with_white_as_zero_is_inverted():
    content = encode_image(np.full((4, 4), 0x1000, np.uint16), "TIFF")
    assert (decode_image(edit_tiff_tag(content, 0x0106, 1, 0)) == 0xEF).all()


def test_planar_16_bit_tiff_is_refused():
    content = edit_tiff_tag(encode_image(generate_pixels(0), "TIFF"), 0x011C, 1, 2)
    with pytest.raises(InvalidInputError, match="save it interleaved"):
        decode_image(content.replace(b"\x08\0" * 3, b"\x10\0" * 3, 1))


def test_full_range_needs_no_pixel_range(data_directory, start_catalog):
    for index in range(14):
        values = generate_pixels(index)[..., 0].astype(np.uint16) * 257
        write_file(data_directory / f"scan/{index}.png", encode_image(values))
    assert "pixel_range" not in start_catalog().inventory().schema_.model_dump_json()


def test_pixel_mapping_is_monotonic_and_separates_values_beyond_range():
    rng = np.random.default_rng(0)
    for _ in range(50):
        low, width = rng.uniform(-1e4, 1e4), 10 ** rng.uniform(-1, 4)
        values = low + width * np.array([-np.inf, -8, -2, 0, 0.01, 0.5, 1, 3, 9, np.inf])
        assert np.diff(convert_to_uint8(values, (low, low + width)).astype(int)).min() > 0


def test_large_transparent_image_is_reduced_to_same_picture():
    pixels = np.dstack([generate_quadrants(3), np.full((64, 96), 200, np.uint8)])
    exif = Image.Exif()
    exif[0x0112] = 8
    large_image = Image.fromarray(pixels).resize((3072, 2048), Image.Resampling.NEAREST)
    sample = decode_image(encode_image(large_image, "TIFF"))
    assert np.abs(sample - decode_image(encode_image(pixels))).max() <= 3
    sample = decode_image(encode_image(large_image, exif=exif, compress_level=1))
    assert np.abs(sample - decode_image(encode_image(pixels, exif=exif))).max() <= 3


def test_image_beyond_memory_is_refused_but_baseline_jpeg_is_read(monkeypatch):
    monkeypatch.setattr(image_format_module, "read_total_memory_bytes", lambda: 16 << 20)
    image = Image.new("RGB", (1000, 1000), (9, 99, 199))
    for content in (encode_image(image), encode_image(image, "JPEG", progressive=True)):
        with pytest.raises(InvalidInputError, match="over this machine's limit of 2 MiB"):
            decode_image(content)
    recipe = Recipe(kind="image", shape=(1, 1, 3))
    assert np.abs(decode_image(encode_image(image, "JPEG"), recipe) - [9, 99, 199]).max() <= 2
