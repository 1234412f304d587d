"""The learner's loop, which runs the strategy whenever anything that it depends on changes."""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from opl.daemon.config.settings import Settings
from opl.daemon.learning.context import DaemonLearnerContext
from opl.daemon.learning.initial_model import InitialModelProvider
from opl.daemon.learning.strategy_scheduler import StrategyScheduler
from opl.daemon.monitors.dataset import DatasetMonitor
from opl.daemon.monitors.resources import ResourceMonitor
from opl.daemon.network.peer_registry import PeerRegistry
from opl.daemon.runtime.allocator import release_free_memory
from opl.daemon.runtime.backoff import Backoff, retry_with_backoff
from opl.daemon.runtime.concurrency import ChangeNotifier
from opl.daemon.storage.database import DatabaseDamagedError
from opl.daemon.worker.client import WorkerClient
from opl.protocol.errors import DamagedDataError, InvalidInputError, OplError, format_error
from opl.trainers.strategies.interface import (
    LearningStrategy,
    StoredModel,
    StrategyPause,
)

if TYPE_CHECKING:
    from opl.trainers.strategies.auto import UpdateTask

_logger = logging.getLogger("opl")

_INITIAL_RETRY_SECONDS = 1.0
_MAX_RETRY_SECONDS = 60.0


class LearnerLoop:
    """Owns the strategy. After any failure the node keeps serving, and the loop tries again."""

    def __init__(
        self,
        settings: Settings,
        seed: int,
        context: DaemonLearnerContext,
        worker: WorkerClient,
        dataset_monitor: DatasetMonitor,
        resource_monitor: ResourceMonitor,
        peer_registry: PeerRegistry,
        get_update_tasks: Callable[[], Sequence["UpdateTask"]],
        external_holder_ids: Collection[str],
    ) -> None:
        self.context = context
        self._settings = settings
        self._store = context.store
        self._dataset_monitor = dataset_monitor
        self._resource_monitor = resource_monitor
        self._initial_models = InitialModelProvider(
            settings, seed, context, worker, dataset_monitor, peer_registry
        )
        self._get_update_tasks = get_update_tasks
        self._external_holder_ids = external_holder_ids
        self._strategy: LearningStrategy | None = None
        self._strategy_inputs: tuple[StoredModel, str] | None = None
        self._backoff = Backoff(_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS)
        self._inputs_changed = ChangeNotifier(
            dataset_monitor.changed,
            resource_monitor.changed,
            peer_registry.changed,
            context.contributors.changed,
        )
        self._scheduler = StrategyScheduler(
            self._inputs_changed, context.holder_tracker.peer_backoff
        )

    @property
    def is_settled(self) -> bool:
        """Whether nothing is left to learn from the holders in range."""
        return self._scheduler.is_settled

    async def run(self) -> None:
        try:
            await self._scheduler.run_turns(
                lambda: retry_with_backoff(self._run_iteration, self._backoff, self._recover_from)
            )
        finally:
            await self._close_strategy()

    def request_iteration(self) -> None:
        """End the strategy's pause, as when an update task has become due."""
        self._inputs_changed.notify_all()

    async def require_updatable(self, operation: str) -> None:
        """Raise unless update tasks can run at present. `operation` is named in the error."""
        learning = self._settings.learning
        if not learning.enabled or learning.strategy != "auto":
            raise InvalidInputError(
                f'{operation} needs learning.enabled=true and learning.strategy="auto", got '
                f'{str(learning.enabled).lower()} and "{learning.strategy}"'
            )
        if held_number := await asyncio.to_thread(self._store.get_held_version_number):
            raise InvalidInputError(
                f"a rollback is holding version {held_number}; run `opl-cli model release` first"
            )
        self._resource_monitor.require_accepting()

    async def get_initial_model(self) -> StoredModel | None:
        """Return the model that learning starts from, and create or refit it if necessary."""
        return await self._initial_models.get_initial_model()

    async def _run_iteration(self) -> StrategyPause | None:
        pause = await self._run_strategy_if_possible()
        if pause:
            self.context.set_activity(pause.activity)
        if pause and pause.is_settled:
            release_free_memory()
            self._backoff.reset()
        return pause

    async def _run_strategy_if_possible(self) -> StrategyPause | None:
        if inactive_activity := await self._describe_inactivity():
            return await self._apply_withdrawals(inactive_activity)
        if refusal := self._resource_monitor.get_refusal():
            await self._close_strategy()
            return StrategyPause(f"paused: {refusal}", is_settled=False)
        if not self._dataset_monitor.is_ready:
            return StrategyPause("reading its data", is_settled=False)
        if (initial_model := await self.get_initial_model()) is None:
            return StrategyPause("waiting for data, or for a peer that has some", is_settled=True)
        return await self._run_strategy(initial_model, "")

    async def _describe_inactivity(self) -> str:
        """Return why the node does not learn, or an empty string if it does."""
        if not self._settings.learning.enabled:
            return "serving peers; this node's own learning is switched off"
        if held_number := await asyncio.to_thread(self._store.get_held_version_number):
            return f"holding version {held_number} until `opl-cli model release`"
        return ""

    async def _apply_withdrawals(self, inactive_activity: str) -> StrategyPause | None:
        """Keep withdrawn samples out of the versions of a node that is not learning."""
        initial = await asyncio.to_thread(self._store.get_initial_model)
        has_model = await asyncio.to_thread(self._store.get_served_model) is not None
        can_work = self._dataset_monitor.is_ready and not self._resource_monitor.get_refusal()
        if initial and has_model and can_work:
            return await self._run_strategy(initial.stored_model, inactive_activity)
        await self._close_strategy()
        return StrategyPause(inactive_activity, is_settled=True)

    async def _run_strategy(
        self, initial_model: StoredModel, inactive_activity: str
    ) -> StrategyPause | None:
        if self._strategy is None or (initial_model, inactive_activity) != self._strategy_inputs:
            await self._close_strategy()
            self._strategy_inputs = initial_model, inactive_activity
            self.context.set_initial_model(initial_model)
            self._strategy = await asyncio.to_thread(
                self._create_strategy, initial_model, inactive_activity
            )
        return await self._strategy.run_iteration()

    def _create_strategy(
        self, initial_model: StoredModel, inactive_activity: str
    ) -> LearningStrategy:
        """This blocks. The imports are deferred so that the node answers sooner after a start."""
        from opl.trainers.strategies.registry import create_strategy
        from opl.trainers.strategies.served_model import WithdrawalStrategy

        if inactive_activity:
            return WithdrawalStrategy(
                self.context, initial_model, self._external_holder_ids, inactive_activity
            )
        return create_strategy(
            self.context, initial_model, self._get_update_tasks, self._external_holder_ids
        )

    async def _recover_from(self, error: Exception) -> None:
        if isinstance(error, DatabaseDamagedError):
            raise error
        if not isinstance(error, OplError | OSError):
            _logger.error("learning failed", exc_info=error)
        await self._close_strategy()
        with suppress(OplError, OSError):  # the next attempt reports whatever is still wrong
            if isinstance(error, DamagedDataError):
                await asyncio.to_thread(self._store.delete_damaged_versions)
            elif isinstance(error, OSError):  # the disk may be full
                await asyncio.to_thread(self._store.collect_garbage, ignore_quota=True)
        message = f"cannot learn: {format_error(error)}"
        if not self._backoff.is_failing:
            await asyncio.to_thread(self._store.record_event, "problem", message)
        self.context.set_activity(message)

    async def _close_strategy(self) -> None:
        strategy, self._strategy = self._strategy, None
        if strategy:
            try:
                await strategy.close()
            except (OplError, OSError) as error:
                _logger.warning("cannot save the training checkpoint: %s", format_error(error))
