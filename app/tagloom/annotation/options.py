"""The options of an annotation and their validation, shared by the command line, HTTP and Python."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

from tagloom.errors import UsageError
from tagloom.labels import validate_label_names
from tagloom.model import METHODS, LabelOrigin, Method


@dataclass(frozen=True, slots=True)
class AnnotationOptions:
    """The validated options of one annotation."""

    top_k: int = 10
    """The maximum length of each list of labels."""
    min_score: float = 0.0
    method: Method = "blend"
    tags: tuple[str, ...] = ()
    """Tags already known for the image: used as context, and omitted from the result."""
    labels: tuple[str, ...] = ()
    """Score only these labels, returned in `tags`. A name outside the vocabulary is scored as free text."""
    min_precision: float | None = None
    """Accept each label only from the score at which its held-out precision reaches this."""
    origin: LabelOrigin | None = None
    """List only the labels of this origin."""
    explain: bool = False
    """Add each label's region and examples, and the photo's novelty."""
    accepted_only: bool = False
    """Omit the labels that are not accepted."""


class AnnotationArguments(TypedDict, total=False):
    """The fields of `AnnotationOptions` as keyword arguments, before validation."""

    top_k: int
    min_score: float
    method: Method
    tags: str | Iterable[str]
    labels: str | Iterable[str]
    min_precision: float | None
    origin: LabelOrigin | None
    explain: bool


def validate_options(**arguments: Unpack[AnnotationArguments]) -> AnnotationOptions:
    """Build `AnnotationOptions` from keyword arguments. Raises `UsageError` naming an unknown or invalid one."""
    fields: dict[str, Any] = {**arguments}
    if unknown := sorted(fields.keys() - AnnotationArguments.__optional_keys__):
        raise UsageError(f"unknown option {unknown[0]!r}: expected {', '.join(AnnotationArguments.__annotations__)}")
    for name in "tags", "labels":
        fields[name] = validate_label_names(fields.get(name, ()))
    options = AnnotationOptions(**fields)
    if options.top_k < 1:
        raise UsageError(f"top_k must be at least 1, got {options.top_k}")
    if not 0 <= options.min_score <= 1:
        raise UsageError(f"min_score must be between 0 and 1, got {options.min_score}")
    if options.min_precision is not None and not 0 <= options.min_precision <= 1:
        raise UsageError(f"min_precision must be between 0 and 1, got {options.min_precision}")
    if options.origin not in {None, "library", "starter"}:
        raise UsageError(f"unknown origin {options.origin!r}: expected library or starter")
    if options.method not in METHODS:
        raise UsageError(f"unknown method {options.method!r}: expected one of {', '.join(METHODS)}")
    if options.min_precision and options.method != "blend":
        raise UsageError(f"min_precision is measured for the method blend, not for {options.method}")
    return options
