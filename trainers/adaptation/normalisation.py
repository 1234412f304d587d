"""Recomputing BatchNorm means and variances on new samples, which needs no labels."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from opl.trainers.core.model import INPUT_NAME, Array, Model, Trunk, Weights
from opl.trainers.core.resumable import Resumable
from opl.trainers.engines.graph import parse_graph
from opl.trainers.engines.ort import pool_batch_statistics
from opl.trainers.engines.runtime import OrtSession

StatisticNamePairs = list[tuple[str, str]]  # the weight names of a mean and its variance
BatchReader = Callable[[Array], Array]  # from row indices to their samples

MAX_STATISTICS_SAMPLES = 256
_MIN_BATCH_SIZE = 8  # the inputs of later layers are normalised with the batch's own statistics


def has_batch_norm_statistics(trunk: Trunk, blocks: tuple[str, ...]) -> bool:
    return bool(_find_statistic_names(trunk, blocks))


def recompute_batch_norm_statistics(
    model: Model, blocks: tuple[str, ...], read_batch: BatchReader, rows: Array
) -> Resumable[Model]:
    """Return `model` with the statistics of `blocks` measured on `rows`.

    `rows` must be in random order. Only the first `MAX_STATISTICS_SAMPLES` are used.
    """
    name_pairs = _find_statistic_names(model.trunk, blocks)
    statistics = yield from _measure_statistics(
        model.trunk, name_pairs, read_batch, rows[:MAX_STATISTICS_SAMPLES]
    )
    return replace(model, trunk=model.with_weights(statistics).trunk)


def _find_statistic_names(trunk: Trunk, blocks: tuple[str, ...]) -> StatisticNamePairs:
    """Return the names of the mean and the variance of each BatchNorm in `blocks`."""
    architecture = trunk.architecture
    weight_names = {
        name for block in architecture.blocks if block.name in blocks for name in block.weights
    }
    return [
        (node.input[3], node.input[4])
        for node in parse_graph(trunk.graph).nodes
        if tuple(node.input[3:]) in architecture.statistics and node.input[1] in weight_names
    ]


def _measure_statistics(
    trunk: Trunk, name_pairs: StatisticNamePairs, read_batch: BatchReader, rows: Array
) -> Resumable[Weights]:
    """Run one forward pass over `rows`, as far as the last BatchNorm of `name_pairs`."""
    session = _create_statistics_session(trunk, name_pairs)
    batch_size = max(_MIN_BATCH_SIZE, trunk.architecture.recipe.inference_batch_size // 2)
    batches = np.array_split(rows, max(1, len(rows) // batch_size))
    batch_statistics = []
    for batch in batches:
        batch_statistics.append(session.run({INPUT_NAME: read_batch(batch)}))
        yield len(batch_statistics) / len(batches)
    names = [name for pair in name_pairs for name in pair]
    return pool_batch_statistics(names, batch_statistics, [len(batch) for batch in batches])


def _create_statistics_session(trunk: Trunk, name_pairs: StatisticNamePairs) -> OrtSession:
    """Create a session whose outputs are the batch's statistics for `name_pairs`.

    A BatchNorm in training mode with zero momentum outputs exactly those.
    """
    graph = parse_graph(trunk.graph)
    output_names = [node.output[0] for node in graph.nodes if tuple(node.input[3:]) in name_pairs]
    model, initializers = graph.build_inference_model(output_names, trunk.weights)
    del model.graph.output[:]
    for node in model.graph.node:
        if node.output[0] not in output_names:
            continue
        attributes = [attribute for attribute in node.attribute if attribute.name == "epsilon"]
        attributes.append(helper.make_attribute("training_mode", 1))
        attributes.append(helper.make_attribute("momentum", 0.0))
        del node.attribute[:]
        node.attribute.extend(attributes)
        node.output.extend(f"%measured {name}" for name in node.input[3:])
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output[1:])
    return OrtSession(
        model.SerializeToString(),
        1,
        optimise=True,
        external_initializers=initializers,
    )
