from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
import xarray as xr

from pp_bounded import evaluation as ev
from pp_bounded._io.inference_data import assemble, with_weights
from pp_bounded.models import MLP, as_model, load, load_predictor, predict, save

pytestmark = pytest.mark.usefixtures("quick_compilation")

KEY, OTHER_KEY = jax.random.key(0), jax.random.key(1)
TWO_SDS = dist.HalfNormal(np.ones(2))
X = np.random.default_rng(0).normal(size=(40, 2)).astype("f4")


def arrays_like(arrays, **lead):
    rng, variables = np.random.default_rng(len(lead)), {}
    for name, value in arrays.items():
        values = rng.normal(size=(*lead.values(), *value.shape)).astype("f4")
        dims = [*lead, *(f"{name}_{axis}" for axis in range(value.ndim))]
        variables[name] = (dims, np.abs(values) if name == "sigma" else values)
    return xr.Dataset(variables, {dim: np.arange(size) for dim, size in lead.items()})


def draws_of(model, **frozen):
    posterior = arrays_like(model.weights, chain=2, draw=3)
    groups = {"posterior": with_weights(posterior, np.arange(2), np.array([0.2, 0.8]))}
    return assemble(groups | ({"frozen": arrays_like(model.frozen, **frozen)} if frozen else {}))


def assert_agrees(prediction, expected):
    predictions = expected["predictions"]
    name = "probs" if "probs" in predictions else "mu"
    mean = predictions[name].weighted(predictions["chain_weight"]).mean(["chain", "draw"])
    np.testing.assert_allclose(prediction.mean, mean, rtol=1e-5, atol=1e-6)
    for part, values in (ev.entropy if name == "probs" else ev.variance)(expected).items():
        np.testing.assert_allclose(getattr(prediction, part), values, rtol=1e-5, atol=1e-6)


def test_a_run_saved_in_format_1_predicts_what_it_did_then():
    path = Path(__file__).with_name("saved") / "format-1.nc"
    predictor = load_predictor(path, MLP([2, 4, 3], key=OTHER_KEY))
    prediction = predictor([[0.0, 0.0], [1.0, 1.0], [-2.0, 0.5], [-1.0, -1.0]])
    assert_agrees(prediction, load(path))
    assert predictor.threshold.false_alarm == 0.5
    assert prediction.flagged.tolist() == predictor.threshold.flags(load(path)).values.tolist()
    assert prediction.flagged.sum() == 1


@pytest.mark.parametrize(
    ("outputs", "options", "frozen"),
    [
        (3, {"layers": "output"}, {}),
        (1, {"likelihood": "bernoulli", "layers": "output"}, {"chain": 2}),
        (
            2,
            {"likelihood": "gaussian", "layers": "output", "sigma": TWO_SDS},
            {"chain": 2, "draw": 3},
        ),
        (1, {"likelihood": "gaussian", "sigma": 0.3}, {}),
    ],
)
def test_the_bare_net_with_other_weights_predicts_as_the_sampled_one(
    tmp_path, outputs, options, frozen
):
    model = as_model(MLP([2, 4, outputs], key=KEY), **options)
    idata = draws_of(model, **frozen)
    expected = predict(model, idata, X, progress_bar=False)
    parts = (ev.variance if model.likelihood == "gaussian" else ev.entropy)(expected)
    scores = parts["epistemic"].values.reshape(len(X), -1).sum(axis=1)
    threshold = ev.ood_threshold(scores[:20] * 1.001, 0.25)
    save(idata, tmp_path / "run.nc", model=model, threshold=threshold, score="epistemic")

    predictor = load_predictor(tmp_path / "run.nc", MLP([2, 4, outputs], key=OTHER_KEY))
    assert_agrees(predictor(X), expected)
    assert predictor.threshold == threshold
    assert predictor(X).flagged.tolist() == threshold.flags(scores).tolist()
    assert predictor(np.full_like(X, np.nan)).flagged.all()
    again = predict(model, load(tmp_path / "run.nc"), X, progress_bar=False)
    xr.testing.assert_identical(again["predictions"], expected["predictions"])


def test_a_function_with_its_own_likelihood_works_under_jit_and_grad(tmp_path):
    model = as_model(lambda w, x: x @ w, np.zeros(2), likelihood=lambda out: dist.Laplace(out, 1.0))
    idata = draws_of(model)
    save(idata, tmp_path / "run.nc", model=model)
    with pytest.raises(ValueError, match="a likelihood of your own"):
        load_predictor(tmp_path / "run.nc", lambda w, x: x @ w, np.zeros(2))
    predictor = load_predictor(tmp_path / "run.nc", model)
    slope = np.array([0.2, 0.8]) @ idata["posterior"]["weights"].values.mean(axis=1)
    np.testing.assert_allclose(jax.jit(predictor)(X).mean, X @ slope, atol=1e-6)
    gradient = jax.jit(jax.grad(lambda x, f: f(x).mean.sum()))(X[:1], predictor)
    np.testing.assert_allclose(gradient[0], slope, atol=1e-6)
    assert jax.vmap(predictor)(X[:, None]).flagged is None


def test_a_member_of_a_credal_set_saved_without_a_model_predicts(tmp_path):
    model = as_model(MLP([2, 4, 3], key=KEY), layers="output")
    idata, path = draws_of(model), tmp_path / "set.nc"
    save(ev.CredalSet({"a": idata.isel(draw=[0]), "b": idata}), path)
    expected = predict(model, idata, X, progress_bar=False)
    assert_agrees(load_predictor(path, model, member="b")(X), expected)
    with pytest.raises(ValueError, match=r"one of \['a', 'b'\] as member"):
        load_predictor(path, model)
    with pytest.raises(ValueError, match="no model="):
        load_predictor(path, MLP([2, 4, 3], key=KEY), member="a")


def test_another_net_or_likelihood_is_refused(tmp_path):
    net, wider, path = MLP([2, 4, 1], key=KEY), MLP([2, 5, 1], key=KEY), tmp_path / "run.nc"
    model = as_model(net, likelihood="gaussian", sigma=0.3)
    with pytest.raises(ValueError, match=r"no draws of the model's 'hidden.0.bias'"):
        save(draws_of(model), path, model=as_model(wider, likelihood="gaussian"))
    save(draws_of(model), path, model=model)
    with pytest.raises(ValueError, match=r"'hidden.0.bias' of shape \(4,\)"):
        load_predictor(path, wider)
    with pytest.raises(ValueError, match=r"saved with .*0\.3.* has .*0\.5"):
        load_predictor(path, as_model(net, likelihood="gaussian", sigma=0.5))
