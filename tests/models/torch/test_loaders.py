"""Every form in which data can come gives the same rows."""

import inspect

import numpy as np
import pytest
from pyro_targets import torch
from torch.utils import data

from pp_bounded.models.torch._loaders import read

X, Y = torch.arange(20.0).reshape(10, 2), torch.arange(10)


def forward(pixel_values: torch.Tensor, labels=None):
    pass


ONE = inspect.signature(forward)
TWO = inspect.signature(lambda ids, mask: None)
PAIRS = data.TensorDataset(X, Y)


class Stream(data.IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


class Doubling(data.DataLoader):
    def __iter__(self):
        return ((2 * x, y) for x, y in super().__iter__())


class Buckets(data.Sampler):
    def __iter__(self):
        return iter(torch.randperm(10).split(3))


class Balancing(data.Sampler):
    def __iter__(self):
        return iter(torch.randint(10, (10,)).tolist())


def records(x_key, y_key):
    rows = [{x_key: x, y_key: y, "file": "a.png"} for x, y in zip(X, Y, strict=True)]
    return data.DataLoader(rows, 4)


@pytest.mark.parametrize("room", [2**40, 100], ids=["in memory", "too large for it"])
@pytest.mark.parametrize(
    "given",
    [
        (X, Y),
        (X.numpy()[::-1].copy()[::-1], Y.tolist()),
        ({"pixel_values": X, "labels": Y, "index": Y}, None),
        (PAIRS, None),
        (data.DataLoader(PAIRS, 4, shuffle=True, drop_last=True), None),
        (
            data.DataLoader(
                data.ConcatDataset([PAIRS] * 2), 3, sampler=data.SubsetRandomSampler(range(10))
            ),
            None,
        ),
        (data.DataLoader(Stream(), 4, drop_last=True, num_workers=2), None),
        (data.DataLoader(PAIRS, 4, shuffle=True, num_workers=2, persistent_workers=True), None),
        (data.DataLoader(PAIRS, 4, sampler=data.DistributedSampler(PAIRS, 3, 1)), None),
        (data.DataLoader(PAIRS, 4, sampler=data.RandomSampler(PAIRS, True, 25)), None),
        (data.DataLoader(PAIRS, batch_sampler=Buckets()), None),
        (
            data.DataLoader(
                PAIRS, None, sampler=data.BatchSampler(data.RandomSampler(PAIRS), 4, True)
            ),
            None,
        ),
        (Doubling(data.TensorDataset(X / 2, Y), 4, shuffle=True, drop_last=True), None),
        (list(data.DataLoader(PAIRS, 4)), None),
        (records("pixel_values", "labels"), None),
        (records("image", "label"), None),
        (data.DataLoader([({"pixel_values": x}, y) for x, y in PAIRS], 4), None),
    ],
)
def test_rows_come_in_order_with_none_dropped(given, room, monkeypatch):
    monkeypatch.setattr("pp_bounded.models.torch._loaders.available_bytes", lambda: room)
    found, rows = read(*given, ONE), torch.tensor([9, 0, 9])
    assert found.size == 10
    assert torch.equal(found.y, Y)
    (x,) = found.inputs.take(rows).arrays
    assert torch.equal(x, X[rows])


def test_a_weighted_sampler_gives_each_row_once_with_its_weight():
    weights = torch.arange(1.0, 11)
    found = read(
        data.DataLoader(PAIRS, 4, sampler=data.WeightedRandomSampler(weights, 7)), None, ONE
    )
    torch.testing.assert_close((found.y, found.weights.float()), (Y, weights))


def test_accelerates_loader_gives_each_row_once():
    accelerate = pytest.importorskip("accelerate")
    loader = accelerate.data_loader.prepare_data_loader(data.DataLoader(PAIRS, 4, shuffle=True))
    found = read(loader, None, ONE)
    assert sorted(found.y.tolist()) == Y.tolist()
    assert torch.equal(found.inputs.args[0], X[found.y])


def test_a_forward_with_keywords_gets_the_whole_batch_and_another_says_what_it_leaves_out():
    batch = {"ids": X, "attention_mask": -X, "labels": Y}
    for forward in (lambda ids, **kwargs: None, lambda *args, **kwargs: None):
        assert list(read(batch, None, inspect.signature(forward)).inputs.kwargs) == [
            "ids",
            "attention_mask",
        ]
    with pytest.warns(UserWarning, match=r"\['attention_mask'\] is left out"):
        read(batch, None, inspect.signature(lambda ids, mask=None: None))


def test_the_last_of_a_tuple_is_the_target_unless_the_net_needs_it():
    labelled, bare = (read(data.TensorDataset(X, -X, *y), None, TWO) for y in ([Y], []))
    assert torch.equal(labelled.y, Y)
    assert bare.y is None
    for found in (labelled, bare, read((X, -X), Y, TWO)):
        torch.testing.assert_close(found.inputs.take(slice(2)).args, (X[:2], -X[:2]))


def test_ragged_rows_are_padded_by_the_loaders_own_function():
    def pad(rows):
        x, y = zip(*rows, strict=True)
        return torch.nn.utils.rnn.pad_sequence(x, batch_first=True), torch.tensor(y)

    loader = data.DataLoader([(torch.ones(n + 1), n) for n in range(5)], 2, collate_fn=pad)
    (x,) = read(loader, None, ONE).inputs.take(torch.tensor([2, 0])).args
    assert x.tolist() == [[1, 1, 1], [1, 0, 0]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((PAIRS, Y), "brings its own targets"),
        (({"a": X, "b": X}, None), r"keys \['a', 'b'\].*takes \['pixel_values'"),
        ((data.DataLoader(PAIRS, 4, sampler=Balancing()), None), "other rows at each pass"),
        (([(X[:3], Y[:3]), (X[:3, :1], Y[:3])], None), "differ in shape"),
        ((np.array(["a"]), None), "array of numbers"),
        ((X[:0], None), "is empty"),
        ((data.DataLoader([], 2), None), "no batches"),
        (
            (data.DataLoader(data.TensorDataset(1 / (X - 18), Y), 4), None),
            "infinity, first in row 9",
        ),
    ],
)
def test_unusable_data_is_refused_with_the_cause(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read(*given, ONE)
