"""Submits the models that a federation sends to the node's own promotion check."""

import asyncio
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from opl.daemon.learning.update_queue import UpdateQueue
from opl.daemon.runtime.concurrency import wait_up_to
from opl.protocol.errors import OplError, format_error
from opl.protocol.shards import compute_digest
from opl.trainers.core.model import Model, Weights
from opl.trainers.core.summary import Summary
from opl.trainers.strategies.interface import LearnerContext, SummarySource
from opl.trainers.strategies.peer_group import get_goal_holders
from opl.trainers.strategies.promotion import ModelPromoter

# The stored holder ID of the labels that only a server's other clients hold.
_FEDERATED_HOLDER_ID = "federated"

_DEBOUNCE_SECONDS = 30.0  # in which a later round's model replaces a pending one
_COOLDOWN_FACTOR = 20  # times a check's duration, so that checks take at most 5% of the time


@dataclass(frozen=True)
class _ModelOffer:
    model: Model
    description: str  # names the model in the history
    means: Weights  # the mean features of each label, if the server sent them


class ModelAdopter:
    """Checks the latest offered model, at a limited rate. Its owner lists `update_queue`."""

    def __init__(self, learner: LearnerContext, wake_learner: Callable[[], object]) -> None:
        self.update_queue = UpdateQueue(wake_learner)
        self._learner = learner
        self._pending_offer: _ModelOffer | None = None
        self._has_offer = asyncio.Event()
        self._has_final_offer = asyncio.Event()
        self._debounce_ends_at = 0.0
        self._cooldown_ends_at = 0.0

    def offer_model(self, model: Model, description: str, means: Weights | None = None) -> None:
        """Make `model` the next one to be checked.

        `means` arrive only at the end of a run, so a model that has them is checked without delay.
        """
        options = self._learner.options
        if not options.enabled or options.strategy != "auto":
            return
        if self._pending_offer is None:
            self._debounce_ends_at = time.monotonic() + _DEBOUNCE_SECONDS
        self._pending_offer = _ModelOffer(model, description, means or {})
        self._has_offer.set()
        if means:
            self._has_final_offer.set()

    async def run(self) -> None:
        with closing(self.update_queue):
            while True:
                await self._has_offer.wait()
                due_at = max(self._debounce_ends_at, self._cooldown_ends_at)
                await wait_up_to(self._has_final_offer.wait(), due_at - time.monotonic())
                try:
                    await self.update_queue.submit_update(self._check_pending_offer)
                except (OplError, OSError) as error:
                    detail = f"cannot check the federation's model: {format_error(error)}"
                    await asyncio.to_thread(self._learner.store.record_event, "problem", detail)

    async def _check_pending_offer(self, promoter: ModelPromoter) -> None:
        offer, self._pending_offer = self._pending_offer, None
        assert offer
        self._has_offer.clear()
        self._has_final_offer.clear()
        started_at = time.monotonic()
        self._learner.set_activity("checking the federation's model")
        if rejection_reason := await self._promote_offer(promoter, offer):
            detail = f"{offer.description} is not served: {rejection_reason}"
            await asyncio.to_thread(self._learner.store.record_event, "federation", detail)
        ended_at = time.monotonic()
        self._cooldown_ends_at = ended_at + _COOLDOWN_FACTOR * (ended_at - started_at)

    async def _promote_offer(self, promoter: ModelPromoter, offer: _ModelOffer) -> str:
        """Serve the offered model if it is better. Return the reason if not, and otherwise ""."""
        if promoter.freeze_reason:
            return promoter.freeze_reason
        if compute_digest(offer.model.trunk.graph) != promoter.initial_model.graph:
            return (
                f"its graph is not that of this node's {promoter.initial_model.architecture.name}"
            )
        goal_labels = tuple(filter(self._learner.options.is_goal_label, offer.model.head.labels))
        async with promoter.create_peer_group() as peer_group:
            holders = promoter.filter_consistent_holders(get_goal_holders(self._learner))
            await peer_group.invite_holders(holders)
            held_labels = peer_group.count_samples_by_label().keys() & goal_labels
            if not held_labels:
                return "no node in range has samples of its labels to evaluate it on"
            remote_labels = tuple(
                label for label in goal_labels if label not in held_labels and label in offer.means
            )
            model = offer.model.filter_labels({*held_labels, *remote_labels}.__contains__)
            if missing_labels := set(promoter.required_labels) - set(model.head.labels):
                return f"it lacks the served label {min(missing_labels)}"
            extra_summaries = {}
            if remote_labels:
                means = np.stack([offer.means[label] for label in remote_labels])
                summary = Summary.from_means(remote_labels, means)
                trunk_digest = await asyncio.to_thread(lambda: model.trunk.digest)
                source = SummarySource(trunk_digest, summary.counts, summary.magnitude)
                extra_summaries[_FEDERATED_HOLDER_ID] = source, summary
            is_promoted = await promoter.promote_if_better(
                peer_group, model, offer.description, extra_summaries
            )
        return "" if is_promoted else "it is no better than the served model"
