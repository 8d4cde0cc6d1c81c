import pytest

from tagloom.annotation.options import AnnotationOptions
from tagloom.annotation.tagger import Tagger
from tagloom.curation.audit import AuditOptions
from tagloom.errors import UsageError
from tagloom.metadata.capture import CaptureMetadata
from tagloom.repository import ModelRepository
from tagloom.search import Finder, SearchFilter, SearchQuery
from tagloom_training.demo import draw_picture
from tests.support.uploads import make_record, store_records

UNLIMITED = 10**9
QUERIES = [
    SearchQuery(id="images/0000.jpg"),
    SearchQuery(id="images/0000.jpg", space="latent", min_score=0),
    SearchQuery(tag="tree"),
    SearchQuery(tag="tree", space="latent"),
    SearchQuery(text="tree"),
]


def collect_pages(read_page):
    pages = [read_page(None)]
    while pages[-1].next:
        pages.append(read_page(pages[-1].next))
    return pages


def get_ids(finder, **conditions):
    return set(finder.list_ids(SearchFilter(**conditions)).ids)


@pytest.fixture
def untagged_ids(add_image):
    ids = [f"new/{number}" for number in range(20)]
    for number, id in enumerate(ids):
        add_image(id, draw_picture(4_000_000 + number)[0])
    return ids


def test_filtered_pages_are_full_and_equal_the_filtered_ranking(finder, untagged_ids):
    filters = SearchFilter(), SearchFilter(with_tags=["snow"]), SearchFilter(id_prefix="new/")
    for query in QUERIES:
        ranking = [match.id for match in finder.search_images(query, UNLIMITED).results]
        for search_filter in filters:
            allowed = set(finder.list_ids(search_filter).ids)
            pages = collect_pages(lambda after: finder.search_images(query, 7, after, search_filter))  # noqa: B023
            expected = [id for id in ranking if id in allowed]
            assert expected
            assert [match.id for page in pages for match in page.results] == expected
            assert all(len(page.results) == 7 for page in pages[:-1])
            assert {page.total for page in pages} - {None} == {len(expected)}


def test_tied_scores_are_paged_without_loss(finder, add_image):
    copies = {f"copy/{number}" for number in range(25)}
    for id in copies:
        features = add_image(id, draw_picture(4_100_000)[0])
    pages = collect_pages(lambda after: finder.search_images(SearchQuery(features=features, min_score=0.999), 3, after))
    assert sorted(match.id for page in pages for match in page.results) == sorted(copies)


def test_answering_a_page_of_the_audit_does_not_skip_the_next(finder, repository):
    options = AuditOptions(finding="wrong")
    expected = finder.list_findings(options, 10).results
    first = finder.list_findings(options, 5)
    for finding in first.results:
        repository.library.add_feedback(finding.id, [finding.label], [], finding.kind)
    # The error prior depends on the number of given labels, so only the order is comparable.
    following = finder.list_findings(options, 5, first.next).results
    assert [(item.id, item.label) for item in following] == [(item.id, item.label) for item in expected[5:]]


@pytest.mark.parametrize("cursor", ["x", "1_2", "-1_0_0", "0_nan_0", "9" * 30 + "_0_0"])
def test_an_invalid_cursor_is_rejected(repository, model, cursor):
    with pytest.raises(UsageError, match="after"):
        Finder(repository, model).search_images(QUERIES[0], after=cursor)


def test_predicted_filters_agree_with_annotations(finder, repository, model, untagged_ids):
    def get_expected_ids(name):
        results = Tagger(repository, model).annotate_rows(finder.get_rows(), AnnotationOptions(top_k=99))
        return {
            entry.id
            for entry, annotation in results
            if name in entry.tags or any(tag.accepted and tag.label == name for tag in annotation.tags)
        }

    predicted = get_ids(finder, with_tags=["tree"], predicted=True)
    assert predicted == get_expected_ids("tree") > get_ids(finder, with_tags=["tree"])
    assert get_ids(finder, without_tags=["tree"], predicted=True) == get_ids(finder) - predicted
    assert get_ids(finder, untagged=True, predicted=True) < get_ids(finder, untagged=True) == set(untagged_ids)

    repository.library.apply_feedback(sorted(predicted)[-20:], reject=["tree"])
    repository.library.rename_label("tree", "Plants|oak")
    remaining = get_ids(finder, with_tags=["Plants"], predicted=True)
    assert remaining == get_expected_ids("oak") == set(sorted(predicted)[:-20])


def test_bulk_edits_update_the_index_without_scoring_again(repository, model, on_disk_indexes):
    def run_queries(finder):
        findings = {(item.id, item.label, item.finding, round(item.score, 3)) for item in finder.audit(UNLIMITED)}
        return findings, {match.id for match in finder.by_tag("sea", top_k=UNLIMITED, min_score=0.3)}

    stages = []
    finder, library = Finder(repository, model, progress=lambda stage, *_: stages.append(stage)), repository.library
    finder.build_indexes()
    original, ids = run_queries(finder), sorted(get_ids(finder))
    stages.clear()
    edits = [library.apply_feedback(ids[:40], accept=["sea"]), library.apply_feedback(ids[30:90], reject=["tree"])]
    assert run_queries(finder) != original
    edits.append(library.rename_label("sand", "sea"))
    merged = run_queries(finder)
    assert finder.by_id(ids[0])
    assert stages == []

    assert "sand" not in {label for _, label, _, _ in merged[0]}
    assert get_ids(finder, with_tags=["sea"]) <= merged[1]
    for edit in edits:
        library.undo_edit(edit.id)
    assert run_queries(finder) == original


def test_the_audit_counts_filters_and_caps_findings_by_label(finder):
    page = finder.list_findings(AuditOptions(), UNLIMITED)
    assert page.total == len(page.results) == sum(item.wrong + item.missing for item in page.labels)
    snow = finder.list_findings(AuditOptions(label="Snow"), UNLIMITED)
    assert (snow.results, snow.labels) == ([item for item in page.results if item.label == "snow"], page.labels)
    capped = finder.list_findings(AuditOptions(per_label=1), UNLIMITED).results
    assert sorted(item.label for item in capped) == sorted(item.label for item in page.labels)
    filtered = finder.list_findings(AuditOptions(), UNLIMITED, None, SearchFilter(id_prefix="images/001")).results
    assert filtered == [item for item in page.results if item.id.startswith("images/001")] != []


def test_review_is_filtered_and_paged(finder, untagged_ids):
    pages = collect_pages(lambda after: finder.list_questions(4, after, SearchFilter(id_prefix="new/1")))
    questions = [(question.id, question.label) for page in pages for question in page.results]
    assert len(set(questions)) == len(questions) == pages[0].total > 4
    assert all(id.startswith("new/1") for id, _ in questions)
    assert {question.label for question in finder.list_questions(4, label="tree").results} == {"tree"}


def test_text_matches_labels_then_whole_words_of_ids(finder, add_image):
    for number, (id, tags) in enumerate([("vacation/1", []), ("Cat_02.jpg", []), ("3", ["Pets|cat", "New York"])]):
        add_image(id, draw_picture(4_200_000 + number)[0], tags)
    assert [(match.id, match.matched_by) for match in finder.by_text("CAT")] == [("3", "label"), ("Cat_02.jpg", "id")]
    for text in "pets", "new york cat", "cat, New York":
        assert [match.id for match in finder.by_text(text)] == ["3"]
    partial = finder.search_images(SearchQuery(text="cat on a roof"))
    assert ([match.id for match in partial.results], partial.weak) == (["3"], True)


def test_facets_count_distinct_matching_images_and_follow_the_library(tmp_path, model):
    def count_facets(**filters):
        facets = finder.count_facets(SearchFilter(**filters))
        directories = {item.prefix: item.count for item in facets.directories}
        dates = {str(item.date): item.count for item in facets.dates} | {None: facets.undated}
        return facets.total, directories, dates, {item.name: item.count for item in facets.labels}

    with ModelRepository.open(tmp_path / "facets", database_url="", create=True) as repository:
        library, finder = repository.library, Finder(repository, model)
        assert count_facets() == count_facets(untagged=True) == (0, {}, {None: 0}, {})
        store_records(
            library,
            make_record("2024/rome/a", "Animals|dog", "animals|cat", capture=CaptureMetadata(86_399)),
            make_record("2024/b", "dog", "sea", capture=CaptureMetadata(-1.0)),
            make_record("c", "Animals", "sea", capture=CaptureMetadata(1e13)),
        )
        assert count_facets() == (
            3,
            {"2024/": 2, "2024/rome/": 1},
            {"1969-12-31": 1, "1970-01-01": 1, None: 1},
            {"Animals": 3, "Animals|cat": 1, "Animals|dog": 2, "sea": 2},
        )
        library.add_feedback("c", [], ["sea"])
        store_records(library, make_record("2024/b", "sea", capture=CaptureMetadata(86_400)))
        assert count_facets(with_tags=["sea"]) == (1, {"2024/": 1}, {"1970-01-02": 1, None: 0}, {"sea": 1})
        library.delete_images(["2024/rome/a", "2024/b"])
        assert count_facets() == (1, {}, {None: 1}, {"Animals": 1})
