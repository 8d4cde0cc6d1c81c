# mypy: ignore-errors
"""Moved to `tagloom.writing.runner`."""

from dataclasses import astuple
from types import SimpleNamespace

from tagloom.connectors.files.target import FilesTarget
from tagloom.connectors.target import TargetOptions
from tagloom.writing.policy import WriteOptions, WritePolicy
from tagloom.writing.runner import write_labels


def write_photos(photos, tagger, policy, **options):
    with FilesTarget([photo.path for photo in photos], tagger.repository, TargetOptions(**options)) as target:
        for outcome in write_labels(target, WritePolicy(tagger, WriteOptions(*astuple(policy._options)))):
            names = ("item", "edits", "added", "removed", "withheld", "notes", "error")
            yield SimpleNamespace(photo=outcome.item.photo, **{name: getattr(outcome, name) for name in names})
