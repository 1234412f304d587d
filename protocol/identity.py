"""A fleet's secret, the parameters that its members share, and a node's ID and certificate."""

import base64
import hashlib
import hmac
import re
import secrets
from dataclasses import dataclass, field
from typing import NamedTuple

from typing_extensions import Self

from opl.protocol.errors import InvalidInputError

AUTHORITY_NAME = "opl fleet"
TOKEN_ISSUER_PREFIX = "opl token "  # followed by the token's generation
ADVERT_KEY_BYTES = 16

_SECRET_PREFIX = "opl1-"
_SECRET_BYTES = 32
_CHECKSUM_BYTES = 3  # detects a mistyped token, which would otherwise start a separate fleet
_NODE_ID_BYTES = 15
_ISSUER_PATTERN = re.compile(f"{AUTHORITY_NAME}|{TOKEN_ISSUER_PREFIX}(0|[1-9][0-9]{{0,4}})")

_DER_LONG_LENGTH_FLAG = 0x80
_DER_VERSION_TAG = 0xA0  # of a certificate's first field, which is optional
# The algorithm identifier, and the header of a 32-byte key.
_DER_ED25519_KEY_PREFIX = bytes.fromhex("300506032b6570032100")


@dataclass(frozen=True)
class FleetParameters:
    """What every member knows of its fleet. No certificate can be issued with it."""

    tag: str  # the fleet's public name in adverts
    seed: int  # of built-in models, so that all members start with the same weights
    advert_key: bytes = field(repr=False)

    def derive_key(self, purpose: str) -> bytes:
        """Return 32 bytes that are specific to `purpose`, and known only to members."""
        return _derive_key(self.advert_key, purpose)


@dataclass(frozen=True)
class FleetIdentity:
    """The secret of a fleet's authority, and the values derived from it."""

    secret: bytes = field(repr=False)

    @classmethod
    def generate_random(cls) -> Self:
        return cls(secrets.token_bytes(_SECRET_BYTES))

    @classmethod
    def from_token(cls, token: str) -> Self:
        return cls(decode_token(token, _SECRET_PREFIX, _SECRET_BYTES))

    @property
    def token(self) -> str:
        """The secret as text, which in version 1 is also the token with which nodes join."""
        return encode_token(self.secret, _SECRET_PREFIX)

    @property
    def tag(self) -> str:
        return self.derive_key("tag")[:8].hex()

    @property
    def seed(self) -> int:
        return int.from_bytes(self.derive_key("seed")[:8], "big")

    @property
    def parameters(self) -> FleetParameters:
        return FleetParameters(self.tag, self.seed, self.derive_key("adverts")[:ADVERT_KEY_BYTES])

    def derive_key(self, purpose: str) -> bytes:
        """Return 32 secret bytes that are specific to this fleet and `purpose`."""
        return _derive_key(self.secret, purpose)


def encode_token(content: bytes, prefix: str) -> str:
    """Return `content` and a checksum, as text that users copy between nodes."""
    return prefix + _encode_base32(content + hashlib.sha256(content).digest()[:_CHECKSUM_BYTES])


def decode_token(token: str, prefix: str, content_bytes: int) -> bytes:
    """Reverse `encode_token`, ignoring case and whitespace."""
    token = "".join(token.split()).lower()
    try:
        content = base64.b32decode(token.removeprefix(prefix), casefold=True)[:content_bytes]
    except ValueError:
        content = b""
    if len(content) != content_bytes or encode_token(content, prefix) != token:
        # The token is a secret, so the message does not quote it.
        raise InvalidInputError(
            f"the fleet token is mistyped or truncated: its {len(token)} characters do not "
            "match its checksum; `opl-cli token` prints the token"
        )
    return content


def compute_node_id(public_key: bytes) -> str:
    return _encode_base32(hashlib.sha256(public_key).digest()[:_NODE_ID_BYTES])


class CertificateFields(NamedTuple):
    """The parts of an X.509 certificate that identify its subject and its issuer."""

    issuer: str
    subject: str
    public_key: bytes
    signed_part: bytes
    signature: bytes

    @classmethod
    def from_der(cls, certificate_der: bytes) -> "CertificateFields":
        """Parse a certificate. This keeps `cryptography.x509`, of 10 MB, out of the daemon."""
        try:
            body = _split_der_elements(certificate_der)[0]
            signed_content, _algorithm, signature_bits = _split_der_elements(body)
            fields = _split_der_elements(signed_content)
            if signed_content[0] == _DER_VERSION_TAG:
                del fields[0]
            _serial, _algorithm, issuer, _validity, subject, key_info = fields[:6]
            names = _parse_common_name(issuer), _parse_common_name(subject)
        except (IndexError, ValueError):
            raise InvalidInputError(
                f"the certificate of {len(certificate_der)} bytes is not valid DER"
            ) from None
        if not key_info.startswith(_DER_ED25519_KEY_PREFIX):
            raise InvalidInputError(
                f"the peer's key is not Ed25519: its DER encoding starts with {key_info[:16].hex()}"
            )
        signed_part = body[: body.index(signed_content) + len(signed_content)]
        public_key = key_info.removeprefix(_DER_ED25519_KEY_PREFIX)
        return cls(*names, public_key, signed_part, signature_bits[1:])


class MemberIdentity(NamedTuple):
    """What a node's certificate states. Its chain must have been verified."""

    node_id: str
    token_generation: int | None  # of the token that issued it; None for the authority itself

    @classmethod
    def from_certificate(cls, certificate: CertificateFields) -> "MemberIdentity":
        """Accept only the exact names, so that no issuer's certificate passes for a node's."""
        node_id = compute_node_id(certificate.public_key)
        match = _ISSUER_PATTERN.fullmatch(certificate.issuer)
        if match is None or certificate.subject != node_id:
            raise InvalidInputError(
                f"the certificate of {certificate.subject!r:.40} from {certificate.issuer!r:.40} "
                f"is not a member's certificate for node {node_id}"
            )
        return cls(node_id, None if match[1] is None else int(match[1]))


def extract_node_id(certificate_der: bytes) -> str:
    """Return the node ID of the certificate's public key. The subject is not trusted."""
    return compute_node_id(CertificateFields.from_der(certificate_der).public_key)


def is_valid_signature(public_key: bytes, signature: bytes, message: bytes) -> bool:
    # Deferred, so that a node without peers does not load the library.
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    try:
        Ed25519PublicKey.from_public_bytes(public_key).verify(signature, message)
    except (InvalidSignature, ValueError):
        return False
    return True


def _derive_key(secret: bytes, purpose: str) -> bytes:
    return hmac.digest(secret, f"opl1 {purpose}".encode(), "sha256")


def _parse_common_name(name: bytes) -> str:
    """Return the value of the only attribute of an X.509 name."""
    (attribute_set,) = _split_der_elements(name)
    (attribute,) = _split_der_elements(attribute_set)
    _type, value = _split_der_elements(attribute)
    return value.decode()


def _split_der_elements(content: bytes) -> list[bytes]:
    """Return the value of each consecutive DER element in `content`, without tag and length."""
    values = []
    offset = 0
    while offset < len(content):
        length = content[offset + 1]
        offset += 2
        if length > _DER_LONG_LENGTH_FLAG:
            length_bytes = length - _DER_LONG_LENGTH_FLAG
            length = int.from_bytes(content[offset : offset + length_bytes], "big")
            offset += length_bytes
        values.append(content[offset : offset + length])
        offset += length
    return values


def _encode_base32(content: bytes) -> str:
    return base64.b32encode(content).decode().lower()
