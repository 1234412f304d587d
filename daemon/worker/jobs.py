"""The jobs that a worker runs, and the messages that carry them and their results."""

from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeAlias, TypeVar

from pydantic import ConfigDict, Field, TypeAdapter

from opl.daemon.api_types import Prediction
from opl.daemon.config.node_directory import NodeDirectory
from opl.protocol.base_models import FrozenModel
from opl.protocol.errors import (
    CloseReason,
    DamagedDataError,
    InvalidInputError,
    OplError,
    SessionClosedError,
    StorageError,
    UnavailableError,
    WorkerError,
)
from opl.protocol.messages import ComputeReply, ComputeRequest
from opl.protocol.schema import Box, DataKind, DataSchema
from opl.protocol.shards import ModelManifest
from opl.trainers.data.inventory import DataOptions, Inventory
from opl.trainers.engines.options import DEFAULT_GPU_OPTIONS, GpuOptions
from opl.trainers.models.options import ModelSettings
from opl.trainers.review.result_types import LikelyMislabel, PreviewView

ResultT = TypeVar("ResultT")


class WorkerConfig(FrozenModel):
    """A worker's only command-line argument."""

    node_directory: Path
    data: DataOptions
    engine: str
    thread_count: int
    gpu: GpuOptions = DEFAULT_GPU_OPTIONS
    is_background: bool  # false for the prediction worker, whose caller is waiting
    job_handlers: dict[str, str]  # by role name, as "module:function"

    @property
    def view_path(self) -> Path:
        """The file with the `ImageView` of the node's own samples, if its model allows one."""
        return NodeDirectory(self.node_directory).index_path / "view.json"


class Job(FrozenModel, Generic[ResultT]):
    """A unit of work that yields a `ResultT`. A job and its result may each carry a payload."""

    # Whether it keeps running, slowly, while the guard has paused all learning.
    runs_while_paused: ClassVar[bool] = False
    # Whether it reports between short slices, so that a long silence means that the worker hung.
    reports_progress: ClassVar[bool] = False


class RoleJob(Job[ResultT], Generic[ResultT]):
    """A job for the handler that the `RoleSpec` called `role_name` declares."""

    role_name: ClassVar[str]
    reports_progress = True


class ScanJob(Job[Inventory]):
    """Update the data index."""

    runs_while_paused = True
    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    changed_paths: tuple[bytes, ...] | None  # None scans everything; a path need not be UTF-8
    model_rate_hz: float | None = None  # None keeps that of the last scan
    min_shared_samples: int | None = None  # likewise


class CreateModelJob(Job[str]):
    """Write the initial model to the blob store. The result is its ID."""

    model_settings: ModelSettings
    data_schema: DataSchema
    seed: int
    is_single_label: bool = False


class RebuildShardsJob(Job[None]):
    """Write those shards of a peer's model that can be derived locally to the blob store."""

    manifest: ModelManifest
    seed: int


class ValidateModelJob(Job[None]):
    """Fail unless a peer's model is safe to run."""

    model_id: str


class VerifyModelJob(Job[None]):
    """Fail unless a node in `private` mode may run a peer's trunk on its samples."""

    model_id: str
    model_settings: ModelSettings
    data_schema: DataSchema
    seed: int


class AnswerRequestJob(Job[ComputeReply]):
    """Compute the reply to a learner's request from this node's samples."""

    reports_progress = True

    model_id: str
    shared_only: bool  # whether to use only the samples that peers may learn from
    is_private: bool = False  # whether to answer only from surrogates of the samples
    request: Annotated[ComputeRequest, Field(discriminator="type")]


class PredictJob(Job[Prediction]):
    """Classify the file in the payload."""

    model_id: str
    excluded_labels: tuple[str, ...]
    suffix: str
    columns: tuple[str, ...]  # the order of the values, if the file is an array
    false_alarm_rate: float | None = None


class PreviewJob(Job[str]):
    """Render one sample for a browser, into the result's payload. The result is its media type.

    The sample is the file `file_name` of the data, or else `sample` of a table or an archive, or
    else the file in the payload.
    """

    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    view: PreviewView
    kind: DataKind
    suffix: str
    box: Box | None = None
    file_name: bytes | None = None
    sample: tuple[int, str] | None = None  # a key and a label


class FindMislabelsJob(Job[list[LikelyMislabel]]):
    """List the node's samples that look like another label to the model's trunk."""

    reports_progress = True

    model_id: str


@cache
def get_result_adapter(job_class: type[Job[Any]]) -> TypeAdapter[Any]:
    """Return the codec for the `ResultT` that `job_class` was declared with."""
    (result_type,) = next(
        type_arguments
        for base in job_class.__mro__
        if issubclass(base, Job) and (type_arguments := base.__pydantic_generic_metadata__["args"])
    )
    return TypeAdapter(result_type)


# Messages from the daemon to a worker.


class StartJob(FrozenModel):
    type: Literal["start"] = "start"
    job_id: int
    job_class: str  # as "module:class"
    job_json: str

    @classmethod
    def from_job(cls, job_id: int, job: Job[Any]) -> "StartJob":
        job_class = f"{type(job).__module__}:{type(job).__qualname__}"
        return cls(job_id=job_id, job_class=job_class, job_json=job.model_dump_json())

    def to_job(self) -> Job[Any]:
        job: Job[Any] = resolve_name(self.job_class).model_validate_json(self.job_json)
        return job


class CancelJob(FrozenModel):
    type: Literal["cancel"] = "cancel"
    job_id: int


class SetLimits(FrozenModel):
    type: Literal["limits"] = "limits"
    duty_cycle: float  # the fraction of time in which the worker may compute
    memory_budget_bytes: int


WorkerCommand: TypeAlias = Annotated[StartJob | CancelJob | SetLimits, Field(discriminator="type")]


# Messages from a worker to the daemon.


class JobProgress(FrozenModel):
    type: Literal["progress"] = "progress"
    job_id: int
    fraction: float


class JobDone(FrozenModel):
    type: Literal["done"] = "done"
    job_id: int
    result_json: str
    provider: str | None  # ONNX Runtime's execution provider, once an engine is loaded
    gpu_bytes: int = 0  # that the worker holds


class JobFailed(FrozenModel):
    """An `OplError`, in a form from which the daemon raises the same type."""

    type: Literal["failed"] = "failed"
    job_id: int
    category: Literal["input", "unavailable", "session", "damaged", "storage", "worker"]
    message: str
    reason: CloseReason = "gone"
    retry_after_seconds: float = 0.0
    public_cause: str = ""

    @classmethod
    def from_error(cls, job_id: int, error: OplError) -> "JobFailed":
        fields: dict[str, Any] = {"category": "input"}
        match error:
            case UnavailableError() | SessionClosedError():
                fields = {
                    "category": "unavailable" if isinstance(error, UnavailableError) else "session",
                    "reason": error.reason,
                    "retry_after_seconds": error.retry_after_seconds,
                }
            case StorageError():
                fields = {
                    "category": "damaged" if isinstance(error, DamagedDataError) else "storage",
                    "public_cause": error.public_cause,
                }
            case WorkerError():
                fields = {"category": "worker"}
        # A file name in the message need not be UTF-8, which JSON requires.
        message = str(error).encode(errors="backslashreplace").decode()
        return cls(job_id=job_id, message=message, **fields)

    def to_error(self) -> OplError:
        match self.category:
            case "input":
                return InvalidInputError(self.message)
            case "unavailable":
                return UnavailableError(self.message, self.reason, self.retry_after_seconds)
            case "session":
                return SessionClosedError(self.reason, self.message, self.retry_after_seconds)
            case "damaged":
                return DamagedDataError(self.message, self.public_cause)
            case "storage":
                return StorageError(self.message, self.public_cause)
            case "worker":
                return WorkerError(self.message)


WorkerEvent: TypeAlias = Annotated[JobProgress | JobDone | JobFailed, Field(discriminator="type")]
