"""Refuse, before the work starts, a result that the machine cannot hold."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from tqdm import tqdm

_CGROUP, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By controller, for cgroup versions 2 and 1: the file of the limit, and the entry of memory.stat
# for what cannot be reclaimed.
_CGROUP_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def check_fits(num_bytes: float, what: str, remedy: str, *, device: Any = None) -> None:
    """Raise ``MemoryError`` if ``num_bytes`` is more than is free.

    Args:
        num_bytes: The size needed.
        what: The subject of the message, such as "4,000 draws of 11,175,370 weights".
        remedy: A sentence on what to change.
        device: The JAX or torch device that is to hold it, if that may not be the host.
    """
    free, where = _free_on(device), f" on {device}"
    if free is None:
        free, where = available_bytes(), ""
    if num_bytes > free:
        raise MemoryError(
            f"{what} would take {readable(num_bytes)}, but only {readable(free)} of memory is "
            f"free{where}. {remedy}"
        )


def available_bytes() -> int:
    """The host memory that is free, within a container's or job's limit, which psutil misses."""
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def _room_in_cgroups() -> Iterator[int]:
    """Under this process's own limit, and under that of each group above it."""
    own = dict(line.split(":", 2)[1:] for line in _words(_OWN_CGROUPS) if line.count(":") > 1)
    for controller, (limit_file, used) in _CGROUP_FILES.items():
        group = Path(own.get(controller, "").lstrip("/"))
        for folder in (_CGROUP / controller / part for part in (group, *group.parents)):
            limit = _words(folder / limit_file)
            if limit and limit[0].isdigit():
                yield max(0, int(limit[0]) - (_entry(folder / "memory.stat", used) or 0))


def _free_on(device: Any) -> int | None:
    """An accelerator's own free memory; None for a device that uses the host's."""
    if hasattr(device, "memory_stats"):
        stats = device.memory_stats() or {}
        return stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else None
    if device is None or device.type not in ("cuda", "xpu"):
        return None
    module = sys.modules["torch"].get_device_module(device)
    cached = module.memory_reserved(device) - module.memory_allocated(device)
    return module.mem_get_info(device)[0] + cached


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
