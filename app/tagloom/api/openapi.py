"""The parts of the OpenAPI document that FastAPI cannot infer, because the routes read their own bodies."""

from typing import Any

from pydantic import BaseModel

from tagloom.api.access import PROBE_PATHS
from tagloom.api.problems import PROBLEM_MEDIA_TYPE, Problem
from tagloom.api.request_body import FILE_FIELD
from tagloom.limits import MAX_BATCH_FILES

type JsonSchema = dict[str, Any]

_PROBLEM_CONTENT = {PROBLEM_MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
_FILE_SCHEMA = {"type": "string", "format": "binary", "contentMediaType": "application/octet-stream"}

ERROR_RESPONSES: dict[int | str, JsonSchema] = {
    "4XX": {"description": "The request is invalid. `detail` gives the cause.", "content": _PROBLEM_CONTENT},
    503: {
        "description": "The service is overloaded, or its library is temporarily unavailable.",
        "headers": {"Retry-After": {"description": "Seconds to wait.", "schema": {"type": "integer"}}},
        "content": _PROBLEM_CONTENT,
    },
}


def describe_image_body(**fields: JsonSchema) -> JsonSchema:
    """Describe one image, sent as the raw body or in a form with the text `fields`."""
    form = _describe_form({FILE_FIELD: _FILE_SCHEMA, **fields})
    return _describe_body({**form, "application/octet-stream": {"schema": _FILE_SCHEMA}})


def describe_batch_body(**fields: JsonSchema) -> JsonSchema:
    """Describe a form with several images and the text `fields`."""
    files = {"type": "array", "items": _FILE_SCHEMA, "minItems": 1, "maxItems": MAX_BATCH_FILES}
    return _describe_body(_describe_form({FILE_FIELD: files, **fields}))


def describe_json_body(schema: type[BaseModel]) -> JsonSchema:
    """Describe a JSON object. `schema` must not refer to another model or to a type alias."""
    return _describe_body({"application/json": {"schema": schema.model_json_schema()}})


def extend_openapi_document(document: JsonSchema, *, requires_key: bool) -> JsonSchema:
    """Add the problem schema and the security scheme to the `document` that FastAPI generated."""
    document["components"]["schemas"]["Problem"] = Problem.model_json_schema(mode="serialization")
    if requires_key:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
        for path in PROBE_PATHS:
            document["paths"][path]["get"]["security"] = []
    return document


def _describe_form(properties: JsonSchema) -> JsonSchema:
    schema = {"type": "object", "properties": properties, "required": [FILE_FIELD], "additionalProperties": False}
    return {"multipart/form-data": {"schema": schema}}


def _describe_body(content: JsonSchema) -> JsonSchema:
    return {"requestBody": {"required": True, "content": content}}
