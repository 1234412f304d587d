"""A simulated session. Its replies are real, and their durations come from a cost model."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from opl.daemon.learning.responder import can_offer_model
from opl.daemon.storage.metric_records import RecordedStep
from opl.lab.sim.backend import SimulatedNode, SimulationBackend, estimate_forward_passes
from opl.protocol.errors import SessionClosedError
from opl.protocol.messages import (
    ComputeReply,
    ComputeRequest,
    SignedDocument,
    SummaryReply,
    SummaryRequest,
    TrainingStatus,
)
from opl.protocol.relay import DataAnnouncement, RelayRequest
from opl.protocol.session import SessionSlots
from opl.trainers.core.model import Model
from opl.trainers.request_handler import RequestHandler
from opl.trainers.strategies.interface import Contributor, LearnerStore, RelayOffers
from opl.trainers.strategies.relay import build_statement, load_relayed_summary

_TIME_SLICE_SECONDS = 1.0  # for which one job holds a processor or a radio while others wait
_LETTERS_BY_DIGIT = str.maketrans("0123456789", "abcdefghij")
_CONNECT_ROUND_TRIPS = 3  # TCP, TLS and the invitation


@dataclass
class SimulatedBoard:
    """A node's mutable state, and the resources that its sessions contend for."""

    node: SimulatedNode
    processor_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    radio_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    slots: SessionSlots = field(default_factory=SessionSlots)
    # By trunk digest. A trunk with no entry is missing entirely.
    missing_trunk_bytes: dict[str, int] = field(default_factory=dict)
    training_status: TrainingStatus | None = None
    served_model: Model | None = None
    store: LearnerStore | None = None  # only of a node that is simulated as a learner
    relay_offers: RelayOffers = field(default_factory=dict)
    contributors: dict[str, Contributor] = field(default_factory=dict)

    @cached_property
    def announcement(self) -> DataAnnouncement:
        """The node's only announcement, since simulated data never changes."""
        inventory = self.node.inventory
        return DataAnnouncement(
            origin=format_node_id(self.node.index),
            counter=1,
            withdrawal_counter=1,
            data_version=inventory.shared_version,
            labels=inventory.shared,
            name=self.node.settings.name,
        )


@dataclass(frozen=True)
class SimulatedLinkParameters:
    """The properties of the contact in which a session runs."""

    end_time: float
    bytes_per_second: float
    latency_seconds: float  # of a round trip


class SimulatedLink:
    """The simulator's `SessionLink`. A session with the learner's own board takes no link time."""

    def __init__(
        self,
        backend: SimulationBackend,
        learner: SimulatedBoard,
        neighbour: SimulatedBoard,
        parameters: SimulatedLinkParameters,
        rng: np.random.Generator,
        on_step: Callable[[RecordedStep, float, int, int], None],
        on_transfer: Callable[[int, float], None],
        on_close: Callable[[SessionClosedError | None], None],
    ) -> None:
        """`on_step` receives each step's kind, seconds, bytes sent and bytes received.

        `on_transfer` receives the bytes and seconds of each measurement of the link's speed.
        """
        self._backend = backend
        self._learner = learner
        self._neighbour = neighbour
        self._is_remote = neighbour is not learner
        self._parameters = parameters
        self._rng = rng
        self._on_step = on_step
        self._on_transfer = on_transfer
        self._on_close = on_close
        self._get_time = asyncio.get_running_loop().time
        self._request_handler: RequestHandler | None = None
        self._slot_key = str(learner.node.index)
        self._has_slot = False
        self._transferred_bytes = 0.0

    async def open(self) -> None:
        if self._is_remote:
            started_at = self._get_time()
            await self._sleep_in_contact(_CONNECT_ROUND_TRIPS * self._parameters.latency_seconds)
            self._neighbour.slots.acquire_slot(self._slot_key, self._get_time())
            self._has_slot = True
            self._on_step("connect", self._get_time() - started_at, 0, 0)

    async def load_model(self, model: Model) -> None:
        if self._is_remote:
            model = _redact_model(model)
            await self._transfer_model(model, self._neighbour)
        self._request_handler = self._backend.create_request_handler(
            self._neighbour.node, model, self._is_remote, self._rng
        )

    async def send_request(
        self, request: ComputeRequest, payload: bytes
    ) -> tuple[ComputeReply, bytes]:
        started_at = self._get_time()
        bytes_at_start = self._transferred_bytes
        if self._is_remote:
            self._neighbour.slots.renew_lease(self._slot_key, started_at)
        sent_bytes = len(request.model_dump_json()) + len(payload)
        try:
            await self._transfer_bytes(sent_bytes)
            reply, reply_payload = await self._compute_reply(request, payload)
            received_bytes = len(reply.model_dump_json()) + len(reply_payload)
            await self._transfer_bytes(received_bytes)
        except SessionClosedError as error:
            if error.reason == "gone" and isinstance(request, SummaryRequest):
                partial_bytes = int(self._transferred_bytes - bytes_at_start)
                self._on_transfer(partial_bytes, self._get_time() - started_at)
            raise
        elapsed_seconds = self._get_time() - started_at
        self._on_transfer(len(payload) + len(reply_payload), elapsed_seconds - reply.seconds)
        self._on_step(request.type, elapsed_seconds, sent_bytes, received_bytes)
        return reply, reply_payload

    async def fetch_relayed_summary(self, request: RelayRequest) -> tuple[SignedDocument, bytes]:
        assert self._neighbour.store
        started_at, bytes_at_start = self._get_time(), self._transferred_bytes
        self._neighbour.slots.renew_lease(self._slot_key, started_at)
        statement, payload = load_relayed_summary(self._neighbour.store, request)
        sent_bytes = len(request.model_dump_json())
        received_bytes = len(statement.model_dump_json()) + len(payload)
        try:
            await self._transfer_bytes(sent_bytes)
            await self._transfer_bytes(received_bytes)
        finally:
            elapsed_seconds = self._get_time() - started_at
            self._on_transfer(int(self._transferred_bytes - bytes_at_start), elapsed_seconds)
        self._on_step("exchange", elapsed_seconds, sent_bytes, received_bytes)
        return statement, payload

    async def fetch_model(self, *, initial: bool = False) -> Model:
        """Fetch the served model. A simulated node builds its initial one itself."""
        model = self._neighbour.served_model
        inventory = self._neighbour.node.inventory
        if not (self._is_remote and model and can_offer_model(model.head.labels, inventory)):
            raise SessionClosedError(
                "nothing_to_offer", f"{self._neighbour.node.settings.name} has no model to offer"
            )
        model = _redact_model(model)
        await self._transfer_model(model, self._learner)
        return model

    async def close(self, error: SessionClosedError | None) -> None:
        if self._has_slot:
            self._neighbour.slots.release_slot(self._slot_key)
        self._has_slot = False
        self._on_close(error)

    async def _compute_reply(
        self, request: ComputeRequest, payload: bytes
    ) -> tuple[ComputeReply, bytes]:
        assert self._request_handler
        started_at = self._get_time()
        node = self._neighbour.node
        model = self._request_handler.model
        sample_counts = node.inventory.shared if self._is_remote else node.inventory.labels
        pass_count = estimate_forward_passes(request, sample_counts, model.head.labels)
        flops = pass_count * self._backend.get_forward_flops(model.trunk)
        await self._occupy_resource(self._neighbour.processor_lock, flops / (node.gflops * 1e9))
        reply, reply_payload = self._backend.handle_request(
            node, self._is_remote, self._request_handler, request, payload
        )
        if self._is_remote and isinstance(reply, SummaryReply):
            assert isinstance(request, SummaryRequest)
            reply = reply.model_copy(update={"trunk": model.trunk.digest})
            statement = build_statement(
                self._neighbour.announcement,
                model.trunk.architecture.width,
                request.rank,
                reply,
                reply_payload,
            )
            # Links do the verification, so a signature here need only have the right length.
            document = SignedDocument(
                content=statement.model_dump_json(), key="0" * 64, signature="0" * 128
            )
            reply = reply.model_copy(update={"statement": document})
        return reply.model_copy(update={"seconds": self._get_time() - started_at}), reply_payload

    async def _transfer_model(self, model: Model, receiver: SimulatedBoard) -> None:
        """Transfer the head, and the part of the trunk that `receiver` does not have yet."""
        started_at = self._get_time()
        bytes_at_start = self._transferred_bytes
        trunk = model.trunk
        trunk_bytes = len(trunk.graph) + len(trunk.tokenizer)
        trunk_bytes += sum(weight.nbytes for weight in trunk.weights.values())
        missing_bytes = receiver.missing_trunk_bytes.get(trunk.digest, trunk_bytes)
        total_bytes = missing_bytes + model.head.weight.nbytes + model.head.bias.nbytes
        await self._sleep_in_contact(self._parameters.latency_seconds)
        try:
            await self._transfer_bytes(total_bytes)
        finally:
            delivered_bytes = round(self._transferred_bytes - bytes_at_start)
            receiver.missing_trunk_bytes[trunk.digest] = max(0, missing_bytes - delivered_bytes)
        elapsed_seconds = self._get_time() - started_at
        if receiver is self._neighbour:
            self._on_step("exchange", elapsed_seconds, total_bytes, 0)
        else:
            self._on_step("exchange", elapsed_seconds, 0, total_bytes)

    async def _transfer_bytes(self, byte_count: int) -> None:
        if self._is_remote:
            seconds = byte_count / self._parameters.bytes_per_second
            await self._occupy_resource(self._learner.radio_lock, seconds)
            await self._sleep_in_contact(self._parameters.latency_seconds / 2)

    async def _occupy_resource(self, lock: asyncio.Lock, seconds: float) -> None:
        """Hold `lock` for `seconds` in total, releasing it after each time slice."""
        while seconds > 0:
            slice_seconds = min(seconds, _TIME_SLICE_SECONDS)
            async with lock:
                if lock is self._learner.radio_lock:
                    airtime_seconds = max(0, min(slice_seconds, self._get_remaining_seconds()))
                    self._transferred_bytes += airtime_seconds * self._parameters.bytes_per_second
                await self._sleep_in_contact(slice_seconds)
            seconds -= _TIME_SLICE_SECONDS

    async def _sleep_in_contact(self, seconds: float) -> None:
        """Sleep for `seconds`, or raise `SessionClosedError` when the contact ends first."""
        remaining_seconds = self._get_remaining_seconds()
        await asyncio.sleep(min(seconds, remaining_seconds))
        if seconds >= remaining_seconds:
            raise SessionClosedError(
                "gone", f"{self._neighbour.node.settings.name} is out of range"
            )

    def _get_remaining_seconds(self) -> float:
        return self._parameters.end_time - self._get_time()


def format_node_id(node_index: int) -> str:
    """Return a valid node ID. IDs sort in the scenario's order."""
    return f"{node_index:024}".translate(_LETTERS_BY_DIGIT)


def parse_node_id(node_id: str) -> int:
    return int("".join(str(ord(letter) - ord("a")) for letter in node_id))


def _redact_model(model: Model) -> Model:
    return replace(model, head=model.head.redact_for_peers())
