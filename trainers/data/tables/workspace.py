"""Temporary files for tables that are converted before they are read."""

import csv
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MEBIBYTE
from opl.trainers.core.resumable import Resumable
from opl.trainers.data.inventory import DataOptions

ROWS_PER_STEP = 256

_UNCHECKED_BYTES = 4 * MEBIBYTE  # measuring the free cache space lists the whole cache


class Workspace:
    """A directory that exists from the first `create_path` until `close`."""

    def __init__(self, directory: Path, get_available_bytes: Callable[[], int]) -> None:
        self._directory = directory
        self._get_available_bytes = get_available_bytes
        self._max_file_bytes: int | None = None
        self._file_numbers = count()
        self._exists = False

    def create_path(self) -> Path:
        if not self._exists:
            shutil.rmtree(self._directory, ignore_errors=True)  # what a killed process left
            self._directory.mkdir(parents=True)
            self._exists = True
        return self._directory / str(next(self._file_numbers))

    def validate_size(self, size_bytes: int) -> None:
        if size_bytes > _UNCHECKED_BYTES:
            if self._max_file_bytes is None:
                self._max_file_bytes = self._get_available_bytes()
            if size_bytes > self._max_file_bytes:
                raise InvalidInputError(
                    f"table converts to more than {size_bytes // MEBIBYTE} MiB, which exceeds the"
                    " free cache space; raise data.cache_mb, or save it as CSV in UTF-8"
                )

    def write_rows(self, rows: Iterable[Sequence[object]]) -> Resumable[Path]:
        """Write `rows` to a new file of tab-separated values, and return its path."""
        path = self.create_path()
        with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
            writer = csv.writer(file, "excel-tab")
            remaining_rows = iter(rows)
            while True:
                row_count = size = 0
                for row in islice(remaining_rows, ROWS_PER_STEP):
                    size += writer.writerow(map(format_cell, row))
                    row_count += 1
                    if size > MEBIBYTE:
                        break
                if not row_count:
                    return path
                self.validate_size(file.tell())
                yield 0.0

    def close(self) -> None:
        if self._exists:
            shutil.rmtree(self._directory, ignore_errors=True)


@contextmanager
def open_temporary_workspace(options: DataOptions) -> Iterator[Workspace]:
    """Yield a workspace for a reader that has no cache."""
    with TemporaryDirectory(prefix="opl-") as directory:
        yield Workspace(Path(directory, "tables"), lambda: options.cache_mb * MEBIBYTE)


def format_cell(value: object) -> str:
    """Return `value` as text that is read back as the same value under either decimal mark."""
    if value is None:
        return ""
    text = str(value)
    if isinstance(value, float) and text[-4:-3] == "." and "e" not in text:
        return text + "0"  # 1.234 could group thousands
    return text.replace("\0", "")
