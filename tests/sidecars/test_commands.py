"""`tagloom write` and `tagloom undo`, with a model trained on the directory's own keywords."""

import random
import re
import shutil

import pytest
from PIL import Image

from tagloom.annotation.tagger import Tagger
from tagloom.errors import StorageError
from tagloom.library.provenance import ProvenanceStore
from tagloom.metadata.xmp import XmpDocument
from tagloom.repository import ModelRepository
from tagloom_training.demo import draw_picture
from tests.sidecars.album import read_tree, run_command
from tests.sidecars.photo_tools import SUBJECT, Metadata
from tests.support.sample_files import make_xmp

TAGGED_COUNT, UNTAGGED_COUNT = 120, 12
ARBITRARY_TAGS = {"to print", "2019"}


def read_written(directory):
    """Return each sidecar's keywords, by the seed of its picture."""
    return {
        int(path.name.split(".")[0]): set(XmpDocument(path.read_bytes()).get_keywords())
        for path in directory.glob("*.xmp")
    }


@pytest.fixture(scope="module")
def trained_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("writing")
    (root / "photos/new").mkdir(parents=True)
    generator = random.Random(0)
    for seed in range(TAGGED_COUNT + UNTAGGED_COUNT):
        image, tags, concepts = draw_picture(seed)
        tags = [*tags, *(tag for tag in sorted(ARBITRARY_TAGS) if generator.random() < 0.4)]
        packet = make_xmp(dc_subject=tags, lr_hierarchicalSubject=[f"Scenes|{name}" for name in concepts])
        if seed < TAGGED_COUNT:
            image.save(root / f"photos/{seed}.jpg", xmp=packet)
        else:
            image.save(root / f"photos/new/{seed}.jpg")
    assert run_command("train", root / "photos", "--out", root / "model", "--features", "color,edge") == 0
    return root


@pytest.fixture
def model(trained_root, tmp_path):
    return shutil.copytree(trained_root / "model", tmp_path / "model")


@pytest.fixture
def photos(trained_root, tmp_path):
    """Copies of the untagged photos, which the library knows."""
    return shutil.copytree(trained_root / "photos/new", tmp_path / "new")


def forbid_decoding(monkeypatch):
    monkeypatch.setattr(Tagger, "decode_image", lambda *_: pytest.fail("a known photo was decoded"))


def test_write_adds_true_labels_once_without_decoding_and_undo_leaves_no_trace(photos, model, capsys, monkeypatch):
    forbid_decoding(monkeypatch)
    tree = read_tree(photos)
    assert run_command("write", photos, "--model", model, "--dry-run") == 0
    planned = capsys.readouterr()
    assert read_tree(photos) == tree
    assert re.search(r"the precision reaches 0.8 .*\w \(0\.\d\d\)", planned.err)

    assert run_command("write", photos, "--model", model) == 0
    assert capsys.readouterr().out == planned.out
    pairs = [(seed, keyword) for seed, keywords in read_written(photos).items() for keyword in keywords]
    is_correct = [keyword[-1] in {*draw_picture(seed)[1], *draw_picture(seed)[2]} for seed, keyword in pairs]
    assert len(pairs) >= UNTAGGED_COUNT
    assert sum(is_correct) >= 0.8 * len(pairs)
    assert any(keyword[0] == "Scenes" for _, keyword in pairs)
    assert not ARBITRARY_TAGS & {keyword[-1] for _, keyword in pairs}

    written_tree = read_tree(photos)
    assert run_command("write", photos, "--model", model) == 0
    assert read_tree(photos) == written_tree
    assert run_command("undo", photos) == 0
    assert read_tree(photos) == tree


def test_what_a_dry_run_encoded_is_not_encoded_again(model, tmp_path, monkeypatch):
    (directory := tmp_path / "unknown").mkdir()
    for seed in range(500, 504):
        draw_picture(seed)[0].save(directory / f"{seed}.jpg")
    assert run_command("write", directory, "--model", model, "--dry-run") == 0
    forbid_decoding(monkeypatch)
    assert run_command("write", directory, "--model", model) == 0
    assert read_written(directory)
    assert not list(model.glob("cache/dry-run/*"))


def test_options_widen_and_narrow_what_is_written(photos, model):
    assert run_command("write", photos, "--model", model, "--min-precision", 0, "--exclude", "Scenes") == 0
    names = {keyword[0] for keywords in read_written(photos).values() for keyword in keywords}
    assert names & ARBITRARY_TAGS
    assert "Scenes" not in names


def test_feedback_holds_after_a_metadata_edit_and_a_rename(photos, model):
    assert run_command("write", photos, "--model", model) == 0
    seed, keywords = next(iter(read_written(photos).items()))
    with ModelRepository.open(model) as repository:
        repository.library.add_feedback(f"new/{seed}.jpg", accept=["Tiere|Fuchs"], reject=[min(keywords)[-1]])
    for path in photos.glob(f"{seed}.*"):
        path.rename(path.with_name(f"9{path.name}"))
    image = Metadata(photos / f"9{seed}.jpg")
    image.set_values("xmp:Rating", ["3"])
    image.save()
    assert run_command("write", photos, "--model", model) == 0
    assert read_written(photos)[int(f"9{seed}")] == keywords - {min(keywords)} | {("Tiere", "Fuchs")}


def test_a_renamed_label_is_written_under_its_new_name(photos, model):
    assert run_command("write", photos, "--model", model) == 0
    written = read_written(photos)
    old = min(keyword for keywords in written.values() for keyword in keywords if len(keyword) == 1)
    with ModelRepository.open(model) as repository:
        repository.library.rename_label(old[0], "Things|renamed")
    assert run_command("write", photos, "--model", model) == 0
    assert read_written(photos) == {
        seed: {("Things", "renamed") if keyword == old else keyword for keyword in keywords}
        for seed, keywords in written.items()
    }


def test_a_removed_label_becomes_a_rejection_until_it_is_reset(trained_root, tmp_path, capsys):
    photos, model = shutil.copytree(trained_root / "photos/new", tmp_path / "photos"), tmp_path / "export"
    assert run_command("export", model, "--model", trained_root / "model") == 0
    assert run_command("write", photos, "--model", model, "--exclude", "Scenes") == 0
    written = read_written(photos)
    seed, (label,) = next((seed, min(keywords)) for seed, keywords in written.items())
    sidecar = Metadata(photos / f"{seed}.jpg.xmp")
    sidecar.set_values(SUBJECT, [name for name in sidecar.get_values(SUBJECT) if name != label])
    sidecar.save()
    (photos / "tagged").symlink_to(trained_root / "photos")

    assert run_command("train", photos, "--out", model, "--force") == 0
    with ModelRepository.open(model) as repository:
        entry = repository.library.get_entry(f"{seed}.jpg")
    assert (list(entry.tags), list(entry.rejected)) == ([], [label])
    image, options = photos / f"{seed}.jpg", ("--model", model, "--min-precision", 0, "--include", label)
    assert run_command("write", image, *options) == 0
    assert f"  {label}: {image}" in capsys.readouterr().err
    assert (label,) not in read_written(photos)[seed]
    assert run_command("write", image, *options, "--reset-removed") == 0
    with ModelRepository.open(model) as repository:
        assert not repository.library.get_entry(f"{seed}.jpg").rejected


def test_bad_files_are_reported_and_the_rest_are_written(photos, model, capsys):
    (photos / "cut.jpg").write_bytes((photos / f"{TAGGED_COUNT}.jpg").read_bytes()[:900])
    (photos / f"{TAGGED_COUNT}.xmp").write_bytes(b"<cut")
    assert run_command("write", photos, photos / "missing.jpg", "--model", model) == 1
    errors = capsys.readouterr().err
    assert all(cause in errors for cause in ("cut.jpg: the JPEG file is", "not well-formed", "No such file"))
    assert (photos / f"{TAGGED_COUNT}.xmp").read_bytes() == b"<cut"
    assert len(list(photos.glob("*.jpg.xmp"))) > UNTAGGED_COUNT / 2


def test_nothing_is_written_inside_apples_library_and_the_run_says_so(photos, model, capsys):
    originals = shutil.copytree(photos, photos.parent / "Photos.photoslibrary/originals")
    originals = originals.parent.rename(photos / originals.parent.name) / "originals"
    (photos / "clip.mp4").write_bytes(b"\0\0\0\x18ftypmp42" + bytes(32))
    assert run_command("write", photos, "--model", model) == 0
    assert re.search(r"Left out 1 .*Photos\.photoslibrary", errors := capsys.readouterr().err)
    assert "clip.mp4" in errors
    assert run_command("write", originals, *originals.iterdir(), "--model", model) == 1
    assert not read_written(originals)


def test_a_read_only_model_directory_is_refused_before_any_change(photos, model, capsys, monkeypatch):
    def refuse(*_, **__):
        raise StorageError("The library is read-only.")

    # File modes do not restrain root, as whom the tests may run.
    monkeypatch.setattr(ProvenanceStore, "save_records", refuse)
    assert run_command("write", photos, "--model", model) != 0
    assert "Nothing was written" in capsys.readouterr().err
    assert not read_written(photos)


def test_lightroom_is_pointed_to_embed_and_undo_needs_no_model(photos, model, capsys, exiftool):
    assert run_command("write", photos, "--model", model, "--for", "Lightroom", "--dry-run") == 0
    assert "Add --embed" in capsys.readouterr().err
    assert run_command("write", photos, "--model", model, "--for", "Lightroom", "--embed") == 0
    assert "Add --embed" not in capsys.readouterr().err
    assert any("XMP-dc:Subject" in fields for fields in exiftool(photos))
    assert not read_written(photos)
    assert run_command("undo", photos) == 0
    assert all(fields.keys() == {"SourceFile"} for fields in exiftool(photos))


def test_teaching_a_starter_label_does_not_stop_it_from_being_written(shared_data, tmp_path):
    (directory := tmp_path / "photos").mkdir()
    shutil.copyfile(shared_data / "formats/pixels/progressive_big_icc.jpg", directory / "1.jpg")
    assert run_command("write", directory) == 0
    keywords = read_written(directory)[1]
    assert keywords <= {("beach",), ("coast",), ("ocean",), ("sea",)}
    assert 1 <= len(keywords) <= 2

    assert run_command("undo", directory) == 0
    draw_picture(0)[0].save(directory / "2.jpg", xmp=make_xmp(dc_subject=["Rex"]))
    with Image.open(directory / "1.jpg") as image:
        image.convert("RGB").transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(
            directory / "3.jpg", xmp=make_xmp(dc_subject=[*min(keywords)])
        )
    assert run_command("train", directory) == 0
    assert run_command("write", directory / "1.jpg") == 0
    assert read_written(directory)[1] >= keywords
