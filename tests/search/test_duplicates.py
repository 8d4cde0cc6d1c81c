import io
import json
import random

import pytest
from PIL import Image, ImageDraw, ImageOps

from tagloom.cli import main
from tagloom.curation import duplicates
from tagloom.curation.thumbnail_comparison import is_same_picture
from tagloom.images import decode_image, make_thumbnail
from tagloom.search import Finder
from tests.support.copies import measure_duplicate_accuracy


def draw_scene(seed):
    generator = random.Random(seed)
    picture = Image.linear_gradient("L").resize((640, 480)).convert("RGB")
    draw = ImageDraw.Draw(picture)
    for _ in range(40):
        x, y, size = generator.randrange(640), generator.randrange(480), generator.randrange(20, 120)
        draw.ellipse((x, y, x + size, y + size), fill=tuple(generator.randrange(256) for _ in "rgb"))
    return picture


def make_stored_thumbnail(picture, **options):
    picture.save(file := io.BytesIO(), "JPEG", **options)
    return make_thumbnail(decode_image(file.getvalue()))


def get_groups(finder):
    return [group.ids for group in finder.duplicates()]


def test_copies_are_grouped_as_they_come_and_go(repository, model, add_image):
    finder = Finder(repository, model)
    add_image("a", draw_scene(1), format="PNG")
    add_image("b", draw_scene(2))
    assert get_groups(finder) == []

    add_image("a/small", draw_scene(1).resize((160, 120)), quality=40)
    add_image("a/webp", draw_scene(1).resize((1280, 960)), format="WEBP", quality=30)
    add_image("b/same", draw_scene(2))
    assert get_groups(finder) == [["a", "a/small", "a/webp"], ["b", "b/same"]]

    repository.library.delete_image("a")
    add_image("b", draw_scene(3))
    assert get_groups(finder) == [["a/small", "a/webp"]]


def test_many_exact_copies_do_not_hide_a_resized_one(repository, model, add_image):
    for number in range(12):
        add_image(f"large/{number}", draw_scene(1))
        add_image(f"small/{number}", draw_scene(1).resize((200, 150)))
    assert [len(ids) for ids in get_groups(Finder(repository, model))] == [24]


def test_a_restart_does_not_read_the_thumbnails_again(repository, model, add_image, monkeypatch):
    monkeypatch.setattr(duplicates, "_MIN_NEW_RECORDS_TO_SAVE", 1)
    add_image("one", draw_scene(1))
    add_image("two", draw_scene(1), quality=30)
    before, progress_reports = get_groups(Finder(repository, model)), []
    assert (
        get_groups(Finder(repository, model, progress=lambda *step: progress_reports.append(step)))
        == before
        == [["one", "two"]]
    )
    assert progress_reports == []


def draw_moving_figure(picture):
    ImageDraw.Draw(picture).rectangle((300, 20, 315, 60), fill="white")
    return picture


@pytest.mark.parametrize(
    "change",
    [draw_moving_figure, ImageOps.mirror, lambda p: p.convert("L"), lambda p: p.crop((16, 12, 640, 480))],
    ids=["next frame", "mirrored", "black and white", "cropped"],
)
def test_another_photo_of_the_same_scene_is_no_copy(change):
    assert is_same_picture(make_stored_thumbnail(draw_scene(1)), make_stored_thumbnail(draw_scene(1), quality=20))
    assert not is_same_picture(make_stored_thumbnail(draw_scene(1)), make_stored_thumbnail(change(draw_scene(1))))


def test_blank_and_tiny_pictures_are_told_apart(repository, model, add_image):
    add_image("black", Image.new("RGB", (300, 200)))
    add_image("black/small", Image.new("RGB", (150, 100)))
    add_image("white", Image.new("RGB", (300, 200), "white"))
    add_image("dot", Image.new("RGB", (1, 1), "red"))
    add_image("dot/green", Image.new("RGB", (1, 1), (0, 130, 0)))
    assert get_groups(Finder(repository, model)) == [["black", "black/small"]]


def test_the_command_prints_a_line_for_each_group(repository, add_image, capsys):
    add_image("one", draw_scene(1))
    add_image("two", draw_scene(1).resize((320, 240)))
    with pytest.raises(SystemExit, match="0"):
        main(["duplicates", "--model", str(repository.path), "--json"])
    assert {"ids": ["one", "two"]} in [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_real_photos_of_one_subject_stay_apart_from_their_copies(shared_data):
    horses = sorted((shared_data / "corel5k" / "images").glob("1130??.jpg"))
    assert len(horses) > 90
    assert min(measure_duplicate_accuracy(horses, 180, random.Random(5))) >= 0.95
