"""A learner's sessions with holders: validated requests to one, and groups of several."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from opl.protocol import messages
from opl.protocol.errors import InvalidInputError, OplError, SessionClosedError
from opl.protocol.relay import RelayRequest, SummaryStatement
from opl.protocol.shards import compute_digest
from opl.trainers.core.model import Array, Model, Trunk
from opl.trainers.core.serialization import unpack_bfloat16
from opl.trainers.core.summary import Summary, merge_summaries, select_compact_rank
from opl.trainers.core.weight_vector import UpdateLayout
from opl.trainers.strategies.interface import (
    LOCAL_HOLDER_ID,
    DataHolder,
    LearnerContext,
    LinkEstimate,
    SessionLink,
    StoredModel,
    SummaryEntry,
    SummarySource,
)
from opl.trainers.strategies.relay import build_signed_source, decode_summary

_ResultT = TypeVar("_ResultT")

_MAX_SUMMARY_TRANSFER_SECONDS = 6.0
_MAX_SUMMARY_CONTACT_FRACTION = 1 / 3  # of the contact's remaining time
_MAX_UPDATE_SCALE = 100.0  # times the largest weight
_QUORUM_FRACTION = 0.4  # of a label's samples, so that one of two similar holders is enough


class ReceivedSummary(NamedTuple):
    source: SummarySource
    summary: Summary
    payload: bytes = b""  # if `source` has a statement


def get_goal_label_counts(learner: LearnerContext, holder: DataHolder) -> dict[str, int]:
    is_goal_label = learner.options.is_goal_label
    return {label: count for label, count in holder.labels.items() if is_goal_label(label)}


def get_goal_holders(learner: LearnerContext) -> list[DataHolder]:
    """Return the holders in range that have a label of the learner's goal."""
    return [holder for holder in learner.get_holders() if get_goal_label_counts(learner, holder)]


def get_auxiliary_labels(learner: LearnerContext, holder: DataHolder) -> list[str]:
    """Return labels of a peer outside the goal, against which its goal labels can be checked.

    There are at most as many as the peer has goal labels.
    """
    if holder.id == LOCAL_HOLDER_ID:
        return []
    goal_counts = get_goal_label_counts(learner, holder)
    other_labels = holder.labels.keys() - goal_counts.keys() - set(learner.options.retired)
    return sorted(other_labels)[: len(goal_counts)]


def filter_by_transfer_time(
    holders: Iterable[DataHolder], size_bytes: float, max_seconds: float
) -> list[DataHolder]:
    """Return the holders whose link can transfer `size_bytes` within `max_seconds`."""
    return [
        holder
        for holder in holders
        if holder.link_estimate.estimate_transfer_seconds(size_bytes) <= max_seconds
    ]


def select_summary_rank(link_estimate: LinkEstimate, label_count: int, width: int) -> int | None:
    """Return the rank of the compact summary that fits the link, or None if a full one does."""
    transfer_seconds = min(
        _MAX_SUMMARY_TRANSFER_SECONDS, _MAX_SUMMARY_CONTACT_FRACTION * link_estimate.seconds_left
    )
    budget_bytes = link_estimate.bytes_per_second * transfer_seconds
    return select_compact_rank(budget_bytes, label_count, width)


def create_fault_error(subject: str, cause: str) -> SessionClosedError:
    """Return the error that ends a session over an invalid reply. The peer receives its text."""
    return SessionClosedError("fault", f"the {subject} was dropped: {cause}")


def describe_out_of_scale(quantity: str, value: float, max_value: float) -> str:
    return f"{quantity} {value:.3g} is out of scale, expected at most {max_value:.3g}"


def validate_update_scale(update: Array, weights: Array) -> None:
    """Raise a fault if `update` is implausibly large for `weights`."""
    magnitude = np.abs(update).max()
    max_magnitude = _MAX_UPDATE_SCALE * max(1.0, np.abs(weights).max())
    if magnitude > max_magnitude:
        cause = describe_out_of_scale("magnitude", magnitude, max_magnitude)
        raise create_fault_error("update", cause)


@contextmanager
def _translate_to_fault(subject: str) -> Iterator[None]:
    try:
        yield
    except OplError as error:
        raise create_fault_error(subject, str(error)) from None


class NeighbourClient:
    """Sends requests in one session, and raises `SessionClosedError` for an invalid reply."""

    def __init__(self, holder: DataHolder, labels: Mapping[str, int], link: SessionLink) -> None:
        self.holder = holder
        self.labels = labels  # the sample counts of the labels that the learner uses
        self.link = link
        self.link_estimate = holder.link_estimate
        self.is_straggler = False  # if true, its group leaves it out where a quorum allows
        self._loaded_model: Model | None = None
        self._request_lock = asyncio.Lock()  # a session takes one request at a time

    async def request_summary(
        self, model: Model, augmented: bool = False, auxiliary_labels: Iterable[str] = ()
    ) -> SummaryEntry:
        """Return the result of `request_relayable_summary` without what only a relay needs."""
        source, summary, _ = await self.request_relayable_summary(
            model, augmented, auxiliary_labels
        )
        return replace(source, statement=None), summary

    async def request_relayable_summary(
        self, model: Model, augmented: bool, auxiliary_labels: Iterable[str]
    ) -> ReceivedSummary:
        """Request a summary. It has `auxiliary_labels` only if a full one with them fits."""
        holder = self.holder
        width = model.trunk.architecture.width
        labels = dict(self.labels)
        rank = select_summary_rank(self.link_estimate, len(labels), width)
        auxiliary_counts = {label: holder.labels[label] for label in auxiliary_labels}
        total_label_count = len(labels) + len(auxiliary_counts)
        if select_summary_rank(self.link_estimate, total_label_count, width) is None:
            labels |= auxiliary_counts
        request = messages.SummaryRequest(labels=tuple(sorted(labels)), varied=augmented, rank=rank)
        reply, payload = await self._send_request(model, request)
        assert isinstance(reply, messages.SummaryReply)
        with _translate_to_fault("summary"):
            if unexpected_labels := reply.counts.keys() - labels.keys():
                raise InvalidInputError(f"label {min(unexpected_labels)!r:.80} was not requested")
            summary = await asyncio.to_thread(decode_summary, reply.counts, payload, width, rank)
            if reply.statement is None:
                source = SummarySource(
                    holder.data_version,
                    labels,
                    summary.magnitude,
                    rank,
                    removal_token=holder.removal_token,
                )
                return ReceivedSummary(source, summary)
            source = await asyncio.to_thread(
                build_signed_source, reply.statement, payload, summary, holder.id, model.trunk, rank
            )
        # The profile may lag behind the statement, and it is the profile that is compared later.
        source = replace(source, version=holder.data_version, labels=labels)
        return ReceivedSummary(source, summary, payload)

    async def request_complete_summary(self, model: Model, augmented: bool) -> ReceivedSummary:
        """Request a summary of the learner's own samples, the held-out ones included."""
        source, training_summary = await self.request_summary(model, augmented)
        request = messages.SummaryRequest(labels=tuple(sorted(self.labels)), held_out=True)
        reply, payload = await self._send_request(model, request)
        assert isinstance(reply, messages.SummaryReply)
        if not reply.counts:
            return ReceivedSummary(source, training_summary)
        width = training_summary.width
        held_out_summary = Summary.from_bytes(reply.counts, payload, width)
        summary = await asyncio.to_thread(
            merge_summaries, (training_summary, held_out_summary), width
        )
        assert summary
        return ReceivedSummary(replace(source, magnitude=summary.magnitude), summary)

    async def request_relayed_summary(
        self, trunk: Trunk, origin: str, compact: bool
    ) -> ReceivedSummary:
        """Request the summary of `origin` that the holder offers."""
        request = RelayRequest(trunk=trunk.digest, origin=origin, compact=compact)
        async with self._request_lock:
            document, payload = await self.link.fetch_relayed_summary(request)
        with _translate_to_fault("relayed summary"):
            statement = SummaryStatement.from_signed(document)
            rank = 0 if compact and statement.rank is None else statement.rank
            summary = await asyncio.to_thread(
                decode_summary, statement.counts, payload, trunk.architecture.width, rank
            )
            source = await asyncio.to_thread(
                build_signed_source, document, payload, summary, origin, trunk, rank
            )
        return ReceivedSummary(source, summary, payload)

    async def request_update(
        self,
        model: Model,
        request: messages.GradientRequest | messages.TrainRequest,
        weights: bytes,
        weight_count: int,
    ) -> Array:
        """Return the reply's `weight_count` bfloat16 values: a gradient or a weight change."""
        _, payload = await self._send_request(model, request, weights)
        with _translate_to_fault("update"):
            return unpack_bfloat16(payload, weight_count)

    async def request_gradient(
        self, model: Model, request: messages.GradientRequest, weights: bytes, layout: UpdateLayout
    ) -> tuple[Array, float]:
        """Return a gradient, and the seconds that the neighbour spent computing it."""
        reply, payload = await self._send_request(model, request, weights)
        with _translate_to_fault("update"):
            return layout.unpack_values(payload, request.precision), reply.seconds

    async def request_evaluation(
        self, model: Model, blocks: tuple[str, ...] = (), weights: bytes = b""
    ) -> dict[str, messages.LabelMetrics]:
        """Return the held-out metrics of `model`, with `weights` for its `blocks` if given."""
        common_labels = self.labels.keys() & set(model.head.labels)
        if not common_labels:
            return {}
        request = messages.EvaluationRequest(blocks=blocks)
        reply, _ = await self._send_request(model, request, weights)
        assert isinstance(reply, messages.EvaluationReply)
        return {label: metrics for label, metrics in reply.labels.items() if label in common_labels}

    async def fetch_served_model(self, reference_model: StoredModel) -> Model:
        """Fetch the peer's served model, which must have the graph of `reference_model`."""
        model = await self.link.fetch_model()
        graph_digest = compute_digest(model.trunk.graph)
        if graph_digest != reference_model.graph:
            cause = f"graph digest is {graph_digest:.12}, expected {reference_model.graph:.12}"
            raise create_fault_error("model", cause)
        if model.trunk.architecture.blocks != reference_model.architecture.blocks:
            cause = f"the blocks of graph {graph_digest:.12} differ from the learner's"
            raise create_fault_error("model", cause)
        return model

    async def _send_request(
        self, model: Model, request: messages.ComputeRequest, payload: bytes = b""
    ) -> tuple[messages.ComputeReply, bytes]:
        async with self._request_lock:
            if model is not self._loaded_model:
                await self.link.load_model(model)
                self._loaded_model = model
            return await self.link.send_request(request, payload)


class PeerGroup:
    """The holders that a learner is in session with at one time. Any may leave at any moment.

    Leaving the context closes every session.
    """

    def __init__(self, learner: LearnerContext, busy_holder_ids: Container[str] = ()) -> None:
        """`busy_holder_ids` are not invited, since that would end another session with them."""
        self._learner = learner
        self._busy_holder_ids = busy_holder_ids
        self.members: list[NeighbourClient] = []

    async def __aenter__(self) -> "PeerGroup":
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(self.remove_member(member, None) for member in list(self.members)))

    @property
    def description(self) -> str:
        """A phrase for activities, such as "alone" or "with 3 nodes"."""
        if len(self.members) != 1:
            return f"with {len(self.members)} nodes"
        holder = self.members[0].holder
        return "alone" if holder.id == LOCAL_HOLDER_ID else f"with {holder.name}"

    def covers_labels(self, labels: Iterable[str]) -> bool:
        return {label for member in self.members for label in member.labels}.issuperset(labels)

    def count_samples_by_label(
        self, members: Iterable[NeighbourClient] | None = None
    ) -> Counter[str]:
        """Return the total sample counts of `members`, or by default of the whole group."""
        counts: Counter[str] = Counter()
        for member in self.members if members is None else members:
            counts.update(member.labels)
        return counts

    def is_quorum(self, subset: Iterable[NeighbourClient]) -> bool:
        """Return whether `subset` holds enough samples of every label to represent the group."""
        subset_counts = self.count_samples_by_label(subset)
        return all(
            subset_counts[label] >= _QUORUM_FRACTION * count
            for label, count in self.count_samples_by_label().items()
        )

    def get_responsive_members(self) -> list[NeighbourClient]:
        """Return the members that are not stragglers if they are a quorum, and otherwise all."""
        responsive_members = [member for member in self.members if not member.is_straggler]
        return responsive_members if self.is_quorum(responsive_members) else list(self.members)

    async def invite_holders(
        self, holders: Iterable[DataHolder], *, include_all_labels: bool = False
    ) -> None:
        """Add the `holders` that accept, and update the link estimates of existing members.

        A member's labels are limited to the goal, unless `include_all_labels` is set.
        """

        async def invite_holder(holder: DataHolder) -> None:
            try:
                link = await self._learner.open_session(holder)
            except SessionClosedError:
                return
            goal_counts = get_goal_label_counts(self._learner, holder)
            labels = holder.labels if include_all_labels else goal_counts
            self.members.append(NeighbourClient(holder, labels, link))

        new_holders = {holder.id: holder for holder in holders}
        for member in self.members:
            if current_holder := new_holders.pop(member.holder.id, None):
                member.link_estimate = current_holder.link_estimate
        await asyncio.gather(
            *(
                invite_holder(holder)
                for holder in new_holders.values()
                if holder.is_available and holder.id not in self._busy_holder_ids
            )
        )

    async def map_members(
        self, operation: Callable[[NeighbourClient], Awaitable[_ResultT]]
    ) -> dict[NeighbourClient, _ResultT]:
        """Run `operation` on the responsive members concurrently, and return the results.

        A member whose session ends is removed, and has no result.
        """
        results: dict[NeighbourClient, _ResultT] = {}

        async def run_operation(member: NeighbourClient) -> None:
            try:
                results[member] = await operation(member)
            except SessionClosedError as error:
                await self.remove_member(member, error)

        await asyncio.gather(*map(run_operation, self.get_responsive_members()))
        return results

    async def remove_member(
        self, member: NeighbourClient, error: SessionClosedError | None
    ) -> None:
        """Close the session of `member`. An `error` of None is an orderly end."""
        if member in self.members:
            self.members.remove(member)
            await member.link.close(error)
