import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

import tagloom
from tagloom.limits import MAX_BATCH_FILES, MAX_LABEL_LENGTH, MAX_LABELS_PER_REQUEST
from tagloom.model import METHODS
from tagloom_training.demo import draw_picture
from tests.support.http import get_detail, make_jpeg


def get_names(labels):
    return [label["label"] for label in labels]


def make_png_with_declared_size(width, height):
    content = io.BytesIO()
    Image.new("RGB", (1, 1)).save(content, "PNG")
    png = content.getvalue()
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def test_new_pictures_get_their_own_labels(client):
    correct_count = 0
    for seed in range(8_000_000, 8_000_010):
        _, tags, concepts = draw_picture(seed)
        answer = client.post("/annotate", files={"file": make_jpeg(seed)}).json()
        correct_count += answer["concepts"][0]["label"] == concepts[0] and answer["tags"][0]["label"] in tags
    assert correct_count >= 8


@pytest.mark.parametrize("method", METHODS)
def test_http_answers_as_python_does(client, model_directory, photo, method):
    answer = client.post("/annotate", params={"method": method, "top_k": 3}, content=photo).json()
    assert answer == tagloom.load(model_directory).annotate(photo, method=method, top_k=3).model_dump(mode="json")
    assert answer["method"] == method
    assert len(answer["tags"]) == 3


@pytest.mark.parametrize("content_type", ["application/x-www-form-urlencoded", "image/png", "application/json", "?;="])
def test_a_raw_body_counts_whatever_its_type(client, photo, content_type):
    raw = client.post("/annotate", content=photo, headers={"Content-Type": content_type})
    assert raw.json() == client.post("/annotate", files={"file": photo}).json()


def test_a_chunked_body_and_a_part_with_no_filename_count(client, photo):
    expected = client.post("/annotate", content=photo).json()
    assert client.post("/annotate", content=iter([photo[:99], photo[99:]])).json() == expected
    assert client.post("/annotate", files={"file": (None, photo)}).json() == expected


def test_the_options_shape_the_answer(client, photo):
    def get_tags(**params):
        return client.post("/annotate", params=params, content=photo).json()["tags"]

    all_tags = get_tags(top_k=10**30)
    assert len(all_tags) == 7
    assert get_tags(min_score=0.5) == [tag for tag in all_tags if tag["score"] >= 0.5]
    assert set(get_names(get_tags(label=["sea", "Tree"]))) in ({"sea", "tree"}, {"sea", "Tree"})
    assert "sea" not in get_names(get_tags(tag="sea"))


def test_a_batch_keeps_its_order_and_continues_after_a_bad_file(client, photo):
    spooled = make_jpeg(5, "TIFF", (1200, 900))
    files = {"é.jpg": photo, "notes.txt": b"not a picture", "large.tif": spooled, "last.png": make_jpeg(6, "PNG")}
    results = client.post("/annotate/batch", files=[("file", item) for item in files.items()]).json()["results"]
    assert [result.pop("filename") for result in results] == list(files)
    assert results.pop(1).keys() == {"error"}
    assert results == [client.post("/annotate", content=files[name]).json() for name in files if name != "notes.txt"]


def test_a_spooled_file_beside_empty_ones_is_read_intact(client):
    spooled = make_jpeg(5, "TIFF", (1200, 900))
    expected = client.post("/annotate", content=spooled).json()
    files = [("file", ("empty", b""))] * 8
    results = client.post("/annotate/batch", files=[("file", ("large", spooled)), *files]).json()["results"]
    assert results[0] == {"filename": "large", **expected}
    assert all("empty" in result["error"] for result in results[1:])


def test_an_answer_does_not_depend_on_what_else_is_in_flight(client):
    pictures = [make_jpeg(seed) for seed in range(12)]

    def annotate(content):
        return client.post("/annotate", content=content).json()

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(annotate, pictures)) == list(map(annotate, pictures))


@pytest.mark.parametrize(
    ("content", "status", "cause"),
    [
        pytest.param(b"", 400, "empty", id="empty"),
        pytest.param(b"Dear diary,\n" * 20, 415, "image", id="text"),
        pytest.param(make_jpeg(1)[:1500], 400, "cut short", id="cut-off"),
        pytest.param(make_png_with_declared_size(100_000, 100_000), 413, "pixels", id="huge"),
    ],
)
@pytest.mark.parametrize("route", ["/annotate", "/similar", "/images"])
def test_a_bad_image_gets_its_cause_and_the_service_stays_up(client, photo, route, content, status, cause):
    assert cause in get_detail(client.post(route, files={"file": ("a.jpg", content)}), status)
    assert cause in get_detail(client.post(route, content=content), status)
    assert client.post("/annotate", content=photo).status_code == 200


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("top_k", 0),
        ("min_score", "nan"),
        ("method", "magic"),
        ("label", "x" * (MAX_LABEL_LENGTH + 1)),
        ("tag", list(range(MAX_LABELS_PER_REQUEST + 1))),
    ],
    ids=lambda value: str(value)[:9],
)
def test_a_bad_option_is_named(client, photo, name, value):
    assert name in get_detail(client.post("/annotate", params={name: value}, content=photo), 422)


def test_a_form_that_is_not_the_expected_one_is_explained(client, photo):
    assert "'file'" in get_detail(client.post("/annotate", files={"image": photo}), 422)
    assert "query" in get_detail(client.post("/annotate", files={"file": photo}, data={"top_k": "3"}), 422)
    assert "/annotate/batch" in get_detail(client.post("/annotate", files=[("file", photo)] * 2), 422)
    too_many = [("file", b"x")] * (MAX_BATCH_FILES + 1)
    assert str(MAX_BATCH_FILES) in get_detail(client.post("/annotate/batch", files=too_many), 413)


@pytest.mark.parametrize(
    ("parameters", "body"),
    [
        ("", b"x"),
        ("; boundary=b", b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\nno end'),
        ("; boundary=b", b"--b\r\n\0\r\n\r\n\r\n--b--"),
        ("; boundary=" + "b" * 999, b"x"),
    ],
    ids=["no boundary", "cut short", "bad header", "long boundary"],
)
def test_a_malformed_form_is_refused(client, parameters, body):
    response = client.post("/annotate", content=body, headers={"Content-Type": "multipart/form-data" + parameters})
    assert "multipart" in get_detail(response, 400)


def test_the_vocabulary_and_the_card_describe_the_version_that_answers(client, photo):
    answer = client.post("/annotate", params={"top_k": 99}, content=photo).json()
    vocabulary, card = client.get("/labels").json(), client.get("/model").json()
    assert vocabulary["model"] == card["version"] == answer["model"]
    assert {label["name"] for label in vocabulary["labels"]} == {
        *get_names(answer["tags"]),
        *get_names(answer["concepts"]),
    }
    assert (card["starter"], card["blocks"], card["images"]) == (False, ["color", "edge"], 120)
    assert card["methods"] == list(METHODS)
