"""Decides which summaries to fetch, from whom and when, and which ones must be deleted."""

import asyncio
import math
from collections import Counter
from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from opl.protocol.messages import RelayOffer
from opl.protocol.relay import DataAnnouncement
from opl.trainers.strategies.interface import (
    Contributor,
    DataHolder,
    LearnerContext,
    StoredModel,
    SummarySource,
)
from opl.trainers.strategies.peer_group import (
    get_goal_holders,
    get_goal_label_counts,
    select_summary_rank,
)
from opl.trainers.strategies.relay import build_relay_offer
from opl.trainers.strategies.state import has_significant_change

_MIN_RANK_GROWTH = 4  # the factor by which a compact summary must grow to be worth a new transfer
_MAX_RELAYS_PER_SESSION = 4  # they are all in memory until the session ends
# How long a node waits for a summary of which it has heard. If the old one includes withdrawn
# samples, that is then deleted without a replacement.
_REPLACEMENT_TIMEOUT_SECONDS = 20.0
_MAX_REPLACEMENT_SECONDS = 300.0  # while the holder or a relay is still working on the replacement

# Small additions are rate-limited, so that a growing log does not wear out every board's SD card.
# A fetch adds a multiple of its duration, within these bounds, to a debt that decays in real time.
_DEBT_FACTOR = 20
_MIN_FETCH_DEBT_SECONDS = 60.0
_MAX_FETCH_DEBT_SECONDS = 600.0
_MAX_DEBT_SECONDS = 200 * _MIN_FETCH_DEBT_SECONDS
# Rows that add less than this fraction to each label are fetched at this interval.
_MIN_LOG_GROWTH_FRACTION = 1e-4
_LOG_INTERVAL_SECONDS = 60.0


class _Deadline(NamedTuple):
    source: SummarySource | None  # the summary that is out of date, or None if it is missing
    started_at: float
    expires_at: float


class SummarySchedule:
    """Compares the `sources` of the summaries of `model` with what their holders now have."""

    def __init__(
        self, learner: LearnerContext, model: StoredModel, external_holder_ids: Collection[str]
    ) -> None:
        self.model = model
        self.sources: dict[str, SummarySource] = {}
        self.withdrawals_only = False  # whether to ignore every change that removes no sample
        self._learner = learner
        self._external_holder_ids = external_holder_ids
        self._debt_end_times: dict[str, float] = {}
        self._fetch_times: dict[str, float] = {}
        self._deadlines: dict[str, _Deadline] = {}  # by holder ID

    def record_fetch(self, holder_id: str, duration_seconds: float) -> None:
        debt_seconds = min(
            max(_DEBT_FACTOR * duration_seconds, _MIN_FETCH_DEBT_SECONDS), _MAX_FETCH_DEBT_SECONDS
        )
        now = _get_time()
        end_time = max(now, self._debt_end_times.get(holder_id, now)) + debt_seconds
        self._debt_end_times[holder_id] = min(end_time, now + _MAX_DEBT_SECONDS + debt_seconds)
        self._fetch_times[holder_id] = now

    def get_due_holders(self) -> list[DataHolder]:
        """Return the holders in range whose summary is to be fetched now."""
        holders = get_goal_holders(self._learner)
        return [holder for holder in holders if self._get_delay_seconds(holder) == 0]

    def get_seconds_until_due(self) -> float | None:
        """Return the time until the next summary becomes due, or None if none will."""
        delays = map(self._get_delay_seconds, get_goal_holders(self._learner))
        return min(filter(None, delays), default=None)

    def find_awaited_summary(self) -> tuple[str, float | None] | None:
        """Return the name of a holder whose data is newer than its summary, and when to look again.

        A holder out of range counts until its deadline, or while a peer offers its summary.
        """
        for holder in get_goal_holders(self._learner):
            source = self.sources.get(holder.id)
            is_stale = source is None or source.version != holder.data_version
            if is_stale and (delay_seconds := self._get_delay_seconds(holder)) is not None:
                return holder.name, delay_seconds or self._get_seconds_to_deadline(holder.id)
        contributors = self._learner.get_contributors()
        for holder in self._learner.get_holders():
            for origin_id in self.select_relay_requests(holder, ()):
                return contributors[origin_id].announcement.name, None
        for holder_id in self._deadlines:
            if seconds := self._get_seconds_to_deadline(holder_id):
                contributor = contributors.get(holder_id)
                return contributor.announcement.name if contributor else holder_id, seconds
        return None

    def select_relay_requests(
        self, relay: DataHolder, pending_origin_ids: Container[str]
    ) -> dict[str, bool]:
        """Return the origins whose summaries to request from `relay`, and whether compact."""
        offers = {
            origin_id: offer
            for origin_id, offer in relay.relay_offers.get(self.model.trunk, {}).items()
            if origin_id != self._learner.id
            and (
                origin_id not in self.sources or offer > build_relay_offer(self.sources[origin_id])
            )
        }
        if not offers or not self._learner.options.relay:
            return {}
        direct_ids = {holder.id for holder in self._learner.get_holders() if holder.is_available}
        summarised_counts = self.count_summarised_samples()
        free_count = self._learner.store.max_absent_summaries - len(self.find_absent_holder_ids())
        candidates = []
        for origin_id, announcement in self._iter_usable_announcements():
            offer = offers.get(origin_id)
            if offer is None or origin_id in direct_ids or origin_id in pending_origin_ids:
                continue
            width = self.model.architecture.width
            is_compact = not offer.is_full or (
                select_summary_rank(relay.link_estimate, offer.label_count, width) is not None
            )
            if self._is_improvement(offer._replace(is_full=not is_compact), announcement):
                gain = sum(
                    count / (count + summarised_counts[label])
                    for label, count in self._get_goal_counts(announcement).items()
                )
                candidates.append((origin_id not in self.sources, -gain, origin_id, is_compact))
        requests: dict[str, bool] = {}
        contributors = self._learner.get_contributors()
        for is_new, _, origin_id, is_compact in sorted(candidates):
            goal_labels = self._get_goal_counts(contributors[origin_id].announcement).keys()
            # Beyond the quota, a summary that adds no label would only evict another.
            if is_new and free_count <= 0 and goal_labels <= summarised_counts.keys():
                continue
            free_count -= is_new
            requests[origin_id] = is_compact
            if len(requests) == _MAX_RELAYS_PER_SESSION:
                break
        return requests

    def find_retractions(self, pending_origin_ids: Container[str]) -> set[str]:
        """Return the holders whose summary must be deleted now, and start the others' deadlines."""
        holders = {holder.id: holder for holder in self._learner.get_holders()}
        contributors = self._learner.get_contributors()
        retracted_ids = {
            holder_id
            for holder_id in self.sources
            if holder_id in self._learner.blocked_peer_ids
            or (holder_id in contributors and contributors[holder_id].is_forgotten)
        }
        withdrawn_ids = self.find_withdrawn_holder_ids()
        for holder_id in withdrawn_ids:
            if (holder := holders.get(holder_id)) and holder.data_version:
                remaining_counts = get_goal_label_counts(self._learner, holder)
            else:
                remaining_counts = self._get_goal_counts(contributors[holder_id].announcement)
            if not remaining_counts:
                retracted_ids.add(holder_id)
        self._update_deadlines(withdrawn_ids | self._find_expected_relays(holders))
        for holder_id in withdrawn_ids:
            if self._is_replacement_in_progress(holder_id, holders):
                self._extend_deadline(holder_id)
        return retracted_ids | {
            holder_id
            for holder_id in withdrawn_ids
            if holder_id not in pending_origin_ids and not self._get_seconds_to_deadline(holder_id)
        }

    def find_withdrawn_holder_ids(self) -> set[str]:
        """Return the holders whose summary includes a sample that they have withdrawn."""
        holders = {holder.id: holder for holder in self._learner.get_holders()}
        contributors = self._learner.get_contributors()
        return {
            holder_id
            for holder_id, source in self.sources.items()
            if includes_withdrawn_samples(
                source, holders.get(holder_id), contributors.get(holder_id)
            )
        }

    def find_absent_holder_ids(self) -> list[str]:
        """Return the nodes out of range that have a summary, oldest summary first."""
        exempt_ids = {holder.id for holder in self._learner.get_holders()}
        exempt_ids.update(self._external_holder_ids)
        return [holder_id for holder_id in self.sources if holder_id not in exempt_ids]

    def count_summarised_samples(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for source in self.sources.values():
            counts.update(source.labels)
        return counts

    def _get_goal_counts(self, announcement: DataAnnouncement) -> dict[str, int]:
        is_goal_label = self._learner.options.is_goal_label
        labels = announcement.labels
        return {label: count for label, count in labels.items() if count and is_goal_label(label)}

    def _iter_usable_announcements(self) -> Iterator[tuple[str, DataAnnouncement]]:
        """Yield the announcements of the origins whose summaries this node may use."""
        for origin_id, contributor in self._learner.get_contributors().items():
            announcement = contributor.announcement
            is_blocked = (
                origin_id in self._learner.blocked_peer_ids
                or self._learner.id in announcement.blocked
            )
            if not (is_blocked or contributor.is_forgotten) and self._get_goal_counts(announcement):
                yield origin_id, announcement

    def _is_improvement(self, offer: RelayOffer, announcement: DataAnnouncement) -> bool:
        source = self.sources.get(announcement.origin)
        if offer.counter < announcement.withdrawal_counter:
            return False
        if self.withdrawals_only:
            return source is not None and source.counter < announcement.withdrawal_counter
        if source is None:
            return True
        # For the same data, only a summary with more labels or in full is worth its transfer.
        is_same_data = source.version == announcement.data_version
        stored_offer = build_relay_offer(source)
        return offer > stored_offer and (not is_same_data or offer[1:] > stored_offer[1:])

    def _find_expected_relays(self, holders: Mapping[str, DataHolder]) -> set[str]:
        """Return the origins out of range whose newer summary a peer is likely to offer soon."""
        trunk = self.model.trunk
        has_relay = any(trunk in holder.relay_offers for holder in holders.values())
        if not (has_relay and self._learner.options.relay) or self.withdrawals_only:
            return set()
        has_room = len(self.find_absent_holder_ids()) < self._learner.store.max_absent_summaries
        expected_ids = set()
        for origin_id, announcement in self._iter_usable_announcements():
            if origin_id in holders or not announcement.counter:
                continue
            if (source := self.sources.get(origin_id)) is None:
                is_expected = has_room
            else:
                is_newer = source.counter < announcement.counter
                is_expected = is_newer and source.version != announcement.data_version
            if is_expected:
                expected_ids.add(origin_id)
        return expected_ids

    def _update_deadlines(self, holder_ids: set[str]) -> None:
        deadlines, now = {}, _get_time()
        for holder_id in sorted(holder_ids):
            source = self.sources.get(holder_id)
            deadline = _Deadline(source, now, now + _REPLACEMENT_TIMEOUT_SECONDS)
            previous = self._deadlines.get(holder_id)
            # A summary that was deleted at its deadline is not awaited a second time.
            deadlines[holder_id] = (
                previous if previous and source in (previous.source, None) else deadline
            )
        self._deadlines = deadlines

    def _is_replacement_in_progress(
        self, origin_id: str, holders: Mapping[str, DataHolder]
    ) -> bool:
        """Return whether the origin, or else a possible relay, is reading data or summaries."""
        if origin := holders.get(origin_id):
            return origin.is_updating
        return self._learner.options.relay and any(
            holder.is_updating and self.model.trunk in holder.relay_offers
            for holder in holders.values()
        )

    def _extend_deadline(self, holder_id: str) -> None:
        deadline = self._deadlines[holder_id]
        expires_at = min(
            _get_time() + _REPLACEMENT_TIMEOUT_SECONDS,
            deadline.started_at + _MAX_REPLACEMENT_SECONDS,
        )
        self._deadlines[holder_id] = deadline._replace(expires_at=expires_at)

    def _get_seconds_to_deadline(self, holder_id: str) -> float | None:
        """Return None if there is no deadline, or it has passed."""
        deadline = self._deadlines.get(holder_id)
        return (max(0.0, deadline.expires_at - _get_time()) or None) if deadline else None

    def _get_delay_seconds(self, holder: DataHolder) -> float | None:
        """Return the time until the summary of `holder` is due, or None if it is up to date."""
        source = self.sources.get(holder.id)
        contributor = self._learner.get_contributors().get(holder.id)
        if source and includes_withdrawn_samples(source, holder, contributor):
            return 0
        if self.withdrawals_only:
            return None
        if source is None:
            return 0
        if has_significant_change(source.labels, get_goal_label_counts(self._learner, holder)):
            return 0
        if source.version != holder.data_version:
            debt_seconds = self._debt_end_times.get(holder.id, -math.inf) - _get_time()
            return max(
                0, debt_seconds - _MAX_DEBT_SECONDS, self._get_log_delay_seconds(holder, source)
            )
        if holder.signs_summaries and not source.counter and holder.id not in self._fetch_times:
            return 0  # only a signed summary can be relayed
        return self._get_upgrade_delay_seconds(holder, source)

    def _get_log_delay_seconds(self, holder: DataHolder, source: SummarySource) -> float:
        """Return the time for which a few more rows of a large log are not worth a new head."""
        is_tabular = self.model.architecture.recipe.kind in ("rows", "series")
        counts = get_goal_label_counts(self._learner, holder)
        has_grown = sum(counts.values()) > sum(source.labels.get(label, 0) for label in counts)
        is_significant = has_significant_change(source.labels, counts, _MIN_LOG_GROWTH_FRACTION)
        if is_significant or not (is_tabular and has_grown):
            return 0
        return self._fetch_times.get(holder.id, -math.inf) + _LOG_INTERVAL_SECONDS - _get_time()

    def _get_upgrade_delay_seconds(self, holder: DataHolder, source: SummarySource) -> float | None:
        """Return the time until a much fuller summary than a compact `source` fits the link."""
        if source.rank is None:
            return None
        min_rank = _MIN_RANK_GROWTH * (source.rank + 1)
        current_link = holder.link_estimate
        # A contact that outlasts its expected end no longer limits the size of a summary.
        lasting_link = replace(current_link, seconds_left=math.inf)
        for delay_seconds, link in ((0.0, current_link), (current_link.seconds_left, lasting_link)):
            rank = select_summary_rank(link, len(source.labels), self.model.architecture.width)
            if rank is None or rank > min_rank:
                return delay_seconds
        return None


def includes_withdrawn_samples(
    source: SummarySource, holder: DataHolder | None, contributor: Contributor | None = None
) -> bool:
    """Return whether `source` has a sample that its holder, in range or not, no longer offers."""
    if holder and holder.data_version == source.version:
        return False
    if contributor and contributor.announcement.counter > source.counter:
        announcement = contributor.announcement
        if announcement.data_version != source.version and (
            0 < source.counter < announcement.withdrawal_counter
            or _has_fewer_samples(announcement.labels, source)
        ):
            return True
    if holder is None or not holder.data_version:
        return False
    return _has_new_removal_token(holder.removal_token, source) or _has_fewer_samples(
        holder.labels, source
    )


def is_withdrawal(previous: SummarySource, current: SummarySource) -> bool:
    """Return whether the summary `previous` has a sample that its replacement lacks."""
    remaining_labels = {**previous.labels, **current.labels}  # a label may only have left the goal
    return previous.version != current.version and (
        0 < previous.counter < current.withdrawal_counter
        or _has_new_removal_token(current.removal_token, previous)
        or _has_fewer_samples(remaining_labels, previous)
    )


def _has_new_removal_token(removal_token: str, source: SummarySource) -> bool:
    return bool(source.removal_token) and removal_token != source.removal_token


def _has_fewer_samples(labels: Mapping[str, int], source: SummarySource) -> bool:
    """A count also falls when samples are withheld, so it matters only without better evidence."""
    if source.counter or source.removal_token:
        return not labels.keys() >= source.labels.keys()
    return any(labels.get(label, 0) < count for label, count in source.labels.items())


def _get_time() -> float:
    return asyncio.get_running_loop().time()
