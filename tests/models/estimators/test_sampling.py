from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.special import log_softmax
from scipy.stats import norm

from pp_bounded.models._estimators.net import ACTIVATIONS, TableNet
from pp_bounded.models._estimators.sampling import (
    POSTERIOR,
    Chains,
    Rows,
    Settings,
    bucket,
    potential,
)


def settings_for(net):
    return Settings(net.prior_sds(1.0, net.sizes[0]), 2.0, 1, 50, 1, 1, 1, 0)


@pytest.mark.parametrize("outputs", [1, 3])
def test_the_padded_potential_is_the_weighted_rows_negative_log_density(outputs):
    generator, net = np.random.default_rng(0), TableNet((3, 5, outputs), "tanh")
    x, y = generator.normal(size=(7, 3)), generator.integers(3, size=7)
    counts = np.array([1, 1, 2, 1, 30, 1, 1.0])
    chains = Chains(net, Rows(x, y, counts, np.zeros(7)), settings_for(net))
    position = chains.flat({name: generator.normal(size=s) / 2 for name, s in net.shapes.items()})
    rows = next(chains.batches(generator, 1))[0]
    found = jax.jit(potential, static_argnums=0)(chains.padded, chains.problem, position, rows)[0]

    w = chains.weights(position)
    x = x * np.exp(w["input.log_gain"])
    h = np.tanh(x @ w["hidden.0.kernel"] * np.exp(w["hidden.0.log_gain"]) + w["hidden.0.bias"])
    output = (h @ w["output.kernel"] + w["output.bias"]) * np.exp(w["log_gain"])
    output += x @ w["linear.kernel"] * np.exp(w["linear.log_gain"]) + w["linear.bias"]
    if outputs == 1:
        sd = np.exp(w["log_sigma"] + h @ w["noise.kernel"][:, 0] * np.exp(w["noise.log_gain"]))
        each = norm.logpdf(y, output[:, 0], 0.001 + sd)
    else:
        each = log_softmax(output, axis=1)[np.arange(7), y]
    assert float(found) == pytest.approx(position @ position / 2 - each @ counts, rel=1e-4)


def test_the_chain_on_batches_samples_a_linear_models_posterior():
    generator, net = np.random.default_rng(0), TableNet((2, 1), "tanh")
    x = generator.normal(size=(1000, 2)) @ [[1, 0.6], [0, 0.8]]
    y = x @ [1, -0.5] + np.exp(-1) * generator.normal(size=1000)
    # With next to no room for the other sites, the slopes' posterior is a known Gaussian.
    sds = dict.fromkeys(net.shapes, 1e-6) | {"linear.kernel": 1.0, "log_sigma": 1.0}
    settings = replace(settings_for(net), prior_sds=sds)
    chains = Chains(net, Rows(x, y, np.ones(1000), np.zeros(1000)), settings)
    found = chains.sample(chains.problem, POSTERIOR, generator, [False] * 5 + [True] * 150)
    slopes = chains.weights(found["center"] + found["offsets"])["linear.kernel"][..., 0]

    best, squares = np.linalg.lstsq(x, y)[:2]
    covariance = squares / 1000 * np.linalg.inv(x.T @ x)
    white = (slopes - best) @ np.linalg.inv(np.linalg.cholesky(covariance)).T
    # Three standard errors of 150 independent draws.
    np.testing.assert_allclose(white.mean(axis=0), 0, atol=0.25)
    np.testing.assert_allclose(white.std(axis=0), 1, atol=0.18)


def test_each_pass_visits_every_row_once():
    net, zeros = TableNet((1, 1), "tanh"), np.zeros(300)
    chains = Chains(net, Rows(zeros[:, None], zeros, zeros + 1, zeros), settings_for(net))
    batches = chains.batches(np.random.default_rng(0), 2)
    visits = np.concatenate([next(batches).ravel() for _ in range(3)])[:1500].reshape(5, 300)
    assert (np.sort(visits) == np.arange(300)).all()
    assert (visits[0] != visits[1]).any()


def test_padding_adds_less_than_half():
    assert [bucket(n, 4) for n in (1, 4, 5, 6, 7, 9, 13, 1025)] == [4, 4, 6, 6, 8, 12, 16, 1536]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_those_of_jax(name):
    h = np.linspace(-30, 30, 121)
    np.testing.assert_allclose(ACTIVATIONS[name](np, h), getattr(jax.nn, name)(h), atol=1e-5)
