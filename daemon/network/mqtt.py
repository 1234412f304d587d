"""Connections to an MQTT 5 broker, with TLS and credentials."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import aiomqtt
from paho.mqtt.client import Client as PahoClient
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from opl.daemon.config.addresses import format_address
from opl.daemon.config.server_access import create_client_context, parse_server_url
from opl.daemon.runtime.concurrency import await_shielded, await_with_timeout
from opl.protocol.errors import UnavailableError
from opl.protocol.limits import MEBIBYTE

_ResultT = TypeVar("_ResultT")

_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
_KEEPALIVE_SECONDS = 20
_RESPONSE_TIMEOUT_SECONDS = 10
_MAX_QUEUED_MESSAGES = 1000
_MAX_INCOMING_PACKET_BYTES = MEBIBYTE
_NO_MATCHING_SUBSCRIBERS = 0x10  # a reason code of PUBACK


@dataclass(frozen=True)
class MqttBroker:
    """A broker's address and the credentials for it. Its text form has no password."""

    host: str
    port: int
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    tls_context: ssl.SSLContext | None = field(default=None, repr=False)

    @classmethod
    def from_url(
        cls, url: str, password: str = "", certificate_path: Path | None = None
    ) -> "MqttBroker":
        """Parse mqtt[s]://[USER[:PASSWORD]@]HOST[:PORT]. For mqtts this reads certificate files."""
        parsed_url = parse_server_url(url, tuple(_DEFAULT_PORTS))
        assert parsed_url.host
        uses_tls = parsed_url.scheme == "mqtts"
        return cls(
            parsed_url.host,
            parsed_url.explicit_port or _DEFAULT_PORTS[parsed_url.scheme],
            parsed_url.user,
            password or parsed_url.password,
            create_client_context(certificate_path) if uses_tls else None,
        )

    def __str__(self) -> str:
        return f"{'mqtts' if self.tls_context else 'mqtt'}://{format_address(self.host, self.port)}"


class MqttClient(aiomqtt.Client):
    """Adds the broker's reason codes, which aiomqtt discards, and safe cancellation."""

    def __init__(self, broker: MqttBroker, client_id: str | None, will: aiomqtt.Will | None):
        properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
        properties.MaximumPacketSize = _MAX_INCOMING_PACKET_BYTES
        super().__init__(
            broker.host,
            broker.port,
            username=broker.username,
            password=broker.password,
            tls_context=broker.tls_context,
            identifier=client_id,
            will=will,
            protocol=aiomqtt.ProtocolVersion.V5,
            properties=properties,
            keepalive=_KEEPALIVE_SECONDS,
            max_queued_incoming_messages=_MAX_QUEUED_MESSAGES,
        )
        self._acknowledgements: dict[int, asyncio.Future[ReasonCode]] = {}  # by message ID

    async def subscribe_topic(self, topic_filter: str) -> None:
        """Subscribe with QoS 1, or raise `MqttError` if the broker refuses."""
        (reason_code,) = await self.subscribe(topic_filter, qos=1)
        if isinstance(reason_code, ReasonCode) and reason_code.is_failure:
            raise aiomqtt.MqttError(f"subscribing to {topic_filter} was refused: {reason_code}")

    async def publish_message(self, topic: str, payload: bytes | str, retain: bool = False) -> bool:
        """Publish with QoS 1, or raise `MqttError` if the broker refuses.

        Return False if the broker reports that `topic` has no subscriber, which it need not do.
        """
        message_id = self._client.publish(topic, payload, qos=1, retain=retain).mid
        self._acknowledgements[message_id] = self._loop.create_future()
        try:
            reason_code = await self._wait_for(self._acknowledgements[message_id], None)
        finally:
            del self._acknowledgements[message_id]
        if reason_code.is_failure:
            raise aiomqtt.MqttError(f"publishing to {topic} was refused: {reason_code}")
        return bool(reason_code.value != _NO_MATCHING_SUBSCRIBERS)

    def close_connection(self, connecting: asyncio.Future[Any]) -> None:
        """Disconnect without waiting, and discard the errors that nothing else will retrieve."""
        self._client.disconnect()
        for future in (connecting, self._disconnected):
            future.add_done_callback(lambda done: done.cancelled() or done.exception())

    def _on_publish(
        self, client: PahoClient, userdata: Any, mid: int, reason_code: ReasonCode, properties: Any
    ) -> None:
        super()._on_publish(client, userdata, mid, reason_code, properties)
        if (acknowledgement := self._acknowledgements.get(mid)) and not acknowledgement.done():
            acknowledgement.set_result(reason_code)

    async def _wait_for(self, fut: Awaitable[_ResultT], timeout: float | None) -> _ResultT:
        """Replace the base method, which can swallow a cancellation before Python 3.12."""
        timeout_seconds = timeout or _RESPONSE_TIMEOUT_SECONDS
        try:
            return await await_with_timeout(fut, timeout_seconds)
        except TimeoutError:
            raise aiomqtt.MqttError(
                f"no MQTT 5 response within {timeout_seconds} s; check the port and the scheme"
            ) from None


@asynccontextmanager
async def connect_broker(
    broker: MqttBroker, client_id: str | None = None, will: aiomqtt.Will | None = None
) -> AsyncIterator[MqttClient]:
    """Yield a connected client. An MQTT failure leaves the block as an `UnavailableError`."""
    client = MqttClient(broker, client_id, will)
    # The connection is made in a thread, which a cancellation would leave with an open socket.
    connecting = asyncio.ensure_future(client.__aenter__())
    try:
        await await_shielded(connecting)
        try:
            yield client
        finally:
            with suppress(aiomqtt.MqttError):
                await client.__aexit__(None, None, None)
    except aiomqtt.MqttError as error:
        cause = "the connection was lost" if error.__cause__ else str(error)
        raise UnavailableError(f"cannot use the MQTT broker {broker}: {cause}") from None
    finally:
        connecting.add_done_callback(client.close_connection)
