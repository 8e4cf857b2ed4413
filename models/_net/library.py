"""What the code for nets needs from JAX with NumPyro, or from torch with Pyro."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Library:
    """Each back end has one.

    Attributes:
        name: Of the probabilistic language, for messages.
        xp: The array API's functions.
        dist: The module of distributions, whose constructors the two languages spell alike.
        categorical: Its classes of categorical distributions.
        bernoulli: And of Bernoulli ones.
        array: A NumPy array or one of the library's as one that it takes, if possible uncopied.
        known: An array's values on the host; None under ``jit``, where they cannot be read.
        sample: The language's ``sample``.
        plate: Its plate over the rows, from their number and the batch size.
        scale: Its handler that multiplies log densities.
        scored: A distribution over rows that draws as the given one does, but has the given
            function as its ``log_prob``.
        in_support: Whether each value is possible; None if that depends on the net's output.
        without_sites: A context in which declaring a site is an error.
        map: Applies a function to each entry of a vector in turn, and stacks the results.
        normal: Standard normal noise like each of a dict's arrays, from a whole number as the seed.
        value_and_gradient: Of a function from one array to a number, at an array.
        backend: The sampler's ``Backend`` for arrays like the given one.
        spread_like: The first array, with its rows spread over devices as the second's are.
        unwraps_dicts: Whether a net gets the only array of a dict in place of that dict.
        fixed_shapes: Whether each new shape of batch costs a compilation.
    """

    name: str
    xp: Any
    dist: Any
    categorical: tuple[type[Any], ...]
    bernoulli: tuple[type[Any], ...]
    array: Callable[[Any], Any]
    known: Callable[[Any], np.ndarray | None]
    biject_to: Callable[[Any], Any]
    sigmoid: Callable[[Any], Any]
    log_softmax: Callable[[Any, int], Any]
    sample: Callable[..., Any]
    plate: Callable[[int, int | None], AbstractContextManager[Any]]
    scale: Callable[[Any], AbstractContextManager[Any]]
    scored: Callable[[Any, Callable[[Any], Any]], Any]
    in_support: Callable[[Any, np.ndarray], np.ndarray | None]
    without_sites: Callable[[], AbstractContextManager[Any]]
    map: Callable[[Callable[[Any], Any], Any], Any]
    normal: Callable[[Any, dict[str, Any]], dict[str, Any]]
    value_and_gradient: Callable[[Callable[[Any], Any], Any], tuple[Any, Any]]
    backend: Callable[[Any], Any]
    spread_like: Callable[[Any, Any], Any]
    unwraps_dicts: bool
    fixed_shapes: bool

    def numpy(self, array: Any) -> np.ndarray:
        """The values of an array that is known not to be traced."""
        values = self.known(array)
        assert values is not None
        return values

    def values_or_tracer(self, array: Any) -> Any:
        values = self.known(array)
        return array if values is None else values

    def on_host(self, arrays: dict[str, Any]) -> dict[str, np.ndarray]:
        return {name: self.numpy(value) for name, value in arrays.items()}


def refuse_site(message: Any) -> None:
    """For the handler behind ``Library.without_sites``."""
    if message["type"] in ("sample", "param"):
        raise ValueError(
            f"The likelihood declares the site {message['name']!r}, but it may only return a "
            "distribution. Learn a scale with sigma=<its prior>, and anything else as an output of "
            "the net."
        )
