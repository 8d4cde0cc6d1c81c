"""What other programs rely on: the read-only key, CORS, JSON bodies, and the times of uploads."""

import base64
import gzip
import re
from datetime import UTC, datetime, timedelta, timezone

import httpx
import pytest
from fastapi import Depends, FastAPI
from fastapi.testclient import TestClient

from tagloom.api.access import AccessControlMiddleware, CrossOriginMiddleware, check_permission
from tagloom.client import Client, ImageUpload
from tagloom.errors import UsageError
from tagloom.settings import ServiceSettings
from tests.support.http import API_KEY, READ_ONLY_KEY, get_detail, make_jpeg

LISTED_ORIGIN = "https://shop.example"
READING_POSTS = {"/annotate", "/annotate/batch", "/similar", "/preview", "/api/v1/vision/labels"}


def encode_base64(content):
    return base64.b64encode(content).decode()


def create_test_client(**options):
    """Return a client for the access rules alone, around routes that are not declared as reads."""
    settings, app = ServiceSettings(**options), FastAPI(dependencies=[Depends(check_permission)])
    app.get("/new", operation_id="get_new")(lambda: "read")
    app.post("/new", operation_id="post_new")(lambda: "written")
    guarded = CrossOriginMiddleware(AccessControlMiddleware(app, settings), settings.cors_origins)
    return TestClient(guarded, "http://localhost")


@pytest.fixture
def read_only_client(strict_server):
    headers = {"Authorization": f"Bearer {READ_ONLY_KEY}"}
    with httpx.Client(base_url=strict_server.url, headers=headers, trust_env=False, timeout=120) as client:
        yield client


def test_the_read_only_key_can_call_every_read_and_no_write(strict_server, read_only_client, photo):
    before, write_count = strict_server.client.get("/state").json(), 0
    for path, operations in read_only_client.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            is_read = method == "get" or (method == "post" and path in READING_POSTS)
            assert operation["x-access"] == ("read" if is_read else "write"), (method, path)
            url, body = re.sub(r"\{\w+\}", "images/0000.jpg" if "{id}" in path[-4:] else "1", path), None
            if "requestBody" in operation:
                body = photo
            response = read_only_client.request(method, url, content=body)
            if is_read:
                assert response.status_code in {200, 404, 422}, (method, path, response.text)
            else:
                assert "read-only" in get_detail(response, 403), (method, path)
                write_count += 1
    assert write_count >= 10
    assert read_only_client.post("/annotate", content=photo).json()["tags"]
    assert read_only_client.get("/similar", params={"tag": "snow"}).json()["results"]
    assert read_only_client.get("/docs").status_code == 200
    assert read_only_client.get("/state").json() == before | {"read_only": True} != before


def test_an_undeclared_route_is_a_write_even_as_a_get():
    client = create_test_client(api_key=API_KEY, read_only_api_key=READ_ONLY_KEY)
    for key, status in (API_KEY, 200), (READ_ONLY_KEY, 403), ("", 401):
        assert client.get("/new", headers={"Authorization": f"Bearer {key}"}).status_code == status


def test_the_read_only_key_alone_allows_no_write():
    client = create_test_client(read_only_api_key=READ_ONLY_KEY)
    for header, status in ("", 401), ("Bearer ", 401), (f"Bearer {READ_ONLY_KEY}", 403):
        assert client.post("/new", headers={"Authorization": header}).status_code == status


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"api_key": " "}, "TAGLOOM_API_KEY: the key is blank"),
        ({"api_key": "same", "read_only_api_key": "same\n"}, "must differ"),
        ({"cors_origins": "shop.example"}, "not an origin"),
        ({"cors_origins": "https://shop.example/widget"}, "not an origin"),
        ({"cors_origins": "null"}, "not an origin"),
        ({"cors_origins": "*"}, "requires TAGLOOM_API_KEY"),
    ],
)
def test_unsafe_or_invalid_access_settings_are_refused(options, cause):
    with pytest.raises(UsageError, match=cause):
        ServiceSettings.from_environment(**options)


def test_cors_allows_only_the_listed_origins(strict_server, read_only_client, client):
    def send_preflight(url, origin):
        headers = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        return httpx.options(url, headers={"Origin": origin, **headers}, trust_env=False)

    preflight = send_preflight(f"{strict_server.url}/annotate", LISTED_ORIGIN)
    assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (200, LISTED_ORIGIN)
    assert preflight.headers["access-control-allow-headers"] == "authorization"
    for method, path, status in ("GET", "/model", 200), ("GET", "/images/absent", 404), ("POST", "/train", 403):
        response = read_only_client.request(method, path, headers={"Origin": LISTED_ORIGIN})
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, LISTED_ORIGIN)
        assert "Retry-After" in response.headers["access-control-expose-headers"]

    refused = send_preflight(f"{strict_server.url}/annotate", f"{LISTED_ORIGIN}.other.example")
    assert "TAGLOOM_CORS_ORIGINS" in get_detail(refused, 403)
    for response in (
        refused,
        read_only_client.get("/model", headers={"Origin": "http://shop.example"}),
        client.get("/model", headers={"Origin": LISTED_ORIGIN}),
        send_preflight(client.base_url.join("annotate"), LISTED_ORIGIN),
    ):
        assert "access-control-allow-origin" not in response.headers


def test_without_a_key_a_listed_origin_may_post():
    client = create_test_client(cors_origins=LISTED_ORIGIN)
    for origin, status in (LISTED_ORIGIN, 200), ("https://other.example", 403):
        assert client.post("/new", headers={"Origin": origin, "Sec-Fetch-Site": "cross-site"}).status_code == status


@pytest.mark.parametrize("route", ["/annotate", "/similar", "/preview", "/annotate/batch"])
def test_a_json_body_equals_the_raw_body(client, photo, route):
    expected = client.post(route, content=photo, headers={"Content-Type": "application/json"}).raise_for_status()
    for text in (
        encode_base64(photo),
        f"data:image/jpeg;base64,{encode_base64(photo)}",
        base64.encodebytes(photo).decode(),
        base64.urlsafe_b64encode(photo).decode().rstrip("="),
    ):
        assert client.post(route, json={"image": text}).content == expected.content
    untyped_body = f'\ufeff\n{{"image": "{encode_base64(photo)}"}}'.encode()
    assert client.post(route, content=untyped_body).content == expected.content


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ('{"image": "https://photos.example/a.jpg"}', 422, "fetches no URL"),
        ('{"image": "%%%%"}', 422, "not valid base64"),
        ('{"image": "\\u00e9"}', 422, "not valid base64"),
        ('{"image": 3}', 422, "needs the field 'image'"),
        ("{}", 422, "needs the field 'image'"),
        ('{"image": "AAAA", "top_k": 3}', 422, "Unknown field 'top_k'"),
        ('{"image": ["AAAA", "AAAA"]}', 422, "takes one file"),
        ('{"image": "AAAA", "id": {}}', 422, "Invalid id"),
        ('{"image": "AAAA", "id": "\\ud800"}', 422, "Invalid JSON"),
        ('{"image": "AAAA", "taken_at": "yesterday"}', 422, "Invalid taken_at"),
        ('{"image": "AA', 422, "Invalid JSON"),
        pytest.param('{"image": ' + "[" * 100_000, 422, "Invalid JSON", id="nested"),
        pytest.param('{"tag": [' + "0," * 300_000, 413, "values", id="long"),
        ('{"image": ""}', 400, "empty"),
        (f'{{"image": "{encode_base64(b"plain text")}"}}', 415, "image"),
    ],
)
def test_an_invalid_json_body_names_its_cause(client, body, status, cause):
    assert cause in get_detail(client.post("/images", content=body), status)


def test_a_json_body_takes_the_fields_of_the_form(client):
    first, second = (encode_base64(make_jpeg(seed)) for seed in (8_000_001, 8_000_002))
    body = {"image": first, "id": "json/a", "tag": ["x", "y"], "concept": "z", "taken_at": "1969-07-20T20:17:40-05:00"}
    assert client.post("/images", json=body).status_code == 201
    body = {
        "image": [first, second],
        "id": ["json/b", "json/c"],
        "taken_at": [None, "2024"],
        "labels": [{}, {"tags": ["w"]}],
    }
    client.post("/images/batch", json=body).raise_for_status()
    images = client.get("/images", params={"id": ["json/c", "json/a", "json/b", "json/absent"]}).json()["results"]
    assert [(image["id"], image["tags"], image["concepts"], image["taken_at"]) for image in images] == [
        ("json/a", ["x", "y"], ["z"], "1969-07-20T20:17:40"),
        ("json/b", [], [], None),
        ("json/c", ["w"], [], "2024-01-01T00:00:00"),
    ]


def test_a_compressed_body_is_refused_by_name(client, photo):
    for headers in {"Content-Encoding": "gzip"}, {}:
        assert "gzip" in get_detail(client.post("/annotate", content=gzip.compress(photo), headers=headers), 415)
    assert "br" in get_detail(client.post("/feedback", content=b"-", headers={"Content-Encoding": "br"}), 415)


def test_a_body_is_refused_where_it_would_be_ignored(client):
    for body in b'{"force": true}', iter([b'{"force"', b": true}"]), bytes(1000):
        assert "takes no body" in get_detail(client.post("/train", content=body), 422)
    assert "takes no body" in get_detail(client.request("GET", "/images", json={"limit": 1}), 422)
    assert client.get("/train").json()["state"] != "running"
    assert client.request("GET", "/images", json={}).status_code == 200


def test_uploads_are_filtered_by_their_capture_time_and_their_arrival(server, client):
    with Client(server.url) as typed_client:

        def list_ids(**filters):
            return [image.id for image in typed_client.iter_images(id_prefix="times/", **filters)]

        typed_client.add_image(make_jpeg(8_000_003), "times/a", taken_at=datetime(2001, 2, 3, 4, 5))
        typed_client.add_images([ImageUpload(make_jpeg(8_000_004), "times/b", taken_at="2010-01-01")])
        assert typed_client.get_image("times/a").taken_at == datetime(2001, 2, 3, 4, 5)
        assert list_ids(taken_after="2002") == ["times/b"]

        added_at = typed_client.get_image("times/b").added_at
        for time in added_at, added_at.astimezone(timezone(timedelta(hours=9))), added_at.replace(tzinfo=None):
            assert (list_ids(added_after=time), list_ids(added_before=time)) == (["times/b"], ["times/a"])
        assert list_ids(added_after=datetime.now(UTC)) == []
        assert [match.id for match in typed_client.search_images(id="times/a", added_after=added_at)] == ["times/b"]
    assert client.get(f"/ids?added_after={added_at.isoformat()}").json()["ids"] == ["times/b"]
    assert "added_after" in get_detail(client.get("/images?added_after=soon"), 422)
