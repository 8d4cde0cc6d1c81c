"""Reads request bodies within size and time limits. A declared length is checked before any byte is read."""

import asyncio
import codecs
import io
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from tempfile import SpooledTemporaryFile
from typing import BinaryIO, cast

from pydantic import BaseModel, JsonValue, ValidationError
from pydantic_core import from_json
from python_multipart.multipart import parse_options_header
from starlette.datastructures import FormData, Headers, UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from tagloom.api.executor import BoundedExecutor
from tagloom.api.observability import ServiceMetrics
from tagloom.api.problems import format_validation_error
from tagloom.errors import BusyError, StorageError, TooLargeError, UsageError
from tagloom.images.base64_encoding import decode_base64_image
from tagloom.limits import MAX_BASE64_BODY_BYTES, MAX_JSON_BYTES, MAX_LABELS_PER_REQUEST, MAX_UPLOAD_BYTES
from tagloom.settings import ServiceSettings

FILE_FIELD = "file"
IMAGE_KEY = "image"
"""In a JSON body, it takes the place of `FILE_FIELD`."""

_MAX_FORM_FIELDS = 3 * MAX_LABELS_PER_REQUEST
_MAX_FILE_MEMORY_BYTES = 2**20
"""A larger file is spooled to a temporary file."""
_MAX_BATCH_MEMORY_BYTES = 4 * 2**20
"""Shared equally by the files that a batch may have."""
_MIN_BYTES_PER_SECOND = 8 * 2**10
_MAX_JSON_VALUES = 200_000
_HEAD_BYTES = 64
_GZIP_SIGNATURE = b"\x1f\x8b\x08"
_EMPTY_BODIES = (b"", b"{}", b"null")


@dataclass(frozen=True, slots=True)
class Upload:
    """One uploaded file, with its own file position. Its methods may block, so only worker threads call them."""

    part: UploadFile

    @property
    def filename(self) -> str:
        return self.part.filename or ""

    def get_stream(self) -> BinaryIO:
        """Return the content as a seekable stream at offset 0."""
        self.part.file.seek(0)
        # Some codecs call fileno(), which would move a small SpooledTemporaryFile to disk.
        is_small = (self.part.size or 0) <= _MAX_FILE_MEMORY_BYTES
        return io.BytesIO(self.part.file.read()) if is_small else self.part.file

    def parse_json[Body: BaseModel](self, schema: type[Body]) -> Body:
        """Parse the content as JSON, whatever its declared type. Raises UsageError if it violates `schema`."""
        try:
            return schema.model_validate_json(self.get_stream().read().removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            raise UsageError(format_validation_error(error)) from None


@dataclass(frozen=True, slots=True)
class RequestBody:
    """A multipart form, a JSON object with the same fields, or a raw body as one unnamed file."""

    form: FormData

    @property
    def files(self) -> list[Upload]:
        return [Upload(cast("UploadFile", part)) for part in self.form.getlist(FILE_FIELD)]

    def get_values(self, name: str) -> list[str]:
        """Return the values of the text field `name`, in order."""
        return cast("list[str]", self.form.getlist(name))


class RequestBodyReader:
    """Accounts for the spool space that all pending uploads share. Only the event loop calls it."""

    def __init__(self, settings: ServiceSettings, metrics: ServiceMetrics) -> None:
        self._max_spool_bytes = settings.spool_megabytes * 2**20
        self._timeout = settings.upload_timeout_seconds
        self._used_bytes = 0
        self._time_stage = metrics.time_stage
        metrics.spool_bytes.set_function(lambda: self._used_bytes)

    @asynccontextmanager
    async def read_body(
        self,
        request: Request,
        executor: BoundedExecutor,
        *,
        max_bytes: int = MAX_UPLOAD_BYTES,
        max_files: int = 1,
        field_limits: Mapping[str, int] | None = None,
        allow_multipart: bool = True,
        allow_base64: bool = True,
    ) -> AsyncIterator[RequestBody]:
        """Reserve a queue slot and spool space for the duration of the block, and yield a body with at least one file.

        Args:
            request: The request, whose body is consumed.
            executor: The queue in which to reserve a slot.
            max_bytes: The limit on the whole body.
            max_files: The limit on `file` parts.
            field_limits: The permitted text fields, each with its limit in bytes.
            allow_multipart: If false, the body is raw whatever its content type.
            allow_base64: If false, a JSON object is a raw body. `allow_multipart=False` implies that.
        """
        if (encoding := request.headers.get("content-encoding", "").lower()) not in {"", "identity"}:
            raise _create_encoding_error(f"The body has 'Content-Encoding: {encoding[:100]}'")
        max_bytes = min(max_bytes, self._max_spool_bytes)
        reserved_bytes = 0

        def reserve_bytes(byte_count: int) -> None:
            nonlocal reserved_bytes
            if byte_count > max_bytes:
                raise TooLargeError(f"The request body exceeds the limit of {max_bytes:,} bytes.")
            extra_bytes = max(byte_count - reserved_bytes, 0)
            if self._used_bytes + extra_bytes > self._max_spool_bytes:
                raise BusyError(
                    f"Upload spool is full: {self._used_bytes:,} of {self._max_spool_bytes:,} bytes in use "
                    "(TAGLOOM_SPOOL_MEGABYTES)."
                )
            self._used_bytes += extra_bytes
            reserved_bytes += extra_bytes

        def release_bytes() -> None:
            self._used_bytes -= reserved_bytes

        async with AsyncExitStack() as resources:
            resources.callback(release_bytes)
            reserve_bytes(int(request.headers.get("content-length", 0)))
            resources.enter_context(executor.reserve_slot())
            chunks = await resources.enter_async_context(aclosing(self._receive_chunks(request, reserve_bytes)))
            media_type, _ = parse_options_header(request.headers.get("content-type"))
            try:
                with self._time_stage("upload"):
                    if allow_multipart and media_type.strip() == b"multipart/form-data":
                        parser = _StrictMultipartParser(request.headers, chunks, max_files, field_limits or {})
                        form = await parser.parse_form(resources)
                    else:
                        part, head = await _spool_raw_body(chunks, resources)
                        if head.startswith(_GZIP_SIGNATURE):
                            raise _create_encoding_error("The body is compressed with gzip")
                        form = FormData([(FILE_FIELD, part)])
                        # No image format starts with a brace, and a raw image may have any content type.
                        if allow_multipart and allow_base64 and head.startswith(b"{"):
                            job = partial(_parse_json_form, part, max_files, field_limits or {})
                            form = await executor.run_job(request, job)
            except OSError as error:
                raise StorageError(f"The upload cannot be spooled to TMPDIR: {error.strerror}.") from error
            yield RequestBody(form)

    async def process_json[Body: BaseModel, Result](
        self,
        request: Request,
        executor: BoundedExecutor,
        schema: type[Body],
        handler: Callable[[Body], Result],
        max_bytes: int = MAX_JSON_BYTES,
    ) -> Result:
        """Read a JSON body of at most `max_bytes`, then parse it as `schema` and call `handler`, in `executor`."""
        async with self.read_body(request, executor, max_bytes=max_bytes, allow_multipart=False) as body:
            return await executor.run_job(request, lambda: handler(body.files[0].parse_json(schema)))

    async def check_body_is_empty(self, request: Request) -> None:
        """Raise UsageError if a route that takes no body has one. Some clients always send `{}` or `null`."""
        error = UsageError(
            f"{request.method} {request.scope['route'].path_format} takes no body. Options belong in the query."
        )

        def check_size(byte_count: int) -> None:
            if byte_count > _HEAD_BYTES:
                raise error

        check_size(declared_bytes := int(request.headers.get("content-length", 0)))
        if declared_bytes or "transfer-encoding" in request.headers:
            async with aclosing(self._receive_chunks(request, check_size)) as chunks:
                if b"".join([chunk async for chunk in chunks]).translate(None, b" \t\r\n") not in _EMPTY_BODIES:
                    raise error

    async def _receive_chunks(self, request: Request, reserve_bytes: Callable[[int], None]) -> AsyncGenerator[bytes]:
        get_time = asyncio.get_running_loop().time
        deadline, received_bytes, has_more = get_time() + self._timeout, 0, True
        while has_more:
            try:
                async with asyncio.timeout_at(deadline):
                    message = await request.receive()
            except TimeoutError:
                detail = f"The upload stalled or was too slow for {self._timeout:g} s (TAGLOOM_UPLOAD_TIMEOUT_SECONDS)."
                raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, detail, {"Connection": "close"}) from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunk, has_more = message.get("body", b""), message.get("more_body", False)
            received_bytes += len(chunk)
            reserve_bytes(received_bytes)
            paused_at = get_time()
            yield chunk
            # The deadline advances in proportion to the bytes received, which enforces a minimum transfer rate.
            extension = len(chunk) / _MIN_BYTES_PER_SECOND + get_time() - paused_at
            deadline = min(deadline + extension, get_time() + self._timeout)


class _StrictMultipartParser(MultiPartParser):
    """Starlette's parser, except that it rejects unknown fields, invalid UTF-8 and a truncated body."""

    def __init__(
        self, headers: Headers, chunks: AsyncGenerator[bytes], max_files: int, field_limits: Mapping[str, int]
    ) -> None:
        super().__init__(headers, chunks, max_files=max_files, max_fields=_MAX_FORM_FIELDS)
        self.spool_max_size = min(_MAX_FILE_MEMORY_BYTES, _MAX_BATCH_MEMORY_BYTES // max_files)
        self._field_limits = field_limits
        self._text_bytes = 0
        self._is_complete = False

    async def parse_form(self, resources: AsyncExitStack) -> FormData:
        """Return the form. Its files are closed with `resources`."""
        try:
            form = await self.parse()
        except MultiPartException as error:
            raise HTTPException(HTTPStatus.BAD_REQUEST, f"Malformed multipart body: {error.message}") from error
        resources.push_async_callback(form.close)
        if not self._is_complete:
            raise HTTPException(HTTPStatus.BAD_REQUEST, "Malformed multipart body: the closing boundary is missing.")
        if FILE_FIELD not in form:
            raise UsageError(f"The form has no field {FILE_FIELD!r}.")
        return form

    def on_headers_finished(self) -> None:
        part = self._current_part
        options = parse_options_header(part.content_disposition)[1]
        name = options.get(b"name", b"").decode(errors="backslashreplace")
        _check_field_name(name, FILE_FIELD, self._field_limits)
        if name == FILE_FIELD:
            _check_file_count(self._current_files + 1, self.max_files)
        # Starlette tells a file from text by the presence of a filename. Here the field's name decides.
        if name != FILE_FIELD:
            part.content_disposition = b'form-data; name="%s"' % options[b"name"]
        elif b"filename" not in options:
            part.content_disposition = b'form-data; name="file"; filename=""'
        super().on_headers_finished()

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        part = self._current_part
        if part.file is None:
            self._text_bytes += end - start
            _check_field_size(part.field_name, len(part.data) + end - start, self._field_limits)
            if self._text_bytes > MAX_JSON_BYTES:
                raise TooLargeError(f"The form's text fields exceed the limit of {MAX_JSON_BYTES:,} bytes.")
        super().on_part_data(data, start, end)

    def on_part_end(self) -> None:
        try:
            self._current_part.data.decode()
        except UnicodeDecodeError as error:
            raise UsageError(f"The form field {self._current_part.field_name!r} is not valid UTF-8.") from error
        super().on_part_end()

    def on_end(self) -> None:
        self._is_complete = True


async def _spool_raw_body(chunks: AsyncIterator[bytes], resources: AsyncExitStack) -> tuple[UploadFile, bytes]:
    """Return the body, and its first bytes without a byte order mark or white space."""
    part = UploadFile(cast("BinaryIO", SpooledTemporaryFile(_MAX_FILE_MEMORY_BYTES)), size=0)  # noqa: SIM115
    resources.push_async_callback(part.close)
    head = b""
    async for chunk in chunks:
        head += chunk[: _HEAD_BYTES - len(head)]
        await part.write(chunk)
    await part.seek(0)  # Flushes the buffer, so that a full disk is reported here.
    return part, head.removeprefix(codecs.BOM_UTF8).lstrip()


def _parse_json_form(body: UploadFile, max_files: int, field_limits: Mapping[str, int]) -> FormData:
    """Convert a JSON object to the equivalent form, in which a list stands for a repeated field."""
    if (body.size or 0) > MAX_BASE64_BODY_BYTES:
        raise TooLargeError(f"A JSON body is limited to {MAX_BASE64_BODY_BYTES:,} bytes. Send a multipart form.")
    content = body.file.read().removeprefix(codecs.BOM_UTF8)
    if content.count(b",") > _MAX_JSON_VALUES:
        raise TooLargeError(f"The JSON body exceeds the limit of {_MAX_JSON_VALUES:,} values.")
    try:
        document: dict[str, JsonValue] = from_json(content, cache_strings=False)
    except ValueError as error:
        raise UsageError(f"Invalid JSON body: {error}.") from None
    del content
    values = {
        name: value if isinstance(value, list) else [value] for name, value in document.items() if value is not None
    }
    images = values.pop(IMAGE_KEY, [])
    fields: list[tuple[str, str | UploadFile]] = []
    for name, items in values.items():
        _check_field_name(name, IMAGE_KEY, field_limits)
        # A form has only text, so it carries objects as one JSON list.
        has_objects = any(isinstance(item, dict) for item in items) and field_limits[name] == MAX_JSON_BYTES
        for item in [json.dumps(items)] if has_objects else items:
            if not isinstance(text := "" if item is None else item, str):
                raise UsageError(f"Invalid {name}: expected a string or a list of strings.")
            _check_field_size(name, len(text.encode()), field_limits)
            fields.append((name, text))
    if not images or not all(isinstance(image, str) for image in images):
        raise UsageError(f"The JSON body needs the field {IMAGE_KEY!r}, with base64 or a base64 data URL.")
    _check_file_count(len(images), max_files)
    for image in images:
        content = decode_base64_image(cast("str", image))
        fields.append((FILE_FIELD, UploadFile(io.BytesIO(content), size=len(content))))
    return FormData(fields)


def _check_file_count(file_count: int, max_files: float) -> None:
    if file_count > max_files == 1:
        raise UsageError("This route takes one file; /annotate/batch and /images/batch take several.")
    if file_count > max_files:
        raise TooLargeError(f"The batch exceeds the limit of {max_files} files.")


def _check_field_name(name: str, file_field: str, field_limits: Mapping[str, int]) -> None:
    if name != file_field and name not in field_limits:
        expected = ", ".join(map(repr, [file_field, *field_limits]))
        raise UsageError(f"Unknown field {name[:100]!r}: expected {expected}. Options belong in the query.")


def _check_field_size(name: str, byte_count: int, field_limits: Mapping[str, int]) -> None:
    if byte_count > field_limits[name]:
        raise UsageError(f"The field {name!r} exceeds the limit of {field_limits[name]:,} bytes.")


def _create_encoding_error(cause: str) -> HTTPException:
    detail = f"{cause}, which the service does not decode. Send it uncompressed."
    return HTTPException(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, detail, {"Accept-Encoding": "identity"})
