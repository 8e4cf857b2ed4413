"""The wall and the temperature of a chain's next cycle, from how its earlier cycles fared."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_WIDEST, _HOTTEST = 1.3, 4.0


class Verdict(NamedTuple):
    """On the end of a cycle.

    Attributes:
        accepted: Whether it is kept.
        misfit: Its loss on the training data, over the mode's.
        score: On held-out data, where lower is better. NaN if there is none.
    """

    accepted: float
    misfit: float
    score: float


class Cycle(NamedTuple):
    """One that has run: its settings, and then its ``Verdict``."""

    beta: float
    temperature: float
    accepted: float
    misfit: float
    score: float


class Search(NamedTuple):
    """Where it begins, and which of the two are the user's and so stay as they are.

    ``misfit`` is the one to steer for, if there is no held-out data.
    """

    beta: float
    temperature: float
    fixed_beta: bool
    fixed_temperature: bool
    misfit: float

    def next(self, done: Sequence[Cycle]) -> tuple[float, float]:
        if not done:
            return self.beta, self.temperature
        return self._by_fit(done[-1]) if math.isnan(done[-1].score) else self._by_score(done)

    def _by_fit(self, last: Cycle) -> tuple[float, float]:
        """The mode's fit shows how strongly it was regularised, and the draws are to match that."""
        beta = last.beta if last.accepted or self.fixed_beta else last.beta / 2
        if self.fixed_temperature:
            return beta, self.temperature
        factor = np.clip(self.misfit / np.nan_to_num(last.misfit, nan=np.inf), 0.5, 2) ** 2
        return beta, float(np.clip(last.temperature * factor, 1 / 64, _HOTTEST))

    def _by_score(self, done: Sequence[Cycle]) -> tuple[float, float]:
        """Move β by factors while that helps, then the temperature. After that, take the best."""
        beta, temperature = best_of(done)
        if not self.fixed_beta:
            tried = [cycle.beta for cycle in done]
            if beta == min(tried) or not any(cycle.accepted for cycle in done):
                return min(tried) / 2, temperature
            if beta == max(tried) and beta < 0.99 * _WIDEST:
                return min(2 * beta, _WIDEST), temperature
        if not self.fixed_temperature:
            tried = [cycle.temperature for cycle in done]
            if temperature == max(tried) and temperature < _HOTTEST:
                return beta, 4 * temperature
            if temperature == self.temperature and min(tried) > 0:
                return beta, 0.0
        return beta, temperature


def best_of(done: Sequence[Cycle]) -> tuple[float, float]:
    """The β and the temperature with the lowest mean score; without scores, the last."""
    if math.isnan(done[-1].score):
        return done[-1][:2]
    scores: dict[tuple[float, float], list[float]] = {}
    for cycle in done:
        scores.setdefault(cycle[:2], []).append(cycle.score)
    return min(scores, key=lambda pair: float(np.mean(scores[pair])))
