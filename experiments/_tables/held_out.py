"""Scoring a fitted estimator on the held-out rows, and saying what the scores show."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.stats import binom, binomtest, norm

from pp_bounded import evaluation as ev
from pp_bounded.models._estimators.base import unmixed_chains

from .run import HeldOut

PROB = 0.9
_FIFTHS = ("lowest", "second", "middle", "fourth", "highest")
_ROWS_FOR_CONVERGENCE = 100
_SURPRISE = 0.01
# Coverage this near to the claim is good, however many rows show the difference.
_TOLERANCE = 0.05


def score(estimator: Any, x: np.ndarray, y: np.ndarray, training_y: np.ndarray) -> xr.Dataset:
    """Each row's target and prediction, and the ``nll`` of a ``baseline`` that ignores inputs."""
    region = estimator.hdr(x, PROB)
    rows: dict[str, Any] = {"width": region.width.values, "covered": region.contains(y).values}
    if hasattr(estimator, "classes_"):
        probs, labels = estimator.predict_proba(x), np.searchsorted(estimator.classes_, y)
        frequencies = np.unique(training_y, return_counts=True)[1] / len(training_y)
        rows |= {
            "y": labels,
            "nll": -np.log(probs[np.arange(len(y)), labels]),
            "baseline": -np.log(frequencies[labels]),
            "mass": region.mass.values,
        }
        group = xr.Dataset({"probs": (("input", "class"), probs)})
    else:
        log_density, below = estimator._density_and_cdf(x, y)
        mean, sd = estimator.predict(x, return_std=True)
        scaling = estimator._target
        blind = norm(*norm.fit(scaling(training_y)))
        rows |= {
            "y": y,
            "nll": -log_density,
            "baseline": -blind.logpdf(scaling(y)) - np.log(scaling.slope(y)),
            "mean": mean,
            "sd": sd,
            "lower": region.intervals.values[:, 0, 0],
            "upper": np.nanmax(region.intervals.values[..., 1], axis=1),
            "below": below,
        }
        group = xr.Dataset()
    mixing = ev.convergence(estimator._predict_draws(x[:_ROWS_FOR_CONVERGENCE]))
    group.attrs = {
        "prob": PROB,
        "r_hat": float(mixing["r_hat"].median()),
        "ess": float(mixing["ess"].sum("mode").median()),
    }
    return group.assign({name: ("input", values) for name, values in rows.items()})


def how_held_out(about: Mapping[str, Any]) -> str:
    ways = {"group": "in whole groups of", "time": "as the latest by"}
    return " and ".join(f"{ways[n]} {about[n]!r}" for n in ways if about[n]) or "at random"


def coverage_by_part(held_out: xr.Dataset) -> pd.DataFrame:
    """For all the rows and, in a regression, for each fifth and both end tenths of the predictions.

    Regions of one width can be right on average and yet far too narrow for the largest targets.
    A part has a ``fault`` if its coverage is off by more than chance.
    """
    claimed = min(float(held_out["mass"].mean()), 1) if "mass" in held_out else PROB
    parts = {"all the rows": np.arange(held_out.sizes["input"])}
    if "mean" in held_out and held_out.sizes["input"] >= 10:
        order = np.argsort(held_out["mean"].values, kind="stable")
        tenths = np.array_split(order, 10)
        names = [*(f"{name} fifth" for name in _FIFTHS), "lowest tenth", "highest tenth"]
        each = zip(names, [*np.array_split(order, 5), tenths[0], tenths[-1]], strict=True)
        parts |= {f"the {name} of the predictions": rows for name, rows in each}
    table: dict[str, Any] = {}
    for name, rows in parts.items():
        covered, count = int(held_out["covered"][rows].sum()), len(rows)
        chance = binomtest(covered, count, claimed).pvalue * (2 if table else 1)
        is_off = chance < _SURPRISE and abs(covered / count - claimed) > _TOLERANCE
        fault = (
            f"In {name}, regions that claim {claimed:.0%} hold {covered:,} of {count:,} "
            f"targets, so they are too {'narrow' if covered < claimed * count else 'wide'}."
        )
        low, high = np.divide(binom.interval(0.95, count, claimed), count)
        table[name] = {
            "Rows": count,
            "Covered": f"{covered / count:.0%}",
            "By chance": f"{low:.0%} to {high:.0%}",
            "Mean width": f"{float(held_out['width'][rows].mean()):.4g}",
            "fault": fault * bool(is_off),
        }
    return pd.DataFrame.from_dict(table, orient="index").rename_axis("Part")


def summary(saved: HeldOut, estimator: Any) -> str:
    """What ``fit`` prints."""
    held_out, about = saved.scores, saved.about
    lines = [f"On {held_out.sizes['input']:,} rows, held out {how_held_out(about)}:"]
    for name, value, comparison in scores_table(held_out, about["false_alarm"]):
        lines.append(f"  {name:<28}{value.replace('±', '+-'):<17} ({comparison})")
    faults = [*coverage_by_part(held_out)["fault"], mixing_fault(estimator)]
    return "\n".join(filter(None, lines + faults))


def mixing_fault(estimator: Any) -> str:
    finding = unmixed_chains(estimator._groups["region"])
    return finding and f"{finding} Raise --num-warmup and --num-samples."


def scores_table(held_out: xr.Dataset, false_alarm: float) -> list[tuple[str, str, str]]:
    """Each score's name and value, with its standard error, and what to compare it with."""

    def mean(values: Any, form: str) -> str:
        values = np.asarray(values, float)
        error = values.std() / np.sqrt(len(values))
        if form.endswith("%"):
            # With half a row added to each side, so that rows which all agree claim no certainty.
            share = (values.sum() + 0.5) / (len(values) + 1)
            error = np.sqrt(share * (1 - share) / (len(values) + 1))
        return f"{values.mean():{form}} ± {error:{form}}"

    y, prob = held_out["y"].values, f"{held_out.attrs['prob']:.0%}"
    covered, width = mean(held_out["covered"], ".1%"), float(held_out["width"].mean())
    if "probs" in held_out:
        right, commonest = held_out["probs"].values.argmax(-1) == y, np.bincount(y).max() / len(y)
        claimed = f"{float(held_out['mass'].mean()):.1%} claimed, with {width:.2f} labels a set"
        own = [
            ("Accuracy", mean(right, ".1%"), f"{commonest:.1%} for the commonest label"),
            (f"Coverage of {prob} label sets", covered, claimed),
        ]
    else:
        error = np.sqrt(np.mean((held_out["mean"].values - y) ** 2))
        own = [
            ("Root mean square error", f"{error:.4g}", f"{y.std():.4g} is the target's sd"),
            (
                f"Coverage of {prob} regions",
                covered,
                f"{prob} claimed, {width:.4g} wide on average",
            ),
        ]
    baseline = f"{float(held_out['baseline'].mean()):.3f} without the inputs"
    stated = f"at most {100 * false_alarm:g}% expected"
    return [
        *own,
        ("Negative log likelihood", mean(held_out["nll"], ".3f"), baseline),
        ("Flagged as unlike training", mean(held_out["flagged"], ".1%"), stated),
    ]
