"""One scorer for each method, and the registry through which a stored version finds them."""

from typing import TYPE_CHECKING, Literal

from tagloom.model.scorers.base import Scorer, ScorerInputs
from tagloom.model.scorers.kernel_ridge import KernelRidgeScorer
from tagloom.model.scorers.mpmf import MpmfScorer
from tagloom.model.scorers.s_c2mr import LinearScorer
from tagloom.model.scorers.u_c2mr import LatentScorer

__all__ = [
    "METHODS",
    "SCORERS",
    "KernelRidgeScorer",
    "LatentScorer",
    "LinearScorer",
    "Method",
    "MpmfScorer",
    "Scorer",
    "ScorerInputs",
]

SCORERS: dict[str, type[Scorer]] = {
    "s-c2mr": LinearScorer,
    "u-c2mr": LatentScorer,
    "mpmf": MpmfScorer,
    "kernel-ridge": KernelRidgeScorer,
}

METHODS = ("blend", *SCORERS)

if TYPE_CHECKING:
    type Method = str
else:
    type Method = Literal[METHODS]  # Validation and the OpenAPI schema follow the registry.
