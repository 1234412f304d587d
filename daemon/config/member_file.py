"""`fleet.member`: a node's key, its certificates and its fleet's parameters.

They are in one file so that they change together. It has a line of JSON, the key and the
certificates as PEM, which OpenSSL reads in place, and a checksum.
"""

import hashlib
import json
import ssl
from functools import cached_property

from pydantic import Field

from opl.daemon.config.node_directory import NodeDirectory
from opl.protocol.base_models import FrozenModel
from opl.protocol.identity import CertificateFields, FleetParameters, MemberIdentity
from opl.protocol.tokens import FleetMode
from opl.trainers.core.atomic_io import OWNER_ONLY_MODE, write_atomically

_CHECKSUM_BYTES = 65  # SHA-256 in hexadecimal, and a newline
_PEM_BOUNDARY = "-----BEGIN "


class MemberRecord(FrozenModel):
    """All that a node needs to take part in its fleet. Binary fields are in hexadecimal."""

    tag: str
    seed: int
    advert_key: str = Field(repr=False)
    mode: FleetMode | None
    authority_certificate: str  # DER
    # The secrets of the two authorities that the node has as an enrichment server.
    enrichment_secrets: tuple[str, str] = Field(repr=False)
    key_pem: str = Field(exclude=True, repr=False)
    chain_pem: str = Field(exclude=True)  # the node's certificate, then that of its token, if any

    @property
    def parameters(self) -> FleetParameters:
        return FleetParameters(self.tag, self.seed, bytes.fromhex(self.advert_key))

    @cached_property
    def certificate_chain(self) -> tuple[bytes, ...]:
        blocks = self.chain_pem.split(_PEM_BOUNDARY)[1:]
        return tuple(ssl.PEM_cert_to_DER_cert(_PEM_BOUNDARY + block) for block in blocks)

    @cached_property
    def identity(self) -> MemberIdentity:
        certificate = CertificateFields.from_der(self.certificate_chain[0])
        return MemberIdentity.from_certificate(certificate)

    @cached_property
    def authority_key(self) -> bytes:
        return CertificateFields.from_der(bytes.fromhex(self.authority_certificate)).public_key


def read_member_file(directory: NodeDirectory) -> MemberRecord | None:
    """Return None if the file is missing or damaged. Other I/O errors propagate."""
    try:
        content = directory.membership_path.read_bytes()
    except FileNotFoundError:
        return None
    body = content[:-_CHECKSUM_BYTES]
    if content != _append_checksum(body):
        return None
    header, key_block, chain_blocks = body.decode().split(_PEM_BOUNDARY, 2)
    return MemberRecord(
        **json.loads(header),
        key_pem=_PEM_BOUNDARY + key_block,
        chain_pem=_PEM_BOUNDARY + chain_blocks,
    )


def write_member_file(directory: NodeDirectory, record: MemberRecord) -> None:
    body = f"{record.model_dump_json()}\n{record.key_pem}{record.chain_pem}".encode()
    write_atomically(directory.membership_path, _append_checksum(body), mode=OWNER_ONLY_MODE)


def _append_checksum(body: bytes) -> bytes:
    return body + hashlib.sha256(body).hexdigest().encode() + b"\n"
