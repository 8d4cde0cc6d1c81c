"""Features to annotations: scoring, the requested labels, and the ranking of each list."""

from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np

from tagloom.annotation.options import AnnotationOptions
from tagloom.annotation.schemas import Annotation, ScoredLabel
from tagloom.annotation.vocabulary import Feedback, LabelDecisions, ServedVocabulary
from tagloom.arrays import BoolArray, Features, FloatArray, get_top_columns
from tagloom.encoders import DEFAULT_ENCODER, EncoderSpec
from tagloom.errors import UsageError
from tagloom.labels import LABEL_KINDS, LEVEL_SEPARATOR, Label, LabelKind, fold_text
from tagloom.metadata.capture import CaptureMetadata
from tagloom.model import LabelOrigin, Model
from tagloom.starter import STARTER_THRESHOLD, load_starter_vocabulary

_TINY = np.finfo(np.float32).tiny


def build_annotations(
    vocabulary: ServedVocabulary,
    features: Features,
    options: AnnotationOptions,
    feedback: Sequence[Feedback],
    captures: Sequence[CaptureMetadata] | None = None,
) -> list[Annotation]:
    """Score and rank the labels of a batch of images. Feedback overrides the model.

    Args:
        vocabulary: The model, with its labels under their current names.
        features: For each of the model's blocks, an array of shape (images, block size).
        options: The options, which apply to every image.
        feedback: One mapping for each image.
        captures: The capture metadata of each image, or `None` for purely visual scores.
    """
    model = vocabulary.model
    known_columns = {column for name in options.tags for column in vocabulary.get_model_columns("tag", name)}
    known = sorted(column for column in known_columns if column < len(model.labels))
    decisions = vocabulary.decide_labels(
        vocabulary.predict_scores(features, options.method, np.array(known) if known else None, captures),
        feedback,
        min_precision=options.min_precision,
        suppress_fallbacks=options.origin != "starter" and not options.labels,
    )
    if options.labels:
        tags = _rank_requested_labels(vocabulary, decisions, features, options, feedback)
        concepts: list[list[ScoredLabel]] = [[] for _ in tags]
    else:
        concepts, tags = (_rank_kind(vocabulary, decisions, kind, options, feedback) for kind in LABEL_KINDS)
    method = "zero-shot" if model.is_starter else options.method
    return [
        Annotation(model=model.version, method=method, concepts=image_concepts, tags=image_tags)
        for image_concepts, image_tags in zip(concepts, tags, strict=True)
    ]


def build_annotation(
    model: Model,
    features: Features,
    options: AnnotationOptions | None = None,
    feedback: Feedback | None = None,
    capture: CaptureMetadata | None = None,
) -> Annotation:
    """`build_annotations` for one image and a model without a library. `features` has one row."""
    captures = None if capture is None else [capture]
    vocabulary = ServedVocabulary(model)
    return build_annotations(vocabulary, features, options or AnnotationOptions(), [feedback or {}], captures)[0]


def compute_accepted(model: Model, scores: FloatArray) -> BoolArray:
    """The accepted labels before feedback and renames. `scores` and the result are (images, len(model.labels))."""
    return ServedVocabulary(model).decide_labels(scores).accepted


def find_free_texts(vocabulary: ServedVocabulary, options: AnnotationOptions) -> list[str]:
    """The names in `options.labels` that are scored from their text, each once.

    Raises `UsageError` for a name outside a closed vocabulary.
    """
    names = [x for x in _remove_known_tags(options.labels, options) if _find_requested_column(vocabulary, x) is None]
    if vocabulary.is_closed or vocabulary.model.encoder is None:
        names = [name for name in names if vocabulary.hierarchy.find_branch(name) is None]
    for name in names if vocabulary.is_closed else ():
        vocabulary.terms.check_allowed(Label("tag", name))
    return names


def encode_free_texts(model: Model, encoder: EncoderSpec, texts: Sequence[str]) -> FloatArray:
    """Unit vectors (texts, embedding size) for the `encoder` of `model`. The text tower's results are cached."""
    if model.starter is not None:
        return model.starter.encode_names(texts, encoder)
    vectors = np.empty((len(texts), encoder.embedding_size), dtype=np.float32)
    is_stored = np.array([has_stored_vector(model, encoder, text) for text in texts], dtype=bool)
    vectors[is_stored] = load_starter_vocabulary(encoder).encode_names(list(compress(texts, is_stored)), encoder)
    if not is_stored.all():
        vectors[~is_stored] = encoder.text.encode_texts(compress(texts, ~is_stored))
    return vectors


def has_stored_vector(model: Model, encoder: EncoderSpec, text: str) -> bool:
    """Whether `text` takes a starter label's vector. For a format-1 version, only a concept's exact name does."""
    starter = model.starter or load_starter_vocabulary(encoder)
    column = starter.get_column(text)
    return column is not None and (bool(model.starter) or starter.labels[column].key == ("concept", fold_text(text)))


def _rank_kind(
    vocabulary: ServedVocabulary,
    decisions: LabelDecisions,
    kind: LabelKind,
    options: AnnotationOptions,
    feedback: Sequence[Feedback],
) -> list[list[ScoredLabel]]:
    """Each image's list for one kind, led by the labels that feedback accepted and the model does not have yet."""
    columns = vocabulary.columns_by_kind[kind]
    if options.origin:
        columns = columns[vocabulary.is_library_label[columns] == (options.origin == "library")]
    if kind == "tag" and options.tags:
        known = [column for name in options.tags if (column := vocabulary.get_column(kind, name)) is not None]
        columns = np.setdiff1d(columns, known)
    scores = decisions.scores.take(columns, axis=1)
    # Suppressed scores become negative but stay distinct: `argpartition` is nine times slower on equal values.
    scores = np.where(decisions.suppressed.take(columns, axis=1), -_TINY - scores, scores)
    best = get_top_columns(scores, options.top_k)
    best_scores, best_columns = np.take_along_axis(scores, best, axis=1), columns[best]
    best_accepted = np.take_along_axis(decisions.accepted, best_columns, axis=1)

    lists = []
    for image_feedback, *image_best in zip(
        feedback, best_columns.tolist(), best_scores.tolist(), best_accepted.tolist(), strict=True
    ):
        labels = [
            ScoredLabel(label=label.name, score=1, accepted=True, origin="library", path=label.levels)
            for label, is_accepted in image_feedback.items()
            if is_accepted and label.kind == kind and vocabulary.get_label_column(label) is None
            if vocabulary.allows_label(label) and (kind != "tag" or _remove_known_tags([label.name], options))
        ]
        labels += [
            _make_scored_label(vocabulary, column, score, is_accepted)
            for column, score, is_accepted in zip(*image_best, strict=True)
            if score >= 0 and (is_accepted or not options.accepted_only)
        ]
        lists.append(_truncate_labels(labels, options))
    return lists


def _rank_requested_labels(
    vocabulary: ServedVocabulary,
    decisions: LabelDecisions,
    features: Features,
    options: AnnotationOptions,
    feedback: Sequence[Feedback],
) -> list[list[ScoredLabel]]:
    """Each image's list for `options.labels`. Starter labels that are requested by name are never suppressed."""
    names = _remove_known_tags(options.labels, options)
    columns = {column: name for name in names if (column := _find_requested_column(vocabulary, name)) is not None}
    other_names = [name for name in names if _find_requested_column(vocabulary, name) is None]
    verdicts = [_index_feedback_by_name(image_feedback) for image_feedback in feedback]
    texts = find_free_texts(vocabulary, options)
    unjudged = [text for text in texts if any(fold_text(text) not in image_verdicts for image_verdicts in verdicts)]
    text_scores = dict(zip(unjudged, _score_texts(vocabulary.model, features, unjudged), strict=True))
    thresholds = vocabulary.get_thresholds(options.min_precision)

    def score_column(row: int, column: int, name: str) -> ScoredLabel:
        score = decisions.scores[row, column]
        accepted = score >= thresholds[column] if decisions.suppressed[row, column] else decisions.accepted[row, column]
        label = _make_scored_label(vocabulary, column, score, bool(accepted))
        return label if label.origin == "library" else label.model_copy(update={"label": name})

    def score_other_name(row: int, name: str) -> ScoredLabel:
        """Free text, or a branch that is not a label itself and scores at least its best descendant."""
        score = _round_score(text_scores[name][row]) if name in text_scores else 0.0
        accepted = score >= max(STARTER_THRESHOLD, options.min_precision or 0)
        if (branch := vocabulary.hierarchy.find_branch(name)) is None:
            origin: LabelOrigin = "library" if fold_text(name) in verdicts[row] else "starter"
            return ScoredLabel(label=name, score=score, accepted=accepted, origin=origin, path=(name,))
        descendants = vocabulary.hierarchy.get_descendants(branch)
        score = max(score, _round_score(float(decisions.scores[row, descendants].max())))
        accepted = accepted or bool(decisions.accepted[row, descendants].any())
        return ScoredLabel(label=name, score=score, accepted=accepted, origin="library", path=branch.levels)

    lists = []
    for row, image_verdicts in enumerate(verdicts):
        labels = [score_column(row, *item) for item in columns.items()]
        labels += [score_other_name(row, name) for name in other_names]
        for name, label in zip([*columns.values(), *other_names], labels, strict=True):
            if (verdict := image_verdicts.get(fold_text(name))) is not None:  # A requested name has no kind.
                label.score, label.accepted = float(verdict), verdict
        lists.append(_truncate_labels(sorted(labels, key=lambda label: -label.score), options))
    return lists


def _find_requested_column(vocabulary: ServedVocabulary, name: str) -> int | None:
    """The column that answers a requested `name`. A format-1 version scores its starter labels as free text."""
    column = vocabulary.find_column(name)
    is_format_1 = vocabulary.model.manifest.format_version == 1
    return None if column is None or (is_format_1 and vocabulary.cards[column].origin == "starter") else column


def _score_texts(model: Model, features: Features, texts: Sequence[str]) -> Sequence[FloatArray]:
    """For each text, its zero-shot probability on each image."""
    if not texts:
        return []
    if model.encoder is None:
        raise UsageError(
            f"The model was not trained on the label {texts[0]!r}, and scoring free text needs a model whose "
            f"features include an encoder, such as {DEFAULT_ENCODER.name}."
        )
    return list(model.score_texts(features, texts, encode_free_texts(model, model.encoder, texts)).T)


def _index_feedback_by_name(feedback: Feedback) -> Mapping[str, bool]:
    """Feedback by folded name and full path, of either kind. An accepted label also accepts its ancestors."""
    ancestors = [
        name
        for label, is_accepted in feedback.items()
        for depth in range(1, len(label.path) if is_accepted else 0)
        for name in (label.path[depth - 1], LEVEL_SEPARATOR.join(label.path[:depth]))
    ]
    labels: list[Label] = sorted(feedback, key=lambda label: label.kind == "concept")
    explicit = {name: feedback[label] for label in labels for name in (label.full_name, label.name)}
    return {fold_text(name): verdict for name, verdict in (dict.fromkeys(ancestors, True) | explicit).items()}


def _remove_known_tags(names: Sequence[str], options: AnnotationOptions) -> list[str]:
    """`names` without `options.tags`, and with only the first spelling of each."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(fold_text(name), name)
    known = set(map(fold_text, options.tags))
    return [name for folded, name in spellings.items() if folded not in known]


def _make_scored_label(vocabulary: ServedVocabulary, column: int, score: float, accepted: bool) -> ScoredLabel:
    card, term = vocabulary.cards[column], vocabulary.card_terms[column]
    return ScoredLabel(
        label=card.name,
        score=_round_score(score),
        accepted=accepted,
        origin=card.origin,
        path=card.path or (card.name,),
        id=term.id if term else None,
    )


def _round_score(score: float) -> float:
    """Keep the six significant digits that float32 holds."""
    return float(f"{score:.6g}")


def _truncate_labels(labels: list[ScoredLabel], options: AnnotationOptions) -> list[ScoredLabel]:
    listed = [label for label in labels if options.origin in {None, label.origin} and label.score >= options.min_score]
    return listed[: options.top_k]
