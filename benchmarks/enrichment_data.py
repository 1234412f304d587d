"""Four data sets in several conditions each, as features of the default trunk for their kind.

The data directory contains the files that `benchmarks.datasets` lists, and `sib200.csv`.
"""

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image, ImageFilter

from benchmarks import harness
from benchmarks.datasets import load_splits, read_spoken_digits, reconstruct_recordings
from opl.protocol.schema import DataSchema
from opl.trainers.core.model import Array, Trunk
from opl.trainers.data.inputs import decode_input, read_inputs
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.inventory_builder import add_column_scaling
from opl.trainers.data.sound import convert_waveform
from opl.trainers.engines.load import load_engine
from opl.trainers.models.options import RecipeOptions, get_default_model_source
from opl.trainers.models.source import load_model

_DEVICE_IMAGE_COUNT = 2000  # each one appears with every corruption
_WINDOW_LENGTH = 128  # time steps
_WINDOW_STRIDE = 64
_SIGNAL_TO_NOISE_DB = 10
_AUDIO_SAMPLE_RATE_HZ = 8000
_MIN_WAVEFORM_LENGTH = 5300  # a shorter waveform is padded with silence
# The names in a cache file of the fields of `DatasetFeatures`, in order.
_CACHE_ARRAY_NAMES = ("x", "label", "condition", "group", "place")


@dataclass(frozen=True)
class DatasetFeatures:
    """Parallel arrays with one row for each sample in each condition."""

    features: Array
    labels: Array
    conditions: Array  # a corruption, subject, noise or language
    groups: Array  # a split, subject or speaker, which the pool and a device must not share
    source_indices: Array  # of the original sample in its split, recording or sequence of takes


def _to_image(pixels):
    return Image.fromarray(np.uint8(pixels * 255))


def _apply_defocus(pixels, rng):
    return np.asarray(_to_image(pixels).filter(ImageFilter.GaussianBlur(1.0))) / 255


def _apply_motion_blur(pixels, rng):
    angle = rng.uniform(0, np.pi)
    padded = np.pad(pixels, ((4, 4), (4, 4), (0, 0)), "edge")
    offsets = np.rint(np.outer(np.arange(-3, 4), [np.sin(angle), np.cos(angle)])).astype(int) + 4
    return np.mean([padded[top : top + 32, left : left + 32] for top, left in offsets], axis=0)


def _apply_fog(pixels, rng):
    fog = Image.fromarray(rng.random((4, 4), np.float32)).resize((32, 32), Image.Resampling.BICUBIC)
    return (pixels + 1.5 * np.asarray(fog)[..., None]) / 2.5


def _apply_pixelation(pixels, rng):
    image = _to_image(pixels).resize((20, 20), Image.Resampling.BOX)
    return np.asarray(image.resize((32, 32), Image.Resampling.BOX)) / 255


def _apply_jpeg_compression(pixels, rng):
    file = io.BytesIO()
    _to_image(pixels).save(file, "JPEG", quality=40)
    return np.asarray(Image.open(file)) / 255


def _apply_impulse_noise(pixels, rng):
    return np.where(rng.random(pixels.shape) < 0.07, rng.integers(0, 2, pixels.shape), pixels)


# Based on CIFAR-10-C (Hendrycks and Dietterich, 2019) at its highest severity. Pixels are 0 to 1.
CORRUPTIONS = {
    "gaussian noise": lambda pixels, rng: pixels + rng.normal(0, 0.1, pixels.shape),
    "shot noise": lambda pixels, rng: rng.poisson(pixels * 50) / 50,
    "impulse noise": _apply_impulse_noise,
    "defocus": _apply_defocus,
    "motion": _apply_motion_blur,
    "fog": _apply_fog,
    "glare": lambda pixels, rng: pixels + 0.3,
    "contrast": lambda pixels, rng: 0.15 * pixels + 0.85 * pixels.mean((0, 1)),
    "pixels": _apply_pixelation,
    "jpeg": _apply_jpeg_compression,
}
# The amplitude of each noise as a function of the frequency.
NOISE_SPECTRA = {
    "hiss": np.ones_like,
    "rain": lambda hertz: (hertz + 20) ** -0.5,
    "rumble": lambda hertz: 1 / (hertz + 50),
    "hum": lambda hertz: (hertz % 200 < 10) * 200 / (hertz + 200),
    "whine": lambda hertz: np.exp(-(((hertz - 2000) / 400) ** 2)),
}


def apply_corruption(pixels: Array, corruption: Callable, rng: np.random.Generator) -> Array:
    """Apply a value of `CORRUPTIONS` to a uint8 image, and return a uint8 image."""
    return np.uint8(corruption(pixels / 255, rng).clip(0, 1) * 255 + 0.5)


def extract_image_features(data_directory: Path) -> DatasetFeatures:
    """Extract CIFAR-10.

    Each training image appears once, clean or corrupted, for the pool. The test images, for the
    devices, appear with every corruption.
    """
    rng = np.random.default_rng(0)
    transforms = {"clean": lambda pixels, rng: pixels, **CORRUPTIONS}
    conditions = list(transforms)
    images = []
    metadata = []

    def add_image(arrays: dict[str, Array], split: str, index: int, condition: str) -> None:
        images.append(apply_corruption(arrays["x"][index], transforms[condition], rng))
        metadata.append((arrays["classes"][arrays["y"][index]], condition, split, index))

    train, test = load_splits(data_directory, "cifar10")
    for index in range(len(train["x"])):
        add_image(train, "train", index, conditions[index % len(conditions)])
    for index in range(min(len(test["x"]), _DEVICE_IMAGE_COUNT)):
        for condition in CORRUPTIONS:
            add_image(test, "test", index, condition)

    trunk = _load_default_trunk(DataSchema(kind="image", shape=(32, 32, 3)))
    with harness.create_temporary_directory() as directory:
        path = directory / "images.npz"
        np.savez(path, x=np.stack(images))
        inputs = read_inputs(path, trunk.architecture.recipe, b"", DataOptions())
        return _extract_features(trunk, (decoded.sample for decoded in inputs), metadata)


def extract_series_features(data_directory: Path) -> DatasetFeatures:
    """Extract windows of UCI HAR. Windows whose source indices differ by one overlap."""
    windows = []
    metadata = []
    for arrays in load_splits(data_directory, "har"):
        for subject, target in sorted(set(zip(arrays["subject"], arrays["y"], strict=True))):
            recordings = reconstruct_recordings(arrays, subject, target)
            for recording_index, recording in enumerate(recordings):
                for window_index in range(len(recording) // _WINDOW_STRIDE - 1):
                    start = _WINDOW_STRIDE * window_index
                    windows.append(recording[start : start + _WINDOW_LENGTH].astype(np.float32))
                    source_index = 1000 * recording_index + window_index
                    metadata.append((arrays["classes"][target], subject, subject, source_index))
    schema = DataSchema(kind="series", shape=(_WINDOW_LENGTH, 9))
    schema = add_column_scaling(schema, np.stack(windows[::10]))
    return _extract_features(_load_default_trunk(schema), windows, metadata)


def extract_audio_features(data_directory: Path) -> DatasetFeatures:
    """Extract each spoken digit, clean and with each noise."""
    rng = np.random.default_rng(0)
    schema = DataSchema(kind="audio", shape=(64, 40), sample_rate=_AUDIO_SAMPLE_RATE_HZ)
    trunk = _load_default_trunk(schema)
    spectrograms = []
    metadata = []
    for path, content in read_spoken_digits(data_directory):
        digit, speaker, take = path.stem.split("_")
        waveform, _ = soundfile.read(io.BytesIO(content))
        waveform = np.pad(waveform, max(0, _MIN_WAVEFORM_LENGTH - len(waveform)) // 2 + 1)
        for condition, spectrum in {"clean": np.zeros_like, **NOISE_SPECTRA}.items():
            noisy = _add_noise(waveform, spectrum, rng)
            spectrograms.append(
                convert_waveform([noisy], _AUDIO_SAMPLE_RATE_HZ, trunk.architecture.recipe)
            )
            metadata.append((digit, condition, speaker, int(take)))
    return _extract_features(trunk, spectrograms, metadata)


def extract_text_features(data_directory: Path) -> DatasetFeatures:
    """Extract the sentences of SIB-200 in each language."""
    with (data_directory / "sib200.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    trunk = _load_default_trunk(DataSchema(kind="text", shape=()))
    recipe = trunk.architecture.recipe
    samples = (decode_input(row["text"].encode(), ".txt", recipe, trunk.tokenizer) for row in rows)
    metadata = [(row["label"], row["language"], row["split"], 0) for row in rows]
    return _extract_features(trunk, samples, metadata)


def _add_noise(waveform: Array, spectrum: Callable, rng: np.random.Generator) -> Array:
    """Add white noise that is filtered by `spectrum`, at `_SIGNAL_TO_NOISE_DB`."""
    length = len(waveform)
    frequencies_hz = np.fft.rfftfreq(length, 1 / _AUDIO_SAMPLE_RATE_HZ)
    noise = np.fft.irfft(np.fft.rfft(rng.normal(size=length)) * spectrum(frequencies_hz), length)
    gain = waveform.std() / (noise.std() or 1) * 10 ** (-_SIGNAL_TO_NOISE_DB / 20)
    return (waveform + gain * noise).astype(np.float32)


def _load_default_trunk(schema: DataSchema) -> Trunk:
    source = get_default_model_source(schema.kind)
    return load_model(source, schema, seed=0, options=RecipeOptions()).trunk


def _extract_features(
    trunk: Trunk, samples: Iterable[Array], metadata: list[tuple]
) -> DatasetFeatures:
    """Run `trunk` on `samples`. `metadata` has each one's label, condition, group and index."""
    extract = load_engine("ort", 1).create_extractor(trunk)
    sample_iterator = iter(samples)
    feature_batches = []
    while batch := list(islice(sample_iterator, trunk.architecture.recipe.inference_batch_size)):
        feature_batches.append(extract(np.stack(batch)))
    metadata_columns = map(np.array, zip(*metadata, strict=True))
    return DatasetFeatures(np.concatenate(feature_batches), *metadata_columns)


_EXTRACTORS: dict[str, Callable[[Path], DatasetFeatures]] = {
    "image": extract_image_features,
    "series": extract_series_features,
    "audio": extract_audio_features,
    "text": extract_text_features,
}


def load_features(kind: str, data_directory: Path, cache_directory: Path) -> DatasetFeatures:
    """Load the features of `kind` from `cache_directory`, extracting them first if absent."""
    path = cache_directory / f"{kind}.npz"
    if not path.exists():
        cache_directory.mkdir(parents=True, exist_ok=True)
        dataset = _EXTRACTORS[kind](data_directory)
        np.savez(path, **dict(zip(_CACHE_ARRAY_NAMES, vars(dataset).values(), strict=True)))
    with np.load(path) as arrays:
        return DatasetFeatures(*(arrays[name] for name in _CACHE_ARRAY_NAMES))


def load_selected_features(description: str) -> Iterator[tuple[str, DatasetFeatures]]:
    """Parse the command line, and yield each kind that it selects with its features."""
    parser = harness.create_argument_parser(description, with_cache=True)
    parser.add_argument("kinds", nargs="*", default=list(_EXTRACTORS), help=", ".join(_EXTRACTORS))
    arguments = parser.parse_args()
    for kind in arguments.kinds:
        yield kind, load_features(kind, arguments.data, arguments.cache)
