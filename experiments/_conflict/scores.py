"""The conflict study's fits, and their scores."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.stats import norm

from pp_bounded import evaluation as ev

from .plan import INITIAL_SD, NOISE, PRIORS, Preset, Run, cases

PROB = 0.95


@dataclass(frozen=True)
class Study:
    """The data and every fit, by the run's name."""

    preset: Preset
    seed: int
    data: xr.DataTree
    fits: Mapping[str, xr.DataTree]

    def pair(self, case: str, repeat: int = 0) -> dict[str, xr.DataTree]:
        chosen = cases(self.preset)[case]
        return {prior: self.fits[Run(chosen, prior, repeat).name] for prior in PRIORS}

    def checked_pair(self, case: str, repeat: int) -> dict[str, xr.DataTree]:
        """The fits that hold the checks of this case's priors on this repeat's rows."""
        listed = cases(self.preset)
        own = listed[case]
        name = next(
            other.name
            for other in listed.values()
            if other.checked and (other.num_rows, other.prior_sd) == (own.num_rows, own.prior_sd)
        )
        return self.pair(name, repeat if own.num_rows < self.preset.num_rows else 0)

    @cached_property
    def scores(self) -> pd.DataFrame:
        """One row for each repeat of each case."""
        truth = self.data["grid"].to_dataset()["teacher"].values
        return pd.DataFrame(
            {"case": name, "title": case.title, "prior_sd": case.prior_sd, "repeat": repeat}
            | _scores(self.pair(name, repeat), truth)
            | {
                f"{score}_{prior}": fit["check"].attrs[score]
                for prior, fit in self.checked_pair(name, repeat).items()
                for score in ("p_value", "verdict", "statistic")
            }
            for name, case in cases(self.preset).items()
            for repeat in range(case.repeats)
        )


def gaussian(fit: xr.DataTree) -> ev.Gaussian:
    """The weights' posterior means and sds."""
    weights = fit["weights"].to_dataset()
    mean, sd = ({str(name): v.values[row] for name, v in weights.items()} for row in (0, 1))
    return ev.Gaussian(mean, sd)


def check_of(fit: xr.DataTree) -> ev.ConflictCheck:
    table = fit["check"].to_dataset()
    return ev.ConflictCheck(**table.attrs, table=table)


def coverage(region: ev.HDR, truth: np.ndarray) -> float:
    """The exact chance that a new observation falls inside, averaged over the inputs."""
    below = norm.cdf(region.intervals.values, truth[:, None, None], NOISE)
    return float(np.nansum(np.diff(below), axis=1).mean())


def _scores(pair: dict[str, xr.DataTree], truth: np.ndarray) -> dict[str, object]:
    union = ev.ihdr(pair, PROB)
    scores: dict[str, object] = {}
    means, layers = [], []
    for prior, fit in pair.items():
        means.append(fit["predictions"].to_dataset()["mu"].values.mean(axis=(0, 1), dtype=float))
        layers.append(_variances_by_layer(fit))
        own: dict[str, object] = {
            "rmse": np.sqrt(np.mean((means[-1] - truth) ** 2)),
            "coverage": coverage(union.members[prior], truth),
            "width": float(union.members[prior].width.mean()),
        }
        if "optimization" in fit:
            sds = np.sqrt(np.concatenate(layers[-1]))
            own["unmoved"] = np.mean(np.abs(np.log2(sds / INITIAL_SD)) < 1)
        if "sampler" in fit:
            own |= {name: float(values.mean()) for name, values in fit["sampler"].items()}
            own["r_hat"] = float(fit["sampler"]["r_hat"].max())
        scores |= {f"{name}_{prior}": value for name, value in own.items()}
    agreeing, differing = np.array_split(np.argsort(np.abs(means[0] - means[1])), 2)
    width = union.width.values
    return scores | {
        "median_variance_ratio": _largest_ratio(np.median, *layers),
        "mean_variance_ratio": _largest_ratio(np.mean, *layers),
        "coverage_union": coverage(union, truth),
        "width_union": width.mean(),
        "widening": width[differing].mean() / width[agreeing].mean(),
    }


def _variances_by_layer(fit: xr.DataTree) -> list[np.ndarray]:
    layers: dict[str, list[np.ndarray]] = {}
    for site, sd in sorted(fit["weights"].to_dataset().sel(moment="sd").items()):
        layers.setdefault(str(site).rpartition(".")[0], []).append(sd.values.ravel() ** 2)
    return [np.concatenate(parts) for parts in layers.values()]


def _largest_ratio(
    average: Callable[..., Any], first: list[np.ndarray], second: list[np.ndarray]
) -> float:
    ratios = np.array([average(a) / average(b) for a, b in zip(first, second, strict=True)])
    return float(np.maximum(ratios, 1 / ratios).max())
