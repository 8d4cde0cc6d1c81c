import json
import re
import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tagloom.api.server import open_listener
from tagloom.errors import TagloomError, UsageError
from tagloom.settings import ServiceSettings
from tests.support.http import API_KEY, get_detail, get_metric, wait_until


@pytest.fixture
def anonymous_client(strict_server):
    with httpx.Client(base_url=strict_server.url, trust_env=False) as client:
        yield client


def test_every_route_but_health_and_the_page_needs_the_key(strict_server, anonymous_client):
    paths = strict_server.client.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if path not in {"/healthz", "/livez"}]
    assert len(routes) > 15
    for method, path in [*routes, ("get", "/openapi.json"), ("get", "/docs"), ("get", "/nowhere")]:
        response = anonymous_client.request(method, path)
        assert "Bearer" in get_detail(response, 401)
        assert response.headers["www-authenticate"] == "Bearer"
    files = re.findall(r'"(static/[^"#]+)"', anonymous_client.get("/").text)
    assert files
    for path in "healthz", *files:
        assert anonymous_client.get(path).status_code == 200


@pytest.mark.parametrize(
    "header", [f"Bearer {API_KEY}x", f"Bearer {API_KEY[:-1]}", f"Basic {API_KEY}", "Bearer", b"Bearer \xe9"]
)
def test_a_wrong_key_is_refused(anonymous_client, header):
    assert get_detail(anonymous_client.get("/model", headers={"Authorization": header}), 401)


@pytest.mark.parametrize(
    "path", ["/static/%2e%2e/__init__.py", "/static/%2e%2e/model", "/static/%00", "/static/" + "x" * 999]
)
def test_the_static_directory_cannot_be_escaped(anonymous_client, path):
    assert get_detail(anonymous_client.get(path), 404)


def test_with_the_key_any_host_name_is_accepted(strict_server):
    assert strict_server.client.get("/model", headers={"Host": "photos.example"}).status_code == 200


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:80", "[::1]:8000", "127.0.0.2", "tagloom.localhost."])
def test_without_a_key_local_names_are_answered(client, host):
    assert client.get("/model", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize("host", ["photos.example", "localhost.example", "127.0.0.1.example", "a@localhost", "[", ""])
def test_without_a_key_a_foreign_name_is_refused(client, host):
    assert "TAGLOOM_ALLOWED_HOSTS" in get_detail(client.get("/model", headers={"Host": host}), 400)


def test_without_a_key_only_the_services_own_page_may_write(server, client, photo):
    for headers in {"Origin": "https://site.example"}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}:
        assert get_detail(client.post("/images", content=photo, headers=headers), 403)
    assert get_detail(client.delete("/images/a", headers={"Sec-Fetch-Site": "same-site"}), 403)
    assert client.post("/annotate", content=photo, headers={"Origin": server.url}).status_code == 200


def test_without_a_key_only_loopback_is_bound(monkeypatch):
    monkeypatch.setenv("TAGLOOM_API_KEY", "")
    for host in "0.0.0.0", "::":
        with pytest.raises(UsageError, match="TAGLOOM_ALLOW_UNAUTHENTICATED"):
            open_listener(ServiceSettings(host=host, port=0))
    with open_listener(ServiceSettings(host="localhost", port=0)) as taken, pytest.raises(TagloomError, match="in use"):
        open_listener(ServiceSettings(host="localhost", port=taken.getsockname()[1]))


def test_a_bad_setting_is_named(monkeypatch):
    monkeypatch.setenv("TAGLOOM_QUEUE_SIZE", "lots")
    with pytest.raises(UsageError, match="TAGLOOM_QUEUE_SIZE"):
        ServiceSettings.from_environment()


def test_logs_and_metrics_hold_nothing_private(strict_server, photo):
    strict_server.client.post("/images", params={"id": "private-id", "tag": "private-tag"}, content=photo)
    strict_server.client.get("/private-path")
    response = strict_server.client.get("/images/private-id", headers={"X-Request-ID": "trace-1"})
    assert response.headers["x-request-id"] == "trace-1"
    wait_until(lambda: "trace-1" in strict_server.read_log())
    records = [json.loads(line) for line in strict_server.read_log().splitlines()]
    record = next(record for record in records if record.get("request_id") == "trace-1")
    assert (record["method"], record["route"], record["status"]) == ("GET", "/images/{id}", 200)
    for text in strict_server.read_log(), strict_server.client.get("/metrics").text:
        assert "private" not in text
        assert API_KEY not in text


def test_metrics_count_requests_and_stages(server, client, photo):
    def get_counts():
        stages = [
            get_metric(server, "tagloom_stage_seconds_count", stage=name) for name in ("decode", "extract", "score")
        ]
        return [get_metric(server, "tagloom_requests_total", route="/annotate", status="200"), *stages]

    before = get_counts()
    client.post("/annotate", content=photo)
    assert get_counts() == [count + 1 for count in before]


def test_the_docs_ask_for_the_key_and_then_use_it(strict_server, require):
    require(shutil.which("chromium"), "Chromium is not installed")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        page, fetched = browser.new_page(), []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(f"{strict_server.url}/docs")
        page.get_by_label("Key").fill(API_KEY)
        page.keyboard.press("Enter")
        page.get_by_text("/model", exact=True).click()
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text("library_images", timeout=30_000)
    assert all(url.startswith(strict_server.url) for url in fetched)
