"""The stored state of a model directory: its version history and its training status."""

import re
import secrets
from datetime import UTC, datetime
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, StringConstraints, ValidationError

from tagloom.errors import ModelError

FORMAT = 3
STARTER_VERSION = "starter"
VERSION_NAME = re.compile(r"^[0-9]{8}-[0-9a-f]{6}$")

_RETAINED_VERSION_COUNT = 3

type _VersionName = Annotated[str, StringConstraints(pattern=VERSION_NAME.pattern)]


class _Header(BaseModel, frozen=True):
    format: int


class VersionHistory(_Header, frozen=True):
    """The versions that a model directory retains. An empty history means that its first training has started."""

    format: int = FORMAT
    versions: tuple[_VersionName, ...]
    """Oldest first. The last one is current."""
    rolled_back: tuple[_VersionName, ...] = ()
    """The versions that were rolled back or never activated. They are retained until a new one becomes current."""

    @classmethod
    def parse(cls, text: str | bytes, location: object) -> Self:
        """Parse JSON, or raise a `ModelError` that names `location`."""
        try:
            if (stored_format := _Header.model_validate_json(text).format) > FORMAT:
                raise ModelError(
                    f"{location} has the newer format {stored_format}; this tagloom reads up to {FORMAT}. Upgrade it."
                )
            return cls.model_validate_json(text)
        except ValidationError as error:
            raise ModelError(f"{location} is damaged: {error.errors()[0]['msg']}.") from error

    @property
    def current(self) -> str | None:
        return self.versions[-1] if self.versions else None

    @property
    def all_versions(self) -> tuple[str, ...]:
        return self.versions + self.rolled_back

    def append_version(self, version: str, leased: set[str], *, activate: bool = True) -> VersionHistory:
        """Add `version`, as the current one if `activate` is set.

        The newest versions are retained, and each `leased` one with its predecessor.
        """
        if activate:
            return VersionHistory(versions=_select_retained((*self.versions, version), leased))
        return VersionHistory(
            versions=_select_retained(self.versions, leased),
            rolled_back=_select_retained((*self.rolled_back, version), leased),
        )

    def select_version(self, version: str | None) -> VersionHistory:
        """Make one of `all_versions` current, or the starter if `version` is `None`.

        A version from `rolled_back` directly follows the current one, to which a rollback then returns.
        """
        if version in self.rolled_back:
            others = tuple(name for name in self.rolled_back if name != version)
            return VersionHistory(versions=(*self.versions, version), rolled_back=others)
        end = 0 if version is None else self.versions.index(version) + 1
        return VersionHistory(versions=self.all_versions[:end], rolled_back=self.all_versions[end:])


def _select_retained(versions: tuple[str, ...], leased: set[str]) -> tuple[str, ...]:
    return tuple(
        name
        for index, name in enumerate(versions)
        if name in versions[-_RETAINED_VERSION_COUNT:] or leased & set(versions[index : index + 2])
    )


def generate_version_name() -> str:
    return f"{datetime.now(UTC):%Y%m%d}-{secrets.token_hex(3)}"


class TrainingStatus(BaseModel, frozen=True):
    """The training that is running, or else the last one."""

    state: Literal["idle", "running", "done", "failed"] = "idle"
    stage: str | None = None
    done: int = 0
    total: int = Field(default=0, description="The steps of this stage; 0 if unknown.")
    version: str | None = Field(default=None, description="The version that it trained, else the current one.")
    message: str | None = Field(default=None, description="Why it failed, or why it trained no version.")
    is_regression: bool = Field(default=False, description="Whether it failed only because its version is worse.")
