"""The bounded sampler for Pyro, natively in torch. It needs the ``pyro`` extra, and no JAX."""

from importlib.util import find_spec

if _missing := [name for name in ("torch", "pyro") if find_spec(name) is None]:
    raise ModuleNotFoundError(
        f"pp_bounded's Pyro and PyTorch side needs {' and '.join(_missing)}. Install the extra "
        'in a clone: pip install ".[pyro]"',
        name=_missing[0],
    )

from ._kernel import BoundedMALA
from ._mixture import sample_mixture

__all__ = ["BoundedMALA", "sample_mixture"]
