"""The images that a model directory knows: ids, features, thumbnails, people's labels and feedback. All SQL is here."""

from tagloom.library.label_rules import LabelMapping
from tagloom.library.library import Library
from tagloom.library.records import (
    Edit,
    EditPage,
    EncodedImage,
    EntryPage,
    ExtractorKeys,
    FeedbackGroup,
    ImageFilter,
    ImageRecord,
    LabelTable,
    LibraryEntry,
    RowChanges,
    SortKey,
    StoredOriginal,
    TrainingCollection,
    validate_id,
)
from tagloom.library.sources import SourceStore, StoredImage, StoredSource
from tagloom.library.terms import Term, TermFields, TermSet
from tagloom.library.vocabulary import label_matches

__all__ = [
    "Edit",
    "EditPage",
    "EncodedImage",
    "EntryPage",
    "ExtractorKeys",
    "FeedbackGroup",
    "ImageFilter",
    "ImageRecord",
    "LabelMapping",
    "LabelTable",
    "Library",
    "LibraryEntry",
    "RowChanges",
    "SortKey",
    "SourceStore",
    "StoredImage",
    "StoredOriginal",
    "StoredSource",
    "Term",
    "TermFields",
    "TermSet",
    "TrainingCollection",
    "label_matches",
    "validate_id",
]
