"""Edits of labels (feedback, renames, merges and deletions), their history, and undo.

Feedback is an event log: the latest event for a photo and a spelling holds, and undoing an edit deletes its events.
Edits can therefore be undone in any order. Each function runs in the caller's transaction.
"""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import ColumnElement, Connection, Integer, Select, delete, func, insert, literal, select, update

from tagloom.errors import ConflictError, NotFoundError, TooLargeError, UsageError
from tagloom.labels import Label, LabelKey, LabelKind, Vocabulary, parse_label, validate_label
from tagloom.library.changes import log_changes, read_vocabulary_revision
from tagloom.library.database import get_next_number, insert_rows, is_in, read_mapping
from tagloom.library.label_rules import LabelRule, fold_levels, insert_rule, revoke_rule
from tagloom.library.records import Edit, EditAction, EditPage
from tagloom.library.schema import (
    PRESENT_STATES,
    LabelState,
    Number,
    edits,
    feedback,
    feedback_events,
    image_labels,
    images,
)
from tagloom.library.vocabulary import (
    SpellingIndex,
    assign_spellings,
    find_label_numbers,
    get_family,
    reapply_rules,
    refresh_image_labels,
    update_use_counts,
)
from tagloom.limits import MAX_FEEDBACK_PAIRS

_MAX_IDS_IN_DETAILS = 10
_MAX_EDIT_ID = 2**63 - 1
_STATE_BY_OPERATION = {
    "accept": LabelState.ACCEPTED,
    "reject": LabelState.REJECTED,
    "remove": LabelState.REMOVED,
    "clear": None,
}
_PARTICIPLES = {"accept": "accepted", "reject": "rejected", "remove": "removed", "clear": "cleared"}


def apply_feedback(
    connection: Connection,
    photo_by_id: Mapping[str, int],
    names_by_operation: Mapping[str, Iterable[str | Label]],
    clear_all: bool,
    kind: LabelKind,
) -> Edit:
    """Store feedback as one edit. It replaces earlier feedback on the same labels in any spelling."""
    requests = [
        (operation, validate_label(name) if isinstance(name, Label) else parse_label(name, kind))
        for operation, names in names_by_operation.items()
        for name in names
    ]
    index = SpellingIndex(connection, [label for _, label in requests])
    operations: dict[LabelKey, tuple[str, Label]] = {}
    for operation, label in requests:
        # Storing the resolved path keeps the meaning if another hierarchy gains the same leaf.
        resolved = index.resolve(label)
        if (first := operations.setdefault(resolved.key, (operation, resolved))[0]) != operation:
            conflict = f"{_PARTICIPLES[first]} and {_PARTICIPLES[operation]}"
            raise UsageError(f"The {label.kind} {resolved.name!r} cannot be both {conflict}.")
    photo_numbers = sorted(set(photo_by_id.values()))
    if len(photo_numbers) * len(operations) > MAX_FEEDBACK_PAIRS:
        raise TooLargeError(
            f"Feedback on {len(photo_numbers):,} images times {len(operations):,} labels exceeds the limit of "
            f"{MAX_FEEDBACK_PAIRS:,} pairs."
        )

    edit_id = get_next_number(connection, edits.c.number)
    stated_labels = [label for operation, label in operations.values() if operation != "clear"]
    spelling_numbers = assign_spellings(connection, stated_labels, read_vocabulary_revision(connection))
    all_photos = select(images.c.photo).where(is_in(images.c.photo, photo_numbers)).distinct()
    for operation, label in operations.values():
        selected_photos = all_photos
        if operation == "remove":  # Elsewhere it would replace a rejection.
            selected_photos = _filter_photos_by_label(all_photos, index.find_labels(label))
        if (state := _STATE_BY_OPERATION[operation]) is not None:
            values = literal(spelling_numbers[label], Number), literal(edit_id, Number), literal(state.value, Integer)
            _insert_events(connection, selected_photos.add_columns(*values))
        if spellings := index.find_spellings(label):
            conditions = feedback.c.photo.in_(selected_photos), is_in(feedback.c.spelling, spellings)
            _withdraw_feedback(connection, edit_id, *conditions)
    if clear_all:
        _withdraw_feedback(connection, edit_id, is_in(feedback.c.photo, photo_numbers))
    replay_feedback(connection, *_read_event_scope(connection, edit_id))

    details: dict[str, Any] = {
        operation: [label.name for requested, label in operations.values() if requested == operation]
        for operation in _STATE_BY_OPERATION
    }
    details |= {"clear_all": clear_all, "ids": list(photo_by_id)[:_MAX_IDS_IN_DETAILS]}
    return _insert_edit(connection, edit_id, "feedback", kind, len(photo_by_id), details)


def rename_label(connection: Connection, old: Label, new: Label, model_labels: Sequence[Label]) -> Edit:
    """Rename `old` and its descendants, or merge it into `new` if that exists."""
    index = SpellingIndex(connection, [old])
    in_use = list(SpellingIndex(connection).spellings.values())
    ancestors = [
        Label.from_levels(label.kind, label.path[:depth]) for label in in_use for depth in range(1, len(label.path))
    ]
    candidates = [in_use, in_use + ancestors, model_labels]
    rule = _create_rule(old, index, candidates)
    existing = [label for label in _find_equivalents(new, candidates) if fold_levels(label.levels) not in rule.patterns]

    new_index = SpellingIndex(connection, [new])
    if existing:
        target = new.path or (new_index.resolve(new) if new_index.find_spellings(new) else existing[0]).levels
    else:
        target = new.path or (new.levels if old.path else (*rule.original[:-1], new.leaf))
    if target == rule.original:
        raise UsageError(f"The {old.kind} {old.full_name!r} already has the name {new.full_name!r}.")
    validate_label(Label.from_levels(new.kind, target))

    edit_id = get_next_number(connection, edits.c.number)
    if existing:
        # Rejecting a misspelling must not reject the correct label on the photos that have it.
        _withdraw_feedback(
            connection,
            edit_id,
            is_in(feedback.c.spelling, index.find_spellings(old)),
            feedback.c.state != LabelState.ACCEPTED.value,
            feedback.c.photo.in_(_filter_photos_by_label(select(images.c.photo), new_index.find_labels(new))),
        )
        replay_feedback(connection, *_read_event_scope(connection, edit_id))
    insert_rule(connection, edit_id, replace(rule, target=target, is_merge=bool(existing)))
    details = {"from": old.full_name, "to": new.full_name}
    action: EditAction = "merge" if existing else "rename"
    return _insert_edit(connection, edit_id, action, old.kind, reapply_rules(connection), details)


def delete_label(connection: Connection, label: Label, model_labels: Sequence[Label]) -> Edit:
    """Remove `label` from the vocabulary. Its descendants stay."""
    index = SpellingIndex(connection, [label])
    edit_id = get_next_number(connection, edits.c.number)
    insert_rule(connection, edit_id, _create_rule(label, index, [list(index.spellings.values()), model_labels]))
    return _insert_edit(connection, edit_id, "delete", label.kind, reapply_rules(connection), {"name": label.full_name})


def undo_edit(connection: Connection, edit_id: int) -> Edit:
    query = select(edits).where(edits.c.number == edit_id)
    if not 0 < edit_id <= _MAX_EDIT_ID or (row := connection.execute(query).first()) is None:
        raise NotFoundError(f"The history has no edit with the id {edit_id}.")
    if row.is_undone:
        raise ConflictError(f"The edit {edit_id} is already undone.")
    if row.action != "feedback":
        revoke_rule(connection, edit_id)
        reapply_rules(connection)
    scope = _read_event_scope(connection, edit_id)
    connection.execute(delete(feedback_events).filter_by(edit=edit_id))
    replay_feedback(connection, *scope)
    connection.execute(update(edits).filter_by(number=edit_id).values(is_undone=True))
    return replace(Edit(*row), undone=True)


def read_history(connection: Connection, limit: int, after: int | None) -> EditPage:
    query = select(edits).order_by(edits.c.number.desc()).limit(limit + 1)
    if after is not None:
        query = query.where(edits.c.number < max(0, min(after, _MAX_EDIT_ID)))
    page = [Edit(*row) for row in connection.execute(query)]
    total = get_next_number(connection, edits.c.number) - 1
    return EditPage(page[:limit], page[limit - 1].id if len(page) > limit else None, total)


def replay_feedback(connection: Connection, photo_numbers: Collection[int], spellings: Collection[int]) -> None:
    """Recompute `feedback` for these photos and spellings from the events, and all that derives from it."""
    if not photo_numbers or not spellings:
        return
    # `+ 0` keeps the planner on the photo index instead of probing every pair.
    scope = is_in(feedback.c.photo, photo_numbers), is_in(feedback.c.spelling + 0, spellings)
    use_counts = select(feedback.c.spelling, func.count()).where(*scope).group_by(feedback.c.spelling)
    counts_before = read_mapping(connection, use_counts)
    events, later = feedback_events.c, feedback_events.alias().c
    latest_events = select(events.photo, events.spelling, events.state).where(
        is_in(events.photo, photo_numbers),
        is_in(events.spelling + 0, spellings),
        events.state.is_not(None),
        ~select(later.edit)
        .where(later.photo == events.photo, later.spelling == events.spelling, later.edit > events.edit)
        .exists(),
    )
    connection.execute(delete(feedback).where(*scope))
    connection.execute(insert(feedback).from_select(list(feedback.c), latest_events))
    differences = Counter(read_mapping(connection, use_counts))
    differences.subtract(counts_before)
    label_numbers = find_label_numbers(connection, spellings)
    update_use_counts(connection, differences)
    label_numbers |= find_label_numbers(connection, spellings)

    has_photo = is_in(images.c.photo, photo_numbers)
    refresh_image_labels(connection, connection.scalars(select(images.c.row).where(has_photo)).all(), label_numbers)
    log_changes(connection, has_photo)


def _filter_photos_by_label(photo_query: Select[Any], label_numbers: Collection[int]) -> Select[Any]:
    is_present = is_in(image_labels.c.label, label_numbers), image_labels.c.state.in_(PRESENT_STATES)
    return photo_query.where(select(image_labels).where(image_labels.c.row == images.c.row, *is_present).exists())


def _insert_events(connection: Connection, query: Select[Any, Any, Any, Any] | Select[Any]) -> None:
    connection.execute(insert(feedback_events).from_select(list(feedback_events.c), query))


def _withdraw_feedback(connection: Connection, edit_id: int, *conditions: ColumnElement[bool]) -> None:
    """Add a withdrawal event for the matching feedback, unless this edit already has an event for it."""
    events = feedback_events.c
    own_event = select(events.edit).where(
        events.photo == feedback.c.photo, events.spelling == feedback.c.spelling, events.edit == edit_id
    )
    query = select(feedback.c.photo, feedback.c.spelling, literal(edit_id, Number), literal(None, Integer))
    _insert_events(connection, query.where(*conditions, ~own_event.exists()))


def _read_event_scope(connection: Connection, edit_id: int) -> tuple[Sequence[int], Sequence[int]]:
    """Return the photos and the spellings of an edit's events."""
    photo_numbers, spellings = (
        connection.scalars(select(column).where(feedback_events.c.edit == edit_id).distinct()).all()
        for column in (feedback_events.c.photo, feedback_events.c.spelling)
    )
    return photo_numbers, spellings


def _find_equivalents(name: Label, candidate_groups: Iterable[Sequence[Label]]) -> list[Label]:
    """Return the candidates that are spellings of `name`. Each group is resolved as its own vocabulary."""
    equivalents = []
    family = get_family(name)
    for candidates in candidate_groups:
        group = [label for label in candidates if get_family(label) == family]
        vocabulary = Vocabulary(dict.fromkeys([*group, name], 1))
        key = vocabulary.resolve(name).key
        equivalents += [label for label in group if vocabulary.resolve(label).key == key]
    return equivalents


def _create_rule(name: Label, index: SpellingIndex, candidate_groups: Iterable[Sequence[Label]]) -> LabelRule:
    """Return a rule that deletes every spelling of `name`."""
    if not (equivalents := _find_equivalents(name, candidate_groups)):
        raise NotFoundError(f"The vocabulary has no {name.kind} named {name.full_name!r}.")
    original = index.resolve(name) if index.find_spellings(name) else equivalents[0]
    # The display name is the leaf unless that is ambiguous, so it covers flat keywords that arrive later.
    patterns = {fold_levels(levels) for levels in [(original.name,), *(label.levels for label in equivalents)]}
    return LabelRule(name.kind, frozenset(patterns), original.levels, target=())


def _insert_edit(
    connection: Connection, edit_id: int, action: EditAction, kind: LabelKind, image_count: int, details: dict[str, Any]
) -> Edit:
    values = edit_id, time.time(), action, kind, image_count, details, False
    insert_rows(connection, edits, [dict(zip(edits.c.keys(), values, strict=True))])
    return Edit(*values)
