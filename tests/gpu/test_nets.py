"""The manual's calls on a GPU, with each library's default precision. The truth is the CPU's."""

import copy
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from back_ends import Jax, Torch
from sklearn.datasets import load_digits
from sklearn.utils import shuffle

from pp_bounded import diagnose, models
from pp_bounded import evaluation as ev

pytestmark = pytest.mark.filterwarnings("ignore:Sampling did not help")

X, Y = shuffle(*load_digits(return_X_y=True), random_state=0)
X = (X / 16).astype("f4").reshape(-1, 8, 8, 1)
ROWS, HELD_OUT, NEW = ((X[part], Y[part]) for part in np.s_[:640, 640:1000, 1000:1200])
QUIET, BRIEF = {"progress_bar": False}, {"cycles": 2, "cycle_epochs": 2}

TF32 = 0.02
"""How far a probability may move when each factor of a product keeps ten bits."""


def in_jax():
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX on a GPU")
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.first = nnx.Conv(1, 32, (3, 3), rngs=rngs)
            self.norm = nnx.BatchNorm(32, momentum=0.9, rngs=rngs)
            self.second = nnx.Conv(32, 32, (3, 3), rngs=rngs)
            self.dropout = nnx.Dropout(0.1, rngs=rngs)
            self.head = nnx.Linear(2048, 10, rngs=rngs)

        def __call__(self, x):
            x = nnx.relu(self.second(nnx.relu(self.norm(self.first(x)))))
            return self.head(self.dropout(x.reshape(x.shape[0], -1)))

    return SimpleNamespace(
        nets=Jax(),
        fresh=lambda: Net(nnx.Rngs(0)),
        to_gpu=lambda net: net,
        array=jax.device_put,
        host=np.asarray,
        on_cpu=partial(jax.default_device, jax.devices("cpu")[0]),
    )


def in_torch():
    nets = Torch()
    torch, nn = nets.xp, nets.xp.nn
    if not torch.cuda.is_available():
        pytest.skip("needs torch on a GPU")
    torch.manual_seed(0)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolutions = nn.Sequential(
                *(nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
                *(nn.Conv2d(32, 8, 3, padding=1), nn.ReLU()),
            )
            self.recurrent = nn.GRU(64, 32, batch_first=True)
            self.dropout, self.head = nn.Dropout(0.1), nn.Linear(256, 10)

        def forward(self, x):
            rows = self.convolutions(x.permute(0, 3, 1, 2)).transpose(1, 2).flatten(2)
            return self.head(self.dropout(self.recurrent(rows)[0].flatten(1)))

    return SimpleNamespace(
        nets=nets,
        fresh=Net,
        to_gpu=lambda net: net.to("cuda"),
        array=lambda values: torch.tensor(values, device="cuda"),
        host=lambda tensor: tensor.numpy(force=True),
        on_cpu=partial(torch.device, "cpu"),
    )


@pytest.fixture(scope="module", params=[in_jax, in_torch])
def gpu(request):
    """With a trained ``net`` on the GPU, and its ``model``."""
    gpu = request.param()
    nets, api = gpu.nets, gpu.nets.api
    model = api.as_model(gpu.to_gpu(gpu.fresh()), batch_size=64)
    gpu.net = api.as_nets(model, nets.train(model, *ROWS, epochs=10))[0]
    gpu.model, gpu.api = api.as_model(gpu.net, batch_size=64), api
    return gpu


@pytest.fixture(scope="module")
def idata(gpu):
    return gpu.nets.sample(gpu.model, *ROWS, held_out=HELD_OUT)


def probs(gpu, idata, model=None):
    found = gpu.nets.predict(model or gpu.model, idata, NEW[0]).predictions["probs"]
    return found.mean(["chain", "draw"]).values


def accuracy(*arguments):
    return np.mean(probs(*arguments).argmax(1) == NEW[1])


def test_the_cycles_gain_on_held_out_rows(gpu, idata):
    assert idata.held_out.attrs["nll"] < idata.held_out.attrs["checkpoint_nll"]
    assert idata.posterior.sizes["draw"] > 1
    assert accuracy(gpu, idata) > 0.9
    assert "held-out" in str(diagnose(idata))


@pytest.mark.parametrize(
    "options",
    [
        BRIEF,
        {"modes": 1, "epochs": 10, **BRIEF},
        {"sample_weight": np.linspace(0.5, 1.5, 640), **BRIEF},
        {"preset": "steady", "num_warmup": 10, "num_samples": 20, "thinning": 5},
        {"preset": "paper", "num_warmup": 10, "num_samples": 20, "thinning": 4},
    ],
    ids=["narrow", "afresh", "weighted", "steady", "paper"],
)
def test_each_recipe_takes_data_that_is_on_the_gpu(gpu, options):
    assert accuracy(gpu, gpu.nets.sample(gpu.model, *map(gpu.array, ROWS), **options)) > 0.85


def test_a_head_is_sampled_above_frozen_layers(gpu):
    model = gpu.api.as_model(gpu.net, layers="head", class_weight=np.linspace(0.9, 1.1, 10))
    held_out = tuple(map(gpu.array, HELD_OUT))
    assert accuracy(gpu, gpu.nets.sample(model, *ROWS, held_out=held_out, **BRIEF), model) > 0.9


def test_a_regression_learns_each_targets_noise(gpu):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 2)).astype("f4")
    y = x + rng.normal(size=x.shape) * [0.1, 1]
    net = gpu.nets.net(lambda w, x: x @ w, np.eye(2, dtype="f4"))
    model = gpu.api.as_model(gpu.to_gpu(net[0]), *net[1:], likelihood="gaussian")
    idata = gpu.nets.sample(model, x[:1500], y[:1500], held_out=(x[1500:], y[1500:]), **BRIEF)
    variance = gpu.host(gpu.api.as_predictor(model, idata)(gpu.array(x)).total)
    np.testing.assert_allclose(variance.mean(axis=0) ** 0.5, [0.1, 1], rtol=0.15)


def test_a_saved_predictor_gives_the_same_on_the_cpu(gpu, idata, tmp_path):
    idata = gpu.api.fit_novelty(gpu.model, idata, ROWS[0], held_out=HELD_OUT[0], **QUIET)
    predictions = gpu.nets.predict(gpu.model, idata, HELD_OUT[0])
    rules = {
        "threshold": ev.ood_threshold(predictions),
        "conformal": ev.conformal(predictions, gpu.array(HELD_OUT[1])),
    }
    served = gpu.api.as_predictor(gpu.model, idata, **rules)(gpu.array(NEW[0]))
    models.save(idata, tmp_path / "net.nc", model=gpu.model, keep_data=False, **rules)
    again = models.load_predictor(tmp_path / "net.nc", gpu.to_gpu(gpu.fresh()))(NEW[0])
    with gpu.on_cpu():
        truth = models.load_predictor(tmp_path / "net.nc", gpu.fresh())(NEW[0])
    for found in (served, again):
        np.testing.assert_allclose(gpu.host(found.mean), truth.mean, atol=TF32)
        assert np.mean(gpu.host(found.flagged) == np.asarray(truth.flagged)) > 0.97


def test_a_checkpoint_gives_its_draws_again(gpu, tmp_path):
    first, second = (gpu.nets.sample(gpu.model, *ROWS, checkpoint=tmp_path, **BRIEF) for _ in "ab")
    np.testing.assert_allclose(probs(gpu, first), probs(gpu, second), atol=1e-5)


@pytest.mark.parametrize("how", ["best_draws", "distill", "fine_tune"])
def test_what_is_made_from_the_draws_predicts_as_well(gpu, idata, how):
    quiet = gpu.nets.seed | QUIET
    if how == "best_draws":
        made = gpu.api.best_draws(gpu.model, idata, HELD_OUT, count=1, **QUIET)
    elif how == "distill":
        made = gpu.api.distill(gpu.model, idata, ROWS[0], epochs=1, **quiet)
    else:
        made = gpu.api.fine_tune(gpu.model, idata, *ROWS, num_draws=1, epochs=1, **quiet)
    assert accuracy(gpu, made) > 0.85


def test_a_text_model_with_adapters_is_sampled_from_loaders_and_exported():
    gpu = in_torch()
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    torch, api, rng = gpu.nets.xp, gpu.nets.api, np.random.default_rng(0)

    def collate(rows):
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids[:, 0] % 2}

    texts = [rng.integers(1, 5, length) for length in rng.integers(3, 40, 256)]
    loader, held_out = (
        torch.utils.data.DataLoader(rows, 16, collate_fn=collate, pin_memory=True)
        for rows in (texts[:128], texts[128:])
    )
    config = transformers.BertConfig(
        vocab_size=5, hidden_size=64, num_hidden_layers=2, num_attention_heads=2,
        intermediate_size=64, initializer_range=0.1,
    )  # fmt: skip
    adapters = peft.LoraConfig(task_type="SEQ_CLS", r=2)
    net = peft.get_peft_model(transformers.BertForSequenceClassification(config), adapters)
    on_cpu, model = api.as_model(copy.deepcopy(net)), api.as_model(gpu.to_gpu(net))
    before = torch.cuda.get_rng_state()
    idata = gpu.nets.sample(model, loader, held_out=held_out, **BRIEF)
    idata = api.fit_novelty(model, idata, loader, held_out=held_out, **QUIET)
    assert torch.cuda.get_rng_state().equal(before)
    assert idata.held_out.attrs["nll"] < idata.held_out.attrs["checkpoint_nll"]

    batch = {name: value for name, value in collate(texts[:9]).items() if name != "labels"}
    truth = api.as_predictor(on_cpu, idata)(**batch).mean
    batch = {name: value.to("cuda") for name, value in batch.items()}
    predictor = api.as_predictor(model, idata)
    found = [
        predictor(**batch).mean,
        api.as_predictor(on_cpu, idata).to("cuda")(**batch).mean,
        predictor.export(**batch).module()(**batch)["mean"],
    ]
    for mean in found:
        np.testing.assert_allclose(gpu.host(mean), truth, atol=TF32)
