"""Fetches summaries in the background, one session each, so that a slow one delays no other."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from opl.trainers.core.model import Model, Trunk
from opl.trainers.strategies.interface import LOCAL_HOLDER_ID, DataHolder, LearnerContext
from opl.trainers.strategies.peer_group import (
    NeighbourClient,
    PeerGroup,
    ReceivedSummary,
    get_auxiliary_labels,
    get_goal_label_counts,
)

_MAX_CONCURRENT_FETCHES = 6  # more would only share the same link, and each takes memory
# The wait before the learner checks for new holders. It grows during long fetches, because each
# check takes CPU time from the low-priority worker.
_POLL_SECONDS = 0.25
_MAX_POLL_SECONDS = 1.0
_POLL_FRACTION = 0.05  # of the time since the latest fetch started


@dataclass(frozen=True)
class FetchedSummary:
    """One summary that has arrived."""

    origin_id: str  # the holder ID of the samples
    sender: DataHolder  # another node, if the summary was relayed
    received: ReceivedSummary
    duration_seconds: float


@dataclass(frozen=True)
class _SummaryFetch:
    holder: DataHolder
    origin_ids: frozenset[str]
    task: asyncio.Task[None]
    results: list[FetchedSummary]  # grows while the task runs


class SummaryFetcher:
    """The fetches that are running or uncollected, as a container of their holder IDs."""

    def __init__(self, learner: LearnerContext) -> None:
        self._learner = learner
        self._fetches: dict[str, _SummaryFetch] = {}
        self._last_started_at = 0.0

    def __contains__(self, holder_id: object) -> bool:
        return holder_id in self._fetches

    @property
    def pending_holders(self) -> list[DataHolder]:
        return [fetch.holder for fetch in self._fetches.values()]

    @property
    def pending_origin_ids(self) -> set[str]:
        """The holders whose summaries are being fetched, directly or by relay."""
        return {origin_id for fetch in self._fetches.values() for origin_id in fetch.origin_ids}

    @property
    def has_results(self) -> bool:
        return any(fetch.task.done() for fetch in self._fetches.values())

    def select_next_holders(
        self, due_holders: Iterable[DataHolder], summarised_counts: Mapping[str, int]
    ) -> list[DataHolder]:
        """Return the `due_holders` to fetch from next.

        The first is the one that adds most to `summarised_counts`, the samples by label that are
        summarised already. Of equals, the one whose contact ends soonest comes first.
        """
        label_counts = Counter(summarised_counts)
        for holder in self.pending_holders:
            label_counts.update(holder.labels)

        def compute_priority(holder: DataHolder) -> tuple[float, float]:
            goal_counts = get_goal_label_counts(self._learner, holder)
            gain = sum(
                count / (count + label_counts[label]) for label, count in goal_counts.items()
            )
            return round(gain, 1), -holder.link_estimate.seconds_left

        candidates = list(due_holders)
        selected_holders: list[DataHolder] = []
        while candidates := [h for h in candidates if self.can_fetch_from(h, selected_holders)]:
            holder = max(candidates, key=compute_priority)
            candidates.remove(holder)
            selected_holders.append(holder)
            label_counts.update(holder.labels)
        return selected_holders

    def can_fetch_from(self, holder: DataHolder, planned: Iterable[DataHolder] = ()) -> bool:
        """Return whether a fetch from `holder` may start beside those from `planned`.

        Only one may use the radio.
        """
        others = [*self.pending_holders, *planned]
        is_radio_busy = any(other.link_estimate.is_radio for other in others)
        return (
            holder.is_available
            and holder.id not in self
            and len(others) < _MAX_CONCURRENT_FETCHES
            and not (holder.link_estimate.is_radio and is_radio_busy)
        )

    def start_fetch(self, holder: DataHolder, model: Model, augmented: bool) -> None:
        """Start fetching the summary of the samples of `holder`."""
        auxiliary_labels = get_auxiliary_labels(self._learner, holder)

        async def request_summary(member: NeighbourClient, _: str) -> ReceivedSummary:
            if holder.id == LOCAL_HOLDER_ID:
                return await member.request_complete_summary(model, augmented)
            return await member.request_relayable_summary(model, augmented, auxiliary_labels)

        self._start_session(holder, [holder.id], request_summary)

    def start_relay(self, holder: DataHolder, trunk: Trunk, requests: Mapping[str, bool]) -> None:
        """Start fetching other nodes' summaries. `requests` says by origin whether compact."""
        self._start_session(
            holder,
            list(requests),
            lambda member, origin: member.request_relayed_summary(trunk, origin, requests[origin]),
        )

    async def wait_for_results(self) -> None:
        """Wait briefly for one result, and then for the rest, so that one head covers them all."""
        tasks = [fetch.task for fetch in self._fetches.values()]
        elapsed_seconds = asyncio.get_running_loop().time() - self._last_started_at
        timeout_seconds = max(
            _POLL_SECONDS, min(_POLL_FRACTION * elapsed_seconds, _MAX_POLL_SECONDS)
        )
        done_tasks, _ = await asyncio.wait(
            tasks, timeout=timeout_seconds, return_when=asyncio.FIRST_COMPLETED
        )
        if done_tasks:
            await asyncio.wait(tasks, timeout=_POLL_SECONDS)

    def pop_results(self) -> list[FetchedSummary]:
        """Remove the finished fetches, and return what they received."""
        results = []
        for holder_id, fetch in list(self._fetches.items()):
            if fetch.task.done():
                del self._fetches[holder_id]
                fetch.task.result()
                results += fetch.results
        return results

    async def cancel_fetches(self) -> None:
        tasks = [fetch.task for fetch in self._fetches.values()]
        self._fetches = {}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _start_session(
        self,
        holder: DataHolder,
        origin_ids: Sequence[str],
        request_summary: Callable[[NeighbourClient, str], Awaitable[ReceivedSummary]],
    ) -> None:
        results: list[FetchedSummary] = []
        get_time = asyncio.get_running_loop().time

        async def request_summaries(member: NeighbourClient) -> None:
            for origin_id in origin_ids:
                started_at = get_time()
                received = await request_summary(member, origin_id)
                results.append(FetchedSummary(origin_id, holder, received, get_time() - started_at))

        async def run_session() -> None:
            async with PeerGroup(self._learner) as peer_group:
                await peer_group.invite_holders([holder])
                await peer_group.map_members(request_summaries)

        self._last_started_at = get_time()
        task = asyncio.create_task(run_session())
        self._fetches[holder.id] = _SummaryFetch(holder, frozenset(origin_ids), task, results)
