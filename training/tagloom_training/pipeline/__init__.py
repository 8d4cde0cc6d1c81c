"""`tagloom train` and `tagloom sync`: from sources to the library, and from the library to a new version."""

from tagloom_training.pipeline.importing import ImportCounts
from tagloom_training.pipeline.run import TrainingResult, WorseModelError, train

__all__ = ["ImportCounts", "TrainingResult", "WorseModelError", "train"]
