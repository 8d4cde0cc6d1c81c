"""A real S3 server on loopback: `rclone serve s3`."""

import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

INSTALL_COMMAND = "micromamba create -y -p .tools/rclone -c conda-forge rclone"
PROGRAM = Path(__file__).resolve().parents[2] / ".tools" / "rclone" / "bin" / "rclone"

_KEY_ID, _SECRET_KEY = "test-key-id", "test-secret-key"


@contextmanager
def run_object_store(directory: Path) -> Iterator[dict[str, str]]:
    """Serve each subdirectory of `directory` as a bucket, and yield the whole AWS environment of a client."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [f"--addr=127.0.0.1:{port}", f"--auth-key={_KEY_ID},{_SECRET_KEY}", "--config=", "--dir-cache-time=0"]
    with subprocess.Popen([PROGRAM, "serve", "s3", directory, *options], env={}, stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_listening(port):
                assert process.poll() is None, "rclone did not start"
                time.sleep(0.05)
            yield {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
                "AWS_ACCESS_KEY_ID": _KEY_ID,
                "AWS_SECRET_ACCESS_KEY": _SECRET_KEY,
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "AWS_CONFIG_FILE": str(directory / "absent"),
                "AWS_SHARED_CREDENTIALS_FILE": str(directory / "absent"),
                "AWS_MAX_ATTEMPTS": "1",
                "no_proxy": "127.0.0.1",
            }
        finally:
            process.kill()


def _is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
