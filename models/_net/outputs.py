"""How to read a classifier's outputs: what its last layer did to the logits, and where they lie."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from .data import Inputs
from .library import Library
from .mode import Arrays
from .network import Net
from .priors import Site

# The inverse of a smaller probability has second derivatives that overflow in float32.
_LEAST = 1e-18
_PROBE_ROWS = 4


@dataclass
class Observed:
    """What a model has learned of its net by running it. Its copies share one.

    Attributes:
        inputs: The :func:`outline` of the first batch that it was given.
        activation: The last layer: "none", "softmax", "sigmoid" or "log sigmoid".
        bypassed: Whether the logits can be taken from before that layer. Otherwise it is inverted,
            which loses digits where the net is very sure.
        class_axis: Of outputs with more than two axes, once the targets' shape has shown it.
    """

    inputs: Any = None
    activation: str | None = None
    bypassed: bool = False
    class_axis: int | None = None

    def find_activation(self, network: Net, values: Arrays, trial: Any, categorical: bool) -> None:
        """``trial`` turns a method of the net into a function of NumPy's arrays alone.

        Logits may look like probabilities by chance, but not also when the weights are shaken. A
        log-softmax needs no undoing, because a softmax maps it to the same probabilities.
        """
        run, sites = trial(network), network.sites
        outputs = [check_array(run(values))]
        if possible := _activations(outputs[0], categorical):
            outputs += map(run, shaken(values, sites))
            possible = possible.intersection(*(_activations(one, categorical) for one in outputs))
        if not any((np.isfinite(output) & (output != 0)).any() for output in outputs):
            possible = set()
        found = next((k for k in ("softmax", "sigmoid", "log sigmoid") if k in possible), "none")
        if found != "none":
            before = map(trial(network.before_activation), (values, next(shaken(values, sites))))
            self.bypassed = all(
                logits is not None and _are_logits_of(found, logits, output)
                for logits, output in zip(before, outputs, strict=False)
            )
        self.activation = found


def outline(inputs: Inputs) -> list[Any]:
    """The shape of a row and the kind of number in each argument, as JSON, and none of the data."""

    def described(array: Any) -> list[Any]:
        kind = next((k for k in ("bool", "uint8", "int") if k in str(array.dtype)), "float")
        return [list(array.shape[1:]), kind]

    args, kwargs = inputs.map(described)
    return [list(args), kwargs]


def probe_inputs(outlined: list[Any]) -> Inputs:
    """Made-up rows for an :func:`outline`. Saved files rely on these exact values.

    Whole numbers are 0 or 1, which any table of embeddings and any mask allows. The first rows of
    real numbers are positive, for nets that take their logarithm.
    """

    def made_up(described: list[Any]) -> np.ndarray:
        shape, kind = (_PROBE_ROWS, *described[0]), described[1]
        counts = np.arange(1, np.prod(shape) + 1, dtype=float).reshape(shape)
        values = (counts * counts * 0.6180339887498949) % 1
        if kind == "float":
            values[2:] = 4 * values[2:] - 2
            return values.astype(np.float32)
        values.reshape(_PROBE_ROWS, -1)[:, 0] = 1
        return (values > 0.4).astype(np.int64 if kind == "int" else kind)

    return Inputs(tuple(outlined[0]), outlined[1]).map(made_up)


def shaken(values: Arrays, sites: Mapping[str, Site]) -> Iterator[Arrays]:
    """The net's arrays, pushed far in one random direction and then in the opposite one."""
    for sign in (1, -1):
        generator, moved = np.random.default_rng(0), dict(values)
        for name, site in sites.items():
            noise = sign * generator.standard_normal(site.shape, np.float32)
            reach = 3 / site.fan_in**0.5 if len(site.shape) > 1 else 10
            moved[name] = values[name] + reach * noise
        yield moved


def _activations(output: np.ndarray, categorical: bool) -> set[str]:
    """Those that could have given this output."""
    output = output[np.isfinite(output).reshape(len(output), -1).all(axis=1)]
    found = {"log sigmoid"} if not categorical and (output <= 0).all() else set()
    if ((output >= 0) & (output <= 1 + 1e-5)).all():
        sums = (output.sum(axis) for axis in (1, -1) if categorical and output.ndim > 1)
        is_softmax = any(np.allclose(total, 1, atol=0.02) for total in sums)
        found |= {"softmax", "sigmoid"} if is_softmax else {"sigmoid"}
    return found


def _are_logits_of(activation: str, logits: np.ndarray, output: np.ndarray) -> bool:
    """Whether ``activation`` makes ``output`` of ``logits``."""
    if activation == "softmax":
        candidates = [special.softmax(logits, axis) for axis in (1, -1)]
    else:
        candidates = [special.expit(logits)] if activation == "sigmoid" else []
    return any(np.allclose(one, output, atol=1e-5, equal_nan=True) for one in candidates)


def inverted(library: Library, activation: str, output: Any) -> Any:
    """The logits from which ``activation`` made ``output``."""
    xp = library.xp

    def log(probability: Any) -> Any:
        return xp.log(xp.clip(probability, min=_LEAST))

    if activation == "log sigmoid":
        return output - log(-xp.expm1(output))
    return log(output) if activation == "softmax" else log(output) - log(1 - output)


def class_axis_from(shape: tuple[int, ...], y: Any) -> int | None:
    """The axis of an output that holds the classes, if the targets leave only one possible."""
    if y.shape[1:] == shape[1:]:
        known = isinstance(y, np.ndarray)
        axes = [axis for axis in (1, -1) if known and np.allclose(y[:8].sum(axis), 1, atol=0.01)]
    else:
        wanted = [size for size in y.shape[1:] if size != 1]
        rest = {1: shape[2:], -1: shape[1:-1]}
        axes = [axis for axis, sizes in rest.items() if [n for n in sizes if n != 1] == wanted]
    return axes[0] if len(axes) == 1 else None


def class_axis(network: Net, shape: tuple[int, ...], given: int | None, seen: int | None) -> int:
    """The one that the user has ``given``, or that was ``seen`` from the targets, or the usual one.

    Where channels come first, so do an image's classes, but a sequence's come in both orders.
    Those are told by their number, which is the width of some layer.
    """
    if given and not -len(shape) < given < len(shape):
        raise ValueError(
            f"class_axis is {given}, but the net's output has shape {tuple(shape)}. "
            "Name one of its axes after the first."
        )
    channels_first, sites = network.has_channels_first(len(shape)), network.sites
    if given or seen or not channels_first or len(shape) > 3:
        return given or seen or (1 if channels_first else -1)
    widths = {n for site in sites.values() for n in site.shape[: 2 if len(site.shape) > 2 else 1]}
    if (shape[1] in widths) == (shape[2] in widths):
        raise ValueError(
            f"The net's output has shape {tuple(shape)}, in which either of the last two axes may "
            "hold the classes. Give as_model class_axis=1 or class_axis=-1."
        )
    return 1 if shape[1] in widths else -1


def check_array(output: Any) -> Any:
    if not hasattr(output, "ndim"):
        raise TypeError(
            f"The net must return an array, or something with logits, not {type(output).__name__}. "
            "Wrap it in a net that does, or give a likelihood function that reads this output."
        )
    return output


def logits_in(output: Any) -> Any:
    """An output's ``logits``, if it carries them as a key or an attribute."""
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    return getattr(output, "logits", output)
