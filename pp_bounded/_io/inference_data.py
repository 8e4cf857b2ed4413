"""Inference data of either ArviZ generation, built from and taken apart into xarray datasets."""

import warnings
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

InferenceData: TypeAlias = Any
"""``arviz.InferenceData`` under ArviZ 0.x and ``xarray.DataTree`` under 1.x."""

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


def groups_of(idata: InferenceData) -> dict[str, xr.Dataset]:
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
