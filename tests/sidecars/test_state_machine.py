"""Random sequences of commands and of a user's edits, judged by an independent model of the photo tools.

Training imports the photos for real and skips only the fit, so that the labels written stay predictable. Set
`TAGLOOM_TEST_SEQUENCES` for a longer run.
"""

import io
import os
import re
import shutil
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture.providers import HypothesisProvider
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from PIL import Image

from tagloom.annotation.tagger import Tagger
from tagloom.connectors.files.keywords import PhotoKeywords
from tagloom.connectors.files.provenance import ProvenanceIndex
from tagloom.connectors.files.target import FilesTarget
from tagloom.connectors.target import TargetOptions
from tagloom.images import compute_photo_identity, find_photos
from tagloom.repository import ModelRepository
from tagloom.repository.transfer import create_backup
from tagloom.writing.policy import WriteOptions, WritePolicy
from tagloom.writing.runner import write_labels
from tagloom_training.pipeline import train
from tagloom_training.pipeline.run import Trainer
from tests.sidecars import photo_tools as tools
from tests.sidecars.album import read_tree, run_command, undo_directory
from tests.sidecars.photo_tools import FIELDS, HIERARCHY, KEYWORD_FIELDS, SUBJECT, TAGS_LIST, TOOLS, Metadata, get_leaf

SEQUENCE_COUNT = int(os.environ.get("TAGLOOM_TEST_SEQUENCES", "20"))
STEP_COUNT = 15
DARKTABLE_VERSION = "darktable:xmp_version"
COLOR_LABELS = {
    (220, 30, 30): ["red"],
    (30, 200, 30): ["Plants|Trees|oak", "green"],
    (30, 30, 220): ["Paris, France", "Places|sea"],
}
MODEL_LABELS = [label for labels in COLOR_LABELS.values() for label in labels]
PARENT_LEVELS = {"Plants", "Trees", "Places"}
LABEL_WORDS = {"red", "oak", "green", "Paris, France", "Paris", "sea"} | PARENT_LEVELS

copy_indexes = st.integers(0, 2)
locations = st.sampled_from(["image", "long", "short"])


def make_jpeg(color, number):
    image = Image.new("RGB", (16, 16), tuple(channel + number % 20 for channel in color))
    image.paste((number * 37 % 256,) * 3, (0, 0, 2 + number % 3, 2))
    image.save(output := io.BytesIO(), "JPEG")
    return output.getvalue()


@dataclass
class Copy:
    """One copy of a picture, with what the user has done to it."""

    path: Path
    identity: str
    typed: dict = field(default_factory=dict)
    """Leaf -> the location where the user typed it and has not deleted it."""
    deleted: set = field(default_factory=set)
    """The leaves that the user deleted from any file."""
    removed_labels: set = field(default_factory=set)
    """The labels that the user removed in a way that leaves evidence."""
    unprovable: set = field(default_factory=set)
    """The labels that another program has left in a file without a marker."""
    has_user_sidecar: bool = False
    has_typed_in_sidecar: bool = False
    is_unseen_copy: bool = False
    ambiguous: set = field(default_factory=set)
    """The leaves whose files would be the same whether the user typed them or tagloom wrote them."""
    darktable_database: tuple | None = None

    def get_path(self, location):
        return dict(zip(["image", "long", "short"], [self.path, *tools.get_sidecar_paths(self.path)], strict=True))[
            location
        ]

    def get_files(self):
        return [path for path in (self.path, *tools.get_sidecar_paths(self.path)) if path.exists()]

    def get_stored_leaves(self):
        return {leaf for path in self.get_files() for leaf in Metadata(path).get_all_leaves()}


class PhotoCollection(RuleBasedStateMachine):
    def __init__(self, template, step_counts):
        super().__init__()
        self.step_counts = step_counts
        self.root = Path(tempfile.mkdtemp(dir=template.parent))
        self.directory, self.model_directory = self.root / "photos", self.root / "model"
        self.directory.mkdir()
        shutil.copytree(template, self.model_directory)
        self.repository = ModelRepository.open(self.model_directory)
        self.numbers, self.copies, self.backup = count(), [], None
        self.feedback, self.deleted_identities = {}, set()
        # Pairs of an identity and a leaf.
        self.ever_removed, self.ever_written, self.ever_typed = set(), set(), set()
        self.is_history_lost = False

    def teardown(self):
        self.step_counts["sequences"] += 1
        self.repository.close()
        shutil.rmtree(self.root)

    @initialize(
        colors=st.lists(st.sampled_from(list(COLOR_LABELS)), min_size=1, max_size=2),
        edits=st.lists(
            st.tuples(copy_indexes, locations, st.sampled_from(["flat", "path", "slash", "field"])), max_size=3
        ),
        tool=st.sampled_from(["none", None, "darktable", "digikam", "lightroom"]),
    )
    def create_photos(self, colors, edits, tool):
        for color in colors:
            self.add_photo(color, self.directory / f"{next(self.numbers)}.jpg")
        for index, location, kind in edits:
            self.edit_field(index, location, FIELDS[0]) if kind == "field" else self.add_keyword(index, location, kind)
        if tool != "none":
            self.write_labels(tool, 0)

    # tagloom's commands

    @rule()
    def train_model(self):
        train(self.directory, self.model_directory, prune=True)
        entries = {entry.id: entry for entry in self.repository.library.get_page(limit=100).entries}
        for copy in self.copies:
            assert (copy.path.name in entries) == (copy.identity not in self.deleted_identities)
            if entry := entries.get(copy.path.name):
                feedback = self.feedback.get(copy.identity, {})
                expected = self.read_learned(copy) | {leaf for leaf in feedback if feedback[leaf]}
                expected -= {leaf for leaf in feedback if not feedback[leaf]}
                assert {label.leaf for label in entry.labels} - expected <= self.get_ever_removed(copy)
                assert expected - {label.leaf for label in entry.labels} <= self.get_ever_removed(copy)
                rejected = {label.leaf for label, is_accepted in entry.feedback.items() if not is_accepted}
                assert copy.removed_labels - feedback.keys() - self.get_typed_leaves(copy) <= rejected
                assert rejected <= self.get_ever_removed(copy) | feedback.keys()

    @rule(tool=st.sampled_from([None, "darktable", "digikam", "lightroom"]), embed_chance=st.integers(0, 11))
    def write_labels(self, tool, embed_chance):
        embed = embed_chance == 11
        tagger = Tagger(self.repository)
        policy = WritePolicy(tagger, WriteOptions(min_precision=0))
        before = self.take_snapshot()
        results = self.run_write(policy, tool=tool, embed=embed)
        self.check_nothing_is_lost(before, results)
        for copy in self.copies:
            (result,) = (result for result in results if result.item.photo.path == copy.path)
            added = {keyword[-1] for change in result.edits for keyword in change.added}
            self.ever_written |= {(copy.identity, leaf) for leaf in added}
            feedback = self.feedback.get(copy.identity, {})
            blocked = copy.removed_labels | {leaf for leaf in feedback if not feedback[leaf]}
            assert not added & blocked
            assert {keyword[-1] for keyword in result.withheld} <= self.get_ever_removed(copy)
            for sidecar in copy.get_files()[1:]:
                assert Metadata(sidecar).get_all_leaves() & blocked <= copy.unprovable | self.get_typed_leaves(copy)
            assert embed or copy.path.read_bytes() == before[copy.path]["content"]
            if tool in TOOLS:
                self.check_labels_are_shown(copy, tool, added)
            if not copy.has_user_sidecar:
                self.check_image_is_not_masked(copy)
                self.check_labels_are_shown(copy, "immich", added)
        tree = read_tree(self.directory)
        # Another encoding changes nothing here, but keeps the run from skipping the photos as up to date.
        encoding = None if embed_chance % 2 else "cp1252"
        (self.run_write(policy, tool=tool, embed=embed, encoding=encoding))
        assert read_tree(self.directory) == tree

    @rule(is_model_named=st.booleans())
    def undo_labels(self, is_model_named):
        before = self.take_snapshot()
        results = undo_directory(self.directory, self.model_directory if is_model_named else None)
        self.check_nothing_is_lost(before, results)
        for copy in self.copies:
            assert not any(Metadata(path).has_marker() for path in copy.get_files())
            assert (
                copy.get_stored_leaves() & LABEL_WORDS <= copy.unprovable | self.get_typed_leaves(copy) | copy.deleted
            )
            assert copy.has_user_sidecar or copy.get_files() == [copy.path]
            # Removals are recorded in the model directory, which a marker can name only until it moves.
            copy.removed_labels &= copy.removed_labels if is_model_named else set()

    @precondition(lambda self: not any(Metadata(path).has_marker() for path in self.directory.iterdir()))
    @rule(tool=st.sampled_from([None, "darktable", "digikam", "lightroom"]))
    def write_and_undo(self, tool):
        tree = read_tree(self.directory)
        self.write_labels(tool, 0)
        self.undo_labels(is_model_named=True)
        assert any(copy.unprovable for copy in self.copies) or read_tree(self.directory) == tree

    @rule(index=copy_indexes, label=st.sampled_from(MODEL_LABELS), is_accepted=st.booleans())
    def give_feedback(self, index, label, is_accepted):
        if id := self.find_library_id(copy := self.get_copy(index)):
            self.repository.library.add_feedback(id, [label] * is_accepted, [label] * (not is_accepted))
            self.feedback.setdefault(copy.identity, {})[get_leaf(label)] = is_accepted

    @rule(index=copy_indexes)
    def delete_from_library(self, index):
        copy = self.get_copy(index)
        others = {other.identity for other in self.copies} - self.deleted_identities - {copy.identity}
        if others and (id := self.find_library_id(copy)):
            library = self.repository.library
            library.delete_images([entry.id for entry in library.get_page().entries if entry.identity == copy.identity])
            assert id not in library.get_rows_by_id([id])
            self.deleted_identities.add(copy.identity)
            self.feedback.pop(copy.identity, None)

    @rule()
    def move_model(self):
        self.repository.close()
        self.model_directory = self.model_directory.rename(self.root / f"model-{next(self.numbers)}")
        self.repository = ModelRepository.open(self.model_directory)

    @precondition(lambda self: not self.backup)
    @rule()
    def back_up_model(self):
        path = self.root / f"backup-{next(self.numbers)}"
        create_backup(self.repository, path)
        feedback = {identity: dict(labels) for identity, labels in self.feedback.items()}
        self.backup = path, feedback, set(self.deleted_identities)

    @precondition(lambda self: self.backup)
    @rule()
    def restore_model(self):
        self.repository.close()
        shutil.rmtree(self.model_directory)
        (path, self.feedback, self.deleted_identities), self.backup = self.backup, None
        self.repository = ModelRepository.open(path.rename(self.model_directory))
        for copy in self.copies:
            copy.removed_labels = set()
            # What only the lost records knew cannot be expected of the restored ones.
            for leaf in copy.unprovable:
                copy.deleted.add(leaf)
                copy.typed.pop(leaf, None)
            copy.deleted |= LABEL_WORDS if copy.darktable_database else set()
        self.is_history_lost = True

    # The user's actions

    @rule(index=copy_indexes)
    def rename_photo(self, index):
        copy, stem = self.get_copy(index), str(next(self.numbers))
        for path in copy.get_files():
            path.rename(path.with_name(path.name.replace(copy.path.stem, stem, 1)))
        copy.path = copy.path.with_stem(stem)

    @precondition(lambda self: len(self.copies) < 3)
    @rule(index=copy_indexes, has_sidecars=st.booleans())
    def copy_photo(self, index, has_sidecars):
        original, stem = self.get_copy(index), str(next(self.numbers))
        for path in original.get_files()[: None if has_sidecars else 1]:
            shutil.copyfile(path, path.with_name(path.name.replace(original.path.stem, stem, 1)))
        typed = {leaf: location for leaf, location in original.typed.items() if has_sidecars or location == "image"}
        copy = Copy(original.path.with_stem(stem), original.identity, typed, set(original.deleted))
        copy.unprovable, copy.has_user_sidecar = set(original.unprovable), has_sidecars and original.has_user_sidecar
        copy.has_typed_in_sidecar = has_sidecars and original.has_typed_in_sidecar
        copy.is_unseen_copy = True
        copy.ambiguous = original.ambiguous | {leaf for leaf in typed if (copy.identity, leaf) in self.ever_written}
        self.copies.append(copy)

    @precondition(lambda self: len(self.copies) > 1)
    @rule(index=copy_indexes, color=st.none() | st.sampled_from(list(COLOR_LABELS)))
    def delete_photo(self, index, color):
        """Delete a photo's files. With `color`, a different picture takes its name."""
        copy = self.get_copy(index)
        if color or {other.identity for other in self.copies if other is not copy} - self.deleted_identities:
            self.copies.remove(copy)
            for path in copy.get_files():
                path.unlink()
            if color:
                self.add_photo(color, copy.path)

    @rule(index=copy_indexes, location=locations, name=st.sampled_from(FIELDS))
    def edit_field(self, index, location, name):
        metadata = self.open_for_editing(self.get_copy(index), location)
        metadata.set_values(name, [str(next(self.numbers))])
        metadata.save()

    @rule(index=copy_indexes, location=locations, kind=st.sampled_from(["flat", "path", "slash", "label"]))
    def add_keyword(self, index, location, kind):
        copy, word = self.get_copy(index), f"word{next(self.numbers)}"
        keyword = {"flat": word, "path": f"People|{word}", "slash": "AC/DC", "label": "red"}[kind]
        # Nothing distinguishes a typed label from the one that tagloom wrote to this picture and an editor moved.
        if (
            get_leaf(keyword) in copy.get_stored_leaves() | copy.deleted
            or (copy.identity, keyword) in self.ever_written
        ):
            return
        metadata = self.open_for_editing(copy, location)
        if kind == "path" and not metadata.get_values(HIERARCHY):
            metadata.set_values(HIERARCHY, metadata.get_values(SUBJECT))
        for name in (SUBJECT, HIERARCHY)[: 2 if kind == "path" else 1]:
            metadata.set_keywords(name, [*metadata.get_keywords(name), keyword])
        metadata.save()
        copy.typed[get_leaf(keyword)] = location
        copy.has_typed_in_sidecar |= location != "image"
        self.ever_typed.add((copy.identity, get_leaf(keyword)))

    @rule(index=copy_indexes, location=locations, choice=st.integers(0, 5))
    def remove_keyword(self, index, location, choice):
        copy = self.get_copy(index)
        metadata = Metadata(copy.get_path(location))
        if leaves := metadata.get_values(SUBJECT):
            leaf = leaves[choice % len(leaves)]
            is_label = leaf in map(get_leaf, metadata.get_values("tagloom:Added"))
            for name in KEYWORD_FIELDS:
                metadata.set_keywords(name, [item for item in metadata.get_keywords(name) if get_leaf(item) != leaf])
            metadata.save()
            self.note_deletion(copy, leaf)
            copy.has_user_sidecar |= location != "image" and not is_label
            if is_label and not metadata.get_values(DARKTABLE_VERSION) and leaf not in copy.unprovable:
                copy.removed_labels.add(leaf)

    @rule(index=copy_indexes, choice=st.none() | st.integers(0, 5))
    def edit_in_immich(self, index, choice):
        """Add a tag, or with `choice` remove one, after Immich has read the files."""
        copy = self.get_copy(index)
        keywords = tools.read_view(copy.path, "immich")[0]
        if choice is None:
            keywords.append(f"word{next(self.numbers)}")
        elif keywords:
            self.note_deletion(copy, get_leaf(keywords.pop(choice % len(keywords))))
        tools.save_from_immich(copy.path, keywords)
        copy.ambiguous |= PARENT_LEVELS.intersection(keywords)  # The file is the same as if the user had assigned them.
        self.note_user_sidecar(copy, tools.find_sidecar(copy.path, "immich"))

    @rule(index=copy_indexes, is_reread=st.booleans())
    def save_in_darktable(self, index, is_reread):
        """Overwrite the sidecar from darktable's database, which may predate the labels in it."""
        copy = self.get_copy(index)
        if is_reread or not copy.darktable_database:
            copy.darktable_database = tools.read_view(copy.path, "darktable")
        path = copy.get_path("long")
        leaves = set(Metadata(path).get_values(SUBJECT))
        tools.save_from_darktable(copy.path, *copy.darktable_database)
        current = set(Metadata(path).get_values(SUBJECT))
        for leaf in leaves - current - (LABEL_WORDS - copy.typed.keys()):
            self.note_deletion(copy, leaf)
        copy.removed_labels = set()  # One that tagloom has not seen yet now looks like an overwrite.
        self.note_user_sidecar(copy, path)
        copy.unprovable |= (current - leaves) & LABEL_WORDS if not is_reread else set()

    @rule(index=copy_indexes, location=locations)
    def drop_marker(self, index, location):
        copy = self.get_copy(index)
        if (metadata := Metadata(copy.get_path(location))).has_marker():
            metadata.drop_marker()
            metadata.save()
            copy.removed_labels = set()
            self.note_user_sidecar(copy, metadata.path)

    @rule(index=copy_indexes)
    def move_keywords_into_image(self, index):
        copy = self.get_copy(index)
        if sidecar := tools.find_sidecar(copy.path, "darktable"):
            image = Metadata(copy.path)
            image.set_values(SUBJECT, image.get_values(SUBJECT) + Metadata(sidecar).get_values(SUBJECT))
            image.save()
            copy.unprovable |= image.get_all_leaves() & LABEL_WORDS
            copy.removed_labels -= image.get_all_leaves()

    # The oracle

    @invariant()
    def check_learned_keywords(self):
        self.step_counts["steps"] += 1
        for copy in self.copies:
            # A user can type a single label into the sidecar of a copy that tagloom has no record of.
            for sidecar in map(Metadata, copy.get_files()[1:] if copy.is_unseen_copy else ()):
                leaves = sidecar.get_all_leaves() & LABEL_WORDS
                copy.ambiguous |= leaves if not sidecar.has_marker() and len(leaves - PARENT_LEVELS) <= 1 else set()
            learned = self.read_learned(copy)
            excused = self.get_typed_leaves(copy) | (copy.unprovable if self.is_history_lost else set())
            assert learned & LABEL_WORDS <= excused | copy.ambiguous
            # The user's own sidecar overrides the keywords in the image.
            typed = {leaf for leaf, location in copy.typed.items() if location != "image" or not copy.has_user_sidecar}
            assert typed - copy.deleted - copy.ambiguous <= learned

    def run_write(self, policy, **options):
        with FilesTarget([self.directory], self.repository, TargetOptions(**options)) as target:
            return list(write_labels(target, policy))

    def take_snapshot(self):
        return {
            copy.path: {
                "content": copy.path.read_bytes(),
                "learned": self.read_learned(copy),
                "views": {tool: tools.read_view(copy.path, tool) for tool in TOOLS},
                "sidecars": {tool: tools.find_sidecar(copy.path, tool) for tool in TOOLS},
                "fields": [Metadata(path) for path in copy.get_files()],
            }
            for copy in self.copies
        }

    def check_nothing_is_lost(self, snapshot, results):
        assert [result.error for result in results] == [None] * len(self.copies)
        for copy in self.copies:
            before, copy.is_unseen_copy = snapshot[copy.path], False
            assert compute_photo_identity(copy.path) == copy.identity
            assert before["learned"] - copy.deleted - copy.ambiguous <= self.read_learned(copy)
            for leaf, location in copy.typed.items():
                assert leaf in Metadata(copy.get_path(location)).get_all_leaves()
            for tool, (old_keywords, old_fields) in before["views"].items():
                keywords, fields = tools.read_view(copy.path, tool)
                own = set(map(get_leaf, old_keywords)) - (LABEL_WORDS - copy.typed.keys()) - copy.deleted
                shown = set(map(get_leaf, keywords))
                # In a `TagsList` without a flat field beside it, the slash separates two levels.
                shown |= {"AC/DC"} if "AC|DC" in keywords else set()
                assert own - self.find_withdrawn_copies(copy, before, tool) <= shown, tool
                for name, value in old_fields.items():
                    # Values are serial numbers. A copy may give way only to a value of another file.
                    others = {other for metadata in before["fields"] for other in metadata.get_values(name)}
                    sidecar = before["sidecars"][tool]
                    is_uncovered = copy.has_user_sidecar and sidecar and not sidecar.exists()
                    if self.is_unmasked(copy, before, tool, name):
                        continue
                    assert fields.get(name) == value or (
                        (fields.get(name) in others or is_uncovered) and self.is_copied(before, name, value)
                    ), tool

    @staticmethod
    def find_withdrawn_copies(copy, before, tool):
        """Return the keywords that `tool` showed only as tagloom's copies, which tagloom may take back."""
        # The image's keywords yield to a sidecar in which the user has typed some, except in Immich.
        is_overridden = tool != "immich" and copy.has_typed_in_sidecar
        leaves = Metadata(copy.path).get_all_leaves() if is_overridden or copy.get_files() == [copy.path] else set()
        leaves |= PhotoCollection.find_overridden_leaves(copy, before) if tool == "immich" else set()
        for metadata in before["fields"] if copy.has_user_sidecar else ():
            if Metadata(metadata.path).has_marker() or metadata.path not in {before["sidecars"][tool], copy.path}:
                continue
            if not (metadata.path.exists() and metadata.get_values("tagloom:Created")):
                leaves |= set(map(get_leaf, metadata.get_values("tagloom:Carried")))
            for item in metadata.get_values("tagloom:Mirrored"):
                leaves.add("AC/DC" if item.endswith("AC/DC") else re.split("[:/|]", item)[-1])
        return leaves

    @staticmethod
    def find_overridden_leaves(copy, before):
        """Return the image's keywords that the user's sidecar would hide from Immich without tagloom."""
        image, *sidecars = before["fields"]
        typed = {leaf for leaf, location in copy.typed.items() if location != "image"}
        listed = {leaf for sidecar in sidecars for leaf in sidecar.get_unmirrored_leaves(TAGS_LIST)}
        for name in KEYWORD_FIELDS:
            if any(typed & sidecar.get_unmirrored_leaves(name) for sidecar in sidecars):
                return image.get_all_leaves() - listed
            if typed and (shown := image.get_unmirrored_leaves(name) - LABEL_WORDS):
                return image.get_all_leaves() - shown - listed
        return set()

    @staticmethod
    def is_unmasked(copy, before, tool, name):
        """Return whether `tool` now shows the field `name` of the user's sidecar, which tagloom's sidecar lacked."""
        values = {metadata.path: metadata.get_values(name) for metadata in before["fields"][1:]}
        own_values = values.pop(path := before["sidecars"][tool], None)
        is_created = any(item.path == path and item.get_values("tagloom:Created") for item in before["fields"])
        return is_created and not own_values and [tools.read_view(copy.path, tool)[1].get(name)] in values.values()

    @staticmethod
    def is_copied(before, name, value):
        """Return whether a sidecar had `value` only as tagloom's copy."""
        local_name = "}" + name.partition(":")[2]
        return any(
            metadata.get_values(name) == [value]
            and any(item.endswith(local_name) for item in metadata.get_values("tagloom:Copied"))
            for metadata in before["fields"]
        )

    @staticmethod
    def check_labels_are_shown(copy, tool, labels):
        shown = set(map(get_leaf, tools.read_view(copy.path, tool)[0]))
        # darktable has cut the labels in a sidecar that it saved at their first comma.
        is_cut = (sidecar := tools.find_sidecar(copy.path, tool)) and Metadata(sidecar).get_values(DARKTABLE_VERSION)
        assert all(label in shown or (is_cut and label.partition(",")[0] in shown) for label in labels), tool

    def check_image_is_not_masked(self, copy):
        image = Metadata(copy.path)
        for tool in TOOLS if len(copy.get_files()) > 1 else ():
            keywords, fields = tools.read_view(copy.path, tool)
            assert fields == {name: values[0] for name in FIELDS if (values := image.get_values(name))}, tool
            assert set(map(get_leaf, keywords)) - LABEL_WORDS == image.get_all_leaves() - LABEL_WORDS, tool

    def read_learned(self, copy):
        index = ProvenanceIndex(self.repository.library.provenance.read_records())
        return {keyword[-1] for keyword in PhotoKeywords.read(*find_photos(copy.path), index).get_user_keywords()}

    def add_photo(self, color, path):
        path.write_bytes(make_jpeg(color, next(self.numbers)))
        self.copies.append(Copy(path, compute_photo_identity(path)))

    def get_copy(self, index):
        return self.copies[index % len(self.copies)]

    def get_typed_leaves(self, copy):
        return {leaf for leaf in LABEL_WORDS if leaf in copy.typed or (copy.identity, leaf) in self.ever_typed}

    def get_ever_removed(self, copy):
        return {leaf for identity, leaf in self.ever_removed if identity == copy.identity}

    def find_library_id(self, copy):
        entries = self.repository.library.get_page().entries
        return next((entry.id for entry in entries if entry.identity == copy.identity), None)

    def note_deletion(self, copy, leaf):
        copy.deleted.add(leaf)
        copy.typed.pop(leaf, None)
        self.ever_removed |= {(copy.identity, leaf), (copy.identity, "Paris, France" if leaf == "Paris" else leaf)}

    def note_user_sidecar(self, copy, path):
        copy.has_user_sidecar |= path != copy.path
        if not (metadata := Metadata(path)).has_marker():
            copy.unprovable |= metadata.get_all_leaves() & LABEL_WORDS

    def open_for_editing(self, copy, location):
        copy.has_user_sidecar |= location != "image"
        return Metadata(copy.get_path(location))


@pytest.fixture(scope="module")
def template_model(tmp_path_factory):
    """An exported model that tells three colours apart, with an empty library."""
    root = tmp_path_factory.mktemp("state-machine")
    (root / "examples").mkdir()
    for number in range(45):
        color = list(COLOR_LABELS)[number % 3]
        (path := root / f"examples/{number}.jpg").write_bytes(make_jpeg(color, number))
        metadata = Metadata(path)
        for name in (SUBJECT, HIERARCHY):
            metadata.set_keywords(name, COLOR_LABELS[color])
        metadata.save()
    train(root / "examples", root / "trained", features="color")
    assert run_command("export", root / "template", "--model", root / "trained") == 0
    with ModelRepository.open(root / "template") as repository:
        assert repository.library.count_images() == 0
    return root / "template"


@pytest.mark.usefixtures("exiftool")
def test_no_sequence_loses_hides_or_mislearns_a_keyword(template_model, monkeypatch):
    monkeypatch.setattr(Trainer, "fit_version", lambda trainer, *_, **__: trainer.current_model)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    # Hypothesis also draws the literals of all imported modules, so the other tests would change a seed's sequences.
    monkeypatch.setattr(HypothesisProvider, "_maybe_draw_constant", lambda *_, **__: None)
    step_counts = Counter()

    @seed(int(os.environ.get("TAGLOOM_TEST_SEED", "0")))
    def create_machine():
        return PhotoCollection(template_model, step_counts)

    options = settings(
        max_examples=SEQUENCE_COUNT,
        stateful_step_count=STEP_COUNT,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    run_state_machine_as_test(create_machine, settings=options)
    print(dict(step_counts))
    assert step_counts["sequences"] >= SEQUENCE_COUNT
