import gc
import os
import shutil
import signal
import sys
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Set before JAX starts. Two host devices make chain_method="parallel" real, and JAX 0.10's older
# code generator halves the time of the suite, which is mostly compilation.
flags = [os.environ.get("XLA_FLAGS", ""), "--xla_force_host_platform_device_count=2"]
if version("jaxlib").startswith("0.10."):
    flags += ["--xla_cpu_use_fusion_emitters=false", "--xla_cpu_parallel_codegen_split_count=1"]
os.environ["XLA_FLAGS"] = " ".join(flags)
os.environ["JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS"] = "0"
os.environ["MPLBACKEND"] = "Agg"
# The cores go to pytest's workers. Threads that spin would only take turns with them.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Tracing makes millions of objects, and the collector would keep walking over them.
gc.set_threshold(100_000, 50, 100)

# NumPyro turns its progress bar off under xdist, and with the bar its MCMC takes another path.
os.environ.pop("PYTEST_XDIST_WORKER", None)

# A shell's background job, as in .ci/run, starts with Ctrl-C ignored. Several tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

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
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # for the processes that tests start
        yield
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()


@pytest.fixture
def optimised(monkeypatch):
    """For long chains, on which optimising the machine code does pay."""
    import jax

    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS", raising=False)
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(autouse=True, scope="module")
def _tiny_models(request):
    """Every model in the tests of the core is."""
    if request.path.parent.name in ("io", "jax", "mixture", "placement", "run", "sampler"):
        request.getfixturevalue("quick_compilation")


@pytest.fixture(scope="module", params=["numpyro", "pyro"])
def host(request):
    """Each host in turn, behind the same names."""
    from hosts import host_named

    return host_named(request.param)


@pytest.fixture
def float64():
    import jax

    # JAX keeps a NumPy constant in one precision for as long as code that was traced with it lives.
    gc.collect()
    with jax.enable_x64():
        yield
    gc.collect()


@pytest.fixture(autouse=True)
def _one_thread_and_one_seed(monkeypatch):
    """Pyro's chains run one after another whatever the machine, so that the draws are the same."""
    if (torch := sys.modules.get("torch")) is None:
        return
    monkeypatch.setattr("torch.multiprocessing.cpu_count", lambda: 1)
    torch.set_num_threads(1)
    torch.manual_seed(0)


def pytest_configure(config):
    """Many tests compile the same programs, so all the processes of a run share them."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp()
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    # ArviZ 0.23 writes a file at its first import each day, and fails if two workers do at once.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        import arviz  # noqa: F401
    # ArviZ 1 leaves NumPyro half imported, which breaks it if a test first imports only a part.
    import numpyro  # noqa: F401


def pytest_collection_modifyitems(items):
    """The longest files come first, which lets all workers end together."""
    here = Path(__file__).parent
    items.sort(key=lambda item: item.path.parent not in (here, here / "sampler"))
