"""The key that identifies a node to a SuperLink: a one-way derivation from the node's own key."""

import hmac
from typing import TYPE_CHECKING

from opl.daemon.config.node_directory import NodeDirectory

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey


def derive_supernode_secret(node_directory: NodeDirectory) -> str:
    """Return a secret that the SuperNode process may hold, as it does not reveal the node's key."""
    return hmac.digest(node_directory.key_path.read_bytes(), b"flower supernode", "sha256").hex()


def derive_supernode_key(secret: str) -> "EllipticCurvePrivateKey":
    from cryptography.hazmat.primitives.asymmetric import ec

    # Each request is signed, and OpenSSL is many times as fast on P-256 as on P-384. The shift
    # keeps the scalar below the order of the curve.
    return ec.derive_private_key(int(secret, 16) >> 1, ec.SECP256R1())
