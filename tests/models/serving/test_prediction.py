import tracemalloc

import numpy as np
import pytest
import xarray as xr
from scipy import special

from pp_bounded import _memory
from pp_bounded._io.inference_data import assemble, groups_of, with_weights
from pp_bounded.models import Mode
from pp_bounded.models._serving.draws import frozen_group

pytestmark = pytest.mark.usefixtures("quick_compilation")

GENERATOR = np.random.default_rng(0)
X, W, B = (GENERATOR.normal(size=s).astype("float32") for s in [(11, 4), (2, 70, 4, 3), (2, 3)])
EXACT = special.softmax(X @ W + B[:, None, None], axis=-1)
IN_FOURS = {"batch_size": 4}


def affine(params, x):
    return x @ params["w"] + params["b"]


@pytest.fixture(scope="module")
def model(nets):
    return nets.model(affine, {"w": W[0, 0], "b": B[0]}, layers="w")


def posterior(w=W, **attrs):
    coords = {"chain": np.arange(len(w)), "draw": np.arange(w.shape[1])}
    return xr.Dataset({"w": (("chain", "draw", "i", "o"), w)}, coords, attrs)


def mixture(**groups):
    return assemble(
        {"posterior": posterior(), "frozen": frozen_group([[{"b": b}] for b in B])} | groups
    )


def probs(nets, *arguments):
    return nets.predict(*arguments, **IN_FOURS)["predictions"]["probs"]


def test_each_draw_predicts_with_its_own_chains_frozen_part(nets, model):
    result = probs(nets, model, mixture(), X)
    assert result.dims == ("chain", "draw", "input", "class")
    np.testing.assert_allclose(result, EXACT, atol=1e-6)


def test_a_selection_of_chains_keeps_its_frozen_parts(nets, model):
    idata = mixture(posterior=posterior().isel(chain=[1]).transpose("draw", ...))
    np.testing.assert_allclose(probs(nets, model, idata, X), EXACT[1:], atol=1e-6)


def test_fine_tuned_draws_may_each_have_a_frozen_part(nets, model):
    b = W[:, :2, 0]
    frozen = xr.Dataset({"b": (("chain", "draw", "o"), b)})
    result = probs(nets, model, mixture(posterior=posterior(W[:, :2]), frozen=frozen), X)
    np.testing.assert_allclose(result, special.softmax(X @ W[:, :2] + b[:, :, None], -1), atol=1e-6)


def test_weights_marks_and_other_groups_are_kept_and_the_input_is_not_changed(nets, model):
    marked = with_weights(posterior(exact=0, fine_tuned=1), np.array([3, 5]), np.array([0.9, 0.1]))
    idata = mixture(posterior=marked)
    groups = groups_of(nets.predict(model, idata, X, **IN_FOURS))
    assert set(groups) == {"posterior", "frozen", "predictions"}
    assert groups["predictions"].attrs == {"exact": 0, "fine_tuned": 1}
    assert groups["predictions"]["probs"]["mode"].values.tolist() == [3, 5]
    assert groups["predictions"]["probs"]["chain_weight"].values.tolist() == [0.9, 0.1]
    assert "predictions" not in groups_of(idata)


def test_a_list_of_modes_is_an_equally_weighted_mixture(nets, model):
    result = probs(nets, model, [Mode({"w": w[0]}, {"b": b}) for w, b in zip(W, B, strict=True)], X)
    np.testing.assert_allclose(result, EXACT[:, :1], atol=1e-6)
    assert result["chain_weight"].values.tolist() == [0.5, 0.5]


def test_inputs_may_be_a_dict(nets):
    model = nets.model(lambda w, x: (x["left"] - x["right"]["inner"]) @ w, W[0, 0])
    x = {"left": 3 * X, "right": {"inner": 2 * X}, "file": ["a.png"] * len(X)}
    expected = special.softmax(X @ W[0, 0], axis=-1)
    np.testing.assert_allclose(nets.own_probs(model, x), expected, atol=1e-5)
    np.testing.assert_allclose(
        nets.api.as_predictor(model, model.mode)(x).mean, expected, atol=1e-5
    )
    mode = nets.train(model, x | {"labels": expected.argmax(-1)}, epochs=100, learning_rate=0.1)
    assert (nets.own_probs(model.replace(mode=mode), x).argmax(-1) == expected.argmax(-1)).all()


def test_a_regression_reports_each_draws_noise(nets):
    model = nets.model(
        affine, {"w": W[0, 0, :, :1], "b": B[0, :1]}, likelihood="gaussian", layers="w"
    )
    draws = posterior(W[:1, :2, :, :1]).assign(sigma=(("chain", "draw"), [[0.5, 3.0]]))
    group = nets.predict(model, assemble({"posterior": draws}), X, **IN_FOURS)["predictions"]
    np.testing.assert_allclose(group["mu"], (X @ W[:1, :2])[..., 0] + B[0, 0], atol=1e-5)
    np.testing.assert_allclose(group["sigma"][0], np.repeat([[0.5], [3.0]], 11, axis=1))


def test_memory_beside_the_result_is_flat_in_draws_and_inputs(nets):
    shapes = set()

    def wide(params, x):
        shapes.add(len(x))
        return x @ params["w"]

    model = nets.model(wide, {"w": np.zeros((2**16, 2))})

    def overhead(num_draws, num_inputs):
        idata = assemble({"posterior": posterior(np.zeros((1, num_draws, 2**16, 2), "float32"))})
        x = np.zeros((num_inputs, 2**16), "float32")
        tracemalloc.start()
        result = probs(nets, model, idata, x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak - result.nbytes

    overhead(2, 32)
    # One further copy of the 20 draws would take 10 MiB, and of the 320 inputs 80 MiB.
    assert max(overhead(20, 32), overhead(2, 320)) < overhead(2, 32) + 2**20
    assert max(shapes) == IN_FOURS["batch_size"]


def test_a_result_that_cannot_fit_is_refused_with_its_size(nets, model, monkeypatch):
    monkeypatch.setattr(_memory, "available_bytes", lambda: 1024)
    with pytest.raises(MemoryError, match=r"140 draws at 11 inputs would take 18\.5kB.*Thin"):
        probs(nets, model, mixture(), X)


def test_a_chain_that_blew_up_is_named(nets, model):
    w = W.copy()
    w[1, 3] = np.nan
    with pytest.raises(FloatingPointError, match="Chain 1 predicts NaN"):
        probs(nets, model, mixture(posterior=posterior(w)), X)


@pytest.mark.parametrize(
    ("draws", "x", "message"),
    [
        (mixture(), X[:0], "empty"),
        (mixture(), X * np.nan, "x holds NaN"),
        ([], X, "empty list"),
        ({"w": W}, X, "must be inference data"),
        (assemble({"prior": posterior()}), X, "no draws in a posterior"),
        (mixture(posterior=posterior().rename(w="v")), X, r"missing \['w'\]"),
        (mixture(posterior=posterior().assign(b=posterior()["w"][:, :, 0])), X, r"unknown \['b'\]"),
        (mixture(posterior=posterior(W[..., :2])), X, r"shape \(4, 2\)"),
        (mixture(frozen=frozen_group([[{"b": B[0]}]])), X, "no entry for some chain"),
    ],
)
def test_draws_and_inputs_that_do_not_fit_are_refused(nets, model, draws, x, message):
    with pytest.raises((ValueError, TypeError), match=message):
        probs(nets, model, draws, x)
