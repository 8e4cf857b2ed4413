"""With the same noise, the Pyro kernel makes the NumPyro kernel's moves, warm-up included."""

import dataclasses
import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from pyro_targets import BoundedMALA, dist, pyro, torch

import pp_bounded
from pp_bounded._jax.backend import JAX
from pp_bounded._jax.noise import Noise
from pp_bounded._sampler.state import FIELDS
from pp_bounded.pyro._density import Rows

pytestmark = [
    pytest.mark.usefixtures("quick_compilation"),
    pytest.mark.filterwarnings("ignore::pp_bounded.InexactWarning"),
]

RNG = np.random.default_rng(0)
X = RNG.normal(size=(22, 2)) @ [[1, 0.8], [0, 0.6]]
Y = X @ [1, -2] + RNG.normal(size=22)
CENTER = {"w": np.array([1.0, -2.0]), "noise": np.array(1.0)}
GIVEN = {"center": CENTER, "curvature": {"w": np.array([0.2, 0.4]), "noise": 0.15}, "beta": 0.8}


def regression(host, dist, array, batch_size):
    x, y = array(X), array(Y)
    w = host.sample("w", dist.Normal(array(np.zeros(2)), 3.0).to_event(1))
    noise = host.sample("noise", dist.HalfNormal(array(np.array(2.0))))
    with host.plate("row", len(X), subsample_size=batch_size) as rows:
        host.sample("y", dist.Normal(x[rows] @ w, noise), obs=y[rows])


class Borrowed:
    """The NumPyro kernel's noise for one transition, in torch's types."""

    def __init__(self, noise, batch_size):
        self._noise, self._batch_size = noise, batch_size
        self.uniform, self.jitter = np.float64(self._noise.uniform), np.float64(self._noise.jitter)

    def repeat(self, number):
        return Borrowed(self._noise.repeat(jnp.int32(number)), self._batch_size)

    def normal(self, step):
        return torch.tensor(np.array(self._noise.normal(jnp.int32(step))))

    def at_wall(self, contact):
        return np.float64(self._noise.at_wall(jnp.int32(contact)))

    def batch_key(self, step):
        indices = jax.random.randint(self._noise.batch_key(step), (self._batch_size,), 0, len(X))
        return Rows(torch.tensor(np.array(indices)))


CASES = {
    "defaults at a binding wall": ({"beta": 1.0}, None, 60),
    "ellipsoid in closed form": (
        GIVEN | {"region": "ellipsoid", "num_steps": 3, "adapt_mass_matrix": False}, None, 10,
    ),
    "reject, tempered": (GIVEN | {"boundary": "reject", "temperature": 2.0}, None, 10),
    "the paper's": (GIVEN | {"boundary": "project", "correction": "batch", "step_size": 0.7}, 5, 0),
    "full correction": (GIVEN | {"num_steps": 2}, 5, 10),
    "no correction": (GIVEN | {"correction": "none", "step_size": 0.5, "num_steps": 2}, 5, 0),
}  # fmt: skip


@pytest.mark.parametrize(("settings", "batch_size", "warmup"), CASES.values(), ids=CASES)
def test_both_kernels_make_the_same_moves(settings, batch_size, warmup, monkeypatch):
    first = None if "center" in settings else {"w": np.array([0.5, 0.5]), "noise": np.array(0.3)}
    # The one thing in which the hosts are meant to differ.
    monkeypatch.setattr("pp_bounded._sampler.backend.Backend.draw_cost", JAX.draw_cost)
    ours = BoundedMALA(partial(regression, pyro, dist, torch.tensor, batch_size), **settings)
    ours.initial_params = first
    ours.setup(warmup)
    params, contacts, moves = ours.initial_params, 0, 0
    monkeypatch.setattr(ours._density, "batch", lambda rows: rows)
    with jax.enable_x64():
        model = partial(regression, numpyro, numpyro.distributions, jnp.asarray, batch_size)
        theirs = pp_bounded.BoundedMALA(model, **settings)
        state, sample = theirs.init(jax.random.key(0), warmup, first), jax.jit(theirs.sample)
        if settings.get("correction") == "none":
            # Its first kick uses the batch on which the chain was started.
            gradient = torch.tensor(np.array(state.point.gradient))
            point = ours._state.point._replace(gradient=gradient)
            ours._state = dataclasses.replace(ours._state, point=point)
        for _ in range(warmup + 15):
            noise = Borrowed(Noise.draw(state.rng_key, 3, np.dtype("float64"))[1], batch_size)
            monkeypatch.setattr("pp_bounded.pyro._chain.Noise", lambda like, noise=noise: noise)
            before, params, state = params, ours.sample(params), sample(state)
            for name, value in params.items():
                np.testing.assert_allclose(value, state.z[name], rtol=0, atol=1e-7)
            moved = not torch.equal(before["w"], params["w"])
            # A rejection leaves the energy of a batch that differs between the hosts.
            for name in FIELDS if moved or "correction" not in settings else FIELDS[1:]:
                found, expected = getattr(ours._state, name), getattr(state, name)
                assert float(found) == pytest.approx(float(expected), abs=1e-6), name
            contacts, moves = contacts + int(state.num_reflections), moves + moved
    assert contacts
    assert moves > 3


def test_both_kernels_have_the_same_arguments_and_defaults():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]
        for kind in (BoundedMALA, pp_bounded.BoundedMALA)
    )
    assert ours == [one for one in theirs if one[0] != "forward_mode_differentiation"]
