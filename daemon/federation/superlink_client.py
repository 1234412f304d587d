"""A node's connection to a SuperLink, through Flower's own client of the Fleet API."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import httpx
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, ObjectTree
from flwr.proto.node_pb2 import Node
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supercore.inflatable import inflatable_object, inflatable_protobuf_utils, inflatable_utils
from flwr.supercore.interceptors.http.runtime_version import RuntimeVersionHttpInterceptor
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from opl.daemon.federation.identity import derive_supernode_key
from opl.daemon.federation.ipc import SuperNodeConfig
from opl.protocol.errors import InvalidInputError, UnavailableError
from opl.protocol.limits import MAX_GRAPH_NODES, MEBIBYTE

_ResponseT = TypeVar("_ResponseT")

# A SuperLink takes a node as offline after twice the declared interval without a heartbeat.
_DECLARED_HEARTBEAT_SECONDS = 15.0
_HEARTBEAT_SECONDS = 7.0
_REJOIN_DELAY_SECONDS = 7.0  # so that a server, which polls every 3 s, sees the node offline
_RETRY_TIMEOUT_SECONDS = 60.0  # for one call, while the link is down
_RETRY_INTERVAL_SECONDS = 1.0
_INITIAL_PULL_BACKOFF_SECONDS = 0.1  # while the server is still uploading an announced object

_MAX_MESSAGE_OBJECTS = 4 * MAX_GRAPH_NODES  # more than any model needs


class SuperLinkClient:
    """Blocking calls of the Fleet API. Flower transfers a message as a tree of hashed objects."""

    def __init__(self, config: SuperNodeConfig) -> None:
        self.node = Node(node_id=config.node_id)
        self.transferred_bytes = 0  # of objects, in both directions; the caller resets it
        key = derive_supernode_key(config.secret)
        self._public_key = public_key_to_bytes(key.public_key())
        root_certificates = None
        if config.certificate and not config.insecure:
            root_certificates = config.certificate.read_bytes()
        self._client = FleetHttpClient.from_server_address(
            config.superlink,
            config.insecure,
            root_certificates,
            interceptors=[
                RuntimeVersionHttpInterceptor(component_name="SuperNode"),
                NodeAuthHttpInterceptor(key, key.public_key()),
            ],
        )
        self._max_message_bytes = config.max_message_bytes
        # The previous message's objects, since `train` repeats the arrays of the `evaluate` before.
        self._object_cache: dict[str, bytes] = {}

    @contextmanager
    def activate_node(self) -> Iterator[None]:
        """Keep the node online, with heartbeats, for the duration of the block."""
        # A message is delivered once. If it was lost, the server waits for the reply until it sees
        # the node offline, so a returning node must first stay offline for long enough.
        if self.node.node_id and self._deactivate_node():
            time.sleep(_REJOIN_DELAY_SECONDS)
        self._register_and_activate()
        stop_event = threading.Event()
        heartbeat_thread = threading.Thread(
            target=self._send_heartbeats, args=(stop_event,), daemon=True
        )
        heartbeat_thread.start()
        try:
            yield
        finally:
            stop_event.set()
            heartbeat_thread.join()  # a late heartbeat would bring the node online again
            with suppress(httpx.HTTPError):
                self._deactivate_node()

    def poll_message(self) -> tuple[Message, ObjectTree] | None:
        """Return the next message without its content, and the tree of its objects."""
        response = self._client.PullMessages(fleet_pb2.PullMessagesRequest(node=self.node))
        if not response.messages_list:
            return None
        return message_from_proto(response.messages_list[0]), response.message_object_trees[0]

    def fetch_message(self, header: Message, tree: ObjectTree) -> Message:
        """Download the content of a polled message, and confirm its receipt."""
        run_id = header.metadata.run_id
        object_ids = {subtree.object_id for subtree in inflatable_object.iterate_object_tree(tree)}
        if len(object_ids) > _MAX_MESSAGE_OBJECTS:
            raise InvalidInputError(
                f"a message must have at most {_MAX_MESSAGE_OBJECTS} objects, got {len(object_ids)}"
            )
        self._object_cache = {
            object_id: content
            for object_id, content in self._object_cache.items()
            if object_id in object_ids
        }
        self._object_cache |= self._pull_objects(run_id, object_ids - self._object_cache.keys())
        confirmation = ConfirmMessageReceivedRequest(
            node=self.node, run_id=run_id, message_object_id=tree.object_id
        )
        _call_with_retries(self._client.ConfirmMessageReceived, confirmation)
        message = inflatable_utils.inflate_object_from_contents(
            tree.object_id, dict(self._object_cache)
        )
        assert isinstance(message, Message)
        return message

    def clear_object_cache(self) -> None:
        self._object_cache = {}

    def send_reply(self, reply: Message, runtime_seconds: float) -> None:
        """Announce `reply`, and upload those of its objects that the SuperLink lacks."""
        with inflatable_object.no_object_id_recompute():
            reply.metadata.__dict__["_message_id"] = reply.object_id  # as Flower's own clients do
            request = fleet_pb2.PushMessagesRequest(
                node=self.node,
                messages_list=[message_to_proto(remove_content_from_message(reply))],
                message_object_trees=[inflatable_object.get_object_tree(reply)],
                clientapp_runtime_list=[runtime_seconds],
            )
            response = _call_with_retries(self._client.PushMessages, request)
            push_object = inflatable_protobuf_utils.make_push_object_fn_protobuf(
                partial(_call_with_retries, self._client.PushObject),
                self.node,
                reply.metadata.run_id,
                response.session_id,
            )

            def count_and_push(object_id: str, content: bytes) -> None:
                self.transferred_bytes += len(content)
                push_object(object_id, content)

            inflatable_utils.push_objects(
                inflatable_object.get_all_nested_objects(reply),
                count_and_push,
                object_ids_to_push=set(response.objects_to_push),
            )

    def _pull_objects(self, run_id: int, object_ids: set[str]) -> dict[str, bytes]:
        pull_object = inflatable_protobuf_utils.make_pull_object_fn_protobuf(
            partial(_call_with_retries, self._client.PullObject), self.node, run_id
        )
        max_transferred_bytes = self.transferred_bytes + self._max_message_bytes

        def pull_within_limit(object_id: str) -> bytes:
            content = pull_object(object_id)
            self.transferred_bytes += len(content)
            if self.transferred_bytes > max_transferred_bytes:
                raise InvalidInputError(
                    f"the message is over {self._max_message_bytes // MEBIBYTE} MiB, "
                    "which is more than this node's model needs"
                )
            return content

        return inflatable_utils.pull_objects(
            list(object_ids),
            pull_within_limit,
            initial_backoff=_INITIAL_PULL_BACKOFF_SECONDS,
            backoff_cap=_RETRY_INTERVAL_SECONDS,
        )

    def _register_and_activate(self) -> None:
        registration_error_code = None
        try:
            self._client.RegisterNode(
                fleet_pb2.RegisterNodeFleetRequest(public_key=self._public_key)
            )
        except httpx.HTTPStatusError as error:
            if error.response.status_code == httpx.codes.UNAUTHORIZED:
                raise UnavailableError(
                    "the SuperLink rejects this node's signature; check that both clocks are right"
                ) from None
            # The key may be registered already, so activation is still attempted.
            registration_error_code = get_flower_error_code(error)
        request = fleet_pb2.ActivateNodeRequest(
            public_key=self._public_key, heartbeat_interval=_DECLARED_HEARTBEAT_SECONDS
        )
        try:
            self.node = Node(node_id=self._client.ActivateNode(request).node_id)
        except httpx.HTTPStatusError as error:
            if (
                registration_error_code == ApiErrorCode.FLEET_SUPERNODE_REGISTRATION_DISABLED
                and get_flower_error_code(error) == ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED
            ):
                raise UnavailableError(
                    "the SuperLink accepts only registered nodes; "
                    "register the key that `opl-cli flower key` prints"
                ) from None
            raise

    def _deactivate_node(self) -> bool:
        """Take the node offline, and return whether the SuperLink knows it."""
        try:
            self._client.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=self.node.node_id))
        except httpx.HTTPStatusError as error:
            if is_bad_gateway(error):
                raise
            return error.response.status_code != httpx.codes.UNAUTHORIZED
        return True

    def _send_heartbeats(self, stop_event: threading.Event) -> None:
        request = SendNodeHeartbeatRequest(
            node=self.node, heartbeat_interval=_DECLARED_HEARTBEAT_SECONDS
        )
        while not stop_event.wait(_HEARTBEAT_SECONDS):
            with suppress(httpx.HTTPError, ValueError):  # the next poll reports the failure
                self._client.SendNodeHeartbeat(request)


def get_flower_error_code(error: httpx.HTTPStatusError) -> int | None:
    """Return the `ApiErrorCode` in the body of the response, if it has one."""
    flower_error = FlowerError.from_json(error.response.text)
    return flower_error.code if flower_error else None


def is_bad_gateway(error: Exception) -> bool:
    return (
        isinstance(error, httpx.HTTPStatusError)
        and error.response.status_code == httpx.codes.BAD_GATEWAY
    )


def _call_with_retries(call: Callable[[Any], _ResponseT], request: object) -> _ResponseT:
    """Repeat an idempotent call after transport errors, so that a short outage loses no work."""
    deadline = time.monotonic() + _RETRY_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            return call(request)
        time.sleep(_RETRY_INTERVAL_SECONDS)
    return call(request)
