"""Tensors, data sets and loaders as rows that can be read in any order."""

import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as loading
from tqdm.auto import tqdm

from pp_bounded._memory import available_bytes, check_fits
from pp_bounded.models._pipeline.recipes import BATCH_SIZE

from ._network import Inputs

TARGET_KEYS = ("labels", "label", "targets", "target", "y")

_VALUES_PER_SCAN = 2**20


@dataclass(frozen=True)
class Data:
    """``take`` gives the inputs at some rows. ``batch_size`` is that of a loader."""

    size: int
    take: Callable[[Tensor | slice], Inputs]
    y: Tensor | None
    batch_size: int | None = None

    def slices(self, batch_size: int) -> Iterator[slice]:
        return (slice(begin, begin + batch_size) for begin in range(0, self.size, batch_size))

    def digest(self) -> int:
        """A checksum of all the rows, by which a checkpoint knows them again."""
        total = 0
        for rows in self.slices(BATCH_SIZE):
            parts = self.take(rows).tensors + ([] if self.y is None else [self.y[rows]])
            for part in parts:
                total = zlib.crc32(part.double().numpy(force=True).tobytes(), total)
        return total


def _tensor(values: Any, name: str) -> Tensor:
    if not isinstance(values, Tensor):
        array = np.asarray(values)
        if array.dtype.kind not in "fiub":
            raise TypeError(
                f"{name} must be an array of numbers, not {type(values).__name__} of "
                f"{array.dtype}. Encode text and categories as numbers first."
            )
        values = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    if not values.ndim or not values.numel():
        raise ValueError(
            f"{name} is empty or a single number (shape {tuple(values.shape)}). Give at least one "
            "row."
        )
    return values


def _check_finite(values: Tensor, name: str, first_row: int) -> None:
    # In slices, so that the check's own memory does not grow with the data.
    step = max(1, _VALUES_PER_SCAN // values[0].numel())
    for begin in range(0, len(values) * values.is_floating_point(), step):
        if not (finite := values[begin : begin + step].isfinite()).all():
            row = first_row + begin + int((~finite).nonzero()[0, 0])
            raise ValueError(
                f"{name} holds NaN or infinity, first in row {row}. Drop or impute such rows."
            )


def _named(batch: Mapping[str, Any], signature: Signature) -> tuple[Inputs, Any]:
    """A dict's entries that the net takes, and its targets."""
    parameters = signature.parameters
    required = [name for name, p in parameters.items() if p.default is Parameter.empty]
    target = next((key for key in TARGET_KEYS if key in batch and key not in required), None)
    rest = {k: v for k, v in batch.items() if k != target and isinstance(v, Tensor | np.ndarray)}
    chosen = {key: _tensor(value, key) for key, value in rest.items() if key in parameters}
    y = None if target is None else batch[target]
    if chosen:
        return Inputs((), chosen), y
    tensors = {key: _tensor(value, key) for key, value in rest.items()}
    kinds = [parameter.kind for parameter in parameters.values()]
    if len(tensors) == 1 and kinds[:1] != [Parameter.VAR_KEYWORD]:
        return Inputs(tuple(tensors.values()), {}), y
    if tensors and Parameter.VAR_KEYWORD in kinds:
        return Inputs((), tensors), y
    raise ValueError(
        f"A batch has the keys {list(batch)}, but the net's forward takes {list(parameters)}. Name "
        f"the inputs as forward does, and the targets one of {TARGET_KEYS}."
    )


def inputs_of(x: Any, signature: Signature) -> tuple[Inputs, Any]:
    """A tensor, a tuple or a dict as the net's arguments, and the targets that a dict holds."""
    if isinstance(x, Mapping):
        return _named(x, signature)
    several = isinstance(x, tuple) and x and all(isinstance(p, Tensor | np.ndarray) for p in x)
    return Inputs(tuple(_tensor(part, "x") for part in (x if several else [x])), {}), None


def _split(batch: Any, signature: Signature) -> tuple[Inputs, Any]:
    """A loader's batch. Of a tuple, the last entry is the targets, unless the net needs it."""
    if not isinstance(batch, tuple | list):
        return inputs_of(batch, signature)
    positional = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    needed = sum(
        p.default is p.empty and p.kind in positional for p in signature.parameters.values()
    )
    is_nested = not isinstance(batch[0], Tensor | np.ndarray)
    labelled = len(batch) > (1 if is_nested else max(needed, 1))
    x = batch[0] if is_nested else batch[: len(batch) - labelled]
    inputs, y = inputs_of(tuple(x) if isinstance(x, list) else x, signature)
    return inputs, batch[-1] if labelled else y


def _checked(inputs: Inputs, y: Any, first_row: int | None) -> Tensor | None:
    """The targets as a tensor. Values are scanned unless ``first_row`` is None."""
    y = None if y is None else _tensor(y, "y").detach()
    named = [*(("x", part) for part in inputs.args), *inputs.kwargs.items()]
    for name, values in named if y is None else [*named, ("y", y)]:
        if len(values) != inputs.rows:
            raise ValueError(
                f"x has {inputs.rows} rows but {name} has {len(values)}. Give one target per "
                "input, with the rows along the first axis."
            )
        if first_row is not None:
            _check_finite(values, name, first_row)
    return y


def _in_memory(inputs: Inputs, y: Tensor | None, batch_size: int | None = None) -> Data:
    return Data(inputs.rows, lambda rows: inputs.map(lambda x: x[rows]), y, batch_size)


def _order(loader: Any) -> Sequence[int] | None:
    """The rows that a loader covers, unshuffled and with none dropped; None for a stream."""
    if isinstance(loader.dataset, loading.IterableDataset) or loader.batch_sampler is None:
        return None
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if sampler is None:
        return list(itertools.chain.from_iterable(loader.batch_sampler))
    if isinstance(sampler, loading.SubsetRandomSampler):
        return [int(index) for index in sampler.indices]
    shuffles = isinstance(sampler, loading.RandomSampler) and len(sampler) == len(loader.dataset)
    return range(len(sampler)) if shuffles else list(sampler)


def _read(loader: Any, signature: Signature) -> Data:
    """Pass once over a loader. Inputs that are too large, or ragged, stay in its data set."""
    order, dataset, collate, batches = _order(loader), loader.dataset, loader.collate_fn, loader
    if order is not None:
        batches = loading.DataLoader(
            dataset, loader.batch_size or BATCH_SIZE, sampler=order, collate_fn=collate,
            num_workers=loader.num_workers, worker_init_fn=loader.worker_init_fn,
        )  # fmt: skip
    room, size, held = available_bytes() // 4, 0, 0
    kept: list[Inputs] | None = []
    targets = []
    for batch in tqdm(batches, "reading the data", delay=5, leave=False):
        inputs, y = _split(batch, signature)
        targets.append(_checked(inputs, y, size))
        size, held = size + inputs.rows, held + sum(x.nbytes for x in inputs.tensors)
        if kept is None:
            continue
        kept.append(inputs)
        ragged = [x.shape[1:] for x in inputs.tensors] != [x.shape[1:] for x in kept[0].tensors]
        if order is not None and (ragged or held * len(order) > room * size):
            kept = None
        elif ragged:
            raise ValueError("The stream's batches differ in shape. Pad all rows to one length.")
        elif held > room:
            check_fits(held, "Joining the stream's rows", "Give a data set that has __getitem__.")
    if not size:
        raise ValueError("The loader gave no batches. Give at least one row.")
    y = None if targets[0] is None else _joined_targets(targets)
    if kept is not None:
        columns = iter(
            [torch.cat(c).detach() for c in zip(*(i.tensors for i in kept), strict=True)]
        )
        return _in_memory(kept[0].map(lambda _: next(columns)), y, loader.batch_size)
    indices = np.asarray(order)

    def take(rows: Tensor | slice) -> Inputs:
        chosen = indices[rows if isinstance(rows, slice) else rows.numpy(force=True)]
        return _split(collate([dataset[index] for index in chosen.tolist()]), signature)[0]

    return Data(size, take, y, loader.batch_size)


def _joined_targets(targets: list[Any]) -> Tensor:
    if len({y.shape[1:] for y in targets}) > 1:
        raise ValueError("The batches' targets differ in shape. Give every row the same number.")
    return torch.cat(targets)


def read(x: Any, y: Any, signature: Signature, *, scan: bool = True) -> Data:
    """Inputs and their targets, if any. ``scan`` looks through tensors for NaN."""
    if isinstance(x, Data):
        return x
    if isinstance(x, loading.Dataset):
        x = loading.DataLoader(x, BATCH_SIZE)
    if isinstance(x, loading.DataLoader):
        if y is not None:
            raise TypeError("A loader brings its own targets. Leave y out.")
        return _read(x, signature)
    inputs, own = inputs_of(x, signature)
    y = _checked(inputs, own if y is None else y, 0 if scan else None)
    return _in_memory(inputs.map(Tensor.detach) if scan else inputs, y)
