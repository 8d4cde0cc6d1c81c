"""The model directory: immutable versions of the weights, and the library beside them."""

from tagloom.repository.model_repository import ModelRepository
from tagloom.repository.state import TrainingStatus

__all__ = ["ModelRepository", "TrainingStatus"]
