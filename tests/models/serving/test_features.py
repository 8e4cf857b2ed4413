"""Frozen layers below the sampled ones run once for each row."""

import numpy as np
import pytest

from pp_bounded import models
from pp_bounded.models._net.labelled import training_rows
from pp_bounded.models._net.mode import Mode
from pp_bounded.models._serving.features import above_frozen_layers

pytestmark = pytest.mark.usefixtures("quick_compilation")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(100, 3)).astype("f4")
Y = (X[:, 0] > 0).astype(int)
PARAMS = {"low": RNG.normal(size=(3, 16)), "mid": RNG.normal(size=(16, 16)) / 4}
PARAMS["top"] = RNG.normal(size=(16, 2))


def residual(nets, **options):
    def apply(p, x):
        below = nets.xp.tanh(x @ p["low"])
        return (below + nets.xp.tanh(below @ p["mid"])).reshape(len(x), 16) @ p["top"] + x[:, :2]

    return nets.model(apply, PARAMS, batch_size=16, **options)


@pytest.mark.parametrize("layers", ["mid", "top"])
def test_the_upper_layers_alone_give_the_whole_nets_output_for_any_rows(nets, layers):
    model = residual(nets, layers=layers)
    data = training_rows(model, X, Y)
    frozen = model._like_own({name: 0.5 * np.asarray(v) for name, v in model.frozen.items()})
    head, features = above_frozen_layers(model, frozen, data, 16)
    assert head is not model
    mode = Mode(model._like_own({layers: -PARAMS[layers]}), frozen)
    for rows in ([99, 3, 50], RNG.integers(100, size=16), RNG.integers(100, size=37)):
        rows = model._library.array(np.array(rows))
        expected = model._output(*mode, data.inputs.take(rows))
        np.testing.assert_allclose(
            head._output(*mode, features.inputs.take(rows)), expected, atol=1e-5
        )


@pytest.mark.parametrize("place", ["below", "above", "squeeze"])
def test_a_net_that_needs_its_whole_batch_gives_what_it_gives_uncut(nets, place):
    def apply(p, x):
        hidden = nets.xp.tanh(x @ p["low"])
        hidden = hidden - hidden.mean(0) if place == "below" else hidden
        output = hidden @ p["top"] - 3 * (hidden @ p["top"]).mean(0) * (place == "above")
        return output.squeeze() if place == "squeeze" else output

    model = nets.model(apply, {name: PARAMS[name] for name in ("low", "top")}, layers="top")
    data = training_rows(model, X, Y)
    head, features = above_frozen_layers(model, model.frozen, data, 16)
    found = head._output(*model.mode, features.inputs.take(slice(8, 30)))
    expected = model._output(*model.mode, data.inputs.take(slice(8, 30)))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_net_with_nothing_frozen_below_is_left_whole(nets):
    model = residual(nets, layers="low")
    assert above_frozen_layers(model, model.frozen, training_rows(model, X, Y), 16)[0] is model


@pytest.mark.parametrize(
    "options",
    [
        {"cycles": 2, "cycle_epochs": 8},
        {"preset": "steady", "num_warmup": 1, "num_samples": 2, "thinning": 1},
    ],
    ids=["cycles", "steady"],
)
def test_the_draws_are_those_of_the_whole_net(nets, options, monkeypatch):
    def run():
        model = residual(nets, layers="top")
        return nets.sample(model, X, Y, modes=model.mode, predict_at=X[:21], **options)

    found = run()
    monkeypatch.setattr(nets.api.NetModel, "_cut", lambda *_: None)
    expected = run()
    np.testing.assert_allclose(found.posterior["top"], expected.posterior["top"], atol=2e-3)
    np.testing.assert_allclose(found.predictions["probs"], expected.predictions["probs"], atol=2e-3)


def test_a_file_may_leave_out_frozen_layers_that_the_net_has(nets, tmp_path):
    model, path = residual(nets, layers="top"), tmp_path / "head.nc"
    modes = [{"top": PARAMS["top"]}, {"top": -PARAMS["top"]}]
    idata = nets.predict(model, modes, X)
    models.save(idata, path, model=model, keep_frozen=False)
    loaded = models.load(path)
    assert not hasattr(loaded, "frozen")
    expected = idata.predictions["probs"]
    np.testing.assert_allclose(nets.predict(model, loaded, X).predictions["probs"], expected)
    served = models.load_predictor(path, residual(nets))(X).mean
    np.testing.assert_allclose(served, expected.mean(["chain", "draw"]), atol=1e-6)

    other = model.replace(mode=Mode(model.weights, model.frozen | {"low": PARAMS["low"] + 1e-5}))
    for use in (
        lambda: models.load_predictor(path, other),
        lambda: nets.predict(other, loaded, X),
        lambda: models.save(loaded, tmp_path / "again.nc", model=other, keep_frozen=False),
    ):
        with pytest.raises(ValueError, match="saved without their frozen layers"):
            use()
    # Where the model cannot supply an array, the file keeps it.
    models.save(idata, tmp_path / "other.nc", model=other, keep_frozen=False)
    assert list(models.load(tmp_path / "other.nc").frozen) == ["low"]
    np.testing.assert_allclose(models.load_predictor(tmp_path / "other.nc", other)(X).mean, served)
