"""Arrays, tuples and dicts as a net's arguments and their targets, checked."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any, NamedTuple

import numpy as np

from .library import Library

BATCH_SIZE = 64
TARGET_KEYS = ("labels", "label", "targets", "target", "y")

_VALUES_PER_SCAN = 2**20
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class Inputs(NamedTuple):
    """A net's arguments, each an array with a row for each input, or a dict of such arrays."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def named(self) -> list[tuple[str, Any]]:
        """Every array with its name for messages, in the order that :meth:`map` visits them."""

        def leaves(name: str, part: Any) -> Iterator[tuple[str, Any]]:
            if not isinstance(part, dict):
                yield name, part
                return
            for key, value in part.items():
                yield from leaves(key, value)

        return [leaf for part in (*self.args, self.kwargs) for leaf in leaves("x", part)]

    @property
    def arrays(self) -> list[Any]:
        return [array for _, array in self.named]

    @property
    def rows(self) -> int:
        return self.arrays[0].shape[0]

    def map(self, function: Callable[[Any], Any]) -> "Inputs":
        def mapped(part: Any) -> Any:
            if isinstance(part, dict):
                return {key: mapped(value) for key, value in part.items()}
            return function(part)

        return Inputs(tuple(map(mapped, self.args)), mapped(self.kwargs))

    def take(self, rows: Any) -> "Inputs":
        return self.map(lambda array: array[rows])

    def in_memory(self) -> "Inputs":
        return self


class Data(NamedTuple):
    """Rows that can be read in any order.

    Attributes:
        inputs: ``Inputs``, or anything else with its ``rows``, ``take`` and ``in_memory``.
        y: The targets, if there are any.
        weights: How much each row, or each of a row's targets, counts; None if all count once.
        batch_size: That of the loader from which the rows came.
        fresh: Reads the rows anew, if they are augmented or a batch does not keep their order.
    """

    inputs: Any
    y: Any = None
    weights: Any = None
    batch_size: int | None = None
    fresh: "Fresh | None" = None

    @property
    def size(self) -> int:
        return self.inputs.rows

    @property
    def reread(self) -> bool:
        """Whether each batch must bring its own targets, since ``y`` might not match its inputs."""
        return self.fresh is not None and not isinstance(self.inputs, Inputs)

    def take(self, rows: Any) -> "Data":
        if self.fresh and self.reread:
            (batch,) = self.fresh.read([np.arange(self.size)[rows]], None)
            return batch
        return self._with_inputs(self.inputs.take(rows), rows)

    def part(self, rows: np.ndarray) -> "Data":
        """As ``take``, but inputs that are not in memory stay where they are."""
        if isinstance(self.inputs, Inputs):
            return self.take(rows)
        part, fresh = self._with_inputs(Part(self.inputs, rows), rows), self.fresh
        if fresh is None:
            return part
        own = Fresh(lambda asked, generator: fresh.read([rows[r] for r in asked], generator))
        return part._replace(fresh=own)

    def settled(self) -> "Data":
        """With one reading for good, as a density needs."""
        return self.take(slice(None)) if self.reread else self._replace(fresh=None)

    def _with_inputs(self, inputs: Any, rows: Any) -> "Data":
        y, weights = (None if part is None else part[rows] for part in (self.y, self.weights))
        return Data(inputs, y, weights)


@dataclass(frozen=True)
class Fresh:
    """``read`` gives an epoch's batches, with their targets, from the rows that each should hold.

    Unless it is ``in_order``, a batch may have them in another order, or be of other rows.
    """

    read: Callable[[list[np.ndarray], Any], Iterator[Data]]
    in_order: bool = False

    def then(self, change: Callable[[Data], Data]) -> "Fresh":
        return Fresh(lambda *asked: map(change, self.read(*asked)), self.in_order)


class Part(NamedTuple):
    """Some rows of inputs, which may still be in a data set."""

    whole: Any
    chosen: Any

    @property
    def rows(self) -> int:
        return len(self.chosen)

    def take(self, rows: Any) -> Inputs:
        return self.whole.take(self.chosen[rows].reshape(-1))


def are_weights(values: np.ndarray) -> bool:
    return bool(np.isfinite(values).all() and values.min() >= 0 and values.max() > 0)


def with_row_weights(library: Library, data: Data, sample_weight: Any) -> Data:
    if sample_weight is None:
        return data
    if data.weights is not None:
        raise ValueError("The loader's sampler weighs the rows already. Drop sample_weight.")
    known = library.known(weights := as_rows(library, sample_weight, "sample_weight"))
    if tuple(weights.shape) != (data.size,) or not (known is None or are_weights(known)):
        raise ValueError(
            f"sample_weight must hold a finite weight for each of the {data.size} rows, none "
            f"negative and not all zero. It has shape {tuple(weights.shape)}."
        )
    if (fresh := data.fresh) is None:
        return data._replace(weights=weights)
    if not fresh.in_order:
        raise ValueError(
            "These batches do not keep their rows in order, so the rows' weights cannot follow "
            "them. Weigh the classes with class_weight, or give a loader that keeps the order."
        )

    def read(asked: list[np.ndarray], generator: Any) -> Iterator[Data]:
        for rows, batch in zip(asked, fresh.read(asked, generator), strict=True):
            yield batch._replace(weights=weights[rows])

    return data._replace(weights=weights, fresh=Fresh(read, in_order=True))


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def as_rows(library: Library, values: Any, name: str) -> Any:
    """``values`` as a numeric array of at least one row, without a copy if it is one."""
    array = values if hasattr(values, "device") or hasattr(values, "aval") else np.asarray(values)
    if isinstance(array, np.ndarray) and array.dtype.kind in "OUSMmT":
        raise TypeError(
            f"{name} must be an array of numbers, not {type(values).__name__} of {array.dtype}. "
            "Encode text and categories as numbers first."
        )
    if not array.ndim or not math.prod(array.shape):
        raise ValueError(
            f"{name} is empty or a single number (shape {tuple(array.shape)}). Give at least one "
            "row."
        )
    return library.array(array)


def check_finite_rows(library: Library, array: Any, name: str, first_row: int = 0) -> None:
    values = library.known(array)
    if values is None or values.dtype.kind in "biu":
        return
    # In slices, so that the check's own memory does not grow with the data.
    step = max(1, _VALUES_PER_SCAN // values[0].size)
    for begin in range(0, len(values), step):
        if not (finite := np.isfinite(values[begin : begin + step])).all():
            raise ValueError(
                f"{name} holds NaN or infinity, first in row "
                f"{first_row + begin + np.argwhere(~finite)[0, 0]}. Drop or impute such rows."
            )


def required_arguments(signature: Signature) -> int:
    return sum(
        p.default is p.empty and p.kind in _POSITIONAL for p in signature.parameters.values()
    )


def inputs_of(library: Library, signature: Signature, x: Any) -> tuple[Inputs, Any]:
    """An array, a tuple or a dict as the net's arguments, and the targets that a dict holds."""
    if isinstance(x, Inputs):
        return x, None
    if isinstance(x, Mapping):
        return _from_dict(library, signature, x)
    several = isinstance(x, tuple) and x and all(map(is_array, x))
    return Inputs(tuple(as_rows(library, part, "x") for part in (x if several else [x])), {}), None


def _from_dict(library: Library, signature: Signature, batch: Mapping[str, Any]) -> Any:
    parameters = signature.parameters
    required = [name for name, p in parameters.items() if p.default is Parameter.empty]
    target = next((key for key in TARGET_KEYS if key in batch and key not in required), None)
    y = None if target is None else batch[target]

    def converted(part: Mapping[str, Any]) -> dict[str, Any]:
        """Without what is no input, such as file names."""
        return {
            key: converted(value) if isinstance(value, Mapping) else as_rows(library, value, key)
            for key, value in part.items()
            if isinstance(value, Mapping) or _is_numeric(value)
        }

    arrays = converted({key: value for key, value in batch.items() if key != target})
    for key, value in batch.items():
        if key in parameters and key not in arrays and key != target and isinstance(value, list):
            raise TypeError(
                f"A batch's {key!r} is a list, but the net needs one array with a row for each "
                'input. Give the loader a collate_fn, or the data set with_format("torch").'
            )
    kinds = [parameter.kind for parameter in parameters.values()]
    named = {key: value for key, value in arrays.items() if key in parameters}
    alone = len(arrays) == 1 and library.unwraps_dicts and kinds[:1] != [Parameter.VAR_KEYWORD]
    if alone and not named:
        return Inputs(tuple(arrays.values()), {}), y
    if arrays and Parameter.VAR_KEYWORD in kinds and (named or not required_arguments(signature)):
        return Inputs((), arrays), y
    if named:
        # Something with a shape of its own, unlike a row's number, was surely meant for the net.
        if unused := [k for k, v in arrays.items() if k not in named and getattr(v, "ndim", 2) > 1]:
            warnings.warn(
                f"The net takes {list(parameters)}, so a batch's {unused} is left out. Rename it "
                "if the net needs it, and otherwise drop it.",
                stacklevel=2,
            )
        return Inputs((), named), y
    if arrays and required_arguments(signature) <= 1 and not _takes_an_array(signature):
        return Inputs((arrays,), {}), y
    raise ValueError(
        f"A batch has the keys {list(batch)}, but the net takes {list(parameters)}. Name the "
        f"inputs as the net does, and the targets one of {TARGET_KEYS}."
    )


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        first = value[0] if value else None
        return _is_numeric(first) if isinstance(first, list) else isinstance(first, int | float)
    kind = getattr(getattr(value, "dtype", None), "kind", "f")
    return bool(getattr(value, "shape", ())) and kind not in "OUST"


def _takes_an_array(signature: Signature) -> bool:
    """Whether the first argument is declared to be one, as in torch's own layers."""
    first = next(iter(signature.parameters.values()), None)
    return first is None or getattr(first.annotation, "__name__", "") in ("Tensor", "Array")


def checked_batch(library: Library, inputs: Inputs, y: Any, first_row: int | None) -> Any:
    """The targets as an array. Values are scanned too, unless ``first_row`` is None."""
    y = None if y is None else as_rows(library, y, "y")
    for name, values in inputs.named + ([] if y is None else [("y", y)]):
        if len(values) != inputs.rows:
            raise ValueError(
                f"x has {inputs.rows} rows but {name} has {len(values)}. Give one target per "
                "input, with the rows along the first axis."
            )
        if first_row is not None:
            check_finite_rows(library, values, name, first_row)
    return y


def from_arrays(library: Library, signature: Signature, x: Any, y: Any, *, scan: bool) -> Data:
    inputs, own = inputs_of(library, signature, x)
    return Data(
        inputs, checked_batch(library, inputs, own if y is None else y, 0 if scan else None)
    )


def windows(length: int, size: int, *, overlap: bool) -> Iterator[tuple[slice, int]]:
    """Slices that cover ``length``, each with its number of new items.

    With ``overlap`` the last is as long as the others, since a new shape is compiled anew.
    """
    for start in range(0, length, size):
        stop = min(start + size, length)
        yield slice(max(stop - size, 0) if overlap else start, stop), stop - start
