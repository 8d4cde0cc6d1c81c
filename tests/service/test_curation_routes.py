import csv
import io
import json
from urllib.parse import quote

import pytest
from PIL import Image

from tagloom.limits import MAX_FILTER_TAGS, MAX_IDS_PER_REQUEST
from tagloom_training.demo import draw_picture
from tests.support.http import get_detail, get_metric, make_jpeg, wait_until
from tests.support.sample_files import make_xmp, save_to_bytes

EXIF_IFD, DATE_TIME_ORIGINAL, ORIENTATION = 0x8769, 0x9003, 0x0112


def make_photo(seed, taken_at=None, **options):
    exif = Image.Exif()
    if taken_at:
        exif.get_ifd(EXIF_IFD)[DATE_TIME_ORIGINAL] = taken_at
    return save_to_bytes(draw_picture(3_000_000 + seed)[0], "JPEG", exif=exif, **options)


def get_json(client, path, **params):
    response = client.get(path, params=params)
    assert response.status_code == 200, response.text
    return response.json()


def list_ids(client, path="/images", **params):
    return [result["id"] for result in get_json(client, path, **params)["results"]]


@pytest.fixture(scope="module")
def trip(client):
    """Four photos under `trip/`, uploaded in one batch."""
    dates = "2024:05:01 10:00:00", "2024:05:01 09:00:00", "1965:12:31 23:00:00", None
    ids = ["trip/rome/A.jpg", "trip/rome/b.jpg", "trip/c.jpg", "trip/d.jpg"]
    labels = [{"tags": ["Tiere|Fuchs", "Anna"]}, {"tags": ["Tiere|Reh"], "concepts": ["dusk"]}, {"tags": ["Anna"]}, {}]
    files = [("file", make_photo(seed, date)) for seed, date in enumerate(dates)]
    client.post("/images/batch", files=files, data={"id": ids, "labels": json.dumps(labels)}).raise_for_status()
    return ids


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"with_tag": "tiere"}, [0, 1]),
        ({"with_tag": ["Tiere", "anna"]}, [0]),
        ({"with_tag": "Anna", "without_tag": "Tiere|Fuchs"}, [2]),
        ({"with_tag": "dusk"}, [1]),
        ({"untagged": True}, [3]),
        ({"id_contains": "E/a."}, [0]),
        ({"taken_after": "2024-05-01T09:30:00"}, [0]),
        ({"taken_after": "1965", "taken_before": "2024-05-01T10:00:00+02:00"}, [1, 2]),
    ],
)
def test_every_list_takes_the_same_filters(client, trip, filters, expected):
    filters, expected = {"id_prefix": "trip/", **filters}, sorted(trip[index] for index in expected)
    assert list_ids(client, **filters) == get_json(client, "/ids", **filters)["ids"] == expected
    assert sorted(list_ids(client, "/similar", id="images/0000.jpg", **filters)) == expected
    assert get_json(client, "/similar/ids", id="images/0000.jpg", min_score=-1, **filters)["total"] == len(expected)
    lines = client.get("/annotations", params=filters).iter_lines()
    assert sorted(json.loads(line)["id"] for line in lines) == expected
    assert get_json(client, "/facets", **filters)["total"] == len(expected)
    assert set(list_ids(client, "/audit", **filters) + list_ids(client, "/review", **filters)) <= set(expected)


def test_images_are_sorted_by_date_and_counted_in_facets(client, trip):
    assert list_ids(client, id_prefix="trip/", sort="taken") == [trip[index] for index in (2, 1, 0, 3)]
    assert list_ids(client, id_prefix="trip/", sort="taken", order="desc") == trip
    assert list_ids(client, tag=["Anna", "Fuchs"]) == [trip[0]]
    assert get_json(client, f"/images/{trip[2]}")["taken_at"] == "1965-12-31T23:00:00"
    facets = get_json(client, "/facets", id_prefix="trip/")
    assert facets["directories"] == [{"prefix": "trip/", "count": 4}, {"prefix": "trip/rome/", "count": 2}]
    assert facets["dates"] == [{"date": "1965-12-31", "count": 1}, {"date": "2024-05-01", "count": 2}]
    counts = {branch["name"]: branch["count"] for branch in facets["labels"]}
    assert (facets["undated"], counts) == (1, {"Anna": 2, "dusk": 1, "Tiere": 2, "Tiere|Fuchs": 1, "Tiere|Reh": 1})


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("/images?tags=sea", "'tags'"),
        ("/model?x=1", "'x'"),
        ("/images?limit=1&limit=2", "'limit'"),
        ("/similar?tag=sea&tag=sand", "with_tag"),
        ("/audit?taken_after=May", "taken_after"),
        ("/similar?tag=sea&after=1", "after"),
        ("/annotations?label=unicorn", "unicorn"),
        ("/images?" + "&".join(f"with_tag={n}" for n in range(MAX_FILTER_TAGS + 1)), str(MAX_FILTER_TAGS)),
    ],
    ids=lambda value: value[:30],
)
def test_an_unknown_repeated_or_invalid_parameter_is_named(client, url, cause):
    assert cause in get_detail(client.get(url), 422)


def test_a_batch_keeps_embedded_keywords_and_continues_after_a_bad_file(client):
    photo = make_photo(10, xmp=make_xmp(dc_subject=["embedded"]))
    files = [("file", ("a.jpg", photo)), ("file", ("notes.txt", b"text")), ("file", ("a.jpg", make_photo(11)))]
    first, error, last = client.post("/images/batch", files=files, data={"tag": "batch"}).json()["results"]
    assert (first["tags"], last["tags"], error.keys()) == (["batch", "embedded"], ["batch"], {"filename", "error"})
    assert list_ids(client, tag="batch") == sorted([first["id"], last["id"]])
    client.post("/images", params={"id": "plain", "embedded_keywords": False}, content=photo)
    assert get_json(client, "/images/plain")["tags"] == []

    for form, cause in ({"id": "one"}, "3 files"), ({"id": ["a", "", "a"]}, "several"), ({"labels": "[1]"}, "labels"):
        assert cause in get_detail(client.post("/images/batch", files=files, data=form), 422)


def test_a_known_photo_is_not_encoded_again(server, client):
    client.post("/images", content=make_photo(12)).raise_for_status()
    before = get_metric(server, "tagloom_stage_seconds_count", stage="extract")
    edited = make_photo(12, "2020:01:01 00:00:00")
    for route in "/images?id=edited", "/annotate", "/similar":
        client.post(route, content=edited).raise_for_status()
    assert get_metric(server, "tagloom_stage_seconds_count", stage="extract") == before
    assert get_json(client, "/images/edited")["taken_at"] == "2020-01-01T00:00:00"


def test_annotations_stream_as_json_lines_and_as_csv(client):
    response = client.get("/annotations", params={"top_k": 2})
    lines = [json.loads(line) for line in response.iter_lines()]
    assert len(lines) == int(response.headers["x-total-count"]) == get_json(client, "/images")["total"]
    expected = get_json(client, f"/annotations/{quote(lines[-1]['id'])}", top_k=2)
    assert [tag["label"] for tag in lines[-1]["tags"]] == [tag["label"] for tag in expected["tags"]]
    response = client.get("/annotations", params={"top_k": 2}, headers={"Accept": "text/csv"})
    rows = list(csv.DictReader(io.StringIO(response.content.decode("utf-8-sig"))))
    assert len(rows) == sum(len(line["tags"] + line["concepts"]) for line in lines)
    assert (rows[0]["id"], rows[0]["label"]) == (lines[0]["id"], lines[0]["concepts"][0]["label"])


def test_a_stream_releases_its_slot_when_it_ends_fails_or_is_abandoned(server, client):
    for params in [{}, {"label": "unicorn"}] * 5:
        with client.stream("GET", "/annotations", params=params) as response:
            assert response.status_code == (422 if params else 200)
        wait_until(lambda: get_metric(server, "tagloom_queue_depth", queue="streams") == 0)


def test_predictions_omit_given_labels_and_match_the_preview_of_write(client, trip):
    image = get_json(client, "/images", id_prefix=trip[3], predictions=True)["results"][0]
    annotation = get_json(client, f"/annotations/{trip[3]}")
    accepted = {label["label"] for label in annotation["tags"] + annotation["concepts"] if label["accepted"]}
    assert {prediction["label"] for prediction in image["predictions"]} == accepted != set()
    preview = get_json(client, "/write/preview", id_prefix=trip[3])["labels"]
    assert {label["label"]: label["ids"] for label in preview if label["count"]} == {
        name: [trip[3]] for name in accepted
    }
    assert all(label["writable"] or label["reason"] for label in preview)

    for image in get_json(client, "/similar", tag="sea", predictions=True)["results"]:
        assert not {prediction["label"] for prediction in image["predictions"]} & set(image["tags"])


def test_bulk_feedback_is_one_atomic_edit_that_can_be_undone(client):
    ids = get_json(client, "/ids", id_prefix="images/", tag="sea")["ids"]
    state = get_json(client, "/state")
    assert "nobody" in get_detail(client.post("/feedback", json={"ids": [*ids, "nobody"], "accept": ["ocean"]}), 404)
    assert (list_ids(client, tag="ocean"), get_json(client, "/state")) == ([], state)

    result = client.post("/feedback", json={"ids": ids, "accept": ["ocean"], "reject": ["sea"]}).json()
    assert result["edit"]["summary"] == f"Accepted ocean; rejected sea on {len(ids)} images"
    assert (list_ids(client, tag="ocean"), get_json(client, f"/images/{ids[0]}")["rejected"]) == (ids, ["sea"])
    assert get_json(client, "/history", limit=1)["results"] == [result["edit"]]
    assert get_json(client, "/state")["library"] > state["library"]

    undo = f"/history/{result['edit']['id']}/undo"
    assert client.post(undo).json()["undone"]
    assert get_detail(client.post(undo), 409)
    assert get_detail(client.post("/history/999999/undo"), 404)
    assert (list_ids(client, tag="ocean"), list_ids(client, id_prefix="images/", tag="sea")) == ([], ids)


def test_a_label_is_removed_without_rejection_and_feedback_is_cleared(client):
    client.post("/images", params={"id": "edits", "tag": ["one", "two"]}, content=make_photo(20))

    def give_feedback(**body):
        image = client.post("/feedback", json={"id": "edits", **body}).json()
        return image["tags"], image["rejected"]

    assert give_feedback(remove=["one"], reject=["two"], accept=["three"]) == (["three"], ["two"])
    for untrained, expected in (False, []), (True, [False]):
        labels = get_json(client, "/labels", untrained=untrained)["labels"]
        assert [label["trained"] for label in labels if label["name"] == "three"] == expected
    assert give_feedback(clear=["two"]) == (["three", "two"], [])
    assert give_feedback(clear=True) == (["one", "two"], [])
    for body in {}, {"id": "a", "ids": ["a"]}, {"ids": ["a"] * (MAX_IDS_PER_REQUEST + 1)}:
        assert "ids" in get_detail(client.post("/feedback", json=body), 422)


def test_labels_are_renamed_merged_and_deleted_at_once(client, photo):
    def get_counts():
        return {label["name"]: label["library_count"] for label in get_json(client, "/labels")["labels"]}

    def get_predicted_names():
        return {tag["label"] for tag in client.post("/annotate", content=photo).json()["tags"]}

    counts, names = get_counts(), get_predicted_names()
    edits = [
        client.post("/labels/rename", json={"from": "balloon", "to": "AC/DC"}).json(),
        client.post("/labels/rename", json={"from": "sand", "to": "snow"}).json(),
    ]
    assert get_counts()["AC/DC"] == counts["balloon"]
    assert get_counts()["snow"] == counts["sand"] + counts["snow"]
    assert get_predicted_names() == names - {"balloon", "sand"} | {"AC/DC"}
    edits.append(client.delete("/labels/AC%2FDC").json())
    assert [edit["action"] for edit in edits] == ["rename", "merge", "delete"]
    assert get_predicted_names() == names - {"balloon", "sand"}
    assert "unicorn" in get_detail(client.delete("/labels/unicorn"), 404)

    for edit in reversed(edits):
        client.post(f"/history/{edit['id']}/undo").raise_for_status()
    assert (get_counts(), get_predicted_names()) == (counts, names)


def test_resolving_duplicates_keeps_the_largest_copy_and_all_labels(client):
    client.post("/images", params={"id": "dup/large"}, content=make_jpeg(7_000_051, size=(640, 480)))
    client.post(
        "/images",
        params={"id": "dup/a", "tag": "Ort|Rom", "concept": "day"},
        content=make_jpeg(7_000_051, size=(320, 240)),
    )
    client.post("/feedback", json={"id": "dup/a", "reject": ["snow"]})
    (group,) = get_json(client, "/duplicates", id_prefix="dup/")["results"]
    assert (group["keep"], [image["width"] for image in group["images"]]) == ("dup/large", [320, 640])

    assert get_detail(client.post("/duplicates/resolve", json={"keep": "dup/a", "remove": ["dup/a"]}), 422)
    kept = client.post("/duplicates/resolve", json={"keep": "dup/large", "remove": ["dup/a"]}).json()
    assert (kept["tags"], kept["concepts"], kept["rejected"]) == (["Rom"], ["day"], ["snow"])
    assert list_ids(client, id_prefix="dup/") == list_ids(client, with_tag="Ort") == ["dup/large"]


def test_a_preview_is_an_upright_jpeg_without_metadata(client):
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    content = save_to_bytes(Image.new("RGB", (3000, 1000)), "TIFF", exif=exif)
    preview = Image.open(io.BytesIO(client.post("/preview", content=content).content))
    assert (preview.format, preview.size, dict(preview.getexif())) == ("JPEG", (341, 1024), {})
