"""The estimators' net and prior, for NumPy or JAX, so that a fitted estimator needs no JAX.

The net is an MLP beside a linear model. Gains, which are sampled like the weights, scale each
input, each layer and each of the two parts. So the data decide which columns count, how far the
fit departs from a linear one, and how much a regression's noise varies.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

LOG_NOISE = "log_sigma"
# Every other site's prior has mean zero.
PRIOR_MEANS = {LOG_NOISE: -1.0}

ACTIVATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "relu": lambda xp, h: xp.where(h > 0, h, 0),
    "tanh": lambda xp, h: xp.tanh(h),
    "gelu": lambda xp, h: h * (1 + xp.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3))) / 2,
    "silu": lambda xp, h: h * (1 + xp.tanh(h / 2)) / 2,
}

# Prior sds. A kernel's is divided by the root of its inputs' summed variances.
_KERNEL_SDS = {
    "regression": {"hidden.0": 1.5, "hidden": 2.0, "output": 0.5, "linear": 0.5, "noise": 0.25},
    "classification": {"hidden.0": 1.0, "hidden": 1.4, "output": 3.0, "linear": 1.5},
}
_LOG_GAIN_SDS = {"input": 0.5, "hidden": 0.4, "linear": 1.0, "noise": 1.5}


@dataclass(frozen=True)
class TableNet:
    """An MLP's sizes, from inputs to outputs. One output means a regression.

    Without ``least_noise``, targets that a net can fit exactly would leave the posterior improper.
    """

    sizes: tuple[int, ...]
    activation: str
    least_noise: float = 0.001

    @property
    def is_regression(self) -> bool:
        return self.sizes[-1] == 1

    @property
    def task(self) -> str:
        return "regression" if self.is_regression else "classification"

    @property
    def hidden(self) -> list[str]:
        return [f"hidden.{number}" for number in range(len(self.sizes) - 2)]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """By site. Those of the MLP have :class:`MLP`'s names."""
        layers = dict(zip([*self.hidden, "output"], pairwise(self.sizes), strict=True))
        shapes: dict[str, tuple[int, ...]] = {"input.log_gain": self.sizes[:1]}
        for layer, shape in (layers | {"linear": (self.sizes[0], self.sizes[-1])}).items():
            shapes |= {f"{layer}.kernel": shape, f"{layer}.bias": shape[1:], _gain(layer): ()}
        if self.is_regression:
            shapes |= {"noise.kernel": layers["output"], _gain("noise"): (), LOG_NOISE: ()}
        return shapes

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def prior_sds(self, scale: float, input_variance: float) -> dict[str, float]:
        """Each site's prior is Gaussian. ``scale`` multiplies the sds of the kernels."""
        kernels, sds = _KERNEL_SDS[self.task], {}
        for name, shape in self.shapes.items():
            layer, _, part = name.rpartition(".")
            kind = layer.partition(".")[0]
            if part == "kernel":
                is_first = layer in ("hidden.0", "linear") or not self.hidden
                fan_in = input_variance if is_first else shape[0]
                sds[name] = scale * kernels.get(layer, kernels[kind]) / math.sqrt(fan_in)
            else:
                sds[name] = 1.0 if part == "bias" else _LOG_GAIN_SDS.get(kind, 1.5)
        return sds

    def output(self, xp: Any, weights: Mapping[str, Any], x: Any) -> Any:
        """Logits, or a mean and the noise's sd, as (…, output, row).

        Weights may have leading axes, such as draws. Rows come last because, on a CPU, a narrow
        net's gradient is then up to twice as fast.
        """

        def gain(layer: str) -> Any:
            return xp.exp(weights[_gain(layer)])[..., None, None]

        def kernel(layer: str) -> Any:
            """A gain is applied to the kernel, which is smaller than the layer's values."""
            scaled = weights[f"{layer}.kernel"].mT * gain(layer)
            if layer in ("hidden.0", "linear") or not self.hidden:
                return scaled * xp.exp(weights["input.log_gain"])[..., None, :]
            return scaled

        def bias(layer: str) -> Any:
            return weights[f"{layer}.bias"][..., None]

        h = x.T
        for layer in self.hidden:
            h = ACTIVATIONS[self.activation](xp, kernel(layer) @ h + bias(layer))
        rest = kernel("linear") @ x.T + (bias("linear") + gain("output") * bias("output"))
        if not self.is_regression:
            return kernel("output") @ h + rest
        both = xp.concat([kernel("output"), kernel("noise")], axis=-2) @ h
        log_noise = both[..., 1:, :] + weights[LOG_NOISE][..., None, None]
        noise = self.least_noise + xp.exp(xp.minimum(log_noise, 10))
        return xp.concat([both[..., :1, :] + rest, noise], axis=-2)


def _gain(layer: str) -> str:
    return "log_gain" if layer == "output" else f"{layer}.log_gain"
