"""One solver for each method, and the registry that training and the scikit-learn estimators share."""

from tagloom.model.scorers import SCORERS
from tagloom_training.methods import kernel_ridge, mpmf, s_c2mr, u_c2mr
from tagloom_training.methods.base import MethodSpec, TrainingSet

__all__ = ["METHOD_SPECS", "SETTINGS_TYPES", "MethodSpec", "TrainingSet", "register_method"]

METHOD_SPECS: dict[str, MethodSpec] = {
    "s-c2mr": s_c2mr.SPEC,
    "u-c2mr": u_c2mr.SPEC,
    "mpmf": mpmf.SPEC,
    "kernel-ridge": kernel_ridge.SPEC,
}
SETTINGS_TYPES = {name: type(spec.default_settings) for name, spec in METHOD_SPECS.items()}


def register_method(name: str, spec: MethodSpec) -> None:
    """Add a method to this process. It is then tuned, fitted, calibrated, blended, stored and loaded."""
    METHOD_SPECS[name], SCORERS[name], SETTINGS_TYPES[name] = spec, spec.scorer_type, type(spec.default_settings)
