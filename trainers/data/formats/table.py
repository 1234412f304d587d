"""The `CollectionFormat` of tables: rows of numbers and categories, text, or a series."""

import io
import json
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain, groupby, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MAX_LABELS
from opl.protocol.schema import DataSchema
from opl.trainers.core.model import Array
from opl.trainers.core.resumable import Resumable, run_to_completion
from opl.trainers.data.categories import split_columns
from opl.trainers.data.formats.base import (
    UNUSED_FILE,
    FileRole,
    FileScanResult,
    SampleDecoder,
    SampleRecord,
    ScanCheckpoint,
    ScanItem,
    SourceFile,
)
from opl.trainers.data.formats.text import TEXT_SCHEMA, compute_text_fingerprint
from opl.trainers.data.hashing import hash_to_int64
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.limits import MAX_WINDOW_VALUES
from opl.trainers.data.tables.column_types import has_split_column
from opl.trainers.data.tables.conversion import OpenedTable, TableOpener
from opl.trainers.data.tables.inference import TableContext
from opl.trainers.data.tables.layout import ColumnType, RowValue, TableLayout, TableOrigin
from opl.trainers.data.tables.parser import iter_data_rows, iter_lines
from opl.trainers.data.tables.policy import TablePolicy
from opl.trainers.data.tables.reader import ParsedTableRow, TablePosition, TableReader
from opl.trainers.data.tables.time_series import (
    SEGMENT_LENGTH_WINDOWS,
    GapDetectorState,
    TimeGapDetector,
    compute_min_recording_length,
    iter_window_segments,
)
from opl.trainers.data.tables.workspace import Workspace, open_temporary_workspace
from opl.trainers.data.transforms import DecodeTarget, resample_window, take_columns, tokenize_text

_TOTALS_ROW_NAMES = {"total", "totals", "grand total", "sum"}


class _ScanState(NamedTuple):
    """Everything that a scan carries from one row to the next."""

    position: TablePosition | None = None
    labels: tuple[str, ...] = ()
    gap_state: GapDetectorState | None = None
    is_continuation: bool = False  # the row is in a recording that has earlier windows


def _serialize_state(position: TablePosition, *other_fields: object) -> str:
    return json.dumps([position.layout.model_dump_json(), position[1:], *other_fields])


def _parse_state(text: str) -> _ScanState:
    layout_json, location, *other_fields = json.loads(text)
    position = TablePosition(TableLayout.model_validate_json(layout_json), *location)
    return _ScanState(position, *other_fields)


def scan_file(source: SourceFile) -> Resumable[FileScanResult]:
    state = _parse_state(source.checkpoint) if source.checkpoint else _ScanState()
    errors: Sequence[str] = ()
    if state.position:
        reader = TableReader(source.path, state.position)
    else:
        cache = source.cache
        with closing(Workspace(cache.workspace_directory, cache.get_available_bytes)) as workspace:
            table = yield from _open_table(source.path, source.role, source.options, workspace)
            if not (
                source.options.includes_split(source.role.split) or has_split_column(table.preview)
            ):
                return UNUSED_FILE
            role = source.role
            context = TableContext(
                source.options, True, role.label, role.is_label_guessed, source.policy, table.origin
            )
            reader = TableReader.from_preview(table.preview, context)
            errors = table.errors
            if table.origin.is_copy:
                copy_path = cache.get_unpacked_path(source.signature)
                copy_path.parent.mkdir(exist_ok=True)
                reader.path = reader.path.replace(copy_path)
    return FileScanResult(
        _build_schema(reader.layout, source.options.window),
        reader.layout.model_dump_json(),
        chain(errors, _TableScanner(reader, source, state).iter_scan_items()),
    )


def _open_table(
    path: Path, role: FileRole, options: DataOptions, workspace: Workspace
) -> Resumable[OpenedTable]:
    opener = TableOpener(options, workspace)
    if not role.sensor_paths:
        return (yield from opener.open_table(path))
    table = yield from opener.open_sensor_files(dict(role.sensor_paths))
    if table.origin.is_copy or table.preview.path == path:
        return table
    # Only another file of the recording has rows, but the samples are indexed under `path`.
    copy_path = Path(shutil.copyfile(table.preview.path, workspace.create_path()))
    preview = replace(table.preview, path=copy_path)
    return OpenedTable(preview, TableOrigin(is_copy=True), table.errors)


def create_decoder(layout_json: str, target: DecodeTarget) -> SampleDecoder:
    layout = TableLayout.model_validate_json(layout_json)
    layout = layout.with_categories(split_columns(target.recipe.columns)[1])
    converter = _RowConverter(layout, target)

    def decode_rows(content: bytes) -> Array:
        rows = iter_data_rows(iter_lines(io.BytesIO(content)), layout.dialect)
        return converter.convert_values([layout.parse_value(row) for row in rows])

    return SampleDecoder(decode_rows, reads_unpacked_copy=layout.origin.is_copy, allows_append=True)


def iter_inputs(
    path: Path, target: DecodeTarget, options: DataOptions, role: FileRole
) -> Iterator[tuple[int, Array | str]]:
    recipe = target.recipe
    if recipe.kind in ("image", "audio"):
        raise InvalidInputError(f"the model takes data of kind {recipe.kind}, got a table")
    options = options.model_copy(
        update={"kind": recipe.kind, "columns": recipe.columns or options.columns}
    )
    column_types = dict.fromkeys(recipe.columns, ColumnType.NUMBER)
    policy = TablePolicy(types=column_types, rate_hz=recipe.rate_hz)
    with open_temporary_workspace(options) as workspace:
        table = run_to_completion(_open_table(path, role, options, workspace))
        context = TableContext(options, policy=policy, origin=table.origin)
        reader = TableReader.from_preview(table.preview, context)
        converter = _RowConverter(reader.layout, target)
        rows = reader.iter_parsed_rows()
        if options.split and role.split is None:
            rows = (row for row in rows if _is_in_split(row, reader.layout, options))
        if reader.layout.kind == "series":
            yield from _iter_window_inputs(reader, rows, converter, recipe.shape[0])
        else:
            for row in rows:
                yield row.row_index, row.error or converter.convert_values([row.value])


def _is_in_split(row: ParsedTableRow, layout: TableLayout, options: DataOptions) -> bool:
    return bool(row.error) or options.includes_split(layout.parse_split(row.raw_row))


def _iter_window_inputs(
    reader: TableReader,
    all_rows: Iterator[ParsedTableRow],
    converter: "_RowConverter",
    window_length: int,
) -> Iterator[tuple[int, Array | str]]:
    has_window = False
    row_count = reader.layout.get_window_row_count(window_length)
    min_row_count = compute_min_recording_length(window_length)
    get_recording_key = reader.create_recording_key_function(TimeGapDetector(window_length))
    for recording_key, rows in groupby(all_rows, get_recording_key):
        if isinstance(recording_key, str):  # the error of an invalid row
            yield next(rows).row_index, recording_key
            continue
        for windows in iter_window_segments(rows, row_count, min_row_count):
            for window in windows:
                has_window = True
                yield window[0].row_index, converter.convert_values([row.value for row in window])
    if not has_window:
        raise InvalidInputError(f"table has no recording of at least {min_row_count} rows")


def _build_schema(layout: TableLayout, window_length: int) -> DataSchema:
    if layout.kind == "text":
        return TEXT_SCHEMA
    column_count = len(layout.columns)
    if layout.kind == "series" and window_length * column_count > MAX_WINDOW_VALUES:
        raise InvalidInputError(
            f"a window of {window_length} rows of {column_count} columns exceeds"
            f" {MAX_WINDOW_VALUES} values; lower data.window"
        )
    shape = (window_length, column_count) if layout.kind == "series" else (column_count,)
    return DataSchema(kind=layout.kind, shape=shape, columns=layout.columns, rate_hz=layout.rate_hz)


class _TableScanner:
    """Finds the labelled samples in a table.

    Keys are hashes of parsed values, so saving a table in another dialect changes none.
    """

    def __init__(self, reader: TableReader, source: SourceFile, state: _ScanState) -> None:
        self._reader = reader
        self._source = source
        self._initial_state = state
        self._labels = dict.fromkeys(state.labels)  # in order of appearance
        columns = reader.layout.columns
        self._column_order = sorted(range(len(columns)), key=columns.__getitem__)
        self._key_salt = b"%d " % hash_to_int64(repr(sorted(columns)).encode())
        self._size_bytes = max(reader.path.stat().st_size, 1)

    def iter_scan_items(self) -> Iterator[ScanItem]:
        if self._reader.layout.kind == "series":
            yield from self._iter_window_items()
        else:
            yield from self._iter_row_items()
        for label in sorted(self._labels):
            if label.endswith(".") and label[:-1] in self._labels:
                yield f"labels {label!r} and {label[:-1]!r} count as two; check for a typing error"

    def _iter_row_items(self) -> Iterator[ScanItem]:
        for row, next_row in pairwise(chain(self._reader.iter_parsed_rows(), [None])):
            assert row is not None
            if not (next_row and self._is_complete(next_row)):
                yield from self._iter_checkpoints(row, len(self._labels))
            if next_row is None and self._is_totals_row(row):
                yield f"line {row.line_number}: row holds totals, not a sample"
                return
            label, error = self._parse_label(row)
            if label is None and not self._is_selected(row):
                pass
            elif label is None:
                yield error or f"line {row.line_number}: row has no label"
            elif isinstance(row.value, str):
                key = hash_to_int64(row.value.encode())
                yield _create_record([row], label, key, compute_text_fingerprint(row.value))
            elif np.isnan(row.value[0]) and self._has_no_values(row.value):  # the first is faster
                yield f"line {row.line_number}: row has no values"
            else:
                key = self._hash_values([row])
                yield _create_record([row], label, key, fingerprint=key)
            yield row.start / self._size_bytes

    def _iter_window_items(self) -> Iterator[ScanItem]:
        window_length = self._source.options.window
        gap_detector = TimeGapDetector(window_length)
        if self._initial_state.gap_state:
            gap_detector.set_state(self._initial_state.gap_state)
        get_recording_key = self._reader.create_recording_key_function(gap_detector)
        # Rows are read up to a segment ahead, so the state before each recent row is kept.
        row_states: deque[tuple[int, int, GapDetectorState]]
        row_count = self._reader.layout.get_window_row_count(window_length)
        row_states = deque(maxlen=SEGMENT_LENGTH_WINDOWS * row_count + 1)

        def get_group_key(row: ParsedTableRow) -> tuple[tuple[str | None, str], object]:
            row_states.append((row.row_index, len(self._labels), gap_detector.get_state()))
            return self._parse_label(row), get_recording_key(row)

        def iter_checkpoints(row: ParsedTableRow, is_continuation: bool) -> Iterator[ScanItem]:
            _, label_count, gap_state = row_states[row.row_index - row_states[0][0]]
            return self._iter_checkpoints(row, label_count, gap_state, is_continuation)

        for ((label, error), _), rows in groupby(self._reader.iter_parsed_rows(), get_group_key):
            if label is None:  # a log may have no label between activities
                for row in rows:
                    yield from iter_checkpoints(row, is_continuation=False)
                    yield error or row.start / self._size_bytes
            else:
                yield from self._iter_recording_items(label, rows, iter_checkpoints)

    def _iter_checkpoints(
        self,
        row: ParsedTableRow,
        label_count: int,
        gap_state: GapDetectorState | None = None,
        is_continuation: bool = False,
    ) -> Iterator[ScanCheckpoint]:
        """Yield a checkpoint before `row`, unless appending to the file could change that row."""

        def serialize_state() -> str:
            labels = list(islice(self._labels, label_count))
            position = self._reader.get_position(row)
            return _serialize_state(position, labels, gap_state, is_continuation)

        if self._reader.is_resumable and self._is_complete(row):
            yield ScanCheckpoint(row.start, serialize_state)

    def _is_complete(self, row: ParsedTableRow) -> bool:
        return row.start + len(row.raw_row.content) < self._size_bytes

    def _iter_recording_items(
        self,
        label: str,
        rows: Iterator[ParsedTableRow],
        iter_checkpoints: Callable[[ParsedTableRow, bool], Iterator[ScanItem]],
    ) -> Iterator[ScanItem]:
        window_length = self._source.options.window
        first_row = next(rows)
        has_window = first_row.row_index == 0 and self._initial_state.is_continuation
        yield from iter_checkpoints(first_row, has_window)
        row_count = self._reader.layout.get_window_row_count(window_length)
        min_row_count = compute_min_recording_length(window_length)
        all_rows = chain([first_row], rows)
        for windows in iter_window_segments(all_rows, row_count, min_row_count, has_window):
            yield from iter_checkpoints(windows[0][0], has_window)
            has_window = True
            fingerprint = self._hash_values(windows[0])
            for index, window in enumerate(windows):
                # A window that moves to another segment gets a new key, and so a new split.
                key = hash_to_int64(b"%d %d %d" % (fingerprint, index, self._hash_values(window)))
                yield _create_record(window, label, key, fingerprint)
            yield windows[0][0].start / self._size_bytes
        if not has_window:
            yield (
                f"line {first_row.line_number}: label {label!r} lasts fewer than"
                f" {min_row_count} rows,"
                f" too few for data.window = {window_length}"
            )
            yield first_row.start / self._size_bytes

    def _is_selected(self, row: ParsedTableRow) -> bool:
        """Return whether `row` is in the split that is read. Its file's split takes precedence."""
        layout = self._reader.layout
        if layout.split is None or self._source.role.split:
            return True
        return _is_in_split(row, layout, self._source.options)

    def _has_no_values(self, values: list[float]) -> bool:
        number_count = len(self._reader.layout.features)
        return bool(np.isnan(values[:number_count]).all()) and not any(values[number_count:])

    def _is_totals_row(self, row: ParsedTableRow) -> bool:
        first_cell = "".join(row.raw_row.cells[:1]).strip(" :").casefold()
        return first_cell in _TOTALS_ROW_NAMES and first_cell not in self._labels

    def _parse_label(self, row: ParsedTableRow) -> tuple[str | None, str]:
        """Return the label of `row`, if it has one, and an error message, if it is invalid."""
        if row.error:
            return None, row.error
        if not self._is_selected(row):
            return None, ""
        layout = self._reader.layout
        label = self._source.role.label
        try:
            label = label if layout.label is None else layout.parse_label(row.raw_row)
        except InvalidInputError as error:
            return None, f"line {row.line_number}: {error}"
        if label is not None and label not in self._labels:
            self._labels[label] = None
            if len(self._labels) > MAX_LABELS:
                raise InvalidInputError(
                    f"table has more than {MAX_LABELS} labels; check data.label_column"
                )
        return label, ""

    def _hash_values(self, rows: list[ParsedTableRow]) -> int:
        values = _to_float32_array([row.value for row in rows])[:, self._column_order]
        values = values + np.float32(0)  # turns -0 into 0
        return hash_to_int64(self._key_salt + values.tobytes())


def _create_record(
    rows: list[ParsedTableRow], label: str, key: int, fingerprint: int
) -> SampleRecord:
    content = b"".join(row.raw_row.content for row in rows)
    return SampleRecord.from_content(content, rows[0].start, label, key, fingerprint)


class _RowConverter:
    """Converts the values of one sample's rows to the model's input."""

    def __init__(self, layout: TableLayout, target: DecodeTarget) -> None:
        target.validate_kind(layout.kind)
        self._target = target
        self._rate_ratio = target.get_rate_ratio(layout.rate_hz)
        if layout.kind != "text":
            self._column_indices = target.get_column_indices(layout.columns, len(layout.columns))

    def convert_values(self, values: list[RowValue]) -> Array:
        if isinstance(values[0], str):
            return tokenize_text(values[0], self._target)
        recipe = self._target.recipe
        numbers = take_columns(_to_float32_array(values), self._column_indices)
        if recipe.kind == "series":
            return resample_window(numbers, recipe.shape[0], self._rate_ratio)
        row: Array = numbers[0]
        return row


def _to_float32_array(values: list[RowValue]) -> Array:
    with np.errstate(over="ignore"):
        return np.array(values, np.float32)
