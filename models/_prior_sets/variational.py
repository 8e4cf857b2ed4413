"""``fit_vi``: NumPyro's ``SVI`` on a model's flat density, in the posterior's own units.

All of it runs compiled. An autoguide and ``SVI.run`` would compile each operation of the model
by itself as well, which takes several times as long as the fit.
"""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import xarray as xr
from numpyro.infer import SVI, Trace_ELBO, init_to_value
from scipy.stats import genpareto
from tqdm.auto import tqdm

from pp_bounded._arguments import jax_key, one_of, positive, whole
from pp_bounded._io.groups import Request, draw_groups
from pp_bounded._io.inference_data import Groups, InferenceData, assemble
from pp_bounded._memory import check_fits
from pp_bounded._workflow.bound import Model

from .problem import Problem, Start

_MOST_PARETO_K = 0.7
_STEPS_PER_LOSS = 100


@dataclasses.dataclass(frozen=True)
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
        one_of("kl_scale", self.kl_scale, ("batches", "rows"))

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Settings":
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(set(options) - set(known)):
            raise TypeError(f"VI has no options {unknown}. It takes {known}.")
        return cls(**options)


def fit_vi(
    model: Model,
    *model_args: Any,
    key: Any = None,
    seed: int | None = None,
    start: Start = None,
    num_steps: int = Settings.num_steps,
    learning_rate: float = Settings.learning_rate,
    initial_sd: float = Settings.initial_sd,
    kl_scale: str = Settings.kl_scale,
    num_samples: int = 1000,
    model_kwargs: Mapping[str, Any] | None = None,
    progress_bar: bool = True,
    **groups: Any,
) -> InferenceData:
    """Fit independent Gaussians in the unconstrained space, and draw from them.

    The fit begins at the mode and moves in the posterior's own sds, so the data need no scaling. A
    net's begins at its weights, and moves in their units. A model with a subsampled plate is
    fitted in mini-batches.

    Args:
        model: Any NumPyro model with continuous latent sites.
        *model_args: Its positional arguments.
        key: A JAX key in place of ``seed``.
        seed: The seed.
        start: Site → where to begin, in the model's own space, or a mode. Other sites start at a
            net's present weights, or at random.
        num_steps: Steps of Adam, each on one batch and one draw.
        learning_rate: Adam's peak rate, after a short warm-up and before a cosine decay.
        initial_sd: The first sd of every coordinate, in those same units.
        kl_scale: What the KL is divided by in each batch's loss. ``"batches"``, their number M,
            targets the posterior. ``"rows"``, the number of observations N, targets the one
            whose likelihood is raised to the power N/M.
        num_samples: How many draws to return, as one chain.
        model_kwargs: The model's keyword arguments.
        progress_bar: Whether to show one.
        **groups: The keywords of :func:`pp_bounded.to_inference_data`.
            ``constant_data`` defaults to the array arguments that are not observations.

    Returns:
        Inference data, with the further groups ``variational`` (each site's ``mean`` and ``sd``
        along ``moment``) and ``optimization`` (the ``loss`` along ``step``). Unless the
        model is a net, the posterior's attribute ``pareto_k`` says how near the fit is; above
        0.7 there is a warning.

    Raises:
        FloatingPointError: If the loss is not finite.

    Example:
        >>> import numpyro, numpyro.distributions as dist
        >>> def model(y):
        ...     numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=y)
        >>> idata = fit_vi(model, np.full(3, 4.0), seed=0, progress_bar=False)
        >>> [round(value, 1) for value in idata["variational"]["mean"].values.tolist()]
        [3.0, 0.5]
    """
    settings = Settings(num_steps, learning_rate, initial_sd, kl_scale)
    key, export_key = jax.random.split(jax_key(key, seed))
    problem = numpyro_problem(model, model_args, model_kwargs)
    size = 2 * whole("num_samples", num_samples) * problem.host.density.stored_bytes()
    check_fits(size, f"Keeping {num_samples:,} draws", "Lower num_samples.")
    request = problem.request(groups, export_key)
    request.check(problem.structure, problem.structure.latent)
    fit = fitted(problem, settings, key, start, num_samples, request, progress_bar)
    return assemble(fit | problem.groups(fit, request, progress_bar))


def numpyro_problem(model: Model, args: tuple[Any, ...], kwargs: Any) -> Problem:
    problem = Problem.of(model, args, kwargs)
    if problem.library != "numpyro":
        raise ValueError("VI is for NumPyro models. Sample a Pyro model with fit_priors.")
    problem.check()
    return problem


class Units(NamedTuple):
    """The first fit, as flat vectors, and the factor of a covariance in whose sds Adam moves."""

    mean: Any
    sd: Any
    factor: Any

    def moments(self, params: Mapping[str, Any]) -> tuple[Any, Any]:
        """The mean and sd, after Adam has moved this far."""
        shift, factor = params["shift"], self.factor
        moved = factor @ shift if factor.ndim == 2 else factor * shift
        return self.mean + moved, self.sd * np.e ** params["log_stretch"]


def _units_of(problem: Problem, settings: Settings, start: Start, host: Any) -> Units:
    """Those of the Laplace approximation in ``host``, so that the data's units do not matter.

    A net starts where it is told to, and its weights share one scale already.
    """
    values = {name: jnp.asarray(v, float) for name, v in problem.start_values(start).items()}
    if problem.net:
        values = problem.net.weights | values
        point = {name: np.asarray(value)[None, None] for name, value in values.items()}
        free = point | (host.unconstrain(point) if host.constrained else {})
        mean = np.concatenate([np.ravel(free[name]) for name in host.density.slices], dtype=float)
        return Units(mean, np.full_like(mean, settings.initial_sd), np.ones_like(mean))
    strategy = init_to_value(values=values) if values else None
    mode = dataclasses.replace(host, strategy=strategy).laplace()
    if values and not np.isfinite(mode.position).all():
        raise ValueError(f"The start of {list(values)} is outside the prior's support.")
    mean, factor = np.asarray(mode.position, float), np.asarray(mode.scale.factor, float)
    # A mean-field fit has the conditional sds.
    sd = 1 / np.linalg.norm(np.linalg.inv(factor), axis=0) if factor.ndim == 2 else factor
    return Units(mean, np.broadcast_to(settings.initial_sd * sd, mean.shape), factor)


class Fit(NamedTuple):
    """The mean loss is by the step that ends its stretch. Adam's reach held back ``unfinished``."""

    mean: np.ndarray
    sd: np.ndarray
    losses: dict[int, float]
    unfinished: list[str]


class MeanField:
    """Fits one problem, to any observations."""

    def __init__(self, problem: Problem, settings: Settings, start: Start) -> None:
        if summed := problem.structure.enumeration:
            raise ValueError(
                f"The site {summed.sites[0]!r} is discrete, which VI cannot fit. Sample instead: "
                "that sums it out."
            )
        self._problem, self._settings, self._start = problem, settings, start
        self._power = 1 if settings.kl_scale == "batches" else _batch_observations(problem)
        rate, steps = settings.learning_rate, settings.num_steps
        schedule = optax.warmup_cosine_decay_schedule(0.0, rate, steps // 20, steps)
        self._svi = SVI(self._model, self._guide, optax.adam(schedule, b2=0.99), Trace_ELBO())
        self._begin, self._advance = jax.jit(self._first_state), jax.jit(self._some_steps)

    def _model(self, density: Any, units: Units, rows: Any) -> None:
        flat = dist.ImproperUniform(dist.constraints.real_vector, (), units.mean.shape)
        position = numpyro.sample("position", flat)
        with numpyro.handlers.block():
            potential = self._power * density.potential(rows)(position)
            if self._power != 1:
                potential -= (self._power - 1) * density.potential(rows, "prior")(position)
        numpyro.factor("density", -potential)

    @staticmethod
    def _guide(density: Any, units: Units, rows: Any) -> None:
        params = {n: numpyro.param(n, jnp.zeros_like(units.mean)) for n in ("shift", "log_stretch")}
        numpyro.sample("position", dist.Normal(*units.moments(params)).to_event())

    def _first_state(self, density: Any, units: Units, key: Any) -> Any:
        return self._svi.init(key, density, units, density.batch(key))

    def _some_steps(self, density: Any, units: Units, state: Any, batches: Any, count: Any) -> Any:
        """The state and the summed loss after ``count`` steps, each on its own row of batches."""

        def step(number: Any, carry: Any) -> Any:
            rows = density.batch(state.rng_key)
            rows = rows and rows._replace(indices=batches[number])
            after, loss = self._svi.update(carry[0], density, units, rows)
            return after, carry[1] + loss

        return jax.lax.fori_loop(0, count, step, (state, jnp.zeros(())))

    def _stretches(self, generator: np.random.Generator) -> Iterator[tuple[int, Any]]:
        """Steps and their rows: whole passes over the shuffled rows, whose errors cancel."""
        plate, steps = self._problem.structure.plate, self._settings.num_steps
        order = generator.permutation(plate.size) if plate else np.zeros(1, int)
        size = plate.batch_size if plate else 1
        for first in range(0, steps, _STEPS_PER_LOSS):
            rows = order.take(first * size + np.arange(_STEPS_PER_LOSS * size), mode="wrap")
            yield min(_STEPS_PER_LOSS, steps - first), rows.reshape(-1, size)

    def fit(self, host: Any, progress_bar: bool) -> Fit:
        """``host`` has the observations, and the key."""
        units, done, losses = _units_of(self._problem, self._settings, self._start, host), 0, {}
        density, placed = host.density, jax.device_put(units)
        state = self._begin(density, placed, host.key)
        with tqdm(desc="VI", total=self._settings.num_steps, disable=not progress_bar) as bar:
            for count, batches in self._stretches(host.generator()):
                state, loss = self._advance(density, placed, state, batches, count)
                done += count
                losses[done] = float(loss) / count
                if not np.isfinite(losses[done]):
                    raise FloatingPointError(
                        f"The loss of VI is not finite by step {done}. Check the data for NaN and "
                        "for values outside the likelihood's support, or lower learning_rate."
                    )
                bar.update(count)
        params = jax.device_get(self._svi.optim.get_params(state.optim_state))
        # Adam moves a coordinate by at most about the rate, which averages half its peak.
        reach = self._settings.learning_rate * self._settings.num_steps / 2
        far = np.abs(list(params.values())).max(axis=0) > 0.6 * reach
        unfinished = [name for name, part in density.slices.items() if far[part].any()]
        return Fit(*units.moments(params), losses, unfinished)


def _batch_observations(problem: Problem) -> float:
    """KL/N in place of KL/M weighs the likelihood up by N/M. Masked terms are exactly zero."""
    structure = problem.structure
    if not structure.observed:
        raise ValueError('kl_scale="rows" counts observations, but the model has no observed site.')
    terms = problem.simulator.log_likelihood(problem.some_draw())
    share = structure.plate.batch_size / structure.plate.size if structure.plate else 1
    return float(share * sum(np.count_nonzero(terms[name]) for name in structure.observed))


def warn_of_unfinished(names: list[str], what: str) -> None:
    warnings.warn(
        f"{what} may have stopped short of the optimum: {names} moved about as far as the settings "
        "allow. Raise num_steps or learning_rate, or give a start.",
        stacklevel=3,
    )


def fitted(
    problem: Problem,
    settings: Settings,
    key: Any,
    start: Start,
    num_samples: int,
    request: Request,
    progress_bar: bool,
) -> Groups:
    """``posterior``, ``variational`` and ``optimization``."""
    host: Any = dataclasses.replace(problem.host, key=key)  # type: ignore[type-var]
    problem.structure.warn_of_omissions()
    fit = MeanField(problem, settings, start).fit(host, progress_bar)
    if fit.unfinished:
        warn_of_unfinished(fit.unfinished, "VI")

    generator, labels, lead = host.generator().spawn(1)[0], request.labels(host), ("moment",)
    positions = fit.mean + fit.sd * generator.standard_normal((num_samples, len(fit.sd)), "f4")
    draws = {name: values[None] for name, values in host.constrain(positions).items()}
    posterior = draw_groups(host, draws, labels, Request())["posterior"]
    # No mean-field fit of a net passes this check.
    verdict = {} if problem.net else {"pareto_k": _pareto_k(host.density, fit, generator)}
    if verdict and not verdict["pareto_k"] <= _MOST_PARETO_K and settings.kl_scale == "batches":
        warnings.warn(
            f"VI's Pareto k is {verdict['pareto_k']:.2f}. Above {_MOST_PARETO_K} the fit is far "
            "from the posterior, and its sds are usually too small. Sample instead.",
            stacklevel=3,
        )
    moments = host.density.layout.split(np.stack([fit.mean, fit.sd]))
    bent = {name: moments.pop(name) for name in host.constrained}
    variational = labels.dataset(moments, lead).merge(labels.dataset(bent, lead, space="free"))
    return {
        "posterior": posterior.assign_attrs({"exact": 0} | verdict),
        "variational": variational.assign_coords(moment=["mean", "sd"]),
        "optimization": xr.Dataset(
            {"loss": ("step", list(fit.losses.values()))},
            {"step": list(fit.losses)},
            dataclasses.asdict(settings) | verdict,
        ),
    }


def _pareto_k(density: Any, fit: Fit, generator: np.random.Generator) -> float:
    """The tail index of the ratios posterior / fit (Yao et al., 2018). Each reads all the data."""
    work = density.layout.size * density.structure.num_terms
    size = int(np.clip(2e6 / work, 1, 100))
    count = size * int(np.clip(1e9 / work, 100, 20_000) / size)
    noise = generator.normal(size=(count, len(fit.sd)))
    on_chunk = jax.jit(jax.vmap(lambda own, x: own.terms(x).sum(), (None, 0)))
    chunks = np.split(fit.mean + fit.sd * noise, count // size)
    potentials = np.concatenate([np.asarray(on_chunk(density, chunk)) for chunk in chunks])
    logs = np.sort(np.sum(noise**2, axis=1) / 2 - np.nan_to_num(potentials, nan=np.inf))
    return tail_index(logs)


def tail_index(logs: np.ndarray) -> float:
    """Of the generalised Pareto law that fits the largest weights, from their logs in order."""
    cutoff, *tail = logs[-1 - int(min(len(logs) / 5, 3 * len(logs) ** 0.5)) :]
    # Hill's estimate is as good for a tail so heavy that its weights would overflow.
    hill = float(np.mean(tail - cutoff))
    if not tail[-1] - cutoff < 100:
        return hill
    excess = np.expm1(tail - cutoff)
    return float(genpareto.fit(excess / np.median(excess), hill, floc=0, scale=1)[0])
