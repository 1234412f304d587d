"""Keeps a learner's served model, and its kept versions, in step with the fleet's data."""

import asyncio
from collections.abc import Collection
from dataclasses import replace
from typing import get_args

from opl.protocol.messages import RelayOffer
from opl.trainers.strategies.head_updates import HeadUpdater, accepts_same_data
from opl.trainers.strategies.interface import (
    CANDIDATE_SLOT,
    RUNNING_MODEL_SLOT,
    CheckpointSlot,
    LearnerContext,
    StoredModel,
    StrategyPause,
)
from opl.trainers.strategies.kept_versions import KeptVersionReviser
from opl.trainers.strategies.promotion import ModelPromoter
from opl.trainers.strategies.state import RETRAIN_REQUEST_KEY, StrategyState, StrategyStateStore
from opl.trainers.strategies.summaries import SummaryManager

_CONTAMINATION_NOTICE = (
    "the trained weights may still reflect samples that have been deleted; "
    "`opl-cli model retrain` trains them afresh"
)


class TrunkTracker:
    """The summaries and the head of one initial trunk, or of its served descendant."""

    def __init__(
        self,
        learner: LearnerContext,
        initial_model: StoredModel,
        state_store: StrategyStateStore,
        external_holder_ids: Collection[str],
    ) -> None:
        self.summaries = SummaryManager(learner, initial_model, state_store, external_holder_ids)
        self.promoter = ModelPromoter(learner, self.summaries, state_store)
        self.heads = HeadUpdater(learner, self.summaries, self.promoter, state_store)


class ServedModelUpdater:
    """Follows the data on the initial model's trunk, and on the served one until that is replaced.

    With `withdrawals_only`, no version is added, and the existing ones only lose samples.
    """

    def __init__(
        self,
        learner: LearnerContext,
        initial_model: StoredModel,
        state_store: StrategyStateStore,
        external_holder_ids: Collection[str] = (),
        *,
        withdrawals_only: bool = False,
    ) -> None:
        """Blocks, to read stored state."""
        self.current = TrunkTracker(learner, initial_model, state_store, external_holder_ids)
        self.has_unsaved_training = False  # set by the strategy
        self._previous: TrunkTracker | None = None  # of a served model with another origin
        self._learner = learner
        self._store = learner.store
        self._state_store = state_store
        self._external_holder_ids = external_holder_ids
        self._withdrawals_only = withdrawals_only
        self.current.summaries.schedule.withdrawals_only = withdrawals_only
        self.current.summaries.is_retraining = not withdrawals_only and self._store.get_state(
            RETRAIN_REQUEST_KEY
        )

    @property
    def has_withdrawn_samples(self) -> bool:
        """Whether a summary in use includes a sample that its holder has withdrawn."""
        return any(t.summaries.schedule.find_withdrawn_holder_ids() for t in self._list_trackers())

    async def refresh_model(self) -> bool:
        """Do the next piece of work on the summaries or the head. Return whether any was due."""
        has_worked = await self._refresh_trackers() or await self._remove_withdrawn_samples()
        await self._publish_state()
        if has_worked or self._withdrawals_only:
            return has_worked
        for tracker in self._list_trackers():
            if await tracker.heads.refresh_calibration():
                return True
        return False

    async def wait_for_fetches(self) -> bool:
        """Wait briefly for the summaries that are being fetched. Return whether there were any."""
        for tracker in self._list_trackers():
            fetcher = tracker.summaries.fetcher
            if fetcher.pending_holders:
                name = fetcher.pending_holders[0].name
                self._learner.set_activity(f"waiting for the summary of {name}")
                await fetcher.wait_for_results()
                return True
        return False

    def get_pending_pause(self) -> StrategyPause | None:
        """Return a pause if the fleet's data is newer than a summary."""
        for tracker in self._list_trackers():
            if awaited := tracker.summaries.schedule.find_awaited_summary():
                name, timeout_seconds = awaited
                return StrategyPause(f"waiting for the summary of {name}", False, timeout_seconds)
        return None

    async def close(self) -> None:
        self._learner.publish_relay_offers({}, is_updating=False)
        for tracker in self._list_trackers():
            await tracker.summaries.fetcher.cancel_fetches()

    def _list_trackers(self) -> list[TrunkTracker]:
        return [self.current, self._previous] if self._previous else [self.current]

    async def _refresh_trackers(self) -> bool:
        """A peer allows one session at a time, so only one tracker fetches at a time."""
        current = self.current
        await current.summaries.reload_from_store()
        await self._update_previous_tracker()
        previous = self._previous
        if previous and previous.summaries.schedule.find_withdrawn_holder_ids():
            # A replacement deletes the holder's summaries of other trunks, so the served trunk
            # needs its own first.
            await current.summaries.fetcher.cancel_fetches()
        elif not (previous and previous.summaries.fetcher.pending_holders):
            if await self._refresh_tracker(current):
                return True
            if current.summaries.fetcher.pending_holders:
                return False
        if previous is None or not await self._refresh_tracker(previous):
            return False
        await current.summaries.reload_from_store()
        return True

    async def _refresh_tracker(self, tracker: TrunkTracker) -> bool:
        has_started_fetches = await tracker.summaries.refresh_summaries()
        await self._publish_state()
        if self._withdrawals_only or (has_started_fetches and tracker.summaries.is_retraining):
            return has_started_fetches
        has_solved_head = await tracker.heads.refresh_head()
        if has_solved_head and tracker.summaries.is_retraining:
            await self._discard_training()
        return has_started_fetches or has_solved_head

    async def _update_previous_tracker(self) -> None:
        summaries = self.current.summaries
        served = summaries.served_model
        is_needed = (
            served is not None
            and served.origin != summaries.initial_model.trunk
            and not summaries.is_retraining
            and accepts_same_data(
                served.architecture.recipe, summaries.initial_model.architecture.recipe
            )
        )
        if not (served and is_needed):
            if self._previous:
                await self._previous.summaries.fetcher.cancel_fetches()
            self._previous = None
            return
        # A published strategy's model has no summaries, and so no head can be solved for it.
        sources = await asyncio.to_thread(self._store.get_summary_sources, served.trunk)
        if sources and not self._previous:
            origin_model = replace(served, trunk=served.origin)
            self._previous = TrunkTracker(
                self._learner, origin_model, self._state_store, self._external_holder_ids
            )
            self._previous.summaries.schedule.withdrawals_only = self._withdrawals_only
        if self._previous:
            await self._previous.summaries.reload_from_store()

    async def _remove_withdrawn_samples(self) -> bool:
        holder_ids = self._state_store.state.withdrawing_holder_ids
        trackers = self._list_trackers()
        if not holder_ids or any(
            holder_ids & t.summaries.fetcher.pending_origin_ids for t in trackers
        ):
            return False
        if await asyncio.to_thread(self._has_trained_weights):
            served = self.current.summaries.served_model
            origins = {
                self.current.summaries.initial_model.trunk,
                *([served.origin] if served else ()),
            }
            contaminated_origins = self._state_store.state.contaminated_origins | origins
            await self._state_store.update_state(contaminated_origins=contaminated_origins)
        is_served_current = any(tracker.heads.is_served_head_current for tracker in trackers)
        reviser = KeptVersionReviser(self._store, trackers[-1].summaries)
        await asyncio.to_thread(reviser.remove_withdrawn_samples, holder_ids, is_served_current)
        await self._state_store.update_state(withdrawing_holder_ids=frozenset())
        await self.current.summaries.reload_from_store()
        return True

    def _has_trained_weights(self) -> bool:
        return (
            self.has_unsaved_training
            or any(model.trunk != model.origin for model in self._store.list_kept_models())
            or any(map(self._store.load_checkpoint, (CANDIDATE_SLOT, RUNNING_MODEL_SLOT)))
        )

    async def _discard_training(self) -> None:
        """Delete all that was trained, now that a head solved on the initial trunk is served."""

        def delete_trained_models() -> None:
            for slot in get_args(CheckpointSlot):
                self._store.set_checkpoint(slot, None)
            trained_ids = [model.id for model in self._store.list_kept_models() if model.is_trained]
            self._store.revise_versions(dict.fromkeys(trained_ids))
            self._store.erase_unused_data()

        await asyncio.to_thread(delete_trained_models)
        training_fields = (
            "checked_trunks",
            "training_setup",
            "trained_label_counts",
            "steps",
            "lineage_trunks",
            "undertrained_trunk",
            "contaminated_origins",
        )
        defaults = StrategyState()
        await self._state_store.update_state(
            **{name: getattr(defaults, name) for name in training_fields}
        )
        await asyncio.to_thread(self._store.set_state, RETRAIN_REQUEST_KEY, False)
        self.current.summaries.is_retraining = False
        await self.current.summaries.reload_from_store()

    async def _publish_state(self) -> None:
        trackers = self._list_trackers()
        offers: dict[str, dict[str, RelayOffer]] = {}
        for tracker in trackers:
            offers |= await tracker.summaries.build_relay_offers()
        is_updating = any(tracker.summaries.fetcher.pending_holders for tracker in trackers)
        self._learner.publish_relay_offers(offers, is_updating=is_updating)
        served = self.current.summaries.served_model
        is_contaminated = (
            served is not None
            and served.trunk != served.origin
            and served.origin in self._state_store.state.contaminated_origins
        )
        self._learner.strategy_notices = [_CONTAMINATION_NOTICE] if is_contaminated else []


class WithdrawalStrategy:
    """The strategy while learning is off or a rollback is held. It applies only withdrawals."""

    def __init__(
        self,
        learner: LearnerContext,
        initial_model: StoredModel,
        external_holder_ids: Collection[str],
        activity: str,
    ) -> None:
        """`activity` is shown while there is nothing to do. Blocks, to read stored state."""
        state_store = StrategyStateStore(learner.store)
        self._updater = ServedModelUpdater(
            learner, initial_model, state_store, external_holder_ids, withdrawals_only=True
        )
        self._activity = activity

    async def run_iteration(self) -> StrategyPause | None:
        if await self._updater.refresh_model() or await self._updater.wait_for_fetches():
            return None
        return self._updater.get_pending_pause() or StrategyPause(self._activity, is_settled=True)

    async def close(self) -> None:
        await self._updater.close()
