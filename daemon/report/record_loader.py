"""Loading of records from running nodes, stopped nodes and saved JSON files."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO

from pydantic import TypeAdapter, ValidationError

from opl.daemon.client import Client, NotRunning, ResponseTimeoutError
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.storage.metric_records import NodeRecords
from opl.protocol.errors import InvalidInputError, format_validation_error
from opl.protocol.limits import MEBIBYTE

RECORDS_ADAPTER = TypeAdapter(list[NodeRecords])

_MAX_FILE_BYTES = 256 * MEBIBYTE
_NON_WHITESPACE = re.compile(r"\S")


def load_records(path: Path) -> list[NodeRecords]:
    """Load `path`, which is a node's directory, a directory of nodes or a file of saved records."""
    if not path.is_dir():
        with path.open("rb") as file:
            return load_saved_records(file, str(path))
    candidate_paths = [path] if _is_node_directory(path) else sorted(path.iterdir())
    node_paths = list(filter(_is_node_directory, candidate_paths))
    if not node_paths:
        raise InvalidInputError(f"{path} is not a node's directory, and does not contain one")
    return [load_node_records(NodeDirectory(node_path)) for node_path in node_paths]


def _is_node_directory(path: Path) -> bool:
    return NodeDirectory(path).settings_path.exists()


def load_node_records(directory: NodeDirectory) -> NodeRecords:
    """Request the records from the node's daemon, or read its store if there is no response."""
    try:
        with Client(directory.path) as client:
            return RECORDS_ADAPTER.validate_python([client.records()])[0]
    except (NotRunning, ResponseTimeoutError):
        return _read_stored_records(directory)


def _read_stored_records(directory: NodeDirectory) -> NodeRecords:
    from opl.daemon.config.settings_file import load_settings
    from opl.daemon.storage.node_store import NodeStore

    settings = load_settings(directory.settings_path)
    with closing(NodeStore(directory, settings.storage)) as store:
        records = store.measurements.read_records()
    return replace(records, name=settings.name, device=records.device or "never run")


def load_saved_records(file: BinaryIO, source_name: str) -> list[NodeRecords]:
    """Parse one or more concatenated outputs of `opl-cli report --json`.

    `source_name` identifies `file` in error messages.
    """
    content = file.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise InvalidInputError(
            f"{source_name} exceeds the records file limit of {_MAX_FILE_BYTES // MEBIBYTE} MiB"
        )
    nodes: list[NodeRecords] = []
    try:
        for document in _iter_json_documents(content.decode(json.detect_encoding(content))):
            entries = document if isinstance(document, list) else [document]
            nodes += RECORDS_ADAPTER.validate_python(entries)
    except (ValueError, RecursionError) as error:
        cause = format_validation_error(error) if isinstance(error, ValidationError) else error
        raise InvalidInputError(
            f"{source_name} is not output of `opl-cli report --json`: {cause}"
        ) from None
    if not nodes:
        raise InvalidInputError(
            f"{source_name} contains no records; expected output of `opl-cli report --json`"
        )
    for node in nodes:
        for records in (node.timings, node.scores, node.heat):
            records.sort(key=attrgetter("at"))
    return nodes


def _iter_json_documents(text: str) -> Iterator[object]:
    decoder = json.JSONDecoder()
    offset = 0
    while match := _NON_WHITESPACE.search(text, offset):
        document, offset = decoder.raw_decode(text, match.start())
        yield document


def deduplicate_nodes(nodes: Iterable[NodeRecords]) -> list[NodeRecords]:
    """Keep the last occurrence of each node ID, and every node that has no ID."""
    return list({node.id or index: node for index, node in enumerate(nodes)}.values())
