import numpy as np
import pytest
from numpy.testing import assert_allclose

from pp_bounded import diagnose
from pp_bounded import evaluation as ev
from pp_bounded.models import GaussianPrior
from pp_bounded.models._pipeline.layer_region import Block, Blocks, LayerScale
from pp_bounded.models._pipeline.placing import Placer
from pp_bounded.models._pipeline.recipes import LOGIT_REACH, PRESETS

pytestmark = pytest.mark.usefixtures("quick_compilation")

RNG = np.random.default_rng(0)


def test_the_scale_is_the_kronecker_product_for_either_order_of_a_kernels_axes():
    axes, factor = np.linalg.qr(RNG.normal(size=(3, 3)))[0], RNG.uniform(1, 2, 14)
    blocks = Block("a", 0, 6, 3, False), Block("b", 6, 12, 3, True), Block("c", 12, 14, 1, False)
    scale, matrix = LayerScale(factor, {"a": axes, "b": axes}, Blocks(blocks)), np.eye(14)
    matrix[:6, :6], matrix[6:12, 6:12] = np.kron(axes, np.eye(2)), np.kron(np.eye(2), axes)
    matrix, vector = matrix * factor, RNG.normal(size=14)
    assert_allclose(scale.times(vector), matrix @ vector)
    assert_allclose(scale.transpose_times(vector), matrix.T @ vector)
    assert_allclose(scale.solve(vector), np.linalg.solve(matrix, vector))
    assert_allclose(scale.transpose_solve(vector), np.linalg.solve(matrix.T, vector))
    assert_allclose(scale.sd(np), np.sqrt(np.diag(matrix @ matrix.T)))


def test_by_default_a_big_classifiers_draws_agree_on_the_data_and_not_off_its_subspace(
    nets, tmp_path
):
    # Every input is as active as any other, so a diagonal curvature would see nothing.
    span, off = np.split(np.linalg.qr(RNG.normal(size=(260, 260)))[0], [130])
    x, strange = RNG.normal(size=(4000, 130)) @ span, RNG.normal(size=(200, 130)) @ off
    kernel = span.T @ RNG.normal(size=(130, 40))
    y = (x @ kernel + RNG.gumbel(size=(4000, 40))).argmax(axis=1)
    model = nets.model(lambda p, x: x @ p["weight"].T, {"weight": kernel.T})
    inputs = np.concatenate([x[:200], x[:200] + 0.2 * strange])
    idata = nets.sample(
        model, x, y, modes=model.mode, num_warmup=2, num_samples=10, thinning=1,
        predict_at=inputs, checkpoint=tmp_path,
    )  # fmt: skip
    assert idata.region.attrs["curvature"] == "layers"
    assert diagnose(idata).wall_binds
    assert idata.scale["weight"].max() <= 1
    change = inputs @ (idata.posterior["weight"].values[0].mT - kernel)
    on_data, off_data = np.split(change.var(axis=-1).mean(axis=0) ** 0.5, 2)
    assert on_data.mean() == pytest.approx(LOGIT_REACH, rel=0.15)
    assert off_data.min() > 2 * on_data.max()
    fragility, entropy = ev.fragility(idata).values, ev.entropy(idata)["total"].values
    assert ev.ood_auc(*np.split(fragility, 2)) > ev.ood_auc(*np.split(entropy, 2)) + 0.2


def test_distinct_modes_are_not_merged_for_want_of_curvature(nets):
    model = nets.model(lambda p, x: x @ p["kernel"], {"kernel": np.zeros((4, 2))})
    x, y = np.ones((100, 4)), np.arange(100) % 2
    apart = np.outer([1.0, -1, 0, 0], [1, -1])
    idata = nets.sample(
        model, x, y, modes=[{"kernel": apart}, {"kernel": -apart}], curvature="layers",
        beta=0.01, num_warmup=1, num_samples=1, thinning=1,
    )  # fmt: skip
    assert idata.region.attrs["merged_modes"] == 0


@pytest.mark.parametrize(
    ("sizes", "options", "settings", "expected"),
    [
        ([101, 100], {}, {}, True),
        ([101, 100], {"prior": GaussianPrior(0.1)}, {"beta": 0.1, "correction": "full"}, True),
        ([101, 100], {}, {"curvature": "fisher"}, False),
        ([101, 100], {}, {"region": "ball"}, False),
        ([101, 100], {"likelihood": "gaussian"}, {}, False),
        ([10, 10], {}, {}, False),
        ([10, 10], {}, {"curvature": "layers"}, True),
    ],
)
def test_layers_shape_the_region_of_big_classifiers_only(nets, sizes, options, settings, expected):
    model = nets.model(lambda w, x: x @ w, np.zeros(sizes), batch_size=64, **options)
    data = model._read(np.zeros((1000, sizes[0])), None)
    assert Placer.of(model, data, PRESETS["steady"], settings).by_layers == expected


@pytest.mark.parametrize(
    ("likelihood", "settings", "words"),
    [
        ("gaussian", {}, "categorical and Bernoulli"),
        ("bernoulli", {"region": "ball"}, "sets region and metric"),
        ("bernoulli", {"beta": 0}, "beta must be positive"),
    ],
)
def test_layers_refuse_what_they_cannot_honour(nets, likelihood, settings, words):
    model = nets.model(lambda w, x: x @ w, np.zeros(2), likelihood=likelihood)
    with pytest.raises(ValueError, match=words):
        nets.sample(model, np.ones((4, 2)), np.ones(4), curvature="layers", **settings)
