"""How well a score tells strange inputs from ordinary ones, and how to act on it.

A higher score always means stranger, and the strange inputs are the positive class.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from ._conformal import conformal_quantile, least_scores
from ._draws import as_numbers, check_share, find_group, groups_of, in_order_of
from ._uncertainty import NOVELTY_GROUP, entropy, novelty, variance

SCORES = ("total", "aleatoric", "epistemic", "novelty")


def read_scores(scores: Any, what: str) -> np.ndarray:
    scores = _by_input(scores)
    if isinstance(scores, xr.Dataset | xr.DataTree):
        raise TypeError(f"{what} holds {list(scores.data_vars)}; pass one of them as the score.")
    values = as_numbers(scores, what)
    if values.ndim > 1:
        raise ValueError(
            f"{what} must hold one score per input, but has shape {values.shape}. "
            "Reduce it first, for example with entropy(probs).total."
        )
    return np.atleast_1d(values).astype(float)


def _strangeness(scores: Any) -> Any:
    """Inference data is scored by its novelty if it has that, and else by its total uncertainty."""
    if (groups := groups_of(scores)) is None:
        return scores
    return _part(scores, "novelty" if NOVELTY_GROUP in groups else "total")


def _part(idata: Any, score: str) -> xr.DataArray:
    if score == "novelty":
        return novelty(idata)
    is_regression = "mu" in find_group(groups_of(idata) or {}, "predictions")
    return (variance if is_regression else entropy)(idata)[score]


def _name_of(scores: Any) -> str | None:
    """Which of ``SCORES`` these are, if they say so."""
    return str(scores.name) if isinstance(scores, xr.DataArray) and scores.name in SCORES else None


def _output_dims(scores: Any) -> list[Any]:
    several = _name_of(scores) and "input" in scores.dims
    return [dim for dim in scores.dims if str(dim).startswith("output")] if several else []


def _num_outputs(scores: Any) -> int:
    return math.prod(scores.sizes[dim] for dim in _output_dims(scores))


def _by_input(scores: Any) -> Any:
    """Inference data gives its total entropy or variance. An input's outputs are summed."""
    scores = scores if groups_of(scores) is None else _part(scores, "total")
    dims = _output_dims(scores)
    return scores.sum(dims, skipna=False) if dims else scores


def ranked(inside: Any, outside: Any) -> list[np.ndarray]:
    """Each input's place among the distinct scores of both sets, counted from the highest."""
    inside, outside = _strangeness(inside), _strangeness(outside)
    if len(names := {_name_of(inside), _name_of(outside)} - {None}) > 1 and "novelty" in names:
        raise ValueError(
            "Only one of inside and outside holds novelty, so their scores cannot be compared. "
            "Predict both from what fit_novelty returned."
        )
    ordinary, strange = read_scores(inside, "inside"), read_scores(outside, "outside")
    places = np.unique(-np.concatenate([ordinary, strange]), return_inverse=True)[1]
    return np.split(places, [len(ordinary)])


def roc(inside: np.ndarray, outside: np.ndarray) -> list[np.ndarray]:
    """The false-positive and the true-positive rates, as the threshold falls past each place.

    Unlike scikit-learn's, it needs no sorting, which a bootstrap would repeat in each resample.
    """
    count = max(inside.max(), outside.max()) + 2
    return [np.bincount(p + 1, minlength=count).cumsum() / len(p) for p in (inside, outside)]


def ood_auc(inside: Any, outside: Any) -> float:
    """The chance that an outside input scores higher than an inside one; ties count half.

    A score that ranks the wrong way round gives less than 0.5, and is not flipped.

    >>> ood_auc([0.1, 0.4], [0.3, 0.9])
    0.75
    """
    return _figures(*ranked(inside, outside))[0]


@dataclass(frozen=True)
class Estimate:
    """A figure and the ends of its bootstrap interval."""

    value: float
    lower: float
    upper: float

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        return f"{self.value:.4f} [{self.lower:.4f}, {self.upper:.4f}]"


@dataclass(frozen=True)
class OODReport:
    """The result of :func:`ood_report`; the intervals have confidence `prob`."""

    auc: Estimate
    aupr: Estimate
    fpr_at_95_tpr: Estimate
    prob: float


def ood_report(
    inside: Any, outside: Any, prob: float = 0.95, *, seed: int, num_resamples: int = 1000
) -> OODReport:
    """AUC, AUPR and the false-positive rate at 95% true positives, with bootstrap intervals.

    The two sets are resampled apart, so their sizes, on which AUPR depends, stay fixed.

    >>> ood_report([0.1, 0.4], [0.3, 0.9], seed=0, num_resamples=200).auc
    0.7500 [0.0000, 1.0000]
    """
    check_share(prob)
    if num_resamples * (1 - prob) < 2 - 1e-9:
        raise ValueError(f"prob={prob} needs num_resamples of at least {2 / (1 - prob):.0f}.")
    sets, rng = ranked(inside, outside), np.random.default_rng(seed)
    resamples = ([rng.choice(one, len(one)) for one in sets] for _ in range(num_resamples))
    ends = np.quantile([_figures(*one) for one in resamples], [(1 - prob) / 2, (1 + prob) / 2], 0)
    auc, aupr, fpr = (Estimate(*row) for row in np.vstack([_figures(*sets), ends]).T.tolist())
    return OODReport(auc, aupr, fpr, prob)


def _figures(inside: np.ndarray, outside: np.ndarray) -> tuple[float, float, float]:
    """The first two are means over the strange inputs, of what lies above each or ties with it."""
    fpr, tpr = roc(inside, outside)
    hits, false_alarms = tpr[outside + 1], fpr[outside + 1]
    auc = 1 - np.mean(fpr[outside] + false_alarms) / 2
    precision = hits / (hits + false_alarms * (len(inside) / len(outside)))
    return float(auc), float(precision.mean()), float(fpr[np.searchsorted(tpr, 0.95)])


@dataclass(frozen=True)
class Threshold:
    """The result of :func:`ood_threshold`.

    Attributes:
        value: Inputs that score above it are flagged.
        false_alarm: The share of ordinary inputs for which that may happen.
        score: What it was set on: "novelty", or a part of the entropy or variance. None for plain
            numbers.
        num_outputs: Over how many of an input's labels or outputs that score was summed.
    """

    value: float
    false_alarm: float
    score: str | None = None
    num_outputs: int | None = None

    def flags(self, scores: Any) -> Any:
        """Whether each input lies above the threshold. Labels are kept.

        Inference data, or a whole entropy or variance, is scored as the validation data was.
        """
        if groups_of(scores) is not None:
            if self.score is None:
                raise ValueError(
                    "The threshold was set on plain numbers, so it cannot score inference data. "
                    "Give it the same kind of numbers."
                )
            scores = _part(scores, self.score)
        elif isinstance(scores, xr.Dataset) and self.score in scores:
            scores = scores[self.score]
        if name := _name_of(scores):
            if self.score not in (None, name):
                raise ValueError(
                    f"The threshold was set on the {self.score} score, but this is the {name}. "
                    "Give it that score, or the inference data."
                )
            if _output_dims(scores):
                self._check_outputs(_num_outputs(scores))
        scores = _by_input(scores)
        flagged = read_scores(scores, "scores").reshape(np.shape(scores)) > self.value
        return scores.copy(data=flagged) if isinstance(scores, xr.DataArray) else flagged

    def _check_outputs(self, count: int) -> None:
        if self.num_outputs not in (None, count):
            raise ValueError(
                f"The threshold was set on {self.num_outputs} score(s) for each input, but here "
                f"each has {count}, which are summed. Set it on the predictions or the entropy of "
                "all the labels, without reducing them first."
            )


def ood_threshold(inside: Any, false_alarm: float = 0.05) -> Threshold:
    """The score above which to call an input strange, from ordinary validation data alone.

    It is the split-conformal quantile: a new input like those `inside` is flagged with
    probability at most `false_alarm`, on average over validation sets of any size.

    Give it inference data, for its :func:`novelty` if it has that and otherwise its total score;
    or one part of :func:`entropy` or :func:`variance`. It then remembers which, and sums over an
    input's labels or outputs.

    >>> ood_threshold(range(99), false_alarm=0.05).flags([94, 95]).tolist()
    [False, True]
    """
    check_share(false_alarm, "false_alarm")
    inside = _strangeness(inside)
    if len(scores := read_scores(inside, "inside")) < (least := least_scores(false_alarm)):
        raise ValueError(
            f"false_alarm={false_alarm} needs at least {least} validation scores, but got "
            f"{len(scores)}. Supply more, or allow more false alarms."
        )
    name = _name_of(inside)
    outputs = None if name in (None, "novelty") else _num_outputs(inside)
    return Threshold(conformal_quantile(scores, false_alarm), false_alarm, name, outputs)


def risk_coverage(scores: Any, loss: Any) -> xr.Dataset:
    """The mean loss (`risk`) on the share of inputs (`coverage`) that score at most `threshold`.

    `area` is the risk averaged over coverage. Inputs with tied scores enter together.

    Args:
        scores: one per input; the highest are given up first.
        loss: one per input, such as `predicted != y`.

    >>> risk_coverage([0.1, 0.2, 0.3, 0.9], [0, 0, 0, 1]).risk.values.tolist()
    [0.0, 0.0, 0.0, 0.25]
    """
    scores = _by_input(scores)
    values, losses = read_scores(scores, "scores"), as_numbers(in_order_of(scores, loss), "loss")
    if losses.shape != values.shape:
        raise ValueError(
            f"loss has shape {losses.shape} but scores {values.shape}; supply one loss per score."
        )
    threshold, rank, count = np.unique(values, return_inverse=True, return_counts=True)
    risk = np.bincount(rank, losses).cumsum() / count.cumsum()
    return xr.Dataset(
        {
            "risk": ("coverage", risk),
            "threshold": ("coverage", threshold),
            "area": np.average(risk, weights=count),
        },
        coords={"coverage": count.cumsum() / len(values)},
    )
