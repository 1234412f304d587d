"""Mutual TLS between an enrichment server and its clients, independent of the clients' fleets.

The server has two certificate authorities, whose secrets no other node holds. One signs only the
server, so a client that trusts it has pinned the server. The other signs the clients, whose
certificates cannot sign others.
"""

import re
import ssl
from pathlib import Path
from typing import TYPE_CHECKING

from opl.daemon.config.credentials import create_tls_context, read_member
from opl.daemon.config.node_directory import NodeDirectory
from opl.protocol.errors import InvalidInputError
from opl.protocol.identity import FleetIdentity, FleetParameters
from opl.trainers.core.atomic_io import write_atomically

if TYPE_CHECKING:
    from opl.protocol.certificates import FleetCertificateAuthority

_MAX_CREDENTIAL_BYTES = 10_000
_ISSUER_PATTERN = re.compile(r"Issued by the fleet (\w+)")
_CERTIFICATE_PATTERN = re.compile(
    r"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL
)


def issue_client_credential(fleet_tag: str, secrets: tuple[str, str]) -> tuple[str, bytes]:
    """Return a new client's ID, and the content of its credential file."""
    from opl.protocol.certificates import NodeKey

    key = NodeKey.generate_random()
    header = f"An opl enrichment credential. Keep it secret.\nIssued by the fleet {fleet_tag}\n"
    server_authority, client_authority = map(_create_authority, secrets)
    certificate = client_authority.issue_certificate(key)
    return key.node_id, header.encode() + key.pem + certificate + server_authority.pem


def create_server_tls_context(node_directory: NodeDirectory) -> ssl.SSLContext:
    """Write the server's certificate, and return a context that accepts only its clients."""
    from opl.protocol.certificates import NodeKey

    member = read_member(node_directory)
    server_authority, client_authority = map(_create_authority, member.enrichment_secrets)
    key = NodeKey.from_pem(member.key_pem.encode())
    certificate_path = node_directory.enrichment_certificate_path
    write_atomically(certificate_path, server_authority.issue_certificate(key))
    client_authority_pem = client_authority.pem.decode()
    context = create_tls_context(
        ssl.PROTOCOL_TLS_SERVER, client_authority_pem, certificate_path, node_directory.key_path
    )
    context.num_tickets = 0  # no client resumes a session, and tickets would add a kilobyte
    return context


def create_client_tls_context(credential_path: Path, own_fleet: FleetParameters) -> ssl.SSLContext:
    """Return a context that accepts only the credential's issuer, unless that is `own_fleet`."""
    try:
        with credential_path.open(encoding="ascii", errors="ignore") as file:
            text = file.read(_MAX_CREDENTIAL_BYTES)
        (issuer_tag,) = _ISSUER_PATTERN.findall(text)
        _, server_authority_pem = _CERTIFICATE_PATTERN.findall(text)
        context = create_tls_context(
            ssl.PROTOCOL_TLS_CLIENT, server_authority_pem, credential_path, credential_path
        )
    except (ValueError, ssl.SSLError):
        raise InvalidInputError(
            f"{credential_path} is not a credential from `opl-cli enrich grant`"
        ) from None
    except OSError as error:
        raise InvalidInputError(
            f"cannot read the credential {credential_path}: {error.strerror}"
        ) from None
    if issuer_tag == own_fleet.tag:
        raise InvalidInputError(
            f"the server that issued {credential_path} is in this fleet, which is not "
            "allowed; run `opl-cli fleet new` on the server, and grant another credential"
        )
    return context


def _create_authority(secret: str) -> "FleetCertificateAuthority":
    from opl.protocol.certificates import FleetCertificateAuthority

    return FleetCertificateAuthority(FleetIdentity(bytes.fromhex(secret)))
