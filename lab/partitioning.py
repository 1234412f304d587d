"""Partitioning a data set among the nodes of a scenario."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias
from zipfile import BadZipFile

import numpy as np

from opl.daemon.config.settings import Settings
from opl.daemon.config.settings_file import build_settings
from opl.lab.scenario import Scenario, ScenarioNode
from opl.protocol.errors import InvalidInputError
from opl.protocol.text import format_list
from opl.trainers.core.model import Array
from opl.trainers.data.inputs import find_file_roles
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.paths import (
    COLLECTION_FORMATS,
    SAMPLE_FORMATS,
    encode_label_directory,
    get_suffix,
    validate_label,
)
from opl.trainers.data.source_files import walk_files

# Row indices into the source, by the label that their holder gives them.
DataPartition: TypeAlias = dict[str, Array]

_SAMPLE_SUFFIXES = {*SAMPLE_FORMATS, *COLLECTION_FORMATS}


class DatasetPartitioner:
    """Allocates random samples from an .npz file or from the training split of a directory."""

    def __init__(self, source: Path, seed: int, *, overlap: bool = False) -> None:
        """Partitions are disjoint, unless `overlap` draws each from the whole data set."""
        self._source = source
        self._allows_overlap = overlap
        self._samples, labels = (_list_sample_files if source.is_dir() else _read_npz)(source)
        self._labels = np.array(labels)
        self._rng = np.random.default_rng(seed)
        self._remaining_rows = {
            str(label): self._rng.permutation(np.flatnonzero(self._labels == label))
            for label in np.unique(self._labels)
        }

    @property
    def remaining_counts(self) -> dict[str, int]:
        """The number of unallocated samples of each label."""
        return {label: len(rows) for label, rows in self._remaining_rows.items()}

    def allocate_partition(self, labels: Sequence[str], samples_per_label: int) -> DataPartition:
        partition = {}
        for label in dict.fromkeys(labels):
            rows = self._remaining_rows.get(label)
            if rows is None:
                raise InvalidInputError(
                    f"{self._source} has no label {label!r}; "
                    f"its labels are {format_list(list(self._remaining_rows))}"
                )
            if len(rows) < samples_per_label:
                raise InvalidInputError(
                    f"{self._source} has too few samples of {label!r} for all the nodes: "
                    f"{len(rows)} remain, and the next node needs {samples_per_label}"
                )
            if self._allows_overlap:
                partition[label] = self._rng.choice(rows, samples_per_label, replace=False)
            else:
                partition[label] = rows[:samples_per_label]
                self._remaining_rows[label] = rows[samples_per_label:]
        return partition

    def draw_labels(
        self, label_count: int, excluded_labels: Collection[str], min_samples: int = 0
    ) -> list[str]:
        """Draw `label_count` labels from those with at least `min_samples` unallocated samples."""
        if label_count <= 0:
            return []
        candidates = [
            label
            for label, rows in self._remaining_rows.items()
            if len(rows) >= min_samples and label not in excluded_labels
        ]
        if label_count > len(candidates):
            subject = f"labels with {min_samples} samples left" if min_samples else "labels"
            raise InvalidInputError(
                f"{self._source} has too few {subject}: a node needs {label_count} random labels, "
                f"and {len(candidates)} are available"
            )
        labels: list[str] = self._rng.choice(candidates, label_count, replace=False).tolist()
        return labels

    def write_partitions(
        self, partitions: Sequence[Mapping[str, Array]], output_path: Path
    ) -> Path:
        """Write the samples of `partitions` in the source's format, and return their path.

        That is `output_path` with .npz appended, or a directory of symbolic links at `output_path`.
        """
        labels_by_row = {
            row: label
            for partition in partitions
            for label, rows in partition.items()
            for row in rows.tolist()
        }
        if self._source.is_dir():
            self._write_symlinks(labels_by_row, output_path)
            return output_path
        npz_path = Path(f"{output_path}.npz")
        classes, targets = np.unique(list(labels_by_row.values()), return_inverse=True)
        np.savez(npz_path, x=self._samples[list(labels_by_row)], y=targets, classes=classes)
        return npz_path

    def _write_symlinks(self, labels_by_row: Mapping[int, str], output_directory: Path) -> None:
        for row, label in labels_by_row.items():
            names = self._samples[row].relative_to(self._source).parts
            label_directory = output_directory / encode_label_directory(label)
            if len(names) > 2 and names[0].casefold() == label_directory.name:
                link = label_directory.joinpath(*names[1:])  # may group the files of a recording
            else:
                link = label_directory / "_".join(names)  # so that no split directory remains
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(self._samples[row])


def _list_sample_files(directory: Path) -> tuple[Array, list[str]]:
    """Return the paths of the training samples that a node would read, and their labels."""
    names = sorted((entry.name for entry in walk_files(directory) if not entry.error), key=Path)
    roles = find_file_roles(directory, names, DataOptions(split="train"))
    labels_by_path = {
        directory / name: role.label
        for name, role in zip(names, roles, strict=True)
        if role.label and not role.is_unused and get_suffix(name) in _SAMPLE_SUFFIXES
    }
    return np.array(list(labels_by_path), object), list(labels_by_path.values())


def _read_npz(path: Path) -> tuple[Array, list[str]]:
    """Return the samples and their labels."""
    try:
        with np.load(path) as arrays:
            targets = arrays["y"].reshape(-1)
            labels = arrays["classes"][targets] if "classes" in arrays else targets
            samples, raw_labels = arrays["x"], list(map(str, labels.tolist()))
    except (ValueError, KeyError, IndexError, TypeError, EOFError, BadZipFile) as error:
        raise InvalidInputError(
            "a lab's data must be a directory with one subdirectory per label, or an .npz file "
            f"with the arrays x and y; cannot read {path}: {error}"
        ) from None
    labels_by_raw_label = {raw: validate_label(raw) for raw in dict.fromkeys(raw_labels)}
    return samples, [labels_by_raw_label[raw] for raw in raw_labels]


@dataclass(frozen=True)
class PartitionedNode:
    """A node of a scenario, with its labels and goal drawn and its samples allocated."""

    scenario_node: ScenarioNode
    partition: DataPartition
    setting_overrides: dict[str, Any]  # by dotted key

    @cached_property
    def settings(self) -> Settings:
        return build_settings(self.setting_overrides)


class PartitionedScenario:
    """A scenario whose nodes have their samples, which the constructor writes into `root`."""

    def __init__(self, scenario: Scenario, root: Path) -> None:
        self.scenario = scenario
        self.root = root
        self.partitioner = DatasetPartitioner(
            scenario.data, scenario.seed, overlap=scenario.overlap
        )
        self.nodes = [
            self._create_node(scenario_node, root / f"data{number}")
            for number, scenario_node in enumerate(scenario.nodes, 1)
        ]
        self._held_labels = sorted({label for node in self.nodes for label in node.partition})

    def get_goal(self, node: PartitionedNode) -> tuple[str, ...]:
        """Return the labels that `node` is to learn: by default, all that any node holds."""
        options = node.settings.learning
        return tuple(filter(options.is_goal_label, options.goal or self._held_labels))

    def _create_node(self, scenario_node: ScenarioNode, output_path: Path) -> PartitionedNode:
        samples_per_label = scenario_node.samples or self.scenario.samples
        random_labels = self.partitioner.draw_labels(
            scenario_node.random_labels, scenario_node.labels, samples_per_label
        )
        partition = self.partitioner.allocate_partition(
            [*scenario_node.labels, *random_labels], samples_per_label
        )
        if scenario_node.mislabelled:
            *other_rows, last_rows = partition.values()
            partition = dict(zip(partition, [last_rows, *other_rows], strict=True))
        overrides = dict(scenario_node.settings)
        if goal_size := scenario_node.random_goal:
            other_labels = self.partitioner.draw_labels(goal_size - len(partition), partition)
            overrides["learning.goal"] = sorted([*partition, *other_labels][:goal_size])
        if partition:
            data_path = self.partitioner.write_partitions([partition], output_path)
            overrides["data.path"] = str(data_path)
        return PartitionedNode(scenario_node, partition, overrides)
