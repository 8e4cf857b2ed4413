"""``fit_vi``: NumPyro's ``SVI`` with its ``AutoNormal`` guide, in the posterior's own units."""

import copy
import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import xarray as xr
from numpyro import handlers
from numpyro.infer import SVI, Trace_ELBO, TraceMeanField_ELBO, init_to_value, psis_diagnostic
from numpyro.infer.autoguide import AutoNormal

from pp_bounded._arguments import jax_key, one_of, positive, whole
from pp_bounded._io.groups import Groups, Request
from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded._io.labels import DRAWS
from pp_bounded._io.simulated import marked, simulation
from pp_bounded._jax.convolution import loop_safe
from pp_bounded._jax.sites import Repeatable, warn_of_omissions
from pp_bounded._memory import check_fits
from pp_bounded._sampler.options import Options
from pp_bounded._workflow.bound import Model

from .problem import Problem, Start

_MOST_PARETO_K = 0.7
_STEPS_PER_LOSS = 100
_SEARCH = Options()  # One object, by which refits share the traced search.
_NOT_FINITE = (
    "The loss of VI is not finite at step {}. Check the data for NaN and for values outside the "
    "likelihood's support, or lower learning_rate."
)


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
    return assemble(fit | problem.groups(fit, request))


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


def units_of(problem: Problem, settings: Settings, key: Any, start: Start, host: Any) -> Units:
    """Those of the Laplace approximation in ``host``, so that the data's units do not matter.

    A net starts where it is told to, and its weights share one scale already.
    """
    values = {name: jnp.asarray(v, float) for name, v in problem.start_values(start).items()}
    if problem.net:
        values = problem.net.weights | values
        point = {name: np.asarray(value)[None, None] for name, value in values.items()}
        free = host.unconstrain(point) if host.constrained else {}
        mean = host.density.layout.flatten(values | {n: v[0, 0] for n, v in free.items()})
        return Units(mean, jnp.full_like(mean, settings.initial_sd), jnp.ones_like(mean))
    strategy = init_to_value(values=values) if values else None
    mode = dataclasses.replace(host, key=key, strategy=strategy).locate(_SEARCH)
    if values and not np.isfinite(mode.position).all():
        raise ValueError(f"The start of {list(values)} is outside the prior's support.")
    factor = np.asarray(mode.scale.factor, float)
    # A mean-field fit has the conditional sds.
    sd = 1 / np.linalg.norm(np.linalg.inv(factor), axis=0) if factor.ndim == 2 else factor
    sd = np.broadcast_to(settings.initial_sd * sd, mode.position.shape)
    return Units(mode.position, jnp.asarray(sd, float), jnp.asarray(factor, float))


class _Guide(AutoNormal):
    # Under the usual softplus, a large sd would grow by the learning rate and not in proportion.
    scale_constraint = numpyro.distributions.constraints.positive


class _NetLoss(TraceMeanField_ELBO):
    """It integrates the weights' prior exactly, and keeps convolutions quick inside a loop."""

    def loss_with_mutable_state(self, key: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        loss = super().loss_with_mutable_state
        return loop_safe(lambda params: loss(key, params, *args, **kwargs))(params)


class MeanField:
    """The fit of one problem."""

    def __init__(self, problem: Problem, settings: Settings, point: Any) -> None:
        """``point`` is one in the model's own space, where the guide reads the sites."""
        if summed := problem.structure.enumeration:
            raise ValueError(
                f"The site {summed.sites[0]!r} is discrete, which VI cannot fit. Sample instead: "
                "that sums it out."
            )
        self._problem, self._settings, self._model = problem, settings, problem.model
        self._layout, self._plate = problem.host.density.layout, problem.structure.plate
        self._power = 1 if settings.kl_scale == "batches" else _batch_observations(problem, point)
        first = jnp.arange(self._plate.batch_size) if self._plate else None
        strategy = init_to_value(values={name: value[0] for name, value in point.items()})
        self.guide = _Guide(lambda: self.on_rows(first), init_loc_fn=strategy)

    def with_model(self, model: Model) -> "MeanField":
        """For the same model with other observations. The guide is shared."""
        other = copy.copy(self)
        other._model = model
        return other

    def on_rows(self, indices: Any = None) -> None:
        """The model, by default on all its rows. SVI would train its parameters if it saw them."""

        def weigh(site: Any) -> None:
            if site["is_observed"] and self._settings.kl_scale == "rows":
                site["scale"] = self._power * (1 if site["scale"] is None else site["scale"])

        args, kwargs = self._problem.host.density.arguments.unpack()
        with handlers.block(hide_fn=lambda site: site["type"] in ("param", "mutable")):
            model = Repeatable(self._model, indices)
            simulation("numpyro").Intercepting(weigh, model)(*args, **kwargs)

    def _on_batch(self, order: Any) -> None:
        """Whole passes over the shuffled rows, in which the batches' errors cancel."""
        if self._plate is None:
            return self.on_rows()
        place = numpyro.primitives.mutable("pp_bounded: the next row", {"row": jnp.int32(0)})
        rows = (place["row"] + jnp.arange(self._plate.batch_size)) % self._plate.size
        place["row"] = (rows[-1] + 1).astype(jnp.int32)
        return self.on_rows(order[rows])

    def _named(self, flat: Any, part: str) -> dict[str, Any]:
        return {f"{name}_auto_{part}": v for name, v in self._layout.unflatten(flat).items()}

    def flat(self, params: Mapping[str, Any], part: str) -> Any:
        """The guide's ``"loc"`` or ``"scale"``, as one vector."""
        return self._layout.flatten({n: params[f"{n}_auto_{part}"] for n in self._layout.names})

    def run(self, key: Any, units: Units, progress_bar: bool) -> tuple[Any, Any]:
        """The guide's parameters, and the loss at each step."""
        rate, steps = self._settings.learning_rate, self._settings.num_steps

        def times(matrix: Any) -> Any:
            def change(updates: Any, _: Any) -> Any:
                mean = self.flat(updates, "loc")
                return updates | self._named(
                    matrix @ mean if matrix.ndim == 2 else matrix * mean, "loc"
                )

            return optax.stateless(change)

        schedule = optax.warmup_cosine_decay_schedule(0.0, rate, steps // 20, steps)
        adam = optax.chain(
            times(units.factor.T), optax.adam(schedule, b2=0.99), times(units.factor)
        )
        loss = _NetLoss() if self._problem.net else Trace_ELBO()
        first = self._named(units.mean, "loc") | self._named(units.sd, "scale")
        order_key, key = jax.random.split(key)
        order = jax.random.permutation(order_key, self._plate.size) if self._plate else None
        svi = SVI(lambda: self._on_batch(order), self.guide, adam, loss)
        try:
            result = svi.run(key, steps, progress_bar=progress_bar, init_params=first)
        except RuntimeError as error:
            if "valid initial parameters" not in str(error):
                raise
            raise FloatingPointError(_NOT_FINITE.format(1)) from error
        return result.params, result.losses

    def unfinished(self, units: Units, mean: Any, sd: Any, losses: Any) -> list[str]:
        """The sites that moved as far as Adam let them. A loss that is not finite raises."""
        if not (finite := np.isfinite(losses)).all():
            raise FloatingPointError(_NOT_FINITE.format(finite.argmin() + 1))
        first, first_sd, factor = map(np.asarray, units)
        shift = np.asarray(mean) - first
        shift = np.linalg.solve(factor, shift) if factor.ndim == 2 else shift / factor
        # Adam moves a coordinate by at most about the rate, which averages half its peak.
        reach = self._settings.learning_rate * self._settings.num_steps / 2
        far = np.maximum(np.abs(shift), np.abs(np.log(np.asarray(sd) / first_sd))) > 0.6 * reach
        return [name for name, part in self._layout.slices.items() if far[part].any()]


def _batch_observations(problem: Problem, point: Any) -> float:
    """KL/N in place of KL/M weighs the likelihood up by N/M. Masked terms are exactly zero."""
    structure = problem.structure
    if not structure.observed:
        raise ValueError('kl_scale="rows" counts observations, but the model has no observed site.')
    terms = problem.simulator.log_likelihood({name: value[None] for name, value in point.items()})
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
    host, structure = problem.host, problem.structure
    warn_of_omissions(structure)
    start_key, fit_key, draw_key, check_key = jax.random.split(key, 4)
    units = units_of(problem, settings, start_key, start, host)
    field = MeanField(problem, settings, host.constrain(units.mean[None]))
    params, losses = field.run(fit_key, units, progress_bar)
    mean, sd = (np.asarray(field.flat(params, part)) for part in ("loc", "scale"))
    if unfinished := field.unfinished(units, mean, sd, losses):
        warn_of_unfinished(unfinished, "VI")

    draws = field.guide.sample_posterior(draw_key, params, sample_shape=(1, num_samples))
    if structure.plate:
        # Its deterministic sites are those of one batch.
        draws = {name: draws[name] for name in structure.latent}
    labels, lead = request.labels(host), ("moment",)
    posterior = marked(labels.dataset(draws, DRAWS), structure.latent)
    # No mean-field fit of a net passes this check.
    verdict = {} if problem.net else {"pareto_k": _pareto_k(problem, field, params, check_key)}
    if verdict and not verdict["pareto_k"] <= _MOST_PARETO_K and settings.kl_scale == "batches":
        warnings.warn(
            f"VI's Pareto k is {verdict['pareto_k']:.2f}. Above {_MOST_PARETO_K} the fit is far "
            "from the posterior, and its sds are usually too small. Sample instead.",
            stacklevel=3,
        )
    moments = host.density.layout.split(np.stack([mean, sd]))
    bent = {name: moments.pop(name) for name in host.constrained}
    variational = labels.dataset(moments, lead).merge(labels.dataset(bent, lead, space="free"))
    blocks = np.split(np.asarray(losses), range(_STEPS_PER_LOSS, len(losses), _STEPS_PER_LOSS))
    return {
        "posterior": posterior.assign_attrs({"exact": 0} | verdict),
        "variational": variational.assign_coords(moment=["mean", "sd"]),
        "optimization": xr.Dataset(
            {"loss": ("step", [block.mean(dtype=float) for block in blocks])},
            {"step": np.cumsum([len(block) for block in blocks])},
            dataclasses.asdict(settings) | verdict,
        ),
    }


def _pareto_k(problem: Problem, field: MeanField, params: Any, key: Any) -> float:
    """The tail index of the ratios posterior / fit (Yao et al., 2018). Each reads all the data."""
    work = problem.host.density.layout.size * problem.structure.num_terms
    count, chunk = int(np.clip(1e9 / work, 100, 20_000)), int(max(2e7 / work, 1))
    with warnings.catch_warnings(action="ignore"):
        return psis_diagnostic(
            key, params, field.on_rows, field.guide, num_particles=count, chunk_size=chunk
        )
