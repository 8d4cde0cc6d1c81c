import json
import socket
import urllib.error
import urllib.request
from contextlib import closing

import httpx
import pytest

from tagloom.api.protocol import MAX_HEADER_BYTES
from tagloom.limits import MAX_UPLOAD_BYTES
from tests.support.http import begin_upload, get_detail, get_metric, make_jpeg, wait_until

MEGABYTE = 2**20


def get_queue_depth(server):
    return get_metric(server, "tagloom_queue_depth", queue="images")


@pytest.fixture(autouse=True)
def assert_resources_are_released(strict_server):
    yield
    wait_until(lambda: get_queue_depth(strict_server) == get_metric(strict_server, "tagloom_spool_bytes") == 0)


def test_a_declared_length_past_the_limit_is_refused_before_it_is_sent(server):
    with closing(begin_upload(server, MAX_UPLOAD_BYTES + 1)) as upload:
        response = upload.getresponse()
        assert response.status == 413
        assert f"{MAX_UPLOAD_BYTES:,}" in json.load(response)["detail"]


@pytest.mark.parametrize("route", ["/annotate", "/annotate/batch", "/feedback", "/api/v1/vision/labels"])
def test_a_chunked_body_past_the_limit_is_refused(strict_server, route):
    assert "limit" in get_detail(strict_server.client.post(route, content=(bytes(MEGABYTE) for _ in range(9))), 413)


def test_a_client_that_closes_each_connection_still_sees_the_refusal(strict_server):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"{strict_server.url}/annotate", bytes(30 * MEGABYTE)
        )
    with refusal.value as response:
        assert response.status == 401


def test_a_url_or_headers_over_the_limit_are_refused(server, client):
    with closing(begin_upload(server, 0, "/annotate?tag=" + "x" * 70_000)) as upload:
        assert upload.getresponse().headers["content-type"] == "application/problem+json"
    # The request ends at the first byte over the limit, so that no unread byte makes the close a TCP reset.
    with socket.create_connection((client.base_url.host, client.base_url.port), timeout=60) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nFiller: ".ljust(MAX_HEADER_BYTES + 1, b"x"))
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_a_full_queue_refuses_at_once_while_the_other_routes_answer(strict_server, photo):
    with closing(begin_upload(strict_server, len(photo))) as first, closing(begin_upload(strict_server, len(photo))):
        wait_until(lambda: get_queue_depth(strict_server) == 2)
        refused = strict_server.client.post("/annotate", content=photo)
        assert "full" in get_detail(refused, 503)
        assert int(refused.headers["retry-after"]) >= 1
        assert [strict_server.client.get(path).status_code for path in ("/healthz", "/images")] == [200, 200]
        first.send(photo)
        assert first.getresponse().status == 200


def test_uploads_share_a_bounded_spool(strict_server):
    with closing(begin_upload(strict_server, 7 * MEGABYTE)):
        wait_until(lambda: get_queue_depth(strict_server) == 1)
        assert "TAGLOOM_SPOOL_MEGABYTES" in get_detail(
            strict_server.client.post("/annotate", content=bytes(2 * MEGABYTE)), 503
        )


def test_a_stalled_upload_times_out(strict_server):
    with closing(begin_upload(strict_server, 1000)) as upload:
        assert upload.getresponse().status == 408


def test_work_for_a_disconnected_client_is_cancelled(strict_server):
    def get_decode_count():
        return get_metric(strict_server, "tagloom_stage_seconds_count", stage="decode")

    before = get_decode_count()
    batch = httpx.Request("POST", strict_server.url, files=[("file", make_jpeg(1, "PNG", (2000, 1500)))] * 40)
    body, headers = batch.read(), {"Content-Type": batch.headers["content-type"]}
    with closing(begin_upload(strict_server, len(body), "/annotate/batch", headers)) as upload:
        upload.send(body)
        wait_until(lambda: get_decode_count() > before)
    wait_until(lambda: get_queue_depth(strict_server) == 0)
    dropped = get_metric(strict_server, "tagloom_queue_dropped_total", queue="images")
    assert dropped > 0
    assert get_decode_count() - before + dropped == 40
    assert get_metric(strict_server, "tagloom_requests_total", route="/annotate/batch", status="499") == 1
