"""Draws as the user's own nets, and as an exported program, in JAX."""

import jax
import numpy as np
from flax import nnx
from scipy import special

from pp_bounded import evaluation as ev
from pp_bounded.models import Mode, as_model, as_nets, as_predictor, fit_novelty, predict

RNG, QUIET = np.random.default_rng(0), {"progress_bar": False}
X = RNG.normal(size=(128, 4, 4, 1)).astype("f4")


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.conv, self.norm = nnx.Conv(1, 3, (2, 2), rngs=rngs), nnx.BatchNorm(3, rngs=rngs)
        self.head = nnx.Linear(3, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.relu(self.norm(self.conv(x))).mean((1, 2)))


def shaken(arrays):
    return {name: value + RNG.random(value.shape, "f4") for name, value in arrays.items()}


def test_each_draw_is_a_net_of_the_users_class_with_its_own_statistics():
    model = as_model(Net())
    modes = [Mode(*map(shaken, model.mode)) for _ in range(3)]
    nets, probs = as_nets(model, modes), predict(model, modes, X, **QUIET).predictions["probs"]
    assert [type(net) for net in nets] == [Net] * 3
    found = [special.softmax(net(X), -1) for net in nets]
    np.testing.assert_allclose(found, probs[:, 0], atol=1e-5)


def test_an_exported_predictor_gives_every_field_for_any_number_of_rows():
    model = as_model(Net(), layers="head")
    idata = fit_novelty(model, [shaken(model.weights) for _ in range(3)], X, **QUIET)
    idata.posterior.attrs["calibration_temperature"] = 0.3
    held_out = predict(model, idata, X, **QUIET)
    rules = {"threshold": ev.ood_threshold(held_out, 0.3)}
    rules["conformal"] = ev.conformal(held_out, np.arange(128) % 3, 0.5, by_class=True)
    exported = as_predictor(model, idata, **rules).export(X[:1])
    program, new = jax.export.deserialize(exported.serialize()), 1.2 * X[::-1]
    expected = predict(model, idata, new, **QUIET)
    for rows in (1, 20):
        found = program.call(new[:rows])
        assert type(found) is dict
        mean = expected.predictions["probs"].mean(["chain", "draw"])
        np.testing.assert_allclose(found["mean"], mean[:rows], atol=1e-5)
        np.testing.assert_allclose(found["novelty"], ev.novelty(expected)[:rows], atol=0.01)
        assert (found["flagged"] == rules["threshold"].flags(expected).values[:rows]).all()
        assert (found["label_sets"] == rules["conformal"].label_sets(expected).values[:rows]).all()
    assert 0 < found["flagged"].mean() < 1


def test_a_frozen_backbone_is_computed_once_for_all_draws_and_their_novelty():
    params = {"low": RNG.normal(size=(16, 1024)), "mid": RNG.normal(size=(1024, 1024)) / 32}
    params["top"] = RNG.normal(size=(1024, 3)) / 32
    apply = lambda p, x: abs(abs(x @ p["low"]) @ p["mid"]) @ p["top"]  # noqa: E731
    model, x = as_model(apply, params, layers="top"), X.reshape(128, 16)
    idata = fit_novelty(model, [shaken(model.weights) for _ in range(8)], x, **QUIET)

    def program(function, *arguments):
        return jax.jit(function).lower(*arguments).compile().as_text()

    text = program(lambda predictor, x: predictor(x), as_predictor(model, idata), x)
    products = [line for line in text.splitlines() if " dot(" in line and "= f32[128,1024]" in line]
    assert len(products) == 2
    assert not any("while" in line for line in products)
