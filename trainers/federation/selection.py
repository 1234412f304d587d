"""Client selection for a round: FedCS and FedMCCS, with reserved slots and shortened rounds."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from opl.protocol.errors import UnavailableError
from opl.protocol.limits import MEBIBYTE
from opl.trainers.core.model import Array
from opl.trainers.core.weight_vector import UpdateLayout
from opl.trainers.federation.cost_forecast import ClientCostHistory, RoundMeasurement
from opl.trainers.federation.schedule import (
    MAX_SKIPPED_ROUNDS,
    ClientCostEstimate,
    ClientState,
    SelectionReason,
    compute_best_deadline,
    compute_download_seconds,
    compute_upload_seconds,
    find_next_reservation,
    order_by_completion_time,
    order_by_label_rarity,
    select_within_deadline,
)
from opl.trainers.federation.selection_options import SelectionOptions

PROBE_STEPS = 8
PROBE_TIMEOUT_SECONDS = 120.0

# A client that completes this fraction of its steps before the deadline gets a shortened round.
_MIN_STEP_FRACTION = 0.5
# The uploads of shortened rounds may extend an automatic deadline by this fraction.
_UPLOAD_SLACK_FRACTION = 0.1
_MAX_UPDATE_SCALE = 4.0  # a larger factor would amplify the noise of a few steps too much
_MAX_HISTORY_AGE_ROUNDS = 50  # a client without a measurement for longer is probed again
# With an automatic deadline, the timeout is this multiple of it plus the time to start a worker.
_TIMEOUT_DEADLINE_FACTOR = 2.0
_WORKER_START_SECONDS = 10.0


@dataclass(frozen=True)
class ClientAssignment:
    """One client's slot in a round."""

    client: ClientState
    reason: SelectionReason = "within_deadline"
    max_steps: int | None = None  # set only for a shortened round
    predicted_seconds: float | None = None  # compute time

    @property
    def is_reserved(self) -> bool:
        return self.reason in ("rare_label", "overdue")


@dataclass(frozen=True)
class RoundPlan:
    """The clients of a round, and its time limits."""

    assignments: list[ClientAssignment]
    deadline_seconds: float | None = None
    timeout_seconds: float | None = None  # after which unfinished clients are dropped

    @property
    def is_strict(self) -> bool:
        """Whether the timeout may drop a majority, whose delay is not caused by stragglers."""
        return self.timeout_seconds == self.deadline_seconds


def scale_partial_update(update: Array, layout: UpdateLayout, steps: int, full_steps: int) -> None:
    """Scale the `update` of a shortened round in place towards a full round's, as FedNova does.

    Otherwise the other clients' many steps would unlearn the labels that only this client holds.
    """
    update[: layout.trained_size] *= min(full_steps / steps, _MAX_UPDATE_SCALE)


class ClientSelector:
    """Plans rounds from the measured costs of the clients.

    In each round, probe the clients from `select_clients_to_probe` and call `plan_round`. Report
    each probe and each assignment with `record_measurement` or `record_timeout`.

    A fixed deadline (`options.deadline`) is never exceeded. An automatic one is extended for
    reserved slots.
    """

    def __init__(self, options: SelectionOptions) -> None:
        self._options = options
        self._max_joules = options.joules or math.inf
        self._round_number = 0
        self._histories: dict[str, ClientCostHistory] = {}
        self._last_measured_round: dict[str, int] = {}
        self._last_selected_round: dict[str, int] = {}
        self._last_probed_round: dict[str, int] = {}

    def select_clients_to_probe(self, clients: Sequence[ClientState]) -> list[ClientState]:
        """Return the unmeasured `clients`.

        If any client is measured, a failed probe is retried only every `MAX_SKIPPED_ROUNDS`, so
        that it does not delay every round.
        """
        if self._options.selection == "all":
            return []
        self._evict_stale_histories()
        unmeasured = [client for client in clients if client.id not in self._histories]
        if len(unmeasured) < len(clients):
            self._last_probed_round = {
                client_id: round_number
                for client_id, round_number in self._last_probed_round.items()
                if self._round_number - round_number < MAX_SKIPPED_ROUNDS
            }
            unmeasured = [
                client for client in unmeasured if client.id not in self._last_probed_round
            ]
        self._last_probed_round.update({client.id: self._round_number for client in unmeasured})
        return unmeasured

    def record_measurement(self, client_id: str, measurement: RoundMeasurement) -> None:
        if client_id in self._histories:
            self._histories[client_id].record_measurement(measurement)
        else:
            self._histories[client_id] = ClientCostHistory(measurement)
        self._last_measured_round[client_id] = self._round_number

    def record_timeout(self, assignment: ClientAssignment, seconds: float) -> None:
        """Record that the client did not finish `assignment` within `seconds`."""
        client, max_steps = assignment.client, assignment.max_steps
        if history := self._histories.get(client.id):
            steps = max_steps or history.forecast_cost(client.thermal).full_steps
            history.record_timeout(steps, seconds, client.thermal)
        elif max_steps:  # the assignment is a probe
            measurement = RoundMeasurement(
                steps=max_steps,
                full_steps=max_steps,
                sample_count=max(1, sum(client.labels.values())),
                compute_seconds=seconds,
            )
            self.record_measurement(client.id, measurement)

    def plan_round(
        self, clients: Sequence[ClientState], count_steps: Callable[[int], int] | None = None
    ) -> RoundPlan:
        """Select from `clients`. Raise `UnavailableError` if none can take part.

        `count_steps` maps a sample count to the steps of a full round. By default they are those
        of the client's latest round.
        """
        fixed_deadline = self._options.deadline
        if self._options.selection == "all":
            assignments = [ClientAssignment(client) for client in clients]
            return RoundPlan(assignments, fixed_deadline, timeout_seconds=fixed_deadline)

        self._round_number += 1
        estimates = self._estimate_feasible_clients(clients, count_steps)
        assignments, deadline = self._assign_clients(estimates)
        if not assignments:
            raise UnavailableError(
                f"no client can take one step within the deadline of {deadline:.3g} s"
                + (f" and the budget of {self._max_joules:g} J" if self._options.joules else "")
            )
        for assignment in assignments:
            self._last_selected_round[assignment.client.id] = self._round_number
        timeout = fixed_deadline or _TIMEOUT_DEADLINE_FACTOR * deadline + _WORKER_START_SECONDS
        return RoundPlan(assignments, deadline, timeout)

    def _evict_stale_histories(self) -> None:
        for client_id, round_number in list(self._last_measured_round.items()):
            if self._round_number - round_number > _MAX_HISTORY_AGE_ROUNDS:
                del self._histories[client_id], self._last_measured_round[client_id]
                self._last_selected_round.pop(client_id, None)

    def _estimate_feasible_clients(
        self, clients: Sequence[ClientState], count_steps: Callable[[int], int] | None
    ) -> list[ClientCostEstimate]:
        """Return the estimates of the measured clients that have enough memory."""
        estimates = [
            self._estimate_cost(client, count_steps)
            for client in clients
            if client.id in self._histories
        ]
        if not estimates:
            raise UnavailableError(f"no client answered the probe, out of {len(clients)}")
        feasible = [
            estimate
            for estimate in estimates
            if estimate.forecast.memory_bytes <= estimate.client.memory_budget_bytes
        ]
        if not feasible:
            min_bytes = min(estimate.forecast.memory_bytes for estimate in estimates)
            raise UnavailableError(
                f"no client has the memory for a round: each needs {min_bytes / MEBIBYTE:.0f} MiB "
                "or more, which exceeds its budget"
            )
        return feasible

    def _estimate_cost(
        self, client: ClientState, count_steps: Callable[[int], int] | None
    ) -> ClientCostEstimate:
        forecast = self._histories[client.id].forecast_cost(client.thermal)
        if count_steps:
            forecast = replace(forecast, full_steps=count_steps(forecast.sample_count))
        if self._options.deadline:
            forecast = forecast.apply_margin()
        previous_round = self._round_number - 1
        last_selected_round = self._last_selected_round.setdefault(client.id, previous_round)
        return ClientCostEstimate(client, forecast, previous_round - last_selected_round)

    def _assign_clients(
        self, estimates: list[ClientCostEstimate]
    ) -> tuple[list[ClientAssignment], float]:
        """Return the assignments and the deadline: full rounds, reserved slots, then shortened."""
        fixed_deadline = self._options.deadline
        max_clients = self._options.most or len(estimates)
        affordable = [
            estimate
            for estimate in estimates
            if estimate.forecast.predict_joules(estimate.forecast.full_steps) <= self._max_joules
        ]
        deadline = fixed_deadline or compute_best_deadline(affordable or estimates)
        ranked = self._rank_clients(affordable, estimates)
        eligible = [
            estimate
            for estimate in estimates
            if self._compute_max_steps(estimate, deadline - estimate.transfer_seconds)
        ]

        # Each reservation takes time and a slot from the full rounds, so they are selected again.
        additional: dict[ClientCostEstimate, SelectionReason] = {}
        while True:
            selected, round_seconds = self._select_full_rounds(
                ranked, additional, deadline, max_clients
            )
            max_reserved = max(1, max_clients // 2) if selected else max_clients
            if len(additional) >= max_reserved:
                break
            reservation = find_next_reservation(estimates, eligible, selected, additional, deadline)
            if reservation is None:
                break
            reserved_estimate, reason = reservation
            additional[reserved_estimate] = reason

        if fixed_deadline:
            slack_seconds = deadline - round_seconds - compute_upload_seconds(additional)
        else:
            deadline = round_seconds or deadline
            slack_seconds = _UPLOAD_SLACK_FRACTION * deadline
        assigned = {*selected, *additional}
        download_seconds = compute_download_seconds(assigned)
        unassigned = [estimate for estimate in eligible if estimate not in assigned]
        shortened = self._iter_shortened_rounds(
            unassigned, deadline, download_seconds, slack_seconds
        )
        for estimate in islice(shortened, max_clients - len(assigned)):
            additional[estimate] = "shortened"

        assignments = [
            ClientAssignment(estimate.client, predicted_seconds=estimate.compute_seconds)
            for estimate in selected
        ]
        assignments += self._assign_remaining_time(additional, deadline, download_seconds)
        if not fixed_deadline:
            deadline = max([deadline, *(estimate.min_round_seconds for estimate in additional)])
        return assignments, deadline

    def _rank_clients(
        self, candidates: list[ClientCostEstimate], estimates: list[ClientCostEstimate]
    ) -> list[ClientCostEstimate]:
        if self._options.selection == "fedmccs":
            return order_by_label_rarity(candidates, estimates)
        return [estimate for estimate, _ in order_by_completion_time(candidates)]

    def _select_full_rounds(
        self,
        ranked: list[ClientCostEstimate],
        reserved: Collection[ClientCostEstimate],
        deadline_seconds: float,
        max_clients: int,
    ) -> tuple[list[ClientCostEstimate], float]:
        """Fill the slots beside `reserved`, whose transfers count only against a fixed deadline."""
        counted = reserved if self._options.deadline else ()
        return select_within_deadline(
            (estimate for estimate in ranked if estimate not in reserved),
            deadline_seconds - compute_upload_seconds(counted),
            compute_download_seconds(counted),
            max_clients - len(reserved),
        )

    def _iter_shortened_rounds(
        self,
        candidates: list[ClientCostEstimate],
        deadline_seconds: float,
        download_seconds: float,
        slack_seconds: float,
    ) -> Iterator[ClientCostEstimate]:
        """Yield clients for shortened rounds, fastest first, while transfers fit in the slack."""
        for estimate in sorted(candidates, key=lambda estimate: estimate.compute_seconds):
            forecast = estimate.forecast
            steps = self._compute_max_steps(estimate, deadline_seconds - estimate.transfer_seconds)
            max_download_seconds = download_seconds
            if not self._options.deadline:
                max_download_seconds += slack_seconds
            if (
                steps >= _MIN_STEP_FRACTION * forecast.full_steps
                and forecast.upload_seconds <= slack_seconds
                and forecast.download_seconds <= max_download_seconds
            ):
                slack_seconds -= forecast.upload_seconds
                yield estimate

    def _assign_remaining_time(
        self,
        reasons: dict[ClientCostEstimate, SelectionReason],
        deadline_seconds: float,
        download_seconds: float,
    ) -> Iterator[ClientAssignment]:
        """Give each client in `reasons` the steps that fit beside the transfers, if any do."""
        total_transfer_seconds = download_seconds + compute_upload_seconds(reasons)
        for estimate, reason in reasons.items():
            forecast = estimate.forecast
            transfer_seconds = (
                total_transfer_seconds if self._options.deadline else estimate.transfer_seconds
            )
            if steps := self._compute_max_steps(estimate, deadline_seconds - transfer_seconds):
                max_steps = steps if steps < forecast.full_steps else None
                yield ClientAssignment(
                    estimate.client, reason, max_steps, forecast.predict_seconds(steps)
                )

    def _compute_max_steps(self, estimate: ClientCostEstimate, seconds: float) -> int:
        """Return the steps that fit in `seconds`. An automatic deadline has time for one."""
        if not self._options.deadline:
            seconds = max(seconds, estimate.forecast.predict_seconds(1))
        return estimate.forecast.compute_max_steps(seconds, self._max_joules)
