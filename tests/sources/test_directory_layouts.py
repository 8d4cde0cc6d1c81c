"""Data sets that are directories: Pascal VOC, YOLO, Hugging Face's image folders, and splits."""

import pytest

from tagloom.connectors.reading import read_source
from tagloom.errors import SourceError
from tests.support.sample_files import make_image, make_xmp, save_to_bytes

IMAGE = save_to_bytes(make_image(8, 8), "JPEG")
BOXES = "0 0.45 0.5 0.2 0.3\r\n1 0.1 0.1 0.2 0.1 0.2 0.2\n1 0.5 0.5 1 1\n\n"
VOC = (
    "<annotation><filename>renamed.jpg</filename><object><name>cat</name><part><name>head</name></part></object>"
    "<object><name> dog </name></object></annotation>"
)


@pytest.fixture
def write_tree(tmp_path):
    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content or IMAGE)
        return tmp_path

    return write


def summarize(listing):
    return {example.id: (example.split, [label.name for label in example.labels]) for example in listing.examples}


LAYOUTS = {
    "VOC beside the images": {"a.jpg": None, "a.xml": f'<?xml version="1.0"?>\n{VOC}'},
    "VOCdevkit": {"VOC2012/JPEGImages/a.jpg": None, "VOC2012/Annotations/a.xml": f'<?xml version="1.0"?>\n{VOC}'},
    "VOC in UTF-16": {"images/a.jpg": None, "annotations/a.xml": VOC.encode("utf-16")},
    "YOLO beside the images": {"a.jpg": None, "a.txt": BOXES, "classes.txt": "\ufeffcat\r\ndog\r\n"},
    "labelImg": {"images/a.jpg": None, "labels/a.txt": BOXES, "labels/classes.txt": "cat\ndog"},
    "CVAT": {"obj_train_data/a.jpg": None, "obj_train_data/a.txt": BOXES, "obj.names": "cat\ndog"},
    "Ultralytics": {"images/train/a.jpg": None, "labels/train/a.txt": BOXES, "pets.yaml": "names:\n 0: cat\n 1: dog"},
    "Roboflow": {"train/images/a.jpg": None, "train/labels/a.txt": BOXES, "data.yaml": "names: ['cat', 'dog']"},
    "Roboflow classes": {"train/a.jpg": None, "train/_classes.csv": "filename, cat, dog, cow\na.jpg, 1, 1, 0"},
    "Hugging Face": {"x/a.jpg": None, "metadata.jsonl": '{"file_name": "x/a.jpg", "categories": ["cat", "dog"]}'},
}


@pytest.mark.parametrize("tags_from", ["keywords", "text"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_concepts(write_tree, layout, tags_from):
    listing = read_source(write_tree(LAYOUTS[layout]), tags_from=tags_from)
    (example,) = listing.training
    assert [(label.kind, label.name) for label in example.labels] == [("concept", "cat"), ("concept", "dog")]
    assert (listing.problems, listing.skipped.counts) == ([], {})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_photo_depends_on_its_annotation_files(write_tree, layout):
    root, offered = write_tree(LAYOUTS[layout]), {}
    read_source(root, should_read=offered.__setitem__)
    (paths,) = offered.values()
    assert {path.relative_to(root).as_posix() for path in paths} == LAYOUTS[layout].keys()


@pytest.mark.parametrize(
    ("layout", "part"), [("Ultralytics", "images/train"), ("Roboflow", "train"), ("VOCdevkit", "VOC2012/JPEGImages")]
)
def test_a_part_of_a_data_set_finds_the_annotations_above_it(write_tree, layout, part):
    assert list(summarize(read_source(write_tree(LAYOUTS[layout]) / part)).values()) == [("train", ["cat", "dog"])]


def test_annotations_add_to_keywords_and_other_programs_files_change_nothing(write_tree):
    files = {"a.jpg": None, "a.xml": VOC, "a.jpg.xmp": make_xmp(dc_subject=["sofa"]), "b.jpg": None, "b.xml": "<clip"}
    files |= {"b.txt": "2 cats", "data.yaml": "unrelated: [", "metadata.csv": "path,favourite\nb.jpg,1"}
    listing = read_source(write_tree(files))
    assert summarize(listing) == {"a.jpg": ("train", ["sofa", "cat", "dog"]), "b.jpg": ("train", [])}
    assert listing.problems == ["metadata.csv is not read, because it has no column file_name"]


def test_voc_has_a_test_list_and_masks_that_are_not_photos(write_tree):
    files = {"JPEGImages/a.jpg": None, "JPEGImages/b.jpg": None, "Annotations/b.xml": VOC}
    root = write_tree(files | {"ImageSets/Main/test.txt": "b\n", "SegmentationClass/a.png": None})
    assert summarize(read_source(root)) == {
        "JPEGImages/a.jpg": ("train", []),
        "JPEGImages/b.jpg": ("test", ["cat", "dog"]),
    }


@pytest.mark.parametrize(
    "locations",
    [
        "path: /elsewhere\ntrain: images/a\nval: images/a\ntest: [images/b]",
        "train: ../images/a\ntest: ../images/b",
        "path: .\ntrain: train.txt\nval:\ntest: images/b",
    ],
)
def test_a_data_yaml_is_a_source(write_tree, locations):
    files = {"images/a/1.jpg": None, "labels/a/1.txt": BOXES, "images/b/2.jpg": None, "train.txt": "./images/a/1.jpg\n"}
    listing = read_source(write_tree(files | {"data.yaml": f"{locations}\nnames: [no, 007]"}) / "data.yaml")
    assert summarize(listing) == {"images/a/1.jpg": ("train", ["no", "007"]), "images/b/2.jpg": ("test", [])}
    assert listing.problems == []


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jpg": None, "a.txt": BOXES}, r"a\.txt holds YOLO boxes, and no classes\.txt"),
        ({"images/a.jpg": None, "labels/a.txt": BOXES}, r"a\.txt holds YOLO boxes"),
        ({"a.jpg": None, "a.txt": BOXES, "data.yaml": "nc: 2"}, r"data\.yaml: it has no list called names"),
        ({"a.jpg": None, "metadata.jsonl": '{"file_name": '}, r"metadata\.jsonl: it is not valid JSON"),
    ],
)
def test_a_data_set_whose_shared_file_is_faulty_is_refused(write_tree, files, message):
    with pytest.raises(SourceError, match=message):
        read_source(write_tree(files), tags_from="text")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("a.txt", BOXES, "line 2 has the class 1, which has no name"), ("a.xml", VOC[:-5], "not well-formed XML")],
)
def test_a_faulty_annotation_leaves_the_labels_of_its_photo_unknown(write_tree, name, content, message):
    listing = read_source(write_tree({"a.jpg": None, name: content, "classes.txt": "cat"}))
    assert (summarize(listing), listing.unreadable) == ({"a.jpg": ("train", [])}, ["a.jpg"])
    assert message in listing.problems[0]


@pytest.mark.parametrize(
    ("expected", "message"),
    [
        ({"train/cat": ("train", ["cat"]), "val/cat": ("train", ["cat"]), "test/train": ("test", ["train"])}, None),
        ({"cat/Training set": ("train", ["cat"]), "cat/seg_test": ("test", ["cat"])}, None),
        ({"train/cat": ("train", ["cat"])}, None),
        ({"train": ("train", ["train"]), "car": ("train", ["car"])}, None),
        ({"train": ("train", ["train"]), "test": ("train", ["test"]), "x": ("train", ["x"])}, "because x/ is beside"),
    ],
)
def test_directories_named_as_splits_are_not_tags(write_tree, expected, message):
    listing = read_source(write_tree({f"{directory}/a.jpg": None for directory in expected}), tags_from="folders")
    assert summarize(listing) == {f"{directory}/a.jpg": value for directory, value in expected.items()}
    assert [message in problem for problem in listing.problems] == ([True] if message else [])


def test_an_import_neither_opens_nor_misses_what_is_left_out(write_tree):
    names = ["train/a.jpg", "train/b.jpg", "test/c.jpg", "#snapshot/1/a.jpg"]
    listing = read_source(write_tree(dict.fromkeys(names)), ignore=["b.*"], should_read=lambda *_: True)
    assert list(summarize(listing)) == names[:1]
    assert [listing.is_excluded(name) for name in [*names, "train/gone.jpg"]] == [False, True, True, True, False]
    assert listing.skipped.counts == {"image of the test split": 1, "matches --ignore": 1, "snapshot directory": 1}


def test_a_caption_whose_words_are_other_captions_is_named(write_tree):
    files = {"a.txt": "cat dog", "b.txt": "cat", "c.txt": "dog"} | dict.fromkeys(["a.jpg", "b.jpg", "c.jpg"])
    (problem,) = read_source(write_tree(files), tags_from="text").problems
    assert problem.startswith("a.jpg: its caption 'cat dog' is one tag")
