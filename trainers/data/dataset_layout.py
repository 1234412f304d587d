"""Inferring where a data directory keeps its splits and its labels.

Only names and the first rows of possible manifests are read, and all in sorted order, so the
result does not depend on the order in which a directory is listed.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.resumable import Resumable
from opl.trainers.data.inventory import DatasetSplit
from opl.trainers.data.manifests import Manifest, ManifestCandidate, has_manifest_name
from opl.trainers.data.name_labels import NameStyle, infer_name_style
from opl.trainers.data.paths import (
    COLLECTION_FORMATS,
    SAMPLE_FORMATS,
    format_path,
    get_suffix,
    is_added_sample_name,
    is_data_suffix,
    is_documentation_name,
    is_ignored_name,
)
from opl.trainers.data.source_files import ROOT_NAME, join_path
from opl.trainers.data.split_names import find_splits, get_split, parse_split_name
from opl.trainers.data.tables.conversion import TableOpener

# `directories`: the subdirectories name the labels. `own name`: the directory's name does.
LabelSource = Literal["directories", "own name", "unlabelled", "outside"] | NameStyle

_CONTAINER_PATTERN = re.compile(
    r"\b(images?|imgs?|data|dataset|audio|wavs?|files|samples|recordings|photos|clips|archive)\s*$"
)
_METADATA_DIRECTORY_PATTERN = re.compile(r"meta(data)?|annotations?|labels|csvs?|splits|lists")
_UNLABELLED_DIRECTORY_PATTERN = re.compile(r"unlabell?ed|unsup\w*|\w*pred(ict\w*)?|extra")
_PARTITION_PATTERN = re.compile(r"(?i)(fold|part|batch|chunk|shard)[\W_]*\d+$")
_FOLD_PATTERN = re.compile(r"(?i)fold[\W_]*\d+")
_FILE_LIST_PATTERN = re.compile(r"(?i)(train|val|test|label|annot)[a-z_-]*\.txt")
_MAX_DEPTH = 4  # of the directories that wrap the labels
_MAX_MANIFEST_CANDIDATES = 32
_MAX_TABLES_BESIDE_MANIFEST = 4  # if its name does not identify it


class DirectoryRule(NamedTuple):
    """How the files below a directory get their label and split."""

    source: LabelSource
    split: DatasetSplit | None = None


@dataclass
class DatasetLayout:
    """The structure of a data directory. All names are relative to it."""

    # A file follows the rule of its nearest ancestor that has one.
    rules: dict[str, DirectoryRule] = field(
        default_factory=lambda: {ROOT_NAME: DirectoryRule("directories")}
    )
    # Files, and directories inside a label's, that are named after a split.
    named_splits: dict[str, DatasetSplit] = field(default_factory=dict)
    manifests: list[Manifest] = field(default_factory=list)
    problem: str = ""

    def to_json(self) -> str:
        return json.dumps([self.rules, self.named_splits, self.manifests, self.problem])

    @classmethod
    def from_json(cls, text: str) -> "DatasetLayout":
        rules, named_splits, manifests, problem = json.loads(text)
        return cls(
            {directory: DirectoryRule(*rule) for directory, rule in rules.items()},
            named_splits,
            [Manifest(*row)._replace(label_columns=tuple(row[3])) for row in manifests],
            problem,
        )

    def find_rule(self, name: str) -> tuple[str, DirectoryRule]:
        """Return the directory whose rule applies to the file `name`, and that rule."""
        directory = name
        while (directory := directory.rpartition("/")[0]) not in self.rules:
            pass
        return directory, self.rules[directory]

    def find_label_directory(self, name: str) -> str | None:
        """Return the name of the directory that gives the file `name` its label, if one does."""
        directory, rule = self.find_rule(name)
        child, separator, _ = name[len(directory) :].lstrip("/").partition("/")
        return child if separator and rule.source == "directories" else None


class DirectoryListing(NamedTuple):
    """The sorted children of a directory, without ignored names and samples that programs added."""

    directories: list[str]
    files: list[str]


def iter_children(path: Path) -> Iterator[tuple[str, bool]]:
    """Yield the name of each child of `path`, and whether it is a directory, without a `stat`."""
    with suppress(OSError), os.scandir(path) as children:
        for child in children:
            if not is_ignored_name(child.name):
                with suppress(OSError):
                    yield child.name, child.is_dir()


def list_directory(path: Path) -> DirectoryListing:
    listing = DirectoryListing([], [])
    for name, is_directory in iter_children(path):
        if is_directory:
            if any(not is_added_sample_name(child) for child, _ in iter_children(path / name)):
                listing.directories.append(name)
        elif not is_added_sample_name(name):
            listing.files.append(name)
    listing.directories.sort()
    listing.files.sort()
    return listing


def _iter_file_names(path: Path, directory: str, ancestors: frozenset[Path]) -> Iterator[str]:
    if (real_path := path.resolve()) not in ancestors:
        for name, is_directory in iter_children(path):
            if is_directory:
                yield from _iter_file_names(
                    path / name, join_path(directory, name), ancestors | {real_path}
                )
            else:
                yield join_path(directory, name)


def _is_container_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d_]+", " ", name).casefold()
    return bool(_CONTAINER_PATTERN.search(words))


def _is_partition_name(name: str) -> bool:
    """Return whether `name` is like `fold3` or `images_part_1`."""
    prefix, match_count = _PARTITION_PATTERN.subn("", name)
    return bool(match_count) and (not prefix or _is_container_name(prefix))


def _is_table_name(name: str) -> bool:
    return get_suffix(name) in COLLECTION_FORMATS


def infer_dataset_layout(root: Path, opener: TableOpener) -> Resumable[DatasetLayout]:
    """Infer the layout of `root`. A single file has the default layout."""
    inference = _LayoutInference(root, opener)
    if opener.options.layout != "directories" and root.is_dir():
        yield from inference.infer_layout()
    return inference.layout


class _LayoutInference:
    def __init__(self, root: Path, opener: TableOpener) -> None:
        self.layout = DatasetLayout()
        self._root = root
        self._opener = opener
        self._options = opener.options
        self._candidates: list[tuple[ManifestCandidate, int]] = []  # each with its file column
        self._manifest_names: set[str] = set()
        self._name_style: NameStyle | None = None  # of the first directory that has one

    def infer_layout(self) -> Resumable[None]:
        is_searching = self._options.layout is None and not self._options.label_pattern
        if is_searching:
            yield from self._find_manifests()
        self.layout.rules = self._infer_rules(ROOT_NAME, None, depth=0)
        for directory, rule in self.layout.rules.items():
            yield from self._find_named_splits(directory, rule)
        for candidate, file_column in self._candidates:
            self._add_manifest(candidate, file_column)

    def _list_data(self, directory: str) -> DirectoryListing:
        """List `directory` without manifests, documentation and the directories that hold those."""
        listing = list_directory(self._root / directory)
        manifest_directories = {name.rpartition("/")[0] for name in self._manifest_names}
        return DirectoryListing(
            [
                name
                for name in listing.directories
                if join_path(directory, name) not in manifest_directories
                or not _METADATA_DIRECTORY_PATTERN.fullmatch(name.casefold())
            ],
            [
                name
                for name in listing.files
                if is_data_suffix(get_suffix(name))
                and not is_documentation_name(name)
                and join_path(directory, name) not in self._manifest_names
            ],
        )

    def _infer_rules(
        self, directory: str, split: DatasetSplit | None, depth: int
    ) -> dict[str, DirectoryRule]:
        """Return the rules of `directory`, which is in `split`, and of those below it."""
        listing = self._list_data(directory)
        self._check_for_detection_data(directory, listing)
        rules = {directory: DirectoryRule("directories", split)}
        if (
            depth < _MAX_DEPTH
            and split is None
            and (splits := self._find_splits(directory, listing))
        ):
            return rules | self._infer_split_rules(directory, listing, splits, depth)
        if depth < _MAX_DEPTH and self._has_only_folds(directory, listing):
            for name in listing.directories:
                rules |= self._infer_rules(join_path(directory, name), split, depth + 1)
            return rules
        if depth < _MAX_DEPTH and len(listing.directories) == 1 and len(listing.files) < 2:
            name = listing.directories[0]
            inner_directory = join_path(directory, name)
            inner_rules = self._infer_rules(inner_directory, split, depth + 1)
            if self._is_wrapper(inner_directory, inner_rules):
                return rules | inner_rules
        if self._options.layout == "file_names" or (listing.files and not listing.directories):
            rules[directory] = DirectoryRule(self._infer_file_source(listing.files), split)
        return rules

    def _has_only_folds(self, directory: str, listing: DirectoryListing) -> bool:
        """Return whether each subdirectory is a cross-validation fold with label directories."""
        return len(listing.directories) > 1 and all(
            _FOLD_PATTERN.fullmatch(name)
            and len(self._list_data(join_path(directory, name)).directories) > 1
            for name in listing.directories
        )

    def _is_wrapper(self, directory: str, rules: dict[str, DirectoryRule]) -> bool:
        """Return whether the only subdirectory holds the data set, and is not its only label."""
        labelled_rules = {
            name: rule
            for name, rule in rules.items()
            if rule.source not in ("unlabelled", "outside")
            and (rule.source != "directories" or len(self._list_data(name).directories) > 1)
        }
        own_split = rules[directory].split
        if any(rule.split != own_split for rule in labelled_rules.values()):
            return True
        name = directory.rpartition("/")[2]
        is_container = _is_container_name(name) or get_split(name) is not None
        if is_container and own_split and rules[directory].source == "unlabelled":
            return True
        has_manifest = any(other.startswith(f"{directory}/") for other in self._manifest_names)
        return (is_container or has_manifest) and bool(labelled_rules)

    def _find_splits(self, directory: str, listing: DirectoryListing) -> dict[str, DatasetSplit]:
        """Return the split directories. One alone may be a label, as `train` is beside `bus`."""
        splits = find_splits(listing.directories)
        if "train" not in splits.values():
            splits |= self._find_splits_by_labels(directory, listing)
        if splits:
            return splits
        train_names = [name for name in listing.directories if get_split(name) == "train"]
        if len(train_names) != 1:
            return {}
        train_listing = self._list_data(join_path(directory, train_names[0]))
        other_names = {
            name
            for name in listing.directories
            if name not in (*train_names, *train_listing.directories)
            and not _UNLABELLED_DIRECTORY_PATTERN.fullmatch(name.casefold())
        }
        has_labels = len(train_listing.directories) > (len(listing.directories) > 1)
        return {train_names[0]: "train"} if has_labels and not other_names else {}

    def _find_splits_by_labels(
        self, directory: str, listing: DirectoryListing
    ) -> dict[str, DatasetSplit]:
        """Return directories such as `train_cleaned` and `test`, if they hold the same labels."""
        splits = {
            name: split for name in listing.directories if (split := parse_split_name(name)[0])
        }
        if len(set(splits.values())) < 2:
            return {}
        labels = {
            name: set(map(str.casefold, self._list_data(join_path(directory, name)).directories))
            for name in splits
        }
        return {
            name: split
            for name, split in splits.items()
            if any(
                splits[other] != split and len(labels[name] & labels[other]) > 1 for other in splits
            )
        }

    def _infer_split_rules(
        self, directory: str, listing: DirectoryListing, splits: dict[str, DatasetSplit], depth: int
    ) -> dict[str, DirectoryRule]:
        rules: dict[str, DirectoryRule] = {}
        has_own_labels = len({parse_split_name(name)[1] for name in splits}) > 1
        for name in sorted(splits, key=lambda name: splits[name] != "train"):
            child = join_path(directory, name)
            rules |= self._infer_rules(child, splits[name], depth + 1)
            if has_own_labels and not self._list_data(child).directories:  # as in `cat_train`
                rules[child] = DirectoryRule("own name", splits[name])
        label_names = {
            name.casefold()
            for split_directory, rule in rules.items()
            if rule.source == "directories"
            for name in self._list_data(split_directory).directories
        }
        for name in listing.directories:
            if name not in splits and name.casefold() not in label_names:
                rules[join_path(directory, name)] = DirectoryRule("outside")
        return rules

    def _infer_file_source(self, file_names: list[str]) -> LabelSource:
        table_names = list(filter(_is_table_name, file_names))
        is_table = 2 * len(table_names) > len(file_names)
        names = (
            table_names if is_table else [name for name in file_names if not _is_table_name(name)]
        )
        style = infer_name_style(names, is_table) if names else None
        if self._name_style and (style is None or self._name_style == "dotted"):
            return self._name_style  # a small split shows too few names
        if style is None and self._options.layout == "file_names":
            return "numbered"
        self._name_style = self._name_style or style
        return style or "unlabelled"

    def _check_for_detection_data(self, directory: str, listing: DirectoryListing) -> None:
        names = {name.casefold(): name for name in listing.directories}
        box_names = [name for name in listing.files if name.endswith(".coco.json")]
        for image_name, box_name in (("images", "labels"), ("jpegimages", "annotations")):
            if image_name in names and box_name in names:
                box_names.append(names[box_name])
        if box_names and not self._manifest_names:
            self.layout.problem = self.layout.problem or (
                f"{format_path(self._root / directory / box_names[0])} holds boxes for object"
                " detection, and opl classifies whole samples; export the data for classification,"
                ' or set data.layout = "directories" if the directories are labels'
            )

    def _find_named_splits(self, directory: str, rule: DirectoryRule) -> Resumable[None]:
        """Record files such as `test.csv`, and directories such as `cat/test`."""
        if rule.split or rule.source == "outside":
            return
        listing = list_directory(self._root / directory)
        self._add_named_splits(directory, list(filter(_is_table_name, listing.files)))
        for name in listing.directories if rule.source == "directories" else ():
            if (child := join_path(directory, name)) not in self.layout.rules:
                names = [
                    name
                    for name, is_directory in iter_children(self._root / child)
                    if is_directory or _is_table_name(name)
                ]
                self._add_named_splits(child, names)
                yield 0.0

    def _add_named_splits(self, directory: str, names: list[str]) -> None:
        stems = {
            name: name.rpartition(".")[0] if _is_table_name(name) else name
            for name in sorted(names)
            if join_path(directory, name) not in self._manifest_names
        }
        splits = find_splits(list(stems.values()))
        if "train" in splits.values():
            for name, stem in stems.items():
                if stem in splits:
                    self.layout.named_splits[join_path(directory, name)] = splits[stem]

    def _find_manifests(self) -> Resumable[None]:
        candidates = {}
        for name, scope in self._iter_candidate_names(ROOT_NAME, depth=0):
            with suppress(InvalidInputError, OSError):  # the scan reports the file
                table = yield from self._opener.open_file(self._root / name)
                candidates[name] = ManifestCandidate(name, scope, table.preview)
            if len(candidates) == _MAX_MANIFEST_CANDIDATES:
                break
        if not candidates:
            return
        for index, name in enumerate(_iter_file_names(self._root, ROOT_NAME, frozenset())):
            suffix = get_suffix(name)
            is_media = SAMPLE_FORMATS.get(suffix) in ("image", "audio")
            if is_data_suffix(suffix) and not (
                is_media and self._options.kind in ("rows", "series")
            ):
                for candidate in candidates.values():
                    candidate.add_file(name)
            if index % 256 == 0:
                yield 0.0
        for name, candidate in candidates.items():
            if (file_column := candidate.find_file_column()) is not None:
                self._candidates.append((candidate, file_column))
                self._manifest_names.add(name)

    def _iter_candidate_names(self, directory: str, depth: int) -> Iterator[tuple[str, str]]:
        """Yield each table that may be a manifest, with the directory that it would describe."""
        listing = list_directory(self._root / directory)
        parent, _, own_name = directory.rpartition("/")
        is_metadata = bool(_METADATA_DIRECTORY_PATTERN.fullmatch(own_name.casefold()))
        table_names = [
            name
            for name in listing.files
            if COLLECTION_FORMATS.get(get_suffix(name)) == "table"
            and not is_documentation_name(name)
        ]
        if len(table_names) > _MAX_TABLES_BESIDE_MANIFEST:
            table_names = list(filter(has_manifest_name, table_names))
        list_names = list(filter(_FILE_LIST_PATTERN.fullmatch, listing.files))
        if is_metadata or listing.directories or len(listing.files) > 2:
            for name in table_names + list_names:
                if not name.endswith(".coco.json"):
                    yield join_path(directory, name), parent if is_metadata else directory
        splits = find_splits(listing.directories)
        for name in listing.directories if depth < _MAX_DEPTH else ():
            if (
                len(listing.directories) == 1
                or name in splits
                or _is_container_name(name)
                or _METADATA_DIRECTORY_PATTERN.fullmatch(name.casefold())
            ):
                yield from self._iter_candidate_names(join_path(directory, name), depth + 1)

    def _add_manifest(self, candidate: ManifestCandidate, file_column: int) -> None:
        directory_labels = {}
        for name in candidate.get_matched_names(file_column):
            label = self.layout.find_label_directory(name)
            if label and not (_is_container_name(label) or _is_partition_name(label)):
                directory_labels[name] = label.casefold()
        try:
            manifest = candidate.create_manifest(file_column, self._options, directory_labels)
        except InvalidInputError as error:
            problem = f"{format_path(self._root / candidate.name)}: {error}"
            self.layout.problem = self.layout.problem or problem
        else:
            self.layout.manifests.append(manifest)
