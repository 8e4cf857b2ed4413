"""Judge the uncertainty in inference data from any sampler.

Functions take inference data of either ArviZ generation, xarray objects, or plain arrays laid out
(chain, draw, ...), and honour the `chain_weight` coordinate of a mixture's chains.
"""

import lazy_loader

# The public names are listed in __init__.pyi. They load on first use, so that only a plot imports
# matplotlib.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
