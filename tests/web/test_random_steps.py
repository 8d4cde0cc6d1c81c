"""Seeded random steps across the views, in Chromium and Firefox. After each one, the screen must agree with the API.

`WEB_SEEDS="3 4 5" pytest tests/web/test_random_steps.py` runs other sequences.
"""

import os
import random
import re
import shutil
from urllib.parse import quote

import pytest

from tagloom_training.demo import draw_picture
from tests.support.server import run_tagloom
from tests.web.actions import (
    add_image,
    delete_image,
    format_button_selector,
    get_edit_count,
    get_json,
    post_json,
    retrain_model,
    retry_assertions,
    wait_until_idle,
)

SEEDS = os.environ.get("WEB_SEEDS", "1").split()
STEPS_PER_VISIT = 3
STEP_COUNT = 42
PREFIX = "random/"
TAGS = "sea", "grass", "sand", "snow", "tree", "house", "balloon"
VIEW_URLS = {
    "library": f"library?id_prefix={PREFIX}&sort=id",
    "untagged": f"library?id_prefix={PREFIX}&sort=id&untagged=true",
    "review": f"review?id_prefix={PREFIX}",
    "audit": f"audit?id_prefix={PREFIX}",
    "label": f"label?name=tree&kind=tag&id_prefix={PREFIX}",
    "labels": "labels?sort=name",
    "activity": "activity?",
}
READ_SCREEN = """(() => {
    const readAll = (selector, read) => [...document.querySelectorAll(selector)].map(read);
    const readText = (selector, scope = document) => scope.querySelector(selector)?.textContent ?? null;
    return {
        state: document.body.dataset.state ?? null,
        heading: readText(".notice h2"),
        footer: readText("footer"),
        alert: readText("[role=alert]"),
        toast: readText("#toast span"),
        has_toast_undo: readText("#toast button") !== null,
        selection: readText(".toolbar [role=status]"),
        tiles: readAll(".selectable > li", (item) => ({
            id: item.querySelector(".tile").title,
            caption: readText(".labels", item) ?? "",
            checked: item.querySelector("input").checked,
        })),
        questions: readAll(".question", (item) => ({
            id: readText(".image-id", item), label: readText("h2 strong", item), text: readText(".verdict", item),
        })),
        findings: readAll(".findings > li", (item) => ({
            id: readText(".image-id", item),
            label: readText("h2 strong", item),
            answer: readText(".answer", item),
            button_count: item.querySelectorAll("button:not(.tile)").length,
        })),
        rows: readAll("tbody tr", (row) => [readText("a", row), Number(readText("td", row))]),
        edits: readAll(".history > li", (item) => [readText(".summary", item), readText(".row > button", item)]),
    };
})()"""


def get_verdict(image, label):
    if label in image["rejected"] + image["rejected_concepts"]:
        return "rejected"
    if label in image["accepted"] + image["accepted_concepts"]:
        return "accepted"
    return "given" if label in image["tags"] + image["concepts"] else None


class RandomUser:
    """Works in the page, while another program edits the same library through the API."""

    def __init__(self, page, server, seed):
        self.page, self.server, self.random = page, server, random.Random(seed)
        self.view, self.screen = None, None
        self.press_count = 0

    def read_images(self, **filters):
        results = get_json(self.server, "/images", id_prefix=PREFIX, limit=100, **filters)["results"]
        return {image["id"]: image for image in results}

    def read_labels(self):
        return get_json(self.server, "/labels", untrained=True)["labels"]

    def choose_tag(self):
        return self.random.choice([label["name"] for label in self.read_labels() if label["kind"] == "tag"])

    # The oracle.

    def check_screen(self):
        self.screen = screen = self.page.evaluate(READ_SCREEN)
        assert (screen["state"], screen["alert"]) == ("idle", None)
        assert get_json(self.server, "/state")["model"] in screen["footer"]
        getattr(self, f"check_{self.view}")()

    def check_library(self, **filters):
        expected = [
            (id, ", ".join(image["concepts"] + image["tags"])) for id, image in self.read_images(**filters).items()
        ]
        assert [(tile["id"], tile["caption"]) for tile in self.screen["tiles"]] == expected
        self.check_selection_count()

    def check_untagged(self):
        self.check_library(untagged=True)

    def check_selection_count(self):
        assert int((self.screen["selection"] or "0").split()[0]) == len(self.get_checked_ids())

    def check_review(self):
        assert self.screen["questions"] or self.screen["heading"]
        for question in self.screen["questions"]:
            assert question["label"] in [label["name"] for label in self.read_labels()]
            image = self.read_images().get(question["id"])
            assert image
            expected = {"accepted": "yes", "rejected": "no", "given": "label"}.get(
                get_verdict(image, question["label"])
            )
            shown = re.search(r"(?:answered|has this) (\w+)", question["text"])
            assert (shown and shown[1]) == expected

    def check_audit(self):
        findings = get_json(self.server, "/audit", id_prefix=PREFIX, per_label=4, min_score=0.2, top_k=48)["results"]
        open_cards = [(card["id"], card["label"]) for card in self.screen["findings"] if not card["answer"]]
        assert sorted(open_cards) == sorted((finding["id"], finding["label"]) for finding in findings)
        images = self.read_images()
        for card in self.screen["findings"]:
            if card["answer"]:
                assert card["id"] in images
                expected = "rejected" if card["answer"] == "Rejected" else "accepted"
                assert get_verdict(images[card["id"]], card["label"]) == expected

    def check_label(self):
        exists = any(label["name"] == "tree" for label in self.read_labels())
        assert (self.screen["heading"] != "No such label") == exists
        images = self.read_images()
        for tile in self.screen["tiles"]:
            assert tile["id"] in images
            assert get_verdict(images[tile["id"]], "tree") is None
        self.check_selection_count()

    def check_labels(self):
        expected = [[label["name"], label["library_count"]] for label in self.read_labels()]
        assert sorted(self.screen["rows"]) == sorted(expected)

    def check_activity(self):
        edits = get_json(self.server, "/history", limit=48)["results"]
        is_undoable = [edit["undoable"] and edit["summary"] != "Changed nothing" for edit in edits]
        buttons = [
            "Undo" if flag else "Undone" if edit["undone"] else None
            for edit, flag in zip(edits, is_undoable, strict=True)
        ]
        assert self.screen["edits"] == [[edit["summary"], button] for edit, button in zip(edits, buttons, strict=True)]

    def get_checked_ids(self):
        return {tile["id"] for tile in self.screen["tiles"] if tile["checked"]}

    def press_button(self, selector, target_ids):
        """Assert that the press is one edit, changes only `target_ids`, and reports how many it changed."""
        images_before, edit_count = self.read_images(), get_edit_count(self.server)
        self.page.click(selector)
        wait_until_idle(self.page)
        changed_ids = {id for id, image in self.read_images().items() if image != images_before[id]}
        toast = self.page.evaluate(READ_SCREEN)["toast"]
        assert changed_ids <= set(target_ids), toast
        assert sum(map(int, re.findall(r"on (\d+) image", toast))) == len(changed_ids), toast
        assert get_edit_count(self.server) - edit_count in ({1} if changed_ids else {0, 1})
        self.press_count += 1

    # Steps in the page.

    def open_view(self, view):
        self.view = view
        self.page.goto(f"{self.server.url}/#/{VIEW_URLS[view]}")

    def reload_page(self):
        self.page.reload()

    def edit_in_view(self):
        getattr(self, f"edit_in_{self.view}")()

    def toggle_tiles(self):
        for tile in self.random.sample(self.screen["tiles"], min(2, len(self.screen["tiles"]))):
            self.page.click(f"input[aria-label='Select {tile['id']}']")
        retry_assertions(self.check_screen)

    def edit_in_library(self, actions=("Add", "Add", "Reject", "Remove")):
        self.toggle_tiles()
        if checked_ids := self.get_checked_ids():
            self.page.fill("[aria-label='Label for the selection']", self.random.choice([*TAGS, "night", "picked"]))
            self.press_button(format_button_selector(self.random.choice(actions)), checked_ids)

    def edit_in_untagged(self):
        self.edit_in_library(["Add"])

    def edit_in_review(self):
        for question in self.screen["questions"]:
            action = self.random.choice(["Yes", "No", "Yes", "No", "Skip", "Back"])
            if action in {"Yes", "No"}:
                self.press_button(format_button_selector(action), [question["id"]])
            else:
                self.page.press("nav a", action[0].lower())

    def edit_in_audit(self):
        if cards := [(index, card) for index, card in enumerate(self.screen["findings"]) if card["button_count"]]:
            index, card = self.random.choice(cards)
            position = self.random.randint(1, card["button_count"])
            selector = f".findings > li:nth-child({index + 1}) .row > button:nth-of-type({position})"
            if card["answer"]:
                self.page.click(selector)
            else:
                self.press_button(selector, [card["id"]])

    def edit_in_label(self):
        self.toggle_tiles()
        if self.screen["tiles"]:
            self.press_button(".toolbar .actions > :last-child", [tile["id"] for tile in self.screen["tiles"]])

    def edit_in_labels(self):
        name = self.choose_tag()
        if self.random.random() < 0.3:
            self.page.click(format_button_selector(f"Delete {name}"))
            self.page.click(format_button_selector("Delete", "//dialog"))
        else:
            self.page.click(format_button_selector(f"Rename {name}"))
            self.page.fill("dialog input", self.random.choice([f"{name}x", self.choose_tag()]))
            self.page.press("dialog input", "Enter")

    def edit_in_activity(self):
        if indexes := [index for index, (_, button) in enumerate(self.screen["edits"]) if button == "Undo"]:
            self.page.click(f".history > li:nth-child({self.random.choice(indexes) + 1}) .row > button")

    def undo_from_toast(self):
        self.page.evaluate("document.querySelector('#toast button')?.click()")  # It may time out at any moment.

    # Steps of the other program. They prefer what is on screen.

    def get_shown_items(self):
        tiles = [tile for tile in self.screen["tiles"] if tile["checked"]] or self.screen["tiles"]
        findings = [card for card in self.screen["findings"] if card["answer"]] or self.screen["findings"]
        return self.screen["questions"] + findings + tiles

    def choose_shown_item(self):
        item = self.random.choice(self.get_shown_items() or [*self.read_images().values()])
        tags = [label["name"] for label in self.read_labels() if label["kind"] == "tag"]
        return item["id"], item["label"] if item.get("label") in tags else self.choose_tag()

    def give_feedback(self):
        id, tag = self.choose_shown_item()
        post_json(self.server, "/feedback", id=id, **{self.random.choice(["accept", "reject", "clear"]): [tag]})

    def rename_label(self):
        tag = self.choose_shown_item()[1]
        post_json(self.server, "/labels/rename", **{"from": tag, "to": f"{tag}y"})

    def delete_label(self):
        self.server.client.delete(f"/labels/{quote(self.choose_shown_item()[1])}").raise_for_status()

    def delete_shown_image(self):
        delete_image(self.server, self.choose_shown_item()[0])

    def undo_edit(self):
        if edits := [edit for edit in get_json(self.server, "/history", limit=4)["results"] if edit["undoable"]]:
            assert self.server.client.post(f"/history/{self.random.choice(edits)['id']}/undo").status_code in {200, 409}

    def run_steps(self):
        weights = {
            self.edit_in_view: 4,
            self.undo_from_toast: 2,
            self.reload_page: 1,
            self.give_feedback: 1,
            self.undo_edit: 1,
            self.delete_shown_image: 1,
            self.rename_label: 0.7,
            self.delete_label: 0.3,
        }
        views = []
        for index in range(STEP_COUNT):
            if index % STEPS_PER_VISIT == 0:  # Every view is visited before any is visited again.
                views = views or self.random.sample(list(VIEW_URLS), len(VIEW_URLS))
                self.open_view(views.pop())
                retry_assertions(self.check_screen)
            if index == STEP_COUNT // 2 + 1:
                retrain_model(self.server)
                retry_assertions(self.check_screen)
            [step] = self.random.choices(list(weights), list(weights.values()))
            if index % STEPS_PER_VISIT == 0:  # Gives the view a state for the later steps to invalidate.
                step = self.edit_in_view
            print(index, self.view, step.__name__)
            step()
            wait_until_idle(self.page)
            retry_assertions(self.check_screen)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_screen_agrees_with_the_api_after_every_step(portable_page, drawn_model, tmp_path, request, seed):
    with run_tagloom(shutil.copytree(drawn_model, tmp_path / "model")) as server:
        for index in range(24):
            image, tags, _ = draw_picture(5_000_000 + index)
            wrong_tags = [*tags[1:], TAGS[(TAGS.index(tags[0]) + 1) % 4]]
            add_image(server, f"{PREFIX}{index:02}", image, wrong_tags if index % 3 == 0 else [])
        user = RandomUser(portable_page, server, request.node.callspec.id)  # The browser's name and `seed`.
        user.run_steps()
        assert user.press_count >= 3
