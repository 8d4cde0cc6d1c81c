import time

import numpy as np
import pytest

from tagloom.encoders import DEFAULT_ENCODER
from tagloom.encoders.runtime import ThreadingPolicy, import_onnx_runtime, open_session
from tagloom.encoders.siglip.transformer import quantize_weights
from tests.support.sample_files import make_image


@pytest.fixture(scope="module")
def patches():
    return DEFAULT_ENCODER.image.extract_patches(make_image(320, 240, grain=12))


@pytest.fixture(scope="module")
def serial_output(graph_path, patches):
    return open_session(graph_path, 1)(patches)


@pytest.mark.parametrize("thread_count", [2, 3])
def test_output_is_independent_of_the_thread_count(graph_path, patches, serial_output, thread_count):
    np.testing.assert_array_equal(open_session(graph_path, thread_count)(patches), serial_output)


def test_output_equals_that_of_the_non_saturating_kernel(graph_path, patches, serial_output):
    onnxruntime = import_onnx_runtime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", "1")
    output = onnxruntime.InferenceSession(graph_path, options).run(None, {"patches": patches})
    np.testing.assert_array_equal(output, serial_output)


def test_no_pair_of_weights_can_overflow_int16():
    levels, _ = quantize_weights(np.random.default_rng(0).uniform(-1, 1, (64, 768)))
    pairs = levels.astype(int).reshape(-1, 2, 64)
    assert 255 * max(pairs.clip(0).sum(axis=1).max(), (-pairs).clip(0).sum(axis=1).max()) in range(32_000, 2**15)


@pytest.fixture
def clock(monkeypatch):
    """Replaces the wall and CPU clocks, so that the machine's load cannot affect a test."""
    seconds = {"wall": 100.0, "cpu": 0.0}
    monkeypatch.setattr(time, "monotonic", lambda: seconds["wall"])
    monkeypatch.setattr(time, "process_time", lambda: seconds["cpu"])
    return seconds


def simulate_run(policy, clock, cpu_seconds):
    """Return whether a run of one second may be parallel."""
    with policy.track_run() as is_parallel:
        clock["wall"] += 1
        clock["cpu"] += cpu_seconds
    return is_parallel


def test_overlapping_runs_are_serial_until_the_backoff_ends(clock):
    policy = ThreadingPolicy(thread_count=2)
    with policy.track_run() as is_first_parallel, policy.track_run() as is_second_parallel:
        assert (is_first_parallel, is_second_parallel) == (True, False)
    assert [simulate_run(policy, clock, cpu_seconds=2) for _ in range(5)] == [False, True, True, True, True]


def test_repeatedly_contended_runs_are_serial_until_the_backoff_ends(clock):
    policy = ThreadingPolicy(thread_count=2)
    assert [simulate_run(policy, clock, cpu_seconds=1) for _ in range(6)] == [True, True, True, False, False, True]
