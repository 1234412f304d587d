"""Pruning a taxonomy by greedy merging, until the tree has at most one node per board.

A router selects the branch of its top label, so a merge never changes the routing above it.
Solving one leaf's head therefore gives the exact cost of a merge, routing errors included.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from opl.trainers.tree.builder import TreeHeadSolver
from opl.trainers.tree.node import TreeNode
from opl.trainers.tree.taxonomy import LabelClustering, merge_into_leaf

_MIN_ROUTED_TREE_SIZE = 3  # a router and two children
# A tree with more nodes beyond the board count is first reduced by label similarity alone.
_MAX_EVALUATED_EXCESS_NODES = 24


@dataclass(frozen=True)
class _LeafMerge:
    """A merge of `leaves` into one. If they are all of its children, it replaces `router`."""

    router: TreeNode
    leaves: tuple[TreeNode, ...]

    @property
    def replaces_router(self) -> bool:
        return len(self.leaves) == len(self.router.children)

    @property
    def removed_node_count(self) -> int:
        return len(self.leaves) if self.replaces_router else len(self.leaves) - 1

    @property
    def merged_leaf(self) -> TreeNode:
        return merge_into_leaf(self.leaves, self.router.name if self.replaces_router else "")

    def apply_to_subtree(self, node: TreeNode) -> TreeNode:
        if node is self.router:
            other_children = [child for child in node.children if child not in self.leaves]
            return TreeNode.from_children(node.name, [*other_children, self.merged_leaf])
        if self.router.labels[0] not in node.labels:
            return node
        children = tuple(map(self.apply_to_subtree, node.children))
        return node.model_copy(update={"children": children})


def prune_taxonomy(
    root: TreeNode, board_count: int, head_solver: TreeHeadSolver, clustering: LabelClustering
) -> TreeNode:
    """Return a tree of at most `board_count` nodes, with unique names.

    Each step applies the merge that loses the fewest correct held-out predictions per removed node.
    """
    if board_count < _MIN_ROUTED_TREE_SIZE:
        return merge_into_leaf([root], root.name)
    root = _reduce_by_similarity(root, board_count + _MAX_EVALUATED_EXCESS_NODES, clustering)
    routed_rows = {node.labels: rows for node, _, rows in head_solver.route_samples(root)}
    correct_counts: dict[tuple[str, ...], int] = {}

    def count_correct(leaf: TreeNode) -> int:
        if leaf.labels not in correct_counts:
            rows = routed_rows[leaf.labels]
            correct_counts[leaf.labels] = head_solver.count_correct_at_leaf(rows)
        return correct_counts[leaf.labels]

    def compute_merge_cost(merge: _LeafMerge) -> float:
        merged_leaf = merge.merged_leaf
        leaf_rows = [routed_rows[leaf.labels] for leaf in merge.leaves]
        routed_rows[merged_leaf.labels] = np.concatenate(leaf_rows)
        lost_count = sum(map(count_correct, merge.leaves)) - count_correct(merged_leaf)
        return lost_count / merge.removed_node_count

    while (excess_count := _count_nodes(root) - board_count) > 0:
        merges = list(_iter_candidate_merges(root, clustering))
        small_merges = [merge for merge in merges if merge.removed_node_count <= excess_count]
        root = min(small_merges or merges, key=compute_merge_cost).apply_to_subtree(root)
    return _deduplicate_names(root, Counter())


def _iter_candidate_merges(root: TreeNode, clustering: LabelClustering) -> Iterator[_LeafMerge]:
    """Yield the pairs of sibling leaves that `clustering` would merge, and routers of leaves."""
    for router in root.iter_nodes():
        leaves = tuple(child for child in router.children if not child.children)
        if len(leaves) > 1:
            for first, second in clustering.compute_merge_order(leaves):
                yield _LeafMerge(router, (leaves[first], leaves[second]))
        if len(leaves) == len(router.children) > 2:
            yield _LeafMerge(router, leaves)


def _reduce_by_similarity(node: TreeNode, max_nodes: int, clustering: LabelClustering) -> TreeNode:
    """Return a subtree of at most `max_nodes`, divided among the branches by their sizes."""
    if _count_nodes(node) <= max_nodes:
        return node
    if max_nodes < _MIN_ROUTED_TREE_SIZE:
        return merge_into_leaf([node], node.name)

    children = dict(enumerate(node.children))
    merge_count = max(0, len(children) - (max_nodes - 1))
    for first, second in clustering.compute_merge_order(node.children)[:merge_count]:
        children[first] = merge_into_leaf([children[first], children.pop(second)])

    descendant_budget = max_nodes - 1 - len(children)
    descendant_count = max(1, sum(_count_nodes(child) - 1 for child in children.values()))
    reduced_children = []
    for child in children.values():
        child_budget = 1 + descendant_budget * (_count_nodes(child) - 1) // descendant_count
        reduced_children.append(_reduce_by_similarity(child, child_budget, clustering))
    return TreeNode.from_children(node.name, reduced_children)


def _count_nodes(root: TreeNode) -> int:
    return sum(1 for _ in root.iter_nodes())


def _deduplicate_names(node: TreeNode, name_counts: Counter[str]) -> TreeNode:
    """Append a number to each name that is already in `name_counts`, which is updated."""
    name = node.name
    while name_counts[name]:
        name_counts[node.name] += 1
        name = f"{node.name} {name_counts[node.name]}"
    name_counts[name] += 1
    children = tuple(_deduplicate_names(child, name_counts) for child in node.children)
    return node.model_copy(update={"name": name, "children": children})
