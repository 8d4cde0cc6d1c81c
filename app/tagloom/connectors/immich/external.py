"""Whether Immich can change the tags of an asset in an external library without harming the user's files.

It then replaces `digiKam:TagsList` in the sidecar from its database, which may be older than the file. Where it knows
of no sidecar, it creates one with only the tags, which hides the image's own metadata from darktable and digiKam.
"""

from collections.abc import Sequence
from pathlib import Path

from tagloom.connectors.files.attribution import derive_keywords
from tagloom.connectors.immich.client import ImmichAsset, ImmichTag
from tagloom.errors import TagloomError
from tagloom.images.files import open_file
from tagloom.limits import MAX_XML_BYTES
from tagloom.metadata.embedded import read_embedded_metadata
from tagloom.metadata.xmp import TAGS_LIST, XmpDocument

_REFRESH_STEP = "run Discover and then Sync on Immich's Sidecar Metadata job"
_FILES_ROUTE = f"Use `tagloom write DIRECTORY --for immich`, and {_REFRESH_STEP}"
_INVISIBLE = "it is in an external library, and its file, which Immich's change could harm, is not visible here. "
_MOUNT_STEP = "Mount the library at the path that it has in Immich; read-only is enough."
_NO_SIDECAR = f"Immich could create or share a sidecar that hides its metadata from other tools. {_FILES_ROUTE}."
_STALE = f"its sidecar's keywords differ from Immich's tags, and would be replaced. First {_REFRESH_STEP}."


def find_refusal(asset: ImmichAsset, *, is_adding: bool, removed_tags: Sequence[ImmichTag]) -> str | None:
    """Return why the tags of `asset` must not be changed through Immich, and what to do; None if that is safe."""
    if not asset.is_external:
        return None
    path = Path(asset.original_path)
    try:
        if not (path.is_absolute() and path.is_file() and path.stat().st_size == asset.byte_count):
            return _INVISIBLE + (f"{_MOUNT_STEP} Or: {_FILES_ROUTE}." if is_adding else _MOUNT_STEP)
        long_path = path.with_name(f"{path.name}.xmp")
        sidecars = {file: _read_sidecar(file) for file in (long_path, path.with_suffix(".xmp")) if file.exists()}
        if is_adding and list(sidecars) != [long_path]:
            return _NO_SIDECAR
        # The sidecar that holds a tag of tagloom's is the one that Immich writes.
        values = {tag.value for tag in removed_tags}
        documents = [xmp for xmp in sidecars.values() if is_adding or values & set(xmp.get_values(TAGS_LIST.tag))]
        return None if documents and all(_has_same_keywords(asset, path, xmp) for xmp in documents) else _STALE
    except (TagloomError, OSError) as error:
        return f"its file or sidecar, which Immich would change, cannot be checked: {error}"


def _read_sidecar(path: Path) -> XmpDocument:
    with open_file(path) as stream:
        return XmpDocument(stream.read(min(path.stat().st_size, MAX_XML_BYTES) + 1))


def _has_same_keywords(asset: ImmichAsset, path: Path, sidecar: XmpDocument) -> bool:
    """A new `TagsList` takes precedence over all other keywords, so without one they all count."""
    if values := set(sidecar.get_values(TAGS_LIST.tag)):
        return values == {tag.value for tag in asset.tags}
    keywords = sidecar.get_keywords() | read_embedded_metadata(path).keywords
    return not (keywords - asset.keywords - derive_keywords(asset.keywords) or asset.keywords - keywords)
