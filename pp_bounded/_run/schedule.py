"""The course of a mixture's chain: its length, its kept draws, and when it counts as lost."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pp_bounded._arguments import whole
from pp_bounded._sampler.averages import Tally

_WARMUP_BLOCKS = 50
_WITNESS_VALUES = 2**22


@dataclass(frozen=True)
class Schedule:
    """A chain's length, with the meanings that NumPyro's ``MCMC`` gives these names."""

    num_warmup: int
    num_samples: int
    thinning: int = 1

    def __post_init__(self) -> None:
        whole("num_warmup", self.num_warmup, 0)
        whole("num_samples", self.num_samples, whole("thinning", self.thinning))

    @property
    def kept(self) -> int:
        return self.num_samples // self.thinning

    @property
    def length(self) -> int:
        return self.num_warmup + self.num_samples

    def blocks(self, done: int) -> Iterator[tuple[int, int | None]]:
        """After ``done`` transitions: how many to make next, and the draw that is then kept."""
        unkept = self.length - self.kept * self.thinning
        block = -(-unkept // _WARMUP_BLOCKS)
        while done < self.length:
            count = min(block, unkept - done) if done < unkept else self.thinning
            done += count
            yield count, (done - unkept) // self.thinning - 1 if done > unkept else None


def watched_draws(kept: int, size: int) -> list[int]:
    """The draws, of ``size`` parameters each, on which the overlap of regions is measured."""
    count = min(max(_WITNESS_VALUES // size, 1), 200, kept)
    return np.linspace(kept - 1, 0, count).astype(int).tolist()


def check_survived(tally: Tally) -> None:
    if (share := float(tally.mean("diverging"))) > 0.5:
        raise FloatingPointError(
            f"Its chain blew up: {share:.0%} of the proposals diverged. Lower the step size."
        )
