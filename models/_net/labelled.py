"""A user's training and held-out rows, checked against a model's likelihood."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from .data import Data, with_row_weights
from .likelihoods import Balanced
from .mode import NOISE_SITE
from .model import BaseModel

Model = TypeVar("Model", bound=BaseModel[Any])


def fitted_to(model: Model, x: Any, y: Any, sample_weight: Any) -> tuple[Model, Data, Data]:
    """The model for these rows; the rows, checked; and the same with their targets as given."""
    data, own = _read(model, x, y, sample_weight)
    size = model.batch_size or model._batch_size(data)
    model = for_targets(model, data)._with(batch_size=size)
    model._check_net(data)
    return model, data, own._replace(inputs=data.inputs)


def training_rows(model: BaseModel[Any], x: Any, y: Any, sample_weight: Any = None) -> Data:
    return _read(model, x, y, sample_weight)[0]


def held_out_rows(model: BaseModel[Any], held_out: Any) -> Data:
    """From ``(x, y)``, or a data set, loader or dict. Each target counts once or never."""
    x, y = held_out, None
    if isinstance(held_out, tuple | list) and len(held_out) == 2:
        if not all(isinstance(part, Mapping) for part in held_out):
            x, y = held_out
    elif held_out is None or hasattr(held_out, "shape") or isinstance(held_out, tuple):
        raise TypeError("held_out must be inputs and their targets, (x, y), or hold both.")
    return _checked(model, model._read(x, y), "held_out", weighted=False)


def for_targets(model: Model, data: Data) -> Model:
    """With a noise for each target, if there are several and one noise is learned."""
    shape = tuple(data.y.shape[1:])
    shared = model._learns_noise and not model.sigma.shape()
    if not (shared and model.likelihood == "gaussian" and len(shape) == 1):
        return model
    noise = model._values[NOISE_SITE]
    values = model._values | {NOISE_SITE: noise * model._cast(np.ones(shape), noise)}
    return model._once(shape, lambda: dataclasses.replace(model, _values=values))


def _read(model: BaseModel[Any], x: Any, y: Any, sample_weight: Any) -> tuple[Data, Data]:
    """The rows as the likelihood takes them, and as they were given."""
    if isinstance(x, Data):
        return x, x
    own = with_row_weights(model._library, model._read(x, y), sample_weight)
    return _checked(model, own, "The training data", weighted=True), own


def _checked(model: BaseModel[Any], data: Data, name: str, *, weighted: bool) -> Data:
    if data.y is None:
        raise ValueError(
            f"{name} has no targets. Give y, or batches that end with them or name them labels."
        )
    classes, found = model.class_weight if weighted else None, []
    classes = Balanced() if isinstance(classes, str) else classes

    def check() -> None:
        found.append(model._targets(*model.mode, data.inputs.take(slice(2)), y=data.y))

    def prepared(rows: Data) -> Data:
        rows = rows if weighted else rows._replace(weights=None)
        return model._placed(model._with_targets(rows, like, classes), like)

    model._dry_run(check)
    (like,) = found
    return prepared(data)._replace(fresh=data.fresh and data.fresh.then(prepared))
