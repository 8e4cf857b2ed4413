"""The groups of inference data: those that follow from draws, and those that describe a region."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr

from pp_bounded._arguments import refuse_foreign, whole
from pp_bounded._host import Host, Sites, Stream
from pp_bounded._placement.faults import Curvature, Search
from pp_bounded._sampler import wall
from pp_bounded._sampler.region import Fit
from pp_bounded._sampler.state import FIELD_TYPES, FIELDS, MEANS, Averages, ChainState

from .inference_data import DRAWS, Groups, Labels, storable
from .simulated import marked, observed_group, prior_groups, simulator_of

_ARVIZ_NAMES = {
    "accept_prob": "acceptance_rate",
    "num_steps": "n_steps",
    "adapt_state.step_size": "step_size",
}


@dataclass(frozen=True)
class Request:
    """The arguments of ``to_inference_data`` that choose groups and labels.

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
            raise ValueError("Predictive draws are random. Pass a seed, such as seed=0.")

    @classmethod
    def of(cls, keywords: Mapping[str, Any], key: Any) -> Self:
        """From the spare keywords of a function that also takes a model's arguments."""
        refuse_foreign(keywords)
        known = {field.name for field in fields(cls)} - {"key"}
        if unknown := sorted(set(keywords) - known):
            raise TypeError(f"Unknown keywords {unknown}. Give the model's in model_kwargs.")
        return cls(**keywords, key=key)

    @property
    def prior_draws(self) -> int:
        return 1000 if self.prior_predictive is True else int(self.prior_predictive)

    @property
    def output(self) -> dict[str, Any]:
        """For a checkpoint's fingerprint."""
        return {name: value for name, value in vars(self).items() if name != "key"}

    def labels(self, host: Host | None) -> Labels:
        structure = host.density.structure if host else None
        return Labels(self.coords or {}, self.dims or {}, structure.dims if structure else {})

    def derived_bytes(self, host: Host) -> int:
        """About how much the groups that were asked for add to each draw."""
        structure, copies = host.density.structure, self.log_likelihood + self.posterior_predictive
        size = structure.num_terms if structure else 0
        return copies * size * host.density.layout.dtype.itemsize

    def check(self, structure: Any, kept: Any) -> None:
        """Refuse what a model with this structure, or a potential's None, cannot give."""
        of_draws = self.log_likelihood or self.log_prior or self.posterior_predictive
        if structure is None:
            if of_draws or self.prior_predictive:
                raise ValueError(
                    "Densities by site and predictives need a model, not a potential_fn."
                )
            return
        scored = structure.observed or structure.factors
        if (self.log_likelihood and not scored) or (
            self.posterior_predictive and not structure.observed
        ):
            raise ValueError(
                "The model has no observed site, so it has no likelihood or predictive."
            )
        if of_draws and not all(name in kept for name in structure.latent):
            raise ValueError("Densities and predictives need every latent site. Keep them all.")
        if structure.undrawn and (self.prior_predictive or self.posterior_predictive):
            raise ValueError(structure.undrawn)
        if structure.enumeration and (of_draws or self.prior_predictive):
            structure.enumeration.check_local()


def draw_groups(
    host: Host | None,
    draws: Sites,
    labels: Labels,
    request: Request,
    window: slice | None = None,
    length: int = 0,
) -> Groups:
    """The groups that follow from a model and its draws, whichever sampler made them.

    The draws may be a ``window`` of chains that have ``length``. The prior comes with the first.
    """
    structure = host.density.structure if host else None
    request.check(structure, draws)
    groups = {"posterior": labels.dataset(host.completed(draws) if host else draws, DRAWS)}
    if structure is not None:
        marked(groups["posterior"], structure.latent)
    return groups | model_groups(host, draws, labels, request, window, length)


def model_groups(
    host: Host | None,
    draws: Sites,
    labels: Labels,
    request: Request,
    window: slice | None = None,
    length: int = 0,
) -> Groups:
    """All those of :func:`draw_groups` but ``posterior``."""
    groups = {}
    if request.constant_data:
        constants = dict(request.constant_data)
        groups["constant_data"] = labels.dataset(
            host.to_numpy(constants) if host else constants, ()
        )
    if host is None or (structure := host.density.structure) is None:
        return groups
    simulator = simulator_of(host)
    if structure.observed:
        groups["observed_data"] = observed_group(simulator, labels)
    latent = {name: draws[name] for name in structure.latent if name in draws}
    if request.log_likelihood:
        values = simulator.log_likelihood(latent)
        groups["log_likelihood"] = labels.dataset(values, DRAWS, space="density")
    if request.log_prior:
        groups["log_prior"] = labels.dataset(simulator.log_prior(latent), DRAWS, space="density")
    if request.posterior_predictive:
        stream = Stream(request.key, 0, window, length)
        values = simulator.predictive(latent, stream, "posterior_predictive")
        groups["posterior_predictive"] = labels.dataset(values, DRAWS)
    if request.prior_predictive and not (window and window.start):
        groups |= prior_groups(host, latent, labels, request.prior_draws, request.key)
    return groups


def statistics(state: ChainState) -> dict[str, np.ndarray]:
    """What is collected with a draw, in the same types under either host."""
    real = f"f{state.point.offset.dtype.itemsize}"
    values = {name: getattr(state, name).item() for name in sorted(FIELDS)}
    return {name: np.asarray(value, FIELD_TYPES.get(name, real)) for name, value in values.items()}


def sample_stats(fields: Mapping[str, Any]) -> xr.Dataset:
    """A run's extra fields under ArviZ's names."""
    arrays = {name: value for name, value in fields.items() if hasattr(value, "shape")}
    stats = {_ARVIZ_NAMES.get(name, name): np.asarray(value) for name, value in arrays.items()}
    if "potential_energy" in stats:
        stats["lp"] = -stats.pop("potential_energy")
    return Labels().dataset(stats, DRAWS)


class Summary(NamedTuple):
    """What is reported of a chain's last state. ``stale`` says that its data have changed."""

    averages: Averages
    fit: Fit
    center: Any
    radius: Any
    stale: Any

    @classmethod
    def of(cls, state: ChainState) -> "Summary":
        return cls(state.averages, state.fit, state.region.center, state.radius, state.data_changed)


def stacked(chains: Sequence[Any]) -> Any:
    """Alike nests of NumPy arrays, joined along a new first axis."""
    first = chains[0]
    if isinstance(first, dict):
        return {name: stacked([chain[name] for chain in chains]) for name in first}
    if isinstance(first, tuple):
        return type(first)(*map(stacked, zip(*chains, strict=True)))
    return None if first is None else np.stack(chains)


def _region_group(summary: Summary, slices: Mapping[str, slice]) -> xr.Dataset:
    averages, fit = summary.averages, summary.fit
    near_wall, contact = averages.mean("near_wall"), averages.mean("contact")
    by_chain = {
        "radius": summary.radius,
        "annulus": fit.annulus,
        "search": fit.search,
        "curvature": fit.curvature,
        "stale": summary.stale,
        "binds": wall.binds(near_wall, contact),
        "near_wall": near_wall,
        "contact": contact,
        "acceptance": averages.mean("acceptance"),
        "divergences": np.rint(averages.mean("diverging") * averages.count).astype(np.int32),
        "travel": np.sqrt(averages.mean("squared_distance")),
        "path": np.sqrt(averages.mean("squared_jump") * averages.count),
    }
    group = Labels().dataset(by_chain, ("chain",))
    if averages.pressure is not None:
        values = np.stack([averages.pressure[:, part].sum(axis=1) for part in slices.values()], 1)
        sites = {"site": [storable(name) for name in slices]}
        group["pressure"] = xr.DataArray(values, dims=("chain", "site"), coords=sites)
    return group


def untested_region(
    offsets: np.ndarray, contacts: np.ndarray, radius: float, annulus: float
) -> xr.Dataset:
    """The region of chains that reject no step, from their (chain, draw) alone."""
    squared, ones = np.sum(offsets**2, axis=-1), np.ones(len(offsets), int)
    by_draw = {
        "acceptance": np.ones_like(squared),
        "diverging": np.zeros_like(squared),
        "contact": contacts > 0,
        "near_wall": wall.is_near(radius, squared),
        "squared_distance": squared,
        "squared_jump": np.sum(np.diff(offsets, axis=1, prepend=0) ** 2, axis=-1),
    }
    means = np.column_stack([by_draw[name].mean(axis=1) for name in MEANS])
    fit = Fit(None, annulus * ones, Search.GIVEN * ones, Curvature.USABLE * ones)
    averages = Averages(squared.shape[1] * ones, means, None)
    return _region_group(Summary(averages, fit, None, radius * ones, ones < 0), {})


def region_groups(
    host: Host, settings: Mapping[str, Any], summary: Summary, draws: Sites, labels: Labels
) -> Groups:
    """Each chain's region, and how the chain fared in it.

    ``settings`` is what ``Options.describe`` gives. The ``summary`` has a leading chain axis.
    """
    layout, bent, by_chain = host.density.layout, host.constrained, ("chain",)
    centers, sigma = layout.split(summary.center), layout.split(summary.fit.sigma)
    own = host.constrain(summary.center) if bent else centers
    plain = labels.dataset({n: v for n, v in sigma.items() if n not in bent}, by_chain)
    free_scales = labels.dataset({n: sigma[n] for n in bent}, by_chain, space="free")
    groups = {
        "region": _region_group(summary, layout.slices).assign_attrs(settings),
        "scale": plain.merge(free_scales)[[storable(name) for name in sigma]],
        "center": labels.dataset({n: own[n] for n in centers}, by_chain),
    }
    if bent:
        free = {name: centers[name] for name in bent}
        groups["unconstrained_center"] = labels.dataset(free, by_chain, space="free")
    if bent and all(name in draws for name in centers):
        values = host.unconstrain({name: draws[name] for name in centers})
        groups["unconstrained_posterior"] = labels.dataset(values, DRAWS, space="free")
    return groups


def by_parameter(groups: Groups, group: str, leading: int = 1) -> np.ndarray:
    """A group's latent sites side by side in the unconstrained space, after its leading axes."""
    free = groups.get(f"unconstrained_{group}", xr.Dataset())
    arrays = [(free if name in free else groups[group])[name].values for name in groups["scale"]]
    return np.concatenate([a.reshape(*a.shape[:leading], -1) for a in arrays], axis=-1)


def with_causes(
    region: xr.Dataset, density: Any, rounding: Sequence[float], runaway: np.ndarray
) -> xr.Dataset:
    """With each mode's rounding error, and the sites in which the posterior is improper."""
    improper = [repr(name) for name, part in density.slices.items() if runaway[part].any()]
    region = region.assign(
        rounding=("chain", np.repeat(rounding, region.sizes["chain"] // len(rounding)))
    )
    return region.assign_attrs(improper=", ".join(improper), precision=density.dtype.name)


def warn_if_stale(region: xr.Dataset) -> None:
    if region["stale"].any():
        warnings.warn(wall.STALE_REGION, wall.WallWarning, stacklevel=3)
