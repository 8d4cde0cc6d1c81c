import base64

import pytest

from tests.support.http import get_detail, make_jpeg

ROUTE = "/api/v1/vision/labels"


def to_data_url(content):
    return "data:image/jpeg;base64," + base64.b64encode(content).decode()


def test_a_photo_gets_the_accepted_labels_of_all_its_crops(client):
    crops = [make_jpeg(seed, size=(224, 224)) for seed in (1, 2, 3)]
    best = {}
    for crop in crops:
        answer = client.post("/annotate", content=crop).json()
        for label in answer["concepts"] + answer["tags"]:
            if label["accepted"]:
                best[label["label"]] = max(label["score"], best.get(label["label"], 0))
    request = {"id": "3487da77", "model": "x", "version": "latest", "suffix": "", "stream": False}
    answer = client.post(ROUTE, json={**request, "images": list(map(to_data_url, crops))}).json()
    assert (answer["id"], answer["code"]) == ("3487da77", 200)
    assert len(answer["result"]["labels"]) == len(best) > 2
    assert {label["name"]: label["confidence"] for label in answer["result"]["labels"]} == best


def test_a_url_or_a_path_is_never_opened(server, client, drawn_table):
    for name in f"{server.url}/thumbnails/images/0000.jpg", str(drawn_table.parent / "images" / "0000.jpg"):
        assert "FileScheme: data" in get_detail(client.post(ROUTE, json={"images": [name]}), 422)


@pytest.mark.parametrize(("images", "status"), [([], 422), (["data:;base64,é"], 422), ([to_data_url(b"text")], 415)])
def test_a_request_with_no_image_is_refused(client, images, status):
    assert get_detail(client.post(ROUTE, json={"images": images}), status)
