import pytest

from auricle.engine import host
from auricle.sizes import MiB


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/box",
            {"pod/memory.max": 512 * MiB, "pod/box/memory.max": "max", "pod/box/cpu.max": "90 100"},
        ),
        (
            "4:memory:/seen/from/outside\n3:cpu,cpuacct:/",
            {
                "memory/memory.limit_in_bytes": 512 * MiB,
                "cpu,cpuacct/cpu.cfs_quota_us": 20,
                "cpu,cpuacct/cpu.cfs_period_us": 100,
            },
        ),
    ],
)
def test_a_cgroup_limits_memory_and_cores(tmp_path, monkeypatch, membership, files):
    for name, content in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(host, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    assert (host.usable_memory_bytes(), host.usable_cores()) == (512 * MiB, 1)
