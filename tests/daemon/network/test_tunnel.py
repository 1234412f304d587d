"""Stream multiplexing in `PacketTunnel`, and the GATT characteristic that carries it."""

import asyncio
import socket
from contextlib import suppress

import pytest
from dbus_fast import DBusError, Variant
from hypothesis import given, settings
from hypothesis import strategies as st

from opl.daemon.network.bluetooth.bluez import RESET_PACKET
from opl.daemon.network.bluetooth.peripheral import TunnelCharacteristic
from opl.daemon.network.tunnel import MAX_STREAMS, PacketTunnel
from opl.protocol.errors import SessionClosedError

FAST_SETTINGS = settings(max_examples=40, deadline=None, derandomize=True, database=None)


class TunnelEndpoint:
    """A tunnel, and the streams that the other side has opened on it."""

    def __init__(self, *, is_initiator):
        self.accepted_streams = []
        self.tunnel = PacketTunnel(
            "02:00:00:00:00:01",
            is_initiator=is_initiator,
            on_stream=lambda stream, _: self.accepted_streams.append(stream),
        )

    def close(self):
        self.tunnel.close()
        for stream in self.accepted_streams:
            stream.close()


def create_endpoints(is_local_initiator=True):
    return (
        TunnelEndpoint(is_initiator=is_local_initiator),
        TunnelEndpoint(is_initiator=not is_local_initiator),
    )


def transfer_packets(sender, receiver, max_packet_bytes=100, max_packet_count=10_000):
    for _ in range(max_packet_count):
        if not (packet := sender.tunnel.pop_outgoing_packet(max_packet_bytes)):
            return
        assert len(packet) <= max_packet_bytes
        receiver.tunnel.feed_incoming_packet(packet)


def read_to_end(stream):
    with stream, stream.makefile("rb") as file:
        return file.read()


def build_gatt_options(device_name, mtu=23, **other_options):
    options = {name: Variant("q", value) for name, value in {"mtu": mtu, **other_options}.items()}
    return {"device": Variant("o", f"/org/bluez/hci0/dev_{device_name}"), **options}


@FAST_SETTINGS
@given(st.lists(st.binary(min_size=1, max_size=600), max_size=MAX_STREAMS), st.integers(20, 512))
@pytest.mark.parametrize("is_initiator", [True, False])
def test_streams_arrive_intact_for_any_packet_size(is_initiator, contents, max_packet_bytes):
    async def check_transfer():
        local, remote = create_endpoints(is_initiator)
        for content in contents:
            with local.tunnel.open_stream() as stream:
                stream.sendall(content)
        transfer_packets(local, remote, max_packet_bytes)
        assert list(map(read_to_end, remote.accepted_streams)) == contents
        assert local.tunnel.stream_count == remote.tunnel.stream_count == 0

    asyncio.run(check_transfer())


@FAST_SETTINGS
@given(st.lists(st.tuples(st.integers(0, 24), st.booleans(), st.binary(max_size=3)), max_size=60))
def test_arbitrary_packets_never_exceed_the_stream_limit(packets):
    async def check_stream_count():
        endpoint = TunnelEndpoint(is_initiator=False)
        for stream_id, has_open_flag, content in packets:
            endpoint.tunnel.feed_incoming_packet(bytes([has_open_flag << 7, stream_id]) + content)
            endpoint.tunnel.feed_incoming_packet(content[:1])
            assert endpoint.tunnel.stream_count <= MAX_STREAMS
        endpoint.close()

    asyncio.run(check_stream_count())


async def test_long_stream_does_not_delay_a_short_one():
    local, remote = create_endpoints()
    with local.tunnel.open_stream() as long_stream, local.tunnel.open_stream() as short_stream:
        long_stream.sendall(bytes(5000))
        short_stream.sendall(b"heartbeat")
        transfer_packets(local, remote, max_packet_count=2)
        assert remote.accepted_streams[1].recv(100) == b"heartbeat"
    local.close()
    remote.close()


async def test_unread_stream_is_closed_without_affecting_the_others():
    local, remote = create_endpoints()
    with local.tunnel.open_stream() as unread_stream, local.tunnel.open_stream() as other_stream:
        with suppress(ConnectionError):
            for _ in range(2000):
                unread_stream.sendall(bytes(4000))
                transfer_packets(local, remote, max_packet_bytes=512)
                transfer_packets(remote, local)
        assert local.tunnel.stream_count == 1
        other_stream.sendall(b"still open")
        transfer_packets(local, remote)
        assert remote.accepted_streams[-1].recv(100) == b"still open"
    local.close()
    remote.close()
    with pytest.raises(SessionClosedError, match="link to 02:00:00:00:00:01 was lost"):
        local.tunnel.open_stream()


async def test_stream_id_wraparound_skips_an_open_stream():
    local, remote = create_endpoints()
    with local.tunnel.open_stream() as open_stream:
        open_stream.sendall(b"first")
        transfer_packets(local, remote)
        for _ in range(1 << 14):
            local.tunnel.open_stream().close()
            transfer_packets(local, remote)
        open_stream.sendall(b" and last")
    transfer_packets(local, remote)
    assert read_to_end(remote.accepted_streams[0]) == b"first and last"


@pytest.mark.parametrize(("mtu", "max_value_bytes"), [(23, 21), (185, 183), (517, 512)])
async def test_each_central_reads_only_its_own_packets_without_long_reads(mtu, max_value_bytes):
    accepted_streams: list[socket.socket] = []
    characteristic = TunnelCharacteristic(lambda stream, _: accepted_streams.append(stream))
    read_value = TunnelCharacteristic.ReadValue.__wrapped__
    write_value = TunnelCharacteristic.WriteValue.__wrapped__
    with pytest.raises(DBusError):
        read_value(characteristic, build_gatt_options("AA"))
    for device_name in ("AA", "BB"):
        write_value(characteristic, RESET_PACKET, build_gatt_options(device_name))
        write_value(characteristic, b"\x80\x03hello", build_gatt_options(device_name))
    accepted_streams[0].sendall(bytes(2000))
    assert read_value(characteristic, build_gatt_options("BB", mtu)) == b""
    assert read_value(characteristic, build_gatt_options("AA", mtu, offset=5)) == b""
    assert len(read_value(characteristic, build_gatt_options("AA", mtu))) == max_value_bytes
    with pytest.raises(DBusError, match="too many"):
        for index in range(100):
            write_value(characteristic, RESET_PACKET, build_gatt_options(index))
    characteristic.close()
    assert read_to_end(accepted_streams[1]) == b"hello"
    accepted_streams[0].close()
