"""Validation of the URL and the certificate authority of a server outside the fleet."""

import ssl
from pathlib import Path

from yarl import URL

from opl.protocol.errors import InvalidInputError

_MAX_URL_LENGTH = 4096


def parse_server_url(url: str, schemes: tuple[str, ...]) -> URL:
    """Return `url`, which needs one of `schemes` and a host. An error never quotes `url`."""
    url = url.strip()
    prefixes = tuple(f"{scheme}://" for scheme in schemes)
    if not url.lower().startswith(prefixes):
        raise InvalidInputError(f"the URL must start with {' or '.join(prefixes)}")
    if len(url) > _MAX_URL_LENGTH or not url.isprintable():
        raise InvalidInputError(f"the URL must be at most {_MAX_URL_LENGTH} printable characters")
    try:
        parsed_url = URL(url)
        if parsed_url.host and " " not in parsed_url.host and parsed_url.explicit_port != 0:
            parsed_url.host.encode("idna")  # as the resolver will
            return parsed_url
    except (ValueError, IndexError):  # yarl raises the latter for "[]@"
        pass
    raise InvalidInputError(
        "the URL has no valid host and port; in a password, write / ? # as %2F %3F %23"
    )


def create_client_context(certificate_path: Path | None) -> ssl.SSLContext:
    """Return a TLS context that trusts the PEM file `certificate_path`, or else the public CAs."""
    try:
        return ssl.create_default_context(cafile=certificate_path)
    except OSError as error:
        cause = "not a PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise InvalidInputError(f"cannot use {certificate_path}: {cause}") from None
