"""The file format of saved runs and checkpoints: groups of arrays in versioned netCDF.

xarray's own writer will not do: it holds each variable whole in memory, and refuses or changes
many attributes.
"""

import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import lazy_loader
import numpy as np
import xarray as xr

from pp_bounded._arguments import PathLike

from .atomic import checksummed, verify_checksum
from .inference_data import DRAWS
from .migrations import FORMAT, Opened, migrate, not_dates

h5netcdf = lazy_loader.load("h5netcdf")

BLOCK_BYTES = 2**24

_FORMAT, _VERSION, _HEADER = "pp_bounded_format", "pp_bounded_version", "pp_bounded_header"
_AS_JSON, _ORDER = "pp_bounded_json", "pp_bounded_order"
# netCDF has no half precision.
_HALVES = ("float16", "bfloat16")
# Names that netCDF, HDF5 or xarray would take for instructions.
_RESERVED = {
    "CLASS", "DIMENSION_LIST", "NAME", "REFERENCE_LIST", "add_offset", "bounds", "calendar",
    "coordinates", "dtype", "missing_value", "scale_factor",
}  # fmt: skip
_TIME_UNITS = re.compile(r".*since.*|(day|hour|minute|(milli|micro|nano)?second)s", re.DOTALL)


class Contents(NamedTuple):
    """A file's groups by path, "/" among them, and the JSON that says what they stand for."""

    groups: dict[str, xr.Dataset]
    header: dict[str, Any]


class Block(NamedTuple):
    """Values of one variable, from this chain and draw on."""

    group: str
    name: str
    chain: int
    draw: int
    values: np.ndarray


def by_draw(group: xr.Dataset) -> list[str]:
    """The variables that grow with a run's length, and so are written in blocks."""
    return [
        str(name)
        for name, array in group.data_vars.items()
        if array.dims[:2] == DRAWS and array.size and _is_numeric(array.dtype)
    ]


def blocks_of(groups: Mapping[str, xr.Dataset], chain: int = 0, draw: int = 0) -> Iterator[Block]:
    """Those variables a little at a time, so that one which is still in a file stays there."""
    for path, group in groups.items():
        for name in by_draw(group):
            array = group.variables[name]
            size = array.dtype.itemsize * math.prod(array.shape[2:])
            step = max(1, BLOCK_BYTES // size)
            for c, d in itertools.product(range(array.shape[0]), range(0, array.shape[1], step)):
                yield Block(path, name, chain + c, draw + d, array[c : c + 1, d : d + step].values)


def write(
    path: PathLike,
    groups: Mapping[str, xr.Dataset],
    header: Mapping[str, Any],
    *,
    overwrite: bool,
    blocks: Iterable[Block] | None = None,
) -> None:
    """Write atomically. Given ``blocks``, the variables :func:`by_draw` lend only their shapes."""
    groups = {"/": xr.Dataset(), **groups}
    marks = {_FORMAT: FORMAT, _VERSION: version("pp-bounded")}
    marks[_HEADER] = _json({"groups": list(groups), **header}, "The description")
    with checksummed(path, overwrite=overwrite) as file, h5netcdf.File(file, "w") as root:
        targets: dict[tuple[str, str], Any] = {}
        for name, group in groups.items():
            if getattr(file, "error", None):
                return
            node = root if name == "/" else root.create_group(name)
            targets |= {(name, k): v for k, v in _write_group(node, name, group).items()}
        root.attrs.update(marks)
        for block in blocks_of(groups) if blocks is None else blocks:
            target, (chains, draws) = targets[block.group, block.name], block.values.shape[:2]
            index = slice(block.chain, block.chain + chains), slice(block.draw, block.draw + draws)
            target[index] = block.values.astype(target.dtype, copy=False)
            if getattr(file, "error", None):
                break


def read(path: PathLike) -> Contents:
    """Check a file and open it, in the present format. Its arrays are read when they are used."""
    verify_checksum(path)
    with h5netcdf.File(path, "r") as root:
        marks = {name: root.attrs.get(name) for name in (_FORMAT, _VERSION, _HEADER)}
        undated = dict.fromkeys(not_dates(root, marks[_FORMAT]), False)
    if marks[_FORMAT] > FORMAT:
        raise ValueError(
            f"{path} has a newer format: format {marks[_FORMAT]}, from pp_bounded "
            f"{marks[_VERSION]}. This release reads formats up to {FORMAT}. Upgrade pp_bounded."
        )
    header = json.loads(marks[_HEADER])
    opened = xr.open_groups(path, engine="h5netcdf", decode_times=undated or True)
    groups = {name: _restored(opened["/" + name.strip("/")]) for name in header.pop("groups")}
    for name in marks:
        del groups["/"].attrs[name]
    migrate(Opened(Path(path), groups, header), marks[_FORMAT])
    return Contents(groups, header)


def read_whole(path: PathLike) -> Contents:
    """As :func:`read`, but into memory."""
    return loaded(read(path))


def loaded(contents: Contents) -> Contents:
    """Read everything, and let go of the file."""
    for group in contents.groups.values():
        group.load()
    close(contents.groups)
    return contents


def close(groups: Mapping[str, xr.Dataset]) -> None:
    for group in groups.values():
        group.close()


def _is_numeric(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and (dtype.kind in "biufc" or dtype.name in _HALVES)


def _write_group(node: Any, path: str, group: xr.Dataset) -> dict[str, Any]:
    """Write all but the values of the variables ``by_draw``, and return the room made for those."""
    group = group.copy(deep=False)
    for label, variable in group.variables.items():
        variable.attrs, variable.encoding = _encoded(variable.attrs, f"{path}[{label!r}]"), {}
    later = by_draw(group)
    rest = group.drop_vars(later)
    rest = rest.assign({k: v.astype("f4") for k, v in rest.items() if v.dtype.name in _HALVES})
    rest.attrs = _encoded(group.attrs, path)
    try:
        if wrong := [n for n in (*group.variables, *group.dims) if not _is_name(n)]:
            raise ValueError(f'A name must be text without a "/", unlike {wrong[0]!r}')
        rest.dump_to_store(xr.backends.H5NetCDFStore(node, mode="w"))
    except (TypeError, ValueError, NotImplementedError) as error:
        raise ValueError(
            f"The group {path!r} cannot be stored as netCDF: {str(error).rstrip('.')}. Convert or "
            "drop what is named, and save again."
        ) from error
    targets = {}
    for name in later:
        array = group[name]
        for dim, size in array.sizes.items():
            if dim not in node.dimensions:
                node.dimensions[dim] = size
        # xarray's convention for booleans.
        is_bool = array.dtype == bool
        dtype = "i1" if is_bool else "f4" if array.dtype.name in _HALVES else array.dtype
        targets[name] = node.create_variable(name, array.dims, dtype)
        targets[name].attrs.update(array.attrs | ({"dtype": "bool"} if is_bool else {}))
    if later and len(later) < len(group):
        node.attrs[_ORDER] = json.dumps(list(group))
    return targets


def _is_name(name: Any) -> bool:
    return isinstance(name, str) and name not in ("", ".") and "/" not in name


def _restored(group: xr.Dataset) -> xr.Dataset:
    order, closer = json.loads(group.attrs.pop(_ORDER, "[]")), group.close
    if order:
        group = xr.Dataset(
            {name: group.variables[name] for name in order}, group.coords, group.attrs
        )
        group.set_close(closer)
    owners: list[Any] = [group, *group.variables.values()]
    for owner in owners:
        owner.attrs, owner.encoding = _decoded(owner.attrs), {}
    return group


def _encoded(attrs: Mapping[Any, Any], owner: str) -> dict[str, Any]:
    """Text and numbers as they are; all else, which netCDF would refuse or change, as JSON."""
    plain, other = {}, {}
    for name, value in attrs.items():
        value = value.item() if isinstance(value, np.generic) else value
        is_free = _is_name(name) and name not in _RESERVED and not name.startswith("_")
        is_free &= not (name == "units" and _TIME_UNITS.fullmatch(str(value)))
        is_number = type(value) is float or (type(value) is int and abs(value) < 2**63)
        is_text = isinstance(value, str) and value.isprintable() and value != ""
        is_vector = isinstance(value, np.ndarray) and value.ndim == 1 and value.size > 1
        if is_free and (is_number or is_text or (is_vector and value.dtype.kind in "iuf")):
            plain[name] = value
        else:
            _json(value, f"The attribute {name!r} of {owner}")
            other[name] = value
    return plain | ({_AS_JSON: _json(other, owner)} if other else {})


def _decoded(attrs: Mapping[Any, Any]) -> dict[Any, Any]:
    plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in attrs.items()}
    other = json.loads(plain.pop(_AS_JSON, "{}"))
    return plain | other


def _json(value: Any, what: str) -> str:
    def as_lists(leaf: Any) -> Any:
        if hasattr(leaf, "tolist"):
            return leaf.tolist()
        raise TypeError(
            f"{what} holds a {type(leaf).__name__}, which only pickle could store. Use text, "
            "numbers, or lists and dicts of them."
        )

    return json.dumps(value, default=as_lists)
