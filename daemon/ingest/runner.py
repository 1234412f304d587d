"""Runs one source in the ingest process: a thread reads it, and another examines its inputs."""

import itertools
import logging
import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Literal, Protocol

import numpy as np
from pydantic import BaseModel

from opl.daemon.api_types import SourceEvent, SourceReport
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.ingest import messages
from opl.daemon.ingest.readers import SourceReader
from opl.daemon.runtime.allocator import release_free_memory
from opl.daemon.runtime.backoff import Backoff
from opl.daemon.storage.blob_store import BlobStore
from opl.protocol.errors import InvalidInputError, OplError, UnavailableError, format_error
from opl.trainers.camera.samples import CameraSource
from opl.trainers.core.model import Array, Model, Trunk
from opl.trainers.data.rates import compute_rate_ratio
from opl.trainers.engines.interface import Engine
from opl.trainers.engines.load import load_engine
from opl.trainers.inference import Classifier
from opl.trainers.streams.analyzer import Analysis, StreamAnalyzer, StreamEvent, StreamOptions
from opl.trainers.streams.inputs import (
    DEFAULT_FRAME_RATE,
    FileInput,
    PictureInput,
    ReadingsInput,
    StreamInput,
    get_window_seconds,
)
from opl.trainers.streams.readings import ReadingsLayout

_logger = logging.getLogger(__name__)

_MAX_WAITING_READINGS = 32  # since one message may complete many rows or windows
_KEPT_INPUT_COUNT = 8  # for the observers to fetch
_MAX_KEPT_INPUT_BYTES = 32 << 20  # of which the latest input is exempt
_INITIAL_RETRY_SECONDS = 0.5
_MAX_RETRY_SECONDS = 10.0
_REPORT_INTERVAL_SECONDS = 2.0
_MODEL_RETRY_SECONDS = 10.0
_OUTAGE_SECONDS = 30.0  # a shorter one does not end an event
_FILE_EVENT_SECONDS = 10.0  # files that are further apart are separate events
_STALL_SECONDS = 90.0
# To spare an SD card, a source stores a burst of snapshots, and then one in each interval.
_SNAPSHOT_BURST_COUNT = 30
_SNAPSHOT_INTERVAL_SECONDS = 30.0
_MAX_SNAPSHOT_BYTES = 2 << 20
_PLACEHOLDER_LABELS = ("a", "b")  # a model of one label would never be given a crop


class MessageSender(Protocol):
    def __call__(self, message: BaseModel, payload: bytes = b"") -> None: ...


def start_thread(name: str, run: Callable[[], None]) -> None:
    """Start a thread whose failure ends the process, which the daemon then starts again."""

    def run_or_exit() -> None:
        try:
            run()
        except ConnectionError:  # the daemon has ended
            pass
        except OplError as error:
            _logger.error("%s", error)
        except Exception as error:  # its message could hold a URL with a password
            frames = "".join(traceback.format_tb(error.__traceback__))
            _logger.error("%s failed with %s in %s", name, type(error).__name__, frames)
        os._exit(1)

    threading.Thread(target=run_or_exit, name=name, daemon=True).start()


class ClassifierFactory:
    """Gives each source a classifier with its own camera. Hold `lock` to make or use one."""

    def __init__(self, config: messages.IngestConfig) -> None:
        self.lock = threading.Lock()
        self._config = config
        self._directory = NodeDirectory(config.node_directory)
        self._blob_store = BlobStore(self._directory.blobs_path)

    @cached_property
    def _engine(self) -> Engine:
        return load_engine("ort", self._config.thread_count, self._config.gpu)

    def read_model(self, command: messages.SetModel) -> Model:
        model = self._blob_store.read_model(command.model_id)
        if command.labels:
            return model.filter_labels(command.labels.__contains__)
        return Model.with_zero_head(model.trunk, _PLACEHOLDER_LABELS)

    def create_classifier(self, model: Model) -> Classifier:
        camera_source = CameraSource(self._config.data, self._directory.index_path)
        classifier = Classifier(self._engine, model, camera_source)
        classifier.false_alarm_rate = self._config.false_alarm_rate
        return classifier


class SourceRunner:
    """Starts with the first call of `set_model`. An input that has to wait is replaced."""

    def __init__(
        self,
        name: str,
        config: messages.IngestConfig,
        classifier_factory: ClassifierFactory,
        send_message: MessageSender,
    ) -> None:
        self.speed = 1.0
        self._name = name
        self._config = config
        self._source = config.sources[name]
        self._classifier_factory = classifier_factory
        self._send_message = send_message
        self._reader = SourceReader(
            name,
            self._source,
            NodeDirectory(config.node_directory),
            self._offer_input,
            self._get_interval_seconds,
        )
        self._analyzer = StreamAnalyzer(
            StreamOptions(
                config.background_labels,
                config.data.region,
                self._source.sensitivity,
                readings_rate_hz=config.data.sample_rate or 0,
            )
        )
        # Written by the other threads, which then set `_wake_event`.
        self._wake_event = threading.Event()
        self._model_command: messages.SetModel | None = None
        self._waiting_inputs: deque[tuple[StreamInput, float]] = deque(maxlen=_MAX_WAITING_READINGS)
        self._waiting_lock = threading.Lock()
        self._latest_input: StreamInput | None = None

        self._applied_command: messages.SetModel | None = None
        self._model_retry_time = 0.0
        self._trunk: Trunk | None = None
        self._classifier: Classifier | None = None
        self._model_error = self._input_error = ""
        self._model_seconds = 0.0  # that the latest input took
        self._kept_inputs: deque[tuple[int, StreamInput]] = deque(maxlen=_KEPT_INPUT_COUNT)
        self._input_ids = itertools.count()
        self._wall_offset_seconds = 0.0  # from the stream's clock
        self._input_arrival_time = time.monotonic()
        self._published_event: tuple[StreamEvent, float] | None = None  # with its start
        self._snapshot_due_time = -np.inf
        self._sent_report: SourceReport | None = None
        self._report_time = time.monotonic()
        self._examined_count = 0

    def set_model(self, command: messages.SetModel) -> None:
        is_first = self._model_command is None
        self._model_command = command
        self._reader.kind = command.kind
        if is_first:
            start_thread(f"source {self._name}", self._examine_inputs)
        self._wake_event.set()

    def encode_sample(self, input_id: int | None) -> tuple[bytes, str]:
        """Return the kept input `input_id` or else the latest one, or b"" if there is none."""
        kept_inputs = dict(self._kept_inputs.copy())
        stream_input = self._latest_input if input_id is None else kept_inputs.get(input_id)
        return stream_input.encode_sample() if stream_input else (b"", "")

    def raise_if_stalled(self) -> None:
        """A read from a device has no timeout, and only the end of the process interrupts it."""
        is_device = self._source.driver in ("v4l2", "alsa")
        seconds = time.monotonic() - self._reader.activity_time
        if is_device and self._reader.is_reading and seconds > _STALL_SECONDS:
            raise UnavailableError(f"source {self._name} has sent nothing for {seconds:.0f} s")

    # The reading thread.

    def _read_source(self) -> None:
        backoff = Backoff(_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS)
        while True:
            start_time = time.monotonic()
            self._reader.read_until_failure()
            self._latest_input = None
            self._wake_event.set()
            if time.monotonic() - start_time > _MAX_RETRY_SECONDS:
                backoff.reset()
            time.sleep(backoff.record_failure())

    def _get_interval_seconds(self) -> float:
        """Return the least time between inputs. When hot, the model also rests in between."""
        is_camera = self._reader.kind == "image"
        interval_seconds = 1 / (self._source.rate or DEFAULT_FRAME_RATE) if is_camera else 0.0
        if self.speed == 1:
            return interval_seconds
        return max(interval_seconds, self._model_seconds) / self.speed

    def _offer_input(self, stream_input: StreamInput) -> None:
        self._latest_input = stream_input
        while isinstance(stream_input, FileInput) and self._waiting_inputs:
            time.sleep(0.01)  # the reader drops the oldest of too many files, before it reads them
        with self._waiting_lock:
            if not isinstance(stream_input, ReadingsInput):
                self._waiting_inputs.clear()
            self._waiting_inputs.append((stream_input, time.time()))
        self._wake_event.set()

    # The examining thread.

    def _examine_inputs(self) -> None:
        self._apply_model()
        start_thread(f"reader {self._name}", self._read_source)
        while True:
            if not self._waiting_inputs:
                self._wake_event.wait(_REPORT_INTERVAL_SECONDS)
            self._wake_event.clear()
            self._apply_model()
            with self._waiting_lock:
                waiting_input = self._waiting_inputs.popleft() if self._waiting_inputs else None
            if waiting_input:
                self._examine_input(*waiting_input)
            elif self._has_input_ended():
                self._analyzer.end_stream()
            self._publish_event(None)
            self._report_state()

    def _has_input_ended(self) -> bool:
        seconds = time.monotonic() - self._input_arrival_time
        if isinstance(self._latest_input, FileInput):
            return seconds > _FILE_EVENT_SECONDS
        return seconds > _OUTAGE_SECONDS and not self._reader.is_connected

    def _apply_model(self) -> None:
        command = self._model_command
        is_retry_due = self._model_error and time.monotonic() > self._model_retry_time
        if command is None or (command == self._applied_command and not is_retry_due):
            return
        self._applied_command, self._model_error = command, ""
        try:
            with self._classifier_factory.lock:
                self._load_classifier(command)
        except OplError as error:
            self._model_error = f"cannot load the model: {error}"
            self._model_retry_time = time.monotonic() + _MODEL_RETRY_SECONDS
        self._analyzer.options = replace(self._analyzer.options, columns=command.columns)
        self._analyzer.set_classifier(self._classifier, has_labels=bool(command.labels))
        recipe = self._classifier.recipe if self._classifier else None
        step_count = self._config.data.window
        if recipe and recipe.kind == "series":
            rate_ratio = compute_rate_ratio(self._config.data.sample_rate or 0, recipe.rate_hz)
            step_count = max(1, round(recipe.shape[0] * rate_ratio))
        self._reader.window_seconds = get_window_seconds(recipe)
        self._reader.layout = ReadingsLayout(command.columns, step_count, command.is_series)

    def _load_classifier(self, command: messages.SetModel) -> None:
        model = self._classifier_factory.read_model(command) if command.model_id else None
        if model and self._classifier and self._trunk is model.trunk:
            self._classifier.head = model.head
            return
        self._classifier = self._trunk = None  # frees the old session before the new one exists
        self._analyzer.set_classifier(None)
        if model:
            self._classifier = self._classifier_factory.create_classifier(model)
            self._trunk = model.trunk
        release_free_memory()

    def _examine_input(self, stream_input: StreamInput, wall_time: float) -> None:
        self._input_arrival_time = time.monotonic()
        self._wall_offset_seconds = wall_time - stream_input.time
        self._examined_count += 1
        try:
            with self._classifier_factory.lock:
                start_time = time.monotonic()
                analysis = self._analyzer.analyze_input(stream_input)
                self._model_seconds = time.monotonic() - start_time
        except OplError as error:
            self._input_error = format_error(error)
            return
        self._publish_event(stream_input)
        if analysis is None and isinstance(stream_input, ReadingsInput) and not self._classifier:
            analysis = Analysis(True, [], _summarise_readings(stream_input.values))
        if analysis:
            self._input_error = ""
            self._publish_observation(stream_input, wall_time, analysis)

    def _publish_observation(self, item: StreamInput, wall_time: float, analysis: Analysis) -> None:
        input_id = next(self._input_ids)
        self._kept_inputs.append((input_id, item))
        while len(self._kept_inputs) > 1 and (
            sum(kept.size_bytes for _, kept in self._kept_inputs) > _MAX_KEPT_INPUT_BYTES
        ):
            self._kept_inputs.popleft()
        message = messages.InputObserved(
            source=self._name,
            input_id=input_id,
            time=wall_time,
            is_active=analysis.is_active,
            prediction=analysis.result,
            scores=analysis.scores,
            box=analysis.box,
            boxes=analysis.boxes,
            size=item.size if isinstance(item, PictureInput) else analysis.frame_size,
            feature_space=self._trunk.digest if self._trunk else f"{len(analysis.features)} values",
        )
        self._send_message(message, np.nan_to_num(analysis.features).astype(np.float32).tobytes())

    def _publish_event(self, stream_input: StreamInput | None) -> None:
        """Send the end of the published event and the start of the current one, if they differ."""
        event = self._analyzer.event
        if self._published_event and self._published_event[0] is not event:
            self._send_message(messages.EventChanged(phase="end", event=self._describe_event()))
            self._published_event = None
        if event and not self._published_event:
            self._published_event = event, event.period.start + self._wall_offset_seconds
            snapshot, suffix = self._take_snapshot(stream_input) if stream_input else (b"", "")
            description: SourceEvent = {**self._describe_event(), "snapshot": suffix or None}
            self._send_message(messages.EventChanged(phase="start", event=description), snapshot)

    def _describe_event(self) -> SourceEvent:
        assert self._published_event
        event, start = self._published_event
        return SourceEvent(
            id=0,
            source=self._name,
            label=event.period.label,
            start=start,
            end=max(start, event.period.end + self._wall_offset_seconds),
            score=event.period.score,
            unknown=event.is_unknown,
            anomaly=event.anomaly,
            box=event.box,
            boxes=event.boxes,
            snapshot=None,
        )

    def _take_snapshot(self, stream_input: StreamInput) -> tuple[bytes, str]:
        due_time = max(self._snapshot_due_time, stream_input.time)
        burst_seconds = _SNAPSHOT_BURST_COUNT * _SNAPSHOT_INTERVAL_SECONDS
        if self._config.stores_snapshots and due_time - stream_input.time < burst_seconds:
            self._snapshot_due_time = due_time + _SNAPSHOT_INTERVAL_SECONDS
            with suppress(InvalidInputError):
                content, suffix = stream_input.encode_sample()
                if len(content) <= _MAX_SNAPSHOT_BYTES:
                    return content, suffix
        return b"", ""

    def _report_state(self) -> None:
        reader = self._reader
        state: Literal["connecting", "running", "failed"] = "running"
        if not reader.is_connected:
            state = "failed" if reader.error_message else "connecting"
        report = SourceReport(
            name=self._name,
            url=self._source.url,
            kind=reader.kind,
            state=state,
            error=reader.error_message or self._model_error or self._input_error,
            rate=self._sent_report["rate"] if self._sent_report else 0.0,
            label=self._analyzer.label if reader.is_connected else None,
        )
        now = time.monotonic()
        if is_due := now - self._report_time >= _REPORT_INTERVAL_SECONDS:
            report["rate"] = round(self._examined_count / (now - self._report_time), 1)
            self._report_time, self._examined_count = now, 0
        if report != self._sent_report or (is_due and self._published_event):
            event = self._describe_event() if self._published_event else None
            self._send_message(messages.SourceState(report=report, event=event))
            self._sent_report = report


def _summarise_readings(values: Array) -> Array:
    """Return features for readings that no model takes yet: the level and spread of each column."""
    rows = np.nan_to_num(np.atleast_2d(values), posinf=0, neginf=0).astype(np.float64)
    return np.concatenate([rows.mean(axis=0), rows.std(axis=0)])
