"""The `ort-training` engine computes the same loss and gradients as the default engine."""

import os
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from opl.protocol.errors import InvalidInputError
from opl.trainers.engines.load import load_engine
from opl.trainers.engines.step import find_frozen_prefix
from opl.trainers.models.import_passes.input_adapter import create_probe_batch
from opl.trainers.ort_training.environment import get_interpreter_path
from opl.trainers.ort_training.loss_graph import build_loss_graph
from tests.trainers.models.factories import (
    ENGINE,
    EXPORTED_MODELS_DIRECTORY,
    get_block_names,
    import_onnx_file,
)

ENVIRONMENT_DIRECTORY = os.environ.get("OPL_TEST_ORT_TRAINING")


@pytest.mark.parametrize("shared_statistics", [False, True])
@pytest.mark.parametrize(
    "model_name",
    ["torchscript_residual_fixed", "torchscript_signal_fixed", "keras_signal", "keras_recurrent"],
)
def test_loss_graph_matches_default_engine_loss_and_statistics(model_name, shared_statistics):
    model = import_onnx_file(EXPORTED_MODELS_DIRECTORY / f"{model_name}.onnx")
    inputs = create_probe_batch(model.trunk.architecture.recipe, 4)
    targets = np.array([0, 1, 1, 0])
    blocks = get_block_names(model)
    differentiator = ENGINE.create_differentiator(
        model, blocks, shared_statistics=shared_statistics, memory_limit_bytes=1 << 30
    )
    prefix_outputs = differentiator.compute_prefix(inputs)
    expected = differentiator.compute_gradient(model.weights, prefix_outputs, targets)

    trained_names = model.get_trained_weight_names(blocks)
    prefix = find_frozen_prefix(model.trunk, trained_names)
    graph = build_loss_graph(model, trained_names, prefix, 4, shared_statistics=shared_statistics)
    session = onnxruntime.InferenceSession(graph.model.SerializeToString())
    input_names = [info.name for info in session.get_inputs()]
    input_weights = [model.weights[name] for name in graph.input_weight_names]
    feeds = dict(zip(input_names, [*prefix_outputs, *input_weights, targets], strict=True))
    loss, *statistics = session.run(None, feeds)

    assert loss == pytest.approx(expected.loss, rel=1e-4)
    assert set(graph.statistic_names) == set(expected.statistics)
    for name, value in zip(graph.statistic_names, statistics, strict=True):
        assert np.allclose(value, expected.statistics[name], atol=1e-5)


def test_loading_engine_outside_its_environment_fails():
    with pytest.raises(InvalidInputError, match="its own environment"):
        load_engine("ort-training", 1)


@pytest.mark.skipif(
    not ENVIRONMENT_DIRECTORY,
    reason="set OPL_TEST_ORT_TRAINING to the directory of the ort-training environment",
)
def test_both_engines_compute_same_gradients(pytestconfig):
    python = get_interpreter_path(Path(ENVIRONMENT_DIRECTORY))
    command = [python, "-m", "tests.trainers.ort_training.compare_engines"]
    result = subprocess.run(
        command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=False
    )
    assert (result.returncode, result.stderr) == (0, "")
