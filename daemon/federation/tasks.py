"""A server's validated request, its result, and the interface of the trainers that run it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from opl.protocol.errors import InvalidInputError
from opl.protocol.messages import LabelMetrics, TrainRequest
from opl.trainers.core.model import Model
from opl.trainers.core.summary import Summary

FlowerScalar: TypeAlias = bool | int | float | str
FlowerConfigValue: TypeAlias = FlowerScalar | list[bool] | list[int] | list[float] | list[str]
FlowerConfig: TypeAlias = Mapping[str, FlowerConfigValue]


@dataclass(frozen=True)
class FederatedTask:
    """One `train` or `evaluate` message of a server."""

    model: Model  # this node's own graph, with the server's weights and order of labels
    train_request: TrainRequest  # the blocks that the server sent, and its training parameters
    config: FlowerConfig  # the message's whole config, not validated
    run_id: int


@dataclass(frozen=True)
class FederatedTrainingResult:
    """The outcome of a `train` message."""

    model: Model
    sample_count: int  # the weight of this result in the server's average
    loss: float
    # Sent in the config record `opl`, because Flower needs the same metric keys from all clients.
    report: FlowerConfig = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class GroupTrainingResult(FederatedTrainingResult):
    """An edge's result, with the sample counts that its cost report needs."""

    label_counts: Mapping[str, int]
    max_member_samples: int  # of the largest member, which determines the steps of a round


class FederatedTrainer(Protocol):
    """Runs a server's requests on one node or on a group. An `OplError` declines the request."""

    async def train_model(self, task: FederatedTask) -> FederatedTrainingResult: ...

    async def evaluate_model(self, task: FederatedTask) -> Mapping[str, LabelMetrics]:
        """Return the metrics of each label on held-out samples."""

    async def compute_summary(self, task: FederatedTask) -> Summary:
        """Return the summary of the model's labels. The server gets only its means and counts."""

    async def get_query_report(self) -> FlowerConfig:
        """Return the config record `opl` for the reply to a `query` message."""


def get_bounded_int(config: FlowerConfig, key: str, default: int, maximum: int) -> int:
    """Return `config[key]` or `default`, which must be an integer from 1 to `maximum`."""
    value = config.get(key, default)
    if type(value) is not int or not 1 <= value <= maximum:
        raise InvalidInputError(
            f"the config's {key} must be an integer from 1 to {maximum}, got {value!r:.80}"
        )
    return value
