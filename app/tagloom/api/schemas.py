"""The request and response bodies that exist only in HTTP. The service and `tagloom.Client` share them."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, RootModel, StringConstraints

from tagloom.annotation.schemas import Annotation
from tagloom.curation.schemas import EditSummary, LibraryImage, VocabularyImport
from tagloom.ingestion.sync_state import SyncState
from tagloom.limits import (
    MAX_BATCH_FILES,
    MAX_ID_LENGTH,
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
    vocabulary: VocabularyImport
    read_only: bool = Field(description="Whether the request's key is the read-only one.")
