"""``fit_vi``: a mean-field Gaussian fit, as inference data."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from tqdm.auto import tqdm

from pp_bounded._arguments import whole
from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded._jax import export, sites
from pp_bounded._jax.density import Density
from pp_bounded._memory import check_fits
from pp_bounded._run.checkpoint import Checkpoint
from pp_bounded.models._jax.checks import check_key

from .binding import Problem, Program, problem_of
from .elbo import MeanField
from .svi import Optimum, Settings, Start, first_position, optimise, warn_of_unfinished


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

    A model with a subsampled plate is fitted in mini-batches, on shuffled passes over the data.

    Args:
        model: Any NumPyro model with continuous latent sites.
        *model_args: Its positional arguments.
        key: The random key.
        start: Site → first mean, in the model's own space, or a mode. Other sites start at a
            net's present weights, or at the prior's median.
        num_steps: Steps of Adam, each on one batch and one draw.
        learning_rate: Adam's peak rate, after a short warm-up and before a cosine decay.
        initial_sd: The first sd of every coordinate.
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
        along ``moment``) and ``optimization`` (the ``loss`` along ``step``).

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
    check_key(key)
    whole("num_samples", num_samples)
    settings = Settings(num_steps, learning_rate, initial_sd, kl_scale)
    problem = problem_of(Program.of(model), model_args, model_kwargs)
    key, export_key = jax.random.split(key)
    request = request_of(problem, groups, export_key)
    label = "VI" if progress_bar else None
    groups_at = variational_fit(problem, settings, key, start, num_samples, request, label)
    return assemble(groups_at(slice(0, num_samples)))


def request_of(problem: Problem, groups: Mapping[str, Any], key: jax.Array) -> export.Request:
    """The groups that a caller asked for, with the inputs unless it named them itself."""
    request = export.Request.of(groups, key)
    if request.constant_data is None:
        request = dataclasses.replace(request, constant_data=problem.inputs())
    return request


def variational_fit(
    problem: Problem,
    settings: Settings,
    key: jax.Array,
    start: Start,
    num_samples: int,
    request: export.Request,
    label: str | None,
    checkpoint: Checkpoint | None = None,
) -> Callable[[slice], export.Groups]:
    """Fit, and return what exports a window of the draws. A ``label`` shows the progress bar."""
    density, structure = problem.density, problem.structure
    if checkpoint is None:
        size = 2 * num_samples * density.stored_bytes()
        check_fits(size, f"Keeping {num_samples:,} draws", "Lower num_samples.")
    sites.warn_of_fixed_weights(structure)
    start_key, fit_key, draw_key = jax.random.split(key, 3)
    position = first_position(problem, start_key, start)
    with tqdm(total=settings.num_steps, desc=label, unit="step", disable=label is None) as bar:
        optimum = optimise(problem, settings, fit_key, position, bar, checkpoint)
    if optimum.unfinished:
        warn_of_unfinished(optimum.unfinished, "VI")
    keys = jax.random.split(draw_key, num_samples)
    return partial(_export, problem, settings, optimum, keys, request)


def _export(
    problem: Problem,
    settings: Settings,
    optimum: Optimum,
    keys: jax.Array,
    request: export.Request,
    window: slice,
) -> export.Groups:
    density, structure = problem.density, problem.structure
    draw = problem.program.binder.jit("draw", _draw)
    samples = export.named_leaves(jax.device_get(draw(density, optimum.field, keys[window])))
    labels = request.labels(density)
    groups = export.draw_groups(density, samples, labels, request, window, len(keys))
    groups["posterior"].attrs["exact"] = 0

    mean, log_sd = jax.device_get(optimum.field)
    moments = density.layout.split(np.stack([mean, np.exp(log_sd)]))
    bent = {name: moments.pop(name) for name, site in structure.latent.items() if site.constrained}
    lead = ("moment",)
    variational = labels.dataset(moments, lead).merge(labels.dataset(bent, lead, space="free"))
    groups["variational"] = variational.assign_coords(moment=["mean", "sd"])
    groups["optimization"] = xr.Dataset(
        {"loss": ("step", list(optimum.losses.values()))},
        {"step": list(optimum.losses)},
        dataclasses.asdict(settings),
    )
    if not window.start:
        labels.warn_of_unused()
    return groups


def _draw(density: Density, field: MeanField, keys: jax.Array) -> sites.Values:
    def one(key: jax.Array) -> sites.Values:
        position = field.mean + jnp.exp(field.log_sd) * jax.random.normal(key, field.mean.shape)
        values = density.layout.unflatten(position)
        return sites.constrain(density.target.function, density.arguments, values)

    return jax.tree.map(lambda draws: draws[None], jax.lax.map(one, keys))
