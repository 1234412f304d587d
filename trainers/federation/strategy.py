"""Client selection as a Flower strategy, for servers only. It needs the extra `flower`."""

from collections.abc import Iterable
from dataclasses import replace
from logging import INFO, WARNING
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.common.logger import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy
from pydantic import ValidationError

from opl.protocol.errors import UnavailableError
from opl.trainers.federation import costs
from opl.trainers.federation.cost_forecast import RoundMeasurement
from opl.trainers.federation.polling import override_exchange, send_and_poll_replies
from opl.trainers.federation.schedule import ClientState
from opl.trainers.federation.selection import (
    PROBE_STEPS,
    PROBE_TIMEOUT_SECONDS,
    ClientAssignment,
    ClientSelector,
    RoundPlan,
)
from opl.trainers.federation.selection_options import SelectionOptions

_MAX_REPORTED_SAMPLES = 1e12


class Selecting(Strategy):
    """Wraps any Flower strategy, and selects each round's clients from those that it samples."""

    def __init__(self, strategy: Strategy, options: SelectionOptions | None = None) -> None:
        self._strategy = strategy
        self._options = options or SelectionOptions()
        self._selector = ClientSelector(self._options)
        self._client_states: dict[str, ClientState] = {}
        self.plan = RoundPlan([])  # of the latest round

    def summary(self) -> None:
        log(INFO, "\t├──> Selection: %s", self._options)
        self._strategy.summary()

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        # Flower's loop has one timeout for all rounds, and does not record when a reply arrived.
        def send_and_receive(messages: list[Message]) -> Iterable[Message]:
            if messages and messages[0].metadata.message_type == MessageType.TRAIN:
                return self._send_and_measure(grid, messages, timeout)
            return grid.send_and_receive(messages, timeout=timeout)

        exchange_grid = override_exchange(grid, send_and_receive)
        return super().start(exchange_grid, initial_arrays, num_rounds, timeout, *args, **kwargs)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        candidates = {
            str(message.metadata.dst_node_id): message
            for message in self._strategy.configure_train(server_round, arrays, config, grid)
        }
        if not candidates:
            return []
        self._probe_clients(grid, candidates)
        try:
            self.plan = self._selector.plan_round(self._get_client_states(candidates))
        except UnavailableError as error:
            log(WARNING, "selection: skipping round %s: %s", server_round, error)
            return []
        self._log_plan(len(candidates))
        return self._build_messages(candidates, is_probe=False)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        return self._strategy.aggregate_train(server_round, replies)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self._strategy.aggregate_evaluate(server_round, replies)

    def _get_client_states(self, client_ids: Iterable[str]) -> list[ClientState]:
        return [
            self._client_states.get(client_id) or ClientState(client_id) for client_id in client_ids
        ]

    def _probe_clients(self, grid: Grid, candidates: dict[str, Message]) -> None:
        clients = self._selector.select_clients_to_probe(self._get_client_states(candidates))
        assignments = [ClientAssignment(client, max_steps=PROBE_STEPS) for client in clients]
        self.plan = RoundPlan(assignments, timeout_seconds=PROBE_TIMEOUT_SECONDS)
        if not clients:
            return
        log(INFO, "selection: probing %s nodes", len(clients))
        messages = self._build_messages(candidates, is_probe=True)
        for reply in self._send_and_measure(grid, messages, None):
            if reply.has_error():
                log(INFO, "selection: a probe failed: %s", reply.error.reason)

    def _log_plan(self, candidate_count: int) -> None:
        assignments, deadline_seconds = self.plan.assignments, self.plan.deadline_seconds
        log(
            INFO,
            "selection: %s of %s nodes, %s in reserved slots%s",
            len(assignments),
            candidate_count,
            sum(assignment.is_reserved for assignment in assignments),
            f", within {deadline_seconds:.1f} s" if deadline_seconds else "",
        )

    def _build_messages(self, candidates: dict[str, Message], *, is_probe: bool) -> list[Message]:
        """Copy the message of each client in the plan, with opl's keys in every config record."""
        messages = []
        for assignment in self.plan.assignments:
            selection_config: dict[str, int] = {
                costs.REPORT_COSTS_KEY: True,
                costs.PROBE_KEY: is_probe,
            }
            if assignment.max_steps:
                selection_config[costs.MAX_STEPS_KEY] = assignment.max_steps
            content = RecordDict(dict(candidates[assignment.client.id].content))
            for name, config in list(content.config_records.items()):
                content[name] = ConfigRecord({**config, **selection_config})
            # The message expires, so that a node that reconnects after the round does not run it.
            ttl = self.plan.timeout_seconds
            messages.append(Message(content, int(assignment.client.id), MessageType.TRAIN, ttl=ttl))
        return messages

    def _send_and_measure(
        self, grid: Grid, messages: list[Message], timeout_seconds: float | None
    ) -> list[Message]:
        """Collect replies until `timeout_seconds` or the plan's timeout, and record their costs."""
        pending = {assignment.client.id: assignment for assignment in self.plan.assignments}
        timeouts = (timeout_seconds, self.plan.timeout_seconds)
        timeout_seconds = min(filter(None, timeouts), default=None)
        replies = []
        for reply, round_trip_seconds in send_and_poll_replies(grid, messages, timeout_seconds):
            assignment = pending.pop(str(reply.metadata.src_node_id), None)
            if assignment and not reply.has_error():
                self._record_costs(assignment.client, reply.content, round_trip_seconds)
            replies.append(reply)
        if timeout_seconds and len(replies) < len(messages):
            for assignment in pending.values():
                self._selector.record_timeout(assignment, timeout_seconds)
        return replies

    def _record_costs(
        self, client: ClientState, content: RecordDict, round_trip_seconds: float
    ) -> None:
        sample_count = self._get_sample_count(content)
        record = content.config_records.get(costs.REPORT_RECORD_KEY, ConfigRecord())
        try:
            report = costs.ClientCostReport.model_validate(dict(record))
        except ValidationError:
            # Not an opl client: only its time is known, and its round cannot be shortened.
            measurement = RoundMeasurement(
                steps=1, full_steps=1, sample_count=sample_count, compute_seconds=round_trip_seconds
            )
        else:
            self._client_states[client.id] = replace(
                client,
                labels=dict(zip(report.labels, report.counts, strict=False)),
                thermal=report.thermal,
                memory_budget_bytes=report.room,
            )
            measurement = RoundMeasurement(
                steps=report.steps,
                full_steps=report.full_steps,
                sample_count=sample_count,
                compute_seconds=report.seconds,
                thermal=report.thermal,
                # Each node has its own link, so all of its transfer time overlaps with the others'.
                download_seconds=max(0.0, round_trip_seconds - report.seconds),
                memory_bytes=report.memory,
                joules=report.joules,
            )
        self._selector.record_measurement(client.id, measurement)

    def _get_sample_count(self, content: RecordDict) -> int:
        """Return the weight of a reply under the wrapped strategy, or 1 if it is invalid."""
        key = getattr(self._strategy, "weighted_by_key", "num-examples")
        for record in content.metric_records.values():
            value = record.get(key)
            if isinstance(value, int | float) and 1 <= value < _MAX_REPORTED_SAMPLES:
                return int(value)
        return 1
