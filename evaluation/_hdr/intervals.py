"""Unions of closed intervals, one union per row.

A batch is an array (row, interval, 2), in ascending order and padded with NaN.
"""

import numpy as np


def pack(row: np.ndarray, num_rows: int, *columns: np.ndarray) -> np.ndarray:
    """A batch from flat lists that are sorted by row, such as the lower and the upper ends."""
    count = np.bincount(row, minlength=num_rows)
    batch = np.full((num_rows, max(int(count.max()), 1), len(columns)), np.nan)
    batch[row, np.arange(len(row)) - (count.cumsum() - count)[row]] = np.stack(columns, -1)
    return batch


def join(batches: list[np.ndarray]) -> np.ndarray:
    """One batch with the rows of several."""
    joined = np.full((sum(map(len, batches)), max(b.shape[1] for b in batches), 2), np.nan)
    start = 0
    for batch in batches:
        joined[start : start + len(batch), : batch.shape[1]] = batch
        start += len(batch)
    return joined


def covered(batches: list[np.ndarray], times: int = 1) -> np.ndarray:
    """The points in at least `times` intervals: 1 is the union, len(batches) the intersection."""
    joined = np.concatenate(batches, axis=1)
    # Lower ends come first and the sort is stable, so intervals that touch are joined.
    ends = np.concatenate([joined[..., 0], joined[..., 1]], axis=1)
    order = np.argsort(ends, axis=1, kind="stable")
    ends = np.take_along_axis(ends, order, axis=1)
    step = np.where(order < joined.shape[1], 1, -1) * ~np.isnan(ends)
    depth = step.cumsum(axis=1)
    opens, closes = (step == 1) & (depth == times), (step == -1) & (depth == times - 1)
    return pack(np.nonzero(opens)[0], len(ends), ends[opens], ends[closes])


def length(batch: np.ndarray) -> np.ndarray:
    return np.nansum(batch[..., 1] - batch[..., 0], axis=-1)


def above(
    nodes: np.ndarray, height: np.ndarray, level: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Row, lower end and upper end of each run where a row's polyline reaches its level."""
    inside = np.pad(height >= level[:, None], ((0, 0), (1, 1)))
    row, first = np.nonzero(inside[:, 1:-1] & ~inside[:, :-2])
    last = np.nonzero(inside[:, 1:-1] & ~inside[:, 2:])[1]

    def crossing(inner: np.ndarray, outer: np.ndarray) -> np.ndarray:
        outer = outer.clip(0, nodes.shape[1] - 1)
        drop = height[row, inner] - height[row, outer]
        share = (height[row, inner] - level[row]) / np.where(drop > 0, drop, np.inf)
        return nodes[row, inner] + share * (nodes[row, outer] - nodes[row, inner])

    return row, crossing(first, first - 1), crossing(last, last + 1)
