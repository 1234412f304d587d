"""Access to the overview and the metrics: loopback clients only, or else with the password."""

import asyncio
import base64
import hmac
import secrets
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

from aiohttp import web

from opl.daemon.config.password import verify_password

_RATE_LIMIT_WINDOW_SECONDS = 60
_MAX_FAILURES_PER_ADDRESS = 5  # in one window
_MAX_TOTAL_FAILURES = 30  # in one window; an address that has authenticated before is exempt
_MAX_TRUSTED_ADDRESSES = 32


class _FailedLogin(NamedTuple):
    timestamp: float
    address: str


class DashboardAuthenticator:
    """Checks requests against `password_hash`, and limits the rate of incorrect passwords.

    If `password_hash` is empty, it accepts exactly the requests whose `Host` is a loopback name.
    """

    def __init__(self, password_hash: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._password_hash = password_hash
        self._clock = clock
        self._lock = asyncio.Lock()  # so that concurrent attempts cannot exceed the rate limit
        self._failed_logins: deque[_FailedLogin] = deque()
        self._trusted_addresses: deque[str] = deque(maxlen=_MAX_TRUSTED_ADDRESSES)
        # Every request carries the password, so an HMAC of the accepted one replaces the slow hash.
        self._hmac_key = secrets.token_bytes(32)
        self._accepted_digest = b""

    def validate_host(self, host: str) -> None:
        """Without a password, raise the HTTP error response unless `host` is a loopback name."""
        # With DNS rebinding, another site's page could reach 127.0.0.1 under its own name.
        if not self._password_hash and not is_loopback_host(host):
            raise web.HTTPForbidden(
                text="The dashboard has no password, so the Host header must be localhost "
                f"or a loopback address, got {host!a:.80}."
            )

    async def authenticate_request(self, address: str, host: str, authorization: str) -> None:
        """Raise the HTTP error response unless the client at `address` may see the dashboard.

        `host` and `authorization` are the values of those request headers.
        """
        self.validate_host(host)
        if not self._password_hash:
            return
        password = _parse_basic_password(authorization)
        if not password or not await self._check_password(address, password):
            raise web.HTTPUnauthorized(
                headers={"WWW-Authenticate": 'Basic realm="opl", charset="UTF-8"'},
                text="Enter the dashboard's password, with any user name.",
            )

    async def _check_password(self, address: str, password: str) -> bool:
        """Return whether `password` is correct, and record the outcome for `address`."""
        async with self._lock:
            # The limit comes first, or a rejected client could still learn the comparison's result.
            self._enforce_rate_limit(address)
            digest = hmac.digest(self._hmac_key, password.encode(), "sha256")
            is_correct = hmac.compare_digest(digest, self._accepted_digest)
            if not is_correct:
                is_correct = await asyncio.to_thread(verify_password, password, self._password_hash)
            if not is_correct:
                self._failed_logins.append(_FailedLogin(self._clock(), address))
                return False
            self._accepted_digest = digest
            if address not in self._trusted_addresses:
                self._trusted_addresses.append(address)
            return True

    def _enforce_rate_limit(self, address: str) -> None:
        failures = self._failed_logins
        while failures and self._clock() - failures[0].timestamp >= _RATE_LIMIT_WINDOW_SECONDS:
            failures.popleft()
        address_failure_count = sum(failure.address == address for failure in failures)
        is_over_total_limit = (
            len(failures) >= _MAX_TOTAL_FAILURES and address not in self._trusted_addresses
        )
        if address_failure_count >= _MAX_FAILURES_PER_ADDRESS or is_over_total_limit:
            raise web.HTTPTooManyRequests(
                headers={"Retry-After": str(_RATE_LIMIT_WINDOW_SECONDS)},
                text="The dashboard received too many incorrect passwords. "
                f"Try again in {_RATE_LIMIT_WINDOW_SECONDS} seconds.",
            )


def require_tls(request: web.BaseRequest) -> None:
    """Raise a redirect to HTTPS if `request` has crossed a network unencrypted.

    A client that addressed a loopback name has come through a tunnel or a container's port.
    """
    if request.secure or is_loopback_host(request.host):
        return
    with suppress(ValueError):
        if ip_address(request.remote or "").is_loopback:
            return
        raise web.HTTPTemporaryRedirect(request.url.with_scheme("https"))
    raise web.HTTPBadRequest(text=f"Use https://, with a valid Host, got {request.host!a:.80}.")


def is_loopback_host(host: str) -> bool:
    """Return whether `host`, with an optional port, is `localhost` or a loopback address."""
    with suppress(ValueError):
        hostname = urlsplit(f"//{host}").hostname or ""
        return hostname == "localhost" or ip_address(hostname).is_loopback
    return False


def _parse_basic_password(authorization: str) -> str:
    """Return the password in a Basic `authorization` header, or "" for any other value."""
    scheme, _, credentials = authorization.partition(" ")
    with suppress(ValueError):
        if scheme.lower() == "basic":
            return base64.b64decode(credentials).decode().partition(":")[2]
    return ""
