"""The bounded sampler for Pyro, natively in torch. It needs the ``pyro`` extra, and no JAX."""

from importlib import import_module
from importlib.util import find_spec

if _missing := [name for name in ("torch", "pyro") if find_spec(name) is None]:
    raise ModuleNotFoundError(
        f"pp_bounded's Pyro and PyTorch side needs {' and '.join(_missing)}. Install the extra "
        'in a clone: pip install ".[pyro]"',
        name=_missing[0],
    )

try:
    import_module("pyro")
except AttributeError as error:
    raise ImportError(
        f"Pyro does not work with this release of torch: {error}. The extra installs a pair that "
        'does. In a clone: pip install ".[pyro]"'
    ) from error

from ._kernel import BoundedMALA
from ._sample import sample, sample_mixture

__all__ = ["BoundedMALA", "sample", "sample_mixture"]
