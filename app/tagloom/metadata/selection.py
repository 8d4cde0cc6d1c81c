"""Selecting labels by the patterns of `--include` and `--exclude`."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from tagloom.labels import Label
from tagloom.metadata.fields import fold_keyword, split_levels


def select_labels(
    labels: Iterable[Label], include: Sequence[str] = (), exclude: Sequence[str] = ()
) -> tuple[Label, ...]:
    """Return the labels that match a pattern in `include`, if it has any, and none in `exclude`.

    A pattern is a name, or a branch such as `People` or `People|Family`, which matches all its descendants.
    Case is ignored, and `*` and `?` are wildcards.
    """
    labels = tuple(labels)
    if not include and not exclude:
        return labels
    # Lightroom also stores a keyword's parents as flat keywords. Each is selected with its branch.
    parent_paths = {
        fold_keyword((level,)): label.path[:depth]
        for label in labels
        for depth, level in enumerate(label.path[:-1], start=1)
    }

    def is_selected(label: Label) -> bool:
        path = label.path or parent_paths.get(fold_keyword((label.name,)), (label.name,))
        included = not include or any(_matches_pattern(pattern, path) for pattern in include)
        return included and not any(_matches_pattern(pattern, path) for pattern in exclude)

    return tuple(filter(is_selected, labels))


@lru_cache(maxsize=65_536)
def _matches_pattern(pattern: str, path: tuple[str, ...]) -> bool:
    # A bracket is literal: keywords such as `[places]` are common, and character classes are not.
    pattern_levels, levels = fold_keyword(split_levels(pattern.replace("[", "[[]"))), fold_keyword(path)
    return bool(pattern_levels) and any(
        all(map(fnmatchcase, levels[start:], pattern_levels, strict=False))
        for start in range(len(levels) - len(pattern_levels) + 1)
    )
