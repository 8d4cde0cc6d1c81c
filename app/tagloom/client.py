"""`tagloom.Client`: a typed client for the HTTP service."""

import json
import os
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import date
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack
from urllib.parse import quote

import httpx
from pydantic import BaseModel

from tagloom.annotation.options import AnnotationArguments, validate_options
from tagloom.annotation.schemas import Annotation
from tagloom.api.hosts import is_local_host
from tagloom.api.schemas import (
    AddedBatch,
    AddedFile,
    AddedImage,
    BatchResults,
    BulkEdit,
    FileAnnotation,
    FileError,
    ImageAnnotation,
    ModelCard,
    Results,
    ServiceState,
    ServiceVersion,
)
from tagloom.curation.schemas import (
    DuplicateGroup,
    EditSummary,
    Finding,
    LabelCatalog,
    LabelSummary,
    LibraryImage,
    MergeSuggestion,
    PrecisionCurve,
    PrecisionCurves,
    ReviewQuestion,
    VocabularyImport,
)
from tagloom.curation.version_schemas import VersionComparison
from tagloom.errors import HTTP_STATUSES, BusyError, ImageError, ServiceError, TagloomError, UsageError
from tagloom.indexes.paging import Page
from tagloom.labels import LabelKind, escape_unstorable
from tagloom.library.terms import TermFields
from tagloom.limits import MAX_BATCH_FILES, MAX_IMAGE_BYTES
from tagloom.repository import TrainingStatus
from tagloom.search.schemas import Match, SearchPage

if TYPE_CHECKING:
    from tagloom.writing.preview import WritePreview

type ImageInput = str | os.PathLike[str] | bytes
type Names = str | Iterable[str]

_PAGE_SIZE = 500
_POLL_SECONDS = 0.2
_TARGET_BATCH_BYTES = 64 * 2**20
_MAX_RETRY_DELAY_SECONDS = 10
_SLOW_CONSUMER_SECONDS = 2
_LATENCY_DECAY = 0.999
"""A consumer is slow if about its last thousand lines took `_SLOW_CONSUMER_SECONDS`."""
_UNSPECIFIED_ADDRESSES = ("0.0.0.0", "::")
_ERRORS_BY_STATUS = {status: error_type for error_type, status in HTTP_STATUSES.items()}


class Filters(TypedDict, total=False):
    """The filters of `docs/http.md`, as keyword arguments."""

    with_tag: str | Sequence[str]
    without_tag: str | Sequence[str]
    predicted: bool
    untagged: bool
    id_prefix: str
    id_contains: str
    taken_after: str | date
    taken_before: str | date
    added_after: str | date
    added_before: str | date


@dataclass(frozen=True, slots=True)
class ImageUpload:
    """An image for `Client.add_images`. The default `id` is derived from the picture."""

    image: ImageInput
    id: str | None = None
    tags: Names = ()
    concepts: Names = ()
    taken_at: str | date | None = None


class Client:
    """Thread-safe. Errors are raised as the subclasses of `TagloomError` that the service raised.

    Args:
        url: The service's base URL. The environment's proxy variables apply unless it is on this machine.
        api_key: The service's key, if it has one.
        timeout: Seconds to wait for the connection, and for each piece of a response.
        retry_seconds: For how long to retry a request that gets 503, before raising `BusyError`.
    """

    def __init__(
        self,
        url: str = "http://localhost:8000",
        api_key: str | None = None,
        *,
        timeout: float | None = 300,
        retry_seconds: float = 120,
    ) -> None:
        headers = {"Authorization": f"Bearer {api_key}".encode()} if api_key else {}
        try:
            host = httpx.URL(url).host
            # httpx ignores the proxy variables if it is given a transport.
            transport = httpx.HTTPTransport() if is_local_host(host) or host in _UNSPECIFIED_ADDRESSES else None
            self._http = httpx.Client(base_url=url, headers=headers, timeout=timeout, transport=transport)  # type: ignore[arg-type]
        except httpx.InvalidURL as error:
            raise UsageError(f"Invalid url, or an invalid proxy variable: {error}.") from error
        except (ImportError, ValueError) as error:
            raise ServiceError(f"The proxy that the environment names cannot be used: {error}") from error
        self._retry_seconds = retry_seconds

    def close(self) -> None:
        """Close the connections."""
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Predictions

    def annotate(self, image: ImageInput, **options: Unpack[AnnotationArguments]) -> Annotation:
        """Label a path or a file's bytes. The options are those of `Tagger.annotate`."""
        return self._request(Annotation, "POST", "annotate", _format_options(options), images=[image])

    def annotate_all(
        self, images: Iterable[ImageInput], **options: Unpack[AnnotationArguments]
    ) -> Iterator[FileAnnotation | FileError]:
        """Yield a result for each of `images`, in order. They are sent in batches."""
        parameters = _format_options(options)
        for batch in _split_batches(map(ImageUpload, images)):
            if isinstance(batch, FileError):
                yield batch
            else:
                files = [upload.image for upload in batch]
                yield from self._request(BatchResults, "POST", "annotate/batch", parameters, images=files).results

    def iter_annotations(
        self, options: AnnotationArguments | None = None, **filters: Unpack[Filters]
    ) -> Iterator[ImageAnnotation]:
        """Stream the labels of every matching library image. `options` are those of `annotate`."""
        with closing(self._send("GET", "annotations", {**_format_options(options or {}), **filters})) as response:
            try:
                yield from map(ImageAnnotation.model_validate_json, _iter_lines(response))
            except httpx.HTTPError as error:
                raise ServiceError(f"The stream of annotations was interrupted: {error}") from error

    # Images

    def add_image(
        self,
        image: ImageInput,
        id: str | None = None,
        *,
        tags: Names = (),
        concepts: Names = (),
        taken_at: str | date | None = None,
    ) -> str:
        """Add an image with `tags`, `concepts` and its embedded keywords, and return its id.

        `taken_at` replaces the capture time in the file.
        """
        form = {
            "id": id or "",
            "tag": _list_names(tags),
            "concept": _list_names(concepts),
            "taken_at": str(taken_at or ""),
        }
        return self._request(AddedImage, "POST", "images", images=[image], data=form).id

    def add_images(self, images: Iterable[ImageInput | ImageUpload]) -> list[AddedFile | FileError]:
        """Add any number of images in batches, and return a result for each, in order."""
        results: list[AddedFile | FileError] = []
        for batch in _split_batches(item if isinstance(item, ImageUpload) else ImageUpload(item) for item in images):
            if isinstance(batch, FileError):
                results.append(batch)
                continue
            labels = [{"tags": _list_names(item.tags), "concepts": _list_names(item.concepts)} for item in batch]
            form = {
                "id": [item.id or "" for item in batch],
                "taken_at": [str(item.taken_at or "") for item in batch],
                "labels": json.dumps(labels),
            }
            files = [item.image for item in batch]
            results += self._request(AddedBatch, "POST", "images/batch", images=files, data=form).results
        return results

    def get_image(self, id: str, *, predictions: bool = False) -> LibraryImage:
        return self._request(LibraryImage, "GET", f"images/{_quote_segment(id)}", {"predictions": predictions})

    def delete_image(self, id: str) -> None:
        """Erase an image from the library. Its file is not touched."""
        self._read_content(self._send("DELETE", f"images/{_quote_segment(id)}"))

    def get_thumbnail(self, id: str) -> bytes:
        """Return a small JPEG."""
        return self._read_content(self._send("GET", f"thumbnails/{_quote_segment(id)}"))

    def iter_images(
        self,
        *,
        sort: Literal["id", "added", "taken"] = "id",
        order: Literal["asc", "desc"] = "asc",
        predictions: bool = False,
        **filters: Unpack[Filters],
    ) -> Iterator[LibraryImage]:
        """Yield every matching image, requesting pages as needed."""
        parameters = {"sort": sort, "order": order, "predictions": predictions, "limit": _PAGE_SIZE, **filters}
        return self._iter_pages(Page[LibraryImage], "images", parameters)

    def search_images(
        self,
        *,
        id: str | None = None,
        tag: str | None = None,
        text: str | None = None,
        image: ImageInput | None = None,
        space: Literal["visual", "latent"] = "visual",
        top_k: int = 10,
        min_score: float | None = None,
        kind: LabelKind | None = None,
        undecided: bool = False,
        **filters: Unpack[Filters],
    ) -> list[Match]:
        """Return the `top_k` best matches for exactly one of `id`, `tag`, `text` and `image`.

        With `tag`, `kind` selects the tag or the concept of that name, and `undecided` omits the images that have it.
        """
        query = {"id": id, "tag": tag, "text": text, "space": space, "top_k": top_k, "min_score": min_score, **filters}
        query |= {"kind": kind, "undecided": undecided or None}
        if image is None:
            return self._request(SearchPage, "GET", "similar", query).results
        return self._request(SearchPage, "POST", "similar", query, images=[image]).results

    # Labels

    def give_feedback(
        self,
        ids: Names,
        *,
        accept: Names = (),
        reject: Names = (),
        remove: Names = (),
        clear: Names | bool = (),
        kind: LabelKind | None = None,
    ) -> EditSummary:
        """Edit the labels of one id or of many, as one atomic step that `undo_edit` reverses."""
        names = {"ids": ids, "accept": accept, "reject": reject, "remove": remove, "clear": clear}
        body = {field: value if isinstance(value, bool) else _list_names(value) for field, value in names.items()}
        return self._request(BulkEdit, "POST", "feedback", json={**body, "kind": kind}).edit

    def list_labels(self) -> list[LabelSummary]:
        """Return the labels of the model, then those that only the library has so far."""
        return self._request(LabelCatalog, "GET", "labels", {"untrained": True}).labels

    def get_label(self, name: str, kind: LabelKind | None = None) -> LabelSummary:
        return self._request(LabelSummary, "GET", f"labels/{_quote_segment(name)}", {"kind": kind})

    def update_label(
        self, name: str, fields: TermFields, *, kind: LabelKind | None = None, new_name: str | None = None
    ) -> EditSummary:
        """Change the `fields` of the label `name` of `kind`, and rename it to `new_name`. `None` clears a field."""
        body = {**fields} if new_name is None else {**fields, "label": new_name}
        return self._request(EditSummary, "PATCH", f"labels/{_quote_segment(name)}", {"kind": kind}, json=body)

    def rename_label(self, old_name: str, new_name: str, kind: LabelKind | None = None) -> EditSummary:
        """Rename a label, or merge it into `new_name` if that exists."""
        return self._request(
            EditSummary, "POST", "labels/rename", json={"from": old_name, "to": new_name, "kind": kind}
        )

    def delete_label(self, name: str, kind: LabelKind | None = None) -> EditSummary:
        return self._request(EditSummary, "DELETE", f"labels/{_quote_segment(name)}", {"kind": kind})

    def suggest_merges(self, top_k: int = 100) -> list[MergeSuggestion]:
        return self._request(Results[MergeSuggestion], "GET", "labels/suggestions", {"top_k": top_k}).results

    def iter_history(self) -> Iterator[EditSummary]:
        """Yield every edit of labels, newest first."""
        return self._iter_pages(Page[EditSummary], "history", {"limit": _PAGE_SIZE})

    def undo_edit(self, edit_id: int) -> EditSummary:
        return self._request(EditSummary, "POST", f"history/{edit_id:d}/undo")

    # The vocabulary

    def import_vocabulary(
        self,
        source: str | os.PathLike[str] | bytes,
        *,
        closed: bool | None = None,
        language: str | None = None,
        encoding: str | None = None,
        wait: bool = True,
    ) -> VocabularyImport:
        """Replace the terms with those of a path or bytes: SKOS, a Lightroom keyword list or a table.

        With `wait`, return once the import is done, or raise `ServiceError`.
        """
        content = source if isinstance(source, bytes) else Path(source).read_bytes()
        parameters = {"closed": closed, "language": language, "encoding": encoding}
        status = self._request(VocabularyImport, "PUT", "vocabulary", parameters, content=content)
        while wait and status.state == "running":
            time.sleep(_POLL_SECONDS)
            status = self.get_vocabulary_import()
        if status.state == "failed":
            raise ServiceError(f"The import failed: {status.message}")
        return status

    def get_vocabulary_import(self) -> VocabularyImport:
        return self._request(VocabularyImport, "GET", "vocabulary/import")

    def export_vocabulary(self, file_format: Literal["csv", "turtle", "rdf-xml", "lightroom"] = "csv") -> str:
        return self._read_content(self._send("GET", "vocabulary", {"format": file_format})).decode()

    def set_vocabulary_closed(self, closed: bool) -> EditSummary:
        """With `closed`, only terms are predicted, and other labels in feedback or uploads are refused."""
        return self._request(EditSummary, "PATCH", "vocabulary", json={"closed": closed})

    def delete_vocabulary(self) -> EditSummary:
        """Remove all terms. Images keep their labels."""
        return self._request(EditSummary, "DELETE", "vocabulary")

    def get_precision(self, label: str | None = None, kind: LabelKind | None = None) -> list[PrecisionCurve]:
        """Return what each `min_precision` delivers on held-out images, for all labels or for `label`."""
        return self._request(PrecisionCurves, "GET", "precision", {"label": label, "kind": kind}).curves

    # Curation

    def iter_findings(
        self,
        *,
        finding: Literal["wrong", "missing"] | None = None,
        label: str | None = None,
        min_score: float = 0,
        **filters: Unpack[Filters],
    ) -> Iterator[Finding]:
        """Yield the audit's findings, most certain first."""
        parameters = {"finding": finding, "label": label, "min_score": min_score, "top_k": _PAGE_SIZE, **filters}
        return self._iter_pages(Page[Finding], "audit", parameters)

    def list_questions(
        self, top_k: int = 20, label: str | None = None, **filters: Unpack[Filters]
    ) -> list[ReviewQuestion]:
        """Return the first `top_k` questions of the review queue."""
        return self._request(Page[ReviewQuestion], "GET", "review", {"top_k": top_k, "label": label, **filters}).results

    def iter_duplicates(self, **filters: Unpack[Filters]) -> Iterator[DuplicateGroup]:
        """Yield the groups of copies, largest first."""
        return self._iter_pages(Page[DuplicateGroup], "duplicates", {"top_k": _PAGE_SIZE, **filters})

    def resolve_duplicates(self, keep: str, remove: Names) -> LibraryImage:
        """Give `keep` the labels of the images in `remove`, and delete those from the library."""
        body = {"keep": keep, "remove": _list_names(remove)}
        return self._request(LibraryImage, "POST", "duplicates/resolve", json=body)

    def preview_write(
        self,
        *,
        min_precision: float | None = None,
        label: str | None = None,
        kind: LabelKind | None = None,
        **filters: Unpack[Filters],
    ) -> WritePreview:
        """Return what `tagloom write` would change on the matching images. With `label`, all ids of that label."""
        from tagloom.writing.preview import WritePreview

        parameters = {"min_precision": min_precision, "label": label, "kind": kind, **filters}
        return self._request(WritePreview, "GET", "write/preview", parameters)

    # The model

    def get_model(self) -> ModelCard:
        return self._request(ModelCard, "GET", "model")

    def get_state(self) -> ServiceState:
        return self._request(ServiceState, "GET", "state")

    def list_versions(self) -> list[ServiceVersion]:
        """Return the retained versions, newest first."""
        return self._request(Results[ServiceVersion], "GET", "versions").results

    def compare_versions(
        self,
        from_version: str | None = None,
        to_version: str | None = None,
        top_k: int | None = None,
        **filters: Unpack[Filters],
    ) -> VersionComparison:
        """Return what changes between two versions: by default the current one, and one that is not yet active."""
        parameters = {"from": from_version, "to": to_version, "top_k": top_k, **filters}
        return self._request(VersionComparison, "GET", "versions/compare", parameters)

    def activate_version(self, version: str, *, wait: bool = True) -> ServiceVersion:
        """Make a retained version current. With `wait`, return once it is served, however long its indexes take."""
        while True:
            result = self._request(ServiceVersion, "POST", f"versions/{_quote_segment(version)}/activate")
            if result.served or not (wait and result.current):
                return result

    def train_model(
        self, *, force: bool = False, activate: bool = True, wait: bool = True, poll_seconds: float = _POLL_SECONDS
    ) -> TrainingStatus:
        """Refit from the library, and serve the new version if `activate` is set.

        With `wait`, return once that is done, or raise `ServiceError`.
        """
        status = self._request(TrainingStatus, "POST", "train", {"force": force, "activate": activate})
        while wait and status.state == "running":
            time.sleep(poll_seconds)
            status = self._request(TrainingStatus, "GET", "train")
        if status.state == "failed":
            raise ServiceError(f"The training failed: {status.message}")
        return status

    def _iter_pages[Item](self, schema: type[Page[Item]], path: str, parameters: Mapping[str, Any]) -> Iterator[Item]:
        page = self._request(schema, "GET", path, parameters)
        yield from page.results
        while page.next is not None:
            page = self._request(schema, "GET", path, {**parameters, "after": page.next})
            yield from page.results

    def _request[Result: BaseModel](
        self, schema: type[Result], method: str, path: str, parameters: Mapping[str, Any] | None = None, **body: Any
    ) -> Result:
        content = self._read_content(self._send(method, path, parameters, **body))
        try:
            return schema.model_validate_json(content)
        except ValueError as error:
            raise ServiceError(f"The response to {method} /{path} is not a valid {schema.__name__}.") from error

    def _send(
        self,
        method: str,
        path: str,
        parameters: Mapping[str, Any] | None = None,
        images: Sequence[ImageInput] = (),
        **body: Any,
    ) -> httpx.Response:
        """Return a successful response whose body is unread. A 503 means that nothing was stored, so it is retried."""
        query = {
            name: value.isoformat() if isinstance(value, date) else value
            for name, value in (parameters or {}).items()
            if value is not None
        }
        deadline, backoff = time.monotonic() + self._retry_seconds, 0.25
        while True:
            with ExitStack() as open_files:
                files = [("file", (_get_filename(image), _open_image(image, open_files))) for image in images]
                request = self._http.build_request(method, path, params=query, files=files or None, **body)
                try:
                    response = self._http.send(request, stream=True)
                except httpx.HTTPError as error:
                    raise ServiceError(f"Cannot reach {self._http.base_url.netloc.decode()}: {error}") from error
            if response.is_success:
                return response
            failure = _create_error(response, self._read_content(response))
            retry_after = response.headers.get("Retry-After", "")
            delay = max(backoff, int(retry_after) if retry_after.isdecimal() else 0)
            if not isinstance(failure, BusyError) or time.monotonic() + delay > deadline:
                raise failure
            time.sleep(delay)
            backoff = min(2 * backoff, _MAX_RETRY_DELAY_SECONDS)

    @staticmethod
    def _read_content(response: httpx.Response) -> bytes:
        with closing(response):
            try:
                return response.read()
            except httpx.HTTPError as error:
                raise ServiceError(f"The response was interrupted: {error}") from error


def _create_error(response: httpx.Response, content: bytes) -> TagloomError:
    status = response.status_code
    is_problem = response.headers.get("Content-Type") == "application/problem+json"
    detail = json.loads(content)["detail"] if is_problem else f"HTTP {status} {response.reason_phrase}"
    if status == HTTPStatus.SERVICE_UNAVAILABLE:
        return BusyError(detail)
    if status == HTTPStatus.BAD_REQUEST and "TAGLOOM_ALLOWED_HOSTS" in detail:
        return ServiceError(detail)
    return _ERRORS_BY_STATUS.get(status, ServiceError)(detail) if is_problem else ServiceError(detail)


def _format_options(arguments: AnnotationArguments) -> dict[str, Any]:
    options = validate_options(**arguments)
    parameters = {name: getattr(options, name) for name in AnnotationArguments.__annotations__}
    parameters["tag"], parameters["label"] = parameters.pop("tags"), parameters.pop("labels")
    return parameters


def _iter_lines(response: httpx.Response) -> Iterator[str]:
    """Yield the lines of `response`. For a slow consumer, download the rest first, or the service would time out."""
    lines, consumer_seconds = response.iter_lines(), 0.0
    for line in lines:
        yielded_at = time.monotonic()
        yield line
        consumer_seconds = _LATENCY_DECAY * consumer_seconds + time.monotonic() - yielded_at
        if consumer_seconds > _SLOW_CONSUMER_SECONDS:
            with tempfile.TemporaryFile("w+", encoding="utf-8") as spool:
                spool.writelines(f"{line}\n" for line in lines)
                spool.seek(0)
                yield from spool


def _list_names(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _quote_segment(text: str) -> str:
    """Percent-encode one path segment. Dots are encoded too, since a URL parser would resolve `.` and `..`."""
    return quote(text, safe="").replace(".", "%2E")


def _get_filename(image: ImageInput) -> str:
    return "image" if isinstance(image, bytes) else escape_unstorable(Path(image).name)


def _open_image(image: ImageInput, open_files: ExitStack) -> Any:
    try:
        return image if isinstance(image, bytes) else open_files.enter_context(Path(image).open("rb"))
    except OSError as error:
        raise ImageError(f"{error.filename} cannot be read: {error.strerror}.") from error


def _split_batches(uploads: Iterable[ImageUpload]) -> Iterator[list[ImageUpload] | FileError]:
    """Group `uploads` within the batch limits. A file that cannot be sent yields an error in its position."""
    batch: list[ImageUpload] = []
    batch_bytes = 0
    for upload in uploads:
        image, error = upload.image, None
        try:
            with ExitStack() as open_files:
                byte_count = (
                    len(image) if isinstance(image, bytes) else _open_image(image, open_files).seek(0, os.SEEK_END)
                )
            if byte_count > MAX_IMAGE_BYTES:
                error = f"The file has {byte_count:,} bytes; the limit is {MAX_IMAGE_BYTES:,}."
        except ImageError as cause:
            byte_count, error = 0, str(cause)
        if batch and (error or len(batch) == MAX_BATCH_FILES or batch_bytes + byte_count > _TARGET_BATCH_BYTES):
            yield batch
            batch, batch_bytes = [], 0
        if error:
            yield FileError(filename=_get_filename(image), error=error)
        else:
            batch.append(upload)
            batch_bytes += byte_count
    if batch:
        yield batch
