"""Manifests: tables that give the label, and perhaps the split, of the files beside them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.resumable import run_to_completion
from opl.trainers.data.inventory import DataOptions, DatasetSplit
from opl.trainers.data.paths import SAMPLE_FORMATS, format_path, get_suffix, is_data_suffix
from opl.trainers.data.split_names import get_split, parse_split_name
from opl.trainers.data.tables.clocks import split_name_words
from opl.trainers.data.tables.conversion import TableOpener
from opl.trainers.data.tables.inference import format_names, get_column_index
from opl.trainers.data.tables.layout import parse_label_cell
from opl.trainers.data.tables.numbers import is_number
from opl.trainers.data.tables.preview import LABEL_COLUMN_NAMES, TablePreview
from opl.trainers.data.transforms import normalise_column_name

_MANIFEST_NAME_PATTERN = re.compile(r"label|class|meta|annot|manifest|index|truth", re.IGNORECASE)
_LABEL_NAME_PATTERN = re.compile(r"(label|class|category|target) ?(name|id|index)?|.*\blabel")
_MIN_AGREEMENT = 0.8
_UNLABELLED_NAMES = ("unlabeled", "unlabelled")


class Manifest(NamedTuple):
    """A manifest, and the meaning of its columns."""

    name: str
    scope: str  # the directory below which its files are
    file_column: str
    label_columns: tuple[str, ...]  # several are one-hot; none if the directories give the labels
    split_column: str | None
    split: DatasetSplit | None  # of every row


class ManifestEntry(NamedTuple):
    """One row of a manifest."""

    key: str  # see `get_file_key`
    path: str
    label: str | None
    split: DatasetSplit | None
    error: str


def has_manifest_name(file_name: str) -> bool:
    return bool(_MANIFEST_NAME_PATTERN.search(file_name) or get_split(file_name.partition(".")[0]))


def get_file_key(path: str) -> str:
    """Return what a file's name and a reference to it have in common: the stem, normalised."""
    stem = file_name = path.rpartition("/")[2].casefold()
    if is_data_suffix(get_suffix(file_name)):
        stem = file_name.rpartition(".")[0]
    return format_path(stem.lstrip("0") if stem.isdigit() else stem)


def _normalise_reference(cell: str) -> str:
    return cell.strip().replace("\\", "/").removeprefix("./")


def score_reference(reference: str, name: str, scope: str) -> int:
    """Return how many directories of `reference` match the file `name`, or -1 for another file."""
    if scope and not name.startswith(f"{scope}/"):
        return -1
    suffix = get_suffix(reference)
    if is_data_suffix(suffix) and suffix != get_suffix(name):
        return -1
    directories = reference.casefold().split("/")[-2::-1]
    own_directories = format_path(name).casefold().split("/")[-2::-1]
    score = 0
    for directory, own_directory in zip(directories, own_directories, strict=False):
        if directory != own_directory:
            # A path from another machine may have any directories.
            is_foreign = reference.startswith("/") or ":" in reference
            is_in_scope_directory = name.rpartition("/")[0] == scope
            return score if score or is_foreign or is_in_scope_directory else -1
        score += 1
    return score


class ManifestCandidate:
    """A table that is a manifest if one of its columns names files. Pass those to `add_file`."""

    def __init__(self, name: str, scope: str, preview: TablePreview) -> None:
        self.name = name
        self._scope = scope
        self._preview = preview
        self._rows_by_key: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        self._matches: defaultdict[int, list[tuple[int, str]]] = defaultdict(list)  # by column
        self._suffixes: dict[int, str] = {}  # of the columns that hold whole file names
        self._present_suffixes: set[str] = set()
        for column in range(min(len(preview.dialect.names), 64)):
            references = list(map(_normalise_reference, preview.get_cells(column)))
            suffixes = [get_suffix(reference) for reference in references]
            if 2 * sum(map(is_data_suffix, suffixes)) > len(references):
                self._suffixes[column] = next(filter(is_data_suffix, suffixes))
            elif 2 * len(set(references)) <= len(references) or "." in references[0][-8:]:
                continue
            for row, reference in enumerate(references):
                self._rows_by_key[get_file_key(reference)].append((column, row))

    def add_file(self, name: str) -> None:
        if name == self.name:
            return
        self._present_suffixes.add(get_suffix(name))
        for column, row in self._rows_by_key.get(get_file_key(name), ())[:100]:
            reference = _normalise_reference(self._preview.rows[row].cells[column])
            if score_reference(reference, name, self._scope) >= 0:
                self._matches[column].append((row, name))

    def find_file_column(self) -> int | None:
        """Return the column that names the most files. A download may lack most of them."""
        columns = sorted({*self._matches, *self._suffixes})
        for column in sorted(
            columns, key=lambda column: (column not in self._suffixes, -len(self._matches[column]))
        ):
            row_count = len({row for row, _ in self._matches[column]})
            if suffix := self._suffixes.get(column):
                is_media = SAMPLE_FORMATS.get(suffix) in ("image", "audio")
                if row_count or (is_media and suffix in self._present_suffixes):
                    return column
            elif 2 * row_count >= max(len(self._preview.rows), 4):
                return column
        return None

    def create_manifest(
        self, file_column: int, options: DataOptions, directory_labels: dict[str, str]
    ) -> Manifest:
        """`directory_labels` has the label, if any, of each matched file's directory."""
        preview = self._preview
        names = preview.dialect.names
        other_columns = [column for column in range(len(names)) if column != file_column]
        split_column = _find_split_column(preview, other_columns)
        other_columns = [column for column in other_columns if column != split_column]
        has_directory_labels = bool(directory_labels) and not options.label_column
        try:
            label_columns = _find_label_columns(preview, other_columns, options.label_column)
        except InvalidInputError:
            if not has_directory_labels:
                raise
            label_columns = []
        if has_directory_labels and self._agrees(file_column, label_columns, directory_labels):
            label_columns = []
        return Manifest(
            self.name,
            self._scope,
            names[file_column],
            tuple(names[column] for column in label_columns),
            None if split_column is None else names[split_column],
            parse_split_name(PurePosixPath(self.name).stem)[0],
        )

    def get_matched_names(self, file_column: int) -> list[str]:
        return [name for _, name in self._matches[file_column]]

    def _agrees(
        self, file_column: int, label_columns: list[int], directory_labels: dict[str, str]
    ) -> bool:
        """Return whether the manifest repeats the directories' labels, perhaps as numbers.

        A few files may have been moved to another directory since it was written.
        """
        label_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        labels_by_name = defaultdict(set)
        for row, name in self._matches[file_column]:
            cells = self._preview.rows[row].cells
            label = " ".join(cells[column].strip() for column in label_columns).casefold()
            label_counts[directory_labels.get(name, "")][label] += 1
            labels_by_name[name].add(label)
        if all(directory_labels.get(name) in labels for name, labels in labels_by_name.items()):
            return True
        main_counts = dict(counts.most_common(1)[0] for counts in label_counts.values())
        total_count = sum(counts.total() for counts in label_counts.values())
        is_one_to_one = 1 < len(main_counts) == len(label_counts)
        return is_one_to_one and sum(main_counts.values()) >= _MIN_AGREEMENT * total_count


def _find_split_column(preview: TablePreview, columns: list[int]) -> int | None:
    for column in columns:
        values = set(preview.get_cells(column)) - {""}
        is_label = preview.dialect.names[column] in ("label", "class", "label.label")
        if (
            0 < len(values) < 10
            and all(map(get_split, values))
            and len(columns) > 1
            and not is_label
        ):
            return column
    return None


def _find_label_columns(
    preview: TablePreview, columns: list[int], label_name: str | None
) -> list[int]:
    names = preview.dialect.names
    if label_name:
        return [get_column_index(names, normalise_column_name(label_name))]
    named_columns = [
        column
        for column in columns
        if (names[column] in LABEL_COLUMN_NAMES and names[column] != "y")
        or _LABEL_NAME_PATTERN.fullmatch(split_name_words(names[column]))
    ]
    word_columns = [
        column
        for column in (named_columns if preview.dialect.has_header else columns)
        if not all(map(is_number, preview.get_cells(column)[:20]))
    ]
    # ESC-50 and UrbanSound8K give each label as both a number and a word.
    candidates = word_columns or named_columns
    candidates = [column for column in candidates if names[column] == "label"] or candidates
    if len(candidates) == 1:
        return candidates
    flag_columns = [column for column in columns if _is_flag_column(preview.get_cells(column))]
    if len(flag_columns) == len(columns) > 1 or (
        flag_columns == columns and preview.path.name == "_classes.csv"
    ):
        return flag_columns
    if not candidates and len(columns) == 1:
        cells = preview.get_cells(columns[0])
        if len(set(cells)) <= max(len(cells) * 0.8, 2):  # captions do not repeat
            return columns
    if not columns:
        return []
    raise InvalidInputError(
        "manifest has no single label column; set data.label_column to one of"
        f" {format_names([names[column] for column in candidates or columns])}"
    )


def _is_flag_column(cells: Iterable[str]) -> bool:
    return {cell.strip() for cell in cells} <= {"0", "1", "0.0", "1.0"}


def iter_entries(root: Path, manifest: Manifest, opener: TableOpener) -> Iterator[ManifestEntry]:
    preview = run_to_completion(opener.open_file(root / manifest.name)).preview
    names = preview.dialect.names
    file_column = get_column_index(names, manifest.file_column)
    label_columns = [get_column_index(names, name) for name in manifest.label_columns]
    is_one_hot = len(label_columns) > 1 or PurePosixPath(manifest.name).name == "_classes.csv"
    split_column = manifest.split_column and get_column_index(names, manifest.split_column)
    for row in preview.iter_all_rows():
        if row.error or not (path := _normalise_reference(row.cells[file_column])):
            continue  # its file is then reported as unlisted
        split = get_split(row.cells[split_column]) if isinstance(split_column, int) else None
        labels = [row.cells[column] for column in label_columns]
        if is_one_hot:
            labels = [names[column] for column in label_columns if row.cells[column].strip("0. ")]
        try:
            label, error = _parse_labels(labels), ""
        except InvalidInputError as label_error:
            label, error = None, str(label_error)
        yield ManifestEntry(get_file_key(path), path, label, split or manifest.split, error)


def _parse_labels(cells: Sequence[str]) -> str | None:
    if len(cells) > 1:
        raise InvalidInputError(f"a sample takes one label, got {format_names(cells)}")
    label = parse_label_cell(cells[0]) if cells else None
    return None if label in _UNLABELLED_NAMES else label
