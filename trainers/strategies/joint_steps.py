"""Joint steps: one small gradient from each neighbour, summed into a step on all labels.

A step waits only for a quorum. A slower neighbour's gradient joins a later step.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import median_low

from opl.protocol.errors import SessionClosedError
from opl.protocol.limits import MIN_BATCH_SIZE
from opl.protocol.messages import GradientRequest, WirePrecision
from opl.protocol.shards import compute_digest
from opl.trainers.core.evaluation import EvaluationMetrics
from opl.trainers.core.model import Array
from opl.trainers.strategies.candidate import CandidateModel
from opl.trainers.strategies.interface import LOCAL_HOLDER_ID, LinkEstimate
from opl.trainers.strategies.peer_group import (
    NeighbourClient,
    PeerGroup,
    create_fault_error,
    describe_out_of_scale,
)

# On a faster link, the bytes that int8 saves cost less than its rounding does.
_FAST_LINK_BYTES_PER_SECOND = 6e6
_MIN_STEP_SAMPLES = 64  # over all neighbours
# For slow links. A neighbour plans each batch size separately, and larger factors gain little.
_BATCH_GROWTH_FACTORS = (4, 2)
_TIMING_SMOOTHING = 0.2  # the weight of one gradient in the moving averages

_GRACE_FACTOR = 1.0  # once a quorum has replied, the rest get this multiple of the time so far
_STRAGGLER_ENTRY_LAG_STEPS = 2.0
_STRAGGLER_EXIT_LAG_STEPS = 1.0
_MAX_LAG_STEPS = 30  # a gradient that is more out of date is discarded
_DRAIN_TIMEOUT_SECONDS = 2.0  # for the gradients that are outstanding after the last step

_MAX_GRADIENT_RATIO = 100.0  # to the largest valid gradient so far
_MAX_INITIAL_REFERENCE_MAGNITUDE = 1e4
_MAX_STATISTIC_MAGNITUDE = 1e15  # its square still fits a float32

_MAX_INLINE_STEP_WEIGHTS = 200_000  # a step this small is quicker than a switch to a thread


def select_precision(link_estimates: Iterable[LinkEstimate]) -> WirePrecision:
    """Return int8 if any link is slow, and otherwise bfloat16."""
    if any(link.bytes_per_second < _FAST_LINK_BYTES_PER_SECOND for link in link_estimates):
        return "int8"
    return "bfloat16"


@dataclass
class GradientTiming:
    """Moving averages of how quickly one neighbour returns gradients."""

    gradient_count: int = 0
    latency_seconds: float = 0.0  # from a request to its gradient
    lag_steps: float = 0.0  # the steps taken in that time
    seconds_per_sample: float = math.inf  # the lowest compute time, without the transfer

    @property
    def participation_rate(self) -> float:
        """The fraction of steps that include a gradient of this neighbour."""
        return 1 / (1 + self.lag_steps)

    def record_gradient(
        self, latency_seconds: float, lag_steps: int, seconds_per_sample: float
    ) -> None:
        self.gradient_count += 1
        # The first gradient also loads and plans the model, so the second replaces its timing.
        weight = 1.0 if self.gradient_count <= 2 else _TIMING_SMOOTHING
        self.latency_seconds += weight * (latency_seconds - self.latency_seconds)
        self.lag_steps += weight * (lag_steps - self.lag_steps)
        self.seconds_per_sample = min(self.seconds_per_sample, seconds_per_sample)

    def select_batch_size(self, min_batch_size: int, transfer_seconds: float) -> int:
        """Return the largest multiple of `min_batch_size` that computes in `transfer_seconds`."""
        for factor in _BATCH_GROWTH_FACTORS:
            if factor * min_batch_size * self.seconds_per_sample <= transfer_seconds:
                return factor * min_batch_size
        return min_batch_size


@dataclass(frozen=True)
class _PendingGradient:
    member: NeighbourClient
    step_number: int
    requested_at: float
    share: float
    batch_size: int


@dataclass(frozen=True)
class _ReceivedGradient:
    member: NeighbourClient
    share: float
    values: Array


class JointStepRunner:
    """Trains `candidate` on the gradients of `peer_group`. Use it as an async context manager."""

    def __init__(
        self, peer_group: PeerGroup, candidate: CandidateModel, local_weight: float = 1.0
    ) -> None:
        """`local_weight` scales the share of the learner's own samples in each step."""
        self._peer_group = peer_group
        self._candidate = candidate
        self._local_weight = local_weight
        self._get_time = asyncio.get_running_loop().time
        self._pending: dict[asyncio.Task[tuple[Array, float]], _PendingGradient] = {}
        self._timings: defaultdict[str, GradientTiming] = defaultdict(GradientTiming)
        self._largest_magnitude = 0.0  # of the valid gradients so far

    async def __aenter__(self) -> "JointStepRunner":
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """On an orderly exit, wait briefly for outstanding gradients, so no reply is left unread.

        A member whose request has to be cancelled leaves the group, because its late reply would
        be taken for the answer to the next request.
        """
        try:
            if self._pending and error_type is None:
                await asyncio.wait(self._pending, timeout=_DRAIN_TIMEOUT_SECONDS)
                await self._pop_received_gradients()
        finally:
            for task in self._pending:
                task.cancel()
            await asyncio.gather(*self._pending, return_exceptions=True)
        if error_type is None:
            for pending in self._pending.values():
                await self._peer_group.remove_member(pending.member, None)

    @property
    def covers_all_labels(self) -> bool:
        return self._peer_group.covers_labels(self._candidate.model.head.labels)

    @property
    def precision(self) -> WirePrecision:
        return select_precision(member.link_estimate for member in self._peer_group.members)

    async def run_steps(self, end_step: int, is_interrupted: Callable[[], bool]) -> None:
        """Take steps up to `end_step`, unless interrupted or the group loses a label."""
        candidate = self._candidate
        precision = self.precision

        def take_step(updates: list[tuple[float, Array]]) -> bytes:
            candidate.apply_gradients(updates)
            return candidate.serialize_weights(precision)

        weights = candidate.serialize_weights(precision)
        while candidate.step_count < end_step and self.covers_all_labels and not is_interrupted():
            self._request_gradients(weights, precision)
            updates = await self._collect_gradients()
            if not updates:
                continue
            if candidate.layout.size <= _MAX_INLINE_STEP_WEIGHTS:
                weights = take_step(updates)
                continue
            step_task = asyncio.ensure_future(asyncio.to_thread(take_step, updates))
            try:
                weights = await asyncio.shield(step_task)
            finally:
                # A checkpoint follows a cancellation, and must not see partly updated weights.
                await step_task

    async def evaluate_candidate(self) -> None:
        """Record the score of the candidate's averaged weights on the held-out samples."""
        candidate = self._candidate
        blocks = candidate.progress.blocks
        weights = candidate.serialize_average()
        reports = await self._peer_group.map_members(
            lambda member: member.request_evaluation(candidate.model, blocks, weights)
        )
        if self.covers_all_labels:
            metrics = EvaluationMetrics.from_reports(reports.values())
            evaluator_ids = sorted(member.holder.id for member in reports)
            evaluators_digest = compute_digest(repr(evaluator_ids).encode())
            candidate.record_score(metrics.compute_score(metrics.labels), evaluators_digest)

    def _get_idle_members(self) -> list[NeighbourClient]:
        busy_members = {pending.member for pending in self._pending.values()}
        return [member for member in self._peer_group.members if member not in busy_members]

    def _request_gradients(self, weights: bytes, precision: WirePrecision) -> None:
        """Request a gradient from each idle member.

        Every label gets an equal share of the step, which its holders split by their sample
        counts and participation rates.
        """
        candidate = self._candidate
        labels = set(candidate.model.head.labels)
        expected_counts = self._count_expected_samples()
        transfer_seconds = self._estimate_round_trip_seconds(weights) if precision == "int8" else 0
        for member in self._get_idle_members():
            label_shares = {
                label: count / expected_counts[label]
                for label, count in member.labels.items()
                if label in labels
            }
            if not label_shares:
                continue
            total_share = sum(label_shares.values())
            step_share = total_share
            if member.holder.id == LOCAL_HOLDER_ID:
                step_share *= self._local_weight
            timing = self._timings[member.holder.id]
            sample_count = _MIN_STEP_SAMPLES * step_share * timing.participation_rate / len(labels)
            # Whole multiples, since a neighbour has to plan each batch size.
            min_batch_size = MIN_BATCH_SIZE * max(1, round(sample_count / MIN_BATCH_SIZE))
            request = GradientRequest(
                blocks=candidate.progress.blocks,
                batch=timing.select_batch_size(min_batch_size, transfer_seconds),
                shares={label: share / total_share for label, share in label_shares.items()},
                precision=precision,
            )
            task = asyncio.create_task(
                member.request_gradient(candidate.model, request, weights, candidate.layout)
            )
            self._pending[task] = _PendingGradient(
                member, candidate.step_count, self._get_time(), step_share, request.batch
            )

    def _count_expected_samples(self) -> dict[str, float]:
        """Return the group's sample counts by label, weighted by the participation rates."""
        counts: defaultdict[str, float] = defaultdict(float)
        for member in self._peer_group.members:
            for label, count in member.labels.items():
                counts[label] += count * self._timings[member.holder.id].participation_rate
        return counts

    def _estimate_round_trip_seconds(self, weights: bytes) -> float:
        """Return the transfer time of `weights` and a gradient on the slowest awaited link."""
        return max(
            member.link_estimate.estimate_transfer_seconds(2 * len(weights))
            for member in self._peer_group.get_responsive_members()
        )

    async def _collect_gradients(self) -> list[tuple[float, Array]]:
        """Wait for a quorum and briefly for the rest, and return (share, gradient) pairs."""
        started_at = self._get_time()
        deadline: float | None = None
        gradients: list[_ReceivedGradient] = []
        while self._pending and self.covers_all_labels:
            if deadline is not None and not self._expects_reply_before(deadline):
                break
            timeout_seconds = None if deadline is None else deadline - self._get_time()
            await asyncio.wait(
                self._pending, timeout=timeout_seconds, return_when=asyncio.FIRST_COMPLETED
            )
            gradients += await self._pop_received_gradients()
            if deadline is None and self._peer_group.is_quorum(self._get_idle_members()):
                now = self._get_time()
                deadline = now + _GRACE_FACTOR * (now - started_at)
        updates = await self._drop_invalid_gradients(gradients)
        return updates if self.covers_all_labels else []

    def _expects_reply_before(self, deadline: float) -> bool:
        """Return whether a member that was asked in this step usually replies by `deadline`."""
        if self._get_time() >= deadline:
            return False
        for pending in self._pending.values():
            latency_seconds = self._timings[pending.member.holder.id].latency_seconds
            is_current = pending.step_number == self._candidate.step_count
            if is_current and pending.requested_at + latency_seconds <= deadline:
                return True
        return False

    async def _pop_received_gradients(self) -> list[_ReceivedGradient]:
        """Take the finished requests, update their members' timings, and remove failed members."""
        gradients = []
        for task in [task for task in self._pending if task.done()]:
            pending = self._pending.pop(task)
            member = pending.member
            try:
                values, compute_seconds = task.result()
            except SessionClosedError as error:
                await self._peer_group.remove_member(member, error)
                continue
            lag_steps = self._candidate.step_count - pending.step_number
            timing = self._timings[member.holder.id]
            timing.record_gradient(
                latency_seconds=self._get_time() - pending.requested_at,
                lag_steps=min(lag_steps, _MAX_LAG_STEPS),
                seconds_per_sample=compute_seconds / pending.batch_size,
            )
            if member.is_straggler:
                member.is_straggler = timing.lag_steps > _STRAGGLER_EXIT_LAG_STEPS
            else:
                member.is_straggler = timing.lag_steps > _STRAGGLER_ENTRY_LAG_STEPS
            if lag_steps <= _MAX_LAG_STEPS:
                gradients.append(_ReceivedGradient(member, pending.share, values))
        return gradients

    async def _drop_invalid_gradients(
        self, gradients: list[_ReceivedGradient]
    ) -> list[tuple[float, Array]]:
        """Remove the senders of invalid `gradients`, and return the rest with their shares."""
        trained_size = self._candidate.layout.trained_size
        magnitudes = [_compute_magnitude(gradient.values[:trained_size]) for gradient in gradients]
        # Until one has been accepted, gradients can only be compared with each other.
        reference_magnitude = self._largest_magnitude or min(
            median_low(magnitudes or [0.0]), _MAX_INITIAL_REFERENCE_MAGNITUDE
        )
        max_magnitude = _MAX_GRADIENT_RATIO * max(1.0, reference_magnitude)
        updates = []
        for gradient, magnitude in zip(gradients, magnitudes, strict=True):
            if magnitude > max_magnitude:
                cause = describe_out_of_scale("magnitude", magnitude, max_magnitude)
            else:
                cause = self._describe_invalid_statistics(gradient.values)
            if cause:
                error = create_fault_error("gradient", cause)
                await self._peer_group.remove_member(gradient.member, error)
            else:
                self._largest_magnitude = max(self._largest_magnitude, magnitude)
                updates.append((gradient.share, gradient.values))
        return updates

    def _describe_invalid_statistics(self, values: Array) -> str:
        """Return what is wrong with the BatchNorm statistics in `values`, or an empty string."""
        layout = self._candidate.layout
        if not layout.statistic_names:
            return ""
        views = layout.create_views(values)
        for _, variance_name in layout.statistic_names:
            if (variance := views[variance_name].min()) < 0:
                return f"variance {variance_name} is {variance:.3g}, expected at least 0"
        magnitude = _compute_magnitude(values[layout.trained_size :])
        if magnitude > _MAX_STATISTIC_MAGNITUDE:
            return describe_out_of_scale("BatchNorm statistic", magnitude, _MAX_STATISTIC_MAGNITUDE)
        return ""


def _compute_magnitude(values: Array) -> float:
    """Return the largest absolute value, without copying `values`."""
    return float(max(values.max(initial=0), -values.min(initial=0)))
