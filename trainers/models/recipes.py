"""Applies a user's `RecipeOptions` to a trunk's recipe and its input scaling weights."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from opl.protocol.errors import InvalidInputError
from opl.protocol.schema import DataSchema
from opl.trainers.core.model import Array, Recipe, Trunk
from opl.trainers.models.options import RecipeOptions

MEAN_WEIGHT_NAME = "recipe.mean"
STD_WEIGHT_NAME = "recipe.std"
MAX_PIXEL_VALUE = 255.0


def create_scaling_weights(recipe: Recipe) -> dict[str, Array]:
    """Return `mean` and `std` as frozen weights, so that the graph does not depend on them."""
    if recipe.kind == "text":
        return {}
    channel_count = recipe.shape[-1]
    for name, values in (("mean", recipe.mean), ("std", recipe.std)):
        if len(values) not in (1, channel_count):
            raise InvalidInputError(
                f"{name} has {len(values)} values, but the model takes 1 or {channel_count}"
            )
    return {
        MEAN_WEIGHT_NAME: np.full(channel_count, recipe.mean, np.float32),
        STD_WEIGHT_NAME: np.full(channel_count, recipe.std, np.float32),
    }


def apply_recipe_options(trunk: Trunk, options: RecipeOptions) -> Trunk:
    """Return `trunk` with the `mean` and `std` of `options`.

    The size and the layout are fixed by the graph, so `options` must agree with them.
    """
    architecture = trunk.architecture
    recipe = architecture.recipe
    size = options.image_size if recipe.kind == "image" else options.size
    # A waveform's size is in frames of 10 ms, and its shape in samples.
    if size and recipe.front_end != "waveform" and recipe.shape[: len(size)] != size:
        raise InvalidInputError(
            f"model {architecture.name} cannot take the size {format_shape(size)}; "
            f"the supported size is {format_shape(recipe.shape[: len(size)])}"
        )
    if options.layout not in (None, recipe.layout):
        raise InvalidInputError(
            f"the layout of model {architecture.name} is {recipe.layout}, "
            f"and cannot be changed to {options.layout}"
        )
    for name in ("front_end", "sample_rate"):
        requested, actual = getattr(options, name), getattr(recipe, name)
        if requested and (recipe.kind != "audio" or requested != actual):
            raise InvalidInputError(
                f"the {name} of model {architecture.name} cannot be set to {requested}; "
                "that setting is for an ONNX file that takes sound"
            )
    scaling = {
        name: values for name, values in (("mean", options.mean), ("std", options.std)) if values
    }
    if not scaling:
        return trunk
    if recipe.kind == "text":
        raise InvalidInputError(
            f"cannot set {' and '.join(scaling)} for model {architecture.name}, which takes text"
        )
    has_fractions = any(0 < value < 1 for values in scaling.values() for value in values)
    if recipe.kind == "image" and has_fractions:
        scaling = {name: to_pixel_values(values) for name, values in scaling.items()}
    recipe = recipe.model_copy(update=scaling)
    return replace(
        trunk,
        architecture=architecture.model_copy(update={"recipe": recipe}),
        weights={**trunk.weights, **create_scaling_weights(recipe)},
    )


def apply_pixel_range(trunk: Trunk, schema: DataSchema | None) -> Trunk:
    """Return `trunk` with the `pixel_range` of `schema`, if the data has one."""
    if schema is None or schema.pixel_range is None:
        return trunk
    recipe = trunk.architecture.recipe.model_copy(update={"pixel_range": schema.pixel_range})
    return replace(trunk, architecture=trunk.architecture.model_copy(update={"recipe": recipe}))


def use_whole_frames(trunk: Trunk) -> Trunk:
    """Return `trunk` with a recipe that crops nothing from an image."""
    recipe = trunk.architecture.recipe
    if recipe.kind != "image":
        return trunk
    recipe = recipe.model_copy(update={"framing": "whole"})
    return replace(trunk, architecture=trunk.architecture.model_copy(update={"recipe": recipe}))


def to_pixel_values(fractions: Iterable[float]) -> tuple[float, ...]:
    """Convert torchvision's range of 0 to 1 to the image reader's range of 0 to 255."""
    return tuple(MAX_PIXEL_VALUE * fraction for fraction in fractions)


def format_shape(shape: tuple[int | None, ...]) -> str:
    """Format `shape` like "32×any×3", where "any" is a dynamic dimension."""
    return "×".join(str(dimension or "any") for dimension in shape)
