"""Torch modules through the pipeline."""

import copy
import pickle
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from pyro_targets import dist, pyro, torch
from sklearn.datasets import load_digits
from targets import assert_normal
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pp_bounded import evaluation as ev
from pp_bounded import models
from pp_bounded.models import ConflictingPrior, GaussianPrior
from pp_bounded.models.torch import as_model, as_predictor, fine_tune, predict, sample_net, train
from pp_bounded.pyro import BoundedMALA
from pp_bounded.pyro._density import ModelDensity

QUIET = {"progress_bar": False}
SHORT = {"seed": 0, "cycles": 1, "cycle_epochs": 0.2, **QUIET}
DIGITS = load_digits()
X, Y = torch.tensor(DIGITS.images[:, None] / 16).float(), torch.tensor(DIGITS.target)
TRAINING, TEST = (X[:1200], Y[:1200]), (X[1200:1400], Y[1200:1400])


def cnn():
    return nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2),
        nn.Flatten(), nn.Dropout(0.2), nn.Linear(72, 16), nn.ReLU(), nn.Linear(16, 10),
    )  # fmt: skip


@pytest.fixture(scope="module")
def net():
    """Trained, and left in training mode."""
    torch.manual_seed(0)
    net = cnn()
    mode = train(as_model(net), *TRAINING, seed=0, epochs=10, learning_rate=0.02, **QUIET)
    net.load_state_dict(mode.weights | mode.frozen, strict=False)
    return net


@pytest.fixture(scope="module")
def sampled(net):
    before, generator = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    model, loader = as_model(net), DataLoader(TensorDataset(*TRAINING), 64, shuffle=True)
    short = {"cycles": 3, "cycle_epochs": 10}
    idata = sample_net(model, loader, seed=0, predict_at=TEST[0], held_out=TEST, **short, **QUIET)
    assert torch.equal(generator, torch.get_rng_state())
    return SimpleNamespace(model=model, idata=idata, before=before)


def by_hand(net, idata, x):
    """Each draw's probabilities, from its weights loaded into a copy of the net."""
    posterior, found = idata.posterior, []
    for chain, draw in np.ndindex(posterior.sizes["chain"], posterior.sizes["draw"]):
        at = {"chain": chain, "draw": draw}
        values = {**posterior.isel(at), **idata.frozen.isel(at, missing_dims="ignore")}
        net = copy.deepcopy(net).eval()
        net.load_state_dict({n: torch.tensor(v.values) for n, v in values.items()}, strict=False)
        found.append((net(x) / posterior.attrs.get("calibration_temperature", 1)).softmax(-1))
    return torch.stack(found)


def test_a_trained_cnn_gives_a_mixture_that_moves_predicts_well_and_leaves_it_alone(net, sampled):
    idata = sampled.idata
    assert idata.held_out.attrs["sampling_helped"]
    assert (
        idata.predictions["probs"].mean(("chain", "draw")).argmax("class") == TEST[1].numpy()
    ).mean() > 0.9
    assert ev.entropy(idata)["epistemic"].mean() > 1e-3
    assert set(idata.frozen) == {"1.running_mean", "1.running_var"}
    probs = by_hand(net, idata, TEST[0]).detach()
    np.testing.assert_allclose(idata.predictions["probs"][0], probs, atol=1e-5)
    np.testing.assert_allclose(
        idata.held_out["y"][0], probs[:, range(200), TEST[1]].log(), atol=1e-4
    )
    assert net.training
    assert all(p.requires_grad and p.grad is None for p in net.parameters())
    torch.testing.assert_close(net.state_dict(), sampled.before, rtol=0, atol=0)


def test_the_predictor_is_a_module_that_agrees_with_evaluation_and_outlasts_a_file(
    net, sampled, tmp_path
):
    model, idata = sampled.model, sampled.idata
    expected = ev.entropy(idata)
    threshold = ev.ood_threshold(expected["total"], 0.1)
    models.save(idata, tmp_path / "net.nc", model=model, threshold=threshold)
    predictor = as_predictor(model, idata, threshold=threshold)
    others = (
        pickle.loads(pickle.dumps(predictor)).train(),
        models.load_predictor(tmp_path / "net.nc", cnn()),
    )
    for module in (predictor, *others):
        assert isinstance(module, nn.Module)
        assert module.threshold == threshold
        prediction = module(TEST[0])
        for name in ("total", "aleatoric", "epistemic"):
            np.testing.assert_allclose(getattr(prediction, name), expected[name], atol=1e-4)
        assert 18 <= prediction.flagged.sum() <= 20
    assert predictor.double()(TEST[0]).mean.dtype == torch.float64
    with pytest.raises(ValueError, match="does not fit this model"):
        models.load_predictor(tmp_path / "net.nc", nn.Linear(2, 2))


def test_fine_tuning_trains_chosen_draws_and_marks_them(sampled):
    model, idata = sampled.model, sampled.idata
    free = model.replace(prior=GaussianPrior(1e3))
    # Other labels, since the draws have nothing left to learn from their own.
    labels = (TRAINING[1] + 1) % 10
    tuned = fine_tune(free, idata, TRAINING[0], labels, seed=0, num_draws=2, epochs=8, **QUIET)
    assert tuned.posterior.attrs["fine_tuned"] == 1
    assert "predictions" not in tuned

    def loss(draws):
        probs = predict(model, draws, TRAINING[0], **QUIET).predictions["probs"].sel(draw=[1, 3])
        return -np.log(probs.values[0][:, range(1200), labels]).mean(axis=1)

    assert (loss(tuned) < 0.7 * loss(idata)).all()


def test_frozen_layers_run_once_for_all_the_chains_of_a_checkpoint(net):
    counted, rows = copy.deepcopy(net), []
    counted[0].forward = lambda x: rows.append(len(x)) or nn.Conv2d.forward(counted[0], x)
    model = as_model(counted, layers="6")
    idata = sample_net(model, *TRAINING, chains_per_mode=2, **SHORT)
    x, predictor = TEST[0][:7].clone().requires_grad_(), as_predictor(model, idata)
    rows.clear()
    mean = predictor(x).mean
    probs = predict(model, idata, x, batch_size=4, **QUIET).predictions["probs"]
    # Pairs of rows are the trials that find the shapes, and that skipping layers is safe.
    assert [count for count in rows if count > 2] == [7, 4, 3]
    expected = by_hand(net, idata, x)
    np.testing.assert_allclose(probs.values.reshape(4, 7, 10), expected.detach(), atol=1e-6)
    gradients = [torch.autograd.grad(p[:, 0].sum(), x) for p in (mean, expected.mean(0))]
    torch.testing.assert_close(*gradients)
    with torch.inference_mode():
        torch.testing.assert_close(predictor(TEST[0][:7].clone()).mean, mean.detach())


class Residual(nn.Module):
    """Changes a frozen layer's output in place, with a sampled layer's."""

    def __init__(self):
        super().__init__()
        self.stem, self.head, self.last = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x):
        hidden = self.stem(x.mul_(2))
        hidden += self.head(x)
        return {"logits": self.last(hidden)}


class Gain(nn.Module):
    def forward(self, x):
        return self.gain * x


class Whispering(Residual):
    """Hands a frozen layer a sampled layer's output through an attribute."""

    def __init__(self):
        super().__init__()
        self.stem = Gain()

    def forward(self, x):
        self.stem.gain = self.head(x)
        return SimpleNamespace(logits=self.stem(x))


@pytest.mark.parametrize("kind", [Residual, Whispering])
def test_skipping_frozen_layers_never_changes_a_prediction(kind):
    model, x = as_model(kind(), layers="head"), torch.randn(5, 2)
    modes = [
        model.mode._replace(weights={n: k * w for n, w in model.weights.items()})
        for k in (1, 3, -2)
    ]
    alone = [predict(model, mode, x, **QUIET).predictions["probs"].values[0] for mode in modes]
    assert np.ptp(alone, axis=0).max() > 0.1
    np.testing.assert_allclose(
        predict(model, modes, x, **QUIET).predictions["probs"], alone, atol=1e-6
    )


@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize(
    ("options", "y"),
    [
        (
            {"likelihood": "gaussian", "prior": GaussianPrior(2.0, fan_in=True)},
            torch.arange(20.0).reshape(10, 2),
        ),
        ({"class_weight": [1, 3]}, torch.tensor([0, 1, 1, -100, 0] * 2)),
        ({"prior": ConflictingPrior(GaussianPrior(), shift=1.0)}, torch.arange(10) % 2),
        ({"likelihood": lambda out: dist.Poisson(out.exp()), "layers": "bias"}, torch.ones(10, 2)),
    ],
)
def test_the_fast_density_is_that_of_the_pyro_model(options, y, batch_size):
    model = as_model(nn.Linear(3, 2).double(), batch_size=batch_size, **options)
    x = torch.randn(10, 3)
    fast = model._density(2.0, x, y)
    plain, position = ModelDensity(*fast.call, 2.0), fast.layout.zeros().normal_()
    torch.testing.assert_close(fast.energy(position), plain.energy(position))
    torch.testing.assert_close(*(d.estimate(position, d.batch(0)) for d in (fast, plain)))
    values = fast.constrain(position)
    conditioned = pyro.poutine.condition(model.replace(batch_size=None), values)
    jacobian = values["sigma"].log() if "sigma" in values else 0
    log_density = pyro.poutine.trace(conditioned).get_trace(x, y).log_prob_sum() + jacobian
    torch.testing.assert_close(fast.terms(position).sum(), -log_density / 2)


def test_a_linear_net_has_the_conjugate_posterior():
    x = torch.randn(30, 2)
    y = x @ torch.tensor([[1.0], [-1.0]]) + torch.randn(30, 1)
    net, prior = nn.Linear(2, 1, bias=False), GaussianPrior(0.3)
    model = as_model(net, likelihood="gaussian", sigma=1.0, prior=prior)
    covariance = (x.T @ x + torch.eye(2) / 0.09).inverse()
    mean = (covariance @ x.T @ y).T
    mode = train(model, x, y, seed=0, epochs=150, learning_rate=0.05, **QUIET)
    torch.testing.assert_close(mode.weights["weight"], mean, atol=0.01, rtol=0)
    kernel = BoundedMALA(model, center=mode.weights)
    (mcmc := pyro.infer.MCMC(kernel, 500, 60, disable_progbar=True)).run(x, y)
    draws = mcmc.get_samples(group_by_chain=True)["weight"]
    assert_normal(draws, mean.numpy(), covariance.diag().sqrt().numpy())


def test_several_checkpoints_keep_their_own_frozen_layers(net, tmp_path):
    model, other = as_model(net, layers="8"), cnn()
    options = {"modes": [net, other.state_dict()], **SHORT}
    idata = sample_net(model, *TRAINING, mode_weights="stacking", held_out=TEST, **options)
    assert idata.posterior["chain_weight"][0] > 0.9
    np.testing.assert_array_equal(idata.frozen["0.weight"][1], other[0].weight.detach())
    count = idata.posterior.sizes["draw"]
    shares = torch.tensor(idata.posterior["chain_weight"].values.repeat(count) / count).float()
    expected = torch.einsum("d,dic->ic", shares, by_hand(net, idata, TEST[0]))
    torch.testing.assert_close(as_predictor(model, idata)(TEST[0]).mean, expected)
    plain = sample_net(model, *TRAINING, **options)
    for _ in range(2):
        stored = sample_net(model, *TRAINING, checkpoint=tmp_path, **options)
        np.testing.assert_array_equal(stored.posterior["8.weight"], plain.posterior["8.weight"])
    with pytest.raises(ValueError, match="differs in data"):
        sample_net(model, *TEST, checkpoint=tmp_path, **options)


def test_the_paper_preset_trains_samples_and_fine_tunes():
    x, model = torch.randn(80, 2), as_model(nn.Linear(2, 1), likelihood="bernoulli")
    options = {"modes": 2, "epochs": 2, "fine_tune_epochs": 1, "keep_weights": False}
    options |= {"seed": 0, "num_warmup": 1, "num_samples": 4, "thinning": 2, **QUIET}
    with pytest.warns(UserWarning, match="biased"):
        idata = sample_net(model, x, x[:, 0] > 0, preset="paper", predict_at=x, **options)
    assert "posterior" not in idata
    assert idata.predictions["probs"].shape == (2, 2, 80, 2)
    assert idata.predictions.attrs == {"exact": 0, "fine_tuned": 1}
    # Four steps of ε·η in three dimensions.
    assert 1e-7 < idata.region["path"].min() <= idata.region["path"].max() < 1e-5


def test_sites_follow_requires_grad_tied_weights_and_torchs_order_of_axes():
    net = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5, bias=False))
    net[2].weight = net[0].weight
    net[1].bias.requires_grad_(False)
    model = as_model(net, prior=GaussianPrior(fan_in=True))
    assert {n: sd for n, (_, sd) in model._moments.items()} == {"0.weight": 1, "1.weight": 0.5}
    assert list(model.replace(layers="2").weights) == ["0.weight"]
    blank = model.mode._replace(weights=model.weights | {"0.weight": torch.zeros(5, 4)})
    np.testing.assert_allclose(as_predictor(model, blank)(torch.arange(3)).mean, 0.2)
    assert pyro.infer.Predictive(model, num_samples=2)(torch.arange(3))["y"].shape == (2, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: as_model({}), "must be a torch.nn.Module"),
        (lambda model: as_model(nn.LazyLinear(2)), "Run it once"),
        (lambda model: model.replace(layers="head"), "unknown layer 'head'"),
        (lambda model: sample_net(cnn(), *TEST, seed=0), "must come from"),
        (lambda model: sample_net(model, *TEST, seed=0.5), "seed must be a whole number"),
        (lambda model: sample_net(model, TEST[0], seed=0), "has no targets"),
        (lambda model: sample_net(model, TEST[0], TEST[1] + 1, seed=0), "label 10 in row"),
        (lambda model: sample_net(model, TEST[0], TEST[1][1:], seed=0), "200 rows but y has 199"),
        (lambda model: sample_net(model, *TEST, seed=0, modes=[nn.Linear(2, 2)]), "does not fit"),
        (
            lambda model: sample_net(model, *TEST, seed=0, modes=1, cycles=10**12),
            "memory is free",
        ),
        (lambda model: train(model, *TEST, seed=0, optimizer="sgd"), "from parameters to"),
        (
            lambda model: train(model, *TEST, seed=0, optimizer=partial(torch.optim.SGD, lr=1e6)),
            "diverged",
        ),
        (lambda model: predict(model, model.mode, TEST[0] / 0), "x holds NaN or infinity"),
    ],
)
def test_bad_requests_are_refused_with_the_cause(call, message):
    with pytest.raises((TypeError, ValueError, MemoryError, FloatingPointError), match=message):
        call(as_model(cnn()))
