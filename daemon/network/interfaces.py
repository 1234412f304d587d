"""This host's usable IP addresses, and the kernel's notifications of their changes."""

import asyncio
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from ipaddress import IPv4Interface, IPv6Address, ip_address
from pathlib import Path

import psutil

_NETLINK_GROUPS = 0x1 | 0x10 | 0x100  # RTMGRP_LINK, RTMGRP_IPV4_IFADDR and RTMGRP_IPV6_IFADDR
_UNBINDABLE_FLAGS = 0x40 | 0x08  # IFA_F_TENTATIVE and IFA_F_DADFAILED
_ALL_NODES_MULTICAST = "ff02::1"


@dataclass(frozen=True, order=True)
class InterfaceAddress:
    """An IPv4 or link-local IPv6 address of one local interface."""

    ip: str
    interface: str
    broadcast_address: str = ""  # reaches every host on the link; empty if there is none

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.ip

    @property
    def is_loopback(self) -> bool:
        return self.ip.startswith("127.")

    @property
    def host(self) -> str:
        """The address to bind, which for IPv6 includes the scope."""
        return f"{self.ip}%{self.interface}" if self.is_ipv6 else self.ip


def list_local_addresses(interfaces: tuple[str, ...]) -> set[InterfaceAddress]:
    """Return the IPv4 and link-local IPv6 addresses of those `interfaces` that are up.

    Empty `interfaces` select all of them, with loopback only if there is no other address.
    """
    usable_interfaces = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    if interfaces:
        usable_interfaces.intersection_update(interfaces)
    addresses = {
        address
        for address in (*_iter_ipv4_addresses(), *_iter_link_local_addresses())
        if address.interface in usable_interfaces
    }
    if interfaces:
        return addresses
    return {address for address in addresses if not address.is_loopback} or addresses


def select_reachable_hosts(
    hosts: Iterable[str], local_addresses: set[InterfaceAddress]
) -> list[str]:
    """Return those of a peer's `hosts` that `local_addresses` may reach, IPv4 first.

    A link-local host without a scope is returned once for each interface that has IPv6.
    """
    reachable_hosts = []
    for host in hosts:
        ip_text, _, scope = host.partition("%")
        ip = ip_address(ip_text)
        source_interfaces = {
            address.interface
            for address in local_addresses
            if address.is_ipv6 == (ip.version == 6) and (ip.is_loopback or not address.is_loopback)
        }
        if not source_interfaces:
            continue
        if ip.version == 6 and ip.is_link_local:
            scopes = [scope] if scope else sorted(source_interfaces)
            reachable_hosts += [f"{ip_text}%{interface}" for interface in scopes]
        else:
            reachable_hosts.append(ip_text)
    # Every host with Docker has 172.17.0.1, so an address that this host also has is useful only
    # if the peer has no other, which means that it runs on this host.
    local_hosts = {address.host for address in local_addresses}
    remote_hosts = [host for host in reachable_hosts if host not in local_hosts]
    return sorted(remote_hosts or reachable_hosts, key=lambda host: ":" in host)


def format_host(address: tuple[str, int] | tuple[str, int, int, int]) -> str:
    """Return the numeric host of a socket address, with its scope if it is link-local."""
    return socket.getnameinfo(address, socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)[0]


@contextmanager
def watch_address_changes(on_change: Callable[[], None]) -> Iterator[None]:
    """Call `on_change` from the event loop whenever a link or an address may have changed."""

    def handle_notification() -> None:
        with suppress(OSError):  # an overrun loses only the content, which is not used
            netlink_socket.recv(1)
        on_change()

    loop = asyncio.get_running_loop()
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink_socket:
        netlink_socket.setblocking(False)
        netlink_socket.bind((0, _NETLINK_GROUPS))
        loop.add_reader(netlink_socket, handle_notification)
        try:
            yield
        finally:
            loop.remove_reader(netlink_socket)


def _iter_ipv4_addresses() -> Iterator[InterfaceAddress]:
    for interface, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family is not socket.AF_INET:
                continue
            network = IPv4Interface(f"{entry.address}/{entry.netmask}").network
            has_broadcast = network.num_addresses > 2 and not network.is_loopback and not entry.ptp
            broadcast_address = str(network.broadcast_address) if has_broadcast else ""
            yield InterfaceAddress(entry.address, interface, broadcast_address)


def _iter_link_local_addresses() -> Iterator[InterfaceAddress]:
    """Read /proc, because psutil does not report the state of duplicate address detection."""
    with suppress(FileNotFoundError):  # a kernel without IPv6
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            hex_address, *_, hex_flags, interface = line.split()
            ip = IPv6Address(int(hex_address, 16))
            if ip.is_link_local and not int(hex_flags, 16) & _UNBINDABLE_FLAGS:
                yield InterfaceAddress(str(ip), interface, f"{_ALL_NODES_MULTICAST}%{interface}")
