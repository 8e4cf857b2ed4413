"""The wall and the temperature of a chain's next cycle, from how its earlier cycles fared."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

_COLDEST, _HOTTEST = 1 / 64, 4.0
_HOTTER = (2.0, 8.0)


class Verdict(NamedTuple):
    """On the end of a cycle.

    Attributes:
        accepted: Whether it is kept.
        misfit: Its loss on the training data, over the mode's.
        score: On held-out data, where lower is better. NaN if there is none.
        error: The standard error of the difference between that and the mode's own score.
    """

    accepted: float
    misfit: float
    score: float = math.nan
    error: float = math.nan


class Cycle(NamedTuple):
    """One that has run: its settings, and then its ``Verdict``.

    ``steered`` says that its temperature followed the misfit, and was not chosen.
    """

    beta: float
    temperature: float
    steered: float
    accepted: float
    misfit: float
    score: float
    error: float


class Setting(NamedTuple):
    """A temperature of None is to be steered."""

    beta: float
    temperature: float | None

    def cycles_in(self, done: Sequence[Cycle]) -> list[Cycle]:
        return [
            cycle
            for cycle in done
            if math.isclose(cycle.beta, self.beta, rel_tol=1e-4)
            and bool(cycle.steered) == (self.temperature is None)
            and math.isclose(cycle.temperature, self.temperature or cycle.temperature, rel_tol=1e-4)
        ]


class Search(NamedTuple):
    """Where it begins, and which of the two are the user's and so stay as they are.

    ``misfit`` is the one to steer for.
    """

    beta: float
    temperature: float
    fixed_beta: bool
    fixed_temperature: bool
    misfit: float

    def next(self, done: Sequence[Cycle]) -> tuple[float, float, bool]:
        """The next cycle's β and temperature, and whether that is steered."""
        setting, untried = self._climbed(done)
        return self._resolved(untried or setting, done)

    def choice(self, done: Sequence[Cycle]) -> tuple[float, float]:
        """The best β and temperature so far."""
        return self._resolved(self._climbed(done)[0], done)[:2]

    def _resolved(self, setting: Setting, done: Sequence[Cycle]) -> tuple[float, float, bool]:
        """The mode's fit shows how strongly it was regularised, and steering matches that."""
        if setting.temperature is not None:
            return setting.beta, setting.temperature, False
        if not (alike := setting.cycles_in(done)):
            return setting.beta, self.temperature, True
        factor = np.clip(self.misfit / np.nan_to_num(alike[-1].misfit, nan=np.inf), 0.5, 2) ** 2
        return (
            setting.beta,
            float(np.clip(alike[-1].temperature * factor, _COLDEST, _HOTTEST)),
            True,
        )

    def _climbed(self, done: Sequence[Cycle]) -> tuple[Setting, Setting | None]:
        """The best setting so far, and a neighbour of it that is still to be tried.

        Without scores, each rejection halves β. One cycle's score is noisy, and the more so the
        further out it goes, so a neighbour must win by a standard error.
        """
        best = Setting(self.beta, self.temperature if self.fixed_temperature else None)
        if not done or math.isnan(done[0].score):
            failures = 0 if self.fixed_beta else sum(not cycle.accepted for cycle in done)
            return best._replace(beta=self.beta / 2**failures), None
        while len(done) >= 2:
            for other in self._neighbours(best):
                if not (theirs := other.cycles_in(done)):
                    return best, other
                if _beats(theirs, best.cycles_in(done)):
                    best = other
                    break
            else:
                break
        return best, None

    def _neighbours(self, setting: Setting) -> Iterator[Setting]:
        if not self.fixed_beta:
            yield setting._replace(beta=setting.beta / 2)
            if setting.beta < 1:
                yield setting._replace(beta=min(2 * setting.beta, 1))
        hotter = [one for one in _HOTTER if one > (setting.temperature or 0)]
        if hotter and not self.fixed_temperature:
            yield setting._replace(temperature=hotter[0])


def _beats(these: Sequence[Cycle], those: Sequence[Cycle]) -> bool:
    (ours, error), (theirs, other_error) = (
        np.mean([(cycle.score, cycle.error) for cycle in cycles], axis=0)
        for cycles in (these, those)
    )
    return bool(ours + max(error, other_error) < theirs)
