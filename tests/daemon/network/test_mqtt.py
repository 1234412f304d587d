"""Connections to a real mosquitto."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opl.daemon.network.mqtt import MqttBroker, connect_broker
from opl.protocol.errors import InvalidInputError, UnavailableError
from tests.mosquitto import Mosquitto, requires_mosquitto

PASSWORD = "s3cr/et#@ word"


async def publish_once(broker, topic="a"):
    async with connect_broker(broker) as client:
        return await client.publish_message(topic, "text")


@requires_mosquitto
async def test_tls_credentials_and_reason_codes(tmp_path):
    acl = "user board\ntopic readwrite a\n"
    with Mosquitto(tmp_path, PASSWORD, use_tls=True, acl=acl) as server:
        broker = MqttBroker.from_url(server.url, PASSWORD, server.certificate_path)
        assert PASSWORD not in f"{broker} {broker!r}"
        assert not await publish_once(broker)
        with pytest.raises(UnavailableError, match="publishing to b was refused: Not authorized"):
            await publish_once(broker, "b")
        with pytest.raises(UnavailableError, match="Not authorized"):
            await publish_once(MqttBroker.from_url(server.url, "wrong", server.certificate_path))
        with pytest.raises(UnavailableError, match="certificate verify failed"):
            await publish_once(MqttBroker.from_url(server.url, PASSWORD))

        with pytest.raises(UnavailableError, match="the connection was lost"):
            async with connect_broker(broker) as client:
                await client.subscribe_topic("a")
                assert await publish_once(broker)
                assert (await anext(client.messages)).payload == b"text"
                server.stop()
                await anext(client.messages)
        with pytest.raises(UnavailableError, match="Connection refused"):
            await publish_once(broker)


async def test_cancelled_attempt_closes_its_socket():
    received = asyncio.get_running_loop().create_future()

    async def accept_after_cancellation(reader, writer):
        attempt.cancel()
        writer.write(b"\x20\x03\x00\x00\x00")  # CONNACK
        received.set_result(await reader.read())
        writer.close()

    async with await asyncio.start_server(accept_after_cancellation, "127.0.0.1", 0) as server:
        broker = MqttBroker("127.0.0.1", server.sockets[0].getsockname()[1])
        attempt = asyncio.create_task(publish_once(broker))
        assert (await asyncio.wait_for(received, 10)).endswith(b"\xe0\x00")  # DISCONNECT
    assert attempt.cancelled()


def test_url_gives_default_port_and_decoded_credentials():
    assert MqttBroker.from_url(" MQTT://a%40b:p%2Fq@[::1]/ ") == MqttBroker(
        "::1", 1883, "a@b", "p/q"
    )


@settings(derandomize=True, max_examples=200)
@given(st.text("ab:/@#?[]%. 19\n", max_size=8), st.text("ab:/@#?[]%. 19\n", max_size=8))
def test_url_error_never_quotes_the_password(before, after):
    try:
        MqttBroker.from_url(f"mqtt://user:secret{before}@{after}")
    except InvalidInputError as error:
        assert "secret" not in str(error)
