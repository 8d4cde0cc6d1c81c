"""Runs `tagloom train` in a child process of the service."""

import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from tagloom.api.observability import log_event
from tagloom.api.reloader import ModelReloader
from tagloom.errors import ConflictError, StorageError, TagloomError
from tagloom.repository import ModelRepository, TrainingStatus
from tagloom.settings import ENVIRONMENT_PREFIX

_NICE_INCREMENT = 10
_STOP_TIMEOUT_SECONDS = 5
_POLL_SECONDS = 0.05
_KEY_VARIABLES = (f"{ENVIRONMENT_PREFIX}API_KEY", f"{ENVIRONMENT_PREFIX}READ_ONLY_API_KEY")


class TrainingRunner:
    """Progress is read from the repository, so it includes trainings started by the command line or by a replica."""

    def __init__(self, repository: ModelRepository, reloader: ModelReloader, database_url: str | None) -> None:
        self._repository, self._reloader = repository, reloader
        self._environment = {name: value for name, value in os.environ.items() if name not in _KEY_VARIABLES}
        if database_url:
            self._environment[f"{ENVIRONMENT_PREFIX}DATABASE_URL"] = database_url
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._status_override: tuple[TrainingStatus, TrainingStatus] | None = None
        """A stored status, and the failure to report instead while that status is unchanged."""

    def start_training(self, *, force: bool, activate: bool) -> TrainingStatus:
        """Run `tagloom train` without a source. Raises ConflictError if a training is running."""
        with self._lock:
            if self.get_status().state == "running":
                raise ConflictError("A training is already running.")
            # -P: a directory named `tagloom` in the working directory must not shadow the package.
            command = [sys.executable, "-P", "-m", "tagloom", "train", f"--out={self._repository.path}"]
            if force:
                command.append("--force")
            if not activate:
                command.append("--no-activate")
            try:
                # A file, not a pipe: the training's workers may outlive it and would hold a pipe open.
                stderr = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `_wait_for_exit`
                self._process = process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=stderr,
                    env=self._environment,
                )
            except OSError as error:
                raise StorageError(f"The training process cannot be started: {error.strerror}.") from error
            self._status_override = None
            _lower_priority(process.pid)
            threading.Thread(target=self._wait_for_exit, args=[process, stderr], name="training", daemon=True).start()
            log_event(logging.INFO, "training started", pid=process.pid)
            return TrainingStatus(state="running", stage="Starting")

    def get_status(self) -> TrainingStatus:
        """Return the status of the latest training. If its version is current, it is `done` once that is served."""
        with self._lock:
            status = self._repository.get_training_status()
            if self._process and status.state != "running":
                return TrainingStatus(state="running")
            if self._status_override and self._status_override[0] == status:
                return self._status_override[1]
        is_unserved = status.state == "done" and status.version != self._reloader.served.version
        if is_unserved and status.version == self._repository.get_current_version():
            if (failure := self._reloader.load_failure) and failure.version == status.version:
                return TrainingStatus(state="failed", version=status.version, message=failure.reason)
            return TrainingStatus(state="running", stage="Loading the new version", version=status.version)
        return status

    def close(self) -> None:
        """Terminate the training that this service started. The next training resumes its work."""
        if process := self._process:
            process.terminate()
            try:
                process.wait(_STOP_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()

    def _wait_for_exit(self, process: subprocess.Popen[bytes], stderr: IO[bytes]) -> None:
        while (exit_code := process.poll()) is None:
            time.sleep(_POLL_SECONDS)
            self._reloader.request_poll()  # Loading the new version overlaps with the process's last steps.
        self._reloader.request_poll()
        log_event(logging.WARNING if exit_code else logging.INFO, "training ended", status=exit_code)
        with self._lock, stderr, suppress(TagloomError):
            self._process = None
            # The process may have failed before it could store its status.
            if exit_code and (status := self._repository.get_training_status()).state != "running":
                failure = TrainingStatus(state="failed", message=_read_error_message(exit_code, stderr))
                self._status_override = status, status if status.message == failure.message else failure


def _read_error_message(exit_code: int, stderr: IO[bytes]) -> str:
    if exit_code < 0:
        return f"The training was killed by signal {-exit_code}, possibly because memory ran out."
    stderr.seek(0)
    text = stderr.read().decode(errors="replace").strip()
    _, separator, message = f"\n{text}".rpartition("\nerror: ")
    return message if separator else text.rpartition("\n")[2]


def _lower_priority(pid: int) -> None:
    """Give the service precedence over process `pid`, both for CPU time and with the OOM killer."""
    if sys.platform != "win32":
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, pid, os.getpriority(os.PRIO_PROCESS, 0) + _NICE_INCREMENT)
        with suppress(OSError):
            Path(f"/proc/{pid}/oom_score_adj").write_text("1000")
