"""The control API's OpenAPI document."""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import JsonSchemaMode

from opl.daemon.api_types import Failure
from opl.daemon.role import QueryParameter, RequestBody, Route

_ERROR_DESCRIPTIONS = {
    "400": "The request or its sample cannot be used.",
    "409": "The node has not learned any label yet.",
    "413": "The sample is too large.",
    "500": "An internal error, whose traceback is in the node's log.",
    "503": "The node cannot do this at present.",
}


def build_openapi_document(routes: Sequence[Route[Any]]) -> dict[str, Any]:
    """Describe `routes`. This blocks, to import the types of request bodies."""
    body_types = {
        route.request_body.json_type: resolve_name(route.request_body.json_type)
        for route in routes
        if route.request_body and route.request_body.json_type
    }
    response_types = dict.fromkeys([Failure, *(route.response_type for route in routes)])
    inputs: list[tuple[object, JsonSchemaMode, TypeAdapter[Any]]] = [
        *((type_, "serialization", TypeAdapter(type_)) for type_ in response_types),
        *((name, "validation", TypeAdapter(type_)) for name, type_ in body_types.items()),
    ]
    schemas, definitions = TypeAdapter.json_schemas(
        inputs, ref_template="#/components/schemas/{model}"
    )

    def describe_response(description: str, type_: type, media_type: str) -> dict[str, Any]:
        schema = schemas[type_, "serialization"]
        return {"description": description, "content": {media_type: {"schema": schema}}}

    def describe_body(body: RequestBody) -> dict[str, Any]:
        content: dict[str, Any] = {"application/octet-stream": {}}
        if body.json_type:
            content = {"application/json": {"schema": schemas[body.json_type, "validation"]}}
        return {"required": True, "description": body.description, "content": content}

    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        responses = {
            "200": describe_response("Success.", route.response_type, route.response_media_type)
        }
        if route.method == "POST":
            for code, description in _ERROR_DESCRIPTIONS.items():
                responses[code] = describe_response(description, Failure, "application/json")
        operation = {
            "operationId": route.operation_id,
            "summary": route.handler.__doc__,
            "parameters": [_describe_parameter(parameter) for parameter in route.parameters],
            "responses": responses,
        }
        if route.request_body:
            operation["requestBody"] = describe_body(route.request_body)
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "opl control API", "version": "1"},
        "paths": paths,
        "components": {"schemas": definitions["$defs"]},
    }


def _describe_parameter(parameter: QueryParameter) -> dict[str, Any]:
    string_schema = {"type": "string"}
    return {
        "name": parameter.name,
        "in": "query",
        "required": parameter.is_required,
        "description": parameter.description,
        "schema": {"type": "array", "items": string_schema} if parameter.is_list else string_schema,
    }
