"""Converting the sheets of an Excel workbook to tables of text."""

import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any

from opl.protocol.errors import InvalidInputError, OplError
from opl.protocol.limits import MEBIBYTE
from opl.trainers.core.resumable import Resumable
from opl.trainers.data.limits import MAX_EMPTY_LINES, MAX_TABLE_COLUMNS
from opl.trainers.data.tables.inference import format_names
from opl.trainers.data.tables.workspace import Workspace

# Limits on unpacked sizes. Sheets are streamed, but openpyxl holds the other parts in memory.
_MAX_SHEET_BYTES = 512 * MEBIBYTE
_MAX_STRINGS_BYTES = 64 * MEBIBYTE
_MAX_PART_BYTES = 4 * MEBIBYTE
_MAX_ROW_BYTES = MEBIBYTE
_MAX_COMPRESSION_RATIO = 100  # real sheets reach about 20
_MAX_SHEETS = 1000


def convert_workbook(
    path: Path, sheet_name: str | None, workspace: Workspace
) -> Resumable[dict[str, Path]]:
    """Convert each visible sheet, or only `sheet_name`, and return the copies by sheet name."""
    import openpyxl

    copies = {}
    with path.open("rb") as file:
        with _translate_errors():
            _validate_sizes(file)
            workbook = openpyxl.load_workbook(
                file, read_only=True, data_only=True, keep_links=False
            )
        with closing(workbook):
            for sheet in _select_sheets(workbook.worksheets, sheet_name):
                copies[sheet.title] = yield from workspace.write_rows(_iter_sheet_rows(sheet))
    return copies


def _select_sheets(sheets: list[Any], sheet_name: str | None) -> list[Any]:
    if sheet_name is None:
        return [sheet for sheet in sheets[:_MAX_SHEETS] if sheet.sheet_state == "visible"]
    for sheet in sheets:
        if sheet.title.strip().casefold() == sheet_name.casefold():
            return [sheet]
    raise InvalidInputError(
        f"workbook has no sheet {sheet_name!r}; set data.sheet to one of"
        f" {format_names([sheet.title for sheet in sheets])}"
    )


def _iter_sheet_rows(sheet: Any) -> Iterator[Sequence[object]]:
    """Yield rows of equal length, as far as the widest so far, including the empty ones."""
    sheet.reset_dimensions()  # some programs record a wrong size
    rows = sheet.iter_rows(values_only=True)
    width = 0
    for _ in range(MAX_EMPTY_LINES + 1):
        with _translate_errors():
            row = next(rows, None)
        if row is None:
            return
        cells = list(row[: MAX_TABLE_COLUMNS + 1])
        while len(cells) > width and cells[-1] is None:
            cells.pop()
        width = max(width, len(cells))
        yield cells and cells + [None] * (width - len(cells))
    raise InvalidInputError(f"sheet {sheet.title!r:.40} has more than {MAX_EMPTY_LINES} rows")


def _validate_sizes(file: IO[bytes]) -> None:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            name = member.filename
            if any(part in name for part in ("media/", "embeddings/", "pivotCache/", "calcChain")):
                max_bytes = member.file_size  # never read
            elif "worksheets/" in name:
                max_bytes = _MAX_SHEET_BYTES
            else:
                max_bytes = _MAX_STRINGS_BYTES if "sharedStrings" in name else _MAX_PART_BYTES
            max_bytes = min(max_bytes, max(_MAX_COMPRESSION_RATIO * member.compress_size, MEBIBYTE))
            if member.file_size > max_bytes:
                raise InvalidInputError(
                    f"workbook part {name!r:.60} unpacks to {member.file_size} bytes, and the limit"
                    f" is {max_bytes}; save the sheet as CSV"
                )
            if "worksheets/" in name and member.file_size > _MAX_ROW_BYTES:
                _validate_row_sizes(archive, member)


def _validate_row_sizes(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    with archive.open(member) as stream:
        while len(chunk := stream.read(2 * _MAX_ROW_BYTES)) == 2 * _MAX_ROW_BYTES:
            if b"row>" not in chunk and b"<row " not in chunk:
                raise InvalidInputError(
                    f"workbook has a row of more than {_MAX_ROW_BYTES} bytes; save the sheet as CSV"
                )


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about features that do not affect values
            yield
    except OplError:
        raise
    except Exception as error:  # the ZIP, XML and workbook layers each have their own types
        raise InvalidInputError(
            f"workbook is incomplete, damaged or encrypted: {error!s:.100}"
        ) from error
