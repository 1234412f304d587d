"""What lasts for as long as `opld` runs, and the reloads that replace the node inside it.

A reload always builds a new `Node`. It keeps the `PeerNetwork`, and so the connections to peers,
unless the network's own settings or the node's credentials have changed.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from opl.daemon.api_types import Event, EventChange, Prediction
from opl.daemon.app.node import Node
from opl.daemon.app.served_model import ServedModel
from opl.daemon.config.credentials import NodeCredentials, replace_key
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings import DashboardSettings, Settings
from opl.daemon.config.settings_file import list_fleet_settings, load_settings
from opl.daemon.monitors.capture_hub import CaptureHub
from opl.daemon.monitors.metrics import MetricSources, MetricsRecorder
from opl.daemon.network.channel import PeerChannel
from opl.daemon.network.listener import ListenError
from opl.daemon.network.peer_network import DuplicateIdentityError, PeerNetwork, PeerNetworkConfig
from opl.daemon.network.presence import AnnouncementExchange
from opl.daemon.role import Role, RoleSpec
from opl.daemon.runtime.concurrency import ChangeNotifier, run_concurrently, wait_up_to
from opl.daemon.storage.node_store import BOARD_SERIAL_KEY, NodeStore
from opl.hwprobe.probe import HardwareProbe
from opl.protocol.errors import InvalidInputError, OplError, format_error
from opl.protocol.fleet_log import FleetLog
from opl.protocol.fleet_status import PublicStatus
from opl.protocol.messages import NodeProfile, SessionOpeningMessage
from opl.protocol.text import format_list

_logger = logging.getLogger("opl")

_FILE_CHECK_SECONDS = 2.0
_MODEL_EVENTS = ("promotion", "evaluation", "revision", "rollback", "release", "damage")


class DashboardControl(Protocol):
    """What the service needs of the dashboard, which is a higher layer."""

    url: str | None
    error_message: str

    async def apply_settings(self, settings: DashboardSettings) -> None: ...

    async def run(self) -> None: ...

    def create_login_code(self) -> str: ...

    async def revoke_logins(self) -> None: ...

    def close(self) -> None: ...


class RestorePendingError(Exception):
    """Stops the service, so that a backup can replace the node's files."""


class _ReloadRequestedError(Exception):
    """Stops the running node."""


class _NetworkReplacedError(Exception):
    """Stops the running network, because `next_node` has a new one."""

    def __init__(self, next_node: Node) -> None:
        self.next_node = next_node


class NodeService:
    """Call `start`, and then `run`. This is also the network's `NetworkHost`."""

    node: Node
    served_model: ServedModel
    recorder: MetricsRecorder

    def __init__(
        self,
        directory: NodeDirectory,
        store: NodeStore,
        role_specs: Sequence[RoleSpec],
        create_dashboard: Callable[["NodeService"], DashboardControl],
    ) -> None:
        self.directory = directory
        self.store = store
        self.role_specs = role_specs
        self.capture = CaptureHub(directory.events_path)
        self.capture.change_listeners.add(self._broadcast_event_change)
        self.dashboard = create_dashboard(self)
        self.settings_error = ""  # why the last reload was rejected
        self.fleet_setting_notices: list[str] = []
        self.event_queues: set[asyncio.Queue[Event]] = set()  # each receives new history events
        self._loop = asyncio.get_running_loop()
        self._node_replaced = ChangeNotifier()
        self._reload_requested = asyncio.Event()
        # Set at the end of the next reload, and of the one in progress.
        self._next_reload_done = asyncio.Event()
        self._current_reload_done: asyncio.Event | None = None
        self._loaded_file_stamps: list[tuple[int, int]] = []

    @property
    def settings(self) -> Settings:
        return self.node.settings

    @property
    def is_reload_pending(self) -> bool:
        return (
            self._reload_requested.is_set()
            or self._current_reload_done is not None
            or self._loaded_file_stamps != self._read_file_stamps()
        )

    @property
    def columns(self) -> tuple[str, ...]:
        """The order of a program's arrays: that of the node's own data, or else its model's.

        A model adopted from a peer may have another order, which must not change their meaning.
        """
        own_columns, version = self.node.dataset_monitor.columns, self.served_model.version
        if own_columns or version is None:
            return own_columns
        return version.stored.architecture.recipe.columns

    async def start(self) -> None:
        """Build the first node, and check the stored models."""
        # The stamps are read before the settings, so that any later change causes a reload.
        self._loaded_file_stamps = await asyncio.to_thread(self._read_file_stamps)
        await self._raise_if_restore_is_pending()
        settings = await asyncio.to_thread(load_settings, self.directory.settings_path)
        self.recorder = await asyncio.to_thread(MetricsRecorder, self.store)
        node = await self._create_node(settings)
        if node.credentials.fleet_log.mode and not settings.privacy.mode:
            # Loading the credentials has rewritten a missing or damaged log, which holds the mode.
            settings = await asyncio.to_thread(load_settings, self.directory.settings_path)
            node = await self._create_node(settings, node.network, node.credentials)
        self._install_node(node)
        self.served_model = ServedModel(self.store, self.node.worker.config)
        await self.served_model.verify_blobs()
        await asyncio.to_thread(self._reload_served_version)

    async def run(self) -> None:
        self.store.on_event = self._handle_store_event
        try:
            await run_concurrently(
                self._run_networks(),
                self.served_model.run(),
                self.recorder.run(),
                self.dashboard.run(),
            )
        finally:
            self.dashboard.close()
            self.store.on_event = lambda _: None
            await self.recorder.save_records()
            await asyncio.to_thread(self.capture.events.close)

    def request_reload(self) -> asyncio.Event:
        """Read the settings, the credentials and the served version again.

        The event is set when a reload that started after this call has ended.
        """
        self._reload_requested.set()
        return self._next_reload_done

    async def classify_file(self, content: bytes, suffix: str) -> Prediction:
        self.node.worker.set_idle_priority()
        is_goal_label = self.settings.learning.is_goal_label
        return await self.served_model.classify_file(
            content, suffix, self.columns, is_goal_label, self.settings.prediction.false_alarm_rate
        )

    async def get_role(self, spec: RoleSpec) -> Role:
        """Return the role's running instance, waiting for the end of a reload if necessary."""
        while True:
            node_replaced = self._node_replaced.get_next_event()
            if (supervisor := self.node.role_supervisors.get(spec.name)) is None:
                raise InvalidInputError(spec.disabled_message)
            if role := await supervisor.get_role():
                return role
            await wait_up_to(node_replaced.wait(), _FILE_CHECK_SECONDS)

    def build_profile(self) -> NodeProfile:
        return self.node.build_profile()

    def build_public_status(self) -> PublicStatus:
        from opl.daemon.app.public_status import build_public_status  # which imports this module

        return build_public_status(self)

    def get_announcement_exchange(self) -> AnnouncementExchange:
        return self.node.contributors

    async def serve_session(self, channel: PeerChannel, opening: SessionOpeningMessage) -> None:
        await self.node.serve_session(channel, opening)

    async def _run_networks(self) -> None:
        working_settings: Settings | None = None  # under which the previous network listened
        while True:
            try:
                await run_concurrently(self.node.network.run(), self._run_nodes())
            except _NetworkReplacedError as replacement:
                working_settings = self.settings
                next_node = replacement.next_node
            except DuplicateIdentityError as error:
                await asyncio.to_thread(self._replace_key, str(error))
                next_node = await self._create_node(self.settings)
            except ListenError as error:
                if working_settings is None or working_settings == self.settings:
                    raise
                await self._reject_settings(error)
                next_node = await self._create_node(working_settings)
            self.node.mark_stopped()  # it never ran if its network could not listen
            self._install_node(next_node)

    async def _run_nodes(self) -> None:
        """Run one node after another, until a reload needs a new network."""
        network = self.node.network
        await network.wait_until_listening()
        while True:
            self.served_model.apply_data_options(self.settings.data)
            await self.dashboard.apply_settings(self.settings.dashboard)
            if self._current_reload_done:
                self._current_reload_done.set()
                self._current_reload_done = None
            with suppress(_ReloadRequestedError):
                await run_concurrently(self.node.run(), self._raise_on_reload_request())
            next_node = await self._create_reloaded_node()
            if next_node.network is not network:
                raise _NetworkReplacedError(next_node)
            self._install_node(next_node)

    async def _raise_on_reload_request(self) -> None:
        while not self.is_reload_pending:
            await wait_up_to(self._reload_requested.wait(), _FILE_CHECK_SECONDS)
            await self.dashboard.apply_settings(self.settings.dashboard)  # retries a taken port
        self._reload_requested.clear()
        self._current_reload_done = self._next_reload_done
        self._next_reload_done = asyncio.Event()
        raise _ReloadRequestedError

    async def _raise_if_restore_is_pending(self) -> None:
        if await asyncio.to_thread(self.directory.pending_restore_path.exists):
            raise RestorePendingError

    async def _create_reloaded_node(self) -> Node:
        """Return a node with the settings on disk, or with the current ones if those fail."""
        previous = self.node
        self.settings_error = ""
        self._loaded_file_stamps = await asyncio.to_thread(self._read_file_stamps)
        await self._raise_if_restore_is_pending()
        await asyncio.to_thread(self._reload_served_version)
        await previous.network.membership.synchronise_file()
        try:
            settings = await asyncio.to_thread(load_settings, self.directory.settings_path)
            node = await self._create_node(settings, previous.network)
        except (OplError, OSError) as error:
            await self._reject_settings(error)
            node = await self._create_node(self.settings, previous.network, previous.credentials)
        if node.settings.data == previous.settings.data:
            # Otherwise peers would see this node's labels vanish until the first scan ends.
            node.dataset_monitor.inherit_inventory(previous.dataset_monitor)
        return node

    async def _create_node(
        self,
        settings: Settings,
        network: PeerNetwork | None = None,
        credentials: NodeCredentials | None = None,
    ) -> Node:
        """Build a node. It keeps `network` if that was built from the same configuration."""
        probe = await asyncio.to_thread(HardwareProbe, settings.hardware)
        self.fleet_setting_notices = await asyncio.to_thread(self._describe_invalid_fleet_settings)
        if credentials is None:
            credentials = await asyncio.to_thread(self._load_credentials, probe.board.serial)
        network_config = PeerNetworkConfig.from_settings(settings, credentials)
        if network is None or network.config != network_config:
            network = PeerNetwork(network_config, credentials, self)
            network.membership.on_update = self._handle_log_update
        return await asyncio.to_thread(
            Node,
            self.directory,
            settings,
            credentials,
            self.store,
            probe,
            network,
            self.role_specs,
            self.capture,
        )

    def _install_node(self, node: Node) -> None:
        _logger.info("running %s as %s", node.settings.name, node.credentials.id)
        self.node = node
        self.store.quotas = node.settings.storage
        self.capture.events.quotas = node.settings.events
        self.capture.retain_sources(node.settings.sources)
        self.recorder.attach_sources(
            MetricSources(
                node.credentials.id,
                node.settings.name,
                node.board.name,
                node.resource_monitor,
                node.sessions,
                node.peer_registry,
            )
        )
        node.network.profile_changed.notify_all()
        self._node_replaced.notify_all()

    async def _reject_settings(self, error: Exception) -> None:
        self.settings_error = f"the earlier settings still apply, because {format_error(error)}"
        await asyncio.to_thread(self.store.record_event, "problem", self.settings_error)

    async def _handle_log_update(self, previous_log: FleetLog, log: FleetLog) -> None:
        """Record the entries that a peer has sent, and reload if they affect the node."""
        holds_legacy_token = await asyncio.to_thread(self.directory.token_path.exists)
        if descriptions := log.describe_changes(previous_log):
            await asyncio.to_thread(self.store.record_event, "fleet", format_list(descriptions))
        if descriptions or holds_legacy_token:
            self.request_reload()

    def _describe_invalid_fleet_settings(self) -> list[str]:
        with suppress(OplError, OSError):  # `settings_error` reports an unusable file
            return [
                f"the fleet's {report.key} is not applied: {report.detail}"
                for report in list_fleet_settings(self.directory.settings_path)
                if report.state == "invalid"
            ]
        return []

    def _load_credentials(self, board_serial: str) -> NodeCredentials:
        """Load the node's key. If that was copied to this board, replace it if the node can."""
        key_path = self.directory.key_path
        stored_key = key_path.read_text(errors="replace") if key_path.exists() else ""
        credentials = NodeCredentials.load(self.directory)
        if stored_key != credentials.member.key_pem:
            detail = f"{key_path.name} was missing or damaged; this node is {credentials.id}"
            self.store.record_event("identity", detail)
        stored_serial = self.store.get_state(BOARD_SERIAL_KEY)
        if not board_serial or board_serial == stored_serial:
            return credentials
        if stored_serial:
            if not credentials.can_replace_key:
                return replace(credentials, is_moved=True)
            self._replace_key("its directory was made on another board")
            credentials = NodeCredentials.load(self.directory)
        with suppress(OplError):
            self.store.set_state(BOARD_SERIAL_KEY, board_serial)
        return credentials

    def _replace_key(self, cause: str) -> None:
        node_id = replace_key(self.directory)
        self.store.record_event("identity", f"this node is now {node_id}: {cause}")

    def _read_file_stamps(self) -> list[tuple[int, int]]:
        """Return the change time and size of each file that a reload reads."""
        stamps = []
        directory = self.directory
        for path in (
            directory.settings_path,
            directory.membership_path,
            directory.pending_restore_path,
        ):
            with suppress(OSError):
                stat = path.stat()
                stamps.append((stat.st_ctime_ns, stat.st_size))
        return stamps

    def _reload_served_version(self) -> None:
        self.served_model.reload_from_store()
        version = self.served_model.version
        self._loop.call_soon_threadsafe(self.recorder.record_served_version, version)
        self._loop.call_soon_threadsafe(self.capture.model_changed.notify_all)

    def _handle_store_event(self, event: Event) -> None:
        """Runs in the thread that recorded `event`."""
        if event["event"] in _MODEL_EVENTS:
            self._reload_served_version()
        self._loop.call_soon_threadsafe(self._broadcast_event, event)

    def _broadcast_event_change(self, change: EventChange) -> None:
        event = change["event"]
        self._broadcast_event(
            Event(
                time=event["start"] if event["end"] is None else event["end"],
                event=f"event_{change['phase']}",
                peer="",
                detail=f"{event['source']}: {event['label']}",
                source_event=event,
            )
        )

    def _broadcast_event(self, event: Event) -> None:
        for queue in self.event_queues:
            with suppress(asyncio.QueueFull):  # a client that does not read misses events
                queue.put_nowait(event)
