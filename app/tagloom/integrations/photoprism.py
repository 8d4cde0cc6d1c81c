"""PhotoPrism's vision service protocol, for labels."""

from typing import Literal

from pydantic import BaseModel, Field

from tagloom.annotation.options import AnnotationOptions
from tagloom.annotation.tagger import Tagger
from tagloom.errors import UsageError
from tagloom.images.base64_encoding import decode_base64_image
from tagloom.labels import LEVEL_SEPARATOR, fold_text
from tagloom.limits import MAX_ID_LENGTH

MAX_CROPS = 8
MAX_REQUEST_BYTES = 32 * 2**20


class VisionRequest(BaseModel):
    """One photo. Other keys are ignored."""

    id: str = Field(default="", max_length=MAX_ID_LENGTH)
    images: list[str] = Field(min_length=1, max_length=MAX_CROPS, description="The photo or its crops, as data URLs.")


class VisionLabel(BaseModel):
    """One accepted label."""

    name: str
    confidence: float = Field(gt=0, le=1)


class VisionResult(BaseModel):
    """The labels, in descending order of confidence."""

    labels: list[VisionLabel]


class VisionResponse(BaseModel):
    """The response for one photo."""

    id: str
    code: Literal[200] = 200
    result: VisionResult


def label_photo(tagger: Tagger, options: AnnotationOptions, request: VisionRequest) -> VisionResponse:
    """Return the labels that `tagger` accepts for any crop in `request`, each with its highest score."""
    annotations = [tagger.annotate_with_options(_decode_data_url(url), options) for url in request.images]
    scored_labels = [label for annotation in annotations for label in annotation.concepts + annotation.tags]
    labels: dict[str, VisionLabel] = {}
    for label in sorted(scored_labels, key=lambda label: -label.score):
        # PhotoPrism keeps every label that it receives, and reads a confidence of 0 as 0.8.
        if label.accepted and label.score:
            name = label.label.rpartition(LEVEL_SEPARATOR)[2] or label.label  # PhotoPrism has no hierarchies.
            labels.setdefault(fold_text(name), VisionLabel(name=name, confidence=label.score))
    return VisionResponse(id=request.id, result=VisionResult(labels=list(labels.values())))


def _decode_data_url(url: str) -> bytes:
    if not url.startswith("data:"):
        raise UsageError("Each image must be a base64 data URL, as tagloom fetches nothing: set 'FileScheme: data'.")
    return decode_base64_image(url)
