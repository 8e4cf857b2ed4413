import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def _all_tiny(quick_compilation):
    """Every model in this folder is."""


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield
