"""What makes a run the same run, in a form that outlasts the process and the release.

Nothing here depends on code, on ``repr`` or on a library's internals. So a model is known by its
values at a fixed point, which are compared with room for another machine's rounding.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

_TOLERANCE = 2e-5
_ROWS_BYTES = 2**22
_SUMS = 32


def described(
    settings: Mapping[str, Any], probes: Mapping[str, Mapping[str, Any]], output: Mapping[str, Any]
) -> dict[str, Any]:
    """A run's fingerprint, as it reads back from JSON."""
    sums = {name: {key: _sums(a) for key, a in arrays.items()} for name, arrays in probes.items()}
    parts = {"settings": describe(settings), "output": describe(output), "probes": sums}
    return json.loads(json.dumps(parts))


def differences(saved: Mapping[str, Any], wanted: Mapping[str, Any], part: str) -> list[str]:
    """What differs in one part of two descriptions. A name that one release lacks does not."""
    found = []
    for name in (name for name in wanted[part] if name in saved[part]):
        old, new = saved[part][name], wanted[part][name]
        if not (_close(old, new) if part == "probes" else _equal(old, new)):
            simple = not any(isinstance(value, dict | list) for value in (old, new))
            found.append(f"{name} (it has {old!r}, not {new!r})" if simple else name)
    return found


def probe_point(size: int) -> np.ndarray:
    """A point without symmetries, near enough to zero for a deep net to stay finite."""
    return np.sin(np.arange(1, size + 1) ** 1.5) / size**0.25


def describe(value: Any) -> Any:
    """``value`` as JSON, with a digest in place of each array."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return {str(name): describe(item) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [describe(item) for item in value]
    if hasattr(value, "columns") and hasattr(value, "items"):
        return describe(dict(value.items()))
    if isinstance(value, np.ma.MaskedArray):
        return describe([value.filled(0), np.ma.getmaskarray(value)])
    if hasattr(value, "__array__") and not isinstance(value, type):
        return _digest(np.asarray(value.detach().cpu() if hasattr(value, "detach") else value))
    if isinstance(value, functools.partial):
        return describe([value.func, value.args, value.keywords])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: describe(getattr(value, f.name)) for f in dataclasses.fields(value)}
    # What a function or another object does to the model shows in the probes.
    return getattr(value, "__name__", type(value).__name__)


def _digest(array: np.ndarray) -> Any:
    if array.dtype.kind in "OUST":
        text = json.dumps(describe(array.tolist()), sort_keys=True)
        return {"sha256": hashlib.sha256(text.encode()).hexdigest()}
    if not array.ndim and array.dtype.kind in "biuf":
        return array.item()
    digest, rows = hashlib.sha256(), np.atleast_1d(array)
    step = max(1, _ROWS_BYTES // max(1, rows[:1].nbytes))
    for start in range(0, len(rows), step):
        digest.update(rows[start : start + step].tobytes())
    return {"shape": array.shape, "type": array.dtype.name, "sha256": digest.hexdigest()}


def _sums(array: Any) -> list[list[float]]:
    """A few partial sums, and for each the sum of magnitudes that scales its rounding."""
    values = np.asarray(array).ravel()
    parts = np.array_split(values, max(1, min(_SUMS, values.size)))
    with np.errstate(invalid="ignore"):
        return [[part.sum(dtype=float), np.abs(part).sum(dtype=float)] for part in parts]


def _equal(old: Any, new: Any) -> bool:
    # As text too, because NaN is not equal to itself.
    return old == new or json.dumps(old, sort_keys=True) == json.dumps(new, sort_keys=True)


def _close(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    if {k: len(v) for k, v in old.items()} != {k: len(v) for k, v in new.items()}:
        return False
    for name in old:
        (first, scale), (second, _) = np.transpose(old[name]), np.transpose(new[name])
        room = _TOLERANCE * np.nan_to_num(scale, posinf=0).mean()
        if not np.allclose(first, second, rtol=_TOLERANCE, atol=room, equal_nan=True):
            return False
    return True
