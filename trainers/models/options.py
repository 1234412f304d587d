"""The model names and input options that a user can set. Imports no ONNX library."""

from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, FiniteFloat, field_validator

from opl.protocol.base_models import FrozenModel, SettingsTable
from opl.protocol.errors import InvalidInputError
from opl.protocol.schema import DataKind

HUB_PREFIX = "hf:"

# Each built-in model, and the kinds of data that it supports.
BUILTIN_MODELS: dict[str, tuple[DataKind, ...]] = {
    "cnn": ("image", "audio"),
    "vgg16": ("image",),
    "resnet26": ("image",),
    "mobilenetv2": ("image",),
    "cnn1d": ("series", "audio"),
    "mlp": ("rows",),
    "kernels": ("series",),
    "projections": ("rows",),
}

# The commit of each documented hub model, so that all nodes load the same weights.
PINNED_REVISIONS = {
    "hf:timm/mobilenetv3_large_100.ra_in1k": "96f46a1c52932f27492dff66c72378eb99b443a7",
    "hf:timm/mobilenetv4_conv_small.e2400_r224_in1k": "331fb803779522b685cf942e15f914fb6741c1eb",
    "hf:timm/mobilenetv3_small_100.lamb_in1k": "76b303ec28c466e9df37f4745dfb7aef20ab87ae",
    "hf:timm/mobilenetv2_100.ra_in1k": "5afa12513b048c79b9147a5d210e9bdc50035481",
    "hf:timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "hf:facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "hf:openai/whisper-tiny": "169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
    "hf:minishlab/potion-base-8M": "bf8b056651a2c21b8d2565580b8569da283cab23",
    "hf:minishlab/potion-base-32M": "1e5a03f8eeb2c98b928fbbd846f22f816360919f",
    "hf:minishlab/potion-multilingual-128M": "73908c3438cf03b6a01bcb9611d62b23d0726f08",
    "hf:Xenova/all-MiniLM-L6-v2": "751bff37182d3f1213fa05d7196b954e230abad9",
}

_DEFAULT_SOURCES: dict[DataKind, str] = {
    "image": "hf:timm/mobilenetv3_large_100.ra_in1k",
    "audio": "hf:openai/whisper-tiny",
    "text": "hf:minishlab/potion-base-32M",
    "rows": "projections",
    "series": "kernels",
}
_LARGE_SOURCES: dict[DataKind, str] = {
    "image": "hf:facebook/dinov2-small",
    "text": "hf:Xenova/all-MiniLM-L6-v2",
}
# The names that stand for a model of each kind of data.
_SIZE_ALIASES = {"small": _DEFAULT_SOURCES, "large": _DEFAULT_SOURCES | _LARGE_SOURCES}
# With hub models, the sources whose trunk is not trained by default.
FROZEN_SOURCES = (*_SIZE_ALIASES, "kernels", "projections")

SideLength = Annotated[int, Field(ge=1, le=1024)]


class RecipeOptions(FrozenModel):
    """Overrides for a model's input recipe. An unset value comes from the model or the data."""

    size: Annotated[tuple[SideLength, ...], Field(min_length=1, max_length=2)] | None = Field(
        default=None,
        description="An image's side or [height, width], or a text's maximum number of tokens.",
    )
    layout: Literal["channels_first", "channels_last"] | None = Field(
        default=None, description="The order of an ONNX file's input axes."
    )
    mean: Annotated[tuple[float, ...], Field(min_length=1)] | None = Field(
        default=None,
        description="Subtracted from the input: one number, or one for each channel or column. "
        "For images, pixel values up to 255, or fractions as in torchvision.",
    )
    std: Annotated[tuple[Annotated[float, Field(gt=0)], ...], Field(min_length=1)] | None = Field(
        default=None, description="Divides the input, in the same units as the mean."
    )
    # The JSON of the settings identifies a node's initial model, so these are omitted if not set.
    front_end: Literal["relative", "whisper", "kaldi", "decibel", "waveform"] | None = Field(
        default=None,
        exclude_if=lambda value: value is None,
        description="What an ONNX file for sound takes: a waveform or a kind of spectrogram.",
    )
    sample_rate: int | None = Field(
        default=None,
        ge=1000,
        le=384_000,
        exclude_if=lambda value: value is None,
        description="The rate in Hz to which sound is resampled for an ONNX file.",
    )
    output: Literal["scores", "features"] | None = Field(
        default=None,
        exclude_if=lambda value: value is None,
        description="Whether an ONNX file is a classifier or a feature extractor.",
    )
    pixel_range: tuple[FiniteFloat, FiniteFloat] | None = Field(
        default=None,
        exclude_if=lambda value: value is None,
        description="The values of a 16-bit image that an ONNX file takes as black and white.",
    )

    @field_validator("pixel_range")
    @classmethod
    def _validate_order(cls, value: tuple[float, float] | None) -> tuple[float, float] | None:
        if value and value[0] >= value[1]:
            raise ValueError(f"the first value must be below the second, got {list(value)}")
        return value

    @field_validator("size", "mean", "std", mode="before")
    @classmethod
    def _wrap_scalar(cls, value: object) -> object:
        return (value,) if isinstance(value, int | float) else value

    @property
    def image_size(self) -> tuple[int, int] | None:
        """`size` as an image's height and width."""
        return (self.size[0], self.size[-1]) if self.size else None


class ModelSettings(RecipeOptions, SettingsTable):
    """The `[model]` table of a node's settings."""

    source: str | None = Field(
        default=None,
        description="small or large, which choose by the kind of data; a built-in name, an ONNX "
        "file, a directory or hf:OWNER/NAME. The default is small.",
    )


def get_default_model_source(kind: DataKind) -> str:
    return _DEFAULT_SOURCES[kind]


class HubLocation(NamedTuple):
    """The parts of `hf:OWNER/NAME[/FILE.onnx][@REVISION]`."""

    repository: str
    filename: str  # empty if the source names none
    revision: str


def parse_hub_source(source: str) -> HubLocation:
    path, _, revision = source.removeprefix(HUB_PREFIX).partition("@")
    parts = path.split("/")
    repository, filename = path, ""
    if len(parts) > 2 and path.endswith(".onnx") and {"", ".."}.isdisjoint(parts):
        repository, filename = "/".join(parts[:2]), "/".join(parts[2:])
    revision = revision or PINNED_REVISIONS.get(HUB_PREFIX + repository, "main")
    return HubLocation(repository, filename, revision)


def resolve_model_source(source: str | None, kind: DataKind) -> str:
    """Return the model that `source` stands for with data of `kind`. None means `small`."""
    source = source or "small"
    return _SIZE_ALIASES[source][kind] if source in _SIZE_ALIASES else source


def validate_model_source(source: str) -> None:
    """Raise `InvalidInputError` unless `source` is a known name, a hub name or a path."""
    if source in (*_SIZE_ALIASES, *BUILTIN_MODELS) or source.startswith(HUB_PREFIX):
        return
    if source and Path(source).expanduser().exists():
        return
    advice = format_name_suggestion(source) or (
        f"; choose {', '.join((*_SIZE_ALIASES, *BUILTIN_MODELS))}, hf:OWNER/NAME, an ONNX file or "
        "a directory"
    )
    raise InvalidInputError(f"there is no model or file named {source!r}{advice}")


def format_name_suggestion(source: str) -> str:
    """Return "; did you mean NAME?" for a known model similar to `source`, or an empty string."""
    import difflib

    known_names = [
        name for name in (*_SIZE_ALIASES, *BUILTIN_MODELS, *PINNED_REVISIONS) if name != source
    ]
    name_by_spelling = {name: name for name in known_names}
    for name in known_names:
        short_name = name.split("/")[-1].split(".")[0].lower()  # without owner and weights tag
        name_by_spelling[short_name] = name
    matches = difflib.get_close_matches(source.lower(), name_by_spelling, n=1)
    return f"; did you mean {name_by_spelling[matches[0]]}?" if matches else ""
