"""Upgrades a format-1 version in memory, so that it gives the scores that it gave. The files are never changed.

Format 1 derived its keys from Python field names, omitted absent components, and had its stacker inputs and scoring
constants in the code. They are written out here.
"""

from typing import Any

import numpy as np

from tagloom.labels import LABEL_KINDS
from tagloom.model.codec import StoredKeyError, StoredValues
from tagloom.model.ensemble.refinement import REFINEMENT_INPUTS
from tagloom.model.manifest import compute_precision_interval

_RENAMED_PREFIXES = {
    "ensemble.experts.s_c2mr.": "ensemble.base.scorers.s-c2mr.",
    "ensemble.experts.u_c2mr.": "ensemble.base.scorers.u-c2mr.",
    "ensemble.experts.mpmf.": "ensemble.base.scorers.mpmf.",
    "ensemble.experts.kernel.": "ensemble.base.scorers.kernel-ridge.",
    "ensemble.experts.kernel_": "ensemble.base.scorers.kernel-ridge.",
    "ensemble.experts.": "ensemble.base.",
    "ensemble.familiarity.": "ensemble.novelty.",
    "taught.detectors.": "few_shot.",
    "taught.": "few_shot.",
}
_METHODS = ["blend", "s-c2mr", "u-c2mr", "mpmf"]
_SCORER_INPUTS = [
    "kernel-ridge:soft_logit",
    "kernel-ridge:clipped",
    "kernel-ridge:lift",
    "s-c2mr:logit",
    "u-c2mr:soft_logit",
    "mpmf:logit",
    "kernel-ridge:cooccurrence",
    "kernel-ridge:image_max",
    "kernel-ridge:image_energy",
    "nearest_cosine",
    "prototype",
]
_NAME_INPUTS = ["name_reliability", "name_z_score", "name_margin", "name_lift", "name_cosine", "name_cosine_rare"]
_FREQUENCY_INPUTS = ["log_prior", "rarity"]
_ZERO_SHOT_SLOPE = 30.0
_ZERO_SHOT_MIDPOINTS = {"concept": 0.165, "tag": 0.185}


def upgrade_document(document: dict[str, Any]) -> dict[str, Any]:
    """Add format 2's fields to a format-1 `manifest.json`."""
    return document | {
        "card": document["card"] | {"starter_fallback_kinds": []},
        "labels": [_upgrade_label(card) for card in document["labels"]],
        "parameters": {},
    }


def upgrade_held_out(arrays: StoredValues, cards: list[dict[str, Any]]) -> StoredValues:
    """Convert the arrays of a format-1 `heldout.safetensors`, given the manifest's label `cards`."""
    row_count, label_count = arrays["probabilities.blend"].shape
    return arrays | {
        "probabilities": _METHODS,
        "listed": [kind for kind in LABEL_KINDS if f"listed.{kind}" in arrays],
        "halves": np.zeros(row_count, dtype=np.uint8),
        "thresholds": np.array([[card["threshold"] for card in cards[:label_count]]] * 2, dtype=np.float32),
    }


def upgrade_weights(arrays: StoredValues, cards: list[dict[str, Any]]) -> StoredValues:
    """Convert the arrays of a format-1 `weights.safetensors`, given the manifest's label `cards`."""
    values: StoredValues = {}
    for key, array in arrays.items():
        prefix = next((prefix for prefix in _RENAMED_PREFIXES if key.startswith(prefix)), "")
        values[_RENAMED_PREFIXES.get(prefix, "") + key.removeprefix(prefix)] = array if array.ndim else array.item()
    values |= {
        name: None for name in ("space", "names", "few_shot", "ensemble", "events") if not _list_children(values, name)
    }
    if blocks := _list_children(values, "space.blocks"):
        values["space.blocks"] = blocks
    if "ensemble" not in values:
        _upgrade_ensemble(values)
    if "few_shot" not in values:
        # The classifier now has a column for every library label. Those of the ensemble have no weight.
        padding = (len(values.get("ensemble.label_weights", ())), 0)
        for key in ("few_shot.coefficients", "few_shot.intercepts", "few_shot.name_weights"):
            values[key] = np.pad(values[key], [(0, 0)] * (values[key].ndim - 1) + [padding])
        values["few_shot.name_slopes"] = values["few_shot.example_cosines"] = np.zeros_like(
            values["few_shot.intercepts"]
        )

    # One classifier now scores every label's name. Labels that were learned from examples alone counted as tags.
    parts = [(kind, values.get(f"ensemble.base.kinds.{kind}.names.texts")) for kind in LABEL_KINDS]
    parts += [("tag", values.pop("few_shot.texts", None))]
    kinds = [kind for kind, texts in parts if texts is not None for _ in texts]
    kinds += [card["kind"] for card in cards if not card["learned"]]
    texts = [texts for _, texts in (*parts, ("", values.pop("starter_texts", None))) if texts is not None]
    if not kinds:
        return values | {"zero_shot": None}
    if sum(map(len, texts)) != len(cards):
        raise StoredKeyError("missing key 'starter_texts' or 'taught.texts'")
    return values | {
        "zero_shot.texts": np.vstack(texts),
        "zero_shot.slope": _ZERO_SHOT_SLOPE,
        "zero_shot.midpoints": np.array([_ZERO_SHOT_MIDPOINTS[kind] for kind in kinds], dtype=np.float32),
    }


def _upgrade_ensemble(values: StoredValues) -> None:
    kinds = [kind for kind in LABEL_KINDS if kind in _list_children(values, "ensemble.base.kinds")]
    values |= {
        "ensemble.base.kinds": kinds,
        "ensemble.base.scorers": [*_METHODS[1:], "kernel-ridge"],
        "ensemble.base.scorers.mpmf.fold_in_steps": 6,
        "ensemble.base.scorers.mpmf.agreement_power": 3.0,
        "ensemble.base.scorers.mpmf.vote_weight": 0.0,
        "ensemble.base.scorers.kernel-ridge.linear": None,
        "ensemble.base.scorers.kernel-ridge.name_slopes": np.hstack(
            [values.pop(f"ensemble.base.kinds.{kind}.name_slopes") for kind in kinds]
        ),
        "ensemble.calibrations": kinds,
        "ensemble.label_weights": np.ones(values["ensemble.context.labels.shape"][1], dtype=np.float32),
        "ensemble.context.temperatures": [0.06, 0.3],
    }
    for kind in kinds:
        names, calibration = f"ensemble.base.kinds.{kind}.names", f"ensemble.calibrations.{kind}"
        has_names = bool(_list_children(values, names))
        values |= {f"{names}.sharpness": 1.2, f"{names}.rival_weight": 20.0} if has_names else {names: None}
        values[f"{calibration}.networks"] = _METHODS
        for method in _METHODS:
            inputs = _SCORER_INPUTS + _NAME_INPUTS * has_names if method == "blend" else [f"{method}:soft_logit"]
            values[f"{calibration}.networks.{method}.inputs"] = inputs + _FREQUENCY_INPUTS
        if _list_children(values, refinement := f"{calibration}.refinement"):
            values[f"{refinement}.inputs"] = REFINEMENT_INPUTS
        else:
            values[refinement] = None


def _upgrade_label(card: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stored no prediction counts, so they are recovered from precision, recall and count."""
    precision = card["precision"] or 0.0
    prediction_count = (card["recall"] or 0) * card["count"] / precision if precision else 0
    return card | {
        "expected_precision": precision if card["learned"] else None,
        "precision_interval": compute_precision_interval(precision, prediction_count) if card["learned"] else None,
        "event_bound": False,
    }


def _list_children(values: StoredValues, prefix: str) -> list[str]:
    return sorted({key.removeprefix(f"{prefix}.").partition(".")[0] for key in values if key.startswith(f"{prefix}.")})
