"""A net's weights and frozen arrays, and its predictions, as groups of inference data."""

import hashlib
import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from pp_bounded._io.inference_data import DRAWS, Groups, Labels, groups_of, with_weights
from pp_bounded.evaluation._draws import draw_weights
from pp_bounded.models._net.mode import CALIBRATION, Arrays, Mode, check_arrays
from pp_bounded.models._net.model import BaseModel, check_model

Index = tuple[int, int]
"""A chain, and a draw in it."""

DIGEST = "frozen_digest"
"""An attribute of a posterior that comes without the frozen arrays that its model supplies."""
NOISE_UNKNOWN = "noise_unknown"
"""An attribute of a posterior of checkpoints, whose ``sigma`` only holds its place."""
NO_NOISE = (
    "A checkpoint has no noise of its own, so it predicts means but no sigma or total variance. "
    "Fit one with best_draws(model, model.mode, held_out, count=1) or sample_net, or give as_model "
    "the noise's sd as sigma."
)


def frozen_group(chains: Sequence[Sequence[Arrays]]) -> xr.Dataset:
    """From each draw's arrays. Only one that changes within a chain has an axis for the draws."""

    def alike(name: str, draws: Sequence[Arrays]) -> bool:
        first = draws[0][name]
        return all(one[name] is first or np.array_equal(one[name], first) for one in draws)

    by_chain, by_draw, firsts = dict[str, Any](), {}, [chain[0] for chain in chains]
    for name, value in firsts[0].items():
        if not all(alike(name, chain) for chain in chains):
            by_draw[name] = [[draw[name] for draw in chain] for chain in chains]
        elif alike(name, firsts):
            by_chain[name] = np.broadcast_to(value, (len(chains), *np.shape(value)))
        else:
            by_chain[name] = [first[name] for first in firsts]
    return Labels().dataset(by_chain, ["chain"]).assign(Labels().dataset(by_draw, DRAWS))


def groups_of_chains(chains: Sequence[Sequence[Mode]], shares: Any = None) -> Groups:
    """A mixture with a chain for each mode."""
    first = chains[0][0]
    weights = {n: [[draw.weights[n] for draw in chain] for chain in chains] for n in first.weights}
    groups = {"posterior": Labels().dataset(weights, DRAWS).assign_attrs(exact=0)}
    if first.frozen:
        groups["frozen"] = frozen_group([[draw.frozen for draw in chain] for chain in chains])
    shares = np.full(len(chains), 1 / len(chains)) if shares is None else shares
    return {name: with_weights(g, np.arange(len(chains)), shares) for name, g in groups.items()}


@dataclass(frozen=True)
class NetDraws:
    """Groups whose arrays fit a model. They may still be in a file, and are read piece by piece."""

    model: BaseModel[Any]
    groups: Groups

    @classmethod
    def of(cls, model: BaseModel[Any], draws: Any) -> "NetDraws":
        """From inference data, a mode or a list of modes."""
        check_model(model)
        if isinstance(draws, list | tuple):
            if not draws:
                raise ValueError("draws is an empty list. Give at least one mode.")
            modes = [draws] if isinstance(draws, Mode) else draws
            modes = [model._checked_mode(mode, "A mode") for mode in modes]
            groups = groups_of_chains([[Mode(*map(model._library.on_host, m))] for m in modes])
            if any(map(model._lacks_noise, modes)):
                groups["posterior"].attrs[NOISE_UNKNOWN] = 1
            return cls(model, groups)
        if not (isinstance(draws, xr.DataTree) or callable(getattr(draws, "groups", None))):
            raise TypeError(
                "draws must be inference data, a Mode or a list of them, not "
                f"{type(draws).__name__}. Convert an MCMC run with to_inference_data, and weights "
                "with Mode(weights, frozen)."
            )
        return cls.checked(model, groups_of(draws))

    @classmethod
    def checked(cls, model: BaseModel[Any], groups: Groups) -> "NetDraws":
        posterior = groups.get("posterior", xr.Dataset())
        if not (posterior.sizes.get("chain") and posterior.sizes.get("draw")):
            raise ValueError(
                "The inference data has no draws in a posterior group. Keep the weights when "
                "sampling."
            )
        # A model that wraps this one may have further sites, but none of the net's may go unused.
        ours = [str(name) for name in posterior.data_vars if name in model._values]
        check_arrays(shapes_of(posterior[ours]), model.weights, "The posterior")
        digest, stored = posterior.attrs.get(DIGEST), groups.get("frozen", ())
        if digest and model.frozen.keys() - stored and digest != _digest(model, stored):
            raise ValueError(
                "These draws were saved without their frozen layers, and this net's are not the "
                "same. Give the net with the weights that it had when it was sampled."
            )
        if "frozen" in groups:
            frozen, optional = groups["frozen"], model.frozen if digest else model._network.optional
            check_arrays(shapes_of(frozen), model.frozen, "The frozen group", optional)
            groups = groups | {"frozen": _aligned(frozen, posterior)}
        model._observed.class_axis = model._observed.class_axis or posterior.attrs.get("class_axis")
        return cls(model, groups)

    @property
    def posterior(self) -> xr.Dataset:
        return self.groups["posterior"]

    @property
    def shape(self) -> tuple[int, int]:
        return self.posterior.sizes["chain"], self.posterior.sizes["draw"]

    @property
    def shares(self) -> np.ndarray:
        """Each draw's in the mixture, (chain, draw)."""
        return draw_weights(self.posterior)

    @property
    def lacks_noise(self) -> bool:
        return NOISE_UNKNOWN in self.posterior.attrs

    def weights_at(self, indices: Sequence[Index], frozen: Collection[str] = ()) -> Arrays:
        """These draws' weights and the named frozen arrays, along a first axis.

        Those of one chain are consecutive.
        """
        spans: dict[int, slice] = {}
        for chain, draw in indices:
            spans[chain] = slice(spans[chain].start if chain in spans else draw, draw + 1)
        parts = [_read(self.posterior, self.model.weights, *span) for span in spans.items()]
        found = parts[0]
        if len(parts) > 1:
            found = {name: np.concatenate([part[name] for part in parts]) for name in found}
        own = [_read(self._frozen, frozen, *index) for index in indices if frozen]
        return found | {name: np.stack([one[name] for one in own]) for name in frozen}

    def frozen_at(self, index: Index, names: Iterable[str] | None = None) -> Arrays:
        """The named arrays; or all, with the mixture's calibration if it has one."""
        if names is not None:
            return _read(self._frozen, names, *index)
        attrs, found = self.posterior.attrs, _read(self._frozen, map(str, self._frozen), *index)
        if "frozen" not in self.groups or DIGEST in attrs:
            found = self.model.frozen | found
        return found | ({CALIBRATION: np.array(attrs[CALIBRATION])} if CALIBRATION in attrs else {})

    def draw_at(self, index: Index) -> Arrays:
        return _read(self.posterior, self.model.weights, *index)

    def mode_at(self, index: Index) -> Mode:
        return Mode(self.draw_at(index), self.frozen_at(index))

    @property
    def _frozen(self) -> xr.Dataset:
        return self.groups.get("frozen", xr.Dataset())

    @cached_property
    def differing(self) -> dict[str, str]:
        """The frozen arrays that differ from "draw" to draw, or else from "chain" to chain."""
        found = {}
        for (name, array), dim in itertools.product(self._frozen.data_vars.items(), DRAWS):
            parts = (array.variable.isel({dim: at}) for at in range(array.sizes.get(dim, 0)))
            if not all(a.equals(b) for a, b in itertools.pairwise(parts)):
                found[str(name)] = dim
        return found

    def sharing_frozen(self) -> list[list[Index]]:
        """The draws in sets of one size, each with the same frozen arrays: all, a chain, or one."""
        chains, length = self.shape
        indices = [[(chain, draw) for draw in range(length)] for chain in range(chains)]
        flat = [index for chain in indices for index in chain]
        if "draw" in self.differing.values():
            return [[index] for index in flat]
        return indices if self.differing else [flat]


def without_frozen(model: BaseModel[Any], groups: Groups, kept: Collection[str]) -> Groups:
    """With a digest in place of the frozen arrays that equal the model's, but for the ``kept``."""
    if DIGEST in groups["posterior"].attrs:
        return groups
    frozen = groups.get("frozen", xr.Dataset())
    supplied = [
        name
        for name, array in frozen.data_vars.items()
        if name not in kept
        and (array.values == model._library.numpy(model.frozen[str(name)])).all()
    ]
    frozen = frozen.drop_vars(supplied)
    posterior = groups["posterior"].assign_attrs({DIGEST: _digest(model, frozen)})
    groups = {n: g for n, g in groups.items() if n != "frozen"} | {"posterior": posterior}
    return groups | ({"frozen": frozen} if frozen else {})


def _digest(model: BaseModel[Any], stored: Collection[Any]) -> str:
    """Of the other frozen arrays. It is the same in any precision that holds the values."""
    digest = hashlib.sha256()
    for name, value in sorted(model.frozen.items()):
        if name not in stored:
            digest.update(name.encode() + model._library.numpy(value).astype("<f8").tobytes())
    return digest.hexdigest()


def predictions_group(results: dict[str, np.ndarray], like: xr.Dataset) -> xr.Dataset:
    """Label results, with the chain and draw coordinates and the marks of the group ``like``."""
    variables = {}
    for name, values in results.items():
        last = ["class"] if name == "probs" else []
        count = values.ndim - 3 - len(last)
        outputs = ["output"] if count == 1 else [f"output_{axis}" for axis in range(count)]
        variables[name] = (["chain", "draw", "input", *outputs, *last], values)
    attrs = {key: like.attrs[key] for key in ("exact", "fine_tuned") if key in like.attrs}
    group = xr.Dataset(variables, draw_coords(like), attrs)
    return group.assign_coords(
        {dim: np.arange(size) for dim, size in group.sizes.items() if dim not in group.coords}
    )


def draw_coords(group: xr.Dataset) -> dict[Any, xr.Variable]:
    return {k: v.variable for k, v in group.coords.items() if set(v.dims) <= set(DRAWS)}


def shapes_of(group: xr.Dataset) -> Arrays:
    """Stand-ins that have the shape of one draw, so that nothing is read from a file."""
    return {
        str(name): np.broadcast_to(0, [n for d, n in array.sizes.items() if d not in DRAWS])
        for name, array in group.data_vars.items()
    }


def _read(group: xr.Dataset, names: Iterable[str], chain: int, draw: int | slice) -> Arrays:
    """Index before reading, so that a group that is still in its file stays there."""
    arrays = {}
    for name in names:
        part = group.variables[name].isel(chain=chain, draw=draw, missing_dims="ignore")
        arrays[name] = part.transpose("draw", ..., missing_dims="ignore").values
    return arrays


def _aligned(frozen: xr.Dataset, posterior: xr.Dataset) -> xr.Dataset:
    """The frozen arrays of the posterior's chains, which may be a selection."""
    for dim in DRAWS:
        if dim in frozen.dims and not np.array_equal(frozen[dim], posterior[dim]):
            if not (dim in frozen.coords and np.isin(posterior[dim], frozen[dim]).all()):
                raise ValueError(
                    f"The frozen group has no entry for some {dim} of the posterior. Take both "
                    "groups from the same run."
                )
            frozen = frozen.sel({dim: posterior[dim].values})
    return frozen
