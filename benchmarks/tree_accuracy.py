"""Accuracy of trees of 1 to 8 nodes on living10, and of flat models with the same trunk and data.

    python -m benchmarks.tree_accuracy DATA CACHE

The trees are stored in the directory CACHE, where `benchmarks.tree_speed` reuses them.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import harness
from opl.cli import tree_builder
from opl.daemon.tree.directory import TreeDirectory
from opl.trainers.core.summary import solve_head
from opl.trainers.engines.load import load_engine
from opl.trainers.tree.segments import extract_segment

TEST_FILENAME = "living10_test.npz"
FLAT_IMAGE_SIZES = (160, 192)  # of flat models that are cheaper than the one at 224 pixels

_TRAIN_FILENAME = "living10_train.npz"
_TAXONOMY_OPTIONS = {
    "given": ("--taxonomy", Path(__file__).with_name("living10.txt")),
    "derived": (),
}
_BOARD_COUNTS = (1, 2, 4, 8)


@dataclass(frozen=True)
class EvaluatedTree:
    """A trained tree, and its predictions for the test file in a single process."""

    directory: Path
    predictions: list[dict]
    is_correct: np.ndarray

    @property
    def root(self):
        return TreeDirectory(self.directory).read_tree().root


def build_tree_model(data_directory, cache_directory, taxonomy="given", board_count=8):
    """Build a tree, or load it from the cache. The defaults give the reference tree."""
    options = ("--boards", board_count, *_TAXONOMY_OPTIONS[taxonomy])
    feature_paths = list((cache_directory / "given8").glob("features-*"))
    tree_directory = cache_directory / f"{taxonomy}{board_count}"
    return _load_or_train_tree(data_directory, tree_directory, options, feature_paths)


def build_flat_model(data_directory, cache_directory, image_size):
    """Build a tree of one node for images of `image_size` pixels, or load it from the cache."""
    options = ("--boards", 1, "--set", f"model.size={image_size}")
    return _load_or_train_tree(data_directory, cache_directory / f"flat{image_size}", options)


def _load_or_train_tree(data_directory, tree_directory, plan_options, feature_paths=()):
    """Train the tree unless its predictions are cached. It reuses the files `feature_paths`."""
    predictions_path = tree_directory / "answers.json"
    if not predictions_path.exists():
        TreeDirectory(tree_directory).create_directories()
        for feature_path in feature_paths:
            link_path = tree_directory / feature_path.name
            if not link_path.exists():
                link_path.hardlink_to(feature_path)
        train_path = data_directory / _TRAIN_FILENAME
        test_path = data_directory / TEST_FILENAME
        harness.run_cli_json("tree", "plan", tree_directory, "--data", train_path, *plan_options)
        harness.run_cli_json("tree", "train", tree_directory)
        predictions = harness.run_cli_json("tree", "predict", "--tree", tree_directory, test_path)
        predictions_path.write_text(json.dumps(predictions))
    predictions = json.loads(predictions_path.read_text())
    predicted_labels = np.array([prediction["label"] for prediction in predictions])
    is_correct = predicted_labels == _read_test_labels(data_directory)
    return EvaluatedTree(tree_directory, predictions, is_correct)


def _read_test_labels(data_directory):
    with np.load(data_directory / TEST_FILENAME) as test:
        return test["classes"][test["y"]]


def evaluate_truncated_model(data_directory, tree):
    """Evaluate the longest prefix of the trunk that is no larger than the largest node of `tree`.

    The prefix has its own head. Return their weight count, and which predictions are correct.
    """
    max_weight_count = max(node.weights for node in tree.root.iter_nodes())
    tree_directory = TreeDirectory(tree.directory)
    source = tree_directory.read_tree().origin
    with harness.open_catalog(data_directory / _TRAIN_FILENAME) as catalog:
        inputs = tree_builder.prepare_training_inputs(tree_directory, source, catalog, 1)
    labels = inputs.head_solver.features.labels
    for level, cut in reversed(list(enumerate(inputs.cuts))):
        trunk = extract_segment(inputs.trunk, None, cut)
        head = cut.unpool_head(solve_head(inputs.head_solver.get_summary(level), labels))
        weight_count = head.weight.size + sum(weight.size for weight in trunk.weights.values())
        if weight_count <= max_weight_count:
            break
    test_images = np.load(data_directory / TEST_FILENAME)["x"]
    features = load_engine("ort", 1).create_extractor(trunk)(test_images)
    predicted_labels = np.array(labels)[head.compute_logits(features).argmax(axis=1)]
    return weight_count, predicted_labels == _read_test_labels(data_directory)


def format_accuracy_cells(is_correct, reference):
    """Format the accuracy, and its paired difference from `reference` with the standard error."""
    differences = is_correct.astype(int) - reference.is_correct
    mean_points = 100 * differences.mean()
    error_points = 100 * differences.std() / len(differences) ** 0.5
    return f"{is_correct.mean():.1%} | {mean_points:+.1f} ± {error_points:.1f}"


def print_tree_row(name, tree, reference):
    nodes = list(tree.root.iter_nodes())
    max_weight_count = max(node.weights for node in nodes)
    max_milliseconds = 1000 * max(node.seconds for node in nodes)
    print(
        f"| {name} | {len(nodes)} | {max_weight_count:,} | {max_milliseconds:.2f} "
        f"| {format_accuracy_cells(tree.is_correct, reference)} |",
        flush=True,
    )


def main():
    arguments = harness.create_argument_parser(__doc__, with_cache=True).parse_args()
    reference = build_tree_model(arguments.data, arguments.cache)
    print("| Model | Nodes | Largest, weights | Slowest, ms | Accuracy | Against given, K = 8 |")
    for taxonomy in _TAXONOMY_OPTIONS:
        for board_count in _BOARD_COUNTS:
            tree = build_tree_model(arguments.data, arguments.cache, taxonomy, board_count)
            print_tree_row(f"{taxonomy}, K = {board_count}", tree, reference)
    for image_size in FLAT_IMAGE_SIZES:
        tree = build_flat_model(arguments.data, arguments.cache, image_size)
        print_tree_row(f"flat, {image_size} pixels", tree, reference)
    weight_count, is_correct = evaluate_truncated_model(arguments.data, reference)
    accuracy_cells = format_accuracy_cells(is_correct, reference)
    print(f"| flat, truncated | 1 | {weight_count:,} |  | {accuracy_cells} |")


if __name__ == "__main__":
    main()
