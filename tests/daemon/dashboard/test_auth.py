"""The dashboard's password, its rate limits, and the loopback check that applies without one."""

import asyncio
from base64 import b64encode
from contextlib import suppress

import pytest
from aiohttp import web
from hypothesis import example, given, settings
from hypothesis import strategies as st

from opl.daemon.config.password import generate_password, hash_password, verify_password
from opl.daemon.config.settings_file import build_settings
from opl.daemon.dashboard import auth
from opl.daemon.dashboard.auth import DashboardAuthenticator
from opl.protocol.errors import InvalidInputError


async def attempt_login(authenticator, password, address="a", host="board.local"):
    """Return the HTTP status of a request with `password`."""
    authorization = "Basic " + b64encode(f"anyone:{password}".encode()).decode()
    try:
        await authenticator.authenticate_request(address, host, authorization)
    except web.HTTPException as error:
        return error.status
    return 200


@pytest.fixture
def hashed_passwords(monkeypatch):
    """Replace the slow hash with a string comparison, and list the passwords that reach it."""
    passwords = []

    def compare_password(password, password_hash):
        passwords.append(password)
        return password == password_hash

    monkeypatch.setattr(auth, "verify_password", compare_password)
    return passwords


def test_password_hash_is_salted_and_unicode_normalised():
    password_hash = hash_password("caf\u00e9:noir")
    assert password_hash != hash_password("caf\u00e9:noir")
    assert verify_password("cafe\u0301:noir", password_hash)
    assert not verify_password("cafe:noir", password_hash)
    assert generate_password() != generate_password()


@pytest.mark.parametrize("host", ["localhost:1", "LOCALHOST", "127.0.0.1:4766", "[::1]:80"])
async def test_loopback_host_is_accepted_without_password(host):
    assert await attempt_login(DashboardAuthenticator(""), "", host=host) == 200


@pytest.mark.parametrize("host", ["", "a.example", "127.0.0.1.example", "localhost.example:1", "["])
async def test_other_host_is_forbidden_without_password(host):
    assert await attempt_login(DashboardAuthenticator(""), "", host=host) == 403


async def test_concurrent_attempts_are_rate_limited_per_address(hashed_passwords):
    current_time = 0.0
    authenticator = DashboardAuthenticator("correct:one", clock=lambda: current_time)
    assert [await attempt_login(authenticator, "correct:one") for _ in range(3)] == [200] * 3
    assert hashed_passwords == ["correct:one"]

    attempts = (attempt_login(authenticator, f"incorrect {index}") for index in range(9))
    assert await asyncio.gather(*attempts) == [401] * 5 + [429] * 4
    assert await attempt_login(authenticator, "correct:one") == 429
    assert await attempt_login(authenticator, "correct:one", address="b") == 200

    current_time = 61
    assert await attempt_login(authenticator, "correct:one") == 200


@pytest.mark.usefixtures("hashed_passwords")
async def test_total_rate_limit_exempts_authenticated_addresses():
    authenticator = DashboardAuthenticator("correct")
    assert await attempt_login(authenticator, "correct", address="owner") == 200
    statuses = [
        await attempt_login(authenticator, "incorrect", address=str(index)) for index in range(32)
    ]
    assert statuses == [401] * 30 + [429] * 2
    assert await attempt_login(authenticator, "correct", address="owner") == 200


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    host=st.text("[]:@/%.1aé\udcff ", max_size=9),
    scheme=st.sampled_from(["", "Basic "]),
    credentials=st.text("=:/\udcffé!", max_size=9),
)
@example(host="[]@", scheme="", credentials="")
def test_malformed_header_is_rejected(host, scheme, credentials):
    authenticator = DashboardAuthenticator("scrypt:00:00")
    with pytest.raises(web.HTTPUnauthorized):
        asyncio.run(authenticator.authenticate_request("a", host, scheme + credentials))
    with suppress(web.HTTPForbidden):
        asyncio.run(DashboardAuthenticator("").authenticate_request("a", host, ""))


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"dashboard.host": "0.0.0.0"}, "needs a password; run `opl-cli dashboard share`"),
        ({"dashboard.host": "shed.local"}, "not an IP address"),
        ({"dashboard.password_hash": "hunter22"}, "not a hash"),
    ],
)
def test_unsafe_dashboard_settings_are_rejected(changes, expected_message):
    with pytest.raises(InvalidInputError, match=expected_message):
        build_settings(changes)
