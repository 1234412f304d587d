"""A node's credentials on disk: issuing and repairing them, and the TLS contexts built from them.

While they are intact, the daemon starts without importing `cryptography`, which would permanently
take an eighth of its memory. That is why `opl.protocol.certificates` is imported only inside
functions.
"""

import secrets
import ssl
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from opl.daemon.config.fleet_log_file import parse_fleet_log, read_fleet_log, update_fleet_log
from opl.daemon.config.member_file import MemberRecord, read_member_file, write_member_file
from opl.daemon.config.node_directory import NodeDirectory
from opl.protocol.errors import DamagedDataError, InvalidInputError
from opl.protocol.fleet_log import FleetLog, SignedLogEntry
from opl.protocol.identity import FleetIdentity, FleetParameters
from opl.protocol.tokens import FleetMode, JoinToken, LegacyToken
from opl.trainers.core.atomic_io import OWNER_ONLY_MODE, fsync_path, write_atomically

if TYPE_CHECKING:
    from opl.protocol.certificates import NodeKey


@dataclass(frozen=True)
class NodeCredentials:
    """A node's identity, and the TLS contexts with which it accepts and opens peer connections."""

    directory: NodeDirectory
    member: MemberRecord
    fleet_log: FleetLog  # at the time of loading
    server_context: ssl.SSLContext
    client_context: ssl.SSLContext
    can_replace_key: bool  # it holds the authority's secret, and is not known to be revoked
    is_moved: bool = False  # its key was made on another board

    @classmethod
    def load(cls, directory: NodeDirectory) -> "NodeCredentials":
        member = repair_credentials(directory)
        fleet_log = read_fleet_log(directory)
        authority_certificate = bytes.fromhex(member.authority_certificate)

        def create_context(protocol: ssl._SSLMethod) -> ssl.SSLContext:
            path = directory.membership_path
            return create_tls_context(protocol, authority_certificate, path, path)

        return cls(
            directory,
            member,
            fleet_log,
            server_context=create_context(ssl.PROTOCOL_TLS_SERVER),
            client_context=create_context(ssl.PROTOCOL_TLS_CLIENT),
            can_replace_key=read_authority_secret(directory) is not None
            and not fleet_log.is_revoked(member.identity),
        )

    @property
    def id(self) -> str:
        return self.member.identity.node_id

    @property
    def fleet(self) -> FleetParameters:
        return self.member.parameters


def create_tls_context(
    protocol: ssl._SSLMethod, authority: str | bytes, certificate_path: Path, key_path: Path
) -> ssl.SSLContext:
    """Return a TLS 1.3 context that requires a peer certificate from `authority`, in PEM or DER."""
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # a peer is identified by its key, not by its address
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=authority)
    context.load_cert_chain(certificate_path, key_path)
    return context


def read_member(directory: NodeDirectory) -> MemberRecord:
    """Return the node's record, or the one that `repair_credentials` would write."""
    member = read_member_file(directory)
    legacy_token = _read_secret(directory.token_path, LegacyToken)
    if member and legacy_token is None:
        return member
    # An earlier release changes only the token and `node.key`, so those take precedence.
    if member and legacy_token and legacy_token.tag == member.tag:
        if _read_file(directory.key_path) == member.key_pem.encode():
            return member
        if _read_key_file(directory) is None:
            return member
    issuer = legacy_token or _read_secret(directory.authority_path, FleetIdentity)
    if issuer is None:
        damaged_path = directory.token_path
        if not damaged_path.exists():
            damaged_path = directory.membership_path
        raise DamagedDataError(
            f"{damaged_path} is missing or damaged; `opl-cli fleet join` writes it again"
        )
    mode = None if legacy_token else read_fleet_log(directory).initial_mode
    return _build_member(issuer, _read_key_file(directory) or _generate_key(), mode)


def repair_credentials(directory: NodeDirectory) -> MemberRecord:
    """Rewrite each file that is missing or stale, and delete a token that the log has retired."""
    member = read_member(directory)
    if member != read_member_file(directory):
        write_member_file(directory, member)
    if _read_file(directory.key_path) != member.key_pem.encode():
        write_atomically(directory.key_path, member.key_pem.encode(), mode=OWNER_ONLY_MODE)
    log = read_fleet_log(directory)
    if (log.authority_key, log.initial_mode) != (member.authority_key, member.mode):
        log = _merge_verified_entries(directory, member, ())
    return _retire_legacy_token(directory, member) if log.authority_holder else member


def read_authority_secret(directory: NodeDirectory) -> FleetIdentity | None:
    """Return the secret of the node's fleet if the node holds it, in either file."""
    member = read_member_file(directory)
    secret = _read_secret(directory.authority_path, FleetIdentity)
    if secret and (member is None or secret.tag == member.tag):
        return secret
    return _read_secret(directory.token_path, LegacyToken)


def join_fleet(
    directory: NodeDirectory,
    issuer: JoinToken | FleetIdentity,
    mode: FleetMode | None = None,
    *,
    replace_key: bool = False,
) -> MemberRecord:
    """Get a certificate from `issuer`. A `JoinToken` is not stored, and has its own `mode`.

    The authority's key for another fleet may be its only copy, so it is renamed and not deleted.
    """
    previous = read_member_file(directory)
    key = None if replace_key else _read_key(directory, previous)
    member = _build_member(issuer, key or _generate_key(), mode)
    if previous and previous.tag == member.tag:
        member = member.model_copy(update={"enrichment_secrets": previous.enrichment_secrets})
        if isinstance(issuer, LegacyToken):
            member = member.model_copy(update={"mode": previous.mode})
    held_secret = _read_secret(directory.authority_path, FleetIdentity)
    if held_secret and held_secret.tag != member.tag:
        directory.authority_path.replace(f"{directory.authority_path}.{held_secret.tag}")
    write_atomically(directory.key_path, member.key_pem.encode(), mode=OWNER_ONLY_MODE)
    if isinstance(issuer, LegacyToken):
        write_fleet_secret(directory.token_path, issuer)
    else:
        if isinstance(issuer, FleetIdentity):
            write_fleet_secret(directory.authority_path, issuer)
        _delete_legacy_files(directory)
    write_member_file(directory, member)
    return repair_credentials(directory)


def replace_key(directory: NodeDirectory) -> str:
    """Give a node that holds the authority's secret a new key, and return its new ID."""
    if (secret := read_authority_secret(directory)) is None:
        raise InvalidInputError(f"{directory.authority_path} is missing, so no key can be issued")
    member = join_fleet(directory, secret, read_member(directory).mode, replace_key=True)
    return member.identity.node_id


def restore_fleet_log(directory: NodeDirectory, backup_content: bytes) -> FleetLog:
    """Add the entries of a backup's log to the node's, so that a restore undoes no revocation."""
    entries = parse_fleet_log(backup_content).entries.values()
    log = _merge_verified_entries(directory, read_member(directory), entries)
    repair_credentials(directory)
    return log


def write_fleet_secret(path: Path, secret: FleetIdentity) -> None:
    write_atomically(path, f"{secret.token}\n".encode(), mode=OWNER_ONLY_MODE)


def delete_secret_copies(directory: NodeDirectory, secret: FleetIdentity) -> None:
    """Delete each file with `secret` among those that restores have set aside."""
    for previous in map(NodeDirectory, directory.list_previous_directories()):
        member = read_member_file(previous)
        if member and member.parameters.advert_key == secret.secret:
            previous.membership_path.unlink()
        for path in (previous.token_path, previous.authority_path):
            if _read_secret(path, FleetIdentity) == secret:
                path.unlink()


def derive_enrichment_secrets(secret: FleetIdentity) -> tuple[str, str]:
    server, clients = (secret.derive_key(f"enrichment {name}") for name in ("server", "clients"))
    return server.hex(), clients.hex()


def _build_member(
    issuer: JoinToken | FleetIdentity, key: "NodeKey", mode: FleetMode | None
) -> MemberRecord:
    from opl.protocol.certificates import FleetCertificateAuthority, issue_with_token

    if isinstance(issuer, JoinToken):
        chain_pem, authority_pem = issue_with_token(issuer, key)
        mode, enrichment_secrets = issuer.mode, _generate_enrichment_secrets()
    else:
        authority = FleetCertificateAuthority(issuer)
        chain_pem, authority_pem = authority.issue_certificate(key), authority.pem
        enrichment_secrets = derive_enrichment_secrets(issuer)
    parameters = issuer.parameters
    return MemberRecord(
        tag=parameters.tag,
        seed=parameters.seed,
        advert_key=parameters.advert_key.hex(),
        mode=mode,
        authority_certificate=ssl.PEM_cert_to_DER_cert(authority_pem.decode()).hex(),
        enrichment_secrets=enrichment_secrets,
        key_pem=key.pem.decode(),
        chain_pem=chain_pem.decode(),
    )


def _merge_verified_entries(
    directory: NodeDirectory, member: MemberRecord, new_entries: Iterable[SignedLogEntry]
) -> FleetLog:
    """Make the stored log that of the fleet of `member`, with each entry that this has signed."""

    def merge_entries(stored_log: FleetLog) -> FleetLog:
        entries = (*stored_log.entries.values(), *new_entries)
        return FleetLog(member.authority_key, member.mode).merge_entries(
            entry for entry in entries if entry.is_signed_by(member.authority_key)
        )

    return update_fleet_log(directory, merge_entries)


def _retire_legacy_token(directory: NodeDirectory, member: MemberRecord) -> MemberRecord:
    """Remove the authority's secret, which is also the advert key of a `LegacyToken`."""
    secret = FleetIdentity(member.parameters.advert_key)
    if secret.tag == member.tag:
        delete_secret_copies(directory, secret)
        changes: dict[str, object] = {"advert_key": secret.parameters.advert_key.hex()}
        if not directory.enrichment_certificate_path.exists():  # it has never been a server
            changes["enrichment_secrets"] = _generate_enrichment_secrets()
        member = member.model_copy(update=changes)
        write_member_file(directory, member)
    _delete_legacy_files(directory)
    return member


def _delete_legacy_files(directory: NodeDirectory) -> None:
    for path in (directory.certificate_path, directory.token_path):
        if path.exists():
            path.unlink(missing_ok=True)
            fsync_path(directory.path)


def _generate_enrichment_secrets() -> tuple[str, str]:
    return secrets.token_hex(32), secrets.token_hex(32)


def _generate_key() -> "NodeKey":
    from opl.protocol.certificates import NodeKey

    return NodeKey.generate_random()


def _read_key(directory: NodeDirectory, member: MemberRecord | None) -> "NodeKey | None":
    from opl.protocol.certificates import NodeKey

    return NodeKey.from_pem(member.key_pem.encode()) if member else _read_key_file(directory)


def _read_key_file(directory: NodeDirectory) -> "NodeKey | None":
    from opl.protocol.certificates import NodeKey

    with suppress(InvalidInputError):
        return NodeKey.from_pem(_read_file(directory.key_path))
    return None


def _read_secret(path: Path, secret_type: type[FleetIdentity]) -> FleetIdentity | None:
    """Return None if the file is missing or damaged."""
    with suppress(InvalidInputError):
        return secret_type.from_token(_read_file(path).decode(errors="replace"))
    return None


def _read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
