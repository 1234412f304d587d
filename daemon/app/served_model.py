"""The served model version: predictions from it, and checks that its blobs are intact."""

import asyncio
from collections.abc import Callable

from opl.daemon.api_types import Prediction
from opl.daemon.runtime.backoff import Backoff, retry_with_backoff
from opl.daemon.storage.database import DatabaseDamagedError
from opl.daemon.storage.node_store import ModelVersion, NodeStore
from opl.daemon.worker.client import WorkerClient
from opl.daemon.worker.jobs import PredictJob, PreviewJob, WorkerConfig
from opl.protocol.errors import DamagedDataError, NoModelError, StorageError, WorkerExitError
from opl.trainers.core.model import ImageView
from opl.trainers.data.inventory import DataOptions

_PREDICTOR_IDLE_SECONDS = 120.0
_INITIAL_RETRY_SECONDS = 1.0
_MAX_RETRY_SECONDS = 30.0


class ServedModel:
    """Caches which version is served. Predictions run in a worker that no guard stops."""

    def __init__(self, store: NodeStore, training_worker_config: WorkerConfig) -> None:
        self.version: ModelVersion | None = None
        self.view: ImageView | None = None  # that was chosen from the node's own images
        self.is_held = False  # by a rollback
        self.error_message = ""  # why its blobs cannot be read
        self._store = store
        self._view_path = training_worker_config.view_path
        config = training_worker_config.model_copy(update={"engine": "ort", "is_background": False})
        self._predictor = WorkerClient(config, _PREDICTOR_IDLE_SECONDS)
        self._is_unreadable = asyncio.Event()

    def reload_from_store(self) -> None:
        """Blocks, to read which version is served."""
        self.version = self._store.get_served_version()
        self.is_held = self._store.get_held_version_number() is not None
        try:
            self.view = ImageView.model_validate_json(self._view_path.read_bytes())
        except (OSError, ValueError):
            self.view = None

    async def verify_blobs(self) -> None:
        """Drop damaged versions. If blobs are unreadable, report that and have `run` retry."""
        try:
            await self._delete_damaged_versions()
        except StorageError as error:
            await self._report_error(error)

    async def run(self) -> None:
        try:
            while True:
                await self._is_unreadable.wait()
                backoff = Backoff(_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS)
                await retry_with_backoff(self._delete_damaged_versions, backoff, self._report_error)
        finally:
            await self._predictor.close()

    async def classify_file(
        self,
        content: bytes,
        suffix: str,
        columns: tuple[str, ...],
        is_goal_label: Callable[[str], bool],
        false_alarm_rate: float | None,
    ) -> Prediction:
        """Classify among the goal's labels. After damage or a worker's death, try once more."""

        async def run_job() -> Prediction:
            model = self.version.stored if self.version else None
            if model is None or not any(map(is_goal_label, model.labels)):
                raise NoModelError
            job = PredictJob(
                model_id=model.id,
                excluded_labels=tuple(label for label in model.labels if not is_goal_label(label)),
                suffix=suffix,
                columns=columns,
                false_alarm_rate=false_alarm_rate,
            )
            prediction, _ = await self._predictor.run_job(job, content)
            return prediction

        try:
            return await run_job()
        except (DamagedDataError, WorkerExitError):
            await self.verify_blobs()
        except StorageError as error:
            await self._report_error(error)
            raise
        return await run_job()

    async def run_preview_job(self, job: PreviewJob, content: bytes) -> tuple[str, bytes]:
        """Run `job` in the prediction worker, since a person is waiting for it."""
        return await self._predictor.run_job(job, content)

    def apply_data_options(self, options: DataOptions) -> None:
        """Restart the prediction worker if it has other `options`. Its predictions are retried."""
        if options != self._predictor.config.data:
            self._predictor.config = self._predictor.config.model_copy(update={"data": options})
            self._predictor.kill_process(WorkerExitError("the data settings changed; try again"))

    async def _delete_damaged_versions(self) -> None:
        await asyncio.to_thread(self._store.delete_damaged_versions)
        self.error_message = ""
        self._is_unreadable.clear()

    async def _report_error(self, error: Exception) -> None:
        if isinstance(error, DatabaseDamagedError) or not isinstance(error, StorageError):
            raise error
        self._is_unreadable.set()
        is_repeat = bool(self.error_message)
        self.error_message = f"cannot read the stored models, and will try again: {error}"
        if not is_repeat:
            await asyncio.to_thread(self._store.record_event, "problem", self.error_message)
