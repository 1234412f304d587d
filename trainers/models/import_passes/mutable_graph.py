"""The editable form of an ONNX graph, on which the import passes operate."""

import copy
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import Array
from opl.trainers.engines.graph import find_downstream_tensors, find_upstream_tensors
from opl.trainers.engines.runtime import CPU_PROVIDER, create_session_options
from opl.trainers.models.builder import OPSET_VERSION, create_onnx_model, create_weight_info

# Constants with up to this many values stay inside the graph, where shape inference can read them.
MAX_INLINE_CONSTANT_SIZE = 256
# Operators whose result depends on their input's shape, and not on its values.
SHAPE_ONLY_OP_TYPES = frozenset({"Shape", "Size"})

PartialShape: TypeAlias = tuple[int | None, ...]  # None is a dynamic dimension


@dataclass(frozen=True)
class TensorType:
    """A tensor's ONNX element type and its shape."""

    element_type: int
    shape: PartialShape

    @classmethod
    def from_value_info(cls, info: onnx.ValueInfoProto) -> "TensorType":
        tensor_type = info.type.tensor_type
        sizes = (dimension.dim_value for dimension in tensor_type.shape.dim)
        return cls(tensor_type.elem_type, tuple(size if size > 0 else None for size in sizes))


def get_node_attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    for attribute in node.attribute:
        if attribute.name == name:
            return helper.get_attribute_value(attribute)
    return default


def remove_node_attributes(node: onnx.NodeProto, *names: str) -> None:
    for index in reversed(range(len(node.attribute))):
        if node.attribute[index].name in names:
            del node.attribute[index]


@dataclass
class MutableGraph:
    """A graph with one output, whose constants are numpy arrays.

    New tensors are numbered by one counter, so `Trunk.digest` depends on the order of the calls to
    `add_constant` and `add_node`.
    """

    nodes: list[onnx.NodeProto]  # in topological order
    constants: dict[str, Array]
    inputs: dict[str, TensorType]
    output: str
    opset: int = OPSET_VERSION
    namespace: str = "opl"  # the prefix of new tensor names
    _name_counter: "itertools.count[int]" = field(default_factory=itertools.count)

    def copy(self) -> "MutableGraph":
        """Return a copy that shares the constants' arrays and the name counter."""
        return replace(self, nodes=copy.deepcopy(self.nodes), constants=dict(self.constants))

    def add_constant(self, value: Any, dtype: type[np.generic] = np.float32) -> str:
        """Add a constant, and return its name."""
        name = f"{self.namespace}.value.{next(self._name_counter)}"
        self.constants[name] = np.asarray(value, dtype)
        return name

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Append a node, and return the name of its output."""
        output_name = f"{self.namespace}.result.{next(self._name_counter)}"
        self.nodes.append(helper.make_node(op_type, inputs, [output_name], **attributes))
        return output_name

    def pop_nodes(self) -> list[onnx.NodeProto]:
        """Remove and return all nodes, for a pass that re-appends or replaces each one."""
        nodes, self.nodes = self.nodes, []
        return nodes

    def get_producers(self) -> dict[str, onnx.NodeProto]:
        """Return the node that computes each tensor, by tensor name."""
        return {name: node for node in self.nodes for name in node.output if name}

    def replace_tensors(self, replacements: Mapping[str, str]) -> None:
        """Redirect every use of a key of `replacements` to its value, transitively, and prune."""

        def resolve_name(name: str) -> str:
            return resolve_name(replacements[name]) if name in replacements else name

        for node in self.nodes:
            node.input[:] = [resolve_name(name) for name in node.input]
        self.output = resolve_name(self.output)
        self.prune_unused()

    def find_downstream_tensors(
        self, names: Iterable[str], stop_op_types: Collection[str] = SHAPE_ONLY_OP_TYPES
    ) -> set[str]:
        """Return `names` and the tensors that depend on them, except through `stop_op_types`."""
        return find_downstream_tensors(self.nodes, names, stop_op_types)

    def find_upstream_tensors(
        self, names: Iterable[str], stop_op_types: Collection[str] = ()
    ) -> set[str]:
        """Return `names` and the tensors that they depend on, except through `stop_op_types`."""
        return find_upstream_tensors(self.nodes, names, stop_op_types)

    def prune_unused(self) -> None:
        """Remove the nodes and constants that the output does not depend on."""
        used_names = self.find_upstream_tensors([self.output])
        self.nodes = [node for node in self.nodes if not used_names.isdisjoint(node.output)]
        self.constants = {
            name: value for name, value in self.constants.items() if name in used_names
        }

    def get_large_constants(self) -> dict[str, Array]:
        return {
            name: value
            for name, value in self.constants.items()
            if value.size > MAX_INLINE_CONSTANT_SIZE
        }

    def to_onnx_model(
        self, inputs: Mapping[str, TensorType], output_names: Sequence[str]
    ) -> onnx.ModelProto:
        """Convert to ONNX. Large constants become additional inputs, to avoid copying them."""
        large_constants = self.get_large_constants()
        input_infos = [
            helper.make_tensor_value_info(name, tensor_type.element_type, tensor_type.shape)
            for name, tensor_type in inputs.items()
        ]
        input_infos += [create_weight_info(name, value) for name, value in large_constants.items()]
        output_infos = [helper.make_empty_tensor_value_info(name) for name in output_names]
        initializers = [
            numpy_helper.from_array(value, name)
            for name, value in self.constants.items()
            if name not in large_constants
        ]
        graph = helper.make_graph(self.nodes, "mutable", input_infos, output_infos, initializers)
        return create_onnx_model(graph, self.opset)

    def infer_types(self, batch: Array) -> dict[str, TensorType]:
        """Infer each tensor's type for an input like `batch`, without running the graph."""
        graph = onnx.shape_inference.infer_shapes(self._create_model_for_batch(batch, [])).graph
        return {
            info.name: TensorType.from_value_info(info)
            for info in (*graph.input, *graph.value_info)
        }

    def compute_output(self, batch: Array) -> Array:
        return self.run_batches([batch])[0][self.output]

    def run_batches(
        self, batches: Sequence[Array], extra_output_names: Sequence[str] = ()
    ) -> list[dict[str, Array]]:
        """Return the output and the tensors in `extra_output_names`, for each of `batches`."""
        output_names = list(dict.fromkeys([self.output, *extra_output_names]))
        model = self._create_model_for_batch(batches[0], output_names)
        for dimension in model.graph.input[0].type.tensor_type.shape.dim:
            dimension.Clear()
        options = create_session_options(thread_count=1)
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
        # This order runs each Shape at once, so that its input can be freed.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        (input_name,) = self.inputs
        large_constants = self.get_large_constants()
        try:
            session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, [CPU_PROVIDER], enable_fallback=False
            )
            runs = []
            for batch in batches:
                outputs = session.run(output_names, {input_name: batch, **large_constants})
                runs.append(dict(zip(output_names, outputs, strict=True)))
        except Exception as error:  # ONNX Runtime's errors have no narrower base class
            cause = " ".join(str(error).split(" : ")[-1].split())
            raise InvalidInputError(f"ONNX Runtime cannot run the graph: {cause:.300}") from error
        return runs

    def _create_model_for_batch(self, batch: Array, output_names: Sequence[str]) -> onnx.ModelProto:
        (input_name,) = self.inputs
        input_type = TensorType(helper.np_dtype_to_tensor_dtype(batch.dtype), batch.shape)
        return self.to_onnx_model({input_name: input_type}, output_names)
