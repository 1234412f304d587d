"""Fleet tokens, node keys and certificates."""

import pytest
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed448 import Ed448PrivateKey

from opl.protocol.certificates import FleetCertificateAuthority, NodeKey
from opl.protocol.errors import InvalidInputError
from opl.protocol.identity import FleetIdentity, extract_node_id

FLEET = FleetIdentity(bytes(range(32)))
OTHER_FLEET = FleetIdentity(bytes(32))


def test_token_parsing_ignores_case_and_whitespace():
    assert FleetIdentity.from_token(f"  {FLEET.token.upper()}\r\n") == FLEET


def test_every_single_character_typo_is_detected():
    token = FLEET.token
    for index, character in enumerate(token):
        for typo in ("", character * 2, "b" if character == "a" else "a", "é"):
            with pytest.raises(InvalidInputError, match="mistyped"):
                FleetIdentity.from_token(token[:index] + typo + token[index + 1 :])


def test_repr_hides_the_secret():
    assert repr(FLEET) == "FleetIdentity()"


def test_members_derive_the_same_authority_independently():
    member = FleetIdentity.from_token(FLEET.token)
    assert FleetCertificateAuthority(member).pem == FleetCertificateAuthority(FLEET).pem
    assert member.tag == FLEET.tag != OTHER_FLEET.tag
    assert member.seed == FLEET.seed != OTHER_FLEET.seed


def test_certificate_proves_fleet_and_node_id_at_any_date():
    key = NodeKey.generate_random()
    certificate = x509.load_pem_x509_certificate(
        FleetCertificateAuthority(FLEET).issue_certificate(key)
    )
    certificate.verify_directly_issued_by(
        x509.load_pem_x509_certificate(FleetCertificateAuthority(FLEET).pem)
    )
    with pytest.raises(InvalidSignature):
        certificate.verify_directly_issued_by(
            x509.load_pem_x509_certificate(FleetCertificateAuthority(OTHER_FLEET).pem)
        )
    assert extract_node_id(certificate.public_bytes(serialization.Encoding.DER)) == key.node_id
    years = certificate.not_valid_before_utc.year, certificate.not_valid_after_utc.year
    assert years == (1970, 9999)
    assert not certificate.extensions.get_extension_for_class(x509.BasicConstraints).value.ca


def test_node_id_survives_pem_round_trip():
    key = NodeKey.generate_random()
    assert NodeKey.from_pem(key.pem).node_id == key.node_id != NodeKey.generate_random().node_id


def test_damaged_and_non_ed25519_keys_are_rejected():
    for pem in (b"", NodeKey.generate_random().pem[:60], NodeKey(Ed448PrivateKey.generate()).pem):
        with pytest.raises(InvalidInputError, match="not an Ed25519"):
            NodeKey.from_pem(pem)
