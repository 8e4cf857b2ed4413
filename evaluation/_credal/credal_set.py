"""A finite set of posteriors for the same inputs."""

import warnings
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import xarray as xr

from pp_bounded.evaluation._draws import SAMPLE_DIMS, chain_modes, groups_of, template_of

_DATA_GROUPS = ("observed_data", "constant_data", "predictions_constant_data")
_PREDICTIVE_GROUPS = ("predictions", "posterior_predictive", "prior_predictive")


class CredalSet(Mapping[str, Any]):
    """An immutable mapping from a prior's name to its inference data.

    It stands for the members and all their mixtures. The members must share their data and
    inputs. One whose wall binds is listed in `truncated`, with a warning unless it is a net's.

    >>> rng = np.random.default_rng(0)
    >>> credal = CredalSet({"low": rng.normal(0, 1, (2, 500))})
    >>> credal.with_member("high", rng.normal(5, 1, (2, 500)))
    CredalSet(['low', 'high'])
    """

    __slots__ = ("_members",)

    def __init__(self, members: Mapping[str, Any]) -> None:
        if not isinstance(members, Mapping):
            raise TypeError("A CredalSet is made from a name → inference data mapping.")
        self._members = members_of(members)
        _warn_of_walls(self._members)

    @classmethod
    def from_modes(cls, idata: Any) -> "CredalSet":
        """One member per mode of a mixture, named "mode 0" and so on; their weights are dropped.

        Where chains hop between the modes, as those of ``sample`` do, each member has one chain.
        """
        groups = groups_of(idata) or {}
        marked = {name: dataset for name, dataset in groups.items() if "mode" in dataset.coords}
        hops = groups.get("sample_stats", xr.Dataset()).data_vars.get("mode")
        if not marked and hops is None:
            raise ValueError(
                "from_modes needs inference data that says which mode each chain or draw is of. "
                "For separate fits, use CredalSet({name: idata})."
            )
        members = {}
        for mode in np.unique(chain_modes(next(iter(marked.values()))) if hops is None else hops):
            if hops is None:
                parts = {name: _chains_of(dataset, mode) for name, dataset in marked.items()}
            else:
                parts = {
                    name: _draws_where(dataset, hops.values == mode)
                    for name, dataset in groups.items()
                    if "draw" in dataset.dims and name not in ("prior", "prior_predictive")
                }
            own = groups | parts
            members[f"mode {mode}"] = (
                xr.DataTree.from_dict(own) if isinstance(idata, xr.DataTree) else type(idata)(**own)
            )
        return cls(members)

    def with_member(self, name: str, idata: Any) -> "CredalSet":
        """A new set with one more member. The others are shared, not copied."""
        if name in self:
            raise ValueError(f"The set already has a member {name!r}; choose another name.")
        grown = object.__new__(CredalSet)
        grown._members = members_of({**self._members, name: idata})
        _warn_of_walls({name: idata})
        return grown

    @property
    def truncated(self) -> tuple[str, ...]:
        """The members whose wall narrows their draws."""
        return tuple(name for name, member in self.items() if _binds(member))

    @property
    def unconverged(self) -> tuple[str, ...]:
        """The members whose chains :func:`~pp_bounded.models.fit_priors` could not get to agree."""
        posteriors = {name: (groups_of(one) or {}).get("posterior") for name, one in self.items()}
        return tuple(
            name
            for name, posterior in posteriors.items()
            if posterior is not None and not posterior.attrs.get("converged", 1)
        )

    def __getitem__(self, name: str) -> Any:
        return self._members[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __repr__(self) -> str:
        walls = f", truncated by a wall: {list(self.truncated)}" if self.truncated else ""
        doubts = f", not converged: {list(self.unconverged)}" if self.unconverged else ""
        return f"CredalSet({list(self)}{walls}{doubts})"


def _chains_of(dataset: xr.Dataset, mode: int) -> xr.Dataset:
    own = dataset.isel(chain=chain_modes(dataset) == mode)
    return own.drop_vars(["mode", "chain_weight"], errors="ignore")


def _draws_where(dataset: xr.Dataset, chosen: np.ndarray) -> xr.Dataset:
    chain, draw = (xr.DataArray(at, dims="draw") for at in np.nonzero(chosen))
    unlabelled = dataset.drop_vars(SAMPLE_DIMS, errors="ignore")
    return unlabelled.isel(chain=chain, draw=draw).expand_dims(chain=[0])


def members_of(members: Any) -> dict[str, Any]:
    """Name → member, checked, from a credal set, a mapping or a list."""
    if isinstance(members, CredalSet):
        return dict(members)
    if groups_of(members) is not None or isinstance(
        members, xr.Dataset | xr.DataArray | np.ndarray
    ):
        raise TypeError(
            "Expected several members, but got one posterior. Pass a list, a name → inference "
            "data mapping, or CredalSet.from_modes(idata)."
        )
    if isinstance(members, Mapping):
        named = dict(members)
    else:
        named = {str(number): member for number, member in enumerate(members)}
    if not named:
        raise ValueError("The credal set is empty; supply at least one member.")
    if not all(isinstance(name, str) for name in named):
        raise TypeError(f"Members' names must be strings, but got {list(named)}.")
    _check_same_data({name: groups_of(member) or {} for name, member in named.items()})
    _check_same_shape(named)
    return named


def check_same_inputs(arrays: Mapping[str, xr.DataArray], what: str = "") -> None:
    """Refuse arrays whose dimensions, sizes or labels differ, chain and draw aside."""
    (first, model), *others = ((name, template_of(array)) for name, array in arrays.items())
    for name, inputs in others:
        if (inputs.dims, inputs.shape) != (model.dims, model.shape):
            raise _differ(first, name, f"{what}sizes {dict(model.sizes)} and {dict(inputs.sizes)}")
        for label in set(model.coords) & set(inputs.coords):
            if model[label].ndim and not model[label].variable.equals(inputs[label].variable):
                raise _differ(first, name, f"{what}labels {label!r}")


def _check_same_shape(members: dict[str, Any]) -> None:
    """Members that are bare arrays have only their shape to show their inputs."""
    shapes = {
        name: member.shape[2:] if isinstance(member, np.ndarray) else template_of(member).shape
        for name, member in members.items()
        if isinstance(member, np.ndarray)
        or (isinstance(member, xr.DataArray) and "draw" in member.dims)
    }
    for first, second in pairwise(shapes):
        if shapes[first] != shapes[second]:
            raise _differ(first, second, f"shapes {shapes[first]} and {shapes[second]}")


def _check_same_data(members: dict[str, dict[str, xr.Dataset]]) -> None:
    seen: dict[tuple[str, Any], tuple[str, xr.DataArray]] = {}
    for name, groups in members.items():
        for group in (*_DATA_GROUPS, *_PREDICTIVE_GROUPS):
            for key, array in groups[group].items() if group in groups else ():
                first, model = seen.setdefault((group, key), (name, array))
                if first == name:
                    continue
                if set(SAMPLE_DIMS) & set(array.dims):
                    # Of a prior predictive only the observed sites must match; latent ones, which
                    # some converters store there too, may differ with the prior.
                    if group == "predictions" or key in groups.get("observed_data", ()):
                        check_same_inputs({first: model, name: array}, f"{group}[{key!r}]: ")
                elif not _same_values(model.values, array.values):
                    raise _differ(first, name, f"values of {group}[{key!r}]")


def _same_values(a: np.ndarray, b: np.ndarray) -> bool:
    if a.dtype.kind == b.dtype.kind == "f" and a.dtype != b.dtype:
        # One sampler may have stored in float32 the data that another kept in float64.
        a, b = a.astype(np.float32), b.astype(np.float32)
    return np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind == "f")


def _differ(first: str, second: str, how: str) -> ValueError:
    return ValueError(
        f"The inputs of members {first!r} and {second!r} differ ({how}). "
        "Fit every member to the same data, and predict at the same inputs."
    )


def _binds(member: Any) -> bool:
    region = (groups_of(member) or {}).get("region")
    return region is not None and "binds" in region and bool(region["binds"].any())


def _warn_of_walls(members: Mapping[str, Any]) -> None:
    # The wall of a recipe for nets is meant to bind.
    truncated = [
        name
        for name, member in members.items()
        if _binds(member) and "preset" not in (groups_of(member) or {})["region"].attrs
    ]
    if truncated:
        warnings.warn(
            f"A wall truncates the members {truncated}: their regions and bounds are narrower "
            "than their full posteriors'. Refit without beta and radius.",
            stacklevel=3,
        )
