"""Feedback, the history of all edits, and undo.

Feedback is an event log: the latest event for a photo and a spelling holds, and undoing an edit deletes its events.
Feedback can therefore be undone in any order. Each function runs in the caller's transaction.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import ColumnElement, Connection, Integer, Select, delete, func, insert, literal, select, update

from tagloom.errors import ConflictError, NotFoundError, TooLargeError, UsageError
from tagloom.labels import LABEL_KINDS, Label, LabelKey, LabelKind, fold_text, parse_label, validate_label
from tagloom.library.changes import log_changes, read_vocabulary_revision
from tagloom.library.database import get_next_number, insert_rows, is_in, read_mapping
from tagloom.library.label_rules import LabelMapping, LabelRule, LabelRules, read_rules, revoke_rule
from tagloom.library.records import Edit, EditAction, EditPage, FeedbackGroup
from tagloom.library.schema import (
    PRESENT_STATES,
    LabelState,
    Number,
    edits,
    feedback,
    feedback_events,
    image_labels,
    images,
    spellings,
)
from tagloom.library.vocabulary import (
    SpellingIndex,
    assign_spellings,
    decode_label,
    find_label_numbers,
    reapply_rules,
    refresh_image_labels,
    update_use_counts,
)
from tagloom.limits import MAX_FEEDBACK_PAIRS

type KindFinder = Callable[[Label], LabelKind | None]
"""Returns the kind under which a name exists outside the library, such as in the starter."""
type _Operations = dict[LabelKey, tuple[str, Label]]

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
    groups: Sequence[FeedbackGroup],
    photos_by_group: Sequence[dict[str, int]],
    kind: LabelKind | None,
    find_kind: KindFinder | None,
    final_summary: str | None,
) -> Edit:
    """Store feedback as one edit. It replaces earlier feedback on the same labels in any spelling."""
    _check_disjoint(photos_by_group)
    operations_by_group = [_resolve_operations(connection, group, kind, find_kind) for group in groups]
    steps = list(zip(groups, photos_by_group, operations_by_group, strict=True))
    if (pair_count := sum(len({*photos.values()}) * len(names) for _, photos, names in steps)) > MAX_FEEDBACK_PAIRS:
        raise TooLargeError(
            f"Feedback on {pair_count:,} pairs of an image and a label exceeds the limit of {MAX_FEEDBACK_PAIRS:,}."
        )

    edit_id, parts = get_next_edit_id(connection), list[dict[str, Any]]()
    for group, photo_by_id, operations in steps:
        photo_numbers = sorted(set(photo_by_id.values()))
        _insert_operations(connection, edit_id, photo_numbers, operations)
        if group.clear_all:
            _withdraw_feedback(connection, edit_id, is_in(feedback.c.photo, photo_numbers))
        changed_rows = replay_feedback(connection, photo_numbers, _read_event_scope(connection, edit_id)[1])
        id_query = select(images.c.id).where(is_in(images.c.row, changed_rows)).order_by(images.c.row)
        part: dict[str, Any] = {
            operation: [label.name for requested, label in operations.values() if requested == operation]
            for operation in _STATE_BY_OPERATION
        }
        ids = connection.scalars(id_query.limit(_MAX_IDS_IN_DETAILS)).all()
        parts.append(part | {"clear_all": group.clear_all, "ids": [*ids], "image_count": len(changed_rows)})

    details = dict(parts[0])
    if len(parts) > 1:
        details = {"groups": parts, "ids": [id for part in parts for id in part["ids"]][:_MAX_IDS_IN_DETAILS]}
    if final_summary:
        details["final_summary"] = final_summary
    kinds = (label.kind for operations in operations_by_group for _, label in operations.values())
    image_count = sum(part["image_count"] for part in parts)
    return insert_edit(connection, edit_id, "feedback", next(kinds, kind or "tag"), image_count, details)


def withdraw_rejections_of_merged(connection: Connection, old: Label, new: Label) -> None:
    """Prepare the next edit's merge: rejecting the misspelling `old` must not reject `new` on photos that have it."""
    edit_id, index = get_next_edit_id(connection), SpellingIndex(connection, [old])
    new_labels = SpellingIndex(connection, [new]).find_labels(new)
    _withdraw_feedback(
        connection,
        edit_id,
        is_in(feedback.c.spelling, index.find_spellings(old)),
        feedback.c.state != LabelState.ACCEPTED.value,
        feedback.c.photo.in_(_filter_photos_by_label(select(images.c.photo), new_labels)),
    )
    replay_feedback(connection, *_read_event_scope(connection, edit_id))


def undo_edit(connection: Connection, edit_id: int) -> Edit:
    query = select(edits).where(edits.c.number == edit_id)
    if not 0 < edit_id <= _MAX_EDIT_ID or (row := connection.execute(query).first()) is None:
        raise NotFoundError(f"The history has no edit with the id {edit_id}.")
    if reason := _explain_refusal(connection, row):
        raise ConflictError(f"The edit {edit_id} {reason}.")
    if row.action != "feedback":
        revoke_rule(connection, edit_id)
        reapply_rules(connection)
    scope = _read_event_scope(connection, edit_id)
    connection.execute(delete(feedback_events).filter_by(edit=edit_id))
    replay_feedback(connection, *scope)
    connection.execute(update(edits).filter_by(number=edit_id).values(is_undone=True))
    return replace(Edit(*row), undone=True, undoable=False)


def read_history(connection: Connection, limit: int, after: int | None) -> EditPage:
    query = select(edits).order_by(edits.c.number.desc()).limit(limit + 1)
    if after is not None:
        query = query.where(edits.c.number < max(0, min(after, _MAX_EDIT_ID)))
    rows = connection.execute(query).all()
    page = [replace(Edit(*row), undoable=not _explain_refusal(connection, row)) for row in rows[:limit]]
    return EditPage(page, page[-1].id if len(rows) > limit else None, get_next_edit_id(connection) - 1)


def get_next_edit_id(connection: Connection) -> int:
    return get_next_number(connection, edits.c.number)


def insert_edit(
    connection: Connection, edit_id: int, action: EditAction, kind: LabelKind, image_count: int, details: dict[str, Any]
) -> Edit:
    values = edit_id, time.time(), action, kind, image_count, details, False
    insert_rows(connection, edits, [dict(zip(edits.c.keys(), values, strict=True))])
    return Edit(*values, undoable="final_summary" not in details)


def replay_feedback(
    connection: Connection, photo_numbers: Collection[int], spelling_numbers: Collection[int]
) -> set[int]:
    """Recompute `feedback` and all that derives from it, from the events. Return the rows whose labels changed."""
    if not photo_numbers or not spelling_numbers:
        return set()
    # `+ 0` keeps the planner on the photo index instead of probing every pair.
    scope = is_in(feedback.c.photo, photo_numbers), is_in(feedback.c.spelling + 0, spelling_numbers)
    use_counts = select(feedback.c.spelling, func.count()).where(*scope).group_by(feedback.c.spelling)
    counts_before = read_mapping(connection, use_counts)
    events, later = feedback_events.c, feedback_events.alias().c
    latest_events = select(events.photo, events.spelling, events.state).where(
        is_in(events.photo, photo_numbers),
        is_in(events.spelling + 0, spelling_numbers),
        events.state.is_not(None),
        ~select(later.edit)
        .where(later.photo == events.photo, later.spelling == events.spelling, later.edit > events.edit)
        .exists(),
    )
    connection.execute(delete(feedback).where(*scope))
    connection.execute(insert(feedback).from_select(list(feedback.c), latest_events))
    differences = Counter(read_mapping(connection, use_counts))
    differences.subtract(counts_before)
    has_photo = is_in(images.c.photo, photo_numbers)
    rows = connection.scalars(select(images.c.row).where(has_photo)).all()
    # A spelling has no label until it is used. It then joins one of its family.
    families = select(spellings.c.family).where(is_in(spellings.c.number, spelling_numbers))
    related = connection.scalars(select(spellings.c.number).where(spellings.c.family.in_(families))).all()
    label_numbers = find_label_numbers(connection, related)
    states_before = _read_label_states(connection, rows, label_numbers)
    update_use_counts(connection, differences)
    label_numbers |= find_label_numbers(connection, spelling_numbers)
    refresh_image_labels(connection, rows, label_numbers)
    log_changes(connection, has_photo)
    return {row for row, *_ in states_before ^ _read_label_states(connection, rows, label_numbers)}


def _read_label_states(connection: Connection, rows: Sequence[int], label_numbers: set[int]) -> set[tuple[int, ...]]:
    query = select(image_labels).where(is_in(image_labels.c.row, rows), is_in(image_labels.c.label + 0, label_numbers))
    return set(map(tuple, connection.execute(query)))


def _check_disjoint(photos_by_group: Sequence[dict[str, int]]) -> None:
    earlier_ids: dict[int, str] = {}
    for photo_by_id in photos_by_group:
        for id, photo in photo_by_id.items():
            if photo in earlier_ids:
                raise UsageError(f"One photo is in two groups, as {earlier_ids[photo]!r} and as {id!r}.")
        earlier_ids |= {photo: id for id, photo in photo_by_id.items()}


def _resolve_operations(
    connection: Connection, group: FeedbackGroup, kind: LabelKind | None, find_kind: KindFinder | None
) -> _Operations:
    """Return the operation on each label of `group`, with the label in the library's form."""
    names = {"accept": group.accept, "reject": group.reject, "remove": group.remove, "clear": group.clear}
    requests = [
        (operation, [validate_label(name)] if isinstance(name, Label) else [parse_label(name, x) for x in kinds])
        for kinds in [[kind] if kind else LABEL_KINDS]
        for operation in names
        for name in names[operation]
    ]
    index = SpellingIndex(connection, [label for _, readings in requests for label in readings])
    operations: _Operations = {}
    for operation, readings in requests:
        label = next((label for label in readings if label in index), readings[-1])
        if len(readings) > 1 and label not in index and find_kind:
            label = replace(label, kind=find_kind(label) or label.kind)
        if operation == "accept" or label not in index:  # A source's other labels can be taken off an image.
            index.terms.check_allowed(label)
        # Storing the resolved path keeps the meaning if another hierarchy gains the same leaf.
        resolved = index.resolve(label)
        if (first := operations.setdefault(resolved.key, (operation, resolved))[0]) != operation:
            conflict = f"{_PARTICIPLES[first]} and {_PARTICIPLES[operation]}"
            raise UsageError(f"The {label.kind} {resolved.name!r} cannot be both {conflict}.")
    return operations


def _list_displaced_labels(connection: Connection, operations: _Operations) -> list[Label]:
    """Return the other terms of the groups of the accepted terms. Raises `UsageError` if two of one are accepted."""
    terms, accepted_by_group = read_rules(connection).terms, defaultdict[str, list[str]](list)
    for operation, label in operations.values():
        if operation == "accept" and (term := terms.find_term(label)) and term.group:
            (accepted := accepted_by_group[fold_text(term.group)]).append(label.name)
            if len(accepted) > 1:
                raise UsageError(f"The group {term.group!r} allows one label, not {' and '.join(map(repr, accepted))}.")
    members = (term for term in (terms if accepted_by_group else ()) if term.group)
    labels = (terms.get_label(term) for term in members if fold_text(term.group or "") in accepted_by_group)
    requested = {label.levels for _, label in operations.values()}
    return [label for label in labels if label.levels not in requested]


def _insert_operations(
    connection: Connection, edit_id: int, photo_numbers: Sequence[int], operations: _Operations
) -> None:
    displaced = _list_displaced_labels(connection, operations)
    index = SpellingIndex(connection, [*displaced, *(label for _, label in operations.values())])
    steps = [*operations.values(), *(("remove", label) for label in displaced if index.find_spellings(label))]
    stated_labels = [label for operation, label in steps if operation != "clear"]
    spelling_numbers = assign_spellings(connection, stated_labels, read_vocabulary_revision(connection))
    all_photos = select(images.c.photo).where(is_in(images.c.photo, photo_numbers)).distinct()
    for operation, label in steps:
        selected_photos = all_photos
        if operation == "remove":  # Elsewhere it would replace a rejection.
            selected_photos = _filter_photos_by_label(all_photos, index.find_labels(label))
        if (state := _STATE_BY_OPERATION[operation]) is not None:
            values = literal(spelling_numbers[label], Number), literal(edit_id, Number), literal(state.value, Integer)
            _insert_events(connection, selected_photos.add_columns(*values))
        if numbers := index.find_spellings(label):
            conditions = feedback.c.photo.in_(selected_photos), is_in(feedback.c.spelling, numbers)
            _withdraw_feedback(connection, edit_id, *conditions)


def _explain_refusal(connection: Connection, edit: Any) -> str | None:
    """Return why a row of `edits` cannot be undone, as a predicate, or `None` if it can."""
    if edit.is_undone:
        return "is already undone"
    if "final_summary" in edit.details:
        return "is final, because it also deleted images"
    if edit.action not in {"rename", "merge", "update", "import"}:
        return None
    rules = read_rules(connection).active
    [position] = (index for index, rule in enumerate(rules) if rule.edit == edit.number)
    rule, later_rules = rules[position], rules[position + 1 :]
    editions = (later.edit for later in later_rules if later.term_change and later.term_change.edition is not None)
    if edit.action == "import" and (later_id := max(editions, default=None)):
        return f"cannot be undone before the later edit {later_id}, which replaced its terms"
    if later_id := _find_reuse_of_name(connection, rule, later_rules):
        return f"cannot be undone before the later edit {later_id}, which uses the old name for another label"
    return None


def _find_reuse_of_name(connection: Connection, rule: LabelRule, later_rules: Sequence[LabelRule]) -> int | None:
    """Return the last edit that gave a name which `rule` vacated to another label. Undoing would merge the two."""
    if not rule.target and not rule.term_renames:
        return None
    renamer, new_names = LabelMapping(LabelRules([replace(rule, term_change=None)])), rule.invert()

    def is_vacated(label: Label | None) -> bool:
        return label is not None and renamer.rename(label) != label and new_names.apply(label) is label

    edit_ids = [
        later.edit
        for later in later_rules
        if any(is_vacated(item.new) for item in later.term_renames)
        or (later.target and is_vacated(Label.from_levels(later.kind, later.target)))
        if not later.original or new_names.apply(source := Label.from_levels(later.kind, later.original)) is source
    ]
    query = select(spellings).where(spellings.c.vocabulary_revision >= rule.applied_at, spellings.c.use_count > 0)
    numbers = [
        row.number
        for row in connection.execute(query)
        if row.current_levels == row.levels and is_vacated(decode_label(row.kind, row.levels))
    ]
    if numbers:
        event_query = select(feedback_events.c.edit).where(is_in(feedback_events.c.spelling, numbers)).distinct()
        edit_ids += connection.scalars(event_query.where(feedback_events.c.state.is_not(None)))
    return max(edit_ids, default=None)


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
    photo_numbers, spelling_numbers = (
        connection.scalars(select(column).where(feedback_events.c.edit == edit_id).distinct()).all()
        for column in (feedback_events.c.photo, feedback_events.c.spelling)
    )
    return photo_numbers, spelling_numbers
