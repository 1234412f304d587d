"""A worker's main loop: one slice of each job in turn, at the duty cycle that the guard sets."""

import logging
import os
import select
import socket
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic import TypeAdapter

from opl.daemon.runtime.allocator import release_free_memory
from opl.daemon.runtime.ipc import encode_frame, read_frame_blocking
from opl.daemon.worker import jobs
from opl.protocol.errors import (
    InvalidInputError,
    OplError,
    StorageError,
    UnavailableError,
    WorkerError,
)
from opl.trainers.core.resumable import Resumable

_logger = logging.getLogger("opl")

MAX_SLICE_CPU_SECONDS = 60.0  # for each thread; the largest batch takes a Pi 4 a few seconds

_COMMAND_ADAPTER: TypeAdapter[jobs.WorkerCommand] = TypeAdapter(jobs.WorkerCommand)
_PROGRESS_INTERVAL_SECONDS = 0.5
_MEMORY_RETRY_SECONDS = 15.0
_LARGE_SAMPLE_SECONDS = 0.05  # a scan or prediction with a longer slice may have decoded one
_PAUSED_DUTY_CYCLE = 0.1  # for jobs with `runs_while_paused`


class JobRunner(Protocol):
    """What the scheduler needs of the `JobExecutor`."""

    @property
    def provider(self) -> str | None: ...

    @property
    def gpu_bytes(self) -> int: ...

    def run_job(self, job: jobs.Job[Any], payload: bytes) -> Resumable[tuple[object, bytes]]: ...


@dataclass
class _ActiveJob:
    job_id: int
    job: jobs.Job[Any]
    slices: Resumable[tuple[object, bytes]]
    reported_at: float


class JobScheduler:
    """Runs the jobs that arrive on `connection` round-robin, and sends their results back."""

    def __init__(self, connection: socket.socket) -> None:
        self.limits = jobs.SetLimits(duty_cycle=1.0, memory_budget_bytes=1 << 30)
        self._connection = connection
        self._queue: deque[_ActiveJob] = deque()
        self._idle_until = 0.0
        self._running_slice: tuple[int, float] | None = None  # its job ID and starting CPU time

    def start_watchdog(self, thread_count: int) -> None:
        """Exit the process if the daemon dies or one slice runs for too long.

        That takes a thread, because the main loop notices nothing inside a long native call.
        """
        arguments = os.getppid(), MAX_SLICE_CPU_SECONDS * thread_count
        threading.Thread(target=self._run_watchdog, args=arguments, daemon=True).start()

    def serve_jobs(self, runner: JobRunner) -> None:
        """Return when the daemon closes the connection."""
        try:
            while True:
                if select.select([self._connection], [], [], self._get_seconds_until_slice())[0]:
                    self._handle_command(runner)
                else:
                    self._run_next_slice(runner)
        except (EOFError, ConnectionError):
            return

    def _get_duty_cycle(self, active_job: _ActiveJob) -> float:
        minimum = _PAUSED_DUTY_CYCLE if active_job.job.runs_while_paused else 0.0
        return max(self.limits.duty_cycle, minimum)

    def _get_seconds_until_slice(self) -> float | None:
        """Return None if no job may run."""
        if not any(map(self._get_duty_cycle, self._queue)):
            return None
        return max(0.0, self._idle_until - time.monotonic())

    def _handle_command(self, runner: JobRunner) -> None:
        command_json, payload = read_frame_blocking(
            lambda size: self._connection.recv(size, socket.MSG_WAITALL)
        )
        match command := _COMMAND_ADAPTER.validate_json(command_json):
            case jobs.SetLimits():
                self.limits = command
            case jobs.CancelJob():
                self._cancel_job(command.job_id)
            case jobs.StartJob():
                job = command.to_job()
                slices = runner.run_job(job, payload)
                self._queue.append(_ActiveJob(command.job_id, job, slices, time.monotonic()))

    def _cancel_job(self, job_id: int) -> None:
        if active_job := next((job for job in self._queue if job.job_id == job_id), None):
            self._queue.remove(active_job)
            active_job.slices.close()
            self._send_failure(job_id, UnavailableError(f"job {job_id} was cancelled"))

    def _run_next_slice(self, runner: JobRunner) -> None:
        active_job = self._queue.popleft()
        job_id, duty_cycle = active_job.job_id, self._get_duty_cycle(active_job)
        if not duty_cycle:
            self._queue.append(active_job)
            return
        started_at = time.monotonic()
        self._running_slice = job_id, time.process_time()
        try:
            fraction = next(active_job.slices)
        except StopIteration as stop:
            result, payload = stop.value
            result_json = jobs.get_result_adapter(type(active_job.job)).dump_json(result).decode()
            done = jobs.JobDone(
                job_id=job_id,
                result_json=result_json,
                provider=runner.provider,
                gpu_bytes=runner.gpu_bytes,
            )
            self._send_event(done, payload)
        except Exception as error:
            self._send_failure(job_id, _classify_error(error, active_job.job))
        else:
            self._queue.append(active_job)
            if started_at - active_job.reported_at >= _PROGRESS_INTERVAL_SECONDS:
                active_job.reported_at = started_at
                self._send_event(jobs.JobProgress(job_id=job_id, fraction=fraction))
        self._running_slice = None
        ended_at = time.monotonic()
        is_decoding_job = isinstance(active_job.job, jobs.PredictJob | jobs.ScanJob)
        if is_decoding_job and ended_at - started_at > _LARGE_SAMPLE_SECONDS:
            release_free_memory()  # a large image would stay on the heap
        self._idle_until = ended_at + (ended_at - started_at) * (1 / duty_cycle - 1)

    def _run_watchdog(self, daemon_pid: int, max_cpu_seconds: float) -> None:
        while os.getppid() == daemon_pid:
            time.sleep(1)
            if running_slice := self._running_slice:
                job_id, cpu_time_at_start = running_slice
                if time.process_time() - cpu_time_at_start > max_cpu_seconds:
                    message = f"one batch of the model took over {max_cpu_seconds:g} CPU seconds"
                    self._send_failure(job_id, InvalidInputError(message))
                    break
        os._exit(1)

    def _send_failure(self, job_id: int, error: OplError) -> None:
        self._send_event(jobs.JobFailed.from_error(job_id, error))

    def _send_event(self, event: jobs.WorkerEvent, payload: bytes = b"") -> None:
        self._running_slice = None  # so that the watchdog does not write in the middle of a frame
        for part in encode_frame(event, payload):
            self._connection.sendall(part)


def _classify_error(error: Exception, job: jobs.Job[Any]) -> OplError:
    """Return the error to report for the exception that `job` raised."""
    job_name = type(job).__name__
    match error:
        case OplError():
            return error
        case MemoryError():
            message = f"the worker ran out of memory in {job_name}"
            return UnavailableError(message, "memory", _MEMORY_RETRY_SECONDS)
        case OSError():
            return StorageError.from_os_error(error)
    _logger.error("%s failed", job_name, exc_info=error)
    return WorkerError(f"internal error in {job_name}: {error!r:.300}; the log has the traceback")
