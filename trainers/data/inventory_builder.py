"""The last stage of a scan: select one schema, refresh the views, and build the inventory."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from opl.protocol.base_models import FrozenModel
from opl.protocol.errors import InvalidInputError, OplError
from opl.protocol.limits import MIN_SHARED_SAMPLES
from opl.protocol.schema import DataKind, DataSchema
from opl.trainers.core.model import Array, Recipe
from opl.trainers.data import views
from opl.trainers.data.categories import split_columns
from opl.trainers.data.index import LabelSamples, SchemaUsage
from opl.trainers.data.inventory import Inventory, SkippedFile
from opl.trainers.data.ledger import PrivacyLedger
from opl.trainers.data.limits import MAX_SKIPPED_ENTRIES
from opl.trainers.data.loader import SampleLoader, SampleStore
from opl.trainers.data.paths import COLLECTION_FORMATS, format_path, normalise_suffix
from opl.trainers.data.pixel_values import estimate_pixel_range
from opl.trainers.data.rates import compute_rate_ratio, find_rate_problem, select_rate_hz
from opl.trainers.data.source_files import find_source_problem, is_empty_directory
from opl.trainers.data.tables.parser import NO_ROWS_MESSAGE
from opl.trainers.data.transforms import DecodeTarget

_MIN_MAJORITY_RATIO = 2  # of the sample counts of the two most common kinds
_MIN_COLOUR_FRACTION = 0.1  # of images, from which a source counts as colour
# Keys of the index's metadata.
_VIEW_OPTIONS_KEY = "basis"
_SCALING_KEY = "scaling"
_MAX_KEY = 2**63 - 1
# Limits on the data that is read to find the centre and spread of columns.
_MAX_SCALING_VALUES = 100_000
_MAX_SCALING_SAMPLES = 1000
_PIXEL_SELECTION_SHAPE = (59, 59, 1)  # the values taken from each image of more than 8 bits


@dataclass(frozen=True)
class SchemaSelection:
    """The one schema of a source whose files may differ."""

    schema: DataSchema | None
    excluded_schemas: dict[int, str]  # the ID of each incompatible file schema, and the reason


def select_schema(
    usages: list[SchemaUsage], kind: DataKind | None, rate_hz: float
) -> SchemaSelection:
    """Select a schema of `kind`, or of the majority kind. `usages` has the most common first.

    `rate_hz` is the common rate of the tables, or 0 if they have none.
    """
    kind_counts: Counter[DataKind] = Counter()
    for usage in usages:
        kind_counts[usage.schema.kind] += usage.sample_count
    if kind is None and kind_counts:
        kind = _find_majority_kind(kind_counts)
    candidates = [usage for usage in usages if usage.schema.kind == kind]
    # Arrays that programs add have no column names, and take those of the tables beside them.
    schema = max(
        (usage.schema for usage in candidates),
        key=lambda candidate: bool(candidate.columns),
        default=None,
    )
    if schema is not None and kind == "image":
        colour_count = sum(usage.sample_count for usage in candidates if usage.schema.shape[2] == 3)
        channel_count = 3 if colour_count >= _MIN_COLOUR_FRACTION * kind_counts[kind] else 1
        nominal_ranges = filter(None, (usage.schema.pixel_range for usage in candidates))
        schema = DataSchema(
            kind=kind,
            shape=(*schema.shape[:2], channel_count),
            pixel_range=next(nominal_ranges, None),
        )
    if schema is not None and kind == "series":
        schema = _select_series_rate(schema, candidates, rate_hz)
    excluded_schemas = {}
    for usage in usages:
        if reason := _find_incompatibility(usage.schema, kind, schema):
            excluded_schemas[usage.schema_id] = reason
    return SchemaSelection(schema, excluded_schemas)


def _select_series_rate(
    schema: DataSchema, usages: list[SchemaUsage], table_rate_hz: float
) -> DataSchema:
    """Return `schema` at the tables' rate, or else with the rate and the length of the arrays."""
    if table_rate_hz:
        return schema.model_copy(update={"rate_hz": table_rate_hz})
    counts_by_rate: Counter[float] = Counter()
    for usage in usages:
        counts_by_rate[usage.schema.rate_hz] += usage.sample_count
    rate_hz = select_rate_hz(counts_by_rate)
    step_count = next(
        candidate.shape[0]
        for candidate in (schema, *(usage.schema for usage in usages))
        if compute_rate_ratio(candidate.rate_hz, rate_hz) == 1
    )
    return schema.model_copy(update={"rate_hz": rate_hz, "shape": (step_count, schema.shape[1])})


def _find_majority_kind(kind_counts: Counter[DataKind]) -> DataKind:
    (kind, sample_count), *other_kinds = kind_counts.most_common(2)
    for other_kind, other_count in other_kinds:
        if sample_count < _MIN_MAJORITY_RATIO * other_count:
            raise InvalidInputError(
                f"the data has {sample_count} samples of kind {kind} and {other_count} of kind"
                f" {other_kind}; set data.kind to the one to learn from"
            )
    return kind


def _find_incompatibility(
    file_schema: DataSchema, kind: DataKind | None, schema: DataSchema | None
) -> str:
    """Return why files with `file_schema` do not fit `schema`, or an empty string."""
    if schema is None or file_schema.kind != kind:
        return f"file has samples of kind {file_schema.kind}, expected kind {kind}"
    numeric_columns = split_columns(schema.columns)[0]  # a category may be missing
    if file_schema.columns:
        for column in numeric_columns:
            if column not in file_schema.columns:
                return f"file has no numbers in column {column!r}, unlike the other files"
    elif kind in ("rows", "series") and file_schema.shape[-1] not in (
        schema.shape[-1],
        len(numeric_columns),
    ):
        return f"file has {file_schema.shape[-1]} columns, the other files have {schema.shape[-1]}"
    return find_rate_problem(file_schema.rate_hz, schema.rate_hz)


def refresh_views(
    store: SampleStore,
    ledger: PrivacyLedger,
    selection: SchemaSelection,
    shared_labels: tuple[str, ...] | None,
) -> Iterator[float]:
    """Update the ledger and the view of each stale label, and yield progress from 0 to 1."""
    index = store.index
    labels = set(index.get_stale_labels())
    view_options = repr((shared_labels, sorted(selection.excluded_schemas)))
    if ledger.min_samples != MIN_SHARED_SAMPLES:
        view_options += f" {ledger.min_samples}"
    has_new_options = index.get_metadata(_VIEW_OPTIONS_KEY) != view_options
    if has_new_options:
        labels.update(index.get_labels())
    ledger.resolve_unknown_views(labels)
    updates = []
    for position, label in enumerate(sorted(labels)):
        samples = LabelSamples(index, label, selection.excluded_schemas)
        may_share = shared_labels is None or label in shared_labels
        refresher = views.ViewRefresher(index, ledger, samples)
        progress = position / len(labels)
        updates.append((yield from refresher.refresh_view(may_share, has_new_options, progress)))
    # Other jobs run between the yields, and must see only views that the ledger has committed.
    ledger.connection.commit()
    if updates:
        # A relabelled sample stays in the cache.
        removed_keys = np.concatenate([update.removed_keys for update in updates])
        added_keys = np.concatenate([update.added_keys for update in updates])
        store.cache.remove_samples(removed_keys[~np.isin(removed_keys, added_keys)].tolist())
    for update in updates:
        views.save_view(index, update)
    index.set_metadata(_VIEW_OPTIONS_KEY, view_options)


def build_inventory(
    store: SampleStore, selection: SchemaSelection, previous_inventory: Inventory
) -> Inventory:
    """Build the inventory from the refreshed views."""
    summaries = views.load_view_summaries(store.index)
    sharing = {label: summary.sharing for label, summary in summaries.items()}
    shared = {label: status for label, status in sharing.items() if status.shared_count}
    unshared = {label: status for label, status in sharing.items() if status.unshared_count}
    skipped_count, skipped_files = _list_skipped_files(store, selection)
    schema = selection.schema
    problem = ""
    if not summaries:
        schema = None
        problem = f"{format_path(store.root)} has no usable samples"
        if is_empty_directory(store.root):
            problem = find_source_problem(store.root)
        if skipped_files:
            problem += f"; {skipped_files[0].path}: {skipped_files[0].reason}"
    elif schema and (schema.kind in ("rows", "series") or schema.pixel_range):
        # Peers see the schema, so it is based on the labels that may be shared, if any. It does
        # not depend on the shared view or the split, which differ with the order of arrival.
        labels = [
            label
            for label, status in sharing.items()
            if status.shared_count + status.unshared_count >= MIN_SHARED_SAMPLES
        ]
        sources = [
            LabelSamples(store.index, label, selection.excluded_schemas)
            for label in labels or summaries
        ]
        try:
            schema = _update_scaling(store, schema, sources)
        except OplError:
            if not store.mismatched_files:
                raise
            # A file changed during the scan. It counts as waiting, so another scan follows.
            schema = previous_inventory.schema_
    return Inventory(
        schema_=schema,
        labels={label: summary.sample_count for label, summary in summaries.items()},
        shared={label: status.shared_count for label, status in shared.items()},
        unshared={label: status.unshared_count for label, status in unshared.items()},
        needed={label: status.needed_count for label, status in unshared.items()},
        version=views.format_version(
            [(label, summary.key_digest) for label, summary in summaries.items()]
        ),
        shared_version=views.format_version(
            [(label, status.shared_digest) for label, status in shared.items()]
        ),
        removal_token=views.get_removal_token(store.index, shared=False),
        shared_removal_token=views.get_removal_token(store.index, shared=True),
        unverified_logs=len(store.index.get_unverified_files()),
        skipped=skipped_files,
        skipped_count=skipped_count,
        waiting=len(store.index.get_incomplete_files().keys() | store.mismatched_files),
        problem=problem,
    )


def has_unreadable_data(store: SampleStore, inventory: Inventory) -> bool:
    """Return whether a file that `inventory` skips may hold samples that were not deleted."""
    skipped_count, entries = store.index.get_skipped_entries()
    if inventory.waiting or inventory.skipped_count > skipped_count:
        return True
    for name, reason in entries:
        path = store.root / name
        if normalise_suffix(path.suffix) in COLLECTION_FORMATS and reason != NO_ROWS_MESSAGE:
            return True
        try:
            with path.open("rb") as file:
                file.read(1)
        except OSError:
            return True
    return False


def _list_skipped_files(
    store: SampleStore, selection: SchemaSelection
) -> tuple[int, tuple[SkippedFile, ...]]:
    """Return the number of unreadable or incompatible entries, and the first of them."""
    skipped_count, entries = store.index.get_skipped_entries()
    for schema_id, reason in selection.excluded_schemas.items():
        names = store.index.iter_files_with_schema(schema_id)
        listed_names = list(islice(names, MAX_SKIPPED_ENTRIES - len(entries)))
        entries += [(name, reason) for name in listed_names]
        skipped_count += len(listed_names) + sum(1 for _ in names)
    return skipped_count, tuple(
        SkippedFile(path=format_path(store.root / name), reason=reason) for name, reason in entries
    )


class _StoredScaling(FrozenModel):
    """A scaled schema, which holds while the samples with keys up to `max_key` are the same."""

    basis: str  # a hash of the unscaled schema and those keys
    max_key: int
    scaled_schema: DataSchema


def _update_scaling(
    store: SampleStore, schema: DataSchema, sources: list[LabelSamples]
) -> DataSchema:
    """Return `schema` scaled by the samples with the smallest keys, read only if they changed."""
    shape = _PIXEL_SELECTION_SHAPE if schema.pixel_range else schema.shape
    max_count = _MAX_SCALING_VALUES // math.prod(shape)
    max_count = min(max(max_count, MIN_SHARED_SAMPLES), _MAX_SCALING_SAMPLES)

    def find_keys(max_key: int) -> dict[str, list[int]]:
        return {source.label: source.get_smallest_keys(max_key, max_count) for source in sources}

    if stored_json := store.index.get_metadata(_SCALING_KEY):
        stored = _StoredScaling.model_validate_json(stored_json)
        if stored.basis == views.format_version((schema, find_keys(stored.max_key))):
            return stored.scaled_schema
    smallest_keys = sorted(set().union(*find_keys(_MAX_KEY).values()))
    max_key = smallest_keys[max_count - 1] if len(smallest_keys) > max_count else _MAX_KEY
    keys_by_label = find_keys(max_key)
    stored = _StoredScaling(
        basis=views.format_version((schema, keys_by_label)),
        max_key=max_key,
        scaled_schema=_estimate_column_scaling(store, schema, shape, keys_by_label),
    )
    store.index.set_metadata(_SCALING_KEY, stored.model_dump_json())
    return stored.scaled_schema


def _estimate_column_scaling(
    store: SampleStore,
    schema: DataSchema,
    shape: tuple[int, ...],
    keys_by_label: dict[str, list[int]],
) -> DataSchema:
    """Return `schema` scaled by the given samples, decoded to `shape`, if there are enough."""
    nominal_range = schema.pixel_range
    schema = schema.model_copy(update={"pixel_range": None})
    recipe = Recipe(kind=schema.kind, shape=shape, columns=schema.columns)
    target = DecodeTarget(
        recipe, b"", schema.columns, impute_missing=False, keeps_pixel_values=bool(nominal_range)
    )
    samples = SampleLoader(
        store, target, {label: np.array(keys, np.int64) for label, keys in keys_by_label.items()}
    )
    rows = np.unique(samples.keys, return_index=True)[1]
    if len(rows) < MIN_SHARED_SAMPLES:
        return schema
    values = samples.read_batch(rows)
    if nominal_range:
        pixel_range = estimate_pixel_range(values, nominal_range)
        return schema.model_copy(update={"pixel_range": pixel_range})
    return add_column_scaling(schema, _clip_extreme_sample(values))


def _clip_extreme_sample(samples: Array) -> Array:
    """Clip each column to the range that two samples reach, so that one outlier is not revealed."""
    values = samples.reshape(len(samples), -1, samples.shape[-1])
    is_finite = np.isfinite(values)
    low = np.sort(np.where(is_finite, values, np.inf).min(axis=1), axis=0)[1]
    high = np.sort(np.where(is_finite, values, -np.inf).max(axis=1), axis=0)[-2]
    clipped: Array = np.where(is_finite & (low <= high), values.clip(low, high), np.nan)
    return clipped


def add_column_scaling(schema: DataSchema, samples: Array) -> DataSchema:
    """Add each column's centre and spread, quantised so that similar data gives equal values."""
    values = np.ma.masked_invalid(samples.reshape(-1, samples.shape[-1]).astype(np.float64))
    mean = values.mean(axis=0).filled(0)
    deviation = values.std(axis=0).filled(0)
    # A column that is constant here may vary on other nodes, so its magnitude is its spread.
    deviation = np.where(deviation > 1e-6 * np.abs(mean), deviation, np.maximum(np.abs(mean), 1))
    spread = 4.0 ** np.round(np.log2(deviation) / 2)
    centre = np.round(mean / (2 * spread)) * 2 * spread + 0.0  # adding 0 turns -0 into 0
    # The code of a category needs no scaling, and its mean would tell which categories occur.
    numeric_columns = set(split_columns(schema.columns)[0])
    code_indices = [
        index for index, name in enumerate(schema.columns) if name not in numeric_columns
    ]
    centre[code_indices], spread[code_indices] = 0, 1
    scaling = {"centre": tuple(centre.tolist()), "spread": tuple(spread.tolist())}
    return schema.model_copy(update=scaling)
