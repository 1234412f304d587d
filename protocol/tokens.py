"""The tokens with which a node joins a fleet offline."""

import struct
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from opl.protocol.errors import InvalidInputError
from opl.protocol.identity import (
    ADVERT_KEY_BYTES,
    FleetIdentity,
    FleetParameters,
    decode_token,
    encode_token,
)

FleetMode: TypeAlias = Literal["private", "trusted"]

TOKEN_KEY_BYTES = 16
MAX_TOKEN_GENERATION = 0xFFFF

_PREFIX = "opl2-"
_LAYOUT = struct.Struct(f">32sH{TOKEN_KEY_BYTES}s64s8sQ{ADVERT_KEY_BYTES}sB")
_MODES: tuple[FleetMode | None, ...] = (None, "private", "trusted")  # by their code in a token


@dataclass(frozen=True)
class JoinToken:
    """A key that may issue node certificates until the authority revokes its generation."""

    authority_key: bytes  # public
    generation: int
    key_seed: bytes = field(repr=False)
    signature: bytes = field(repr=False)  # the authority's, of the key's certificate
    parameters: FleetParameters
    mode: FleetMode | None  # None if the fleet began with a `LegacyToken`, and has not set one

    @classmethod
    def from_token(cls, token: str) -> "JoinToken":
        content = decode_token(token, _PREFIX, _LAYOUT.size)
        authority_key, generation, key_seed, signature, tag, seed, advert_key, mode_code = (
            _LAYOUT.unpack(content)
        )
        if mode_code >= len(_MODES):
            raise InvalidInputError(f"the token has the unknown mode {mode_code}; upgrade opl")
        parameters = FleetParameters(tag.hex(), seed, advert_key)
        return cls(authority_key, generation, key_seed, signature, parameters, _MODES[mode_code])

    @property
    def token(self) -> str:
        content = _LAYOUT.pack(
            self.authority_key,
            self.generation,
            self.key_seed,
            self.signature,
            bytes.fromhex(self.parameters.tag),
            self.parameters.seed,
            self.parameters.advert_key,
            _MODES.index(self.mode),
        )
        return encode_token(content, _PREFIX)


class LegacyToken(FleetIdentity):
    """A token of version 1: the authority's secret itself, which every member then holds."""

    @property
    def parameters(self) -> FleetParameters:
        return FleetParameters(self.tag, self.seed, self.secret)


def parse_token(token: str) -> JoinToken | LegacyToken:
    is_join_token = token.strip().lower().startswith(_PREFIX)
    return JoinToken.from_token(token) if is_join_token else LegacyToken.from_token(token)
