"""One-time codes, logins, and the requests that must use TLS."""

import time
from contextlib import closing

import pytest
import time_machine
from aiohttp import web
from aiohttp.test_utils import make_mocked_request

from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.password import LOGIN_CODE_SECONDS
from opl.daemon.config.settings import StorageSettings
from opl.daemon.dashboard.auth import require_tls
from opl.daemon.dashboard.login import LOGIN_SECONDS, LoginRegistry
from opl.daemon.storage.node_store import NodeStore


@pytest.fixture
def store(tmp_path):
    with closing(NodeStore(NodeDirectory(tmp_path), StorageSettings())) as node_store:
        yield node_store


async def test_code_works_once_and_expires(store):
    current_time = 0
    logins = LoginRegistry(store, clock=lambda: current_time)
    code, late_code = logins.create_code(), logins.create_code()
    assert await logins.redeem_code("") is None
    assert await logins.redeem_code(f" {code.upper()} ")
    assert await logins.redeem_code(code) is None
    current_time = LOGIN_CODE_SECONDS + 1
    assert await logins.redeem_code(late_code) is None


async def test_login_survives_a_restart_until_it_is_revoked(store, tmp_path):
    logins = LoginRegistry(store)
    first, second = [await logins.redeem_code(logins.create_code()) for _ in range(2)]
    assert first.csrf_token != second.csrf_token
    assert first.token.encode() not in (tmp_path / "opl.db").read_bytes()
    await logins.revoke_login(first)

    restarted = LoginRegistry(store)
    assert await restarted.find_login(first.token) is None
    assert await restarted.find_login("\udcff") is None
    assert await restarted.find_login(second.token) == second
    with time_machine.travel(time.time() + LOGIN_SECONDS + 1):
        assert await restarted.find_login(second.token) is None
    restarted.password_hash = "another"
    assert await restarted.find_login(second.token) is None

    await logins.revoke_all()
    assert await LoginRegistry(store).find_login(second.token) is None


@pytest.mark.parametrize(
    ("client_address", "host", "is_secure", "expected_location"),
    [
        ("192.0.2.7", "shed.local:4766", False, "https://shed.local:4766/metrics?a=1"),
        ("192.0.2.7", "shed.local:4766", True, None),
        ("127.0.0.1", "shed.local", False, None),  # a reverse proxy
        ("192.0.2.7", "127.0.0.1:8000", False, None),  # a container's published port
    ],
)
def test_plain_http_from_the_network_is_redirected(
    client_address, host, is_secure, expected_location
):
    request = make_mocked_request("GET", "/metrics?a=1", {"Host": host}).clone(
        remote=client_address, scheme="https" if is_secure else "http"
    )
    location = None
    try:
        require_tls(request)
    except web.HTTPTemporaryRedirect as redirect:
        location = str(redirect.location)
    assert location == expected_location
