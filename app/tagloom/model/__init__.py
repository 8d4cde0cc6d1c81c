"""The stored format of a version, and scoring: features -> images x labels probabilities."""

from tagloom.model.export import export_version
from tagloom.model.held_out import HeldOutPredictions
from tagloom.model.manifest import LabelCard, LabelOrigin, Manifest, StarterMode
from tagloom.model.model import Model, load_model, load_starter_model
from tagloom.model.scorers import METHODS, Method

__all__ = [
    "METHODS",
    "HeldOutPredictions",
    "LabelCard",
    "LabelOrigin",
    "Manifest",
    "Method",
    "Model",
    "StarterMode",
    "export_version",
    "load_model",
    "load_starter_model",
]
