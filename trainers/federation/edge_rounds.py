"""HierFAVG at an edge: several rounds of averaging within a group, for one round of a server."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from opl.protocol import messages as m
from opl.protocol.errors import OplError, SessionClosedError, UnavailableError
from opl.protocol.text import format_list
from opl.trainers.core.model import Array, Model
from opl.trainers.core.serialization import pack_bfloat16, unpack_bfloat16
from opl.trainers.core.summary import Summary, merge_summaries
from opl.trainers.core.weight_vector import UpdateLayout
from opl.trainers.federation.cost_forecast import RoundMeasurement
from opl.trainers.federation.schedule import ClientState
from opl.trainers.federation.selection import (
    PROBE_STEPS,
    PROBE_TIMEOUT_SECONDS,
    ClientAssignment,
    ClientSelector,
    RoundPlan,
    scale_partial_update,
)
from opl.trainers.strategies.interface import DataHolder, SessionLink
from opl.trainers.strategies.peer_group import (
    NeighbourClient,
    create_fault_error,
    validate_update_scale,
)

_T = TypeVar("_T")

_MAX_LOSS = 1e15  # so that one member cannot make the group's mean loss infinite
_MAX_SAMPLE_GROWTH = 2  # a member's data may have grown since its last profile
_SEED_INCREMENT = 0x9E3779B97F4A7C15  # per edge round: 2**64 divided by the golden ratio


@dataclass(frozen=True)
class EdgeRoundResult:
    """The plan of one edge round, and what the members reported."""

    plan: RoundPlan
    measurements: dict[str, RoundMeasurement]  # by ID, for the members that replied
    duration_seconds: float
    loss: float

    @property
    def forecast_errors(self) -> list[float]:
        """The error of each predicted compute time, relative to the measured time."""
        errors = []
        for assignment in self.plan.assignments:
            measurement = self.measurements.get(assignment.client.id)
            if assignment.predicted_seconds and measurement and measurement.compute_seconds:
                errors.append(abs(assignment.predicted_seconds / measurement.compute_seconds - 1))
        return errors


@dataclass(frozen=True)
class _MemberUpdate:
    weight_delta: Array
    measurement: RoundMeasurement
    loss: float


class CloudRound:
    """An edge's sessions with its group for one round of the server.

    Each member loads the model once. An edge round then sends only the difference from that
    model, which is never written to disk. A method that gets no reply from any member raises
    `SessionClosedError` with the latest failure.
    """

    def __init__(
        self,
        model: Model,
        get_members: Callable[[], Iterable[tuple[DataHolder, m.EdgeGroupMembership]]],
        open_session: Callable[[DataHolder], Awaitable[SessionLink]],
    ) -> None:
        self.model = model
        self.rounds: list[EdgeRoundResult] = []
        self._initial_model = model
        self._get_members = get_members
        self._open_session = open_session
        self._holders: dict[str, DataHolder] = {}
        self._links: dict[str, SessionLink] = {}
        self._delta_payload = b""  # `model` minus `_initial_model`, as bfloat16
        self._clock = asyncio.get_running_loop().time
        self._last_error = SessionClosedError(
            "nothing_to_offer",
            f"no node in the group shares the model's labels: {format_list(model.head.labels)}",
        )

    async def __aenter__(self) -> "CloudRound":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._close_links(list(self._links))

    @property
    def sample_counts(self) -> dict[str, int]:
        """The latest sample count of each member that has replied in any round."""
        return {
            client_id: measurement.sample_count
            for result in self.rounds
            for client_id, measurement in result.measurements.items()
        }

    @property
    def label_counts(self) -> Counter[str]:
        """The sample count of each label, over all members that have been in range."""
        counts: Counter[str] = Counter()
        for holder in self._holders.values():
            counts += Counter(self._get_shared_label_counts(holder))
        return counts

    async def run_edge_round(
        self, request: m.TrainRequest, selector: ClientSelector
    ) -> EdgeRoundResult:
        """Probe new members, train the selected ones, and average their updates into `model`."""
        clients = self._refresh_clients()
        if request.seed is not None:
            seed = (request.seed + len(self.rounds) * _SEED_INCREMENT) % (1 << 64)
            request = request.model_copy(update={"seed": seed})
        await self._probe_clients(selector.select_clients_to_probe(clients), request, selector)
        try:
            plan = selector.plan_round(clients, request.compute_step_count)
        except UnavailableError as error:
            cause = self._last_error
            detail = f"{error} ({cause})" if clients else str(cause)
            raise SessionClosedError(cause.reason, detail, cause.retry_after_seconds) from None
        selected_ids = {assignment.client.id for assignment in plan.assignments}
        await self._close_links(self._links.keys() - selected_ids)
        return await self._train_and_average(plan, request, selector)

    async def evaluate_model(self) -> list[dict[str, m.LabelMetrics]]:
        """Return each member's metrics for the initial model on its held-out samples."""
        model = self._initial_model
        return await self._query_members(lambda member: member.request_evaluation(model))

    async def compute_summary(self) -> Summary:
        """Return the summary of the whole group's samples under the initial model."""
        model = self._initial_model
        replies = await self._query_members(lambda member: member.request_summary(model))
        summaries = (summary for _, summary in replies)
        merged = await asyncio.to_thread(merge_summaries, summaries, model.trunk.architecture.width)
        assert merged
        return merged

    def _refresh_clients(self) -> list[ClientState]:
        """Record the members that share a label of the model, and return the available ones."""
        clients = []
        for holder, membership in self._get_members():
            labels = self._get_shared_label_counts(holder)
            if not labels:
                continue
            self._holders[holder.id] = holder
            if holder.is_available:
                clients.append(
                    ClientState(holder.id, labels, membership.thermal, membership.memory)
                )
            else:
                self._last_error = SessionClosedError(
                    "full", f"{holder.name} is not accepting sessions"
                )
        return clients

    def _get_shared_label_counts(self, holder: DataHolder) -> dict[str, int]:
        shared_labels = holder.labels.keys() - holder.private_labels
        model_labels = self._initial_model.head.labels
        return {label: holder.labels[label] for label in model_labels if label in shared_labels}

    async def _query_members(self, query: Callable[[NeighbourClient], Awaitable[_T]]) -> list[_T]:
        async def query_member(client: ClientState) -> _T:
            holder = self._holders[client.id]
            link = self._links[client.id] = await self._open_session(holder)
            return await query(NeighbourClient(holder, client.labels, link))

        coroutines = {client.id: query_member(client) for client in self._refresh_clients()}
        results, _ = await self._gather_results(coroutines, timeout_seconds=None)
        if not results:
            raise self._last_error
        return list(results.values())

    async def _probe_clients(
        self, clients: list[ClientState], request: m.TrainRequest, selector: ClientSelector
    ) -> None:
        async def probe_client(assignment: ClientAssignment) -> None:
            # The first step is not measured: it also starts the worker and plans the model.
            await self._request_update(replace(assignment, max_steps=1), request, 1)
            update = await self._request_update(assignment, request, len(clients))
            selector.record_measurement(assignment.client.id, update.measurement)

        assignments = {
            client.id: ClientAssignment(client, max_steps=PROBE_STEPS) for client in clients
        }
        coroutines = {
            client_id: probe_client(assignment) for client_id, assignment in assignments.items()
        }
        _, timed_out_ids = await self._gather_results(coroutines, PROBE_TIMEOUT_SECONDS)
        for client_id in timed_out_ids:
            selector.record_timeout(assignments[client_id], PROBE_TIMEOUT_SECONDS)

    async def _train_and_average(
        self, plan: RoundPlan, request: m.TrainRequest, selector: ClientSelector
    ) -> EdgeRoundResult:
        layout = UpdateLayout(self._initial_model, request.blocks)
        start_time = self._clock()
        # Updates are summed as they arrive, so that memory does not grow with the group.
        delta_sum = np.zeros(layout.size, np.float32)

        async def train_client(assignment: ClientAssignment) -> tuple[RoundMeasurement, float]:
            update = await self._request_update(assignment, request, len(plan.assignments))
            measurement, delta = update.measurement, update.weight_delta
            scale_partial_update(delta, layout, measurement.steps, measurement.full_steps)
            np.add(delta_sum, measurement.sample_count * delta, out=delta_sum)
            selector.record_measurement(assignment.client.id, measurement)
            return measurement, measurement.sample_count * update.loss

        assignments = {assignment.client.id: assignment for assignment in plan.assignments}
        coroutines = {
            client_id: train_client(assignment) for client_id, assignment in assignments.items()
        }
        results, timed_out_ids = await self._gather_results(
            coroutines, plan.timeout_seconds, is_strict=plan.is_strict
        )
        duration_seconds = self._clock() - start_time
        for client_id in timed_out_ids:
            selector.record_timeout(assignments[client_id], duration_seconds)
        if not results:
            raise self._last_error

        measurements = {client_id: measurement for client_id, (measurement, _) in results.items()}
        sample_count = sum(measurement.sample_count for measurement in measurements.values())
        mean_loss = sum(loss_sum for _, loss_sum in results.values()) / sample_count
        initial_weights = layout.flatten_weights(self._initial_model.weights)
        weights = layout.flatten_weights(self.model.weights) + delta_sum / np.float32(sample_count)
        self.model = self._initial_model.with_weights(layout.create_views(weights))
        self._delta_payload = pack_bfloat16(weights - initial_weights)
        result = EdgeRoundResult(plan, measurements, duration_seconds, mean_loss)
        self.rounds.append(result)
        return result

    async def _request_update(
        self, assignment: ClientAssignment, full_request: m.TrainRequest, download_count: int
    ) -> _MemberUpdate:
        """Train one member, and validate its reply.

        `download_count` members receive the weights concurrently over the edge's one link.
        """
        client = assignment.client
        steps = min(full_request.steps, assignment.max_steps or full_request.steps)
        request = full_request.model_copy(update={"steps": steps})
        reply, content, round_trip_seconds = await self._send_request(client.id, request)
        assert isinstance(reply, m.UpdateReply)

        layout = UpdateLayout(self._initial_model, request.blocks)
        try:
            weight_delta = unpack_bfloat16(content, layout.size)
        except OplError as error:
            raise create_fault_error("update", str(error)) from None
        validate_update_scale(weight_delta, layout.flatten_weights(self._initial_model.weights))
        _validate_update_reply(reply, client)
        if reply.proximal_mu != request.proximal_mu:
            raise SessionClosedError("unsupported", "FedProx needs a later release of opl")

        transfer_seconds = max(0.0, round_trip_seconds - reply.seconds)
        # A download shares the link with the others, so it takes `download_count` times as long
        # as an upload. The first round has no download.
        download_ratio = download_count if self._delta_payload else 0
        upload_seconds = transfer_seconds / (1 + download_ratio)
        measurement = RoundMeasurement(
            steps=request.compute_step_count(reply.samples),
            full_steps=full_request.compute_step_count(reply.samples),
            sample_count=reply.samples,
            compute_seconds=reply.seconds,
            thermal=client.thermal,
            download_seconds=transfer_seconds - upload_seconds,
            upload_seconds=upload_seconds,
            memory_bytes=reply.memory,
            joules=reply.joules,
        )
        return _MemberUpdate(weight_delta, measurement, reply.loss)

    async def _send_request(
        self, client_id: str, request: m.TrainRequest
    ) -> tuple[m.ComputeReply, bytes, float]:
        """Return the reply, its payload and the round-trip seconds. Open a session if needed."""

        async def send_timed_request() -> tuple[m.ComputeReply, bytes, float]:
            start_time = self._clock()
            reply, content = await self._links[client_id].send_request(request, self._delta_payload)
            return reply, content, self._clock() - start_time

        if client_id in self._links:
            try:
                return await send_timed_request()
            except SessionClosedError as error:
                if error.reason != "yield":
                    raise
                # Between two rounds the session was idle for too long, or its lease expired.
                await self._close_link(client_id)
        self._links[client_id] = await self._open_session(self._holders[client_id])
        await self._links[client_id].load_model(self._initial_model)
        return await send_timed_request()

    async def _gather_results(
        self,
        coroutines: dict[str, Coroutine[Any, Any, _T]],
        timeout_seconds: float | None,
        *,
        is_strict: bool = True,
    ) -> tuple[dict[str, _T], list[str]]:
        """Run one coroutine per client ID. Return the results, and the IDs that timed out.

        Unless `is_strict`, the timeout restarts while fewer than half have finished. The session
        of each member that fails or times out is closed.
        """
        tasks = {
            client_id: asyncio.create_task(coroutine) for client_id, coroutine in coroutines.items()
        }
        try:
            while tasks:
                done, _ = await asyncio.wait(tasks.values(), timeout=timeout_seconds)
                if is_strict or 2 * len(done) >= len(tasks):
                    break
        finally:
            timed_out_ids = [client_id for client_id, task in tasks.items() if task.cancel()]
            outcomes = await asyncio.gather(*tasks.values(), return_exceptions=True)

        results = {}
        for client_id, outcome in zip(tasks, outcomes, strict=True):
            name = self._holders[client_id].name
            if client_id in timed_out_ids:
                self._last_error = SessionClosedError(
                    "full", f"{name} missed the deadline of {timeout_seconds:g} s"
                )
                await self._close_link(client_id)
            elif isinstance(outcome, SessionClosedError):
                self._last_error = SessionClosedError(
                    outcome.reason, f"{name}: {outcome}", outcome.retry_after_seconds
                )
                await self._close_link(client_id, outcome)
            else:
                results[client_id] = tasks[client_id].result()
        return results, timed_out_ids

    async def _close_links(self, client_ids: Iterable[str]) -> None:
        await asyncio.gather(*(self._close_link(client_id) for client_id in client_ids))

    async def _close_link(self, client_id: str, error: SessionClosedError | None = None) -> None:
        if link := self._links.pop(client_id, None):
            await link.close(error)


def _validate_update_reply(reply: m.UpdateReply, client: ClientState) -> None:
    max_samples = _MAX_SAMPLE_GROWTH * sum(client.labels.values())
    if not 0 < reply.samples <= max_samples:
        raise create_fault_error(
            "update", f"sample count must be 1 to {max_samples}, got {reply.samples}"
        )
    if abs(reply.loss) > _MAX_LOSS:
        raise create_fault_error(
            "update", f"loss magnitude must be at most {_MAX_LOSS:g}, got {reply.loss:g}"
        )
