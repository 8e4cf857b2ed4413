"""Summaries of data sets, for the prior-predictive check.

Each is computed on a stack of data sets laid out (data set, row, ...), the real one among them.
No choice here may depend on which one is real, or the p-value would not be uniform.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import entr

from pp_bounded.evaluation._draws import as_numbers

BUILT_IN = ("mean", "spread", "association", "frequencies")
_MOST_DIRECTIONS = 8
_MOST_LABELS = 100


class Statistic(NamedTuple):
    name: str
    kind: str
    values: np.ndarray  # one per data set


def summarise(
    sets: np.ndarray, weights: np.ndarray, x: np.ndarray | None, statistic: Any, is_classifier: bool
) -> list[Statistic]:
    """The statistics asked for, or those that suit the data.

    `weights` say how many times each entry of a data set counts, which is 0 under a mask. `x` is
    laid out (row, feature).
    """
    counts = weights > 0
    seen = sets if counts.all() else sets[:, counts]
    num_labels = _count_labels(seen)
    is_labels = num_labels > 0 and (is_classifier or _looks_like_labels(seen, num_labels))
    rows = sets.reshape(len(sets), sets.shape[1] if sets.ndim > 1 else 1, -1)
    by_column = weights.reshape(rows.shape[1:])
    directions = {} if x is None else _directions(x)
    if statistic is None:
        statistic = ["frequencies"] if is_labels else ["mean"] + ["spread"] * (rows.shape[1] > 1)
        statistic += ["association"] * bool(directions)
    found: list[Statistic] = []
    for name, request in _requests(statistic):
        if callable(request):
            each = (request(_as_counted(data, weights)) for data in sets)
            values = as_numbers(list(each), f"The statistic {name!r}")
            if values.ndim != 1:
                raise ValueError(f"The statistic {name!r} must return one number per data set.")
            found.append(Statistic(name, "own", values.astype(float)))
            continue
        if request == "spread" and rows.shape[1] < 2:
            raise ValueError('"spread" needs at least two observations; use "mean".')
        if request == "association" and not directions:
            raise ValueError(
                '"association" needs inputs that vary: pass x, with one row per observation, '
                "or inference data that has them in 'constant_data'."
            )
        if request == "frequencies" and not num_labels:
            raise ValueError(f'"frequencies" needs integer labels from 0 to {_MOST_LABELS - 1}.')
        for column in range(rows.shape[2]):
            suffix = f" of column {column}" if rows.shape[2] > 1 else ""
            labels = num_labels if is_labels or request == "frequencies" else 0
            y, own, kept = rows[..., column], directions, by_column[:, column] > 0
            if not kept.all():
                y = y[:, kept]
                if y.shape[1] < (2 if request in ("spread", "association") else 1):
                    continue
                own = {} if x is None else _directions(x[kept])
            share = by_column[kept, column] / by_column[:, column].sum()
            found += [
                Statistic(label + suffix, kind, values)
                for label, kind, values in _built_in(request, y, share, own, labels)
            ]
    return found


def _as_counted(data: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """One data set for a user's function, which knows nothing of weights."""
    counts = weights > 0
    if np.ptp(weights[counts]) == 0:
        return data if counts.all() else np.ma.array(data, mask=~counts)
    if data.ndim > 1 or np.any(weights != np.round(weights)):
        raise ValueError(
            "The observations have unequal scales that are not counts of rows, and a function "
            f"cannot weigh them. Choose from {BUILT_IN}."
        )
    return np.repeat(data, weights.astype(int))


def _requests(statistic: Any) -> list[tuple[str, str | Callable[[np.ndarray], float]]]:
    if isinstance(statistic, Mapping):
        requests = list(statistic.items())
    else:
        several = isinstance(statistic, Sequence) and not isinstance(statistic, str)
        requests = [
            (getattr(one, "__name__", str(one)), one)
            for one in (statistic if several else [statistic])
        ]
    if not requests or not all(callable(one) or one in BUILT_IN for _, one in requests):
        raise ValueError(
            f"statistic must be one or more of {(*BUILT_IN, 'sites')} or functions of a data set, "
            f"but is {statistic!r}."
        )
    if len(dict(requests)) < len(requests):
        raise ValueError("Two statistics have the same name; pass a name → function mapping.")
    return requests


def _built_in(
    request: str,
    y: np.ndarray,
    share: np.ndarray,
    directions: dict[str, np.ndarray],
    num_labels: int,
) -> Iterator[tuple[str, str, np.ndarray]]:
    labels = [1] if num_labels == 2 else range(num_labels)
    if request == "mean":
        yield "mean", "location", y @ share
    elif request == "spread":
        variance = (y - (y @ share)[:, None]) ** 2 @ share / (1 - share @ share)
        yield "spread", "spread", np.sqrt(variance)
    elif request == "frequencies":
        frequency = np.array([(y == label) @ share for label in range(num_labels)])
        for label in labels:
            yield f"frequency of label {label}", "frequency", frequency[label]
        if num_labels > 2:
            yield "label entropy", "balance", entr(frequency).sum(0)
    elif directions:
        # The slope, not the correlation: under a wide prior the correlation is always near ±1,
        # and ordinary data would look like a conflict.
        centred = (x - x @ share for x in directions.values())
        projection = np.array([share * x / (share @ x**2) for x in centred]).T
        targets = ((f" of label {label}", y == label) for label in labels)
        for which, target in targets if num_labels else [("", y)]:
            slopes = (target - (target @ share)[:, None]) @ projection
            for name, slope in zip(directions, slopes.T, strict=True):
                yield f"association{which}{name}", "location", slope


def _directions(x: np.ndarray) -> dict[str, np.ndarray]:
    """The centred features that vary or, if they are many, their first principal components."""
    varying = np.flatnonzero(np.ptp(x, axis=0) > 0)
    centred = x[:, varying] - x[:, varying].mean(0)
    if len(varying) <= _MOST_DIRECTIONS:
        names = [f" with input {column}" if x.shape[1] > 1 else "" for column in varying]
        return dict(zip(names, centred.T, strict=True))
    from sklearn.utils.extmath import randomized_svd

    # Any directions that ignore y give a valid check, so a fixed sketch will do.
    left, size, _ = randomized_svd(centred / centred.std(0), _MOST_DIRECTIONS, random_state=0)
    kept = np.flatnonzero(size > 1e-8 * size[0])
    return {f" with input component {number}": left[:, number] * size[number] for number in kept}


def _count_labels(sets: np.ndarray) -> int:
    """The number of labels, if the values could be labels, and otherwise 0."""
    if sets.min() < 0 or sets.max() >= _MOST_LABELS:
        return 0
    if sets.dtype.kind == "f" and np.any(sets != np.round(sets)):
        return 0
    return max(int(sets.max()) + 1, 2)


def _looks_like_labels(sets: np.ndarray, num_labels: int) -> bool:
    """Counts thin out towards their largest value, or have more values than a data set can show."""
    rarest_end = min(np.mean(sets == 0), np.mean(sets == num_labels - 1))
    return num_labels == 2 or bool(rarest_end * num_labels > 0.2 and num_labels <= sets[0].size)
