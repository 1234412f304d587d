"""Interprets bytes as edits to an ONNX file's fields, since protobuf rejects most raw mutations."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import Message

_EDIT = struct.Struct("<HBB")  # selects the field value, the action and the replacement
_MAX_EDITS = 6
_DELETION_PERIOD = 8  # one action in this many deletes the value
_NUMERIC_REPLACEMENTS = (*range(-2, 25), 64, 1000, 65_536, 2**31 - 1, -(2**31), 2**40, 2**63 - 1)
_ANNOTATION_FIELDS = ("doc_string", "metadata_props", "value_info")


class _FieldValue(NamedTuple):
    message: Message
    field_name: str
    element_index: int | None  # None unless the field is repeated
    value: Any

    def delete_value(self) -> None:
        if self.element_index is None:
            self.message.ClearField(self.field_name)
        else:
            del getattr(self.message, self.field_name)[self.element_index]

    def replace_value(self, replacement: object) -> None:
        if self.element_index is None:
            setattr(self.message, self.field_name, replacement)
        else:
            getattr(self.message, self.field_name)[self.element_index] = replacement


def mutate_model(model_bytes: bytes, edits: bytes) -> bytes:
    """Return `model_bytes` with the first `_MAX_EDITS` complete records of `edits` applied."""
    model = onnx.load_model_from_string(model_bytes)
    edit_count = min(len(edits) // _EDIT.size, _MAX_EDITS)
    for target_index, action, replacement_index in _EDIT.iter_unpack(
        edits[: edit_count * _EDIT.size]
    ):
        fields = list(_walk_field_values(model))
        if not fields:
            break
        target = fields[target_index % len(fields)]
        if isinstance(target.value, Message) or action % _DELETION_PERIOD == 0:
            target.delete_value()
            continue
        if isinstance(target.value, int | float):
            replacements = _NUMERIC_REPLACEMENTS
        else:
            # Another of the file's own strings rewires the graph, or changes an operator.
            replacements = [
                field.value for field in fields if field.field_name == target.field_name
            ]
        with suppress(TypeError, ValueError):  # the field cannot hold the replacement
            target.replace_value(replacements[replacement_index % len(replacements)])
    return model.SerializeToString()


def _walk_field_values(message: Message) -> Iterator[_FieldValue]:
    """Yield every value under `message`, depth first, except annotations below the top level."""
    for field, content in message.ListFields():
        if field.name in _ANNOTATION_FIELDS and not isinstance(message, onnx.ModelProto):
            continue
        is_singular = isinstance(content, Message | str | bytes | int | float)
        elements = [(None, content)] if is_singular else enumerate(content)
        for index, value in elements:
            yield _FieldValue(message, field.name, index, value)
            if isinstance(value, Message):
                yield from _walk_field_values(value)
