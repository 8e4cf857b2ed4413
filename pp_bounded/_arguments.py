"""Checks of single arguments, whose errors name the argument."""

import numbers
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

PathLike: TypeAlias = str | os.PathLike[str]

# What PyMC, Stan, brms and NumPyro call our arguments.
_OUR_NAMES = {
    "draws": "num_samples",
    "iter_sampling": "num_samples",
    "tune": "num_warmup",
    "warmup": "num_warmup",
    "iter_warmup": "num_warmup",
    "warmup_steps": "num_warmup",
    "chains": "num_chains",
    "random_seed": "seed",
    "rng_key": "key",
    "progressbar": "progress_bar",
}


def positive(name: str, value: Any, remedy: str = "", *, infinite: bool = False) -> float:
    """``value`` as a float, or an error that names the argument."""
    array = np.asarray(value)
    if array.shape != () or array.dtype.kind not in "fiu":
        raise TypeError(f"{name} must be one number, not {value!r}. {remedy}".strip())
    if not array > 0 or (np.isinf(array) and not infinite):
        limit = "positive" if infinite else "positive and finite"
        raise ValueError(f"{name} must be {limit}, not {value}. {remedy}".strip())
    return float(array)


def whole(name: str, value: Any, least: int = 1) -> int:
    """``value`` as an int of at least ``least``, or an error that names the argument."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def check_names(argument: str, names: Any, known: Any) -> None:
    if unknown := [name for name in names if name not in known]:
        raise ValueError(
            f"{argument} names {unknown}, which are not latent sites. Choose from {list(known)}."
        )


def one_of(name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_writable(path: PathLike, overwrite: bool) -> None:
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give a file's name, such as {path}/run.nc.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} to write in. Make it first.")
    if os.path.lexists(path) and not overwrite:
        raise taken(path)


def taken(path: Path) -> FileExistsError:
    return FileExistsError(f"{path} exists. Choose another name, or pass overwrite=True.")


def refuse_foreign(keywords: Iterable[str], **instead: str) -> None:
    """Refuse another library's name for one of our arguments, among a function's spare keywords.

    ``instead`` is for a function whose own name is not the usual one, as ``chains="modes"``.
    """
    ours = _OUR_NAMES | instead
    if found := [f"{ours[name]}= in place of {name}=" for name in keywords if name in ours]:
        raise TypeError(f"Pass {', and '.join(found)}.")


def jax_key(key: Any, seed: int | None) -> Any:
    """The one JAX key that ``key=`` or ``seed=`` gives. ``seed=n`` is ``key=jax.random.key(n)``."""
    import jax

    if (key is None) == (seed is None):
        raise TypeError("Pass seed=0, or key=jax.random.key(0); one of them.")
    if key is None:
        return jax.random.key(whole("seed", seed, 0))
    dtype = getattr(key, "dtype", None)
    typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not ((typed and key.ndim == 0) or (not typed and dtype == np.uint32 and key.ndim == 1)):
        raise TypeError(
            f"key must be one JAX key, such as jax.random.key(0), not {key!r}. Pass a number as "
            "seed=."
        )
    return key


def random_source(library: str, key: Any, seed: int | None) -> Any:
    """A key for ``"numpyro"``, or a seed for ``"pyro"``."""
    if library == "numpyro":
        return jax_key(key, seed)
    if key is not None or seed is None:
        raise TypeError("A Pyro model takes seed=, such as seed=0. A key is for NumPyro.")
    return whole("seed", seed, 0)
