"""Served predictions paired with the ground truth, from a source's unseen images or from a version's held-out data."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.sparse import csr_array, vstack

from tagloom.annotation.ranking import encode_free_texts
from tagloom.annotation.tagger import PhotoInputs, Tagger, limit_blas_threads
from tagloom.annotation.vocabulary import LabelDecisions, ServedVocabulary, VocabularyCache
from tagloom.arrays import BoolArray, Features, FloatArray, IntArray, make_row_slices
from tagloom.connectors.examples import Example, SourceListing
from tagloom.cpus import get_cpu_count
from tagloom.curation.precision import MIN_PRECISIONS, create_curve, measure_precision_curves
from tagloom.curation.schemas import PrecisionCurve
from tagloom.errors import ImageError, SourceError, TooLargeError, UsageError
from tagloom.images import decode_image, make_thumbnail
from tagloom.labels import LABEL_KINDS, Label, LabelKind
from tagloom.model import LabelCard, Model, load_starter_model
from tagloom.progress import ProgressCallback
from tagloom.repository import ModelRepository
from tagloom.starter import STARTER_THRESHOLD

_IMAGES_PER_BATCH = 256
UNREADABLE = "that could not be read"


@dataclass(frozen=True)
class MethodPredictions:
    """One method's output. Both arrays have shape (images, labels)."""

    scores: FloatArray
    accepted: BoolArray

    def select(self, rows: IntArray, columns: IntArray) -> MethodPredictions:
        """The predictions for a subset of the images and labels."""
        return MethodPredictions(self.scores[np.ix_(rows, columns)], self.accepted[np.ix_(rows, columns)])


@dataclass(frozen=True)
class KindPredictions:
    """The labels of one kind, on the images that have any label of that kind."""

    kind: LabelKind
    cards: list[LabelCard]
    truth: csr_array
    """Shape (images, labels)."""
    methods: dict[str, MethodPredictions]
    """By method name, the default first."""
    starter: MethodPredictions | None
    """The starter's predictions from the label names alone. `None` without an encoder, and for the starter itself."""
    image_indices: IntArray
    """For each row, the argument of `Evaluation.load_thumbnail`."""
    latent: FloatArray | None


@dataclass(frozen=True)
class Evaluation:
    """The input of the metrics and the report."""

    version: str
    description: str
    """Which images were scored."""
    kinds: list[KindPredictions]
    load_thumbnail: Callable[[int], tuple[str, bytes] | None]
    """Returns an image's id and JPEG thumbnail, or `None` if the image no longer exists."""
    curves: Sequence[PrecisionCurve]
    """What each `min_precision` delivers with the default method, for each of `kinds`."""
    excluded_counts: Counter[str] = field(default_factory=Counter)
    """The number of images that were left out, by reason."""
    unknown_labels: Sequence[str] = ()
    """The source's labels that were left out because the model lacks them."""


def load_held_out_predictions(repository: ModelRepository, model: Model) -> Evaluation:
    """The predictions that training stored for images that each fit had not seen."""
    held_out = model.load_held_out()
    if held_out is None:
        raise UsageError(f"The model {model.version} has no held-out predictions. Name a source to evaluate it on.")
    vocabulary = VocabularyCache(repository, model).get()
    row_count, column_count = held_out.present.shape
    card_indexes = vocabulary.card_indexes[:column_count]
    columns = np.unique(card_indexes[card_indexes >= 0])
    kept = np.flatnonzero(card_indexes >= 0)
    merge_matrix = csr_array(
        (np.ones(len(kept)), (kept, np.searchsorted(columns, card_indexes[kept]))), shape=(column_count, len(columns))
    )
    truth = csr_array(held_out.present @ merge_matrix > 0)

    def iter_held_out_decisions(method: str) -> Iterator[LabelDecisions]:
        padding = [(0, 0), (0, len(vocabulary.model_labels) - column_count)]  # The other labels are not accepted.
        for row_slice in make_row_slices(row_count, len(vocabulary.model_labels)):
            rows, stored_columns = np.arange(row_count)[row_slice], np.arange(column_count)
            scores = np.pad(held_out.get_scores(method, rows, stored_columns), padding)
            thresholds = np.pad(held_out.get_thresholds(rows, stored_columns), padding, constant_values=np.inf)
            thresholds = np.where(vocabulary.has_manual_threshold, vocabulary.get_model_thresholds(), thresholds)
            yield vocabulary.decide_labels(scores, thresholds=thresholds)

    methods = {method: _collect_decisions(iter_held_out_decisions(method), columns) for method in model.methods}
    library = repository.library
    identities = library.resolve_identities(held_out.hashes)
    rows_by_identity = library.get_rows_by_identity(identities)
    library_rows = [rows_by_identity.get(identity, [None])[0] for identity in identities]
    starter_features, starter_rows = _read_starter_features(repository, model, library_rows)
    starter = _predict_with_starter(vocabulary, columns, starter_features, starter_rows, row_count)

    def load_thumbnail(index: int) -> tuple[str, bytes] | None:
        if (row := library_rows[index]) is None:
            return None
        return library.get_entries([row])[row].id, library.get_thumbnails([row])[row]

    cards = [vocabulary.cards[column] for column in columns.tolist()]
    kinds = _split_by_kind(cards, truth, held_out.listed, methods, starter, held_out.latent.astype(np.float32))
    if not kinds:
        raise UsageError(f"The model {model.version} has no held-out labels. Name a source to evaluate it on.")
    description = "training images, each scored by a fit that had not seen it"
    return Evaluation(model.version, description, kinds, load_thumbnail, measure_precision_curves(vocabulary))


def predict_source(
    tagger: Tagger, source: SourceListing, progress: ProgressCallback, warn: Callable[[str], None]
) -> Evaluation:
    """Score the source's test rows, or all its rows if it marks none, except images that the model was trained on."""
    model, vocabulary = tagger.model, tagger.get_vocabulary()
    split = source.test or source.examples
    excluded_counts = Counter({"in the training split": len(source.examples) - len(split)})
    excluded_counts["without labels"] = sum(not example.labels for example in split)
    labeled = [example for example in split if example.labels]
    examples, photos = _load_unseen_photos(tagger, labeled, excluded_counts, progress, warn)
    if not examples:
        raise SourceError(
            f"{source.name} has no labelled image that the model was not trained on (left out: "
            f"{format_excluded_counts(excluded_counts) or 'none'}). "
            "Run `tagloom evaluate` with no source for the held-out figures stored at training."
        )

    # Sources keep their old names after a rename, so their labels are mapped like those of the starter.
    mapping = tagger.repository.get_label_mapping(None)
    renamed = {label: mapping.apply(label) for label in {label for example in examples for label in example.labels}}
    source_columns = {
        label: vocabulary.get_label_column(new)
        for label, new in renamed.items()
        if new and vocabulary.allows_label(new)
    }
    columns = _select_columns(vocabulary, {column for column in source_columns.values() if column is not None})
    truth = _build_truth(examples, source_columns, len(vocabulary.cards))[:, columns]

    features = {block: np.vstack([photo.features[block] for photo in photos]) for block in model.blocks}

    operating_batches: list[list[csr_array]] = [[] for _ in MIN_PRECISIONS]

    def iter_decisions(name: str) -> Iterator[LabelDecisions]:
        method = "blend" if model.is_starter else name
        for rows in make_row_slices(len(photos), len(vocabulary.model_labels)):
            batch = {block: vectors[rows] for block, vectors in features.items()}
            scores = vocabulary.predict_scores(batch, method, captures=[photo.capture for photo in photos[rows]])
            for batches, value in zip(operating_batches, MIN_PRECISIONS, strict=True) if method == "blend" else ():
                batches.append(csr_array(vocabulary.decide_labels(scores, min_precision=value).accepted[:, columns]))
            yield vocabulary.decide_labels(scores)

    methods = {name: _collect_decisions(iter_decisions(name), columns) for name in model.methods}
    operating = [csr_array(vstack(batches)) for batches in operating_batches]
    starter = _predict_with_starter(vocabulary, columns, features, np.arange(len(photos)), len(photos))
    annotated_rows: dict[str, BoolArray] = {
        kind: np.array([any((renamed[x] or x).kind == kind for x in example.labels) for example in examples])
        for kind in LABEL_KINDS
    }
    latent = model.embed_latent(features) if model.has_latent_space else None
    cards = [vocabulary.cards[column] for column in columns.tolist()]
    if not (kinds := _split_by_kind(cards, truth, annotated_rows, methods, starter, latent)):
        raise SourceError(f"None of the labels in {source.name} is in the model's vocabulary.")

    curves = [
        create_curve(
            item.kind,
            (cells[item.image_indices][:, [card.kind == item.kind for card in cards]].toarray() for cells in operating),
            item.truth.toarray() > 0,
        )
        for item in kinds
    ]

    def load_thumbnail(index: int) -> tuple[str, bytes]:
        return examples[index].id, make_thumbnail(decode_image(examples[index].path))

    scored_columns = set(columns.tolist())
    unknown_labels = sorted({label.name for label in renamed if source_columns.get(label) not in scored_columns})
    description = "test rows" if source.test else "unseen images"
    return Evaluation(model.version, description, kinds, load_thumbnail, curves, +excluded_counts, unknown_labels)


def format_excluded_counts(excluded_counts: Counter[str]) -> str:
    """For example `2 images that the model was trained on, 1 image without labels`."""
    return ", ".join(
        f"{count:,} image{'s' * (count != 1)} {reason}" for reason, count in excluded_counts.items() if count
    )


def _load_unseen_photos(
    tagger: Tagger,
    examples: Sequence[Example],
    excluded_counts: Counter[str],
    progress: ProgressCallback,
    warn: Callable[[str], None],
) -> tuple[list[Example], list[PhotoInputs]]:
    """The readable examples that the model was not trained on. The others are added to `excluded_counts`."""
    repository, model = tagger.repository, tagger.model

    def load_photo(example: Example) -> PhotoInputs | ImageError | TooLargeError | None:
        try:
            photo = tagger.load_photo(example.path)
        except (ImageError, TooLargeError) as error:
            return error
        if not model.is_starter:
            assert photo.fingerprint is not None
            is_stored = repository.has_library and repository.library.get_rows_by_identity([photo.fingerprint.identity])
            if is_stored or model.is_training_image(photo.features).any():  # The latter finds re-encoded copies.
                return None
        return replace(photo, capture=example.capture.fill_missing(photo.capture)) if example.capture else photo

    unseen_examples, photos = [], []
    with limit_blas_threads(), ThreadPoolExecutor(get_cpu_count()) as pool:
        results = pool.map(load_photo, examples, buffersize=_IMAGES_PER_BATCH)
        for completed_count, (example, result) in enumerate(zip(examples, results, strict=True), 1):
            progress("Encoding", completed_count, len(examples))
            if isinstance(result, PhotoInputs):
                unseen_examples.append(example)
                photos.append(result)
            elif result is None:
                excluded_counts["that the model was trained on"] += 1
            else:
                excluded_counts[UNREADABLE] += 1
                warn(f"Skipped {example.id}: {result}")
    return unseen_examples, photos


def _select_columns(vocabulary: ServedVocabulary, source_columns: set[int]) -> IntArray:
    """The labels with examples, and the terms and starter labels that the source uses unless they are a fallback.

    A source says nothing about the other labels, so accepting one of them is not counted as an error.
    """
    fallback_kinds = vocabulary.model.starter_fallback_kinds
    return np.flatnonzero(
        [
            card.count > 0 or (column in source_columns and (card.learned or card.kind not in fallback_kinds))
            for column, card in enumerate(vocabulary.cards)
        ]
    )


def _build_truth(examples: Sequence[Example], columns: dict[Label, int | None], column_count: int) -> csr_array:
    cells = {
        (row, column)
        for row, example in enumerate(examples)
        for label in example.labels
        if (column := columns.get(label)) is not None
    }
    row_indices, column_indices = np.array(sorted(cells), dtype=np.intp).reshape(-1, 2).T
    values = np.ones(len(cells), dtype=np.float32)
    return csr_array((values, (row_indices, column_indices)), shape=(len(examples), column_count))


def _collect_decisions(batches: Iterator[LabelDecisions], columns: IntArray) -> MethodPredictions:
    """Concatenate batches of rows, keeping only `columns` of the vocabulary."""
    scores, accepted = [], []
    for decisions in batches:
        scores.append(decisions.scores[:, columns])
        accepted.append(decisions.accepted[:, columns])
    return MethodPredictions(np.vstack(scores), np.vstack(accepted))


def _read_starter_features(
    repository: ModelRepository, model: Model, rows: Sequence[int | None]
) -> tuple[Features, IntArray]:
    """The stored features that the starter reads, for those library `rows` that have them, and their indexes."""
    if model.encoder is None:
        return {}, np.zeros(0, dtype=np.intp)
    keys = {block: model.manifest.extractors[block] for block in load_starter_model(model.blocks).blocks}
    index_by_row = {row: index for index, row in enumerate(rows) if row is not None}
    batches = list(repository.library.iter_features(keys, list(index_by_row)))
    features = {block: np.vstack([batch[block] for _, batch in batches]) for block in keys if batches}
    return features, np.array([index_by_row[row] for part, _ in batches for row in part.tolist()], dtype=np.intp)


def _predict_with_starter(
    vocabulary: ServedVocabulary, columns: IntArray, features: Features, rows: IntArray, row_count: int
) -> MethodPredictions | None:
    """What the untrained starter answers to `label=` for the names at `columns`.

    `features` belong to `rows`, out of `row_count` images. The other images get NaN scores.
    """
    model = vocabulary.model
    if model.is_starter or model.encoder is None or not len(rows) or not len(columns):
        return None
    starter = load_starter_model(model.blocks)
    names = [vocabulary.cards[column].label.leaf for column in columns.tolist()]
    # A term's stored vector holds its description too, and has another name.
    stored = model.weights.names
    vectors = dict(zip(stored.names, stored.texts, strict=True)) if stored else {}
    new_names = [name for name in names if name not in vectors]
    vectors.update(zip(new_names, encode_free_texts(starter, model.encoder, new_names), strict=True))
    text_vectors = np.array([vectors[name] for name in names])
    scores = np.full((row_count, len(names)), np.nan, dtype=np.float32)
    for part in make_row_slices(len(rows), len(starter.labels)):
        scores[rows[part]] = starter.score_texts({x: features[x][part] for x in starter.blocks}, names, text_vectors)
    return MethodPredictions(scores, scores >= STARTER_THRESHOLD)


def _split_by_kind(
    cards: Sequence[LabelCard],
    truth: csr_array,
    annotated_rows: Mapping[str, BoolArray],
    methods: dict[str, MethodPredictions],
    starter: MethodPredictions | None,
    latent: FloatArray | None,
) -> list[KindPredictions]:
    """One `KindPredictions` for each kind that has a positive in `truth`."""
    kinds = []
    for kind in LABEL_KINDS:
        rows = np.flatnonzero(annotated_rows.get(kind, []))
        columns = np.flatnonzero([card.kind == kind for card in cards])
        if (kind_truth := truth[rows][:, columns].astype(np.float32)).nnz:
            kinds.append(
                KindPredictions(
                    kind,
                    [cards[column] for column in columns.tolist()],
                    kind_truth,
                    {name: predictions.select(rows, columns) for name, predictions in methods.items()},
                    None if starter is None else starter.select(rows, columns),
                    rows,
                    None if latent is None else latent[rows],
                )
            )
    return kinds
