"""The SuperNode process. It forwards a SuperLink's messages to the daemon, and the replies back.

Flower's own SuperNode runs the code that comes with a run. This one never fetches that code.
"""

import logging
import math
import os
import resource
import select
import signal
import sys
import time
from contextlib import suppress
from typing import Any, NoReturn

import httpx
import numpy as np
import psutil
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common.constant import ErrorCode
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supercore.inflatable.inflatable_utils import ObjectPushError
from numpy.typing import NDArray

from opl.daemon.federation.ipc import (
    ClientReply,
    DisconnectedEvent,
    JoinedEvent,
    ServerRequest,
    SuperNodeConfig,
)
from opl.daemon.federation.superlink_client import (
    SuperLinkClient,
    get_flower_error_code,
    is_bad_gateway,
)
from opl.daemon.runtime.allocator import freeze_gc_and_limit_arenas, release_free_memory
from opl.daemon.runtime.backoff import Backoff
from opl.daemon.runtime.ipc import encode_frame, read_frame_blocking
from opl.protocol.errors import InvalidInputError, format_error
from opl.protocol.limits import MEBIBYTE
from opl.trainers.core.model import Weights
from opl.trainers.federation.costs import REPORT_RECORD_KEY

_MIN_POLL_INTERVAL_SECONDS = 0.2
_MAX_POLL_INTERVAL_SECONDS = 3.0
_POLL_INTERVAL_FRACTION = 0.1  # of the time since the last message
_INITIAL_RETRY_SECONDS = 1.0
_MAX_RETRY_SECONDS = 20.0
_OBJECT_CACHE_TIMEOUT_SECONDS = 600.0  # without a message, after which the run counts as over

_MEMORY_OVERHEAD_BYTES = 256 * MEBIBYTE  # for thread stacks and the like
_MAX_MESSAGE_COPIES = 6  # in memory at one time
_MAX_ERROR_CHARACTERS = 500
_UNREADABLE_VALUE = "<binary or not finite>"


class _ShutdownRequested(BaseException):
    """The daemon has exited, or has closed this process's input."""


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the daemon handles Ctrl-C
    logging.disable()  # Flower would log the server's text without escaping it
    freeze_gc_and_limit_arenas()
    try:
        config_json, _ = _receive_frame()
        config = SuperNodeConfig.model_validate_json(config_json)
        _limit_memory(config.max_message_bytes)
        _maintain_connection(config)
    except (_ShutdownRequested, BrokenPipeError):
        os._exit(0)


def _limit_memory(max_message_bytes: int) -> None:
    """Limit the data segment, because Flower's client buffers a response of any length."""
    used_bytes = psutil.Process().memory_info().data
    limit_bytes = used_bytes + _MEMORY_OVERHEAD_BYTES + _MAX_MESSAGE_COPIES * max_message_bytes
    resource.setrlimit(resource.RLIMIT_DATA, (limit_bytes, limit_bytes))


def _maintain_connection(config: SuperNodeConfig) -> NoReturn:
    client = None
    backoff = Backoff(_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS)
    while True:
        try:
            client = client or SuperLinkClient(config)
            with client.activate_node():
                _send_frame(encode_frame(JoinedEvent(node_id=client.node.node_id)))
                backoff.reset()
                _poll_messages(client)
        except Exception as error:
            error_message = _describe_error(error).rstrip(".")
            if advice := _get_advice(error, config):
                error_message += f"; {advice}"
            _send_frame(encode_frame(DisconnectedEvent(error_message=error_message)))
        _sleep_unless_stopped(backoff.record_failure())


def _poll_messages(client: SuperLinkClient) -> NoReturn:
    last_message_at = -math.inf
    while True:
        if announcement := client.poll_message():
            try:
                _relay_message(client, *announcement)
            except httpx.HTTPStatusError as error:
                error_code = get_flower_error_code(error)
                has_run_ended = error_code == ApiErrorCode.FLEET_RUN_STATUS_NOT_ALLOWED
                if not has_run_ended:
                    raise
            release_free_memory()
            last_message_at = time.monotonic()
        idle_seconds = time.monotonic() - last_message_at
        if idle_seconds > _OBJECT_CACHE_TIMEOUT_SECONDS:
            client.clear_object_cache()
        interval_seconds = max(_MIN_POLL_INTERVAL_SECONDS, _POLL_INTERVAL_FRACTION * idle_seconds)
        _sleep_unless_stopped(min(interval_seconds, _MAX_POLL_INTERVAL_SECONDS))


def _relay_message(client: SuperLinkClient, header: Message, tree: ObjectTree) -> None:
    """Forward one message to the daemon, and its reply to the SuperLink."""
    started_at = time.monotonic()
    try:
        _forward_request(client, client.fetch_message(header, tree))
    except (httpx.HTTPError, BrokenPipeError):
        raise
    except Exception as error:
        _send_frame(ServerRequest(error_message=_describe_error(error)).encode_with_arrays({}))
    reply = _receive_reply(header)
    if reply.metadata.ttl > 0:
        with suppress(ObjectPushError):  # the server has stopped waiting for the reply
            client.send_reply(reply, time.monotonic() - started_at)


def _forward_request(client: SuperLinkClient, message: Message) -> None:
    # A value that JSON cannot hold is replaced, not dropped, so that its key is still validated.
    config: dict[str, Any] = {
        key: value if _is_json_value(value) else _UNREADABLE_VALUE
        for record in message.content.config_records.values()
        for key, value in record.items()
    }
    request = ServerRequest(
        message_type=message.metadata.message_type,
        run_id=message.metadata.run_id,
        config=config,
        config_record_names=tuple(message.content.config_records),
        transferred_bytes=client.transferred_bytes,
    )
    records = {
        key: _convert_arrays(record) for key, record in message.content.array_records.items()
    }
    _send_frame(request.encode_with_arrays(records))
    client.transferred_bytes = 0


def _is_json_value(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_is_json_value, value))
    if isinstance(value, float):
        return math.isfinite(value)
    return not isinstance(value, bytes)


def _convert_arrays(record: ArrayRecord) -> Weights:
    """Return the arrays of `record` as float32 or int64. All values must be finite."""
    arrays: dict[str, NDArray[Any]] = {}
    for name, array in record.items():
        values = array.numpy()
        if values.dtype.kind not in "fiu":
            raise InvalidInputError(
                f"array `{name:.100}` must hold floats or integers, got {values.dtype}"
            )
        with np.errstate(over="ignore"):  # FedAdam's arrays are float64
            arrays[name] = values.astype(np.float32 if values.dtype.kind == "f" else np.int64)
        if not np.isfinite(arrays[name]).all():
            raise InvalidInputError(f"array `{name:.100}` has values that are not finite")
    return arrays


def _receive_reply(header: Message) -> Message:
    """Wait for the daemon's reply, and return it as Flower's reply to `header`."""
    reply_json, payload = _receive_frame()
    reply = ClientReply.model_validate_json(reply_json)
    if reply.error_message:
        error = Error(ErrorCode.MOD_FAILED_PRECONDITION, reply.error_message)
        return Message(error, reply_to=header)
    content = RecordDict({REPORT_RECORD_KEY: ConfigRecord(dict[str, Any](reply.config))})
    content["metrics"] = MetricRecord(dict(reply.metrics))
    for key, arrays in reply.decode_arrays(payload).items():
        content[key] = ArrayRecord({name: Array(values) for name, values in arrays.items()})
    return Message(content, reply_to=header)


def _describe_error(error: Exception) -> str:
    if not isinstance(error, httpx.HTTPStatusError):
        description = format_error(error) or type(error).__name__
    elif flower_error := FlowerError.from_json(error.response.text):
        description = flower_error.message
    else:
        description = f"the response has HTTP status {error.response.status_code}"
    return description[:_MAX_ERROR_CHARACTERS]


def _get_advice(error: Exception, config: SuperNodeConfig) -> str:
    """Return the likely remedy for a connection error, or ""."""
    text = str(error)
    if "CERTIFICATE_VERIFY_FAILED" in text or "PEM" in text or "cadata" in text:
        return "federation.certificate must be the authority that signed the SuperLink's"
    if "WRONG_VERSION_NUMBER" in text:
        return "the SuperLink has no TLS, so give it certificates, or set federation.insecure=true"
    if is_bad_gateway(error):
        return "the proxy is up, but not the SuperLink behind it"
    if config.insecure and isinstance(error, httpx.RemoteProtocolError | httpx.ReadError):
        return "if the SuperLink has TLS, set federation.insecure=false"
    return ""


def _send_frame(frame: tuple[bytes, bytes]) -> None:
    sys.stdout.buffer.writelines(frame)
    sys.stdout.buffer.flush()


def _receive_frame() -> tuple[bytes, bytes]:
    try:
        return read_frame_blocking(sys.stdin.buffer.read)
    except EOFError:
        raise _ShutdownRequested from None


def _sleep_unless_stopped(seconds: float) -> None:
    # The daemon sends nothing unrequested, so a readable input means that it has been closed.
    readable, _, _ = select.select([sys.stdin], [], [], seconds)
    if readable:
        raise _ShutdownRequested


if __name__ == "__main__":
    main()
