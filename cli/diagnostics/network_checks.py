"""Checks that the node can be discovered and can listen. No packet sent here leaves the board."""

import errno
import secrets
import socket
import struct
import time
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import psutil

from opl.cli.diagnostics.findings import DiagnosticContext, DiagnosticFinding, FindingLevel
from opl.daemon.config.addresses import DEFAULT_PEER_PORT
from opl.daemon.network.connector import to_socket_address
from opl.daemon.network.interfaces import InterfaceAddress, list_local_addresses
from opl.daemon.network.listener import select_bind_hosts

_MDNS_IPV4_GROUP = "224.0.0.251"
_MDNS_IPV6_GROUP = "ff02::fb"
_MDNS_PORT = 5353
_DNS_QUERY_HEADER = struct.pack("!6H", 0, 0, 1, 0, 0, 0)  # one question
_DNS_TYPE_A_CLASS_IN = struct.pack("!2H", 1, 1)
_LOOPBACK_TIMEOUT_SECONDS = 1.0
_STATIC_PEERS_FIX = "or list peers in network.peers"


class _MulticastProblem(NamedTuple):
    detail: str
    fix: str


def check_multicast(context: DiagnosticContext) -> Iterator[DiagnosticFinding]:
    """Check that the node's interfaces are up, and that an mDNS datagram loops back on each."""
    network = context.settings.network
    yield from _check_named_interfaces(network.interfaces)
    addresses = list_local_addresses(network.interfaces)
    if not network.interfaces and all(address.is_loopback for address in addresses):
        fix = "connect Wi-Fi or Ethernet"
        yield DiagnosticFinding("warning", "the board is on no network", fix)
    if network.mdns:
        yield from _check_mdns(addresses, has_static_peers=bool(network.peers))
    elif network.peers:
        yield DiagnosticFinding("ok", "mDNS is off, and peers are listed in network.peers")
    elif context.status and context.status["peers"]:
        yield DiagnosticFinding("ok", "mDNS is off, and peers have connected in another way")
    else:
        fix = f"set network.mdns=true, {_STATIC_PEERS_FIX}"
        yield DiagnosticFinding("warning", "mDNS is off, so the node discovers no peers", fix)


def _check_named_interfaces(names: Sequence[str]) -> Iterator[DiagnosticFinding]:
    interfaces = psutil.net_if_stats()
    for name in names:
        if name not in interfaces:
            fix = f"set network.interfaces to some of {', '.join(sorted(interfaces))}"
            yield DiagnosticFinding("failure", f"there is no interface {name}", fix)
        elif not interfaces[name].isup:
            fix = f"connect {name}, or bring it up with `ip link set {name} up`"
            yield DiagnosticFinding("failure", f"{name} is down", fix)
        elif not list_local_addresses((name,)):
            fix = f"connect {name} to a network"
            yield DiagnosticFinding("failure", f"{name} has no address", fix)


def _check_mdns(
    addresses: Collection[InterfaceAddress], *, has_static_peers: bool
) -> Iterator[DiagnosticFinding]:
    # One address of each interface is tested. IPv4 is preferred, because other tools use it.
    ipv4_last = sorted(addresses, key=lambda address: not address.is_ipv6)
    addresses_by_interface = {address.interface: address for address in ipv4_last}
    problems = {
        f"{name} ({address.ip})": _find_multicast_problem(address)
        for name, address in sorted(addresses_by_interface.items())
    }
    can_broadcast = any(address.broadcast_address and not address.is_ipv6 for address in addresses)
    can_discover_peers = has_static_peers or can_broadcast or None in problems.values()
    level: FindingLevel = "warning" if can_discover_peers else "failure"
    for interface, problem in problems.items():
        if problem is None:
            detail = f"mDNS loops back on {interface}; a router may still block it"
            yield DiagnosticFinding("ok", detail)
        else:
            fix = f"{problem.fix}, {_STATIC_PEERS_FIX}"
            yield DiagnosticFinding(level, f"{interface}: {problem.detail}", fix)


def _find_multicast_problem(address: InterfaceAddress) -> _MulticastProblem | None:
    flags = psutil.net_if_stats()[address.interface].flags.split(",")
    if "multicast" not in flags and "loopback" not in flags:
        return _MulticastProblem(
            "multicast is off", f"run `ip link set {address.interface} multicast on`"
        )
    try:
        _loop_back_mdns_query(address)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return _MulticastProblem(
                f"another program has bound UDP port {_MDNS_PORT} exclusively",
                "stop that program (`ss -ulpn` names it), "
                "or set disallow-other-stacks=no for Avahi",
            )
        return _MulticastProblem(
            f"an mDNS datagram did not loop back ({error.strerror or error})",
            f"allow UDP port {_MDNS_PORT} in the firewall",
        )
    return None


def _loop_back_mdns_query(address: InterfaceAddress) -> None:
    """Send a query with a hop limit of 0, and raise `OSError` unless it is received back."""
    # The query is well formed and its name is random, so local responders ignore it silently.
    encoded_name = b"\x10%b\x05local\0" % secrets.token_hex(8).encode()
    packet = _DNS_QUERY_HEADER + encoded_name + _DNS_TYPE_A_CLASS_IN
    group = f"{_MDNS_IPV6_GROUP}%{address.interface}" if address.is_ipv6 else _MDNS_IPV4_GROUP
    family, destination = to_socket_address(group, _MDNS_PORT)
    with socket.socket(family, socket.SOCK_DGRAM) as udp_socket:
        udp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        udp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        # On the wildcard address, the socket could receive unicast meant for a responder.
        udp_socket.bind(destination)
        if address.is_ipv6:
            scope_id = destination[3]
            membership = socket.inet_pton(family, _MDNS_IPV6_GROUP) + struct.pack("I", scope_id)
            udp_socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, membership)
            udp_socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 0)
        else:
            interface_ip = socket.inet_aton(address.ip)
            membership = socket.inet_aton(_MDNS_IPV4_GROUP) + interface_ip
            udp_socket.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, membership)
            udp_socket.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, interface_ip)
            udp_socket.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_TTL, 0)
        udp_socket.sendto(packet, destination)
        deadline = time.monotonic() + _LOOPBACK_TIMEOUT_SECONDS
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            udp_socket.settimeout(remaining_seconds)
            if udp_socket.recv(len(packet)) == packet:
                return
    raise TimeoutError(f"timed out after {_LOOPBACK_TIMEOUT_SECONDS:g} s")


def check_ports(context: DiagnosticContext) -> Iterator[DiagnosticFinding]:
    """Check that the daemon listens on its TCP port, or could if it were started."""
    network = context.settings.network
    if context.status and context.status["port"]:
        yield DiagnosticFinding("ok", f"the daemon listens on TCP port {context.status['port']}")
        return
    port = DEFAULT_PEER_PORT if network.port is None else network.port
    try:
        for host in select_bind_hosts(network, list_local_addresses(network.interfaces)):
            family, address = to_socket_address(host, port)
            socket.create_server(address, family=family).close()
    except OSError as error:
        yield _diagnose_bind_error(error, port, is_configured=network.port is not None)
    else:
        detail = f"TCP port {port} is free" if port else "the daemon picks any free TCP port"
        yield DiagnosticFinding("ok", detail)


def _diagnose_bind_error(error: OSError, port: int, *, is_configured: bool) -> DiagnosticFinding:
    if error.errno != errno.EADDRINUSE:
        detail = f"TCP port {port} cannot be opened: {error.strerror}"
        return DiagnosticFinding("failure", detail, "set network.port above 1023, or to 0")
    if is_configured:
        fix = "stop the program that uses it (`ss -tlpn` names it), or change network.port"
        return DiagnosticFinding("failure", f"TCP port {port} is in use", f"{fix} (0 picks any)")
    detail = f"TCP port {port} is in use, so a node would pick another at each start"
    return DiagnosticFinding("warning", detail, "set network.port if a firewall or peer needs it")
