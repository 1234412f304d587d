"""The first rows of a table, from which its layout is inferred."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MEBIBYTE
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.tables.parser import (
    NO_ROWS_MESSAGE,
    RawTableRow,
    TableDialect,
    find_header,
    iter_data_rows,
    iter_lines,
)
from opl.trainers.data.transforms import normalise_column_name

LABEL_COLUMN_NAMES = (
    *("label", "labels", "class", "target", "category", "activity", "gesture", "species"),
    *("topic", "sentiment", "intent", "y"),
)

_MIN_PREVIEW_LINES = 9
_MAX_PREVIEW_LINES = 2000
_MAX_PREVIEW_CHARACTERS = MEBIBYTE


@dataclass(frozen=True)
class TablePreview:
    """The first valid rows of the UTF-8 table at `path`."""

    path: Path
    dialect: TableDialect
    rows: list[RawTableRow]
    is_complete: bool  # the table has no further rows
    data_offset: int  # of the first row, in bytes
    header_line_count: int

    @cached_property
    def _columns(self) -> list[tuple[str, ...]]:
        return list(zip(*(row.cells for row in self.rows), strict=False))

    def get_cells(self, column: int) -> tuple[str, ...]:
        return self._columns[column]

    def iter_all_rows(self) -> Iterator[RawTableRow]:
        """Yield every row of the file, valid or not."""
        return iter_file_rows(self.path, self.dialect, self.data_offset, self.header_line_count)


def iter_file_rows(
    path: Path, dialect: TableDialect, offset: int, line_count: int
) -> Iterator[RawTableRow]:
    """Yield the rows of `path` from the byte `offset`, which follows `line_count` lines."""
    with path.open("rb") as stream:
        stream.seek(offset)
        yield from iter_data_rows(iter_lines(stream), dialect, line_count)


def read_preview(
    path: Path, options: DataOptions, max_line_count: int | None = None
) -> TablePreview:
    lines, is_complete = _read_first_lines(path, max_line_count or _MAX_PREVIEW_LINES)
    is_json_lines = path.suffix.lower() in (".jsonl", ".ndjson") or (
        "".join(lines[:1]).lstrip("\ufeff ").startswith('{"')
    )
    dialect, line_count = find_header(lines, is_json_lines, _get_expected_names(options))
    rows = list(iter_data_rows(lines[line_count:], dialect, line_count))
    if not rows:
        raise InvalidInputError(NO_ROWS_MESSAGE)
    valid_rows = [row for row in rows if not row.error]
    if not valid_rows:
        raise InvalidInputError(f"line {rows[0].line_number}: {rows[0].error}")
    data_offset = len("".join(lines[:line_count]).encode())
    return TablePreview(path, dialect, valid_rows, is_complete, data_offset, line_count)


def _read_first_lines(path: Path, max_line_count: int) -> tuple[list[str], bool]:
    """Return the first lines, and whether they are the whole file."""
    lines = []
    character_count = 0
    for line in iter_lines(path.open("rb")):
        lines.append(line)
        character_count += len(line)
        if len(lines) == max_line_count or (
            character_count > _MAX_PREVIEW_CHARACTERS and len(lines) >= _MIN_PREVIEW_LINES
        ):
            return lines, False
    return lines, True


def _get_expected_names(options: DataOptions) -> set[str]:
    """Return the column names that identify a header row. `y` is too ambiguous for that."""
    configured_names = (options.label_column or "label", *(options.columns or ()))
    return set(map(normalise_column_name, configured_names)) | (set(LABEL_COLUMN_NAMES) - {"y"})
