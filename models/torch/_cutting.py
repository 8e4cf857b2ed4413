"""A module, cut where the sampled weights first enter it, so that what lies below runs once.

The calls that depend on those weights are recorded during one pass, and then replayed alone under
other weights. Nothing is traced, so any module will do. A trial against the whole net shows whether
the recording is the whole story, and otherwise the whole net runs.
"""

import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from pp_bounded.models._net.data import Inputs
from pp_bounded.models._net.mode import Arrays, Mode
from pp_bounded.models._net.network import Cut
from pp_bounded.models._serving.features import gives_the_same
from pp_bounded.pyro._backend import seeded, tensors_in

Output = Callable[[Arrays, Arrays, Inputs], Any]
Way = Literal["whole", "replayed", "batched"]

# These say nothing of a tensor's values. Any other plain result must recur in a replay.
_OF_FORM = {"__get__", "__len__", "size", "dim", "ndimension", "numel", "stride", "data_ptr"}
_OF_FORM |= {"is_contiguous", "is_floating_point", "is_complex"}
# Draws run as one batch while their largest tensor together has no more values than this.
_CACHED_VALUES = 2**18


class _Slot(NamedTuple):
    number: int


class _Call(NamedTuple):
    """``results`` has each tensor's slot and shape, and ``plain`` a result without tensors."""

    function: Any
    arguments: Any
    read: list[int]
    results: list[tuple[int, Any]]
    plain: Any


class _Tape(TorchFunctionMode):
    """The calls of ``run()`` that depend on the weights.

    Each tensor has a slot: the weights first, the frozen arrays next, then others as they come.
    ``given`` has those that the calls took from the lower layers.
    """

    def __init__(self, run: Callable[[], Any], mode: Mode) -> None:
        super().__init__()
        self.names, self.calls, self.given = mode, list[_Call](), dict[int, Tensor]()
        self._slots: dict[int, tuple[Any, int, bool]] = {}
        self._count = 0
        for moves, arrays in zip((True, False), mode, strict=True):
            for tensor in arrays.values():
                self._new_slot(tensor, moves=moves)
        with self:
            self.output = run()
        self._result = pytree.tree_map_only(Tensor, self._slot, self.output)

    def _new_slot(self, tensor: Tensor, *, moves: bool) -> int:
        # A weak reference, or all of a pass's tensors would stay in memory.
        self._slots[id(tensor)] = weakref.ref(tensor), self._count, moves
        self._count += 1
        return self._count - 1

    def _moves(self, tensor: Tensor) -> bool:
        known = self._slots.get(id(tensor))
        return known is not None and known[2] and known[0]() is tensor

    def _slot(self, tensor: Tensor) -> _Slot:
        if id(tensor) not in self._slots or self._slots[id(tensor)][0]() is not tensor:
            # A copy, since the net may go on to change it in place.
            self.given[self._new_slot(tensor, moves=False)] = tensor.clone()
        return _Slot(self._slots[id(tensor)][1])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in((*args, *kwargs.values()))
        if not any(map(self._moves, tensors)):
            return func(*args, **kwargs)
        name, arguments = getattr(func, "__name__", ""), _mapped((args, kwargs), Tensor, self._slot)
        read = [self._slot(tensor).number for tensor in tensors]
        result = func(*args, **kwargs)
        made = _made(func, args, result)
        if made or name not in _OF_FORM:
            results = [(self._new_slot(x, moves=True), x.shape) for x in made]
            self.calls.append(_Call(func, arguments, read, results, None if made else result))
        return result

    @cached_property
    def _last_reads(self) -> dict[int, int]:
        last = {slot: at for at, call in enumerate(self.calls) for slot in call.read}
        kept = pytree.tree_leaves(self._result, lambda leaf: isinstance(leaf, _Slot))
        return last | {leaf.number: -1 for leaf in kept if isinstance(leaf, _Slot)}

    def replay(self, weights: Arrays, frozen: Arrays, given: dict[int, Tensor]) -> Any:
        """The output under other arrays. It raises if the net would have taken another path."""
        arrays = [*map(weights.get, self.names.weights), *map(frozen.get, self.names.frozen)]
        # Copies, because a call may work in place.
        slots = dict(enumerate(arrays)) | {n: x.clone() for n, x in (self.given | given).items()}
        for at, (function, arguments, read, results, plain) in enumerate(self.calls):
            args, kwargs = _mapped(arguments, _Slot, lambda slot: slots[slot.number])
            result = function(*args, **kwargs)
            made = _made(function, args, result)
            if [x.shape for x in made] != [s for _, s in results] or not (made or result == plain):
                raise RuntimeError("The net's path depends on its weights' values.")
            slots.update((slot, x) for (slot, _), x in zip(results, made, strict=True))
            for slot in read:
                if self._last_reads[slot] == at:
                    slots.pop(slot, None)
        is_slot = lambda leaf: isinstance(leaf, _Slot)  # noqa: E731
        return pytree.tree_map_only(_Slot, lambda x: slots[x.number], self._result, is_slot)


def _made(function: Any, args: Any, result: Any) -> list[Tensor]:
    return [args[0]] if function is Tensor.__setitem__ else tensors_in((result,))


def _mapped(nest: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """As ``tree_map_only``, which takes longer than a small layer."""
    if isinstance(nest, kind):
        return function(nest)
    if type(nest) is dict:
        return {key: _mapped(part, kind, function) for key, part in nest.items()}
    if type(nest) in (list, tuple):
        return type(nest)([_mapped(part, kind, function) for part in nest])
    return nest


# Many draws at one batch.


def each_draw(
    predict: Callable[[Arrays], Arrays],
    draws: Arrays,
    frozen: Arrays,
    way: Way,
    watching: Callable[[Arrays], AbstractContextManager[Any]],
) -> Arrays:
    """What ``predict`` gives for each of the stacked draws. The pass of the last is watched."""
    last, count = _draw(draws, -1), len(next(iter(draws.values()))) - 1
    with watching(last):
        tape = (
            _Tape(partial(predict, last), Mode(last, frozen)) if count and way != "whole" else None
        )
        parts = [_draw(tape.output if tape else predict(last), None)]
    others = _draw(draws, slice(count))
    if tape is not None:
        # The whole net has just run, so a failure is the replay's, and the whole net still serves.
        with suppress(Exception):
            parts.insert(0, _replayed(tape, others, frozen, way))
            count = 0
    parts[:0] = [_draw(predict(_draw(others, at)), None) for at in range(count)]
    return _joined(parts)


@torch.no_grad()
def best_way(predict: Callable[[Arrays], Arrays], draw: Arrays, frozen: Arrays) -> Way:
    """Layers may also talk through views or foreign code, which only a trial can show."""
    other, best = _moved(draw), "whole"
    expected, tape = predict(other), _Tape(partial(predict, draw), Mode(draw, frozen))
    pair = _joined([_draw(other, None)] * 2)
    with suppress(Exception):
        for way in ("replayed", "batched"):
            for name, found in _replayed(tape, pair, frozen, way).items():
                # Probabilities near 0 or 1 differ only in their ratios.
                room = 1e-30 if name == "probs" else 1e-4 * float(expected[name].abs().max())
                torch.testing.assert_close(found[0], expected[name], rtol=1e-3, atol=room)
            best = way
    return best  # type: ignore[return-value]


def _replayed(tape: _Tape, draws: Arrays, frozen: Arrays, way: str) -> Arrays:
    replay, count = partial(tape.replay, frozen=frozen, given={}), len(next(iter(draws.values())))
    together = 1
    # Under vmap, an exported program would have its example's sizes.
    if way == "batched" and not torch.compiler.is_exporting():
        largest = max(shape.numel() for call in tape.calls for _, shape in call.results)
        together = min(count, _CACHED_VALUES // largest)
    if together < 2:
        return _joined([_draw(replay(_draw(draws, at)), None) for at in range(count)])
    with warnings.catch_warnings():
        # Of a function that vmap must apply draw by draw, as we would have.
        warnings.filterwarnings("ignore", "There is a performance drop")
        return torch.vmap(replay, chunk_size=together if together < count else None)(draws)


def _draw(arrays: Arrays, index: Any) -> Arrays:
    return {name: values[index] for name, values in arrays.items()}


def _joined(parts: list[Arrays]) -> Arrays:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _moved(weights: Arrays) -> Arrays:
    return {n: 0.9 * w + 0.01 if w.is_floating_point() else w for n, w in weights.items()}


# Many steps over the same rows.


class _Head:
    """A tape whose given tensors with a row for each input are the features.

    Its calls hold the number of rows, so other batches are filled up or split.
    """

    def __init__(self, output: Output, mode: Mode, batch: Inputs) -> None:
        self._output, self._mode, self._rows = output, mode, batch.rows
        self.tape = self._recorded(mode.frozen, batch)
        self._features = [n for n, x in self.tape.given.items() if x.shape[:1] == (batch.rows,)]

    @torch.no_grad()
    def _recorded(self, frozen: Arrays, batch: Inputs) -> _Tape:
        mode = Mode(self._mode.weights, {name: frozen[name] for name in self._mode.frozen})
        return _Tape(partial(self._output, *mode, batch), mode)

    def below(self, frozen: Arrays, batch: Inputs) -> list[Tensor] | None:
        """None if the upper layers treat this batch otherwise than the first."""
        tape = self._recorded(frozen, batch)
        if tape.calls != self.tape.calls or tape.given.keys() != self.tape.given.keys():
            return None
        for number, first in self.tape.given.items():
            new = tape.given[number]
            if not (new.shape == first.shape if number in self._features else new.equal(first)):
                return None
        return [tape.given[number] for number in self._features]

    def above(self, weights: Arrays, frozen: Arrays, features: Any) -> Any:
        if (rows := len(features[0])) == self._rows:
            given = dict(zip(self._features, features, strict=True))
            return self.tape.replay(weights, frozen, given)
        indices = torch.arange(rows + -rows % self._rows, device="cpu") % rows
        batches = ([x[part] for x in features] for part in indices.split(self._rows))
        outputs = [self.above(weights, frozen, batch) for batch in batches]
        return pytree.tree_map(lambda *parts: torch.cat(parts)[:rows], *outputs)


def cut(output: Output, mode: Mode, sites: Any, batch: Inputs) -> Cut | None:
    """None if no frozen layer, of those in ``sites``, lies below the cut, or the trial fails."""
    # The net has run before, so a failure is the recording's, and the whole net still serves.
    with suppress(Exception):
        head = _Head(output, mode, batch)
        calls = head.tape.calls
        layers = {at for at, name in enumerate(mode.frozen, len(mode.weights)) if name in sites}
        skips = layers - {slot for call in calls for slot in call.read}
        if skips and all(call.plain is None for call in calls):
            whole, upper = (partial(_with_gradients, part, mode) for part in (output, head.above))
            if gives_the_same(whole, upper, batch, head.below(mode.frozen, batch)):
                return Cut(head.below, head.above)
    return None


def _with_gradients(function: Output, mode: Mode, inputs: Any) -> list[Any]:
    """A function's outputs, at other weights than the mode's, and the gradient of a sum of them."""
    # Seeded, because the upper layers may have dropout.
    with torch.inference_mode(False), torch.enable_grad(), seeded(0):
        weights = {name: w.requires_grad_() for name, w in _moved(mode.weights).items()}
        outputs = pytree.tree_leaves(function(weights, mode.frozen, inputs))
        total = [output.sin().sum() for output in outputs if output.requires_grad]
        gradients = torch.autograd.grad(total, [*weights.values()], materialize_grads=True)
    return [tensor.numpy(force=True) for tensor in (*outputs, *gradients)]
