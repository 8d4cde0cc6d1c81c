"""`/annotate` against its peers, then the command line and Python. Run it on an idle machine.

python -m benchmarks.serving [--model DIR]... [--images 120] [--large 24] [--rounds 3] [--infinity PYTHON]

Every server receives the same distinct JPEGs, which no library holds. Each figure is the median of the rounds, in that
server's best configuration.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from functools import partial
from itertools import count, product
from pathlib import Path

import psutil

import tagloom
from benchmarks.peer_encoder import write_peer_graph, write_vit_b32_graph
from benchmarks.serving_peers import ServerConfiguration, configure_infinity, list_peer_configurations
from tagloom.cpus import get_cpu_count
from tagloom.encoders import DEFAULT_ENCODER, ENCODERS, FAST_ENCODER
from tagloom.features import DEFAULT_BLOCKS
from tagloom_training.demo import draw_collection
from tests.support.sample_files import make_image, save_to_bytes
from tests.support.server import RunningServer, run_tagloom

_CLIENT_COUNT = 4
_SMALL_SIZE, _LARGE_SIZE = (320, 240), (4000, 3000)
_IDLE_SECONDS = 1
"""The pause before the latency test: longer than the encoder stays single-threaded after concurrent requests."""
_TAGLOOM_COMMAND = [sys.executable, "-m", "tagloom"]


@dataclass(frozen=True)
class Workload:
    """The JPEG files of each phase. No two are equal."""

    warm_up: list[bytes]
    small: list[bytes]
    large: list[bytes]
    sequential: list[bytes]


@dataclass(frozen=True)
class Measurement:
    small_per_second: float
    large_per_second: float
    latency_seconds: float
    resident_megabytes: float
    start_seconds: float

    @property
    def rates(self) -> tuple[float, float, float]:
        """Images a second: small and large with concurrent clients, and small with one client."""
        return self.small_per_second, self.large_per_second, 1 / self.latency_seconds


def generate_workload(small_count: int, large_count: int) -> Workload:
    seeds = count()

    def generate_jpegs(image_count: int, size: tuple[int, int]) -> list[bytes]:
        return [save_to_bytes(make_image(*size, next(seeds), grain=12), "JPEG", quality=90) for _ in range(image_count)]

    return Workload(
        warm_up=generate_jpegs(2 * _CLIENT_COUNT, _SMALL_SIZE),
        small=generate_jpegs(small_count, _SMALL_SIZE),
        large=generate_jpegs(large_count, _LARGE_SIZE),
        sequential=generate_jpegs(max(1, small_count // 5), _SMALL_SIZE),
    )


def measure_server(configuration: ServerConfiguration, workload: Workload) -> Measurement:
    def time_request(server: RunningServer, content: bytes) -> float:
        start_time = time.perf_counter()
        configuration.send_image(server.client, content).raise_for_status()
        return time.perf_counter() - start_time

    def measure_throughput(server: RunningServer, contents: Sequence[bytes]) -> float:
        start_time = time.perf_counter()
        with ThreadPoolExecutor(_CLIENT_COUNT) as clients:
            list(clients.map(partial(time_request, server), contents))
        return len(contents) / (time.perf_counter() - start_time)

    launch_time = time.perf_counter()
    with configuration.start_server() as server:
        start_seconds = time.perf_counter() - launch_time
        _, small_rate, large_rate = (
            measure_throughput(server, contents) for contents in (workload.warm_up, workload.small, workload.large)
        )
        time.sleep(_IDLE_SECONDS)
        latency = statistics.median(time_request(server, content) for content in workload.sequential)
        process = psutil.Process(server.process.pid)
        byte_count = sum(member.memory_info().rss for member in (process, *process.children(recursive=True)))
    measurement = Measurement(small_rate, large_rate, latency, byte_count / 1e6, start_seconds)
    print(f"{configuration.name}: {measurement}", file=sys.stderr)
    return measurement


def measure_servers(
    servers: Mapping[str, Sequence[ServerConfiguration]], workload: Workload, round_count: int
) -> dict[str, Measurement]:
    """Measure the servers in alternation, so that a slow period of the machine does not affect only one of them.

    A configuration that has none of its server's best rates in the first round is not measured again.
    """
    rounds: dict[str, dict[ServerConfiguration, list[Measurement]]] = {}
    for name, configurations in servers.items():
        first_round = {configuration: measure_server(configuration, workload) for configuration in configurations}
        best_rates = select_best(list(first_round.values())).rates
        rounds[name] = {
            configuration: [measurement]
            for configuration, measurement in first_round.items()
            if any(rate == best_rate for rate, best_rate in zip(measurement.rates, best_rates, strict=True))
        }
    for _, by_configuration in product(range(round_count - 1), rounds.values()):
        for configuration, measurements in by_configuration.items():
            measurements.append(measure_server(configuration, workload))
    return {name: select_best(list(map(compute_median, rounds[name].values()))) for name in rounds}


def compute_median(rounds: Sequence[Measurement]) -> Measurement:
    """The best round would favour the server with the most configurations, and so the most attempts."""
    return Measurement(*map(statistics.median, zip(*map(astuple, rounds), strict=True)))


def select_best(measurements: Sequence[Measurement]) -> Measurement:
    """Return the best value of each field among one server's configurations."""
    small, large, latency, megabytes, start = zip(*map(astuple, measurements), strict=True)
    return Measurement(max(small), max(large), min(latency), min(megabytes), min(start))


def time_command(*arguments: str | Path) -> float:
    """Return the wall-clock seconds of a `tagloom` command."""
    start_time = time.perf_counter()
    subprocess.run([*_TAGLOOM_COMMAND, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_time


def measure_command_throughput(model_directory: Path, paths: Sequence[Path]) -> float:
    """Time `tagloom annotate` from its first line to its last, since the servers' rates exclude start-up too."""
    command = [*_TAGLOOM_COMMAND, "annotate", str(paths[0].parent), f"--model={model_directory}", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        times = [time.perf_counter() for _ in process.stdout or ()]
    if process.returncode or len(times) != len(paths):
        raise RuntimeError(f"tagloom annotate printed {len(times)} of {len(paths)} lines (status {process.returncode})")
    skipped_count = min(get_cpu_count(), len(times) - 1)  # The first results arrive together, one from each core.
    return (len(times) - skipped_count) / (times[-1] - times[skipped_count - 1])


def measure_python_throughput(model_directory: Path, paths: Sequence[Path]) -> float:
    tagger = tagloom.load(model_directory)
    start_time = time.perf_counter()
    return len(list(tagger.annotate_all(paths))) / (time.perf_counter() - start_time)


def train_models(output_directory: Path, image_count: int) -> list[Path]:
    """Train on drawn images with the default encoder, the fast one and none. Return the model directories."""
    table = draw_collection(output_directory / "drawn", image_count)
    classic_blocks = [block for block in DEFAULT_BLOCKS if block not in ENCODERS]
    variants = {encoder.name: [*classic_blocks, encoder.name] for encoder in (DEFAULT_ENCODER, FAST_ENCODER)}
    variants["classic"] = classic_blocks
    for name, blocks in variants.items():
        time_command("train", table, f"--out={output_directory / name}", f"--features={','.join(blocks)}")
    return [output_directory / name for name in variants]


def print_server_results(results: Mapping[str, Measurement], pairs: Iterable[tuple[str, str]]) -> None:
    """Print `results`, then the ratio of the rates for each of the `pairs` of names."""
    print(f"| server | small, images/s at {_CLIENT_COUNT} clients | 12 megapixels | one client, ms | MB | start, s |")
    print("| --- " * 6 + "|")
    for name, result in results.items():
        rates = f"{result.small_per_second:.1f} | {result.large_per_second:.1f} | {1000 * result.latency_seconds:.1f}"
        print(f"| {name} | {rates} | {result.resident_megabytes:.0f} | {result.start_seconds:.1f} |")
    for name, peer_name in pairs:
        rate_pairs = zip(results[name].rates, results[peer_name].rates, strict=True)
        ratios = " | ".join(f"{rate / peer_rate:.2f}x" for rate, peer_rate in rate_pairs)
        print(f"| {name} against {peer_name} | {ratios} | | |", flush=True)


def print_serverless_results(
    model_directory: Path, image_directory: Path, contents: Iterable[bytes], round_count: int
) -> None:
    image_directory.mkdir()
    for index, content in enumerate(contents):
        (image_directory / f"{index}.jpg").write_bytes(content)
    paths = sorted(image_directory.iterdir())
    print(f"\n| {model_directory.name}, with no server | result |\n| --- | --- |")
    for name, measure_throughput in (
        ("`tagloom annotate DIRECTORY`", measure_command_throughput),
        ("`annotate_all` in Python", measure_python_throughput),
    ):
        rate = statistics.median(measure_throughput(model_directory, paths) for _ in range(round_count))
        print(f"| {name} | {rate:.1f} small images/s |")
    single_image_seconds = time_command("annotate", paths[0], f"--model={model_directory}")
    print(f"| `tagloom annotate` on one photo | {single_image_seconds:.2f} s |")
    print(f"| `tagloom --help` | {min(time_command('--help') for _ in range(5)):.2f} s |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, action="append", help="a model directory; by default, three are trained")
    parser.add_argument("--library", type=int, default=5000, help="drawn images in each model that is trained")
    parser.add_argument("--images", type=int, default=120, help="small photos for each measurement")
    parser.add_argument("--large", type=int, default=24, help="12-megapixel photos for each measurement")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--infinity", type=Path, help="a Python with infinity-emb[server,torch,vision] and aiohttp")
    options = parser.parse_args()
    workload = generate_workload(options.images, options.large)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        model_directories = options.model or train_models(directory, options.library)
        models = {path.name: [ServerConfiguration(path.name, partial(run_tagloom, path))] for path in model_directories}
        peers = {
            "fp32 peer": list_peer_configurations(write_peer_graph(directory)),
            "ViT-B/32 peer": list_peer_configurations(write_vit_b32_graph(directory)),
            **({"infinity-emb": [configure_infinity(options.infinity)]} if options.infinity else {}),
        }
        servers = {**models, **peers, "starter": [ServerConfiguration("starter", run_tagloom)]}
        print(f"{get_cpu_count()} CPUs\n")
        print_server_results(measure_servers(servers, workload, options.rounds), product(models, peers))
        print_serverless_results(model_directories[0], directory / "photos", workload.small, options.rounds)


if __name__ == "__main__":
    main()
