import pytest
from pyro_targets import (
    BoundedMALA,
    dist,
    normal_mean,
    pair,
    pyro,
    run,
    standard_normal,
    start,
    torch,
)
from targets import INF

NAN = float("nan")
CENTER = {"loc": torch.zeros(2), "scale": 1.0}
init_to_value = pyro.infer.autoguide.init_to_value


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"beta": -1}, "beta must be positive"),
        ({"potential_fn": standard_normal}, "either"),
        ({"init_strategy": "median"}, "init_to_"),
        ({"correction": "none"}, "Give a step_size"),
        ({"correction": "batch", "step_size": 1}, "needs a plate"),
        ({"center": CENTER | {"scael": 1.0}}, r"center names \['scael'\]"),
        ({"center": {"loc": torch.zeros(2)}}, r"center lacks .*\['scale'\]"),
        ({"center": CENTER | {"loc": 0.0}}, r"center\['loc'\] has shape \(\), not \(2,\)"),
        ({"center": CENTER | {"scale": 1j}}, r"center\['scale'\] must hold real"),
        ({"center": torch.zeros(3)}, "center must be a dict"),
        ({"center": CENTER | {"scale": -1.0}}, "center .* support, at 'scale'"),
        ({"center": CENTER | {"loc": [0, NAN]}}, "center is not finite.*at 'loc'"),
        ({"init_strategy": init_to_value(values={"lock": 1})}, r"init_strategy names \['lock'\]"),
        ({"init_strategy": init_to_value(values={"loc": 1})}, r"init_strategy\['loc'\] has shape"),
        ({"init_strategy": init_to_value(values={"scale": -1})}, "start is not finite.*'scale'"),
        ({"curvature": {"loc": 1}}, "Give one entry for each"),
        ({"curvature": torch.tensor([1, 0, 1])}, "positive, finite scales"),
        ({"inverse_mass_matrix": torch.ones(2)}, r"\(3,\) or \(3, 3\)"),
        ({"dense_mass": [("loc", "other")]}, r"dense_mass names \['other'\]"),
    ],
)
@pytest.mark.filterwarnings("ignore::pp_bounded.InexactWarning")
def test_bad_settings_get_the_numpyro_kernels_errors(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        start(BoundedMALA(pair, **settings))


@pytest.mark.parametrize(
    ("first", "message"),
    [
        ({"loc": torch.ones(2), "scale": 0.0}, r"\(initial_params or .* outside the region"),
        ({"loc": torch.zeros(2), "scale": NAN}, "start is not finite.*'scale'"),
        ({"loc": torch.zeros(2)}, r"initial_params lacks .*\['scale'\]"),
    ],
)
def test_a_bad_start_is_refused(first, message):
    with pytest.raises(ValueError, match=message):
        start(BoundedMALA(pair, center=CENTER, radius=1), initial_params=first)


def test_an_init_strategy_starts_an_unbounded_chain():
    strategy = init_to_value(values={"scale": torch.tensor(1.0).exp(), "loc": torch.ones(2)})
    first = start(BoundedMALA(pair, radius=INF, init_strategy=strategy))
    torch.testing.assert_close(first, {"loc": torch.ones(2), "scale": torch.tensor(1.0)})


def test_an_unbatched_start_of_length_two_is_not_split_over_two_chains():
    kernel = BoundedMALA(lambda: pyro.sample("x", dist.Normal(torch.zeros(2), 1.0)))
    with pytest.raises(ValueError, match="leading chain axis"):
        run(kernel, chains=2, initial_params={"x": torch.zeros(2)})


@pytest.mark.parametrize("batch_size", [None, 2])
def test_nan_in_the_last_row_is_an_error_that_names_the_site(batch_size):
    with pytest.raises(ValueError, match=r"NaN or infinite at the start, in 'y'"):
        start(BoundedMALA(normal_mean), torch.tensor([1, 2, 3, 4, NAN]), batch_size)


def x():
    return pyro.sample("x", dist.Normal(0.0, 1.0))


def observe(mean):
    pyro.sample("y", dist.Normal(mean, 1.0), obs=torch.zeros_like(mean))


def random_rows():
    mean = x()
    with pyro.plate("row", 100, subsample=torch.randperm(100)[:5]) as rows:
        observe(mean + rows)


def two_plates():
    with pyro.plate("a", 4, subsample_size=2), pyro.plate("b", 4, subsample_size=2):
        observe(torch.zeros(2, 2))


def in_plate():
    with pyro.plate("row", 4, subsample_size=2):
        x()


def outside_plate():
    with pyro.plate("row", 100, subsample_size=5) as rows:
        pass
    observe(x() + rows)


def looped():
    mean = x()
    for row in pyro.plate("row", 4, subsample_size=2):
        pyro.sample(f"y{row}", dist.Normal(mean, 1.0), obs=torch.zeros(()))


def funnel():
    pyro.sample("z", dist.Normal(torch.zeros(5), pyro.sample("tau", dist.HalfCauchy(1.0))))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: pyro.sample("k", dist.Poisson(2.0)), "'k' is discrete"),
        (lambda: pyro.sample("d", dist.Delta(torch.ones(()))), "'d' is a Delta"),
        (lambda: observe(torch.zeros(())), "no latent"),
        (lambda: x() + x(), "two sites called 'x'"),
        (lambda: x() != 0 and pyro.sample("z", dist.Normal(0.0, 1.0)), "'z' is there in some runs"),
        (lambda: pyro.sample("y", dist.Normal(x(), 1.0), obs=1.0), "'y' is a float"),
        (lambda: pyro.sample("y", dist.Exponential(x().exp()), obs=-torch.ones(())), "in 'y'"),
        (
            lambda: pyro.sample("y", dist.Categorical(logits=x().expand(2)), obs=torch.tensor(2)),
            "in 'y'",
        ),
        (lambda: pyro.factor("f", (x() * 0).sqrt()), r"gradient is NaN.*to 'x'\."),
        (lambda: pyro.sample("x", dist.Normal(torch.zeros((), dtype=torch.half), 1.0)), "float32"),
        (
            lambda: observe(torch.dropout(x().expand(50), 0.5, True) * torch.arange(50)),
            "twice, at 'y'",
        ),
        (random_rows, "not the same twice, at 'y'.*subsample_size"),
        (two_plates, "all subsampled"),
        (in_plate, "'x' lies in the subsampled plate"),
        (outside_plate, "'y' depends on the mini-batch"),
        (looped, "looped over"),
        (funnel, "no finite mode"),
    ],
)
def test_a_model_that_cannot_be_sampled_is_refused_with_the_cause(model, message):
    with pytest.raises((ValueError, TypeError), match=message):
        start(BoundedMALA(model, beta=2))


@pytest.mark.parametrize("layer", [torch.nn.Dropout(0.5), torch.nn.BatchNorm1d(2)], ids=type)
def test_a_layer_must_be_in_evaluation_mode_and_is_refused_before_it_learns(layer):
    kernel = BoundedMALA(lambda: observe(layer(x() + torch.arange(6.0).reshape(3, 2))))
    with pytest.raises(ValueError, match="evaluation mode"):
        start(kernel)
    assert not getattr(layer, "num_batches_tracked", 0)
    layer.eval()
    assert list(start(kernel)) == ["x"]


@pytest.mark.parametrize(
    ("settings", "first", "data", "message"),
    [
        ({}, None, (), "give initial_params"),
        ({"center": torch.zeros(2)}, None, (), "dict of tensors"),
        ({"center": {"x": torch.zeros(2)}}, {"x": torch.zeros(3)}, (), "must match"),
        ({}, {"x": torch.zeros(3)}, (1,), "takes no data"),
        ({"curvature": "fisher"}, {"x": torch.zeros(3)}, (), "simulates"),
        ({"potential_fn": lambda z: z["x"] ** 2}, {"x": torch.zeros(3)}, (), "one number"),
    ],
)
def test_misuse_of_a_potential_is_refused(settings, first, data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        start(
            BoundedMALA(**{"potential_fn": standard_normal} | settings), *data, initial_params=first
        )
