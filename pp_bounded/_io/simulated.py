"""The groups that a model computes from draws: its data, densities, prior and predictives."""

import importlib
import itertools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import xarray as xr

from pp_bounded._host import Host, Sites, Stream
from pp_bounded.evaluation._conflict.prior_predictive import weights_name
from pp_bounded.evaluation._conflict.sites import DETERMINISTIC, LOCATION, SCALE

from .inference_data import DRAWS, Labels, storable

_MODULES = {"numpyro": "pp_bounded._jax.simulation", "pyro": "pp_bounded.pyro._simulation"}


class Outline(NamedTuple):
    """A site in one run of a model. Its entries are independent but for the last ``joint`` axes.

    ``kind`` is ``"continuous"``, ``"discrete"``, ``"observed"`` or ``"deterministic"``.
    """

    kind: str
    shape: tuple[int, ...]
    joint: int
    dims: tuple[str | None, ...]


class Simulator(Protocol):
    """What a host's model says about draws. Densities include any ``scale`` of their site."""

    def observations(self) -> tuple[Sites, Sites]:
        """The observed values, with NaN where a mask hides them, and each one's scale."""

    def log_likelihood(self, draws: Sites) -> Sites:
        """Pointwise, of the observed sites and the factors."""

    def log_prior(self, draws: Sites) -> Sites: ...

    def predictive(self, draws: Sites, stream: Stream, name: str) -> Sites:
        """New observations for each draw. ``name`` is for the progress bar."""

    def prior(self, count: int, stream: Stream) -> Sites:
        """One chain of the latent and deterministic sites; NaN for a flat prior, and after it."""

    def derivatives(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gradients and Hessians of parts of the potential, laid out (position, part, ...).

        The first part is the likelihood, and the others are the latent sites' priors.
        """


def simulation(library: str) -> Any:
    """A library's module, by name, so that the other is never imported."""
    return importlib.import_module(_MODULES[library])


def simulator_of(host: Host) -> Simulator:
    return simulation("pyro" if ".pyro." in type(host).__module__ else "numpyro").Simulator(host)


def observed_group(simulator: Simulator, labels: Labels) -> xr.Dataset:
    values, scales = simulator.observations()
    group = labels.dataset(values, ())
    for name, scale in scales.items():
        if np.any(scale != 1):
            own = group[storable(name)]
            group.coords[weights_name(storable(name))] = own.dims, np.broadcast_to(scale, own.shape)
    return group


def marked(group: xr.Dataset, latent: Mapping[str, Any]) -> xr.Dataset:
    """With a mark on each site that is computed from the others."""
    for name in set(group) - set(map(storable, latent)):
        group[name].attrs[DETERMINISTIC] = 1
    return group


def prior_groups(
    host: Host, posterior: Sites, labels: Labels, count: int, key: Any
) -> dict[str, xr.Dataset]:
    """``prior``, less the sites that cannot be drawn; and if all can, ``prior_predictive``."""
    simulator, structure = simulator_of(host), host.density.structure
    prior = simulator.prior(count, Stream(key, 1))
    drawn = {name: v for name, v in prior.items() if not (v.size and np.isnan(v).all())}
    groups = {"prior": marked(labels.dataset(drawn, DRAWS), structure.latent)}
    if flat := [name for name in structure.latent if name not in drawn]:
        warnings.warn(
            f"A flat prior cannot be drawn from, so the group 'prior' lacks {flat}, and there is "
            "no 'prior_predictive'. Give proper priors to have them checked.",
            stacklevel=2,
        )
    elif structure.observed:
        latent = {name: prior[name] for name in structure.latent}
        simulated = simulator.predictive(latent, Stream(key, 2), "prior_predictive")
        groups["prior_predictive"] = labels.dataset(simulated, DRAWS)
    if structure.observed and set(posterior) == set(structure.latent):
        draw = {name: values[0, 0] for name, values in posterior.items()}
        for offsets, role, site in _hierarchies(simulator, host.constrained, draw):
            if offsets in drawn:
                groups["prior"][storable(offsets)].attrs[role] = storable(site)
    return groups


def _hierarchies(
    simulator: Simulator, constrained: list[str], draw: Sites
) -> Iterator[tuple[str, str, str]]:
    """Offsets, a role and the site that has it, in each non-centred hierarchy.

    The likelihood sees only location + scale × offsets, so either can undo a change of the offsets.
    """

    def undone(change: Sites, amends: Sites) -> bool:
        points = [draw, {**draw, **change}, {**draw, **change, **amends}]
        stack = {name: np.stack([point[name] for point in points])[None] for name in draw}
        found = simulator.log_likelihood(stack).values()
        first, *others = np.hstack([values[0].reshape(len(points), -1) for values in found])
        changed, amended = (np.abs(terms - first).sum() for terms in others)
        return bool(amended < 1e-3 * changed)

    real = [name for name in draw if name not in constrained]
    for offsets, scale in itertools.product(real, constrained):
        z, sd = draw[offsets], draw[scale]
        if 0 < sd.size < z.size and (sd > 0).all() and undone({offsets: 2 * z}, {scale: sd / 2}):
            yield offsets, SCALE, scale
            for name in (name for name in real if draw[name].shape == sd.shape):
                if undone({offsets: z - 1}, {name: draw[name] + sd}):
                    yield offsets, LOCATION, name
