"""The server's tags under every name that they have had, and the companion tags that mark tagloom's.

Beside each label `X`, tagloom adds the tag `tagloom/X`. Immich carries both through merged duplicates and sidecars.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from tagloom.connectors.immich.client import ImmichTag
from tagloom.labels import fold_text

COMPANION_PREFIX = "tagloom/"


class TagCatalog:
    """The current `tags`, and the `former_ids` of earlier runs, which map a value to the id of the tag that had it."""

    def __init__(self, tags: Iterable[ImmichTag], former_ids: Mapping[str, str]) -> None:
        self.ids = dict(former_ids)
        self.tags: dict[str, ImmichTag] = {}
        self.add_tags(tags)

    def add_tags(self, tags: Iterable[ImmichTag]) -> None:
        self.tags |= {tag.id: tag for tag in tags}
        current_ids = {tag.value: tag.id for tag in self.tags.values()}
        self.ids = {value: id for value, id in self.ids.items() if value not in current_ids} | current_ids
        self._folded_ids = {fold_text(value): id for value, id in self.ids.items()}
        self._values: dict[str, list[str]] = defaultdict(list)
        for value, id in self.ids.items():
            self._values[id].append(value)

    def find_tag(self, value: str) -> ImmichTag | None:
        """Return the tag that has or had `value`, in any case."""
        return self.tags.get(self.ids.get(value, "")) or self.tags.get(self._folded_ids.get(fold_text(value), ""))

    def get_values(self, tag: ImmichTag) -> list[str]:
        """Return the former values of `tag`, and its current one."""
        return self._values.get(tag.id) or [tag.value]

    def get_outdated_values(self) -> list[str]:
        """Return the values of the tags that were renamed or deleted."""
        return sorted(self.ids.keys() - {tag.value for tag in self.tags.values()})

    def get_marked_value(self, tag: ImmichTag) -> str | None:
        """Return `X` if `tag` is, or was before a rename, the companion `tagloom/X`."""
        values = (value for value in self.get_values(tag) if value.startswith(COMPANION_PREFIX))
        return next((value.removeprefix(COMPANION_PREFIX) for value in values), None)

    def get_marked_tag(self, tag: ImmichTag) -> ImmichTag | None:
        """Return the tag whose companion `tag` is."""
        return self.find_tag(value) if (value := self.get_marked_value(tag)) else None
