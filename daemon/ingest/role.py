"""The daemon's side of the ingest process: it names the model, and publishes what is seen."""

import asyncio
import itertools
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import PurePath

import numpy as np
from pydantic import BaseModel, TypeAdapter

from opl.daemon.api_types import SourceEvent, SourceReport
from opl.daemon.config.sources import SourceSettings
from opl.daemon.ingest import messages
from opl.daemon.monitors.capture_hub import EncodedSample, Observation
from opl.daemon.role import Role, RoleContext, RoleStatus
from opl.daemon.runtime.concurrency import (
    ChangeNotifier,
    await_to_completion,
    await_with_timeout,
    run_concurrently,
    wait_up_to,
)
from opl.daemon.runtime.ipc import encode_frame, read_frame
from opl.daemon.worker.jobs import CreateModelJob
from opl.hwprobe.thermal import ThermalState
from opl.protocol.errors import OplError, StorageError, WorkerExitError
from opl.protocol.limits import MEBIBYTE
from opl.protocol.schema import DataKind, DataSchema, SourceKind
from opl.trainers.data.paths import SAMPLE_FORMATS, VIDEO_SUFFIXES
from opl.trainers.models.options import ModelSettings

_MESSAGE_ADAPTER: TypeAdapter[messages.IngestMessage] = TypeAdapter(messages.IngestMessage)
_SPEEDS: dict[ThermalState, float] = {"nominal": 1, "fair": 0.6, "serious": 0.3, "critical": 0.1}
_SPEED_CHECK_SECONDS = 1.0
_FETCH_TIMEOUT_SECONDS = 10.0
_MODEL_RETRY_SECONDS = 30.0
# For a node without data: the form of its future samples, and a model that needs no download.
_INITIAL_MODELS: dict[SourceKind, tuple[DataSchema, str]] = {
    "image": (DataSchema(kind="image", shape=(480, 640, 3)), "cnn"),
    "audio": (DataSchema(kind="audio", shape=(256, 40), sample_rate=16_000), "cnn1d"),
}


def create_role(context: RoleContext) -> Role:
    return IngestRole(context)


def select_source_kind(source: SourceSettings, node_kind: DataKind | None) -> SourceKind:
    """Return what `source` gives. One that may have both pictures and sound follows the node."""
    driver = source.driver
    if source.kind:
        return source.kind
    if driver in ("v4l2", "picamera"):
        return "image"
    suffix = PurePath(source.url).suffix.lower()
    is_recording = SAMPLE_FORMATS.get(suffix) == "audio"
    may_hold_readings = driver == "path" and not is_recording and suffix not in VIDEO_SUFFIXES
    if driver == "mqtt" or (may_hold_readings and node_kind in ("rows", "series")):
        return "series"
    return "audio" if driver == "alsa" or is_recording or node_kind == "audio" else "image"


class IngestRole(Role):
    def __init__(self, context: RoleContext) -> None:
        self._context = context
        self._hub = context.capture
        self._reports = {
            name: SourceReport(
                name=name,
                url=source.url,
                kind=select_source_kind(source, context.settings.data.kind),
                state="connecting",
                error="",
                rate=0.0,
                label=None,
            )
            for name, source in context.settings.sources.items()
        }
        self._open_events: dict[str, SourceEvent] = {}  # by source, as they would end now
        self._storage_error = ""
        self._writer: asyncio.StreamWriter | None = None
        self._request_ids = itertools.count()
        self._pending_fetches: dict[int, asyncio.Future[EncodedSample | None]] = {}
        self._initial_model_ids: dict[SourceKind, str] = {}
        self._blob_pin = context.store.blob_store.create_pin()

    def get_status(self) -> RoleStatus:
        problems = [
            f"source {name}: {report['error']}"
            for name, report in self._reports.items()
            if report["error"]
        ]
        return RoleStatus(notice="; ".join(filter(None, [self._storage_error, *problems])))

    async def run(self) -> None:
        self._hub.set_sources(self._reports.values())
        await self._hub.end_abandoned_events()
        self._hub.latest_sample_fetcher = partial(self._fetch_sample, input_id=None)
        try:
            async with self._start_process() as reader:
                await run_concurrently(
                    self._read_messages(reader), self._follow_model(), self._follow_heat()
                )
        finally:
            self._hub.latest_sample_fetcher = None
            self._hub.set_sources(
                {**report, "state": "connecting", "rate": 0.0, "label": None}
                for report in self._reports.values()
            )
            for event in list(self._open_events.values()):
                await self._end_event(event)

    @asynccontextmanager
    async def _start_process(self) -> AsyncIterator[asyncio.StreamReader]:
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            reader, writer = await asyncio.open_connection(sock=parent_socket, limit=MEBIBYTE)
            try:
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-m", "opl.daemon.ingest"),
                    stdin=child_socket.fileno(),
                    cwd="/",  # `-m` puts the working directory first on the module path
                    start_new_session=True,  # so that a camera's helper program ends with it
                )
            except BaseException:
                writer.close()
                raise
        self._writer = writer
        try:
            self._send_command(self._build_config())
            yield reader
        finally:
            self._writer = None
            writer.transport.abort()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            for fetch in self._pending_fetches.values():
                if not fetch.done():
                    fetch.set_result(None)
            await process.wait()

    def _build_config(self) -> messages.IngestConfig:
        settings, worker_config = self._context.settings, self._context.worker.config
        return messages.IngestConfig(
            node_directory=self._context.directory.path,
            sources=settings.sources,
            data=settings.data,
            background_labels=settings.events.background,
            false_alarm_rate=settings.prediction.false_alarm_rate,
            stores_snapshots=settings.events.snapshots_mb > 0,
            thread_count=max(1, worker_config.thread_count // 2),  # the rest decode and learn
            gpu=worker_config.gpu,
        )

    def _send_command(self, command: BaseModel) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(encode_frame(command)[0])

    async def _follow_heat(self) -> None:
        sent_speed = 1.0
        while True:
            speed = _SPEEDS[self._context.resources.decision.thermal_state]
            if speed != sent_speed:
                self._send_command(messages.SetSpeed(speed=speed))
                sent_speed = speed
            await asyncio.sleep(_SPEED_CHECK_SECONDS)

    async def _follow_model(self) -> None:
        changed = ChangeNotifier(self._hub.model_changed, self._context.dataset.changed)
        sent_commands: dict[str, messages.SetModel] = {}
        while True:
            next_change = changed.get_next_event()
            commands = await self._build_model_commands()
            for command in commands:
                if command != sent_commands.get(command.source):
                    self._send_command(command)
                    sent_commands[command.source] = command
            kinds = {command.kind for command in commands if not command.model_id}
            if not (missing_kinds := kinds & _INITIAL_MODELS.keys()):
                await next_change.wait()
            elif not await self._create_initial_model(min(missing_kinds)):
                await wait_up_to(next_change.wait(), _MODEL_RETRY_SECONDS)

    async def _build_model_commands(self) -> list[messages.SetModel]:
        settings, schema = self._context.settings, self._context.dataset.inventory.schema_
        model = await asyncio.to_thread(self._context.store.get_served_model)
        labels = tuple(filter(settings.learning.is_goal_label, model.labels)) if model else ()
        form = model.architecture.recipe if model and labels else schema
        node_kind = form.kind if form else settings.data.kind
        commands = []
        for name, source in settings.sources.items():
            kind = select_source_kind(source, node_kind)
            commands.append(
                messages.SetModel(
                    source=name,
                    kind=kind,
                    model_id=model.id
                    if model and labels
                    else self._initial_model_ids.get(kind, ""),
                    labels=labels,
                    # An added array must have the order of the node's own data.
                    columns=(schema and schema.columns) or (form.columns if form else ()),
                    is_series=node_kind == "series" if node_kind else bool(source.kind) or None,
                )
            )
        return commands

    async def _create_initial_model(self, kind: SourceKind) -> bool:
        """Provide a trunk for the features of a node's first inputs. Return whether that worked."""
        schema, offline_source = _INITIAL_MODELS[kind]
        context = self._context
        for model_settings in (context.settings.model, ModelSettings(source=offline_source)):
            job = CreateModelJob(
                model_settings=model_settings,
                data_schema=schema,
                seed=context.credentials.fleet.seed,
            )
            with suppress(OplError):
                model_id, _ = await context.worker.run_job(job)
                manifest = await asyncio.to_thread(context.store.blob_store.read_manifest, model_id)
                self._blob_pin.digests.update((model_id, *manifest.digests))
                self._initial_model_ids[kind] = model_id
                return True
        return False

    async def _read_messages(self, reader: asyncio.StreamReader) -> None:
        while True:
            try:
                message_json, payload = await read_frame(reader)
            except (EOFError, OSError):
                raise WorkerExitError("the process that reads the sources has ended") from None
            match message := _MESSAGE_ADAPTER.validate_json(message_json):
                case messages.SourceState():
                    self._update_state(message)
                case messages.InputObserved():
                    self._publish_observation(message, payload)
                case messages.EventChanged(phase="start"):
                    await await_to_completion(self._start_event(message.event, payload))
                case messages.EventChanged():
                    await await_to_completion(self._end_event(message.event))
                case messages.SampleFetched():
                    fetch = self._pending_fetches.get(message.request_id)
                    if fetch and not fetch.done():
                        fetch.set_result(
                            EncodedSample(payload, message.suffix) if payload else None
                        )

    def _update_state(self, state: messages.SourceState) -> None:
        name = state.report["name"]
        self._reports[name] = state.report
        self._hub.set_sources(self._reports.values())
        if state.event and (stored_event := self._open_events.get(name)):
            self._open_events[name] = _merge_stored_fields(state.event, stored_event)

    def _publish_observation(self, message: messages.InputObserved, payload: bytes) -> None:
        fields = {name: value for name, value in message if name not in ("type", "input_id")}
        self._hub.publish_observation(
            Observation(
                **fields,
                kind=self._reports[message.source]["kind"],
                features=np.frombuffer(payload, np.float32),
                fetch_sample=partial(self._fetch_sample, message.source, message.input_id),
            )
        )

    async def _start_event(self, event: SourceEvent, snapshot: bytes) -> None:
        try:
            stored_event = await self._hub.start_event(event, snapshot)
        except StorageError as error:
            self._storage_error = f"an event was lost: {error}"
        else:
            self._storage_error = ""
            self._open_events[event["source"]] = _merge_stored_fields(event, stored_event)

    async def _end_event(self, event: SourceEvent) -> None:
        if stored_event := self._open_events.pop(event["source"], None):
            try:
                await self._hub.end_event(_merge_stored_fields(event, stored_event))
            except StorageError as error:
                self._storage_error = f"an event's end was lost: {error}"

    async def _fetch_sample(self, source: str, input_id: int | None) -> EncodedSample | None:
        if self._writer is None or source not in self._reports:
            return None
        request_id = next(self._request_ids)
        self._pending_fetches[request_id] = asyncio.get_running_loop().create_future()
        try:
            self._send_command(
                messages.FetchSample(request_id=request_id, source=source, input_id=input_id)
            )
            with suppress(TimeoutError):
                fetch = self._pending_fetches[request_id]
                return await await_with_timeout(fetch, _FETCH_TIMEOUT_SECONDS)
            return None
        finally:
            del self._pending_fetches[request_id]


def _merge_stored_fields(event: SourceEvent, stored_event: SourceEvent) -> SourceEvent:
    return {**event, "id": stored_event["id"], "snapshot": stored_event["snapshot"]}
