"""The estimators' net and prior, for NumPy or JAX, so that a fitted estimator needs no JAX.

The arrays have the names and shapes of :class:`MLP`'s.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from pp_bounded.models._net.priors import Moments

LOG_NOISE, LOG_GAIN = "log_sigma", "log_gain"
# Without a floor, targets that a net can fit exactly would leave the posterior without a mode.
_LEAST_NOISE = 0.005

ACTIVATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "relu": lambda xp, h: xp.where(h > 0, h, 0),
    "tanh": lambda xp, h: xp.tanh(h),
    "gelu": lambda xp, h: h * (1 + xp.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3))) / 2,
    "silu": lambda xp, h: h * (1 + xp.tanh(h / 2)) / 2,
}

# By task: the prior sd of a hidden kernel, the output's kernel and a bias. A kernel's is divided
# by the root of its number of inputs.
_SDS = {"classification": (1.0, 10.0, 1.0), "regression": (0.6, 3.0, 1.0)}


@dataclass(frozen=True)
class TableNet:
    """An MLP's sizes, from inputs to outputs. One output means a regression."""

    sizes: tuple[int, ...]
    activation: str

    @property
    def is_regression(self) -> bool:
        return self.sizes[-1] == 1

    @property
    def task(self) -> str:
        return "regression" if self.is_regression else "classification"

    @property
    def spread(self) -> str:
        """The one site that sets how sure the net is: the noise, or a factor on the logits."""
        return LOG_NOISE if self.is_regression else LOG_GAIN

    @property
    def layers(self) -> list[str]:
        return [*(f"hidden.{number}" for number in range(len(self.sizes) - 2)), "output"]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {self.spread: ()}
        for layer, (inputs, outputs) in zip(self.layers, pairwise(self.sizes), strict=True):
            shapes |= {f"{layer}.kernel": (inputs, outputs), f"{layer}.bias": (outputs,)}
        return shapes

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def prior(self, scale: float) -> dict[str, Moments]:
        """Each site's Gaussian. ``scale`` multiplies the sds of the kernels."""
        hidden, output, bias = _SDS[self.task]
        prior = {self.spread: Moments(-1.0 if self.is_regression else 0.0, 1.0)}
        for layer, inputs in zip(self.layers, self.sizes, strict=False):
            sd = scale * (output if layer == "output" else hidden) / math.sqrt(inputs)
            prior |= {f"{layer}.kernel": Moments(0.0, sd), f"{layer}.bias": Moments(0.0, bias)}
        return prior

    def output(self, xp: Any, weights: Mapping[str, Any], x: Any) -> Any:
        """Logits or means, as (…, row, output). Weights may have leading axes, such as draws."""
        # Rows last: on a CPU, a narrow net's gradient is then up to twice as fast.
        h = x.T
        for layer in self.layers:
            h = weights[f"{layer}.kernel"].mT @ h + weights[f"{layer}.bias"][..., None]
            if layer != "output":
                h = ACTIVATIONS[self.activation](xp, h)
        return (h if self.is_regression else h * xp.exp(weights[LOG_GAIN])[..., None, None]).mT


def noise_sd(xp: Any, weights: Mapping[str, Any]) -> Any:
    """A regression's noise, in sds of the target."""
    return _LEAST_NOISE + xp.exp(weights[LOG_NOISE])
