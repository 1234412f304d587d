"""TLS certificates for a SuperLink that has no certificate from a public authority."""

import ipaddress
import re
from collections.abc import Iterable
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import NameOID

from opl.protocol.certificates import CERTIFICATE_VALID_FROM, CERTIFICATE_VALID_TO
from opl.protocol.errors import InvalidInputError
from opl.trainers.core.atomic_io import OWNER_ONLY_MODE, write_atomically

CA_CERTIFICATE_FILENAME = "ca.crt"
SUPERLINK_CERTIFICATE_FILENAME = "superlink.crt"
SUPERLINK_KEY_FILENAME = "superlink.key"

_CA_COMMON_NAME = "opl SuperLink authority"
_CA_KEY_USAGE = x509.KeyUsage(
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=False,
    encipher_only=False,
    decipher_only=False,
)
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1")  # by which the SuperLink's own processes reach it


def write_certificates(output_directory: Path, hosts: Iterable[str]) -> None:
    """Write a new authority's certificate, and a key and certificate that are valid for `hosts`.

    The authority's key is discarded, so trusting the authority means trusting this one SuperLink.
    """
    ca_path = output_directory / CA_CERTIFICATE_FILENAME
    certificate_path = output_directory / SUPERLINK_CERTIFICATE_FILENAME
    key_path = output_directory / SUPERLINK_KEY_FILENAME
    for path in (ca_path, certificate_path, key_path):
        if path.exists():
            raise InvalidInputError(f"{path} exists; choose another directory")
    host_names = x509.SubjectAlternativeName(
        [_parse_host(host) for host in dict.fromkeys((*hosts, *_LOOPBACK_HOSTS))]
    )
    ca_key = ec.generate_private_key(ec.SECP256R1())
    key = ec.generate_private_key(ec.SECP256R1())

    output_directory.mkdir(parents=True, exist_ok=True)
    key_pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    write_atomically(key_path, key_pem, mode=OWNER_ONLY_MODE)
    write_atomically(certificate_path, _issue_certificate(ca_key, "SuperLink", key, host_names))
    write_atomically(ca_path, _issue_certificate(ca_key, _CA_COMMON_NAME, ca_key, _CA_KEY_USAGE))


def _issue_certificate(
    ca_key: ec.EllipticCurvePrivateKey,
    common_name: str,
    subject_key: ec.EllipticCurvePrivateKey,
    extension: x509.ExtensionType,
) -> bytes:
    """Return a PEM certificate, which is the authority's own if `subject_key` is `ca_key`."""
    is_ca = subject_key is ca_key
    public_key = subject_key.public_key()
    ca_key_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key())
    return (
        x509.CertificateBuilder(
            issuer_name=_build_name(_CA_COMMON_NAME),
            subject_name=_build_name(common_name),
            public_key=public_key,
            serial_number=x509.random_serial_number(),
            not_valid_before=CERTIFICATE_VALID_FROM,
            not_valid_after=CERTIFICATE_VALID_TO,
        )
        .add_extension(x509.BasicConstraints(ca=is_ca, path_length=None), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), critical=False)
        .add_extension(ca_key_id, critical=False)
        .add_extension(extension, critical=is_ca)
        .sign(ca_key, hashes.SHA256())
        .public_bytes(Encoding.PEM)
    )


def _build_name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _parse_host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not (host.isascii() and re.sub(r"[._-]", "", host).isalnum()):
            raise InvalidInputError(
                f"{host!r} is not a host name or an IP address; leave out any port"
            ) from None
        return x509.DNSName(host)
