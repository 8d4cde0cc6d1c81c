"""Downloads checkpoints, and keeps the graphs built from them. A graph is built once, and again if it is damaged."""

import io
import json
import os
import shutil
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

from tagloom.atomic_io import compute_checksum, create_file_lock, write_atomically
from tagloom.errors import EncoderError
from tagloom.progress import ProgressCallback

_CHECKSUMS_FILE = "checksums.json"


@dataclass(frozen=True)
class Checkpoint:
    """Published weights on the Hugging Face hub.

    Attributes:
        checksums: The name and SHA-256 of each file that is used.
        build_name: The cache directory of its graphs. Change it whenever an existing graph changes.
    """

    repository: str
    revision: str
    checksums: tuple[tuple[str, str], ...]
    build_name: str

    @property
    def build_directory(self) -> Path:
        root = os.environ.get("TAGLOOM_CACHE") or platformdirs.user_cache_dir("tagloom")
        return Path(root).expanduser() / self.build_name

    def fetch_file(self, name: str, progress: ProgressCallback) -> Path:
        """Return a verified copy of the file `name`, from the Hugging Face cache if possible."""
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # Read on import.
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import LocalEntryNotFoundError

        expected_checksum = dict(self.checksums)[name]
        with suppress(LocalEntryNotFoundError):
            path = Path(hf_hub_download(self.repository, name, revision=self.revision, local_files_only=True))
            if compute_checksum(path) == expected_checksum:
                return path
        self._remove_partial_downloads()
        try:
            # Forcing replaces a damaged copy, and skips half a minute of retries when there is no network.
            options = {"revision": self.revision, "force_download": True, "tqdm_class": _create_progress_bar(progress)}
            path = Path(hf_hub_download(self.repository, name, **options))
        except Exception as error:  # The hub, its HTTP client and its Xet client share no base class.
            raise EncoderError(
                f"The encoder {self.repository} is not in the cache and could not be downloaded: "
                f"{error.__cause__ or error}\n"
                "Check the network and try again, or train with `--features classic`, which downloads nothing."
            ) from error
        if compute_checksum(path) != expected_checksum:
            raise EncoderError(f"The download of {name} from {self.repository} has the wrong checksum. Try again.")
        return path

    def ensure_built(self, file_names: Sequence[str], build: Callable[[Path], None]) -> Path:
        """Return `build_directory`, after calling `build(output_directory)` if any of `file_names` is not intact."""
        directory = self.build_directory
        if _are_intact(directory, file_names):
            return directory
        staging_directory = directory.with_suffix(".partial")
        try:
            with create_file_lock(directory.with_suffix(".lock")):
                if _are_intact(directory, file_names):  # Another process built them while this one waited.
                    return directory
                shutil.rmtree(staging_directory, ignore_errors=True)
                staging_directory.mkdir()
                try:
                    build(staging_directory)
                    directory.mkdir(exist_ok=True)
                    checksums = _read_checksums(directory)
                    for path in list(staging_directory.iterdir()):
                        checksums[path.name] = _compute_crc32(path.replace(directory / path.name))
                    write_atomically(directory / _CHECKSUMS_FILE, json.dumps(checksums), mode=None)
                finally:
                    shutil.rmtree(staging_directory, ignore_errors=True)
        except OSError as error:
            raise EncoderError(
                f"The encoder cannot be built in {directory.parent}: {error}. "
                "Set TAGLOOM_CACHE to a writable directory with 700 MB free."
            ) from error
        return directory

    def _remove_partial_downloads(self) -> None:
        """The hub gives each attempt its own temporary file, and leaves it behind if the process is killed."""
        from huggingface_hub.constants import HF_HUB_CACHE

        for path in Path(HF_HUB_CACHE, f"models--{self.repository.replace('/', '--')}", "blobs").glob("*.incomplete"):
            with suppress(OSError):
                path.unlink()


def _read_checksums(directory: Path) -> dict[str, int]:
    try:
        return dict(json.loads((directory / _CHECKSUMS_FILE).read_bytes()))
    except OSError, ValueError, TypeError:
        return {}


def _are_intact(directory: Path, file_names: Sequence[str]) -> bool:
    checksums = _read_checksums(directory)
    try:
        return all(_compute_crc32(directory / name) == checksums.get(name) for name in file_names)
    except OSError:
        return False


def _compute_crc32(path: Path) -> int:
    """Every start verifies up to 500 MB, for which SHA-256 is too slow on CPUs without its instructions."""
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**18):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _create_progress_bar(progress: ProgressCallback) -> Any:
    """Return a tqdm class for the hub that draws nothing and reports megabytes to `progress`."""
    from huggingface_hub.utils.tqdm import tqdm

    class ProgressBar(tqdm):
        byte_count = 0  # The maximum over the bars: a Xet download has one for received and one for written bytes.

        def __init__(self, **options: Any) -> None:
            super().__init__(**{**options, "file": io.StringIO(), "disable": False})  # type: ignore[no-untyped-call]

        def display(self, *_: object, **__: object) -> None:
            if self.total:
                ProgressBar.byte_count = max(ProgressBar.byte_count, int(self.n))
                progress("Downloading the encoder (MB)", ProgressBar.byte_count // 10**6, int(self.total) // 10**6)

    return ProgressBar
