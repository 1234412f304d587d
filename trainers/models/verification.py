"""Verifies that a peer chose nothing in a trunk that could single out a sample."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from opl.protocol.errors import InvalidInputError, OplError
from opl.protocol.schema import DataSchema
from opl.protocol.shards import compute_digest
from opl.trainers.core.model import Architecture, Model, Trunk
from opl.trainers.data.transforms import DecodeTarget
from opl.trainers.models.import_passes.input_adapter import DEFAULT_TOKEN_COUNT
from opl.trainers.models.options import BUILTIN_MODELS, PINNED_REVISIONS, ModelSettings
from opl.trainers.models.source import (
    create_initial_model,
    infer_recipe_schema,
    rebuild_initial_model,
)

# The fingerprints of pinned hub models at their default sizes, for a node that lacks their files.
# `python -m benchmarks.pinned_trunks` prints them. Keep those that an earlier release builds.
PINNED_FINGERPRINTS: frozenset[str] = frozenset(
    {
        "f167ef04846940aef38297f93fda82dcccf07397",  # mobilenetv3_large
        "583051f6e051dc1cff844b868698cc3086eb3e81",  # dinov2-small
        "81e93dfaeec65f2e2ce4770d924d687e0d511842",  # mobilenetv3_small
        "b8081adf231112960e6a27a07ba80bbc441262e0",  # mobilenetv3_large grid
        "242805dd85e35fc64fca684f17bfbc24437d5e28",  # dinov2-small grid
        "eb23622992a9a5605739abbeaf40c90f0b81183d",  # mobilenetv3_small grid
        "3fb32b10743ffd9fe46ea15149002c123eacc8e5",  # potion-base-32M
        "c288c10da8fc3c9f7b5796ca8728a82d2122f72d",  # all-MiniLM-L6-v2
        "68bdc48bb956e188860678204595e1cf77c0cbdf",  # whisper-tiny 64 frames
        "29e4fefc3bbf969466463d5570f7d57ff3d9db34",  # whisper-tiny 128 frames
        "39272a2c49b979387690103043f1dbd957828749",  # whisper-tiny 256 frames
        "4ee945f8cd7edfb89076fcd0a12cabbccd6f6f4a",  # whisper-tiny 512 frames
    }
)

# The features of a smaller input, or of one that is scaled up further, are easier to invert.
_MIN_BUILTIN_IMAGE_SIDE = 28
_MIN_PRETRAINED_IMAGE_SIDE = 64
_MIN_STEP_COUNT = 32  # of a series or a spectrogram
_MAX_MAGNIFICATION = 16

_FINGERPRINT_LENGTH = 40  # hexadecimal digits


def compute_fingerprint(trunk: Trunk) -> str:
    """Return a digest of `trunk` without the parts of its recipe that only describe the files."""
    architecture = trunk.architecture
    recipe = architecture.recipe.model_copy(
        update={"framing": "centre", "pixel_range": None, "sample_rate": 0}
    )
    digest = replace(trunk, architecture=architecture.model_copy(update={"recipe": recipe})).digest
    layout = architecture.width, architecture.cell_width, architecture.level_index
    return compute_digest(f"{digest} {layout}".encode())[:_FINGERPRINT_LENGTH]


def verify_trunk(
    trunk: Trunk,
    schema: DataSchema,
    settings: ModelSettings,
    seed: int,
    *,
    has_region: bool = False,
) -> None:
    """Raise `InvalidInputError` unless a node in `private` mode may run `trunk` on its data.

    `schema` and `settings` are the node's own, and `seed` is the fleet's. `has_region` means that
    `data.region` is set.
    """
    architecture = trunk.architecture
    DecodeTarget(architecture.recipe, default_columns=schema.columns).validate_schema(schema)
    problem = _describe_revealing_input(architecture, schema)
    if has_region and schema.kind == "image" and architecture.recipe.framing != "whole":
        problem = "it would ignore data.region"
    fingerprint = compute_fingerprint(trunk)
    if not problem and fingerprint in PINNED_FINGERPRINTS:
        return
    for model in _iter_known_models(architecture, schema, settings, seed, is_plausible=not problem):
        is_allowed = not problem or model.trunk.architecture.recipe == architecture.recipe
        if is_allowed and compute_fingerprint(model.trunk) == fingerprint:
            return
        del model  # before the next one is loaded
    raise InvalidInputError(
        f'privacy.mode is "private" on that node, and it cannot verify the model '
        f"{architecture.name:.80} ({problem or 'its weights are trained, or unknown to that node'})"
        '; give that node the same model settings, or privacy.mode="trusted"'
    )


def _iter_known_models(
    architecture: Architecture,
    schema: DataSchema,
    settings: ModelSettings,
    seed: int,
    *,
    is_plausible: bool,
) -> Iterator[Model]:
    """Yield what the node builds itself. With `is_plausible`, it uses the input of the peer."""
    if is_plausible and architecture.name in (*BUILTIN_MODELS, *PINNED_REVISIONS):
        with suppress(OplError, ValueError, IndexError):
            if model := rebuild_initial_model(architecture, seed):
                yield model
                del model
    if settings == ModelSettings():
        return
    schemas = [infer_recipe_schema(architecture.recipe)] if is_plausible else []
    for candidate in dict.fromkeys([*schemas, schema]):
        with suppress(OplError, ValueError, IndexError):
            is_grid = bool(architecture.cell_width)
            yield create_initial_model(settings, candidate, seed, is_single_label=is_grid)


def _describe_revealing_input(architecture: Architecture, schema: DataSchema) -> str:
    """Return how the recipe isolates a part of each sample, or an empty string."""
    recipe = architecture.recipe
    size, min_size = recipe.shape[0], 1
    match recipe.kind:
        case "image":
            size = min(recipe.shape[:2])
            min_size = _MIN_PRETRAINED_IMAGE_SIDE
            if architecture.name in BUILTIN_MODELS:
                min_size = min(_MIN_BUILTIN_IMAGE_SIDE, min(schema.shape[:2]) // 4 * 4)
        case "text" if size != DEFAULT_TOKEN_COUNT:
            return f"it takes {size} tokens, expected {DEFAULT_TOKEN_COUNT}"
        case "audio" | "series":
            min_size = min(_MIN_STEP_COUNT, schema.shape[0] // 2)
    if size < min_size:
        return f"its input size is {size}, expected at least {min_size}"
    scales = []  # pairs of the recipe's and the data's
    if recipe.pixel_range and schema.pixel_range:
        (low, high), (own_low, own_high) = recipe.pixel_range, schema.pixel_range
        scales.append((high - low, own_high - own_low))
    if recipe.kind in ("rows", "series") and schema.spread:
        target = DecodeTarget(recipe, default_columns=schema.columns)
        for column, index in enumerate(target.get_column_indices(schema.columns, schema.shape[-1])):
            if index >= 0 and recipe.std:
                scales.append((recipe.std[column % len(recipe.std)], schema.spread[index]))
    for scale, own_scale in scales:
        if _MAX_MAGNIFICATION * scale < own_scale:
            return f"it divides by {scale:g}, expected at least {own_scale / _MAX_MAGNIFICATION:g}"
    return ""
