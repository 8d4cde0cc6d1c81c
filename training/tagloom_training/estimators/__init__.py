"""The registered methods as scikit-learn estimators, for your own arrays.

`X` is samples x features, dense or sparse, of any scale. `Y` is samples x labels, 0 or 1, dense or sparse; or one class
for each sample. A row of `Y` that is all zeros is unlabeled: it is excluded from the loss, and still shapes the
neighbor graph or the context term. `context` is samples x tags: the papers' context links `A`.
"""

from tagloom_training.estimators.base import MethodClassifier
from tagloom_training.estimators.classifiers import MPMF, SC2MR, UC2MR, KernelRidge

__all__ = ["MPMF", "SC2MR", "UC2MR", "KernelRidge", "MethodClassifier"]
