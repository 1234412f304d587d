"""Loads a pretrained trunk from a model directory in the hub's layout, without PyTorch."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from opl.protocol.errors import InvalidInputError, OplError
from opl.protocol.schema import DataSchema
from opl.trainers.core.model import Array, Model, Recipe, Trunk
from opl.trainers.data.sound import WIDEBAND_COLUMN_COUNT, WIDEBAND_RATE_HZ
from opl.trainers.models import networks, transformers
from opl.trainers.models.builder import TrunkBuilder
from opl.trainers.models.hub_layout import (
    BUILT_NETWORKS,
    ENCODER_FILES,
    TOKENIZER_FILE,
    WEIGHTS_FILE,
    HubModelConfig,
    add_preprocessor_options,
    read_hub_config,
)
from opl.trainers.models.importer import import_model
from opl.trainers.models.options import HUB_PREFIX, RecipeOptions, parse_hub_source
from opl.trainers.models.recipes import (
    MEAN_WEIGHT_NAME,
    STD_WEIGHT_NAME,
    apply_recipe_options,
    to_pixel_values,
)
from opl.trainers.models.token_table import build_token_table_trunk
from opl.trainers.models.validation import validate_trunk

_TIMM_NETWORK_BUILDERS = {
    "resnet18": networks.build_resnet18,
    "mobilenetv2_100": networks.build_mobilenetv2,
    "mobilenetv3_small_100": networks.build_mobilenetv3_small,
    "mobilenetv3_large_100": networks.build_mobilenetv3_large,
    "mobilenetv4_conv_small": networks.build_mobilenetv4_small,
}
# The size at which the networks were trained. Upscaling smaller images to it gives the best result.
_DEFAULT_IMAGE_SIZE = (224, 224)


def load_pretrained_model(
    model_directory: Path, name: str, schema: DataSchema, options: RecipeOptions
) -> Model:
    """Load the weights or the ONNX encoder in `model_directory` as the model `name`."""
    filename = parse_hub_source(name).filename if name.startswith(HUB_PREFIX) else ""
    candidate_paths = (
        model_directory / path for path in ((filename,) if filename else ENCODER_FILES)
    )
    encoder_path = next(filter(Path.is_file, candidate_paths), None)
    has_weights = not filename and (model_directory / WEIGHTS_FILE).is_file()
    config = (
        read_hub_config(model_directory) if has_weights or not encoder_path else HubModelConfig()
    )
    if config.network in BUILT_NETWORKS:
        trunk = apply_recipe_options(_load_trunk(model_directory, config, schema, options), options)
    elif encoder_path:
        options = add_preprocessor_options(options, model_directory)
        trunk = import_model(encoder_path, options, schema).trunk
    else:
        raise InvalidInputError(
            f"model directory {model_directory} has no {' or '.join(ENCODER_FILES)}. opl builds "
            f"{', '.join(BUILT_NETWORKS)} from their weights, but not "
            f"{config.network or 'this network':.80}; export that model to ONNX"
        )
    architecture = trunk.architecture.model_copy(update={"name": name, "pretrained": True})
    return Model.with_zero_head(replace(trunk, architecture=architecture))


def _load_trunk(
    model_directory: Path, config: HubModelConfig, schema: DataSchema, options: RecipeOptions
) -> Trunk:
    path = model_directory / WEIGHTS_FILE
    try:
        with safe_open(path, "numpy") as weights_file:

            def read_weight(name: str) -> Array:
                weight: Array = weights_file.get_tensor(name)
                return weight.astype(np.float32, copy=False)

            if config.network == "model2vec":
                tokenizer = (model_directory / TOKENIZER_FILE).read_bytes()
                trunk = build_token_table_trunk(weights_file, tokenizer, options)
            elif config.network == "whisper":
                trunk = _build_audio_trunk(read_weight, config, schema, options)
            else:
                trunk = _build_image_trunk(read_weight, config, options)
        validate_trunk(trunk)
    except (OSError, TypeError, ValueError, SafetensorError, OplError) as error:
        raise InvalidInputError(f"cannot read {path} as {config.network}: {error}") from error
    return trunk


def _build_audio_trunk(
    read_weight: transformers.WeightReader,
    config: HubModelConfig,
    schema: DataSchema,
    options: RecipeOptions,
) -> Trunk:
    if schema.kind != "audio":
        raise InvalidInputError(f"the model takes data of kind audio, got {schema.kind}")
    recipe = Recipe(
        kind="audio",
        shape=((options.size or schema.shape)[0], WIDEBAND_COLUMN_COUNT),
        sample_rate=min(options.sample_rate or schema.sample_rate, WIDEBAND_RATE_HZ),
        front_end="wideband",
    )
    builder = TrunkBuilder(recipe)
    width = transformers.build_whisper_encoder(builder, read_weight, config)
    trunk = builder.build_trunk(config.network, width)
    level_index = width - transformers.WHISPER_LEVEL_FEATURE_COUNT
    architecture = trunk.architecture.model_copy(update={"level_index": level_index})
    return replace(trunk, architecture=architecture)


def _build_image_trunk(
    read_weight: transformers.WeightReader, config: HubModelConfig, options: RecipeOptions
) -> Trunk:
    recipe = Recipe(
        kind="image",
        shape=(*(options.image_size or _DEFAULT_IMAGE_SIZE), 3),
        mean=to_pixel_values(config.pretrained_cfg.mean),
        std=to_pixel_values(config.pretrained_cfg.std),
    )
    builder = TrunkBuilder(recipe)
    if config.network == "dinov2":
        width = transformers.build_dinov2(builder, read_weight, config)
    else:
        width = _TIMM_NETWORK_BUILDERS[config.network](builder, builder.add_input_scaling())
        for name in builder.weights.keys() - {MEAN_WEIGHT_NAME, STD_WEIGHT_NAME}:
            builder.weights[name] = read_weight(name)
    return builder.build_trunk(config.network, width)
