import os
from importlib.metadata import version
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Set before JAX starts. Two host devices make chain_method="parallel" real, and JAX 0.10's older
# code generator halves the time of the suite, which is mostly compilation.
flags = [os.environ.get("XLA_FLAGS", ""), "--xla_force_host_platform_device_count=2"]
if version("jaxlib").startswith("0.10."):
    flags.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join(flags)
os.environ["MPLBACKEND"] = "Agg"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_dir():
    """A folder with mnist/ and fashion-mnist/; the test is skipped without one."""
    beside = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("PP_BOUNDED_DATA", beside))
    if not (folder / "mnist").is_dir():
        pytest.skip("needs the MNIST files: set PP_BOUNDED_DATA to a folder that holds them")
    return folder


@pytest.fixture(scope="module")
def quick_compilation():
    """For tiny models, optimising the machine code costs more than it saves."""
    import jax

    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()
