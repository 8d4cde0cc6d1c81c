"""What a vocabulary file says about each term, and the hierarchy that follows from it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

from tagloom.errors import SourceError, UsageError
from tagloom.labels import LEVEL_SEPARATOR, LabelKind, fold_text, normalize_text, validate_label_name
from tagloom.library.term_edits import validate_fields
from tagloom.library.terms import Levels, TermFields, fold_levels
from tagloom.limits import MAX_TERM_DEPTH, MAX_TERM_PARENTS

_MAX_NAMES_IN_ERROR = 6


@dataclass(eq=False)
class Entry:
    """One term as its file states it."""

    location: str
    levels: Levels
    """Its path, or only its name if `broader` gives its parent."""
    fields: TermFields = field(default_factory=TermFields)
    """The fields that the file states, even as empty. The others keep their values from the previous edition."""
    broader: Sequence[str | Entry] = ()
    """Its parents, each as an entry or by its id, path or name."""
    is_term: bool = True
    """False for a branch that only organizes terms."""
    other_parents: tuple[Levels, ...] = ()


@dataclass
class VocabularyFile:
    """The entries of a file, and what was left out of it."""

    entries: list[Entry] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    locate: Callable[[Entry], str] = lambda entry: entry.location
    """Returns the position of an entry in the file. It may be slow."""

    def describe(self, entry: Entry) -> str:
        return f"{LEVEL_SEPARATOR.join(entry.levels)!r} ({self.locate(entry)})"


def parse_kind(text: str) -> LabelKind:
    """Return the kind that `text` names, or raise `SourceError`."""
    kinds: dict[str, LabelKind] = {"tag": "tag", "concept": "concept"}
    if (kind := kinds.get(fold_text(text).removesuffix("s"))) is None:
        raise SourceError(f"the kind {text[:80]!r} is unknown. Write tag or concept")
    return kind


def parse_threshold(text: str) -> float:
    """Return the number in `0.8`, `0,8` or `80%`, or raise `SourceError`."""
    try:
        return float(text.removesuffix("%").replace(",", ".")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise SourceError(f"the threshold {text[:80]!r} is not a number") from None


def resolve_entries(file: VocabularyFile) -> None:
    """Validate each entry and give it its full path. Raises `SourceError` for an unknown parent or a cycle."""
    for entry in file.entries:
        try:
            entry.levels, entry.fields = tuple(map(validate_label_name, entry.levels)), validate_fields(entry.fields)
        except UsageError as error:
            raise SourceError(f"{file.locate(entry)}: {str(error).removesuffix('.')}") from error
    parents = _find_parents(file)
    by_path = {fold_levels(entry.levels): entry for entry in file.entries}
    graph = {entry: [*parents[entry], *_find_entry_above(entry, by_path)] for entry in file.entries}
    try:
        order = list(TopologicalSorter(graph).static_order())
    except CycleError as error:
        cycle = " is above ".join(map(file.describe, error.args[1][:_MAX_NAMES_IN_ERROR]))
        raise SourceError(f"the hierarchy has a cycle: {cycle}") from None
    for entry in order:
        paths = [parent.levels for parent in parents.get(entry, ())]
        if paths and len(entry.levels) == 1:
            entry.levels = (*paths[0], *entry.levels)
        entry.other_parents = tuple(path for path in paths if fold_levels(path) != fold_levels(entry.levels[:-1]))
        if len(entry.levels) > MAX_TERM_DEPTH or len(paths) > MAX_TERM_PARENTS:
            limits = f"{MAX_TERM_DEPTH} levels and {MAX_TERM_PARENTS} parents"
            raise SourceError(f"{file.locate(entry)}: {entry.levels[-1]!r} exceeds the limits of {limits}")


def _find_entry_above(entry: Entry, by_path: dict[Levels, Entry]) -> list[Entry]:
    """Return the nearest entry on the path of `entry`, if there is one."""
    levels = fold_levels(entry.levels[:MAX_TERM_DEPTH])
    return [by_path[levels[:depth]] for depth in range(len(levels) - 1, 0, -1) if levels[:depth] in by_path][:1]


def _find_parents(file: VocabularyFile) -> dict[Entry, list[Entry]]:
    by_id = {id: entry for entry in file.entries if (id := entry.fields.get("id"))}
    by_path: dict[Levels, list[Entry]] = {}
    by_name: dict[Levels, list[Entry]] = defaultdict(list)
    for entry in file.entries if any(entry.broader for entry in file.entries) else ():
        levels = fold_levels(entry.levels[:MAX_TERM_DEPTH])
        by_name[levels[-1:]].append(entry)
        for depth in range(1, len(levels)):
            by_path.setdefault(levels[:depth], [Entry(entry.location, entry.levels[:depth], is_term=False)])
        if len(levels) > 1 or not entry.broader:
            by_path[levels] = [entry]

    def find_parent(entry: Entry, name: str) -> Entry:
        levels = fold_levels(name.split(LEVEL_SEPARATOR))
        found = [parent] if (parent := by_id.get(normalize_text(name))) else by_path.get(levels) or by_name[levels]
        if len(found) != 1:
            problem = "names several terms. Give its id" if found else "is not the id, path or name of a term"
            raise SourceError(f"{file.locate(entry)}: the parent {name[:80]!r} {problem}")
        return found[0]

    return {
        entry: list(dict.fromkeys(x if isinstance(x, Entry) else find_parent(entry, x) for x in entry.broader))
        for entry in file.entries
    }
