"""The running node's copy of the fleet's log, and the decisions about peers that follow from it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable

from opl.daemon.config.credentials import NodeCredentials
from opl.daemon.config.fleet_log_file import update_fleet_log
from opl.daemon.network.channel import PeerChannel
from opl.daemon.runtime.concurrency import ChangeNotifier, await_to_completion
from opl.protocol import documents
from opl.protocol.base_models import FrozenModel
from opl.protocol.errors import InvalidInputError, SessionClosedError, format_error
from opl.protocol.fleet_log import (
    FleetLog,
    FleetLogMessage,
    LogIndexMessage,
    SignedLogEntry,
)
from opl.protocol.identity import MemberIdentity
from opl.protocol.messages import SignedDocument

_logger = logging.getLogger("opl")


class FleetMembership:
    """`changed` fires when `log` does."""

    def __init__(self, credentials: NodeCredentials) -> None:
        self.log = credentials.fleet_log
        # Called with the log before and after a peer's entries, once those are stored.
        self.on_update: Callable[[FleetLog, FleetLog], Awaitable[None]] | None = None
        self.changed = ChangeNotifier()
        self.certificates = documents.encode_certificates(credentials.member.certificate_chain)
        self._directory = credentials.directory
        self._member = credentials.member

    def get_refusal(self, peer: MemberIdentity) -> SessionClosedError | None:
        if not self.log.is_revoked(peer):
            return None
        subject = "node" if peer.node_id in self.log.revoked_ids else "the token of node"
        return SessionClosedError(
            "blocked",
            f"the fleet's owner has revoked {subject} {peer.node_id}; "
            "to admit that node again, run `opl-cli fleet join --new-key` on it",
        )

    async def sign_document(self, content: FrozenModel) -> SignedDocument:
        """Sign `content`, whose `origin` is this node, with the proof that it is a member."""
        key_pem, chain = self._member.key_pem.encode(), self._member.certificate_chain
        return await asyncio.to_thread(documents.sign_document, content, key_pem, chain)

    async def verify_document(self, document: SignedDocument) -> MemberIdentity:
        """Return the origin of `document`, or raise unless that is an unrevoked member."""
        origin = await asyncio.to_thread(
            documents.verify_member_document, document, self._member.authority_key
        )
        if self.log.is_revoked(origin):
            raise InvalidInputError(f"a document's origin, node {origin.node_id}, is revoked")
        return origin

    def is_document_revoked(self, document: SignedDocument) -> bool:
        """Return whether the origin of a verified `document` has been revoked since."""
        return self.log.is_revoked(documents.get_signer(document))

    async def receive_entries(self, peer_id: str, entries: Iterable[SignedLogEntry]) -> None:
        new_entries = [entry for entry in entries if entry.id not in self.log.entries]
        authority_key = self._member.authority_key
        if not new_entries:
            return
        if not await asyncio.to_thread(all, (x.is_signed_by(authority_key) for x in new_entries)):
            raise SessionClosedError(
                "fault", f"peer {peer_id} sent a log entry that the fleet's key has not signed"
            )
        previous_log = self.log
        self._merge_entries(new_entries)
        if self.log is not previous_log:
            # A revocation may have closed the connection whose task this is.
            await await_to_completion(self._store_update(previous_log, self.log))

    async def synchronise_file(self) -> None:
        """Merge the log with its file. If that cannot be written, the log still applies."""
        log = self.log

        def merge_entries(stored_log: FleetLog) -> FleetLog:
            if stored_log.authority_key not in (log.authority_key, b""):
                return stored_log  # the node has joined another fleet
            base_log = stored_log if stored_log.authority_key else log
            return base_log.merge_entries(log.entries.values())

        try:
            stored_log = await asyncio.to_thread(update_fleet_log, self._directory, merge_entries)
        except OSError as error:
            _logger.warning("cannot save the fleet's log: %s", format_error(error))
            return
        if stored_log.authority_key == log.authority_key:
            self._merge_entries(stored_log.entries.values())

    async def _store_update(self, previous_log: FleetLog, log: FleetLog) -> None:
        await self.synchronise_file()
        if self.on_update:
            await self.on_update(previous_log, log)

    def _merge_entries(self, entries: Iterable[SignedLogEntry]) -> None:
        previous_log, self.log = self.log, self.log.merge_entries(entries)
        if self.log is not previous_log:
            self.changed.notify_all()


class LogExchange:
    """Keeps the logs at the two ends of one presence connection equal.

    `initial_log` is the one whose digest was sent in the first profile, and `peer_digest` is that
    of the peer's first profile.
    """

    def __init__(
        self,
        membership: FleetMembership,
        channel: PeerChannel,
        initial_log: FleetLog,
        peer_digest: str | None,
    ) -> None:
        self._membership = membership
        self._channel = channel
        self._is_supported = peer_digest is not None
        self._needs_index = peer_digest != initial_log.digest
        self._peer_entry_ids = set() if self._needs_index else set(initial_log.entries)
        self._index_received = asyncio.Event()

    async def send_updates(self) -> None:
        """Send each entry that the peer lacks, once, until cancelled."""
        if not self._is_supported:
            return
        if self._needs_index:
            entry_ids = tuple(self._membership.log.entries)
            await self._channel.send_message(LogIndexMessage(ids=entry_ids))
            await self._index_received.wait()
        while True:
            change_event = self._membership.changed.get_next_event()
            log = self._membership.log
            for message in log.iter_messages(self._peer_entry_ids):
                await self._channel.send_message(message)
            self._peer_entry_ids.update(log.entries)
            await change_event.wait()

    async def receive_message(self, message: FleetLogMessage) -> None:
        if isinstance(message, LogIndexMessage):
            self._peer_entry_ids = set(message.ids)
            self._index_received.set()
        else:
            await self._membership.receive_entries(self._channel.peer_id, message.entries)
