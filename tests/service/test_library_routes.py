import io
from urllib.parse import quote

import pytest
from PIL import Image

from tests.support.http import get_detail, make_jpeg


def get_result_ids(response):
    assert response.status_code == 200, response.text
    return [result["id"] for result in response.json()["results"]]


@pytest.mark.parametrize("id", ["2024/summer/beach.jpg", "../../manifest.json", "<b>é 100%?#.jpg"])
def test_an_image_is_added_found_and_deleted(client, id):
    content, path = make_jpeg(id), quote(id, safe="")
    added = client.post("/images", files={"file": content}, data={"id": id, "tag": ["a, b", ""], "concept": "day"})
    assert (added.status_code, added.json()) == (201, {"id": id})
    image = client.get(added.headers["location"]).json()
    assert (image["id"], image["tags"], image["concepts"], image["rejected"]) == (id, ["a, b"], ["day"], [])
    assert ((image["width"], image["height"]), image["byte_count"]) == (
        Image.open(io.BytesIO(content)).size,
        len(content),
    )
    assert get_result_ids(client.post("/similar", content=content))[0] == id
    assert get_result_ids(client.get("/images", params={"tag": "A, B"})) == [id]
    assert Image.open(io.BytesIO(client.get(f"/thumbnails/{path}").content)).format == "JPEG"
    assert client.get(f"/annotations/{path}").json() == client.post("/annotate", content=content).json()

    assert client.delete(f"/images/{path}").status_code == 204
    assert id not in get_result_ids(client.post("/similar", content=content))
    for route in "images", "thumbnails", "annotations":
        assert get_detail(client.get(f"/{route}/{path}"), 404)


def test_a_raw_body_takes_its_fields_from_the_query_and_replaces_its_id(client):
    for seed, tag in (11, "first"), (12, "second"):
        assert client.post("/images", params={"id": "raw/one", "tag": tag}, content=make_jpeg(seed)).status_code == 201
    assert client.get("/images/raw/one").json()["tags"] == ["second"]


def test_two_uploads_with_one_filename_and_no_id_are_both_kept(client):
    ids = {client.post("/images", files={"file": ("IMG_1.jpg", make_jpeg(seed))}).json()["id"] for seed in (21, 22)}
    assert [client.get(f"/images/{id}").status_code for id in ids] == [200, 200]


@pytest.mark.parametrize("id", ["..", " ", "line\nbreak", "nul\0", "x" * 1025], ids=lambda id: repr(id[:9]))
def test_an_id_that_no_url_could_name_is_refused(client, photo, id):
    assert "id" in get_detail(client.post("/images", files={"file": photo}, data={"id": id}), 422)


def test_pages_cover_the_library_once(client):
    ids, params = [], {"limit": 17}
    while True:
        page = client.get("/images", params=params).json()
        ids += [image["id"] for image in page["results"]]
        if page["next"] is None:
            break
        params["after"] = page["next"]
    assert len(set(ids)) == len(ids) == page["total"] == client.get("/model").json()["library_images"] > 17


def test_feedback_wins_at_once_for_the_same_bytes(client):
    content = make_jpeg(31)

    def get_accepted_tags():
        tags = client.post("/annotate", content=content).json()["tags"]
        return [tag["label"] for tag in tags if tag["accepted"]]

    wrong = get_accepted_tags()[0]
    client.post("/images", params={"id": "corrected", "tag": wrong}, content=content)
    # As `curl -d` sends a file that Windows saved: with a form's content type and a byte order mark.
    body = f'{{"id": "corrected", "accept": ["kite"], "reject": ["{wrong}"]}}'
    response = client.post(
        "/feedback", content=body.encode("utf-8-sig"), headers={"Content-Type": "application/x-www-form-urlencoded"}
    )
    assert response.json().items() >= {"id": "corrected", "tags": ["kite"], "rejected": [wrong]}.items()
    assert "kite" in get_accepted_tags()
    assert wrong not in get_accepted_tags()


def test_bad_feedback_is_explained(client):
    assert "nobody" in get_detail(client.post("/feedback", json={"id": "nobody", "accept": ["sea"]}), 404)
    assert "accepted" in get_detail(client.post("/feedback", json={"id": "a", "accepted": ["sea"]}), 422)
    for body in b"", b"{", b"[" * 100_000, rb'{"id": "\ud800"}', b"\xff":
        assert "JSON" in get_detail(client.post("/feedback", content=body), 422)


@pytest.mark.parametrize("space", ["visual", "latent"])
def test_similar_images_share_a_tag_and_exclude_the_query(client, space):
    image = client.get("/images", params={"tag": "snow", "limit": 1}).json()["results"][0]
    results = client.get("/similar", params={"id": image["id"], "space": space, "top_k": 3}).json()["results"]
    assert len(results) == 3
    assert image["id"] not in [result["id"] for result in results]
    assert set(results[0]["tags"]) & set(image["tags"])
    assert "snow" in client.get("/similar", params={"tag": "snow", "space": space}).json()["results"][0]["tags"]


def test_a_search_that_cannot_be_done_is_explained(client):
    assert "nobody" in get_detail(client.get("/similar", params={"id": "nobody"}), 404)
    assert "exactly one" in get_detail(client.get("/similar"), 422)
    assert "exactly one" in get_detail(client.get("/similar", params={"id": "a", "tag": "b"}), 422)
    assert "encoder" in get_detail(client.get("/similar", params={"text": "a boat"}), 422)


def test_duplicates_audit_and_review_return_library_ids(client):
    for id, format in ("copy.jpg", "JPEG"), ("copy.png", "PNG"):
        client.post("/images", params={"id": id}, content=make_jpeg(41, format))
    assert any({"copy.jpg", "copy.png"} <= set(group["ids"]) for group in client.get("/duplicates").json()["results"])
    for route in "/audit", "/review":
        ids = get_result_ids(client.get(route, params={"top_k": 2}))
        assert [client.get(f"/images/{id}").status_code for id in ids] == [200, 200]


def test_a_top_k_past_the_library_gives_all_of_it(client):
    top_k, total = 10**30, client.get("/images").json()["total"]
    for space in "visual", "latent":
        assert (
            len(
                get_result_ids(client.get("/similar", params={"id": "images/0000.jpg", "space": space, "top_k": top_k}))
            )
            == total - 1
        )
        assert get_result_ids(client.get("/similar", params={"tag": "sea", "space": space, "top_k": top_k}))
    for route in "/audit", "/review", "/duplicates":
        assert client.get(route, params={"top_k": top_k}).status_code == 200
