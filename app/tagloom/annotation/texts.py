"""Scores from text alone: free text in a request, and the terms of a vocabulary that have no example."""

import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched, compress
from typing import NamedTuple

import numpy as np

from tagloom.arrays import Features, FloatArray, normalize_rows
from tagloom.encoders import EncoderSpec
from tagloom.errors import StorageError
from tagloom.labels import Label, fold_text
from tagloom.library import Library, Term, TermSet
from tagloom.model import Model
from tagloom.progress import ProgressCallback, ignore_progress
from tagloom.starter import load_starter_vocabulary

_NAME_WEIGHT, _SYNONYM_WEIGHT, _DESCRIPTION_WEIGHT, _PARENT_WEIGHT = 1.0, 1.0, 4.0, 0.4
_MAX_ENCODED_SYNONYMS = 3
_MAX_ENCODED_PARENTS = 2
_MIN_STARTER_COSINE = 0.75
"""A term whose vector stays this close to that of the starter word among its names has that word's meaning."""
_PHRASES_PER_WRITE = 128
_TERMS_PER_READ = 4_096
_SHORTLIST_SIZE = 1_024


class TermMeaning(NamedTuple):
    """All that determines the text vector of a term."""

    weighted_phrases: tuple[tuple[str, float], ...]
    starter_names: tuple[str, ...]
    """The names under which it may take the calibrated score of a starter word."""


@dataclass(frozen=True)
class TermTexts:
    """The arguments of `Model.score_texts` for some terms."""

    meanings: Sequence[TermMeaning]
    names: list[str]
    """For each term, the starter word whose calibrated score it takes, or an empty string."""
    vectors: FloatArray
    """Shape (terms, embedding size): unit rows."""


class TermScorer:
    """Scores `terms` from their texts. Thread-safe; the vectors are loaded, or encoded, on first use."""

    def __init__(self, model: Model, terms: Sequence[Term], all_terms: TermSet, library: Library | None) -> None:
        self._model, self._terms, self._all_terms, self._library = model, terms, all_terms, library
        self._texts: TermTexts | None = None
        self._earlier_texts: TermTexts | None = None
        self._lock = threading.Lock()

    def keep_texts(self, earlier: TermScorer) -> None:
        """Reuse the texts of the `earlier` scorer if they turn out to be the same, as after most edits."""
        self._earlier_texts = earlier._texts or earlier._earlier_texts

    def load_texts(self) -> TermTexts | None:
        """Return the terms' texts, or `None` if there is no term or no encoder."""
        with self._lock:
            if self._texts is None and self._terms and (encoder := self._model.encoder) and self._library:
                meanings, earlier = [_get_meaning(term, self._all_terms) for term in self._terms], self._earlier_texts
                is_same = earlier and earlier.meanings == meanings
                self._texts = earlier if is_same else _compose_texts(self._library, encoder, meanings)
            self._earlier_texts = None
            return self._texts

    def predict_scores(self, features: Features) -> FloatArray:
        """Return (images, terms) probabilities, which are 0 without an encoder.

        In a large vocabulary, only starter words and each image's best terms get the model's full scoring. The others
        keep the probability from the cosine with the whole image.
        """
        if (texts := self.load_texts()) is None or (encoder := self._model.encoder) is None:
            return np.zeros((len(features[self._model.blocks[0]]), len(self._terms)), dtype=np.float32)
        if len(self._terms) <= _SHORTLIST_SIZE:
            return self._model.score_texts(features, texts.names, texts.vectors)
        scores = encoder.text.compute_probabilities(features[encoder.name], texts.vectors, "tag")
        for row, columns in enumerate(np.argpartition(scores, -_SHORTLIST_SIZE, axis=1)[:, -_SHORTLIST_SIZE:]):
            image = {block: vectors[row : row + 1] for block, vectors in features.items()}
            scores[row, columns] = self._model.score_texts(image, [""] * len(columns), texts.vectors[columns])[0]
        if words := list(compress(range(len(texts.names)), texts.names)):
            scores[:, words] = self._model.score_texts(features, [*filter(None, texts.names)], texts.vectors[words])
        return scores


def _get_meaning(term: Term, all_terms: TermSet) -> TermMeaning:
    """A description or a homonym overrides the starter's meaning, and a group needs scores on one scale."""
    has_own_meaning = term.description or term.group or term.label.key in all_terms.ambiguous_leaves
    names = (term.label.leaf, *term.synonyms[:_MAX_ENCODED_SYNONYMS])
    return TermMeaning(_list_phrases(term), () if has_own_meaning else names)


def _list_phrases(term: Term) -> tuple[tuple[str, float], ...]:
    """Return the weighted phrases of `term`: its name, its first synonyms, its description and its parents' names."""
    parts = (
        ([term.label.leaf], _NAME_WEIGHT),
        (term.synonyms[:_MAX_ENCODED_SYNONYMS], _SYNONYM_WEIGHT),
        ([term.description] if term.description else [], _DESCRIPTION_WEIGHT),
        ([path[-1] for path in term.parents[:_MAX_ENCODED_PARENTS]], _PARENT_WEIGHT),
    )
    return tuple((fold_text(text), weight / len(texts)) for texts, weight in parts for text in texts)


def find_unencoded_phrases(library: Library, encoder: EncoderSpec, terms: Iterable[Term]) -> list[str]:
    """Return the phrases of `terms` for which the library has no vector."""
    phrases = dict.fromkeys(phrase for term in terms for phrase, _ in _list_phrases(term))
    batches = batched(phrases, _TERMS_PER_READ, strict=False)
    stored = {phrase for batch in batches for phrase in library.read_text_vectors(get_tower_key(encoder), batch)}
    return [phrase for phrase in phrases if phrase not in stored]


def encode_phrases(
    library: Library,
    encoder: EncoderSpec,
    phrases: Sequence[str],
    progress: ProgressCallback = ignore_progress,
    thread_count: int = 1,
) -> dict[str, FloatArray]:
    """Encode `phrases`, and store them in batches, so that an interrupted run resumes. Returns float16 vectors."""
    starter, vectors = load_starter_vocabulary(encoder), dict[str, FloatArray]()
    for batch in batched(phrases, _PHRASES_PER_WRITE, strict=False):
        for part in batched(batch, thread_count if thread_count == 1 else 4 * thread_count, strict=False):
            progress("Reading the terms", len(vectors), len(phrases))
            vectors.update(zip(part, starter.encode_names(part, encoder).astype(np.float16), strict=True))
        with suppress(StorageError):  # A read-only library is still served.
            library.store_text_vectors(get_tower_key(encoder), {phrase: vectors[phrase] for phrase in batch})
    return vectors


def read_term_texts(
    library: Library, encoder: EncoderSpec, labels: Iterable[Label], progress: ProgressCallback = ignore_progress
) -> dict[Label, tuple[str, FloatArray]]:
    """Return the name and the vector from which training starts, for those `labels` that are terms.

    It also encodes what the other terms lack, as after a change of encoder, so that serving does not have to.
    """
    all_terms = library.get_terms()
    encode_phrases(library, encoder, find_unencoded_phrases(library, encoder, all_terms), progress)
    terms = {label: term for label in labels if (term := all_terms.find_term(label))}
    texts = _compose_texts(library, encoder, [_get_meaning(term, all_terms) for term in terms.values()])
    return dict(zip(terms, zip(texts.names, texts.vectors, strict=True), strict=True))


def _compose_texts(library: Library, encoder: EncoderSpec, meanings: Sequence[TermMeaning]) -> TermTexts:
    vectors = np.zeros((len(meanings), encoder.embedding_size), dtype=np.float32)
    for start in range(0, len(meanings), _TERMS_PER_READ):
        batch = meanings[start : start + _TERMS_PER_READ]
        phrases = {phrase for meaning in batch for phrase, _ in meaning.weighted_phrases}
        stored = library.read_text_vectors(get_tower_key(encoder), phrases)
        stored |= encode_phrases(library, encoder, sorted(phrases - stored.keys()))
        stored = {phrase: vector.astype(np.float32) for phrase, vector in stored.items()}
        for row, meaning in enumerate(batch, start):
            for phrase, weight in meaning.weighted_phrases:
                vectors[row] += weight * stored[phrase]
        vectors[start : start + len(batch)] = normalize_rows(vectors[start : start + len(batch)])

    starter, names = load_starter_vocabulary(encoder), []
    for meaning, vector in zip(meanings, vectors, strict=True):
        columns = ((name, starter.get_column(name)) for name in meaning.starter_names)
        words = (name for name, x in columns if x is not None and starter.vectors[x] @ vector >= _MIN_STARTER_COSINE)
        names.append(next(words, ""))
    return TermTexts(meanings, names, vectors)


def get_tower_key(encoder: EncoderSpec) -> str:
    """Return the key under which the library stores the text vectors of `encoder`."""
    return f"{encoder.text.name}:{encoder.text.tower.key}"
