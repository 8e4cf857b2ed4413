"""One way to build and run a net under JAX or torch, so that a test can hold both to one truth."""

import importlib
from collections.abc import Mapping

import numpy as np
import pytest


class BackEnd:
    """A net is ``apply(params, x)``. Its params are one array, or a flat dict of them."""

    def model(self, apply, params, **options):
        return self.api.as_model(*self.net(apply, params), **options)

    def train(self, *arguments, **options):
        return self.api.train(*arguments, **self.seed | {"progress_bar": False} | options)

    def fine_tune(self, *arguments, **options):
        return self.api.fine_tune(*arguments, **self.seed, progress_bar=False, **options)

    def sample(self, *arguments, **options):
        return self.api.sample_net(*arguments, **self.seed, progress_bar=False, **options)

    def sample_briefly(self, *arguments, **options):
        short = {"cycles": 2, "cycle_epochs": 2, "beta": 0.1}
        return self.sample(*arguments, **short | options)

    def predict(self, *arguments, **options):
        return self.api.predict(*arguments, progress_bar=False, **options)

    def own_probs(self, model, x):
        return self.predict(model, model.mode, x)["predictions"]["probs"].values[0, 0]


class Jax(BackEnd):
    name = "jax"

    def __init__(self):
        import jax
        import numpyro
        import optax

        self.api, self.seed = (
            importlib.import_module("pp_bounded.models"),
            {"key": jax.random.key(0)},
        )
        self.xp, self.nn, self.dist, self.ppl = jax.numpy, jax.nn, numpyro.distributions, numpyro
        self.sgd, self.stop_gradient = optax.sgd, jax.lax.stop_gradient

    def net(self, apply, params):
        return apply, params

    def log_likelihood(self, model, x, y, sites=(), **options):
        """Under jit, as a sampler sees it, but with the data's values known."""
        import jax

        def total(weights):
            handlers = self.ppl.handlers
            site = handlers.trace(handlers.substitute(model, weights)).get_trace(x, y, **options)[
                "y"
            ]
            return (
                site["fn"].log_prob(site["value"]) * (1 if site["scale"] is None else site["scale"])
            ).sum()

        return float(jax.jit(total)(model.weights | dict(sites)))


class Torch(BackEnd):
    name = "torch"

    def __init__(self):
        pytest.importorskip("pyro.infer", reason="needs the pyro extra")
        import pyro
        import torch

        self.api, self.seed = importlib.import_module("pp_bounded.models.torch"), {"seed": 0}
        self.xp, self.nn, self.dist, self.ppl = torch, torch, pyro.distributions, pyro
        self.sgd = lambda rate: lambda parameters: torch.optim.SGD(parameters, rate)
        self.stop_gradient = torch.detach

    def net(self, apply, params):
        torch, named = self.xp, isinstance(params, Mapping)

        class Net(torch.nn.Module):
            def forward(self, x):
                values = dict(self.named_parameters()) | dict(self.named_buffers())
                return apply(values if named else values["weights"], x)

        net = Net()
        for name, value in (params if named else {"weights": params}).items():
            if (value := torch.tensor(np.asarray(value))).is_floating_point():
                net.register_parameter(name, torch.nn.Parameter(value.float()))
            else:
                net.register_buffer(name, value)
        return (net,)

    def log_likelihood(self, model, x, y, sites=(), **options):
        sites = {name: self.xp.tensor(value) for name, value in dict(sites).items()}
        conditioned = self.ppl.poutine.condition(model, model.weights | sites)
        trace = self.ppl.poutine.trace(conditioned).get_trace(x, y, **options)
        return float(trace.log_prob_sum(lambda name, site: name == "y"))
