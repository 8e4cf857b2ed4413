"""Refuse, before the work starts, a result that the machine cannot hold."""

from pathlib import Path

import psutil
from tqdm import tqdm

_CGROUP = Path("/sys/fs/cgroup")
# The files of cgroup versions 2 and 1: the limit, and the statistics with their entry for
# memory that cannot be reclaimed.
_CGROUP_FILES = [
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
]


def check_fits(num_bytes: float, what: str, remedy: str) -> None:
    """Raise ``MemoryError`` if ``num_bytes`` is more than is free.

    Args:
        num_bytes: The size needed.
        what: The subject of the message, such as "4,000 draws of 11,175,370 weights".
        remedy: A sentence on what to change.
    """
    free = available_bytes()
    if num_bytes > free:
        raise MemoryError(
            f"{what} would take {readable(num_bytes)}, but only {readable(free)} of memory is "
            f"free. {remedy}"
        )


def available_bytes() -> int:
    """The host memory that is free, within a container's limit, which psutil does not see."""
    bounds = [psutil.virtual_memory().available]
    for limit_file, statistics, used in _CGROUP_FILES:
        limit = _words(_CGROUP / limit_file)
        if limit and limit[0].isdigit():
            bounds.append(max(0, int(limit[0]) - (_entry(_CGROUP / statistics, used) or 0)))
    return min(bounds)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _entry(path: Path, name: str) -> int | None:
    words = _words(path)
    return int(words[words.index(name) + 1]) if name in words else None


def readable(num_bytes: float) -> str:
    return tqdm.format_sizeof(num_bytes, "B")
