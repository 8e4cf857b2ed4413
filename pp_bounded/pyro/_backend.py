"""Torch as the sampler's back end: arrays on the user's device, single numbers on the host.

A step is a few dozen operations on vectors and over a hundred on single numbers. In torch each of
those costs about a hundred times what it does on a NumPy scalar, and on a GPU a kernel launch. The
loops need their values on the host anyway.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import array_api_compat.torch as compat
import numpy as np
import torch
from array_api_compat.torch import linalg
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pp_bounded._arguments import whole
from pp_bounded._sampler.backend import Backend

_HOST_TYPES: dict[type, Any] = {float: np.float64, int: np.int64, bool: np.bool_}
_IN_PLACE = re.compile(r"__setitem__|__i\w+__|\w*[^_]_")
_CREATE = ("arange", "asarray", "empty", "eye", "full", "linspace", "ones", "zeros")


def _lowered(value: Any) -> Any:
    """A single number as a NumPy scalar, and anything else as it is."""
    if isinstance(value, Tensor) and not value.ndim:
        value = value.item()
    kind = _HOST_TYPES.get(type(value))
    return value if kind is None else kind(value)


def _is_array(value: Any) -> bool:
    return value.ndim > 0 if isinstance(value, Tensor) else isinstance(value, list)


class Namespace:
    """The array API over tensors of one floating-point type on one device, and NumPy scalars.

    The scalars are float64 whatever that type is, so every floating-point type stands for it.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device, self._limits = dtype, device, torch.finfo(dtype)
        self.linalg = _Linalg()

    def __reduce__(self) -> tuple[Any, ...]:
        """For a worker. Neither ``torch.finfo`` nor every cached function can be pickled."""
        return Namespace, (self._dtype, self._device)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(compat, name)
        if name in _CREATE:
            found = partial(self._create, found)
        elif callable(found):
            found = partial(self._apply, getattr(np, name), found)
        vars(self)[name] = found
        return found

    def _torch_type(self, dtype: Any) -> torch.dtype:
        if isinstance(dtype, torch.dtype):
            return dtype
        return {"f": self._dtype, "b": torch.bool}.get(np.dtype(dtype).kind, torch.int64)

    def _host_type(self, dtype: Any) -> Any:
        dtype = self._torch_type(dtype)
        return (
            np.float64 if dtype.is_floating_point else np.bool_ if dtype == torch.bool else np.int64
        )

    def _lifted(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            # Older releases of torch read NumPy's scalar bool as an index, which NumPy has dropped.
            plain = value if value.ndim else value.item()
            return torch.tensor(plain, dtype=self._torch_type(value.dtype), device=self._device)
        return [self._lifted(part) for part in value] if isinstance(value, list) else value

    def _create(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        dtype = options.get("dtype")
        options |= {"dtype": dtype and self._torch_type(dtype), "device": self._device}
        return _lowered(function(*args, **options))

    def _apply(self, on_host: Any, on_device: Any, *args: Any, **options: Any) -> Any:
        on_arrays = any(map(_is_array, args))
        if "dtype" in options:
            options["dtype"] = (self._torch_type if on_arrays else self._host_type)(
                options["dtype"]
            )
        if on_arrays:
            return _lowered(on_device(*map(self._lifted, args), **options))
        result = on_host(*map(_lowered, args), **options)
        return self._lifted(np.array(result)) if result.ndim else result[()]

    # The rest are those that every step calls, without the cost of the general route.

    def finfo(self, dtype: Any) -> torch.finfo:
        return self._limits

    def astype(self, x: Any, dtype: Any) -> Any:
        if _is_array(x):
            return x.to(self._torch_type(dtype))
        return self._host_type(dtype)(_lowered(x))

    def sum(self, x: Any, axis: Any = None) -> Any:
        if not _is_array(x):
            return _lowered(x)
        return _lowered(x.sum() if axis is None else x.sum(axis))

    def stack(self, arrays: Any, axis: int = 0) -> Tensor:
        if any(map(_is_array, arrays)):
            return torch.stack(list(arrays), axis)
        return self._lifted(np.array([_lowered(x) for x in arrays]))

    def clip(self, x: Any, min: Any = None, max: Any = None) -> Any:
        if _is_array(x):
            x = x if min is None else x.clamp(min=min)
            return x if max is None else x.clamp(max=max)
        x = _lowered(x) if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    def where(self, flag: Any, yes: Any, no: Any) -> Any:
        if _is_array(flag) or _is_array(yes) or _is_array(no):
            return torch.where(*map(self._lifted, (flag, yes, no)))
        chosen, other = map(_lowered, (yes, no) if flag else (no, yes))
        return np.float64(chosen) if isinstance(other, float) else chosen


class _Linalg:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        function = getattr(linalg, name)
        return lambda *args, **options: _lowered(function(*args, **options))


@cache
def backend_for(dtype: torch.dtype, device: torch.device) -> Backend:
    return Backend(Namespace(dtype, device))


def to_numpy(value: Any) -> Any:
    """Tensors as arrays on the host, also inside dicts and named tuples."""
    if isinstance(value, Tensor):
        return value.numpy(force=True)
    if isinstance(value, dict):
        return {name: to_numpy(part) for name, part in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(to_numpy, value))
    return value


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Those in lists and tuples too. Torch's own search takes longer than a small layer."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


class Promoting(TorchFunctionMode):
    """Float32 becomes float64 wherever it meets that, which torch does in some operations only.

    A tensor that is written to stays itself.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def wide(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(wide, value))
            narrow = isinstance(value, Tensor) and value.dtype == torch.float32
            return value.double() if narrow else value

        kwargs = kwargs or {}
        meets = any(one.dtype == torch.float64 for one in tensors_in([*args, *kwargs.values()]))
        if meets and not ("out" in kwargs or _IN_PLACE.fullmatch(func.__name__)):
            args, kwargs = wide(args), {name: wide(value) for name, value in kwargs.items()}
        return func(*args, **kwargs)


def elementary(support: Any) -> Any:
    """The support of one element, or of a mixture's components."""
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support


def has_fixed_bounds(support: Any) -> bool:
    """Whether the support holds no tensor, through which it could follow the data or a site."""
    return not any(isinstance(v, Tensor | list) for v in vars(elementary(support)).values())


class Noise:
    """See the sampler's ``Noise``. It is from the global generator, which Pyro seeds by chain."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self.uniform, self.jitter = _uniform(2)
        self._normal: tuple[int, Tensor] = (-1, like)
        self._at_wall: dict[int, np.float64] = {}
        self._seed: int | None = None

    def repeat(self, number: Any) -> "Noise":
        return Noise(self._like) if number else self

    def normal(self, step: Any) -> Tensor:
        if self._normal[0] != int(step):
            self._normal = int(step), torch.randn_like(self._like)
        return self._normal[1]

    def at_wall(self, contact: Any) -> np.float64:
        if int(contact) not in self._at_wall:
            self._at_wall[int(contact)] = max(_uniform(1)[0], np.float64(2**-54))
        return self._at_wall[int(contact)]

    def batch_key(self, step: Any) -> tuple[int, int]:
        if self._seed is None:
            self._seed = new_seed()
        return self._seed, int(step)


def _uniform(count: int) -> np.ndarray:
    return torch.rand(count, dtype=torch.float64, device="cpu").numpy()


def new_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


@contextmanager
def seeded(seed: int, *stream: int) -> Iterator[None]:
    """Seed torch's global generators for a while, and leave the caller's as they were."""
    sequence = np.random.SeedSequence(whole("seed", seed, 0), spawn_key=stream)
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    devices = range(torch.accelerator.device_count() if device else 0)
    with torch.random.fork_rng(devices, device_type=device.type if device else "cpu"):
        torch.manual_seed(int(sequence.generate_state(1, np.uint64)[0]))
        yield
