"""Spellings, their grouping into labels, and the derived labels of each image.

Labels are stored as they were spelled. Every write that changes their use regroups the affected families and
refreshes `image_labels`, so that reads need no precedence logic.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, lru_cache, partial
from itertools import count
from typing import Any

from sqlalchemy import ColumnElement, Connection, bindparam, case, delete, func, insert, select, union_all, update

from tagloom.labels import LEVEL_SEPARATOR, Label, LabelKind, Vocabulary, escape_unstorable, fold_text
from tagloom.library.changes import log_changes
from tagloom.library.database import delete_rows, get_next_number, insert_rows, is_in
from tagloom.library.label_rules import LabelMapping, read_rules
from tagloom.library.schema import LabelState, feedback, image_labels, images, labels, source_labels, spellings
from tagloom.library.terms import TermSet

# Keeps a family within PostgreSQL's index entry size. A family that is too broad is harmless.
_MAX_FAMILY_LENGTH = 256
_DECODED_LABEL_CACHE_SIZE = 2**15

_UPDATE_SPELLING = update(spellings).where(spellings.c.number == bindparam("spelling"))


def format_search_path(name: str) -> str:
    """Return `|animals|dog|` for `Animals|Dog`."""
    levels = filter(None, map(fold_text, escape_unstorable(name).split(LEVEL_SEPARATOR)))
    return LEVEL_SEPARATOR + LEVEL_SEPARATOR.join(levels) + LEVEL_SEPARATOR


def label_matches(label: Label, name: str) -> bool:
    """Return whether `name`, one level or a path, names `label` or one of its ancestors in any spelling."""
    return format_search_path(name) in format_search_path(label.full_name)


def normalize_label(label: Label) -> Label:
    """Return the stored form of a spelling: normalized, escaped and named by its leaf."""
    return Label.from_levels(label.kind, [escape_unstorable(level) for level in label.levels])


@lru_cache(maxsize=_DECODED_LABEL_CACHE_SIZE)
def decode_label(kind: LabelKind, levels: str, name: str | None = None) -> Label:
    """Return the label for stored columns. `name` defaults to the leaf."""
    path = tuple(json.loads(levels))
    return Label(kind, path[-1] if name is None else name, path if len(path) > 1 else ())


def read_labels(connection: Connection, numbers: Iterable[int]) -> dict[int, Label]:
    """Return label number -> label, in the order of `Label.key`."""
    rows = connection.execute(select(labels).where(is_in(labels.c.number, numbers)))
    decoded = [(row.number, decode_label(row.kind, row.levels, row.name)) for row in rows]
    return dict(sorted(decoded, key=lambda pair: pair[1].key))


def find_label_numbers(connection: Connection, spelling_numbers: Iterable[int]) -> set[int]:
    query = select(spellings.c.label).where(is_in(spellings.c.number, spelling_numbers), spellings.c.label.is_not(None))
    return set(connection.scalars(query))


class SpellingIndex:
    """Resolves names against the terms and the spellings in use.

    Args:
        connection: An open transaction.
        names: The labels to be resolved. `None` loads every spelling.
    """

    def __init__(self, connection: Connection, names: Collection[Label] | None = None) -> None:
        self.terms = read_rules(connection).terms
        query = select(spellings).where(spellings.c.label.is_not(None))
        if names is not None:
            names = [self._normalize(name) for name in names]
            query = query.where(is_in(spellings.c.family, set(map(get_family, names))))
        rows = connection.execute(query).all()
        self.spellings = {row.number: _decode_current_label(row) for row in rows}
        self.label_numbers: dict[int, int] = {row.number: row.label for row in rows}
        # Including the requested paths keeps `Women|Shoes` from resolving to a stored `Men|Shoes`.
        requested_paths = {name: 0 for name in names or () if name.path}
        self._vocabulary = Vocabulary(requested_paths | _count_spellings(rows), self.terms.ambiguous_leaves)
        self._numbers_by_key = defaultdict(list)
        for number, spelling in self.spellings.items():
            self._numbers_by_key[self._vocabulary.resolve(spelling).key].append(number)

    def resolve(self, label: Label) -> Label:
        """Return the library's form of `label`, or `label` normalized if the library lacks it."""
        return self._vocabulary.resolve(self._normalize(label))

    def find_spellings(self, label: Label) -> list[int]:
        """Return the numbers of all spellings of `label`."""
        return self._numbers_by_key.get(self.resolve(label).key, [])

    def find_labels(self, label: Label) -> set[int]:
        """Return the label numbers of all spellings of `label`."""
        return {self.label_numbers[number] for number in self.find_spellings(label)}

    def __contains__(self, label: Label) -> bool:
        """Whether `label` is in use or is a term."""
        return bool(self.find_spellings(label) or self.terms.find_term(label))

    def _normalize(self, label: Label) -> Label:
        return normalize_label(self.terms.resolve_label(label))


def assign_spellings(connection: Connection, names: Iterable[Label], revision: int) -> dict[Label, int]:
    """Return the spelling number of each name as written at vocabulary `revision`. Follow with `update_use_counts`."""
    forms = {name: normalize_label(name) for name in set(names)}
    if not forms:
        return {}
    mapping = LabelMapping(read_rules(connection), revision)
    columns = {form: _get_current_columns(form, mapping) for form in forms.values()}
    families = {values["family"] for values in columns.values()}
    query = select(spellings).where(is_in(spellings.c.family, families), spellings.c.vocabulary_revision == revision)
    numbers = {decode_label(row.kind, row.levels): row.number for row in connection.execute(query)}
    if missing := sorted(columns.keys() - numbers.keys()):
        numbers |= zip(missing, count(get_next_number(connection, spellings.c.number)))
        constants = {"vocabulary_revision": revision, "use_count": 0}
        insert_rows(
            connection,
            spellings,
            (
                {
                    "number": numbers[form],
                    "kind": form.kind,
                    "levels": _encode_levels(form),
                    **constants,
                    **columns[form],
                }
                for form in missing
            ),
        )
    return {name: numbers[form] for name, form in forms.items()}


def update_use_counts(connection: Connection, differences: Mapping[int, int]) -> None:
    """Add `differences` (spelling number -> change) to the use counts, and regroup the affected families.

    The caller then refreshes `image_labels` for the images that it modified.
    """
    changed = {number: difference for number, difference in differences.items() if difference}
    if not changed:
        return
    connection.execute(
        _UPDATE_SPELLING.values(use_count=spellings.c.use_count + bindparam("difference")),
        [{"spelling": number, "difference": difference} for number, difference in changed.items()],
    )
    families = connection.scalars(select(spellings.c.family).where(is_in(spellings.c.number, changed))).all()
    if moved_labels := _regroup_families(connection, set(families)):
        _rebuild_labels(connection, moved_labels)


def reapply_rules(connection: Connection) -> int:
    """Bring every spelling up to date with the label rules, and return the number of images affected."""
    get_mapping = cache(partial(LabelMapping, read_rules(connection)))
    updates, families, old_labels = [], set(), set()
    for row in connection.execute(select(spellings)).all():
        columns = _get_current_columns(decode_label(row.kind, row.levels), get_mapping(row.vocabulary_revision))
        families |= {row.family, columns["family"]}  # A term's synonyms and parents can change while its name stays.
        if (columns["current_kind"], columns["current_levels"]) != (row.current_kind, row.current_levels):
            updates.append({"spelling": row.number, **columns})
            old_labels.add(row.label)
    if updates:
        connection.execute(_UPDATE_SPELLING, updates)
    numbers = [values["spelling"] for values in updates]
    moved_labels = _regroup_families(connection, families)
    # Spellings that a rule had deleted have no old label, so the regrouping does not report them.
    if None in old_labels:
        moved_labels |= find_label_numbers(connection, numbers)
    _rebuild_labels(connection, moved_labels)
    with_spelling = select(source_labels.c.row).where(is_in(source_labels.c.spelling, numbers))
    with_feedback = select(images.c.row).join(feedback, feedback.c.photo == images.c.photo)
    affected_rows = union_all(with_spelling, with_feedback.where(is_in(feedback.c.spelling, numbers)))
    return log_changes(connection, images.c.row.in_(affected_rows))


def refresh_image_labels(
    connection: Connection, rows: Sequence[int] | None = None, label_numbers: Collection[int] | None = None
) -> None:
    """Recompute `image_labels` for the given image rows and labels. `None` means all."""

    def restrict(row: ColumnElement[int], label: ColumnElement[int]) -> list[ColumnElement[bool]]:
        if rows is None:
            return [label.is_not(None) if label_numbers is None else is_in(label, label_numbers)]
        # `+ 0` keeps the planner on the row index: a label can have far more images than `rows`.
        return [
            is_in(row, rows),
            (label + 0).is_not(None) if label_numbers is None else is_in(label + 0, label_numbers),
        ]

    states = union_all(
        select(source_labels.c.row, spellings.c.label, source_labels.c.state)
        .join(spellings, spellings.c.number == source_labels.c.spelling)
        .where(*restrict(source_labels.c.row, spellings.c.label)),
        select(images.c.row, spellings.c.label, feedback.c.state)
        .join(feedback, feedback.c.photo == images.c.photo)
        .join(spellings, spellings.c.number == feedback.c.spelling)
        .where(*restrict(images.c.row, spellings.c.label)),
    ).subquery()
    is_given = case((states.c.state == LabelState.GIVEN.value, 1), else_=0)
    query = select(states.c.row, states.c.label, func.max(states.c.state), func.max(is_given))
    connection.execute(delete(image_labels).where(*restrict(image_labels.c.row, image_labels.c.label)))
    connection.execute(
        insert(image_labels).from_select(list(image_labels.c), query.group_by(states.c.row, states.c.label))
    )


def rebuild_derived_tables(connection: Connection) -> None:
    """Fill `labels` and `image_labels` from the spellings, the source labels and the feedback."""
    _regroup_families(connection, set(connection.scalars(select(spellings.c.family))))
    refresh_image_labels(connection)


def _rebuild_labels(connection: Connection, label_numbers: Collection[int]) -> None:
    """Refresh and log all images of labels whose set of spellings has changed."""
    has_label = images.c.row.in_(select(image_labels.c.row).where(is_in(image_labels.c.label, label_numbers)))
    log_changes(connection, has_label)
    refresh_image_labels(connection, label_numbers=label_numbers)


def _regroup_families(connection: Connection, families: set[str]) -> set[int]:
    """Assign the spellings of `families` to labels. Return the labels that lost or gained a spelling in use."""
    query = select(spellings).where(is_in(spellings.c.family, families))
    rows = connection.execute(query.order_by(spellings.c.use_count.desc(), spellings.c.number)).all()
    active_rows = [row for row in rows if row.use_count > 0 and row.current_levels is not None]
    terms = read_rules(connection).terms
    vocabulary = Vocabulary(_count_spellings(active_rows), terms.ambiguous_leaves)
    groups: dict[Label, list[Any]] = defaultdict(list)
    for row in active_rows:
        groups[vocabulary.resolve(_decode_current_label(row))].append(row)

    label_query = select(labels).where(is_in(labels.c.number, {row.label for row in rows} - {None}))
    old_labels = {row.number: row._asdict() for row in connection.execute(label_query)}
    unused_numbers = count(get_next_number(connection, labels.c.number))
    new_labels: dict[int, dict[str, Any]] = {}
    assignment: dict[int, int] = {}
    for label, members in groups.items():
        # Reusing the number of the most used spelling avoids rewriting its rows of `image_labels`.
        reusable = (row.label for row in members if row.label is not None and row.label not in new_labels)
        number = next(reusable, None) or next(unused_numbers)
        new_labels[number] = {"number": number, **_get_label_columns(label, terms)}
        assignment |= {row.number: number for row in members}

    outdated = [number for number in old_labels | new_labels if old_labels.get(number) != new_labels.get(number)]
    if outdated:
        delete_rows(connection, labels.c.number, outdated)
        insert_rows(connection, labels, (new_labels[number] for number in outdated if number in new_labels))
    moved = [row for row in rows if row.label != assignment.get(row.number)]
    if moved:
        updates = [{"spelling": row.number, "label": assignment.get(row.number)} for row in moved]
        connection.execute(_UPDATE_SPELLING, updates)
    return {
        number
        for row in moved
        if row.label is not None and row.use_count > 0
        for number in (row.label, assignment.get(row.number))
        if number is not None
    }


def _count_spellings(rows: Iterable[Any]) -> dict[Label, int]:
    counts: Counter[Label] = Counter()
    for row in rows:
        counts[_decode_current_label(row)] += row.use_count
    return dict(counts)


def _get_current_columns(spelling: Label, mapping: LabelMapping) -> dict[str, Any]:
    current = mapping.apply(spelling)
    return {
        "current_kind": current.kind if current and current.kind != spelling.kind else None,
        "current_levels": current and _encode_levels(current),
        "family": get_family(current or spelling),
    }


def _decode_current_label(row: Any) -> Label:
    return decode_label(row.current_kind or row.kind, row.current_levels)


def _get_label_columns(label: Label, terms: TermSet) -> dict[str, str]:
    search_path = "".join(map(format_search_path, terms.list_search_names(label)))
    return {"kind": label.kind, "name": label.name, "levels": _encode_levels(label), "search_path": search_path}


def _encode_levels(label: Label) -> str:
    return json.dumps(label.levels, ensure_ascii=False)


def get_family(label: Label) -> str:
    """Return a key that is equal for all spellings that could be one label."""
    return fold_text(label.leaf.rpartition(LEVEL_SEPARATOR)[2])[:_MAX_FAMILY_LENGTH]
