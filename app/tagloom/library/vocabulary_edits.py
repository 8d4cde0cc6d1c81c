"""Edits of the vocabulary: renames, merges, deletions, imports and updates. Each runs in the caller's transaction."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection

from tagloom.errors import NotFoundError, UsageError
from tagloom.labels import LABEL_KINDS, Label, LabelKind, Vocabulary, parse_label, validate_label
from tagloom.library.edits import get_next_edit_id, insert_edit, withdraw_rejections_of_merged
from tagloom.library.label_rules import LabelRule, TermChange, create_patterns, insert_rule, read_rules
from tagloom.library.queries import read_present_labels
from tagloom.library.records import Edit, EditAction
from tagloom.library.term_edits import (
    add_term_renames,
    list_edition_renames,
    match_editions,
    validate_fields,
    validate_terms,
)
from tagloom.library.terms import Term, TermFields, TermSet, fold_levels, update_term
from tagloom.library.vocabulary import SpellingIndex, get_family, reapply_rules

_MAX_LABELS_IN_DETAILS = 10


class _LabelFinder:
    """Finds a name among the terms, the labels in use, their ancestors, and `model_labels`, in this order."""

    def __init__(self, connection: Connection, model_labels: Sequence[Label]) -> None:
        self._connection = connection
        self.terms = read_rules(connection).terms
        in_use = [*SpellingIndex(connection).spellings.values(), *(term.label for term in self.terms)]
        branches = {(label.kind, label.path[:depth]) for label in in_use for depth in range(1, len(label.path))}
        self._roots = {(kind, fold_levels(path)) for kind, path in branches if len(path) == 1}
        self._groups = [in_use, in_use + [Label.from_levels(*branch) for branch in sorted(branches)], model_labels]

    def parse_name(self, name: str, kind: LabelKind | None) -> Label:
        """Without a `kind`, the name is that of an existing label: the library's first, and a concept first."""
        labels = [parse_label(name, each) for each in ([kind] if kind else LABEL_KINDS)]
        if term := self.terms.find_term(labels[0]):
            return replace(labels[0], kind=term.label.kind)
        matches = (label for group in self._groups for label in labels if _find_equivalents(label, [group]))
        return next(matches, labels[-1])

    def list_equivalents(self, name: Label) -> list[Label]:
        """Return the spellings of `name`, the preferred one first. A term or a root is only itself."""
        if term := self.terms.find_term(name):
            return [term.label]
        if (name.kind, fold_levels(name.levels)) in self._roots:
            return _find_equivalents(name, [[label for label in group if not label.path] for group in self._groups])
        preferred = SpellingIndex(self._connection, [name]).resolve(name).levels
        return sorted(
            _find_equivalents(name, self._groups), key=lambda label: (label.levels != preferred, not label.path)
        )

    def create_rule(self, name: Label) -> LabelRule:
        """Return a rule that deletes every spelling of `name`."""
        if not (equivalents := self.list_equivalents(name)):
            raise NotFoundError(f"The vocabulary has no {name.kind} named {name.full_name!r}.")
        original = equivalents[0]
        # The display name is the leaf unless that is ambiguous, so it covers flat keywords that arrive later.
        spellings = [(self.terms.resolve_label(original).name,), *(label.levels for label in equivalents)]
        return LabelRule(name.kind, create_patterns(original.levels, spellings), original.levels)


def rename_label(
    connection: Connection, old_name: str, new_name: str, kind: LabelKind | None, model_labels: Sequence[Label]
) -> Edit:
    """Rename a label and its descendants, or merge it into `new_name` if that exists."""
    finder = _LabelFinder(connection, model_labels)
    old = finder.parse_name(old_name, kind)
    rule = _create_rename_rule(connection, finder, old, new_name)
    details = {"from": parse_label(old_name).full_name, "to": parse_label(new_name).full_name}
    return _apply_rule(connection, "merge" if rule.is_merge else "rename", rule, details)


def delete_label(connection: Connection, name: str, kind: LabelKind | None, model_labels: Sequence[Label]) -> Edit:
    """Remove a label from the vocabulary. Its descendants stay."""
    finder = _LabelFinder(connection, model_labels)
    rule = add_term_renames(finder.create_rule(finder.parse_name(name, kind)), finder.terms)
    return _apply_rule(connection, "delete", rule, {"name": parse_label(name).full_name})


def update_label(
    connection: Connection,
    name: str,
    kind: LabelKind | None,
    new_name: str | None,
    fields: TermFields,
    model_labels: Sequence[Label],
) -> Edit:
    """Set `fields` of a label, which makes it a term, and rename it if there is a `new_name`."""
    finder = _LabelFinder(connection, model_labels)
    terms, old, fields = finder.terms, finder.parse_name(name, kind), validate_fields(fields)
    original = Label.from_levels(old.kind, finder.create_rule(old).original)
    rule, label = LabelRule(old.kind), original
    if new_name is not None and parse_label(new_name).levels not in {original.levels, (original.leaf,)}:
        rule = _create_rename_rule(connection, finder, old, new_name)
        label = Label.from_levels(old.kind, rule.target)
        if rule.is_merge:
            raise UsageError(f"The label {label.full_name!r} exists. Merge into it with a rename.")
    term = terms.find_term(original)
    updated = update_term(replace(term or Term(label), label=label), fields)
    updates: list[tuple[Label, TermFields]] = [(label, fields)]
    # A term takes in its name's labels of both kinds. Only an explicit `kind` may merge two that the library has.
    twin = replace(label, kind="tag" if label.kind == "concept" else "concept")
    if term is None and "kind" not in fields and SpellingIndex(connection, [twin]).find_spellings(twin):
        updates.append((twin, {}))
    validate_terms([*(other for other in terms if other is not term and other.label != updated.label), updated])
    details = {"name": original.full_name, "fields": {**({"label": new_name} if rule.target else {}), **fields}}
    return _apply_rule(connection, "update", replace(rule, term_change=TermChange(updates=updates)), details)


def import_terms(connection: Connection, terms: Sequence[Term], is_closed: bool) -> Edit:
    """Replace all terms. A term whose id is in both editions takes its images to its new name."""
    old_terms, new_terms = read_rules(connection).terms, validate_terms(terms)
    if is_closed and not terms:
        raise UsageError("A closed vocabulary needs at least one term.")
    matches = match_editions(old_terms, new_terms)
    renames = list_edition_renames(old_terms, new_terms, matches)
    details = {
        "terms": len(terms),
        "added": len(terms) - len(set(matches.values())),
        "removed": len(old_terms) - len(matches),
        "renamed": sum(old.label.levels != new.label.levels for old, new in matches.items()),
        "closed": is_closed,
    }
    rule = LabelRule("tag", term_renames=renames, term_change=TermChange(terms, is_closed=is_closed))
    return _apply_rule(connection, "import", rule, details)


def set_closed(connection: Connection, is_closed: bool) -> Edit:
    """Close or open the vocabulary, and keep its terms."""
    if is_closed and not read_rules(connection).terms:
        raise UsageError("A closed vocabulary needs at least one term.")
    rule = LabelRule("tag", term_change=TermChange(is_closed=is_closed))
    return _apply_rule(connection, "close" if is_closed else "open", rule, {})


def list_other_labels(connection: Connection, terms: TermSet) -> list[Label]:
    """Return the labels that images have and that are not among `terms`."""
    return [label for label in read_present_labels(connection) if terms.find_term(label) is None]


def _create_rename_rule(connection: Connection, finder: _LabelFinder, old: Label, new_name: str) -> LabelRule:
    rule, new = finder.create_rule(old), parse_label(new_name, old.kind)
    own_paths = {fold_levels(label.levels) for label in finder.list_equivalents(old)}
    existing = [label for label in finder.list_equivalents(new) if fold_levels(label.levels) not in own_paths]
    if existing:
        target = existing[0].levels if finder.terms.find_term(new) or not new.path else new.path
    elif new.path or old.path:
        target = new.levels
    else:
        target = (*rule.original[:-1], new.leaf)
    if target == rule.original:
        raise UsageError(f"The {old.kind} {old.full_name!r} already has the name {new.full_name!r}.")
    validate_label(Label.from_levels(new.kind, target))
    if existing:
        withdraw_rejections_of_merged(connection, old, new)
    return add_term_renames(replace(rule, target=target, is_merge=bool(existing)), finder.terms)


def _apply_rule(connection: Connection, action: EditAction, rule: LabelRule, details: dict[str, Any]) -> Edit:
    edit_id = get_next_edit_id(connection)
    insert_rule(connection, edit_id, rule)
    image_count = reapply_rules(connection)
    if action in {"import", "close"} and (terms := read_rules(connection).terms):
        names = [label.name for label in list_other_labels(connection, terms)]
        details = details | {"other_labels": len(names), "other_label_examples": names[:_MAX_LABELS_IN_DETAILS]}
    return insert_edit(connection, edit_id, action, rule.kind, image_count, details)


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
