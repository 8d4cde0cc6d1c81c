"""Labels: normalization, validation, parsing, and equivalence of spellings."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from tagloom.errors import UsageError
from tagloom.limits import MAX_LABEL_LENGTH, MAX_LABELS_PER_REQUEST

type LabelKind = Literal["tag", "concept"]
type LabelKey = tuple[LabelKind, str]

LABEL_KINDS: tuple[LabelKind, ...] = ("concept", "tag")
LEVEL_SEPARATOR = "|"

_UNSTORABLE_CHARACTERS = re.compile("[\0\ud800-\udfff]")


def normalize_text(text: str) -> str:
    """Apply NFC and collapse white space, preserving case."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def fold_text(text: str) -> str:
    """Return the form in which `Beach`, `beach ` and decomposed accents compare equal."""
    return normalize_text(unicodedata.normalize("NFD", text).casefold())


def escape_unstorable(text: str) -> str:
    r"""Escape NUL and surrogates, which databases and JSON cannot hold: a non-UTF-8 byte becomes `\xe9`."""
    return _UNSTORABLE_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", text)


@dataclass(frozen=True, slots=True, order=True)
class Label:
    """A tag or a concept. `path` is its hierarchy from root to leaf, and is empty for a flat label."""

    kind: LabelKind
    name: str
    path: tuple[str, ...] = ()

    @classmethod
    def from_levels(cls, kind: LabelKind, levels: Sequence[str]) -> Self:
        """Create the label at the end of `levels`, which must not be empty."""
        path = tuple(normalize_text(level) for level in levels)
        return cls(kind, path[-1], path if len(path) > 1 else ())

    @property
    def key(self) -> LabelKey:
        """The kind and the folded name, which are equal for all spellings of one name."""
        return self.kind, fold_text(self.name)

    @property
    def levels(self) -> tuple[str, ...]:
        """The hierarchy from root to leaf. A flat label has one level."""
        return self.path or (self.name,)

    @property
    def leaf(self) -> str:
        """The last level."""
        return self.levels[-1]

    @property
    def full_name(self) -> str:
        """All levels joined by `LEVEL_SEPARATOR`."""
        return LEVEL_SEPARATOR.join(self.levels)


def validate_label_name(text: str) -> str:
    """Return `text` normalized, or raise `UsageError` if it is blank, too long or not valid Unicode text."""
    name = normalize_text(text)
    if not name:
        raise UsageError(f"A label must have 1 to {MAX_LABEL_LENGTH} characters; one is blank.")
    if len(name) > MAX_LABEL_LENGTH:
        raise UsageError(f"A label has {len(name):,} characters; the limit is {MAX_LABEL_LENGTH}.")
    if _UNSTORABLE_CHARACTERS.search(name):
        raise UsageError(f"The label {name!a} is not text: it contains NUL or a surrogate.")
    return name


def validate_label_names(names: str | Iterable[str], max_count: int = MAX_LABELS_PER_REQUEST) -> tuple[str, ...]:
    """Validate and deduplicate at most `max_count` names. Blank names, as empty form fields send, are dropped."""
    unique_names = dict.fromkeys(filter(None, map(normalize_text, [names] if isinstance(names, str) else names)))
    if len(unique_names) > max_count:
        raise UsageError(f"{len(unique_names):,} labels were given; the limit is {max_count:,}.")
    return tuple(map(validate_label_name, unique_names))


def validate_label(label: Label) -> Label:
    """Return `label`, or raise `UsageError` if its leaf or its full name is invalid."""
    validate_label_name(label.leaf)
    validate_label_name(label.full_name)
    return label


def parse_label(text: str, kind: LabelKind = "tag") -> Label:
    """Parse and validate a name in which `LEVEL_SEPARATOR` separates levels. Blank levels are dropped."""
    levels = [level for level in text.split(LEVEL_SEPARATOR) if level.strip()]
    return validate_label(Label.from_levels(kind, levels or [""]))


class Vocabulary:
    """Maps every spelling in a collection to one label, displayed in its most frequent spelling.

    A leaf that occurs in one hierarchy only is the same label as the flat keyword. A leaf that occurs in several,
    such as `Men|Shoes` and `Women|Shoes`, gives one label for each, named by its full path.

    Args:
        counts: The number of uses of each spelling.
        ambiguous_leaves: The keys of leaves that are known to occur in several hierarchies, whatever `counts` has.
    """

    def __init__(self, counts: Mapping[Label, int], ambiguous_leaves: Container[LabelKey] = ()) -> None:
        branches: dict[LabelKey, set[str]] = defaultdict(set)
        for label in counts:
            if label.path:
                branches[label.kind, fold_text(label.leaf)].add(fold_text(label.full_name))
        self._ambiguous_leaves = {
            leaf for leaf, paths in branches.items() if len(paths) > 1 or leaf in ambiguous_leaves
        }
        self._leaf_by_path = {
            (leaf[0], *paths): leaf for leaf, paths in branches.items() if leaf not in self._ambiguous_leaves
        }

        name_counts: dict[LabelKey, Counter[str]] = defaultdict(Counter)
        path_counts: dict[LabelKey, Counter[tuple[str, ...]]] = defaultdict(Counter)
        for label, count in sorted(counts.items()):
            key = self._get_key(label)
            if fold_text(name := self._get_name(label)) == key[1]:
                name_counts[key][name] += count
            if label.path:
                path_counts[key][label.path] += count
        self._labels = {
            key: Label(key[0], max(names, key=names.__getitem__), max(paths, key=paths.__getitem__, default=()))
            for key, names in name_counts.items()
            for paths in [path_counts[key]]
        }

    @property
    def labels(self) -> list[Label]:
        """The distinct labels: concepts first, then by name."""
        return [self._labels[key] for key in sorted(self._labels)]

    def resolve(self, label: Label) -> Label:
        """Return the collection's form of `label`, or `label` itself if the collection lacks it."""
        return self._labels.get(self._get_key(label), label)

    def _get_name(self, label: Label) -> str:
        if label.path and (label.kind, fold_text(label.leaf)) in self._ambiguous_leaves:
            return label.full_name
        return normalize_text(label.leaf)

    def _get_key(self, label: Label) -> LabelKey:
        key = label.kind, fold_text(self._get_name(label))
        return self._leaf_by_path.get(key, key)
