"""The write preview, against the dry run of `tagloom write`."""

import re
import shutil
from collections import defaultdict

from playwright.sync_api import expect

from tagloom_training.demo import draw_picture
from tests.support.server import run_tagloom
from tests.support.uploads import run_command
from tests.web.actions import expect_thumbnail, get_json, locate_tiles, post_json, wait_until_idle


def read_dry_run(capsys, *arguments):
    """Return `(sign, label)` -> the names of the photos that gain (+) or lose (-) the label."""
    capsys.readouterr()
    assert not run_command("write", *arguments, "--dry-run")
    names_by_change = defaultdict(set)
    for name, changes in re.findall(r"([^/\n]+\.jpg)\.xmp: ([+-].*)", capsys.readouterr().out):
        for change in changes.split(", "):
            names_by_change[change[0], change[1:]].add(name)
    return names_by_change


def read_shown_counts(page):
    wait_until_idle(page)
    counts = {}
    for section in page.locator("main section.card").all():
        label = section.get_attribute("aria-label").rpartition(" (")[0]
        for heading in section.locator("h3").all_text_contents():
            counts["+" if heading.startswith("Added") else "-", label] = int(heading.split()[-2])
    return counts


def test_the_preview_equals_the_dry_run(page, drawn_model, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))  # Keeps `write` from darktable's library.
    model_directory, photo_directory = shutil.copytree(drawn_model, tmp_path / "model"), tmp_path / "photos"
    photo_directory.mkdir()
    for index in range(16):
        draw_picture(6_000_000 + index)[0].save(photo_directory / f"untagged-{index:02}.jpg", quality=90)
    assert not run_command("sync", photo_directory, "--model", model_directory, "--min-changes", 1000)
    arguments = photo_directory, "--model", model_directory
    with run_tagloom(model_directory) as server:
        ids = get_json(server, "/ids", id_contains="untagged-")["ids"]
        edit = post_json(server, "/feedback", ids=ids[:2], accept=["mistake"])["edit"]
        assert not run_command("write", *(photo_directory / id.rpartition("/")[2] for id in ids[:3]), *arguments[1:])
        post_json(server, f"/history/{edit['id']}/undo")
        post_json(server, "/feedback", ids=ids[4:9], accept=["holiday"])

        expected = read_dry_run(capsys, *arguments)
        assert {("+", "holiday"), ("-", "mistake"), ("+", "tree")} <= set(expected)
        page.goto(f"{server.url}/#/write?id_contains=untagged-")
        assert read_shown_counts(page) == {change: len(names) for change, names in expected.items()}
        added_count = sum(len(names) for (sign, _), names in expected.items() if sign == "+")
        totals = f"{len(set().union(*expected.values()))} pictures would change: {added_count} labels added, 2 taken"
        expect(page.get_by_role("region", name="Totals")).to_contain_text(totals)

        section = page.get_by_role("region", name="tree (tag)")
        section.scroll_into_view_if_needed()
        expect_thumbnail(section.locator(".tile"))
        section.get_by_role("link", name="Check them").click()
        expect(locate_tiles(page)).to_have_count(len(expected["+", "tree"]))
        assert {tile.get_attribute("title").rpartition("/")[2] for tile in locate_tiles(page).all()} == expected[
            "+", "tree"
        ]

        page.go_back()
        page.get_by_role("region", name="holiday (tag)").get_by_role("link", name="Check them").click()
        expect(locate_tiles(page).locator(".badge")).to_have_text(["Labelled"] * len(expected["+", "holiday"]))

        strict = read_dry_run(capsys, *arguments, "--min-precision", 0.99)
        page.goto(f"{server.url}/#/write?id_contains=untagged-")
        page.get_by_label("Minimum precision").select_option("0.99")
        assert read_shown_counts(page) == {change: len(names) for change, names in strict.items()}
