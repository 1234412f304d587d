"""Assembles rows and windows of sensor readings from messages."""

import json
import math
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MAX_COLUMNS
from opl.protocol.text import format_list
from opl.trainers.core.model import Array
from opl.trainers.data.categories import encode_category, get_code_names, split_columns
from opl.trainers.data.transforms import normalise_column_name

_MAX_DEPTH = 8
_MIN_SERIES_RATE_HZ = 5.0  # slower readings are rows, unless the node's data says otherwise
_RATE_MEASUREMENT_SECONDS = 2.0
# Without a model's columns to select them, fields with these names are not measurements.
_METADATA_PATTERN = re.compile(
    r"(.*[._ ])?(time(stamp)?|ts?|uptime|millis|date|id|seq(uence)?|index|last_seen"
    r"|linkquality|rssi|battery)"
)

_Reading = dict[str, float | str]


@dataclass(frozen=True)
class ReadingsLayout:
    """The form of the node's samples, as far as it is known."""

    columns: tuple[str, ...] = ()
    step_count: int = 128  # of a window
    is_series: bool | None = None


class ReadingsAssembler:
    """Joins readings that arrive separately, such as one topic for each sensor, into rows."""

    def __init__(self, layout: ReadingsLayout) -> None:
        self.layout = layout
        self._columns = tuple(map(normalise_column_name, layout.columns))
        self._is_series = layout.is_series
        self._latest: _Reading = {}
        self._pending_names: set[str] = set()
        self._rows: deque[list[float]] = deque(maxlen=layout.step_count)
        self._new_row_count = 0
        self._first_time: float | None = None

    def add_message(self, name: str, payload: bytes, time: float) -> Iterator[Array]:
        """Yield each row or window that `payload` completes. A bare number is the column `name`."""
        readings = parse_readings(name, payload)
        if self._is_series is None and len(readings) >= self.layout.step_count:
            self._is_series = True  # a sensor may send a whole window, and then sleep
        for reading in readings:
            if "column 1" in reading or "column 1" in self._latest:  # a whole row, never joined
                self._latest.clear()
                self._pending_names.clear()
            if self._pending_names & reading.keys():  # the sensors have begun their next round
                yield from self._complete_row(time)
            if len(self._latest.keys() | reading.keys()) > MAX_COLUMNS:
                self._latest.clear()
                raise InvalidInputError(f"the messages have more than {MAX_COLUMNS} fields")
            self._latest |= reading
            self._pending_names |= reading.keys()
            expected_names = split_columns(self._columns)[0]
            if self._rows and not self._latest.keys() >= {*expected_names}:  # matched by position
                expected_names = list(self._latest)
            if "column 1" in reading or (
                expected_names and self._pending_names >= {*expected_names}
            ):
                yield from self._complete_row(time)

    def _complete_row(self, time: float) -> Iterator[Array]:
        self._pending_names.clear()
        row = self._select_values()
        self._rows.append(row)
        self._new_row_count += 1
        if self._is_series is None:
            self._first_time = time if self._first_time is None else self._first_time
            if (seconds := time - self._first_time) < _RATE_MEASUREMENT_SECONDS:
                return
            self._is_series = self._new_row_count >= _MIN_SERIES_RATE_HZ * seconds
        step_count = self.layout.step_count
        with np.errstate(over="ignore"):
            if not self._is_series:
                yield np.array(row).astype(np.float32)
            elif len(self._rows) == step_count and 2 * self._new_row_count >= step_count:
                self._new_row_count = 0
                yield np.array(self._rows).astype(np.float32)

    def _select_values(self) -> list[float]:
        values = {name: value for name, value in self._latest.items() if isinstance(value, float)}
        if not self._columns:  # in an order that does not depend on the sender's
            names = (name for name in values if not _METADATA_PATTERN.fullmatch(name))
            self._columns = tuple(sorted(names, key=_get_sort_key))
            if not self._columns:
                raise InvalidInputError("the messages hold no numeric reading")
        numeric_names, categorical_names = split_columns(self._columns)
        if missing_names := [name for name in numeric_names if name not in values]:
            is_unnamed = len(values) == 1 or all(name.startswith("column ") for name in values)
            if not is_unnamed or len(values) != len(numeric_names):
                if not self.layout.columns:  # the first message may have been the malformed one
                    self._columns = ()
                    self._rows.clear()
                raise InvalidInputError(
                    f"the model needs {format_list(missing_names):.200}, "
                    f"and the messages have {format_list(list(values)) or 'no number':.200}"
                )
            values = dict(zip(numeric_names, values.values(), strict=True))
        for name in categorical_names:
            if name in self._latest:
                code = encode_category(str(self._latest[name]))
                values.update(zip(get_code_names(name), code, strict=True))
        return [values.get(name, 0.0) for name in self._columns]


def _get_sort_key(name: str) -> str:
    return re.sub(r"[0-9]+", lambda match: match[0].zfill(8), name)


def parse_readings(name: str, payload: bytes) -> list[_Reading]:
    """Return the readings in JSON, or in lines of numbers that are separated by commas."""
    try:
        text = payload.decode("utf-8-sig").strip()
        if text.startswith(("{", "[")):
            document = json.loads(text, parse_int=float)
        else:
            document = [re.split(r"\s*[,;]\s*|\s+", line.strip()) for line in text.splitlines()]
    except (ValueError, RecursionError):
        raise InvalidInputError(
            f"a message must be JSON or numbers, got {payload[:40]!r}"
        ) from None
    is_batch = isinstance(document, list) and all(isinstance(row, list | dict) for row in document)
    readings = []
    for record in document if is_batch else [document]:
        if isinstance(record, list):
            names = [f"column {index}" for index in range(1, len(record) + 1)]
            record = dict(zip([name] if len(record) == 1 else names, record, strict=True))
        readings += _flatten_record(record)
    return readings


def _flatten_record(record: dict[str, Any]) -> list[_Reading]:
    """Return one reading, or one for each element if the record has lists of numbers."""
    fields = dict(_iter_fields(record, "", _MAX_DEPTH))
    lists = {name: value for name, value in fields.items() if isinstance(value, list)}
    if len(fields) > MAX_COLUMNS:
        raise InvalidInputError(f"a message has {len(fields)} fields, over {MAX_COLUMNS}")
    if lists:
        step_count = max(map(len, lists.values()))
        for name, values in list(lists.items()):
            if len(values) < step_count:
                if any(isinstance(value, float) for value in values):
                    raise InvalidInputError(
                        f"a message's lists must have equal lengths, but {name!r:.40} has "
                        f"{len(values)} values and another has {step_count}"
                    )
                del lists[name]  # such as tags
        rows = zip(*lists.values(), strict=True)
        return [dict(zip(lists, map(_parse_value, row), strict=True)) for row in rows]
    return [{name: _parse_value(value) for name, value in fields.items()}]


def _iter_fields(record: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        name = prefix + normalise_column_name(key)
        if not isinstance(value, dict):
            yield name, value
        elif depth:
            yield from _iter_fields(value, f"{name}.", depth - 1)


def _parse_value(value: object) -> float | str:
    if not isinstance(value, str | float | bool):
        return math.nan
    try:
        return float(value)
    except ValueError:
        return str(value)[:256]
