"""Setting rows aside, and scoring a fitted estimator on them."""

from typing import Any

import numpy as np
import xarray as xr
from scipy.stats import norm

from pp_bounded import evaluation as ev

PROB = 0.9
_MOST_HELD_OUT = 2000
_ROWS_FOR_CONVERGENCE = 100


def split_rows(y: np.ndarray, task: str, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The training rows and the held-out ones. Every class keeps a row for training."""
    order = np.random.default_rng(seed).permutation(len(y))
    if task == "classification":
        order = np.delete(order, len(y) - 1 - np.unique(y[order][::-1], return_index=True)[1])
    held_out = np.sort(order[: min(max(round(share * len(y)), 1), _MOST_HELD_OUT)])
    if not len(held_out):
        raise ValueError("Every row has a class of its own, so there is nothing to learn.")
    return np.setdiff1d(np.arange(len(y)), held_out), held_out


def score(estimator: Any, x: np.ndarray, y: np.ndarray, training_y: np.ndarray) -> xr.Dataset:
    """Each row's target and prediction, and the ``nll`` of a ``baseline`` that ignores inputs."""
    draws = estimator._predict_draws(x)
    region = ev.hdr(draws, PROB)

    def mean(values: Any) -> np.ndarray:
        return np.tensordot(draws["chain_weight"].values, np.mean(values, axis=1), 1)

    rows: dict[str, Any] = {"width": region.width.values}
    if "probs" in draws:
        probs, labels = mean(draws["probs"].values), np.searchsorted(estimator.classes_, y)
        frequencies = np.unique(training_y, return_counts=True)[1] / len(training_y)
        rows |= {
            "y": labels,
            "nll": -np.log(probs[np.arange(len(y)), labels]),
            "baseline": -np.log(frequencies[labels]),
            "covered": region.included.values[np.arange(len(y)), labels],
            "mass": region.mass.values,
        }
        group = xr.Dataset({"probs": (("input", "class"), probs)})
    else:
        gaussians = norm(draws["mu"].values, draws["sigma"].values)
        log_density, weights = gaussians.logpdf(y), draws["chain_weight"].values
        top = log_density[weights > 0].max(axis=(0, 1))
        rows |= {
            "y": y,
            "nll": -top - np.log(mean(np.exp(log_density - top))),
            "baseline": -norm.logpdf(y, estimator.target_mean_, estimator.target_scale_),
            "covered": region.contains(y).values,
            "mean": mean(draws["mu"].values),
            "sd": np.sqrt(ev.variance(draws)["total"].values),
            "below": mean(gaussians.cdf(y)),
        }
        group = xr.Dataset()
    mixing = ev.convergence(draws.isel(input=slice(_ROWS_FOR_CONVERGENCE)))
    group.attrs = {
        "prob": PROB,
        "r_hat": float(mixing["r_hat"].median()),
        "ess": float(mixing["ess"].sum("mode").median()),
    }
    return group.assign({name: ("input", values) for name, values in rows.items()})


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
