"""Joining the readings of several sensors into one table, with a row per step of the fastest.

The sensors are separate tables, or one table in long format whose rows each name their sensor.
Readings are spooled to disk, so memory holds only their times.
"""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import Array
from opl.trainers.core.resumable import Resumable
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.sensor_names import (
    is_context_sensor,
    is_motion_sensor,
    normalise_sensor_name,
)
from opl.trainers.data.tables.clocks import estimate_interval, infer_unit_seconds, split_name_words
from opl.trainers.data.tables.column_types import count_runs, infer_column_types
from opl.trainers.data.tables.inference import (
    format_names,
    infer_decimal_marks,
    select_group_columns,
    select_time_column,
)
from opl.trainers.data.tables.layout import ColumnType
from opl.trainers.data.tables.numbers import is_missing, parse_number
from opl.trainers.data.tables.parser import RawTableRow
from opl.trainers.data.tables.preview import LABEL_COLUMN_NAMES, TablePreview
from opl.trainers.data.tables.time_series import parse_timestamp
from opl.trainers.data.tables.workspace import ROWS_PER_STEP, Workspace
from opl.trainers.data.transforms import normalise_column_name

_SENSOR_COLUMN_NAMES = {
    *("sensor", "sensor name", "sensor type", "sensor id", "sensorname", "sensortype", "sensorid"),
    *("channel", "axis", "variable", "measurement", "metric", "field", "signal", "parameter"),
}
_RECORDING_COLUMN = "sequence index"  # a name that marks a group column
_MAX_SENSORS = 128
_MAX_RECORDINGS = 10_000  # in one table
_MAX_REPORTED_ERRORS = 20
_SPOOL_BUFFER_VALUES = 1 << 14
_MAX_GAP_INTERVALS = 10  # over which a sensor is interpolated
_SLOW_SENSOR_FACTOR = 5  # a sensor this much slower may report only changes, and has no gaps
_MIN_SENSOR_RUNS = 8  # in the preview, for sensors to count as interleaved
_MERGE_ADVICE = "set data.merge_sensors = false to read them separately"


@dataclass(frozen=True)
class SensorTable:
    """A table of readings, and the meaning of its columns."""

    preview: TablePreview
    types: list[ColumnType]
    clock: int | None
    label: int | None
    sensor_name: str = ""  # of all rows, unless there is a `sensor_column`
    sensor_column: int | None = None

    @classmethod
    def from_preview(cls, preview: TablePreview, name: str, options: DataOptions) -> "SensorTable":
        names = preview.dialect.names
        types = infer_column_types(preview)
        label_names = [normalise_column_name(options.label_column or "")] * bool(
            options.label_column
        )
        label_names = label_names or [name for name in LABEL_COLUMN_NAMES if name != "y"]
        label = next((names.index(name) for name in label_names if name in names), None)
        if label is not None:
            types[label] = ColumnType.LABEL
        clock = select_time_column(types, preview, set(range(len(names))))
        return cls(preview, types, clock, label, name)

    @property
    def value_columns(self) -> list[int]:
        return [
            column
            for column, column_type in enumerate(self.types)
            if column_type in (ColumnType.NUMBER, ColumnType.EMPTY) and column != self.sensor_column
        ]


def may_be_long_format(preview: TablePreview) -> bool:
    """Return whether a column could name sensors. This test is quick, and rules out most tables."""
    return any(
        split_name_words(name) in _SENSOR_COLUMN_NAMES
        or (not is_missing(cell) and cell[:1].isalpha() and _is_interleaved(preview, column))
        or is_motion_sensor(cell[:40])
        for column, (name, cell) in enumerate(
            zip(preview.dialect.names, preview.rows[0].cells, strict=False)
        )
    )


def _is_interleaved(preview: TablePreview, column: int) -> bool:
    cells = preview.get_cells(column)
    has_few_values = len(set(cells)) <= min(_MAX_SENSORS, len(cells) / 4)
    return has_few_values and count_runs(cells) >= max(_MIN_SENSOR_RUNS, len(cells) / 4)


def find_sensor_column(table: SensorTable) -> int | None:
    """Return the column that names each row's sensor, if the table is in long format."""
    preview = table.preview
    if table.clock is None:
        return None
    if (
        table.label is not None
        and count_runs(preview.get_cells(table.label)) > len(preview.rows) / 8
    ):
        return None  # each row is a sample with its own label
    times = preview.get_cells(table.clock)
    for column, name in enumerate(preview.dialect.names):
        column_type = table.types[column]
        cells = preview.get_cells(column)
        values = set(cells)
        if column in (table.label, table.clock) or len(values) > min(_MAX_SENSORS, len(cells) / 4):
            continue
        if split_name_words(name) in _SENSOR_COLUMN_NAMES:
            is_measured = column_type is ColumnType.NUMBER and not all(map(str.isdigit, values))
            if not is_measured and (column_type is not ColumnType.NUMBER or _is_cyclic(cells)):
                return column
        elif column_type is ColumnType.CATEGORY and (
            any(map(is_motion_sensor, values))
            or (_is_cyclic(cells) and count_runs(times) < 0.6 * len(times))
        ):
            return column
    return None


def _is_cyclic(cells: Sequence[str]) -> bool:
    period = len(set(cells))
    repeat_count = sum(
        first == second for first, second in zip(cells, cells[period:], strict=False)
    )
    return period > 1 and repeat_count > 0.8 * (len(cells) - period)


@dataclass
class _Readings:
    """One sensor's rows on disk. Each is its time, its context's index and its values."""

    table: SensorTable
    path: Path
    width: int
    row_count: int = 0
    recording_starts: list[int] = field(default_factory=list)
    _buffer: "array[float]" = field(default_factory=lambda: array("d"))
    _group_key: object = None
    _first_time: float = math.nan
    _last_time: float = math.nan

    def add_row(self, time: float, context_index: int, values: list[float], key: object) -> None:
        # A small step back is jitter, and a large one is a clock that starts again.
        is_restart = time < (self._first_time + self._last_time) / 2 and (
            self.row_count - self.recording_starts[-1] >= _MIN_SENSOR_RUNS
        )
        if is_restart or key != self._group_key:
            if len(self.recording_starts) == _MAX_RECORDINGS:
                raise InvalidInputError(
                    f"the time goes back more than {_MAX_RECORDINGS} times; sort the rows by time"
                )
            self.recording_starts.append(self.row_count)
            self._group_key = key
            self._first_time = time
        self._last_time = time
        self.row_count += 1
        self._buffer.extend((time, context_index, *values))
        if len(self._buffer) > _SPOOL_BUFFER_VALUES:
            self.flush()

    def flush(self) -> None:
        with self.path.open("ab") as file:
            self._buffer.tofile(file)
        del self._buffer[:]


class _Sensor:
    """The spooled readings of one sensor, divided into recordings."""

    def __init__(self, name: str, readings: _Readings) -> None:
        readings.flush()
        table = self.table = readings.table
        self.name = name
        self.row_count = readings.row_count
        self._readings = readings
        self.bounds = list(pairwise([*readings.recording_starts, readings.row_count]))
        self.times = np.empty(readings.row_count)
        has_values = np.zeros(readings.width - 2, bool)
        for start in range(0, readings.row_count, _SPOOL_BUFFER_VALUES // 4):
            rows = self.read_rows(start, start + _SPOOL_BUFFER_VALUES // 4)
            self.times[start : start + len(rows)] = rows[:, 0]
            has_values |= np.isfinite(rows[:, 2:]).any(axis=0)
        self.value_indices = 2 + np.flatnonzero(has_values)
        names = table.preview.dialect.names
        value_names = [names[column] for column in np.array(table.value_columns, int)[has_values]]
        self.column_names = [f"{name}.{value_name}" for value_name in value_names]
        if value_names == ["value"]:
            self.column_names = [name]
        self.unit_seconds = 0.0
        if table.clock is not None:
            first_cell = table.preview.rows[0].cells[table.clock]
            self.unit_seconds = infer_unit_seconds(
                names[table.clock], first_cell, self.times[:2000]
            )
        for start, end in self.bounds:
            self.times[start:end] = _make_increasing(self.times[start:end])

    @property
    def interval(self) -> float:
        start, end = max(self.bounds, key=lambda bounds: bounds[1] - bounds[0])
        return estimate_interval(self.times[start : min(end, start + 2000)]) or math.inf

    def read_rows(self, start: int, end: int) -> Array:
        width = self._readings.width
        count = (min(end, self.row_count) - start) * width
        values: Array = np.fromfile(self._readings.path, count=count, offset=8 * start * width)
        return values.reshape(-1, width)


def _make_increasing(times: Array) -> Array:
    """Spread readings that share a time, or are out of order, evenly up to the next time."""
    ticks, first_rows = np.unique(np.maximum.accumulate(times), return_index=True)
    if len(ticks) in (1, len(times)):
        return times if len(ticks) > 1 else np.full(len(times), ticks[0])
    interval = (ticks[-1] - ticks[0]) / first_rows[-1]
    end_time = ticks[-1] + interval * (len(times) - first_rows[-1])
    return np.asarray(
        np.interp(np.arange(len(times)), [*first_rows, len(times)], [*ticks, end_time])
    )


class SensorAligner:
    """Collects readings with `add_table`, then writes them as one table."""

    def __init__(self, options: DataOptions, workspace: Workspace) -> None:
        self.errors: list[str] = []  # the first invalid rows
        self._options = options
        self._workspace = workspace
        self._readings: dict[str, _Readings] = {}
        self._contexts: dict[tuple[str, ...], int] = {}  # a row's label and groups, and an index
        self._spooled_bytes = 0

    def add_table(self, table: SensorTable) -> Resumable[None]:
        preview = table.preview
        columns = table.value_columns
        marks = infer_decimal_marks(preview.dialect, columns, preview.rows[:200], self._options)
        context_columns = _get_context_columns(table)
        group_count = len(context_columns) - (table.label is not None)
        readings_by_cell: dict[str, _Readings | None] = {}
        for row_index, row in enumerate(preview.iter_all_rows()):
            if row_index % ROWS_PER_STEP == 0:
                self._workspace.validate_size(self._spooled_bytes)
                yield 0.0
            try:
                if row.error:
                    raise ValueError(row.error)
                cell = "" if table.sensor_column is None else row.cells[table.sensor_column]
                if cell not in readings_by_cell:
                    readings_by_cell[cell] = self._get_readings(table, cell, len(readings_by_cell))
                if readings := readings_by_cell[cell]:
                    time = _parse_time(row, table.clock, row_index)
                    values = _parse_cells(row, columns, marks, table.types)
                    context = tuple(row.cells[column] for column in context_columns)
                    index = self._contexts.setdefault(context, len(self._contexts))
                    readings.add_row(time, index, values, context[:group_count])
                    self._spooled_bytes += 4 * len(values)
            except ValueError as error:
                if len(self.errors) < _MAX_REPORTED_ERRORS:
                    self.errors.append(
                        f"{table.sensor_name} line {row.line_number}: {error}".strip()
                    )

    def _get_readings(self, table: SensorTable, cell: str, cell_count: int) -> _Readings | None:
        if cell_count == _MAX_SENSORS:
            raise InvalidInputError(f"table has more than {_MAX_SENSORS} sensors; {_MERGE_ADVICE}")
        name = table.sensor_name or normalise_sensor_name(cell)[:64]
        if not name or is_context_sensor(name):
            return None
        if name not in self._readings:
            width = 2 + len(table.value_columns)
            self._readings[name] = _Readings(table, self._workspace.create_path(), width)
        return self._readings[name]

    def write_table(self) -> Resumable[tuple[Path, tuple[str, ...]] | None]:
        """Return the joined table and its sensors, or None unless several record at once."""
        sensors = []
        for name, readings in sorted(self._readings.items()):
            if readings.row_count > 1:
                sensors.append(_Sensor(name, readings))
            elif readings.row_count:
                self.errors.append(
                    f"sensor {name!r} has only one reading; check for a typing error"
                )
        sensors = [sensor for sensor in sensors if sensor.column_names]
        if len(sensors) < 2:
            return None
        has_unit = all(sensor.unit_seconds for sensor in sensors)
        if has_unit:
            for sensor in sensors:
                sensor.times *= sensor.unit_seconds
        _validate_row_counts(sensors)
        base = _select_base_sensor(sensors)
        header = [name for sensor in sensors for name in sensor.column_names]
        names = base.table.preview.dialect.names
        header += [names[column] for column in _get_context_columns(base.table)]
        time_name = "row" if base.table.clock is None else "time (s)" if has_unit else "time"
        rows = self._iter_rows(base, sensors)
        if (first_row := next(rows, None)) is None:
            if base.table.sensor_column is not None:
                return None
            raise InvalidInputError(
                f"the sensors {format_names([sensor.name for sensor in sensors])} have no time in"
                f" common; {_MERGE_ADVICE}"
            )
        first_rows: list[list[object]] = [[time_name, _RECORDING_COLUMN, *header], first_row]
        path = yield from self._workspace.write_rows(chain(first_rows, rows))
        return path, tuple(sensor.name for sensor in sensors)

    def _iter_rows(self, base: _Sensor, sensors: list[_Sensor]) -> Iterator[list[object]]:
        contexts = list(self._contexts)
        base_interval = base.interval
        tolerances = [
            math.inf if interval > _SLOW_SENSOR_FACTOR * base_interval else interval
            for interval in (sensor.interval for sensor in sensors)
        ]
        for recording, (start, end) in enumerate(base.bounds):
            matches = [_match_recording(sensor, base, recording) for sensor in sensors]
            for first in range(start, end, 4 * ROWS_PER_STEP):
                last = min(first + 4 * ROWS_PER_STEP, end)
                times = base.times[first:last]
                base_rows = base.read_rows(first, last)
                blocks = [(times - base.times[start]).round(7)[:, None]]
                is_covered = np.ones(len(times), bool)
                for sensor, bounds, tolerance in zip(sensors, matches, tolerances, strict=True):
                    if sensor is base:
                        blocks.append(base_rows[:, base.value_indices])
                    else:
                        blocks.append(_interpolate(sensor, bounds, times))
                        is_covered &= _is_covered(sensor.times[slice(*bounds)], times, tolerance)
                rows = np.hstack(blocks)[is_covered].tolist()
                for row, index in zip(rows, base_rows[is_covered, 1].tolist(), strict=True):
                    yield [row[0], recording, *row[1:], *contexts[int(index)]]


def _get_context_columns(table: SensorTable) -> list[int]:
    """Return the group columns, followed by the label column if there is one."""
    preview = table.preview
    candidates = set(range(len(table.types))) - {table.sensor_column}
    columns = [
        column
        for column in select_group_columns(table.types, preview, candidates)
        if not _is_interleaved(preview, column)  # such as the ID of each sensor's device
    ]
    return columns if table.label is None else [*columns, table.label]


def _parse_time(row: RawTableRow, clock: int | None, row_index: int) -> float:
    if clock is None:
        return row_index
    time = parse_timestamp(row.cells[clock])[0]
    if not abs(time) < 1e30:
        raise ValueError(f"{row.cells[clock][:40]!r} is not a time")
    return time


def _parse_cells(
    row: RawTableRow, columns: list[int], marks: tuple[str, ...], types: list[ColumnType]
) -> list[float]:
    values = []
    for column, mark in zip(columns, marks, strict=True):
        cell = row.cells[column]
        try:
            values.append(math.nan if not cell else float(cell if mark == "." else ""))
        except ValueError:
            try:
                values.append(parse_number(cell, mark))
            except ValueError as error:
                if types[column] is ColumnType.NUMBER:
                    raise ValueError(f"{cell[:40]!r} {error}") from error
                values.append(math.nan)  # a later sensor's column of words
    return values


def _validate_row_counts(sensors: list[_Sensor]) -> None:
    row_counts = [sensor.row_count for sensor in sensors]
    if sensors[0].table.clock is None and min(row_counts) < 0.98 * max(row_counts):
        raise InvalidInputError(
            f"the sensors {format_names([sensor.name for sensor in sensors])} have no time column,"
            f" and from {min(row_counts)} to {max(row_counts)} rows; add one, or {_MERGE_ADVICE}"
        )


def _select_base_sensor(sensors: list[_Sensor]) -> _Sensor:
    """Return the first of the fastest sensors, among those with labels if any has them."""
    candidates = [sensor for sensor in sensors if sensor.table.label is not None] or sensors
    min_interval = min(sensor.interval for sensor in candidates)
    return next(sensor for sensor in candidates if sensor.interval <= 1.2 * min_interval)


def _match_recording(sensor: _Sensor, base: _Sensor, recording: int) -> tuple[int, int]:
    """Return the rows of `sensor` that were recorded along with that recording of `base`."""
    if len(sensor.bounds) == len(base.bounds):
        return sensor.bounds[recording]
    start, end = base.bounds[recording]
    first_rows, end_rows = np.array(sensor.bounds).T
    overlaps = np.minimum(sensor.times[end_rows - 1], base.times[end - 1]) - np.maximum(
        sensor.times[first_rows], base.times[start]
    )
    if np.count_nonzero(overlaps > overlaps.max() / 2) > 1 and overlaps.max() > 0:
        raise InvalidInputError(
            f"sensor {sensor.name!r} has {len(sensor.bounds)} recordings with similar times, and"
            f" {base.name!r} has {len(base.bounds)}; save each recording in its own file"
        )
    return sensor.bounds[int(overlaps.argmax())]


def _interpolate(sensor: _Sensor, bounds: tuple[int, int], times: Array) -> Array:
    start, end = bounds
    low, high = np.searchsorted(sensor.times[start:end], (times[0], times[-1]))
    first = start + max(low - 1, 0)
    last = min(start + high + 1, end)
    values = sensor.read_rows(first, last)[:, sensor.value_indices]
    with np.errstate(all="ignore"):
        return np.stack([np.interp(times, sensor.times[first:last], row) for row in values.T], 1)


def _is_covered(sensor_times: Array, times: Array, interval: float) -> Array:
    """Return which of `times` are near a reading of a sensor that reports every `interval`."""
    following = np.searchsorted(sensor_times, times).clip(max=len(sensor_times) - 1)
    neighbours = sensor_times[np.stack([following, (following - 1).clip(min=0)])]
    is_near: Array = np.abs(neighbours - times).min(axis=0) <= interval * _MAX_GAP_INTERVALS / 2
    return is_near
