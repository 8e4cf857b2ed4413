"""Posteriors of many kinds, for either host, each with a way to draw from it without MCMC.

A posterior is a function of a host that gives a model and exact draws of some of its sites. Those
come from conjugacy, or from quadrature on a fine grid.
"""

from functools import partial

import numpy as np
from scipy import special, stats

from pp_bounded.evaluation._convergence import effective_size

COUNT, QUANTILES = 100_000, (0.025, 0.25, 0.75, 0.975)
POSTERIORS = {}


def posterior(function):
    POSTERIORS[function.__name__] = function
    return function


def rng():
    return np.random.default_rng(0)


def from_grid(log_density, *axes):
    """Draws from a density that is tabulated on the product of evenly spaced axes."""
    generator, weights = rng(), special.softmax(log_density.ravel())
    places = np.unravel_index(generator.choice(weights.size, COUNT, p=weights), log_density.shape)
    return [
        axis[place] + (axis[1] - axis[0]) * generator.uniform(-0.5, 0.5, COUNT)
        for axis, place in zip(axes, places, strict=True)
    ]


def normal(h, name, mean, sd, *shape):
    law = h.dist.Normal(mean, sd).expand(shape)
    return h.ppl.sample(name, law.to_event(len(shape)))


@posterior
def regression_in_raw_units(h):
    data = np.random.default_rng(1)
    x = np.c_[np.ones(40), data.normal(100, 15, 40), data.normal(0, 0.01, 40)]
    y = x @ [25, 0.6, 300] + data.normal(0, 18, 40)
    inputs, targets = h.array(x), h.array(y)

    def model():
        variance = h.ppl.sample("variance", h.dist.InverseGamma(2.0, 100.0))
        w = normal(h, "w", 0.0, 30 * variance**0.5, 3)
        h.ppl.sample("y", h.dist.Normal(inputs @ w, variance**0.5).to_event(1), obs=targets)

    covariance = np.linalg.inv(x.T @ x + np.eye(3) / 900)
    mean, generator = covariance @ x.T @ y, rng()
    variance = (100 + (y @ y - y @ x @ mean) / 2) / generator.gamma(22, size=COUNT)
    noise = generator.multivariate_normal(np.zeros(3), covariance, COUNT)
    return model, {"variance": variance, "w": mean + variance[:, None] ** 0.5 * noise}


def _hierarchy(h, effects, errors, scale, *, centred):
    """Known errors, a N(0, 5) prior on the mean, and a half-Cauchy one on the groups' sd."""
    y, sd = h.array(effects), h.array(errors)

    def model():
        mu, tau = normal(h, "mu", 0.0, 5.0), h.ppl.sample("tau", h.dist.HalfCauchy(scale))
        with h.ppl.plate("group", len(effects)):
            if centred:
                theta = h.ppl.sample("theta", h.dist.Normal(mu, tau))
            else:
                theta = mu + tau * h.ppl.sample("z", h.dist.Normal(0.0, 1.0))
            h.ppl.sample("y", h.dist.Normal(theta, sd), obs=y)

    def given(tau):
        variances = errors**2 + tau[:, None] ** 2
        precision = (1 / variances).sum(1) + 1 / 25
        mean = (effects / variances).sum(1) / precision
        misfit = (effects**2 / variances).sum(1) - precision * mean**2
        return mean, precision, -(np.log(variances).sum(1) + np.log(precision) + misfit) / 2

    grid = np.linspace(-12, 7, 20_000)
    prior = grid - np.log1p(np.exp(2 * grid) / scale**2)
    tau = np.exp(from_grid(prior + given(np.exp(grid))[2], grid)[0])
    mean, precision, _ = given(tau)
    return model, {"tau": tau, "mu": np.random.default_rng(2).normal(mean, precision**-0.5)}


@posterior
def eight_schools(h, centred=False):
    effects = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    errors = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    return _hierarchy(h, effects, errors, 5.0, centred=centred)


@posterior
def counties(h, centred=False):
    data = np.random.default_rng(1)
    errors = 0.75 / np.sqrt(np.ceil(data.lognormal(1.7, 1.1, 85)))
    return _hierarchy(h, data.normal(1.5, np.hypot(0.33, errors)), errors, 1.0, centred=centred)


@posterior
def centred_counties(h):
    return counties(h, centred=True)


@posterior
def student(h):
    def model():
        h.ppl.sample("x", h.dist.StudentT(3.0, 0.0, 1.0))

    return model, {"x": rng().standard_t(3, COUNT)}


@posterior
def random_walk(h):
    # Pyro takes a hundred times as long for a gradient. Both are too long for a dense metric.
    length = 1200 if h.name == "numpyro" else 320

    def model():
        x = h.ppl.sample("x", h.dist.ImproperUniform(h.dist.constraints.real, (), (length,)))
        h.ppl.factor("walk", -(x[0] ** 2 + ((x[1:] - x[:-1]) ** 2).sum()) / 2)

    walks = rng().normal(size=(COUNT // 10, length)).cumsum(axis=1)
    return model, {"x": walks}


@posterior
def nearly_separable_logistic(h):
    x = np.linspace(-2, 2, 20)
    y = (x + np.random.default_rng(1).normal(0, 0.5, 20) > 0).astype(float)
    inputs, targets = h.array(x), h.array(y)

    def model():
        logits = normal(h, "a", 0.0, 5.0) + normal(h, "b", 0.0, 5.0) * inputs
        h.ppl.sample("y", h.dist.Bernoulli(logits=logits).to_event(1), obs=targets)

    axes = np.linspace(-15, 15, 400), np.linspace(-5, 30, 400)
    a, b = np.meshgrid(*axes, indexing="ij")
    fit = special.log_expit((2 * y - 1) * (a[..., None] + b[..., None] * x)).sum(-1)
    return model, dict(zip("ab", from_grid(fit - (a**2 + b**2) / 50, *axes), strict=True))


@posterior
def simplex(h):
    counts = np.array([0.0, 1, 3, 12, 40])

    def model():
        p = h.ppl.sample("p", h.dist.Dirichlet(h.array(np.ones(5))))
        h.ppl.sample("y", h.dist.Multinomial(56, p), obs=h.array(counts))

    return model, {"p": rng().dirichlet(counts + 1, COUNT)}


@posterior
def rare_counts(h):
    counts = np.random.default_rng(1).poisson(1, 10).astype(float)

    def model():
        with h.ppl.plate("unit", 10):
            rate = h.ppl.sample("rate", h.dist.Gamma(1.0, 0.5))
            h.ppl.sample("y", h.dist.Poisson(rate), obs=h.array(counts))

    return model, {"rate": rng().gamma(1 + counts, 1 / 1.5, (COUNT, 10))}


@posterior
def mass_at_a_bound(h):
    def model():
        x = h.ppl.sample("x", h.dist.Uniform(0.0, 1.0))
        h.ppl.sample("y", h.dist.Normal(x, 0.1), obs=h.array(1.1))

    return model, {"x": stats.truncnorm(-11, -1, 1.1, 0.1).rvs(COUNT, random_state=rng())}


@posterior
def kink_at_the_mode(h):
    def model():
        h.ppl.sample("x", h.dist.Laplace(0.0, h.array([0.01, 1.0, 100.0])).to_event(1))

    return model, {"x": rng().laplace(0, [0.01, 1, 100], (COUNT, 3))}


@posterior
def banana(h):
    def model():
        normal(h, "y", normal(h, "x", 0.0, 1.0) ** 2 / 2, 0.7)

    x, noise = rng().normal(size=(2, COUNT))
    return model, {"x": x, "y": x**2 / 2 + 0.7 * noise}


@posterior
def autoregression(h):
    series, data = np.zeros(60), np.random.default_rng(1)
    for t in range(1, 60):
        series[t] = 0.95 * series[t - 1] + data.normal()
    y = h.array(series)

    def model():
        rho = h.ppl.sample("rho", h.dist.Uniform(-1.0, 1.0))
        sd = h.ppl.sample("sd", h.dist.HalfNormal(2.0))
        h.ppl.sample("y", h.dist.Normal(rho * y[:-1], sd).to_event(1), obs=y[1:])

    axes = np.arange(-0.999, 1, 0.002), np.linspace(0.3, 2.5, 300)
    rho, sd = np.meshgrid(*axes, indexing="ij")
    misfit = ((series[1:] - rho[..., None] * series[:-1]) ** 2).sum(-1) / sd**2
    draws = from_grid(-misfit / 2 - 59 * np.log(sd) - sd**2 / 8, *axes)
    return model, dict(zip(("rho", "sd"), draws, strict=True))


MIXED = np.random.default_rng(1).normal(np.repeat([0, 2.5], [20, 10]))


@posterior
def discrete_mixture(h):
    y = h.array(MIXED)

    def model():
        p, shift = h.ppl.sample("p", h.dist.Beta(2.0, 2.0)), normal(h, "shift", 2.0, 1.0)
        with h.ppl.plate("row", len(y)):
            z = h.ppl.sample("z", h.dist.Bernoulli(p), infer={"enumerate": "parallel"})
            h.ppl.sample("y", h.dist.Normal(shift * z, 1.0), obs=y)

    axes = np.arange(0.00125, 1, 0.0025), np.linspace(-2, 6, 400)
    p, shift = (a[..., None] for a in np.meshgrid(*axes, indexing="ij"))
    fit = np.log(p * stats.norm.pdf(MIXED, shift) + (1 - p) * stats.norm.pdf(MIXED)).sum(-1)
    prior = (np.log(p * (1 - p)) - (shift - 2) ** 2 / 2)[..., 0]
    return model, dict(zip(("p", "shift"), from_grid(fit + prior, *axes), strict=True))


def funnel(h, size=9, sd=3.0):
    """Neal's."""

    def model():
        normal(h, "x", 0.0, h.xp.exp(normal(h, "v", 0.0, sd) / 2), size)

    return model, {"v": rng().normal(0, sd, COUNT)}


def assert_agrees(draws, exact, *, min_ess=100, variance=True):
    """Means, sds, quartiles and 2.5% tails of (chain, draw, …), within 4.5 standard errors."""
    draws, exact = draws.reshape(*draws.shape[:2], -1), exact.reshape(len(exact), -1)
    some = np.unique(np.linspace(0, exact.shape[1] - 1, 6).astype(int))
    draws, exact = draws[..., some], exact[:, some]
    checks = {f"below {q}": partial(np.greater, np.quantile(exact, q, axis=0)) for q in QUANTILES}
    checks["mean"] = np.asarray
    if variance:
        checks["variance"] = lambda x: (x - exact.mean(axis=0)) ** 2
    assert effective_size(draws).min() > min_ess
    for name, function in checks.items():
        ours, truth = 1.0 * function(draws), 1.0 * function(exact)
        assert (np.ptp(ours, axis=(0, 1)) > 0).all(), name
        size = effective_size(ours)
        error = truth.std(axis=0) * np.sqrt(1 / size + 1 / len(truth))
        scores = (ours.mean(axis=(0, 1)) - truth.mean(axis=0)) / error
        assert np.abs(scores).max() < 4.5, (name, scores)
