"""Renames, merges and deletions of labels, kept as rules because sources keep the old names.

The vocabulary revision increases whenever a rule is applied or undone. A name is interpreted at the revision at which
it was written: later rules apply to it, and earlier ones do not. Names from sources and from the starter have
revision 0, so every rule applies to them.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from sqlalchemy import Connection, select, update

from tagloom.labels import Label, LabelKind, fold_text
from tagloom.library.database import insert_rows
from tagloom.library.schema import label_rules, state

type Levels = tuple[str, ...]


def fold_levels(levels: Sequence[str]) -> Levels:
    return tuple(map(fold_text, levels))


@dataclass(frozen=True, slots=True)
class LabelRule:
    """Replaces the folded level sequences in `patterns` with `target`. An empty `target` deletes the label."""

    kind: LabelKind
    patterns: frozenset[Levels]
    original: Levels
    """The label's levels before the rule, which undoing a rename restores."""
    target: Levels
    is_merge: bool = False
    applied_at: int = 0
    undone_at: int | None = None

    def apply(self, levels: Levels) -> Levels:
        """Return the new levels, or `()` if deleted. A rename also applies to descendants; a deletion does not."""
        folded = fold_levels(levels)
        if not self.target:
            return () if folded in self.patterns else levels
        for length in range(len(levels), 0, -1):
            if folded[:length] in self.patterns:
                return self.target + levels[length:]
        return levels

    def invert(self) -> LabelRule:
        """Return the rule that maps the new name back to the original one."""
        patterns = frozenset({fold_levels(self.target), fold_levels(self.target[-1:])})
        return LabelRule(self.kind, patterns, self.target, self.original)


class LabelMapping:
    """Maps the labels of one vocabulary revision, such as those of a trained model, to their current names.

    Args:
        rules: All rules of the library, in the order in which they were applied.
        revision: The vocabulary revision at which the labels were named.
    """

    def __init__(self, rules: Sequence[LabelRule] = (), revision: int = 0) -> None:
        self._starter_mapping = LabelMapping(rules) if revision else self
        # A name written while a rename was in force returns to the original name when the rename is undone.
        self._rules = [
            rule.invert()
            for rule in reversed(rules)
            if rule.target and not rule.is_merge and rule.applied_at <= revision < (rule.undone_at or 0)
        ] + [rule for rule in rules if rule.undone_at is None and rule.applied_at > revision]
        self._roots = {pattern[0] for rule in self._rules for pattern in rule.patterns}

    def __bool__(self) -> bool:
        """Whether any label can change."""
        return bool(self._rules or self._starter_mapping._rules)

    def apply(self, label: Label, *, from_starter: bool = False) -> Label | None:
        """Return the current form of `label`, or `None` if it was deleted. Merged labels have equal keys.

        Args:
            label: A label of the mapping's revision.
            from_starter: Whether the name comes from the starter, which training does not rename.
        """
        if from_starter:
            return self._starter_mapping.apply(label)
        levels = label.levels
        if not self._roots or fold_text(levels[0]) not in self._roots:
            return label
        for rule in self._rules:
            if rule.kind == label.kind and not (levels := rule.apply(levels)):
                return None
        if levels == label.levels:
            return label
        mapped = Label.from_levels(label.kind, levels)
        has_ambiguous_leaf = label.name != label.leaf and mapped.leaf == label.leaf
        return replace(mapped, name=mapped.full_name) if has_ambiguous_leaf else mapped


def read_rules(connection: Connection) -> list[LabelRule]:
    return [
        LabelRule(
            row.kind,
            frozenset(map(tuple, row.patterns)),
            tuple(row.original),
            tuple(row.target),
            row.is_merge,
            row.applied_at,
            row.undone_at,
        )
        for row in connection.execute(select(label_rules).order_by(label_rules.c.applied_at))
    ]


def insert_rule(connection: Connection, edit_id: int, rule: LabelRule) -> None:
    columns = {"edit": edit_id, "patterns": sorted(rule.patterns), "applied_at": _increment_revision(connection)}
    insert_rows(connection, label_rules, [asdict(rule) | columns])


def revoke_rule(connection: Connection, edit_id: int) -> None:
    connection.execute(update(label_rules).filter_by(edit=edit_id).values(undone_at=_increment_revision(connection)))


def _increment_revision(connection: Connection) -> int:
    statement = update(state).values(vocabulary_revision=state.c.vocabulary_revision + 1)
    revision: int = connection.execute(statement.returning(state.c.vocabulary_revision)).scalar_one()
    return revision
