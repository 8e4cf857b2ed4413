from types import SimpleNamespace

import pytest

from pp_bounded import _memory


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Stand-ins for Linux's files, on a host with 2 MiB free."""
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=2**21))
    monkeypatch.setattr(_memory, "_CGROUP", tmp_path)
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


def test_no_machine_holds_an_exabyte():
    with pytest.raises(MemoryError):
        _memory.check_fits(2**60, "The draws", "Thin them.")
