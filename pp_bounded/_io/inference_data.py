"""Inference data of either ArviZ generation, and its groups: datasets under ArviZ's names."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

InferenceData: TypeAlias = Any
"""``arviz.InferenceData`` under ArviZ 0.x and ``xarray.DataTree`` under 1.x."""

Groups = dict[str, xr.Dataset]

DRAWS = ("chain", "draw")

PRIOR_GROUPS = ("prior", "prior_predictive")
"""Their chains and draws are not the posterior's."""


def assemble(groups: Mapping[str, xr.Dataset]) -> InferenceData:
    """Wrap datasets in the container that the installed ArviZ reads."""
    if version("arviz").startswith("0."):
        # Only here: importing ArviZ 1.x imports JAX, and its container is xarray's.
        import arviz

        container: Any = arviz.InferenceData
        return container(**groups)
    return xr.DataTree.from_dict(dict(groups))


def groups_of(idata: InferenceData) -> Groups:
    """The inverse of :func:`assemble`."""
    if isinstance(idata, xr.DataTree):
        return {name: node.to_dataset() for name, node in idata.children.items()}
    return {name: idata[name] for name in idata.groups()}


def with_weights(dataset: xr.Dataset, mode: np.ndarray, weight: np.ndarray) -> xr.Dataset:
    """Label each chain with its mode and its share of the mixture."""
    labels = {"mode": ("chain", mode), "chain_weight": ("chain", weight)}
    for name in labels:
        if name in dataset.data_vars or name in dataset.dims:
            warnings.warn(
                f"A mixture's chains are labelled {name!r}, so the model's {name!r} is stored as "
                f"'{name}_'.",
                stacklevel=2,
            )
            dataset = dataset.rename({name: f"{name}_"})
    return dataset.assign_coords(labels)


def storable(name: str) -> str:
    """A "/" would start a new group in netCDF and in a DataTree."""
    return name.replace("/", ".")


@dataclass
class Labels:
    """The user's ``coords`` and ``dims``, over the names that the model's plates suggest."""

    coords: Mapping[str, Any] = field(default_factory=dict)
    dims: Mapping[str, Sequence[str]] = field(default_factory=dict)
    plates: Mapping[str, Sequence[str | None]] = field(default_factory=dict)
    _seen: set[str] = field(default_factory=set)

    def adopt(self, group: xr.Dataset) -> None:
        """Where the user has given no labels, take those that a finished group has."""
        own = {str(n): [str(d) for d in v.dims if d not in DRAWS] for n, v in group.items()}
        coords = {str(d): group[d].values for d in group.dims if d not in DRAWS}
        self.plates = {storable(name): dims for name, dims in self.plates.items()} | own
        self.coords = {**coords, **self.coords}
        self._seen.update(own, coords)

    def _axes(self, name: str, ndim: int, *, prefix: bool) -> list[str]:
        given = self.dims.get(name, self.dims.get(storable(name)))
        if given is not None and (isinstance(given, str) or (len(given) > ndim and not prefix)):
            raise ValueError(
                f"dims[{name!r}] must be a list of at most {ndim} names, without chain and draw, "
                f"not {given!r}."
            )
        taken = {*self.plates, *DRAWS}
        suggested = self.plates.get(name, self.plates.get(storable(name), ()))
        plates = [None if plate in taken else plate for plate in suggested]
        names = [*(plates if given is None else given), *[None] * ndim][:ndim]
        return [storable(axis or f"{name}_dim_{i}") for i, axis in enumerate(names)]

    def dataset(
        self, values: Mapping[str, Any], lead: Sequence[str], *, space: str = "model"
    ) -> xr.Dataset:
        """Label arrays whose first axes are ``lead``.

        In the ``"density"`` space a site has lost its event axes. In the ``"free"`` one its axes
        may have other lengths, so they get names of their own.
        """
        variables = {}
        for name, value in values.items():
            array = np.asarray(value)
            ndim = array.ndim - len(lead)
            if space == "free":
                axes = [f"{storable(name)}_free_{i}" for i in range(ndim)]
            else:
                axes = self._axes(name, ndim, prefix=space == "density")
            if storable(name) in variables or name in DRAWS:
                raise ValueError(f"The site name {name!r} clashes with another. Rename the site.")
            variables[storable(name)] = ([*lead, *axes], array)
            self._seen.update((name, storable(name), *axes))
        dataset = xr.Dataset(variables)
        coords = {}
        for axis, size in dataset.sizes.items():
            labels = coords[axis] = np.asarray(self.coords.get(str(axis), np.arange(size)))
            if labels.shape != (size,):
                raise ValueError(f"coords[{axis!r}] has shape {labels.shape}; give {size} labels.")
        return dataset.assign_coords(coords)

    def warn_of_unused(self) -> None:
        for argument, names in (("dims", self.dims), ("coords", self.coords)):
            if unused := [name for name in names if name not in self._seen]:
                warnings.warn(f"{argument} names {unused}, which nothing uses.", stacklevel=4)
