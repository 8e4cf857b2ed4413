"""Read draws, with their labels and weights, from inference data, xarray objects or arrays."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

SAMPLE_DIMS = ("chain", "draw")
SEARCHED_GROUPS = ("predictions", "posterior_predictive", "posterior")


def groups_of(data: Any) -> dict[str, xr.Dataset] | None:
    """The groups of inference data of either ArviZ generation; None for anything else.

    Recognised by form, because importing ArviZ 1.x imports JAX.
    """
    if isinstance(data, xr.DataTree) and data.children:
        return {name: node.to_dataset() for name, node in data.children.items()}
    if callable(getattr(data, "groups", None)):
        return {name: data[name] for name in data.groups()}
    return None


def find_group(groups: dict[str, xr.Dataset], name: str) -> xr.Dataset:
    if name not in groups:
        raise ValueError(
            f"The inference data has no {name!r} group, only {sorted(groups)}. "
            f"Add {name!r} when you make it, or pass the draws themselves."
        )
    return groups[name]


def as_dataset(data: Any, group: str) -> xr.Dataset | None:
    """`group` of inference data, or a dataset as it is; None for a single array."""
    groups = groups_of(data)
    if groups is not None:
        return find_group(groups, group)
    if isinstance(data, xr.DataTree):
        return data.to_dataset()
    return data if isinstance(data, xr.Dataset) else None


def find_variable(dataset: xr.Dataset, name: Hashable | None) -> xr.DataArray:
    names = list(dataset.data_vars)
    if name is None:
        if len(names) != 1:
            raise ValueError(f"Choose one of the variables {names} with var_name.")
        name = names[0]
    if name not in names:
        raise ValueError(f"There is no variable {name!r}. Supply it, or pass one of {names}.")
    return dataset[name]


def read_draws(data: Any, var_name: str | None = None, group: str | None = None) -> xr.DataArray:
    """One variable's finite draws, laid out (chain, draw, ...)."""
    groups = groups_of(data)
    if groups is None and group is not None:
        raise ValueError("group applies only to inference data; leave it out.")
    if groups is not None and group is None:
        present = [name for name in SEARCHED_GROUPS if name in groups]
        holding = [name for name in present if var_name is None or var_name in groups[name]]
        if not holding:
            listed = {name: list(dataset.data_vars) for name, dataset in groups.items()}
            raise ValueError(
                f"Found no {var_name or 'draws'!r} in the groups {SEARCHED_GROUPS}. "
                f"Choose group and var_name from {listed}."
            )
        group = holding[0]
    dataset = as_dataset(data, group or "")
    if dataset is not None:
        return as_draws(find_variable(dataset, var_name))
    if var_name is not None and var_name != getattr(data, "name", None):
        raise ValueError("var_name applies only to inference data and datasets; leave it out.")
    return as_draws(data)


def as_draws(data: Any, what: str = "draws") -> xr.DataArray:
    precision = {"epsilon": 2.0**-7} if _is_bfloat16(data) else {}
    if not isinstance(data, xr.DataArray):
        values = np.atleast_2d(as_numbers(data, what))
        rest = [f"dim_{axis}" for axis in range(values.ndim - 2)]
        data = xr.DataArray(values, dims=[*SAMPLE_DIMS, *rest])
    if "sample" in data.dims and "draw" not in data.dims:
        # arviz.extract stacks the chains; their weights then run along the draws.
        stale = [name for name in ("sample", *SAMPLE_DIMS) if name in data.coords]
        data = data.drop_vars(stale).rename(sample="draw")
    if "draw" not in data.dims:
        raise ValueError(
            f"{what} has dimensions {data.dims} but no 'draw'. Rename the dimension that holds "
            "the draws, or use .expand_dims('draw') for a point estimate."
        )
    if "chain" not in data.dims:
        data = data.expand_dims("chain")
    data = data.transpose(*SAMPLE_DIMS, ...)
    label = what if data.name is None else repr(data.name)
    draws = data.copy(deep=False, data=as_numbers(data.values, label))
    draws.attrs.update(precision)
    return draws


def as_array(data: Any) -> np.ndarray:
    """A NumPy array, also from a tensor. NumPy has no bfloat16, so that becomes float32."""
    if hasattr(data, "detach"):
        data = data.detach().cpu()
        data = data.float() if _is_bfloat16(data) else data
    values = np.asarray(data)
    if isinstance(data, pd.DataFrame) and all(map(pd.api.types.is_numeric_dtype, data.dtypes)):
        # Columns of unlike types, such as floats and booleans, would make an array of objects.
        values = data.to_numpy(float) if values.dtype == object else values
    return values.astype(np.float32) if _is_bfloat16(values) else values


def _is_bfloat16(data: Any) -> bool:
    return str(getattr(data, "dtype", "")).endswith("bfloat16")


def epsilon_of(draws: xr.DataArray) -> float:
    """The relative spacing of the type in which the values were first given."""
    own = np.finfo(draws.dtype if draws.dtype.kind == "f" else float).eps
    return float(draws.attrs.get("epsilon", own))


def as_numbers(data: Any, what: str) -> np.ndarray:
    """A non-empty array of finite numbers."""
    values = as_array(data)
    if values.dtype.kind not in "biuf":
        raise TypeError(f"{what} must be an array of numbers, but got {type(data).__name__}.")
    if values.size == 0:
        raise ValueError(f"{what} is empty; supply at least one value.")
    if not np.isfinite(values).all():
        raise ValueError(
            f"{what} holds {np.count_nonzero(~np.isfinite(values))} NaN or infinite values. "
            "Drop the chains or inputs that gave them."
        )
    return values


def draw_weights(draws: xr.DataArray | xr.Dataset) -> np.ndarray:
    """Each draw's share, shaped (chain, draw) and summing to one."""
    shape = (draws.sizes["chain"], draws.sizes["draw"])
    if (given := sample_coords(draws).get("chain_weight")) is None:
        return np.full(shape, 1 / (shape[0] * shape[1]))
    spread = given.set_dims(dict(zip(SAMPLE_DIMS, shape, strict=True)))
    weights = as_numbers(spread.values, "chain_weight").astype(float)
    if weights.min() < 0 or weights.sum() == 0:
        raise ValueError("Weights must be non-negative, and at least one must be positive.")
    return weights / weights.sum()


def chain_modes(draws: xr.DataArray | xr.Dataset) -> np.ndarray:
    """The number of each chain's mode; replicates all belong to mode 0."""
    if "mode" in draws.coords and set(draws["mode"].dims) <= {"chain"}:
        return np.broadcast_to(draws["mode"].values, draws.sizes["chain"])
    return np.zeros(draws.sizes["chain"], dtype=int)


def template_of(draws: xr.DataArray, without: Sequence[Hashable] = ()) -> xr.DataArray:
    """Zeros with the labels of one draw, less the dimensions `without`."""
    gone = {*SAMPLE_DIMS, *without}
    dims = [dim for dim in draws.dims if dim not in gone]
    coords = {
        name: coord.variable
        for name, coord in draws.coords.items()
        if not gone & set(coord.dims)
        and (coord.dims or name not in {*gone, "mode", "chain_weight"})
    }
    return xr.DataArray(np.zeros([draws.sizes[dim] for dim in dims]), dims=dims, coords=coords)


def sample_coords(draws: xr.DataArray | xr.Dataset) -> dict[Hashable, xr.Variable]:
    """The coordinates along chain and draw alone, such as the modes and their weights."""
    coords = draws.coords.variables
    return {name: c for name, c in coords.items() if c.dims and set(c.dims) <= set(SAMPLE_DIMS)}


def element_names(draws: xr.DataArray) -> list[str]:
    """A name for each element of one draw, in their flat order, such as "beta[age]"."""
    labels = [map(str, draws[dim].values) for dim in draws.dims[2:]]
    return [f"{draws.name}[{', '.join(at)}]" if at else str(draws.name) for at in product(*labels)]


def labelled(values: Any, template: xr.DataArray) -> xr.DataArray:
    return template.copy(data=np.reshape(values, template.shape))


def table_of_rows(rows: Mapping[str, Mapping[str, Any]], dim: str) -> xr.Dataset:
    frame = pd.DataFrame(list(rows.values()))
    return xr.Dataset({name: (dim, frame[name].tolist()) for name in frame}, {dim: list(rows)})


def blocks_of(values: np.ndarray) -> Iterator[tuple[int, slice]]:
    """Indices of a chain and some of its draws, so that work arrays need little memory."""
    step = max(1, 2**20 // values[0, 0].size)
    for chain, start in product(range(len(values)), range(0, values.shape[1], step)):
        yield chain, slice(start, start + step)


def weighted_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The mean over (chain, draw), summed in float64 without a float64 copy of the draws."""
    return np.einsum("cd,cd...->...", weights, values, dtype=float)


def weighted_variance(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The variance of the weighted draws themselves, with no correction for their number."""
    mean = weighted_mean(values, weights)
    parts = (np.tensordot(weights[at], (values[at] - mean) ** 2, 1) for at in blocks_of(values))
    return np.asarray(sum(parts))


def check_share(value: float, name: str = "prob") -> None:
    if not 0 < value < 1:
        raise ValueError(
            f"{name} must lie strictly between 0 and 1, but is {value}. Give 95% as 0.95."
        )


def unmasked(values: Any) -> tuple[Any, np.ndarray]:
    """Observations with a stand-in wherever they are masked, and which of them count.

    Masked are the masked entries of a NumPy masked array, and NaN in a labelled array, which is
    how `observed_data` marks them. NaN in a plain array stays an error.
    """
    if isinstance(values, np.ma.MaskedArray):
        data, counts = values.data, ~np.ma.getmaskarray(values)
    elif isinstance(values, xr.DataArray):
        data, counts = values.values, values.notnull().values
    else:
        return (data := as_array(values)), np.ones(data.shape, bool)
    if counts.size and not counts.any():
        raise ValueError("Every observation is masked or NaN; supply at least one.")
    filled = data if counts.all() else np.where(counts, data, data[counts][0])
    return values.copy(data=filled) if isinstance(values, xr.DataArray) else filled, counts


def counted(y: Any, template: xr.DataArray) -> np.ndarray:
    """For each input, whether its observation counts, or is masked."""
    counts = unmasked(y)[1]
    return per_input(y.copy(data=counts) if isinstance(y, xr.DataArray) else counts, template, "y")


def in_order_of(model: Any, values: Any) -> Any:
    """`values`, with the dimensions and labels that it shares with `model` in that one's order."""
    if not (isinstance(model, xr.DataArray) and isinstance(values, xr.DataArray)):
        return values
    for dim in set(values.dims) & set(values.indexes) & set(model.indexes) - set(SAMPLE_DIMS):
        have, want = values.indexes[dim], model.indexes[dim]
        if len(have) == len(want) and have.is_unique and not have.equals(want):
            values = values.sel({dim: want}) if want.isin(have).all() else values
    return values.transpose(*model.dims) if set(values.dims) == set(model.dims) else values


def per_input(values: Any, template: xr.DataArray, what: str) -> np.ndarray:
    """One finite value for each input, matched by label where both sides have labels."""
    values = in_order_of(template, values)
    if isinstance(values, xr.DataArray) and values.dims == template.dims:
        for dim in set(values.indexes) & set(template.indexes):
            have, want = values.indexes[dim], template.indexes[dim]
            if len(have) == len(want) and not have.equals(want):
                raise ValueError(
                    f"{what} and the predictions have different {dim!r} labels. "
                    "Supply values for the same inputs, or a plain array in their order."
                )
    array = as_numbers(values, what)
    if array.shape not in (template.shape, (*template.shape, 1)):
        raise ValueError(
            f"{what} has shape {array.shape}, but the predictions are for inputs of shape "
            f"{template.shape}. Supply one value per input, and lay predictions out "
            "(chain, draw, input, ...)."
        )
    return array.reshape(template.shape)
