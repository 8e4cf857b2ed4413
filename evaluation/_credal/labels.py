"""The smallest set of labels that every member of a credal set finds likely enough."""

from functools import cache
from typing import Any

import numpy as np

from pp_bounded.evaluation._draws import check_share
from pp_bounded.evaluation._hdr.regions import LabelSet
from pp_bounded.evaluation._predictions import least_mass

from .bounds import member_probs

_MOST_TO_ENUMERATE = 12  # classes, for many inputs at once
_OPEN_LABELS = 16
_WEIGHT_STEPS = 40


def credal_label_set(members: Any, prob: float = 0.95) -> LabelSet:
    """A small label set whose lower probability, its `mass`, is at least `prob`.

    Up to 16 classes it is the smallest, and of that size the one with the most mass. With more,
    `smallest` says for each input whether that size is proved the least. The set is never larger
    than the union of the members' own sets.

    >>> credal_label_set([[[[0.8, 0.15, 0.05]]], [[[0.7, 0.25, 0.05]]]], prob=0.9)
    LabelSet(90%: [0, 1], mass 0.95)
    """
    check_share(prob)
    probs, classes = member_probs(members)
    needed = least_mass(classes, prob)
    rows = probs.reshape(len(probs), -1, probs.shape[-1]).swapaxes(0, 1)
    blocks = np.array_split(rows, -(-len(rows) // 1000))
    if rows.shape[-1] <= _MOST_TO_ENUMERATE:
        mask = np.concatenate([_enumerate(block, needed) for block in blocks])
        return LabelSet._from_mask(mask, probs, classes, prob)
    mixtures = np.concatenate([_hardest_mixture(block, needed) for block in blocks])
    masks, proved = zip(*map(_search, rows, mixtures, [needed] * len(rows)), strict=True)
    return LabelSet._from_mask(np.array(masks), probs, classes, prob, np.array(proved))


@cache
def _subsets(count: int, size: int) -> np.ndarray:
    """Indicators (label, subset) of every subset of this size."""
    bits = np.flatnonzero(np.bitwise_count(np.arange(2**count)) == size)
    return (bits >> np.arange(count)[:, None] & 1).astype(float)


def _enumerate(rows: np.ndarray, prob: float) -> np.ndarray:
    """Try every subset, by rising size, on (input, member, class)."""
    num_classes = rows.shape[-1]
    mask = np.ones((len(rows), num_classes), dtype=bool)
    todo = np.arange(len(rows))
    for size in range(1, num_classes):
        subsets = _subsets(num_classes, size)
        lower = (rows[todo] @ subsets).min(1)
        done = lower.max(-1) >= prob
        mask[todo[done]] = subsets.T[lower[done].argmax(-1)]
        todo = todo[~done]
    return mask


def _hardest_mixture(rows: np.ndarray, prob: float) -> np.ndarray:
    """For each input, about the mixture of the members that needs the most labels.

    A set that serves every member serves every mixture, so this bounds its size from below. Weight
    moves, in ever smaller steps, to the members that the mixture's own set serves worst.
    """
    weights = np.full(rows.shape[:2], 1 / rows.shape[1])
    best, most = rows.mean(1), np.zeros(len(rows))
    each, share = np.arange(len(rows))[:, None], np.empty(best.shape)
    for step in range(_WEIGHT_STEPS):
        mixture = (weights[:, None] @ rows)[:, 0]
        order = np.argsort(-mixture)
        ranked = mixture[each, order]
        # The last label counts in part, so that the size changes smoothly with the weights.
        share[each, order] = ((prob - ranked.cumsum(1)) / (ranked + 1e-300) + 1).clip(0, 1)
        size = share.sum(1)
        best[size > most], most = mixture[size > most], np.maximum(size, most)
        shortfall = prob - (rows @ share[..., None])[..., 0]
        largest = np.abs(shortfall).max(1, keepdims=True) + 1e-300
        weights *= np.exp(0.9**step * shortfall / largest)
        weights /= weights.sum(1, keepdims=True)
    return best


def _search(probs: np.ndarray, mixture: np.ndarray, prob: float) -> tuple[np.ndarray, bool]:
    """A set for one input's (member, class), and whether no smaller one can exist.

    At each size the mixture's likeliest labels are taken and its least likely left out, and every
    choice among those near the border is tried.
    """
    order = np.argsort(-mixture, kind="stable")
    ranked, count = np.append(mixture[order], 0), len(order)
    mixed, proved = ranked.cumsum(), True
    own = np.sort(probs)[:, ::-1]
    last = np.minimum((own.cumsum(1) < prob).sum(1), count - 1)
    union = (probs >= own[np.arange(len(own)), last, None]).sum(0) > 0
    for size in range(np.searchsorted(mixed, prob - 1e-14) + 1, union.sum() + 1):
        start = max(0, min(size - _OPEN_LABELS // 2, count - _OPEN_LABELS))
        taken, border = order[:start], order[start : start + _OPEN_LABELS]
        subsets = _subsets(len(border), size - start)
        lower = (probs[:, border] @ subsets + probs[:, taken].sum(1, keepdims=True)).min(0)
        if lower.max() >= prob:
            mask = np.zeros(count, bool)
            mask[taken], mask[border] = True, subsets[:, lower.argmax()]
            return mask, proved
        # Any other set of this size swaps a label from beyond the border, which costs the
        # mixture at least this much.
        stop = start + len(border)
        drops = ranked[start - 1] - ranked[size] if start else np.inf
        adds = ranked[size - 1] - ranked[stop] if stop < count else np.inf
        proved &= size == union.sum() or bool(mixed[size - 1] - min(drops, adds) < prob)
    return union, proved
