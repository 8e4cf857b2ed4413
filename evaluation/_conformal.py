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
    unmasked,
    weighted_mean,
)
from ._predictions import against_labels, mean_probs, read_gaussians
from ._uncertainty import variance


@dataclass(frozen=True)
class Conformal:
    """A rule whose sets or intervals hold a new input's target with probability `prob` or more.

    That is an average over inputs, which must be exchangeable with those that set the rule.

    Attributes:
        task: ``"classification"`` or ``"regression"``.
        limit: A label is in the set if its probability is at least 1 − `limit`, or is the highest.
            A rule by class has a limit for each. An interval reaches `limit` predictive standard
            deviations to each side of the mean.
        prob: The coverage that was asked for.
        num_targets: How many held-out targets set the rule.
    """

    task: str
    limit: float | tuple[float, ...]
    prob: float
    num_targets: int

    def label_sets(self, predictions: Any) -> xr.DataArray:
        """Whether each class is in each input's set, as (input, class). No set is empty."""
        self._check_task("classification")
        mean = mean_probs(predictions)
        sets = self._holds(np, mean.values, np.array(self.limit))
        return mean.copy(data=sets).rename("in_set").drop_attrs()

    def intervals(self, predictions: Any, *, sigma: Any = None) -> xr.Dataset:
        """The `lower` and `upper` end of each input's interval."""
        self._check_task("regression")
        lower, upper = self._ends(*_mean_and_sd(predictions, sigma))
        return xr.Dataset({"lower": lower, "upper": upper})

    @staticmethod
    def _holds(xp: Any, probs: Any, limit: Any) -> Any:
        if limit.ndim and len(limit) != probs.shape[-1]:
            raise ValueError(
                f"The rule was set for {len(limit)} classes, but these predictions have "
                f"{probs.shape[-1]}. Set it on the same model's predictions."
            )
        return (1 - probs <= limit) | (probs == xp.max(probs, axis=-1, keepdims=True))

    def _ends(self, mean: Any, sd: Any) -> tuple[Any, Any]:
        return mean - self.limit * sd, mean + self.limit * sd

    def _check_task(self, task: str) -> None:
        if task != self.task:
            method = "label_sets" if self.task == "classification" else "intervals"
            raise ValueError(f"This rule was set for {self.task}, not {task}. It gives {method}.")


def conformal(
    predictions: Any, y: Any, prob: float = 0.9, *, sigma: Any = None, by_class: bool = False
) -> Conformal:
    """Set a conformal rule on the predictions for held-out inputs, and their targets.

    The guarantee holds however wrong the model is, if nothing else was fitted or chosen on these
    rows. Label sets are those of Sadinle, Lei and Wasserman (2019), with the likeliest class always
    in them. Intervals are wider where the predictive standard deviation is.

    Args:
        predictions: With `probs`, or with `mu` and `sigma`. A plain array is read as probabilities,
            unless `sigma` is given.
        y: The targets.
        prob: The coverage.
        sigma: The noise's standard deviation, if the predictions lack it.
        by_class: Whether the inputs of each class are to be covered at that rate, and not only all
            inputs together. Each class then needs enough targets of its own.

    >>> rule = conformal([[[0.0] * 9]], np.arange(1.0, 10), 0.8, sigma=2.0)
    >>> rule.intervals([[[100.0]]], sigma=2.0).upper.item()
    108.0
    """
    check_share(prob)
    dataset = as_dataset(predictions, "predictions")
    if sigma is not None or (dataset is not None and "mu" in dataset):
        if by_class:
            raise ValueError("by_class is for a classifier's predictions. Leave it out.")
        mean, sd = _mean_and_sd(predictions, sigma)
        scores = abs(per_input(unmasked(y)[0], mean, "y") - mean.values) / sd.values
        scores = scores[counted(y, mean)]
        return Conformal("regression", _limits({"there are": scores}, prob)[0], prob, len(scores))
    mean = mean_probs(predictions)
    probs, labels = against_labels(mean, y)
    scores = 1 - probs[np.arange(len(labels)), labels]
    classes = enumerate(mean.get_index("class"))
    parts = {f"class {name} has": scores[labels == at] for at, name in classes}
    limit = _limits(parts, prob) if by_class else _limits({"there are": scores}, prob)[0]
    return Conformal("classification", limit, prob, len(scores))


def conformal_quantile(scores: np.ndarray, miss: float) -> float:
    """A new score exceeds it with probability at most `miss`."""
    from_top = min(int(miss * (len(scores) + 1) + 1e-9), len(scores))
    return float(np.sort(scores)[-max(from_top, 1)])


def least_scores(miss: float) -> int:
    """For :func:`conformal_quantile`, or a rank's p-value as small as `miss`."""
    return math.ceil(1 / miss - 1 - 1e-9)


def _limits(parts: dict[str, np.ndarray], prob: float) -> tuple[float, ...]:
    """The limit for each set of scores. Its key begins a statement of its size."""
    least = least_scores(1 - prob)
    if few := [f"{name} {len(scores)}" for name, scores in parts.items() if len(scores) < least]:
        raise ValueError(
            f"A coverage of {prob} needs at least {least} held-out targets, but {', '.join(few)}. "
            "Give more, or lower prob."
        )
    return tuple(conformal_quantile(scores, 1 - prob) for scores in parts.values())


def _mean_and_sd(predictions: Any, sigma: Any) -> tuple[xr.DataArray, xr.DataArray]:
    mu = read_gaussians(predictions, sigma)[0]
    sd = variance(predictions, sigma=sigma)["total"].rename(None) ** 0.5
    return labelled(weighted_mean(mu.values, draw_weights(mu)), sd), sd
