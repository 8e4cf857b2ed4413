"""The JAX back end: loops, autodiff and the NumPyro adapter."""
