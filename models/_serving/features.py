"""Frozen layers below the sampled ones, run once for each row and not at every step."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from pp_bounded._memory import available_bytes
from pp_bounded.models._net.data import Data, Inputs, windows
from pp_bounded.models._net.mode import Arrays
from pp_bounded.models._net.model import BaseModel


def above_frozen_layers(
    model: BaseModel[Any], frozen: Arrays, data: Data, batch_size: int
) -> tuple[BaseModel[Any], Data]:
    """A model of the upper layers alone, and rows that hold what those get from the lower ones.

    They are the given two if the net cannot be cut so, or the rows would fill the memory.
    """
    if model._head is not None or not model._has_frozen_layers or not in_order(data.inputs):
        return model, data
    size, library = min(batch_size, data.size), model._library
    if (cut := model._cut(frozen, data.inputs.take(slice(size)))) is None:
        return model, data
    parts: list[list[Any]] = []
    for rows, new in windows(data.size, size, overlap=True):
        features = cut.below(frozen, data.inputs.take(rows))
        if features is None:
            return model, data
        if not parts and 4 * sum(f.nbytes for f in features) * data.size / size > available_bytes():
            return model, data
        parts.append([f[-new:] for f in features])
    joined = [library.xp.concat(list(column)) for column in zip(*parts, strict=True)]
    if isinstance(data.inputs, Inputs):
        joined = [library.spread_like(features, data.inputs.arrays[0]) for features in joined]
    # The same object for the same cut, so that it keeps what is compiled for it.
    if cut.model is None:
        cut.model = dataclasses.replace(model, _head=cut.above)
    return cut.model, data._replace(inputs=Inputs(tuple(joined), {}))


def in_order(inputs: Any) -> bool:
    """Whether a batch has its rows in the order that was asked for. A loader may sort them."""
    return getattr(inputs, "in_order", True)


def gives_the_same(
    whole: Callable[[Any], list[Any]],
    upper: Callable[[Any], list[Any]],
    batch: Inputs,
    features: Any,
) -> bool:
    """Whether the upper layers, from a batch's features, give what the whole net does.

    The rows are mixed anew, with the first in its place: its output, which comes first in what the
    two functions return, must owe nothing to the others.
    """
    order = np.arange(batch.rows) // 2
    expected, found = whole(batch.take(order)), upper([one[order] for one in features])
    pairs = [*zip(expected, found, strict=True), (expected[0][0], whole(batch)[0][0])]
    return batch.rows > 1 and all(
        a.shape == b.shape and np.allclose(a, b, 0, 1e-3 * abs(a).max() + 1e-6) for a, b in pairs
    )
