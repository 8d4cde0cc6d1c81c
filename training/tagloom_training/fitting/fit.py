"""Fits one version of the model and writes it. `fit_model` is the whole procedure, in order."""

from collections.abc import Collection
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from tagloom.arrays import FloatArray, IntArray
from tagloom.errors import SourceError
from tagloom.features import FeatureExtractor
from tagloom.library import TrainingCollection
from tagloom.model import Manifest, Model, StarterMode
from tagloom.model.codec import decode, encode
from tagloom.model.manifest import FORMAT_VERSION
from tagloom.model.names import NameClassifier
from tagloom.model.serialization import ModelWeights, write_version
from tagloom.progress import ProgressCallback, ignore_progress
from tagloom.starter import load_starter_vocabulary
from tagloom_training.fitting.cards import FewShotEvidence, compute_held_out_metrics, create_cards
from tagloom_training.fitting.events import (
    find_bound_candidates,
    fit_event_context,
    fit_event_offsets,
    get_validation_groups,
    infer_events,
)
from tagloom_training.fitting.few_shot import FewShotFitter
from tagloom_training.fitting.space import build_space, fit_scaling
from tagloom_training.fitting.splits import split_rows
from tagloom_training.fitting.starter import (
    encode_names,
    find_visible_labels,
    select_fallback_kinds,
    select_starter_kinds,
)
from tagloom_training.fitting.tuning import MIN_TUNING_ROWS, Hyperparameters, tune_kernel, tune_methods
from tagloom_training.fitting.validation import count_sizes, cross_validate, reuse_validation
from tagloom_training.fitting.vocabulary import estimate_ensemble_weights, find_supported_labels, partition_labels
from tagloom_training.methods import TrainingSet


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
        excluded_inputs: Prefixes of stacker inputs to leave out of the blend, for an ablation.
    """
    features, encoder = collection.features, extractor.encoder
    if encoder is None and not collection.present.nnz:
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
    if previous and (previous.manifest.extractors, previous.manifest.format_version) != (
        extractor.keys,
        FORMAT_VERSION,
    ):
        previous = None

    # Read the label names, and decide how each label is learned.
    is_supported, events = find_supported_labels(collection), infer_events(collection)
    embeddings = features[encoder.name] if encoder else None
    is_bound = find_bound_candidates(
        collection, events, np.hstack([*features.values()]) if embeddings is None else embeddings
    )
    is_kept, names = np.zeros_like(is_bound), None
    if encoder is not None and embeddings is not None:
        vocabulary, starter_kinds = load_starter_vocabulary(encoder), select_starter_kinds(starter, collection)
        starter_keys = {label.key for label in vocabulary.labels if label.kind in starter_kinds}
        is_kept = np.array([label.key in starter_keys for label in collection.labels], dtype=bool)
        is_supported &= is_kept | (collection.present.sum(axis=0) > 0)
        texts = encode_names(collection.labels, is_supported, vocabulary, encoder, previous, progress)
        is_bound &= ~find_visible_labels(collection, is_bound, embeddings, texts, vocabulary)
    partition = partition_labels(collection, is_bound, is_kept)
    if encoder is not None:
        names = NameClassifier.create(vocabulary, partition.labels, texts[partition.columns], starter_kinds)
    if not partition.labels:
        write_version(output_directory, manifest, [], weights := ModelWeights(names=names), None)
        return Model(manifest, [], weights, output_directory)

    # Build the feature space. Tune the hyperparameters, unless those of the previous version still hold.
    progress("Fitting", 0, 3)
    embedding_block, ensemble_count = encoder.name if encoder else None, partition.ensemble_count
    parameters, is_tuned = Hyperparameters.create_default(list(features), embedding_block, partition.kinds), False
    if previous and previous.manifest.hyperparameters and not retune:
        stored = decode(Hyperparameters, previous.manifest.hyperparameters)
        parameters = stored if (is_tuned := stored.is_reusable_for(parameters)) else parameters
    scalings = {name: fit_scaling(block, is_embedding=name == embedding_block) for name, block in features.items()}
    space, vectors = build_space(features, scalings, parameters.block_weights)
    ensemble_texts = names.texts[:ensemble_count] if names else None
    data, split = TrainingSet(vectors, partition.kinds, embeddings, ensemble_texts, parameters.graph, seed), None
    if ensemble_count:
        split = split_rows(data, collection.taken_at, get_validation_groups(events, data.present))
        if not is_tuned and len(split.rows) >= MIN_TUNING_ROWS:
            parameters = tune_kernel(features, scalings, data, split, parameters)
            space, vectors = build_space(features, scalings, parameters.block_weights)
            parameters = tune_methods(data := replace(data, vectors=vectors), split, parameters)
            data = replace(data, graph_settings=parameters.graph)

    # Move every label from its name toward its examples.
    def predict_names(rows: IntArray) -> FloatArray:
        assert names is not None
        assert embeddings is not None
        return names.predict(embeddings[rows])[:, : len(partition.labels)]

    is_common_word = np.array([bool(names) and vocabulary.get_column(x.leaf) is not None for x in partition.labels])
    fitter = FewShotFitter(vectors, partition.targets, predict_names if names else None, is_common_word, seed)
    few_shot, reliability = fitter.fit()
    evidence = FewShotEvidence(few_shot.predict(fitter.vectors, fitter.name_probabilities), fitter.targets, reliability)

    # Fit, validate and calibrate the ensemble, for the labels that have counter-examples.
    ensemble, held_out, offsets = None, None, csr_array((events.count, 0), dtype=np.float32)
    if split is not None:
        # Without an encoder no name prior can be lost, so the ensemble has the whole weight.
        label_weights, kind_weights = np.ones(ensemble_count, dtype=np.float32), {}
        for kind, targets, columns in data.list_kinds() if names else ():
            kind_weights[kind], label_weights[columns] = estimate_ensemble_weights(
                targets, targets.select_rows(fitter.rows), evidence.probabilities[:, columns]
            )
        manifest.starter_fallback_kinds = select_fallback_kinds(starter, kind_weights)
        identities, labels = collection.identities, partition.labels[:ensemble_count]
        validated = reuse_validation(data, parameters, identities, labels, previous) if is_tuned and previous else None
        if validated is None:
            validated = cross_validate(
                data, split, parameters, fitter, label_weights, identities, excluded_inputs, progress
            )
            parameters = replace(
                parameters, validated_on=count_sizes(data, len(split.rows)), across_events=split.is_across_events
            )
        ensemble, held_out = validated
        manifest.hyperparameters, manifest.held_out = encode(parameters), compute_held_out_metrics(held_out, data)
        offsets = fit_event_offsets(events, held_out, collection.identities, data)

    # Add the context of events, describe each label, and write the version.
    context = None
    if is_bound.any() or offsets.nnz:
        context = fit_event_context(collection, events, partition.columns, is_bound, offsets)
    cards = create_cards(partition, evidence, ensemble, held_out, context)
    weights = ModelWeights(space, names, few_shot, ensemble, context)
    write_version(output_directory, manifest, cards, weights, held_out)
    progress("Fitting", 3, 3)
    return Model(manifest, cards, weights, output_directory)
