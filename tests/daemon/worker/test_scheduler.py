"""A worker's scheduler, in a thread at the other end of a real socket."""

import socket
import threading
import time

import pytest
from pydantic import TypeAdapter

from opl.daemon.runtime.ipc import encode_frame, read_frame_blocking
from opl.daemon.worker import jobs
from opl.daemon.worker.scheduler import JobScheduler
from opl.protocol.errors import (
    DamagedDataError,
    InvalidInputError,
    SessionClosedError,
    StorageError,
    UnavailableError,
    WorkerError,
    to_http_status,
    to_session_error,
)

EVENT_ADAPTER = TypeAdapter(jobs.WorkerEvent)


class SlicedJob(jobs.Job[str]):
    name: str
    slice_count: int = 1
    slice_seconds: float = 0.0


class EssentialJob(SlicedJob):
    runs_while_paused = True


class SchedulerHarness:
    """The daemon's end of the socket, and the scheduler's `JobRunner`."""

    provider = "TestProvider"
    gpu_bytes = 7

    def __init__(self, connection):
        self.slice_names = []
        self.slice_intervals = []
        self.closed_names = []
        self.error = None
        self._connection = connection

    def run_job(self, job, payload):
        try:
            for _ in range(job.slice_count):
                self.slice_names.append(job.name)
                started_at = time.monotonic()
                time.sleep(job.slice_seconds)
                self.slice_intervals.append((started_at, time.monotonic()))
                yield 0.5
        except GeneratorExit:
            self.closed_names.append(job.name)
            raise
        if self.error:
            raise self.error
        return job.name, payload.upper()

    def send_command(self, command, payload=b""):
        self._connection.sendall(b"".join(encode_frame(command, payload)))

    def start_job(self, job_id, job, payload=b""):
        self.send_command(jobs.StartJob.from_job(job_id, job), payload)

    def set_duty_cycle(self, duty_cycle):
        self.send_command(jobs.SetLimits(duty_cycle=duty_cycle, memory_budget_bytes=1 << 30))

    def receive_outcome(self):
        """Return the next event that is not a progress report, and its payload."""
        while True:
            event_json, payload = read_frame_blocking(self._connection.recv)
            if not isinstance(event := EVENT_ADAPTER.validate_json(event_json), jobs.JobProgress):
                return event, payload


@pytest.fixture
def harness():
    daemon_end, worker_end = socket.socketpair()
    daemon_end.settimeout(60)
    harness = SchedulerHarness(daemon_end)
    thread = threading.Thread(target=JobScheduler(worker_end).serve_jobs, args=(harness,))
    thread.start()
    yield harness
    daemon_end.close()
    thread.join(60)
    worker_end.close()
    assert not thread.is_alive()


def test_jobs_take_slices_in_turn(harness):
    harness.set_duty_cycle(0)
    harness.start_job(1, SlicedJob(name="a", slice_count=4), b"payload")
    harness.start_job(2, SlicedJob(name="b", slice_count=2))
    harness.set_duty_cycle(1)
    assert harness.receive_outcome()[0].job_id == 2
    expected = jobs.JobDone(job_id=1, result_json='"a"', provider="TestProvider", gpu_bytes=7)
    assert harness.receive_outcome() == (expected, b"PAYLOAD")
    assert "".join(harness.slice_names) == "ababaa"


def test_each_slice_is_followed_by_the_idle_time_of_the_duty_cycle(harness):
    harness.set_duty_cycle(0.25)
    harness.start_job(1, SlicedJob(name="a", slice_count=2, slice_seconds=0.02))
    harness.receive_outcome()
    (first_start, first_end), (second_start, _) = harness.slice_intervals
    assert second_start - first_end >= 3 * (first_end - first_start)


def test_paused_worker_runs_only_essential_jobs(harness):
    harness.set_duty_cycle(0)
    harness.start_job(1, SlicedJob(name="learning"))
    harness.start_job(2, EssentialJob(name="scan"))
    assert harness.receive_outcome()[0].job_id == 2
    assert harness.slice_names == ["scan"]


def test_cancelled_job_is_closed_and_confirmed(harness):
    harness.start_job(1, SlicedJob(name="endless", slice_count=10**9, slice_seconds=0.001))
    harness.start_job(2, SlicedJob(name="short"))
    harness.receive_outcome()
    harness.send_command(jobs.CancelJob(job_id=1))
    event, _ = harness.receive_outcome()
    assert (event.job_id, event.message) == (1, "job 1 was cancelled")
    assert harness.closed_names == ["endless"]


@pytest.mark.parametrize(
    ("raised", "expected_type", "expected_reason", "expected_status"),
    [
        (InvalidInputError("bad image"), InvalidInputError, "unsupported", 400),
        (UnavailableError("80 °C", "hot", 30), UnavailableError, "hot", 503),
        (SessionClosedError("fault", "bad request"), SessionClosedError, "fault", 503),
        (DamagedDataError("/secret/blob is damaged"), DamagedDataError, "disk", 503),
        (PermissionError(13, "Permission denied", "/secret/file"), StorageError, "disk", 503),
        (MemoryError(), UnavailableError, "memory", 503),
        (KeyError("/secret/key"), WorkerError, "unsupported", 500),
    ],
)
def test_errors_keep_their_type_and_reach_peers_without_paths(
    harness, raised, expected_type, expected_reason, expected_status
):
    harness.error = raised
    harness.start_job(1, SlicedJob(name="failing"))
    error = harness.receive_outcome()[0].to_error()
    assert type(error) is expected_type
    assert to_http_status(error) == expected_status
    assert to_session_error(error).reason == expected_reason
    assert "/secret" not in str(to_session_error(error))
