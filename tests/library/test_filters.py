"""Filters, sorted pages and facets, compared with the same query in Python."""

import random

import pytest

from tagloom.errors import UsageError
from tagloom.library import ImageFilter, filters, label_matches
from tagloom.metadata.capture import CaptureMetadata
from tests.support.uploads import make_record, make_tags, store_records

DAY = 86_400.0
TAGS = ["Animals|Pets|dog", "Animals|Pets|cat", "Animals|fox", "sea", "seal"]
FILTERS = [
    ImageFilter(),
    ImageFilter(with_tags=["animals"]),
    ImageFilter(with_tags=["Pets", "SEA"]),
    ImageFilter(with_tags=["pets | Dog"]),
    ImageFilter(with_tags=["absent"]),
    ImageFilter(with_tags=["Animals"], without_tags=["cat", "seal"]),
    ImageFilter(untagged=True),
    ImageFilter(id_prefix="2024/"),
    ImageFilter(id_prefix="É"),
    ImageFilter(id_contains="été/"),
    ImageFilter(taken_after=0.0, taken_before=2 * DAY),
    ImageFilter(taken_before=0.0, without_tags=["sea"]),
]


def matches_filter(entry, image_filter):
    def has_tag(name):
        return any(label_matches(label, name) for label in entry.labels)

    taken_at = entry.capture.taken_at
    return (
        all(map(has_tag, image_filter.with_tags))
        and not any(map(has_tag, image_filter.without_tags))
        and not (image_filter.untagged and entry.labels)
        and entry.id.startswith(image_filter.id_prefix)
        and image_filter.id_contains in entry.id.lower()
        and (image_filter.taken_after is None or (taken_at is not None and taken_at >= image_filter.taken_after))
        and (image_filter.taken_before is None or (taken_at is not None and taken_at < image_filter.taken_before))
    )


def sort_entries(entries, sort, descending):
    if sort != "taken":
        return sorted(entries, key=lambda entry: entry.id if sort == "id" else entry.row, reverse=descending)
    by_time = sorted(entries, key=lambda entry: (entry.capture.taken_at or 0, entry.row), reverse=descending)
    return sorted(by_time, key=lambda entry: entry.capture.taken_at is None)


@pytest.mark.parametrize("max_lookup_rows", [3, 1_000], ids=["scan", "lookup"])
def test_pages_and_rows_match_a_python_filter(library, monkeypatch, max_lookup_rows):
    monkeypatch.setattr(filters, "_MAX_LOOKUP_ROWS", max_lookup_rows)
    rng = random.Random(0)
    records = [
        make_record(
            f"{rng.choice(['2024/', '2024/rome/', '20245', 'Été/', ''])}{number}.jpg",
            *rng.sample(TAGS, rng.randrange(3)),
            capture=CaptureMetadata(rng.choice([None, -DAY, 0.0, 0.1, DAY, 2 * DAY])),
        )
        for number in range(40)
    ]
    store_records(library, *records)
    ids = [record.id for record in records]
    library.apply_feedback(ids[:10], accept=["sea"], reject=["dog"], remove=["fox"])
    entries = library.get_entries(library.get_rows()).values()

    for image_filter in FILTERS:
        expected = [entry for entry in entries if matches_filter(entry, image_filter)]
        assert expected or image_filter.with_tags == ["absent"]
        assert library.get_rows(image_filter).tolist() == [entry.row for entry in expected]
        for sort, descending in [("id", False), ("id", True), ("added", True), ("taken", False), ("taken", True)]:
            pages = []
            while not pages or pages[-1].next:
                after = pages[-1].next if pages else None
                pages.append(library.get_page(image_filter, sort=sort, descending=descending, limit=7, after=after))
            assert [entry for page in pages for entry in page.entries] == sort_entries(expected, sort, descending)
            assert {page.total for page in pages} == {len(expected)}


@pytest.mark.parametrize(
    ("name", "expected"), [("dog", True), ("ANIMALS", True), ("pets|dog", True), ("Animals|dog", False), ("do", False)]
)
def test_name_matches_a_contiguous_run_of_levels(name, expected):
    assert label_matches(make_tags(["Animals|Pets|dog"])[0], name) == expected


def test_invalid_cursor_is_a_usage_error(local_repository):
    for cursor in "a.jpg", "added::1", "taken:nan:1", f"taken::{2**63}", "taken:1":
        with pytest.raises(UsageError, match="`next` value"):
            local_repository.library.get_page(sort="taken", after=cursor)


def test_facets_count_distinct_matching_images(library):
    store_records(
        library,
        make_record("2024/rome/a", "Animals|dog", "animals|cat", capture=CaptureMetadata(DAY - 1)),
        make_record("2024/b", "dog", "sea", capture=CaptureMetadata(-1.0)),
        make_record("c", "Animals", "sea"),
    )
    library.add_feedback("c", [], ["sea", "only rejected"])
    assert [label.name for label in library.get_labels()] == ["Animals", "cat", "dog", "sea"]
    counts = library.count_by_label(ImageFilter(id_prefix="2024/"), rows=[2, 3])
    assert {label.name: count for label, count in counts.items()} == {"dog": 1, "sea": 1}
    assert [entry.id for entry in library.get_page(rows=[1, 3]).entries] == ["2024/rome/a", "c"]
