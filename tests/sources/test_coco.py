"""COCO files as annotation tools export them."""

import json
import shutil

import pytest

from tagloom.errors import SourceError

COCO = {
    "images": [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "c.jpg"}, {"id": 3, "file_name": "é.jpg"}],
    "categories": [{"id": 7, "name": "dog"}, {"id": 8, "name": 2006}],
    "annotations": [
        {"image_id": 1, "category_id": 7},
        {"image_id": "1", "category_id": 7.0},
        {"image_id": 2, "segments_info": [{"category_id": 7}, {"category_id": 8}]},
    ],
}


def make_coco(*file_names):
    images = [{"id": number, "file_name": name} for number, name in enumerate(file_names, start=1)]
    return json.dumps(COCO | {"images": images, "annotations": COCO["annotations"][:1]})


def get_paths(listing, root):
    return [example.path.relative_to(root).as_posix() for example in listing.examples]


@pytest.mark.parametrize("name", ["img/_annotations.coco.json", "annotations/instances_img.json"])
def test_categories_are_concepts(read_list, name):
    listing = read_list(json.dumps(COCO), name)
    labels = {example.id: [(label.kind, label.name) for label in example.labels] for example in listing.training}
    assert labels == {"a.jpg": [("concept", "dog")], "c.jpg": [("concept", "dog"), ("concept", "2006")], "é.jpg": []}


def test_a_cvat_subset_can_have_an_underscore_in_its_name(read_list, tmp_path):
    for subset in ("1", "day_1"):
        shutil.copytree(tmp_path / "img", tmp_path / "images" / subset)
    listing = read_list(make_coco("a.jpg"), "annotations/instances_day_1.json")
    assert get_paths(listing, tmp_path) == ["images/day_1/a.jpg"]


@pytest.mark.parametrize(
    "file_name",
    [
        "images/1/é.jpg",
        "/data/upload/3/0a1b2c3d-é.jpg",
        r"..\..\label-studio\media\upload\1\é.jpg",
        "/data/local-files/?d=photos/%C3%A9.jpg",
        "https://storage.example/bucket/é.jpg?signature=a/b",
    ],
)
def test_a_wrong_directory_is_corrected_by_the_base_name(read_list, tmp_path, file_name):
    listing = read_list(make_coco(file_name), "result.json")
    assert (get_paths(listing, tmp_path), listing.problems) == (["img/é.jpg"], [])


def test_an_ambiguous_base_name_is_not_guessed(read_list, tmp_path):
    shutil.copytree(tmp_path / "img", tmp_path / "other")
    listing = read_list(make_coco("old/a.jpg", "old/other/c.jpg"), "result.json")
    assert get_paths(listing, tmp_path) == ["other/c.jpg"]
    assert "old/a.jpg is ambiguous" in listing.problems[0]


@pytest.mark.parametrize("file_names", [("img/a.jpg", "img/b.jpg"), ("img/a.jpg", "x/b.jpg", "y/b.jpg")])
def test_a_missing_image_is_not_replaced_by_another_of_its_name(read_list, tmp_path, file_names):
    (tmp_path / "other").mkdir()
    shutil.copy(tmp_path / "img/a.jpg", tmp_path / "other/b.jpg")
    listing = read_list(make_coco(*file_names), "result.json")
    assert get_paths(listing, tmp_path) == ["img/a.jpg"]
    assert listing.skipped.counts == {"missing file": len(file_names) - 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (COCO | {"annotations": [{"image_id": 1, "category_id": 9}]}, r"annotations\[0\] has the category_id 9"),
        (COCO | {"images": [{"id": 1}]}, r"images\[0\].file_name: Field required"),
        (COCO | {"categories": [{"id": 7, "name": "dog"}, {"id": 7, "name": "cat"}]}, "two categories have the id 7"),
        ([1, 2], "must be an object with images and categories"),
    ],
)
def test_a_faulty_file_is_refused_with_the_location(read_list, content, message):
    with pytest.raises(SourceError, match=message):
        read_list(json.dumps(content), "coco.json")
