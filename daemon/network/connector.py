"""TCP connections to whichever of a peer's addresses accepts first."""

import asyncio
import os
import socket
from collections import deque
from collections.abc import Sequence
from typing import Any, TypeAlias

from aiohappyeyeballs import AddrInfoType, start_connection

from opl.daemon.config.addresses import format_address
from opl.daemon.runtime.concurrency import await_with_timeout
from opl.protocol.errors import SessionClosedError, format_error
from opl.protocol.text import format_list

_CONNECT_TIMEOUT_SECONDS = 5.0
_STAGGER_SECONDS = 0.1  # between the start of one address's connection and the next one's
_MAX_OPEN_RETRIES = 3
_MAX_LISTED_ADDRESSES = 3  # in an error message

ConnectionAttempt: TypeAlias = "asyncio.Task[socket.socket] | asyncio.Task[socket.socket | None]"


class PortClosedError(SessionClosedError):
    """The host is reachable, and nothing listens on the port."""


def to_socket_address(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    """Return the family and the socket address of the numeric `host`, which may have a scope."""
    family, *_, address = _parse_numeric_host(host, port)
    return socket.AddressFamily(family), address


def format_addresses(hosts: Sequence[str], port: int) -> str:
    """Return the first few of `hosts`, each with `port`, for an error message."""
    return format_list([format_address(host, port) for host in hosts], _MAX_LISTED_ADDRESSES)


async def connect_to_any(
    hosts: Sequence[str], port: int, retry_interval_seconds: float | None = None
) -> socket.socket:
    """Connect to `port` on the first of `hosts` that accepts.

    If `retry_interval_seconds` is set, start a new attempt at that interval, because TCP's own
    retransmissions are at least a second apart. Raise `PortClosedError` if all hosts refuse.
    """
    address_infos = [info for host in hosts for info in await _resolve_host(host, port)]
    try:
        if address_infos:
            return await await_with_timeout(
                _connect_with_retries(address_infos, retry_interval_seconds),
                _CONNECT_TIMEOUT_SECONDS,
            )
        cause = "no local interface is on that link"
    except ConnectionRefusedError:
        raise PortClosedError(
            "gone", f"{format_addresses(hosts, port)} does not answer (the port is closed)"
        ) from None
    except TimeoutError:
        cause = f"timed out after {_CONNECT_TIMEOUT_SECONDS:g} s"
    except OSError as error:
        cause = os.strerror(error.errno).lower() if error.errno else "every connection failed"
    raise SessionClosedError("gone", f"{format_addresses(hosts, port)} does not answer ({cause})")


def discard_attempt(attempt: ConnectionAttempt) -> None:
    """Cancel `attempt`, and close its socket if it has connected or still does."""

    def close_socket(_: object) -> None:
        if attempt.cancelled() or attempt.exception():
            return
        if stream := attempt.result():
            stream.close()

    attempt.cancel()
    attempt.add_done_callback(close_socket)


async def _connect_with_retries(
    address_infos: Sequence[AddrInfoType], retry_interval_seconds: float | None
) -> socket.socket:
    """Run overlapping attempts until one connects, one is refused, or all have failed.

    The first attempt is never abandoned, so a link with a long round trip still connects.
    """
    attempts: set[asyncio.Task[socket.socket]] = set()
    retries: deque[asyncio.Task[socket.socket]] = deque()

    def start_attempt() -> asyncio.Task[socket.socket]:
        # Without interleaving, the addresses keep the caller's order of preference.
        attempt = asyncio.create_task(
            start_connection(address_infos, happy_eyeballs_delay=_STAGGER_SECONDS, interleave=0)
        )
        attempts.add(attempt)
        return attempt

    start_attempt()
    try:
        while True:
            finished_attempts, _ = await asyncio.wait(
                attempts, timeout=retry_interval_seconds, return_when=asyncio.FIRST_COMPLETED
            )
            for attempt in finished_attempts:
                attempts.remove(attempt)
                error = attempt.exception()
                if error is None or isinstance(error, ConnectionRefusedError) or not attempts:
                    return attempt.result()
            if not finished_attempts:
                retries.append(start_attempt())
                if len(retries) > _MAX_OPEN_RETRIES:
                    oldest_retry = retries.popleft()
                    attempts.discard(oldest_retry)
                    discard_attempt(oldest_retry)
    finally:
        for attempt in attempts:
            discard_attempt(attempt)


async def _resolve_host(host: str, port: int) -> Sequence[AddrInfoType]:
    """Return the addresses of `host`. Only a name needs the resolver's thread."""
    try:
        return [_parse_numeric_host(host, port)]
    except socket.gaierror:
        if "%" in host:  # a link-local address whose interface has been removed
            return []
    try:
        return await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, ValueError) as error:
        raise SessionClosedError(
            "gone", f"cannot resolve the host name {host!r:.80}: {format_error(error)}"
        ) from None


def _parse_numeric_host(host: str, port: int) -> AddrInfoType:
    # A `str` host would import the IDNA codec on the event loop.
    return socket.getaddrinfo(
        host.encode(errors="replace"), port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST
    )[0]
