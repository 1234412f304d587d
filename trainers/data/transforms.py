"""Converting arrays, text and waveforms to the input of a model."""

import sys
import unicodedata
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import log, prod
from typing import Any

import numpy as np

from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MAX_COLUMNS, MAX_SAMPLE_VALUES
from opl.protocol.schema import DataKind, DataSchema
from opl.trainers.core.model import Array, Recipe
from opl.trainers.data import sound
from opl.trainers.data.categories import split_columns
from opl.trainers.data.hashing import hash_to_int64
from opl.trainers.data.limits import MAX_PIXELS, MAX_WINDOW_VALUES
from opl.trainers.data.pixel_values import (
    convert_to_uint8,
    get_nominal_range,
    select_pixel_values,
    stretch_to_uint8,
)
from opl.trainers.data.rates import compute_rate_ratio, find_rate_problem

_SAMPLE_RANKS = {"image": 3, "audio": 2, "series": 2, "rows": 1, "text": 1}
_REAL_DTYPE_KINDS = "biuf"

_MAX_EXACT_SIDE_PIXELS = 64  # a larger image reports the nearest standard side
_STANDARD_SIDES_PIXELS = (64, 96, 128, 160, 224, 320, 480, 640, 1024)

NOT_UTF8_MESSAGE = "is not UTF-8 text; save it again with the encoding UTF-8"  # follows a subject
_MAX_CHARACTERS_PER_TOKEN = 20  # more than any real text has; the rest is not tokenised


@dataclass(frozen=True)
class DecodeTarget:
    """The input format of a model. `recipe` is validated, because it may come from a peer."""

    recipe: Recipe
    tokenizer: bytes = b""
    default_columns: tuple[str, ...] = ()  # the column names of arrays, which carry none
    impute_missing: bool = True
    array_rate_hz: float = 0  # the values per second of arrays, or 0 if that is unknown
    keeps_pixel_values: bool = False  # an image gives some raw values, to measure their range
    keeps_frame: bool = False  # an image gives the pixels of a `Frame`, whose shape varies

    def __post_init__(self) -> None:
        if not _is_valid_recipe(self.recipe):
            raise InvalidInputError(
                f"the model's recipe for {self.recipe.kind} of shape {self.recipe.shape}"
                " is not valid"
            )

    @property
    def dtype(self) -> type:
        if self.keeps_pixel_values:
            return np.float32
        return {"image": np.uint8, "text": np.int32}.get(self.recipe.kind, np.float32)

    @cached_property
    def cache_key(self) -> int:
        """A hash that is equal for targets that decode samples identically."""
        recipe_json = self.recipe.model_dump_json(exclude={"mean", "std", "layout"})
        recipe_json += "raw" * self.keeps_pixel_values
        return hash_to_int64(f"{recipe_json}{self.default_columns}".encode() + self.tokenizer)

    def validate_schema(self, schema: DataSchema) -> None:
        """Raise `InvalidInputError` unless data of `schema` has the model's kind and columns."""
        self.validate_kind(schema.kind)
        if schema.kind in ("rows", "series"):
            self.get_column_indices(schema.columns, schema.shape[-1])
            self.get_rate_ratio(schema.rate_hz)

    def get_rate_ratio(self, rate_hz: float) -> float:
        """Return the steps of a series at `rate_hz` in one step of the model."""
        if problem := find_rate_problem(rate_hz, self.recipe.rate_hz):
            raise InvalidInputError(problem)
        return compute_rate_ratio(rate_hz, self.recipe.rate_hz)

    def validate_kind(self, kind: DataKind) -> None:
        if kind != self.recipe.kind:
            raise InvalidInputError(f"the model takes data of kind {self.recipe.kind}, got {kind}")

    def get_column_indices(self, names: tuple[str, ...], column_count: int) -> list[int]:
        """Return the index in `names` of each column that the model takes.

        If the data or the model has no column names, all `column_count` columns are used in order.
        A categorical column that the data lacks has the index -1; see `take_columns`.
        """
        required_names = [
            normalise_column_name(name) for name in self.recipe.columns or self.default_columns
        ]
        numeric_names = split_columns(required_names or names)[0]
        if not self.recipe.columns and len(numeric_names) == self.recipe.shape[-1]:
            required_names = numeric_names  # a model from another tool takes no codes
        if not names and column_count == len(numeric_names):
            names = tuple(numeric_names)
        if names and required_names:
            indices_by_name = {name: index for index, name in enumerate(names[:column_count])}
            for name in numeric_names:
                if name not in indices_by_name:
                    raise InvalidInputError(
                        f"the model needs column {name!r}, which this data lacks"
                    )
            indices = [indices_by_name.get(name, -1) for name in required_names]
        else:
            indices = list(range(column_count))
        if len(indices) != self.recipe.shape[-1]:
            raise InvalidInputError(
                f"the model takes {self.recipe.shape[-1]} columns, got {len(indices)}"
            )
        return indices

    def fill_missing_values(self, values: Array) -> Array:
        """Replace non-finite values by the recipe's mean, which the model normalises to zero."""
        if self.impute_missing and self.recipe.kind in ("rows", "series"):
            is_finite = np.isfinite(values)
            if not is_finite.all():
                return np.where(is_finite, values, np.array(self.recipe.mean, np.float32))
        return values


def _is_valid_recipe(recipe: Recipe) -> bool:
    shape = recipe.shape
    if len(shape) != _SAMPLE_RANKS[recipe.kind] or prod(shape) > MAX_SAMPLE_VALUES:
        return False
    match recipe.kind:
        case "image":
            return shape[2] in (1, 3)
        case "audio":
            return sound.is_valid_audio_recipe(recipe)
        case "text":
            return True
        case _:
            return len(recipe.columns) in (0, shape[-1]) and len(recipe.mean) in (1, shape[-1])


def take_columns(values: Array, indices: list[int]) -> Array:
    """Return the columns of `values` at `indices`, with zeros for the index -1."""
    columns: Array = values[..., indices]
    if -1 in indices:
        columns[..., np.equal(indices, -1)] = 0
    return columns


def normalise_column_name(text: str) -> str:
    return text.strip().casefold()


def infer_array_schema(
    shape: tuple[int, ...], dtype: np.dtype[np.generic], kind: DataKind | None, rate_hz: float = 0
) -> DataSchema:
    """Return the schema of one sample of `shape` and `dtype`. `kind` is the user's setting."""
    if dtype.kind == "U" and not shape:
        return DataSchema(kind="text", shape=())
    _validate_numeric_sample(shape, dtype)
    if kind == "audio" or (kind is None and sound.is_probably_waveform(shape, rate_hz)):
        return sound.infer_waveform_schema(shape, rate_hz)
    rank = len(shape)
    is_grey_image = rank == 2 and (kind == "image" or (dtype == np.uint8 and kind != "series"))
    if rank == 3 or is_grey_image:
        shape = quantise_image_shape(*_infer_image_shape(shape))
        return DataSchema(kind="image", shape=shape, pixel_range=get_nominal_range(dtype))
    if rank < 2:
        shape = (prod(shape), 1) if kind == "series" or (rate_hz and not kind) else (prod(shape),)
    if shape[-1] > MAX_COLUMNS or prod(shape) > MAX_WINDOW_VALUES:
        raise InvalidInputError(
            f"a sample must have at most {MAX_COLUMNS} columns and {MAX_WINDOW_VALUES} values,"
            f" got shape {shape}"
        )
    if len(shape) == 1:
        return DataSchema(kind="rows", shape=shape)
    return DataSchema(kind="series", shape=shape, rate_hz=rate_hz)


def convert_array(array: Array, target: DecodeTarget) -> Array:
    """Convert one raw sample of any size to the model's input, without imputing missing values."""
    recipe = target.recipe
    if recipe.kind == "text":
        if array.dtype.kind != "U" or array.ndim:
            raise InvalidInputError(
                f"the model takes text, got an array of {array.dtype.name} of shape {array.shape}"
            )
        return tokenize_text(str(array), target)
    _validate_numeric_sample(array.shape, array.dtype)
    if recipe.kind == "image":
        if target.keeps_pixel_values:
            return select_pixel_values(array, recipe.shape)
        pixels = convert_to_uint8(_to_image_values(array), recipe.pixel_range)
        if pixels.shape == recipe.shape or target.keeps_frame:
            return pixels
        from opl.trainers.data.image_transforms import convert_to_image, fit_image

        return fit_image(convert_to_image(pixels), recipe)
    if recipe.kind == "audio":
        sound.infer_waveform_schema(array.shape, target.array_rate_hz)  # validates both
        return sound.convert_waveform(
            [sound.to_waveform(array)], round(target.array_rate_hz), recipe
        )
    if array.ndim == len(recipe.shape) - 1:
        array = array[..., None]
    if array.ndim != len(recipe.shape):
        raise InvalidInputError(
            f"the model takes {recipe.kind} of shape {recipe.shape}, got {array.shape}"
        )
    column_indices = target.get_column_indices(target.default_columns, array.shape[-1])
    with np.errstate(over="ignore"):
        values = take_columns(array, column_indices).astype(np.float32)
    if recipe.kind == "rows":
        return values
    return resample_window(values, recipe.shape[0], target.get_rate_ratio(target.array_rate_hz))


def _validate_numeric_sample(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> None:
    if dtype.kind not in _REAL_DTYPE_KINDS:
        raise InvalidInputError(f"a sample must hold real numbers, got an array of {dtype.name}")
    if len(shape) > 3 or 0 in shape:
        raise InvalidInputError(
            f"a sample must have at most 3 axes and at least one value, got shape {shape}"
        )


def resample_window(window: Array, step_count: int, rate_ratio: float) -> Array:
    """Return `step_count` steps of `window`, each of which spans `rate_ratio` of its own.

    The Fourier transform keeps all frequencies that the lower rate can hold. A filter's roll-off
    would mark the resampled series, and a model would learn that mark.
    """
    if rate_ratio != 1:
        source_count = max(1, min(len(window), round(step_count * rate_ratio)))
        window = resize_window(window, source_count)
        target_count = max(1, round(source_count / rate_ratio))
        mirrored = np.concatenate([window, window[::-1]], dtype=np.float64)  # has no jump
        with np.errstate(invalid="ignore", over="ignore"):  # a column may have no value
            spectrum = np.fft.rfft(mirrored, axis=0, norm="forward")[:target_count]
            # The centre of the first step moves with the length of a step.
            delay = np.pi / 2 * (1 / target_count - 1 / source_count)
            spectrum *= np.exp(1j * delay * np.arange(len(spectrum)))[:, None]
            resampled = np.fft.irfft(spectrum, 2 * target_count, axis=0, norm="forward")
            window = resampled[:target_count].astype(np.float32)
    return resize_window(window, step_count)


def resize_window(window: Array, step_count: int) -> Array:
    """Crop or mirror `window` to `step_count` steps, and interpolate its missing values.

    Unlike resampling, this preserves the time scale.
    """
    excess_steps = len(window) - step_count
    if excess_steps >= 0:
        window = window[excess_steps // 2 :][:step_count]
    else:
        window = np.pad(window, ((0, -excess_steps), (0, 0)), mode="symmetric")
    is_finite = np.isfinite(window)
    if not is_finite.all():
        for column in np.flatnonzero(is_finite.any(axis=0) & ~is_finite.all(axis=0)):
            steps = np.flatnonzero(is_finite[:, column])
            window[:, column] = np.interp(np.arange(step_count), steps, window[steps, column])
    return window


def to_pixels(array: Array) -> Array:
    """Convert `array` to uint8 (height, width, channels) by its own range, for a fingerprint."""
    return stretch_to_uint8(_to_image_values(array))


def _to_image_values(array: Array) -> Array:
    """Return `array` as (height, width, channels). One channel may be in any unit."""
    image_shape = _infer_image_shape(array.shape)
    if array.ndim == 3 and array.shape != image_shape:
        array = array.transpose(1, 2, 0)
    if image_shape[2] > 1 and not (array.dtype.kind == "u" and array.dtype.itemsize <= 2):
        min_value = array.min()
        max_value = array.max()
        if not 0 <= min_value <= max_value <= 255:
            raise InvalidInputError(
                f"pixel values range from {min_value} to {max_value};"
                " save images as uint8, 0 to 255"
            )
    return array.reshape(image_shape)


def _infer_image_shape(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Return the height, width and channel count of an image array of `shape`."""
    if len(shape) == 2:
        shape = (*shape, 1)
    if len(shape) == 3 and shape[2] > 4 and shape[0] in (1, 3):  # channels first, as in PyTorch
        shape = (*shape[1:], shape[0])
    if len(shape) != 3 or shape[2] > 4 or shape[0] * shape[1] > MAX_PIXELS:
        raise InvalidInputError(
            f"an array of shape {shape} is not an image; expected (height, width, 1 to 4 channels)"
            f" with at most {MAX_PIXELS} pixels"
        )
    return shape[0], shape[1], shape[2]


def quantise_image_shape(height: int, width: int, channel_count: int) -> tuple[int, int, int]:
    """Round an image's shape, so that similar cameras give the same schema."""
    if max(height, width) > _MAX_EXACT_SIDE_PIXELS:
        height = _round_to_standard_side(height)
        width = _round_to_standard_side(width)
    return height, width, 3 if channel_count >= 3 else 1


def _round_to_standard_side(side: int) -> int:
    return min(_STANDARD_SIDES_PIXELS, key=lambda standard_side: abs(log(standard_side / side)))


def normalise_text(text: str) -> str:
    """Normalise what editors change implicitly: Unicode form, line endings and whitespace."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def tokenize_text(text: str, target: DecodeTarget) -> Array:
    """Return the token IDs of `text`, truncated or padded with zeros to the recipe's length."""
    (token_count,) = target.recipe.shape
    tokenizer = _load_tokenizer(target.tokenizer, token_count)
    text = normalise_text(text)[: token_count * _MAX_CHARACTERS_PER_TOKEN]
    try:
        token_ids = tokenizer.encode(text).ids[:token_count]
    except Exception as error:  # the only type that tokenizers raises
        raise InvalidInputError(f"the model's tokenizer fails on this text: {error}") from error
    sample = np.zeros(token_count, np.int32)
    sample[: len(token_ids)] = token_ids
    return sample


@lru_cache(maxsize=2)
def _load_tokenizer(tokenizer_json: bytes, token_count: int) -> Any:
    import tokenizers  # a scan does not need it

    try:
        tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json.decode())
        if sys.version_info >= (3, 11):
            tokenizer.padding = None
            tokenizer.truncation = tokenizers.Truncation(max_length=token_count)
            return tokenizer.compile()
        # tokenizers 1.0 does not support Python 3.10
        tokenizer.no_padding()
        tokenizer.enable_truncation(token_count)
        return tokenizer
    except Exception as error:  # the only type that tokenizers raises
        raise InvalidInputError(f"the model's tokenizer cannot be read: {error}") from error
