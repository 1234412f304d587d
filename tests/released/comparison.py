"""Comparisons of recorded and current JSON values. Additional object fields are compatible."""

import math

_JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "string"}


def find_differences(expected, actual, path="$", tolerance=0.0):
    """Return one message for each part of `expected` that `actual` lacks or has changed."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        missing = [f"{path}.{key} is missing" for key in expected if key not in actual]
        pairs = [(f"{path}.{key}", expected[key], actual[key]) for key in expected if key in actual]
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        missing = []
        pairs = [(f"{path}[{index}]", item, actual[index]) for index, item in enumerate(expected)]
    else:
        is_close = (
            isinstance(expected, float)
            and isinstance(actual, int | float)
            and math.isclose(expected, actual, rel_tol=0, abs_tol=tolerance)
        )
        is_equal = is_close or expected == actual
        return [] if is_equal else [f"{path} is {actual!r}, expected {expected!r}"]
    return missing + [
        difference
        for item_path, expected_item, actual_item in pairs
        for difference in find_differences(expected_item, actual_item, item_path, tolerance)
    ]


def assert_compatible(expected, actual, tolerance=0.0):
    differences = find_differences(expected, actual, tolerance=tolerance)
    assert not differences, "\n".join(differences)


def assert_same_predictions(expected, actual):
    """Scores may differ in their last digits between processors and library versions."""
    assert_compatible(expected, actual, tolerance=2e-3)


def collect_field_types(value, path="$"):
    """Map the path of each field to its JSON type. The items of a list share one path."""
    if isinstance(value, dict):
        types, children = {path: "object"}, [(f"{path}.{key}", x) for key, x in value.items()]
    elif isinstance(value, list):
        types, children = {path: "array"}, [(f"{path}[]", item) for item in value]
    else:
        return {path: _JSON_TYPES.get(type(value), "null")}
    for child_path, child in children:
        for field_path, name in collect_field_types(child, child_path).items():
            if types.get(field_path, "null") == "null":
                types[field_path] = name
    return types
