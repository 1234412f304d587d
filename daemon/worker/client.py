"""The daemon's side of a worker process, which starts on demand and may die at any time."""

import asyncio
import itertools
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from pydantic import TypeAdapter

from opl.daemon.runtime.ipc import encode_frame, read_frame
from opl.daemon.worker import jobs
from opl.daemon.worker.jobs import Job, ResultT
from opl.protocol.errors import InvalidInputError, OplError, UnavailableError, WorkerExitError
from opl.protocol.limits import MEBIBYTE

_EVENT_ADAPTER: TypeAdapter[jobs.WorkerEvent] = TypeAdapter(jobs.WorkerEvent)
_CANCEL_TIMEOUT_SECONDS = 5.0  # for which a cancelled job may keep an otherwise idle worker alive
_HANG_TIMEOUT_SECONDS = 300.0  # without an event, at a duty cycle of 1


class WorkerUsage(NamedTuple):
    resident_bytes: int  # of the current process, with its GPU memory and without shared pages
    cpu_seconds: float  # of all processes so far


@dataclass
class _PendingJob:
    job: Job[Any]
    result: asyncio.Future[tuple[str, bytes]]
    on_progress: Callable[[float], None]

    def set_error(self, error: OplError) -> None:
        if not self.result.done():
            self.result.set_exception(error)


class WorkerClient:
    """Runs jobs in one worker process, which is killed after `idle_seconds` without a job."""

    def __init__(
        self, config: jobs.WorkerConfig, idle_seconds: float, interpreter: str = sys.executable
    ) -> None:
        self.config = config
        self.provider: str | None = None  # ONNX Runtime's execution provider, once known
        self._gpu_bytes = 0
        self.on_start: Callable[[], object] = lambda: None
        self._idle_seconds = idle_seconds
        self._interpreter = interpreter
        self._limits: jobs.SetLimits | None = None
        self._job_ids = itertools.count(1)
        self._pending_jobs: dict[int, _PendingJob] = {}
        self._cancelled_job_ids: set[int] = set()  # that the worker has not confirmed yet
        self._start_lock = asyncio.Lock()
        self._is_closed = False
        self._process: asyncio.subprocess.Process | None = None
        self._idle_priority_process: asyncio.subprocess.Process | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._reader_tasks: set[asyncio.Task[None]] = set()
        self._idle_timer: asyncio.TimerHandle | None = None
        self._exited_cpu_seconds = 0.0
        self._process_cpu_seconds = 0.0
        self._last_event_at = time.monotonic()

    @property
    def is_running(self) -> bool:
        return self._process is not None

    async def run_job(
        self,
        job: Job[ResultT],
        payload: bytes = b"",
        on_progress: Callable[[float], None] = lambda _: None,
    ) -> tuple[ResultT, bytes]:
        """Return the result of `job` and its payload. Cancelling the call cancels the job.

        The job's own `OplError` is raised with its type kept. `WorkerError` reports a bug or the
        death of the process, and `UnavailableError` a job that the guard or a shutdown ended.
        """
        if self._process is None:
            await self._start_process()
        job_id = next(self._job_ids)
        pending_job = _PendingJob(job, asyncio.get_running_loop().create_future(), on_progress)
        self._pending_jobs[job_id] = pending_job
        self._send_command(jobs.StartJob.from_job(job_id, job), payload)
        self._reset_idle_timer()
        try:
            result_json, result_payload = await pending_job.result
        finally:
            if self._pending_jobs.pop(job_id, None):
                self._cancelled_job_ids.add(job_id)
                self._send_command(jobs.CancelJob(job_id=job_id))
            self._reset_idle_timer()
        return jobs.get_result_adapter(type(job)).validate_json(result_json), result_payload

    def set_limits(self, duty_cycle: float, memory_budget_bytes: int) -> None:
        limits = jobs.SetLimits(duty_cycle=duty_cycle, memory_budget_bytes=memory_budget_bytes)
        if limits != self._limits:
            self._limits = limits
            self._send_command(limits)

    def get_usage(self) -> WorkerUsage:
        resident_bytes = 0
        with suppress(psutil.Error):
            if self._process:
                process = psutil.Process(self._process.pid)
                memory, cpu_times = process.memory_info(), process.cpu_times()
                resident_bytes = memory.rss - memory.shared + self._gpu_bytes
                self._process_cpu_seconds = cpu_times.user + cpu_times.system
        return WorkerUsage(resident_bytes, self._exited_cpu_seconds + self._process_cpu_seconds)

    def set_idle_priority(self) -> None:
        """Move the current process to `SCHED_IDLE`, so that any other preempts it at once.

        With niceness alone, a prediction would wait for the end of the worker's time slice. This
        is not the default, because on a board with no idle time the worker would never run.
        """
        if self._process and self._process is not self._idle_priority_process:
            self._idle_priority_process = self._process
            with suppress(psutil.Error, OSError):
                for thread in psutil.Process(self._process.pid).threads():
                    os.sched_setscheduler(thread.id, os.SCHED_IDLE, os.sched_param(0))

    def kill_if_hung(self) -> None:
        """Kill the process if its jobs have stopped reporting. Call this periodically."""
        duty_cycle = self._limits.duty_cycle if self._limits else 1.0
        expects_events = duty_cycle > 0 and any(
            pending_job.job.reports_progress for pending_job in self._pending_jobs.values()
        )
        if not expects_events:
            self._last_event_at = time.monotonic()
            return
        silent_seconds = time.monotonic() - self._last_event_at
        if silent_seconds * duty_cycle > _HANG_TIMEOUT_SECONDS:
            self.kill_process(WorkerExitError(f"the worker hung for {silent_seconds:.0f} s"))

    def fail_learning_jobs(self, error: OplError) -> None:
        """Fail every pending job with `error`, except those that run while the node is paused."""
        for pending_job in self._pending_jobs.values():
            if not pending_job.job.runs_while_paused:
                pending_job.set_error(error)

    def kill_process(self, error: OplError) -> None:
        """Kill the process and fail its jobs with `error`. The next job starts a new process."""
        self._exited_cpu_seconds = self.get_usage().cpu_seconds
        self._process_cpu_seconds = 0.0
        process, writer = self._process, self._writer
        self._process = self._writer = None
        self._gpu_bytes = 0
        if process and writer:
            writer.transport.abort()
            # `Process.kill` could reap the child before asyncio's watcher does.
            with suppress(ProcessLookupError):
                if process.returncode is None:
                    os.kill(process.pid, signal.SIGKILL)
        for pending_job in self._pending_jobs.values():
            pending_job.set_error(error)
        self._pending_jobs.clear()
        self._cancelled_job_ids.clear()
        self._reset_idle_timer()

    async def close(self) -> None:
        """Kill the process, wait for its exit, and refuse all further jobs."""
        self._is_closed = True
        async with self._start_lock:
            self.kill_process(_create_closed_error())
        await asyncio.gather(*self._reader_tasks)

    async def _start_process(self) -> None:
        async with self._start_lock:
            if self._is_closed:
                raise _create_closed_error()
            if self._process:
                return
            parent_socket, child_socket = socket.socketpair()
            reader, writer = await asyncio.open_connection(sock=parent_socket, limit=MEBIBYTE)
            try:
                with child_socket:
                    self._process = await asyncio.create_subprocess_exec(
                        *(self._interpreter, "-m", "opl.daemon.worker"),
                        self.config.model_dump_json(),
                        stdin=child_socket.fileno(),
                        cwd="/",  # `-m` puts the working directory first on the module path
                    )
            except OSError as error:
                raise WorkerExitError(f"cannot start the worker: {error.strerror}") from None
            finally:
                if self._process is None:
                    writer.close()
            self._writer = writer
            self._last_event_at = time.monotonic()
            task = asyncio.create_task(self._read_events(self._process, reader))
            self._reader_tasks.add(task)
            task.add_done_callback(self._reader_tasks.discard)
            if self._limits:
                self._send_command(self._limits)
            self.on_start()

    def _send_command(self, command: jobs.WorkerCommand, payload: bytes = b"") -> None:
        if self._writer and not self._writer.is_closing():
            for part in encode_frame(command, payload):
                self._writer.write(memoryview(part))  # a slice of bytes would be another copy

    async def _read_events(
        self, process: asyncio.subprocess.Process, reader: asyncio.StreamReader
    ) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._handle_event(*await read_frame(reader))
        if self._process is process:
            self.kill_process(WorkerExitError(f"the worker died (PID {process.pid})"))
        await process.wait()

    def _handle_event(self, event_json: bytes, payload: bytes) -> None:
        event = _EVENT_ADAPTER.validate_json(event_json)
        self._last_event_at = time.monotonic()
        if isinstance(event, jobs.JobProgress):
            if event.job_id in self._pending_jobs:
                self._pending_jobs[event.job_id].on_progress(event.fraction)
            return
        self._cancelled_job_ids.discard(event.job_id)
        pending_job = self._pending_jobs.pop(event.job_id, None)
        if pending_job is None or pending_job.result.done():
            self._reset_idle_timer()
        elif isinstance(event, jobs.JobFailed):
            pending_job.set_error(event.to_error())
        else:
            self.provider = event.provider or self.provider
            self._gpu_bytes = event.gpu_bytes
            pending_job.result.set_result((event.result_json, payload))

    def _reset_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        if self._process and not self._pending_jobs:
            delay_seconds = (
                _CANCEL_TIMEOUT_SECONDS if self._cancelled_job_ids else self._idle_seconds
            )
            error = WorkerExitError(f"the worker was idle for {delay_seconds:g} s")
            loop = asyncio.get_running_loop()
            self._idle_timer = loop.call_later(delay_seconds, self.kill_process, error)


def _create_closed_error() -> UnavailableError:
    return UnavailableError("the node is stopping or reloading its settings")


def find_engine_interpreter(engine: str, environment: Path) -> Path:
    """Return the Python that runs `engine`. `ort-training` has its own, in `environment`."""
    if engine == "ort":
        return Path(sys.executable)
    from opl.trainers.ort_training.environment import get_interpreter_path

    try:
        return get_interpreter_path(environment.expanduser())
    except OplError as error:
        raise InvalidInputError(f"{error}; run `opl-cli engine install`") from None
