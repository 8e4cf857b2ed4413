"""Every form in which data can come gives the same rows."""

import inspect

import numpy as np
import pytest
from pyro_targets import torch
from torch.utils import data

from pp_bounded.models.torch._data import read

X, Y = torch.arange(20.0).reshape(10, 2), torch.arange(10)
ONE = inspect.signature(lambda pixel_values, labels=None: None)
TWO = inspect.signature(lambda ids, mask: None)
PAIRS = data.TensorDataset(X, Y)


class Stream(data.IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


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
        (data.DataLoader(Stream(), 4), None),
        (records("pixel_values", "labels"), None),
        (records("image", "label"), None),
        (data.DataLoader([({"pixel_values": x}, y) for x, y in PAIRS], 4), None),
    ],
)
def test_rows_come_in_order_with_none_dropped(given, room, monkeypatch):
    monkeypatch.setattr("pp_bounded.models.torch._data.available_bytes", lambda: room)
    found, rows = read(*given, ONE), torch.tensor([9, 0, 9])
    assert found.size == 10
    assert torch.equal(found.y, Y)
    (x,) = found.take(rows).tensors
    assert torch.equal(x, X[rows])


def test_the_last_of_a_tuple_is_the_target_unless_the_net_needs_it():
    labelled, bare = (read(data.TensorDataset(X, -X, *y), None, TWO) for y in ([Y], []))
    assert torch.equal(labelled.y, Y)
    assert bare.y is None
    for found in (labelled, bare, read((X, -X), Y, TWO)):
        torch.testing.assert_close(found.take(slice(2)).args, (X[:2], -X[:2]))


def test_ragged_rows_are_padded_by_the_loaders_own_function():
    def pad(rows):
        x, y = zip(*rows, strict=True)
        return torch.nn.utils.rnn.pad_sequence(x, batch_first=True), torch.tensor(y)

    loader = data.DataLoader([(torch.ones(n + 1), n) for n in range(5)], 2, collate_fn=pad)
    (x,) = read(loader, None, ONE).take(torch.tensor([2, 0])).args
    assert x.tolist() == [[1, 1, 1], [1, 0, 0]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((PAIRS, Y), "brings its own targets"),
        (({"a": X, "b": X}, None), r"keys \['a', 'b'\].*takes \['pixel_values'"),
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
