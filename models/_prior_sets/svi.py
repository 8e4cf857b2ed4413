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
from numpyro.infer import SVI, Trace_ELBO, init_to_median

from pp_bounded._arguments import check_names, positive, whole
from pp_bounded._jax import sites
from pp_bounded._jax.density import Density
from pp_bounded._jax.layout import check_sites
from pp_bounded._jax.runner import last_state
from pp_bounded._run.checkpoint import Checkpoint
from pp_bounded._run.store import Journal
from pp_bounded.models._jax.model import Mode
from pp_bounded.models._jax.stochastic import adam, shuffled_batches

from . import elbo
from .binding import Problem
from .elbo import KL_SCALES, MeanField

Start = Mode | Mapping[str, Any] | None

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


def start_values(problem: Problem, start: Start) -> dict[str, jax.Array]:
    """The checked values that ``start``, or else a net, gives to latent sites."""
    latent = problem.structure.latent
    if isinstance(start, Mode):
        start = start.weights
    if not isinstance(start, Mapping | None):
        raise TypeError(f"start must be a dict of site → value, not {type(start).__name__}.")
    values = (problem.net.weights if problem.net else {}) | dict(start or {})
    check_names("start", values, list(latent))
    shapes = {name: latent[name].shape for name in values}
    values = check_sites("start", values, shapes, "Give it in the model's own space.")
    return {name: jnp.asarray(value, float) for name, value in values.items()}


def first_position(problem: Problem, key: jax.Array, start: Start) -> jax.Array:
    density = problem.density
    locate = problem.program.binder.jit("locate", _locate)
    position = locate(density, start_values(problem, start), key)
    if outside := _sites_where(density, ~np.isfinite(position)):
        raise ValueError(
            f"The start of {outside} is outside the prior's support. Give a start inside it."
        )
    return position


def optimise(
    problem: Problem,
    settings: Settings,
    key: jax.Array,
    position: jax.Array,
    bar: Any = None,
    checkpoint: Checkpoint | None = None,
) -> Optimum:
    density, binder, kl_scale = problem.density, problem.program.binder, settings.kl_scale
    if kl_scale == "rows" and not problem.structure.observed:
        raise ValueError('kl_scale="rows" counts observations, but the model has no observed site.')
    order_key, noise_key = jax.random.split(key)
    plate = density.plate
    first = MeanField(position, jnp.full_like(position, math.log(settings.initial_sd)))
    schedule = (float(settings.learning_rate), settings.num_steps)
    state = binder.jit(("begin", kl_scale), partial(_begin, kl_scale))(density, first, noise_key)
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
            state, field, losses[number] = advance(density, first, state, rows, count, schedule)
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
    carry = (state, first, np.zeros(len(ends), position.dtype))
    _, field, values = last_state(steps, carry, settings.num_steps, journal_for)
    losses = dict(zip(ends, values.tolist(), strict=True))
    # Adam moves a coordinate by at most about the rate at each step, which averages half the peak.
    reach = settings.learning_rate * settings.num_steps / 2
    moved = np.abs(np.array(field) - np.array(first)).max(axis=0)
    return Optimum(field, losses, _sites_where(density, moved > 0.6 * reach))


def warn_of_unfinished(names: list[str], what: str) -> None:
    warnings.warn(
        f"{what} may have stopped short of the optimum: {names} moved about as far as the settings "
        "allow. Raise num_steps or learning_rate, standardise the data, or give a start.",
        stacklevel=3,
    )


def _sites_where(density: Density, flags: np.ndarray) -> list[str]:
    return [name for name, part in density.layout.slices.items() if flags[part].any()]


def _locate(density: Density, values: sites.Values, key: jax.Array) -> jax.Array:
    def strategy(site: dict[str, Any]) -> Any:
        return values[site["name"]] if site["name"] in values else init_to_median(site)

    model = sites.filled(density.target.function, key, strategy)
    return density.layout.flatten(sites.unconstrained_values(sites.run(model, density.arguments)))


def _svi(
    kl_scale: str, density: Density, first: MeanField, schedule: Any, key: jax.Array
) -> tuple[SVI, Any]:
    """SVI and its first state. Only ``init`` makes it ready for ``update``."""
    svi = SVI(elbo.model, elbo.guide, adam(*schedule), Trace_ELBO(), start=first, kl_scale=kl_scale)
    rows = None if density.plate is None else jnp.arange(density.plate.batch_size)
    return svi, svi.init(key, density, rows)


def _begin(kl_scale: str, density: Density, first: MeanField, key: jax.Array) -> Any:
    # The first state does not depend on the schedule.
    return _svi(kl_scale, density, first, (1.0, 1), key)[1]


def _advance(
    kl_scale: str,
    density: Density,
    first: MeanField,
    state: Any,
    rows: jax.Array | None,
    count: int,
    schedule: tuple[float, int],
) -> tuple[Any, MeanField, jax.Array]:
    """Take ``count`` steps, and give their mean loss."""
    svi, _ = _svi(kl_scale, density, first, schedule, state.rng_key)

    def step(number: jax.Array, carry: Any) -> Any:
        state, loss = svi.update(carry[0], density, None if rows is None else rows[number])
        return state, carry[1] + loss / count

    state, loss = jax.lax.fori_loop(0, count, step, (state, jnp.zeros(())))
    return state, MeanField(**svi.get_params(state)), loss
