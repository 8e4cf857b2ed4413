"""Frozen layers below the sampled ones, run once for each row and not at every step."""

import dataclasses
from typing import Any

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
    if model._head is not None or len(model._moments) == len(model._network.sites):
        return model, data
    size, xp = min(batch_size, data.size), model._library.xp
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
    joined = (xp.concat(list(column)) for column in zip(*parts, strict=True))
    inputs = Inputs(tuple(model._library.spread_like(f, data.inputs.arrays[0]) for f in joined), {})
    # The same object for the same cut, so that it keeps what is compiled for it.
    if cut.model is None:
        cut.model = dataclasses.replace(model, _head=cut.above)
    return cut.model, data._replace(inputs=inputs)
