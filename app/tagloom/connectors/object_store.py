"""An S3 bucket, or a directory in one, as a read-only source: `s3://BUCKET/PREFIX`."""

import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tagloom.connectors.examples import SourceListing
from tagloom.connectors.files.provenance import ProvenanceIndex
from tagloom.connectors.reading import READER_VERSION, read_source
from tagloom.connectors.source import ImageNotReadyError, ScanRequest, Source, SourceChanges, SourceImage
from tagloom.errors import ImageError, SourceError, TooLargeError, UsageError
from tagloom.images import Photo, compute_fingerprint
from tagloom.images.exclusions import IGNORED_REASON, NO_MEDIA_REASON, IgnorePatterns, get_exclusion_reason
from tagloom.images.photo import IMAGE_SUFFIXES, SIDECAR_SUFFIXES, SiblingIndex, split_name
from tagloom.limits import MAX_IMAGE_BYTES
from tagloom.metadata.fields import KeywordSet, make_flat_keyword

_SCHEME = "s3://"
_CLIENT_CONFIG = Config(connect_timeout=10, read_timeout=60, retries={"mode": "standard"}, max_pool_connections=64)
_OBJECT_ERRORS: Mapping[str, type[ImageError]] = {
    "NoSuchKey": ImageNotReadyError,
    "PreconditionFailed": ImageNotReadyError,
    "InvalidObjectState": ImageError,
    "AccessDenied": ImageError,
}
"""The error codes that concern one object: it changed after the listing, is archived, or is forbidden."""


class _Object(NamedTuple):
    key: str
    etag: str
    size: int


class BucketSource(Source):
    """An image's name is its key after the prefix. A changed photo is downloaded once, with its sidecars."""

    waiting_reason = "changed while it was being read"

    def __init__(self, location: str) -> None:
        self._bucket, _, path = location[len(_SCHEME) :].partition("/")
        if not self._bucket or "@" in self._bucket:
            raise UsageError("A bucket is s3://BUCKET[/PREFIX], with no credentials. Set the AWS_* variables.")
        self.location = f"{_SCHEME}{self._bucket}/{path}".rstrip("/")
        self._prefix = f"{path.rstrip('/')}/".lstrip("/")
        self._objects: dict[str, dict[str, _Object]] = {}

    @contextmanager
    def connect(self, *, for_writing: bool = False) -> Iterator[None]:
        with self._translate_errors():
            self._client = boto3.Session().client("s3", config=_CLIENT_CONFIG)
        with closing(self._client):
            with self._translate_errors():
                page = self._client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)
            if not page.get("Contents"):
                raise SourceError(f"{self.name} holds no object. Name a bucket, or a directory in one.")
            yield

    def scan(self, request: ScanRequest) -> SourceChanges:
        changes = SourceChanges(SourceListing(self.name))
        for directory, objects in self._list_directories(request, changes.listing).items():
            for photo in _group_photos(directory, list(objects), changes.listing):
                files = [*photo.files, *photo.find_sidecars(".xmp")]
                files += photo.find_sidecars(".txt")[:1] if request.options.tags_from == "text" else []
                name, image = directory + photo.path.name, objects[photo.path.name]
                inputs = {file.name: objects[file.name] for file in files}
                if request.is_changed(name, (READER_VERSION, list(map(tuple, inputs.values()))), None):
                    self._objects[name] = inputs
                    stamp = " ".join(item.etag for item in inputs.values())
                    changes.images.append(SourceImage(name, name, stamp, is_complete=False, byte_count=image.size))
        self._listing = changes.listing
        return changes

    def load_image(self, image: SourceImage, request: ScanRequest, scratch_directory: Path) -> Path:
        directory = Path(mkdtemp(dir=scratch_directory))
        for name, item in self._objects[image.name].items():
            self._download_object(item, directory / name)
        *parents, name = image.name.split("/")
        options, fingerprint = request.options, compute_fingerprint(directory / name)
        records = request.library.provenance.read_records(prefix=f"{fingerprint.identity}:")
        listing = read_source(
            directory,
            tags_from=options.tags_from,
            encoding=options.encoding or None,
            provenance=ProvenanceIndex(records),
        )
        if listing.unreadable and image.name in request.stored_images:
            raise ImageError(listing.problems[0].removeprefix(f"{name}: "))  # The library keeps the labels that it has.
        self._listing.problems += [image.name.removesuffix(name) + problem for problem in listing.problems]
        for example in listing.examples:
            if example.id != name:
                self._listing.skipped.add("raw file of another photo with the same name", Path(*parents, example.id))
                continue
            image.labels, image.rejected, image.size = example.labels, example.rejected, example.size
            image.capture = replace(example.capture or image.capture, directory="/".join([self.name, *parents]))
        if options.tags_from == "folders":
            image.labels = KeywordSet(map(make_flat_keyword, parents)).to_labels()
        image.fingerprint = fingerprint
        return directory / name

    def _list_directories(self, request: ScanRequest, listing: SourceListing) -> dict[str, dict[str, _Object]]:
        """Return directory -> file name -> object, without what a scan of the same tree on a disk leaves out."""
        objects = {}
        with self._translate_errors():
            for page in self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=self._prefix
            ):
                for item in page.get("Contents", ()):
                    objects[item["Key"].removeprefix(self._prefix)] = _Object(item["Key"], item["ETag"], item["Size"])
                request.progress("Listing the bucket", len(objects), 0)
        ignore = IgnorePatterns(request.options.ignore)
        hidden_directories = tuple(path.removesuffix(".nomedia") for path in objects if path.endswith("/.nomedia"))
        directories: dict[str, dict[str, _Object]] = defaultdict(dict)
        for path, item in objects.items():
            reason = NO_MEDIA_REASON if path.startswith(hidden_directories) else get_exclusion_reason(path)
            if reason := IGNORED_REASON if ignore.matches(path) else reason:
                listing.skipped.add(reason, Path(path))
                listing.excluded.add(path)
            elif name := path.rpartition("/")[2]:
                directories[path.removesuffix(name)][name] = item
        return directories

    def _download_object(self, item: _Object, path: Path) -> None:
        if item.size > MAX_IMAGE_BYTES:
            raise TooLargeError(f"{item.key} has {item.size:,} bytes; the limit is {MAX_IMAGE_BYTES:,}")
        with self._translate_errors(_OBJECT_ERRORS):
            response = self._client.get_object(Bucket=self._bucket, Key=item.key, IfMatch=item.etag)
            with closing(response["Body"]) as body:
                try:
                    file = path.open("wb")
                except OSError as error:
                    raise ImageError(f"its name cannot be that of a temporary file: {error.strerror}") from error
                with file:
                    shutil.copyfileobj(body, file)

    @contextmanager
    def _translate_errors(self, object_errors: Mapping[str, type[ImageError]] | None = None) -> Iterator[None]:
        try:
            yield
        except (BotoCoreError, ClientError, ValueError) as error:
            code = error.response["Error"].get("Code", "") if isinstance(error, ClientError) else ""
            if object_errors and code in object_errors:
                raise object_errors[code](str(error)) from error
            raise SourceError(f"{self.name} cannot be read: {error}") from error


def _group_photos(directory: str, names: list[str], listing: SourceListing) -> list[Photo]:
    """Return the photos among the file `names` of one directory, judged by their suffixes."""
    index = SiblingIndex(Path(), names)
    photos = [index.make_photo(name) for name in names if split_name(name)[1] in IMAGE_SUFFIXES]
    used_names = {name for photo in photos for name in photo.sibling_names if split_name(name)[1] in SIDECAR_SUFFIXES}
    for name in names:
        if name not in used_names and split_name(name)[1] not in IMAGE_SUFFIXES:
            listing.skipped.add("object without an image's suffix", Path(directory, name))
    raw_paths = {photo.raw for photo in photos}
    return [photo for photo in photos if photo.path not in raw_paths]
