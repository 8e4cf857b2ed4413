"""Langevin sampling inside a reflecting wall around a mode."""

import pkgutil

import lazy_loader

# Python started in a checkout finds this folder first, while evaluation, models and
# experiments exist under this name only in the installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

# The public names are listed in __init__.pyi. They load on first use, so that nothing imports a
# back end that it does not need.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
