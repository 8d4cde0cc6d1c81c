"""Edits of the vocabulary, kept as rules because sources keep the old names.

A rule renames, merges or deletes labels, or changes the terms. The vocabulary revision increases whenever a rule is
applied or undone. A name is interpreted at the revision at which it was written: later rules apply to it, and earlier
ones do not. Names from sources and from the starter have revision 0, so every rule applies to them. The names of terms
follow later rules in the same way, so undoing a rule needs no change to any stored term.
"""

import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from sqlalchemy import Connection, select, update

from tagloom.atomic_io import compute_checksum
from tagloom.labels import Label, LabelKind, fold_text
from tagloom.library.database import insert_rows
from tagloom.library.schema import label_rules, state
from tagloom.library.terms import Levels, PathKey, Term, TermFields, TermSet, fold_levels, get_path_key, update_term

_END = ""
"""The last level of a pattern that matches a label but not its descendants. No label has a blank level."""
_CACHED_RULE_LIST_COUNT = 2
_RULE_HEADERS = select(
    *(column for column in label_rules.c if column.name not in {"term_renames", "term_change"})
).order_by(label_rules.c.applied_at)

_rule_lists: dict[str, LabelRules] = {}
_rule_lists_lock = threading.Lock()


@dataclass(frozen=True, slots=True)
class TermRename:
    """A term's new label, or `None` if it was deleted, with the spellings that meant the term until then."""

    old: Label | None
    """`None` if it was merged into an existing term, whose name undoing the merge does not change."""
    new: Label | None
    spellings: Sequence[PathKey]


@dataclass(frozen=True, slots=True)
class TermChange:
    """What one edit does to the terms."""

    edition: Sequence[Term] | None = None
    """If given, it replaces all earlier terms."""
    updates: Sequence[tuple[Label, TermFields]] = ()
    """Each label becomes a term if it is none, and takes the fields."""
    is_closed: bool | None = None


@dataclass(frozen=True)
class LabelRule:
    """Replaces the folded level sequences in `patterns` with `target`. An empty `target` deletes the label."""

    kind: LabelKind
    patterns: frozenset[Levels] = frozenset()
    original: Levels = ()
    """The label's levels before the rule, which undoing a rename restores."""
    target: Levels = ()
    is_merge: bool = False
    term_renames: Sequence[TermRename] = ()
    """They take effect together, so two terms can swap their names, and they take precedence over `patterns`."""
    term_change: TermChange | None = field(default=None, repr=False)
    edit: int = 0
    applied_at: int = 0
    undone_at: int | None = None

    @cached_property
    def new_term_labels(self) -> Mapping[PathKey, Label | None]:
        return {spelling: rename.new for rename in self.term_renames for spelling in rename.spellings}

    def apply(self, label: Label) -> Label | None:
        """Return the new label, or `None` if deleted. A rename also applies to descendants; a deletion does not."""
        kind, folded = key = get_path_key(label)
        if key in self.new_term_labels:
            return self.new_term_labels[key]
        if kind != self.kind:
            return label
        if folded in self.patterns or (*folded, _END) in self.patterns:
            return Label.from_levels(kind, self.target) if self.target else None
        for length in range(len(folded) - 1, 0, -1) if self.target else ():
            if folded[:length] in self.patterns:
                return Label.from_levels(kind, self.target + label.levels[length:])
        return label

    def invert(self) -> LabelRule:
        """Return the rule that maps the new names back to the original ones."""
        patterns = create_patterns(self.target, [self.target[-1:]]) if self.target else frozenset()
        renames = [TermRename(x.new, x.old, [get_path_key(x.new)]) for x in self.term_renames if x.new and x.old]
        return LabelRule(self.kind, patterns, self.target, self.original, term_renames=renames)


def create_patterns(original: Levels, spellings: Sequence[Levels]) -> frozenset[Levels]:
    """Return the patterns for a label and its other `spellings`.

    The flat spelling `Apple` of `Fruit|Apple` must not match `Apple|iPhone`, which is another branch.
    """
    return frozenset(
        (*fold_levels(levels), _END) if len(levels) == 1 < len(original) else fold_levels(levels)
        for levels in (original, *spellings)
    )


class LabelRules:
    """All rules of a library in the order in which they were applied, and the terms that result. Immutable."""

    def __init__(self, rules: Sequence[LabelRule] = (), checksum: str = "") -> None:
        self.rules, self.checksum = rules, checksum
        self.active = [rule for rule in rules if rule.undone_at is None]
        terms: dict[PathKey, Term] = {}
        is_closed = False
        for rule in self.active:
            if change := rule.term_change:
                terms = _apply_term_change(terms, change, LabelMapping(self, rule.applied_at))
                is_closed = is_closed if change.is_closed is None else change.is_closed
        self.terms = TermSet(terms.values(), is_closed=is_closed and bool(terms))


class LabelMapping:
    """Maps the labels of one vocabulary revision, such as those of a trained model, to their current names.

    Args:
        rules: All rules of the library.
        revision: The vocabulary revision at which the labels were named.
    """

    def __init__(self, rules: LabelRules | None = None, revision: int = 0) -> None:
        self.rules = rules = rules or LabelRules()
        self._starter_mapping = LabelMapping(rules) if revision else self
        # A name written while a rename was in force returns to the original name when the rename is undone.
        steps = [
            rule.invert()
            for rule in reversed(rules.rules)
            if not rule.is_merge and rule.applied_at <= revision < (rule.undone_at or 0)
        ] + [rule for rule in rules.active if rule.applied_at > revision]
        self._steps = [rule for rule in steps if rule.patterns or rule.term_renames]
        self._roots = {pattern[0] for rule in self._steps for pattern in rule.patterns}
        self._roots |= {levels[0] for rule in self._steps for _, levels in rule.new_term_labels}

    @property
    def terms(self) -> TermSet:
        """The current terms."""
        return self.rules.terms

    def __bool__(self) -> bool:
        """Whether any label can change."""
        return bool(self._steps or self._starter_mapping._steps or self.terms)

    def apply(self, label: Label, *, from_starter: bool = False) -> Label | None:
        """Return the current form of `label`, or `None` if it was deleted. Merged labels have equal keys.

        A synonym or another spelling of a term becomes the term's label, which may be of the other kind.

        Args:
            label: A label of the mapping's revision.
            from_starter: Whether the name comes from the starter, which training does not rename.
        """
        renamed = self.rename(label, from_starter=from_starter)
        return renamed and self.terms.resolve_label(renamed)

    def is_merged(self, label: Label) -> bool:
        """Return whether a user has merged `label`, which has revision 0, into another."""
        return any(rule.is_merge and rule.apply(label) is not label for rule in self.rules.active)

    def rename(self, label: Label, *, from_starter: bool = False) -> Label | None:
        """Like `apply`, without the lookup among the terms."""
        if from_starter:
            return self._starter_mapping.rename(label)
        if not self._roots or fold_text(label.levels[0]) not in self._roots:
            return label
        mapped = label
        for rule in self._steps:
            if (result := rule.apply(mapped)) is None:
                return None
            mapped = result
        if (mapped.kind, mapped.levels) == (label.kind, label.levels):
            return label
        has_ambiguous_leaf = label.name != label.leaf and mapped.leaf == label.leaf
        return replace(mapped, name=mapped.full_name) if has_ambiguous_leaf else mapped


def rename_terms(terms: Sequence[Term] | TermSet, mapping: LabelMapping) -> list[Term]:
    """Return `terms` under their current names. A term that was merged into another follows it in the list."""
    kept, renamed = list[Term](), list[Term]()
    for term in terms:
        if (label := mapping.rename(term.label)) is None:
            continue
        parents = (mapping.rename(Label.from_levels(label.kind, path)) for path in term.other_parents)
        paths = tuple(parent.levels for parent in parents if parent)
        if label is not term.label or paths != term.other_parents:
            (kept if label.leaf == term.label.leaf else renamed).append(replace(term, label=label, other_parents=paths))
        else:
            kept.append(term)
    return kept + renamed


def read_rules(connection: Connection) -> LabelRules:
    """Return the library's rules. Equal rules give the same object, so the terms are not parsed again."""
    headers = connection.execute(_RULE_HEADERS).all()
    checksum = compute_checksum(repr([*map(tuple, headers)]).encode())
    if (rules := _rule_lists.get(checksum)) is None:
        with _rule_lists_lock:
            if (rules := _rule_lists.get(checksum)) is None:
                rules = _rule_lists[checksum] = LabelRules(_decode_rules(connection, headers), checksum)
                if len(_rule_lists) > _CACHED_RULE_LIST_COUNT:
                    del _rule_lists[next(iter(_rule_lists))]
    return rules


def insert_rule(connection: Connection, edit_id: int, rule: LabelRule) -> None:
    row: dict[str, Any] = {name: getattr(rule, name) for name in ("kind", "original", "target", "is_merge")}
    row |= {"edit": edit_id, "patterns": sorted(rule.patterns), "applied_at": _increment_revision(connection)}
    if rule.term_renames or rule.term_change:
        renames, change = _encode_renames(rule.term_renames), _encode_change(rule.term_change or TermChange())
        checksum = compute_checksum((renames + change).encode())
        row |= {"term_checksum": checksum, "term_renames": renames, "term_change": change}
    insert_rows(connection, label_rules, [row])


def revoke_rule(connection: Connection, edit_id: int) -> None:
    connection.execute(update(label_rules).filter_by(edit=edit_id).values(undone_at=_increment_revision(connection)))


def _increment_revision(connection: Connection) -> int:
    statement = update(state).values(vocabulary_revision=state.c.vocabulary_revision + 1)
    revision: int = connection.execute(statement.returning(state.c.vocabulary_revision)).scalar_one()
    return revision


def _apply_term_change(terms: dict[PathKey, Term], change: TermChange, mapping: LabelMapping) -> dict[PathKey, Term]:
    if change.edition is not None:
        terms = {get_path_key(term.label): term for term in TermSet(rename_terms(change.edition, mapping))}
    for named_label, fields in change.updates:
        if label := mapping.rename(named_label):
            term = update_term(terms.get(key := get_path_key(label), Term(label)), fields)
            if term.label.kind != label.kind:
                terms.pop(key, None)
            terms[get_path_key(term.label)] = term
    return terms


def _decode_rules(connection: Connection, headers: Sequence[Any]) -> list[LabelRule]:
    """Read the term changes only of the active rules, and none that a later edition has replaced."""
    rules, is_replaced = [], False
    for row in reversed(headers):
        renames, change = [], None
        if row.term_checksum:
            query = select(label_rules.c.term_renames).filter_by(edit=row.edit)
            renames = _decode_renames(connection.execute(query).scalar_one())
            if row.undone_at is None and not is_replaced:
                change_query = query.with_only_columns(label_rules.c.term_change)
                change = _decode_change(connection.execute(change_query).scalar_one())
                is_replaced = change.edition is not None
        names = frozenset(map(tuple, row.patterns)), tuple(row.original), tuple(row.target)
        rules.append(
            LabelRule(row.kind, *names, row.is_merge, renames, change, row.edit, row.applied_at, row.undone_at)
        )
    return rules[::-1]


def _encode_label(label: Label | None) -> list[str] | None:
    return None if label is None else [label.kind, *label.levels]


def _decode_label(values: list[Any]) -> Label:
    return Label(values[0], values[-1], tuple(values[1:]) if len(values) > 2 else ())


def _encode_renames(renames: Sequence[TermRename]) -> str:
    return json.dumps([[_encode_label(item.old), _encode_label(item.new), item.spellings] for item in renames])


def _decode_renames(text: str) -> list[TermRename]:
    return [
        TermRename(
            old and _decode_label(old), new and _decode_label(new), [(kind, tuple(path)) for kind, path in spellings]
        )
        for old, new, spellings in json.loads(text)
    ]


def _encode_change(change: TermChange) -> str:
    edition = None
    if change.edition is not None:
        edition = [
            [_encode_label(x.label), x.id, x.synonyms, x.description, x.group, x.threshold, x.other_parents]
            for x in change.edition
        ]
    updates = [[_encode_label(label), fields] for label, fields in change.updates]
    return json.dumps({"edition": edition, "updates": updates, "closed": change.is_closed})


def _decode_change(text: str) -> TermChange:
    stored, edition = json.loads(text), None
    if stored["edition"] is not None:
        edition = [
            Term(_decode_label(label), id, tuple(synonyms), description, group, threshold, tuple(map(tuple, parents)))
            for label, id, synonyms, description, group, threshold, parents in stored["edition"]
        ]
    updates = [(_decode_label(label), fields) for label, fields in stored["updates"]]
    return TermChange(edition, updates, stored["closed"])
