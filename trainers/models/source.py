"""Resolves a model source, the value of `--model` or `model.source`, to a model for the data.

The importer and the hub client are imported on demand, because a built-in model needs neither
their start-up time nor their memory.
"""

from pathlib import Path

from opl.protocol.errors import InvalidInputError, OplError
from opl.protocol.limits import MAX_COLUMNS
from opl.protocol.schema import DataSchema
from opl.trainers.core.model import Architecture, Model, Recipe
from opl.trainers.data.transforms import DecodeTarget
from opl.trainers.models.builtin import build_builtin_trunk
from opl.trainers.models.options import (
    BUILTIN_MODELS,
    HUB_PREFIX,
    ModelSettings,
    RecipeOptions,
    resolve_model_source,
    validate_model_source,
)
from opl.trainers.models.recipes import apply_pixel_range, apply_recipe_options, use_whole_frames


def load_model(source: str, schema: DataSchema, *, seed: int, options: RecipeOptions) -> Model:
    """Load `small`, `large`, a built-in name, `hf:OWNER/NAME`, a directory or an ONNX file.

    Only an ONNX file can provide a head with labels. `seed` initialises a built-in model.
    """
    validate_model_source(source)
    source = resolve_model_source(source, schema.kind)
    if source in BUILTIN_MODELS:
        trunk = build_builtin_trunk(source, schema, seed, options.image_size)
        trunk = apply_pixel_range(apply_recipe_options(trunk, options), schema)
        return Model.with_zero_head(use_whole_frames(trunk))
    model = _load_external_model(source, schema, options)
    try:
        DecodeTarget(model.trunk.architecture.recipe).validate_schema(schema)
    except OplError as error:
        raise InvalidInputError(f"model {source} does not fit the data: {error}") from error
    if model.head.labels:  # the importer has decided the range that this head expects
        return model
    return Model(use_whole_frames(apply_pixel_range(model.trunk, schema)), model.head)


def _load_external_model(source: str, schema: DataSchema, options: RecipeOptions) -> Model:
    from opl.trainers.models.importer import import_model
    from opl.trainers.models.pretrained import load_pretrained_model

    if source.startswith(HUB_PREFIX):
        from opl.trainers.models.hub import download_model
        from opl.trainers.models.hub_suggestions import suggest_nearest_model

        model_directory = download_model(source)
        with suggest_nearest_model(source, model_directory):
            return load_pretrained_model(model_directory, source, schema, options)
    path = Path(source).expanduser()
    if path.is_dir():
        return load_pretrained_model(path, path.resolve().name, schema, options)
    return import_model(path, options, schema)


def create_initial_model(
    settings: ModelSettings, schema: DataSchema, seed: int, *, is_single_label: bool = False
) -> Model:
    """Load the model that a node starts learning from.

    For a single label, a pretrained image trunk becomes a grid, which detects local anomalies.
    """
    source = resolve_model_source(settings.source, schema.kind)
    model = load_model(source, schema, seed=seed, options=settings)
    if not (is_single_label and schema.kind == "image" and model.trunk.architecture.pretrained):
        return model
    from opl.trainers.models.patch_grid import GRID_IMAGE_SIDES, build_patch_grid_trunk

    if settings.size is None and source in GRID_IMAGE_SIDES:
        del model
        options = settings.model_copy(update={"size": (GRID_IMAGE_SIDES[source],)})
        model = load_model(source, schema, seed=seed, options=options)
    grid_trunk = build_patch_grid_trunk(model.trunk)
    return Model.with_zero_head(grid_trunk) if grid_trunk else model


def infer_recipe_schema(recipe: Recipe) -> DataSchema:
    """Return the schema of the data for which `recipe` was made."""
    has_scaling = recipe.kind in ("rows", "series")
    return DataSchema(
        kind=recipe.kind,
        shape=recipe.shape,
        columns=recipe.columns,
        rate_hz=recipe.rate_hz,
        centre=recipe.mean if has_scaling else (),
        spread=recipe.std if has_scaling else (),
        sample_rate=recipe.sample_rate,
        pixel_range=recipe.pixel_range,
    )


def rebuild_initial_model(architecture: Architecture, seed: int) -> Model | None:
    """Recreate a peer's initial model from its `architecture`, to avoid transferring it.

    Return None unless the model is built in or is in the local hub cache: a peer must not be able
    to cause a download.
    """
    name = architecture.name
    recipe = architecture.recipe
    if max(recipe.shape, default=0) > MAX_COLUMNS:
        return None
    schema = infer_recipe_schema(recipe)
    options = RecipeOptions(size=recipe.shape[:2] if recipe.kind in ("image", "text") else None)
    if name in BUILTIN_MODELS:
        return load_model(name, schema, seed=seed, options=options)
    if not name.startswith(HUB_PREFIX):
        return None
    from opl.trainers.models.hub import find_cached_model
    from opl.trainers.models.pretrained import load_pretrained_model

    model_directory = find_cached_model(name)
    if model_directory is None:
        return None
    trunk = load_pretrained_model(model_directory, name, schema, options).trunk
    trunk = apply_pixel_range(trunk, schema)
    if recipe.framing == "whole":
        trunk = use_whole_frames(trunk)
    if architecture.cell_width and recipe.kind == "image":
        from opl.trainers.models.patch_grid import build_patch_grid_trunk

        trunk = build_patch_grid_trunk(trunk) or trunk
    return Model.with_zero_head(trunk)
