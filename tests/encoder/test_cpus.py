import math
import os
import subprocess
import sys

import pytest

from tagloom.cpus import get_cpu_quota

CGROUP_V1_FILES = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/pod/app", {"pod/cpu.max": "200000 100000\n", "pod/app/cpu.max": "max 100000\n"}, 2),
        ("0::/pod/app", {"pod/cpu.max": "200000 100000\n", "pod/app/cpu.max": "50000 100000\n"}, 0.5),
        (
            "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a",
            CGROUP_V1_FILES | {"cpu,cpuacct/cpu.cfs_quota_us": "300000\n"},
            3,
        ),
        ("4:cpu,cpuacct:/", CGROUP_V1_FILES | {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, math.inf),
    ],
)
def test_the_lowest_quota_applies(tmp_path, membership, files, quota):
    tree = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert get_cpu_quota(tmp_path) == quota


def test_a_system_without_control_groups_has_no_quota(tmp_path):
    assert get_cpu_quota(tmp_path) == math.inf


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no CPU affinity")
def test_affinity_limits_the_cpu_count():
    code = (
        "import os; from tagloom.cpus import get_cpu_count;"
        "os.sched_setaffinity(0, {min(os.sched_getaffinity(0))}); print(get_cpu_count())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1\n"
