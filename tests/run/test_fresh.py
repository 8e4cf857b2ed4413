"""Compiled code is reused, and yet each call samples the model as it is now."""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from targets import assert_normal

from pp_bounded import sample

SHIFT = np.zeros(3)


def draws(model, *args, **options):
    return sample(model, *args, seed=0, progress_bar=False, **options).posterior["x"].values


def observe(y):
    """The posterior is N(mean of y · 3/4, 1/4)."""
    numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal()), 1), obs=y)


@dataclass
class Holder:
    y: np.ndarray

    def __call__(self):
        observe(self.y)


def through_callback(y):
    like = jax.ShapeDtypeStruct((3,), "f4")
    return lambda: observe(jax.pure_callback(lambda: y.astype("f4"), like))


def in_scan(y):
    return lambda: observe(
        jax.lax.scan(lambda _, i: (None, jnp.asarray(y)[i]), None, jnp.arange(3))[1]
    )


@pytest.mark.parametrize(
    "model_of",
    [
        lambda y: partial(observe, y),
        lambda y: lambda: observe(y),
        Holder,
        lambda y: Holder(y).__call__,
        through_callback,
        in_scan,
    ],
)
def test_data_that_changed_in_place_is_seen(model_of):
    model = model_of(y := np.zeros(3))
    assert_normal(draws(model), 0, 0.5)
    y += 8
    assert_normal(draws(model), 6, 0.5)


def test_a_rebound_global_is_seen(monkeypatch):
    def model():
        observe(SHIFT)

    assert_normal(draws(model), 0, 0.5)
    monkeypatch.setitem(globals(), "SHIFT", np.full(3, 8.0))
    assert_normal(draws(model), 6, 0.5)


@contextmanager
def compilations():
    found = []

    def listen(event, duration, **_):
        found.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_a_model_of_operations_that_jax_builds_anew_at_each_trace_compiles_once():
    def model(y):
        root = numpyro.sample("root", dist.LKJCholesky(2, 2.0))
        x = numpyro.sample("x", dist.Normal().expand([2]))
        numpyro.sample("y", dist.Normal(jnp.einsum("ij,j->i", root, x), 1), obs=y)

    draws(model, np.zeros(2))
    with compilations() as compiled:
        draws(model, np.ones(2))
    assert not compiled


def test_new_arrays_and_numbers_compile_nothing():
    def model(y, sd):
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal(0, sd)), 1), obs=y)

    draws(model, np.zeros(3), 2.0)
    with compilations() as compiled:
        x = draws(model, np.full(3, 8.0), 1.0, ess=5000)
    assert not compiled
    assert_normal(x, 6, 0.5)


@pytest.mark.parametrize(("first", "step"), [(1_700_000_000_000, 1000), (1.7e9, 1.0)])
def test_a_model_centres_its_own_timestamps_in_64_bits(first, step):
    times = first + step * np.arange(100)
    scaled = (times - times.mean()) / times.std()

    def model(times, y):
        line = numpyro.sample("x", dist.Normal(0, 100)) * ((times - times.mean()) / times.std())
        numpyro.sample("y", dist.Normal(line, 1), obs=y)

    assert_normal(draws(model, times, 2 * scaled), 2, 0.1)


def test_a_plates_rows_index_numpy_arrays_whose_reductions_are_still_numbers():
    def model(group, y):
        with numpyro.plate("group", group.max() + 1):
            x = numpyro.sample("x", dist.Normal(0, 100))
        assert np.isscalar(y.std())
        with numpyro.plate("row", len(y)) as rows:
            numpyro.sample("y", dist.Normal(x[group[rows]], 1), obs=(y - 1)[rows])

    assert_normal(draws(model, np.zeros(100, int), np.full(100, 3.0))[..., 0], 2, 0.1)


def test_timestamps_that_mini_batches_would_round_are_refused():
    def model(times):
        x = numpyro.sample("x", dist.Normal())
        with numpyro.plate("row", 100, subsample_size=10) as rows:
            numpyro.sample("y", dist.Normal(x, 1), obs=times[rows] - 1.7e9)

    with pytest.raises(ValueError, match="Centre and scale the array"):
        draws(model, 1.7e9 + np.arange(100.0))


def test_forward_mode_works_after_reverse_mode_was_refused():
    def model():
        x = numpyro.sample("x", dist.Normal())
        _, same = jax.lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, s[1] * 1), (0, x))
        numpyro.sample("y", dist.Normal(same, 1), obs=4.0)

    with pytest.raises(ValueError, match="forward_mode_differentiation=True"):
        draws(model)
    assert_normal(draws(model, forward_mode_differentiation=True), 2, 0.5**0.5)
