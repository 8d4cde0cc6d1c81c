"""A loaded version: features in, probabilities out."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from tagloom.arrays import BoolArray, Features, FloatArray, IntArray, get_vector_dtype, make_row_slices, normalize_rows
from tagloom.encoders import get_encoder
from tagloom.errors import EncoderError, UsageError
from tagloom.features import DEFAULT_BLOCKS, FeatureExtractor, get_block_size, get_extractor_key
from tagloom.labels import LABEL_KINDS, LabelKind, fold_text
from tagloom.metadata.capture import CaptureMetadata
from tagloom.model.held_out import HeldOutPredictions
from tagloom.model.manifest import LabelCard, Manifest, index_cards
from tagloom.model.names import NameClassifier
from tagloom.model.pooling import pool_features
from tagloom.model.scorers import LatentScorer, Method, ScorerInputs
from tagloom.model.serialization import (
    MANIFEST_FILE,
    ModelWeights,
    read_held_out,
    read_version,
    report_corruption,
)
from tagloom.progress import ProgressCallback, ignore_progress
from tagloom.starter import load_starter_vocabulary

_TRAINING_ADVICE = "Train one with `tagloom train SOURCE --out DIR`, and use it with `--model DIR`."
_SAME_IMAGE_COSINE = 0.99995
"""Only rounding separates two encodings of the same pixels."""


class Model:
    """One immutable version, which any number of threads can share.

    Args:
        cards: The stored cards. Those of the starter labels are appended from the weights.
    """

    def __init__(
        self, manifest: Manifest, cards: Sequence[LabelCard], weights: ModelWeights, directory: Path | None = None
    ) -> None:
        self.manifest, self.weights, self._directory = manifest, weights, directory
        self.labels = labels = [*cards, *(weights.names.create_starter_cards() if weights.names else ())]
        self.starter = weights.names.vocabulary if weights.names else None
        """The version's copy of the starter vocabulary; `None` without an encoder, and in format 1."""
        self.version, self.blocks = manifest.version, manifest.blocks
        self.encoder = get_encoder(self.blocks)
        self.trained_label_count = len(cards)
        """The columns before those of the starter labels."""
        self.is_starter = not any(card.learned for card in cards)
        """Whether it has learned no label, and scores by names alone."""
        self.methods: tuple[str, ...] = ("zero-shot",) if self.is_starter else ("blend",)
        """The methods that give distinct answers."""
        if weights.ensemble is not None:
            self.methods = tuple(next(iter(weights.ensemble.calibrations.values())).networks)
        self.has_latent_space = weights.ensemble is not None
        self.starter_fallback_kinds = frozenset(manifest.starter_fallback_kinds)
        """The kinds whose starter labels are shown only on images that have no accepted library label."""
        self._columns = index_cards(labels)
        self.columns_by_kind = {kind: np.flatnonzero([card.kind == kind for card in labels]) for kind in LABEL_KINDS}
        self.name_vectors = weights.names.texts[: sum(card.learned for card in cards)] if weights.names else None
        """library labels x embedding size: the text vectors of their names; `None` where `starter` is."""

    def create_extractor(self, progress: ProgressCallback = ignore_progress, *, lazy: bool = False) -> FeatureExtractor:
        """Create the extractor that this version was trained with. Raises EncoderError if it is unavailable."""
        for block, key in self.manifest.extractors.items():
            if get_extractor_key(block) != key:
                raise EncoderError(f"The model needs the extractor {key!r} for {block}, which this tagloom lacks.")
        return FeatureExtractor(self.blocks, reference=self.manifest.reference, lazy=lazy, progress=progress)

    def get_column(self, kind: LabelKind, name: str) -> int | None:
        """Return the index of a label, in any spelling, in `labels` and in the scores."""
        return self._columns.get((kind, fold_text(name)))

    def predict_scores(
        self,
        features: Features,
        method: Method = "blend",
        known: IntArray | None = None,
        captures: Sequence[CaptureMetadata] | None = None,
    ) -> FloatArray:
        """Return images x labels: the probability that each label applies.

        Args:
            features: Block name -> images x block size.
            method: `blend`, or the name of one scorer.
            known: Columns that every one of the images is known to have.
            captures: Each image's capture metadata. Without it, the scores depend on the pixels alone.
        """
        if method != "blend" and self.is_starter:
            raise UsageError(f"The method {method} needs a trained model; the starter is zero-shot. {_TRAINING_ADVICE}")
        if self.has_latent_space and method not in self.methods:
            raise UsageError(f"Version {self.version} has no method {method}. Train it again to add that method.")
        image_count = len(features[self.blocks[0]])
        scores = np.zeros((image_count, len(self.labels)), dtype=np.float32)
        for rows in make_row_slices(image_count, max(len(self.labels), 200), cells=400_000):
            scores[rows] = self._predict({block: features[block][rows] for block in self.blocks}, method, known)
        if self.weights.events is not None and image_count:
            self.weights.events.adjust_scores(scores, captures)
        return scores

    def score_texts(self, features: Features, names: Sequence[str], vectors: FloatArray) -> FloatArray:
        """Return images x names zero-shot probabilities, as `StarterVocabulary.predict_names`. It needs an encoder."""
        assert self.encoder is not None
        embeddings = features[self.encoder.name]
        if self.starter is None:
            return self.encoder.text.compute_probabilities(embeddings, vectors, "tag")
        return self.starter.predict_names(embeddings, names, vectors, self.encoder.get_tokens(features))

    def embed_visual(self, features: Features) -> FloatArray:
        """Return unit rows whose cosine is visual similarity: the encoder's, else the learned mix of blocks."""
        if self.encoder is not None:
            return features[self.encoder.name]
        assert self.weights.space is not None
        return self.weights.space.transform(features)

    def embed_latent(self, features: Features) -> FloatArray:
        """Return unit rows in U-C2MR's latent space, where images that would be tagged alike are close."""
        if self.weights.ensemble is None:
            raise UsageError(f"The latent space needs a model trained on tagged images. {_TRAINING_ADVICE}")
        scorer = self.weights.ensemble.base_models.scorers["u-c2mr"]
        assert isinstance(scorer, LatentScorer)
        return normalize_rows(scorer.embed(self._create_inputs(features)))

    def is_training_image(self, features: Features) -> BoolArray:
        """Return, for each image, whether it is one of the landmarks. An export recognises none."""
        if self.weights.ensemble is None:
            return np.zeros(len(features[self.blocks[0]]), dtype=bool)
        return self._create_inputs(features).neighbors.max_cosines > _SAME_IMAGE_COSINE

    def load_held_out(self) -> HeldOutPredictions | None:
        """Read the predictions stored at training. The starter and an exported model have none."""
        return None if self._directory is None else read_held_out(self._directory)

    def _create_inputs(self, features: Features) -> ScorerInputs:
        assert self.weights.space is not None
        assert self.weights.ensemble is not None
        blocks = pool_features(features, self.encoder, self.weights.pooling).blocks
        return self.weights.ensemble.base_models.create_inputs(self.weights.space.transform(blocks), None)

    def _predict(self, features: Features, method: Method, known: IntArray | None) -> FloatArray:
        weights, encoder = self.weights, self.encoder
        if (name_classifier := weights.names or weights.zero_shot) is None or encoder is None:
            name_scores: FloatArray = np.zeros((len(features[self.blocks[0]]), len(self.labels)), dtype=np.float32)
        else:
            name_scores = name_classifier.predict(features[encoder.name], encoder.get_tokens(features))
        if weights.space is None:
            return name_scores
        pooled = pool_features(features, encoder, weights.pooling)
        scores, vectors = name_scores.copy(), weights.space.transform(pooled.blocks)
        if weights.few_shot is not None:
            count = len(weights.few_shot.intercepts)
            scores[:, :count] = weights.few_shot.predict(vectors, name_scores[:, :count])
        if weights.ensemble is not None:
            count = weights.ensemble.label_count
            known = known[known < count] if known is not None and (known < count).any() else None
            inliers = weights.ensemble.novelty.predict_inliers(features[encoder.name] if encoder else vectors)
            scores[:, :count] = weights.ensemble.predict(
                vectors, pooled.embeddings, inliers, name_scores[:, :count], scores[:, :count], method, known
            )
        return scores


def load_model(directory: Path) -> Model:
    """Read one version's directory. Raises ModelError if it is corrupt or from a newer format."""
    contents = read_version(directory)
    with report_corruption(directory / MANIFEST_FILE, "it does not describe the weights: "):
        model = Model(*contents, directory)
        keys = model.manifest.extractors
        model.predict_scores({x: np.ones((1, get_block_size(x)), get_vector_dtype(keys[x])) for x in model.blocks})
    return model


@cache
def load_starter_model(blocks: tuple[str, ...] = DEFAULT_BLOCKS) -> Model:
    """Return the built-in model, which needs no training, for the encoder and any tokens among `blocks`."""
    if (encoder := get_encoder(blocks)) is None:
        return load_starter_model()
    texts = np.zeros((0, encoder.embedding_size), dtype=np.float32)
    names = NameClassifier.create(load_starter_vocabulary(encoder), [], [], texts, LABEL_KINDS)
    keys = {block: str(get_extractor_key(block)) for block in blocks if block in {encoder.name, encoder.token_block}}
    return Model(Manifest(version="starter", blocks=tuple(keys), extractors=keys), [], ModelWeights(names=names))
