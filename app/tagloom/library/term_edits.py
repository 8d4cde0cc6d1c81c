"""The rules that change terms: importing an edition and updating one label, with the checks that both must pass."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from tagloom.errors import TooLargeError, UsageError
from tagloom.labels import (
    LABEL_KINDS,
    LEVEL_SEPARATOR,
    Label,
    escape_unstorable,
    fold_text,
    normalize_text,
    validate_label_names,
)
from tagloom.library.label_rules import LabelMapping, LabelRule, LabelRules, TermRename, rename_terms
from tagloom.library.terms import PathKey, Term, TermFields, TermSet, fold_levels, get_path_key
from tagloom.limits import (
    MAX_DESCRIPTION_LENGTH,
    MAX_GROUPS,
    MAX_ID_LENGTH,
    MAX_LABEL_LENGTH,
    MAX_TERM_SYNONYMS,
    MAX_TERMS,
)

type TermDescriber = Callable[[Term], str]
"""Names a term in an error message."""

_MAX_FIELD_LENGTHS = {"id": MAX_ID_LENGTH, "description": MAX_DESCRIPTION_LENGTH, "group": MAX_LABEL_LENGTH}


def describe_term(term: Term) -> str:
    return repr(term.label.full_name)


def validate_fields(fields: TermFields) -> TermFields:
    """Return `fields` normalized, with a blank text as `None`. Raises `UsageError` naming an invalid one."""
    result = fields.copy()
    for name in ("id", "description", "group"):
        if name in fields:
            text = normalize_text(escape_unstorable(str(fields[name] or "")))
            if len(text) > (limit := _MAX_FIELD_LENGTHS[name]):
                raise UsageError(f"The {name} has {len(text):,} characters; the limit is {limit:,}.")
            result[name] = text or None
    if "synonyms" in fields:
        result["synonyms"] = validate_label_names(fields["synonyms"], MAX_TERM_SYNONYMS)
        if path := next((name for name in result["synonyms"] if LEVEL_SEPARATOR in name), None):
            raise UsageError(f"The synonym {path!r} has a bar; a synonym is one name, without levels.")
    if (threshold := fields.get("threshold")) is not None and not 0 <= threshold <= 1:
        raise UsageError(f"The threshold must be between 0 and 1, got {threshold:g}.")
    return result


def validate_terms(terms: Sequence[Term], describe: TermDescriber = describe_term) -> TermSet:
    """Return `terms` as a set, or raise `UsageError` naming two of them that conflict."""
    if len(terms) > MAX_TERMS:
        raise TooLargeError(f"The vocabulary has {len(terms):,} terms; the limit is {MAX_TERMS:,}.")
    if (group_count := len({fold_text(term.group) for term in terms if term.group})) > MAX_GROUPS:
        raise TooLargeError(f"The vocabulary has {group_count:,} groups; the limit is {MAX_GROUPS:,}.")
    by_path: dict[PathKey, Term] = {}
    by_id: dict[str, Term] = {}
    by_name = {fold_text(term.label.leaf): term for term in terms}
    for term in terms:
        if term.id is not None and (other := by_id.setdefault(term.id, term)) is not term:
            raise UsageError(f"The id {term.id!r} is repeated: {describe(other)} and {describe(term)} both have it.")
        if (other := by_path.setdefault(get_path_key(term.label), term)) is not term:
            raise UsageError(f"A label is repeated: {describe(other)} and {describe(term)}.")
        for synonym in term.synonyms:
            other = by_name.setdefault(folded := fold_text(synonym), term)
            is_other_term = fold_levels(other.label.levels) != fold_levels(term.label.levels)
            if is_other_term and folded != fold_text(term.label.leaf):
                raise UsageError(f"The synonym {synonym!r} names two terms: {describe(other)} and {describe(term)}.")
    term_set = TermSet(terms)
    for term in terms:
        for path in term_set.list_ancestors(term.label) if term.group else ():
            ancestor = term_set.get_term(term.label.kind, path)
            if ancestor and fold_text(ancestor.group or "") == fold_text(term.group or ""):
                raise UsageError(
                    f"The labels of the group {term.group!r} exclude each other, but {describe(ancestor)} is an "
                    f"ancestor of {describe(term)}."
                )
    return term_set


def match_editions(old_terms: TermSet, new_terms: TermSet) -> dict[Term, Term]:
    """Return old term -> the new term that continues it: the one with its id, its path, or its unambiguous name."""
    by_id = {term.id: term for term in new_terms if term.id is not None}
    matches = {}
    for old in old_terms:
        label = old.label
        new = by_id.get(old.id or "") or new_terms.find_term(label)
        if new is None and label.key not in old_terms.ambiguous_leaves:
            new = new_terms.find_term(Label(label.kind, label.leaf))
        if new is not None:
            matches[old] = new
    return matches


def list_edition_renames(old_terms: TermSet, new_terms: TermSet, matches: Mapping[Term, Term]) -> list[TermRename]:
    """Return the renames that carry the labels of one edition to the next. `matches` is from `match_editions`."""
    moves = {old: new.label for old, new in matches.items() if old.label.levels != new.label.levels}
    unmoved = {new.label for old, new in matches.items() if old not in moves}
    # A synonym that the new edition drops, or gives to another term, is meant to stop naming the term.
    return [
        TermRename(None if label in unmoved else old.label, label, spellings)
        for old, label in moves.items()
        if (spellings := _list_lost_spellings(old, label, old_terms, new_terms, synonyms=()))
    ]


def add_term_renames(rule: LabelRule, terms: TermSet) -> LabelRule:
    """Return `rule` extended to the synonyms and the other kind of each term that it renames, merges or deletes."""
    mapping = LabelMapping(LabelRules([replace(rule, applied_at=1)]))
    moves = {term: label for term in terms if (label := mapping.rename(term.label)) is not term.label}
    new_terms = TermSet(rename_terms(terms, mapping) if moves else ())
    renames = [
        TermRename(term.label, label, spellings)
        for term, label in moves.items()
        if (spellings := _list_lost_spellings(term, label, terms, new_terms, term.synonyms))
    ]
    return replace(rule, term_renames=renames)


def _list_lost_spellings(
    term: Term, new_label: Label | None, old_terms: TermSet, new_terms: TermSet, synonyms: Iterable[str]
) -> list[PathKey]:
    """Return the spellings that meant `term` among `old_terms`, and would not mean `new_label` among `new_terms`."""
    label = term.label
    paths = {label.levels, (label.leaf,), *((*parent, label.leaf) for parent in term.other_parents)}
    spellings = (Label.from_levels(kind, path) for path in {*paths, *zip(synonyms)} for kind in LABEL_KINDS)
    return sorted(
        get_path_key(spelling)
        for spelling in spellings
        if old_terms.find_term(spelling) is term
        and ((found := new_terms.find_term(spelling)) is None or found.label != new_label)
    )
