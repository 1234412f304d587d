"""Folds a graph's constants and makes its batch axis dynamic, even if it was exported as fixed."""

import itertools
import operator
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import Array, Recipe
from opl.trainers.models.import_passes.input_adapter import create_probe_batch
from opl.trainers.models.import_passes.mutable_graph import (
    MutableGraph,
    TensorType,
    get_node_attribute,
    remove_node_attributes,
)
from opl.trainers.models.import_passes.vectorise import vectorise_graph

# Random values, and quantised weights, which would be four times as large as float32.
_UNFOLDABLE_OP_TYPE_PREFIXES = ("Random", "Bernoulli", "Multinomial", "DequantizeLinear")
# By operator, the inputs that need a row for each sample: class tokens and initial states.
_PER_SAMPLE_INPUTS = {
    "Concat": slice(None),
    "LSTM": slice(5, 7),
    "GRU": slice(5, 6),
    "RNN": slice(5, 6),
}
_REFERENCE_BATCH_COUNT = 4
_RELATIVE_TOLERANCE = 1e-3
_QUANTISED_RELATIVE_TOLERANCE = 0.2  # rounding to 8 bits amplifies the smallest difference


def make_batch_dynamic(graph: MutableGraph, recipe: Recipe, batch_size: int) -> MutableGraph:
    """Return a constant-folded copy of `graph` that accepts batches of any size.

    `graph` must run at `batch_size`. The copy is verified against it on a larger batch.
    """
    samples = create_probe_batch(recipe, _REFERENCE_BATCH_COUNT * batch_size)
    reference_runs = graph.run_batches(np.split(samples, _REFERENCE_BATCH_COUNT))
    expected = np.concatenate([run[graph.output].ravel() for run in reference_runs])
    is_quantised = any(node.op_type.endswith("QuantizeLinear") for node in graph.nodes)
    relative_tolerance = _QUANTISED_RELATIVE_TOLERANCE if is_quantised else _RELATIVE_TOLERANCE
    tolerance = relative_tolerance * np.linalg.norm(expected)
    if not np.isfinite(tolerance):
        raise InvalidInputError(
            f"the graph's output {graph.output!r:.80} is not finite for random samples"
        )
    for rewrite_graph in (_fold_dynamic_graph, _rewrite_fixed_graph, _vectorise_fixed_graph):
        with suppress(InvalidInputError):
            candidate = graph.copy()
            rewrite_graph(candidate, recipe, batch_size)
            actual = candidate.compute_output(samples)
            has_all_rows = actual.shape[:1] == (len(samples),) and actual.size == expected.size
            if has_all_rows and np.linalg.norm(actual.ravel() - expected) <= tolerance:
                return candidate
    raise InvalidInputError(
        f"the graph is correct only at batch size {batch_size}; "
        "export the model with a dynamic batch axis"
    )


def _fold_dynamic_graph(graph: MutableGraph, recipe: Recipe, _batch_size: int) -> None:
    """Fold a graph that already accepts any batch size. Two sizes reveal what depends on it."""
    _fold_constants(graph, [create_probe_batch(recipe, 2), create_probe_batch(recipe, 3)])


def _rewrite_fixed_graph(graph: MutableGraph, recipe: Recipe, batch_size: int) -> None:
    """Remove `batch_size` from the constants of a graph that was exported for only that size.

    The batch axis of a tensor is the axis that grows when the input's batch size doubles.
    """
    batch = create_probe_batch(recipe, batch_size)
    doubled_batch = create_probe_batch(recipe, 2 * batch_size)
    _fold_constants(graph, [batch])
    original_types = graph.infer_types(batch)
    for node in graph.pop_nodes():
        is_constant = [name in graph.constants for name in node.input]
        per_sample_indices = range(len(node.input))[_PER_SAMPLE_INPUTS.get(node.op_type, slice(0))]
        indices_to_expand = [index for index in per_sample_indices if is_constant[index]]
        if node.op_type == "Reshape" or indices_to_expand:
            data_input = node.input[is_constant.index(False)]
            batch_axis = _find_batch_axis(
                original_types.get(data_input), graph.infer_types(doubled_batch).get(data_input)
            )
            if batch_axis is not None and node.op_type == "Reshape":
                input_type = original_types[data_input]
                _make_reshape_dynamic(graph, node, input_type, batch_axis, batch_size)
            elif batch_axis is not None:
                for index in indices_to_expand:
                    value = graph.constants[node.input[index]]
                    node.input[index] = _expand_to_batch(graph, value, data_input, batch_axis)
        graph.nodes.append(node)
    graph.prune_unused()


def _vectorise_fixed_graph(graph: MutableGraph, recipe: Recipe, batch_size: int) -> None:
    """Rewrite a graph whose attributes imply a batch of 1, as Flatten(axis=0) does."""
    if batch_size != 1:
        raise InvalidInputError(f"expected a batch size of 1, got {batch_size}")
    sample = create_probe_batch(recipe, 1)
    _fold_constants(graph, [sample])
    vectorise_graph(graph, sample)


def _find_batch_axis(original: TensorType | None, doubled: TensorType | None) -> int | None:
    if original and doubled:
        dimension_pairs = zip(original.shape, doubled.shape, strict=False)
        for axis, (original_dimension, doubled_dimension) in enumerate(dimension_pairs):
            if original_dimension != doubled_dimension:
                return axis
    return None


def _make_reshape_dynamic(
    graph: MutableGraph,
    node: onnx.NodeProto,
    input_type: TensorType,
    batch_axis: int,
    batch_size: int,
) -> None:
    """Set the target axis of a Reshape that contains the batch to -1.

    That axis is identified by its prefix size: the product of the dimensions before it.
    """
    shape = graph.constants[node.input[1]].tolist()
    input_prefixes = _compute_prefix_sizes([dimension or 1 for dimension in input_type.shape])
    prefixes = _compute_prefix_sizes(shape)
    # The batch may be the outer or the inner factor of an input axis that has several factors.
    outer_prefix = input_prefixes[batch_axis]
    inner_prefix = input_prefixes[batch_axis + 1] // batch_size
    axes = range(len(shape))
    exact_axes = [
        axis
        for batch_prefix in (outer_prefix, inner_prefix)
        for axis in axes
        if prefixes[axis] == batch_prefix and shape[axis] == batch_size
    ]
    batch_end = outer_prefix * batch_size
    containing_axes = [
        axis for axis in axes if prefixes[axis] <= outer_prefix and batch_end <= prefixes[axis + 1]
    ]
    merged_axes = [
        axis for axis in containing_axes if axis != axes[-1] and batch_end < prefixes[axis + 1]
    ]
    if candidate_axes := exact_axes or merged_axes or containing_axes:
        shape[candidate_axes[0]] = -1
        _set_reshape_target(graph, node, shape)


def _compute_prefix_sizes(shape: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(shape, operator.mul, initial=1))


def _expand_to_batch(
    graph: MutableGraph, value: Array, reference_tensor: str, batch_axis: int
) -> str:
    """Add nodes that repeat the first sample of `value` for each sample of `reference_tensor`."""
    batch_axis_mask = graph.add_constant(np.arange(value.ndim) == batch_axis, np.bool_)
    reference_shape = graph.add_node("Shape", reference_tensor)
    repeats = graph.add_node(
        "Where", batch_axis_mask, reference_shape, graph.add_constant(1, np.int64)
    )
    first_sample = graph.add_constant(value.take([0], batch_axis), value.dtype.type)
    return graph.add_node("Expand", first_sample, repeats)


def _fold_constants(graph: MutableGraph, batches: Sequence[Array]) -> None:
    """Make a constant of each tensor that reads no sample and is equal for all `batches`."""
    unfoldable_names = (
        node.output[0]
        for node in graph.nodes
        if node.op_type.startswith(_UNFOLDABLE_OP_TYPE_PREFIXES)
    )
    varying_names = graph.find_downstream_tensors([*graph.inputs, *unfoldable_names])
    candidate_names = [name for name in graph.get_producers() if name not in varying_names]
    reshaping_nodes = [
        node
        for node in graph.nodes
        if node.output[0] in varying_names
        and (node.op_type == "Reshape" or (node.op_type == "Squeeze" and len(node.input) == 1))
    ]
    # Only the shapes are fetched, since a transformer's reshaped tensors take gigabytes.
    shape_nodes = [
        onnx.helper.make_node(
            "Shape",
            [node.output[0] if node.op_type == "Reshape" else node.input[0]],
            [f"{graph.namespace}.shape.{index}"],
        )
        for index, node in enumerate(reshaping_nodes)
    ]
    shape_names = [node.output[0] for node in shape_nodes]
    probe_graph = replace(graph, nodes=[*graph.nodes, *shape_nodes])
    runs = probe_graph.run_batches(batches, [*candidate_names, *shape_names])
    for node, shape_name in zip(reshaping_nodes, shape_names, strict=True):
        _make_shape_static(graph, node, [run[shape_name].tolist() for run in runs])
    constant_values = {
        name: runs[0][name]
        for name in candidate_names
        if isinstance(runs[0][name], np.ndarray)
        and all(np.array_equal(runs[0][name], run[name]) for run in runs)
    }
    for node in graph.nodes:
        if all(name in constant_values for name in node.output):
            graph.constants |= {name: constant_values[name] for name in node.output}
    graph.nodes = [node for node in graph.nodes if node.output[0] not in graph.constants]
    graph.prune_unused()
    _remove_no_op_nodes(graph, batches[0])


def _make_shape_static(graph: MutableGraph, node: onnx.NodeProto, shapes: list[list[int]]) -> None:
    """Give a Reshape a constant target, or a Squeeze constant axes, from the observed `shapes`."""
    sizes_by_axis = zip(*shapes, strict=False)
    shape = [sizes[0] if len(set(sizes)) == 1 else -1 for sizes in sizes_by_axis]
    if node.op_type == "Squeeze":
        node.input.append(graph.add_constant(np.flatnonzero(np.equal(shape, 1)), np.int64))
    elif shape.count(-1) <= 1:
        _set_reshape_target(graph, node, shape)


def _set_reshape_target(graph: MutableGraph, node: onnx.NodeProto, shape: Sequence[int]) -> None:
    node.input[1] = graph.add_constant(shape, np.int64)
    remove_node_attributes(node, "allowzero")


def _remove_no_op_nodes(graph: MutableGraph, batch: Array) -> None:
    """Remove each Identity, and each Cast to the type that its input already has."""
    element_types = {
        name: tensor_type.element_type for name, tensor_type in graph.infer_types(batch).items()
    }
    replacements = {}
    for node in graph.nodes:
        if node.op_type == "Identity" or (
            node.op_type == "Cast"
            and get_node_attribute(node, "to") == element_types.get(node.input[0])
        ):
            replacements[node.output[0]] = node.input[0]
    graph.replace_tensors(replacements)
