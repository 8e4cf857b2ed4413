from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
import xarray as xr
from saved_runs import TWO_LAYERS, two_layers
from saved_runs import X as SAVED_X

from pp_bounded import evaluation as ev
from pp_bounded._io.inference_data import assemble, with_weights
from pp_bounded.models import MLP, as_model, load, load_predictor, save

pytestmark = pytest.mark.usefixtures("quick_compilation")

X = np.random.default_rng(0).normal(size=(40, 2)).astype("f4")


def mlp(nets, outputs, *, seed=0, width=4, activation="tanh"):
    """Its hidden units are shuffled by a buffer of integers, and switched by one of booleans."""
    rng = np.random.default_rng(seed)
    params = {"hidden": rng.normal(size=(2, width)), "output": rng.normal(size=(width, outputs))}
    params |= {"order": rng.permutation(width), "on": np.arange(width) != seed}

    def apply(p, x):
        hidden = getattr(nets.xp, activation)(x @ p["hidden"])
        return (hidden[:, p["order"]] * p["on"]) @ p["output"]

    return nets.net(apply, params)


def arrays_like(arrays, **lead):
    rng, variables = np.random.default_rng(len(lead)), {}
    for name, value in arrays.items():
        values = rng.normal(size=(*lead.values(), *value.shape)).astype("f4")
        if np.asarray(value).dtype.kind in "ib":
            values = rng.permuted(np.broadcast_to(value, values.shape), axis=-1)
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


@pytest.mark.parametrize("number", [1, 2])
def test_a_run_saved_in_each_format_predicts_what_it_did_then(number):
    path = Path(__file__).parents[1] / "pipeline" / "saved" / f"format-{number}.nc"
    predictor = load_predictor(path, MLP([2, 4, 3], key=jax.random.key(1)))
    prediction = predictor([[0.0, 0.0], [1.0, 1.0], [-2.0, 0.5], [-1.0, -1.0]])
    assert_agrees(prediction, load(path))
    assert predictor.threshold.false_alarm == 0.5
    assert prediction.flagged.tolist() == predictor.threshold.flags(load(path)).values.tolist()
    assert prediction.flagged.sum() == 1


def test_novelty_that_format_2_fitted_on_the_layers_curvature_scores_as_it_did():
    path = Path(__file__).parents[1] / "pipeline" / "saved" / "format-2-novelty.nc"
    predictor, then = load_predictor(path, two_layers, TWO_LAYERS), load(path)
    prediction = predictor(2 * SAVED_X[:8])
    assert_agrees(prediction, then)
    np.testing.assert_allclose(prediction.novelty, ev.novelty(then), rtol=1e-4)
    assert prediction.flagged.tolist() == predictor.threshold.flags(then).values.tolist()
    assert prediction.label_sets.any(axis=1).all()


@pytest.mark.parametrize(
    ("outputs", "options", "frozen"),
    [
        (3, {"layers": "output"}, {}),
        (3, {"likelihood": "bernoulli", "layers": "output"}, {"chain": 2}),
        (2, {"likelihood": "gaussian", "layers": "output"}, {"chain": 2, "draw": 3}),
        (1, {"likelihood": "gaussian", "sigma": 0.3}, {}),
    ],
)
def test_the_bare_net_with_other_weights_and_buffers_predicts_and_flags_as_the_sampled_one(
    nets, tmp_path, outputs, options, frozen
):
    if outputs == 2:
        options = options | {"sigma": nets.dist.HalfNormal(nets.xp.ones(2))}
    model = nets.api.as_model(*mlp(nets, outputs), **options)
    idata = draws_of(model, **frozen)
    expected = nets.predict(model, idata, X)
    scores = (ev.variance if model.likelihood == "gaussian" else ev.entropy)(expected)["epistemic"]
    threshold = ev.ood_threshold(scores * 1.001, 0.25)
    save(idata, tmp_path / "run.nc", model=model, threshold=threshold)

    loaded = load_predictor(tmp_path / "run.nc", *mlp(nets, outputs, seed=1))
    for predictor in (loaded, nets.api.as_predictor(model, idata, threshold=threshold)):
        assert_agrees(predictor(X), expected)
        assert predictor.threshold == threshold
        assert predictor(X).flagged.tolist() == threshold.flags(expected).values.tolist()
        assert predictor(X).flagged.sum() == 9
    assert loaded(np.full_like(X, np.nan)).flagged.all()
    again = nets.predict(model, load(tmp_path / "run.nc"), X)
    xr.testing.assert_identical(again["predictions"], expected["predictions"])


def test_a_threshold_is_never_applied_to_another_score(nets, tmp_path):
    model = nets.api.as_model(*mlp(nets, 3), likelihood="bernoulli")
    idata, path = nets.predict(model, draws_of(model), X), tmp_path / "run.nc"
    scores = ev.entropy(idata)["epistemic"]
    summed = ev.ood_threshold(scores.sum("output").values)
    for options, message in [
        ({"threshold": ev.ood_threshold(scores), "score": "total"}, "epistemic score, not the"),
        ({"threshold": ev.ood_threshold(scores.mean("output"))}, "1 score.* each has 3"),
        ({"threshold": summed}, "does not know its score"),
    ]:
        with pytest.raises(ValueError, match=message):
            save(idata, path, model=model, **options)
        with pytest.raises(ValueError, match=message):
            nets.api.as_predictor(model, idata, **options)(X)
    predictor = nets.api.as_predictor(model, idata, threshold=summed, score="epistemic")
    assert 1 <= predictor(X).flagged.sum() <= 2


def test_a_function_with_its_own_likelihood_works_under_jit_and_grad(tmp_path):
    model = as_model(lambda w, x: x @ w, np.zeros(2), likelihood=lambda out: dist.Laplace(out, 1.0))
    idata = draws_of(model)
    with pytest.warns(UserWarning, match="has seen no inputs"):
        save(idata, tmp_path / "run.nc", model=model)
    with pytest.raises(ValueError, match="a likelihood of your own"):
        load_predictor(tmp_path / "run.nc", lambda w, x: x @ w, np.zeros(2))
    predictor = load_predictor(tmp_path / "run.nc", model)
    slope = np.array([0.2, 0.8]) @ idata["posterior"]["weights"].values.mean(axis=1)
    np.testing.assert_allclose(jax.jit(predictor)(X).mean, X @ slope, atol=1e-6)
    gradient = jax.jit(jax.grad(lambda x, f: f(x).mean.sum()))(X[:1], predictor)
    np.testing.assert_allclose(gradient[0], slope, atol=1e-6)
    assert jax.vmap(predictor)(X[:, None]).flagged is None


def test_a_member_of_a_credal_set_saved_without_a_model_predicts(nets, tmp_path):
    model = nets.api.as_model(*mlp(nets, 3), layers="output")
    idata, path = draws_of(model), tmp_path / "set.nc"
    save(ev.CredalSet({"a": idata.isel(draw=[0]), "b": idata}), path)
    assert_agrees(load_predictor(path, model, member="b")(X), nets.predict(model, idata, X))
    with pytest.raises(ValueError, match=r"one of \['a', 'b'\] as member"):
        load_predictor(path, model)
    with pytest.raises(ValueError, match="no model="):
        load_predictor(path, *mlp(nets, 3), member="a")


def test_another_net_activation_or_likelihood_is_refused(nets, tmp_path):
    net, wider, path = mlp(nets, 1), mlp(nets, 1, width=5), tmp_path / "run.nc"
    model = nets.api.as_model(*net, likelihood="gaussian", sigma=0.3)
    idata = nets.predict(model, draws_of(model), X)
    with pytest.raises(ValueError, match="The posterior does not fit this model"):
        save(idata, path, model=nets.api.as_model(*wider, likelihood="gaussian"))
    save(idata, path, model=model)
    assert not [row for row in X if row.tobytes() in path.read_bytes()]
    with pytest.raises(ValueError, match=r"'hidden' of shape \(2, 4\)"):
        load_predictor(path, *wider)
    with pytest.raises(ValueError, match="computes something else"):
        load_predictor(path, *mlp(nets, 1, activation="arctan"))
    with pytest.raises(ValueError, match=r"saved with .*0\.3.* has .*0\.5"):
        load_predictor(path, nets.api.as_model(*net, likelihood="gaussian", sigma=0.5))
