"""Locates the intermediate feature maps of an image trunk."""

from dataclasses import dataclass

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import INPUT_NAME, Array, Trunk
from opl.trainers.engines.trace import GraphTrace, trace_trunk


@dataclass(frozen=True)
class FeatureMap:
    """A tensor with one feature vector for each cell of a grid over the image.

    Its shape is (batch, channels, rows, columns), or for a transformer (batch, tokens, channels),
    where the last `row_count * column_count` tokens are the cells, row by row.
    """

    tensor_name: str
    row_count: int
    column_count: int
    channel_count: int
    has_tokens: bool
    shape: tuple[int, ...]  # of the tensor, without the batch axis

    @property
    def cell_count(self) -> int:
        return self.row_count * self.column_count

    def to_grid(self, values: Array) -> Array:
        """Return a view of the tensor's `values` as (batch, rows, columns, channels)."""
        if not self.has_tokens:
            return values.transpose(0, 2, 3, 1)
        cells = values[:, -self.row_count * self.column_count :]
        return cells.reshape(len(values), self.row_count, self.column_count, self.channel_count)


def find_feature_maps(trunk: Trunk) -> dict[str, FeatureMap]:
    """Return the last feature map of each block that has one, by block name, in graph order."""
    trace = trace_trunk(trunk, 1)
    block_by_weight = {
        weight: block.name for block in trunk.architecture.blocks for weight in block.weights
    }
    varying_names = trace.graph.find_downstream_tensors([INPUT_NAME])
    feature_maps: dict[str, FeatureMap] = {}
    block_name = None
    grid_shape = (0, 0)  # of the latest convolution
    for node in trace.graph.nodes:
        block_name = next(filter(None, map(block_by_weight.get, node.input)), block_name)
        tensor_name = node.output[0]
        # Shape inference accepts a constant target shape that does not fit the input.
        if node.op_type == "Reshape" and trace[tensor_name].size != trace[node.input[0]].size:
            raise InvalidInputError(
                f"the model cannot reshape {trace[node.input[0]].shape} to "
                f"{trace[tensor_name].shape}, so it takes no input of this size"
            )
        if node.op_type == "Conv" and len(trace[tensor_name].shape) == 4:
            _, _, row_count, column_count = trace[tensor_name].shape
            grid_shape = (row_count, column_count)
        if block_name and tensor_name in varying_names and node.op_type != "Slice":
            feature_map = _describe_feature_map(trace, tensor_name, grid_shape)
            if feature_map:
                feature_maps[block_name] = feature_map
    return feature_maps


def _describe_feature_map(
    trace: GraphTrace, tensor_name: str, grid_shape: tuple[int, int]
) -> FeatureMap | None:
    shape = trace[tensor_name].shape
    match shape:
        case (1, channel_count, row_count, column_count) if row_count * column_count > 1:
            return FeatureMap(
                tensor_name,
                row_count,
                column_count,
                channel_count,
                has_tokens=False,
                shape=shape[1:],
            )
        case (1, token_count, channel_count) if token_count >= grid_shape[0] * grid_shape[1] > 1:
            return FeatureMap(
                tensor_name, *grid_shape, channel_count, has_tokens=True, shape=shape[1:]
            )
    return None
