"""The parts of the OpenAPI document that FastAPI cannot infer, because the routes read their own bodies."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from tagloom.api.access import PROBE_PATHS, READ_OPERATIONS
from tagloom.api.problems import PROBLEM_MEDIA_TYPE, Problem
from tagloom.api.request_body import FILE_FIELD, IMAGE_KEY
from tagloom.api.schemas import ImageAnnotation
from tagloom.limits import MAX_BATCH_FILES

type JsonSchema = dict[str, Any]

_PROBLEM_CONTENT = {PROBLEM_MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
_FILE_SCHEMA = {"type": "string", "format": "binary", "contentMediaType": "application/octet-stream"}
_BASE64_SCHEMA = {"type": "string", "description": "An image file in base64, or as a base64 data URL."}
_SCHEMA_REFERENCE = "#/components/schemas/{model}"

ERROR_RESPONSES: dict[int | str, JsonSchema] = {
    "4XX": {"description": "The request is invalid. `detail` gives the cause.", "content": _PROBLEM_CONTENT},
    503: {
        "description": "The service is overloaded, or its library is temporarily unavailable.",
        "headers": {"Retry-After": {"description": "Seconds to wait.", "schema": {"type": "integer"}}},
        "content": _PROBLEM_CONTENT,
    },
}


def describe_image_body(**fields: JsonSchema) -> JsonSchema:
    """Describe one image, sent as the raw body, or in a form or a JSON object with the text `fields`."""
    content = _describe_forms(_FILE_SCHEMA, _BASE64_SCHEMA, fields)
    return _describe_body({**content, "application/octet-stream": {"schema": _FILE_SCHEMA}})


def describe_batch_body(**fields: JsonSchema) -> JsonSchema:
    """Describe a form or a JSON object with several images and the text `fields`."""
    array = {"type": "array", "minItems": 1, "maxItems": MAX_BATCH_FILES}
    return _describe_body(_describe_forms({**array, "items": _FILE_SCHEMA}, {**array, "items": _BASE64_SCHEMA}, fields))


def describe_json_body(schema: type[BaseModel]) -> JsonSchema:
    """Describe a JSON object. `schema` must not refer to another model or to a type alias."""
    return _describe_body({"application/json": {"schema": schema.model_json_schema()}})


def extend_openapi_document(document: JsonSchema, *, requires_key: bool) -> JsonSchema:
    """Add the schemas that no route returns, each operation's access, and the security scheme to `document`."""
    _, definitions = models_json_schema(
        [(Problem, "serialization"), (ImageAnnotation, "serialization")], ref_template=_SCHEMA_REFERENCE
    )
    document["components"]["schemas"] = definitions["$defs"] | document["components"]["schemas"]
    for path in document["paths"].values():
        for operation in path.values():
            operation["x-access"] = "read" if operation["operationId"] in READ_OPERATIONS else "write"
    if requires_key:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
        for path in PROBE_PATHS:
            document["paths"][path]["get"]["security"] = []
    return document


def _describe_forms(file_schema: JsonSchema, base64_schema: JsonSchema, fields: JsonSchema) -> JsonSchema:
    images = {"multipart/form-data": (FILE_FIELD, file_schema), "application/json": (IMAGE_KEY, base64_schema)}
    return {
        media_type: {
            "schema": {
                "type": "object",
                "properties": {name: schema, **fields},
                "required": [name],
                "additionalProperties": False,
            }
        }
        for media_type, (name, schema) in images.items()
    }


def _describe_body(content: JsonSchema) -> JsonSchema:
    return {"requestBody": {"required": True, "content": content}}
