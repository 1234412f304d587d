"""The interface between a node and its optional roles.

A role is a package with a `RoleSpec`. The node creates each enabled role from its spec, restarts
it if it fails, and reaches it only through the methods of `Role`.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar

from aiohttp import web

from opl.daemon.config.credentials import NodeCredentials
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings import Settings
from opl.daemon.learning.responder import EncounterHooks, SessionHandler
from opl.daemon.monitors.capture_hub import CaptureHub
from opl.daemon.network.channel import PeerChannel
from opl.daemon.network.peer_registry import ConnectedPeer
from opl.daemon.network.sessions import SessionRegistry
from opl.daemon.runtime.concurrency import ChangeNotifier
from opl.daemon.storage.node_store import NodeStore
from opl.daemon.worker.client import WorkerClient
from opl.hwprobe.guard import GuardDecision
from opl.protocol.errors import UnavailableError
from opl.protocol.messages import InvitationMessage
from opl.trainers.data.inventory import Inventory
from opl.trainers.strategies.interface import DataHolder, LearnerContext, SessionLink, StoredModel

if TYPE_CHECKING:
    from opl.trainers.strategies.auto import UpdateTask

_TargetT = TypeVar("_TargetT")


@dataclass(frozen=True)
class RoleStatus:
    """A role's part of the node's status."""

    activity: str = ""  # appended to the node's activity
    notice: str = ""  # a problem that the user should know of
    is_busy: bool = False  # the node is not settled while this is true
    is_starting: bool = False  # a reload waits for the end of this, to report a failure


class Role:
    """The base of all roles. A role overrides the methods that it needs.

    An exception from `run`, or an unexpected one from any other method or from an update task,
    is reported in the node's status. The instance is then replaced, after a backoff.
    """

    async def run(self) -> None:
        """Do the role's background work until cancelled. The role stays active if this returns."""

    def get_status(self) -> RoleStatus:
        return RoleStatus()

    def get_profile_fields(self) -> Mapping[str, object]:
        """Return fields of the `NodeProfile`. Call `notify_profile_changed` when they change."""
        return {}

    def get_update_tasks(self) -> Sequence["UpdateTask"]:
        """Return the tasks that may change the served model. The learner's loop runs them."""
        return ()

    def get_session_handlers(self) -> Sequence[SessionHandler]:
        """Return the handlers that are offered each incoming session before the responder."""
        return ()


class RoleStoppedError(UnavailableError):
    """Raised to a route handler to have the request repeated on the role's next instance."""

    def __init__(self) -> None:
        super().__init__("the node is stopping or reloading its settings; try again")


class ResourceView(Protocol):
    """The guard's state. `changed` fires when the cause of a refusal changes."""

    @property
    def changed(self) -> ChangeNotifier: ...

    @property
    def decision(self) -> GuardDecision: ...

    def get_refusal(self) -> UnavailableError | None: ...

    def require_accepting(self) -> None: ...


class DatasetView(Protocol):
    """The node's own data. `changed` fires after each scan."""

    @property
    def changed(self) -> ChangeNotifier: ...

    @property
    def inventory(self) -> Inventory: ...

    @property
    def is_ready(self) -> bool: ...

    @property
    def has_pending_changes(self) -> bool: ...

    @property
    def error_message(self) -> str: ...


class PeerView(Protocol):
    """The peers in range, by ID. `changed` fires when one arrives, leaves or changes."""

    @property
    def changed(self) -> ChangeNotifier: ...

    @property
    def peers(self) -> Mapping[str, ConnectedPeer]: ...

    def get_peer_name(self, peer_id: str) -> str: ...

    async def open_session_channel(self, peer_id: str) -> PeerChannel: ...


class HolderView(LearnerContext, Protocol):
    """The strategy's own context, with sessions that can count in an outside party's round."""

    @property
    def activity(self) -> str: ...

    async def open_session(self, holder: DataHolder, round_id: str = "") -> SessionLink: ...


class LearnerView(Protocol):
    """The learner's loop."""

    @property
    def context(self) -> HolderView: ...

    def request_iteration(self) -> None: ...

    async def require_updatable(self, operation: str) -> None: ...

    async def get_initial_model(self) -> StoredModel | None: ...


class ResponderView(Protocol):
    """The neighbour's side of an encounter."""

    async def serve_encounter(
        self, channel: PeerChannel, invitation: InvitationMessage, hooks: EncounterHooks
    ) -> None: ...


@dataclass(frozen=True)
class RoleContext:
    """All that a role may use. Only its factory sees this, and passes on what each part needs."""

    settings: Settings
    directory: NodeDirectory
    credentials: NodeCredentials
    store: NodeStore
    worker: WorkerClient
    resources: ResourceView
    dataset: DatasetView
    peers: PeerView
    sessions: SessionRegistry
    learner: LearnerView
    responder: ResponderView
    capture: CaptureHub
    notify_profile_changed: Callable[[], None]


@dataclass(frozen=True)
class QueryParameter:
    name: str
    description: str
    is_list: bool = False  # may be repeated or left out
    is_optional: bool = False

    @property
    def is_required(self) -> bool:
        return not (self.is_list or self.is_optional)


@dataclass(frozen=True)
class RequestBody:
    description: str
    json_type: str = ""  # as "module:class"; without it, the body is raw bytes


@dataclass(frozen=True)
class Route(Generic[_TargetT]):
    """An operation of the control API, for both the server and the OpenAPI document.

    `handler` receives the running role, and returns a response or a JSON value of
    `response_type`. Its docstring is the operation's summary.
    """

    method: Literal["GET", "POST"]
    path: str
    operation_id: str
    handler: Callable[[_TargetT, web.Request], Awaitable[object]]
    response_type: type
    parameters: tuple[QueryParameter, ...] = ()
    request_body: RequestBody | None = None
    response_media_type: str = "application/json"


@dataclass(frozen=True)
class RoleSpec:
    """A role's static description. Importing it must be cheap, since every node does."""

    name: str
    is_enabled: Callable[[Settings], bool]
    # "module:function", from a `RoleContext` to a `Role`. It runs in a thread, so it may block.
    factory: str
    # "module:function", a `RoleJobHandler` for the `RoleJob`s with this role's name.
    job_handler: str = ""
    routes: tuple[Route[Any], ...] = ()
    # The holder IDs under which it stores summaries of data from outside the fleet. Such
    # summaries stay in use while the role is switched off.
    external_holder_ids: tuple[str, ...] = ()
    disabled_message: str = "the role is switched off"  # what its routes then answer
