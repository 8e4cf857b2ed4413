"""The JAX back end: loops, autodiff and the NumPyro adapter."""

# ArviZ 1 leaves NumPyro half imported, and to import a part of it first would load that part twice.
import numpyro  # noqa: F401
