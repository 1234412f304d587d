"""Checks that both engines compute the same gradients. Runs in the `ort-training` environment."""

import numpy as np

from opl.protocol.schema import DataSchema
from opl.trainers.engines.load import load_engine
from opl.trainers.models.import_passes.input_adapter import create_probe_batch
from tests.trainers.models.factories import (
    ENGINE,
    SERIES_SCHEMA,
    create_builtin_model,
    get_block_names,
)

LARGE_MEMORY_LIMIT_BYTES = 1 << 30
BATCH_SIZE = 7


def assert_engines_agree(
    model, blocks, *, shared_statistics, memory_limit_bytes=LARGE_MEMORY_LIMIT_BYTES
):
    """Compare `ort-training`, limited to `memory_limit_bytes`, with the default engine."""
    inputs = create_probe_batch(model.trunk.architecture.recipe, BATCH_SIZE)
    targets = np.arange(BATCH_SIZE) % 3
    weights = {
        name: model.weights[name] + np.float32(0.01)
        for name in model.get_trained_weight_names(blocks)
    }

    def compute_gradient(engine, limit_bytes):
        differentiator = engine.create_differentiator(
            model, blocks, shared_statistics=shared_statistics, memory_limit_bytes=limit_bytes
        )
        prefix_outputs = differentiator.compute_prefix(inputs)
        return differentiator.compute_gradient(weights, prefix_outputs, targets)

    expected = compute_gradient(ENGINE, LARGE_MEMORY_LIMIT_BYTES)
    actual = compute_gradient(load_engine("ort-training", 1), memory_limit_bytes)
    assert np.isclose(actual.loss, expected.loss, rtol=1e-4)
    expected_arrays = {**expected.gradients, **expected.statistics}
    actual_arrays = {**actual.gradients, **actual.statistics}
    assert actual_arrays.keys() == expected_arrays.keys()
    for name, value in expected_arrays.items():
        error = np.linalg.norm(actual_arrays[name] - value)
        assert error <= 1e-3 * np.linalg.norm(value) + 1e-6, name


def main():
    resnet = create_builtin_model("resnet26", DataSchema(kind="image", shape=(8, 8, 3)))
    assert_engines_agree(resnet, get_block_names(resnet), shared_statistics=False)
    # This limit splits the batch into several micro-batches.
    assert_engines_agree(
        resnet, get_block_names(resnet), shared_statistics=True, memory_limit_bytes=10 << 20
    )
    assert_engines_agree(resnet, ("block2",), shared_statistics=True)
    assert_engines_agree(resnet, (), shared_statistics=False)
    cnn1d = create_builtin_model("cnn1d", SERIES_SCHEMA)
    assert_engines_agree(cnn1d, get_block_names(cnn1d), shared_statistics=False)


if __name__ == "__main__":
    main()
