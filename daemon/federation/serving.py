"""The generated app's global model: its arrays for Flower, its ONNX file and its mean features."""

from collections import defaultdict
from collections.abc import Iterable
from logging import INFO, WARNING
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from opl.daemon.federation.app_template import FlowerModelSpec
from opl.daemon.federation.arrays import (
    CountedMean,
    arrays_to_model,
    compute_weighted_mean,
    model_to_arrays,
    pair_means_with_counts,
)
from opl.daemon.federation.ipc import MEANS_RECORD_KEY
from opl.daemon.federation.round_config import build_model_config
from opl.daemon.runtime.text import escape_control_characters
from opl.protocol.errors import InvalidInputError, OplError
from opl.protocol.text import format_list
from opl.trainers.core.atomic_io import write_atomically
from opl.trainers.core.model import Weights
from opl.trainers.federation.costs import REPORT_RECORD_KEY
from opl.trainers.models.export import export_model
from opl.trainers.models.importer import import_model
from opl.trainers.models.options import RecipeOptions


class GlobalModel:
    """The server's model. Apps that users have generated call this, so its public names are fixed.

    `config` goes into each message, so that every client interprets the arrays in the same way.
    """

    def __init__(self, description: Path, start: str, out: Path) -> None:
        """Load the ONNX file `start`, or if that is empty build the model of `description`.

        `description` is the app's model.json, and `out` is the ONNX file to write.
        """
        spec = FlowerModelSpec.model_validate_json(description.read_bytes())
        self._model = import_model(Path(start), RecipeOptions()) if start else spec.build_model()
        if self._model.head.labels != spec.labels:
            raise InvalidInputError(
                f"{start} has the labels {format_list(self._model.head.labels)}, "
                f"but this app needs {format_list(spec.labels)}"
            )
        self._blocks = spec.blocks
        self._output_path = out.absolute()
        if not self._output_path.parent.is_dir():
            raise InvalidInputError(
                f"the output directory {self._output_path.parent} does not exist on the server"
            )
        self.config: dict[str, Any] = build_model_config(self._model, self._blocks)

    def arrays(self) -> ArrayRecord:
        """Return the weights of the head and of the trained blocks."""
        return _to_array_record(model_to_arrays(self._model, self._blocks))

    def save(self, round_number: int, arrays: ArrayRecord) -> None:
        """Take `arrays` as the model, and write it so that an interrupted run can be resumed.

        Flower calls this after every round, and with round 0 for the initial weights.
        """
        weights = {name: array.numpy() for name, array in arrays.items()}
        for name, values in weights.items():
            if not np.isfinite(values).all():
                raise InvalidInputError(
                    f"round {round_number} gave weights that are not finite, in `{name:.100}`"
                )
        self._model = arrays_to_model(self._model, self._model.head.labels, weights).model
        if round_number:
            write_atomically(self._output_path, export_model(self._model))

    def hand_out(self, grid: Grid, timeout: float, should_pool_means: bool = True) -> None:
        """Collect each label's mean features, and send their averages with the final model.

        With those, a node can serve labels that its fleet does not hold. Without
        `should_pool_means`, only the model is sent.
        """
        log(INFO, "The model is in %s", self._output_path)
        opl_node_ids = []
        means_by_label = defaultdict(list)
        config = {"send-means": should_pool_means}
        replies = self._send_evaluate(grid, grid.get_node_ids(), timeout, config, {})
        for reply in replies:
            if reply.has_content() and reply.content.config_records.get(REPORT_RECORD_KEY):
                opl_node_ids.append(reply.metadata.src_node_id)
                for label, counted_mean in self._read_means(reply).items():
                    means_by_label[label].append(counted_mean)
        if means_by_label:
            pooled_means = {
                label: compute_weighted_mean(means) for label, means in means_by_label.items()
            }
            records = {MEANS_RECORD_KEY: _to_array_record(pooled_means)}
            self._send_evaluate(grid, opl_node_ids, timeout, {}, records)

    def _read_means(self, reply: Message) -> dict[str, CountedMean]:
        """Return the means in `reply`, or none if any is invalid."""
        counts = reply.content.config_records[REPORT_RECORD_KEY].get("counts", [])
        record = reply.content.array_records.get(MEANS_RECORD_KEY, ArrayRecord())
        try:
            means = {label: array.numpy() for label, array in record.items()}
            return pair_means_with_counts(means, counts, self._model)
        except (OplError, ValueError, TypeError, EOFError) as error:
            cause = escape_control_characters(error)
            log(WARNING, "The means of node %s are ignored: %s", reply.metadata.src_node_id, cause)
            return {}

    def _send_evaluate(
        self,
        grid: Grid,
        node_ids: Iterable[int],
        timeout_seconds: float,
        extra_config: dict[str, Any],
        extra_records: dict[str, ArrayRecord],
    ) -> Iterable[Message]:
        content = RecordDict({"arrays": self.arrays(), **extra_records})
        content["config"] = ConfigRecord(self.config | extra_config)
        messages = [Message(content, node_id, MessageType.EVALUATE) for node_id in node_ids]
        return grid.send_and_receive(messages, timeout=timeout_seconds)


def adds_noise(strategy: object) -> bool:
    """Return whether `strategy`, or a strategy that it wraps, is one of differential privacy."""
    if hasattr(strategy, "noise_multiplier"):
        return True
    return any(
        adds_noise(value) for value in vars(strategy).values() if isinstance(value, Strategy)
    )


def _to_array_record(arrays: Weights) -> ArrayRecord:
    return ArrayRecord({name: Array(values) for name, values in arrays.items()})
