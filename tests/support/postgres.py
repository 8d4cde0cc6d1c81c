"""A real PostgreSQL server on loopback. It has pgvector, which format-1 libraries used."""

import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psycopg

INSTALL_COMMAND = "micromamba create -y -p .tools/postgres -c conda-forge postgresql pgvector"

_PROGRAM_DIRECTORY = Path(__file__).resolve().parents[2] / ".tools" / "postgres" / "bin"
_NOBODY = 65534
# The server refuses to run as root.
_SERVER_USER: dict[str, Any] = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}


def find_programs() -> Path | None:
    """Return the project's own installation. The system's may lack pgvector."""
    return _PROGRAM_DIRECTORY if (_PROGRAM_DIRECTORY / "pg_ctl").exists() else None


class PostgresServer:
    def __init__(self, programs: Path, home: Path) -> None:
        self.home = home
        self.programs = _make_accessible(programs, home)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._run_program("initdb", "--username=tagloom", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")
        with (home / "data" / "postgresql.conf").open("a") as settings:
            settings.write(f"port = {self.port}\nlisten_addresses = '127.0.0.1'\nunix_socket_directories = ''\n")
            settings.write("fsync = off\njit = off\ndynamic_shared_memory_type = mmap\n")

    def start(self) -> None:
        self._run_program("pg_ctl", "start", "--wait", "--log", self.home / "log")

    def stop(self) -> None:
        """Stop without notifying clients, as in a crash."""
        self._run_program("pg_ctl", "stop", "--wait", "--mode=immediate")

    def reset_database(self) -> str:
        """Empty the one database, which is faster than creating another, and return its URL."""
        url = f"postgresql://tagloom@127.0.0.1:{self.port}/postgres"
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        return url

    def _run_program(self, program: str, *arguments: str | Path) -> None:
        environment = {"PGDATA": str(self.home / "data"), "PATH": os.defpath, "TZ": "GMT"}
        command = [self.programs / program, *arguments]
        result = subprocess.run(command, cwd=self.home, env=environment, capture_output=True, text=True, **_SERVER_USER)
        assert result.returncode == 0, result.stdout + result.stderr


@contextmanager
def run_postgres(programs: Path) -> Iterator[PostgresServer]:
    # The server's user may be unable to enter TMPDIR or pytest's temporary directory.
    with tempfile.TemporaryDirectory(prefix="pg", dir="/tmp") as home:
        if _SERVER_USER:
            os.chown(home, _NOBODY, _NOBODY)
        server = PostgresServer(programs, Path(home))
        server.start()
        try:
            yield server
        finally:
            server.stop()


def _make_accessible(programs: Path, home: Path) -> Path:
    """Return `programs`, or a copy of the installation in `home` if the server's user cannot execute them."""
    if subprocess.run(["test", "-x", programs / "postgres"], **_SERVER_USER).returncode == 0:
        return programs
    prefix = programs.parent
    for part in ("bin", "lib", "share"):
        shutil.copytree(prefix / part, home / part, symlinks=True)
    # The prefix is compiled in. Replace it, as conda does on installation, with a path of the same length.
    old_prefix = os.fsencode(prefix)
    for name in ("postgres", "initdb", "pg_ctl"):
        program = home / "bin" / name
        program.write_bytes(program.read_bytes().replace(old_prefix, os.fsencode(home).rjust(len(old_prefix), b"/")))
    subprocess.run(["chmod", "-R", "a+rX", home], check=True)
    return home / "bin"
