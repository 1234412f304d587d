"""The `tree` commands, for one classifier that several boards serve together."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import click

from opl.cli.options import (
    PATH_TYPE,
    build_data_options,
    get_node_directory,
    get_thread_count,
    json_option,
    load_node_settings,
    node_option,
    set_option,
)
from opl.cli.output import print_line, print_result, print_table
from opl.protocol.errors import InvalidInputError
from opl.protocol.text import format_list
from opl.trainers.engines.options import GpuOptions

if TYPE_CHECKING:
    from opl.daemon.api_types import Prediction
    from opl.daemon.tree.directory import TreeDefinition, TreeDirectory
    from opl.daemon.tree.reports import TreeReport
    from opl.trainers.core.model import Array, Model
    from opl.trainers.tree.node import TreeNode

_BatchClassifier: TypeAlias = "Callable[[Array], list[Prediction]]"

_IN_FLIGHT_BATCHES_PER_BOARD = 2  # one being classified, and one being transferred

_tree_argument = click.argument("tree_path", metavar="TREE", type=PATH_TYPE)


@click.group()
def tree() -> None:
    """Serve one classifier from several boards, as a tree of small models.

    \b
    Examples:
      opl-cli tree plan ~/wildlife --data ~/photos --boards 8
      opl-cli tree train ~/wildlife
      opl-cli -n ~/node tree deploy ~/wildlife
      opl-cli -n ~/node tree predict ~/unsorted
    """


@tree.command()
@_tree_argument
@click.option("--data", "data_path", type=PATH_TYPE, required=True, help="The labelled data.")
@click.option(
    "--boards",
    "board_count",
    type=click.IntRange(1, 64),
    required=True,
    metavar="K",
    help="The maximum number of tree nodes.",
)
@click.option(
    "--taxonomy",
    "taxonomy_path",
    type=PATH_TYPE,
    metavar="FILE",
    help="Lines of `group: member, member`.",
)
@click.option("--nested", is_flag=True, help="The data's innermost directories are the labels.")
@click.option(
    "--model",
    "model_source",
    metavar="M",
    help="small, large, a built-in name, an ONNX file or hf:OWNER/NAME.",
)
@set_option
@json_option
def plan(
    tree_path: Path,
    data_path: Path,
    board_count: int,
    taxonomy_path: Path | None,
    nested: bool,
    model_source: str | None,
    assignments: tuple[str, ...],
) -> None:
    """Prune a taxonomy to K nodes, and write the plan to the directory TREE.

    The taxonomy comes from --taxonomy, or else from the nested directories, or else from the data.
    """
    from opl.cli.tree_builder import plan_tree
    from opl.daemon.config.settings_file import load_standalone_settings, resolve_relative_paths
    from opl.daemon.tree.directory import TreeDirectory, TreeTrainingSource

    settings = load_standalone_settings(assignments)
    model_options = settings.model
    if model_source:
        resolved = resolve_relative_paths({"model.source": model_source}, Path.cwd())
        model_options = model_options.model_copy(update={"source": resolved["model.source"]})
    source = TreeTrainingSource(
        data=build_data_options(settings, data_path.absolute()), nested=nested, model=model_options
    )
    definition = plan_tree(
        TreeDirectory(tree_path),
        source,
        taxonomy_path,
        board_count,
        get_thread_count(settings),
        settings.engine.gpu_options,
    )
    _print_tree(definition)


@tree.command()
@_tree_argument
@json_option
def train(tree_path: Path) -> None:
    """Train the planned nodes' models on the current data."""
    from opl.cli.tree_builder import train_tree
    from opl.daemon.config.settings_file import load_standalone_settings
    from opl.daemon.tree.directory import TreeDirectory

    settings = load_standalone_settings(())
    _print_tree(
        train_tree(
            TreeDirectory(tree_path), get_thread_count(settings), settings.engine.gpu_options
        )
    )


@tree.command()
@_tree_argument
@click.option("--on", "pins", multiple=True, metavar="NODE=BOARD", help="Pin a node to one board.")
@node_option
@json_option
def deploy(tree_path: Path, pins: tuple[str, ...]) -> None:
    """Measure the boards that serve trees, and place the tree's nodes on them."""
    from opl.daemon.tree.client import TreeClient
    from opl.daemon.tree.directory import TreeDirectory

    boards_by_node = {}
    for pin in pins:
        node_name, separator, board_name = pin.rpartition("=")
        if not separator:
            raise InvalidInputError(f"--on takes NODE=BOARD, not {pin!r}")
        boards_by_node[node_name.strip()] = board_name.strip()
    tree_directory = TreeDirectory(tree_path)
    with TreeClient(get_node_directory().path, None) as client:
        deployment = client.deploy(tree_directory, boards_by_node)
    _print_tree(tree_directory.read_tree(), deployment)


@tree.command()
@click.argument("tree_path", metavar="[TREE]", type=PATH_TYPE, required=False)
@node_option
@json_option
def inspect(tree_path: Path | None) -> None:
    """Show the tree in a directory, or the node's deployed tree with its boards."""
    from opl.daemon.tree.client import TreeClient
    from opl.daemon.tree.directory import TreeDirectory

    if tree_path:
        _print_tree(TreeDirectory(tree_path).read_tree())
        return
    node_directory = get_node_directory()
    with TreeClient(node_directory.path) as client:
        deployment = client.tree()
    _print_tree(TreeDirectory.from_node_directory(node_directory).read_tree(), deployment)


@tree.command()
@click.argument("path", type=PATH_TYPE)
@click.option(
    "--tree",
    "tree_path",
    type=PATH_TYPE,
    metavar="TREE",
    help="Run this tree locally, without a node.",
)
@set_option
@node_option
@json_option
def predict(path: Path, tree_path: Path | None, assignments: tuple[str, ...]) -> None:
    """Classify a file, a directory or a table on the deployed tree's boards."""
    from opl.cli.prediction_output import print_predictions
    from opl.daemon.config.settings_file import load_standalone_settings
    from opl.daemon.tree.client import classify_stream
    from opl.daemon.tree.directory import TreeDirectory
    from opl.trainers.data.inputs import read_inputs

    if tree_path:
        settings = load_standalone_settings(assignments)
        tree_directory = TreeDirectory(tree_path)
        classify_batch = _create_local_classifier(
            tree_directory, get_thread_count(settings), settings.engine.gpu_options
        )
        max_in_flight_batches = 1
    else:
        settings = load_node_settings(assignments)
        tree_directory = TreeDirectory.from_node_directory(get_node_directory())
        classify_batch, max_in_flight_batches = _create_deployed_classifier()
    definition = tree_directory.read_tree()
    recipe, tokenizer = tree_directory.read_input_spec(definition)
    options = build_data_options(settings, path)
    if definition.view_model:
        from opl.trainers.camera.samples import read_cropped_inputs
        from opl.trainers.engines.load import load_engine

        engine = load_engine("ort", get_thread_count(settings), settings.engine.gpu_options)
        trunk = tree_directory.blob_store.read_model(definition.view_model).trunk
        # The tree's view applies, whatever the node has set for its own model.
        options = options.model_copy(update={"view": "auto", "region": None})
        inputs = read_cropped_inputs(path, engine, trunk, options)
    else:
        inputs = read_inputs(path, recipe, tokenizer, options)
    print_predictions(path, classify_stream(inputs, recipe, classify_batch, max_in_flight_batches))


def _create_local_classifier(
    tree_directory: "TreeDirectory", thread_count: int, gpu: GpuOptions
) -> _BatchClassifier:
    from opl.daemon.runtime.allocator import release_free_memory
    from opl.trainers.engines.load import load_engine
    from opl.trainers.tree.batches import predictions_to_dicts
    from opl.trainers.tree.runner import LocalTreeClassifier

    def load_node_model(model_id: str) -> "Model":
        release_free_memory()  # loading the previous model left twice its size allocated
        return tree_directory.blob_store.read_model(model_id)

    root = tree_directory.read_trained_tree().root
    classifier = LocalTreeClassifier(load_engine("ort", thread_count, gpu), root, load_node_model)
    return lambda batch: predictions_to_dicts(classifier.classify_batch(batch), root.labels)


def _create_deployed_classifier() -> tuple[_BatchClassifier, int]:
    """Return a thread-safe classifier, and the number of batches that keeps the boards busy."""
    from opl.daemon.tree.client import TreeClient

    node_path = get_node_directory().path
    with TreeClient(node_path) as client:
        deployment = client.tree()

    def classify_batch(batch: "Array") -> "list[Prediction]":
        with TreeClient(node_path, None) as client:
            return client.classify(deployment["tree"], batch, is_cropped=True)

    return classify_batch, _IN_FLIGHT_BATCHES_PER_BOARD * (len(deployment["boards"]) + 1)


def _print_tree(definition: "TreeDefinition", deployment: "TreeReport | None" = None) -> None:
    root = definition.root
    leaves = (node for node in root.iter_nodes() if not node.children)
    accuracy = sum(leaf.share * (leaf.accuracy or 0) for leaf in leaves)

    def print_tables(_: object) -> None:
        size_columns = ("weights>", "ms>") if definition.is_trained else ()
        columns = ("node", "traffic>", "accuracy>", *size_columns, "labels")
        print_table(columns, _format_subtree(root))
        print_line(f"End-to-end accuracy on the held-out samples is {accuracy:.1%}.")
        if deployment:
            print_line("")
            _print_boards(deployment)

    result: dict[str, Any] = {
        "accuracy": accuracy,
        "trained": definition.is_trained,
        **(deployment or {}),
        "root": root.model_dump(),
    }
    print_result(result, print_tables)


def _format_subtree(
    node: "TreeNode", prefix: str = "", child_indent: str = ""
) -> Iterator[Sequence[str]]:
    """Yield a row for `node`, with `prefix` before its name, and then its descendants' rows."""
    accuracy = "" if node.accuracy is None else f"{node.accuracy:.1%}"
    size_cells = (f"{node.weights:,}", f"{1000 * node.seconds:.2f}") if node.model else ()
    labels = "" if node.children else format_list(node.labels)
    yield prefix + node.name, f"{node.share:.0%}", accuracy, *size_cells, labels
    for child in node.children:
        branch, indent = ("└─ ", "   ") if child is node.children[-1] else ("├─ ", "│  ")
        yield from _format_subtree(child, child_indent + branch, child_indent + indent)


def _print_boards(deployment: "TreeReport") -> None:
    rows = []
    for board in deployment["boards"]:
        speed = f"{board['speed']:.2f}" if board["speed"] else ""
        memory_mebibytes = board["memory"] >> 20 if board["memory"] else ""
        nodes = format_list([f"{name} {share:.0%}" for name, share in board["nodes"].items()])
        rows.append((board["name"], speed, memory_mebibytes, board["problem"] or nodes))
    print_table(("board", "speed>", "MiB>", "nodes"), rows, "No board in range serves trees.")


COMMANDS = (tree,)
