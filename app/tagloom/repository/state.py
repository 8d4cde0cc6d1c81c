"""The stored state of a model directory: its version history and its training status."""

import re
import secrets
from datetime import UTC, datetime
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, StringConstraints, ValidationError

from tagloom.errors import ModelError

FORMAT = 2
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
    """The versions after the current one. They are retained until the next version is published."""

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

    def append_version(self, version: str, leased: set[str]) -> VersionHistory:
        """Make `version` current, retaining the newest versions and each `leased` one with its predecessor."""
        versions = (*self.versions, version)
        retained = [
            name
            for index, name in enumerate(versions)
            if name in versions[-_RETAINED_VERSION_COUNT:] or leased & set(versions[index : index + 2])
        ]
        return VersionHistory(versions=tuple(retained))

    def select_version(self, version: str | None) -> VersionHistory:
        """Make one of `all_versions` current, or the starter if `version` is `None`."""
        end = 0 if version is None else self.all_versions.index(version) + 1
        return VersionHistory(versions=self.all_versions[:end], rolled_back=self.all_versions[end:])


def generate_version_name() -> str:
    return f"{datetime.now(UTC):%Y%m%d}-{secrets.token_hex(3)}"


class TrainingStatus(BaseModel, frozen=True):
    """The training that is running, or else the last one."""

    state: Literal["idle", "running", "done", "failed"] = "idle"
    stage: str | None = None
    done: int = 0
    total: int = Field(default=0, description="The steps of this stage; 0 if unknown.")
    version: str | None = Field(default=None, description="The version that it made current.")
    message: str | None = Field(default=None, description="Why it failed.")
