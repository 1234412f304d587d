"""Reading a table file as a stream of parsed rows."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from opl.protocol.errors import InvalidInputError
from opl.trainers.data.tables.inference import TableContext, infer_layout
from opl.trainers.data.tables.layout import RowValue, TableLayout
from opl.trainers.data.tables.parser import RawTableRow
from opl.trainers.data.tables.preview import TablePreview, iter_file_rows
from opl.trainers.data.tables.time_series import TimeGapDetector


class ParsedTableRow(NamedTuple):
    """A row with its `value`, or with an `error` that names its line."""

    row_index: int  # among the data rows, from 0
    start: int  # byte offset in the file
    raw_row: RawTableRow
    value: RowValue
    error: str

    @property
    def line_number(self) -> int:
        return self.raw_row.line_number


class TablePosition(NamedTuple):
    """Where a row starts, in a table whose `layout` no appended row can change."""

    layout: TableLayout
    offset: int  # in bytes
    line_count: int  # before the row


class TableReader:
    """The rows of the table at `path` from `position` on."""

    def __init__(self, path: Path, position: TablePosition, is_resumable: bool = True) -> None:
        self.path = path
        self.layout, self._data_offset, self._header_line_count = position
        self.is_resumable = is_resumable

    @classmethod
    def from_preview(cls, preview: TablePreview, context: TableContext) -> "TableReader":
        """Infer the layout, and start at the first row."""
        layout = infer_layout(preview, context)
        position = TablePosition(layout, preview.data_offset, preview.header_line_count)
        return cls(preview.path, position, not (preview.is_complete or layout.origin.is_copy))

    def get_position(self, row: ParsedTableRow) -> TablePosition:
        line_count = row.line_number - len(row.raw_row.content.splitlines())
        return TablePosition(self.layout, row.start, line_count)

    def iter_parsed_rows(self) -> Iterator[ParsedTableRow]:
        start = self._data_offset
        rows = iter_file_rows(self.path, self.layout.dialect, start, self._header_line_count)
        for row_index, row in enumerate(rows):
            try:
                if row.error:
                    raise InvalidInputError(row.error)
                yield ParsedTableRow(row_index, start, row, self.layout.parse_value(row), "")
            except InvalidInputError as error:
                yield ParsedTableRow(row_index, start, row, "", f"line {row.line_number}: {error}")
            start += len(row.content)

    def create_recording_key_function(
        self, gap_detector: TimeGapDetector
    ) -> Callable[[ParsedTableRow], object]:
        """Create a function, to be called on each row in order, whose result changes per recording.

        The key of an invalid row is its error message.
        """
        layout = self.layout

        def get_recording_key(row: ParsedTableRow) -> object:
            if row.error:
                return row.error
            gap_count = 0
            if layout.clock is not None:
                gap_count = gap_detector.update_gap_count(row.raw_row.cells[layout.clock])
            return layout.get_recording_key(row.raw_row), gap_count

        return get_recording_key
