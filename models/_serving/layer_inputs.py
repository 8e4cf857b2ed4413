"""The vectors by which a net's dense and convolutional layers multiply their weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

from array_api_compat import array_namespace

from pp_bounded.models._net.data import Inputs
from pp_bounded.models._net.model import BaseModel


class Window(NamedTuple):
    """How a convolution's kernel moves along one axis."""

    size: int
    stride: int
    dilation: int


class LayerInput(NamedTuple):
    """What a layer meets. Each back end has its way to find them.

    A layer is any product of weights with something that depends on the inputs, and it has its
    weights' name. Only the first use of the same weights counts, and only the first of the layers
    that read the same values, as attention's queries, keys and values do.

    ``values`` have the channels last. A convolution's are padded, and have ``windows``.
    ``convolve`` is ``times``, where the back end has a faster way than through the patches.
    """

    values: Any
    windows: tuple[Window, ...] = ()
    convolve: Callable[[Any], Any] | None = None

    def vectors(self) -> Any:
        """One row for each position in the batch: a token, a patch, or a whole input."""
        values = self.values
        for from_end, (size, stride, dilation) in enumerate(reversed(self.windows), start=1):
            travel = values.shape[-1 - from_end] - (size - 1) * dilation
            taps = (slice(tap * dilation, tap * dilation + travel, stride) for tap in range(size))
            parts = [values[..., tap, *[slice(None)] * from_end] for tap in taps]
            values = array_namespace(values).concat(parts, axis=-1)
        return values.reshape(-1, values.shape[-1])

    def times(self, matrix: Any) -> Any:
        """``vectors() @ matrix``."""
        if self.convolve is not None:
            return self.convolve(matrix).reshape(-1, matrix.shape[1])
        vectors = self.vectors()
        if vectors.dtype != matrix.dtype:
            vectors = array_namespace(matrix).astype(vectors, matrix.dtype)
        return vectors @ matrix

    def squared_lengths(self) -> Any:
        """Of the ``vectors()``, as a column."""
        squares = (self.values * self.values).sum(-1, keepdims=True)
        return LayerInput(squares, self.windows).vectors().sum(-1, keepdims=True)


Visit = Callable[[str, LayerInput], Any]


def by_input(values: Any, rows: int, batch_first: bool) -> Any:
    """From (position in the batch, …) to (input, position, …)."""
    if batch_first:
        return values.reshape(rows, -1, values.shape[-1])
    return values.reshape(-1, rows, values.shape[-1]).swapaxes(0, 1)


def real_tokens(model: BaseModel[Any], inputs: Inputs, like: Any) -> Any:
    """1 at the positions of a batch of sequences that are not padding; None if nothing says so."""
    positional = dict(zip(model._network.signature.parameters, inputs.args, strict=False))
    tables = [(name, a) for name, a in Inputs((), positional | inputs.kwargs).named if a.ndim == 2]
    for name, values in tables:
        if name == "attention_mask":
            return model._cast(values != 0, like)
        if name.endswith("padding_mask"):
            return model._cast(values == 0, like)
        if name.endswith("mask"):
            # Such a mask may mark either kind of token, but the padding comes last.
            return model._cast(values == values[:, :1], like)
    for index, _ in getattr(model._network, "padding", {}).values():
        for _, values in tables:
            if model._library.xp.isdtype(values.dtype, "integral"):
                return model._cast(values != index, like)
    return None


def counted(tokens: Any, values: Any) -> Any:
    """Values laid out (input, position, …) with zeros for the padding, and each input's count."""
    if tokens is None or tokens.shape != values.shape[:2]:
        return values, values.shape[1]
    return values * tokens[..., None], tokens.sum(1, keepdims=True).clip(min=1)
