"""Test data and user actions for the page's tests."""

import itertools
import time
from urllib.parse import quote

from playwright.sync_api import expect

from tagloom_training.demo import draw_picture
from tests.support.sample_files import save_to_bytes

TIMEOUT_SECONDS = 60

_seeds = itertools.count(4_000_000)


def draw_photo(tags):
    """Return a new drawn image that shows exactly `tags`."""
    return next(image for image, drawn_tags, _ in map(draw_picture, _seeds) if drawn_tags == tags)


def make_file(image, name="photo.jpg", format="JPEG", **options):
    return {"name": name, "mimeType": "image/jpeg", "buffer": save_to_bytes(image, format, quality=90, **options)}


def add_image(server, id, image, tags=(), concepts=()):
    files = {"file": make_file(image)["buffer"]}
    form = {"id": id, "tag": list(tags), "concept": list(concepts)}
    server.client.post("/images", files=files, data=form).raise_for_status()


def get_json(server, path, **parameters):
    return server.client.get(path, params=parameters).raise_for_status().json()


def post_json(server, path, **body):
    return server.client.post(path, json=body or None).raise_for_status().json()


def delete_image(server, id):
    server.client.delete(f"/images/{quote(id, safe='')}").raise_for_status()


def retrain_model(server):
    """Train and serve a new version."""
    server.client.post("/train", params={"force": True}).raise_for_status()
    wait_until(lambda: get_json(server, "/train")["state"] != "running", timeout_seconds=300)
    assert get_json(server, "/train")["state"] == "done"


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


def retry_assertions(check, timeout_seconds=TIMEOUT_SECONDS):
    """Return `check()` as soon as it raises no AssertionError."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        try:
            return check()
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.15)


def wait_until(predicate, timeout_seconds=TIMEOUT_SECONDS):
    def check():
        assert predicate()

    retry_assertions(check, timeout_seconds)


def wait_until_idle(page):
    """Wait until no edit is pending, and every displayed query has its result."""
    wait_until(lambda: page.evaluate("document.body.dataset.state") == "idle")


def format_button_selector(name, scope=""):
    """An XPath selector for the first button with this text or label, within the XPath `scope`."""
    return f"({scope}//button[normalize-space(text())='{name}' or @aria-label='{name}'])[1]"
