"""A collection in, a version of the model out: tuning, fitting, calibration and the label cards."""

from tagloom_training.fitting.fit import fit_model
from tagloom_training.fitting.tasks import use_executor

__all__ = ["fit_model", "use_executor"]
