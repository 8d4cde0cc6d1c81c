"""The request and response bodies that exist only in HTTP. The service and `tagloom.Client` share them."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, RootModel, StringConstraints, model_validator

from tagloom.annotation.schemas import Annotation
from tagloom.curation.schemas import EditSummary, LabelSummary, LibraryImage
from tagloom.ingestion.sync_state import SyncState
from tagloom.limits import (
    MAX_BATCH_FILES,
    MAX_FEEDBACK_PAIRS,
    MAX_ID_LENGTH,
    MAX_IDS_PER_REQUEST,
    MAX_LABEL_LENGTH,
    MAX_LABELS_PER_REQUEST,
    MAX_PAGE_SIZE,
)
from tagloom.model import Manifest
from tagloom.repository import TrainingStatus
from tagloom.repository.catalog import VersionSummary

NO_NUL_PATTERN = r"^[^\x00]*$"

LabelName = Annotated[str, StringConstraints(max_length=MAX_LABEL_LENGTH, pattern=NO_NUL_PATTERN)]
LabelNames = Annotated[tuple[LabelName, ...], Field(max_length=MAX_LABELS_PER_REQUEST)]
ImageId = Annotated[str, StringConstraints(min_length=1, max_length=MAX_ID_LENGTH, pattern=NO_NUL_PATTERN)]


class RequestModel(BaseModel):
    """A JSON request body. An unknown field is an error."""

    model_config = ConfigDict(extra="forbid")


class Feedback(RequestModel):
    """An edit of some labels on one image or on many. It does not affect the labels that it does not name."""

    id: ImageId | None = None
    ids: list[ImageId] | None = Field(default=None, min_length=1, max_length=MAX_IDS_PER_REQUEST)
    accept: LabelNames = ()
    reject: LabelNames = ()
    remove: LabelNames = Field(default=(), description="Take these off without rejecting them.")
    clear: LabelNames | bool = Field(default=(), description="Withdraw earlier feedback on these, or `true` for all.")
    kind: Literal["tag", "concept"] = "tag"

    @model_validator(mode="after")
    def _check_targets(self) -> Self:
        if (self.id is None) == (self.ids is None):
            raise ValueError("give exactly one of id and ids")
        cleared = () if isinstance(self.clear, bool) else self.clear
        pair_count = len(self.ids or ()) * sum(map(len, (self.accept, self.reject, self.remove, cleared)))
        if pair_count > MAX_FEEDBACK_PAIRS:
            raise ValueError(f"ids times labels is {pair_count:,}; the limit is {MAX_FEEDBACK_PAIRS:,}")
        return self


class LabelRename(RequestModel):
    """A rename, or a merge if `to` exists. A bar separates levels."""

    old_name: LabelName = Field(alias="from")
    new_name: LabelName = Field(alias="to")
    kind: Literal["tag", "concept"] = "tag"


class DuplicateResolution(RequestModel):
    """The copy to keep, and the copies to delete from the library."""

    keep: ImageId
    remove: list[ImageId] = Field(min_length=1, max_length=MAX_PAGE_SIZE)


class FileLabels(RequestModel):
    """The labels of one file of a batch."""

    tags: LabelNames = ()
    concepts: LabelNames = ()


class BatchLabels(RootModel[Annotated[list[FileLabels], Field(max_length=MAX_BATCH_FILES)]]):
    """One entry for each file, in order."""


class Results[Item](BaseModel):
    """A complete list."""

    results: list[Item]


class FileError(BaseModel):
    """Why one file of a batch was not processed."""

    filename: str
    error: str


class FileAnnotation(Annotation):
    """The labels of one file of a batch."""

    filename: str


class BatchResults(Results[FileAnnotation | FileError]):
    """One entry for each file, in order."""


class ImageAnnotation(Annotation):
    """The labels of one library image."""

    id: str


class AddedImage(BaseModel):
    """An image that is now in the library."""

    id: str


class AddedFile(AddedImage):
    """A file of a batch that is now in the library, with its labels, including embedded keywords."""

    filename: str
    tags: list[str]
    concepts: list[str]


class AddedBatch(Results[AddedFile | FileError]):
    """One entry for each file, in order."""


class EditedImage(LibraryImage):
    """The result of feedback with `id`."""

    edit: EditSummary


class BulkEdit(BaseModel):
    """The result of feedback with `ids`."""

    count: int
    edit: EditSummary


class LabelList(BaseModel):
    """The vocabulary."""

    model: str
    labels: list[LabelSummary]


class ModelCard(Manifest):
    """The served version: its training settings and its held-out metrics."""

    reference: list[float] | None = Field(default=None, exclude=True)
    starter: bool = Field(description="Whether it has learned no label, and scores by names alone.")
    methods: list[str] = Field(description="The methods that have their own scores.")
    library_images: int = Field(description="The images in the library now; `images` are those it was trained on.")


class ServiceVersion(VersionSummary):
    """One retained version."""

    served: bool = Field(description="Whether this service answers with it. It follows `current` once it is loaded.")


class ServiceState(BaseModel):
    """Everything that a client polls to detect a change."""

    library: int = Field(description="The library's revision, which increases with every write.")
    model: str
    versions: list[str] = Field(description="The names of the retained versions.")
    training: TrainingStatus
    sync: SyncState | None = Field(description="Null if `tagloom sync` has never run.")
    read_only: bool = Field(description="Whether the request's key is the read-only one.")
