"""What the state machine expects of one photo's files.

It knows what the user did, and which items appeared in a file while a command of tagloom's ran. It reads neither
tagloom's marker nor its records.
"""

from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

from tests.sidecars import photo_tools as tools
from tests.sidecars.photo_tools import FIELDS, KEYWORD_FIELDS, TOOLS, Metadata, get_leaf

LOCATIONS = ("image", "long", "short")
DARKTABLE_VERSION = "darktable:xmp_version"
PARENT_LEVELS = {"Plants", "Trees", "Places", "tagloom"}
LABEL_WORDS = {"red", "oak", "green", "lime", "Paris, France", "Paris", "sea", "lake"} | PARENT_LEVELS


@dataclass
class Copy:
    """One copy of a picture, with what the user and tagloom have done to it."""

    path: Path
    identity: str
    color: tuple
    typed: dict = field(default_factory=dict)
    """Leaf -> the location where the user typed it and has not deleted it."""
    deleted: set = field(default_factory=set)
    """The leaves that the user deleted from any file."""
    removed_labels: set = field(default_factory=set)
    """The labels that the user removed in a way that leaves evidence."""
    unprovable: set = field(default_factory=set)
    """The labels that another program has left where nothing proves that tagloom wrote them."""
    ambiguous: set = field(default_factory=set)
    """The leaves whose files would be the same whether the user typed them or tagloom wrote them."""
    inserted: set = field(default_factory=set)
    """The location, field and value of each item that a command put into a file, and that is still there."""
    created: set = field(default_factory=set)
    """The locations of the sidecars that a command created, since the last `undo`."""
    marked: set = field(default_factory=set)
    """The locations that `write` has changed, since the last `undo` and the last editor that drops unknown fields."""
    has_user_sidecar: bool = False
    has_typed_in_sidecar: bool = False
    is_unseen_copy: bool = False
    is_recorded: bool = True
    """Whether the model directory has seen the files since a label last left them."""
    has_plain_history: bool = True
    """Whether no copy, lost record, or tool with a database could bring back a label that has left the files."""
    darktable_database: tuple | None = None

    def get_path(self, location):
        return dict(zip(LOCATIONS, [self.path, *tools.get_sidecar_paths(self.path)], strict=True))[location]

    def get_location(self, path):
        return next((location for location in LOCATIONS if self.get_path(location) == path), None)

    def get_files(self):
        return [path for path in map(self.get_path, LOCATIONS) if path.exists()]

    def get_stored_leaves(self):
        return {leaf for path in self.get_files() for leaf in Metadata(path).get_all_leaves()}

    def get_inserted_leaves(self, location):
        return {get_leaf(value) for where, name, value in self.inserted if where == location and name in KEYWORD_FIELDS}

    def get_required_leaves(self):
        """Return the keywords that training must learn. The user's own sidecar overrides those in the image."""
        typed = {leaf for leaf, location in self.typed.items() if location != "image" or not self.has_user_sidecar}
        return typed - self.deleted - self.ambiguous

    def read_items(self):
        files = {self.get_location(path): Metadata(path) for path in self.get_files()}
        return {
            (location, name, value)
            for location, metadata in files.items()
            for name in (*KEYWORD_FIELDS, *FIELDS)
            for value in metadata.get_keywords(name)
        }


class Snapshot:
    """One copy just before a command."""

    def __init__(self, copy):
        self.copy, self.state, self.items = copy, deepcopy(copy), copy.read_items()
        self.contents = {copy.get_location(path): path.read_bytes() for path in copy.get_files()}
        self.views = {tool: tools.read_view(copy.path, tool) for tool in TOOLS}
        self.sidecars = {tool: copy.get_location(tools.find_sidecar(copy.path, tool)) for tool in TOOLS}
        self.user_items = self.items - copy.inserted

    def record_changes(self):
        """Note what the command has done to the files, and return the labels that are new to the photo."""
        copy, items = self.copy, self.copy.read_items()
        contents = {copy.get_location(path): path.read_bytes() for path in copy.get_files()}
        copy.inserted = (copy.inserted & items) | (items - self.items)
        copy.created = (copy.created | (contents.keys() - self.contents.keys())) & contents.keys()
        copy.marked |= {location for location in contents if contents[location] != self.contents.get(location)}
        copy.marked &= contents.keys()
        copy.is_unseen_copy = False
        return (_get_leaves(items) - _get_leaves(self.items)) & LABEL_WORDS

    def check_nothing_is_lost(self):
        """Every tool shows what it showed before, except for tagloom's labels and for copies that are outdated."""
        copy = self.copy
        for leaf, location in copy.typed.items():
            assert leaf in Metadata(copy.get_path(location)).get_all_leaves()
        assert {item for item in self.user_items if item[1] in FIELDS} <= copy.read_items()
        for tool, (old_keywords, old_fields) in self.views.items():
            keywords, fields = tools.read_view(copy.path, tool)
            own = set(map(get_leaf, old_keywords)) - (LABEL_WORDS - copy.typed.keys()) - copy.deleted
            shown = set(map(get_leaf, keywords))
            # In a `TagsList` without a flat field beside it, the slash separates two levels.
            shown |= {"AC/DC"} if "AC|DC" in keywords else set()
            assert own - self._find_withdrawn_copies(tool) <= shown, tool
            for name, value in old_fields.items():
                assert fields.get(name) == value or self._may_replace(tool, name, fields.get(name)), (tool, name)

    def _find_withdrawn_copies(self, tool):
        """Return the keywords that `tool` showed only through tagloom's copies, which tagloom may take back."""
        copy, location = self.copy, self.sidecars[tool]
        embedded = _get_leaves(item for item in self.items if item[0] == "image")
        is_uncovered = copy.get_files() == [copy.path]
        leaves = embedded if is_uncovered or (tool != "immich" and copy.has_typed_in_sidecar) else set()
        leaves |= self._find_overridden_leaves(embedded) if tool == "immich" else set()
        # After `undo`, a sidecar of the user's shows what it would without tagloom.
        for where in {location, "image"} if copy.has_user_sidecar else ():
            if where not in copy.marked or not _get_leaves(copy.inserted) & LABEL_WORDS:
                leaves |= self.state.get_inserted_leaves(where)
        return leaves

    def _find_overridden_leaves(self, embedded):
        """Return the image's keywords that the user's sidecar would hide from Immich without tagloom."""
        typed = {leaf for leaf, location in self.copy.typed.items() if location != "image"}
        sidecar_items = {item for item in self.user_items if item[0] != "image"}
        listed = _get_leaves(sidecar_items, tools.TAGS_LIST)
        for name in KEYWORD_FIELDS:
            if typed & _get_leaves(sidecar_items, name):
                return embedded - listed
            if typed and (shown := _get_leaves(self.user_items - sidecar_items, name) - LABEL_WORDS):
                return embedded - shown - listed
        return set()

    def _may_replace(self, tool, name, new_value):
        """A value may give way only to a value of another file, and only if tagloom's sidecar was showing it."""
        location = self.sidecars[tool]
        shown = {item for item in self.items if item[:2] == (location, name)}
        if not (shown <= self.state.inserted and location in self.state.created):
            return False
        is_uncovered = self.copy.has_user_sidecar and not self.copy.get_path(location).exists()
        return is_uncovered or new_value in {value for _, other, value in self.items if other == name}


def check_labels_are_shown(copy, tool, labels):
    shown = set(map(get_leaf, tools.read_view(copy.path, tool)[0]))
    # darktable has cut the labels in a sidecar that it saved at their first comma.
    is_cut = (sidecar := tools.find_sidecar(copy.path, tool)) and Metadata(sidecar).get_values(DARKTABLE_VERSION)
    assert {label for label in labels - shown if not (is_cut and label.partition(",")[0] in shown)} == set(), tool


def check_image_is_not_masked(copy):
    image = Metadata(copy.path)
    for tool in TOOLS if len(copy.get_files()) > 1 else ():
        keywords, fields = tools.read_view(copy.path, tool)
        assert fields == {name: values[0] for name in FIELDS if (values := image.get_values(name))}, tool
        assert set(map(get_leaf, keywords)) - LABEL_WORDS == image.get_all_leaves() - LABEL_WORDS, tool


def _get_leaves(items, field_name=None):
    return {get_leaf(value) for _, name, value in items if name in ([field_name] if field_name else KEYWORD_FIELDS)}
