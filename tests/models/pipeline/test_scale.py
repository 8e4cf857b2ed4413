"""The same results on a cluster, from a checkpoint, and on sharded data."""

import jax
import numpy as np
import pytest
import resumable
from clusters import loopback
from jax._src import compiler
from resumable import X, Y, assert_same

from pp_bounded._run import worker
from pp_bounded._run.jobs import run_jobs

pytestmark = [
    pytest.mark.usefixtures("quick_compilation"),
    pytest.mark.filterwarnings("ignore:VI may have stopped", "ignore:VI.s Pareto k"),
]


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


def sharded(*arrays):
    mesh = jax.make_mesh((2,), ("rows",))
    return jax.device_put(arrays, jax.NamedSharding(mesh, jax.P("rows")))


@pytest.fixture
def programs(monkeypatch):
    """The compiled code of each program that sums over devices."""
    texts, load = [], compiler.compile_or_get_cached

    def spy(*arguments, **options):
        executable = load(*arguments, **options)
        texts.extend(text for text in [executable.get_hlo_text()] if "all-reduce" in text)
        return executable

    monkeypatch.setattr(compiler, "compile_or_get_cached", spy)
    return texts


def assert_stays_sharded(programs, half, whole):
    """No device ever holds an array of the whole data's shape."""
    assert any(half in program for program in programs)
    assert not any(whole in program for program in programs)


def test_a_net_on_sharded_rows_gives_the_same_draws_and_never_gathers_them(model, net, programs):
    assert_same(resumable.net(model, *sharded(X, Y)), net, rtol=1e-3, atol=1e-4)
    # The cycles read what the frozen layer makes of each row.
    assert_stays_sharded(programs, "f32[20,1,3]", "f32[40,1,3]")


def test_any_model_on_sharded_rows_gives_the_same_draws_and_never_gathers_them(programs):
    (y,) = sharded(resumable.OBSERVED)
    found, expected = (run["posterior"] for run in (resumable.mixture(y=y), resumable.mixture()))
    np.testing.assert_allclose(found["x"], expected["x"], rtol=1e-3)
    assert_stays_sharded(programs, "f32[7]", "f32[14]")
