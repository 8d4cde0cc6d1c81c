import json
import re
import subprocess
import sys

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
]
# These routes process every matching image, and are called a hundred times each.
CONFIGURATION = """
[[operations]]
include-name = ["GET /annotations", "GET /write/preview"]
parameters = { "query.id_prefix" = "images/0001" }
"""
RELEASED_OPERATION_IDS = {
    "POST /annotate": "annotate",
    "POST /annotate/batch": "annotate_batch",
    "GET /similar": "similar",
    "POST /similar": "similar_to_upload",
    "GET /duplicates": "duplicates",
    "GET /audit": "audit",
    "GET /review": "review",
    "POST /images": "add_image",
    "GET /images": "list_images",
    "GET /images/{id}": "get_image",
    "DELETE /images/{id}": "delete_image",
    "GET /thumbnails/{id}": "get_thumbnail",
    "GET /annotations/{id}": "get_annotation",
    "POST /feedback": "give_feedback",
    "GET /labels": "get_labels",
    "GET /model": "get_model",
    "POST /train": "start_training",
    "GET /train": "get_training",
    "POST /api/v1/vision/labels": "vision_labels",
    "GET /healthz": "health",
    "GET /metrics": "metrics",
}


def test_operation_ids_are_stable_and_unique(client):
    paths = client.get("/openapi.json").json()["paths"]
    ids = {f"{method.upper()} {path}": paths[path][method]["operationId"] for path in paths for method in paths[path]}
    assert ids.items() >= RELEASED_OPERATION_IDS.items()
    assert len(set(ids.values())) == len(ids)


def test_every_successful_response_has_a_schema_that_resolves(client):
    response = client.get("/openapi.json")
    document = response.json()
    assert set(re.findall(r'"\$ref":"#/components/schemas/([^"]+)"', response.text)) <= {
        *document["components"]["schemas"]
    }
    assert "#/$defs/" not in response.text
    for path, operations in document["paths"].items():
        for operation in operations.values():
            for media_type, content in operation["responses"].get("200", {}).get("content", {}).items():
                assert content.get("schema"), (path, media_type)
    [line] = client.get("/annotations", params={"id_prefix": "images/0000"}).text.splitlines()
    assert json.loads(line).keys() >= {*document["components"]["schemas"]["ImageAnnotation"]["required"]} >= {"id"}


def test_schemathesis_finds_no_server_error_and_no_undocumented_answer(server, tmp_path):
    (tmp_path / "schemathesis.toml").write_text(CONFIGURATION)
    # The command, as Schemathesis's pytest plugin does not work with this pytest.
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run"]
    options = [
        f"--checks={','.join(CHECKS)}",
        "--phases=coverage,fuzzing",
        "--max-examples=5",
        "--generation-deterministic",
        "--suppress-health-check=all",
        "--exclude-name=POST /train",  # Each example would start a real training; test_lifecycle.py has it.
    ]
    result = subprocess.run(
        [*command, f"{server.url}/openapi.json", *options], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"Tested: (\d+)", result.stdout)[1]) > 30
