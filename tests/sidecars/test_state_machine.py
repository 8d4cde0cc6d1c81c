"""Random sequences of commands and of a user's edits, judged by an independent model of the photo tools.

Training imports the photos for real and skips only the fit, so that the labels written stay predictable. A refit
switches between two versions that were trained beforehand. Set `TAGLOOM_TEST_SEQUENCES` for a longer run.
"""

import os
import shutil
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager
from copy import deepcopy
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

from tagloom.annotation.tagger import Tagger
from tagloom.connectors.files.keywords import PhotoKeywords
from tagloom.connectors.files.provenance import ProvenanceIndex
from tagloom.connectors.immich.records import remove_immich_labels
from tagloom.connectors.registry import open_targets
from tagloom.connectors.source import SourceImage
from tagloom.connectors.target import TargetOptions
from tagloom.images import compute_photo_identity, find_photos
from tagloom.repository import ModelRepository
from tagloom.repository.transfer import create_backup
from tagloom.writing.policy import WriteOptions, WritePolicy
from tagloom.writing.runner import undo_labels, write_labels
from tagloom_training.pipeline import train
from tagloom_training.pipeline.run import Trainer
from tagloom_training.pipeline.sync import SyncOptions, SyncPass
from tests.sidecars import oracle
from tests.sidecars import photo_tools as tools
from tests.sidecars.album import read_tree, undo_directory
from tests.sidecars.oracle import DARKTABLE_VERSION, LABEL_WORDS, LOCATIONS, PARENT_LEVELS, Copy, Snapshot
from tests.sidecars.photo_tools import FIELDS, HIERARCHY, KEYWORD_FIELDS, SUBJECT, TOOLS, Metadata, get_leaf, make_jpeg
from tests.support.immich import StandInImmich, run_immich

SEQUENCE_COUNT = int(os.environ.get("TAGLOOM_TEST_SEQUENCES", "20"))
STEP_COUNT = 15
COLOR_LABELS = {
    (220, 30, 30): ["red"],
    (30, 200, 30): ["Plants|Trees|oak", "green"],
    (30, 30, 220): ["Paris, France", "Places|sea"],
}
REFITTED_LABELS = {"Places|sea": "Places|lake"}
FEEDBACK_LABELS = ["red", "Plants|Trees|oak", "Paris, France", "Places|sea"]
OBSERVERS = [("train_model",), ("write_labels", None, 0), ("undo_labels", True)]
WRITE_OPTIONS = WriteOptions(min_precision=0)

copy_indexes = st.integers(0, 2)
locations = st.sampled_from(LOCATIONS)
tool_names = st.sampled_from([None, "darktable", "digikam", "lightroom", "immich"])


class PhotoCollection(RuleBasedStateMachine):
    def __init__(self, template, step_counts):
        super().__init__()
        self.step_counts, self.resources = step_counts, ExitStack()
        self.root = Path(tempfile.mkdtemp(dir=template.parent))
        self.directory, self.model_directory = self.root / "photos", self.root / "model"
        self.directory.mkdir()
        shutil.copytree(template, self.model_directory)
        self.repository = ModelRepository.open(self.model_directory)
        self.numbers, self.copies, self.backup, self.immich = count(), [], None, None
        self.feedback, self.deleted_identities = {}, set()
        self.is_refitted, self.green_name, self.label_edit = False, "green", None
        # Pairs of an identity and a leaf.
        self.ever_removed, self.ever_written, self.ever_typed = set(), set(), set()
        self.is_history_lost = False

    def teardown(self):
        self.step_counts["sequences"] += 1
        self.resources.close()
        self.repository.close()
        shutil.rmtree(self.root)

    @initialize(
        colors=st.lists(st.sampled_from(list(COLOR_LABELS)), min_size=1, max_size=2),
        edits=st.lists(
            st.tuples(copy_indexes, locations, st.sampled_from(["flat", "path", "slash", "field"])), max_size=3
        ),
        tool=st.sampled_from(["none", None, "darktable", "digikam", "lightroom"]),
        immich=st.sampled_from([None, None, "scanned", "written"]),
    )
    def create_photos(self, colors, edits, tool, immich):
        for color in colors:
            self.add_photo(color, self.directory / f"{next(self.numbers)}.jpg")
        for index, location, kind in edits:
            self.edit_field(index, location, FIELDS[0]) if kind == "field" else self.add_keyword(index, location, kind)
        if immich:
            self.start_immich()
        if immich == "written":  # tagloom lets Immich change only a photo that has a sidecar.
            self.edit_in_immich(0, None)
            self.write_through_immich(is_refreshed=True, is_undo=False)
        elif tool != "none":
            self.write_labels(tool, 0)

    # tagloom's commands

    @rule()
    def train_model(self):
        train(self.directory, self.model_directory, prune=True)
        self.check_library()

    @rule(tool=tool_names, embed_chance=st.integers(0, 11))
    def write_labels(self, tool, embed_chance):
        embed = embed_chance == 11
        planned = self.run_write(self.directory, tool=tool, embed=embed, dry_run=True) if embed_chance == 1 else None
        with self.check_write(tool, embed=embed):
            outcomes = self.run_write(self.directory, tool=tool, embed=embed)
        assert [outcome.error for outcome in outcomes] == [None] * len(self.copies)
        assert planned is None or list(map(format_outcome, planned)) == list(map(format_outcome, outcomes))
        for copy in self.copies:
            (outcome,) = (outcome for outcome in outcomes if outcome.item.name == str(copy.path))
            assert {keyword[-1] for keyword in outcome.withheld} <= self.get_ever_removed(copy)
        tree = read_tree(self.directory)
        # Another encoding changes nothing here, but keeps the run from skipping the photos as up to date.
        self.run_write(self.directory, tool=tool, embed=embed, encoding=None if embed_chance % 2 else "cp1252")
        assert read_tree(self.directory) == tree

    @rule(tool=tool_names)
    def sync_directory(self, tool):
        options = SyncOptions([str(self.directory)], write=WRITE_OPTIONS, target=TargetOptions(tool), min_changes=999)
        if self.has_lost_images():  # `sync` refuses to drop most of a library.
            self.train_model()
        copies = [copy for copy in self.copies if copy.identity not in self.deleted_identities]
        with self.check_write(tool, copies=copies):
            state = SyncPass(self.repository, options).run()
        assert state.state == "ok", state.message
        self.check_library()

    @rule(is_model_named=st.booleans())
    def undo_labels(self, is_model_named):
        with self.check_command(is_undo=True):
            outcomes = undo_directory(self.directory, self.model_directory if is_model_named else None)
        assert [outcome.error for outcome in outcomes] == [None] * len(self.copies)
        for copy in self.copies:
            assert not any(Metadata(path).has_marker() for path in copy.get_files())
            assert copy.get_stored_leaves() & LABEL_WORDS <= self.get_unremovable_leaves(copy) | copy.deleted
            assert copy.has_user_sidecar or copy.get_files() == [copy.path]
            # Removals are recorded in the model directory, which a marker can name only until it moves.
            copy.removed_labels &= copy.removed_labels if is_model_named else set()
            copy.is_recorded = is_model_named

    @precondition(lambda self: not any(copy.marked or copy.inserted for copy in self.copies))
    @rule(tool=tool_names)
    def write_and_undo(self, tool):
        tree = read_tree(self.directory)
        self.write_labels(tool, 0)
        self.undo_labels(is_model_named=True)
        assert any(copy.unprovable for copy in self.copies) or read_tree(self.directory) == tree

    @rule()
    def refit_model(self):
        history = self.repository.version_store.read_history()
        self.repository.rollback(next(version for version in history.all_versions if version != history.current))
        self.is_refitted = not self.is_refitted

    @rule(name=st.sampled_from(["lime", "red", None]))
    def edit_label(self, name):
        """Rename, merge or delete `green`, or undo that."""
        library = self.repository.library
        known = [card.label for card in Tagger(self.repository).get_vocabulary().cards]
        if self.label_edit:
            library.undo_edit(self.label_edit)
            self.green_name, self.label_edit = "green", None
        else:
            edit = (
                library.rename_label("green", name, known=known) if name else library.delete_label("green", known=known)
            )
            self.green_name, self.label_edit = name, edit.id
        for copy in self.copies:  # A removal made under one name may or may not hold under another.
            copy.removed_labels -= {"lime", "red"} if name != "lime" or not self.label_edit else set()
            if self.get_ever_removed(copy) & {"green", "lime", "red"}:
                self.ever_removed |= {(copy.identity, leaf) for leaf in ("green", "lime", "red")}

    @rule(index=copy_indexes, label=st.sampled_from(FEEDBACK_LABELS), is_accepted=st.booleans())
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
        self.backup = path, feedback, set(self.deleted_identities), self.is_refitted, self.green_name, self.label_edit

    @precondition(lambda self: self.backup)
    @rule()
    def restore_model(self):
        self.repository.close()
        shutil.rmtree(self.model_directory)
        path, self.feedback, self.deleted_identities, self.is_refitted, self.green_name, self.label_edit = self.backup
        self.backup = None
        self.repository = ModelRepository.open(path.rename(self.model_directory))
        for copy in self.copies:
            copy.removed_labels, copy.has_plain_history = set(), False
            # What only the lost records knew cannot be expected of the restored ones.
            retyped = {leaf for leaf in copy.typed if (copy.identity, leaf) in self.ever_written}
            for leaf in copy.unprovable | retyped:
                copy.deleted.add(leaf)
                copy.typed.pop(leaf, None)
            copy.deleted |= LABEL_WORDS if copy.darktable_database else set()
        self.is_history_lost = True

    # Immich, with the directory as a writable external library

    @precondition(lambda self: self.immich)
    @rule(is_refreshed=st.booleans(), is_undo=st.booleans())
    def write_through_immich(self, is_refreshed, is_undo):
        self.scan_in_immich(is_refreshed=is_refreshed)
        with self.check_command(is_immich=True):
            if is_undo:
                with open_targets([self.immich_url], self.repository, TargetOptions(is_undo=True)) as (target,):
                    outcomes = list(undo_labels(target, self.repository))
            else:
                outcomes = self.run_write(self.immich_url)
            self.immich.finish_jobs()
        self.step_counts["Immich edits"] += sum(len(outcome.edits) for outcome in outcomes)

    @precondition(lambda self: self.immich)
    @rule(is_refreshed=st.booleans())
    def train_from_immich(self, is_refreshed):
        asset_ids = self.scan_in_immich(is_refreshed=is_refreshed)
        train(self.immich_url, self.model_directory, prune=True)
        entries = {entry.id: entry for entry in self.repository.library.get_page(limit=100).entries}
        for copy in self.copies:
            if entry := entries.get(asset_ids[copy.path]):
                learned = {label.leaf for label in entry.labels if label not in entry.feedback}
                assert learned & LABEL_WORDS <= self.rename_leaves(self.get_learnable_labels(copy))

    def start_immich(self):
        self.immich = StandInImmich()
        self.immich.job_delay_seconds = 0
        self.immich_url = self.resources.enter_context(run_immich(self.immich)).url
        os.environ["IMMICH_API_KEY"] = self.immich.admin_key
        self.scan_in_immich(is_refreshed=False)

    def scan_in_immich(self, *, is_refreshed):
        asset_ids = self.immich.scan_library(self.directory)
        if is_refreshed:
            self.immich.refresh_sidecars()
        return asset_ids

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
        original.has_plain_history = False
        copy, kept = deepcopy(original), set(LOCATIONS if has_sidecars else ["image"])
        copy.path, copy.is_unseen_copy = original.path.with_stem(stem), True
        copy.typed = {leaf: location for leaf, location in copy.typed.items() if location in kept}
        copy.created, copy.marked = copy.created & kept, copy.marked & kept
        copy.removed_labels, copy.darktable_database = set(), None
        copy.has_user_sidecar &= has_sidecars
        copy.has_typed_in_sidecar &= has_sidecars
        copy.ambiguous |= {leaf for leaf in copy.typed if (copy.identity, leaf) in self.ever_written}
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
        is_written = (copy.identity, keyword) in self.ever_written  # `retype_label` covers these.
        if not (is_written or get_leaf(keyword) in copy.get_stored_leaves() | copy.deleted):
            self.type_keyword(copy, location, keyword)

    @rule(index=copy_indexes, location=locations, choice=st.integers(0, 5), observer=st.sampled_from(OBSERVERS))
    def remove_and_retype_label(self, index, location, choice, observer):
        copy = self.get_copy(index)
        self.remove_keyword(index, copy.get_location(copy.get_files()[-1]), choice)
        getattr(self, observer[0])(*observer[1:])
        self.retype_label(index, location, choice)

    @rule(index=copy_indexes, location=locations, choice=st.integers(0, 5))
    def retype_label(self, index, location, choice):
        """Type a label that tagloom once wrote to this picture, and whose absence from the files it has seen."""
        copy = self.get_copy(index)
        leaves = {leaf for identity, leaf in self.ever_written if identity == copy.identity} - PARENT_LEVELS
        if copy.is_recorded and (leaves := sorted(leaves - copy.get_stored_leaves() - {"Paris", "Paris, France"})):
            leaf = leaves[choice % len(leaves)]
            self.type_keyword(copy, location, leaf)
            copy.removed_labels.discard(leaf)
            copy.deleted.discard(leaf)
            if not (copy.has_plain_history and location != "image" and (location in copy.marked or not copy.marked)):
                copy.ambiguous.add(leaf)  # An editor may have moved the label there.
            self.step_counts["retyped labels"] += 1

    def type_keyword(self, copy, location, keyword):
        metadata = self.open_for_editing(copy, location)
        if "|" in keyword and not metadata.get_values(HIERARCHY):
            metadata.set_values(HIERARCHY, metadata.get_values(SUBJECT))
        for name in (SUBJECT, HIERARCHY)[: 2 if "|" in keyword else 1]:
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
            is_label = leaf in LABEL_WORDS - copy.typed.keys() and location in copy.marked
            for name in KEYWORD_FIELDS:
                metadata.set_keywords(name, [item for item in metadata.get_keywords(name) if get_leaf(item) != leaf])
            metadata.save()
            self.note_deletion(copy, leaf)
            copy.has_user_sidecar |= location != "image" and not is_label
            copy.is_recorded = False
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
            copy.marked.discard(location)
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
            copy.has_plain_history = False

    # The checks

    @invariant()
    def check_learned_keywords(self):
        self.step_counts["steps"] += 1
        for copy in self.copies:
            copy.inserted &= copy.read_items()
            # A user can type a single label into the sidecar of a copy that tagloom has no record of.
            for path in copy.get_files()[1:] if copy.is_unseen_copy else ():
                leaves = Metadata(path).get_all_leaves() & LABEL_WORDS
                if copy.get_location(path) not in copy.marked and len(leaves - PARENT_LEVELS) <= 1:
                    copy.ambiguous |= leaves
            learned = self.read_learned(copy)
            assert learned & LABEL_WORDS <= self.get_learnable_labels(copy)
            assert copy.get_required_leaves() <= learned

    def check_library(self):
        entries = {entry.id: entry for entry in self.repository.library.get_page(limit=100).entries}
        for copy in self.copies:
            assert (copy.path.name in entries) == (copy.identity not in self.deleted_identities)
            copy.is_recorded = True
            if entry := entries.get(copy.path.name):
                feedback = self.feedback.get(copy.identity, {})
                accepted = {leaf for leaf in feedback if feedback[leaf]}
                learned = {label.leaf for label in entry.labels}
                assert learned & LABEL_WORDS <= self.rename_leaves(self.get_learnable_labels(copy)) | accepted
                assert learned - LABEL_WORDS <= copy.get_stored_leaves() | {"DC"}
                required = self.rename_leaves(copy.get_required_leaves()) - feedback.keys()
                assert (required - self.get_ever_removed(copy)) | accepted <= learned
                rejected = {label.leaf for label, is_accepted in entry.feedback.items() if not is_accepted}
                removed = self.rename_leaves(copy.removed_labels - self.get_typed_leaves(copy))
                assert removed - feedback.keys() <= rejected
                assert rejected <= self.get_ever_removed(copy) | feedback.keys()

    @contextmanager
    def check_command(self, *, is_undo=False, is_immich=False):
        """Check that the command inside loses nothing. Yields a mapping that then has each path's new labels."""
        snapshots, added = list(map(Snapshot, self.copies)), {}
        yield added
        for snapshot in snapshots:
            copy = snapshot.copy
            added[copy.path] = snapshot.record_changes()
            self.ever_written |= {(copy.identity, leaf) for leaf in added[copy.path]}
            if is_undo:
                copy.marked, copy.created = set(), set()
            if is_immich:
                copy.marked, copy.inserted = snapshot.state.marked, copy.inserted & snapshot.state.inserted
                if snapshot.items != copy.read_items():
                    self.note_user_sidecar(copy, tools.find_sidecar(copy.path, "immich"))
                    copy.unprovable |= added[copy.path] | {"tagloom"}
            assert compute_photo_identity(copy.path) == copy.identity
            snapshot.check_nothing_is_lost()

    @contextmanager
    def check_write(self, tool, *, embed=False, copies=None):
        """Check that after the command inside, `copies` have the labels that the model would write now, and no more."""
        images = {copy.path: copy.path.read_bytes() for copy in self.copies}
        with self.check_command() as added:
            yield
        for copy in self.copies if copies is None else copies:
            copy.is_recorded = True
            assert embed or copy.path.read_bytes() == images[copy.path]
            expected = self.get_selected_leaves(copy) - self.rename_leaves(copy.removed_labels)
            assert added[copy.path] <= expected | ({"Paris"} if "Paris, France" in expected else set())
            allowed = expected | self.get_unremovable_leaves(copy) | PARENT_LEVELS
            allowed |= {"Paris"} if "Paris, France" in allowed else set()
            for sidecar in copy.get_files()[1:]:
                assert Metadata(sidecar).get_all_leaves() & LABEL_WORDS <= allowed
            required = expected - self.get_ever_removed(copy) - self.get_unremovable_leaves(copy) - copy.deleted
            assert required <= copy.get_stored_leaves() | ({"Paris, France"} if copy.darktable_database else set())
            if tool in TOOLS:
                oracle.check_labels_are_shown(copy, tool, added[copy.path])
            if not copy.has_user_sidecar:
                oracle.check_image_is_not_masked(copy)
                oracle.check_labels_are_shown(copy, "immich", added[copy.path])

    def run_write(self, location, **options):
        policy = WritePolicy(Tagger(self.repository), WRITE_OPTIONS)
        with open_targets([str(location)], self.repository, TargetOptions(**options)) as (target,):
            return list(write_labels(target, policy))

    def get_selected_leaves(self, copy):
        labels = [
            REFITTED_LABELS.get(label, label) if self.is_refitted else label for label in COLOR_LABELS[copy.color]
        ]
        feedback = self.feedback.get(copy.identity, {})
        return {
            leaf for leaf in {*self.rename_leaves(set(map(get_leaf, labels))), *feedback} if feedback.get(leaf, True)
        }

    def rename_leaves(self, leaves):
        return {self.green_name if leaf == "green" else leaf for leaf in leaves} - {None}

    def get_learnable_labels(self, copy):
        return self.get_typed_leaves(copy) | copy.ambiguous | (copy.unprovable if self.is_history_lost else set())

    def get_unremovable_leaves(self, copy):
        return copy.unprovable | self.get_typed_leaves(copy)

    def has_lost_images(self):
        stored = {id: image for id, image in self.repository.library.sources.get_images().items() if image.path}
        return any(image.label_count for image in stored.values()) or bool(
            stored.keys() - {copy.path.name for copy in self.copies}
        )

    def read_learned(self, copy):
        """Return what an import would learn now, without storing anything."""
        index = ProvenanceIndex(self.repository.library.provenance.read_records())
        labels = PhotoKeywords.read(*find_photos(copy.path), index).get_user_keywords().to_labels()
        image = SourceImage("", "", None, copy.path, labels=labels, byte_count=copy.path.stat().st_size)
        remove_immich_labels([image], self.repository.library)
        return {label.leaf for label in image.labels}

    def add_photo(self, color, path):
        path.write_bytes(make_jpeg(color, next(self.numbers)))
        self.copies.append(Copy(path, compute_photo_identity(path), color))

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
        copy.has_plain_history = False
        if copy.get_location(path) not in copy.marked:
            copy.unprovable |= Metadata(path).get_all_leaves() & LABEL_WORDS

    def open_for_editing(self, copy, location):
        copy.has_user_sidecar |= location != "image"
        return Metadata(copy.get_path(location))


def format_outcome(outcome):
    return [(edit.name, str(edit.added), str(edit.removed)) for edit in outcome.edits], outcome.notes


@pytest.fixture(scope="module")
def template_model(tmp_path_factory):
    """Two versions that tell three colours apart, of which the first is current, with an empty library."""
    root = tmp_path_factory.mktemp("state-machine")
    (root / "examples").mkdir()
    for replacements in ({}, REFITTED_LABELS):
        for number in range(45):
            color = list(COLOR_LABELS)[number % 3]
            (path := root / f"examples/{number}.jpg").write_bytes(make_jpeg(color, 100 + number, 25))
            metadata = Metadata(path)
            for name in (SUBJECT, HIERARCHY):
                metadata.set_keywords(name, [replacements.get(label, label) for label in COLOR_LABELS[color]])
            metadata.save()
        train(root / "examples", root / "template", features="color", force=True)
    with ModelRepository.open(root / "template") as repository:
        repository.rollback()
        repository.library.sources.remove_source(
            *(item.number for item in repository.library.sources.get_sources().values())
        )
    return root / "template"


@pytest.mark.usefixtures("exiftool")
def test_no_sequence_loses_hides_or_mislearns_a_keyword(template_model, monkeypatch):
    monkeypatch.setattr(Trainer, "fit_version", lambda trainer, *_, **__: trainer.current_model)
    monkeypatch.setattr("tagloom.connectors.files.source._SETTLE_SECONDS", 0)
    monkeypatch.setattr("tagloom.connectors.immich.target._POLL_INTERVAL_SECONDS", 0)
    monkeypatch.setenv("IMMICH_API_KEY", "")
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
