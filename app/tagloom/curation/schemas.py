"""The results of browsing and curation. The command line, HTTP and Python share them."""

from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, NaiveDatetime

from tagloom.indexes.paging import Page
from tagloom.labels import LabelKind
from tagloom.library import Edit, LibraryEntry
from tagloom.model import LabelCard

type FindingType = Literal["wrong", "missing"]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MAX_NAMES_IN_SUMMARY = 3


class Prediction(BaseModel):
    """A label that the model accepts and that people have not given."""

    label: str
    kind: LabelKind
    score: float = Field(ge=0, le=1)
    origin: Literal["library", "starter"]


class LibraryImage(BaseModel):
    """An image, with people's labels after feedback."""

    id: str
    tags: list[str]
    concepts: list[str]
    rejected: list[str] = Field(description="The tags that people rejected.")
    rejected_concepts: list[str] = Field(description="The concepts that people rejected.")
    accepted: list[str] = Field(default=[], description="Those of `tags` that feedback accepted.")
    accepted_concepts: list[str] = Field(default=[], description="Those of `concepts` that feedback accepted.")
    width: int | None
    height: int | None
    byte_count: int | None
    taken_at: NaiveDatetime | None = Field(
        description="The camera's clock, without a time zone.",
        json_schema_extra={"anyOf": [{"type": "string"}, {"type": "null"}]},
    )
    added_at: datetime | None
    predictions: list[Prediction] | None = Field(default=None, description="Null unless requested.")

    @classmethod
    def from_entry(cls, entry: LibraryEntry, **extra_fields: Any) -> Self:
        """Convert `entry`. `extra_fields` are those that a subclass adds."""

        def list_names(kind: LabelKind, verdict: bool) -> list[str]:
            return sorted(
                label.name for label in entry.feedback if (label.kind, entry.feedback[label]) == (kind, verdict)
            )

        taken_at = entry.capture.taken_at
        return cls(
            id=entry.id,
            tags=entry.tags,
            concepts=entry.concepts,
            rejected=list_names("tag", False),
            rejected_concepts=list_names("concept", False),
            accepted=list_names("tag", True),
            accepted_concepts=list_names("concept", True),
            width=entry.width,
            height=entry.height,
            byte_count=entry.byte_count,
            taken_at=None if taken_at is None else _to_datetime(taken_at).replace(tzinfo=None),
            added_at=None if entry.added_at is None else _to_datetime(entry.added_at),
            **extra_fields,
        )


class DuplicateGroup(BaseModel):
    """Copies of one picture."""

    ids: list[str]
    keep: str = Field(description="The proposed copy to keep: the one with the most pixels, then the most bytes.")
    images: list[LibraryImage] = Field(description="In the order of `ids`.")


class Finding(BaseModel):
    """A label that is probably wrong on an image, or probably missing from it."""

    id: str
    label: str
    finding: FindingType
    score: float = Field(ge=0, le=1, description="The probability that the finding is correct.")
    kind: LabelKind = "tag"


class FindingCounts(BaseModel):
    """The number of findings for one label."""

    label: str
    kind: LabelKind
    wrong: int
    missing: int


class AuditPage(Page[Finding]):
    """Findings in descending order of score."""

    labels: list[FindingCounts] = Field(description="Up to 1,000 labels with the most findings, ignoring `label`.")


class ReviewQuestion(BaseModel):
    """Asks whether a label applies to an image. Feedback answers it."""

    id: str
    label: str
    kind: LabelKind
    score: float = Field(ge=0, le=1, description="The model's probability that the label applies.")


class LabelSummary(LabelCard):
    """A label of the served model or of the library."""

    library_count: int = Field(description="The images that have it now.")
    trained: bool = Field(description="False until a training has seen the label; its threshold is then 1.")
    in_vocabulary: bool = Field(default=False, description="Whether it is a term: imported, or given a field.")
    id: str | None = None
    synonyms: tuple[str, ...] = ()
    description: str | None = None
    group: str | None = Field(default=None, description="At most one label of a group is accepted on an image.")
    has_manual_threshold: bool = False


class LabelCatalog(BaseModel):
    """The labels of the served model and of the vocabulary."""

    model: str
    labels: list[LabelSummary]
    closed: bool = Field(default=False, description="Whether only the terms are predicted, and accepted from users.")
    term_count: int = 0


class OperatingPoint(BaseModel):
    """What one `min_precision` delivers on held-out images."""

    min_precision: float
    precision: float | None = Field(description="Of the accepted labels; null if none is accepted.")
    recall: float
    coverage: float = Field(description="The fraction of the images that get at least one accepted label.")
    labels: int = Field(description="The number of labels that are accepted on at least one image.")
    threshold: float | None = Field(default=None, description="For one label: its threshold, if a score suffices.")


class PrecisionCurve(BaseModel):
    """Operating points in ascending order of `min_precision`. The first is the default."""

    kind: LabelKind
    images: int
    points: list[OperatingPoint]


class PrecisionCurves(BaseModel):
    """One curve for each kind of label that the version has held-out scores of."""

    model: str
    curves: list[PrecisionCurve]


class MergeSuggestion(BaseModel, validate_by_name=True, serialize_by_alias=True):
    """Two labels that are probably the same."""

    old_name: str = Field(alias="from")
    new_name: str = Field(alias="to")
    kind: LabelKind
    reason: Literal["plural", "typo", "synonym"]
    from_count: int
    to_count: int
    score: float = Field(ge=0, le=1, description="The similarity of the two labels' images.")


class EditSummary(BaseModel):
    """One entry of the history: an atomic edit of labels that can be undone."""

    id: int
    created_at: datetime
    action: Literal["feedback", "rename", "merge", "delete", "import", "update", "close", "open"]
    kind: LabelKind
    image_count: int = Field(description="The images whose labels it changed.")
    undone: bool
    undoable: bool = Field(
        description="False if it is undone, if it is final, or if a later edit must be undone first."
    )
    summary: str
    details: dict[str, Any]

    @classmethod
    def from_edit(cls, edit: Edit) -> Self:
        fields = asdict(edit) | {"created_at": _to_datetime(edit.created_at), "summary": _summarize_edit(edit)}
        return cls(**fields)


class VocabularyImport(BaseModel):
    """The progress or the outcome of an import."""

    state: Literal["idle", "running", "done", "failed"] = "idle"
    completed: int = 0
    total: int = Field(default=0, description="The texts of terms that had to be encoded.")
    message: str | None = Field(default=None, description="Why it failed.")
    warnings: list[str] = Field(default=[], description="What was left out of the file.")
    edit: EditSummary | None = None


def _summarize_edit(edit: Edit) -> str:
    details, images = edit.details, _format_count(edit.image_count, "image")
    others = (
        f"; {_format_count(count, 'label')} of the library outside it" if (count := details.get("other_labels")) else ""
    )
    match edit.action:
        case "rename":
            return f"Renamed {details['from']} to {details['to']} on {images}"
        case "merge":
            return f"Merged {details['from']} into {details['to']} on {images}"
        case "delete":
            return f"Deleted {details['name']} from {images}"
        case "update":
            return f"Changed {details['name']}: {', '.join(details['fields'])}"
        case "close" | "open":
            return f"{'Closed' if edit.action == 'close' else 'Opened'} the vocabulary{others}"
        case "import" if not details["terms"]:
            return f"Removed the vocabulary of {_format_count(details['removed'], 'term')}"
        case "import":
            vocabulary = f"{'a closed' if details['closed'] else 'an open'} vocabulary"
            counts = ", ".join(f"{details[name]:,} {name}" for name in ("added", "renamed", "removed"))
            return f"Imported {vocabulary} of {_format_count(details['terms'], 'term')} ({counts}){others}"
    groups = details.get("groups") or [{**details, "image_count": edit.image_count}]
    summary = "; ".join(_summarize_feedback(group) for group in groups if group["image_count"]) or "changed nothing"
    return str(details.get("final_summary") or summary[0].upper() + summary[1:])


def _summarize_feedback(details: dict[str, Any]) -> str:
    verbs = {"accept": "accepted", "reject": "rejected", "remove": "removed", "clear": "cleared feedback for"}
    clauses = ["cleared all feedback"] if details.get("clear_all") else []
    for field, verb in verbs.items():
        if names := details.get(field):
            extra_count = len(names) - _MAX_NAMES_IN_SUMMARY
            suffix = f" and {extra_count:,} more" if extra_count > 0 else ""
            clauses.append(f"{verb} {', '.join(names[:_MAX_NAMES_IN_SUMMARY])}{suffix}")
    return f"{'; '.join(clauses) or 'changed nothing'} on {_format_count(details['image_count'], 'image')}"


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _to_datetime(seconds: float) -> datetime:
    return _EPOCH + timedelta(seconds=seconds)  # `fromtimestamp` rejects dates before 1970 on Windows.
