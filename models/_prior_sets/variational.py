"""``fit_vi``: a mean-field Gaussian fit, as inference data."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from numpyro.infer.importance import _psis_khat
from tqdm.auto import tqdm

from pp_bounded._arguments import whole
from pp_bounded._io.groups import Groups, Request, draw_groups
from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded._jax import sites
from pp_bounded._jax.density import Density
from pp_bounded._memory import check_fits

from .elbo import MeanField
from .methods import Export, Job
from .numpyro_problem import NumPyroProblem
from .problem import Start
from .svi import Optimum, Settings, optimise, warn_of_unfinished

_MOST_PARETO_K = 0.7


def fit_vi(
    model: Callable[..., Any],
    *model_args: Any,
    key: jax.Array,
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
    fitted in mini-batches, on shuffled passes over the data.

    Args:
        model: Any NumPyro model with continuous latent sites.
        *model_args: Its positional arguments.
        key: The random key.
        start: Site → where to begin, in the model's own space, or a mode. Other sites start at a
            net's present weights, or at the prior's median.
        num_steps: Steps of Adam, each on one batch and one draw.
        learning_rate: Adam's peak rate, after a short warm-up and before a cosine decay.
        initial_sd: The first sd of every coordinate, in those same units.
        kl_scale: What the KL is divided by in each batch's loss. ``"batches"``, their number M,
            targets the posterior. ``"rows"``, the number of observations N, targets the one
            whose likelihood is raised to the power N/M.
        num_samples: How many draws to return, as one chain.
        model_kwargs: The model's keyword arguments.
        progress_bar: Whether to show one.
        **groups: The keywords of :func:`pp_bounded.to_inference_data`, but for ``key``.
            ``constant_data`` defaults to the array arguments that are not observations.

    Returns:
        Inference data, with the further groups ``variational`` (each site's ``mean`` and ``sd``
        along ``moment``) and ``optimization`` (the ``loss`` along ``step``). The
        posterior's attribute ``pareto_k`` says how near the fit is; above 0.7 there is a warning.

    Raises:
        FloatingPointError: If the loss is not finite.

    Example:
        >>> import numpyro, numpyro.distributions as dist
        >>> def model(y):
        ...     numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=y)
        >>> idata = fit_vi(model, np.full(3, 4.0), key=jax.random.key(0), progress_bar=False)
        >>> [round(value, 1) for value in idata["variational"]["mean"].values.tolist()]
        [3.0, 0.5]
    """
    settings = Settings(num_steps, learning_rate, initial_sd, kl_scale)
    method = Variational(settings, whole("num_samples", num_samples))
    key, export_key = jax.random.split(NumPyroProblem.checked_key(key))
    problem = NumPyroProblem.of(model, model_args, model_kwargs)
    problem.check()
    size = 2 * num_samples * problem.density.stored_bytes()
    check_fits(size, f"Keeping {num_samples:,} draws", "Lower num_samples.")
    job = Job(problem, key, problem.request(groups, export_key), start, "the model", progress_bar)
    return assemble(method.fit(job)(slice(0, num_samples)))


@dataclasses.dataclass(frozen=True)
class Variational:
    """Mean-field VI, as a method of :func:`fit_priors`."""

    settings: Settings
    num_samples: int

    @classmethod
    def of(cls, options: Mapping[str, Any], num_samples: int) -> "Variational":
        return cls(Settings.of(options), num_samples)

    @property
    def shape(self) -> tuple[int, int]:
        return 1, self.num_samples

    def fit(self, job: Job) -> Export:
        problem, settings = job.problem, self.settings
        assert isinstance(problem, NumPyroProblem)
        start_key, fit_key, draw_key = jax.random.split(job.key, 3)
        point = problem.first_point(start_key, problem.start_values(job.start))
        hidden = not job.progress_bar
        with tqdm(total=settings.num_steps, desc=job.label, unit="step", disable=hidden) as bar:
            optimum = optimise(problem, settings, fit_key, point, bar, job.checkpoint)
        if optimum.unfinished:
            warn_of_unfinished(optimum.unfinished, "VI")
        pareto_k = _pareto_k(problem, optimum.field, start_key)
        # No mean-field fit of a net passes, so there it would be no news.
        if not pareto_k <= _MOST_PARETO_K and not problem.net and settings.kl_scale == "batches":
            warnings.warn(
                f"VI's Pareto k is {pareto_k:.2f} for {job.label}. Above {_MOST_PARETO_K} the fit "
                "is far from the posterior, and its sds are usually too small. Sample instead.",
                stacklevel=3,
            )
        keys = jax.random.split(draw_key, self.num_samples)
        return partial(_export, problem, settings, optimum, pareto_k, keys, job.request)


def _pareto_k(problem: NumPyroProblem, field: MeanField, key: jax.Array) -> float:
    """The tail index of the ratios posterior / fit over the fit's draws (Yao et al., 2018)."""

    def log_ratios(density: Density, field: MeanField, keys: jax.Array) -> Any:
        def one(key: jax.Array) -> Any:
            noise = jax.random.normal(key, field.mean.shape)
            return noise @ noise / 2, density.terms(field.mean + jnp.exp(field.log_sd) * noise)

        return jax.lax.map(one, keys)

    # Each draw costs a pass over all the data.
    density = problem.density
    count = int(np.clip(1e9 / (density.layout.size * problem.structure.num_terms), 100, 4000))
    compiled = problem.program.binder.jit("log ratios", log_ratios)
    own, terms = jax.device_get(compiled(density, field, jax.random.split(key, count)))
    with warnings.catch_warnings(action="ignore"):
        return _psis_khat(own - terms.sum(1, dtype=float))


def _export(
    problem: NumPyroProblem,
    settings: Settings,
    optimum: Optimum,
    pareto_k: float,
    keys: jax.Array,
    request: Request,
    window: slice,
) -> Groups:
    host, structure = problem.host(), problem.structure
    density = host.density
    draw = problem.program.binder.jit("draw", _draw)
    samples = jax.device_get(draw(density, optimum.field, keys[window]))
    labels = request.labels(host)
    groups = draw_groups(host, samples, labels, request, window, len(keys))
    groups["posterior"].attrs |= {"exact": 0, "pareto_k": pareto_k}

    mean, log_sd = jax.device_get(optimum.field)
    moments = density.layout.split(np.stack([mean, np.exp(log_sd)]))
    bent = {name: moments.pop(name) for name, site in structure.latent.items() if site.constrained}
    lead = ("moment",)
    variational = labels.dataset(moments, lead).merge(labels.dataset(bent, lead, space="free"))
    groups["variational"] = variational.assign_coords(moment=["mean", "sd"])
    groups["optimization"] = xr.Dataset(
        {"loss": ("step", list(optimum.losses.values()))},
        {"step": list(optimum.losses)},
        dataclasses.asdict(settings) | {"pareto_k": pareto_k},
    )
    if not window.start:
        labels.warn_of_unused()
    return groups


def _draw(density: Density, field: MeanField, keys: jax.Array) -> sites.Values:
    def one(key: jax.Array) -> sites.Values:
        position = field.mean + jnp.exp(field.log_sd) * jax.random.normal(key, field.mean.shape)
        return density.constrain(density.layout.unflatten(position))

    return jax.tree.map(lambda draws: draws[None], jax.lax.map(one, keys))
