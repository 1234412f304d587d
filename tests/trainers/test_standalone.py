"""Training without a node: the solved head as a floor, and files that vanish meanwhile."""

import shutil

import numpy as np
import pytest

from opl.protocol.errors import StorageError
from opl.trainers import standalone
from opl.trainers.models.options import RecipeOptions
from opl.trainers.models.source import load_model
from tests.trainers.data.sample_files import write_images
from tests.trainers.models.factories import (
    ENGINE,
    create_random_array,
    import_onnx_file,
    write_onnx_file,
)
from tests.trainers.strategies.fake_learner import create_scanned_catalog

GRAPH = "(float[N, 16] x) => (float[N, 5] y) { a = MatMul(x, w)  b = Relu(a)  y = MatMul(b, v) }"


def import_perceptron(directory, is_trained=True):
    """Import a network whose trained features depend almost only on the first two columns."""
    weight = create_random_array(16, 32)
    if is_trained:
        weight[2:] *= 0.001
    path = write_onnx_file(directory / "net.onnx", GRAPH, w=weight, v=create_random_array(32, 5))
    return import_onnx_file(path)


def create_catalog(directory, compute_labels, sample_count):
    rows = np.random.default_rng(0).standard_normal((sample_count, 16), np.float32)
    np.savez(directory / "rows.npz", x=rows, y=compute_labels(rows))
    return create_scanned_catalog(directory / "rows.npz", directory / "index")


def test_trained_weights_are_told_from_random_ones(tmp_path):
    assert standalone.has_trained_weights(import_perceptron(tmp_path).trunk)
    assert not standalone.has_trained_weights(import_perceptron(tmp_path, is_trained=False).trunk)


@pytest.mark.parametrize("requires_gain", [False, True])
def test_harmful_training_returns_solved_head(tmp_path, requires_gain):
    model = import_perceptron(tmp_path)
    catalog = create_catalog(tmp_path, lambda rows: (rows[:, 0] > 0).astype(int), 300)
    blocks = model.trunk.architecture.block_names
    schedule = standalone.Schedule(blocks, 1, rate=300.0, requires_gain=requires_gain)
    result = standalone.train(ENGINE, model, catalog, schedule)
    assert (result.is_solved, result.blocks) == (True, ())
    assert result.model.trunk.digest == model.trunk.digest
    assert min(result.held_out.values()) > 0.85


def test_training_that_beats_solved_head_is_kept(tmp_path):
    model = import_perceptron(tmp_path)
    catalog = create_catalog(tmp_path, lambda rows: (rows[:, 9] * rows[:, 8] > 0).astype(int), 800)
    blocks = model.trunk.architecture.block_names
    schedule = standalone.Schedule(blocks, 20, rate=0.03, requires_gain=True)
    result = standalone.train(ENGINE, model, catalog, schedule)
    assert (result.is_solved, result.blocks) == (False, blocks)
    assert min(result.held_out.values()) > 0.8


def train_while_deleting(directory, delete_files, blocks=("conv1", "conv2", "conv3")):
    for label, seeds in {"ant": range(20), "bee": range(20, 40), "cow": range(40, 60)}.items():
        write_images(directory / "data" / label, seeds)
    catalog = create_scanned_catalog(directory / "data", directory / "index")
    model = load_model("cnn", catalog.inventory().schema_, seed=0, options=RecipeOptions())
    schedule = standalone.Schedule(blocks, 4, batch_size=16)
    pending_calls = [delete_files]

    def on_progress(fraction):
        if fraction > 0.3 and pending_calls:
            pending_calls.pop()(directory / "data")

    return standalone.train(ENGINE, model, catalog, schedule, on_progress)


@pytest.mark.parametrize("blocks", [("conv1", "conv2", "conv3"), ()])
def test_deleted_and_overwritten_files_are_skipped(tmp_path, blocks):
    def change_files(data_directory):
        for path in sorted(data_directory.glob("ant/*"))[:5]:
            path.unlink()
        (data_directory / "bee/0020.png").write_bytes(b"overwritten")
        shutil.rmtree(data_directory / "cow")

    result = train_while_deleting(tmp_path, change_files, blocks)
    assert result.model.head.labels == ("ant", "bee")
    assert np.isfinite(result.losses).all()


def test_training_fails_if_all_data_vanishes(tmp_path):
    with pytest.raises(StorageError, match="cannot be read"):
        train_while_deleting(tmp_path, shutil.rmtree)
