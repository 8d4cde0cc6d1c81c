"""COCO JSON. Its categories are a curated list that is complete on each image, so they are concepts."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Annotated

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError

from tagloom.connectors.examples import Example, SourceListing
from tagloom.connectors.tables.listing import (
    find_image_directory,
    locate_file,
    normalize_separators,
    relocate_by_base_name,
)
from tagloom.connectors.tables.records import remove_shapes
from tagloom.errors import SourceError
from tagloom.images import escape_path
from tagloom.metadata.fields import Keyword, KeywordSet, make_flat_keyword


def _convert_to_text(value: object) -> object:
    """Exporters write the same id as 7, 7.0 or "7"."""
    return str(value).replace("\0", "").strip().removesuffix(".0") if isinstance(value, int | float | str) else value


type _Text = Annotated[str, BeforeValidator(_convert_to_text)]


class _Image(BaseModel):
    id: _Text
    file_name: _Text = Field(validation_alias=AliasChoices("file_name", "filename", "path", "coco_url"))


class _Category(BaseModel):
    id: _Text
    name: _Text


class _Segment(BaseModel):
    category_id: _Text


class _Annotation(BaseModel):
    """An object or, in a panoptic file, all the segments of an image."""

    image_id: _Text
    category_id: _Text | None = None
    segments_info: list[_Segment] | None = None


class _Dataset(BaseModel):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] | None = None


def read_coco(text: str, path: Path) -> SourceListing:
    """Read the COCO JSON `text` of the file at `path`."""
    dataset = _parse_dataset(text)
    concepts = _get_concepts(dataset)
    listing = SourceListing(escape_path(path.resolve()))
    directory = find_image_directory(path, [image.file_name for image in dataset.images])
    for index, image in enumerate(dataset.images):
        labels = KeywordSet(concepts.pop(image.id, ())).to_labels("concept")
        image_id, image_path = normalize_separators(image.file_name), locate_file(directory, image.file_name)
        listing.examples.append(Example(image_id, image_path, labels, where=f"images[{index}]"))
    listing.problems.extend(f"an annotation names the image {image_id}, which is not listed" for image_id in concepts)
    is_in_subdirectory = path.parent.name.lower().startswith(("annotation", "label"))
    root = path.parent.parent if is_in_subdirectory else path.parent
    relocate_by_base_name(listing, root, [image.file_name for image in dataset.images])
    return listing


def _parse_dataset(text: str) -> _Dataset:
    try:
        dataset = _Dataset.model_validate(json.loads(text, object_hook=remove_shapes))
    except ValidationError as error:
        first = error.errors()[0]
        location = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"]).lstrip(".")
        cause = f"{location}: {first['msg']}" if location else "it must be an object with images and categories"
        raise SourceError(f"it is not COCO JSON: {cause}") from error
    except (ValueError, RecursionError) as error:
        raise SourceError(f"it is not valid JSON: {error}" if text.strip() else "the file is empty") from error
    if not dataset.images:
        raise SourceError("it lists no images")
    for name, entries in (("images", dataset.images), ("categories", dataset.categories)):
        entries_by_id: dict[str, object] = {}
        if repeated := next((entry for entry in entries if entries_by_id.setdefault(entry.id, entry) != entry), None):
            raise SourceError(f"two {name} have the id {repeated.id}")
    return dataset


def _get_concepts(dataset: _Dataset) -> dict[str, list[Keyword]]:
    """Return the category names by image id."""
    names = {category.id: make_flat_keyword(category.name) for category in dataset.categories}
    concepts = defaultdict(list)
    for index, annotation in enumerate(dataset.annotations or ()):
        for part in [annotation] if annotation.segments_info is None else annotation.segments_info:
            if part.category_id not in names:
                raise SourceError(f"annotations[{index}] has the category_id {part.category_id}, which is not listed")
            concepts[annotation.image_id].append(names[part.category_id])
    return concepts
