"""Builds the graph of one training step after the frozen prefix: forward, loss and backward."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from opl.protocol.limits import MEBIBYTE
from opl.trainers.core.model import FEATURES_NAME, HEAD_BIAS, HEAD_WEIGHT, INPUT_NAME, Model, Trunk
from opl.trainers.core.weight_vector import WeightLayout
from opl.trainers.engines.graph import parse_graph, translate_graph_errors
from opl.trainers.engines.rules import RULES
from opl.trainers.engines.rules.call import GradientRule
from opl.trainers.engines.symbolic.functions import concat, matmul, transpose_matrix
from opl.trainers.engines.symbolic.operand import FLOAT32, apply_operator, next_sequence_number
from opl.trainers.engines.symbolic.program import SymbolicProgram
from opl.trainers.engines.symbolic.tensor import (
    SymbolicTensor,
    apply_elementwise,
    compute_gradients,
    detach_operand,
)
from opl.trainers.engines.trace import SCALING_OP_TYPES, GraphTrace, trace_trunk

# The input of shape (samples, labels): one-hot rows divided by the size of the whole batch, so that
# the gradients and losses of the micro-batches sum to those of the batch.
TARGETS_INPUT_NAME = "%targets"

# Activations beyond this size are read from main memory, which is no faster than recomputing them.
_RECOMPUTATION_THRESHOLD_BYTES = 32 * MEBIBYTE


@dataclass(frozen=True)
class FrozenPrefix:
    """The leading nodes of a trunk that use no trained weight, so their outputs can be cached."""

    node_count: int = 0
    output_names: tuple[str, ...] = (INPUT_NAME,)  # each has one row per sample


@dataclass(frozen=True)
class StepGraph:
    """The serialised model of a training step, for one batch size."""

    graph: bytes  # outputs one vector: the trained weights' gradients, the loss, the statistics
    statistics_layout: WeightLayout  # alternating means and variances
    memory_bytes: int  # for one run; the margin also covers the sum of the preceding runs


def find_frozen_prefix(trunk: Trunk, trained_names: Collection[str]) -> FrozenPrefix:
    """Find the longest prefix that uses no trained weight and outputs one row per sample.

    The prefix is empty if it would only scale the input, since that is not worth caching.
    """
    graph = parse_graph(trunk.graph)
    nodes = graph.nodes
    input_dependent_names = graph.find_downstream_tensors([INPUT_NAME])
    trained_activation_names = input_dependent_names & graph.find_downstream_tensors(trained_names)
    first_trained_index = next(
        (
            index
            for index, node in enumerate(nodes)
            if not trained_activation_names.isdisjoint(node.output)
        ),
        len(nodes),
    )
    matrix_names = [name for name, value in graph.constants.items() if value.ndim > 1]
    weight_names = (
        graph.find_downstream_tensors([*trunk.weights, *matrix_names]) - input_dependent_names
    )
    frozen_layer_indices = [
        index
        for index, node in enumerate(nodes[:first_trained_index])
        if node.op_type not in SCALING_OP_TYPES
        and not weight_names.isdisjoint(node.input)
        and not input_dependent_names.isdisjoint(node.input)
    ]
    if not frozen_layer_indices:
        return FrozenPrefix()

    # Comparing two batch sizes distinguishes the batch axis from an axis of the same length.
    two_sample_trace = trace_trunk(trunk, 2)
    three_sample_trace = trace_trunk(trunk, 3)

    def has_row_per_sample(name: str) -> bool:
        shape = two_sample_trace[name].shape
        return shape[:1] == (2,) and three_sample_trace[name].shape == (3, *shape[1:])

    producer_indices = {name: index for index, node in enumerate(nodes) for name in node.output}
    producer_indices[INPUT_NAME] = -1
    last_use_indices = {name: index for index, node in enumerate(nodes) for name in node.input}
    last_use_indices[FEATURES_NAME] = len(nodes)
    activation_names = [
        name
        for name in producer_indices
        if name in input_dependent_names and two_sample_trace[name].value is None
    ]
    for node_count in range(first_trained_index, frozen_layer_indices[0], -1):
        output_names = tuple(
            name
            for name in activation_names
            if producer_indices[name] < node_count <= last_use_indices.get(name, -1)
        )
        if all(map(has_row_per_sample, output_names)):
            return FrozenPrefix(node_count, output_names)
    return FrozenPrefix()


def build_step_graph(
    model: Model,
    blocks: tuple[str, ...],
    prefix: FrozenPrefix,
    batch_size: int,
    *,
    shared_statistics: bool,
    rules: Mapping[str, GradientRule] = RULES,
) -> StepGraph:
    """Build the step that trains `blocks` and the head on `batch_size` outputs of `prefix`."""
    trained_names = model.get_trained_weight_names(blocks)
    trace = GraphTrace(
        model.trunk,
        batch_size,
        set(trained_names),
        shared_statistics=shared_statistics,
        rules=rules,
    )
    for name, value in ((HEAD_WEIGHT, model.head.weight), (HEAD_BIAS, model.head.bias)):
        trace.tensors[name] = SymbolicTensor(value.shape, FLOAT32, name, requires_gradient=True)
    trace.trace_nodes(trace.graph.nodes[: prefix.node_count])
    for name in prefix.output_names:
        trace.mark_as_input(name)
    trace.trace_nodes(trace.graph.nodes[prefix.node_count :])

    logits = matmul(trace.get_features(), transpose_matrix(trace[HEAD_WEIGHT])) + trace[HEAD_BIAS]
    targets = SymbolicTensor(logits.shape, FLOAT32, TARGETS_INPUT_NAME)
    log_probabilities = detach_operand(apply_operator("LogSoftmax", [logits], axis=1))
    loss = -(log_probabilities * targets).sum([0, 1])
    logits_gradient = apply_elementwise("Exp", [log_probabilities]) * targets.sum([1]) - targets

    first_backward_sequence_number = next_sequence_number()
    with translate_graph_errors("the model's graph"):
        trained_weights = [trace[name] for name in trained_names]
        gradients = compute_gradients(logits, logits_gradient, trained_weights)

    # The outputs are concatenated, because separate ones would fragment the arena.
    outputs = [*gradients, loss, *trace.statistics.values()]
    program = SymbolicProgram([concat([output.reshape(-1) for output in outputs], 0)])
    if program.compute_peak_bytes() > _RECOMPUTATION_THRESHOLD_BYTES:
        program.recompute_activations(first_backward_sequence_number)
    feed_bytes = sum(feed.nbytes for feed in program.feeds.values())
    return StepGraph(
        graph=program.to_onnx_bytes(trace.graph.opsets),
        statistics_layout=WeightLayout(
            {name: statistic.shape for name, statistic in trace.statistics.items()}
        ),
        memory_bytes=program.estimate_working_set_bytes() + feed_bytes,
    )
