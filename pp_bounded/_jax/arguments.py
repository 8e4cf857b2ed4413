"""A model's arguments as a pytree, in which JAX's arrays are inputs of compiled code.

Everything else reaches the model as it was given, as it does under NUTS. A model may do its own
arithmetic on NumPy's arrays in 64 bits, so to convert them would change its answer.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .programs import Constant, is_traced


class _Rows(np.ndarray):
    """A NumPy array that a traced value can index, such as a plate's rows."""

    def __array_wrap__(self, array: Any, *_: Any) -> Any:
        return array.view(_Rows) if array.ndim else np.asarray(array)[()]

    def __getitem__(self, index: Any) -> Any:
        if not is_traced(index):
            return super().__getitem__(index)
        exact = np.array(self)
        rounded = exact.astype(jax.dtypes.canonicalize_dtype(exact.dtype))
        if rounded.dtype != exact.dtype and 0 < 1e-3 * exact.std() < abs(rounded - exact).max():
            raise ValueError(
                f"Rows are picked in {rounded.dtype}, which cannot tell values near "
                f"{abs(exact).max():.3g} apart. Centre and scale the array before indexing it."
            )
        return jnp.asarray(rounded)[index]


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Frame:
    """Everything but the inputs, whose places among the leaves are marked with None."""

    tree: Any
    leaves: tuple[Constant | None, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Arguments:
    """Positional and keyword arguments, split into JAX's arrays and the rest."""

    arrays: tuple[Any, ...]
    frame: _Frame

    @classmethod
    def of(
        cls, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None, *, traceable: bool = True
    ) -> "Arguments":
        """Split them. For a model that needs concrete arrays, ``traceable`` is False."""
        kind = jax.Array if traceable else jax.core.Tracer
        leaves, tree = jax.tree.flatten((tuple(args), dict(kwargs or {})))
        frame = _Frame(tree, tuple(None if isinstance(x, kind) else Constant(x) for x in leaves))
        return cls(tuple(leaf for leaf in leaves if isinstance(leaf, kind)), frame)

    def unpack(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def given(value: Any) -> Any:
            # A view is a new object, so JAX cannot mistake it for the array as that once was.
            return value.view(_Rows) if type(value) in (np.ndarray, _Rows) else value

        arrays = iter(self.arrays)
        leaves = [next(arrays) if leaf is None else given(leaf.value) for leaf in self.frame.leaves]
        return jax.tree.unflatten(self.frame.tree, leaves)

    @property
    def signature(self) -> tuple[Any, ...]:
        """Equal for two sets of arguments that compile to the same program."""
        return self.frame, tuple((a.shape, str(a.dtype)) for a in self.arrays)
