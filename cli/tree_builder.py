"""Planning and training a tree in the command's process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from opl.cli.data_scan import scan_with_progress
from opl.cli.output import open_progress_bar, print_line
from opl.daemon.tree.directory import TreeDefinition, TreeDirectory, TreeTrainingSource
from opl.protocol.errors import InvalidInputError
from opl.protocol.text import format_list
from opl.trainers.camera.samples import open_camera
from opl.trainers.core.model import ImageView, Model, Trunk
from opl.trainers.core.resumable import run_to_completion
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.paths import encode_label_directory
from opl.trainers.engines.load import load_engine
from opl.trainers.engines.options import DEFAULT_GPU_OPTIONS, GpuOptions
from opl.trainers.models.source import create_initial_model
from opl.trainers.tree.builder import TreeHeadSolver, build_tree
from opl.trainers.tree.features import extract_tree_features
from opl.trainers.tree.pruning import prune_taxonomy
from opl.trainers.tree.segments import (
    CutPoint,
    add_input_upscaling,
    find_cut_points,
    select_level_cuts,
)
from opl.trainers.tree.taxonomy import (
    LabelClustering,
    build_directory_taxonomy,
    find_label_directories,
    read_taxonomy,
)


@dataclass(frozen=True)
class TreeTrainingInputs:
    """A trunk, its cut point for each tree level, and a solver over the features at those cuts."""

    trunk: Trunk  # records the view, unless that is the whole image
    cuts: list[CutPoint]
    head_solver: TreeHeadSolver


def plan_tree(
    tree_directory: TreeDirectory,
    source: TreeTrainingSource,
    taxonomy_path: Path | None,
    board_count: int,
    thread_count: int,
    gpu: GpuOptions = DEFAULT_GPU_OPTIONS,
) -> TreeDefinition:
    """Prune a taxonomy to at most `board_count` nodes, and write the plan to `tree_directory`.

    The taxonomy comes from `taxonomy_path`, else from nested directories, else from clustering.
    """
    if tree_directory.has_unrelated_files():
        raise InvalidInputError(
            f"{tree_directory.path} contains unrelated files; choose a new directory for the tree"
        )
    with _open_catalog(source) as catalog:
        labels = catalog.inventory().labels
        if len(labels) == 1:
            raise InvalidInputError(
                f"{source.data.path} holds only the label {min(labels)}, and a tree needs two"
            )
        taxonomy = None
        if taxonomy_path:
            taxonomy = read_taxonomy(taxonomy_path, labels.keys())
        elif source.nested and source.data.path:
            taxonomy = build_directory_taxonomy(source.data.path, labels.keys())
        solver = prepare_training_inputs(
            tree_directory, source, catalog, thread_count, gpu
        ).head_solver
    clustering = LabelClustering(solver.get_summary())
    root = prune_taxonomy(taxonomy or clustering.build_taxonomy(), board_count, solver, clustering)
    tree = TreeDefinition(root=solver.evaluate_tree(root), origin=source)
    tree_directory.write_tree(tree)
    return tree


def train_tree(
    tree_directory: TreeDirectory, thread_count: int, gpu: GpuOptions = DEFAULT_GPU_OPTIONS
) -> TreeDefinition:
    """Train the planned tree on the current data, which may have more samples than at planning."""
    planned_tree = tree_directory.read_tree()
    source = planned_tree.origin
    if source is None:
        raise InvalidInputError(
            f"the tree in {tree_directory.path} names no training data; run `tree plan` again"
        )
    with _open_catalog(source) as catalog:
        changed_labels = catalog.inventory().labels.keys() ^ set(planned_tree.root.labels)
        if changed_labels:
            raise InvalidInputError(
                f"labels were added to or removed from {source.data.path}, so plan again: "
                f"{format_list(sorted(changed_labels))}"
            )
        inputs = prepare_training_inputs(tree_directory, source, catalog, thread_count, gpu)
    pin = tree_directory.blob_store.create_pin()
    root = build_tree(
        load_engine("ort", 1, gpu),
        inputs.trunk,
        inputs.cuts,
        planned_tree.root,
        inputs.head_solver,
        lambda model: tree_directory.blob_store.write_model(model, pin),
    )
    view_model = ""
    if inputs.trunk.architecture.view:
        view_model = tree_directory.blob_store.write_model(Model.with_zero_head(inputs.trunk), pin)
    trained_tree = planned_tree.model_copy(update={"root": root, "view_model": view_model})
    tree_directory.write_tree(trained_tree)
    return trained_tree


def prepare_training_inputs(
    tree_directory: TreeDirectory,
    source: TreeTrainingSource,
    catalog: Catalog,
    thread_count: int,
    gpu: GpuOptions = DEFAULT_GPU_OPTIONS,
) -> TreeTrainingInputs:
    """Cut the trunk into levels, and compute the features of `catalog` at each cut."""
    schema = catalog.inventory().schema_
    assert schema
    trunk = create_initial_model(source.model, schema, 0).trunk
    engine = load_engine("ort", thread_count, gpu)
    camera = run_to_completion(open_camera(catalog, engine, trunk, shared=False))
    if camera and camera.background.view != ImageView():
        trunk = trunk.with_view(camera.background.view)
    else:
        trunk = add_input_upscaling(trunk.with_view(None), schema.shape[:2])
    cuts = select_level_cuts(find_cut_points(trunk))
    tree_directory.create_directories()
    with open_progress_bar("computing features") as show_progress:
        features = extract_tree_features(
            engine, trunk, cuts, catalog, tree_directory.path, show_progress, camera
        )
    return TreeTrainingInputs(trunk, cuts, TreeHeadSolver(features))


@contextmanager
def _open_catalog(source: TreeTrainingSource) -> Iterator[Catalog]:
    options = source.data
    with ExitStack() as stack:
        if source.nested and options.path:
            # The scanner takes labels from top-level directories, so link to the innermost ones.
            link_directory = Path(stack.enter_context(TemporaryDirectory(prefix="opl-")))
            for label, relative_path in find_label_directories(options.path).items():
                link = link_directory / encode_label_directory(label)
                link.symlink_to(options.path / relative_path)
            options = options.model_copy(update={"path": link_directory})
        catalog = stack.enter_context(scan_with_progress(options))
        inventory = catalog.inventory()
        if inventory.skipped:
            example = inventory.skipped[0]
            print_line(
                f"{inventory.skipped_count} skipped, such as {example.path}: {example.reason}",
                to_stderr=True,
            )
        yield catalog
