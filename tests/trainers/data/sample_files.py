"""Builders of data files, and functions that read them back through a catalog."""

import io
import json
import struct
import wave
import zlib

import numpy as np
import soundfile
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from opl.trainers.core.model import Recipe

IMAGE_RECIPE = Recipe(kind="image", shape=(8, 8, 3))
AUDIO_RECIPE = Recipe(kind="audio", shape=(64, 40), sample_rate=8000)
TEXT_RECIPE = Recipe(kind="text", shape=(4,))
VOCABULARY = ["[PAD]", "[UNK]", "red", "green", "blue", "café"]


def build_tokenizer():
    token_ids = {word: token_id for token_id, word in enumerate(VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(token_ids, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    padding = {  # as JSON, because the methods differ between the library's major versions
        "strategy": {"Fixed": 9},
        "direction": "Right",
        "pad_to_multiple_of": None,
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "[PAD]",
    }
    return json.dumps(json.loads(tokenizer.to_str()) | {"padding": padding}).encode()


def generate_pixels(seed, side=8):
    return np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)


def encode_image(image, image_format="PNG", **options):
    stream = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    if image_format == "HEIF":
        import pillow_heif

        pillow_heif.register_heif_opener()
    image.save(stream, image_format, **options)
    return stream.getvalue()


def encode_rgb48_png(values):
    def encode_chunk(name, body):
        return (
            struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        )

    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(encode_chunk(*chunk) for chunk in chunks)


def encode_npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def encode_workbook(rows_by_sheet):
    import openpyxl

    workbook = openpyxl.Workbook(write_only=True)
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    stream = io.BytesIO()
    workbook.save(stream)
    return stream.getvalue()


def format_table(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def generate_tone(frequency_hz, sample_rate, seconds=0.5):
    return 0.5 * np.sin(
        2 * np.pi * frequency_hz * np.arange(int(sample_rate * seconds)) / sample_rate
    )


def encode_wav(waveform, sample_rate, channels=1):
    stream = io.BytesIO()
    with wave.open(stream, "wb") as writer:
        writer.setparams((channels, 2, sample_rate, 0, "NONE", ""))
        writer.writeframes(np.repeat(waveform * 32767, channels).astype("<i2").tobytes())
    return stream.getvalue()


def encode_audio(waveform, sample_rate, audio_format, **options):
    stream = io.BytesIO()
    if audio_format != "M4A":
        soundfile.write(stream, waveform, sample_rate, format=audio_format, **options)
        return stream.getvalue()
    import av

    with av.open(stream, "w", "ipod") as container:
        track = container.add_stream(options.get("subtype", "aac"), sample_rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(waveform[None].astype(np.float32), "fltp", "mono")
        frame.sample_rate = sample_rate
        container.mux([*track.encode(frame), *track.encode(None)])
    return stream.getvalue()


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_images(directory, seeds):
    return [
        write_file(directory / f"{seed:04}.png", encode_image(generate_pixels(seed)))
        for seed in seeds
    ]


def scan_catalog(catalog, changed_paths=None):
    progress = list(catalog.scan_files(changed_paths))
    assert progress == sorted(progress)
    assert progress[-1] == 1
    return catalog.inventory()


def build_catalog_recipe(catalog):
    schema = catalog.inventory().schema_
    return Recipe(kind=schema.kind, shape=schema.shape, columns=schema.columns)


def read_all_samples(catalog, recipe=None, part="all", shared=False, tokenizer_json=b""):
    samples = catalog.select_samples(
        recipe or build_catalog_recipe(catalog), tokenizer_json, part=part, shared=shared
    )
    return samples.read_batch(np.arange(len(samples.keys)))


def get_sample_keys(catalog, part, shared=False):
    samples = catalog.select_samples(build_catalog_recipe(catalog), b"", part=part, shared=shared)
    return set(samples.keys.tolist())


def to_sorted_bytes(batch):
    return sorted(sample.tobytes() for sample in batch)
