"""The terms of a controlled vocabulary, and the lookup of any spelling among them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypedDict

from tagloom.errors import UsageError
from tagloom.labels import LABEL_KINDS, LEVEL_SEPARATOR, Label, LabelKey, LabelKind, fold_text

type Levels = tuple[str, ...]
type PathKey = tuple[LabelKind, Levels]
"""A kind and folded levels."""

_MAX_NAMES_IN_ERROR = 5


def fold_levels(levels: Sequence[str]) -> Levels:
    return tuple(map(fold_text, levels))


def get_path_key(label: Label) -> PathKey:
    return label.kind, fold_levels(label.levels)


@dataclass(frozen=True, slots=True)
class Term:
    """A label that the user has defined, whether or not any image has it."""

    label: Label
    """Named by its leaf."""
    id: str | None = None
    synonyms: tuple[str, ...] = ()
    description: str | None = None
    group: str | None = None
    """At most one term of a group applies to an image."""
    threshold: float | None = None
    """Replaces the threshold that training chooses."""
    other_parents: tuple[Levels, ...] = ()
    """The paths of its parents besides the one in `label`."""

    @property
    def parents(self) -> tuple[Levels, ...]:
        return (self.label.path[:-1], *self.other_parents) if self.label.path else self.other_parents


class TermFields(TypedDict, total=False):
    """The fields of a term that an update may set. `None` clears one."""

    kind: LabelKind
    id: str | None
    synonyms: Sequence[str]
    description: str | None
    group: str | None
    threshold: float | None


class TermSet:
    """Immutable. Of several `terms` with one path the first is kept, and gains the synonyms of the others."""

    def __init__(self, terms: Iterable[Term] = (), *, is_closed: bool = False) -> None:
        self.is_closed = is_closed
        """Whether labels that are not terms are neither predicted nor accepted from users."""
        self._by_path: dict[PathKey, Term] = {}
        for term in terms:
            if (first := self._by_path.setdefault(key := get_path_key(term.label), term)) is not term:
                self._by_path[key] = replace(first, synonyms=tuple(dict.fromkeys(first.synonyms + term.synonyms)))
        self._by_name: dict[str, list[Term]] = defaultdict(list)
        for (_, levels), term in self._by_path.items():
            for name in {levels[-1], *map(fold_text, term.synonyms)}:
                self._by_name[name].append(term)
        leaf_counts = Counter((kind, levels[-1]) for kind, levels in self._by_path)
        self.ambiguous_leaves: frozenset[LabelKey] = frozenset(key for key, count in leaf_counts.items() if count > 1)
        """The names of several terms, each of which is therefore named by its full path."""

    def __iter__(self) -> Iterator[Term]:
        return iter(self._by_path.values())

    def __len__(self) -> int:
        return len(self._by_path)

    def get_term(self, kind: LabelKind, levels: Sequence[str]) -> Term | None:
        """Return the term with exactly this path, of `kind` if there is one and else of the other kind."""
        folded = fold_levels(levels)
        return next(filter(None, (self._by_path.get((each, folded)) for each in (kind, *LABEL_KINDS))), None)

    def list_candidates(self, label: Label) -> list[Term]:
        """Return the terms that `label` may mean, by their name or a synonym. Those of its kind hide the others."""
        if not self._by_path:
            return []
        levels = fold_levels(label.path or label.name.split(LEVEL_SEPARATOR))
        if term := self._by_path.get((label.kind, levels)):
            return [term]
        candidates = [
            term
            for term in self._by_name.get(levels[-1], ())
            if len(levels) == 1 or not term.parents or any(levels[-2] in fold_levels(path) for path in term.parents)
        ]
        candidates = [term for term in candidates if term.label.kind == label.kind] or candidates
        return [term for term in candidates if fold_levels(term.label.levels) == levels] or candidates

    def find_term(self, label: Label) -> Term | None:
        """Return the one term that `label` means, if there is exactly one."""
        candidates = self.list_candidates(label)
        return candidates[0] if len(candidates) == 1 else None

    def check_allowed(self, label: Label) -> None:
        """Raise `UsageError` if `label` names several terms, or none while the vocabulary is closed."""
        candidates = self.list_candidates(label)
        if len(candidates) > 1:
            names = " or ".join(repr(term.label.full_name) for term in candidates[:_MAX_NAMES_IN_ERROR])
            raise UsageError(f"The label {label.full_name!r} is ambiguous. Give its path: {names}.")
        if not candidates and self.is_closed:
            raise UsageError(f"The vocabulary is closed, and has no term or synonym {label.full_name!r}.")

    def get_label(self, term: Term) -> Label:
        """Return the label of `term` under the name that answers show."""
        label = term.label
        is_ambiguous = label.path and self.ambiguous_leaves and label.key in self.ambiguous_leaves
        return replace(label, name=label.full_name) if is_ambiguous else label

    def resolve_label(self, label: Label) -> Label:
        """Return the label of the term that `label` means, or `label` itself."""
        return label if (term := self.find_term(label)) is None else self.get_label(term)

    def list_ancestors(self, label: Label) -> list[Levels]:
        """Return the paths of all ancestors of `label`, through every parent of each."""
        ancestors: dict[Levels, None] = {}
        pending = [label.levels]
        while pending:
            levels = pending.pop()
            term = self.get_term(label.kind, levels) if self._by_path else None
            for parent in (levels[:-1], *(term.other_parents if term else ())):
                if parent and parent not in ancestors:
                    ancestors[parent] = None
                    pending.append(parent)
        return list(ancestors)

    def list_search_names(self, label: Label) -> list[str]:
        """Return the full names and the synonyms under which a filter finds `label`."""
        names = [label.full_name]
        for levels in (label.levels, *self.list_ancestors(label)) if self._by_path else ():
            if term := self.get_term(label.kind, levels):
                names += [*term.synonyms, *(LEVEL_SEPARATOR.join([*path, levels[-1]]) for path in term.other_parents)]
        return names


def update_term(term: Term, fields: TermFields) -> Term:
    """Return `term` with the given `fields`."""
    return Term(
        replace(term.label, kind=fields.get("kind", term.label.kind)),
        fields.get("id", term.id),
        tuple(fields.get("synonyms", term.synonyms)),
        fields.get("description", term.description),
        fields.get("group", term.group),
        fields.get("threshold", term.threshold),
        term.other_parents,
    )
