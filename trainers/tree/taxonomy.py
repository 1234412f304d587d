"""Taxonomies, which are trees with one leaf per label.

A taxonomy comes from a file, from nested data directories, or from clustering the labels.
"""

import re
from collections.abc import Collection, Sequence
from graphlib import CycleError, TopologicalSorter
from pathlib import Path, PurePosixPath

import numpy as np

from opl.protocol.errors import InvalidInputError, OplError
from opl.protocol.limits import MEBIBYTE
from opl.protocol.text import format_list
from opl.protocol.tree import MAX_TREE_DEPTH
from opl.trainers.core.summary import Summary
from opl.trainers.data.paths import decode_label_directory, format_path
from opl.trainers.data.source_files import walk_files
from opl.trainers.data.transforms import NOT_UTF8_MESSAGE
from opl.trainers.tree.node import TreeNode

DEFAULT_ROOT_NAME = "all"  # for a taxonomy that does not name its root

_MAX_TAXONOMY_BYTES = MEBIBYTE
_MAX_LABELS_IN_GROUP_NAME = 3
_SYNTAX_HINT = "write each line as `group: member, member`"


def read_taxonomy(path: Path, labels: Collection[str]) -> TreeNode:
    """Read a UTF-8 file in the format of `parse_taxonomy`."""
    with path.open("rb") as file:
        content = file.read(_MAX_TAXONOMY_BYTES + 1)
    if len(content) > _MAX_TAXONOMY_BYTES:
        raise InvalidInputError(
            f"the taxonomy {format_path(path)} is larger than {_MAX_TAXONOMY_BYTES // MEBIBYTE} MiB"
        )
    try:
        return parse_taxonomy(content.decode("utf-8-sig"), labels)
    except UnicodeDecodeError:
        raise InvalidInputError(f"the taxonomy {format_path(path)} {NOT_UTF8_MESSAGE}") from None
    except OplError as error:
        raise InvalidInputError(f"cannot use the taxonomy {format_path(path)}: {error}") from None


def parse_taxonomy(text: str, labels: Collection[str]) -> TreeNode:
    """Parse lines of `group: member, member`, where a member is one of `labels` or a group.

    Quotes are ignored, because a spreadsheet adds them around any cell that contains a comma.
    """
    parents: dict[str, str] = {}
    for line_number, line in enumerate(text.replace('"', "").splitlines(), 1):
        if not line.strip(" \t,;") or line.lstrip().startswith("#"):
            continue
        try:
            _parse_line(line, parents)
        except OplError as error:
            raise InvalidInputError(f"line {line_number}: {error}") from None
    if not parents:
        raise InvalidInputError(f"the taxonomy lists no groups; {_SYNTAX_HINT}")

    members: dict[str, list[str]] = {}
    for member, group in parents.items():
        members.setdefault(group, []).append(member)
    _validate_groups(members, labels)

    def build_subtree(name: str, depth: int) -> TreeNode:
        if name not in members:
            return TreeNode(name=name, labels=(name,))
        _validate_depth(name, depth)
        children = [build_subtree(member, depth + 1) for member in members[name]]
        return TreeNode.from_children(name, children)

    top_groups = [build_subtree(group, 1) for group in members if group not in parents]
    return TreeNode.from_children(DEFAULT_ROOT_NAME, top_groups)


def _parse_line(line: str, parents: dict[str, str]) -> None:
    """Add the group of each member on `line` to `parents`."""
    group_text, _, members_text = line.partition(":")
    member_texts = [text for text in re.split("[,;\t]", members_text) if text.strip()]
    if not member_texts or not group_text.strip():
        raise InvalidInputError(
            f"{line.strip()[:60]!r} lacks a group or its members; {_SYNTAX_HINT}"
        )
    group = decode_label_directory(group_text)
    for member in map(decode_label_directory, member_texts):
        if member in parents:
            raise InvalidInputError(
                f"{member} is listed twice, in {parents[member]} and in {group}"
            )
        parents[member] = group


def _validate_groups(members: dict[str, list[str]], labels: Collection[str]) -> None:
    """Check that the groups have no cycle, and that their leaves are exactly `labels`."""
    try:
        TopologicalSorter(members).prepare()
    except CycleError as error:
        cycle = format_list(error.args[1], separator=" is in ")
        raise InvalidInputError(f"the groups form a cycle: {cycle}") from None

    groups = set(members)
    leaves = {member for group in groups for member in members[group]} - groups
    names_by_problem = {
        "these are labels of the data, and so cannot be groups": groups & set(labels),
        "the taxonomy lacks these labels of the data": set(labels) - leaves - groups,
        "the data has no samples of": leaves - set(labels),
    }
    problems = [
        f"{problem}: {format_list(sorted(names))}"
        for problem, names in names_by_problem.items()
        if names
    ]
    if problems:
        raise InvalidInputError("; ".join(problems))


def _validate_depth(group: str, depth: int) -> None:
    if depth >= MAX_TREE_DEPTH:
        raise InvalidInputError(
            f"the group {group} is nested more than {MAX_TREE_DEPTH} groups deep"
        )


def find_label_directories(root: Path) -> dict[str, PurePosixPath]:
    """Map each label of nested data to its innermost directory, relative to `root`."""
    parent_paths = {PurePosixPath(entry.name).parent for entry in walk_files(root)}
    directories = sorted(parent_paths - {PurePosixPath()})
    if not directories:
        raise InvalidInputError(
            f"{format_path(root)} is not a directory with samples in nested directories"
        )
    ancestors = {ancestor for directory in directories for ancestor in directory.parents}
    label_directories: dict[str, PurePosixPath] = {}
    for directory in directories:
        if directory in ancestors:
            raise InvalidInputError(
                f"{format_path(root / directory)} contains both files and directories; "
                "only the innermost directories are labels"
            )
        label = decode_label_directory(directory.name)
        if label in label_directories:
            raise InvalidInputError(
                f"the label {label} has two directories: "
                f"{format_path(str(label_directories[label]))} and {format_path(str(directory))}"
            )
        label_directories[label] = directory
    return label_directories


def build_directory_taxonomy(root: Path, labels: Collection[str]) -> TreeNode:
    """Build a taxonomy from the directories of `labels`. Other labels have no readable sample."""

    def build_subtree(name: str, relative_paths: list[tuple[str, ...]], depth: int) -> TreeNode:
        if relative_paths == [()]:
            return TreeNode(name=name, labels=(name,))
        _validate_depth(name, depth)
        paths_by_child: dict[str, list[tuple[str, ...]]] = {}
        for parts in relative_paths:
            paths_by_child.setdefault(parts[0], []).append(parts[1:])
        children = [
            build_subtree(decode_label_directory(child), paths, depth + 1)
            for child, paths in paths_by_child.items()
        ]
        return TreeNode.from_children(name, children)

    label_paths = [
        directory.parts
        for label, directory in find_label_directories(root).items()
        if label in labels
    ]
    return build_subtree(DEFAULT_ROOT_NAME, label_paths, 0)


def merge_into_leaf(nodes: Sequence[TreeNode], name: str = "") -> TreeNode:
    """Return one leaf with all labels of `nodes`. By default it is named after its labels."""
    labels = tuple(sorted(label for node in nodes for label in node.labels))
    return TreeNode(name=name or _format_group_name(labels), labels=labels)


def _format_group_name(labels: Sequence[str]) -> str:
    if len(labels) <= _MAX_LABELS_IN_GROUP_NAME:
        return "+".join(labels)
    return f"{labels[0]}+{len(labels) - 1} more"


class LabelClustering:
    """Ward's clustering of labels by the Mahalanobis distance between their mean features.

    Labels that are close under this distance are those that a linear head confuses.
    """

    def __init__(self, summary: Summary) -> None:
        offsets = summary.means - summary.means.mean(axis=0)
        self._gram_matrix = (summary.apply_inverse_covariance(offsets) @ offsets.T).astype(float)
        self._label_indices = {label: index for index, label in enumerate(summary.counts)}

    def compute_merge_order(self, nodes: Sequence[TreeNode]) -> list[tuple[int, int]]:
        """Return index pairs into `nodes`, closest first. The second merges into the first."""
        membership = np.zeros((len(nodes), len(self._label_indices)))
        for row, node in zip(membership, nodes, strict=True):
            row[[self._label_indices[label] for label in node.labels]] = 1 / len(node.labels)
        products = membership @ self._gram_matrix @ membership.T
        sizes = np.array([len(node.labels) for node in nodes], float)
        squared_distances = products.diagonal()[:, None] + products.diagonal() - 2 * products
        costs = squared_distances / (1 / sizes[:, None] + 1 / sizes)
        np.fill_diagonal(costs, np.inf)
        pairs = []
        for _ in range(len(nodes) - 1):
            a, b = sorted(divmod(int(costs.argmin()), len(nodes)))
            # The Lance-Williams update for Ward's method.
            merged = (sizes[a] + sizes) * costs[a] + (sizes[b] + sizes) * costs[b]
            costs[a] = costs[:, a] = (merged - sizes * costs[a, b]) / (sizes[a] + sizes[b] + sizes)
            costs[b] = costs[:, b] = np.inf
            sizes[a] += sizes[b]
            pairs.append((a, b))
        return pairs

    def build_taxonomy(self) -> TreeNode:
        """Return the dendrogram, with levels flattened where it would exceed `MAX_TREE_DEPTH`."""
        nodes = [TreeNode(name=label, labels=(label,)) for label in self._label_indices]
        heights = [0] * len(nodes)
        for first, second in self.compute_merge_order(nodes):
            children = [nodes[first], nodes[second]]
            height = 1 + max(heights[first], heights[second])
            if height > MAX_TREE_DEPTH:
                children = [child for node in children for child in node.children or [node]]
                height -= 1
            heights[first] = height
            nodes[first] = TreeNode.from_children(merge_into_leaf(children).name, children)
        return nodes[0].model_copy(update={"name": DEFAULT_ROOT_NAME})
