"""The list of a model directory's versions."""

from datetime import datetime

from pydantic import BaseModel, Field

from tagloom.errors import ModelError
from tagloom.labels import LabelKind
from tagloom.model.manifest import ValidationMetrics
from tagloom.repository.model_repository import ModelRepository
from tagloom.repository.state import STARTER_VERSION


class VersionSummary(BaseModel):
    """One retained version."""

    version: str
    created: datetime | None = Field(default=None, description="Null for the starter and for a damaged version.")
    current: bool = Field(default=False, description="Whether it is the model directory's current version.")
    images: int = Field(default=0, description="The images that it was trained on.")
    label_count: int = Field(default=0, description="The labels that it learned, without the starter's.")
    blocks: tuple[str, ...] = ()
    held_out: dict[LabelKind, ValidationMetrics] = Field(default={}, description="The blend's quality, by kind.")
    error: str | None = Field(default=None, description="Why it cannot be loaded.")


class VersionCatalog:
    """Versions are immutable, so each undamaged one is read once. Thread-safe."""

    def __init__(self, repository: ModelRepository) -> None:
        self._repository = repository
        self._summaries: dict[str, VersionSummary] = {}

    def list_versions(self) -> list[VersionSummary]:
        """Return the retained versions, newest first. The starter is listed only while it is current."""
        history = self._repository.read_history()
        versions = history.all_versions if history.current else (STARTER_VERSION, *history.all_versions)
        summaries = [self.describe_version(version) for version in versions]
        self._summaries = {summary.version: summary for summary in summaries if summary.created}
        return sorted(summaries, key=lambda summary: -summary.created.timestamp() if summary.created else 0)

    def describe_version(self, version: str) -> VersionSummary:
        """Return the summary of a retained `version`."""
        summary = self._summaries.get(version) or self._read_summary(version)
        is_current = version == (self._repository.get_current_version() or STARTER_VERSION)
        return summary.model_copy(update={"current": is_current})

    def _read_summary(self, version: str) -> VersionSummary:
        try:
            model = self._repository.load_model(version)
        except ModelError as error:
            return VersionSummary(version=version, error=str(error))
        return VersionSummary(
            version=version,
            created=model.manifest.created,
            images=model.manifest.images,
            label_count=sum(card.learned for card in model.labels),
            blocks=model.blocks,
            held_out={kind: by_method["blend"] for kind, by_method in model.manifest.held_out.items()},
        )
