"""The conflict study's fits, their scores, and the verdicts that follow by fixed rules."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.stats import norm

from pp_bounded import evaluation as ev

from .plan import METHODS, NOISE, PRIORS, Preset, Run

PROB = 0.95

CLAIMS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "The zero prior is misplaced": ("verdict_zero", lambda verdict: verdict == "misplaced"),
    "It fits worse (RMSE 1.5 times or more)": ("rmse_ratio", lambda ratio: ratio >= 1.5),
    "Variances are similar (within 2 times)": ("variance_ratio", lambda ratio: ratio <= 2),
    "The union is wider where fits differ (by a tenth)": ("widening", lambda ratio: ratio >= 1.1),
}
"""Each of the poster's claims, with the score that decides it and the rule."""


@dataclass(frozen=True)
class Study:
    """Each case's data, and every fit by the run's name."""

    preset: Preset
    seed: int
    data: Mapping[str, xr.DataTree]
    fits: Mapping[str, xr.DataTree]

    def pair(self, case: str, method: str, repeat: int = 0) -> dict[str, xr.DataTree]:
        return {prior: self.fits[Run(case, method, repeat, prior).name] for prior in PRIORS}

    @cached_property
    def scores(self) -> pd.DataFrame:
        """One row for each repeat of each case and method."""
        return pd.DataFrame(
            {"case": name, "method": method, "title": f"{case.title}: {METHODS[method]}"}
            | _scores(self.pair(name, method, repeat), np.asarray(self.data[name]["grid/teacher"]))
            for name, case in self.preset.cases.items()
            for method in case.methods
            for repeat in range(self.preset.repeats)
        )


def span(values: Iterable[Any]) -> str:
    """The range of some repeats."""
    ordered = sorted(values)
    ends = (ordered[0], ordered[-1])
    return "–".join(dict.fromkeys(v if isinstance(v, str) else f"{v:.3g}" for v in ends))


def verdicts(repeats: pd.DataFrame) -> list[str]:
    """What each claim comes to over the repeats of one case and method."""
    found = []
    for score, rule in CLAIMS.values():
        holds = rule(repeats[score])
        outcome = "Holds" if holds.all() else "Sometimes" if holds.any() else "Does not hold"
        found.append(f"{outcome} ({span(repeats[score])})")
    return found


def gaussian(fit: xr.DataTree) -> ev.Gaussian:
    """The weights' posterior means and sds."""
    weights = fit["weights"].to_dataset()
    mean, sd = ({str(name): v.values[row] for name, v in weights.items()} for row in (0, 1))
    return ev.Gaussian(mean, sd)


def coverage(region: ev.HDR, truth: np.ndarray) -> float:
    """The exact chance that a new observation falls inside, averaged over the inputs."""
    below = norm.cdf(region.intervals.values, truth[:, None, None], NOISE)
    return float(np.nansum(np.diff(below), axis=1).mean())


def _scores(pair: dict[str, xr.DataTree], truth: np.ndarray) -> dict[str, Any]:
    union, scores, means, variances = ev.ihdr(pair, PROB), dict[str, Any](), [], []
    for prior, fit in pair.items():
        mu = np.asarray(fit["predictions/mu"], float)
        means.append(mu.mean(axis=(0, 1)))
        variances.append(ev.layer_summary(gaussian(fit), ev.Gaussian(0, 1))["variance"].values)
        own = {
            "rmse": np.sqrt(np.mean((means[-1] - truth) ** 2)),
            "sd": mu.std(axis=(0, 1)).mean(),
            "coverage": coverage(union.members[prior], truth),
            "r_hat": fit.attrs["r_hat"],
        }
        own |= {name: fit["check"].attrs[name] for name in ("p_value", "verdict")}
        scores |= {f"{name}_{prior}": value for name, value in own.items()}
    agreeing, differing = np.array_split(np.argsort(np.abs(means[0] - means[1])), 2)
    width = union.width.values
    return scores | {
        "rmse_ratio": scores["rmse_zero"] / scores["rmse_teacher"],
        "variance_ratio": np.exp(np.abs(np.log(variances[0] / variances[1])).max()),
        "coverage_union": coverage(union, truth),
        "width_union": width.mean(),
        "widening": width[differing].mean() / width[agreeing].mean(),
    }
