"""Typed keys for the small values that a node keeps across restarts."""

from functools import cached_property
from typing import Generic, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from opl.protocol.errors import StorageError, format_validation_error

_ValueT = TypeVar("_ValueT")


class StateKey(Generic[_ValueT]):
    """The name, type and default of one stored value, declared by the module that owns it.

    A `str` is stored as it is, and any other type as JSON. `name` and the type's fields are a
    stored format, so a change to either needs a database migration. Values must not be mutated,
    because `default` is shared.
    """

    def __init__(self, name: str, value_type: type[_ValueT], default: _ValueT) -> None:
        self.name = name
        self.default = default
        self._value_type = value_type

    def encode_value(self, value: _ValueT) -> str:
        return value if isinstance(value, str) else self._adapter.dump_json(value).decode()

    def decode_value(self, text: str | None) -> _ValueT:
        """Return the value stored as `text`, or the default if nothing is stored.

        An unknown field is an error, so that a renamed field is never reset silently.
        """
        if text is None:
            return self.default
        if self._value_type is str:
            return cast(_ValueT, text)
        try:
            return self._adapter.validate_json(text, extra="forbid")
        except ValidationError as error:
            raise StorageError(
                f"stored state {self.name!r} has a format that this release of opl cannot read "
                f"({format_validation_error(error)}); upgrade opl"
            ) from None

    @cached_property
    def _adapter(self) -> TypeAdapter[_ValueT]:
        return TypeAdapter(self._value_type)
