"""The fleet's log: the revocations and settings that its authority has signed.

The log is a set, and merging is a union, so nodes converge in any order of contacts and without
a clock. A revocation is permanent. A setting replaces the one with a lower counter.
"""

import hashlib
import json
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Annotated, Literal, TypeAlias, TypeVar

from pydantic import Field, JsonValue, TypeAdapter, ValidationError

from opl.protocol import limits
from opl.protocol.base_models import FrozenModel
from opl.protocol.identity import MemberIdentity, is_valid_signature
from opl.protocol.messages import LogDigest, NodeId, OriginCounter, ShortString, WireMessage
from opl.protocol.tokens import MAX_TOKEN_GENERATION, FleetMode

LOG_SIGNATURE_PREFIX = b"opl1 log "
MODE_SETTING = "privacy.mode"
MAX_LOG_ENTRIES = 10_000
MAX_ENTRY_LENGTH = 65_536  # characters; a token revocation that keeps 2,000 nodes has 54,000

_MAX_MESSAGE_ENTRIES = 256
_MAX_MESSAGE_LENGTH = 2 * MAX_ENTRY_LENGTH


class NodeRevocation(FrozenModel):
    type: Literal["revocation"] = "revocation"
    node_id: NodeId
    name: ShortString = ""
    keep_summaries: bool = False


class TokenRevocation(FrozenModel):
    """Revokes a token, and every node that it has admitted except `kept_node_ids`."""

    type: Literal["token_revocation"] = "token_revocation"
    generation: int = Field(ge=0, lt=MAX_TOKEN_GENERATION)
    kept_node_ids: Annotated[tuple[NodeId, ...], Field(max_length=limits.MAX_ORIGINS)]


class SettingAssignment(FrozenModel):
    type: Literal["setting"] = "setting"
    counter: OriginCounter
    key: ShortString
    value: JsonValue  # None removes the setting


class AuthorityLocation(FrozenModel):
    """Where the authority's key is. A node that has this entry deletes its `LegacyToken`."""

    type: Literal["authority"] = "authority"
    counter: OriginCounter
    node_id: NodeId
    name: ShortString
    is_exported: bool = False  # from that node to a file


LogEntry: TypeAlias = NodeRevocation | TokenRevocation | SettingAssignment | AuthorityLocation
_EntryT = TypeVar("_EntryT", bound=LogEntry)


class SignedLogEntry(FrozenModel):
    """The JSON of a `LogEntry`, with the authority's Ed25519 signature."""

    content: str = Field(max_length=MAX_ENTRY_LENGTH)
    signature: str = Field(pattern="^[0-9a-f]{128}$")

    @cached_property
    def id(self) -> str:
        return _compute_digest(self.content)

    @cached_property
    def entry(self) -> LogEntry | None:
        """None for an entry of a later release, which is only stored and passed on."""
        with suppress(ValidationError):
            return _get_entry_adapter().validate_json(self.content)
        return None

    def is_signed_by(self, authority_key: bytes) -> bool:
        message = LOG_SIGNATURE_PREFIX + self.content.encode()
        return is_valid_signature(authority_key, bytes.fromhex(self.signature), message)


class LogIndexMessage(WireMessage):
    """Lists the sender's entries, so that the receiver sends the others."""

    type: Literal["log_index"] = "log_index"
    # Copies of the authority's key may each have filled a log.
    ids: Annotated[tuple[LogDigest, ...], Field(max_length=4 * MAX_LOG_ENTRIES)]


class LogEntriesMessage(WireMessage):
    type: Literal["log_entries"] = "log_entries"
    entries: Annotated[tuple[SignedLogEntry, ...], Field(max_length=_MAX_MESSAGE_ENTRIES)]


FleetLogMessage: TypeAlias = LogIndexMessage | LogEntriesMessage


@dataclass(frozen=True)
class FleetLog:
    """An immutable set of verified entries, and the state of the fleet that follows from it."""

    authority_key: bytes = b""  # public
    initial_mode: FleetMode | None = None  # from the token, until an entry sets the mode
    entries: Mapping[str, SignedLogEntry] = field(default_factory=dict)  # by ID

    def merge_entries(self, new_entries: Iterable[SignedLogEntry]) -> "FleetLog":
        """Return the union with the verified `new_entries`, without the superseded ones."""
        winners: dict[tuple[str, str], tuple[tuple[int, str], SignedLogEntry]] = {}
        for signed in (*self.entries.values(), *new_entries):
            entry, slot, counter = signed.entry, ("permanent", signed.id), 0
            if isinstance(entry, SettingAssignment):
                slot, counter = (entry.type, entry.key), entry.counter
            elif isinstance(entry, AuthorityLocation):
                slot, counter = (entry.type, ""), entry.counter
            rank = counter, signed.id
            if slot not in winners or rank > winners[slot][0]:
                winners[slot] = rank, signed
        entries = {signed.id: signed for _, signed in winners.values()}
        return self if entries.keys() == self.entries.keys() else replace(self, entries=entries)

    @cached_property
    def digest(self) -> str:
        return _compute_digest("".join(sorted(self.entries)))

    @cached_property
    def revoked_ids(self) -> frozenset[str]:
        return frozenset(entry.node_id for entry in self.list_entries(NodeRevocation))

    @cached_property
    def settings(self) -> dict[str, JsonValue]:
        """The owner's settings by dotted key, with the fleet's mode."""
        assignments = sorted(self.list_entries(SettingAssignment), key=lambda entry: entry.key)
        values: dict[str, JsonValue] = {x.key: x.value for x in assignments if x.value is not None}
        return values if self.initial_mode is None else {MODE_SETTING: self.initial_mode, **values}

    @property
    def mode(self) -> FleetMode | None:
        mode = self.settings.get(MODE_SETTING)
        return None if mode is None else "trusted" if mode == "trusted" else "private"

    @property
    def authority_holder(self) -> AuthorityLocation | None:
        return next(iter(self.list_entries(AuthorityLocation)), None)

    @property
    def token_generation(self) -> int:
        """The generation of the token with which nodes can join."""
        return max(self._kept_ids_by_generation, default=-1) + 1

    @property
    def next_counter(self) -> int:
        entries = self.list_entries(SettingAssignment) + self.list_entries(AuthorityLocation)
        return max((entry.counter for entry in entries), default=0) + 1

    def is_revoked(self, member: MemberIdentity) -> bool:
        return member.node_id in self.revoked_ids or self._has_revoked_token(member)

    @cached_property
    def dropped_ids(self) -> frozenset[str]:
        """The revoked nodes whose summaries go. One entry that drops them outweighs any other."""
        revocations = self.list_entries(NodeRevocation)
        return frozenset(entry.node_id for entry in revocations if not entry.keep_summaries)

    def list_entries(self, entry_type: type[_EntryT]) -> list[_EntryT]:
        entries = (signed.entry for signed in self.entries.values())
        return [entry for entry in entries if isinstance(entry, entry_type)]

    def describe_changes(self, previous_log: "FleetLog") -> list[str]:
        """Describe each revocation and setting that `previous_log` lacks."""
        descriptions = []
        for entry_id, signed in self.entries.items():
            entry = None if entry_id in previous_log.entries else signed.entry
            if isinstance(entry, NodeRevocation):
                descriptions.append(f"revoked {entry.name or 'node'} ({entry.node_id})")
            elif isinstance(entry, TokenRevocation):
                descriptions.append(f"revoked the token of generation {entry.generation}")
            elif isinstance(entry, SettingAssignment) and entry.value is None:
                descriptions.append(f"unset {entry.key}")
            elif isinstance(entry, SettingAssignment):
                descriptions.append(
                    f"set {entry.key}={json.dumps(entry.value, ensure_ascii=False)}"
                )
        return descriptions

    def iter_messages(self, held_ids: Container[str]) -> Iterator[LogEntriesMessage]:
        """Yield the entries that are not in `held_ids`, in messages of a bounded size."""
        batch: list[SignedLogEntry] = []
        batch_length = 0
        for signed in self.entries.values():
            if signed.id in held_ids:
                continue
            batch_length += len(signed.content)
            if len(batch) == _MAX_MESSAGE_ENTRIES or batch_length > _MAX_MESSAGE_LENGTH:
                yield LogEntriesMessage(entries=tuple(batch))
                batch, batch_length = [], len(signed.content)
            batch.append(signed)
        if batch:
            yield LogEntriesMessage(entries=tuple(batch))

    @cached_property
    def _kept_ids_by_generation(self) -> dict[int, frozenset[str]]:
        """A node is kept only if every revocation of its token keeps it."""
        kept_ids: dict[int, frozenset[str]] = {}
        for entry in self.list_entries(TokenRevocation):
            node_ids = frozenset(entry.kept_node_ids)
            kept_ids[entry.generation] = node_ids & kept_ids.get(entry.generation, node_ids)
        return kept_ids

    def _has_revoked_token(self, member: MemberIdentity) -> bool:
        if member.token_generation is None:
            return False
        kept_ids = self._kept_ids_by_generation.get(member.token_generation)
        return kept_ids is not None and member.node_id not in kept_ids


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@cache
def _get_entry_adapter() -> TypeAdapter[LogEntry]:
    return TypeAdapter(Annotated[LogEntry, Field(discriminator="type")])
