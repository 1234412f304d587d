"""Parsing and validation of users' TOML files, with errors that name the key and the value."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args

import tomlkit
from pydantic import BaseModel, ValidationError
from tomlkit.exceptions import ParseError, TOMLKitError

from opl.protocol.errors import InvalidInputError

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

_ModelT = TypeVar("_ModelT", bound=BaseModel)

# Replacements for pydantic's wording, by the prefix of its error type.
_EXPECTATIONS_BY_ERROR_PREFIX = {
    "tuple_type": 'a list, such as ["a", "b"]',
    "int_": "an integer",
    "float_": "a number",
    "finite_number": "a number",
    "bool_": "true or false",
    "string_type": "a quoted string",
    "string_unicode": "UTF-8 text",
    "string_pattern": "an ID as `opl-cli peers --json` shows it",
    "path_type": "a path in quotes",
    "model_type": "a table of settings",
    "dict_type": "a table of settings",
}


def read_document(path: Path) -> tomlkit.TOMLDocument:
    """Parse the TOML file at `path`, which may start with a byte order mark."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    return parse_document(text, str(path))


def parse_document(text: str, source_name: str) -> tomlkit.TOMLDocument:
    """Parse the TOML in `text`. Error messages start with `source_name`."""
    try:
        document = tomlkit.parse(text)
        document.unwrap()  # parsing alone may miss a table that is defined twice
    except ParseError as error:
        line = "".join(text.splitlines()[error.line - 1 : error.line])
        raise InvalidInputError(
            f"{source_name} is not valid TOML: {error}, in {line[:80]!r}"
        ) from None
    except (TOMLKitError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"{source_name} is not valid TOML: {error}") from None
    return document


def validate_table(model_type: type[_ModelT], values: dict[str, Any], source_name: str) -> _ModelT:
    """Return `values` as a `model_type`. Error messages start with `source_name`."""
    try:
        table = model_type.model_validate(values)
    except ValidationError as error:
        raise InvalidInputError(f"{source_name}: {_describe_error(model_type, error)}") from None
    for key in _find_coerced_booleans(values, table):
        raise InvalidInputError(f"{source_name}: {key} should be a number, not true or false")
    return table


def get_field_annotations(model_type: type[BaseModel]) -> dict[str, Any]:
    """Return the type of each setting in `model_type` and its nested tables, by dotted key."""
    annotations: dict[str, Any] = {}
    for name, field in model_type.model_fields.items():
        # A table may be optional, or an element of a list.
        inner_type = next(iter(get_args(field.annotation)), field.annotation)
        if isinstance(inner_type, type) and BaseModel in inner_type.__mro__:
            for key, annotation in get_field_annotations(inner_type).items():
                annotations[f"{name}.{key}"] = annotation
        else:
            annotations[name] = field.annotation
    return annotations


def _describe_error(model_type: type[BaseModel], error: ValidationError) -> str:
    """Describe one failure. An unknown key takes priority, as a typo may cause the others."""
    known_keys = list(get_field_annotations(model_type))
    failures = error.errors()
    for failure in failures:
        if failure["type"] == "extra_forbidden":
            return _describe_unknown_key(failure, known_keys)
    return _describe_invalid_value(failures[0], known_keys)


def _describe_unknown_key(failure: "ErrorDetails", known_keys: list[str]) -> str:
    import difflib

    key = _get_dotted_key(failure)
    value = failure["input"]
    if isinstance(value, dict) and value:
        key += f".{next(iter(value))}"
    if key in known_keys:
        return f"write {key} without quotes around it"
    # A setting of the same name in another table is the most likely intent.
    name = key.lower().split(".")[-1]
    candidates = [candidate for candidate in known_keys if candidate.split(".")[-1] == name]
    (nearest_key,) = difflib.get_close_matches(key.lower(), candidates or known_keys, n=1, cutoff=0)
    return f"there is no setting {key}; the nearest is {nearest_key}"


def _describe_invalid_value(failure: "ErrorDetails", known_keys: list[str]) -> str:
    # For a union, pydantic appends the member type that it tried to the location.
    location = _get_dotted_key(failure)
    key = next((prefix for prefix in known_keys if location.startswith(f"{prefix}.")), location)
    if failure["type"] == "missing":
        return f"{key} is missing"
    if failure["type"].endswith("too_short"):
        return f"{key} should not be empty"
    if expectation := _get_expectation(failure):
        return f"{key} should be {expectation}, not {_format_value(failure['input'])}"
    reason = failure["msg"].removeprefix("Value error, ")
    return f"{key}: {reason}" if key else reason


def _get_expectation(failure: "ErrorDetails") -> str:
    """Return a phrase that completes "should be", or "" if `failure` has none."""
    for prefix, expectation in _EXPECTATIONS_BY_ERROR_PREFIX.items():
        if failure["type"].startswith(prefix):
            return expectation
    return failure["msg"].partition("Input should be ")[2]


def _get_dotted_key(failure: "ErrorDetails") -> str:
    return ".".join(part for part in failure["loc"] if isinstance(part, str))


def _format_value(value: object) -> str:
    if isinstance(value, dict):
        return "a table"
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value!r:.60}" if isinstance(value, str) else f"{value!s:.60}"


def _find_coerced_booleans(raw_value: object, parsed_value: object, key: str = "") -> Iterator[str]:
    """Yield the key of each boolean that pydantic read as a number, as in `port = true`."""
    if isinstance(raw_value, bool) and not isinstance(parsed_value, bool):
        yield key
    elif isinstance(raw_value, dict) and isinstance(parsed_value, BaseModel):
        for name, value in raw_value.items():
            nested_key = f"{key}.{name}" if key else name
            yield from _find_coerced_booleans(value, getattr(parsed_value, name), nested_key)
    elif isinstance(raw_value, list) and isinstance(parsed_value, tuple):
        for raw_item, parsed_item in zip(raw_value, parsed_value, strict=True):
            yield from _find_coerced_booleans(raw_item, parsed_item, key)
