"""Random numbers from torch's global generator, which is the one that Pyro seeds for each chain."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pp_bounded._arguments import whole


class Noise:
    """See the sampler's ``Noise``. Single numbers are on the host, as in ``Namespace``."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self.uniform, self.jitter = _uniform(2)
        self._normal: tuple[int, Tensor] = (-1, like)
        self._at_wall: dict[int, np.float64] = {}
        self._seed: int | None = None

    def repeat(self, number: Any) -> "Noise":
        return Noise(self._like) if number else self

    def normal(self, step: Any) -> Tensor:
        if self._normal[0] != int(step):
            self._normal = int(step), torch.randn_like(self._like)
        return self._normal[1]

    def at_wall(self, contact: Any) -> np.float64:
        if int(contact) not in self._at_wall:
            self._at_wall[int(contact)] = max(_uniform(1)[0], np.float64(2**-54))
        return self._at_wall[int(contact)]

    def batch_key(self, step: Any) -> tuple[int, int]:
        if self._seed is None:
            self._seed = new_seed()
        return self._seed, int(step)


def _uniform(count: int) -> np.ndarray:
    return torch.rand(count, dtype=torch.float64, device="cpu").numpy()


def new_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


@contextmanager
def seeded(seed: int, *stream: int) -> Iterator[None]:
    """Seed torch's global generators for a while, and leave the caller's as they were."""
    sequence = np.random.SeedSequence(whole("seed", seed, 0), spawn_key=stream)
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    devices = range(torch.accelerator.device_count() if device else 0)
    with torch.random.fork_rng(devices, device_type=device.type if device else "cpu"):
        torch.manual_seed(int(sequence.generate_state(1, np.uint64)[0]))
        yield
