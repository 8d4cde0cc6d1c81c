"""Ranks images for a query by image, tag or text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache, partial, reduce
from typing import Any, Self

import numpy as np

from tagloom.annotation.vocabulary import ServedVocabulary
from tagloom.arrays import BoolArray, FloatArray, IntArray, normalize_rows
from tagloom.encoders import DEFAULT_ENCODER
from tagloom.errors import NotFoundError, UsageError
from tagloom.indexes.paging import PageRequest
from tagloom.indexes.registry import IndexRegistry, Space
from tagloom.indexes.score_table import UNDECIDED_STATES, LabelState, select_cells
from tagloom.indexes.synced import NO_ROWS
from tagloom.indexes.vectors import find_nearest
from tagloom.labels import LABEL_KINDS, fold_text
from tagloom.library import Library
from tagloom.search.filters import NO_FILTER, FilterResolver, SearchFilter, find_rejecting_rows
from tagloom.search.schemas import MatchSource, SearchQuery
from tagloom.search.wording import LabelMatcher, Spellings, TextQuery, parse_text_query

MATCH_SOURCES: tuple[MatchSource, ...] = ("image", "text", "prediction", "id", "label")
"""In ascending order of precedence."""

_TIER_SPACING = 4
"""Exceeds the range of every score, so that a tier's sort keys all lie above those of the tier below."""
_TAG_EXAMPLE_COUNT = 32
"""In the latent space, a tag is represented by the mean of this many of its best images."""
_LOOKAHEAD_COUNT = 9
_BACKGROUND_SAMPLE_SIZE = 256
_SIMILARITY_MARGIN = 0.45
"""An image is similar from this fraction of the way from the query's median cosine in the library to 1. About nine in
ten such images share a label with the query, in COCO, NUS-WIDE and Corel5k."""
_COPY_COSINE = 0.95
"""From this cosine an image is similar, even in a library that holds little else."""
_MAX_EXCLUSIONS = 8
_FIRST_EXCLUSION_DEPTH = 1024
_LABEL_BONUS = 0.1
"""Added to the cosine of an image that has the labels named in a text, times the fraction of its words they cover. A
proper name earns all of it, since the encoder cannot see whom or what it denotes."""
_TOKEN_CANDIDATE_COUNT = 1_000
"""Of the images whose embeddings fit a text best, this many also have their tokens compared with it."""
_TOKEN_WEIGHT, _TYPICAL_TOKEN_COSINE = 0.8, 0.18
"""A best token adds this multiple of its excess over a typical one, so no candidate falls behind the other images."""
_CONFIDENT_TOKEN_GAIN = 0.2
"""An image that only its tokens make confident must exceed the confident cosine by this much."""
_GENERIC_TEXT = "image"
_GENERIC_TEXT_WEIGHT = 0.19
"""Nonsense embeds near `_GENERIC_TEXT`, and so has a high cosine with every image. This is the regression slope of a
text's mean cosine with the Corel5k and NUS-WIDE images on its cosine with `_GENERIC_TEXT` (29 texts, r = 0.85)."""
_GENERATED_ID = re.compile(r"[0-9a-f]{16}")
_MIN_GENERATED_ID_PREFIX = 8


@dataclass(frozen=True)
class Candidates:
    """Unsorted results. Every array has shape (results,)."""

    rows: IntArray
    scores: FloatArray
    sort_keys: FloatArray
    sources: IntArray
    """Indexes into `MATCH_SOURCES`."""
    is_confident: BoolArray

    @classmethod
    def create_tier(
        cls, source: MatchSource, rows: IntArray, scores: FloatArray | float, is_confident: BoolArray | bool = True
    ) -> Self:
        """Create results that rank by `scores`, above all results of a lower `source`."""
        tier, shape = MATCH_SOURCES.index(source), len(rows)
        values = np.broadcast_to(scores, shape).astype(np.float64)
        keys = values + _TIER_SPACING * tier
        return cls(rows.astype(np.int64), values, keys, np.full(shape, tier), np.broadcast_to(is_confident, shape))

    @classmethod
    def concatenate(cls, parts: Sequence[Candidates]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def take_results(self, selection: BoolArray | IntArray) -> Candidates:
        """Return the results that a mask or an array of indexes selects."""
        arrays: list[Any] = [getattr(self, field.name)[selection] for field in fields(self)]
        return Candidates(*arrays)


class Ranker:
    """Thread-safe."""

    def __init__(self, indexes: IndexRegistry, filters: FilterResolver) -> None:
        self._indexes, self._filters = indexes, filters
        self._get_library_matcher = lru_cache(1)(lambda revision: _create_library_matcher(indexes.library))
        self._get_model_matcher = lru_cache(1)(_create_model_matcher)
        self._get_background = lru_cache(2)(partial(_sample_vectors, indexes, filters))

    def rank_images(
        self, query: SearchQuery, allowed_rows: IntArray | None, page: PageRequest
    ) -> tuple[Candidates, int | None]:
        """Return candidates that include all of `page` and the result after it, and the total if it is known."""
        ranking = _Ranking(self._indexes, self._filters, query, allowed_rows, page)
        if query.tag and query.tag.strip():
            self._rank_by_tag(ranking, query.tag)
        elif query.text and query.text.strip():
            self._rank_by_text(ranking, query.text)
        else:
            self._rank_by_image(ranking)
        return Candidates.concatenate(ranking.tiers), ranking.total

    def _rank_by_image(self, ranking: _Ranking) -> None:
        library, query = self._indexes.library, ranking.query
        builder = self._indexes.create_vector_builder(query.space)
        features = query.features or library.get_features(query.id or "", builder.keys)
        if query.id:
            ranking.exclude_rows(np.array([*library.get_rows_by_id([query.id]).values()], dtype=np.int64))
        embedding = builder.embed(features)[0]
        min_cosine = self._compute_min_cosine(embedding, query.space) if query.min_score is None else query.min_score
        ranking.add_neighbors("image", embedding, min_cosine)

    def _compute_min_cosine(self, embedding: FloatArray, space: Space) -> float:
        """Return the cosine from which an image is clearly more similar to `embedding` than the library is."""
        image_count = self._filters.count_images()
        # A large library's sample is renewed when the library has doubled or halved.
        is_small = image_count <= _BACKGROUND_SAMPLE_SIZE
        sample_key = self._indexes.library.get_revision() if is_small else -image_count.bit_length()
        background = self._get_background(space, sample_key)
        median = 1.0 if background is None else float(np.median(background @ embedding))
        return min(median + _SIMILARITY_MARGIN * (1 - median), _COPY_COSINE)

    def _rank_by_tag(self, ranking: _Ranking, name: str) -> None:
        """People's images, ordered by the model's agreement, then the model's. Never one that rejected `name`."""
        indexes, kind = self._indexes, ranking.query.kind
        kinds = [kind] if kind else LABEL_KINDS
        builder, columns = indexes.create_vector_builder(ranking.query.space), indexes.find_columns(name, kinds)
        labeled_rows = self._filters.get_rows(SearchFilter(with_tags=(name,), kind=kind))
        if not len(columns) and not len(labeled_rows):
            raise NotFoundError(f"No image has the tag {name!r}, and the model does not know it. Search by text.")
        labeled = self._score_labeled_rows(labeled_rows, columns)
        if ranking.query.undecided:
            ranking.exclude_rows(labeled_rows)
        ranking.add_tier(labeled)
        ranking.exclude_rows(find_rejecting_rows(indexes.library, name, kinds))
        predicted = self._score_predictions(columns)
        if ranking.query.space == "visual":
            ranking.add_tier(predicted)
            return
        examples = labeled if len(labeled_rows) else predicted
        example_rows = examples.rows[np.argsort(-examples.sort_keys, kind="stable")[:_TAG_EXAMPLE_COUNT]]
        if embeddings := builder.read_vectors(np.sort(example_rows)):
            centroid = normalize_rows(embeddings.vectors.mean(axis=0))
            ranking.add_neighbors("image", centroid, confident_rows=predicted.rows[predicted.is_confident])

    def _rank_by_text(self, ranking: _Ranking, text: str) -> None:
        """Omit what `text` excludes, and rank the other images by the rest of it."""
        if ranking.query.space != "visual":
            raise UsageError("Text has no embedding in the latent space. Use space=visual, or search by tag.")
        matcher = self._get_library_matcher(self._indexes.library.get_revision())
        query = TextQuery(text) if matcher.has_name(text) else parse_text_query(text)
        if len(query.exclusions) > _MAX_EXCLUSIONS:
            raise UsageError(f"The text has {len(query.exclusions)} exclusions; the limit is {_MAX_EXCLUSIONS}.")
        for phrase in query.exclusions:
            ranking.exclude_rows(self._find_matching_rows(phrase, matcher))
        if query.description:
            self._rank_by_description(ranking, query.description, matcher)
        elif query.exclusions:
            ranking.add_tier(Candidates.create_tier("label", self._filters.get_rows(NO_FILTER), 1.0))

    def _rank_by_description(self, ranking: _Ranking, text: str, matcher: LabelMatcher) -> None:
        """Images with the labels that `text` names, with it in their id, predicted to have it, and described by it."""
        whole_names = self._match_phrase(text, matcher)
        for name in {text, *whole_names}:
            ranking.exclude_rows(find_rejecting_rows(self._indexes.library, name))
        matches, coverage = matcher.find_names(text)
        labeled_rows = self._find_labeled_rows(matches)
        if coverage == 1:
            ranking.add_tier(self._score_labeled_rows(labeled_rows, self._find_columns(matches[0])))
        id_rows = self._find_id_matches(text)
        ranking.add_tier(Candidates.create_tier("id", id_rows, 1.0))
        if whole_names:
            predicted = self._score_predictions(self._find_columns(whole_names))
            ranking.add_tier(predicted.take_results(predicted.is_confident))
        elif coverage == 1:
            predicted_rows = self._find_labeled_rows(matches, predicted=True)
            # An image may have one of the labels from people, and a prediction for another.
            for names in matches:
                predicted = self._score_predictions(self._find_columns(names))
                ranking.add_tier(predicted.take_results(np.isin(predicted.rows, predicted_rows)))
        if self._indexes.model.encoder is None and (matches or whole_names or len(id_rows)):
            ranking.add_tier(Candidates.create_tier("text", labeled_rows, coverage, False))
            return
        embedding, min_cosine = self._embed_text(text)
        if 0 < coverage < 1:
            bonus = _LABEL_BONUS * coverage
            if proper_names := [names for names in matches if self._is_proper_name(names[0])]:
                labeled_rows, bonus = self._find_labeled_rows(proper_names), _LABEL_BONUS
            ranking.add_neighbors("text", embedding, min_cosine, within_rows=labeled_rows, bonus=bonus)
        ranking.add_neighbors("text", embedding, min_cosine)

    def _find_matching_rows(self, phrase: str, matcher: LabelMatcher) -> IntArray:
        """Return the rows that have or are predicted to have the label `phrase`, or else that it describes."""
        if names := self._match_phrase(phrase, matcher):
            predicted = self._score_predictions(self._find_columns(names))
            rejecting_rows = np.concatenate([find_rejecting_rows(self._indexes.library, name) for name in names])
            predicted_rows = np.setdiff1d(predicted.rows[predicted.is_confident], rejecting_rows)
            return np.concatenate([self._find_labeled_rows([names]), predicted_rows])
        (embedding, min_cosine), depth = self._embed_text(phrase), _FIRST_EXCLUSION_DEPTH
        while True:
            rows, cosines = find_nearest(self._indexes.get_vectors("visual"), embedding, depth, exhaustive=True)
            if len(rows) < depth or cosines[-1] < min_cosine:
                return rows[cosines >= min_cosine]
            depth *= 16

    def _embed_text(self, text: str) -> tuple[FloatArray, float]:
        """Return the embedding of `text`, and the cosine from which it describes an image."""
        if (encoder := self._indexes.model.encoder) is None:
            raise UsageError(
                f"No label or id matches {text!r}, and search by description needs a model with an encoder: "
                f"add {DEFAULT_ENCODER.name} to --features."
            )
        embedding, generic_embedding = encoder.text.encode_texts([text, _GENERIC_TEXT])
        return embedding, encoder.text.midpoints["tag"] + _GENERIC_TEXT_WEIGHT * float(embedding @ generic_embedding)

    def _match_phrase(self, text: str, library_matcher: LabelMatcher) -> Spellings:
        """Return the labels that the whole of `text` names: the library's, else the model's, such as the starter's."""
        names = library_matcher.match_phrase(text)
        names = names or self._get_model_matcher(self._indexes.get_vocabulary()).match_phrase(text)
        if not names and (starter := self._indexes.model.starter) and (column := starter.get_column(text)) is not None:
            name = starter.labels[column].name  # The singular or plural of `text`.
            return (name,) if len(self._indexes.find_columns(name)) else ()
        return names

    def _is_proper_name(self, name: str) -> bool:
        """Return whether the label `name` is outside the starter's everyday words, as a person's name is."""
        starter = self._indexes.model.starter
        return len(name) > 1 and starter is not None and starter.get_column(name) is None

    def _find_columns(self, names: Spellings) -> IntArray:
        return np.unique(np.concatenate([self._indexes.find_columns(name) for name in names]))

    def _find_labeled_rows(self, matches: Sequence[Spellings], *, predicted: bool = False) -> IntArray:
        """Return the ascending rows that have a label for each of `matches`."""
        row_sets = [
            reduce(np.union1d, (self._filters.get_rows(SearchFilter((name,), predicted=predicted)) for name in names))
            for names in matches
        ]
        return reduce(partial(np.intersect1d, assume_unique=True), row_sets) if row_sets else NO_ROWS

    def _score_labeled_rows(self, rows: IntArray, columns: IntArray) -> Candidates:
        """Give the ascending `rows` the score 1, and order them by the model's score for `columns`."""
        agreement = np.zeros(len(rows))
        if len(columns):
            cells = select_cells(self._indexes.get_scores(), [LabelState.GIVEN, LabelState.ACCEPTED], columns, rows)
            np.maximum.at(agreement, np.searchsorted(rows, cells.rows), cells.scores)
        return replace(Candidates.create_tier("label", rows, agreement), scores=np.ones(len(rows)))

    def _score_predictions(self, columns: IntArray) -> Candidates:
        """Return each image's best score among `columns`, where people neither gave nor rejected the label."""
        if not len(columns):
            return Candidates.create_tier("prediction", NO_ROWS, 0.0)
        cells = select_cells(self._indexes.get_scores(), UNDECIDED_STATES, columns)
        # A starter label is not accepted beside a library label, but it is still a good match for a search.
        cards = self._indexes.get_vocabulary().model_labels
        starter_thresholds = np.full(len(cards), np.inf)
        for column in columns.tolist():
            if cards[column].origin == "starter":
                starter_thresholds[column] = cards[column].threshold
        is_accepted = cells.accepted_scores > 0
        is_confident = is_accepted | (cells.scores >= starter_thresholds[cells.columns])
        scores = np.where(is_accepted, cells.accepted_scores, cells.scores)
        candidates = Candidates.create_tier("prediction", cells.rows, scores, is_confident)
        if len(columns) == 1:
            return candidates
        order = np.argsort(-(scores + is_confident), kind="stable")
        return candidates.take_results(order[np.unique(cells.rows[order], return_index=True)[1]])

    def _find_id_matches(self, text: str) -> IntArray:
        """Return the rows whose id contains `text` as a word: `cat` matches `cat_01.jpg`, but not `vacation/`."""
        text = text.strip()
        rows = self._filters.get_rows(SearchFilter(id_contains=text))
        word = fold_text(text)
        start = r"(?<![^\W\d_])" if word[0].isalpha() else ""
        end = r"(?![^\W\d_])" if word[-1].isalpha() else ""
        pattern = re.compile(start + re.escape(word) + end)

        def is_match(image_id: str) -> bool:
            if _GENERATED_ID.fullmatch(image_id):  # A hash spells words such as `bee` and `face` by chance.
                return len(word) >= _MIN_GENERATED_ID_PREFIX and image_id.startswith(word)
            return bool(pattern.search(fold_text(image_id)))

        ids = self._indexes.library.get_ids(rows)
        return np.array([row for row, image_id in ids.items() if is_match(image_id)], dtype=np.int64)


class _Ranking:
    """Collects the tiers of one search, in descending precedence. An image appears only in its first tier."""

    def __init__(
        self,
        indexes: IndexRegistry,
        filters: FilterResolver,
        query: SearchQuery,
        allowed_rows: IntArray | None,
        page: PageRequest,
    ) -> None:
        self.query = query
        self.tiers = [Candidates.create_tier("image", NO_ROWS, 0.0)]
        self.total: int | None = 0
        self._indexes, self._filters, self._allowed_rows, self._page = indexes, filters, allowed_rows, page
        self._min_score = -np.inf if query.min_score is None else query.min_score
        self._excluded_rows = NO_ROWS

    def exclude_rows(self, rows: IntArray) -> None:
        """Omit `rows` from all later tiers."""
        self._excluded_rows = np.concatenate([self._excluded_rows, rows])

    def add_tier(self, candidates: Candidates) -> None:
        """Append all eligible `candidates`."""
        is_eligible = (candidates.scores >= self._min_score) & self._mark_eligible(candidates.rows)
        self.tiers.append(candidates.take_results(is_eligible))
        self.exclude_rows(candidates.rows[is_eligible])
        self.total = None if self.total is None else self.total + int(is_eligible.sum())

    def add_neighbors(
        self,
        source: MatchSource,
        embedding: FloatArray,
        min_confident_score: float = -np.inf,
        *,
        confident_rows: IntArray | None = None,
        within_rows: IntArray | None = None,
        bonus: float = 0.0,
    ) -> None:
        """Append as many of the images nearest to `embedding` as the page needs.

        Args:
            source: The tier. Text is out of distribution among images, so it scans the whole index.
            embedding: Shape (dimensions,).
            min_confident_score: The score from which a result is confident.
            confident_rows: If given, the only rows that can be confident.
            within_rows: If given, only these rows are ranked, and they are omitted from later tiers.
            bonus: Added to each cosine.
        """
        page, layers = self._page, self._indexes.get_vectors(self.query.space)
        rows = self._allowed_rows if within_rows is None else within_rows
        if rows is None:
            eligible_count = self._filters.count_images() - len(np.unique(self._excluded_rows))
        else:
            eligible_count = len(rows := rows[self._mark_eligible(rows)])
        if self.query.min_score is None and within_rows is None and self._is_page_filled_above(source):
            self.total = None if self.total is None else self.total + eligible_count
            return
        depth = page.offset + page.size + _LOOKAHEAD_COUNT
        encoder = self._indexes.model.encoder
        uses_tokens = source == "text" and encoder is not None and encoder.token_block in self._indexes.model.blocks
        depth = max(depth, _TOKEN_CANDIDATE_COUNT) if uses_tokens else depth
        while True:
            nearest, cosines = find_nearest(
                layers, embedding, depth, self._excluded_rows, rows, exhaustive=source == "text"
            )
            gains = self._compute_token_gains(nearest, embedding) if uses_tokens else np.zeros(len(nearest))
            scores = np.minimum(cosines + bonus + gains, 1)
            is_confident = np.maximum(cosines + bonus, scores - _CONFIDENT_TOKEN_GAIN) >= min_confident_score
            if confident_rows is not None:
                is_confident &= np.isin(nearest, confident_rows)
            candidates = Candidates.create_tier(source, nearest, scores, is_confident)
            next_score = min(cosines[-1] + bonus, 1) if len(nearest) else -np.inf  # No other image scores more.
            is_complete = len(nearest) < depth or next_score < self._min_score
            # Results that tie with the last one may be cut off arbitrarily, so they do not count toward the page.
            if (
                is_complete
                or (page.mark_remaining(candidates.sort_keys, nearest) & (scores > next_score)).sum() > page.size
            ):
                break
            depth *= 4
        self.tiers.append(candidates := candidates.take_results(candidates.scores >= self._min_score))
        if within_rows is not None:
            self.exclude_rows(rows if rows is not None else NO_ROWS)
        if self.total is not None and (is_complete or self.query.min_score is None):
            self.total += len(candidates.rows) if is_complete else eligible_count
        else:
            self.total = None

    def _compute_token_gains(self, rows: IntArray, embedding: FloatArray) -> FloatArray:
        """Return what its best token adds to the cosine of each of `rows`, which are in descending order of cosine."""
        model, gains = self._indexes.model, np.zeros(len(rows))
        assert model.encoder is not None
        keys, order = {model.encoder.token_block: model.manifest.extractors[model.encoder.token_block]}, rows.argsort()
        for block_rows, features in self._indexes.library.iter_features(keys, np.sort(rows[:_TOKEN_CANDIDATE_COUNT])):
            if tokens := model.encoder.get_tokens(features):
                cosines = tokens.compute_best_cosines(embedding[None] @ tokens.format.projection)[:, 0]
                excess = np.maximum(cosines - _TYPICAL_TOKEN_COSINE, 0)
                gains[order[np.searchsorted(rows, block_rows, sorter=order)]] = _TOKEN_WEIGHT * excess
        return gains

    def _is_page_filled_above(self, source: MatchSource) -> bool:
        """Return whether confident results of higher tiers than `source` fill the page, and the result after it."""
        results = Candidates.concatenate(self.tiers)
        is_above = results.is_confident & (results.sources > MATCH_SOURCES.index(source))
        return int((is_above & self._page.mark_remaining(results.sort_keys, results.rows)).sum()) > self._page.size

    def _mark_eligible(self, rows: IntArray) -> BoolArray:
        is_eligible = ~np.isin(rows, self._excluded_rows)
        return is_eligible if self._allowed_rows is None else is_eligible & np.isin(rows, self._allowed_rows)


def _create_library_matcher(library: Library) -> LabelMatcher:
    """Return a matcher for the library's labels and their ancestors, with their synonyms."""
    terms = library.get_terms()
    return LabelMatcher(
        name for label in library.get_labels() for name in {*label.levels, *terms.list_search_names(label)}
    )


def _create_model_matcher(vocabulary: ServedVocabulary) -> LabelMatcher:
    """Return a matcher for the labels that the model can predict, with their synonyms."""
    synonyms = (name for term in vocabulary.terms for name in term.synonyms)
    return LabelMatcher([*(card.name for card in vocabulary.cards), *synonyms])


def _sample_vectors(indexes: IndexRegistry, filters: FilterResolver, space: Space, cache_key: int) -> FloatArray | None:
    """Return the vectors in `space` of evenly spaced images, or `None` if none has features."""
    rows = filters.get_rows(NO_FILTER)
    sample = indexes.create_vector_builder(space).read_vectors(rows[:: len(rows) // _BACKGROUND_SAMPLE_SIZE + 1])
    return None if sample is None else sample.vectors
