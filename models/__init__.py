"""Nets as probabilistic models: priors, training, sampling pipelines and prediction."""

import lazy_loader

# The public names are listed in __init__.pyi. They load on first use, so that nothing imports a
# back end that it does not need.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
