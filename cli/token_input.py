"""Reading a fleet's token without putting it in a command's arguments."""

import os
import sys
from typing import TYPE_CHECKING

import click

from opl.protocol.errors import InvalidInputError

if TYPE_CHECKING:
    from opl.protocol.tokens import JoinToken, LegacyToken

_MAX_TOKEN_LINE_BYTES = 4096


def read_token(text: str | None) -> "JoinToken | LegacyToken":
    """Parse `text`, or else `OPL_JOIN`, or else a line from a prompt or a pipe."""
    from opl.protocol.tokens import parse_token

    if text is None:
        text = os.environ.get("OPL_JOIN") or _read_line()
    if not text.strip():
        raise InvalidInputError(
            "the fleet token is empty; "
            "`opl-cli token` prints it on the node that holds the fleet's key"
        )
    return parse_token(text)


def _read_line() -> str:
    if sys.stdin.isatty():
        return str(click.prompt("The fleet's token", hide_input=True, err=True))
    return sys.stdin.buffer.readline(_MAX_TOKEN_LINE_BYTES).decode("utf-8-sig", "replace")
