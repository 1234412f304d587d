"""Fuzz target for what a peer can send: messages, sessions, manifests, adverts, tokens, labels."""

from contextlib import suppress
from pathlib import Path

from benchmarks.fuzz import FuzzParser
from opl.protocol.advert import MdnsAdvert, build_label_sketch
from opl.protocol.identity import FleetIdentity
from opl.protocol.parser import parse_message
from opl.protocol.schema import normalise_label
from opl.protocol.session import SessionRole, SessionStateMachine
from tests.protocol.example_messages import ENCOUNTER_MESSAGES, PRESENCE_MESSAGES

FLEET = FleetIdentity(bytes(range(32)))
ROLES = tuple(SessionRole)
LABEL_SEEDS = (" Café ", "-07.0", "ǅẞİﬁ ͅ", "+１２")


def check_message_round_trip(content: bytes) -> None:
    message = parse_message(content)
    assert parse_message(message.model_dump_json()) == message


def check_session(content: bytes) -> None:
    """Run a session in which each line is a byte that selects the sender, then a message."""
    state_machine = SessionStateMachine()
    for line in filter(None, content.split(b"\n")):
        state_machine.apply_message(ROLES[line[0] % len(ROLES)], parse_message(line[1:]))


def check_message_order(content: bytes) -> None:
    """Run a session in which each byte selects a valid message.

    This reaches deeper states than mutated JSON does.
    """
    state_machine = SessionStateMachine()
    for byte in content:
        state_machine.apply_message(*ENCOUNTER_MESSAGES[byte % len(ENCOUNTER_MESSAGES)])


def check_advert(content: bytes) -> None:
    entries = (line.partition("=") for line in content.decode(errors="replace").split("\n"))
    txt_record = {key: value if separator else None for key, separator, value in entries}
    assert MdnsAdvert.from_txt(txt_record).estimate_sample_count(FLEET, "cat") >= 0


def check_token_round_trip(content: bytes) -> None:
    fleet = FleetIdentity.from_token(content.decode(errors="surrogateescape"))
    assert FleetIdentity.from_token(fleet.token) == fleet


def check_label_idempotence(content: bytes) -> None:
    label = None
    with suppress(ValueError):  # a pydantic validator rejects its input with this type
        label = normalise_label(content.decode(errors="surrogateescape"))
    assert label is None or normalise_label(label) == label


def create_parsers(_scratch_directory: Path) -> list[FuzzParser]:
    messages = [*PRESENCE_MESSAGES, *(message for _, message in ENCOUNTER_MESSAGES)]
    message_seeds = [message.model_dump_json().encode() for message in messages]
    session_seed = "\n".join(
        f"{ROLES.index(role)}{message.model_dump_json()}" for role, message in ENCOUNTER_MESSAGES
    )
    sketch = build_label_sketch(FLEET, {"cat": 300, "dog": 12})
    advert = MdnsAdvert(
        id="a" * 24, fleet=FLEET.tag, counter=1, kind="image", accepting=True, sketch=sketch
    )
    advert_seed = "\n".join(f"{key}={value}" for key, value in advert.to_txt().items())
    return [
        FuzzParser("message", check_message_round_trip, message_seeds),
        FuzzParser("session", check_session, [session_seed.encode()]),
        FuzzParser("ordering", check_message_order, [bytes(range(len(ENCOUNTER_MESSAGES)))]),
        FuzzParser("advert", check_advert, [advert_seed.encode()]),
        FuzzParser("token", check_token_round_trip, [FLEET.token.encode()]),
        FuzzParser("label", check_label_idempotence, [label.encode() for label in LABEL_SEEDS]),
    ]
