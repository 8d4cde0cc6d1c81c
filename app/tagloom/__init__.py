"""Learns the vocabulary of a photo collection, then tags new photos."""

from os import PathLike
from typing import TYPE_CHECKING

from tagloom.errors import TagloomError
from tagloom.progress import ProgressCallback, ignore_progress

# These are imported on first use, so that `tagloom --help` does not load NumPy or httpx.
if TYPE_CHECKING:
    from tagloom.annotation.tagger import Tagger
    from tagloom.client import Client

__all__ = ["Client", "TagloomError", "load"]


def load(directory: str | PathLike[str] | None = None, *, progress: ProgressCallback = ignore_progress) -> Tagger:
    """Open the current version of a model directory.

    Args:
        directory: By default the one that `TAGLOOM_MODEL` names, else the one in the user's data directory, which
            answers with the starter until it is trained.
        progress: Receives the progress of the encoder's first download.
    """
    from tagloom.annotation.tagger import Tagger
    from tagloom.repository import ModelRepository

    return Tagger(ModelRepository.open(directory), progress=progress)


if not TYPE_CHECKING:  # A visible `__getattr__` would make type checkers accept any attribute.

    def __getattr__(name: str) -> object:
        if name == "Client":
            from tagloom.client import Client

            return Client
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
