"""Finding samples in the index by ID, file or label. The daemon does this, so it uses no numpy."""

import json
import os
import re
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from opl.protocol.errors import InvalidInputError, UnavailableError

SAMPLE_ID_PATTERN = "[0-9a-fA-F]{16}"

_KEY_BYTES = 8
_QUERY = (
    "SELECT key, label, files.name, start, layout != '' OR files.samples > 1"
    " FROM samples JOIN files ON id = file WHERE {} ORDER BY {}"
)


class IndexedSample(NamedTuple):
    """One copy of a sample."""

    key: int
    label: str
    name: str  # of the file, relative to the data source
    start: int  # the byte offset in that file
    is_in_collection: bool  # whether the file is a table or an archive


def format_sample_id(key: int) -> str:
    """Return the ID that users see. For a file of one sample, it is the content's BLAKE2b-64."""
    return key.to_bytes(_KEY_BYTES, "little", signed=True).hex()


def parse_sample_id(sample_id: str) -> int:
    if not re.fullmatch(SAMPLE_ID_PATTERN, sample_id):
        raise InvalidInputError(f"a sample ID is 16 hexadecimal digits, got {sample_id!r:.80}")
    return int.from_bytes(bytes.fromhex(sample_id), "little", signed=True)


class SampleLookup:
    """Read-only queries of the index in `directory`, which the worker maintains."""

    def __init__(self, directory: Path, timeout_seconds: float = 5.0) -> None:
        self._path = directory.absolute() / "index.db"
        self._timeout_seconds = timeout_seconds

    def find_by_keys(self, keys: Iterable[int]) -> list[IndexedSample]:
        return self._run_queries("label IN (SELECT label FROM views) AND key = ?", zip(keys))

    def find_by_labels(self, labels: Iterable[str]) -> list[IndexedSample]:
        return self._run_queries("label = ?", zip(labels))

    def find_by_names(self, names: Iterable[str]) -> list[IndexedSample]:
        condition = (
            "files.name = ? AND samples.name = ? AND label IN"
            " (SELECT label FROM files JOIN file_labels ON file = id WHERE name = ?)"
        )
        return self._run_queries(condition, ([os.fsencode(name)] * 3 for name in names))

    def find_copies(self, samples: Iterable[tuple[int, str]]) -> list[IndexedSample]:
        """Return the copies of `samples`, each of which is a key and a label."""
        return self._run_queries("key = ? AND label = ?", samples)

    def list_newest(self, labels: Sequence[str], offset: int, limit: int) -> list[IndexedSample]:
        """Return one page of the samples of `labels`, the most recently indexed first."""
        return self._run_queries(
            "label IN (SELECT value FROM json_each(?))",
            [(json.dumps(labels), limit, offset)],
            order="file DESC, start DESC LIMIT ? OFFSET ?",
        )

    def _run_queries(
        self,
        condition: str,
        parameter_rows: Iterable[Sequence[object]],
        order: str = "files.name, start",
    ) -> list[IndexedSample]:
        uri = f"{self._path.as_uri()}?mode=ro"
        query = _QUERY.format(condition, order)
        try:
            connection = sqlite3.connect(uri, timeout=self._timeout_seconds, uri=True)
            with closing(connection):
                return [
                    IndexedSample(key, label, os.fsdecode(name), start, bool(is_in_collection))
                    for parameters in parameter_rows
                    for key, label, name, start, is_in_collection in connection.execute(
                        query, parameters
                    )
                ]
        except sqlite3.Error as error:
            raise UnavailableError(f"cannot read the data index at present: {error}") from error
