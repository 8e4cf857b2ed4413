"""A module, cut where the sampled weights first enter it.

The calls that depend on those weights are recorded on a batch, and then replayed alone. Their other
arguments are the features. A trial on other rows and weights shows whether that is the whole story.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from pp_bounded.models._net.data import Inputs
from pp_bounded.models._net.mode import Arrays, Mode
from pp_bounded.models._net.model import Cut

Output = Callable[[Arrays, Arrays, Inputs], Any]

# After one of these, the net's next step may depend on the weights' values.
_READERS = ("item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__")


class _Slot(NamedTuple):
    number: int


class _Call(NamedTuple):
    function: Any
    arguments: list[Any]
    structure: Any
    results: list[int | None]


class _Recorder(TorchFunctionMode):
    """Each tensor has a slot: the weights first, the frozen arrays next, then others as they come.

    ``given`` has those that the recorded calls took from the lower layers.
    """

    def __init__(self, mode: Mode) -> None:
        super().__init__()
        self._held = [*mode.weights.values(), *mode.frozen.values()]
        self._slots = {id(tensor): number for number, tensor in enumerate(self._held)}
        self._moving = set(map(id, mode.weights.values()))
        self.calls: list[_Call] = []
        self.given: dict[int, Tensor] = {}
        self.reads_values = False

    def _new_slot(self, tensor: Tensor) -> int:
        self._held.append(tensor)
        self._slots[id(tensor)] = len(self._held) - 1
        return len(self._held) - 1

    def slotted(self, nest: Any) -> tuple[list[Any], Any]:
        leaves, structure = pytree.tree_flatten(nest)
        for leaf in leaves:
            if isinstance(leaf, Tensor) and id(leaf) not in self._slots:
                self.given[self._new_slot(leaf)] = leaf.clone()
        slots = [_Slot(self._slots[id(x)]) if isinstance(x, Tensor) else x for x in leaves]
        return slots, structure

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if self._moving.isdisjoint(map(id, pytree.tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        self.reads_values |= name in _READERS
        arguments = self.slotted((args, kwargs))
        result = func(*args, **kwargs)
        leaves = pytree.tree_leaves(result)
        changed = [args[0]] if name == "__setitem__" else []
        if made := changed + [leaf for leaf in leaves if isinstance(leaf, Tensor)]:
            self._moving.update(map(id, made))
            results = [self._new_slot(x) if isinstance(x, Tensor) else None for x in leaves]
            self.calls.append(_Call(func, *arguments, results))
        return result


class _Head:
    """The recorded calls. They hold the number of rows, so other batches are filled up or split."""

    def __init__(self, output: Output, mode: Mode, batch: Inputs) -> None:
        self._output, self._weights, self._rows = output, mode.weights, batch.rows
        self._frozen_names = list(mode.frozen)
        recorder, self._result = self._recorded(mode.frozen, batch)
        self._calls, self._first, self.reads_values = (
            recorder.calls, recorder.given, recorder.reads_values
        )  # fmt: skip
        self.features = [n for n, x in recorder.given.items() if x.shape[:1] == (batch.rows,)]

    @torch.no_grad()
    def _recorded(self, frozen: Arrays, batch: Inputs) -> tuple[_Recorder, Any]:
        frozen = {name: frozen[name] for name in self._frozen_names}
        with _Recorder(Mode(self._weights, frozen)) as recorder:
            output = self._output(self._weights, frozen, batch)
        return recorder, recorder.slotted(output)

    def below(self, frozen: Arrays, batch: Inputs) -> list[Tensor] | None:
        """None if the upper layers treat this batch otherwise than the first."""
        recorder = self._recorded(frozen, batch)[0]
        given = recorder.given
        if recorder.calls != self._calls or given.keys() != self._first.keys():
            return None
        for number, first in self._first.items():
            new = given[number]
            if not (new.shape == first.shape if number in self.features else new.equal(first)):
                return None
        return [given[number] for number in self.features]

    def above(self, weights: Arrays, frozen: Arrays, features: Any) -> Any:
        if (rows := len(features[0])) == self._rows:
            return self._replayed(weights, frozen, features)
        indices = torch.arange(rows + -rows % self._rows, device="cpu") % rows
        batches = ([x[part] for x in features] for part in indices.split(self._rows))
        outputs = [self._replayed(weights, frozen, batch) for batch in batches]
        return pytree.tree_map(lambda *parts: torch.cat(parts)[:rows], *outputs)

    def _replayed(self, weights: Arrays, frozen: Arrays, features: Any) -> Any:
        arrays = [*(weights[n] for n in self._weights), *(frozen[n] for n in self._frozen_names)]
        # Copies, because a call may work in place.
        given = self._first | dict(zip(self.features, features, strict=True))
        slots = dict(enumerate(arrays)) | {number: x.clone() for number, x in given.items()}

        def filled(leaves: list[Any], structure: Any) -> Any:
            values = [slots[x.number] if isinstance(x, _Slot) else x for x in leaves]
            return pytree.tree_unflatten(values, structure)

        for function, arguments, structure, results in self._calls:
            args, kwargs = filled(arguments, structure)
            made = pytree.tree_leaves(function(*args, **kwargs))
            slots.update({n: x for n, x in zip(results, made, strict=True) if n is not None})
        return filled(*self._result)

    def runs_all_of(self, layers: list[str]) -> bool:
        """Whether the recorded calls read each of these frozen arrays, which leaves no gain."""
        read = {x.number for call in self._calls for x in call.arguments if isinstance(x, _Slot)}
        return all(len(self._weights) + self._frozen_names.index(name) in read for name in layers)


def cut(output: Output, mode: Mode, sites: Any, batch: Inputs) -> Cut | None:
    """None if no frozen layer, of those in ``sites``, lies below the cut, or the trial fails."""
    try:
        head = _Head(output, mode, batch)
        if head.reads_values or head.runs_all_of([name for name in mode.frozen if name in sites]):
            return None
        order = torch.arange(batch.rows, device="cpu").roll(1)
        features = [x[order] for x in head.below(mode.frozen, batch) or ()]
        expected = _with_gradients(lambda w: output(w, mode.frozen, batch.take(order)), mode)
        found = _with_gradients(lambda w: head.above(w, mode.frozen, features), mode)
    except Exception:
        # The net has run before, so the recording is the cause, and the whole net still serves.
        return None
    for one, other in zip(expected, found, strict=True):
        if not torch.allclose(one, other, 0, 1e-3 * float(one.abs().max()) + 1e-6):
            return None
    return Cut(head.below, head.above)


def _with_gradients(function: Callable[[Arrays], Any], mode: Mode) -> list[Tensor]:
    """A function's outputs, at other weights than the mode's, and the gradient of a sum of them."""
    with torch.inference_mode(False), torch.enable_grad():
        weights = {name: (0.9 * w + 0.01).requires_grad_() for name, w in mode.weights.items()}
        outputs = pytree.tree_leaves(function(weights))
        total = [output.sin().sum() for output in outputs if output.requires_grad]
        gradients = torch.autograd.grad(total, [*weights.values()], materialize_grads=True)
    return [tensor.detach() for tensor in (*outputs, *gradients)]
