"""Training a tree: solving and evaluating each node's head, and building each node's model."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from opl.trainers.core.evaluation import EvaluationMetrics, compute_label_metrics
from opl.trainers.core.familiarity import select_probe_rows
from opl.trainers.core.model import Array, Head, Model, Trunk
from opl.trainers.core.summary import Summary, merge_summaries, solve_head
from opl.trainers.engines.interface import Engine
from opl.trainers.tree.features import TreeFeatures
from opl.trainers.tree.node import TreeNode
from opl.trainers.tree.runner import TIMING_BATCH_SIZE, TreeNodeRunner, estimate_node_memory
from opl.trainers.tree.segments import CutPoint, extract_segment

_SCORING_BATCH_SIZE = 4096
_TIMING_REPEAT_COUNT = 5


class TreeHeadSolver:
    """Solves and evaluates the heads of a tree from cached features.

    A router's head depends on its depth and its labels. A leaf's depends on the samples that are
    routed to it.
    """

    def __init__(self, features: TreeFeatures) -> None:
        self.features = features
        self._all_rows = np.arange(len(features.targets))
        self._last_level = len(features.levels) - 1
        self._summaries: dict[int, Summary] = {}

    def get_summary(self, level: int = -1) -> Summary:
        """Return the cached summary of all training samples at `level`."""
        level %= len(self.features.levels)
        if level not in self._summaries:
            summary = self.features.compute_summary(level, self._all_rows)
            assert summary
            self._summaries[level] = summary
        return self._summaries[level]

    def get_level_index(self, depth: int) -> int:
        return min(depth, self._last_level)

    def solve_router_head(self, node: TreeNode, depth: int) -> Head:
        """Solve a head on the pooled features at `depth`. Its top label selects the child."""
        return solve_head(self.get_summary(self.get_level_index(depth)), node.labels)

    def solve_leaf_head(self, rows: Array) -> Head:
        """Solve a head for all labels, because routers make errors.

        The samples in `rows`, which are routed to the leaf, count twice and all others once.
        """
        full_summary, labels = self.get_summary(), self.features.labels
        summaries = [full_summary]
        # If all samples reach the leaf, their summary adds no information.
        if len(rows) < len(self._all_rows):
            routed_summary = self.features.compute_summary(-1, rows)
            if routed_summary:
                summaries.append(routed_summary)
        merged = merge_summaries(summaries, full_summary.width)
        assert merged
        head = solve_head(merged, labels)
        log_priors = np.log([merged.counts[label] / full_summary.counts[label] for label in labels])
        return replace(head, bias=head.bias + log_priors.astype(np.float32))

    def solve_calibrated_leaf_head(self, rows: Array) -> Head:
        """Solve a leaf's head with calibrated scores and out-of-distribution bounds."""
        head = self._calibrate_head(self.solve_leaf_head(rows), rows)
        return replace(head, bounds=self._flat_head.bounds)

    def count_correct_at_leaf(self, rows: Array) -> int:
        """Solve the leaf that `rows` reach, and count its correct held-out predictions."""
        held_out_rows = self._select_held_out_rows(rows)
        head = self.solve_leaf_head(rows)
        predictions = self._predict_labels(head, self._last_level, held_out_rows)
        return int((predictions == self.features.targets[held_out_rows]).sum())

    def route_samples(
        self, node: TreeNode, rows: Array | None = None, depth: int = 0
    ) -> Iterator[tuple[TreeNode, int, Array]]:
        """Yield each node in pre-order, with its depth and the rows that reach it."""
        if rows is None:
            rows = self._all_rows
        yield node, depth, rows
        if node.children:
            head = self.solve_router_head(node, depth)
            predictions = self._predict_labels(head, self.get_level_index(depth), rows)
            branches = np.array(node.branch_indices)[predictions]
            for branch, child in enumerate(node.children):
                yield from self.route_samples(child, rows[branches == branch], depth + 1)

    def evaluate_tree(self, root: TreeNode) -> TreeNode:
        """Return the tree with each node's `share` and `accuracy` on the held-out samples."""
        routed_rows = {node.labels: rows for node, _, rows in self.route_samples(root)}
        labels = np.array(self.features.labels)
        total_count = self.features.held_out_mask.sum()

        def count_correctly_routed(node: TreeNode) -> int:
            held_out_rows = self._select_held_out_rows(routed_rows[node.labels])
            return int(np.isin(labels, node.labels)[self.features.targets[held_out_rows]].sum())

        def evaluate_node(node: TreeNode) -> TreeNode:
            rows = routed_rows[node.labels]
            routed_count = len(self._select_held_out_rows(rows))
            if node.children:
                correct_count = sum(map(count_correctly_routed, node.children))
                evaluated_count = count_correctly_routed(node)
            else:
                correct_count = self.count_correct_at_leaf(rows)
                evaluated_count = routed_count
            return node.model_copy(
                update={
                    "share": float(routed_count / total_count),
                    "accuracy": correct_count / evaluated_count if evaluated_count else None,
                    "children": tuple(map(evaluate_node, node.children)),
                }
            )

        return evaluate_node(root)

    @cached_property
    def _flat_head(self) -> Head:
        """The head of a tree with one node, whose bounds all leaves use."""
        features, summary = self.features, self.get_summary()
        rows_by_label = {
            label: np.flatnonzero((features.targets == target) & ~features.held_out_mask)
            for target, label in enumerate(features.labels)
        }
        probe_rows = select_probe_rows(rows_by_label, summary.width)
        probes = {label: features.levels[-1][rows] for label, rows in probe_rows.items()}
        head = self.solve_leaf_head(self._all_rows)
        return summary.add_distance_moments(probes).attach_bounds(head)

    def _calibrate_head(self, head: Head, rows: Array) -> Head:
        held_out_rows = self._select_held_out_rows(rows)
        targets = self.features.targets[held_out_rows]
        metrics = {}
        for target in np.unique(targets):
            label = self.features.labels[target]
            features = self.features.levels[-1][held_out_rows[targets == target]]
            metrics[label] = compute_label_metrics(head, label, features)
        return EvaluationMetrics(metrics).calibrate_head(head)

    def _select_held_out_rows(self, rows: Array) -> Array:
        held_out_rows: Array = rows[self.features.held_out_mask[rows]]
        return held_out_rows

    def _predict_labels(self, head: Head, level: int, rows: Array) -> Array:
        features = self.features.levels[level]
        batches = np.array_split(rows, 1 + len(rows) // _SCORING_BATCH_SIZE)
        return np.concatenate(
            [head.compute_logits(features[batch]).argmax(axis=1) for batch in batches]
        )


def build_tree(
    engine: Engine,
    trunk: Trunk,
    cuts: list[CutPoint],
    root: TreeNode,
    head_solver: TreeHeadSolver,
    store_model: Callable[[Model], str],
) -> TreeNode:
    """Build and time a model for each node of the planned tree `root`.

    `store_model` returns the ID of the stored model. For the timings, `engine` should have one
    thread.
    """
    root = head_solver.evaluate_tree(root)
    trained_fields = {}
    for node, depth, rows in head_solver.route_samples(root):
        start = cuts[head_solver.get_level_index(depth - 1)] if depth else None
        if node.children:
            end = cuts[head_solver.get_level_index(depth)]
            head = end.unpool_head(head_solver.solve_router_head(node, depth))
        else:
            end = cuts[-1]
            head = head_solver.solve_calibrated_leaf_head(rows)
        model = Model(extract_segment(trunk, start, end), head)
        trained_fields[node.labels] = {
            "model": store_model(model),
            "weights": sum(value.size for value in model.weights.values()),
            "memory": estimate_node_memory(model),
            "seconds": _measure_seconds_per_sample(TreeNodeRunner(engine, model)),
        }

    def add_trained_fields(node: TreeNode) -> TreeNode:
        children = tuple(map(add_trained_fields, node.children))
        return node.model_copy(update={**trained_fields[node.labels], "children": children})

    return add_trained_fields(root)


def _measure_seconds_per_sample(runner: TreeNodeRunner) -> float:
    durations = []
    for _ in range(_TIMING_REPEAT_COUNT):
        start_time = time.process_time()
        runner.run_dummy_batch(TIMING_BATCH_SIZE)
        durations.append(time.process_time() - start_time)
    return min(durations) / TIMING_BATCH_SIZE
