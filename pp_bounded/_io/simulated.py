"""The groups that a model computes from draws: its data, densities, prior and predictives."""

import importlib
import itertools
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import xarray as xr

from pp_bounded._host import Host, Sites, Stream
from pp_bounded.evaluation._conflict.prior_predictive import weights_name
from pp_bounded.evaluation._conflict.sites import DETERMINISTIC, SCALE

from .labels import DRAWS, Labels, storable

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
        for offsets, scale in _scales_of_offsets(simulator, host.constrained, posterior).items():
            if offsets in drawn:
                groups["prior"][storable(offsets)].attrs[SCALE] = storable(scale)
    return groups


def _scales_of_offsets(
    simulator: Simulator, constrained: list[str], posterior: Sites
) -> dict[str, str]:
    """Non-centred hierarchies: twice the offsets and half the scale give the same likelihood."""
    draw = {name: values[0, 0] for name, values in posterior.items()}
    pairs = [
        (offsets, scale)
        for offsets, scale in itertools.product(draw, constrained)
        if offsets not in constrained
        and 0 < draw[scale].size < draw[offsets].size
        and (draw[scale] > 0).all()
    ]
    if not pairs:
        return {}
    points = [draw]
    for offsets, scale in pairs:
        doubled = draw | {offsets: 2 * draw[offsets]}
        points += [doubled, doubled | {scale: draw[scale] / 2}]
    stack = {name: np.stack([point[name] for point in points])[None] for name in draw}
    found = simulator.log_likelihood(stack).values()
    terms = np.hstack([values[0].reshape(len(points), -1) for values in found])
    same = np.isclose(terms[1:], terms[0], rtol=1e-4, atol=1e-5).all(axis=1).reshape(-1, 2)
    return dict(pair for pair, (alone, both) in zip(pairs, same, strict=True) if both and not alone)
