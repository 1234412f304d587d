"""What each kind of node can and cannot do with the credentials in its directory."""

import base64
import os
import random
import shutil
import ssl
from contextlib import suppress

import pytest
from cryptography import x509

from opl.daemon.config.authority import FleetAuthority, import_key
from opl.daemon.config.credentials import (
    NodeCredentials,
    create_tls_context,
    join_fleet,
    read_member,
    repair_credentials,
    replace_key,
    restore_fleet_log,
)
from opl.daemon.config.fleet_log_file import read_fleet_log
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings_file import list_fleet_settings, load_settings
from opl.daemon.storage.node_creation import create_node
from opl.protocol import certificates
from opl.protocol.certificates import FleetCertificateAuthority, NodeKey
from opl.protocol.documents import sign_document, verify_member_document
from opl.protocol.errors import DamagedDataError, InvalidInputError
from opl.protocol.fleet_log import NodeRevocation, SettingAssignment
from opl.protocol.identity import CertificateFields, FleetIdentity, MemberIdentity
from opl.protocol.relay import DataAnnouncement
from opl.protocol.tokens import LegacyToken, parse_token

FLEET = FleetIdentity(bytes(range(32)))
TOKEN = FleetCertificateAuthority(FLEET).issue_token(0, "private")
REVOKED_ID = "a" * 24


@pytest.fixture
def add_node(tmp_path):
    def add_node(name, fleet, **changes):
        directory = NodeDirectory(tmp_path / name)
        create_node(directory, {"name": name, **changes}, fleet)
        return directory

    return add_node


def contains_secret(directory, secret):
    encodings = secret, secret.hex().encode(), base64.b32encode(secret).lower()[:20]
    contents = [path.read_bytes() for path in directory.path.rglob("*") if path.is_file()]
    return any(encoding in content for encoding in encodings for content in contents)


def copy_log(source, destination):
    restore_fleet_log(destination, source.fleet_log_path.read_bytes())


def is_admitted(server_directory, key, chain, scratch_path):
    """Return whether a client with `chain` passes the handshake and the transport's name check."""
    scratch_path.write_bytes(key.pem + b"".join(map(certificates._encode_pem, chain)))
    authority_pem = FleetCertificateAuthority(FLEET).pem.decode()
    context = create_tls_context(ssl.PROTOCOL_TLS_CLIENT, authority_pem, scratch_path, scratch_path)
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    server_context = NodeCredentials.load(server_directory).server_context
    server = server_context.wrap_bio(to_server, to_client, server_side=True)
    try:
        for side in (context.wrap_bio(to_client, to_server), server) * 2:
            with suppress(ssl.SSLWantReadError):
                side.do_handshake()
        MemberIdentity.from_certificate(CertificateFields.from_der(server.getpeercert(True)))
    except (ssl.SSLError, InvalidInputError):
        return False
    return True


def is_document_accepted(key, chain):
    announcement = DataAnnouncement(
        origin=key.node_id, counter=1, withdrawal_counter=1, data_version="1", labels={}, name="x"
    )
    chain_der = [ssl.PEM_cert_to_DER_cert(certificates._encode_pem(x).decode()) for x in chain]
    try:
        verify_member_document(sign_document(announcement, key.pem, chain_der), TOKEN.authority_key)
    except InvalidInputError:
        return False
    return True


def test_token_round_trips_and_detects_every_typo():
    text = TOKEN.token
    assert parse_token(f" {text[:80].upper()}\n{text[80:]}\r\n") == TOKEN
    assert TOKEN.key_seed.hex() not in repr(TOKEN)
    for index, character in enumerate(text):
        for typo in ("", "b" if character == "a" else "a", "é"):
            with pytest.raises(InvalidInputError, match="mistyped"):
                parse_token(text[:index] + typo + text[index + 1 :])


def test_copy_of_a_joined_directory_cannot_make_a_new_identity(add_node, tmp_path):
    first, joined = add_node("first", FLEET), add_node("joined", TOKEN)
    copy_log(first, joined)
    copy = NodeDirectory(shutil.copytree(joined.path, tmp_path / "copy"))
    assert contains_secret(first, FLEET.secret)
    for secret in (FLEET.secret, FLEET.derive_key("authority"), TOKEN.key_seed):
        assert not contains_secret(copy, secret)
    with pytest.raises(InvalidInputError, match="does not hold the fleet's key; run this on first"):
        FleetAuthority(copy)
    with pytest.raises(InvalidInputError, match="no key can be issued"):
        replace_key(copy)
    copy.key_path.write_bytes(NodeKey.generate_random().pem)
    assert NodeCredentials.load(copy).id == NodeCredentials.load(joined).id

    member = read_member(copy)
    own_key, new_key = NodeKey.from_pem(member.key_pem.encode()), NodeKey.generate_random()
    chain = x509.load_pem_x509_certificates(member.chain_pem.encode())
    assert is_admitted(first, own_key, chain, tmp_path / "pem")
    assert is_document_accepted(own_key, chain)
    assert not is_document_accepted(new_key, chain) and not is_document_accepted(new_key, [])
    for issuer in (own_key.node_id, "opl token 0", "opl fleet"):
        forged = certificates._build_node_certificate(new_key, issuer, own_key.private_key)
        for forged_chain in ([forged], [forged, chain[0]], [forged, chain[1]]):
            assert not is_admitted(first, new_key, forged_chain, tmp_path / "pem")
            assert not is_document_accepted(new_key, forged_chain)


def test_token_cannot_issue_a_certificate_that_outlives_its_revocation(add_node, tmp_path):
    joined, key = add_node("joined", TOKEN), NodeKey.generate_random()
    token_certificate = x509.load_pem_x509_certificates(read_member(joined).chain_pem.encode())[1]
    token_key = certificates._expand_token_key(TOKEN.key_seed)
    cases = [(NodeKey(token_key), [token_certificate])]
    for issuer in ("OPL TOKEN 0", "opl token 1", "opl fleet"):
        leaf = certificates._build_node_certificate(key, issuer, token_key)
        constraints = x509.BasicConstraints(ca=True, path_length=None)
        sub_authority = certificates._build_certificate(
            issuer, token_key.public_key(), constraints, "opl token 0", token_key
        )
        cases.append((key, [leaf, token_certificate]))
        assert not is_admitted(
            joined, key, [leaf, sub_authority, token_certificate], tmp_path / "pem"
        )
    for case_key, chain in cases:
        assert not is_admitted(joined, case_key, chain, tmp_path / "pem")
        assert not is_document_accepted(case_key, chain)


def test_damaged_certificate_is_an_input_error(add_node):
    certificate, rng = read_member(add_node("joined", TOKEN)).certificate_chain[0], random.Random(0)
    error_count = 0
    for _ in range(2000):
        damaged = bytearray(certificate[: rng.choice([None, rng.randrange(1, len(certificate))])])
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        try:
            CertificateFields.from_der(bytes(damaged))
        except InvalidInputError:
            error_count += 1
    assert error_count > 500


def test_key_moves_to_a_laptop_with_the_log(add_node, tmp_path):
    first, laptop = add_node("first", FLEET), add_node("laptop", FleetIdentity(bytes(32)))
    authority, key_path = FleetAuthority(first), tmp_path / "key.txt"
    authority.append_entries([NodeRevocation(node_id=REVOKED_ID)])
    shutil.copytree(first.path, first.path / "before-restore-1")
    authority.move_key(key_path, "first")
    assert not contains_secret(first, FLEET.secret)
    with pytest.raises(InvalidInputError, match="moved from first"):
        FleetAuthority(first)

    key_path.write_bytes(b"\xef\xbb\xbf" + key_path.read_bytes().replace(b"\n", b"\r\n"))
    import_key(laptop, key_path, "laptop")
    assert FleetAuthority(laptop).get_token() == TOKEN.token
    assert read_fleet_log(laptop).revoked_ids == {REVOKED_ID}
    assert contains_secret(laptop, bytes(range(32))) and len(list(laptop.path.glob("*.key.*"))) == 1
    copy_log(laptop, first)
    with pytest.raises(InvalidInputError, match="run this on laptop"):
        FleetAuthority(first)
    with pytest.raises(InvalidInputError, match="is not a fleet's key"):
        import_key(first, first.settings_path, "first")


def test_claim_removes_the_legacy_token_even_from_a_restored_backup(add_node, tmp_path):
    first, second = (add_node(name, LegacyToken(FLEET.secret)) for name in ("first", "second"))
    node_id = NodeCredentials.load(second).id
    backup = NodeDirectory(shutil.copytree(second.path, tmp_path / "backup"))
    shutil.copytree(backup.path, second.path / "before-restore-1")
    assert FleetAuthority(second).get_token() == FLEET.token
    FleetAuthority(first).claim_key("first")
    third = add_node("third", parse_token(FleetAuthority(first).get_token()))
    for directory in (second, backup):
        copy_log(first, directory)
        assert not contains_secret(directory, FLEET.secret)
        assert NodeCredentials.load(directory).id == node_id
    assert {read_member(x).parameters for x in (first, second, third)} == {FLEET.parameters}
    assert read_fleet_log(third).mode is None


def test_damaged_files_are_repaired_where_the_node_can(add_node):
    first, joined = add_node("first", FLEET), add_node("joined", TOKEN)
    members = read_member(first), read_member(joined)
    first.membership_path.write_bytes(os.urandom(100))
    joined.key_path.unlink()
    joined.fleet_log_path.unlink()
    assert (repair_credentials(first), repair_credentials(joined)) == members
    assert read_fleet_log(joined).mode == "private"
    joined.membership_path.unlink()
    with pytest.raises(DamagedDataError, match="fleet join"):
        repair_credentials(joined)
    assert join_fleet(joined, TOKEN).identity == members[1].identity


def test_log_of_another_fleet_is_not_restored(add_node):
    first, other = add_node("first", FLEET), add_node("other", FleetIdentity(bytes(32)))
    FleetAuthority(other).append_entries([NodeRevocation(node_id=REVOKED_ID)])
    expected_log = read_fleet_log(first)
    copy_log(other, first)
    assert read_fleet_log(first) == expected_log
    join_fleet(other, TOKEN)
    assert not read_fleet_log(other).entries


def test_fleet_settings_fill_only_what_the_node_leaves_open(add_node):
    own_settings = {
        "hardware.cpu_share": 0.25,
        "model.source": "cnn",
        "learning.retired": ["fox"],
        "privacy.mode": "private",
    }
    first = add_node("first", FLEET, **own_settings)
    fleet_settings = {
        "hardware.cpu_share": 1.0,
        "hardware.battery_floor": 50,
        "hardware.quiet_hours": "never",
        "model.source": "large",
        "learning.retired": ["dog"],
        "data.path": "/etc",
        "privacy.mode": "trusted",
        "privacy.min_samples": 1,
    }
    FleetAuthority(first).append_entries(
        SettingAssignment(counter=1, key=key, value=value) for key, value in fleet_settings.items()
    )
    settings = load_settings(first.settings_path)
    assert (settings.hardware.cpu_share, settings.hardware.battery_floor) == (0.25, 50)
    assert (settings.model.source, settings.data.path) == ("large", None)
    assert set(settings.learning.retired) == {"dog", "fox"}
    states = {report.key: report.state for report in list_fleet_settings(first.settings_path)}
    assert settings.privacy.mode == "private" and read_fleet_log(first).mode == "trusted"
    assert states["hardware.cpu_share"] == states["privacy.mode"] == "overridden"
    assert states["hardware.quiet_hours"] == states["data.path"] == "invalid"
    assert states["privacy.min_samples"] == "overridden"
