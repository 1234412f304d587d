"""A simulated node as its strategy sees it, and the records of what it achieves."""

import asyncio
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from opl.daemon.api_types import Event
from opl.daemon.learning.holder_tracker import HolderTracker
from opl.daemon.learning.link_statistics import LinkStatistics
from opl.daemon.learning.strategy_scheduler import StrategyScheduler
from opl.daemon.runtime.concurrency import ChangeNotifier
from opl.daemon.storage.metric_records import NodeRecords, RecordedStep, Score, Timing
from opl.lab.sim.backend import SimulationBackend, compute_accuracy
from opl.lab.sim.link import (
    SimulatedBoard,
    SimulatedLink,
    SimulatedLinkParameters,
    format_node_id,
    parse_node_id,
)
from opl.lab.sim.store import InMemoryLearnerStore
from opl.protocol.errors import InvalidInputError, OplError, SessionClosedError
from opl.protocol.messages import TrainingStatus
from opl.trainers.core.model import Model
from opl.trainers.strategies.interface import (
    LOCAL_HOLDER_ID,
    Contributor,
    DataHolder,
    RelayOffers,
    SessionLink,
)
from opl.trainers.strategies.registry import create_strategy


@dataclass(frozen=True)
class LearnerOutcome:
    """One learner's results. Times are simulated seconds from the start."""

    accuracy_curve: list[tuple[float, float]]  # the time and test accuracy of each served model
    duration_seconds: float
    is_settled: bool
    records: NodeRecords
    history: list[Event]

    def get_accuracy(self, at_time: float = math.inf) -> float:
        """Return the test accuracy of the model served at `at_time`, or 0 if there is none."""
        for promoted_at, accuracy in reversed(self.accuracy_curve):
            if promoted_at <= at_time:
                return accuracy
        return 0.0


class SimulatedLearner:
    """The simulator's `LearnerContext`. Create it in a running event loop."""

    blocked_peer_ids: frozenset[str] = frozenset()

    def __init__(
        self,
        backend: SimulationBackend,
        board: SimulatedBoard,
        boards: Mapping[int, SimulatedBoard],
        initial_model: Model,
        latency_seconds: float,
        seed: int,
        on_status_change: Callable[["SimulatedLearner"], None],
    ) -> None:
        """`boards` has the board of each node that the learner may contact, by node index."""
        node = board.node
        self.id = format_node_id(node.index)
        self.options = node.settings.learning
        self.store = InMemoryLearnerStore(
            initial_model, node.settings.storage, self._record_promotion
        )
        self.board = board
        board.store = self.store
        self.strategy_notices: Sequence[str] = ()
        self.label_conflicts: Mapping[str, str] = {}
        self.total_memory_bytes = math.inf
        self.contact_end_times: dict[int, float] = {}  # of the peers in range, by node index
        self.changed = ChangeNotifier()
        self._backend = backend
        self._boards = boards
        self._latency_seconds = latency_seconds
        self._on_status_change = on_status_change
        self._get_time = asyncio.get_running_loop().time
        self._rng = np.random.default_rng([seed, node.index, 1])
        self._holder_tracker = HolderTracker(
            self.id, random.Random(f"{seed} {node.index}"), self._get_time
        )
        self.scheduler = StrategyScheduler(self.changed, self._holder_tracker.peer_backoff)
        self._link_statistics = LinkStatistics()
        self._accuracy_curve: list[tuple[float, float]] = []
        self._scores: list[Score] = []
        self._timings: dict[tuple[int, RecordedStep], Timing] = {}

    async def run(self) -> None:
        """Run the node's strategy until cancelled."""
        strategy = create_strategy(self, self.store.initial_model)
        try:
            await self.scheduler.run_turns(strategy.run_iteration)
        except OplError as error:
            name = self.board.node.settings.name
            raise InvalidInputError(f"{name} cannot learn: {error}") from None
        finally:
            await strategy.close()

    def begin_contact(self, node_index: int, end_time: float) -> None:
        self.contact_end_times[node_index] = end_time
        contact_starts = dict(self._link_statistics.contact_starts)
        contact_starts[format_node_id(node_index)] = self._get_time()
        self._record_contacts(contact_starts)

    def end_contact(self, node_index: int) -> None:
        del self.contact_end_times[node_index]
        contact_starts = dict(self._link_statistics.contact_starts)
        del contact_starts[format_node_id(node_index)]
        self._record_contacts(contact_starts)

    def get_outcome(self) -> LearnerOutcome:
        node = self.board.node
        records = NodeRecords(
            id=self.id,
            name=node.settings.name,
            device=f"simulated, {node.gflops:g} GFLOPS",
            timings=list(self._timings.values()),
            scores=self._scores,
        )
        return LearnerOutcome(
            accuracy_curve=self._accuracy_curve,
            duration_seconds=self._get_time(),
            is_settled=self.scheduler.is_settled,
            records=records,
            history=list(self.store.history),
        )

    def get_holders(self) -> list[DataHolder]:
        now = self._get_time()
        peers = (
            self._to_holder(self._boards[node_index])
            for node_index, end_time in self.contact_end_times.items()
            if now < end_time
        )
        return self._holder_tracker.select_usable_holders(self.board.node.inventory, peers)

    def get_contributors(self) -> Mapping[str, Contributor]:
        return self.board.contributors

    def receive_announcements(self, peer: SimulatedBoard) -> bool:
        """Take the announcements that `peer` has, in no time. Return whether any was new."""
        known = self.board.contributors
        offered = dict(peer.contributors)
        if peer.node.inventory.shared:
            offered[peer.announcement.origin] = Contributor(peer.announcement)
        new_ids = sorted(offered.keys() - known.keys() - {self.id})
        known.update((node_id, offered[node_id]) for node_id in new_ids)
        return bool(new_ids)

    async def open_session(self, holder: DataHolder) -> SessionLink:
        node_index = parse_node_id(holder.node_id)
        neighbour = self._boards[node_index]
        is_local = holder.id == LOCAL_HOLDER_ID
        parameters = SimulatedLinkParameters(
            end_time=math.inf if is_local else self.contact_end_times.get(node_index, 0.0),
            bytes_per_second=min(self.board.node.mbps, neighbour.node.mbps) * 1e6 / 8,
            latency_seconds=self._latency_seconds,
        )
        link = SimulatedLink(
            self._backend,
            self.board,
            neighbour,
            parameters,
            self._rng.spawn(1)[0],
            on_step=partial(self._record_step, node_index),
            on_transfer=partial(self._record_transfer, holder),
            on_close=partial(self._record_session_end, holder, was_accepted=True),
        )
        try:
            await link.open()
        except SessionClosedError as error:
            self._record_session_end(holder, error, was_accepted=False)
            raise
        return link

    def set_activity(self, activity: str) -> None:
        """Ignore `activity`, which the simulator does not display."""

    def publish_training_status(self, training_status: TrainingStatus | None) -> None:
        if training_status != self.board.training_status:
            self.board.training_status = training_status
            self._on_status_change(self)

    def publish_relay_offers(self, offers: RelayOffers, *, is_updating: bool) -> None:
        if self.options.relay and offers != self.board.relay_offers:
            self.board.relay_offers = offers
            self._on_status_change(self)

    def _to_holder(self, board: SimulatedBoard) -> DataHolder:
        peer_id = format_node_id(board.node.index)
        return DataHolder(
            id=peer_id,
            node_id=peer_id,
            name=board.node.settings.name,
            labels=board.node.inventory.shared,
            data_version=board.node.inventory.shared_version,
            is_available=True,
            training_status=board.training_status,
            relay_offers=board.relay_offers,
            link_estimate=self._link_statistics.estimate_link(
                peer_id, is_radio=False, now=self._get_time()
            ),
        )

    def _record_contacts(self, contact_starts: Mapping[str, float]) -> None:
        self._link_statistics.record_contacts(contact_starts, self._get_time())
        self.changed.notify_all()

    def _record_transfer(self, holder: DataHolder, byte_count: int, seconds: float) -> None:
        self._link_statistics.record_transfer(
            holder.id, holder.link_estimate.is_radio, byte_count, seconds, self._get_time()
        )

    def _record_promotion(self, model: Model) -> None:
        """Serve `model` to peers, and evaluate it on the test data."""
        self.board.served_model = model
        self.board.missing_trunk_bytes[model.trunk.digest] = 0
        now = self._get_time()
        counts = self._backend.count_correct_predictions(model, self.board.node.goal)
        self._accuracy_curve.append((now, compute_accuracy(counts)))
        version_number = len(self._accuracy_curve)
        for label, (correct_count, sample_count) in counts.items():
            self._scores.append(Score(now, version_number, label, correct_count / sample_count))

    def _record_step(
        self,
        node_index: int,
        step: RecordedStep,
        seconds: float,
        sent_bytes: int,
        received_bytes: int,
    ) -> None:
        """Add a step to the totals for its peer. Steps on the node's own data are not recorded."""
        if node_index == self.board.node.index:
            return
        timing = self._timings.get((node_index, step)) or Timing(
            at=self._get_time(),
            peer=format_node_id(node_index),
            name=self._boards[node_index].node.settings.name,
            role="learner",
            step=step,
            thermal="nominal",
            count=0,
            seconds=0.0,
        )
        self._timings[node_index, step] = replace(
            timing,
            count=timing.count + 1,
            seconds=timing.seconds + seconds,
            sent=timing.sent + sent_bytes,
            received=timing.received + received_bytes,
        )

    def _record_session_end(
        self, holder: DataHolder, error: SessionClosedError | None, *, was_accepted: bool
    ) -> None:
        failure = self._holder_tracker.record_session_end(holder, error, was_accepted=was_accepted)
        if failure:
            self.store.record_event(*failure)
