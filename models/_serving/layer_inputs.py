"""The vectors by which a net's dense and convolutional layers multiply their weights."""

from collections.abc import Callable
from functools import singledispatch
from typing import Any, NamedTuple

from array_api_compat import array_namespace

from pp_bounded.models._net.data import Inputs
from pp_bounded.models._net.mode import Arrays
from pp_bounded.models._net.model import BaseModel


class Window(NamedTuple):
    """How a convolution's kernel moves along one axis."""

    size: int
    stride: int
    dilation: int


class LayerInput(NamedTuple):
    """``values`` have the channels last. A convolution's are padded, and have ``windows``.

    ``convolve`` is ``times``, where the back end has a faster way than through the patches.
    """

    values: Any
    windows: tuple[Window, ...] = ()
    convolve: Callable[[Any], Any] | None = None

    def vectors(self) -> Any:
        """One row for each position in the batch: a token, a patch, or a whole input."""
        values, xp = self.values, array_namespace(self.values)
        for from_end, (size, stride, dilation) in enumerate(reversed(self.windows), start=1):
            travel = values.shape[-1 - from_end] - (size - 1) * dilation
            taps = (slice(tap * dilation, tap * dilation + travel, stride) for tap in range(size))
            values = xp.concat(
                [values[..., tap, *[slice(None)] * from_end] for tap in taps], axis=-1
            )
        return xp.reshape(values, (-1, values.shape[-1]))

    def times(self, matrix: Any) -> Any:
        """``vectors() @ matrix``."""
        xp = array_namespace(matrix)
        if self.convolve is None:
            return xp.astype(self.vectors(), matrix.dtype, copy=False) @ matrix
        return xp.reshape(self.convolve(matrix), (-1, matrix.shape[1]))

    def squared_lengths(self) -> Any:
        """Of the ``vectors()``."""
        xp = array_namespace(self.values)
        squares = xp.linalg.vector_norm(self.values, axis=-1, keepdims=True) ** 2
        return xp.sum(LayerInput(squares, self.windows).vectors(), axis=1)


Visit = Callable[[str, LayerInput], Any]


@singledispatch
def visit_layers(network: Any, arrays: Arrays, inputs: Inputs, visit: Visit) -> dict[str, Any]:
    """Run the net, and give ``visit(name, input)`` of each layer, in the order of their use.

    A layer is any product of weights with something that depends on the inputs, and it has its
    weights' name. Only the first use of the same weights counts, and only the first of the layers
    that read the same values, as attention's queries, keys and values do. Each back end registers
    its way to find them.
    """
    raise NotImplementedError(type(network))


@singledispatch
def in_parts(network: Any, function: Callable[[Inputs], Any], inputs: Inputs, rows: int) -> Any:
    """``function(inputs)``, an array with a row for each input; on a CPU, so many rows at a time.

    A convolution's patches are several times its input, and a whole batch's would leave the cache.
    """
    raise NotImplementedError(type(network))


def by_input(values: Any, rows: int, batch_first: bool) -> Any:
    """From (position in the batch, …) to (input, position, …)."""
    xp, width = array_namespace(values), values.shape[-1]
    if batch_first:
        return xp.reshape(values, (rows, -1, width))
    return xp.permute_dims(xp.reshape(values, (-1, rows, width)), (1, 0, 2))


def real_tokens(model: BaseModel[Any], inputs: Inputs) -> Any:
    """Which positions of a batch of sequences are not padding; None if nothing says so."""
    positional = dict(zip(model._network.signature.parameters, inputs.args, strict=False))
    tables = [(name, a) for name, a in Inputs((), positional | inputs.kwargs).named if a.ndim == 2]
    for name, values in tables:
        if name == "attention_mask":
            return values != 0
        if name.endswith("padding_mask"):
            return values == 0
        if name.endswith("mask"):
            # Such a mask may mark either kind of token, but the padding comes last.
            return values == values[:, :1]
    for index, _ in getattr(model._network, "padding", {}).values():
        for _, values in tables:
            if model._library.xp.isdtype(values.dtype, "integral"):
                return values != index
    return None


def shares_of(tokens: Any, like: Any) -> Any:
    """Each position's share in its input's means, for values laid out (input, position, …)."""
    xp = array_namespace(like)
    counts = xp.ones_like(like[:, :, 0])
    if tokens is not None and tuple(tokens.shape) == tuple(counts.shape):
        counts = xp.where(xp.asarray(tokens, device=getattr(like, "device", None)), counts, 0.0)
    return counts / xp.clip(xp.sum(counts, axis=1, keepdims=True), min=1.0)
