"""Sends SIGKILL to tagloom's commands at random times, and checks that no acknowledged write is lost."""

import io
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

import httpx

from tagloom.annotation.tagger import Tagger
from tagloom.atomic_io import compute_checksum
from tagloom.connectors.files.provenance import ProvenanceIndex
from tagloom.connectors.reading import read_source
from tagloom.repository import ModelRepository
from tagloom_training.demo import draw_picture
from tagloom_training.pipeline import train
from tests.support.server import run_tagloom
from tests.support.uploads import get_tags

_SIDECAR = """<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description rdf:about="" xmlns:dc="http://purl.org/dc/elements/1.1/"><dc:subject><rdf:Bag>{}</rdf:Bag></dc:subject>
</rdf:Description></rdf:RDF></x:xmpmeta>"""
_PHOTOS_PER_TRAINING = 70
_PHOTOS_PER_WRITE = 60
_PHOTOS_PER_SYNC = 20
_CLIENT_COUNT = 3
_MAX_SERVING_SECONDS = 0.5
_POLL_SECONDS = 0.002

type Keywords = dict[str, set[str]]
"""File name or id -> the user's keywords."""


class CrashTrial:
    """A model directory, its source, and every write that tagloom acknowledged.

    Each `kill_` method returns whether the process was still running when it was killed, and raises `AssertionError`
    if anything was lost.
    """

    def __init__(self, directory: Path, seed: int = 0) -> None:
        self.uploads: Keywords = {}
        self.deleted_ids: set[str] = set()
        self._directory, self._model, self._source = directory, directory / "model", directory / "photos"
        self._rng = random.Random(seed)
        self._numbers = count()
        self._keywords = self._draw_photos(self._source, _PHOTOS_PER_TRAINING)
        self._permanent_names = set(self._keywords)
        # Estimates of how long each command works. A kill that comes too late halves the estimate.
        self._seconds = {"train": self._train_model(), "write": 0.5, "sync": 2.0}

    def kill_serving(self) -> bool:
        with run_tagloom(self._model, env={"TAGLOOM_DATABASE_URL": ""}) as server:
            self._send_edit(server.client)
            threads = [threading.Thread(target=self._send_edits, args=[server.client]) for _ in range(_CLIENT_COUNT)]
            for thread in threads:
                thread.start()
            time.sleep(self._rng.uniform(0, _MAX_SERVING_SECONDS))
            server.process.kill()
            for thread in threads:
                thread.join()
        self._check_library()
        return server.process.returncode == -signal.SIGKILL

    def kill_training(self) -> bool:
        for name in self._keywords.keys() - self._permanent_names:
            (self._source / name).unlink()
            (self._source / f"{name}.xmp").unlink(missing_ok=True)
            del self._keywords[name]
        self._keywords |= self._draw_photos(self._source, _PHOTOS_PER_TRAINING)
        was_killed = self._kill_training_command(["train", self._source, "--out", self._model, "--prune", "--force"])
        self._seconds["train"] = self._train_model()
        self._check_training_result()
        return was_killed

    def kill_sync(self) -> bool:
        self._keywords |= (added := self._draw_photos(self._source, _PHOTOS_PER_SYNC, is_tagged=False))
        arguments = ["sync", "--model", self._model, "--min-changes", "1", "--write", "--min-precision", "0"]
        was_killed = self._kill_training_command(arguments)
        self._check_user_keywords(self._source, self._keywords)
        subprocess.run(_build_command(arguments), check=True, capture_output=True)
        self._check_user_keywords(self._source, self._keywords)
        self._check_training_result()
        assert any((self._source / f"{name}.xmp").exists() for name in added if not added[name]), "nothing was written"
        return was_killed

    def kill_writing(self) -> bool:
        directory = self._directory / f"album-{next(self._numbers)}"
        keywords = self._draw_photos(directory, _PHOTOS_PER_WRITE, is_tagged=False)
        checksums = {name: compute_checksum(directory / name) for name in keywords}
        arguments = ["write", directory, "--model", self._model, "--min-precision", "0"]
        was_killed = self._kill_command(arguments, lambda: len(list(directory.glob("*.xmp"))) > _PHOTOS_PER_WRITE // 2)
        self._check_user_keywords(directory, keywords)
        subprocess.run(_build_command(arguments), check=True, capture_output=True)
        self._check_user_keywords(directory, keywords)
        assert {name: compute_checksum(directory / name) for name in keywords} == checksums
        self._check_library()
        return was_killed

    def _check_library(self) -> None:
        """Check that the current model answers, and that the library holds what was acknowledged."""
        with self._open_repository() as repository:
            assert Tagger(repository).annotate(self._source / min(self._permanent_names)).tags
            with repository.library.database.connect() as connection:
                assert connection.exec_driver_sql("PRAGMA integrity_check").scalar() == "ok"
            stored_tags = get_tags(repository.library)
            for id, tags in self.uploads.items():
                assert id in stored_tags, f"{id} was lost"
                assert tags <= set(stored_tags[id]), f"{id} lost a label"
                assert repository.library.get_thumbnail(id)
            assert not self.deleted_ids & stored_tags.keys()

    def _check_training_result(self) -> None:
        with self._open_repository() as repository:
            stored_tags = get_tags(repository.library)
            assert {name: set(stored_tags[name]) for name in self._keywords} == self._keywords
            history = repository.version_store.read_history()
            assert history is not None
            assert {path.name for path in (self._model / "versions").iterdir()} == set(history.all_versions)
        self._check_library()

    def _check_user_keywords(self, directory: Path, expected: Keywords) -> None:
        """Check that training would read exactly the user's keywords, and none of tagloom's."""
        with self._open_repository() as repository:
            listing = read_source(directory, provenance=ProvenanceIndex(repository.library.provenance.read_records()))
        assert not listing.problems, listing.problems
        assert {example.id: {label.name for label in example.labels} for example in listing.examples} == expected

    def _kill_training_command(self, arguments: list[object]) -> bool:
        with self._open_repository() as repository:
            was_killed = self._kill_command(arguments, repository.version_store.is_training)
            assert repository.get_training_status().state != "running"
        self._check_library()
        return was_killed

    def _kill_command(self, arguments: list[object], has_started: Callable[[], bool]) -> bool:
        """Start a command, and kill it at a random time after `has_started()` becomes true."""
        name = str(arguments[0])
        with (
            tempfile.TemporaryFile() as log,
            subprocess.Popen(_build_command(arguments), stdout=log, stderr=log) as process,
        ):
            while process.poll() is None and not has_started():
                time.sleep(_POLL_SECONDS)
            with suppress(subprocess.TimeoutExpired):
                process.wait(self._rng.uniform(0, self._seconds[name]))
            process.kill()
            log.seek(0)
            assert process.wait() in (0, -signal.SIGKILL), log.read()
        if process.returncode == 0:
            self._seconds[name] /= 2
        return process.returncode != 0

    def _send_edits(self, client: httpx.Client) -> None:
        with suppress(httpx.TransportError):
            while True:
                self._send_edit(client)

    def _send_edit(self, client: httpx.Client) -> None:
        number = next(self._numbers)
        image, tags, _ = draw_picture(number)
        image.save(stream := io.BytesIO(), "JPEG")
        id = f"uploads/{number}"
        client.post("/images", files={"file": stream.getvalue()}, data={"id": id, "tag": tags}).raise_for_status()
        self.uploads[id] = set(tags)
        client.post("/feedback", json={"id": id, "accept": ["seen"]}).raise_for_status()
        self.uploads[id].add("seen")
        if number % 3 == 0:
            del self.uploads[id]  # Until the response arrives, either state is valid.
            client.delete(f"/images/{id}").raise_for_status()
            self.deleted_ids.add(id)

    def _draw_photos(self, directory: Path, photo_count: int, *, is_tagged: bool = True) -> Keywords:
        """Save photos with keywords in sidecars. Unless `is_tagged`, half have one keyword and half no sidecar."""
        directory.mkdir(exist_ok=True)
        keywords = {}
        for index in range(photo_count):
            number = next(self._numbers)
            image, tags, _ = draw_picture(number)
            image.save(directory / f"{number}.jpg")
            keywords[f"{number}.jpg"] = words = set(tags if is_tagged else ["mine"][: index % 2])
            if words or is_tagged:
                items = "".join(f"<rdf:li>{word}</rdf:li>" for word in sorted(words))
                (directory / f"{number}.jpg.xmp").write_text(_SIDECAR.format(items), encoding="utf-8")
        return keywords

    def _train_model(self) -> float:
        """Train in this process, and return the seconds that it took."""
        start = time.monotonic()
        train(self._source, self._model, features="color,edge", prune=True, force=True, database_url="")
        return time.monotonic() - start

    def _open_repository(self) -> ModelRepository:
        return ModelRepository.open(self._model, database_url="")


def _build_command(arguments: list[object]) -> list[str]:
    return ["env", "TAGLOOM_DATABASE_URL=", sys.executable, "-m", "tagloom", *map(str, arguments)]
