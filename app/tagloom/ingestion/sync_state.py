"""The state of `tagloom sync`, stored in the library so that the service can show it."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from tagloom.repository import ModelRepository

_SYNC_SETTING = "sync"


class SourceSyncState(BaseModel, frozen=True):
    """The result of the last pass for one source."""

    name: str
    ok: bool
    message: str | None = Field(default=None, description="Why the source could not be read or written.")
    image_count: int = 0


class SyncState(BaseModel, frozen=True):
    """The pass that is running, or else the last one."""

    state: Literal["never", "running", "ok", "failed"] = "never"
    started_at: datetime | None = None
    finished_at: datetime | None = None
    last_success_at: datetime | None = None
    next_pass_at: datetime | None = Field(default=None, description="Null without `--every`.")
    pass_count: int = Field(default=0, description="All finished passes.")
    failure_count: int = Field(default=0, description="All failed passes.")
    encoded_count: int = Field(default=0, description="Images that the last pass encoded.")
    written_count: int = Field(default=0, description="Photos whose labels the last pass changed.")
    waiting_count: int = Field(default=0, description="Files that are still being copied, or have no preview yet.")
    unfitted_count: int = Field(default=0, description="Images that changed since the last fit.")
    version: str | None = Field(default=None, description="The version that the last pass published, if any.")
    message: str | None = Field(default=None, description="Why the last pass failed.")
    sources: list[SourceSyncState] = []


def read_sync_state(repository: ModelRepository) -> SyncState:
    """Return the stored state, without creating a library. A pass whose process was killed is reported as failed."""
    state = _read_stored_state(repository)
    # A pass holds the training lock. The second read covers a pass that finished after the first.
    if state.state == "running" and not repository.version_store.is_training():
        state = _read_stored_state(repository)
        if state.state == "running":
            message = "The pass was interrupted. The next pass resumes it."
            return state.model_copy(update={"state": "failed", "message": message})
    return state


def _read_stored_state(repository: ModelRepository) -> SyncState:
    if not repository.has_library:
        return SyncState()
    return SyncState.model_validate(repository.library.read_setting(_SYNC_SETTING) or {})


def write_sync_state(repository: ModelRepository, state: SyncState) -> None:
    repository.library.write_setting(_SYNC_SETTING, state.model_dump(mode="json"))
