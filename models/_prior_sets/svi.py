"""The optimisation of a mean-field Gaussian, on NumPyro's SVI: its settings, start and steps."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpyro.infer import SVI, Trace_ELBO

from pp_bounded._arguments import positive, whole
from pp_bounded._jax import leaves
from pp_bounded._jax.density import Density
from pp_bounded._run.checkpoint import Checkpoint
from pp_bounded._run.driver import last_state
from pp_bounded._run.store import Journal
from pp_bounded._sampler.options import Options
from pp_bounded.models._jax.stochastic import adam, shuffled_batches

from . import elbo
from .elbo import KL_SCALES, MeanField
from .numpyro_problem import NumPyroProblem

_STEPS_PER_CALL = 100


@dataclass(frozen=True)
class Settings:
    """The optimisation's arguments of :func:`fit_vi`."""

    num_steps: int = 5000
    learning_rate: float = 0.01
    initial_sd: float = 0.01
    kl_scale: str = "batches"

    def __post_init__(self) -> None:
        whole("num_steps", self.num_steps)
        positive("learning_rate", self.learning_rate)
        positive("initial_sd", self.initial_sd)
        if self.kl_scale not in KL_SCALES:
            raise ValueError(
                f'kl_scale must be "batches" (1/M) or "rows" (1/N), not {self.kl_scale!r}.'
            )

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Settings":
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(set(options) - set(known)):
            raise TypeError(f"VI has no options {unknown}. It takes {known}.")
        return cls(**options)


class Optimum(NamedTuple):
    """A fit, its loss every hundred steps, and the sites that moved as far as Adam let them."""

    field: MeanField
    losses: dict[int, float]
    unfinished: list[str]


class _Units(NamedTuple):
    """The first fit, and the factor of a covariance in whose sds Adam moves the means."""

    first: MeanField
    factor: jax.Array


def _units(problem: NumPyroProblem, settings: Settings, key: jax.Array, point: Any) -> _Units:
    """Those of the Laplace approximation, so that the units of the data do not matter.

    A net starts where it is told to, and its weights share one scale already.
    """
    mean = problem.density.layout.flatten(point)
    factor = jnp.ones_like(mean)
    sd: Any = factor
    if not problem.net:
        mode = problem.host(key).locate(Options(), start=point)
        mean, factor = mode.position, mode.scale.factor
        # A mean-field fit has the conditional sds.
        sd = (
            1 / np.linalg.norm(np.linalg.inv(np.asarray(factor, float)), axis=0)
            if factor.ndim == 2
            else factor * sd
        )
    log_sd = jnp.asarray(np.log(settings.initial_sd * np.asarray(sd, float)), mean.dtype)
    return _Units(MeanField(mean, log_sd), factor)


def _in_units(
    inner: optax.GradientTransformation, factor: jax.Array
) -> optax.GradientTransformation:
    def times(matrix: jax.Array, parameters: Any) -> Any:
        mean = parameters["mean"]
        return parameters | {"mean": matrix @ mean if matrix.ndim == 2 else matrix * mean}

    def update(gradients: Any, state: Any, parameters: Any = None) -> Any:
        steps, state = inner.update(times(factor.T, gradients), state, parameters)
        return times(factor, steps), state

    return optax.GradientTransformation(inner.init, update)


def optimise(
    problem: NumPyroProblem,
    settings: Settings,
    key: jax.Array,
    point: Any,
    bar: Any = None,
    checkpoint: Checkpoint | None = None,
) -> Optimum:
    density, binder = jax.device_put(problem.density), problem.program.binder
    kl_scale = settings.kl_scale
    if summed := problem.structure.enumeration:
        raise ValueError(
            f"The site {summed.sites[0]!r} is discrete, which VI cannot fit. Sample instead: that "
            "sums it out."
        )
    if kl_scale == "rows" and not problem.structure.observed:
        raise ValueError('kl_scale="rows" counts observations, but the model has no observed site.')
    order_key, noise_key = jax.random.split(key)
    plate = density.plate
    units = _units(problem, settings, key, point)
    first = units.first
    schedule = (float(settings.learning_rate), settings.num_steps)
    state = binder.jit(("begin", kl_scale), partial(_begin, kl_scale))(density, units, noise_key)
    advance = binder.jit(("advance", kl_scale), partial(_advance, kl_scale))

    ends = [*range(_STEPS_PER_CALL, settings.num_steps, _STEPS_PER_CALL), settings.num_steps]

    def steps(done: int, carry: Any) -> Iterator[tuple[int, Any]]:
        state, losses, rows = carry[0], np.array(carry[2]), None
        if plate is not None:
            batches = itertools.islice(
                shuffled_batches(order_key, plate.size, plate.batch_size), done, None
            )
        for number in range(math.ceil(done / _STEPS_PER_CALL), len(ends)):
            count, done = ends[number] - done, ends[number]
            if plate is not None:
                # Padded, so that a short last call compiles nothing.
                rows = np.stack(list(itertools.islice(batches, count)))
                rows = np.resize(rows, (_STEPS_PER_CALL, rows.shape[1]))
            state, field, losses[number] = advance(density, units, state, rows, count, schedule)
            if not math.isfinite(losses[number]):
                raise FloatingPointError(
                    f"The loss of VI is {losses[number]} by step {done}. Check the data for NaN "
                    "and for values outside the likelihood's support, or lower learning_rate."
                )
            if bar is not None:
                bar.set_postfix(loss=f"{losses[number]:.5g}", refresh=False)
                bar.update(done - bar.n)
            yield done, (state, field, losses)

    journal_for = partial(Journal, checkpoint, 0) if checkpoint else None
    carry = (state, first, np.zeros(len(ends), first.mean.dtype))
    _, field, values = last_state(leaves.CODEC, steps, carry, settings.num_steps, journal_for)
    losses = dict(zip(ends, values.tolist(), strict=True))
    # Adam moves a coordinate by at most about the rate at each step, which averages half the peak.
    reach = settings.learning_rate * settings.num_steps / 2
    shift, widening = np.array(field) - np.array(first)
    factor = np.asarray(units.factor)
    shift = np.linalg.solve(factor, shift) if factor.ndim == 2 else shift / factor
    far = np.maximum(np.abs(shift), np.abs(widening)) > 0.6 * reach
    return Optimum(
        field, losses, [n for n, part in density.layout.slices.items() if far[part].any()]
    )


def warn_of_unfinished(names: list[str], what: str) -> None:
    warnings.warn(
        f"{what} may have stopped short of the optimum: {names} moved about as far as the settings "
        "allow. Raise num_steps or learning_rate, or give a start.",
        stacklevel=3,
    )


def _svi(
    kl_scale: str, density: Density, units: _Units, schedule: Any, key: jax.Array
) -> tuple[SVI, Any]:
    """SVI and its first state. Only ``init`` makes it ready for ``update``."""
    optimizer = _in_units(adam(*schedule), units.factor)
    svi = SVI(elbo.model, elbo.guide, optimizer, Trace_ELBO(), start=units.first, kl_scale=kl_scale)
    rows = None if density.plate is None else jnp.arange(density.plate.batch_size)
    return svi, svi.init(key, density, rows)


def _begin(kl_scale: str, density: Density, units: _Units, key: jax.Array) -> Any:
    # The first state does not depend on the schedule.
    return _svi(kl_scale, density, units, (1.0, 1), key)[1]


def _advance(
    kl_scale: str,
    density: Density,
    units: _Units,
    state: Any,
    rows: jax.Array | None,
    count: int,
    schedule: tuple[float, int],
) -> tuple[Any, MeanField, jax.Array]:
    """Take ``count`` steps, and give their mean loss."""
    svi, _ = _svi(kl_scale, density, units, schedule, state.rng_key)

    def step(number: jax.Array, carry: Any) -> Any:
        state, loss = svi.update(carry[0], density, None if rows is None else rows[number])
        return state, carry[1] + loss / count

    state, loss = jax.lax.fori_loop(0, count, step, (state, jnp.zeros(())))
    return state, MeanField(**svi.get_params(state)), loss
