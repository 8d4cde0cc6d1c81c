"""Shareable weights: a version without any vector of a single photo, capture time, position or directory.

The kernel's anchors, the landmarks and the novelty references are single photos. Each is replaced by the means of
groups of similar photos, and the weights that depend on it are converted to keep the scores.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from tagloom.arrays import FloatArray, normalize_rows
from tagloom.errors import UsageError
from tagloom.model.ensemble.ensemble import Ensemble, NoveltyDetector, compute_min_distances
from tagloom.model.ensemble.stacking import BaseModels
from tagloom.model.events import EventContext, EventIndex
from tagloom.model.few_shot import FewShotClassifier
from tagloom.model.scorers import KernelRidgeScorer
from tagloom.model.serialization import ModelWeights, read_version, write_version

MIN_GROUP_SIZE = 3
MAX_PHOTO_COSINE, MAX_UNCENTERED_PHOTO_COSINE = 0.9, 0.95
"""A group grows until its mean is at most this close to any one photo, so a burst of near-duplicates is not a group."""
_MIN_INLIER_LOGIT = 5


def export_version(source_directory: Path, output_directory: Path) -> None:
    """Write a shareable copy of the version in `source_directory`, without its held-out predictions."""
    manifest, cards, weights = read_version(source_directory)
    if manifest.images < MIN_GROUP_SIZE:  # Even the collection's mean would be a photo.
        if weights.names is None:
            raise UsageError(
                f"A model of fewer than {MIN_GROUP_SIZE} images cannot be exported without revealing them."
            )
        weights = ModelWeights(names=weights.names)
    if weights.ensemble is not None:
        weights = replace(weights, ensemble=_merge_ensemble(weights.ensemble))
    if weights.few_shot is not None:
        counts = np.array([card.count for card in cards[: len(weights.few_shot.intercepts)]])
        is_photo = (counts < MIN_GROUP_SIZE) | (weights.few_shot.example_cosines > MAX_PHOTO_COSINE)
        weights = replace(weights, few_shot=_remove_detectors(weights.few_shot, is_photo))
        if weights.pooling is not None:  # A label's direction comes from the same examples as its detector.
            directions = weights.pooling.label_directions * ~is_photo[:, None]
            weights = replace(weights, pooling=replace(weights.pooling, label_directions=directions))
    if weights.events is not None:
        weights = replace(weights, events=_remove_events(weights.events))
    write_version(output_directory, manifest, cards, weights, None)


def group_rows(points: FloatArray) -> csr_array:
    """Return groups x points averaging weights for unit rows. The result has no rows if no group can be formed."""
    centered = normalize_rows(points - points.mean(axis=0))
    is_free, groups = np.ones(len(points), dtype=bool), []
    cosines = centered @ centered.T
    # Seeds in dense regions come first, while their nearest neighbors are still free.
    density = np.partition(cosines, -min(MIN_GROUP_SIZE, len(points)), axis=1)[:, -min(MIN_GROUP_SIZE, len(points))]
    for seed in np.argsort(-density, kind="stable"):
        if not is_free[seed]:
            continue
        is_free[seed] = False
        # A group takes free rows if similar ones remain, and otherwise shares rows with other groups.
        order = np.argsort(-(cosines[seed] + 0.15 * is_free + 2 * (np.arange(len(points)) == seed)))
        size = MIN_GROUP_SIZE
        while size <= len(points):
            members = order[:size]
            similarities = cosines[members].sum(axis=0)
            if (
                similarities.max() <= MAX_PHOTO_COSINE * max(similarities[members].sum(), 0) ** 0.5
                and (points[members] @ normalize_rows(points[members].sum(axis=0))).max() <= MAX_UNCENTERED_PHOTO_COSINE
            ):
                groups.append(members)
                is_free[members] = False
                break
            size += 1 + size // 8
    sizes = np.array([len(group) for group in groups], dtype=np.intp)
    columns = np.concatenate([np.zeros(0, np.intp), *groups])
    weights = np.repeat(1 / sizes, sizes).astype(np.float32)
    return csr_array((weights, columns, np.r_[0, sizes.cumsum()]), shape=(len(groups), len(points)))


def _merge_rows(points: FloatArray) -> tuple[csr_array, FloatArray]:
    """Return the averaging weights and the unit means of the groups; one zero row if there is no group."""
    if not (groups := group_rows(points)).shape[0]:
        return csr_array(np.full((1, len(points)), 1 / len(points), np.float32)), np.zeros_like(points[:1])
    return groups, normalize_rows(groups @ points)


class _PhotoMerger:
    """The `PhotoMerger` of one version's base models."""

    def __init__(self, models: BaseModels) -> None:
        self.landmark_groups, self.landmark_points = _merge_rows(models.landmarks.points)
        kernel_scorer = models.scorers["kernel-ridge"]
        assert isinstance(kernel_scorer, KernelRidgeScorer)
        self._landmarks, self._photos = models.landmarks, None if kernel_scorer.uses_metric else kernel_scorer.anchors

    def merge_photos(self, vectors: FloatArray) -> FloatArray:
        return _merge_rows(vectors)[1]

    def remove_photos(self, weights: FloatArray, photos: FloatArray | None = None) -> FloatArray:
        if (photos := self._photos if photos is None else photos) is not None:
            return np.asarray(weights * (np.abs(photos @ normalize_rows(weights.T).T).max(axis=0) <= MAX_PHOTO_COSINE))
        # Without an encoder, the photos are stored only in the landmarks' metric.
        cosines = np.abs(self._landmarks.points @ self._landmarks.project(weights.T).T).max(axis=0)
        return np.asarray(weights * (cosines <= MAX_UNCENTERED_PHOTO_COSINE))


def _merge_ensemble(ensemble: Ensemble) -> Ensemble:
    models, merger = ensemble.base_models, _PhotoMerger(ensemble.base_models)
    neighbor_count = max(1, models.landmarks.neighbor_count // MIN_GROUP_SIZE)
    base_models = replace(
        models,
        landmarks=replace(models.landmarks, points=merger.landmark_points, neighbor_count=neighbor_count),
        scorers={name: scorer.export(merger) for name, scorer in models.scorers.items()},
        prototypes=merger.remove_photos(models.prototypes),
    )
    landmark_labels = csr_array(merger.landmark_groups @ ensemble.context.landmark_labels)
    context = replace(ensemble.context, landmark_labels=landmark_labels)
    return replace(ensemble, base_models=base_models, context=context, novelty=_merge_references(ensemble.novelty))


def _merge_references(novelty: NoveltyDetector) -> NoveltyDetector:
    references = _merge_rows(novelty.references)[1]
    if not references.any():
        return replace(novelty, references=references, max_distance=2.0)
    # Where all photos are alike, the groups are few and large. The limit grows so that their photos remain inliers.
    distance = float(np.quantile(compute_min_distances(novelty.references, references), 0.99))
    max_distance = max(novelty.max_distance, distance + _MIN_INLIER_LOGIT * novelty.scale)
    return replace(novelty, references=references, max_distance=max_distance)


def _remove_detectors(classifier: FewShotClassifier, is_removed: np.ndarray) -> FewShotClassifier:
    """Score the labels in `is_removed` by name only, because their detectors are little more than one photo."""
    return replace(
        classifier,
        coefficients=classifier.coefficients * ~is_removed,
        intercepts=classifier.intercepts * ~is_removed,
        name_slopes=np.where(is_removed, np.float32(1), classifier.name_slopes),
    )


def _remove_events(events: EventContext) -> EventContext:
    return replace(
        events,
        index=EventIndex(np.zeros(0), np.zeros(0), np.zeros((0, 3)), np.zeros((0, 3)), ()),
        logit_offsets=events.logit_offsets[:0],
        event_probabilities=events.event_probabilities[:0],
        sites=events.sites[:0],
        site_radii=events.site_radii[:0],
        site_probabilities=events.site_probabilities[:0],
    )
