"""Data sets and loaders as rows that can be read in any order.

A loader is asked for each of its rows once, through a copy of it that differs only in its sampler.
So its workers, its ``collate_fn`` and a subclass's ``__iter__`` all do what they do for the user.
If a second reading gives other values or another order, training reads it anew at each epoch.
"""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import Signature
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as loading
from tqdm.auto import tqdm

from pp_bounded._memory import available_bytes, check_fits
from pp_bounded.models._net.data import (
    BATCH_SIZE,
    Data,
    Fresh,
    Inputs,
    checked_batch,
    from_arrays,
    inputs_of,
    is_array,
    required_arguments,
    with_row_weights,
)
from pp_bounded.models._net.likelihoods import IGNORED

from ._library import TORCH

_EXAMINED_ROWS = 64
_PLAIN_LOADER = "Give a plain DataLoader of the data set, and any weights as sample_weight."


def read(x: Any, y: Any, signature: Signature, *, scan: bool = True, pad_id: int = 0) -> Data:
    """Inputs and their targets, if any. ``pad_id`` is the token with which texts are filled up."""
    if isinstance(x, loading.Dataset):
        x = loading.DataLoader(x, BATCH_SIZE)
    if not _gives_batches(x):
        data = from_arrays(TORCH, signature, x, y, scan=scan)
        return data._replace(inputs=data.inputs.map(Tensor.detach)) if scan else data
    if y is not None:
        raise TypeError("A loader brings its own targets. Leave y out.")
    reader = _Reader(signature, pad_id)
    return reader.from_loader(x) if isinstance(x, loading.DataLoader) else reader.from_stream(x)


def _gives_batches(x: Any) -> bool:
    if isinstance(x, list):
        first: Any = x[0] if x else None
        if isinstance(first, tuple | list) and first and getattr(first[0], "ndim", 0) > 0:
            return len({np.shape(part) for part in first}) > 1
        return isinstance(first, Mapping)
    is_data = isinstance(x, Mapping | Sequence) or hasattr(x, "__array__")
    return isinstance(x, Iterable) and not is_data


class _Rows(NamedTuple):
    """The data set's indices that a sampler covers, each once, and how often it draws each."""

    indices: Sequence[Any]
    weights: Tensor | None = None


def _rows_of(sampler: Any) -> _Rows:
    """With shuffling and ``drop_last`` undone."""
    # Accelerate's wrapper, which gives each process its share.
    sampler = getattr(sampler, "batch_sampler", sampler)
    if type(sampler) is loading.BatchSampler:
        sampler = sampler.sampler
    kind = type(sampler).__iter__
    if kind is loading.WeightedRandomSampler.__iter__:
        indices = range(len(sampler.weights))
        if sampler.replacement:
            return _Rows(indices, sampler.weights)
        if sampler.num_samples == len(indices):
            return _Rows(indices)
    if kind is loading.DistributedSampler.__iter__:
        return _Rows(range(len(sampler.dataset)))
    if kind is loading.RandomSampler.__iter__:
        return _Rows(range(len(sampler.data_source)))
    if kind is loading.SubsetRandomSampler.__iter__:
        return _Rows([int(index) for index in sampler.indices])
    # Of any other, only its passes can tell.
    first, *others = (_flat(sampler) for _ in range(3))
    if all(other == first for other in others):
        return _Rows(first)
    if all(sorted(other) == sorted(first) for other in others):
        return _Rows(sorted(first))
    raise ValueError(
        f"The loader's {type(sampler).__name__} gives other rows at each pass, so it is not clear "
        f"which rows are the data, or how much each counts. {_PLAIN_LOADER}"
    )


def _flat(sampler: Iterable[Any]) -> list[Any]:
    entries = (entry.tolist() if is_array(entry) else entry for entry in sampler)
    return [index for entry in entries for index in (entry if isinstance(entry, list) else [entry])]


class _Requests(list[Any]):
    """A sampler that notes whether a loader has used it."""

    used = False

    def __iter__(self) -> Iterator[Any]:
        self.used = True
        return super().__iter__()


def _changed(loader: Any, **changes: Any) -> Any:
    """A copy with other attributes, which a loader does not let anyone set."""
    other = copy.copy(loader)
    # Its own generator, because it draws a seed for its workers at each pass.
    fresh = {"generator": torch.Generator().manual_seed(0), "_iterator": None, "in_order": True}
    vars(other).update(fresh | {"persistent_workers": False, "drop_last": False} | changes)
    return other


def _asked_for(loader: Any, requests: _Requests, **changes: Any) -> Any:
    place = "sampler" if loader.batch_sampler is None else "batch_sampler"
    return _changed(loader, **{place: requests}, **changes)


@dataclass(frozen=True)
class _Reader:
    signature: Signature
    pad_id: int

    def from_loader(self, loader: Any) -> Data:
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        size = loader.batch_size or getattr(sampler, "batch_size", None)
        if isinstance(loader.dataset, loading.IterableDataset):
            # In this process: each worker would repeat a stream that does not share itself out.
            whole = _changed(loader, num_workers=0)
            return self.from_stream(whole)
        # Its draws must not disturb the caller's random numbers.
        with torch.random.fork_rng(devices=[]):
            indices, weights = _rows_of(sampler)
        if loader.batch_sampler is None and not isinstance(sampler, loading.BatchSampler):
            # Each of the data set's items is a batch.
            if weights is not None:
                raise ValueError(f"The loader's sampler weighs whole batches. {_PLAIN_LOADER}")
            return self.from_stream(_asked_for(loader, _Requests(indices)))
        step = size or BATCH_SIZE
        requests = _Requests(list(indices[i : i + step]) for i in range(0, len(indices), step))
        batches = iter(_asked_for(loader, requests))
        first = list(itertools.islice(batches, 1))
        source = _InDataSet(self, loader, indices).examined() if requests.used and first else None
        data = self.from_batches(itertools.chain(first, batches), source)
        # A loader that goes its own way shows only by its count that it covers the same rows.
        if data.size != len(indices) and (weights is not None or source is None):
            raise ValueError(
                f"The {type(loader).__name__} gave {data.size} rows, but its sampler covers "
                f"{len(indices)}. {_PLAIN_LOADER}"
            )
        if source is None and weights is not None:
            raise ValueError(
                f"The {type(loader).__name__} draws its rows by weight. {_PLAIN_LOADER}"
            )
        if source is None:
            data = self.with_passes(data, loader)
        data = data._replace(batch_size=size)
        return data if weights is None else with_row_weights(TORCH, data, weights)

    def from_stream(self, batches: Iterable[Any]) -> Data:
        return self.with_passes(self.from_batches(batches), batches)

    def with_passes(self, data: Data, batches: Iterable[Any]) -> Data:
        """Batches that cannot be asked for by row are trained on as they come, if they vary."""
        if isinstance(batches, Iterator) or data.y is None:
            return data
        first, again = (Data(*self.split(next(iter(batches)))) for _ in range(2))
        data = data._replace(batch_size=first.size)
        if _are_equal(first, again) or data.y.shape[1:] != first.y.shape[1:]:
            return data
        return data._replace(fresh=Fresh(lambda *_: map(self.checked, batches)))

    def checked(self, batch: Any) -> Data:
        inputs, y = self.split(batch)
        return Data(inputs, checked_batch(TORCH, inputs, y, None))

    def from_batches(self, batches: Iterable[Any], source: "_InDataSet | None" = None) -> Data:
        """One pass. Inputs that are too large, or differ in shape, stay in their ``source``."""
        room, size, held = available_bytes() // 4, 0, 0
        kept: list[Inputs] | None = []
        targets = []
        for batch in tqdm(batches, "reading the data", delay=5, leave=False):
            inputs, y = self.split(batch)
            targets.append(checked_batch(TORCH, inputs, y, size))
            size, held = size + inputs.rows, held + sum(x.nbytes for x in inputs.arrays)
            if kept is None:
                continue
            kept.append(inputs)
            awkward = _is_ragged([kept[0], inputs]) or not (source is None or source.in_order)
            if source and (awkward or held * source.rows > room * size):
                kept = None
            elif held > room:
                check_fits(held, "Joining the stream's rows", "Give a data set with __getitem__.")
        if not size:
            raise ValueError("The loader gave no batches. Give at least one row.")
        labelled = targets[0] is not None
        fresh = source.fresh if source and labelled else None
        if kept is None:
            assert source is not None
            if size != source.rows:
                raise ValueError(
                    f"The loader gave {size} rows for {source.rows} indices, so they cannot be "
                    "read again one by one. Let it give one row for each, or pad all to one shape."
                )
            if labelled and len({y.shape[1:] for y in targets}) > 1:
                # A label for each token: only the loader knows on which side it pads.
                return Data(*source.at_once())
            return Data(source, torch.cat(targets).detach() if labelled else None, fresh=fresh)
        if _is_ragged(kept) and "attention_mask" not in kept[0].kwargs:
            raise ValueError(
                "The batches differ in shape, and have no attention_mask under which to pad them. "
                "Pad all rows to one length, or give a data set with a collate_fn."
            )
        columns = zip(*(inputs.named for inputs in kept), strict=True)
        fills = {"input_ids": self.pad_id}
        joined = iter([_joined([x for _, x in c], fills.get(c[0][0], 0)) for c in columns])
        y = _joined(targets, IGNORED) if labelled else None
        return Data(kept[0].map(lambda _: next(joined)), y, fresh=fresh)

    def split(self, batch: Any) -> tuple[Inputs, Any]:
        """Of a tuple, the last entry is the targets, unless the net needs it."""
        if not isinstance(batch, tuple | list):
            return inputs_of(TORCH, self.signature, batch)
        is_nested = not is_array(batch[0])
        labelled = len(batch) > (1 if is_nested else max(required_arguments(self.signature), 1))
        x = batch[0] if is_nested else batch[: len(batch) - labelled]
        inputs, y = inputs_of(TORCH, self.signature, tuple(x) if isinstance(x, list) else x)
        return inputs, batch[-1] if labelled else y


@dataclass(frozen=True)
class _InDataSet:
    """Inputs that stay in their data set, and are collated batch by batch.

    Attributes:
        varies: Whether the same rows come out differently each time, as under augmentation.
        in_order: Whether a batch has its rows in the order in which they were asked for.
    """

    reader: _Reader
    loader: Any
    indices: Sequence[Any]
    varies: bool = False
    in_order: bool = True

    @property
    def rows(self) -> int:
        return len(self.indices)

    @property
    def fresh(self) -> Fresh | None:
        return Fresh(self.batches, self.in_order) if self.varies or not self.in_order else None

    def examined(self) -> "_InDataSet":
        """Some rows are read twice, and then backwards. If inputs vary, targets show the order."""
        rows = np.unique(np.linspace(0, self.rows - 1, _EXAMINED_ROWS, dtype=int))
        first, again, backwards = self.batches([rows, rows, rows[::-1]], None)
        turned = backwards.take(np.arange(backwards.size)[::-1].copy())
        if varies := not _are_equal(first, again):
            # Targets that vary too, as mixed-up ones do, cannot be matched with their rows.
            first, turned = (one._replace(inputs=Inputs((), {})) for one in (first, turned))
        in_order = _are_equal(first, turned)
        return replace(self, varies=varies, in_order=in_order)

    def batches(self, asked: list[np.ndarray], generator: Any) -> Iterator[Data]:
        """With a ``generator``, the loader's workers read them under a new seed."""
        requests = _Requests([self.indices[row] for row in rows.tolist()] for rows in asked)
        changes: dict[str, Any] = {"num_workers": 0}
        if generator is not None:
            changes = {"generator": torch.Generator().manual_seed(int(generator.integers(2**62)))}
        return map(self.reader.checked, _asked_for(self.loader, requests, **changes))

    def take(self, rows: Any) -> Inputs:
        asked = np.arange(self.rows)[rows] if isinstance(rows, slice) else rows
        (batch,) = self.batches([asked], None)
        return batch.inputs

    def in_memory(self) -> Inputs:
        return self.at_once()[0]

    def at_once(self) -> tuple[Inputs, Any]:
        size = self.rows * sum(x.nbytes for x in self.take(slice(1)).arrays)
        check_fits(2 * size, "Padding all the rows to one length", "Give a part of them at a time.")
        (batch,) = self.batches([np.arange(self.rows)], None)
        return batch.inputs, batch.y


def _are_equal(one: Data, other: Data) -> bool:
    pairs = zip([*one.inputs.arrays, one.y], [*other.inputs.arrays, other.y], strict=True)
    return all(a is b or torch.equal(TORCH.array(a), TORCH.array(b)) for a, b in pairs)


def _is_ragged(batches: list[Inputs]) -> bool:
    return len({tuple(x.shape[1:] for x in inputs.arrays) for inputs in batches}) > 1


def _joined(parts: list[Tensor], fill: int) -> Tensor:
    """End to end, each filled up at the end of its other axes."""
    shape = np.max([part.shape[1:] for part in parts], axis=0).tolist()
    if all(list(part.shape[1:]) == shape for part in parts):
        return torch.cat(parts).detach()
    whole, begin = parts[0].new_full((sum(map(len, parts)), *shape), fill), 0
    for part in parts:
        whole[(slice(begin, begin := begin + len(part)), *map(slice, part.shape[1:]))] = part
    return whole.detach()
