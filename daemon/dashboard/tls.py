"""TLS for a shared dashboard: its self-signed certificate, and TLS and HTTP on one port."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from opl.daemon.config.node_directory import NodeDirectory
from opl.protocol.certificates import CERTIFICATE_VALID_FROM, CERTIFICATE_VALID_TO
from opl.trainers.core.atomic_io import OWNER_ONLY_MODE, write_atomically

_TLS_HANDSHAKE_BYTE = b"\x16"
_MAX_PENDING_CONNECTIONS = 32


def load_tls_context(directory: NodeDirectory) -> ssl.SSLContext:
    """Blocks, to read the certificate and its key, or to create them if there is no certificate."""
    if not directory.dashboard_certificate_path.exists():
        _create_certificate(directory)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # With a password, an encrypted key fails instead of prompting on the daemon's terminal.
    context.load_cert_chain(
        directory.dashboard_certificate_path, directory.dashboard_key_path, password=""
    )
    return context


def _create_certificate(directory: NodeDirectory) -> None:
    key = ec.generate_private_key(ec.SECP256R1())  # browsers reject the node's Ed25519 key
    host_name = socket.gethostname().partition(".")[0]
    host_names = [host_name, f"{host_name}.local"] if host_name and host_name.isascii() else []
    alternative_names = [
        *map(x509.DNSName, dict.fromkeys(["localhost", *host_names])),
        *(x509.IPAddress(ip_address(address)) for address in ("127.0.0.1", "::1")),
    ]
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "opl dashboard")])
    certificate = (
        x509.CertificateBuilder(
            issuer_name=name,
            subject_name=name,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=CERTIFICATE_VALID_FROM,
            not_valid_after=CERTIFICATE_VALID_TO,
        )
        .add_extension(x509.SubjectAlternativeName(alternative_names), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    key_pem = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    write_atomically(directory.dashboard_key_path, key_pem, mode=OWNER_ONLY_MODE)
    write_atomically(directory.dashboard_certificate_path, certificate.public_bytes(pem))


class TlsDetector(asyncio.Protocol):
    """Serves each connection with `create_protocol`, through TLS if its first byte is TLS.

    One instance is the protocol of all of a server's connections, until their first byte.
    """

    def __init__(
        self, context: ssl.SSLContext, create_protocol: Callable[[], asyncio.Protocol]
    ) -> None:
        self._context = context
        self._create_protocol = create_protocol
        self._pending_tasks: list[asyncio.Task[None]] = []  # oldest first

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        # A transport cannot peek, so a duplicate of its socket takes over the connection.
        with suppress(OSError):  # no file descriptor is free
            connection = transport.get_extra_info("socket").dup()
            task = asyncio.create_task(self._start_protocol(connection))
            task.add_done_callback(lambda _: connection.close())
            task.add_done_callback(self._pending_tasks.remove)
            self._pending_tasks.append(task)
        transport.close()
        for task in self._pending_tasks[:-_MAX_PENDING_CONNECTIONS]:
            task.cancel()

    def close(self) -> None:
        for task in self._pending_tasks:
            task.cancel()

    async def _start_protocol(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        is_readable = asyncio.Event()
        loop.add_reader(connection, is_readable.set)
        try:
            await is_readable.wait()
        finally:
            loop.remove_reader(connection)
        with suppress(OSError):  # a browser aborts the handshake until the user trusts it
            is_tls = connection.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE_BYTE
            await loop.connect_accepted_socket(
                self._create_protocol, connection.dup(), ssl=self._context if is_tls else None
            )
