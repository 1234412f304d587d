"""The data for which a node's initial model is made.

Nodes that know of the same data choose the same schema, and so can add up each other's summaries.
"""

import math
from collections import Counter
from collections.abc import Sequence

from opl.protocol.schema import DataSchema
from opl.trainers.core.model import Recipe
from opl.trainers.data.limits import MIN_AUDIO_RATE_HZ
from opl.trainers.data.rates import compute_rate_ratio, find_rate_problem, select_rate_hz
from opl.trainers.models.options import BUILTIN_MODELS, ModelSettings, resolve_model_source

_MAX_POOLED_FRAME_COUNT = 512  # of a peer's audio; a scan never gives more
_MAX_SCALING_VALUE = 1e30  # a peer's larger centre or spread would overflow a float32 feature
# Training starts again only if a column's scale is off by more than this factor, or its centre by
# more than this many spreads.
_MAX_TRAINED_SCALING_ERROR = 4.0


def select_model_schema(
    candidates: Sequence[DataSchema], fleet_schemas: Sequence[DataSchema]
) -> DataSchema:
    """Return the one of `candidates` that most of `fleet_schemas` fit, scaled for all of those.

    `candidates` is the node's own schema alone, if it has one.
    """

    def find_fitting_schemas(schema: DataSchema) -> list[DataSchema]:
        return [other for other in fleet_schemas if _has_columns_of(other, schema)]

    # Arrays have no column names, and take those of the tables that are as wide.
    named_candidates = {
        candidate.model_copy(update={"columns": other.columns})
        for candidate in candidates
        if not candidate.columns
        for other in find_fitting_schemas(candidate)
        if other.columns
    }
    schema = max(
        {candidate for candidate in candidates if candidate.columns} | named_candidates
        or set(candidates),
        key=lambda option: (len(find_fitting_schemas(option)), option.model_dump_json()),
    )
    fitting_schemas = find_fitting_schemas(schema)
    if schema.kind == "audio":
        return _pool_audio_schemas(schema, fitting_schemas)
    if schema.pixel_range:
        ranges = filter(None, (other.pixel_range for other in (schema, *fitting_schemas)))
        lows, highs = zip(*ranges, strict=True)
        return schema.model_copy(update={"pixel_range": (min(lows), max(highs))})
    if schema.kind not in ("rows", "series"):
        return schema
    schema = _select_common_rate(schema, fitting_schemas)
    orders = [
        other.columns for other in fitting_schemas if len(other.columns) == len(schema.columns)
    ]
    columns = min(orders, default=schema.columns)
    scaled_schemas = list(filter(_has_valid_scaling, fitting_schemas)) or [schema]
    scalings = [
        _pool_scalings([_get_scaling(other, columns, index) for other in scaled_schemas])
        for index in range(schema.shape[-1] if _has_valid_scaling(scaled_schemas[0]) else 0)
    ]
    centres, spreads = zip(*scalings, strict=True) if scalings else ((), ())
    return schema.model_copy(update={"columns": columns, "centre": centres, "spread": spreads})


def reorder_columns(schema: DataSchema, columns: tuple[str, ...]) -> DataSchema:
    """Return `schema` with its columns in the order of `columns`, if those are the same ones."""
    if sorted(schema.columns) != sorted(columns):
        return schema
    indices = [schema.columns.index(column) for column in columns]
    changes = {
        name: tuple(values[index] for index in indices)
        for name in ("columns", "centre", "spread")
        if columns and (values := getattr(schema, name))
    }
    return schema.model_copy(update=changes)


def describe_model_inputs(settings: ModelSettings, schema: DataSchema) -> str:
    """Return text that changes whenever, under the same `settings`, the initial model may."""
    source = resolve_model_source(settings.source, schema.kind)
    has_own_input_size = schema.kind in ("image", "text") and source not in BUILTIN_MODELS
    return f"{source} {schema.model_dump_json(exclude={'shape'} if has_own_input_size else None)}"


def is_worth_retraining(current: Recipe, new: Recipe) -> bool:
    """Return whether a trainable model with the recipe `current` is unfit for the data of `new`."""
    if current.pixel_range and new.pixel_range:
        (current_low, current_high), (low, high) = current.pixel_range, new.pixel_range
        return high - low > _MAX_TRAINED_SCALING_ERROR * (current_high - current_low)
    if new.kind not in ("rows", "series"):
        return False
    has_names = bool(current.columns and new.columns)
    if current.shape != new.shape or (has_names and set(current.columns) != set(new.columns)):
        return True
    if compute_rate_ratio(new.rate_hz, current.rate_hz) != 1:
        return True
    for index in range(new.shape[-1]):
        current_index = current.columns.index(new.columns[index]) if has_names else index
        current_mean, current_std = _get_recipe_scaling(current, current_index)
        mean, std = _get_recipe_scaling(new, index)
        error = max(std / current_std, current_std / std, abs(mean - current_mean) / std)
        if error > _MAX_TRAINED_SCALING_ERROR:
            return True
    return False


def _select_common_rate(schema: DataSchema, fleet_schemas: Sequence[DataSchema]) -> DataSchema:
    """Return `schema` with the fleet's rate, and with the window of the nodes that record at it."""
    schemas = [
        other
        for other in fleet_schemas
        if len(other.shape) == len(schema.shape) == 2
        and not find_rate_problem(schema.rate_hz, other.rate_hz)
    ]
    if not (rate_hz := select_rate_hz(Counter(other.rate_hz for other in schemas))):
        return schema
    step_count = schema.shape[0]
    if compute_rate_ratio(schema.rate_hz, rate_hz) != 1:
        step_count = min(
            other.shape[0]
            for other in schemas
            if other.rate_hz and compute_rate_ratio(other.rate_hz, rate_hz) == 1
        )
    return schema.model_copy(update={"rate_hz": rate_hz, "shape": (step_count, schema.shape[1])})


def _pool_audio_schemas(schema: DataSchema, others: Sequence[DataSchema]) -> DataSchema:
    """Return `schema` with the lowest rate and the greatest length of all the schemas.

    A band that only some holders record would tell their labels from the others', and a shorter
    input would cut the clips of some labels.
    """
    valid_others = [
        other
        for other in others
        if other.sample_rate >= MIN_AUDIO_RATE_HZ
        and other.shape[1:] == schema.shape[1:] != ()
        and other.shape[0] <= _MAX_POOLED_FRAME_COUNT
    ]
    schemas = (schema, *valid_others)
    sample_rate = min(other.sample_rate for other in schemas)
    shape = max(other.shape for other in schemas)
    return schema.model_copy(update={"sample_rate": sample_rate, "shape": shape})


def _has_columns_of(schema: DataSchema, reference: DataSchema) -> bool:
    if schema.kind != reference.kind:
        return False
    if schema.columns and reference.columns:
        return set(schema.columns) >= set(reference.columns)
    return schema.kind not in ("rows", "series") or schema.shape[-1:] == reference.shape[-1:]


def _has_valid_scaling(schema: DataSchema) -> bool:
    column_count = len(schema.centre)
    return (
        schema.shape[-1:] == (column_count,) == (len(schema.spread),)
        and len(schema.columns) in (0, column_count)
        and all(abs(centre) < _MAX_SCALING_VALUE for centre in schema.centre)
        and all(1 / _MAX_SCALING_VALUE < spread < _MAX_SCALING_VALUE for spread in schema.spread)
    )


def _get_scaling(schema: DataSchema, columns: tuple[str, ...], index: int) -> tuple[float, float]:
    """Return the centre and the spread, in `schema`, of the column `columns[index]`."""
    if schema.columns and columns:
        index = schema.columns.index(columns[index])
    return schema.centre[index], schema.spread[index]


def _get_recipe_scaling(recipe: Recipe, index: int) -> tuple[float, float]:
    """A single mean or deviation applies to every column."""
    return recipe.mean[index % len(recipe.mean)], recipe.std[index % len(recipe.std)]


def _pool_scalings(scalings: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """Return a centre and a spread that cover `scalings`, rounded as a single node's are.

    The result depends only on the extremes, so that a similar node changes nothing.
    """
    centres, spreads = zip(*scalings, strict=True)
    half_range = (max(centres) - min(centres)) / 2
    spread = 4.0 ** round(math.log2(math.hypot(max(spreads), half_range)) / 2)
    return round((min(centres) + half_range) / (2 * spread)) * 2 * spread, spread
