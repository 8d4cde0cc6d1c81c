"""`tagloom train` and `tagloom sync`: from sources to the library, and from the library to a new version."""

from tagloom.ingestion.importing import ImportCounts
from tagloom_training.pipeline.run import TrainingResult, train
from tagloom_training.pipeline.status import WorseModelError

__all__ = ["ImportCounts", "TrainingResult", "WorseModelError", "train"]
