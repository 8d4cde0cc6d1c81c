"""A stand-in for an Immich server, and a driver that acts as its user.

The stand-in has the behaviour that was observed on Immich: small pages, search results without tags, and a delayed job
after each change of tags that loses a second change, or every change in a read-only library. In an external library,
that job replaces the `TagsList` of a real sidecar from the database, which a scan does not refresh. The same front end
can forward to a real server, so that injected faults apply to both.
"""

import base64
import hashlib
import json
import re
import secrets
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from email.message import Message
from email.parser import BytesParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import httpx

from tests.support.immich_sidecars import find_sidecar, read_tag_values, write_tags_list

type Reply = tuple[int, bytes]

_PAGE_SIZE = 7
_JOB_DELAY_SECONDS = 0.03
_IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".tif", ".heic", ".dng", ".cr2", ".nef"}
_UUID = "([0-9a-f-]{36})"


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    """After `/api/`."""
    headers: Message
    body: bytes


@dataclass
class _Asset:
    owner_id: str
    name: str
    content: bytes
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    updated_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    taken_at: str = "2020-01-01T00:00:00.000Z"
    exif: dict[str, Any] = field(default_factory=dict)
    tag_ids: list[str] = field(default_factory=list)
    sidecar_tag_ids: list[str] = field(default_factory=list)
    job_time: float | None = None
    library_id: str | None = None
    is_trashed: bool = False
    is_offline: bool = False
    is_locked: bool = False
    has_preview: bool = True
    duplicate_id: str | None = None
    path: Path | None = None
    """The file of an asset of an external library."""
    sidecar: Path | None = None
    """Its sidecar, as last discovered."""


class StandInImmich:
    """The state and the routes of one user's server."""

    def __init__(self) -> None:
        self.user_id = str(uuid.uuid4())
        self.admin_key = secrets.token_urlsafe()
        self.assets: dict[str, _Asset] = {}
        self.is_library_read_only = False
        self.external_library_id = str(uuid.uuid4())
        self.version = {"major": 4, "minor": 0, "patch": 1}
        self.job_delay_seconds = _JOB_DELAY_SECONDS
        self.is_queue_paused = False
        self.changes_to_lose = 0
        self.tags: dict[str, str] = {}
        self._keys = {self.admin_key: ["all"]}
        self._lock = threading.Lock()

    def __call__(self, request: Request) -> Reply:
        permissions = self._keys.get(request.headers.get("x-api-key", ""))
        if permissions is None:
            return 401, b'{"message":"Invalid API key"}'
        is_json = request.headers.get_content_type() == "application/json"
        body = json.loads(request.body) if is_json else {}
        routes: list[tuple[str, str | None, Callable[..., Any]]] = [
            ("GET api-keys/me", None, lambda: {"permissions": permissions}),
            ("GET server/version", None, lambda: self.version),
            ("POST api-keys", "all", lambda: self._create_key(body["permissions"])),
            ("GET users/me", "user.read", lambda: {"id": self.user_id}),
            ("POST search/metadata", "asset.read", lambda: self._search_assets(body)),
            ("POST assets", "asset.upload", lambda: self._upload_asset(request)),
            ("PUT assets", "asset.update", lambda: self._update_assets(body["ids"], body)),
            ("DELETE assets", "asset.delete", lambda: self._delete_assets(body)),
            (f"GET assets/{_UUID}", "asset.read", lambda id: self._format_asset(self._get_asset(id), with_tags=True)),
            (f"PUT assets/{_UUID}", "asset.update", lambda id: self._update_assets([id], body)),
            (rf"GET assets/{_UUID}/thumbnail\?size=preview", "asset.view", self._get_preview),
            ("GET tags", "tag.read", lambda: list(map(self._format_tag, self.tags))),
            ("PUT tags", "tag.create", lambda: list(map(self._create_tag, dict.fromkeys(body["tags"])))),
            (f"PUT tags/{_UUID}", "tag.update", lambda id: self._rename_tag(id, body["name"])),
            (f"DELETE tags/{_UUID}", "tag.delete", self._delete_tag),
            ("POST duplicates/resolve", "duplicate.delete", lambda: self._resolve_duplicates(body["groups"][0])),
            ("PUT tags/assets", "tag.asset", lambda: self._change_tags(body["assetIds"], body["tagIds"], [])),
            (f"DELETE tags/{_UUID}/assets", "tag.asset", lambda id: self._change_tags(body["ids"], [], [id])),
        ]
        if self.version["major"] >= 4:
            routes += [
                ("DELETE tags/assets", "tag.asset", lambda: self._change_tags(body["assetIds"], [], body["tagIds"]))
            ]
        for pattern, permission, handle in routes:
            if match := re.fullmatch(pattern, f"{request.method} {request.path}"):
                if permission and not {permission, "all"} & set(permissions):
                    return 403, json.dumps({"message": f"Missing required permission: {permission}"}).encode()
                with self._lock:
                    self._run_due_jobs()
                    try:
                        result = handle(*match.groups())
                    except KeyError:
                        return 400, b'{"message":"Not found or no asset.read access"}'
                    except FileNotFoundError:
                        return 404, b'{"message":"Asset media not found"}'
                return 200, result if isinstance(result, bytes) else json.dumps(result).encode()
        return 404, b'{"message":"Cannot find the route"}'

    def scan_library(self, directory: Path) -> dict[Path, str]:
        """Scan `directory` as a writable external library, and return the asset id of each file.

        A file at a new path is a new asset, and the asset of a missing file goes offline. Sidecars are read only for
        new and modified image files.
        """
        with self._lock:
            assets = {asset.path: asset for asset in self.assets.values() if asset.path}
            paths = sorted(path for path in directory.rglob("*") if path.suffix.lower() in _IMAGE_SUFFIXES)
            for path in paths:
                if path not in assets:
                    asset = _Asset(self.user_id, path.name, b"", library_id=self.external_library_id, path=path)
                    assets[path] = self.assets[asset.id] = asset
                    asset.sidecar = find_sidecar(path)
                if assets[path].content != path.read_bytes():
                    self._extract_metadata(assets[path])
            for path, asset in assets.items():
                if asset.is_offline == path.exists():
                    asset.is_offline = asset.is_trashed = not path.exists()
                    asset.updated_at = datetime.now(UTC)
            return {path: assets[path].id for path in paths}

    def refresh_sidecars(self) -> None:
        """Run the administrator's jobs that discover sidecars and extract metadata again."""
        self.finish_jobs()
        with self._lock:
            for asset in self.assets.values():
                if asset.path and asset.path.exists():
                    is_known = asset.sidecar and asset.sidecar.exists()
                    asset.sidecar = asset.sidecar if is_known else find_sidecar(asset.path)
                    self._extract_metadata(asset)

    def finish_jobs(self) -> None:
        with self._lock:
            self._run_due_jobs(float("inf"))

    def get_tag_values(self, asset_id: str) -> set[str]:
        return {self.tags[id] for id in self.assets[asset_id].tag_ids}

    def _extract_metadata(self, asset: _Asset) -> None:
        assert asset.path
        asset.content, asset.updated_at = asset.path.read_bytes(), datetime.now(UTC)
        values = read_tag_values(asset.path, asset.sidecar)
        asset.tag_ids = asset.sidecar_tag_ids = [self._create_tag(value)["id"] for value in dict.fromkeys(values)]

    def _run_due_jobs(self, now: float | None = None) -> None:
        for asset in self.assets.values():
            if asset.job_time and asset.job_time <= (now or time.monotonic()) and not self.is_queue_paused:
                asset.tag_ids = [id for id in asset.sidecar_tag_ids if id in self.tags]
                asset.job_time, asset.updated_at = None, datetime.now(UTC)
                if asset.path and asset.path.exists() and not self.is_library_read_only:
                    asset.sidecar = asset.sidecar or Path(f"{asset.path}.xmp")
                    write_tags_list(asset.sidecar, [self.tags[id] for id in asset.tag_ids])
                    self._extract_metadata(asset)

    def _get_asset(self, id: str) -> _Asset:
        if self.assets[id].is_locked:
            raise KeyError(id)
        return self.assets[id]

    def _rename_tag(self, id: str, name: str) -> None:
        old = self.tags[id]
        renamed = {key: value for key, value in self.tags.items() if f"{value}/".startswith(f"{old}/")}
        new = "/".join([*old.split("/")[:-1], name])
        self.tags |= {key: new + value.removeprefix(old) for key, value in renamed.items()}
        self._change_tags([key for key, asset in self.assets.items() if renamed.keys() & asset.tag_ids], [], [])

    def _delete_tag(self, id: str) -> None:
        ids = [key for key, value in self.tags.items() if f"{value}/".startswith(f"{self.tags[id]}/")]
        self._change_tags([key for key, asset in self.assets.items() if set(ids) & set(asset.tag_ids)], [], ids)
        self.tags = {key: value for key, value in self.tags.items() if key not in ids}

    def _resolve_duplicates(self, group: dict[str, Any]) -> None:
        kept_ids, trashed_ids = group["keepAssetIds"], group["trashAssetIds"]
        self._change_tags(kept_ids, [id for other in trashed_ids for id in self.assets[other].tag_ids], [])
        self._delete_assets({"ids": trashed_ids})
        for id in kept_ids + trashed_ids:
            self.assets[id].duplicate_id = None

    def _create_key(self, permissions: list[str]) -> dict[str, str]:
        self._keys[key := secrets.token_urlsafe()] = permissions
        return {"secret": key}

    def _search_assets(self, query: dict[str, Any]) -> dict[str, Any]:
        assert query.keys() <= {"filter", "orderBy", "cursor", "size", "withExif"}, "any other field is deprecated"
        assets = [asset for asset in self.assets.values() if self._matches_filter(asset, query["filter"])]
        end = int(query.get("cursor", 0)) + _PAGE_SIZE
        items = [self._format_asset(asset, with_tags=False) for asset in assets[end - _PAGE_SIZE : end]]
        return {"assets": {"items": items, "nextCursor": str(end) if end < len(assets) else None}}

    def _matches_filter(self, asset: _Asset, conditions: dict[str, Any]) -> bool:
        def is_in_branch(tag_id: str) -> bool:
            return any(f"{self.tags[id]}/".startswith(f"{self.tags[tag_id]}/") for id in asset.tag_ids)

        predicates: dict[str, Callable[[Any], bool]] = {
            "type": lambda condition: condition == {"eq": "IMAGE"},
            "updatedAt": lambda condition: asset.updated_at >= datetime.fromisoformat(condition["gte"]),
            "isOffline": lambda condition: asset.is_offline == condition["eq"],
            "tagIds": lambda condition: any(map(is_in_branch, condition["any"])),
            "or": lambda branches: any(self._matches_filter(asset, branch) for branch in branches),
        }
        return not asset.is_locked and all(predicates[name](condition) for name, condition in conditions.items())

    def _upload_asset(self, request: Request) -> dict[str, str]:
        form = BytesParser().parsebytes(f"Content-Type: {request.headers['content-type']}\n\n".encode() + request.body)
        file = next(part for part in form.walk() if part.get_filename())
        content = file.get_payload(decode=True)
        assert isinstance(content, bytes)
        asset = _Asset(self.user_id, file.get_filename(""), content)
        self.assets[asset.id] = asset
        return {"id": asset.id}

    def _delete_assets(self, body: dict[str, Any]) -> None:
        for id in body["ids"]:
            self.assets[id].is_trashed, self.assets[id].updated_at = True, datetime.now(UTC)

    def _update_assets(self, ids: list[str], body: dict[str, Any]) -> None:
        for asset in map(self._get_asset, ids):
            asset.taken_at = body.get("dateTimeOriginal", asset.taken_at)
            asset.duplicate_id = body.get("duplicateId", asset.duplicate_id)
            asset.exif |= body
            asset.updated_at = datetime.now(UTC)

    def _get_preview(self, id: str) -> bytes:
        if not self.assets[id].has_preview:
            raise FileNotFoundError
        return self.assets[id].content

    def _create_tag(self, value: str) -> dict[str, str]:
        if "/" in value:
            self._create_tag(value.rpartition("/")[0])
        tag_id = next((id for id, known in self.tags.items() if known == value), str(uuid.uuid4()))
        self.tags[tag_id] = value
        return self._format_tag(tag_id)

    def _change_tags(self, asset_ids: list[str], added_ids: list[str], removed_ids: list[str]) -> None:
        for asset in (self.assets[id] for id in asset_ids if id in self.assets and not self.assets[id].is_locked):
            asset.tag_ids = [id for id in dict.fromkeys(asset.tag_ids + added_ids) if id not in removed_ids]
            if self.changes_to_lose:
                self.changes_to_lose -= 1
            elif asset.job_time is None and not (asset.path and self.is_library_read_only):
                asset.sidecar_tag_ids = asset.tag_ids
            asset.job_time = time.monotonic() + self.job_delay_seconds

    def _format_tag(self, id: str) -> dict[str, str]:
        return {"id": id, "value": self.tags[id], "name": self.tags[id].rpartition("/")[2]}

    def _format_asset(self, asset: _Asset, *, with_tags: bool) -> dict[str, Any]:
        # In an external library the checksum is of the path. The thumbhash is of the pixels, which end the file.
        checksum = _compute_checksum(bytes(asset.path) if asset.path else asset.content)
        thumbhash = _compute_checksum(asset.content[-256:]) if asset.path else checksum
        return {
            "id": asset.id,
            "ownerId": asset.owner_id,
            "libraryId": asset.library_id,
            "originalFileName": asset.name,
            "originalPath": str(asset.path or f"/data/upload/{asset.id}.jpg"),
            "duplicateId": asset.duplicate_id,
            "checksum": checksum,
            "thumbhash": thumbhash[:8] if asset.has_preview else None,
            "updatedAt": asset.updated_at.isoformat(),
            "localDateTime": asset.taken_at,
            "fileCreatedAt": asset.taken_at,
            "fileModifiedAt": "2020-01-01T00:00:00.000Z",
            "isTrashed": asset.is_trashed,
            "isOffline": asset.is_offline,
            "exifInfo": {"fileSizeInByte": len(asset.content), "rating": None, "description": ""} | asset.exif,
        } | ({"tags": list(map(self._format_tag, asset.tag_ids))} if with_tags else {})

    def backdate_assets(self) -> None:
        """Make every asset's last change a day older than the next one."""
        for days, asset in enumerate(reversed(self.assets.values()), start=1):
            asset.updated_at -= timedelta(days=days)


def _compute_checksum(data: bytes) -> str:
    return base64.b64encode(hashlib.sha1(data).digest()).decode()


class ForwardingBackend:
    """Forwards requests to a real server, on which it creates a user. `admin_key` is that user's key."""

    def __init__(self, url: str, server_admin_key: str) -> None:
        self._url, self._server_admin = f"{url.rstrip('/')}/api/", {"x-api-key": server_admin_key}
        self._http = httpx.Client(base_url=self._url, trust_env=False, timeout=60)
        login = {"email": f"{uuid.uuid4()}@example.com", "password": secrets.token_urlsafe()}
        user = self._http.post("admin/users", json=login | {"name": "tagloom test"}, headers=self._server_admin)
        self._library_id = ""
        self._user_id = user.raise_for_status().json()["id"]
        with httpx.Client(base_url=self._url, trust_env=False, timeout=60) as session:
            session.post("auth/login", json=login).raise_for_status()
            self.admin_key: str = session.post("api-keys", json={"permissions": ["all"]}).json()["secret"]

    def __call__(self, request: Request) -> Reply:
        headers = {name: request.headers[name] for name in ("x-api-key", "content-type") if name in request.headers}
        response = self._http.request(request.method, request.path, content=request.body, headers=headers)
        return response.status_code, response.content

    def scan_library(self, directory: Path) -> dict[Path, str]:
        """As in the stand-in. The server must see the same file system."""
        library = {"ownerId": self._user_id, "importPaths": [str(directory)]}
        self._library_id = self._library_id or self._send_as_admin("POST", "libraries", library)["id"]
        self._send_as_admin("POST", f"libraries/{self._library_id}/scan")
        self.finish_jobs()
        query = {"filter": {"isOffline": {"eq": False}, "libraryId": {"eq": self._library_id}}, "size": 1000}
        response = self._http.post("search/metadata", json=query, headers={"x-api-key": self.admin_key})
        return {Path(asset["originalPath"]): asset["id"] for asset in response.json()["assets"]["items"]}

    def refresh_sidecars(self) -> None:
        for force in (False, True):
            self._send_as_admin("PUT", "jobs/sidecar", {"command": "start", "force": force})
            self.finish_jobs()

    def finish_jobs(self) -> None:
        idle_count = 0
        while idle_count < 3:
            time.sleep(0.3)
            counts = [queue["jobCounts"] for queue in self._send_as_admin("GET", "jobs").values()]
            idle_count = 0 if any(count["active"] or count["waiting"] for count in counts) else idle_count + 1

    def _send_as_admin(self, method: str, path: str, body: Any = None) -> Any:
        response = self._http.request(method, path, json=body, headers=self._server_admin).raise_for_status()
        return response.json() if response.content else None

    def close(self) -> None:
        self._http.request("DELETE", f"admin/users/{self._user_id}", json={"force": True}, headers=self._server_admin)
        self._http.close()


@dataclass
class ImmichServer:
    """The front end. `intercept` may return a reply of its own, or raise `ConnectionError` to drop the connection."""

    address: str = ""
    requests: list[Request] = field(default_factory=list)
    intercept: Callable[[Request], Reply | None] = lambda request: None

    @property
    def url(self) -> str:
        return f"immich+{self.address}"


@contextmanager
def run_immich(backend: Callable[[Request], Reply]) -> Iterator[ImmichServer]:
    """Serve `backend` on a free loopback port."""
    server = ImmichServer()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle(self) -> None:
            with suppress(ConnectionError):
                super().handle()

        def send_reply(self) -> None:
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            server.requests.append(
                request := Request(self.command, self.path.removeprefix("/api/"), self.headers, body)
            )
            status, content = server.intercept(request) or backend(request)
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            if status == 302:
                self.send_header("Location", content.decode())
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = do_DELETE = send_reply

        def log_message(self, format: str, *args: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http_server:
        server.address = f"http://127.0.0.1:{http_server.server_port}"
        threading.Thread(target=http_server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            http_server.shutdown()


class ImmichUser:
    """What a person does in Immich. Each method returns when the server's jobs have finished."""

    def __init__(self, http: httpx.Client, settle_seconds: float) -> None:
        self._http, self._settle_seconds = http, settle_seconds

    def request(self, method: str, path: str, body: Any = None) -> Any:
        response = self._http.request(method, path, json=body).raise_for_status()
        return response.json() if response.content else None

    def create_key(self, *permissions: str) -> str:
        return str(self.request("POST", "api-keys", {"permissions": permissions})["secret"])

    def upload_photos(self, contents: dict[str, bytes]) -> list[str]:
        """Upload files by name, and return their asset ids."""
        times = dict.fromkeys(("fileCreatedAt", "fileModifiedAt"), "2020-01-01T00:00:00.000Z")
        ids = [
            self._http.post("assets", data=times, files={"assetData": file}).raise_for_status().json()["id"]
            for file in contents.items()
        ]
        self._wait_until(ids, lambda asset: bool(asset["thumbhash"]))
        return ids

    def get_asset(self, asset_id: str) -> dict[str, Any]:
        return dict(self.request("GET", f"assets/{asset_id}"))

    def get_tags(self, asset_id: str) -> set[str]:
        return {tag["value"] for tag in self.get_asset(asset_id)["tags"]}

    def get_labels(self, asset_id: str) -> set[str]:
        """Return the tags without tagloom's companions."""
        return {value for value in self.get_tags(asset_id) if not value.startswith("tagloom/")}

    def get_tag_id(self, value: str) -> str:
        return str(self.request("PUT", "tags", {"tags": [value]})[0]["id"])

    def add_tags(self, values_by_asset: dict[str, list[str]]) -> None:
        with self._wait_for_update(list(values_by_asset)):
            for asset_id, values in values_by_asset.items():
                self.request(
                    "PUT", "tags/assets", {"tagIds": list(map(self.get_tag_id, values)), "assetIds": [asset_id]}
                )

    def remove_tag(self, asset_id: str, value: str) -> None:
        with self._wait_for_update([asset_id]):
            self.request("DELETE", f"tags/{self.get_tag_id(value)}/assets", {"ids": [asset_id]})

    def update_asset(self, asset_id: str, **fields: Any) -> None:
        with self._wait_for_update([asset_id]):
            self.request("PUT", f"assets/{asset_id}", fields)

    @contextmanager
    def _wait_for_update(self, asset_ids: list[str]) -> Iterator[None]:
        times = {id: self.get_asset(id)["updatedAt"] for id in asset_ids}
        yield
        self._wait_until(asset_ids, lambda asset: asset["updatedAt"] != times[asset["id"]])

    def _wait_until(self, asset_ids: list[str], condition: Callable[[dict[str, Any]], bool]) -> None:
        for id in asset_ids:
            deadline = time.monotonic() + 120
            while not condition(self.get_asset(id)):
                assert time.monotonic() < deadline, f"Immich did not process the asset {id}"
                time.sleep(0.02 + self._settle_seconds / 5)
        time.sleep(self._settle_seconds)
