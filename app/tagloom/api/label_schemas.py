"""The request bodies that edit labels. The service and `tagloom.Client` share them."""

from typing import Annotated, Literal, Self

from pydantic import Field, WithJsonSchema, model_validator

from tagloom.api.schemas import ImageId, LabelName, LabelNames, RequestModel
from tagloom.limits import MAX_IDS_PER_REQUEST

_MAX_FEEDBACK_GROUPS = 100
_KIND_DESCRIPTION = "By default that of the existing label, a concept before a tag. A new label is a tag."


class _LabelOperations(RequestModel):
    accept: LabelNames = ()
    reject: LabelNames = ()
    remove: LabelNames = Field(default=(), description="Take these off without rejecting them.")
    clear: LabelNames | bool = Field(default=(), description="Withdraw earlier feedback on these, or `true` for all.")


class GroupFeedback(_LabelOperations):
    """The feedback for some of the images of one edit."""

    ids: list[ImageId] = Field(min_length=1, max_length=MAX_IDS_PER_REQUEST)


_InlineGroup = Annotated[GroupFeedback, WithJsonSchema(GroupFeedback.model_json_schema())]
"""The schema of a request body cannot refer to another."""


class Feedback(_LabelOperations):
    """An edit of some labels on one image or on many. It does not affect the labels that it does not name."""

    id: ImageId | None = None
    ids: list[ImageId] | None = Field(default=None, min_length=1, max_length=MAX_IDS_PER_REQUEST)
    groups: list[_InlineGroup] | None = Field(
        default=None, min_length=1, max_length=_MAX_FEEDBACK_GROUPS, description="Different feedback for each."
    )
    kind: Literal["tag", "concept"] | None = Field(default=None, description=_KIND_DESCRIPTION)

    @model_validator(mode="after")
    def _check_targets(self) -> Self:
        if sum(target is not None for target in (self.id, self.ids, self.groups)) != 1:
            raise ValueError("give exactly one of id and ids, or groups")
        if self.groups and any((self.accept, self.reject, self.remove, self.clear)):
            raise ValueError("with groups, give the labels in each group")
        return self


class LabelRename(RequestModel):
    """A rename, or a merge if `to` exists. A bar separates levels."""

    old_name: LabelName = Field(alias="from")
    new_name: LabelName = Field(alias="to")
    kind: Literal["tag", "concept"] | None = Field(default=None, description=_KIND_DESCRIPTION)


class LabelUpdate(RequestModel):
    """The fields of one label to change. An omitted field stays, and null clears one."""

    label: LabelName | None = Field(default=None, description="A new name or path. Its descendants follow.")
    id: str | None = None
    synonyms: LabelNames | None = None
    description: str | None = None
    group: str | None = None
    kind: Literal["tag", "concept"] | None = None
    threshold: float | None = Field(default=None, ge=0, le=1)


class VocabularyUpdate(RequestModel):
    """Closes or opens the vocabulary."""

    closed: bool
