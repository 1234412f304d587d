"""The `top` command, which shows a node's state live in the terminal."""

import os
import select
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import click

from opl.cli.options import get_node_client, is_json_output, json_option, node_option
from opl.cli.output import print_result
from opl.daemon.runtime.text import escape_control_characters
from opl.protocol.errors import UnavailableError

if TYPE_CHECKING:
    from opl.cli.top_view import TopSnapshot
    from opl.daemon.client import Client

_REFRESH_INTERVAL_SECONDS = 1.0
_QUIT_KEY = b"q"


@click.command()
@click.option("--once", is_flag=True, help="Print one screen and exit, as when writing to a pipe.")
@node_option
@json_option
def top(once: bool) -> None:
    """Show peers, sessions, temperature and accuracy live. Press q to quit.

    \b
    Example:
      opl-cli -n ~/node top
    """
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from opl.cli.top_view import render_screen

    client = get_node_client()
    console = Console()
    snapshot = _fetch_snapshot(client)
    if once or is_json_output() or not console.is_terminal or console.is_dumb_terminal:
        print_result(
            snapshot, lambda _: console.print(render_screen(snapshot, console.width, sys.maxsize))
        )
        return
    # SIGTERM raises KeyboardInterrupt too, so that the terminal is restored.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        _disable_line_buffering(),
        Live(console=console, screen=True, auto_refresh=False) as live,
    ):
        while True:
            try:
                screen = render_screen(_fetch_snapshot(client), *console.size)
            except UnavailableError as error:
                screen = Text(
                    f"{escape_control_characters(error)}\nWaiting for the node. Press q to quit."
                )
            live.update(screen, refresh=True)
            if _read_key(_REFRESH_INTERVAL_SECONDS).lower() == _QUIT_KEY:
                break


def _fetch_snapshot(client: "Client") -> "TopSnapshot":
    records = client.records(recent=True)
    return {
        "status": client.status(),
        "peers": client.peers(),
        "sessions": client.sessions(),
        "scores": records["scores"],
        "heat": records["heat"],
    }


@contextmanager
def _disable_line_buffering() -> Iterator[None]:
    """Make key presses readable without Enter, if standard input is a terminal."""
    import termios
    import tty

    if not sys.stdin.isatty():
        yield
        return
    original_attributes = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin)
        yield
    finally:
        with suppress(termios.error):
            termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, original_attributes)


def _read_key(timeout_seconds: float) -> bytes:
    """Return the next key, or b"" after `timeout_seconds`. End of input counts as the quit key."""
    if not sys.stdin.isatty():
        time.sleep(timeout_seconds)
        return b""
    readable, _, _ = select.select([sys.stdin], [], [], timeout_seconds)
    if not readable:
        return b""
    return os.read(sys.stdin.fileno(), 1) or _QUIT_KEY


COMMANDS = (top,)
