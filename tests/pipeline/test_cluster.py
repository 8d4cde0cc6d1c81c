"""`--scheduler`, on a real scheduler and real workers."""

import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
from distributed import Client

from tagloom.model import METHODS
from tagloom.repository import ModelRepository
from tagloom_training.demo import draw_collection
from tagloom_training.fitting.tasks import run_tasks
from tagloom_training.pipeline import train
from tagloom_training.pipeline.cluster import ClusterError, connect_cluster


class Cluster:
    def __init__(self, directory, stack):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.address, self._directory, self._stack = f"tcp://127.0.0.1:{port}", directory, stack
        self.scheduler = self._start("scheduler", "--port", str(port))

    def add_worker(self):
        return self._start(
            "worker", self.address, "--no-nanny", "--nthreads", "1", "--local-directory", self._directory
        )

    def _start(self, role, *arguments):
        local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *arguments, *local]
        process = self._stack.enter_context(subprocess.Popen(command, cwd=self._directory))
        self._stack.callback(process.kill)
        return process


@pytest.fixture
def cluster(tmp_path):
    with ExitStack() as stack:
        yield Cluster(tmp_path, stack)


def test_cluster_with_killed_worker_matches_local_training(cluster, tmp_path):
    killed_worker, _ = cluster.add_worker(), cluster.add_worker()
    table = draw_collection(tmp_path / "photos", 64)
    local = train(table, tmp_path / "local", features="color,edge").model

    with Client(cluster.address, timeout=60, set_as_default=False) as client:
        client.wait_for_workers(2)

        def count_finished_tasks():
            return client.run_on_scheduler(
                lambda dask_scheduler: sum(p.state_counts["memory"] for p in dask_scheduler.task_prefixes.values())
            )

        def kill_busy_worker():
            while count_finished_tasks() < 3:
                time.sleep(0.01)
            killed_worker.kill()

        threading.Thread(target=kill_busy_worker, daemon=True).start()
        finished = {}
        distributed = train(
            table,
            tmp_path / "distributed",
            features="color,edge",
            scheduler=cluster.address,
            progress=lambda stage, *_: (
                stage == "Reading the library" and finished.update(encoding=count_finished_tasks())
            ),
        ).model
        assert killed_worker.poll() is not None
        assert 0 < finished["encoding"] < count_finished_tasks(), "both encoding and tuning ran on the cluster"

    with ModelRepository.open(tmp_path / "local") as first, ModelRepository.open(tmp_path / "distributed") as other:
        features = first.library.read_collection(local.manifest.extractors).features
        np.testing.assert_equal(other.library.read_collection(local.manifest.extractors).features, features)
    assert distributed.manifest.hyperparameters == local.manifest.hyperparameters
    for method in METHODS:
        np.testing.assert_allclose(
            distributed.predict_scores(features, method), local.predict_scores(features, method), atol=1e-4
        )


def test_large_arguments_survive_worker_loss_and_scheduler_loss_raises(cluster, tmp_path):
    cluster.add_worker()
    cluster.add_worker()

    def compute_sum(numbers, marker):
        if not marker.exists():
            marker.touch()
            os._exit(1)
        return numbers.sum()

    def kill_scheduler():
        with connect_cluster(cluster.address):
            numbers = np.ones(100_000)
            assert run_tasks([partial(compute_sum, numbers, tmp_path / "died")]) == [100_000]
            threading.Timer(0.3, cluster.scheduler.kill).start()
            run_tasks([partial(time.sleep, 30)] * 2)

    with pytest.raises(ClusterError, match="Train again"):
        kill_scheduler()
    assert (tmp_path / "died").exists()


def test_bucket_is_encoded_on_the_cluster(cluster, bucket, photos, repository, decoded_images):
    cluster.add_worker()
    shutil.copytree(photos, bucket / "photos")
    result = train("s3://album", repository.path, features="moments", tags_from="text", scheduler=cluster.address)
    assert (result.tally.encoded, decoded_images) == (20, [])
    assert repository.library.get_entry("photos/0.jpg").tags
