"""Finds pairs of labels that mean the same: plurals, typos and synonyms.

Spelling alone confuses `horse` with `house`, and a name's embedding confuses `cat` with `dog`. So the labels' images
are compared too: two names for one subject have images from the same distribution.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Literal

import numpy as np
from scipy.sparse import csc_array

from tagloom.arrays import FloatArray, normalize_rows
from tagloom.curation.schemas import MergeSuggestion
from tagloom.indexes.registry import IndexRegistry
from tagloom.labels import Label, fold_text

type _Pair = tuple[int, int]
type _Reason = Literal["plural", "typo", "synonym"]

_IMAGES_PER_LABEL = 48
_MAX_SAMPLED_IMAGES = 20_000
_MAX_SYNONYM_LABELS = 2_000
_MAX_SYNONYM_CANDIDATES = 64
"""Each candidate costs two passes of the text tower, about 0.2 s."""
_MIN_SYNONYM_IMAGES = 3
_MIN_TYPO_LENGTH = 4
_MAX_TYPO_LENGTH = 40
# Cosines between the centroids of two labels' images. On Corel5k's training rows, two random parts of one label reach
# 0.83 to 0.98, and two different labels that rarely share an image at most 0.90.
_MIN_TYPO_SIMILARITY = 0.4
_MIN_SYNONYM_SIMILARITY = 0.8
_MIN_SYNONYM_SIMILARITY_WITHOUT_NAMES = 0.92
_MIN_NAME_SIMILARITY = 0.5
"""A cosine between two names' embeddings: `sea` and `ocean` have 0.70, and `cat` and `dog` 0.33."""
_MAX_SYNONYM_OVERLAP = 0.1
"""Labels that share more of the rarer one's images describe different things in one scene."""
_PLURAL_RULES = (("s", ""), ("es", ""), ("ies", "y"), ("ves", "f"), ("ves", "fe"), ("men", "man"), ("ren", ""))


def suggest_merges(indexes: IndexRegistry) -> list[MergeSuggestion]:
    """Return suggestions to merge a rarer label into a more frequent one: plurals, then typos, then synonyms."""
    table = indexes.library.read_label_table()
    present = csc_array(table.present)
    counts = np.diff(present.indptr)
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    if len(order) < 2:
        return []
    # From here on, a lower index is a more frequent label.
    labels, counts, present = [table.labels[index] for index in order], counts[order], csc_array(present[:, order])
    centroids = _compute_centroids(indexes, table.rows, present)

    def compare_images(pair: _Pair) -> float:
        return float(np.clip(centroids[pair[0]] @ centroids[pair[1]], 0, 1))

    def is_comparable(pair: _Pair) -> bool:
        first, second = labels[pair[0]], labels[pair[1]]
        is_other_branch = first.path and second.path and first.path[:-1] != second.path[:-1]
        has_same_digits = re.findall(r"\d+", first.leaf) == re.findall(r"\d+", second.leaf)
        return first.kind == second.kind and has_same_digits and not is_other_branch

    names = [_normalize_spelling(label.leaf) for label in labels]
    reasons: dict[_Pair, _Reason] = dict.fromkeys(filter(is_comparable, _iter_plurals(names)), "plural")
    for pair in filter(is_comparable, _iter_near_spellings(names)):
        if names[pair[0]] == names[pair[1]] or compare_images(pair) >= _MIN_TYPO_SIMILARITY:
            reasons.setdefault(pair, "typo")
    candidates = [
        pair for pair in _find_synonym_candidates(centroids, present) if is_comparable(pair) and pair not in reasons
    ]
    for pair in _confirm_synonyms(indexes, labels, candidates[:_MAX_SYNONYM_CANDIDATES], centroids):
        reasons[pair] = "synonym"

    suggestions: dict[int, MergeSuggestion] = {}
    for pair in sorted(
        reasons, key=lambda pair: (["plural", "typo", "synonym"].index(reasons[pair]), -compare_images(pair))
    ):
        target, source = pair
        fields = {"from": labels[source].name, "to": labels[target].name, "kind": labels[source].kind}
        evidence = {"from_count": counts[source], "to_count": counts[target], "score": compare_images(pair)}
        suggestions.setdefault(source, MergeSuggestion.model_validate({**fields, **evidence, "reason": reasons[pair]}))
    return list(suggestions.values())


def _normalize_spelling(name: str) -> str:
    """Remove case, Latin accents, spaces, hyphens and underscores."""
    return re.sub(r"[\u0300-\u036f\s_-]", "", unicodedata.normalize("NFD", fold_text(name)))


def _iter_plurals(names: Sequence[str]) -> Iterator[_Pair]:
    indexes_by_name: dict[str, list[int]] = defaultdict(list)
    for index, name in enumerate(names):
        indexes_by_name[name].append(index)
    for index, name in enumerate(names):
        for plural, singular in _PLURAL_RULES:
            if name.endswith(plural) and len(stem := name.removesuffix(plural) + singular) > 2:
                yield from ((min(index, other), max(index, other)) for other in indexes_by_name.get(stem, ()))


def _iter_near_spellings(names: Sequence[str]) -> Iterator[_Pair]:
    """Yield pairs that are equal after at most one letter is deleted from each, as in SymSpell."""
    indexes_by_variant: dict[str, list[int]] = defaultdict(list)
    for index, name in enumerate(names):
        # The first letter is never deleted: `night` is not a typo of `light`.
        positions = range(1, len(name)) if _MIN_TYPO_LENGTH <= len(name) <= _MAX_TYPO_LENGTH else ()
        for variant in {name, *(name[:at] + name[at + 1 :] for at in positions if not name[at].isdigit())}:
            indexes_by_variant[variant].append(index)
    for group in indexes_by_variant.values():
        yield from combinations(group[:_MAX_SYNONYM_CANDIDATES], 2)


def _compute_centroids(indexes: IndexRegistry, rows: np.ndarray, present: csc_array) -> FloatArray:
    """Return shape (labels, dimensions): the direction from the mean image to the mean of a sample of each label's."""
    label_count, generator = present.shape[1], np.random.default_rng(0)
    sample_size = int(np.clip(_MAX_SAMPLED_IMAGES // label_count, 1, _IMAGES_PER_LABEL))
    samples = [
        generator.permutation(rows[members])[:sample_size]
        for members in np.split(present.indices, present.indptr[1:-1])
    ]
    embeddings = indexes.create_vector_builder("visual").read_vectors(np.unique(np.concatenate(samples)))
    if embeddings is None:
        return np.zeros((label_count, 1), dtype=np.float32)
    vectors = embeddings.vectors - embeddings.vectors.mean(axis=0)
    sums = [vectors[np.isin(embeddings.rows, sample)].sum(axis=0) for sample in samples]
    return normalize_rows(np.array(sums))


def _find_synonym_candidates(centroids: FloatArray, present: csc_array) -> list[_Pair]:
    """Return pairs whose images are alike but mostly distinct, in descending order of similarity."""
    counts = np.diff(present.indptr)
    label_count = min(int(np.count_nonzero(counts >= _MIN_SYNONYM_IMAGES)), _MAX_SYNONYM_LABELS)
    frequent = csc_array(present[:, :label_count], dtype=np.float32)
    overlaps = (frequent.T @ frequent).toarray() / np.maximum(counts[:label_count], 1)
    similarities = np.triu(centroids[:label_count] @ centroids[:label_count].T, 1)
    first, second = np.nonzero((similarities >= _MIN_SYNONYM_SIMILARITY) & (overlaps <= _MAX_SYNONYM_OVERLAP))
    order = np.argsort(-similarities[first, second], kind="stable")
    return list(zip(first[order].tolist(), second[order].tolist(), strict=True))


def _confirm_synonyms(
    indexes: IndexRegistry, labels: Sequence[Label], candidates: Sequence[_Pair], centroids: FloatArray
) -> Iterator[_Pair]:
    """Yield the `candidates` whose names are also similar, or without an encoder, whose images are nearly identical."""
    encoder = indexes.model.encoder
    for first, second in candidates:
        if encoder is None:
            is_synonym = centroids[first] @ centroids[second] >= _MIN_SYNONYM_SIMILARITY_WITHOUT_NAMES
        else:
            names = encoder.text.encode_texts([labels[first].leaf, labels[second].leaf], thread_count=1)
            is_synonym = names[0] @ names[1] >= _MIN_NAME_SIMILARITY
        if is_synonym:
            yield first, second
