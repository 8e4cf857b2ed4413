import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def _quick_compilation():
    """These models are tiny, so optimising their machine code costs more than it saves."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield
