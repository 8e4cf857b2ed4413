from types import SimpleNamespace

import pytest

from pp_bounded import _memory


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Stand-ins for Linux's files, on a host with 2 MiB free."""
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=2**21))
    monkeypatch.setattr(_memory, "_CGROUP", tmp_path)
    monkeypatch.setattr(_memory, "_OWN_CGROUPS", tmp_path / "own")
    return tmp_path


def test_only_more_than_is_free_is_refused(machine):
    (machine / "memory.max").write_text("max\n")
    _memory.check_fits(2**21, "The draws", "Thin them.")
    with pytest.raises(MemoryError, match=r"The draws would take 3\.22GB.* 2\.10MB.*Thin them"):
        _memory.check_fits(3 * 2**30, "The draws", "Thin them.")


def test_a_containers_limit_counts_but_its_file_cache_does_not(machine):
    (machine / "memory.max").write_text("5000\n")
    (machine / "memory.stat").write_text("anon 1000\nfile 3000\n")
    assert _memory.available_bytes() == 4000


@pytest.mark.parametrize(
    ("line", "root", "limit", "used"),
    [
        ("0::", "", "memory.max", "anon"),
        ("4:memory:", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_limit_on_a_parent_group_counts(machine, line, root, limit, used):
    (machine / "own").write_text(f"7:cpu:/other\n{line}/job/step/task\n")
    for group, size in [("job", 5000), ("job/step", 9000), ("job/step/task", "max")]:
        (machine / root / group).mkdir(parents=True)
        (machine / root / group / limit).write_text(f"{size}\n")
        (machine / root / group / "memory.stat").write_text(f"{used} 1000\n")
    assert _memory.available_bytes() == 4000


def test_what_an_accelerator_holds_is_compared_with_its_own_memory(machine):
    gpu = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 2**30, "bytes_in_use": 2**29})
    _memory.check_fits(2**29, "The draws", "Thin them.", device=gpu)
    with pytest.raises(MemoryError, match="537MB of memory is free on"):
        _memory.check_fits(2**29 + 1, "The draws", "Thin them.", device=gpu)
    with pytest.raises(MemoryError, match=r"2\.10MB"):
        _memory.check_fits(
            2**29, "The draws", "", device=SimpleNamespace(memory_stats=lambda: None)
        )


def test_no_machine_holds_an_exabyte():
    with pytest.raises(MemoryError):
        _memory.check_fits(2**60, "The draws", "Thin them.")
