"""The same results on a cluster, from a checkpoint, and on sharded data."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import resumable
from clusters import loopback
from resumable import X, Y, assert_same

from pp_bounded import ModeWarning
from pp_bounded._io import windows
from pp_bounded._jax.binding import Binder
from pp_bounded._mixture.jobs import Found, run_modes
from pp_bounded._mixture.join import ModeRun
from pp_bounded._run import worker
from pp_bounded._run.jobs import run_jobs
from pp_bounded._sampler.region import Region

pytestmark = [
    pytest.mark.usefixtures("quick_compilation"),
    pytest.mark.filterwarnings("ignore:VI may have stopped", "ignore:VI.s Pareto k"),
]

MIXTURE = {"posterior_predictive": True, "mode_weights": "evidence"}


@pytest.fixture(scope="module")
def client():
    def watch_the_compiler():
        worker.compiled = []
        jax.monitoring.register_event_duration_secs_listener(
            lambda event, _, **more: "backend" in event and worker.compiled.append(more["fun_name"])
        )

    with loopback(1) as client:
        client.run(watch_the_compiler)
        yield client


def compilations(client, name):
    (names,) = client.run(lambda: worker.compiled).values()
    client.run(lambda: worker.compiled.clear())
    return names.count(f"jit({name})")


@pytest.fixture(scope="module")
def model():
    return resumable.net_model()


@pytest.fixture(scope="module")
def net():
    return resumable.plain_net()


@pytest.fixture(scope="module")
def mixture():
    return resumable.mixture(**MIXTURE)


def test_a_worker_gives_a_nets_modes_as_they_are_here_and_compiles_once(
    client, model, net, tmp_path
):
    assert_same(resumable.net(model, executor=client, checkpoint=tmp_path), net)
    # The modes are trained under the prior, and the cycles without it.
    assert compilations(client, "_take_steps") == 2


def test_a_worker_takes_the_callers_precision_for_the_job_only(client):
    with jax.enable_x64():
        wide = dict(run_jobs(lambda *_: str(jax.numpy.ones(1).dtype), 0, {0: 0}, executor=client))
    assert wide == {0: "float64"}
    assert not any(client.run(lambda: jax.config.jax_enable_x64).values())


def test_a_mixture_is_the_same_as_jobs_and_in_windows(mixture, tmp_path, monkeypatch):
    assert mixture["region"].attrs["merged_modes"] == 1
    monkeypatch.setattr(windows, "WINDOW_BYTES", 200)
    with ThreadPoolExecutor(2) as threads:
        found = resumable.mixture(**MIXTURE, executor=threads, checkpoint=tmp_path)
    assert_same(found, mixture)

    def closed_over(y):
        resumable.two_roots(y + 0.01 * (np.arange(len(y)) == 2))

    for change, named in [({"seed": 1}, "key"), ({"model": closed_over}, "the model")]:
        with pytest.raises(ValueError, match=f"differs in {named}"):
            resumable.mixture(**MIXTURE, **change, checkpoint=tmp_path)


def test_merging_and_failures_do_not_depend_on_the_order_of_the_jobs():
    """Mode 2 coincides with 1 and 3, which differ. Mode 1 blows up, and mode 4 has no start."""

    def find(centers, number):
        if number == 3:
            raise FloatingPointError("No start.")
        return Found(number, Region(centers[number], None, 1), np.ones(1), None)

    def sample(_, found):
        if found.number == 0:
            raise FloatingPointError("Blown up.")
        return ModeRun({}, found.region, found.sigma, [found.number], None)

    centers = np.array([[0.0], [0.4], [0.8], [0.0], [9.0]])
    with ThreadPoolExecutor(3) as threads:
        for executor in (None, threads):
            with pytest.warns(ModeWarning) as caught:
                runs = run_modes(find, sample, centers, 5, executor=executor, progress_bar=False)
            assert [run.members for run in runs] == [[1, 2], [4]]
            assert [str(one.message)[:6] for one in caught] == ["Mode 1", "Mode 4"]


def sharded(*arrays):
    mesh = jax.make_mesh((2,), ("rows",))
    return jax.device_put(arrays, jax.NamedSharding(mesh, jax.P("rows")))


@pytest.fixture
def programs(monkeypatch):
    """The compiled code that moves each chain."""
    texts, jit = [], Binder.jit

    def spy(binder, name, *arguments, **options):
        compiled = jit(binder, name, *arguments, **options)

        def first_call(*inputs):
            if not texts:
                texts.append(compiled.lower(*inputs).compile().as_text())
            return compiled(*inputs)

        return first_call if isinstance(name, tuple) and name[0] == "steps" else compiled

    monkeypatch.setattr(Binder, "jit", spy)
    return texts


def assert_stays_sharded(program, half, whole):
    """No device ever holds an array of the whole data's shape."""
    assert "all-reduce" in program
    assert half in program
    assert whole not in program


def test_a_net_on_sharded_rows_gives_the_same_draws(model, net):
    assert_same(resumable.net(model, *sharded(X, Y)), net, rtol=1e-3, atol=1e-4)


def test_any_model_on_sharded_rows_gives_the_same_draws(mixture, programs):
    (y,) = sharded(resumable.OBSERVED)
    assert_same(resumable.mixture(y=y, **MIXTURE), mixture, rtol=1e-3, atol=1e-4)
    assert_stays_sharded(programs[0], "f32[7]", "f32[14]")
