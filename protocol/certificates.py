"""Node keys, and the X.509 certificates that a fleet's authority or its token issues."""

import hashlib
from dataclasses import dataclass
from datetime import datetime, timezone

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.x509.oid import NameOID

from opl.protocol.errors import InvalidInputError
from opl.protocol.fleet_log import LOG_SIGNATURE_PREFIX, MAX_ENTRY_LENGTH, LogEntry, SignedLogEntry
from opl.protocol.identity import (
    AUTHORITY_NAME,
    TOKEN_ISSUER_PREFIX,
    FleetIdentity,
    compute_node_id,
    is_valid_signature,
)
from opl.protocol.tokens import TOKEN_KEY_BYTES, FleetMode, JoinToken

# A board's clock may be wrong by years, so certificates are valid at every date.
CERTIFICATE_VALID_FROM = datetime(1970, 1, 1, tzinfo=timezone.utc)
CERTIFICATE_VALID_TO = datetime(9999, 12, 31, 23, 59, 59, tzinfo=timezone.utc)


@dataclass(frozen=True)
class NodeKey:
    """A node's private key, which determines its ID."""

    private_key: Ed25519PrivateKey

    @classmethod
    def generate_random(cls) -> "NodeKey":
        return cls(Ed25519PrivateKey.generate())

    @classmethod
    def from_pem(cls, pem: bytes) -> "NodeKey":
        try:
            private_key = serialization.load_pem_private_key(pem, None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            private_key = None
        if not isinstance(private_key, Ed25519PrivateKey):
            raise InvalidInputError(
                f"the node key of {len(pem)} bytes is not an Ed25519 private key in PEM format"
            )
        return cls(private_key)

    @property
    def pem(self) -> bytes:
        return self.private_key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )

    @property
    def node_id(self) -> str:
        return compute_node_id(self.private_key.public_key().public_bytes_raw())


class FleetCertificateAuthority:
    """The root of a fleet's certificates, which also signs its tokens and its log."""

    def __init__(self, fleet: FleetIdentity) -> None:
        self._fleet = fleet
        self._private_key = Ed25519PrivateKey.from_private_bytes(fleet.derive_key("authority"))

    @property
    def public_key(self) -> bytes:
        return self._private_key.public_key().public_bytes_raw()

    @property
    def pem(self) -> bytes:
        """The authority's self-signed certificate."""
        return _encode_pem(
            _build_root_certificate(self._private_key.public_key(), self._private_key)
        )

    def issue_certificate(self, key: NodeKey) -> bytes:
        """Return a certificate for `key`, as PEM."""
        return _encode_pem(_build_node_certificate(key, AUTHORITY_NAME, self._private_key))

    def issue_token(self, generation: int, mode: FleetMode | None) -> JoinToken:
        """Return the token of `generation`, which is the same at every call."""
        key_seed = self._fleet.derive_key(f"token {generation}")[:TOKEN_KEY_BYTES]
        certificate = _build_token_certificate(
            generation, _expand_token_key(key_seed), self._private_key
        )
        return JoinToken(
            self.public_key,
            generation,
            key_seed,
            certificate.signature,
            self._fleet.parameters,
            mode,
        )

    def sign_entry(self, entry: LogEntry) -> SignedLogEntry:
        content = entry.model_dump_json()
        if len(content) > MAX_ENTRY_LENGTH:
            raise InvalidInputError(
                f"a log entry is limited to {MAX_ENTRY_LENGTH} characters, got {len(content)}"
            )
        signature = self._private_key.sign(LOG_SIGNATURE_PREFIX + content.encode())
        return SignedLogEntry(content=content, signature=signature.hex())


def issue_with_token(token: JoinToken, key: NodeKey) -> tuple[bytes, bytes]:
    """Return the certificate chain of `key`, and the authority's certificate, as PEM.

    To stay short, a token holds no certificate. Its own is rebuilt here, and gets the authority's
    signature from the token. A trust anchor's signature is never verified, so any key can make it.
    """
    token_key = _expand_token_key(token.key_seed)
    unsigned = _build_token_certificate(token.generation, token_key, token_key)
    if not is_valid_signature(token.authority_key, token.signature, unsigned.tbs_certificate_bytes):
        raise InvalidInputError(
            f"the token of generation {token.generation} is not signed by its fleet's authority"
        )
    signed_der = unsigned.public_bytes(serialization.Encoding.DER).replace(
        unsigned.signature, token.signature
    )
    node_certificate = _build_node_certificate(
        key, f"{TOKEN_ISSUER_PREFIX}{token.generation}", token_key
    )
    chain = _encode_pem(node_certificate) + _encode_pem(x509.load_der_x509_certificate(signed_der))
    authority_key = Ed25519PublicKey.from_public_bytes(token.authority_key)
    return chain, _encode_pem(_build_root_certificate(authority_key, token_key))


def _expand_token_key(key_seed: bytes) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(hashlib.sha256(key_seed).digest())


def _build_root_certificate(
    public_key: Ed25519PublicKey, signing_key: Ed25519PrivateKey
) -> x509.Certificate:
    constraints = x509.BasicConstraints(ca=True, path_length=None)
    return _build_certificate(AUTHORITY_NAME, public_key, constraints, AUTHORITY_NAME, signing_key)


def _build_token_certificate(
    generation: int, token_key: Ed25519PrivateKey, signing_key: Ed25519PrivateKey
) -> x509.Certificate:
    """With a path length of 0, each certificate from the token names the token as its issuer."""
    return _build_certificate(
        f"{TOKEN_ISSUER_PREFIX}{generation}",
        token_key.public_key(),
        x509.BasicConstraints(ca=True, path_length=0),
        AUTHORITY_NAME,
        signing_key,
    )


def _build_node_certificate(
    key: NodeKey, issuer: str, signing_key: Ed25519PrivateKey
) -> x509.Certificate:
    constraints = x509.BasicConstraints(ca=False, path_length=None)
    return _build_certificate(
        key.node_id, key.private_key.public_key(), constraints, issuer, signing_key
    )


def _build_certificate(
    subject: str,
    public_key: Ed25519PublicKey,
    constraints: x509.BasicConstraints,
    issuer: str,
    signing_key: Ed25519PrivateKey,
) -> x509.Certificate:
    return (
        x509.CertificateBuilder(
            issuer_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, issuer)]),
            subject_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)]),
            public_key=public_key,
            serial_number=1,
            not_valid_before=CERTIFICATE_VALID_FROM,
            not_valid_after=CERTIFICATE_VALID_TO,
        )
        .add_extension(constraints, critical=True)
        .sign(signing_key, None)
    )


def _encode_pem(certificate: x509.Certificate) -> bytes:
    return certificate.public_bytes(serialization.Encoding.PEM)
