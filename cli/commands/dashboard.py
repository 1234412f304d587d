"""The `dashboard` commands, which print its address, log browsers in, and share it."""

import io
import socket
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypedDict

import click

from opl.cli.options import (
    get_node_client,
    get_node_directory,
    json_option,
    load_node_settings,
    modify_node_settings,
    node_option,
    update_node_settings,
)
from opl.cli.output import print_line, print_result
from opl.protocol.errors import InvalidInputError, OplError, UnavailableError

if TYPE_CHECKING:
    from opl.daemon.config.settings import Settings

_MIN_PASSWORD_LENGTH = 8
_MAX_PASSWORD_LENGTH = 256
_MAX_PASSWORD_LINE_BYTES = 4096


@click.group(invoke_without_command=True)
@node_option
@json_option
@click.pass_context
def dashboard(context: click.Context) -> None:
    """Print the dashboard's address, and on a terminal a link that logs in.

    \b
    Examples:
      opl-cli -n ~/node dashboard
      opl-cli -n ~/node dashboard login
      opl-cli -n ~/node dashboard share
    """
    if context.invoked_subcommand is None:
        url = _fetch_dashboard_url()
        print_result({"url": url}, lambda _: _print_url(url))


def _print_url(url: str) -> None:
    print_line(url)
    if not sys.stdout.isatty():
        return
    _print_login(_create_login())


class _LoginResult(TypedDict):
    url: str
    code: str
    fingerprint: str | None  # of the certificate, if `url` uses TLS


@dashboard.command()
@node_option
@json_option
def login() -> None:
    """Print a link and a QR code that log one browser in, to see samples and make changes."""
    print_result(_create_login(), _print_login)


@dashboard.command()
@node_option
def logout() -> None:
    """Log every browser out, and cancel the unused login links."""
    get_node_client().revoke_logins()
    print_line("Every browser is logged out.")


def _create_login() -> _LoginResult:
    base_url = next(iter(_list_external_urls()), None) or _fetch_dashboard_url()
    code = get_node_client().create_login_code()
    fingerprint = _read_fingerprint() if base_url.startswith("https:") else None
    return _LoginResult(url=f"{base_url}login?code={code}", code=code, fingerprint=fingerprint)


def _print_login(result: _LoginResult) -> None:
    from opl.daemon.config.password import LOGIN_CODE_SECONDS

    if result["fingerprint"] and sys.stdout.isatty():
        import segno

        qr_code = io.StringIO()
        segno.make_qr(result["url"], error="l").terminal(qr_code, compact=True, border=2)
        for line in qr_code.getvalue().splitlines():
            click.secho(line, fg="bright_white", bg="black", err=True)  # in any terminal's theme
    minutes = LOGIN_CODE_SECONDS // 60
    print_line(f"This link logs in one browser, within {minutes} minutes:", to_stderr=True)
    print_line(result["url"])
    # Boards are mostly used over SSH, where a loopback address is of no use.
    hint = "For a phone or another machine, run `opl-cli dashboard share`."
    if result["fingerprint"]:
        hint = (
            "The browser warns once about the node's own certificate. "
            f"Its SHA-256 fingerprint is {result['fingerprint']}"
        )
    print_line(hint, to_stderr=True)


def _read_fingerprint() -> str:
    from cryptography import x509
    from cryptography.hazmat.primitives.hashes import SHA256

    pem = get_node_directory().dashboard_certificate_path.read_bytes()
    return x509.load_pem_x509_certificate(pem).fingerprint(SHA256()).hex(":").upper()


@dashboard.command()
@click.option(
    "--password-stdin",
    is_flag=True,
    help="Read the password from standard input instead of generating one.",
)
@click.option("--host", default="0.0.0.0", show_default=True, help="The address to listen on.")
@node_option
@json_option
def share(password_stdin: bool, host: str) -> None:
    """Share the dashboard on the network over TLS, with a new password.

    \b
    Examples:
      opl-cli -n ~/node dashboard share
      opl-cli -n ~/node dashboard share --password-stdin < password.txt
    """
    from opl.daemon.config.password import generate_password, hash_password

    password = _read_password() if password_stdin else generate_password()
    urls = _enable_sharing(host, hash_password(password))

    def print_instructions(_: object) -> None:
        if urls:
            print_line(f"The dashboard is at {' and '.join(urls)}")
        else:
            print_line("The dashboard opens when the node starts.")
        if not password_stdin:
            print_line(
                "The password of the overview and /metrics, with any user name, "
                f"is shown only once: {password}"
            )
        if urls and sys.stdout.isatty():
            _print_login(_create_login())

    result = {"urls": urls, "password": None if password_stdin else password}
    print_result(result, print_instructions)


@dashboard.command()
@node_option
def unshare() -> None:
    """Restrict the dashboard to this machine, and remove its password."""
    from opl.daemon.config.settings import LOOPBACK_HOST

    update_node_settings(_qualify_keys({"host": LOOPBACK_HOST, "password_hash": ""}))
    print_line("The dashboard is reachable only from this machine, with no password.")


def _enable_sharing(host: str, password_hash: str) -> list[str]:
    """Make the dashboard listen on `host`, and return its external URLs.

    If the running daemon cannot listen there, the previous settings are restored.
    """
    from opl.daemon.config.settings import DashboardSettings
    from opl.daemon.config.settings_file import build_settings

    try:
        previous = load_node_settings().dashboard
    except OplError:
        # A host that was set by hand makes the settings invalid until they have this password.
        previous = DashboardSettings()
    changes = {"enabled": True, "host": host, "password_hash": password_hash}
    build_settings({"dashboard": changes}, "--host")
    update_node_settings(_qualify_keys(changes))

    def restore_previous_values(settings: "Settings") -> dict[str, object]:
        if settings.dashboard.password_hash != password_hash:
            return {}  # another command has replaced these settings
        return _qualify_keys(previous.model_dump(include=set(changes)))

    try:
        return _list_external_urls()
    except OplError:
        modify_node_settings(restore_previous_values)
        raise


def _qualify_keys(values: Mapping[str, object]) -> dict[str, object]:
    return {f"dashboard.{key}": value for key, value in values.items()}


def _read_password() -> str:
    password: str
    if sys.stdin.isatty():
        password = click.prompt("Password", hide_input=True, confirmation_prompt=True, err=True)
    else:
        line = sys.stdin.buffer.readline(_MAX_PASSWORD_LINE_BYTES)
        try:
            password = line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise InvalidInputError("the password on standard input is not UTF-8 text") from None
    if not _MIN_PASSWORD_LENGTH <= len(password) <= _MAX_PASSWORD_LENGTH:
        raise InvalidInputError(
            f"the password must have {_MIN_PASSWORD_LENGTH} to {_MAX_PASSWORD_LENGTH} characters, "
            f"got {len(password)}"
        )
    return password


def _fetch_dashboard_url() -> str:
    status = get_node_client().status()
    if status["dashboard"] is None:
        problems = (notice for notice in status["notices"] if notice.startswith("the dashboard"))
        raise UnavailableError(next(problems, "the dashboard is off; set dashboard.enabled=true"))
    return status["dashboard"]


def _list_external_urls() -> list[str]:
    """Return the dashboard's URLs for other machines, or none if the daemon does not respond."""
    from ipaddress import ip_address

    import psutil
    from yarl import URL

    from opl.daemon.client import NotRunning, ResponseTimeoutError

    try:
        url = URL(_fetch_dashboard_url())
    except (NotRunning, ResponseTimeoutError):
        return []
    if not ip_address(load_node_settings().dashboard.host).is_unspecified:
        return [str(url)]
    family = socket.AF_INET6 if ":" in (url.host or "") else socket.AF_INET
    hosts = [
        ip_address(address.address)
        for interface_addresses in psutil.net_if_addrs().values()
        for address in interface_addresses
        if address.family == family
    ]
    external_hosts = [host for host in hosts if not host.is_loopback and not host.is_link_local]
    external_url = url.with_scheme("https")
    return [str(external_url.with_host(str(host))) for host in external_hosts] or [str(url)]


COMMANDS = (dashboard,)
