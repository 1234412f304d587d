"""The messages between the ingest role and its process. Any of them may have a payload."""

from pathlib import Path
from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from opl.daemon.api_types import Prediction, SourceEvent, SourceReport
from opl.daemon.config.sources import SourceSettings
from opl.protocol.base_models import FrozenModel
from opl.protocol.schema import Box, SourceKind
from opl.trainers.data.inventory import DataOptions
from opl.trainers.engines.options import GpuOptions


class IngestConfig(FrozenModel):
    """The first message to the process, which reads the passwords from the node's directory."""

    node_directory: Path
    sources: dict[str, SourceSettings]
    data: DataOptions
    background_labels: tuple[str, ...]
    false_alarm_rate: float | None
    stores_snapshots: bool
    thread_count: int
    gpu: GpuOptions


class SetModel(FrozenModel):
    """The model for one source, and the kind of data that the source is to give."""

    type: Literal["model"] = "model"
    source: str
    kind: SourceKind
    model_id: str = ""
    labels: tuple[str, ...] = ()  # to choose from; without any, the model gives only features
    columns: tuple[str, ...] = ()
    is_series: bool | None = None


class SetSpeed(FrozenModel):
    type: Literal["speed"] = "speed"
    speed: float  # the fraction of the usual rate, and of the time, that the model may take


class FetchSample(FrozenModel):
    type: Literal["fetch"] = "fetch"
    request_id: int
    source: str
    input_id: int | None  # None for the latest input


IngestCommand: TypeAlias = Annotated[SetModel | SetSpeed | FetchSample, Field(discriminator="type")]


class SourceState(FrozenModel):
    type: Literal["state"] = "state"
    report: SourceReport
    event: SourceEvent | None  # the open one, as it would end now


class InputObserved(FrozenModel):
    """Its payload is the features, as float32."""

    type: Literal["observed"] = "observed"
    source: str
    input_id: int
    time: float
    is_active: bool
    prediction: Prediction | None
    scores: dict[str, float]
    box: Box | None
    boxes: list[Box]
    size: tuple[int, int] | None
    feature_space: str


class EventChanged(FrozenModel):
    """A start has the snapshot as its payload. The `id` of `event` is not assigned yet."""

    type: Literal["event"] = "event"
    phase: Literal["start", "end"]
    event: SourceEvent


class SampleFetched(FrozenModel):
    """Its payload is the sample, or is empty if the input is no longer kept."""

    type: Literal["fetched"] = "fetched"
    request_id: int
    suffix: str


IngestMessage: TypeAlias = Annotated[
    SourceState | InputObserved | EventChanged | SampleFetched, Field(discriminator="type")
]
