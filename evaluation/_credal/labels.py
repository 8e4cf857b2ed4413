"""The smallest set of labels that every member of a credal set finds likely enough."""

from itertools import combinations
from typing import Any

import numpy as np

from pp_bounded.evaluation._draws import check_share
from pp_bounded.evaluation._hdr.regions import LabelSet

from .bounds import member_probs

_MOST_TO_ENUMERATE = 12  # classes


def credal_label_set(members: Any, prob: float = 0.95) -> LabelSet:
    """The smallest label set whose lower probability, its `mass`, is at least `prob`.

    Of the sets of that size it is the one with the most mass. It is never larger than the union
    of the members' own sets, and can be smaller.

    >>> credal_label_set([[[[0.8, 0.15, 0.05]]], [[[0.7, 0.25, 0.05]]]], prob=0.9)
    LabelSet(90%: [0, 1], mass 0.95)
    """
    check_share(prob)
    probs, classes = member_probs(members)
    rows = probs.reshape(len(probs), -1, probs.shape[-1]).swapaxes(0, 1)
    if rows.shape[-1] <= _MOST_TO_ENUMERATE:
        blocks = np.array_split(rows, -(-len(rows) // 1000))
        mask = np.concatenate([_enumerate(block, prob - 1e-12) for block in blocks])
    else:
        mask = np.array([_solve(row, prob - 1e-12) for row in rows])
    return LabelSet._from_mask(mask, probs, classes, prob)


def _enumerate(rows: np.ndarray, prob: float) -> np.ndarray:
    """Try every subset, by rising size, on (input, member, class)."""
    num_classes = rows.shape[-1]
    mask = np.ones((len(rows), num_classes), dtype=bool)
    todo = np.arange(len(rows))
    for size in range(1, num_classes):
        subsets = np.eye(num_classes)[list(combinations(range(num_classes), size))].sum(1)
        lower = (rows[todo] @ subsets.T).min(1)
        done = lower.max(-1) >= prob
        mask[todo[done]] = subsets[lower[done].argmax(-1)]
        todo = todo[~done]
    return mask


def _solve(probs: np.ndarray, prob: float) -> np.ndarray:
    """One input's (member, class) as an integer programme: a greedy choice is not the smallest."""
    from scipy.optimize import Bounds, LinearConstraint, milp

    num_members, num_classes = probs.shape
    floor = probs.min(0)
    if floor.max() >= prob:
        return np.arange(num_classes) == floor.argmax()
    # The last unknown is the lower probability. Its reward is under one label's cost, so it only
    # breaks ties. The scale keeps the solver's tolerance from admitting a set just short of prob.
    scale = 1e4
    solution = milp(
        np.append(np.ones(num_classes), -0.5 / scale),
        constraints=LinearConstraint(np.hstack([scale * probs, -np.ones((num_members, 1))]), 0),
        integrality=np.append(np.ones(num_classes), 0),
        bounds=Bounds(
            np.append(np.zeros(num_classes), scale * prob), np.append(np.ones(num_classes), scale)
        ),
        options={"mip_rel_gap": 0},
    )
    if not solution.success:
        raise RuntimeError(f"No label set was found ({solution.message}); try ihdr instead.")
    return solution.x[:-1] > 0.5
