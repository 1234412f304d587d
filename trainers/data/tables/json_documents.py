"""Converting a JSON document to a table: arrays of records or rows, columns, and recordings."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, TypeAlias

from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MAX_COLUMNS
from opl.trainers.core.resumable import Resumable
from opl.trainers.data.limits import MAX_TABLE_COLUMNS
from opl.trainers.data.sensor_names import parse_sensor_name
from opl.trainers.data.split_names import get_split
from opl.trainers.data.tables.parser import NO_ROWS_MESSAGE, flatten_record
from opl.trainers.data.tables.workspace import Workspace, format_cell
from opl.trainers.data.transforms import normalise_column_name

_Events: TypeAlias = Iterator[tuple[str, Any]]
_KeyPath: TypeAlias = tuple[str, ...]
_Record: TypeAlias = dict[str, Any]

_MAX_DEPTH = 32
_MAX_VALUES = 1_500_000  # in memory at once: one record, or a document of columns
_OUTLINE_ITEMS = 256  # of each array, from which the document's structure is inferred
_MIN_RECORDING_STEPS = 8
_NAME_KEYS = ("sensors", "columns", "channels", "fields", "header", "axes")
_LABEL_KEYS = ("label", "class", "activity", "gesture", "category", "target")
_END_EVENTS = ("end_map", "end_array")
_CHUNK_BYTES = 1 << 16
_ESCAPE_PATTERN = re.compile(rb"\\.", re.DOTALL)
_STRING_OR_NON_FINITE_PATTERN = re.compile(rb'("(?:[^"\\]+|\\.)*"?)|NaN|-?Infinity', re.DOTALL)


class _ValueBuilder:
    """Builds values from a parser's events, within limits on depth and size."""

    def __init__(self, events: _Events, max_items: int = _MAX_VALUES) -> None:
        self._events = events
        self._max_items = max_items  # of an array; the rest is discarded
        self._value_count = 0

    def build_value(self, event: str, value: Any, depth: int = 0) -> Any:
        self._value_count += 1
        if self._value_count > _MAX_VALUES or depth > _MAX_DEPTH:
            raise InvalidInputError(
                f"a JSON value has more than {_MAX_VALUES} parts or {_MAX_DEPTH} levels;"
                " save the data as an array of records, or as CSV"
            )
        if event == "start_map":
            record = {}
            for event, key in self._events:
                if event == "end_map":
                    break
                record[key] = self.build_value(*next(self._events), depth + 1)
            return record
        if event != "start_array":
            return value
        items: list[Any] = []
        for event, value in self._events:
            if event == "end_array":
                break
            if len(items) < self._max_items:
                items.append(self.build_value(event, value, depth + 1))
            else:
                _skip_value(event, self._events)
        return items


def _skip_value(event: str, events: _Events) -> None:
    depth = int(event.startswith("start_"))
    while depth:
        event, _ = next(events)
        depth += event.startswith("start_") - (event in _END_EVENTS)


def _iter_standard_chunks(file: IO[bytes]) -> Iterator[bytes]:
    """Yield `file` with null for each NaN and Infinity, which Python writes and ijson rejects."""
    opening_quote = b""  # of a string that continues from the previous chunk
    while chunk := bytearray(file.read(_CHUNK_BYTES)):
        # A chunk must not end inside an escape sequence or one of those constants.
        while chunk[-1] in b"\\-NaInfit" and (extension := file.read(63)):
            chunk += extension
        content = opening_quote + chunk
        if b"NaN" in content or b"Infinity" in content:
            content = _STRING_OR_NON_FINITE_PATTERN.sub(lambda match: match[1] or b"null", content)
        yield content[len(opening_quote) :]
        opening_quote = b'"' * (_ESCAPE_PATTERN.sub(b"", content).count(b'"') % 2)


def _iter_events(path: Path) -> _Events:
    import ijson

    with path.open("rb") as file:
        if file.read(3) != b"\xef\xbb\xbf":
            file.seek(0)
        try:
            source = ijson.from_iter(_iter_standard_chunks(file))
            yield from ijson.basic_parse(source, use_float=True, multiple_values=True)
        except (ijson.JSONError, UnicodeError) as error:
            reason = (
                error.args[0].decode(errors="replace")
                if (isinstance(error.args[0], bytes))
                else str(error)
            )
            raise InvalidInputError(
                f"file is not valid JSON: {' '.join(reason.split()[:16]):.120}"
            ) from error


def convert_json(path: Path, workspace: Workspace) -> Resumable[Path]:
    """Convert the UTF-8 document at `path`, and return the copy."""
    names: dict[str, None] = {}

    def iter_rows() -> Iterator[list[str]]:
        for record in _iter_records(path):
            cells = flatten_record(record, format_cell)
            if not cells.keys() <= names.keys():
                names.update(dict.fromkeys(cells))
                if len(names) > MAX_TABLE_COLUMNS:
                    raise InvalidInputError(f"table has more than {MAX_COLUMNS} columns")
            yield [cells.get(name, "") for name in names]

    # The header is known only after the last record.
    body_path = yield from workspace.write_rows(iter_rows())
    if not names:
        raise InvalidInputError(NO_ROWS_MESSAGE)
    with body_path.open(encoding="utf-8", newline="") as body:
        rows = (row + [""] * (len(names) - len(row)) for row in csv.reader(body, "excel-tab"))
        try:
            return (yield from workspace.write_rows(chain([list(names)], rows)))
        except csv.Error as error:
            raise InvalidInputError(f"table has an overlong cell ({error})") from error


def _iter_records(path: Path) -> Iterator[_Record]:
    events = _iter_events(path)
    first_event = next(events, None)
    if first_event is None:
        raise InvalidInputError(NO_ROWS_MESSAGE)
    if first_event[0] == "start_array":
        yield from _iter_array_records(_iter_items(events), {})
        if next(events, None):
            raise InvalidInputError("file has several JSON arrays; join them into one")
        return
    outline = _ValueBuilder(events, _OUTLINE_ITEMS).build_value(*first_event)
    if next(events, None):  # JSON Lines
        yield from _iter_array_records(_iter_items(_iter_events(path)), {})
    elif row_arrays := dict(_find_row_arrays(outline)):
        yield from _iter_document_records(path, outline, row_arrays)
    else:
        events = _iter_events(path)
        yield from _iter_column_records(_ValueBuilder(events).build_value(*next(events)))


def _iter_items(events: _Events) -> Iterator[Any]:
    """Yield the values up to the end of the current array."""
    for event, value in events:
        if event == "end_array":
            return
        yield _ValueBuilder(events).build_value(event, value)


def _iter_items_at(path: Path, key_path: _KeyPath) -> Iterator[Any]:
    events = _iter_events(path)
    next(events)
    for expected_key in key_path:
        for _, key in events:
            event, _ = next(events, ("", None))
            if key == expected_key:
                break
            _skip_value(event, events)
    return _iter_items(events)


def _find_row_arrays(value: Any, key_path: _KeyPath = ()) -> Iterator[tuple[_KeyPath, list[Any]]]:
    """Yield each array of records or rows in the object `value`, with the keys that lead to it."""
    if isinstance(value, dict):
        for key, child in value.items():
            if key not in _NAME_KEYS or isinstance(child, dict):
                yield from _find_row_arrays(child, (*key_path, key))
    elif (
        isinstance(value, list)
        and value
        and (isinstance(value[0], dict | list) or key_path[-1:] == ("values",))
    ):
        yield key_path, value


def _iter_document_records(
    path: Path, outline: _Record, row_arrays: dict[_KeyPath, list[Any]]
) -> Iterator[_Record]:
    """Yield the longest array. Several long ones are sensors, splits or labels, by their keys."""
    max_length = max(map(len, row_arrays.values()))
    min_length = min(max_length, _MIN_RECORDING_STEPS)
    key_paths = [key_path for key_path, items in row_arrays.items() if len(items) >= min_length]
    if len(key_paths) > _MAX_DEPTH:
        raise InvalidInputError(
            f"document has {len(key_paths)} arrays of records; save them as one array"
        )
    name = _name_key_column([key_path[-1] for key_path in key_paths])
    first_items = [row_arrays[key_path][0] for key_path in key_paths]
    field_sets = {frozenset(item if isinstance(item, dict) else ()) for item in first_items}
    if name == "label" and len(field_sets) > 1:
        raise InvalidInputError(
            f"arrays {key_paths[0][-1]!r:.40} and {key_paths[1][-1]!r:.40} hold records with"
            " different fields; save the one to learn from in its own file"
        )
    for key_path in key_paths:
        records = _iter_array_records(
            _iter_items_at(path, key_path), _get_context(outline, key_path)
        )
        if len(key_paths) > 1:
            records = ({name: key_path[-1], **record} for record in records)
        yield from records


def _name_key_column(keys: list[str]) -> str:
    """Return the name of the column that holds the key of each row's array."""
    if all(map(get_split, keys)):
        return "split"
    return "sensor" if any(parse_sensor_name(key)[0] for key in keys) else "label"


def _get_context(record: _Record, key_path: _KeyPath) -> _Record:
    """Return the members of the objects around the array at `key_path`."""
    context: _Record = {}
    for key in key_path:
        context |= record
        record = record[key]
    return context


def _iter_array_records(items: Iterable[Any], context: _Record) -> Iterator[_Record]:
    """Yield a record for each of `items`, with the label and the time that `context` gives."""
    names = _get_column_names(context)
    constants = {
        key: context[key] for key in _LABEL_KEYS if isinstance(context.get(key), str | int)
    }
    interval_ms = context.get("interval_ms")
    for index, item in enumerate(items):
        if isinstance(item, dict):
            if recording := _find_recording(item):
                for record in _iter_array_records(*recording):
                    yield {"recording": index, **constants, **record}
                continue
            record = item
        else:
            row = item if isinstance(item, list) else [item]
            if not (names or index) and all(isinstance(cell, str) for cell in row):
                names = row
                continue
            if len(names) != len(row):
                if names:
                    raise InvalidInputError(
                        f"row {index + 1} has {len(row)} values, expected {len(names)}"
                    )
                names = [f"column {number + 1}" for number in range(len(row))]
            record = dict(zip(names, row, strict=True))
        if isinstance(interval_ms, int | float):
            record = {"time (ms)": index * interval_ms, **record}
        yield {**constants, **record} if constants else record


def _find_recording(record: _Record) -> tuple[list[Any], _Record] | None:
    """Return the steps and the context of `record`, if it holds a recording and not one row."""
    if any(isinstance(value, dict | list) for value in record.values()):
        for key_path, items in _find_row_arrays(record):
            context = _get_context(record, key_path)
            has_steps = isinstance(items[0], dict | list) or "interval_ms" in context
            if has_steps and len(items) >= _MIN_RECORDING_STEPS:
                return items, context
    return None


def _get_column_names(context: _Record) -> list[str]:
    for key in _NAME_KEYS:
        if isinstance(entries := context.get(key), list):
            names = [
                normalise_column_name(str(entry.get("name") if isinstance(entry, dict) else entry))
                for entry in entries
            ]
            if len(set(names)) == len(names):
                return names
    return []


def _iter_column_records(document: Any) -> Iterator[_Record]:
    """Yield the rows of an object of columns, of records by ID, or of labels by file name."""
    members = document if isinstance(document, dict) else {}
    values = list(members.values())
    if values and all(isinstance(value, dict) for value in values):
        # pandas writes each column as an object whose keys number the rows.
        if all(key.isdigit() for key in islice(values[0], _OUTLINE_ITEMS)):
            for index in values[0]:
                yield {name: column.get(index) for name, column in members.items()}
        elif len(values) > 1 and values[0].keys() == values[1].keys():
            yield from ({"id": key, **record} for key, record in members.items())
        elif len(values) == 1:
            yield from _iter_column_records(values[0])
        return
    length = max((len(value) for value in values if isinstance(value, list)), default=0)
    if length > 1:
        columns = {
            name: value
            for name, value in members.items()
            if isinstance(value, list) and len(value) == length
        }
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        yield from _iter_array_records(rows, members)
    elif members and all("." in key for key in members):
        yield from ({"file": key, "label": label} for key, label in members.items())
    else:
        raise InvalidInputError("JSON document holds no array of records, rows or values")
