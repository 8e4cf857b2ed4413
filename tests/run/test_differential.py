"""Generated models, with their data passed in every way, against the hosts' own densities."""

import dataclasses
import inspect
from functools import partial

import jax
import numpy as np
import pytest
from hosts import host_named

from pp_bounded._io.simulated import simulator_of

FEATURES = ("plate", "mask", "scale", "reparam", "bounded", "empty", "discrete", "scan", "simplex")
WAYS = ("argument", "keyword", "closure", "partial", "attribute", "global")
TYPES = ("f8", "f4", "i8", "i4")
TIMES = None


def model_with(h, features):
    def model(times):
        # In NumPy's own precision, as a model may do it under the hosts.
        x = h.array((times - times.mean()) / times.std())
        y = h.array(np.sin(np.arange(len(times))))
        sd = h.ppl.sample("sd", h.dist.HalfNormal(2.0))
        config = {"slope": h.reparam.LocScaleReparam(0.0)} if "reparam" in features else {}
        with h.handlers.reparam(config=config):
            mean = h.ppl.sample("slope", h.dist.Normal(1.0, sd)) * x
        if "bounded" in features:
            mean = mean + h.ppl.sample("shift", h.dist.Uniform(-sd, 2 * sd))
        if "simplex" in features:
            mean = mean * h.ppl.sample("shares", h.dist.Dirichlet(h.array(np.ones(3))))[..., 0]
        if "empty" in features:
            none = h.dist.Normal(0.0, 1.0).expand([0]).to_event(1)
            mean = mean + h.ppl.sample("none", none).sum()
        if "scan" in features and h.name == "numpyro":
            from numpyro.contrib.control_flow import scan

            def step(last, _):
                return (h.ppl.sample("walk", h.dist.Normal(last, 1.0)),) * 2

            mean = mean + scan(step, 0.0, None, length=len(times))[1]
        h.ppl.deterministic("first", 2 * mean[0])
        mask = h.array(np.arange(len(times)) % 3 > 0) if "mask" in features else True
        with h.mask(mask), h.handlers.scale(scale=3.0 if "scale" in features else 1.0):
            if not {"plate", "discrete"} & features:
                h.ppl.sample("y", h.dist.Normal(mean, sd), obs=y)
                return
            with h.ppl.plate("row", len(times)):
                if "discrete" in features:
                    z = h.ppl.sample("z", h.dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
                    mean = mean + z
                h.ppl.sample("y", h.dist.Normal(mean, sd), obs=y)

    return model


@dataclasses.dataclass
class Holder:
    model: object
    times: np.ndarray

    def __call__(self):
        self.model(self.times)


def passed(model, times, way, monkeypatch):
    monkeypatch.setitem(globals(), "TIMES", times)
    return {
        "argument": (model, (times,), {}),
        "keyword": (model, (), {"times": times}),
        "closure": (lambda: model(times), (), {}),
        "partial": (partial(model, times), (), {}),
        "attribute": (Holder(model, times), (), {}),
        "global": (lambda: model(TIMES), (), {}),
    }[way]


def by_numpyro(model, args, kwargs, free):
    from numpyro.infer.util import initialize_model

    info = initialize_model(jax.random.key(0), model, model_args=args, model_kwargs=kwargs)
    potential, gradient = jax.jit(jax.value_and_grad(info.potential_fn))(free)
    return potential, gradient, jax.jit(info.postprocess_fn)(free)


def by_pyro(model, args, kwargs, free):
    """Pyro's own potential keeps the bounds of its first run, so they are followed here."""
    import pyro
    import torch
    from pyro.infer.mcmc.util import TraceEinsumEvaluator

    free = {name: torch.tensor(value, requires_grad=True) for name, value in free.items()}
    jacobians = []

    class Constrained(pyro.poutine.messenger.Messenger):
        def _pyro_sample(self, site):
            if (name := site["name"]) in free:
                transform = torch.distributions.biject_to(site["fn"].support)
                site["value"] = transform(free[name])
                jacobians.append(transform.log_abs_det_jacobian(free[name], site["value"]).sum())

    with pyro.validation_enabled(False):
        run = pyro.poutine.trace(Constrained()(pyro.poutine.enum(model, -2)))
        trace = pyro.poutine.util.prune_subsample_sites(run.get_trace(*args, **kwargs))
        potential = -TraceEinsumEvaluator(trace, "z" in trace, 1).log_prob(trace) - sum(jacobians)
    slopes = torch.autograd.grad(potential, list(free.values()), materialize_grads=True)
    values = {n: s["value"].detach() for n, s in trace.nodes.items() if s["type"] == "sample"}
    return potential.detach(), dict(zip(free, slopes, strict=True)), values


def pointwise(h, model, args, kwargs, values):
    """Of y, with its mask and scale."""
    if h.name == "pyro":
        trace = h.handlers.trace(h.handlers.condition(model, values)).get_trace(*args, **kwargs)
        trace.compute_log_prob()
        return trace.nodes["y"]["log_prob"]
    site = h.handlers.trace(h.handlers.substitute(model, values)).get_trace(*args, **kwargs)["y"]
    return site["fn"].log_prob(site["value"]) * (1 if site["scale"] is None else site["scale"])


@pytest.mark.filterwarnings("ignore:Found vars in model but not guide", "ignore:Missing a plate")
@pytest.mark.parametrize("number", range(12))
def test_we_compute_what_the_host_does(host, number, monkeypatch):
    rng = np.random.default_rng(number)
    features = {FEATURES[number % len(FEATURES)], *rng.choice(FEATURES, 3)}
    if "discrete" in features:
        features -= {"scan"}
    kind = TYPES[number // 3]
    times = ((1_700_000_000 if kind != "f4" else 0) + np.arange(6)).astype(kind)
    model, args, kwargs = passed(model_with(host, features), times, WAYS[number % 6], monkeypatch)
    settings_of = inspect.getmodule(host.BoundedMALA).settings_of

    for _ in range(2):
        ours = settings_of(host.BoundedMALA(model)).bind(args, kwargs, *host.seed.values())
        layout = ours.density.layout
        position = rng.normal(size=(1, layout.size)).astype("f4")
        with ours.setting():
            potential, gradient = ours.batched(1).at(position)
            draws = ours.completed({n: x[None] for n, x in ours.constrain(position).items()})
        theirs = by_numpyro if host.name == "numpyro" else by_pyro
        expected, slopes, values = theirs(model, args, kwargs, layout.split(position[0]))
        close = partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-4)
        close(potential[0], expected)
        for name, slope in layout.split(gradient[0]).items():
            close(slope, slopes[name])
        assert {"first", *layout.slices} <= set(draws)
        for name, value in draws.items():
            close(value[0, 0], values[name])
        if "discrete" not in features:
            latent = {name: draws[name] for name in layout.slices}
            found = simulator_of(ours).log_likelihood(latent)["y"][0, 0]
            close(found, pointwise(host, model, args, kwargs, {n: values[n] for n in latent}))
        times[:2] = times[1::-1] + 7


def test_a_deterministic_site_of_summed_out_values_is_left_out_and_named(host):
    def model():
        p = host.ppl.sample("p", host.dist.Beta(2.0, 2.0))
        with host.ppl.plate("row", 3):
            z = host.ppl.sample("z", host.dist.Bernoulli(p), infer={"enumerate": "parallel"})
            host.ppl.sample("y", host.dist.Normal(1.0 * z, 1.0), obs=host.array([0.0, 1, 1]))
        host.ppl.deterministic("share", z.mean())
        host.ppl.deterministic("odds", p / (1 - p))

    with pytest.warns(UserWarning, match=r"\['share'\] are left out"):
        idata = host.sample(
            model, seed=0, num_warmup=2, num_samples=20, max_samples=20, progress_bar=False
        )
    assert set(idata.posterior.data_vars) == {"p", "odds"}


def test_pyros_random_numbers_are_forked_on_the_accelerator_that_there_is(monkeypatch):
    torch = host_named("pyro").xp
    from pp_bounded.pyro._backend import seeded

    forked, fork = [], torch.random.fork_rng
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    monkeypatch.setattr(torch.random, "fork_rng", lambda _, **kind: forked.append(kind) or fork([]))
    with seeded(0):
        assert forked == [{"device_type": "mps"}]
