"""`Finder`: every query on a library, under one model version."""

from collections.abc import Sequence

from tagloom.arrays import Features, IntArray
from tagloom.curation.audit import AuditOptions, list_findings
from tagloom.curation.review import list_questions
from tagloom.curation.schemas import (
    AuditPage,
    DuplicateGroup,
    Finding,
    FindingType,
    LibraryImage,
    MergeSuggestion,
    Prediction,
    ReviewQuestion,
)
from tagloom.curation.version_comparison import compare_versions
from tagloom.curation.version_schemas import VersionComparison
from tagloom.indexes.paging import Page, PageRequest
from tagloom.indexes.registry import IndexRegistry, Space
from tagloom.library import SortKey
from tagloom.limits import MAX_IDS_PER_REQUEST
from tagloom.model import Model
from tagloom.progress import ProgressCallback, ignore_progress
from tagloom.repository import ModelRepository
from tagloom.search.facets import count_facets
from tagloom.search.filters import NO_FILTER, FilterResolver, SearchFilter
from tagloom.search.predictions import read_stored_predictions
from tagloom.search.ranking import MATCH_SOURCES, Ranker
from tagloom.search.schemas import (
    Facets,
    IdList,
    Match,
    SearchPage,
    SearchQuery,
)


class Finder:
    """Thread-safe. Every result reflects all changes that were made to the library before the call.

    In all methods, `top_k` is the page size, `after` is the previous page's `next`, and `search_filter` restricts the
    images.

    Args:
        repository: The model directory.
        model: The version whose scores and embeddings are used.
        timeout: An index is built on first use. A call waits this many seconds for it, then raises BusyError.
        progress: Receives the progress of each build.
    """

    def __init__(
        self,
        repository: ModelRepository,
        model: Model,
        *,
        timeout: float | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> None:
        self.model = model
        self._indexes = IndexRegistry(repository, model, timeout, progress)
        self._filters = FilterResolver(self._indexes)
        self._ranker = Ranker(self._indexes, self._filters)

    # The best results of each query, as plain lists.

    def by_id(self, id: str, space: Space = "visual", top_k: int = 10, min_score: float | None = None) -> list[Match]:
        """Return the images nearest to the library image `id`, excluding itself."""
        return self.search_images(SearchQuery(id=id, space=space, min_score=min_score), top_k).results

    def by_features(
        self, features: Features, space: Space = "visual", top_k: int = 10, min_score: float | None = None
    ) -> list[Match]:
        """Return the images nearest to the one with `features`, each block of shape (1, block size)."""
        return self.search_images(SearchQuery(features=features, space=space, min_score=min_score), top_k).results

    def by_text(
        self, text: str, space: Space = "visual", top_k: int = 10, min_score: float | None = None
    ) -> list[Match]:
        """Return the images whose labels, id or content match `text`."""
        return self.search_images(SearchQuery(text=text, space=space, min_score=min_score), top_k).results

    def by_tag(self, tag: str, space: Space = "visual", top_k: int = 10, min_score: float | None = None) -> list[Match]:
        """Return the images that have the tag or concept `tag`, then those for which the model predicts it."""
        return self.search_images(SearchQuery(tag=tag, space=space, min_score=min_score), top_k).results

    def duplicates(self, top_k: int | None = None) -> list[DuplicateGroup]:
        """Return the groups of exact, resized and recompressed copies, largest first."""
        return self.list_duplicates(top_k).results

    def audit(self, top_k: int = 50, min_score: float = 0.0, finding: FindingType | None = None) -> list[Finding]:
        """Return the labels that are probably wrong or missing, most certain first."""
        return self.list_findings(AuditOptions(min_score, finding), top_k).results

    def review(self, top_k: int = 20) -> list[ReviewQuestion]:
        """Return the questions whose answers improve the next training the most."""
        return self.list_questions(top_k).results

    # Filtered and paged queries.

    def search_images(
        self, query: SearchQuery, top_k: int = 10, after: str | None = None, search_filter: SearchFilter = NO_FILTER
    ) -> SearchPage:
        """Return one page of results for `query`."""
        page = PageRequest.parse_cursor(top_k, after)
        candidates, total = self._ranker.rank_images(query, self._filters.get_allowed_rows(search_filter), page)
        selection, cursor = page.select_page(candidates.sort_keys, candidates.rows)
        results = candidates.take_results(selection)
        entries = self._indexes.library.get_entries(results.rows)
        columns = results.rows, results.scores, results.sources, results.is_confident
        matches = [
            Match.from_entry(entries[row], score=score, matched_by=MATCH_SOURCES[source], confident=is_confident)
            for row, score, source, is_confident in zip(*(column.tolist() for column in columns), strict=True)
            if row in entries
        ]
        return SearchPage(results=matches, next=cursor, total=total, weak=not candidates.is_confident.any())

    def search_ids(self, query: SearchQuery, search_filter: SearchFilter = NO_FILTER) -> IdList:
        """Return the ids of the confident results for `query`, best first."""
        page = PageRequest(MAX_IDS_PER_REQUEST)
        candidates, _ = self._ranker.rank_images(query, self._filters.get_allowed_rows(search_filter), page)
        candidates = candidates.take_results(candidates.is_confident)
        rows = candidates.rows[page.select_page(candidates.sort_keys, candidates.rows)[0]]
        ids = self._indexes.library.get_ids(rows)
        return IdList(ids=[ids[row] for row in rows.tolist() if row in ids], total=len(candidates.rows))

    def list_images(
        self,
        search_filter: SearchFilter = NO_FILTER,
        *,
        sort: SortKey = "id",
        descending: bool = False,
        limit: int = 50,
        after: str | None = None,
    ) -> Page[LibraryImage]:
        """Return one page of up to `limit` images, ordered by `sort`. Undated images come last."""
        image_filter, rows = self._filters.split_filter(search_filter)
        page = self._indexes.library.get_page(
            image_filter, sort=sort, descending=descending, limit=limit, after=after, rows=rows
        )
        return Page(results=[*map(LibraryImage.from_entry, page.entries)], next=page.next, total=page.total)

    def list_ids(self, search_filter: SearchFilter = NO_FILTER) -> IdList:
        """Return the sorted ids of the matching images, up to `MAX_IDS_PER_REQUEST`."""
        rows = self._filters.get_rows(search_filter)
        return IdList(ids=sorted(self._indexes.library.get_ids(rows[:MAX_IDS_PER_REQUEST]).values()), total=len(rows))

    def get_rows(self, search_filter: SearchFilter = NO_FILTER) -> IntArray:
        """Return the ascending library rows of the matching images, as `Tagger.annotate_rows` takes them."""
        return self._filters.get_rows(search_filter)

    def get_stored_predictions(self, rows: Sequence[int]) -> dict[int, list[Prediction]]:
        """Return the accepted labels before feedback, for those `rows` that need no scoring."""
        return read_stored_predictions(self._indexes, rows)

    def count_facets(self, search_filter: SearchFilter = NO_FILTER) -> Facets:
        """Count the matching images by directory, capture date and label."""
        return count_facets(self._indexes, self._filters.get_allowed_rows(search_filter))

    def list_duplicates(
        self, top_k: int | None = None, after: str | None = None, search_filter: SearchFilter = NO_FILTER
    ) -> Page[DuplicateGroup]:
        """Return one page of the groups of copies in which at least one image passes the filter."""
        from tagloom.curation.duplicates import list_duplicates  # SciPy's trees and transforms are slow to import.

        page = PageRequest.parse_cursor(top_k, after)
        return list_duplicates(self._indexes, page, self._filters.get_allowed_rows(search_filter))

    def list_findings(
        self, options: AuditOptions, top_k: int = 50, after: str | None = None, search_filter: SearchFilter = NO_FILTER
    ) -> AuditPage:
        """Return one page of the audit."""
        page = PageRequest.parse_cursor(top_k, after)
        return list_findings(self._indexes, options, page, self._filters.get_allowed_rows(search_filter))

    def list_questions(
        self,
        top_k: int = 20,
        after: str | None = None,
        search_filter: SearchFilter = NO_FILTER,
        label: str | None = None,
    ) -> Page[ReviewQuestion]:
        """Return one page of the review queue, for all labels or only for `label`."""
        page = PageRequest.parse_cursor(top_k, after)
        return list_questions(self._indexes, page, self._filters.get_allowed_rows(search_filter), label)

    def suggest_merges(self, top_k: int = 100) -> list[MergeSuggestion]:
        """Return pairs of labels that are probably plurals, typos or synonyms of each other."""
        from tagloom.curation.merge_suggestions import suggest_merges

        return suggest_merges(self._indexes)[:top_k]

    def compare_with(
        self, other: Finder, top_k: int | None = None, search_filter: SearchFilter = NO_FILTER
    ) -> VersionComparison:
        """Return what changes from this version to that of `other`, for the `top_k` labels that change most, or all."""
        return compare_versions(self._indexes, other._indexes, self._filters.get_rows(search_filter), top_k)

    def build_indexes(self, *, wait: bool = True) -> None:
        """Load or build the model's indexes now, ignoring the timeout. Without `wait`, only start their builds."""
        for index in self._indexes.list_model_indexes():
            if wait:
                index.get_snapshot(ignore_timeout=True)
            else:
                index.start_update()

    def close(self) -> None:
        """Cancel the index builds for which no call is waiting."""
        self._indexes.close()
