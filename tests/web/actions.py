"""Test data and user actions for the page's tests."""

import itertools
from urllib.parse import quote

from playwright.sync_api import expect

from tagloom_training.demo import draw_picture
from tests.support.sample_files import save_to_bytes

_seeds = itertools.count(4_000_000)


def draw_photo(tags):
    """Return a new drawn image that shows exactly `tags`."""
    return next(image for image, drawn_tags, _ in map(draw_picture, _seeds) if drawn_tags == tags)


def make_file(image, name="photo.jpg", format="JPEG", **options):
    return {"name": name, "mimeType": "image/jpeg", "buffer": save_to_bytes(image, format, quality=90, **options)}


def add_image(server, id, image, tags=()):
    files = {"file": make_file(image)["buffer"]}
    server.client.post("/images", files=files, data={"id": id, "tag": list(tags)}).raise_for_status()


def get_image(server, id):
    return server.client.get(f"/images/{quote(id, safe='')}").json()


def get_ids(server, **filters):
    return server.client.get("/ids", params=filters).raise_for_status().json()["ids"]


def get_edit_count(server):
    return server.client.get("/history").json()["total"]


def choose_files(page, button_name, files):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name=button_name).click()
    chooser.value.set_files(files)


def click_button(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def submit_search(page, text):
    page.get_by_role("searchbox").fill(text)
    page.get_by_role("searchbox").press("Enter")


def locate_tiles(page):
    return page.get_by_role("list", name="Pictures", exact=True).locator(".tile")


def expect_thumbnail(tiles):
    expect(tiles.first.locator("img")).to_have_js_property("naturalWidth", 256)
