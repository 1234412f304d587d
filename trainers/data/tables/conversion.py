"""Bringing any table to the form that is read: a UTF-8 file with a row per sample or step."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MEBIBYTE
from opl.trainers.core.resumable import Resumable
from opl.trainers.data.encoding import UTF8, create_encoding_error, detect_file_encoding
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.paths import JSON_SUFFIXES, WORKBOOK_SUFFIXES
from opl.trainers.data.sensor_names import (
    is_context_sensor,
    is_motion_sensor,
    normalise_sensor_name,
)
from opl.trainers.data.split_names import get_split
from opl.trainers.data.tables.inference import format_names
from opl.trainers.data.tables.json_documents import convert_json
from opl.trainers.data.tables.layout import TableOrigin
from opl.trainers.data.tables.parser import NO_ROWS_MESSAGE
from opl.trainers.data.tables.preview import TablePreview, read_preview
from opl.trainers.data.tables.sensor_alignment import (
    SensorAligner,
    SensorTable,
    find_sensor_column,
    may_be_long_format,
)
from opl.trainers.data.tables.workbook import convert_workbook
from opl.trainers.data.tables.workspace import Workspace


@dataclass(frozen=True)
class OpenedTable:
    """A table that is ready to be read, which may be a copy in the workspace."""

    preview: TablePreview
    origin: TableOrigin = field(default_factory=TableOrigin)
    errors: Sequence[str] = ()  # of rows that the copy lacks


@dataclass(frozen=True)
class TableOpener:
    """Opens tables, and keeps the copies that some need in `workspace`."""

    options: DataOptions
    workspace: Workspace

    def open_table(self, path: Path) -> Resumable[OpenedTable]:
        """Open `path`, with a column for each sensor if it is in long format."""
        table = yield from self.open_file(path)
        preview = table.preview
        if table.origin.sensors or self.options.merge_sensors is False:
            return table
        if not may_be_long_format(preview) or self.options.kind in ("rows", "text"):
            return table
        sensor_table = SensorTable.from_preview(preview, "", self.options)
        if (column := find_sensor_column(sensor_table)) is None:
            return table
        merged_table = yield from self._merge_sensors([replace(sensor_table, sensor_column=column)])
        return merged_table or table

    def open_sensor_files(self, paths: Mapping[str, Path]) -> Resumable[OpenedTable]:
        """Open the files of one recording, which are given by the name of their sensor."""
        tables = {}
        errors = []
        for name, path in paths.items():
            try:
                tables[name] = yield from self.open_file(path)
            except InvalidInputError as error:
                if str(error) != NO_ROWS_MESSAGE:  # a sensor that the phone lacks
                    errors.append(f"{name}: {error}")
        if not tables:
            raise InvalidInputError(errors[0] if errors else NO_ROWS_MESSAGE)
        table = yield from self._merge_tables(tables)
        return replace(table, errors=[*errors, *table.errors])

    def open_file(self, path: Path) -> Resumable[OpenedTable]:
        """Open `path` with its rows as they are."""
        suffix = path.suffix.lower()
        if suffix in WORKBOOK_SUFFIXES:
            return (yield from self._open_workbook(path))
        origin = TableOrigin()
        if (encoding := detect_file_encoding(path)) not in (UTF8, "utf-8-sig", "ascii"):
            path = yield from self._transcode_file(path, encoding)
            origin = TableOrigin(is_copy=True, notes=(f"the encoding is {encoding}",))
        if suffix in JSON_SUFFIXES:
            path = yield from convert_json(path, self.workspace)
            origin = TableOrigin(is_copy=True)
        return OpenedTable(read_preview(path, self.options), origin)

    def _transcode_file(self, path: Path, encoding: str) -> Resumable[Path]:
        copy_path = self.workspace.create_path()
        with path.open(encoding=encoding, newline="") as source, copy_path.open("wb") as copy:
            try:
                while text := source.read(MEBIBYTE):
                    copy.write(text.encode())
                    self.workspace.validate_size(copy.tell())
                    yield 0.0
            except UnicodeError as error:
                raise create_encoding_error("table") from error
        return copy_path

    def _open_workbook(self, path: Path) -> Resumable[OpenedTable]:
        copies = yield from convert_workbook(path, self.options.sheet, self.workspace)
        tables = {}
        first_error = None
        for name, copy_path in copies.items():
            try:
                if len(copies) == 1 or not is_context_sensor(name):
                    origin = TableOrigin(is_copy=True, notes=(f"the sheet is {name!r}",))
                    tables[name] = OpenedTable(read_preview(copy_path, self.options), origin)
            except InvalidInputError as error:
                if str(error) != NO_ROWS_MESSAGE:
                    first_error = first_error or InvalidInputError(f"sheet {name!r}: {error}")
        if not tables:
            raise first_error or InvalidInputError(NO_ROWS_MESSAGE)
        errors = [str(first_error)] if first_error else []
        return replace((yield from self._combine_sheets(tables)), errors=errors)

    def _combine_sheets(self, tables: dict[str, OpenedTable]) -> Resumable[OpenedTable]:
        """Join sheets of sensors by time, and those with equal columns one below the other."""
        # A sheet of notes has one column.
        tables = {
            name: table for name, table in tables.items() if len(table.preview.dialect.names) > 1
        } or tables
        if len(tables) == 1:
            return next(iter(tables.values()))
        if self.options.merge_sensors is not False and (
            self.options.merge_sensors or any(map(is_motion_sensor, tables))
        ):
            return (
                yield from self._merge_tables({normalise_sensor_name(n): tables[n] for n in tables})
            )
        labelled_tables = {
            name: table
            for name, table in tables.items()
            if SensorTable.from_preview(table.preview, name, self.options).label is not None
        }
        selected_tables = labelled_tables or tables
        if len(selected_tables) == 1:
            return next(iter(selected_tables.values()))
        if len({frozenset(table.preview.dialect.names) for table in selected_tables.values()}) > 1:
            raise InvalidInputError(
                "workbook has sheets with different columns;"
                f" set data.sheet to one of {format_names(list(selected_tables))}"
            )
        sheet_column = "sequence name"
        if all(map(get_split, selected_tables)):
            sheet_column = "data split"
        elif not labelled_tables and not any(map(_is_default_sheet_name, selected_tables)):
            sheet_column = "sheet"
        rows = _iter_sheet_rows(selected_tables, sheet_column)
        path = yield from self.workspace.write_rows(rows)
        origin = TableOrigin(
            is_copy=True,
            notes=(f"the sheets are {format_names(list(selected_tables))}",),
            has_sheet_labels=sheet_column == "sheet",
        )
        return OpenedTable(read_preview(path, self.options), origin)

    def _merge_tables(self, tables: dict[str, OpenedTable]) -> Resumable[OpenedTable]:
        sensor_tables = [
            SensorTable.from_preview(table.preview, name, self.options)
            for name, table in tables.items()
        ]
        timed_tables = [table for table in sensor_tables if table.clock is not None]
        merged_table = yield from self._merge_sensors(timed_tables or sensor_tables)
        return merged_table or max(tables.values(), key=lambda table: len(table.preview.rows))

    def _merge_sensors(self, tables: list[SensorTable]) -> Resumable[OpenedTable | None]:
        aligner = SensorAligner(self.options, self.workspace)
        for table in tables:
            yield from aligner.add_table(table)
        if (result := (yield from aligner.write_table())) is None:
            return None
        path, sensor_names = result
        origin = TableOrigin(is_copy=True, sensors=sensor_names)
        return OpenedTable(read_preview(path, self.options), origin, aligner.errors)


def _is_default_sheet_name(name: str) -> bool:
    return name.rstrip("0123456789 ").casefold() in ("sheet", "tabelle", "feuil", "hoja", "data")


def _iter_sheet_rows(tables: dict[str, OpenedTable], sheet_column: str) -> Iterator[list[str]]:
    names = next(iter(tables.values())).preview.dialect.names
    yield [*names, sheet_column]
    for sheet_name, table in tables.items():
        columns = list(map(table.preview.dialect.names.index, names))
        for row in table.preview.iter_all_rows():
            # An invalid row stays invalid, so that it is reported.
            yield [row.error] if row.error else [*map(row.cells.__getitem__, columns), sheet_name]
