"""From a net's output to the distribution of the targets."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

from pp_bounded._arguments import positive
from pp_bounded.models._net import targets as _targets

from .checks import is_known

Likelihood: TypeAlias = str | Callable[..., dist.Distribution]
Noise: TypeAlias = float | dist.Distribution | None

_CATEGORICAL = (dist.CategoricalLogits, dist.CategoricalProbs)
_BERNOULLI = (dist.BernoulliLogits, dist.BernoulliProbs)


def _categorical(output: jax.Array) -> dist.Distribution:
    if output.ndim < 2 or output.shape[-1] < 2:
        raise ValueError(_targets.ONE_OUTPUT)
    return dist.CategoricalLogits(output, validate_args=False)


def _bernoulli(output: jax.Array) -> dist.Distribution:
    return dist.BernoulliLogits(_without_unit_axis(output), validate_args=False)


def _gaussian(output: jax.Array, sigma: Any) -> dist.Distribution:
    return dist.Normal(_without_unit_axis(output), sigma, validate_args=False)


def _without_unit_axis(output: jax.Array) -> jax.Array:
    return output[:, 0] if output.shape[1:] == (1,) else output


_NAMED: dict[str, Callable[..., dist.Distribution]] = {
    "categorical": _categorical,
    "bernoulli": _bernoulli,
    "gaussian": _gaussian,
}


def checked_noise(likelihood: Likelihood, sigma: Noise) -> Noise:
    """Check the pair, and give a Gaussian without ``sigma`` its default prior."""
    _targets.check_likelihood(likelihood, sigma, _NAMED, dist.Distribution)
    if sigma is None:
        return dist.LogNormal(0.0, 1.0) if likelihood == "gaussian" else None
    if not isinstance(sigma, dist.Distribution):
        positive("sigma, unless it is a NumPyro distribution,", sigma)
        return float(sigma)
    _targets.check_noise_prior(sigma)
    return sigma.to_event()


def initial_noise(prior: dist.Distribution) -> jax.Array:
    """The prior's mean or, where a heavy tail leaves it none, the unconstrained origin."""
    origin = dist.biject_to(prior.support)(jnp.zeros(prior.shape()))
    try:
        return jnp.where(jnp.isfinite(prior.mean), prior.mean, origin)
    except NotImplementedError:
        return origin


class _NoSites(Messenger):
    def process_message(self, msg: Any) -> None:
        if msg["type"] in ("sample", "param"):
            raise ValueError(
                f"The likelihood declares the site {msg['name']!r}, but it may only return a "
                "distribution. Learn a scale with sigma=<its prior>, and anything else as an "
                "output of the net."
            )


def distribution(likelihood: Likelihood, output: jax.Array, sigma: Any) -> dist.Distribution:
    """The targets' distribution, whose first batch axis runs over the inputs."""
    build = _NAMED[likelihood] if isinstance(likelihood, str) else likelihood
    with _NoSites():
        result = build(output) if sigma is None else build(output, sigma)
    if not isinstance(result, dist.Distribution):
        raise TypeError(
            f"The likelihood must return a NumPyro distribution, not {type(result).__name__}."
        )
    _targets.check_batch_shape(result.batch_shape, len(output))
    return result


def checked_targets(targets: dist.Distribution, y: Any) -> Any:
    """All of ``y``, checked against the distribution of one batch of it, and ready for that."""
    expected = (len(y), *targets.shape()[1:])
    _targets.check_shape(y.shape, expected, categorical=isinstance(targets, _CATEGORICAL))
    if isinstance(targets, _CATEGORICAL + _BERNOULLI):
        if is_known(y):
            count = targets.probs.shape[-1] if isinstance(targets, _CATEGORICAL) else 2
            _targets.check_labels(np.asarray(y), count)
        return y if jnp.issubdtype(y.dtype, jnp.integer) else y.astype(np.int32)
    if is_known(y) and targets.support is not constraints.real:
        _check_support(targets, np.asarray(y))
    return y


def _check_support(targets: dist.Distribution, y: np.ndarray) -> None:
    # A support that depends on the net's output says nothing about the data alone.
    if any(not is_known(bound) or np.ndim(bound) for bound in jax.tree.leaves(targets.support)):
        return
    with jax.ensure_compile_time_eval():
        inside = np.asarray(targets.support(y))
    if not inside.all():
        row = np.argwhere(~inside)[0, 0]
        raise ValueError(
            f"y is {y[row]} in row {row}, outside the likelihood's support, {targets.support}. "
            "Mend the data or choose another likelihood."
        )


def summarize(targets: dist.Distribution) -> dict[str, jax.Array]:
    """The variables of the ``predictions`` group: ``probs``, or ``mu`` and ``sigma``."""
    while isinstance(targets, dist.Independent):
        targets = targets.base_dist
    if isinstance(targets, _CATEGORICAL):
        return {"probs": jnp.asarray(targets.probs)}
    if isinstance(targets, _BERNOULLI):
        # 1 − p would round a small probability of class 0 to nothing.
        logits = jnp.asarray(targets.logits)
        return {"probs": jax.nn.sigmoid(jnp.stack([-logits, logits], axis=-1))}
    try:
        mean, variance = targets.mean, targets.variance
    except NotImplementedError:
        raise ValueError(
            f"{type(targets).__name__} has no mean and variance to report. Draw from it with "
            "numpyro.infer.Predictive instead."
        ) from None
    return {
        "mu": jnp.broadcast_to(mean, targets.shape()),
        "sigma": jnp.broadcast_to(jnp.sqrt(variance), targets.shape()),
    }
