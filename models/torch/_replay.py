"""Many draws at one batch of inputs, with the frozen layers run once.

Nothing is traced, so any module will do. A layer without sampled weights is skipped whenever its
inputs equal those that it had under the first draw.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from pp_bounded.models._net.data import Inputs
from pp_bounded.models._net.mode import Arrays

from ._network import IN_USE, Network

_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)


class _Kept(NamedTuple):
    """A tensor and its value at the time, since later layers may change it in place."""

    tensor: Tensor
    version: int | None
    value: Tensor

    @classmethod
    def of(cls, tensor: Tensor) -> "_Kept":
        return cls(tensor, None if tensor.is_inference() else tensor._version, tensor.clone())

    @property
    def untouched(self) -> bool:
        return self.version is not None and self.tensor._version == self.version

    def equals(self, other: Any) -> bool:
        if other is self.tensor and self.untouched:
            return True
        return isinstance(other, Tensor) and torch.equal(other, self.value)

    def again(self) -> Tensor:
        return self.tensor if self.untouched else self.value.clone()


class _Nest(NamedTuple):
    """A call's arguments or its result."""

    leaves: list[Any]
    structure: Any

    @classmethod
    def of(cls, nest: Any) -> "_Nest | None":
        """None if it holds an object that could change unseen."""
        leaves, structure = pytree.tree_flatten(nest)
        if not all(isinstance(leaf, (Tensor, *_PLAIN)) for leaf in leaves):
            return None
        return cls([_Kept.of(x) if isinstance(x, Tensor) else x for x in leaves], structure)

    def equals(self, nest: Any) -> bool:
        leaves, structure = pytree.tree_flatten(nest)
        return structure == self.structure and all(
            old.equals(new) if isinstance(old, _Kept) else type(old) is type(new) and old == new
            for old, new in zip(self.leaves, leaves, strict=True)
        )

    def again(self) -> Any:
        leaves = [leaf.again() if isinstance(leaf, _Kept) else leaf for leaf in self.leaves]
        return pytree.tree_unflatten(leaves, self.structure)


class _Tape:
    """The outermost calls of frozen layers under the first draw, by their place in the order."""

    def __init__(self) -> None:
        self.calls: dict[int, tuple[nn.Module, _Nest, _Nest]] = {}
        self.place, self.recording, self.inside = 0, True, False

    def rewind(self) -> None:
        self.place, self.recording = 0, False

    def call(self, module: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.inside:
            return run(*args, **kwargs)
        self.place += 1
        if known := self.calls.get(self.place):
            if known[0] is module and known[1].equals((args, kwargs)):
                return known[2].again()
            # This call comes after a sampled layer, so later draws need not compare again.
            del self.calls[self.place]
        inputs = _Nest.of((args, kwargs)) if self.recording else None
        self.inside = True
        try:
            output = run(*args, **kwargs)
        finally:
            self.inside = False
        # A layer that changes its input has to do so every time.
        if inputs and inputs.equals((args, kwargs)) and (result := _Nest.of(output)):
            self.calls[self.place] = module, inputs, result
        return output


@contextmanager
def _taped(network: Network, sampled: Arrays) -> Iterator[_Tape]:
    """Give each frozen layer of our own copy another ``forward`` for a while."""
    moving = {id(p) for name, p in network.module.named_parameters() if name in sampled}
    frozen = [m for m in network.module.modules() if moving.isdisjoint(map(id, m.parameters()))]
    tape, own = _Tape(), [vars(module).get("forward") for module in frozen]
    try:
        for module in frozen:
            module.forward = partial(tape.call, module, module.forward)
        yield tape
    finally:
        for module, forward in zip(frozen, own, strict=True):
            vars(module).pop("forward", None)
            vars(module).update({"forward": forward} if forward else {})


Predict = Callable[[Arrays, Inputs], Arrays]


def _replayed(
    network: Network, predict: Predict, draws: list[Arrays], inputs: Inputs
) -> list[Arrays]:
    results = []
    with IN_USE, _taped(network, draws[0]) as tape:
        for weights in draws:
            results.append(predict(weights, inputs))
            tape.rewind()
    return results


@torch.no_grad()
def _replay_is_faithful(
    network: Network, predict: Predict, weights: Arrays, inputs: Inputs
) -> bool:
    """Layers may also talk through attributes or hooks, which only a trial can show."""
    row, others = inputs.take(slice(1)), {name: 0.9 * w + 0.01 for name, w in weights.items()}
    expected = predict(others, row)
    try:
        found = _replayed(network, predict, [weights, others], row)[1]
    except Exception:
        # The same call has just worked without the tape, so the tape is the cause.
        return False
    return all(torch.allclose(found[name], value) for name, value in expected.items())


def each_draw(
    network: Network, predict: Predict, draws: list[Arrays], inputs: Inputs
) -> list[Arrays]:
    """What ``predict`` gives for each draw of the sampled weights."""
    sampled, trials = tuple(draws[0]), network.replay_trials
    if len(draws) > 1 and not set(network.sites) <= set(sampled):
        if sampled not in trials:
            trials[sampled] = _replay_is_faithful(network, predict, draws[0], inputs)
        if trials[sampled]:
            return _replayed(network, predict, draws, inputs)
    return [predict(weights, inputs) for weights in draws]
