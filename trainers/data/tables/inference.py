"""Inferring a table's layout from its column names, its first rows and the data settings."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MAX_COLUMNS
from opl.protocol.schema import DataKind
from opl.trainers.core.model import Array
from opl.trainers.data.categories import CODE_LENGTH, split_columns
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.rates import compute_rate_ratio
from opl.trainers.data.tables.clocks import TIME_WORD_PATTERN, estimate_rate_hz, split_name_words
from opl.trainers.data.tables.column_types import (
    count_runs,
    get_inference_row_count,
    infer_column_types,
    parse_values,
    repeats_label,
)
from opl.trainers.data.tables.layout import (
    ColumnType,
    SeriesEvidence,
    TableEvidence,
    TableLayout,
    TableOrigin,
)
from opl.trainers.data.tables.numbers import (
    detect_decimal_marks,
    is_missing,
    is_number,
    parse_number,
)
from opl.trainers.data.tables.parser import RawTableRow, TableDialect
from opl.trainers.data.tables.policy import TablePolicy
from opl.trainers.data.tables.preview import LABEL_COLUMN_NAMES, TablePreview
from opl.trainers.data.tables.time_series import compute_min_recording_length
from opl.trainers.data.transforms import normalise_column_name

_MAX_AUTOCORRELATION_ROWS = 400
_SERIES_AUTOCORRELATION = 0.5  # between consecutive rows, above which rows are time steps
_MIN_STATE_FRACTION = 0.05  # of a recording's rows, that differ from its most common category
_MAX_CODED_LABELS = 10  # in a last column of integers that may hold the labels
_MAX_LISTED_COLUMNS = 12  # in an error message

_LABEL_CODE_NAME_PATTERN = re.compile(
    r"(label|class|target|category|activity|gesture|species) ?(num(ber)?|code|index|encoded)?"
)
_CATEGORY_TYPES = (ColumnType.CATEGORY, ColumnType.STATE)
_WORD_TYPES = (*_CATEGORY_TYPES, ColumnType.UNIQUE, ColumnType.REMARK)


@dataclass(frozen=True)
class TableContext:
    """What is known about a table apart from its rows."""

    options: DataOptions
    needs_label: bool = False
    label: str | None = None  # of the whole file, unless it has a label column
    is_label_guessed: bool = False  # from the file's name
    policy: TablePolicy = field(default_factory=TablePolicy)
    origin: TableOrigin = field(default_factory=TableOrigin)


def infer_layout(preview: TablePreview, context: TableContext) -> TableLayout:
    """Return the layout of a table, with what it suggests on its own as `evidence`."""
    options = context.options
    names = preview.dialect.names
    types = infer_column_types(preview)
    configured_columns = _get_configured_columns(names, options)
    label_column = _select_label_column(preview, types, configured_columns, context)
    if label_column in configured_columns:
        raise InvalidInputError(
            f"column {names[label_column]!r} holds the labels; take it out of data.columns"
        )
    if context.origin.has_sheet_labels:
        types[-1] = ColumnType.GROUP
    _mark_label_columns(types, preview, label_column, context.label, configured_columns)
    rows = preview.rows[:: max(len(preview.rows) // get_inference_row_count(preview), 1)]
    layout = TableLayout(
        dialect=preview.dialect,
        kind="text",
        features=(),
        label=label_column,
        split=next(iter(_filter_columns(types, ColumnType.SPLIT)), None),
        types=tuple(types),
        origin=context.origin,
    )
    if _is_text_table(types, list(configured_columns), rows, options.kind):
        features = (
            list(configured_columns)
            or _filter_columns(types, ColumnType.TEXT)
            or _filter_columns(types, *_WORD_TYPES)
        )
        layout = layout.model_copy(update={"features": tuple(features)})
    else:
        builder = _NumericLayoutBuilder(preview, rows, layout, configured_columns, options)
        layout = builder.build_with_policy(context)
        rate_ratio = compute_rate_ratio(layout.rate_hz, context.policy.rate_hz)
        layout = layout.model_copy(update={"rate_ratio": rate_ratio})
    value_count = len(layout.features) + CODE_LENGTH * len(layout.categories)
    if not value_count:
        raise InvalidInputError(
            f"table has no column of numbers or text to learn from, among {format_names(names)};"
            " set data.columns"
        )
    if value_count > MAX_COLUMNS:
        raise InvalidInputError(
            f"table has {value_count} feature columns, of which each categorical one counts as"
            f" {CODE_LENGTH}; the limit is {MAX_COLUMNS}"
        )
    return layout


def _get_configured_columns(names: tuple[str, ...], options: DataOptions) -> dict[int, bool]:
    """Return the indices of `data.columns`, each with whether it is given by its code's names."""
    plain_names, coded_names = split_columns(map(normalise_column_name, options.columns or ()))
    return {
        get_column_index(names, name): name in coded_names for name in plain_names + coded_names
    }


def _select_label_column(
    preview: TablePreview,
    types: list[ColumnType],
    feature_columns: dict[int, bool],
    context: TableContext,
) -> int | None:
    """Return the index of `data.label_column`, or else of a column with a usual label name."""
    names = preview.dialect.names
    is_required = context.needs_label and context.label is None
    if context.options.label_column:
        name = normalise_column_name(context.options.label_column)
        if name in names or is_required or context.is_label_guessed:
            return get_column_index(names, name)
        return None
    other_names = [name for column, name in enumerate(names) if column not in feature_columns]
    candidates = [name for name in LABEL_COLUMN_NAMES if name in other_names]
    if "y" in candidates and (len(candidates) > 1 or "x" in other_names):  # `y` is a coordinate
        candidates.remove("y")
    if len(candidates) == 1 or "label" in candidates:
        return names.index(candidates[0])
    if context.origin.has_sheet_labels and (context.label is None or context.is_label_guessed):
        return len(names) - 1
    if not context.needs_label:
        return None
    category_columns = [
        column
        for column in _filter_columns(types, ColumnType.CATEGORY)
        if column not in feature_columns
        and (is_required or count_runs(preview.get_cells(column)) > 1)
    ]
    if not preview.dialect.has_header and len(category_columns) == 1:
        return category_columns[0] if is_required or context.is_label_guessed else None
    if context.is_label_guessed:
        if _holds_few_integers(preview.get_cells(len(names) - 1)):
            category_columns.append(len(names) - 1)
        if candidates := candidates or [names[column] for column in category_columns]:
            raise InvalidInputError(
                f"the file's name or column {candidates[-1]!r} could hold the label;"
                ' set data.label_column, or data.layout = "file_names"'
            )
    if not is_required:
        return None
    if candidates:
        raise InvalidInputError(
            f"columns {candidates[0]!r} and {candidates[1]!r} could both hold labels;"
            " set data.label_column"
        )
    if not preview.dialect.has_header:
        raise InvalidInputError(
            f"table has no header: line {preview.rows[0].line_number} holds values; add a first"
            f" line that names the columns, or set data.label_column, such as to {names[-1]!r}"
        )
    raise InvalidInputError(
        f"table has no column named label; set data.label_column to one of {format_names(names)}"
    )


def _holds_few_integers(cells: Sequence[str]) -> bool:
    values = set(cells)
    is_small_set = 1 < len(values) <= min(_MAX_CODED_LABELS, len(cells) / 3)
    return is_small_set and all(cell.strip().isdigit() for cell in values)


def _mark_label_columns(
    types: list[ColumnType],
    preview: TablePreview,
    label_column: int | None,
    label: str | None,
    configured_columns: dict[int, bool],
) -> None:
    if label_column is not None:
        types[label_column] = ColumnType.LABEL
        labels = preview.get_cells(label_column)
    elif label is not None:
        labels = (label,) * len(preview.rows)
    else:
        return
    code_columns = [
        column
        for column in _filter_columns(types, ColumnType.NUMBER, ColumnType.CLOCK)
        if column not in configured_columns
        and _LABEL_CODE_NAME_PATTERN.fullmatch(split_name_words(preview.dialect.names[column]))
    ]
    for column in _filter_columns(types, ColumnType.CATEGORY) + code_columns:
        # A column without a name may be any spelling of the label.
        name = preview.dialect.names[column] if preview.dialect.has_header else "label"
        if repeats_label(name, preview.get_cells(column), labels):
            types[column] = ColumnType.LABEL_COPY


def get_column_index(names: tuple[str, ...], name: str) -> int:
    if name not in names:
        raise InvalidInputError(
            f"table has no column {name!r}; its columns are {format_names(names)}"
        )
    return names.index(name)


def format_names(names: Sequence[str]) -> str:
    text = ", ".join(repr(name[:30]) for name in names[:_MAX_LISTED_COLUMNS])
    return f"{text}, …" if len(names) > _MAX_LISTED_COLUMNS else text


def _filter_columns(types: Sequence[ColumnType], *accepted_types: ColumnType) -> list[int]:
    return [column for column, column_type in enumerate(types) if column_type in accepted_types]


def _is_text_table(
    types: list[ColumnType],
    configured_columns: list[int],
    rows: list[RawTableRow],
    kind: DataKind | None,
) -> bool:
    if kind in ("text", "rows", "series"):
        return kind == "text"
    used_types = [types[column] for column in configured_columns] or types
    if ColumnType.TEXT not in used_types and used_types.count(ColumnType.CATEGORY) > 1:
        return False
    if configured_columns:
        return set(used_types) <= {ColumnType.TEXT, *_WORD_TYPES}
    if ColumnType.NUMBER not in types:
        return ColumnType.CLOCK not in types or ColumnType.TEXT in types
    # Beside numbers, a sparse column of remarks does not make a table text.
    return any(
        sum(not is_missing(row.cells[column]) for row in rows) > 0.9 * len(rows)
        for column in _filter_columns(types, ColumnType.TEXT)
    )


@dataclass(frozen=True)
class _NumericLayoutBuilder:
    """Completes `base_layout` as a table of rows or a series."""

    preview: TablePreview
    sampled_rows: list[RawTableRow]
    base_layout: TableLayout
    configured_columns: dict[int, bool]
    options: DataOptions

    def build_with_policy(self, context: TableContext) -> TableLayout:
        names = self.preview.dialect.names
        own_types = list(self.base_layout.types)
        own_layout = self._build_layout(own_types, "rows")
        recordings = _split_recordings(own_layout, self.preview)
        for column in _filter_columns(own_types, ColumnType.CATEGORY):
            if any(_changes_often(column, recording) for recording in recordings):
                own_types[column] = ColumnType.STATE
        evidence = TableEvidence(
            label=(context.label or "") if own_layout.label is None else "",
            weight=1 << len(self.preview.rows).bit_length(),
            series=self._assess_series(own_layout, recordings),
            types=tuple(own_types),
        )
        kind = context.policy.kind or (
            "series" if evidence.series in ("strong", "weak") else "rows"
        )
        if self.options.kind in ("rows", "series"):
            kind = self.options.kind
        types = list(map(context.policy.get_column_type, names, own_types))
        if kind != "rows" or tuple(types) != own_layout.types:
            own_layout = self._build_layout(types, kind)
        return own_layout.model_copy(update={"evidence": evidence})

    def _build_layout(self, types: list[ColumnType], kind: DataKind) -> TableLayout:
        preview = self.preview
        if self.configured_columns:
            categories = [
                column
                for column, is_coded in self.configured_columns.items()
                if is_coded or types[column] in (*_WORD_TYPES, ColumnType.LABEL_COPY)
            ]
            features = [column for column in self.configured_columns if column not in categories]
        else:
            features = _filter_columns(types, ColumnType.NUMBER, ColumnType.EMPTY)
            # A category that is constant in each recording describes its setup, not its signal.
            category_types = _CATEGORY_TYPES if kind == "rows" else (ColumnType.STATE,)
            categories = _filter_columns(types, *category_types)
            if not categories and ColumnType.NUMBER not in types:
                features = _filter_columns(types, ColumnType.CLOCK, ColumnType.EMPTY)
        other_columns = set(range(len(types))) - {*features, *categories}
        clock = select_time_column(types, preview, other_columns)
        rate_hz = 0.0
        if kind == "series" and clock is not None:
            rate_hz = estimate_rate_hz(preview.dialect.names[clock], preview.get_cells(clock))
        fields = {
            "kind": kind,
            "features": tuple(features),
            "categories": tuple(categories),
            "marks": infer_decimal_marks(
                preview.dialect, features, self.sampled_rows, self.options
            ),
            "groups": select_group_columns(types, preview, other_columns),
            "clock": clock,
            "rate_hz": rate_hz,
            "types": tuple(types),
        }
        return self.base_layout.model_copy(update=fields)

    def _assess_series(
        self, layout: TableLayout, recordings: list[list[RawTableRow]]
    ) -> SeriesEvidence:
        """Rows are time steps if labels last, and a time column or autocorrelation confirms it."""
        preview = self.preview
        options = self.options
        if options.kind in ("rows", "series"):
            return "strong" if options.kind == "series" else "none"
        has_timestamps = any(
            _changes_in_most_rows(preview.get_cells(column))
            for column in _find_time_columns(layout.types, preview)
            if layout.types[column] is ColumnType.TIME or column not in layout.features
        )
        # A table that is only sorted by label has runs of rows too, so those must fill a window.
        has_explicit_recordings = layout.label is None or (bool(layout.groups) and has_timestamps)
        min_length = options.window
        if has_explicit_recordings:
            min_length = compute_min_recording_length(options.window)
        if not preview.is_complete:
            min_length = min(min_length, len(preview.rows) // 2)
        if not recordings or _compute_lower_median(list(map(len, recordings))) < min_length:
            return "short"
        if layout.origin.sensors or (
            has_timestamps and (has_explicit_recordings or not preview.is_complete)
        ):
            return "strong"
        # A sensor at rest records only noise, so the longest recording of each label is tried.
        longest_by_label = {
            layout.parse_label(rows[0]): rows for rows in sorted(recordings, key=len)
        }
        results = [_assess_smoothness(layout, rows) for rows in longest_by_label.values()]
        if 2 * results.count("strong") >= len(results):
            return "strong"
        longest_result = _assess_smoothness(layout, max(recordings, key=len))
        return "none" if longest_result == "none" else "weak"


def _changes_often(column: int, rows: list[RawTableRow]) -> bool:
    counts = Counter(row.cells[column] for row in rows)
    return len(rows) - max(counts.values()) > _MIN_STATE_FRACTION * len(rows)


def infer_decimal_marks(
    dialect: TableDialect, features: list[int], rows: list[RawTableRow], options: DataOptions
) -> tuple[str, ...]:
    """Infer each feature's mark from its own numbers, then other columns', then the separator."""
    if options.decimal:
        return (options.decimal,) * len(features)
    column_marks = [detect_decimal_marks(row.cells[column] for row in rows) for column in features]
    table_marks = set[str]().union(*column_marks)
    has_commas = any("," in row.cells[column] for row in rows for column in features)
    if not table_marks and not has_commas and dialect.separator != ";":
        table_marks = {"."}
    decimal_marks = []
    for column, marks in zip(features, column_marks, strict=True):
        candidates = marks or table_marks
        if len(candidates) == 1:
            decimal_marks.append(next(iter(candidates)))
        else:
            _reject_ambiguous_numbers(dialect.names[column], column, rows)
            decimal_marks.append("")
    return tuple(decimal_marks)


def _reject_ambiguous_numbers(name: str, column: int, rows: list[RawTableRow]) -> None:
    for row in rows:
        cell = row.cells[column]
        if is_number(cell):
            try:
                parse_number(cell, decimal_mark="")
            except ValueError as error:
                raise InvalidInputError(
                    f"line {row.line_number}: {cell!r:.80} in column {name!r} {error}"
                ) from error


def select_group_columns(
    types: Sequence[ColumnType], preview: TablePreview, candidates: set[int]
) -> tuple[int, ...]:
    """Return those of `candidates` in which a change ends a recording."""
    columns = _filter_columns(types, ColumnType.GROUP, ColumnType.SPLIT)
    for column in _filter_columns(types, ColumnType.ID):
        if not _changes_in_most_rows(preview.get_cells(column)):
            columns.append(column)
    return tuple(column for column in columns if column in candidates)


def _find_time_columns(types: Sequence[ColumnType], preview: TablePreview) -> list[int]:
    """Return the columns of times. A clock in steps of one only numbers the rows."""
    columns = _filter_columns(types, ColumnType.TIME)
    for column in _filter_columns(types, ColumnType.CLOCK):
        steps = np.diff(parse_values(preview.get_cells(column)))
        has_time_name = TIME_WORD_PATTERN.search(split_name_words(preview.dialect.names[column]))
        if has_time_name or ((steps > 0) & (steps != 1)).sum() > len(steps) / 2:
            columns.append(column)
    return columns


def select_time_column(
    types: Sequence[ColumnType], preview: TablePreview, candidates: set[int]
) -> int | None:
    """Prefer a time of day to a number, which may be only its fraction, and both to a date.

    A clock that only its values reveal must be among `candidates`.
    """
    names = preview.dialect.names
    first_cells = preview.rows[0].cells
    return max(
        (
            column
            for column in _find_time_columns(types, preview)
            if types[column] is ColumnType.TIME or column in candidates
        ),
        key=lambda column: (":" in first_cells[column], names[column] != "date"),
        default=None,
    )


def _changes_in_most_rows(cells: Sequence[str]) -> bool:
    return count_runs(cells) > len(cells) / 2


def _split_recordings(layout: TableLayout, preview: TablePreview) -> list[list[RawTableRow]]:
    """Return the runs of rows with equal label and groups, or none if a label is invalid."""
    runs = groupby(
        preview.rows, lambda row: (layout.parse_label(row), layout.get_recording_key(row))
    )
    try:
        recordings = [list(rows) for (label, _), rows in runs if label or layout.label is None]
    except InvalidInputError:
        return []
    if not preview.is_complete and len(recordings) > 1:
        recordings.pop()  # the last recording continues beyond the preview
    return recordings


def _assess_smoothness(layout: TableLayout, rows: list[RawTableRow]) -> SeriesEvidence:
    steps = []
    for row in rows[:_MAX_AUTOCORRELATION_ROWS]:
        with suppress(InvalidInputError):
            steps.append(layout.parse_numbers(row))
    values = np.array(steps)
    if (
        len(values) < 3
        or not values.size
        or _compute_autocorrelation(values) <= _SERIES_AUTOCORRELATION
    ):
        return "none"
    is_valid = np.abs(values) < 1e30
    valid_values = np.where(is_valid, values, 0)
    means = valid_values.sum(axis=0) / np.maximum(is_valid.sum(axis=0), 1)
    centred = np.where(is_valid, valid_values - means, 0)
    basis = np.linalg.qr(np.vander(np.linspace(-1, 1, len(values)), 3))[0]
    residuals = centred - basis @ (basis.T @ centred)  # without a parabolic trend
    return "strong" if _compute_autocorrelation(residuals) > _SERIES_AUTOCORRELATION else "weak"


def _compute_autocorrelation(steps: Array) -> float:
    """Return the median over the columns of the correlation between consecutive `steps`."""
    with np.errstate(all="ignore"):
        values = np.ma.masked_invalid(steps)
        differences = values[1:] - values[:-1]
        correlations = 1 - (differences**2).mean(axis=0) / (2 * values.var(axis=0))
    finite_correlations = np.ma.masked_invalid(correlations).compressed().tolist()
    # The lower median, because a table that is sorted by a column is correlated in that column.
    return _compute_lower_median(finite_correlations) if finite_correlations else 0


def _compute_lower_median(values: Sequence[float]) -> float:
    return sorted(values)[(len(values) - 1) // 2]
