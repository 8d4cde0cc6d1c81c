"""A directory of photos with a real library, in which the test chooses the labels to write."""

import re

import pytest

from tagloom.cli import main
from tagloom.connectors.files.keywords import PhotoKeywords
from tagloom.connectors.files.provenance import ProvenanceIndex
from tagloom.connectors.files.target import FilesTarget
from tagloom.connectors.target import TargetOptions
from tagloom.images import find_photos
from tagloom.metadata.fields import KeywordSet, split_levels
from tagloom.metadata.xmp import HIERARCHY, SUBJECT, TAGS_LIST, XmpDocument
from tagloom.repository import ModelRepository
from tagloom.writing.diff import compute_change
from tagloom.writing.runner import undo_labels
from tests.support.sample_files import make_image, make_xmp


def change_labels(image, repository, labels, rejected, *, reset=False, **options):
    """Add `labels` to one photo and take back `rejected`, as the runner does with a model's. Return the outcome."""
    with FilesTarget([image], repository, TargetOptions(**options)) as target:
        (item,) = target.list_items()
        (state,) = target.read_tags([item])
        plan = target.plan_change(item, state, compute_change(state, (state.written | labels) - rejected, reset=reset))
        (outcome,) = [plan] if plan.error else target.apply_plans([plan])
    outcome.withheld = state.removed
    return outcome


def undo_directory(directory, model_directory, **options):
    with (
        ModelRepository.open(model_directory) as repository,
        FilesTarget([directory], repository, TargetOptions(is_undo=True, **options)) as target,
    ):
        return list(undo_labels(target, repository))


def run_command(*arguments):
    """Run the command line in this process, and return its exit status."""
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    return exit_info.value.code or 0


def read_tree(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def join_levels(keywords):
    return {"|".join(keyword) for keyword in keywords}


class Album:
    """Starts with the photo `a.jpg`, whose embedded keyword is `old`."""

    def __init__(self, directory, repository):
        self.directory, self.repository = directory, repository
        self.image, self.sidecar = directory / "a.jpg", directory / "a.jpg.xmp"
        self.embed_keywords("old")

    def embed_keywords(self, *keywords, properties="", seed=0, **lists):
        make_image(32, 32, seed).save(self.image, xmp=make_xmp(properties, dc_subject=keywords, **lists))

    def write_labels(self, *labels, rejected=(), image=None, error=None, **options):
        labels, rejected = (KeywordSet(map(split_levels, names)) for names in (labels, rejected))
        result = change_labels(image or self.image, self.repository, labels, rejected, **options)
        assert re.search(error, result.error) if error else result.error is None, result.error
        return result

    def undo_labels(self, model_directory=None, **options):
        results = undo_directory(self.directory, model_directory or self.repository.path, **options)
        assert [result.error for result in results] == [None] * len(results), results[0].error
        return results

    def read_keywords(self, image=None):
        """Read a photo as training does, which includes saving what it observes."""
        store = self.repository.library.provenance
        index = ProvenanceIndex(store.read_records())
        keywords = PhotoKeywords.read(*find_photos(image or self.image), index)
        index.save(store)
        return keywords

    def get_learned(self, image=None):
        return join_levels(self.read_keywords(image).get_user_keywords())

    def get_removed(self):
        return join_levels(self.read_keywords().get_removed_keywords())

    def get_stored(self, name="a.jpg.xmp"):
        return join_levels(XmpDocument((self.directory / name).read_bytes()).get_keywords())

    def get_fields(self, name="a.jpg.xmp"):
        xmp = XmpDocument((self.directory / name).read_bytes())
        return [list(xmp.get_values(field.tag)) for field in (SUBJECT, HIERARCHY, TAGS_LIST)]

    def replace_item(self, old, *new, field="dc:subject"):
        """Edit one field of the sidecar as text."""
        item = "<rdf:li>{}</rdf:li>"
        head, tag, tail = self.sidecar.read_text(encoding="utf-8").partition(f"<{field}>")
        assert item.format(old) in tail.partition(f"</{field}>")[0]
        tail = tail.replace(item.format(old), "".join(map(item.format, new)), 1)
        self.sidecar.write_text(head + tag + tail, encoding="utf-8")

    def drop_marker(self):
        self.sidecar.write_bytes(re.sub(rb"(?s)<tagloom:(\w+)>.*?</tagloom:\1>", b"", self.sidecar.read_bytes()))

    def list_names(self):
        return sorted(path.name for path in self.directory.iterdir())
