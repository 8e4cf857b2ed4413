import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Two host devices, so that chain_method="parallel" really is. Set before JAX starts.
os.environ["XLA_FLAGS"] = (
    os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=2"
)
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
