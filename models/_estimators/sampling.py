"""Sampling a table's net with programs that many tables share.

Compiling takes longer than sampling a small table. So rows, columns and classes are padded to a
few sizes, and all else that differs between fits is an input of the program: the sampled values
are the weights in units of their prior, whose moments are frozen arrays of the model. Padding
adds nothing to the likelihood and takes up no room inside the wall.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import xarray as xr

from pp_bounded._io import netcdf
from pp_bounded._io.inference_data import groups_of
from pp_bounded._mixture.join import Groups
from pp_bounded.models._jax.model import Mode, NetModel, as_model
from pp_bounded.models._jax.network import Arrays
from pp_bounded.models._jax.pipeline import sample_net
from pp_bounded.models._jax.training import train
from pp_bounded.models._net.priors import Moments

from .net import TableNet, noise_sd

# A regression's steps are shorter, the less noise it has.
_NUM_STEPS = {"classification": 32, "regression": 64}
_REACH = 2.0
_LEAST_ROWS, _LEAST_COLUMNS, _LEAST_CLASSES = 384, 16, 4
_LEARNING_RATE = 0.1
_IMPOSSIBLE = -1e9
# The wall's width along a padding weight, in units of its width along a real one.
_UNBOUNDED = 1e5


def bucket(count: int, least: int) -> int:
    """The first of 2, 3, 4, 6, 8, 12, … that is neither under ``count`` nor under ``least``."""
    count = max(count, least)
    power = 2 ** math.ceil(math.log2(count))
    return power * 3 // 4 if count <= power * 3 // 4 else power


def _padded(net: TableNet) -> TableNet:
    inputs, *hidden, outputs = net.sizes
    outputs = 1 if net.is_regression else bucket(outputs, _LEAST_CLASSES)
    return replace(net, sizes=(bucket(inputs, _LEAST_COLUMNS), *hidden, outputs))


def _pad(values: Any, shape: tuple[int, ...], fill: float = 0.0) -> np.ndarray:
    result = np.full(shape, fill, jnp.result_type(float))
    result[tuple(map(slice, np.shape(values)))] = values
    return result


# Under jit, the many looks that the sampler takes at the model reuse one trace.
@partial(jax.jit, static_argnums=0)
def _apply(net: TableNet, params: Arrays, x: jax.Array) -> jax.Array:
    """The last column of ``x`` marks the real rows."""
    weights = {
        name: params["mean"][name] + params["sd"][name] * params[name] for name in net.shapes
    }
    output, real = net.output(jnp, weights, x[:, :-1]).T, x[:, -1]
    if net.is_regression:
        return jnp.stack([output[0], jnp.full_like(real, noise_sd(jnp, weights)), real]).T
    return (real * jax.nn.log_softmax(output + params["class_mask"][:, None], axis=0)).T


def _gaussian(output: jax.Array) -> dist.Distribution:
    mean, sd, real = output.T
    return dist.Normal(mean, sd, validate_args=False).mask(real > 0)


class _Normalised(dist.CategoricalLogits):
    """Takes its logits as log probabilities, so that a row of zeros adds nothing."""

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        log_probs = jnp.asarray(self.logits).T
        return jnp.where(jnp.arange(len(log_probs))[:, None] == value, log_probs, 0).sum(axis=0)


def _categorical(output: jax.Array) -> dist.Distribution:
    return _Normalised(output, validate_args=False)


@lru_cache(maxsize=8)
def _model(net: TableNet, rows: int, dtype: Any) -> NetModel:
    """A model keeps its compiled programs, which go when it falls out of this cache."""
    params: Arrays = {name: np.zeros(shape, dtype) for name, shape in net.shapes.items()}
    params |= {part: dict.fromkeys(net.shapes, np.zeros((), dtype)) for part in ("mean", "sd")}
    params["class_mask"] = np.zeros(net.sizes[-1], dtype)
    likelihood = _gaussian if net.is_regression else _categorical
    return as_model(
        partial(_apply, net), params, likelihood=likelihood, layers=[*net.shapes], batch_size=rows
    )


def padded_problem(
    net: TableNet, prior: Mapping[str, Moments], x: np.ndarray, y: np.ndarray
) -> tuple[NetModel, np.ndarray, np.ndarray, Arrays]:
    """The shared model, this table as its data, and its frozen arrays."""
    wide, rows = _padded(net), bucket(len(x), _LEAST_ROWS)
    inputs = _pad(x, (rows, wide.sizes[0] + 1))
    inputs[: len(x), -1] = 1
    targets = _pad(y, (rows,)).astype(inputs.dtype if net.is_regression else np.int32)
    frozen = {"class_mask": _pad(np.zeros(net.sizes[-1]), wide.sizes[-1:], _IMPOSSIBLE)}
    for name, (mean, sd) in prior.items():
        frozen |= {f"mean.{name}": _pad(mean, ()), f"sd.{name}": _pad(sd, ())}
    return _model(wide, rows, inputs.dtype), inputs, targets, frozen


def _start(net: TableNet, generator: np.random.Generator) -> Arrays:
    """Half a draw from the prior of the weights, and the prior's median spread."""
    start = {name: generator.normal(0, 0.5, shape) for name, shape in net.shapes.items()}
    return start | {net.spread: np.zeros(())}


def _default_beta(net: TableNet, modes: list[Mode]) -> float:
    """A classifier's wall lies ``_REACH`` times as far from a mode as the prior's mean does.

    Classes that are easy to part have short modes, whose predictions a wide region only blurs.
    Noisy labels have long modes, which overfit, and which the chain must be free to leave.
    """
    if net.is_regression:
        return 1.0
    squares = [sum(np.sum(np.square(v)) for v in mode.weights.values()) for mode in modes]
    return max(_REACH * math.sqrt(np.mean(squares) / net.size), 0.1)


def sample_table(
    net: TableNet,
    prior: Mapping[str, Moments],
    x: np.ndarray,
    y: np.ndarray,
    *,
    seed: int,
    beta: float | None,
    modes: int,
    epochs: int,
    progress_bar: bool,
    **options: Any,
) -> Groups:
    """Exact draws within β√d prior sds of each mode. ``options`` go to :func:`sample_net`."""
    model, x, y, frozen = padded_problem(net, prior, x, y)
    wide, key, generator = _padded(net), jax.random.key(seed), np.random.default_rng(seed)

    def padded(arrays: Arrays, fill: float = 0.0) -> Arrays:
        return {name: _pad(arrays[name], shape, fill) for name, shape in wide.shapes.items()}

    training: Any = {
        "epochs": epochs,
        "learning_rate": _LEARNING_RATE,
        "progress_bar": progress_bar,
    }
    # Training holds the spread fixed. On few rows the joint mode passes through every target with
    # next to no noise, and a chain takes very long to climb out of that funnel.
    held = frozen | {f"sd.{net.spread}": _pad(0, ())}
    starts = [Mode(padded(_start(net, generator)), held) for _ in range(modes)]
    trained = [train(model, x, y, key=key, start=start, **training) for start in starts]
    beta = _default_beta(net, trained) if beta is None else beta
    # The kernel's own β is a constant of its program, so ours goes into the scales.
    width = beta * math.sqrt(net.size / wide.size)
    scales = padded({n: np.full(s, width) for n, s in net.shapes.items()}, _UNBOUNDED * width)
    idata = sample_net(
        model,
        x,
        y,
        key=key,
        modes=[Mode(mode.weights, frozen) for mode in trained],
        fine_tune_epochs=0,
        region="ellipsoid",
        beta=1.0,
        curvature=scales,
        boundary="reflect",
        correction="full",
        temperature=1.0,
        num_steps=_NUM_STEPS[net.task],
        step_size=0.01,
        inverse_mass_matrix=1.0,
        adapt_mass_matrix=False,
        progress_bar=progress_bar,
        **options,
    )
    # With a checkpoint they are still in its files, which the user may then delete.
    groups = netcdf.loaded(netcdf.Contents(groups_of(idata), {})).groups
    return _unpadded(groups, net, prior, beta, width)


def _unpadded(
    groups: Groups, net: TableNet, prior: Mapping[str, Moments], beta: float, width: float
) -> Groups:
    """The groups as the real net's, with distances in prior sds."""
    region = groups["region"].assign_attrs(beta=beta, curvature="prior")
    del region.attrs["preset"]
    lengths = {name: region.variables[name] * width for name in ("radius", "travel", "path")}
    region = region.assign(lengths | {"annulus": lengths["radius"] / beta})
    posterior, center = (_as_weights(groups[name], net, prior) for name in ("posterior", "center"))
    sds = {name: xr.full_like(center.variables[name], sd) for name, (_, sd) in prior.items()}
    lp = groups["sample_stats"].variables["lp"]
    for name, shape in net.shapes.items():
        # The padding weights' own prior is no part of the real net's log density.
        terms = (groups["posterior"].variables[name].values ** 2 + math.log(2 * math.pi)) / 2
        terms[(..., *map(slice, shape))] = 0
        lp = lp + terms.reshape(*lp.shape, -1).sum(axis=-1)
    return {
        "posterior": posterior,
        "center": center,
        "scale": xr.Dataset(sds, center.coords),
        "region": region,
        "sample_stats": groups["sample_stats"].assign(lp=lp),
    }


def _as_weights(group: xr.Dataset, net: TableNet, prior: Mapping[str, Moments]) -> xr.Dataset:
    """The real net's weights: without the padding, and no longer in units of the prior."""
    kept: dict[Any, slice] = {}
    for name, shape in net.shapes.items():
        kept |= zip(group.variables[name].dims[::-1], map(slice, shape[::-1]), strict=False)
    group = group.isel(kept)
    weights = {name: mean + sd * group.variables[name] for name, (mean, sd) in prior.items()}
    return group.assign(weights | ({"sigma": noise_sd(np, weights)} if net.is_regression else {}))
