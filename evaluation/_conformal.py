"""Split-conformal label sets and intervals, from any sampler's predictions."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from ._draws import (
    as_dataset,
    check_share,
    counted,
    draw_weights,
    labelled,
    per_input,
    template_of,
    unmasked,
    weighted_mean,
    weighted_variance,
)
from ._predictions import class_positions, mean_probs, read_gaussians


@dataclass(frozen=True)
class Conformal:
    """A rule whose sets or intervals hold a new input's target with probability `prob` or more.

    That is an average over inputs, which must be exchangeable with those that set the rule.

    Attributes:
        task: ``"classification"`` or ``"regression"``.
        limit: A label is in the set if its probability is at least 1 − `limit`. An interval
            reaches `limit` predictive standard deviations to each side of the mean.
        prob: The coverage that was asked for.
        num_targets: How many held-out targets set the rule.
    """

    task: str
    limit: float
    prob: float
    num_targets: int

    def label_sets(self, predictions: Any) -> xr.DataArray:
        """Whether each class is in each input's set, as (input, class). A set may be empty."""
        self._check_task("classification")
        return self._holds(mean_probs(predictions)).rename("in_set").drop_attrs()

    def intervals(self, predictions: Any, *, sigma: Any = None) -> xr.Dataset:
        """The `lower` and `upper` end of each input's interval."""
        self._check_task("regression")
        lower, upper = self._ends(*_mean_and_sd(predictions, sigma))
        return xr.Dataset({"lower": lower, "upper": upper})

    def _holds(self, probs: Any) -> Any:
        return 1 - probs <= self.limit

    def _ends(self, mean: Any, sd: Any) -> tuple[Any, Any]:
        return mean - self.limit * sd, mean + self.limit * sd

    def _check_task(self, task: str) -> None:
        if task != self.task:
            method = "label_sets" if self.task == "classification" else "intervals"
            raise ValueError(f"This rule was set for {self.task}, not {task}. It gives {method}.")


def conformal(predictions: Any, y: Any, prob: float = 0.9, *, sigma: Any = None) -> Conformal:
    """Set a conformal rule on the predictions for held-out inputs, and their targets.

    The guarantee holds however wrong the model is, if nothing else was fitted or chosen on these
    rows. Label sets are the smallest on average (Sadinle, Lei and Wasserman, 2019). Intervals are
    wider where the predictive standard deviation is.

    Args:
        predictions: With `probs`, or with `mu` and `sigma`. A plain array is read as probabilities,
            unless `sigma` is given.
        y: The targets.
        prob: The coverage.
        sigma: The noise's standard deviation, if the predictions lack it.

    >>> rule = conformal([[[0.0] * 9]], np.arange(1.0, 10), 0.8, sigma=2.0)
    >>> rule.intervals([[[100.0]]], sigma=2.0).upper.item()
    108.0
    """
    check_share(prob)
    dataset = as_dataset(predictions, "predictions")
    if sigma is not None or (dataset is not None and "mu" in dataset):
        task, (inputs, sd) = "regression", _mean_and_sd(predictions, sigma)
        scores = abs(per_input(unmasked(y)[0], inputs, "y") - inputs.values) / sd.values
    else:
        task, mean = "classification", mean_probs(predictions)
        inputs, labels = template_of(mean, without=["class"]), class_positions(y, mean)
        scores = 1 - np.take_along_axis(mean.values, labels[..., None], -1)[..., 0]
    scores = np.sort(scores[counted(y, inputs)])
    rank = math.ceil((len(scores) + 1) * prob - 1e-9)
    if rank > len(scores):
        raise ValueError(
            f"A coverage of {prob} needs at least {math.ceil(prob / (1 - prob) - 1e-9)} held-out "
            f"targets, but there are {len(scores)}. Give more, or lower prob."
        )
    return Conformal(task, float(scores[rank - 1]), prob, len(scores))


def _mean_and_sd(predictions: Any, sigma: Any) -> tuple[xr.DataArray, xr.DataArray]:
    mu, sd = read_gaussians(predictions, sigma)
    weights, inputs = draw_weights(mu), template_of(mu)
    variance = weighted_variance(mu.values, weights) + weighted_mean(sd**2, weights)
    return labelled(weighted_mean(mu.values, weights), inputs), labelled(np.sqrt(variance), inputs)
