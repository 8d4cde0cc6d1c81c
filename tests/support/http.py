"""Request bodies and response checks for tests of the service."""

import http.client
import io
import time
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tagloom_training.demo import draw_picture
from tests.support.server import RunningServer

API_KEY = "correct-horse-battery"
READ_ONLY_KEY = "read-only-example"


def make_jpeg(seed: Any, format: str = "JPEG", size: tuple[int, int] | None = None) -> bytes:
    """Return the drawn picture for `seed`, saved in `format`."""
    image = draw_picture(seed)[0]
    content = io.BytesIO()
    (image.resize(size) if size else image).save(content, format)
    return content.getvalue()


def get_detail(response: httpx.Response, status: int) -> str:
    """Assert that `response` is a problem document with `status`, and return its `detail`."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == status
    return str(response.json()["detail"])


def begin_upload(
    server: RunningServer, length: int, path: str = "/annotate", headers: Mapping[str, str] | None = None
) -> http.client.HTTPConnection:
    """Return a connection that has sent the headers for a body of `length` bytes, but none of the body."""
    host = urlsplit(server.url).netloc
    connection = http.client.HTTPConnection(host, timeout=60)
    connection.putrequest("POST", path, skip_host=True)
    key = {"Authorization": server.client.headers.get("Authorization", "")}
    for name, value in {"Host": host, "Content-Length": str(length), **key, **(headers or {})}.items():
        connection.putheader(name, value)
    connection.endheaders()
    return connection


def get_metric(server: RunningServer, name: str, **labels: str) -> float:
    """Return the sum of the samples of the series `name` that have `labels`."""
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


def wait_until[Result](condition: Callable[[], Result], seconds: float = 120) -> Result:
    """Poll `condition` and return its first truthy result, or fail after `seconds`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition did not hold within {seconds} s."
        time.sleep(0.05)
    return result
