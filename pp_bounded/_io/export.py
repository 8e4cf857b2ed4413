"""A finished run of either host as inference data."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from types import ModuleType
from typing import Any, Self

from pp_bounded._arguments import whole

from .inference_data import InferenceData, assemble
from .report import warn_of_wall

NO_DRAWS = "The MCMC has no draws yet. Call run() first."
IMPROPER_PRIOR = (
    "An improper prior cannot be drawn from. Make it proper, or leave prior_predictive out."
)

_EXPORTERS = {"numpyro": "pp_bounded._jax.export", "pyro": "pp_bounded.pyro._export"}


@dataclass(frozen=True)
class Request:
    """The arguments of :func:`to_inference_data` that choose groups and labels.

    ``key`` is a JAX key for NumPyro and a seed for Pyro.
    """

    coords: Mapping[str, Any] | None = None
    dims: Mapping[str, Sequence[str]] | None = None
    constant_data: Mapping[str, Any] | None = None
    log_likelihood: bool = False
    log_prior: bool = False
    prior_predictive: bool | int = False
    posterior_predictive: bool = False
    key: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.prior_predictive, bool):
            whole("prior_predictive (unless it is True or False)", self.prior_predictive)
        if (self.prior_predictive or self.posterior_predictive) and self.key is None:
            raise ValueError(
                "Predictive draws are random. Pass key=jax.random.key(seed) for a NumPyro run, or "
                "a seed for a Pyro run."
            )

    @classmethod
    def of(cls, keywords: Mapping[str, Any], key: Any) -> Self:
        """From the spare keywords of a function that also takes a model's arguments."""
        known = {field.name for field in fields(cls)} - {"key"}
        if unknown := sorted(set(keywords) - known):
            raise TypeError(f"Unknown keywords {unknown}. Give the model's in model_kwargs.")
        return cls(**keywords, key=key)

    @property
    def prior_draws(self) -> int:
        return 1000 if self.prior_predictive is True else int(self.prior_predictive)

    def check(self, structure: Any, kept: Any) -> None:
        """Refuse what a model with this structure, or a potential's None, cannot give."""
        of_draws = self.log_likelihood or self.log_prior or self.posterior_predictive
        if structure is None:
            if of_draws or self.prior_predictive:
                raise ValueError(
                    "Densities by site and predictives need a model, not a potential_fn."
                )
        elif not structure.observed and (self.log_likelihood or self.posterior_predictive):
            raise ValueError(
                "The model has no observed site, so it has no likelihood or predictive."
            )
        elif of_draws and not all(name in kept for name in structure.latent):
            raise ValueError("Densities and predictives need every latent site. Keep them all.")


def _host_of(mcmc: Any) -> str:
    packages = (kind.__module__.partition(".")[0] for kind in type(mcmc).__mro__)
    host = next((package for package in packages if package in _EXPORTERS), None)
    if host is None or not hasattr(mcmc, "sampler"):
        raise TypeError(
            f"Give a numpyro.infer.MCMC or a pyro.infer.MCMC, not {type(mcmc).__name__}."
        )
    return host


def exporter_of(mcmc: Any) -> ModuleType:
    """The module with ``groups_of_run`` for this run. The other host is never imported."""
    return importlib.import_module(_EXPORTERS[_host_of(mcmc)])


def to_inference_data(
    mcmc: Any,
    *,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    constant_data: Mapping[str, Any] | None = None,
    log_likelihood: bool = False,
    log_prior: bool = False,
    prior_predictive: bool | int = False,
    posterior_predictive: bool = False,
    key: Any = None,
    seed: int | None = None,
) -> InferenceData:
    """A finished run as inference data of the installed ArviZ generation.

    For ``BoundedMALA`` it adds each chain's centre, scales and radius, and the settings. It warns
    with ``WallWarning`` if a wall that the user did not set binds. Other kernels convert too.

    Args:
        mcmc: A ``numpyro.infer.MCMC`` or a ``pyro.infer.MCMC`` that has run.
        coords: Dimension → labels.
        dims: Site → names of its dimensions. By default, those of its plates.
        constant_data: Name → array, for the inputs.
        log_likelihood: Add the pointwise log-likelihood, which ``loo`` and ``compare`` need.
        log_prior: Add each latent site's log prior density.
        prior_predictive: Add the prior and its predictive: 1,000 draws, or this many.
        posterior_predictive: Add new observations for each draw.
        key: The JAX key for the predictives of a NumPyro run.
        seed: The seed for those of a Pyro run.
    """
    own, foreign = (seed, key) if _host_of(mcmc) == "pyro" else (key, seed)
    if foreign is not None:
        raise TypeError("key is for a NumPyro run and seed for a Pyro run. Give the other one.")
    exporter = exporter_of(mcmc)
    request = exporter.Request(
        coords, dims, constant_data, log_likelihood, log_prior, prior_predictive,
        posterior_predictive, own,
    )  # fmt: skip
    groups = exporter.groups_of_run(mcmc, request)
    if "region" in groups:
        warn_of_wall(groups["region"])
    return assemble(groups)
