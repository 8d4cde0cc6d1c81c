"""The jobs that depend on a browser's files, images, dialogs and keys, in Chromium and in Firefox."""

import json

from tests.web.actions import (
    draw_photo,
    format_button_selector,
    get_ids,
    get_image,
    retry_assertions,
    wait_until,
    wait_until_idle,
)


def wait_for_text(page, selector, expected):
    def check():
        assert expected in page.evaluate(f"document.querySelector({json.dumps(selector)})?.textContent ?? ''")

    retry_assertions(check)


def test_a_photo_is_annotated_added_corrected_and_deleted(portable_page, server, tmp_path, request):
    page, name = portable_page, f"{request.node.callspec.id} é#.jpg"
    draw_photo(["snow"]).save(tmp_path / name, quality=90)
    page.goto(f"{server.url}/#/annotate")
    page.set_input_files("input[type=file]", tmp_path / name)
    wait_for_text(page, "[aria-label=Tags] li", "snow")
    wait_until(lambda: page.evaluate("document.querySelector('.subject img').naturalWidth") == 256)
    page.click(format_button_selector("Add to library"))
    wait_for_text(page, ".subject", "In the library")
    [id] = get_ids(server, id_contains=name.removesuffix(".jpg"))

    page.goto(f"{server.url}/#/library?id_contains={request.node.callspec.id}")
    wait_for_text(page, ".selectable .image-id", f"uploads/{name}")
    page.click(".selectable .tile")
    page.click(format_button_selector("Accept snow"))
    page.fill("[aria-label='New label']", "winter")
    page.press("[aria-label='New label']", "Enter")
    wait_for_text(page, "[aria-label='Your labels']", "winter")
    assert get_image(server, id)["tags"] == ["snow", "winter"]
    page.click(format_button_selector("Delete", "//dialog"))
    page.click(format_button_selector("Delete", "//dialog[not(@class)]"))
    wait_for_text(page, "main", "No pictures found")


def test_pictures_are_selected_by_keyboard_and_an_edit_is_undone_after_a_reload(portable_page, server, request):
    page, tag = portable_page, f"keys {request.node.callspec.id}"
    page.goto(f"{server.url}/#/library?sort=id&id_prefix=images/")
    page.press(".selectable .tile", "Space")
    page.press(":focus", "ArrowRight")
    page.press(":focus", "Space")
    wait_for_text(page, ".toolbar", "2 pictures selected")
    page.reload()
    page.fill("[aria-label='Label for the selection']", tag)
    page.press("[aria-label='Label for the selection']", "Enter")
    wait_for_text(page, ".selectable", tag)
    assert get_ids(server, with_tag=tag) == ["images/0000.jpg", "images/0001.jpg"]
    page.click("//nav/a[.='Activity']")
    page.click(".history .row > button")
    wait_until_idle(page)
    assert get_ids(server, with_tag=tag) == []
