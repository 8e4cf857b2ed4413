import gc

import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def _all_tiny(quick_compilation):
    """Every model in this folder is."""


@pytest.fixture
def float64():
    # JAX keeps a NumPy constant in one precision for as long as code that was traced with it lives.
    gc.collect()
    with jax.enable_x64():
        yield
    gc.collect()
