"""The posteriors of ``efficiency.py``, as NumPyro models. Synthetic data follows the seed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.flatten_util import ravel_pytree
from sklearn.datasets import load_breast_cancer


def _flat(sites: dict[str, jax.Array]) -> jax.Array:
    return ravel_pytree(sites)[0]


class Target(NamedTuple):
    """``quantities`` maps the unconstrained sites to the vector whose moments are judged."""

    model: Callable[[], None]
    quantities: Callable[[Any], jax.Array] = _flat


def _normal(name: str, *shape: int, sd: Any = 1.0) -> jax.Array:
    return numpyro.sample(name, dist.Normal(0, sd).expand(shape))


def _regression(x: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> Target:
    y = x @ weights + rng.normal(size=len(x))

    def model() -> None:
        w = _normal("w", x.shape[1], sd=100.0)
        noise = numpyro.sample("noise", dist.HalfNormal(5))
        numpyro.sample("y", dist.Normal(x @ w, noise), obs=y)

    return Target(model)


def scaled_regression(rng: np.random.Generator) -> Target:
    units = np.logspace(-2, 2, 20)
    return _regression(rng.normal(size=(500, 20)) * units, rng.normal(size=20) / units, rng)


def correlated_regression(rng: np.random.Generator) -> Target:
    lags = np.abs(np.subtract.outer(np.arange(50), np.arange(50)))
    x = rng.multivariate_normal(np.zeros(50), 0.95**lags, 500)
    return _regression(x, rng.normal(size=50), rng)


def eight_schools(_: np.random.Generator) -> Target:
    """Rubin's (1981) data, not centred. Its mode lies far from its mass."""
    effects = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    errors = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def model() -> None:
        spread = numpyro.sample("spread", dist.HalfCauchy(5))
        schools = _normal("mean", sd=5.0) + spread * _normal("z", 8)
        numpyro.sample("y", dist.Normal(schools, errors), obs=effects)

    return Target(model)


def varying_intercepts(rng: np.random.Generator) -> Target:
    """900 rows in 100 groups of very unequal size, not centred."""
    group, x = rng.choice(100, 900, p=rng.dirichlet(np.ones(100))), rng.normal(size=900)
    y = 1.5 + 0.35 * rng.normal(size=100)[group] - 0.7 * x + 0.75 * rng.normal(size=900)

    def model() -> None:
        spread, noise = (numpyro.sample(name, dist.HalfNormal(1)) for name in ("spread", "noise"))
        intercepts = _normal("mean", sd=5.0) + spread * _normal("z", 100)
        fitted = intercepts[group] + _normal("slope", sd=5.0) * x
        numpyro.sample("y", dist.Normal(fitted, noise), obs=y)

    return Target(model)


def logistic(_: np.random.Generator) -> Target:
    """The Wisconsin breast cancer data that comes with scikit-learn, standardised."""
    x, y = load_breast_cancer(return_X_y=True)
    x = np.c_[np.ones(len(x)), (x - x.mean(axis=0)) / x.std(axis=0)]

    def model() -> None:
        numpyro.sample("y", dist.Bernoulli(logits=x @ _normal("w", 31)), obs=y)

    return Target(model)


def volatility(rng: np.random.Generator) -> Target:
    """128 returns whose log scale is a random walk, not centred."""
    y = np.exp(0.1 * np.cumsum(rng.normal(size=128))) * rng.normal(size=128)

    def model() -> None:
        pace = numpyro.sample("pace", dist.HalfNormal(0.2))
        level = _normal("level") + pace * jnp.cumsum(_normal("z", 128))
        numpyro.sample("y", dist.Normal(0, jnp.exp(level)), obs=y)

    return Target(model)


def correlated_gaussian(rng: np.random.Generator) -> Target:
    """d = 100, with standard deviations from 0.1 to 3 along random axes."""
    whiten = np.linalg.qr(rng.normal(size=(100, 100)))[0] / np.geomspace(0.1, 3, 100)

    def model() -> None:
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (100,)))
        numpyro.factor("density", -0.5 * jnp.sum((x @ whiten) ** 2))

    return Target(model)


def large_gaussian(rng: np.random.Generator) -> Target:
    """d = 10⁴, independent, with standard deviations from 0.1 to 10. 200 of them are judged."""
    sd = rng.permutation(np.geomspace(0.1, 10, 10**4))

    def model() -> None:
        _normal("x", sd.size, sd=sd)

    return Target(model, lambda sites: sites["x"][:200])


def neural_net(rng: np.random.Generator) -> Target:
    """A 2-8-1 tanh net on 60 rows. Units can swap, so 20 predictions and the noise are judged."""
    x, new = rng.normal(size=(60, 2)), rng.normal(size=(20, 2))
    y = np.sin(2 * x[:, 0]) + 0.5 * x[:, 1] ** 2 + 0.3 * rng.normal(size=60)
    shapes = {"w1": (2, 8), "b1": (8,), "w2": (8,), "b2": ()}

    def net(weights: dict[str, jax.Array], x: np.ndarray) -> jax.Array:
        return jnp.tanh(x @ weights["w1"] + weights["b1"]) @ weights["w2"] + weights["b2"]

    def model() -> None:
        weights = {name: _normal(name, *shape) for name, shape in shapes.items()}
        noise = numpyro.sample("noise", dist.LogNormal(-1, 0.5))
        numpyro.sample("y", dist.Normal(net(weights, x), noise), obs=y)

    return Target(model, lambda sites: jnp.append(net(sites, new), sites["noise"]))


TARGETS = {
    make.__name__: make
    for make in (
        scaled_regression,
        correlated_regression,
        eight_schools,
        varying_intercepts,
        logistic,
        volatility,
        correlated_gaussian,
        large_gaussian,
        neural_net,
    )
}
