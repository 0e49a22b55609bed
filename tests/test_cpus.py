import os

import pytest

from convserve.cpus import cpu_budget


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "200000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "9900000 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "350000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_the_budget_is_the_smaller_of_quota_and_affinity(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert cpu_budget(tmp_path) == expected


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/a/b/c\n", {"a/b/c/cpu.max": "max 100", "a/b/cpu.max": "800 100", "a/cpu.max": "300 100"}),
        ("5:cpuset:/x\n4:cpu,cpuacct:/a\n", {"cpu/a/cpu.cfs_quota_us": "300", "cpu/a/cpu.cfs_period_us": "100"}),
    ],
)
def test_the_least_of_nested_quotas_counts(tmp_path, monkeypatch, groups, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    for name, content in (files | {"groups": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert cpu_budget(tmp_path, tmp_path / "groups") == 3
