"""`explain=true`: where in the picture each label is, which library images support it, and how novel the photo is."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from tagloom.annotation.ranking import encode_free_texts
from tagloom.annotation.schemas import Annotation, Region, ScoredLabel
from tagloom.annotation.vocabulary import ServedVocabulary
from tagloom.arrays import Features, FloatArray, IntArray
from tagloom.labels import LEVEL_SEPARATOR
from tagloom.library import ImageFilter, Library
from tagloom.model import Model

MAX_EXPLAINED_LABELS = 50
"""For each list. Later labels get no region and no examples."""

_EXAMPLE_COUNT = 3
_MAX_CANDIDATES = 256
"""A label's examples are chosen among this many of its images, spread evenly over the library."""
_MAX_NOVELTY_REFERENCES = 1_000
_SMOOTHING_PATCHES = 0.4
_REGION_LEVEL = 0.7
"""A region holds the patches around the best one that score in the top 30% of the label's range in the picture."""
_MAX_REGION_AREA = 0.85


class _Sample(NamedTuple):
    rows: IntArray
    ids: dict[int, str]
    """By row."""
    vectors: FloatArray
    """From `Model.embed_visual`."""
    neighbor_cosines: FloatArray
    """Each image's cosine with the nearest other one."""


class Explainer:
    """Explains annotations of one model against one library. Thread-safe."""

    def __init__(self, model: Model, get_library: Callable[[], Library | None]) -> None:
        self._model, self._get_library = model, get_library
        self._get_sample = lru_cache(MAX_EXPLAINED_LABELS)(self._read_sample)

    def explain(
        self, annotation: Annotation, vocabulary: ServedVocabulary, features: Features, identity: str | None
    ) -> None:
        """Fill in the explanation of `annotation`, for the photo with these `features` (one row) and `identity`."""
        library, vector = self._get_library(), self._model.embed_visual(features)
        revision = library.get_revision() if library else 0
        own_rows = library.get_rows_by_identity([identity]).get(identity, []) if library and identity else []
        get_sample = partial(self._get_other_images, revision, own_rows)
        for label in *annotation.concepts, *annotation.tags:
            label.region, label.examples = None, []
        labels = [*annotation.concepts[:MAX_EXPLAINED_LABELS], *annotation.tags[:MAX_EXPLAINED_LABELS]]
        for label, region in zip(labels, self._find_regions(labels, vocabulary, features), strict=True):
            label.region = region
            if library and label.origin == "library" and (sample := get_sample(LEVEL_SEPARATOR.join(label.path))):
                rows = sample.rows[np.argsort(-(sample.vectors @ vector[0]))[:_EXAMPLE_COUNT]].tolist()
                label.examples = [sample.ids[row] for row in rows if row in sample.ids]
        annotation.novelty = _measure_novelty(get_sample(None), vector)

    def _find_regions(
        self, labels: Sequence[ScoredLabel], vocabulary: ServedVocabulary, features: Features
    ) -> list[Region | None]:
        model = self._model
        if not labels or not model.encoder or not model.starter or not (tokens := model.encoder.get_tokens(features)):
            return [None] * len(labels)
        directions = np.zeros((len(labels), tokens.format.projection.shape[1]), dtype=np.float32)
        for index, label in enumerate(labels):
            column = vocabulary.find_column(LEVEL_SEPARATOR.join(label.path) or label.label)
            sources = np.flatnonzero(vocabulary.card_indexes[: model.trained_label_count] == column)
            if len(sources) and model.weights.pooling:
                if not model.labels[sources[0]].event_bound:  # An occasion or a place is in no part of the picture.
                    directions[index] = model.weights.pooling.label_directions[sources[0]]
            else:
                names = label.path[-1:] or (label.label,)
                texts = model.starter.get_matching_vectors(names, encode_free_texts(model, model.encoder, names))
                directions[index] = texts[0] @ tokens.format.projection
        patch_cosines = tokens.compute_cosines(directions)[0][tokens.get_patch_tokens()[0]]
        return [find_region(patch_cosines[:, :, index]) for index in range(len(labels))]

    def _get_other_images(self, revision: int, own_rows: Sequence[int], name: str | None) -> _Sample | None:
        if (sample := self._get_sample(revision, name)) is None:
            return None
        is_other = ~np.isin(sample.rows, own_rows)
        return (
            _Sample(sample.rows[is_other], sample.ids, sample.vectors[is_other], sample.neighbor_cosines[is_other])
            if is_other.any()
            else None
        )

    def _read_sample(self, revision: int, name: str | None) -> _Sample | None:
        """Return some of the images that have the label `name`, or of all. `revision` is part of the cache key."""
        if (library := self._get_library()) is None:
            return None
        rows = library.get_rows(ImageFilter(with_tags=(name,) if name else ()))
        rows = rows[:: len(rows) // (_MAX_CANDIDATES if name else _MAX_NOVELTY_REFERENCES) + 1]
        keys, encoder = self._model.manifest.extractors, self._model.encoder
        blocks = list(library.iter_features({encoder.name: keys[encoder.name]} if encoder else keys, rows))
        if not blocks:
            return None
        vectors = np.vstack([self._model.embed_visual(features) for _, features in blocks])
        cosines = vectors @ vectors.T
        np.fill_diagonal(cosines, -1)
        return _Sample(
            np.concatenate([block_rows for block_rows, _ in blocks]),
            library.get_ids(rows),
            vectors,
            cosines.max(axis=1),
        )


def find_region(patch_scores: FloatArray) -> Region | None:
    """Return the box around the peak of rows x columns `patch_scores`, or `None` if it spans the whole picture."""
    from scipy import ndimage  # It takes 0.1 s to import.

    scores = ndimage.gaussian_filter(patch_scores, _SMOOTHING_PATCHES, mode="nearest")
    components, _ = ndimage.label(scores >= scores.min() + _REGION_LEVEL * np.ptp(scores))
    spans: Any = ndimage.find_objects(components)[components.flat[scores.argmax()] - 1]
    top, bottom, left, right = (
        round(edge / side, 4)
        for span, side in zip(spans, scores.shape, strict=True)
        for edge in (span.start, span.stop)
    )
    region = Region(x=left, y=top, width=round(right - left, 4), height=round(bottom - top, 4))
    return region if region.width * region.height <= _MAX_REGION_AREA else None


def _measure_novelty(sample: _Sample | None, vector: FloatArray) -> float:
    """Return the fraction of the sample's images whose nearest neighbor in it is nearer than that of `vector`."""
    if sample is None or len(sample.rows) < 2:
        return 1.0
    return round(float((sample.neighbor_cosines > (sample.vectors @ vector[0]).max()).mean()), 4)
