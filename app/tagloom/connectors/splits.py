"""The names that data sets give to their splits, in a table's cells and as directories."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

from tagloom.labels import fold_text

type Split = Literal["train", "test"]

# Such as `train`, `Training set`, `val2017`, `seg_test` and `test_images`.
_SPLIT_NAME = re.compile(
    r"(?:seg_|images?_)?(train|training|trainval|val|valid|validation|dev|test|testing)"
    r"(?:[ _-]?(?:set|data|images)|(?:19|20)\d\d)?"
)


def parse_split(name: str) -> Split | None:
    """Return the split called `name`, or None. Training validates by its own folds, so validation data trains."""
    if not (match := _SPLIT_NAME.fullmatch(fold_text(unicodedata.normalize("NFKC", name)))):
        return None
    return "test" if match[1].startswith("test") else "train"


def find_split_directories(directories: Iterable[str]) -> tuple[dict[str, Split], list[str]]:
    """Return the split of each directory that is one, and a message for each directory that leaves it in doubt.

    `directories` are the relative paths of those that hold images, each with a final slash, as are the keys returned.
    Subdirectories are splits if all are named as splits. One alone is a split only at the top, and above others:
    `train/a.jpg` may show a train.
    """
    children: dict[str, set[str]] = defaultdict(set)
    for directory in directories:
        parent = ""
        for name in directory.split("/")[:-1]:
            children[parent].add(name)
            parent += f"{name}/"
    splits: dict[str, Split] = {}
    messages = []
    for parent, names in children.items():
        named = {name: split for name in sorted(names) if (split := parse_split(name))}
        if len(named) == len(names) and (len(names) > 1 or (not parent and f"{min(names)}/" in children)):
            splits |= {f"{parent}{name}/": split for name, split in named.items()}
        elif len(set(named.values())) > 1:
            messages.append(
                f"{' and '.join(f'{parent}{name}/' for name in named)} are not read as splits, because "
                f"{parent}{min(names - named.keys())}/ is beside them. If they are, leave it out with --ignore"
            )
    return splits, messages
