"""Addresses at which a peer may be reachable. None is trusted until a handshake succeeds."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from opl.protocol.advert import BluetoothAdvert, MdnsAdvert


@dataclass(frozen=True)
class DiscoveredEndpoint:
    """The IP addresses and the port that one discovery source reports for a peer."""

    # "incoming" is the address of the peer's last connection. "ble" is what it sent over Bluetooth.
    source: Literal["mdns", "static", "beacon", "ble", "incoming"]
    hosts: tuple[str, ...]
    port: int
    peer_id: str | None = None
    advert: MdnsAdvert | None = None


# Receives a candidate's key, with its current endpoint or with None to withdraw it.
DiscoveryCallback: TypeAlias = Callable[[str, DiscoveredEndpoint | None], None]


@dataclass
class PeerCandidate:
    """An endpoint, and the state of the attempts to connect to it."""

    endpoint: DiscoveredEndpoint
    peer_id: str | None  # as claimed by the endpoint, until a handshake confirms it
    is_withdrawn: bool = False
    has_been_attempted: bool = False
    last_error: str = ""  # why the last attempt failed
    retry_requested: asyncio.Event = field(default_factory=asyncio.Event)
    discovered_at: float = field(default_factory=time.monotonic)


@dataclass
class BluetoothCandidate:
    """A node whose Bluetooth advert has been received recently."""

    advert: BluetoothAdvert
    address: str
    rssi_dbm: int | None = None
    skip_reason: str = ""  # why this node does not connect to it
    last_error: str = ""  # why the last attempt failed
    has_been_attempted: bool = False
    discovered_at: float = field(default_factory=time.monotonic)
