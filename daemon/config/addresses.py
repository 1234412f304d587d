"""Parsing and formatting of network addresses: HOST, HOST:PORT or [IPV6]:PORT."""

import re

DEFAULT_PEER_PORT = 4765

_MAX_PORT = 65535
_ADDRESS_PATTERN = re.compile(
    r"(?:\[(?P<ipv6_host>[^\]\s]+)\]|(?P<host>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?"
)


def parse_address(address: str) -> tuple[str, int]:
    """Return the host and the port of `address`. The port defaults to DEFAULT_PEER_PORT."""
    match = _ADDRESS_PATTERN.fullmatch(address.strip())
    port = int(match["port"] or DEFAULT_PEER_PORT) if match else 0
    if not match or not 0 < port <= _MAX_PORT:
        raise ValueError(f"{address!r} is not HOST, HOST:PORT or [IPV6]:PORT")
    return match["ipv6_host"] or match["host"], port


def add_default_port(address: str, default_port: int) -> str:
    """Validate `address`, and append `default_port` if it has no port."""
    parse_address(address)
    address = address.strip()
    return address if re.search(r":[0-9]+$", address) else f"{address}:{default_port}"


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
