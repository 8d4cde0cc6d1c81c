"""`StarterVocabulary`: a zero-shot classifier over the starter's labels. `docs/starter.md` describes the scoring."""

from collections.abc import Mapping, Sequence
from functools import cache, cached_property, lru_cache
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict
from safetensors.numpy import load_file
from scipy.sparse import csr_array

from tagloom.arrays import BoolArray, FloatArray, IntArray, make_row_slices, normalize_rows, sigmoid
from tagloom.encoders import DEFAULT_ENCODER, EncoderSpec
from tagloom.encoders.text import MAX_CACHED_TEXTS, TextEncoder
from tagloom.encoders.tokens import ImageTokens, TokenFormat
from tagloom.labels import Label, fold_text
from tagloom.starter.token_scoring import TokenParameters, TokenScorer

type Tensors = Mapping[str, NDArray[Any]]

STARTER_THRESHOLD = 0.5
"""The probability from which a label that is scored by its name is accepted."""

_TEXT_LABEL = "text"
_MAX_CACHED_NAME_LISTS = 8
"""A model looks up the same list of names for every image."""
_TRANSLATION_COSINES = (0.35, 0.6)
"""Among Corel5k's German tag names, the nearest label is wrong below the first cosine, and right above the second."""
_MIN_MASS = 1e-30
"""Avoids 0 / 0 where an exponential underflows."""


class ScoringParameters(BaseModel):
    """The constants that turn cosines into probabilities. They are shared by all labels."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    free_text_slope: float
    free_text_midpoint: float
    """The sigmoid for a name outside the vocabulary, which has no descendants or competitors."""
    slope: float = 0
    """The gain from a label's cosine to its log-odds."""
    midpoint: float = 0
    """The cosine at which a label without descendants and with a hubness of zero is as likely as not."""
    hubness_weight: float = 0
    """A word near many others is general, and matches images weakly. Its midpoint falls by this times its hubness."""
    breadth_weight: float = 0
    """A label's midpoint falls by this times `log(1 + descendant count)`, since a broad label applies more often."""
    centroid_weight: float = 0
    """The weight of the mean direction of a label's descendants, added to its own vector."""
    descendant_weight: float = 0
    """The fraction by which a label's cosine moves up to that of its best descendant."""
    competition_slope: float = 0
    """The gain from a cosine to the logit of the softmax among competing labels."""
    look_alike_cosine: float = 1
    """Tags whose vectors are closer than this compete, with a weight that rises linearly from 0."""
    look_alike_weight: float = 0
    """That weight at a cosine of 1."""
    text_slope: float = 0
    text_midpoint: float = 0
    """The sigmoid that detects a picture of text, from its cosine with the label `text`."""
    tokens: TokenParameters | None = None
    """Replaces the slopes and midpoints above for images that have token vectors."""


class StarterMetadata(BaseModel):
    """The part of a vocabulary that is stored as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    concepts: list[str]
    tags: list[str]
    parameters: ScoringParameters
    synonyms: dict[str, str] = {}
    """Another name -> its label."""


class StarterVocabulary:
    """Labels with their text embeddings, calibration, hierarchy and look-alikes. Thread-safe.

    Args:
        tensors: From `build_tensors` or `to_tensors`. Damaged ones raise `KeyError` or `ValueError`.
    """

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        metadata = StarterMetadata.model_validate_json(tensors["metadata"].tobytes())
        self.parameters, self._synonyms = metadata.parameters, metadata.synonyms
        self.labels = [Label("concept", name) for name in metadata.concepts]
        self.labels += [Label("tag", name) for name in metadata.tags]
        """Concepts first. No two have the same name."""
        self.vectors: FloatArray = normalize_rows(tensors["vectors"].astype(np.float32))
        """Shape (labels, embedding size): each label's unit vector in the encoder's text space."""
        self.vectors.setflags(write=False)
        self._biases = tensors["biases"].astype(np.float32)[:, None]
        self._find_columns = lru_cache(_MAX_CACHED_NAME_LISTS)(self._look_up_names)
        self._get_token_directions = cache(self._project_labels)
        self._find_translation = lru_cache(MAX_CACHED_TEXTS)(self._compute_translation)

        label_count = len(self.labels)
        self._lineage = _build_sparse_matrix(tensors["lineage"], label_count)
        """Row `i` marks the descendants of label `i`."""
        self._ancestry = csr_array(self._lineage.T)
        self._parents = np.flatnonzero(np.diff(self._lineage.indptr))
        self._look_alikes = _build_sparse_matrix(tensors["look_alikes"], label_count, tensors["look_alike_weights"])
        self._family_roots = tensors["family_roots"].astype(np.intp)
        """For each label, the ancestor within which it competes, or the label itself."""
        self._weights = self.vectors.copy()
        centroids = normalize_rows(self._lineage[self._parents] @ self.vectors)
        self._weights[self._parents] = normalize_rows(
            self.vectors[self._parents] + self.parameters.centroid_weight * centroids
        )

    def to_tensors(self) -> dict[str, NDArray[Any]]:
        """The whole vocabulary as arrays, which a model version stores so that its answers never change."""
        return dict(self._tensors)

    def get_column(self, name: str) -> int | None:
        """The index in `labels` of `name`, in any case, or of its synonym, singular or plural."""
        return self._columns.get(fold_text(name))

    def predict_probabilities(self, embeddings: FloatArray, tokens: ImageTokens | None = None) -> FloatArray:
        """Map image `embeddings` (images, embedding size) and their `tokens` to probabilities (images, labels).

        Look-alikes share their probability, and no label scores above its ancestors.
        """
        probabilities = np.empty((len(embeddings), len(self.labels)), dtype=np.float32)
        for rows in make_row_slices(len(embeddings) if self.labels else 0, len(self.labels), cells=200_000):
            cosines = self._weights @ embeddings[rows].T
            if tokens is None:
                block = self._score_embeddings(cosines)
            else:
                directions = self._get_token_directions(tokens.format)
                block = self._token_scorer.predict(cosines, tokens[rows], directions, self._get_branch_maxima)
            self._apply_text_rule(block, embeddings[rows])
            probabilities[rows] = self._get_branch_maxima(block).T
        return probabilities

    def get_everyday_columns(self) -> IntArray:
        """The labels of things that are often in a photo without being its subject."""
        return np.flatnonzero(self._token_scorer.is_everyday)

    def get_matching_vectors(self, names: Sequence[str], text_vectors: FloatArray) -> FloatArray:
        """`text_vectors`, from `encode_names`, with each broad label's vector moved toward its descendants'."""
        columns, is_known = self._find_columns(tuple(names))
        vectors = text_vectors.copy()
        vectors[is_known] = self._weights[columns[is_known]]
        return vectors

    def encode_names(self, names: Sequence[str], encoder: EncoderSpec) -> FloatArray:
        """Unit vectors (names, embedding size). Only names outside the vocabulary go through the text tower.

        A single word that is very close to a label is usually its translation, and matches images more weakly than
        the English word does. Its vector is moved toward the label's.
        """
        columns, is_known = self._find_columns(tuple(names))
        vectors = np.empty((len(names), encoder.embedding_size), dtype=np.float32)
        if is_known.any():
            vectors[is_known] = self.vectors[columns[is_known]]
        if not is_known.all():
            vectors[~is_known] = encoder.text.encode_texts(compress(names, ~is_known))
        for index, name in enumerate(map(fold_text, names)):
            if self.labels and not is_known[index] and " " not in name:
                column, weight = self._find_translation(name, encoder.text)
                vectors[index] = normalize_rows(vectors[index] + weight * self.vectors[column])
        return vectors

    def predict_names(
        self,
        embeddings: FloatArray,
        names: Sequence[str],
        text_vectors: FloatArray,
        tokens: ImageTokens | None = None,
        probabilities: FloatArray | None = None,
    ) -> FloatArray:
        """The probability that each of `names` applies to each image, with no example: (images, names).

        A name in the vocabulary takes that label's probability. No probability depends on the other names.

        Args:
            embeddings: Shape (images, embedding size).
            names: Label names or free text, in any language that the encoder reads.
            text_vectors: The result of `encode_names` for `names`.
            tokens: The images' token vectors.
            probabilities: The result of `predict_probabilities` for `embeddings`, if the caller has it.
        """
        columns, is_known = self._find_columns(tuple(names))
        result = np.empty((len(embeddings), len(names)), dtype=np.float32)
        if is_known.any():
            for rows in make_row_slices(len(embeddings), len(self.labels)):
                if probabilities is None:
                    block = self.predict_probabilities(embeddings[rows], None if tokens is None else tokens[rows])
                else:
                    block = probabilities[rows]
                result[rows, is_known] = block[:, columns[is_known]]
        if not is_known.all():
            result[:, ~is_known] = self._score_free_texts(embeddings, tokens, text_vectors[~is_known])
        return result

    @cached_property
    def _token_scorer(self) -> TokenScorer:
        assert self.parameters.tokens is not None
        return TokenScorer(
            self.parameters.tokens,
            self._tensors["is_everyday"],
            self._tensors["is_ubiquitous"],
            self._tensors["hubness"].astype(np.float32),
            np.log1p(np.diff(self._lineage.indptr), dtype=np.float32),
            self._family_roots,
            csr_array(self._look_alikes - self._lineage),
        )

    def _apply_text_rule(self, probabilities: FloatArray, embeddings: FloatArray) -> None:
        """On a picture of text, keep only the labels of text: the encoder takes the word TIGER for a tiger."""
        if self.parameters.text_slope and (column := self.get_column(_TEXT_LABEL)) is not None:
            margins = embeddings @ self.vectors[column] - self.parameters.text_midpoint
            is_text = sigmoid(self.parameters.text_slope * margins)
            probabilities *= 1 - is_text * ~self._tensors["describes_text"][:, None]
            probabilities[column] = np.maximum(probabilities[column], is_text)

    def _project_labels(self, token_format: TokenFormat) -> FloatArray:
        return np.asarray(self._weights @ token_format.projection)

    def _score_embeddings(self, cosines: FloatArray) -> FloatArray:
        """Map the `cosines` (labels, images) of images without tokens to probabilities."""
        gaps = self._get_branch_maxima(cosines) - cosines
        logits = self.parameters.slope * (cosines + self.parameters.descendant_weight * gaps) + self._biases
        return sigmoid(logits) * self._compute_shares(cosines)

    def _score_free_texts(self, embeddings: FloatArray, tokens: ImageTokens | None, texts: FloatArray) -> FloatArray:
        cosines = embeddings @ texts.T
        if tokens is None:
            return sigmoid(self.parameters.free_text_slope * (cosines - self.parameters.free_text_midpoint))
        shape = self._token_scorer.parameters.free_text
        mixed = shape.mix_cosines(cosines, tokens.compute_best_cosines(texts @ tokens.format.projection))
        return sigmoid(shape.slope * (mixed - shape.midpoint))

    @cached_property
    def _columns(self) -> dict[str, int]:
        names = {fold_text(label.name): column for column, label in enumerate(self.labels)}
        names |= {synonym: names[name] for synonym, name in self._synonyms.items()}
        return {form: column for name, column in names.items() for form in _list_inflections(name)} | names

    def _look_up_names(self, names: tuple[str, ...]) -> tuple[IntArray, BoolArray]:
        """Each name's column, or -1, and whether it has one."""
        columns = np.array([self._columns.get(fold_text(name), -1) for name in names], dtype=np.intp)
        return columns, columns >= 0

    def _compute_translation(self, word: str, text_encoder: TextEncoder) -> tuple[int, float]:
        """The label nearest to `word`, and a weight from 0 to 1 for how surely it is the translation."""
        cosines = self.vectors @ text_encoder.encode_texts([word])[0]
        return int(cosines.argmax()), float(np.interp(cosines.max(), _TRANSLATION_COSINES, (0, 1)))

    def _get_branch_maxima(self, values: FloatArray) -> FloatArray:
        """Replace each label's `values` (labels, images) by the maximum over itself and its descendants."""
        maxima = values.copy()
        descendant_maxima = np.maximum.reduceat(values[self._lineage.indices], self._lineage.indptr[self._parents])
        maxima[self._parents] = np.maximum(values[self._parents], descendant_maxima)
        return maxima

    def _compute_shares(self, cosines: FloatArray) -> FloatArray:
        """Each label's softmax share against its competitors: (labels, images), like `cosines`.

        A label's mass includes its descendants'. So where two species tie, each gets half, and their parent gets all.
        """
        odds = np.exp(self.parameters.competition_slope * (cosines - cosines.max(axis=0)))
        mass = odds + self._lineage @ odds
        root_mass = mass[self._family_roots]
        ancestor_odds = self._ancestry @ odds
        competing_mass = np.maximum(root_mass - mass - (ancestor_odds - ancestor_odds[self._family_roots]), 0)
        shares: FloatArray = mass / (mass + competing_mass + self._look_alikes @ odds + _MIN_MASS)
        return shares


def get_vocabulary_path(encoder: EncoderSpec) -> Path:
    """The file that `python -m tagloom.starter` writes for the text tower of `encoder`."""
    return Path(__file__).with_name("data") / f"{encoder.text.name}.safetensors"


def load_starter_vocabulary(encoder: EncoderSpec = DEFAULT_ENCODER) -> StarterVocabulary:
    """The shared vocabulary for `encoder`, without loading the encoder. It has no labels if none ships for it."""
    path = get_vocabulary_path(encoder)
    return _read_vocabulary(path) if path.exists() else _create_empty_vocabulary(encoder)


@cache
def _read_vocabulary(path: Path) -> StarterVocabulary:
    return StarterVocabulary(load_file(path))


def _create_empty_vocabulary(encoder: EncoderSpec) -> StarterVocabulary:
    """A vocabulary that scores every name as free text, with the encoder's own calibration."""
    parameters = ScoringParameters(
        free_text_slope=encoder.text.slope,
        free_text_midpoint=encoder.text.midpoints["tag"],
    )
    metadata = StarterMetadata(concepts=[], tags=[], parameters=parameters)
    tensors: Tensors = {
        "metadata": np.frombuffer(metadata.model_dump_json().encode(), np.uint8),
        "vectors": np.zeros((0, encoder.embedding_size), np.int8),
        **{name: np.zeros((2, 0), np.int16) for name in ("lineage", "look_alikes")},
        **{name: np.zeros(0, np.float16) for name in ("biases", "look_alike_weights", "family_roots")},
    }
    return StarterVocabulary(tensors)


def _list_inflections(name: str) -> list[str]:
    """The regular English plural of `name`, or its singular if it ends in `s`."""
    if name.endswith(("ss", "us", "ch", "sh", "x")):
        return [f"{name}es"]
    if name.endswith("ies"):
        return [f"{name[:-3]}y"]
    if name.endswith("s"):
        return [name[:-1]]
    return [f"{name[:-1]}ies" if name.endswith("y") and name[-2] not in "aeiou" else f"{name}s"]


def _build_sparse_matrix(coordinates: IntArray, size: int, values: FloatArray | None = None) -> csr_array:
    """A `size` x `size` float32 matrix with `values`, by default ones, at `coordinates` (2, entries)."""
    data = np.ones(coordinates.shape[1]) if values is None else values
    return csr_array((data.astype(np.float32), tuple(coordinates.astype(np.int32))), shape=(size, size))
