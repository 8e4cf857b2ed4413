"""What either back end refuses in a likelihood and in its targets."""

from collections.abc import Collection
from typing import Any

import numpy as np

ONE_OUTPUT = (
    "The categorical likelihood needs a logit for each of two or more classes, but the net has one "
    "output. Choose likelihood='bernoulli' or likelihood='gaussian'."
)


def check_likelihood(likelihood: Any, sigma: Any, named: Collection[str], base: type) -> None:
    """``base`` is the class of the back end's distributions, which are callable too."""
    is_named = isinstance(likelihood, str) and likelihood in named
    if isinstance(likelihood, base) or not (is_named or callable(likelihood)):
        raise ValueError(
            f"likelihood must be one of {list(named)} or a function from the net's output to a "
            f"distribution, not {likelihood!r}."
        )
    if sigma is not None and likelihood in ("categorical", "bernoulli"):
        raise ValueError(
            f"The {likelihood} likelihood has no noise. Drop sigma, or choose 'gaussian'."
        )


def check_noise_prior(prior: Any) -> None:
    lowest: Any = getattr(prior.support, "lower_bound", -1)
    if prior.support.is_discrete or float(lowest.min() if np.ndim(lowest) else lowest) < 0:
        raise ValueError(
            "sigma is the prior of an sd, so it must be continuous and positive, such as "
            f"HalfNormal(1.0); {type(prior).__name__} is not."
        )


def check_batch_shape(shape: tuple[int, ...], rows: int) -> None:
    if tuple(shape[:1]) != (rows,):
        raise ValueError(
            f"The likelihood's batch shape is {tuple(shape)}, but it must start with the number "
            f"of inputs, {rows}. Keep the first axis of the net's output."
        )


def check_shape(shape: tuple[int, ...], expected: tuple[int, ...], *, categorical: bool) -> None:
    if shape == expected:
        return
    if shape == (*expected, 1):
        remedy = "It would broadcast in silence: pass y[..., 0]."
    elif expected == (*shape, 1):
        remedy = "It would broadcast in silence: build the likelihood from output[..., 0]."
    elif categorical:
        remedy = "Give class numbers; for one-hot rows, y.argmax(-1)."
    else:
        remedy = "Give the net one output for each column of y."
    raise ValueError(f"y has shape {shape}, but the likelihood expects {expected}. {remedy}")


def check_labels(labels: np.ndarray, count: int) -> None:
    wrong = (labels < 0) | (labels >= count) | (labels % 1 != 0)
    if wrong.any():
        where = tuple(np.argwhere(wrong)[0])
        raise ValueError(
            f"y has the label {labels[where]} in row {where[0]}, but the net's {count} classes are "
            f"numbered 0 to {count - 1}. Renumber the labels or change the net's outputs; for "
            "regression choose likelihood='gaussian'."
        )
