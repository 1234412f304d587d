"""The Flower client: keeps a SuperNode process running, and replies to what it forwards."""

import asyncio
import logging
import os
import sys
from contextlib import suppress
from importlib.util import find_spec
from typing import NoReturn

from pydantic import TypeAdapter

from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.roles import FLOWER_MISSING_MESSAGE, FLOWER_OFFLINE_ENVIRONMENT
from opl.daemon.config.settings import Settings
from opl.daemon.federation.identity import derive_supernode_secret
from opl.daemon.federation.ipc import (
    ClientReply,
    DisconnectedEvent,
    JoinedEvent,
    ServerRequest,
    SuperNodeConfig,
    SuperNodeEvent,
)
from opl.daemon.federation.server_requests import ServerRequestHandler
from opl.daemon.network.sessions import SessionRegistry
from opl.daemon.role import DatasetView, LearnerView, PeerView
from opl.daemon.runtime.allocator import release_free_memory
from opl.daemon.runtime.backoff import Backoff, retry_with_backoff
from opl.daemon.runtime.concurrency import ChangeNotifier, run_concurrently, wait_up_to
from opl.daemon.runtime.ipc import encode_frame, read_frame
from opl.daemon.runtime.text import escape_control_characters
from opl.daemon.storage.database import DatabaseDamagedError
from opl.daemon.storage.node_store import NodeStore
from opl.protocol.errors import (
    InvalidInputError,
    OplError,
    SessionClosedError,
    UnavailableError,
    WorkerExitError,
    format_error,
    to_session_error,
)
from opl.protocol.limits import MAX_LABELS, MAX_MESSAGE_BYTES
from opl.trainers.core.state_key import StateKey
from opl.trainers.strategies.interface import StoredModel

_logger = logging.getLogger("opl")

_EVENT_ADAPTER: TypeAdapter[SuperNodeEvent] = TypeAdapter(SuperNodeEvent)
_FLOWER_NODE_ID_KEY = StateKey("flower node", int, 0)  # as the SuperLink assigned it

_INITIAL_RETRY_SECONDS = 1.0
_MAX_RETRY_SECONDS = 60.0
_EXIT_TIMEOUT_SECONDS = 3.0  # for the SuperNode to deactivate the node
_FLOAT32_BYTES = 4


class UplinkState:
    """Whether the node has joined the SuperLink. `changed` fires with each update."""

    def __init__(self) -> None:
        self.is_connected = False
        self.changed = ChangeNotifier()

    def set_connected(self, is_connected: bool) -> None:
        self.is_connected = is_connected
        self.changed.notify_all()


class FlowerClient:
    """Owns the SuperNode process, and restarts it with backoff."""

    def __init__(
        self,
        settings: Settings,
        directory: NodeDirectory,
        store: NodeStore,
        dataset: DatasetView,
        peers: PeerView,
        sessions: SessionRegistry,
        learner: LearnerView,
        handler: ServerRequestHandler,
        uplink: UplinkState,
    ) -> None:
        self.error_message = ""  # of the latest failure, until something succeeds
        self._node_name = settings.name
        self._options = settings.federation
        self._directory = directory
        self._store = store
        self._dataset = dataset
        self._sessions = sessions
        self._learner = learner
        self._handler = handler
        self._uplink = uplink
        self._data_sources_changed = ChangeNotifier(dataset.changed, peers.changed)
        self._backoff = Backoff(_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS)

    @property
    def activity(self) -> str:
        idle_activity = "a client of" if self._uplink.is_connected else "joining"
        activity = self._handler.activity or idle_activity
        return f"{activity} the SuperLink at {self._options.superlink}"

    async def run(self) -> None:
        if await asyncio.to_thread(find_spec, "flwr") is None:
            await self._report_problem(FLOWER_MISSING_MESSAGE)
            return
        await retry_with_backoff(self._run_supernode, self._backoff, self._report_failure)

    async def _run_supernode(self) -> None:
        initial_model = await self._wait_for_initial_model()
        config = await asyncio.to_thread(self._build_supernode_config, initial_model)
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "opl.daemon.federation.supernode"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            limit=MAX_MESSAGE_BYTES,
            cwd="/",  # `-m` puts the working directory first on the module path
            env={**os.environ, **FLOWER_OFFLINE_ENVIRONMENT},
        )
        assert process.stdin and process.stdout
        try:
            process.stdin.writelines(encode_frame(config))
            await run_concurrently(
                self._handle_events(process.stdout, process.stdin), _raise_on_exit(process)
            )
        finally:
            self._uplink.set_connected(False)
            await _stop_supernode(process)

    async def _wait_for_initial_model(self) -> StoredModel:
        """Wait until the node can build a model, since it must not join before it can reply."""
        while True:
            change_event = self._data_sources_changed.get_next_event()
            if self._dataset.is_ready and (model := await self._learner.get_initial_model()):
                # Creating the model replaces the learner's activity, which an iteration restores.
                self._learner.request_iteration()
                return model
            await change_event.wait()

    def _build_supernode_config(self, initial_model: StoredModel) -> SuperNodeConfig:
        max_head_bytes = _FLOAT32_BYTES * MAX_LABELS * (initial_model.architecture.width + 1)
        model_bytes = self._store.blob_store.read_manifest(initial_model.id).size_bytes
        max_array_bytes = model_bytes + 2 * max_head_bytes  # the means are as large as the head
        return SuperNodeConfig(
            superlink=self._options.superlink,
            certificate=self._options.certificate,
            insecure=self._options.insecure,
            secret=derive_supernode_secret(self._directory),
            node_id=self._store.get_state(_FLOWER_NODE_ID_KEY),
            max_message_bytes=2 * max_array_bytes + MAX_MESSAGE_BYTES,  # arrays may be float64
        )

    async def _handle_events(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with suppress(EOFError, ConnectionError):
            while True:
                event_json, payload = await read_frame(reader, MAX_MESSAGE_BYTES)
                match event := _EVENT_ADAPTER.validate_json(event_json):
                    case JoinedEvent():
                        await self._record_joined(event.node_id)
                    case DisconnectedEvent():
                        self._uplink.set_connected(False)
                        await self._report_problem(
                            f"cannot use the SuperLink {self._options.superlink}: "
                            f"{event.error_message}"
                        )
                    case ServerRequest():
                        self._sessions.add_bytes_moved(event.transferred_bytes)
                        writer.writelines(await self._build_reply_frame(event, payload))
                        del payload
                        await writer.drain()
                        release_free_memory()

    async def _record_joined(self, flower_node_id: int) -> None:
        self.error_message = ""
        self._backoff.reset()
        await asyncio.to_thread(self._store.set_state, _FLOWER_NODE_ID_KEY, flower_node_id)
        detail = f"joined the SuperLink {self._options.superlink} as node {flower_node_id}"
        await asyncio.to_thread(self._store.record_event, "federation", detail)
        self._uplink.set_connected(True)

    async def _build_reply_frame(
        self, request: ServerRequest, payload: bytes
    ) -> tuple[bytes, bytes]:
        """Return the reply to `request`. Any failure gives an error reply, and the node goes on."""
        try:
            reply, records = await self._handler.handle_request(request, payload)
            self.error_message = ""
            return await asyncio.to_thread(reply.encode_with_arrays, records)
        except Exception as error:
            if not isinstance(error, OplError | OSError):
                _logger.error("a Flower message failed", exc_info=error)
            await self._report_problem(f"declined the server's message: {_format_cause(error)}")
            error_message = f"{self._node_name} declines: {format_cause_for_server(error)}"
            return ClientReply(error_message=error_message).encode_with_arrays({})

    async def _report_failure(self, error: Exception) -> None:
        if isinstance(error, DatabaseDamagedError) or not isinstance(error, OplError | OSError):
            raise error
        await self._report_problem(f"cannot federate: {format_error(error)}")

    async def _report_problem(self, message: str) -> None:
        """Show `message` in the status, and record it unless it repeats the previous one."""
        message = escape_control_characters(message)
        if message != self.error_message:
            self.error_message = message
            await asyncio.to_thread(self._store.record_event, "problem", message)


def format_cause_for_server(error: Exception) -> str:
    """Return why a request failed, without local paths."""
    if isinstance(error, InvalidInputError):
        return str(error)
    if isinstance(error, OplError | OSError):
        return _format_cause(to_session_error(error))
    return "internal error; see the node's history"


def _format_cause(error: Exception) -> str:
    if isinstance(error, SessionClosedError | UnavailableError):
        return f"{error.reason}: {error}"
    return format_error(error)


async def _raise_on_exit(process: asyncio.subprocess.Process) -> NoReturn:
    raise WorkerExitError(f"the SuperNode stopped with status {await process.wait()}")


async def _stop_supernode(process: asyncio.subprocess.Process) -> None:
    """Close the input of `process`, which asks it to exit, and kill it after a timeout."""
    assert process.stdin and process.stdout
    process.stdin.close()
    try:
        await wait_up_to(process.wait(), _EXIT_TIMEOUT_SECONDS)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    await process.stdout.read()  # `wait` never returns while a full pipe is left unread
    await process.wait()
