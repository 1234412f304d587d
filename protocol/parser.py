"""Parsing of wire messages from JSON."""

from functools import cache
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from opl.protocol.errors import SessionClosedError, format_validation_error
from opl.protocol.fleet_log import FleetLogMessage
from opl.protocol.fleet_status import StatusMessage
from opl.protocol.messages import CoreMessage, WireMessage
from opl.protocol.relay import RelayMessage
from opl.protocol.tree import TreeMessage


def parse_message(text: str | bytes) -> WireMessage:
    """Parse the JSON `text`, or raise `SessionClosedError` with the reason "fault"."""
    try:
        return _get_message_adapter().validate_json(text)
    except ValidationError as error:
        raise SessionClosedError(
            "fault", f"bad message: {format_validation_error(error)}"
        ) from None


@cache
def _get_message_adapter() -> TypeAdapter[WireMessage]:
    return TypeAdapter(
        Annotated[
            CoreMessage | FleetLogMessage | RelayMessage | StatusMessage | TreeMessage,
            Field(discriminator="type"),
        ]
    )
