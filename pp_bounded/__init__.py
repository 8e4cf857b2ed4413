"""Langevin sampling inside a reflecting wall around a mode.

The public names are listed in ``__init__.pyi``. They load on first use, so that
``pp_bounded.evaluation`` starts without JAX.
"""

import pkgutil

import lazy_loader

# Python started in a checkout finds this folder first, while evaluation, models and
# experiments exist under this name only in the installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
