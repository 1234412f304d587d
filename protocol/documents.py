"""Documents that a node signs for others to pass on, and the proof that it is a member."""

import base64
from collections.abc import Sequence

from pydantic import ValidationError

from opl.protocol.base_models import FrozenModel
from opl.protocol.errors import InvalidInputError, format_validation_error
from opl.protocol.identity import (
    AUTHORITY_NAME,
    TOKEN_ISSUER_PREFIX,
    CertificateFields,
    MemberIdentity,
    compute_node_id,
    is_valid_signature,
)
from opl.protocol.messages import NodeId, SignedDocument

# Keeps a document's signature distinct from any that the same key makes in a TLS handshake.
SIGNATURE_PREFIX = b"opl1 document "


class _DocumentHeader(FrozenModel):
    origin: NodeId


def sign_document(
    content: FrozenModel, key_pem: bytes, certificate_chain: Sequence[bytes] = ()
) -> SignedDocument:
    """Sign `content`, whose `origin` is the ID of `key_pem`. The chain is in DER."""
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    key = load_pem_private_key(key_pem, None)
    assert isinstance(key, Ed25519PrivateKey)
    text = content.model_dump_json()
    return SignedDocument(
        content=text,
        key=key.public_key().public_bytes_raw().hex(),
        signature=key.sign(SIGNATURE_PREFIX + text.encode()).hex(),
        certificates=encode_certificates(certificate_chain),
    )


def encode_certificates(certificate_chain: Sequence[bytes]) -> tuple[str, ...]:
    return tuple(base64.b64encode(certificate).decode() for certificate in certificate_chain)


def verify_document(document: SignedDocument) -> None:
    """Raise `InvalidInputError` unless `document` was signed by the origin that it names."""
    try:
        origin = _DocumentHeader.model_validate_json(document.content).origin
    except ValidationError as error:
        raise InvalidInputError(f"bad document: {format_validation_error(error)}") from None
    key = bytes.fromhex(document.key)
    if (signer := compute_node_id(key)) != origin:
        raise InvalidInputError(f"a document of node {origin} is signed by node {signer}")
    message = SIGNATURE_PREFIX + document.content.encode()
    if not is_valid_signature(key, bytes.fromhex(document.signature), message):
        raise InvalidInputError(f"a document of node {origin} has an invalid signature")


def verify_member_document(document: SignedDocument, authority_key: bytes) -> MemberIdentity:
    """Verify `document` and that `authority_key` certifies its origin, and return the origin."""
    verify_document(document)
    signer = get_signer(document)
    chain = _parse_chain(document)
    is_certified = len(chain) == (1 if signer.token_generation is None else 2)
    issuer_name, issuer_key = AUTHORITY_NAME, authority_key
    for certificate in reversed(chain):
        is_certified &= certificate.issuer == issuer_name and is_valid_signature(
            issuer_key, certificate.signature, certificate.signed_part
        )
        # A node's certificate cannot issue another, since only a token's has such a subject.
        is_certified &= certificate is chain[0] or certificate.subject.startswith(
            TOKEN_ISSUER_PREFIX
        )
        issuer_name, issuer_key = certificate.subject, certificate.public_key
    if not is_certified or issuer_key.hex() != document.key:
        raise InvalidInputError(
            f"a document of node {compute_node_id(bytes.fromhex(document.key))} "
            "has no certificate from this fleet"
        )
    return signer


def get_signer(document: SignedDocument) -> MemberIdentity:
    """Return what `document` states of its signer, without verifying it."""
    if chain := _parse_chain(document):
        return MemberIdentity.from_certificate(chain[0])
    return MemberIdentity(compute_node_id(bytes.fromhex(document.key)), None)


def _parse_chain(document: SignedDocument) -> list[CertificateFields]:
    try:
        chain = [base64.b64decode(text, validate=True) for text in document.certificates]
    except ValueError as error:
        raise InvalidInputError(f"a document's certificate is not base64: {error}") from None
    return [CertificateFields.from_der(certificate) for certificate in chain]
