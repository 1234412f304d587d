"""Finds the names of a classifier's labels: in its metadata, its operators or a file beside it."""

import ast
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MAX_LABEL_LENGTH, MEBIBYTE
from opl.protocol.schema import normalise_label
from opl.trainers.data.encoding import create_encoding_error, detect_file_encoding
from opl.trainers.models.export import LABELS_METADATA_KEY
from opl.trainers.models.import_passes.mutable_graph import MutableGraph, get_node_attribute

_METADATA_KEYS = (LABELS_METADATA_KEY, "classes", "names")
_LABEL_ATTRIBUTES = ("classlabels_strings", "classlabels_int64s", "classlabels_ints")
_FILE_NAMES = ("{}_labels.txt", "{}.labels.txt", "labels.txt", "classes.txt")  # {} is the stem
_MAX_FILE_BYTES = MEBIBYTE
_NUMBERED_LINE_PATTERN = re.compile(r"([0-9]{1,6})(?:\s*[:,;]\s*|\.?\s+)(\S.*)")
_MIN_DISTINCT_FRACTION = 0.75  # with fewer distinct names, the numbers belong to the labels
_MAX_SUFFIX_LENGTH = 16  # reserved for the index that makes a duplicate distinct


def collect_label_lists(graph: MutableGraph, metadata: Mapping[str, str]) -> list[list[Any]]:
    """Return each list of names that the file holds, the most reliable first."""
    label_lists = []
    for text in filter(None, map(metadata.get, _METADATA_KEYS)):
        with suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
            if not text.lstrip().startswith(("[", "{", "(")):
                label_lists.append(text.strip().split("\n" if "\n" in text.strip() else ","))
            elif isinstance(value := ast.literal_eval(text.strip()), dict):
                label_lists.append(_sort_labels_by_index(value))
            elif isinstance(value, list | tuple):
                label_lists.append(list(value))
    for node in graph.nodes:
        for attribute_name in _LABEL_ATTRIBUTES:
            if attribute_labels := get_node_attribute(node, attribute_name):
                label_lists.append(attribute_labels)
        if node.op_type == "ArrayFeatureExtractor" and node.input[0] in graph.constants:
            label_lists.append(graph.constants[node.input[0]].ravel().tolist())
    return label_lists


def _sort_labels_by_index(mapping: dict[Any, Any]) -> list[Any]:
    """Return the labels of a label-to-index or index-to-label `mapping` in numeric order.

    The mapping's own order is unreliable: JSON with sorted keys has "10" before "2".
    """
    if all(isinstance(value, int) for value in mapping.values()):
        return sorted(mapping, key=mapping.__getitem__)
    return [mapping[index] for index in sorted(mapping, key=int)]


def select_labels(
    label_lists: list[list[Any]], model_path: Path, label_count: int, is_required: bool
) -> tuple[str, ...]:
    """Return `label_count` distinct labels from `label_lists`, a label file or else the indices.

    A label file that does not fit is an error if `is_required`, and is otherwise ignored.
    """
    indices = tuple(map(str, range(label_count)))
    for names in label_lists:
        if len(names) == label_count and (labels := _to_distinct_labels(names)) != indices:
            return labels
    if label_path := find_label_file(model_path):
        try:
            return _to_distinct_labels(_read_label_file(label_path, label_count))
        except InvalidInputError:
            if is_required:
                raise
    return indices


def find_label_file(model_path: Path) -> Path | None:
    paths = (model_path.with_name(name.format(model_path.stem)) for name in _FILE_NAMES)
    return next(filter(Path.is_file, paths), None)


def _read_label_file(path: Path, label_count: int) -> list[str]:
    """Return the name on each line, in the order of the lines' numbers if they have any."""
    try:
        with path.open(encoding=detect_file_encoding(path)) as file:
            text = file.read(_MAX_FILE_BYTES).removeprefix("\ufeff")
    except OSError as error:
        raise InvalidInputError(f"cannot read {path.name}: {error.strerror}") from error
    except UnicodeError as error:
        raise create_encoding_error(path.name) from error
    lines = [line.strip() for line in text.strip().split("\n")]
    if len(lines) != label_count:
        lines = list(filter(None, lines))
    if len(lines) != label_count:
        raise InvalidInputError(
            f"{path.name} has {len(lines)} names, but the model has {label_count} outputs; "
            "write one name on each line, or remove the file"
        )
    matches = filter(None, map(_NUMBERED_LINE_PATTERN.fullmatch, lines))
    name_by_number = {int(match[1]): match[2] for match in matches}
    numbers = sorted(name_by_number)
    is_numbered = numbers in (list(range(label_count)), list(range(1, label_count + 1)))
    if is_numbered and len({*name_by_number.values()}) >= _MIN_DISTINCT_FRACTION * label_count:
        return [name_by_number[number] for number in numbers]
    return lines


def _to_distinct_labels(names: Iterable[Any]) -> tuple[str, ...]:
    """Normalise `names`. A blank one becomes its index, and a duplicate gets its index appended."""
    labels: dict[str, None] = {}
    for index, name in enumerate(names):
        text = name.decode(errors="replace") if isinstance(name, bytes) else str(name)
        text = text.encode(errors="replace").decode()  # a literal can hold a lone surrogate
        try:
            label = normalise_label(text.strip()[:MAX_LABEL_LENGTH])
        except ValueError:
            label = str(index)
        stem = label[: MAX_LABEL_LENGTH - _MAX_SUFFIX_LENGTH]
        while label in labels:
            label = f"{stem} ({index})"
            index += 1
        labels[label] = None
    return tuple(labels)
