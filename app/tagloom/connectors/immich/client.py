"""A client for the part of Immich's HTTP API that tagloom uses."""

import base64
import hashlib
import os
import ssl
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import PurePosixPath
from typing import Annotated, Any
from urllib.parse import urlsplit

import httpx
from pydantic import AwareDatetime, BaseModel, StringConstraints, TypeAdapter, ValidationError
from pydantic.alias_generators import to_camel

from tagloom.connectors.source import ImageNotReadyError
from tagloom.errors import SourceError, UsageError
from tagloom.images import Fingerprint
from tagloom.metadata.capture import CaptureMetadata
from tagloom.metadata.fields import Keyword, KeywordSet, split_levels

API_KEY_VARIABLE = "IMMICH_API_KEY"
READ_PERMISSIONS = ("asset.read", "asset.view", "tag.read", "user.read")
WRITE_PERMISSIONS = (*READ_PERMISSIONS, "tag.create", "tag.asset")
UNDO_PERMISSIONS = ("asset.read", "tag.asset", "tag.read", "user.read")

SCHEME_PREFIX = "immich+"
_MIN_VERSION = (3, 2)
"""The first whose search has `filter` and `cursor`."""
_BULK_REMOVAL_VERSION = (4, 0)
_PAGE_SIZE = 1_000
"""Immich's maximum."""
_CONCURRENT_REQUESTS = 4
_TIMEOUT_SECONDS = 30.0
_RETRY_DELAYS_SECONDS = (1.0, 4.0)
_MAX_MESSAGE_LENGTH = 200

type _Id = Annotated[str, StringConstraints(pattern=r"^[\w-]+$")]
"""A UUID. It becomes part of request paths."""


class ImmichError(SourceError):
    """The Immich server cannot be reached, refuses the key, or gives an unexpected response."""


class _Response(BaseModel, frozen=True, alias_generator=to_camel):
    """Fields that tagloom does not use are ignored."""


class ImmichTag(_Response, frozen=True):
    id: _Id
    value: str
    """The levels of the hierarchy, joined by `/`."""

    @property
    def keyword(self) -> Keyword:
        return parse_tag_value(self.value)


class _Exif(_Response, frozen=True):
    latitude: float | None = None
    longitude: float | None = None
    file_size_in_byte: int | None = None
    make: str | None = None
    time_zone: str | None = None


class ImmichAsset(_Response, frozen=True):
    """One photo. Search results have no `tags`: only `ImmichClient.get_assets` fills them."""

    id: _Id
    owner_id: str
    checksum: str
    updated_at: AwareDatetime
    original_file_name: str
    original_path: str = ""
    library_id: str | None = None
    duplicate_id: str | None = None
    thumbhash: str | None = ""
    """None until Immich has read the file's metadata and generated its previews."""
    local_date_time: AwareDatetime | None = None
    file_created_at: AwareDatetime | None = None
    file_modified_at: AwareDatetime | None = None
    width: int | None = None
    height: int | None = None
    is_trashed: bool = False
    is_offline: bool = False
    exif_info: _Exif | None = None
    tags: tuple[ImmichTag, ...] = ()

    @property
    def display_name(self) -> str:
        return f"{self.original_file_name} ({self.id})"

    @property
    def keywords(self) -> KeywordSet:
        return KeywordSet(tag.keyword for tag in self.tags)

    @property
    def byte_count(self) -> int | None:
        return self.exif_info.file_size_in_byte if self.exif_info else None

    @property
    def file_names(self) -> tuple[str, ...]:
        return tuple(sorted({self.original_file_name, PurePosixPath(self.original_path).name} - {""}))

    @property
    def is_external(self) -> bool:
        """Whether its file is the user's own. `libraryId` is deprecated, and the checksum is then that of the path."""
        path_checksum = hashlib.sha1(f"path:{self.original_path}".encode(), usedforsecurity=False).digest()
        return self.library_id is not None or self.checksum == base64.b64encode(path_checksum).decode()

    @property
    def is_available(self) -> bool:
        return not (self.is_trashed or self.is_offline)

    @property
    def stamp(self) -> str:
        """Changes with the pixels or the file's size, and survives a move, which makes a new asset."""
        return f"immich {self.thumbhash} {self.byte_count}"

    @property
    def fingerprint(self) -> Fingerprint:
        """Derived from the asset's id, so that feedback survives regenerated previews and needs no download."""
        rendering = hashlib.sha256(f"{self.checksum} {self.thumbhash}".encode()).hexdigest()[:16]
        return Fingerprint(hashlib.sha256(f"immich asset {self.id}".encode()).hexdigest(), rendering)

    @property
    def capture(self) -> CaptureMetadata:
        exif, created, modified = self.exif_info or _Exif(), self.file_created_at, self.file_modified_at
        # Immich dates a photo without a capture time by its file. Photos copied together are not one event.
        is_file_time = (
            created and modified and abs((created - modified).total_seconds()) < 2 and not (exif.make or exif.time_zone)
        )
        taken_at = self.local_date_time.timestamp() if self.local_date_time and not is_file_time else None
        return CaptureMetadata(taken_at=taken_at, latitude=exif.latitude, longitude=exif.longitude)


class _AssetPage(_Response, frozen=True):
    items: list[ImmichAsset]
    next_cursor: str | None


class _SearchResult(_Response, frozen=True):
    assets: _AssetPage


class _ApiKey(_Response, frozen=True):
    permissions: frozenset[str]


class _Version(_Response, frozen=True):
    major: int
    minor: int


class _User(_Response, frozen=True):
    id: str


_TAGS, _ASSET, _SEARCH_RESULT = TypeAdapter(list[ImmichTag]), TypeAdapter(ImmichAsset), TypeAdapter(_SearchResult)


def normalize_immich_url(url: str) -> str:
    """Return the name under which `immich+http[s]://HOST[:PORT][/PATH]` is stored as a source."""
    # The URL is not repeated in the message, because it may contain a password or a key.
    error = UsageError(
        f"An Immich source is immich+https://HOST[:PORT], with no credentials or query. Set {API_KEY_VARIABLE}."
    )
    try:
        parts = urlsplit(url[len(SCHEME_PREFIX) :])
        _ = parts.port, httpx.URL(parts.geturl())
    except ValueError, httpx.InvalidURL:
        raise error from None
    if parts.scheme not in {"http", "https"} or not parts.hostname or "@" in parts.netloc or parts.query:
        raise error
    return f"{SCHEME_PREFIX}{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/').removesuffix('/api')}"


def format_tag_value(keyword: Keyword) -> str:
    """Join the levels with `/`, which has no escape. Within a level it becomes `|`, as in Immich's own imports."""
    return "/".join(level.replace("/", "|") for level in keyword)


def parse_tag_value(value: str) -> Keyword:
    """The inverse of `format_tag_value`."""
    return tuple(level.replace("|", "/") for level in split_levels(value, "/"))


def parse_tag_values(values: Iterable[str]) -> KeywordSet:
    return KeywordSet(map(parse_tag_value, values))


class ImmichClient:
    """The requests of one user to one server. Thread-safe. Every method can raise `ImmichError`."""

    def __init__(self, url: str, http: httpx.Client, permissions: Iterable[str]) -> None:
        self.url, self._http = url, http
        granted = self._request_json(TypeAdapter(_ApiKey), "GET", "api-keys/me").permissions
        if "all" not in granted and (missing := sorted(set(permissions) - granted)):
            raise ImmichError(
                f"The key in {API_KEY_VARIABLE} lacks these permissions: {', '.join(missing)}. "
                "Add them in Immich under Account Settings > API Keys."
            )
        self.user_id = self._request_json(TypeAdapter(_User), "GET", "users/me").id
        version = self._request_json(TypeAdapter(_Version), "GET", "server/version")
        if (version.major, version.minor) < _MIN_VERSION:
            raise ImmichError(f"{url} runs Immich {version.major}.{version.minor}. tagloom needs 3.2 or later.")
        self.can_remove_in_bulk = (version.major, version.minor) >= _BULK_REMOVAL_VERSION

    def iter_assets(self, conditions: Mapping[str, Any] | None = None) -> Iterator[ImmichAsset]:
        """Yield the user's images that meet `conditions`, trashed ones included. Partners' cannot be tagged."""
        query = {
            "filter": {"type": {"eq": "IMAGE"}, **(conditions or {})},
            "orderBy": {"direction": "asc"},  # Before Immich 4 a cursor is an offset, which new photos must not shift.
            "size": _PAGE_SIZE,
            "withExif": True,
        }
        seen_ids = set()
        while True:
            page = self._request_json(_SEARCH_RESULT, "POST", "search/metadata", query).assets
            for asset in page.items:
                if asset.owner_id == self.user_id and asset.id not in seen_ids:
                    seen_ids.add(asset.id)
                    yield asset
            if page.next_cursor is None:
                return
            query["cursor"] = page.next_cursor

    def get_assets(self, asset_ids: Iterable[str]) -> Iterator[ImmichAsset]:
        """Yield the assets with their tags, in order. Permanently deleted and locked assets are omitted."""

        def get_asset(asset_id: str) -> ImmichAsset | None:
            response = self._request("GET", f"assets/{asset_id}")
            if response.status_code in {HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND}:
                return None
            return self._parse_response(_ASSET, response)

        with ThreadPoolExecutor(_CONCURRENT_REQUESTS) as pool:
            yield from filter(None, pool.map(get_asset, asset_ids, buffersize=2 * _CONCURRENT_REQUESTS))

    def download_preview(self, asset_id: str) -> bytes:
        """Return the preview file. Raises `ImageNotReadyError` if Immich has not generated it."""
        response = self._request("GET", f"assets/{asset_id}/thumbnail?size=preview")
        if response.status_code in {HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND}:
            raise ImageNotReadyError("Immich has no preview of it yet")
        return self._check_status(response).content

    def get_tags(self) -> list[ImmichTag]:
        return self._request_json(_TAGS, "GET", "tags")

    def create_tags(self, values: Sequence[str]) -> list[ImmichTag]:
        """Create the tags that do not exist. The result is not aligned with `values`: match it by value."""
        return self._request_json(_TAGS, "PUT", "tags", {"tags": values})

    def add_tags(self, tag_ids: Sequence[str], asset_ids: Sequence[str]) -> None:
        """Add every tag to every asset. Success does not mean that Immich keeps them."""
        self._check_status(self._request("PUT", "tags/assets", {"tagIds": tag_ids, "assetIds": asset_ids}))

    def remove_tags(self, tag_ids: Sequence[str], asset_ids: Sequence[str]) -> None:
        """Remove every tag from every asset. More than one tag requires `can_remove_in_bulk`."""
        if len(tag_ids) > 1:
            self._check_status(self._request("DELETE", "tags/assets", {"tagIds": tag_ids, "assetIds": asset_ids}))
        else:
            self._check_status(self._request("DELETE", f"tags/{tag_ids[0]}/assets", {"ids": asset_ids}))

    def _request_json[T](self, adapter: TypeAdapter[T], method: str, path: str, body: Any = None) -> T:
        return self._parse_response(adapter, self._request(method, path, body))

    def _request(self, method: str, path: str, body: Any = None) -> httpx.Response:
        """Retry after a network error, 429 or 5xx. Every request that tagloom sends is idempotent."""
        delays = iter(_RETRY_DELAYS_SECONDS)
        while True:
            try:
                response = self._http.request(method, path, json=body)
                if not response.is_server_error and response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
                    return response
                cause = f"status {response.status_code}"
            except httpx.TimeoutException:
                cause = f"timeout after {_TIMEOUT_SECONDS:g} seconds"
            except httpx.RequestError as error:
                cause = self._redact_key(str(error)) or type(error).__name__
            if (delay := next(delays, None)) is None:
                raise ImmichError(f"The server {self.url} is unavailable: {cause}")
            time.sleep(delay)

    def _check_status(self, response: httpx.Response) -> httpx.Response:
        if response.is_success:
            return response
        if response.status_code == HTTPStatus.UNAUTHORIZED:
            raise ImmichError(f"The server {self.url} refuses the key in {API_KEY_VARIABLE} (status 401).")
        detail = (
            f"a redirect to {response.headers.get('location')}, which is not followed: use the final address"
            if response.is_redirect
            else response.text
        )
        raise ImmichError(
            f"{response.request.method} {response.request.url} failed with status {response.status_code}: "
            f"{self._redact_key(detail)[:_MAX_MESSAGE_LENGTH]}"
        )

    def _parse_response[T](self, adapter: TypeAdapter[T], response: httpx.Response) -> T:
        try:
            return adapter.validate_json(self._check_status(response).content)
        except ValidationError as error:
            first = error.errors()[0]
            raise ImmichError(
                f"{response.request.url} did not give a response of Immich's API "
                f"({'.'.join(map(str, first['loc'])) or 'body'}: {first['msg']}). Check the address."
            ) from None

    def _redact_key(self, text: str) -> str:
        return text.replace(self._http.headers["x-api-key"], "[key]")


@contextmanager
def connect_immich(url: str, permissions: Iterable[str]) -> Iterator[ImmichClient]:
    """Connect with the key in `IMMICH_API_KEY`, and raise `ImmichError` unless it has all of `permissions`.

    The key goes to the host in `url` only: redirects are not followed and proxy variables are ignored.
    """
    url, key = normalize_immich_url(url), os.environ.get(API_KEY_VARIABLE, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise UsageError(f"Set {API_KEY_VARIABLE} to an API key from Immich's Account Settings > API Keys.")
    with httpx.Client(
        base_url=f"{url.removeprefix(SCHEME_PREFIX)}/api/",
        headers={"x-api-key": key},
        timeout=_TIMEOUT_SECONDS,
        verify=ssl.create_default_context(),
        trust_env=False,
        follow_redirects=False,
    ) as http:
        yield ImmichClient(url, http, permissions)
