"""Round plans for clients with known costs."""

import numpy as np
import pytest

from opl.protocol.errors import UnavailableError
from opl.trainers.federation.cost_forecast import RoundMeasurement
from opl.trainers.federation.schedule import ClientState
from opl.trainers.federation.selection import ClientSelector
from opl.trainers.federation.selection_options import SelectionOptions

COMMON_LABELS = {"cat": 50, "dog": 50}


class MeasuredClientPool:
    """A selector whose clients have each been measured for 100 steps. IDs are indices."""

    def __init__(self, compute_times=(), **options):
        self.selector = ClientSelector(SelectionOptions(**options))
        self.clients = []
        for seconds in compute_times:
            self.add_client(seconds)

    def add_client(self, seconds, labels=COMMON_LABELS, memory_budget_bytes=1 << 30, **costs):
        client_id = str(len(self.clients))
        self.clients.append(ClientState(client_id, labels, memory_budget_bytes=memory_budget_bytes))
        measurement = RoundMeasurement(100, 100, sum(labels.values()), seconds, **costs)
        self.selector.record_measurement(client_id, measurement)

    def plan_round(self):
        return self.selector.plan_round(self.clients)

    def plan_assignments(self):
        """Plan the next round, and return its assignments by client index."""
        assignments = self.plan_round().assignments
        return {int(assignment.client.id): assignment for assignment in assignments}


def get_step_limits(plan):
    return [assignment.max_steps for assignment in plan.assignments]


@pytest.mark.parametrize("method", ["fedcs", "fedmccs"])
def test_similar_clients_are_selected_and_straggler_is_not(method):
    pool = MeasuredClientPool([1, 1.1, 0.95, 1.2], selection=method)
    assert pool.plan_assignments().keys() == {0, 1, 2, 3}
    plan = MeasuredClientPool([1, 1.1, 10, 1.2], selection=method).plan_round()
    assert {assignment.client.id for assignment in plan.assignments} == {"0", "1", "3"}
    assert plan.deadline_seconds == pytest.approx(1.2)


def test_slightly_slow_client_gets_shortened_round():
    assignment = MeasuredClientPool([1, 1, 1, 1.6]).plan_assignments()[3]
    assert (assignment.reason, assignment.max_steps) == ("shortened", 62)


def test_automatic_deadline_needs_quorum_of_samples():
    assert get_step_limits(MeasuredClientPool([1, 10, 10, 10]).plan_round()) == [None] * 4


def test_uploads_are_sequential_and_training_is_concurrent():
    pool = MeasuredClientPool(deadline=5.5)
    for _ in range(6):
        pool.add_client(2, download_seconds=0.4, upload_seconds=1)
    assert len(pool.plan_assignments()) == 3


def test_only_holder_of_label_gets_reserved_slot_in_every_round():
    pool = MeasuredClientPool([1, 1, 1])
    pool.add_client(10, {"fox": 60, "cat": 40})
    for _ in range(3):
        assignment = pool.plan_assignments()[3]
        assert (assignment.reason, assignment.max_steps) == ("rare_label", 10)


def test_slow_holders_of_one_label_alternate():
    pool = MeasuredClientPool([1, 1, 1])
    for _ in range(2):
        pool.add_client(10, {"fox": 100})
    slow_clients_by_round = [pool.plan_assignments().keys() - {0, 1, 2} for _ in range(2)]
    assert sorted(map(sorted, slow_clients_by_round)) == [[3], [4]]


def test_no_client_is_starved():
    pool = MeasuredClientPool([1, 1, 1, 8, 9, 10])
    assert {index for _ in range(8) for index in pool.plan_assignments()} == set(range(6))


def test_fedmccs_prefers_rare_labels_and_fedcs_prefers_fast_clients():
    def select_full_rounds(method):
        pool = MeasuredClientPool([1, 1.1, 1.2], selection=method, deadline=5, most=2)
        pool.add_client(2, {"cat": 45, "dog": 45, "fox": 10})
        pool.add_client(3, {"fox": 100})
        return {
            index
            for index, assignment in pool.plan_assignments().items()
            if assignment.reason == "within_deadline"
        }

    assert 0 in select_full_rounds("fedcs")
    assert select_full_rounds("fedmccs") == {3, 4}


def test_memory_and_energy_budgets_are_enforced():
    pool = MeasuredClientPool(joules=10)
    pool.add_client(1, joules=5)
    pool.add_client(1, memory_bytes=200, memory_budget_bytes=100)
    pool.add_client(1, {"fox": 100}, joules=40)
    assignments = pool.plan_assignments()
    step_limits = {index: assignment.max_steps for index, assignment in assignments.items()}
    assert step_limits == {0: None, 2: 25}


def test_short_deadline_shortens_all_rounds():
    assert get_step_limits(MeasuredClientPool([10, 20], deadline=1).plan_round()) == [10, 5]


def test_infeasible_round_reports_its_cause():
    with pytest.raises(UnavailableError, match=r"within the deadline of 0\.01 s"):
        MeasuredClientPool([10, 20], deadline=0.01).plan_round()

    pool = MeasuredClientPool()
    with pytest.raises(UnavailableError, match="no client answered the probe"):
        pool.selector.plan_round([ClientState("new")])
    pool.add_client(1, memory_bytes=200 << 20, memory_budget_bytes=100 << 20)
    with pytest.raises(UnavailableError, match="each needs 200 MiB"):
        pool.plan_round()


def test_failed_probe_is_not_retried_in_every_round():
    pool = MeasuredClientPool([1])
    clients = [*pool.clients, ClientState("new")]
    probe_count = 0
    for _ in range(12):
        probe_count += len(pool.selector.select_clients_to_probe(clients))
        pool.plan_round()
    assert probe_count == 3


@pytest.mark.parametrize("seed", range(40))
def test_plan_respects_client_count_energy_and_deadline(seed):
    rng = np.random.default_rng(seed)
    max_clients = int(rng.integers(1, 12))
    method = ("fedcs", "fedmccs")[seed % 2]
    pool = MeasuredClientPool(selection=method, deadline=4, most=max_clients, joules=22)
    download_times, upload_times = {}, {}
    for client_id in map(str, range(15)):
        label_indices = rng.choice(8, 2, replace=False)
        labels = {str(index): int(rng.integers(10, 99)) for index in label_indices}
        download_times[client_id] = rng.uniform(0, 0.3)
        upload_times[client_id] = rng.uniform(0, 0.2)
        pool.add_client(
            rng.uniform(0.5, 9),
            labels,
            download_seconds=download_times[client_id],
            upload_seconds=upload_times[client_id],
        )

    for _ in range(6):
        assignments = pool.plan_round().assignments
        client_ids = {assignment.client.id for assignment in assignments}
        assert 0 < len(client_ids) == len(assignments) <= max_clients
        elapsed_seconds = 0.0
        for assignment in sorted(assignments, key=lambda assignment: assignment.predicted_seconds):
            upload_start = max(elapsed_seconds, assignment.predicted_seconds)
            elapsed_seconds = upload_start + upload_times[assignment.client.id]
            assert 6 * assignment.predicted_seconds <= 22 + 1e-6  # at the default of 6 W
        download_seconds = max(download_times[client_id] for client_id in client_ids)
        assert download_seconds + elapsed_seconds <= 4 + 1e-6
