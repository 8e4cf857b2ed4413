"""A chain's length, and which of its draws are kept."""

from collections.abc import Iterator
from dataclasses import dataclass

from pp_bounded._arguments import whole

_WARMUP_BLOCKS = 50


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
