"""The files and configuration of a model directory from the hub. Imports no ONNX library."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import AliasChoices, Field, ValidationError

from opl.protocol.base_models import FrozenModel
from opl.protocol.errors import InvalidInputError, format_validation_error
from opl.trainers.models.options import RecipeOptions

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
TOKENIZER_FILE = "tokenizer.json"
PREPROCESSOR_FILE = "preprocessor_config.json"
# An ONNX encoder, in order of preference. The quantised one is as accurate in half the memory.
ENCODER_FILES = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model.onnx")

# The networks that opl builds from `WEIGHTS_FILE`.
BUILT_NETWORKS = (
    "resnet18",
    "mobilenetv2_100",
    "mobilenetv3_small_100",
    "mobilenetv3_large_100",
    "mobilenetv4_conv_small",
    "dinov2",
    "whisper",
    "model2vec",
)
_FRONT_ENDS = {
    "ASTFeatureExtractor": "kaldi",
    "CedFeatureExtractor": "decibel",
    "WhisperFeatureExtractor": "whisper",
    "Wav2Vec2FeatureExtractor": "waveform",
}


class TimmInputScaling(FrozenModel):
    """Channel statistics for pixel values from 0 to 1. The defaults are ImageNet's."""

    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)


class HubModelConfig(FrozenModel):
    """The fields of `config.json` that opl uses."""

    # timm sets the first key, and transformers the second.
    network: str = Field(default="", validation_alias=AliasChoices("architecture", "model_type"))
    pretrained_cfg: TimmInputScaling = TimmInputScaling()
    num_hidden_layers: int = 0
    head_count: int = Field(
        default=1,
        ge=1,
        validation_alias=AliasChoices("encoder_attention_heads", "num_attention_heads"),
    )
    layer_norm_eps: float = 1e-5


class _PreprocessorConfig(FrozenModel):
    """The fields of transformers' `preprocessor_config.json` that describe a model's input."""

    do_normalize: bool = True
    image_mean: float | tuple[float, ...] | None = None
    image_std: float | tuple[float, ...] | None = None
    crop_size: int | dict[str, int] | None = None
    size: int | dict[str, int] | None = None
    feature_extractor_type: str = ""
    sampling_rate: int | None = None
    num_mel_bins: int | None = None
    max_length: int | None = None
    mean: float | None = None
    std: float | None = None

    def to_option_values(self) -> dict[str, Any]:
        values: dict[str, Any] = {"sample_rate": self.sampling_rate}
        values["front_end"] = _FRONT_ENDS.get(self.feature_extractor_type)
        if self.max_length and self.num_mel_bins:
            values["size"] = (self.max_length, self.num_mel_bins)
        if self.do_normalize and self.mean is not None and self.std:
            values |= {"mean": self.mean, "std": 2 * self.std}  # as AST scales its input
        if size := self.crop_size or self.size:
            sides = size if isinstance(size, dict) else {"shortest_edge": size}
            side = sides.get("shortest_edge")
            if all(shape := (sides.get("height", side), sides.get("width", side))):
                values["size"] = shape
        if self.do_normalize and self.image_mean is not None:
            values |= {"mean": self.image_mean, "std": self.image_std}
        return values


_Config = TypeVar("_Config", bound=FrozenModel)


def read_hub_config(model_directory: Path) -> HubModelConfig:
    return _read_config(model_directory / CONFIG_FILE, HubModelConfig)


def add_preprocessor_options(options: RecipeOptions, model_directory: Path) -> RecipeOptions:
    """Return `options` with its unset values taken from the directory's `PREPROCESSOR_FILE`."""
    path = model_directory / PREPROCESSOR_FILE
    if not path.is_file():
        return options
    values = _read_config(path, _PreprocessorConfig).to_option_values()
    try:
        return RecipeOptions.model_validate(values | options.model_dump(exclude_none=True))
    except ValidationError as error:
        raise InvalidInputError(f"cannot use {path}: {format_validation_error(error)}") from error


def _read_config(path: Path, config_type: type[_Config]) -> _Config:
    try:
        return config_type.model_validate_json(path.read_bytes())
    except OSError as error:
        raise InvalidInputError(
            f"model directory {path.parent} has no readable {path.name}: {error.strerror}"
        ) from error
    except ValidationError as error:
        raise InvalidInputError(f"cannot read {path}: {format_validation_error(error)}") from error
