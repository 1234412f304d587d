"""The federation role: a Flower client, an edge, or a member of an edge's group."""

from collections.abc import Mapping, Sequence

from opl.daemon.federation.adoption import ModelAdopter
from opl.daemon.federation.client import FlowerClient, UplinkState
from opl.daemon.federation.client_trainer import CostReportingTrainer, LocalFederatedTrainer
from opl.daemon.federation.edge import EdgeAggregator
from opl.daemon.federation.edge_member import EdgeGroupMember
from opl.daemon.federation.resource_usage import ResourceUsageMeter
from opl.daemon.federation.round_deduplication import RoundDeduplicator
from opl.daemon.federation.server_requests import ServerRequestHandler
from opl.daemon.learning.responder import SessionHandler
from opl.daemon.role import Role, RoleContext, RoleStatus
from opl.daemon.runtime.concurrency import run_concurrently
from opl.trainers.strategies.auto import UpdateTask


def create_role(context: RoleContext) -> Role:
    settings, store, learner = context.settings, context.store, context.learner
    adopter = ModelAdopter(learner.context, learner.request_iteration)
    deduplicator = RoundDeduplicator(store)
    usage_meter = ResourceUsageMeter(context.worker, settings.hardware.sysfs_root)
    if settings.edge.join:
        member = EdgeGroupMember(
            context.credentials.id,
            settings,
            store,
            context.peers,
            context.resources,
            context.responder,
            deduplicator,
            usage_meter,
            adopter,
            context.notify_profile_changed,
        )
        return EdgeMemberRole(member, adopter)

    uplink = UplinkState()
    edge = None
    if settings.edge.enabled:
        edge = EdgeAggregator(
            settings.edge, learner.context, context.peers, context.resources, uplink, adopter
        )
    trainer = CostReportingTrainer(
        context.credentials.id,
        edge or LocalFederatedTrainer(store, context.worker, context.dataset),
        context.dataset,
        context.resources,
        deduplicator,
        usage_meter,
    )
    handler = ServerRequestHandler(
        settings, store, context.resources, context.sessions, learner, trainer, adopter
    )
    client = FlowerClient(
        settings,
        context.directory,
        store,
        context.dataset,
        context.peers,
        context.sessions,
        learner,
        handler,
        uplink,
    )
    return FlowerClientRole(client, edge, adopter)


class FlowerClientRole(Role):
    """A node with `federation.superlink`. With `edge.enabled`, it replies for its group."""

    def __init__(
        self, client: FlowerClient, edge: EdgeAggregator | None, adopter: ModelAdopter
    ) -> None:
        self._client = client
        self._edge = edge
        self._adopter = adopter

    async def run(self) -> None:
        coroutines = [self._client.run(), self._adopter.run()]
        if self._edge:
            coroutines.append(self._edge.run())
        await run_concurrently(*coroutines)

    def get_status(self) -> RoleStatus:
        return RoleStatus(activity=self._client.activity, notice=self._client.error_message)

    def get_profile_fields(self) -> Mapping[str, object]:
        return {"group": self._edge.membership} if self._edge else {}

    def get_update_tasks(self) -> Sequence[UpdateTask]:
        return (self._adopter.update_queue,)


class EdgeMemberRole(Role):
    """A node with `edge.join`."""

    def __init__(self, member: EdgeGroupMember, adopter: ModelAdopter) -> None:
        self._member = member
        self._adopter = adopter

    async def run(self) -> None:
        await run_concurrently(self._member.run(), self._adopter.run())

    def get_status(self) -> RoleStatus:
        return RoleStatus(activity=self._member.activity)

    def get_profile_fields(self) -> Mapping[str, object]:
        return {"group": self._member.membership}

    def get_update_tasks(self) -> Sequence[UpdateTask]:
        return (self._adopter.update_queue,)

    def get_session_handlers(self) -> Sequence[SessionHandler]:
        return (self._member,)
