"""A node under one set of settings. This is the only place where its parts are wired together."""

import asyncio
from collections.abc import Sequence

from opl.daemon.app.role_supervisor import RoleSupervisor
from opl.daemon.app.sample_editor import SampleEditor
from opl.daemon.config.credentials import NodeCredentials
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.privacy import get_min_shared_samples
from opl.daemon.config.settings import Settings
from opl.daemon.learning.context import DaemonLearnerContext
from opl.daemon.learning.contributors import ContributorRegistry
from opl.daemon.learning.learner import LearnerLoop
from opl.daemon.learning.responder import SessionResponder
from opl.daemon.monitors.capture_hub import CaptureHub
from opl.daemon.monitors.dataset import DatasetMonitor
from opl.daemon.monitors.resources import ResourceMonitor
from opl.daemon.network.channel import PeerChannel
from opl.daemon.network.peer_network import PeerNetwork
from opl.daemon.network.sessions import SessionRegistry
from opl.daemon.role import RoleContext, RoleSpec
from opl.daemon.runtime.concurrency import cancel_tasks, run_concurrently
from opl.daemon.storage.node_store import NodeStore
from opl.daemon.worker.client import WorkerClient, find_engine_interpreter
from opl.daemon.worker.jobs import WorkerConfig
from opl.hwprobe.probe import HardwareProbe
from opl.protocol.errors import SessionClosedError, translate_to_session_errors
from opl.protocol.messages import NodeProfile, SessionOpeningMessage

_WORKER_IDLE_SECONDS = 10.0
_SESSION_CLOSE_TIMEOUT_SECONDS = 2.0
_ROLE_START_POLL_SECONDS = 0.005


class Node:
    """The worker, monitors, learner, responder and roles. A reload replaces all of them."""

    def __init__(
        self,
        directory: NodeDirectory,
        settings: Settings,
        credentials: NodeCredentials,
        store: NodeStore,
        probe: HardwareProbe,
        network: PeerNetwork,
        role_specs: Sequence[RoleSpec],
        capture: CaptureHub,
    ) -> None:
        """Blocks, to read stored state."""
        self.settings = settings
        self.credentials = credentials
        self.board = probe.board
        self.network = network
        self._run_id = network.create_run_id()
        self.peer_registry = peers = network.peer_registry
        self.sessions = sessions = SessionRegistry()
        self.worker = worker = _create_worker(directory, settings, probe.core_count, role_specs)
        resources = ResourceMonitor(settings.hardware, probe, store, worker, sessions)
        dataset = DatasetMonitor(
            settings.data.path, store, worker, resources, get_min_shared_samples(settings)
        )
        self.resource_monitor = resources
        self.dataset_monitor = dataset
        self.sample_editor = SampleEditor(settings.data, directory.index_path, dataset)
        self.contributors = contributors = ContributorRegistry(
            credentials, settings, store, dataset, network
        )
        self.learner_context = context = DaemonLearnerContext(
            credentials.id,
            settings,
            store,
            worker,
            dataset,
            resources,
            sessions,
            peers,
            contributors,
        )
        seed = credentials.fleet.seed
        self.learner = LearnerLoop(
            settings,
            seed,
            context,
            worker,
            dataset,
            resources,
            peers,
            self._list_supervisors,
            [holder_id for spec in role_specs for holder_id in spec.external_holder_ids],
        )
        self._responder = SessionResponder(
            settings, seed, context, worker, dataset, resources, sessions, peers
        )
        role_context = RoleContext(
            settings=settings,
            directory=directory,
            credentials=credentials,
            store=store,
            worker=worker,
            resources=resources,
            dataset=dataset,
            peers=peers,
            sessions=sessions,
            learner=self.learner,
            responder=self._responder,
            capture=capture,
            notify_profile_changed=network.profile_changed.notify_all,
        )
        self.role_supervisors = {
            spec.name: RoleSupervisor(spec, role_context)
            for spec in role_specs
            if spec.is_enabled(settings)
        }
        for notifier in (
            resources.changed,
            dataset.changed,
            dataset.pending_changed,
            contributors.changed,
            context.profile_changed,
        ):
            notifier.forward_to(network.profile_changed)
        self._incoming_sessions: dict[PeerChannel, asyncio.Task[None]] = {}
        self._is_stopped = False

    async def run(self) -> None:
        """Run until cancelled. The network is not part of this, so peers stay connected."""
        try:
            await run_concurrently(
                self.dataset_monitor.run(),
                self.sample_editor.run(),
                self.resource_monitor.run(),
                self.contributors.run(),
                self.learner_context.track_contacts(),
                self._run_learner(),
                self._close_sessions_on_exit(),
                *(supervisor.run() for supervisor in self._list_supervisors()),
            )
        finally:
            await self.worker.close()

    def mark_stopped(self) -> None:
        """End each wait for a role's start. `run` does this itself when it ends."""
        self._is_stopped = True
        for supervisor in self._list_supervisors():
            supervisor.mark_stopped()

    def get_role_errors(self) -> set[str]:
        """Return the message of each role that has failed lately."""
        return {supervisor.error_message for supervisor in self._list_supervisors()} - {""}

    async def wait_until_roles_run(self) -> None:
        """Return once each role has started or has failed, or the node has stopped."""
        for supervisor in self._list_supervisors():
            while supervisor.get_status().is_starting and not self._is_stopped:  # noqa: ASYNC110
                await asyncio.sleep(_ROLE_START_POLL_SECONDS)

    def build_profile(self) -> NodeProfile:
        """Return what peers are told about this node."""
        inventory, context = self.dataset_monitor.inventory, self.learner_context
        profile = NodeProfile(
            name=self.settings.name,
            run=self._run_id,
            accepting=self.resource_monitor.decision.accepting,
            scanning=self.dataset_monitor.is_initial_scan_running,
            data=inventory.schema_ if inventory.shared else None,
            labels=inventory.shared,
            data_version=inventory.shared_version,
            work=context.training_status,
            origins=self.contributors.get_counters(),
            relay=context.relay_offers,
            updating=self.dataset_monitor.is_updating or context.is_fetching_summaries,
            privacy=context.privacy_mode,
            initial_model=context.hub_model.architecture.name if context.hub_model else "",
        )
        role_fields: dict[str, object] = {}
        for supervisor in self._list_supervisors():
            role_fields.update(supervisor.get_profile_fields())
        return profile.model_copy(update=role_fields)

    async def serve_session(self, channel: PeerChannel, opening: SessionOpeningMessage) -> None:
        """Pass an incoming session to the first handler that accepts `opening`."""
        if channel.peer_id in self.settings.network.blocked:
            raise SessionClosedError("blocked", f"{self.settings.name} has blocked this node")
        await self._wait_for_roles()
        if self._is_stopped:
            raise _create_stopping_error()
        handlers = [
            handler
            for supervisor in self._list_supervisors()
            for handler in supervisor.get_session_handlers()
        ]
        handler = next(
            (h for h in (*handlers, self._responder) if h.accepts_opening(opening)), None
        )
        if handler is None:
            raise opening.create_unhandled_error()
        task = asyncio.current_task()
        assert task
        self._incoming_sessions[channel] = task
        try:
            with translate_to_session_errors():
                await handler.serve_session(channel, opening)
        finally:
            del self._incoming_sessions[channel]

    def _list_supervisors(self) -> list[RoleSupervisor]:
        return list(self.role_supervisors.values())

    async def _wait_for_roles(self) -> None:
        for supervisor in self._list_supervisors():
            await supervisor.wait_until_started()

    async def _run_learner(self) -> None:
        await self._wait_for_roles()  # an update task may forbid what the strategy would do first
        await self.learner.run()

    async def _close_sessions_on_exit(self) -> None:
        try:
            await asyncio.Event().wait()
        finally:
            self._is_stopped = True
            for channel in list(self._incoming_sessions):
                channel.mark_closed(_create_stopping_error())
            if tasks := list(self._incoming_sessions.values()):
                await asyncio.wait(tasks, timeout=_SESSION_CLOSE_TIMEOUT_SECONDS)
                await cancel_tasks(self._incoming_sessions.values())


def _create_stopping_error() -> SessionClosedError:
    return SessionClosedError("gone", "the node is stopping or reloading its settings")


def _create_worker(
    directory: NodeDirectory, settings: Settings, core_count: int, role_specs: Sequence[RoleSpec]
) -> WorkerClient:
    engine = settings.engine
    config = WorkerConfig(
        node_directory=directory.path,
        data=settings.data,
        engine=engine.name,
        thread_count=engine.threads or core_count,
        gpu=engine.gpu_options,
        is_background=True,
        job_handlers={spec.name: spec.job_handler for spec in role_specs if spec.job_handler},
    )
    interpreter = find_engine_interpreter(engine.name, engine.environment)
    return WorkerClient(config, _WORKER_IDLE_SECONDS, str(interpreter))
