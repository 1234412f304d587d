"""The dashboard's password, which is stored only as a salted scrypt hash."""

import hashlib
import hmac
import re
import secrets
import unicodedata

LOGIN_CODE_SECONDS = 600  # for which a login code, which has the form of a password, is valid

_HASH_PATTERN = re.compile("scrypt:[0-9a-f]{32}:[0-9a-f]{64}")
_PASSWORD_ALPHABET = "abcdefghjkmnpqrstuvwxyz23456789"  # without easily confused characters


def generate_password() -> str:
    """Return a password with 79 bits of entropy that is easy to type on a phone."""
    groups = ("".join(secrets.choice(_PASSWORD_ALPHABET) for _ in range(4)) for _ in range(4))
    return "-".join(groups)


def hash_password(password: str, salt: bytes | None = None) -> str:
    """Return "scrypt:SALT:KEY" in hexadecimal. `salt` is random by default."""
    salt = salt or secrets.token_bytes(16)
    encoded_password = unicodedata.normalize("NFC", password).encode()
    # This needs only 16 MiB, to fit a small board. p=5 compensates with more CPU time.
    key = hashlib.scrypt(encoded_password, salt=salt, n=2**14, r=8, p=5, dklen=32)
    return f"scrypt:{salt.hex()}:{key.hex()}"


def verify_password(password: str, password_hash: str) -> bool:
    salt = bytes.fromhex(password_hash.split(":")[1])
    return hmac.compare_digest(hash_password(password, salt), password_hash)


def validate_password_hash(text: str) -> str:
    """Return `text` if it is empty or a result of `hash_password`, or raise ValueError."""
    if text and not _HASH_PATTERN.fullmatch(text):
        # The value may be a plaintext password, so the message does not quote it.
        raise ValueError(
            f"the value of {len(text)} characters is not a hash; "
            "set the password with `opl-cli dashboard share`"
        )
    return text
