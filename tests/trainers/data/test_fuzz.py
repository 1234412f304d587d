"""Any file content gives samples, a skip or an error. `OPL_FUZZ_ROUNDS` sets the round count."""

import gc
import io
import json
import os
import random
import warnings

import numpy as np
import pytest
import soundfile

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import Recipe
from opl.trainers.data.inputs import read_inputs
from opl.trainers.data.inventory import DataOptions
from tests.trainers.data.sample_files import (
    AUDIO_RECIPE,
    IMAGE_RECIPE,
    TEXT_RECIPE,
    build_tokenizer,
    encode_audio,
    encode_image,
    encode_npy,
    encode_rgb48_png,
    encode_wav,
    encode_workbook,
    format_table,
    generate_pixels,
    generate_tone,
    read_all_samples,
    scan_catalog,
    write_file,
)

ROUND_COUNT = int(os.environ.get("OPL_FUZZ_ROUNDS", "12"))
ROWS_RECIPE = Recipe(kind="rows", shape=(2,))
SERIES_RECIPE = Recipe(kind="series", shape=(4, 2))
MUTATION_FRAGMENTS = [
    *(bytes([byte]) for byte in b'",;\t\r\n\0 .-{}[]:\xff\\'),
    *(b"nan", b"1e999", b"1e38", b"label", b"\xff\xff\xff\x7f", b"\\ud800", b"9" * 30, b"1,234"),
]


def save_to_bytes(save_function, **arguments):
    stream = io.BytesIO()
    save_function(stream, **arguments)
    return stream.getvalue()


SERIES_CSV = "time;x;y;label\n" + "".join(f"{n};{n},5;{n % 9};{n // 8}\n" for n in range(24))
TONE = generate_tone(440, 8000, 0.03)
DEEP_PIXELS = generate_pixels(0)[..., 0].astype(np.uint16) + 29_000
EXIF = b"Exif\0\0II*\0\x08\0\0\0\1\0\x12\1\3\0\1\0\0\0\6\0\0\0\0\0\0\0"  # orientation 6
MEDIA_SEED_FILES = {
    **{
        name: (encode_image(generate_pixels(0), image_format, exif=EXIF), IMAGE_RECIPE)
        for name, image_format in (
            ("a.jfif", "JPEG"),
            ("a.gif", "GIF"),
            ("a.tif", "TIFF"),
            ("a.avif", "AVIF"),
            ("a.heic", "HEIF"),
        )
    },
    "deep.png": (encode_image(DEEP_PIXELS), IMAGE_RECIPE),
    "rgb48.png": (encode_rgb48_png(np.dstack([DEEP_PIXELS] * 3)), IMAGE_RECIPE),
    "float.tif": (
        encode_image(np.float32(DEEP_PIXELS), "TIFF", compression="tiff_lzw"),
        IMAGE_RECIPE,
    ),
    "deep.npy": (encode_npy(DEEP_PIXELS[..., None] / 100), IMAGE_RECIPE),
    **{
        name: (encode_audio(TONE, 8000, audio_format), AUDIO_RECIPE)
        for name, audio_format in (
            ("a.mp3", "MP3"),
            ("a.ogg", "OGG"),
            ("a.aif", "AIFF"),
            ("a.m4a", "M4A"),
            ("rf64.wav", "RF64"),
        )
    },
    "a.opus": (encode_audio(TONE, 8000, "OGG", subtype="OPUS"), AUDIO_RECIPE),
}
ROWS = [["a", "b", "label"], *([n * n % 7, n * n % 5 / 4, "café"] for n in range(12))]
STEPS = [[n * n % 7, n * n % 5] for n in range(12)]
RECORDING = {"interval_ms": 16, "sensors": [{"name": "x"}, {"name": "y"}], "values": STEPS}
TABLE_SEED_FILES = {
    "a.xlsx": (encode_workbook({"one": ROWS, "two": ROWS}), ROWS_RECIPE),
    "rows.json": (
        json.dumps([dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]).encode(),
        ROWS_RECIPE,
    ),
    "columns.json": (
        json.dumps({name: cells for name, *cells in zip(*ROWS, strict=True)}).encode(),
        ROWS_RECIPE,
    ),
    "recording.json": (json.dumps({"payload": RECORDING}).encode(), SERIES_RECIPE),
    "recordings.json": (json.dumps([RECORDING, RECORDING]).encode(), SERIES_RECIPE),
    "utf16.tsv": (format_table(ROWS, "\t").encode("utf-16"), ROWS_RECIPE),
    "cp1252.csv": (format_table(ROWS, ";").encode("cp1252"), ROWS_RECIPE),
    "headerless.txt": (
        format_table([[7, 50 * n, *step] for n, step in enumerate(STEPS * 2)], " ").encode(),
        SERIES_RECIPE,
    ),
    "categories.csv": (
        format_table(
            [
                ["a", "b", "colour", "split"],
                *([*step, "rg"[step[0] % 2], "train"] for step in STEPS),
            ]
        ).encode(),
        ROWS_RECIPE,
    ),
    "long.csv": (
        format_table(
            [
                ["time", "sensor", "x"],
                *([n / 8, ("acc", "gyro")[n % 2], n * n % 7] for n in range(32)),
            ]
        ).encode(),
        SERIES_RECIPE,
    ),
}
SEED_FILES = {
    **MEDIA_SEED_FILES,
    **TABLE_SEED_FILES,
    "a.png": (encode_image(generate_pixels(0)), IMAGE_RECIPE),
    "a.jpg": (encode_image(generate_pixels(0), "JPEG"), IMAGE_RECIPE),
    "a.webp": (encode_image(generate_pixels(0), "WEBP"), IMAGE_RECIPE),
    "a.bmp": (encode_image(generate_pixels(0, 4), "BMP"), IMAGE_RECIPE),
    "a.wav": (encode_wav(generate_tone(440, 16_000, 0.002), 16_000), AUDIO_RECIPE),
    "a.flac": (
        save_to_bytes(
            soundfile.write, data=generate_tone(440, 8000, 0.01), samplerate=8000, format="FLAC"
        ),
        AUDIO_RECIPE,
    ),
    "a.txt": ("red café".encode(), TEXT_RECIPE),
    "a.npy": (encode_npy(np.ones((4, 2), np.float32)), SERIES_RECIPE),
    "a.npz": (
        save_to_bytes(np.savez, x=np.arange(96.0).reshape(12, 4, 2), y=np.arange(12) % 2),
        SERIES_RECIPE,
    ),
    "b.npz": (
        save_to_bytes(np.savez_compressed, x=[generate_pixels(0, 4)], y=[0], classes=["a"]),
        IMAGE_RECIPE,
    ),
    "rows.csv": (
        b"a,b,label\n" + b"".join(b"%d,2.5,cat\n" % (-3) ** n for n in range(12)),
        ROWS_RECIPE,
    ),
    "text.tsv": (b'text\tlabel\n"red\ngreen"\tcat\nblue\tdog\n', TEXT_RECIPE),
    "log.csv": (SERIES_CSV.encode(), SERIES_RECIPE),
    "a.jsonl": (b'{"a": [1, 2.5], "label": "cat"}\n' * 3, ROWS_RECIPE),
}


def mutate_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 8])):
        offset = rng.randrange(len(content) + 1)
        fragment = rng.choice(
            [
                rng.choice(MUTATION_FRAGMENTS),
                rng.randbytes(1),
                content[rng.randrange(offset + 1) : offset],
            ]
        )
        content[offset : offset + rng.choice([0, len(fragment), len(fragment), 20, 9999])] = (
            fragment
        )
    return bytes(content)


@pytest.fixture(scope="module")
def collect_garbage():
    """Collect sockets that other tests left open, whose warnings would fail this module."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        gc.collect()


@pytest.mark.filterwarnings("error")
@pytest.mark.usefixtures("collect_garbage")
@pytest.mark.parametrize("name", SEED_FILES)
def test_damaged_files_never_crash(data_directory, start_catalog, name):
    seed_content, recipe = SEED_FILES[name]
    rng = random.Random(name)
    tokenizer_json = build_tokenizer()
    path = write_file(data_directory / "cat" / name, seed_content)
    catalog = start_catalog(window=4)
    assert len(read_all_samples(catalog, recipe, tokenizer_json=tokenizer_json))
    for _ in range(ROUND_COUNT):
        path.unlink()
        write_file(path, mutate_bytes(seed_content, rng))
        inventory = scan_catalog(catalog)
        assert inventory.labels or inventory.problem
        try:
            catalog.select_samples(recipe, tokenizer_json, part="all", shared=False)
        except InvalidInputError as error:
            assert "the model" in str(error)
        else:
            assert np.isfinite(
                read_all_samples(catalog, recipe, tokenizer_json=tokenizer_json)
            ).all()
        for entry in read_inputs(path, recipe, tokenizer_json, DataOptions()):
            assert entry.error or (
                entry.sample.shape == recipe.shape and np.isfinite(entry.sample).all()
            )
