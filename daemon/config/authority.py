"""What the holder of a fleet's key can do: issue tokens, sign the log, and move the key."""

import time
from collections.abc import Iterable
from pathlib import Path

from opl.daemon.config.credentials import (
    delete_secret_copies,
    join_fleet,
    read_authority_secret,
    repair_credentials,
    restore_fleet_log,
    write_fleet_secret,
)
from opl.daemon.config.fleet_log_file import (
    format_fleet_log,
    parse_fleet_log,
    read_fleet_log,
    update_fleet_log,
)
from opl.daemon.config.node_directory import NodeDirectory
from opl.protocol.advert import shorten_node_id
from opl.protocol.certificates import FleetCertificateAuthority
from opl.protocol.errors import DamagedDataError, InvalidInputError
from opl.protocol.fleet_log import MAX_LOG_ENTRIES, AuthorityLocation, FleetLog, LogEntry
from opl.protocol.identity import FleetIdentity
from opl.protocol.tokens import FleetMode, LegacyToken
from opl.trainers.core.atomic_io import OWNER_ONLY_MODE, fsync_path, write_atomically

_EXPORT_HEADER = b"The key of an opl fleet, and its log. Keep it secret."
_MAX_EXPORT_BYTES = 64 << 20


class FleetAuthority:
    """The fleet's key in a node's directory."""

    def __init__(self, directory: NodeDirectory) -> None:
        """Raise an error that says where the key is, unless it is in `directory`."""
        self._directory = directory
        self.node_id = repair_credentials(directory).identity.node_id
        if (secret := read_authority_secret(directory)) is None:
            raise _create_missing_key_error(directory, self.node_id)
        self._secret = secret
        self._signer = FleetCertificateAuthority(secret)

    @property
    def is_shared(self) -> bool:
        """Whether the fleet still has a `LegacyToken`, so that every member holds its key."""
        return isinstance(self._secret, LegacyToken)

    def get_token(self) -> str:
        if self.is_shared:
            return self._secret.token
        log = read_fleet_log(self._directory)
        return self._signer.issue_token(log.token_generation, log.mode).token

    def append_entries(self, entries: Iterable[LogEntry]) -> FleetLog:
        """Sign `entries`, add them to the stored log, and return that."""
        signed_entries = [self._signer.sign_entry(entry) for entry in entries]

        def extend_log(log: FleetLog) -> FleetLog:
            log = log.merge_entries(signed_entries)
            if len(log.entries) > MAX_LOG_ENTRIES:
                raise InvalidInputError(
                    f"the fleet's log is limited to {MAX_LOG_ENTRIES} entries; "
                    "start another with `opl-cli fleet new`"
                )
            return log

        return update_fleet_log(self._directory, extend_log)

    def claim_key(self, node_name: str) -> None:
        """Record that this node holds the key. The other members delete any `LegacyToken`."""
        write_fleet_secret(self._directory.authority_path, self._secret)
        self._secret = FleetIdentity(self._secret.secret)
        self._record_location(node_name, is_exported=False)
        repair_credentials(self._directory)

    def export_key(self, path: Path) -> None:
        log_lines = format_fleet_log(read_fleet_log(self._directory))
        content = b"\n".join([_EXPORT_HEADER, self._secret.token.encode(), log_lines])
        write_atomically(path, content, mode=OWNER_ONLY_MODE)

    def move_key(self, path: Path, node_name: str) -> None:
        """Export the key, and delete it from the node."""
        self.export_key(path)  # first, so that a failure changes nothing
        holder = read_fleet_log(self._directory).authority_holder
        if holder is None or holder.node_id == self.node_id:
            self._record_location(node_name, is_exported=True)
            self.export_key(path)  # with that entry, which an import must outrank
        repair_credentials(self._directory)
        delete_secret_copies(self._directory, FleetIdentity(self._secret.secret))
        self._directory.authority_path.unlink(missing_ok=True)
        fsync_path(self._directory.path)

    def _record_location(self, node_name: str, *, is_exported: bool) -> None:
        counter = get_next_counter(read_fleet_log(self._directory))
        location = AuthorityLocation(
            counter=counter, node_id=self.node_id, name=node_name, is_exported=is_exported
        )
        self.append_entries([location])


def get_next_counter(log: FleetLog) -> int:
    """Return a counter above all in `log`.

    The clock only makes it likely that a key restored with an old log outranks what it has missed.
    """
    return max(log.next_counter, int(time.time()))


def start_fleet(
    directory: NodeDirectory, secret: FleetIdentity, mode: FleetMode | None, node_name: str
) -> FleetAuthority:
    """Make the node the first member of the fleet of `secret`."""
    join_fleet(directory, secret, mode)
    authority = FleetAuthority(directory)
    authority.claim_key(node_name)
    return authority


def import_key(directory: NodeDirectory, path: Path, node_name: str) -> None:
    """Make the node a member of the fleet whose key is in `path`, and the holder of that key."""
    with path.open("rb") as file:
        lines = file.read(_MAX_EXPORT_BYTES).decode("utf-8-sig", "replace").splitlines()
    if lines[:1] == [_EXPORT_HEADER.decode()]:
        del lines[0]  # otherwise, it may be a copy of `fleet.key`
    try:
        secret = FleetIdentity.from_token("".join(lines[:1]))
    except InvalidInputError:
        raise InvalidInputError(
            f"{path} is not a fleet's key from `opl-cli fleet key export`, or is damaged"
        ) from None
    log_content = "\n".join(lines[1:]).encode()
    mode, stored_log = parse_fleet_log(log_content).initial_mode, read_fleet_log(directory)
    if stored_log.authority_key == FleetCertificateAuthority(secret).public_key:
        mode = stored_log.initial_mode
    join_fleet(directory, secret, mode)
    restore_fleet_log(directory, log_content)
    FleetAuthority(directory).claim_key(node_name)


def _create_missing_key_error(directory: NodeDirectory, node_id: str) -> Exception:
    holder = read_fleet_log(directory).authority_holder
    if holder and holder.node_id == node_id and not holder.is_exported:
        return DamagedDataError(
            f"the fleet's key {directory.authority_path} is missing or damaged; "
            "`opl-cli fleet key import FILE` restores it from an export"
        )
    if holder is None:
        advice = "run this on the fleet's first board, or wherever its key was moved"
    else:
        holder_name = f"{holder.name} ({shorten_node_id(holder.node_id)})"
        advice = f"run this on {holder_name}"
        if holder.is_exported:
            advice = f"it was moved from {holder_name} to a file for `opl-cli fleet key import`"
    return InvalidInputError(f"this node does not hold the fleet's key; {advice}")
