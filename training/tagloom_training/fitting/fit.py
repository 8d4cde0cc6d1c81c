"""Fits one version of the model and writes it. `fit_model` is the whole procedure, in order."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from tagloom.arrays import BoolArray, FloatArray, IntArray
from tagloom.encoders import EncoderSpec
from tagloom.errors import SourceError
from tagloom.features import FeatureExtractor
from tagloom.features.classic import CLASSIC_BLOCKS
from tagloom.labels import Label, LabelKind
from tagloom.library import TrainingCollection
from tagloom.model import HeldOutPredictions, Manifest, Model, StarterMode
from tagloom.model.codec import decode, encode
from tagloom.model.ensemble.ensemble import Ensemble
from tagloom.model.events import EventContext
from tagloom.model.few_shot import FewShotClassifier
from tagloom.model.manifest import FORMAT_VERSION
from tagloom.model.names import NameClassifier
from tagloom.model.pooling import WordPooling, pool_features
from tagloom.model.serialization import ModelWeights, write_version
from tagloom.model.space import FeatureSpace
from tagloom.progress import ProgressCallback, ignore_progress
from tagloom.starter import load_starter_vocabulary
from tagloom_training.fitting.cards import FewShotEvidence, compute_held_out_metrics, create_cards
from tagloom_training.fitting.events import (
    Events,
    find_bound_candidates,
    fit_event_context,
    fit_event_offsets,
    get_validation_groups,
    infer_events,
)
from tagloom_training.fitting.few_shot import FewShotFitter, create_token_settings
from tagloom_training.fitting.pooling import add_example_directions, fit_pooling
from tagloom_training.fitting.rare_labels import calibrate_rare_labels
from tagloom_training.fitting.space import build_space, fit_scaling
from tagloom_training.fitting.splits import Split, split_rows
from tagloom_training.fitting.starter import (
    encode_names,
    find_visible_labels,
    select_fallback_kinds,
    select_starter_kinds,
)
from tagloom_training.fitting.tuning import MIN_TUNING_ROWS, Hyperparameters, tune_kernel, tune_methods
from tagloom_training.fitting.validation import count_sizes, cross_validate, reuse_validation
from tagloom_training.fitting.vocabulary import (
    MIN_TAUGHT_COUNT,
    LabelPartition,
    estimate_ensemble_weights,
    find_supported_labels,
    partition_labels,
)
from tagloom_training.methods import TrainingSet

type TermTexts = Mapping[Label, tuple[str, FloatArray]]
"""For labels that are terms of a vocabulary: the starter word with their meaning or else "", and their text vector."""


def fit_model(
    collection: TrainingCollection,
    output_directory: Path,
    *,
    version: str,
    extractor: FeatureExtractor,
    seed: int = 0,
    starter: StarterMode = "auto",
    previous: Model | None = None,
    retune: bool = False,
    term_texts: TermTexts | None = None,
    excluded_inputs: Collection[str] = (),
    progress: ProgressCallback = ignore_progress,
) -> Model:
    """Fit every method to `collection`, and write the version's files into `output_directory`.

    Args:
        version: The new version's name.
        extractor: The extractor that computed the collection's features.
        starter: Which starter labels the version keeps.
        previous: The version whose text vectors, hyperparameters and validation are reused where they still hold.
        retune: Whether to tune the hyperparameters even if those of `previous` still hold.
        term_texts: What the labels that are terms are scored by, in place of their names.
        excluded_inputs: Prefixes of stacker inputs to leave out of the blend, for an ablation.
    """
    if extractor.encoder is None and not collection.present.nnz:
        raise SourceError(
            "No image has a label to learn from. Tag some, or add an encoder to --features to use the starter's labels."
        )
    manifest = Manifest(
        version=version,
        created=datetime.now(UTC),
        blocks=extractor.blocks,
        extractors=extractor.keys,
        reference=extractor.get_reference_vector(),
        images=len(collection.identities),
    )
    if previous and (
        previous.manifest.extractors != extractor.keys or previous.manifest.format_version < FORMAT_VERSION
    ):
        previous = None
    fit = _Fit(collection, extractor.encoder, previous, seed, progress)

    plan = fit.plan_labels(starter, term_texts or {})
    if not plan.partition.labels:
        write_version(output_directory, manifest, [], weights := ModelWeights(names=plan.names), None)
        return Model(manifest, [], weights, output_directory)
    problem = fit.build_problem(plan, retune=retune)
    fitter, few_shot, evidence = fit.fit_few_shot(plan, problem)
    validated = fit.fit_ensemble(plan, problem, fitter, evidence, excluded_inputs)
    few_shot, evidence = fit.calibrate_few_shot(plan, problem, fitter, few_shot, evidence, validated)
    context = fit.fit_events(plan, problem, validated)

    ensemble, held_out, pooling = None, None, problem.pooling
    if validated is not None:
        ensemble, held_out = validated.ensemble, validated.held_out
        manifest.starter_fallback_kinds = select_fallback_kinds(starter, validated.kind_weights) if plan.names else ()
        manifest.hyperparameters = encode(validated.parameters)
        manifest.held_out = compute_held_out_metrics(held_out, problem.data)
    if pooling is not None and problem.pooled_words is not None:
        name_weights = plan.is_described * evidence.name_reliability
        pooling = add_example_directions(pooling, problem.pooled_words, plan.partition.targets, name_weights)
    cards = create_cards(plan.partition, evidence, ensemble, held_out, context)
    weights = ModelWeights(problem.space, plan.names, few_shot, ensemble, context, pooling=pooling)
    write_version(output_directory, manifest, cards, weights, held_out)
    progress("Fitting", 3, 3)
    return Model(manifest, cards, weights, output_directory)


@dataclass(frozen=True)
class _LabelPlan:
    """How each label is learned."""

    partition: LabelPartition
    names: NameClassifier | None
    is_described: BoolArray
    """For each label of `partition`, whether it is a common word or a term, so that its text describes it."""
    events: Events
    is_event_bound: BoolArray
    """For each label of the collection."""


@dataclass(frozen=True)
class _Problem:
    """The collection in the tuned feature space."""

    pooling: WordPooling | None
    pooled_words: FloatArray | None
    space: FeatureSpace
    data: TrainingSet
    split: Split | None
    """`None` if no label has counter-examples."""
    parameters: Hyperparameters
    has_previous_parameters: bool


@dataclass(frozen=True)
class _ValidatedEnsemble:
    ensemble: Ensemble
    held_out: HeldOutPredictions
    parameters: Hyperparameters
    kind_weights: dict[LabelKind, float]


@dataclass(frozen=True)
class _Fit:
    """The phases of one fit. Each returns what the next takes."""

    collection: TrainingCollection
    encoder: EncoderSpec | None
    previous: Model | None
    seed: int
    progress: ProgressCallback

    def plan_labels(self, starter: StarterMode, term_texts: TermTexts) -> _LabelPlan:
        """Read the label names, and decide how each label is learned."""
        collection, encoder, labels = self.collection, self.encoder, self.collection.labels
        is_supported, events = find_supported_labels(collection), infer_events(collection)
        vectors = collection.features[encoder.name] if encoder else np.hstack([*collection.features.values()])
        is_bound = find_bound_candidates(collection, events, vectors)
        if encoder is None:
            partition = partition_labels(collection, is_bound, np.zeros_like(is_bound))
            return _LabelPlan(partition, None, np.zeros(len(partition.labels), dtype=bool), events, is_bound)

        vocabulary, starter_kinds = load_starter_vocabulary(encoder), select_starter_kinds(starter, collection)
        starter_keys = {label.key for label in vocabulary.labels if label.kind in starter_kinds}
        is_term = np.array([label in term_texts for label in labels], dtype=bool)
        is_kept = is_term | np.array([label.key in starter_keys for label in labels], dtype=bool)
        is_encoded = is_supported & ~is_term & (is_kept | (collection.present.sum(axis=0) > 0))
        names = [label.leaf for label in labels]
        texts = encode_names(names, is_encoded, vocabulary, encoder, self.previous, self.progress)
        for column in np.flatnonzero(is_term).tolist():
            names[column], texts[column] = term_texts[labels[column]]
        is_bound &= ~find_visible_labels(collection, is_bound, vectors, texts, vocabulary)
        partition = partition_labels(collection, is_bound, is_kept)
        names = [names[column] for column in partition.columns.tolist()]
        classifier = NameClassifier.create(vocabulary, partition.labels, names, texts[partition.columns], starter_kinds)
        is_word = np.array([vocabulary.get_column(name) is not None for name in names], dtype=bool)
        return _LabelPlan(partition, classifier, is_word | is_term[partition.columns], events, is_bound)

    def build_problem(self, plan: _LabelPlan, *, retune: bool) -> _Problem:
        """Build the feature space. Tune the hyperparameters, unless those of the previous version still hold."""
        self.progress("Fitting", 0, 3)
        collection, encoder, partition = self.collection, self.encoder, plan.partition
        pooling, texts = None, plan.names.texts if plan.names else None
        if encoder and plan.names and (tokens := encoder.get_tokens(collection.features)) is not None:
            pooling, texts = fit_pooling(tokens, plan.names, partition.targets.counts)
        pooled = pool_features(collection.features, encoder, pooling)
        blocks = pooled.blocks

        parameters, is_tuned = Hyperparameters.create_default(list(blocks), encoder, partition.kinds), False
        if self.previous and self.previous.manifest.hyperparameters and not retune:
            stored = decode(Hyperparameters, self.previous.manifest.hyperparameters)
            parameters = stored if (is_tuned := stored.is_reusable_for(parameters)) else parameters
        scalings = {name: fit_scaling(x, is_embedding=name not in CLASSIC_BLOCKS) for name, x in blocks.items()}
        space, vectors = build_space(blocks, scalings, parameters.block_weights)
        texts = None if texts is None else texts[: partition.ensemble_count]
        data, split = TrainingSet(vectors, partition.kinds, pooled.embeddings, texts, parameters.graph, self.seed), None
        if partition.ensemble_count:
            split = split_rows(data, collection.taken_at, get_validation_groups(plan.events, data.present))
            if not is_tuned and len(split.rows) >= MIN_TUNING_ROWS:
                parameters = tune_kernel(blocks, scalings, data, split, parameters)
                space, vectors = build_space(blocks, scalings, parameters.block_weights)
                parameters = tune_methods(data := replace(data, vectors=vectors), split, parameters)
                data = replace(data, graph_settings=parameters.graph)
        pooled_words = blocks[encoder.token_block] if encoder and pooling else None
        return _Problem(pooling, pooled_words, space, data, split, parameters, is_tuned)

    def fit_few_shot(
        self, plan: _LabelPlan, problem: _Problem
    ) -> tuple[FewShotFitter, FewShotClassifier, FewShotEvidence]:
        """Move every label from its name toward its examples."""
        predict_names = partial(self._predict_names, plan.names) if plan.names else None
        settings, targets = None, plan.partition.targets
        if problem.pooling is not None:
            default = Hyperparameters.create_default(list(problem.space.blocks), self.encoder, plan.partition.kinds)
            settings = create_token_settings(problem.space, default.block_weights)
        fitter = FewShotFitter(problem.data.vectors, targets, predict_names, plan.is_described, self.seed, settings)
        few_shot, reliability = fitter.fit()
        probabilities = few_shot.predict(fitter.vectors, fitter.name_probabilities)
        return fitter, few_shot, FewShotEvidence(probabilities, fitter.targets, reliability)

    def fit_ensemble(
        self,
        plan: _LabelPlan,
        problem: _Problem,
        fitter: FewShotFitter,
        evidence: FewShotEvidence,
        excluded_inputs: Collection[str],
    ) -> _ValidatedEnsemble | None:
        """Fit, validate and calibrate the ensemble, for the labels that have counter-examples."""
        data, split, parameters = problem.data, problem.split, problem.parameters
        if split is None:
            return None
        # Without an encoder no name prior can be lost, so the ensemble has the whole weight.
        labels, identities = plan.partition.labels[: plan.partition.ensemble_count], self.collection.identities
        label_weights = np.ones(len(labels), dtype=np.float32)
        kind_weights = {kind: 1.0 for kind, _, _ in data.list_kinds()}
        for kind, targets, columns in data.list_kinds() if plan.names else ():
            kind_weights[kind], label_weights[columns] = estimate_ensemble_weights(
                targets, targets.select_rows(fitter.rows), evidence.probabilities[:, columns]
            )
        visual = self.collection.features[self.encoder.name] if self.encoder else data.vectors
        if (
            problem.has_previous_parameters
            and self.previous
            and (reused := reuse_validation(data, visual, parameters, identities, labels, self.previous))
        ):
            return _ValidatedEnsemble(*reused, parameters, kind_weights)
        ensemble, held_out = cross_validate(
            data, visual, split, parameters, fitter, label_weights, identities, excluded_inputs, self.progress
        )
        sizes = count_sizes(data, len(split.rows))
        parameters = replace(parameters, validated_on=sizes, across_events=split.is_across_events)
        return _ValidatedEnsemble(ensemble, held_out, parameters, kind_weights)

    def calibrate_few_shot(
        self,
        plan: _LabelPlan,
        problem: _Problem,
        fitter: FewShotFitter,
        few_shot: FewShotClassifier,
        evidence: FewShotEvidence,
        validated: _ValidatedEnsemble | None,
    ) -> tuple[FewShotClassifier, FewShotEvidence]:
        """Calibrate the rare labels outside the ensemble, as far as the ensemble has the weight for their kind."""
        if validated is None or problem.split is None:
            return few_shot, evidence
        partition, counts = plan.partition, plan.partition.targets.counts
        is_rare = (counts > 0) & (counts < MIN_TAUGHT_COUNT) & ~plan.is_event_bound[partition.columns]
        is_rare[: partition.ensemble_count] = False
        weights = is_rare * np.array([validated.kind_weights.get(label.kind, 0) for label in partition.labels])
        few_shot = calibrate_rare_labels(few_shot, fitter, problem.split, weights)
        return few_shot, replace(evidence, probabilities=few_shot.predict(fitter.vectors, fitter.name_probabilities))

    def fit_events(
        self, plan: _LabelPlan, problem: _Problem, validated: _ValidatedEnsemble | None
    ) -> EventContext | None:
        """Return the context of events, or `None` if no label depends on them."""
        offsets = csr_array((plan.events.count, 0), dtype=np.float32)
        if validated is not None:
            offsets = fit_event_offsets(plan.events, validated.held_out, self.collection.identities, problem.data)
        if not plan.is_event_bound.any() and not offsets.nnz:
            return None
        return fit_event_context(self.collection, plan.events, plan.partition.columns, plan.is_event_bound, offsets)

    def _predict_names(self, names: NameClassifier, rows: IntArray) -> FloatArray:
        assert self.encoder is not None
        features = {block: vectors[rows] for block, vectors in self.collection.features.items()}
        tokens = self.encoder.get_tokens(features)
        return names.vocabulary.predict_names(features[self.encoder.name], names.names, names.texts, tokens)
