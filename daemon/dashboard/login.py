"""Logins: one-time codes, the browser sessions that they open, and CSRF protection."""

import asyncio
import hashlib
import hmac
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import parse_qsl

from aiohttp import hdrs, web
from cachetools import TTLCache
from multidict import MultiDict

from opl.daemon.config.password import LOGIN_CODE_SECONDS, generate_password
from opl.daemon.storage.node_store import DASHBOARD_LOGINS_KEY, NodeStore

LOGIN_SECONDS = 90 * 24 * 3600
CSRF_FIELD = "csrf_token"

_MAX_CODE_COUNT = 16
_MAX_LOGIN_COUNT = 32
_MAX_FORM_BYTES = 64 * 1024


@dataclass(frozen=True)
class BrowserLogin:
    """One logged-in browser."""

    token: str  # the value of its cookie

    @property
    def csrf_token(self) -> str:
        return hmac.new(self.token.encode(), b"csrf", "sha256").hexdigest()

    def validate_form(self, form: MultiDict[str]) -> None:
        """Raise the HTTP error response unless `form` comes from a page of this login."""
        if not hmac.compare_digest(form.get(CSRF_FIELD, "").encode(), self.csrf_token.encode()):
            raise web.HTTPForbidden(
                text=f"The form's {CSRF_FIELD} is missing or belongs to another login. "
                "Reload the page, and try again."
            )


class LoginRegistry:
    """The unused codes, in memory, and the logins, which survive a restart.

    A login is valid only under the `password_hash` that it was opened with.
    """

    def __init__(self, store: NodeStore, clock: Callable[[], float] = time.monotonic) -> None:
        self.password_hash = ""
        self._store = store
        self._code_hashes: TTLCache[str, bool] = TTLCache(
            _MAX_CODE_COUNT, LOGIN_CODE_SECONDS, clock
        )
        self._login_times: dict[str, float] | None = None
        self._lock = asyncio.Lock()

    def create_code(self) -> str:
        code = generate_password()
        self._code_hashes[self._hash_secret(code)] = True
        return code

    async def redeem_code(self, code: str) -> BrowserLogin | None:
        """Open a login, or return None if `code` is unknown, used or expired."""
        if not self._code_hashes.pop(self._hash_secret(code.strip().lower()), False):
            return None
        login = BrowserLogin(secrets.token_urlsafe(32))
        async with self._lock:
            earlier_items = list((await self._load_times()).items())[1 - _MAX_LOGIN_COUNT :]
            new_item = self._hash_secret(login.token), time.time()
            await self._save_times(dict([*earlier_items, new_item]))
        return login

    async def find_login(self, token: str) -> BrowserLogin | None:
        if not token:
            return None
        async with self._lock:
            login_time = (await self._load_times()).get(self._hash_secret(token))
        # A board's clock may have been set back, which must not extend a login without limit.
        if login_time is None or abs(time.time() - login_time) > LOGIN_SECONDS:
            return None
        return BrowserLogin(token)

    async def revoke_login(self, login: BrowserLogin) -> None:
        async with self._lock:
            login_times = dict(await self._load_times())
            login_times.pop(self._hash_secret(login.token), None)
            await self._save_times(login_times)

    async def revoke_all(self) -> None:
        self._code_hashes.clear()
        async with self._lock:
            await self._save_times({})

    def _hash_secret(self, secret: str) -> str:
        return hashlib.sha256(f"{self.password_hash} {secret!a}".encode()).hexdigest()

    async def _load_times(self) -> dict[str, float]:
        if self._login_times is None:
            self._login_times = await asyncio.to_thread(self._store.get_state, DASHBOARD_LOGINS_KEY)
        return self._login_times

    async def _save_times(self, login_times: dict[str, float]) -> None:
        self._login_times = login_times  # first, so that a full disk cannot prevent a logout
        await asyncio.to_thread(self._store.set_state, DASHBOARD_LOGINS_KEY, login_times)


async def read_form(request: web.BaseRequest) -> MultiDict[str]:
    """Return the fields of a POST, or raise the HTTP error response if another origin sent it."""
    origin = request.headers.get(hdrs.ORIGIN)
    # Unlike a cookie's SameSite, these also tell apart the ports of one host.
    if fetch_site := request.headers.get("Sec-Fetch-Site"):
        is_same_origin = fetch_site == "same-origin"
    else:
        is_same_origin = origin is None or origin.partition("://")[2] == request.host
    if not is_same_origin:
        raise web.HTTPForbidden(text=f"The form was sent from another origin, {origin!a:.80}.")
    if request.content_length is None:
        raise web.HTTPLengthRequired
    if request.content_length > _MAX_FORM_BYTES:
        raise web.HTTPRequestEntityTooLarge(_MAX_FORM_BYTES, request.content_length)
    body = (await request.read()).decode(errors="replace")
    return MultiDict(parse_qsl(body, keep_blank_values=True))
