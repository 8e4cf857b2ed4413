"""From a net's output to the distribution of the targets."""

from collections.abc import Callable
from typing import Any, TypeAlias

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, biject_to

from pp_bounded._arguments import positive
from pp_bounded.models._net import targets as _targets
from pp_bounded.pyro._sites import has_fixed_bounds, wrappers

Likelihood: TypeAlias = str | Callable[..., Any]


def _categorical(output: Tensor) -> Any:
    if output.ndim < 2 or output.shape[-1] < 2:
        raise ValueError(_targets.ONE_OUTPUT)
    return dist.Categorical(logits=output, validate_args=False)


def _bernoulli(output: Tensor) -> Any:
    return dist.Bernoulli(logits=_without_unit_axis(output), validate_args=False)


def _gaussian(output: Tensor, sigma: Any) -> Any:
    return dist.Normal(_without_unit_axis(output), sigma, validate_args=False)


def _without_unit_axis(output: Tensor) -> Tensor:
    return output[:, 0] if output.shape[1:] == (1,) else output


_NAMED: dict[str, Callable[..., Any]] = {
    "categorical": _categorical,
    "bernoulli": _bernoulli,
    "gaussian": _gaussian,
}


def checked_noise(likelihood: Likelihood, sigma: Any, like: Tensor) -> Any:
    """Check the pair, and give a Gaussian without ``sigma`` its default prior."""
    _targets.check_likelihood(likelihood, sigma, _NAMED, Distribution)
    if sigma is None:
        return dist.LogNormal(like.new_zeros(()), 1.0) if likelihood == "gaussian" else None
    if not isinstance(sigma, dist.Distribution):
        positive("sigma, unless it is a Pyro distribution,", sigma)
        return float(sigma)
    _targets.check_noise_prior(sigma)
    prior: Any = sigma
    return prior.to_event()


def initial_noise(prior: Any) -> Tensor:
    """The prior's mean or, where a heavy tail leaves it none, the unconstrained origin."""
    origin = biject_to(prior.support)(torch.zeros(prior.shape()))
    try:
        return torch.where(prior.mean.isfinite(), prior.mean, origin.to(prior.mean))
    except NotImplementedError:
        return origin


def distribution(likelihood: Likelihood, output: Any, sigma: Any, rows: int) -> Any:
    """The targets' distribution, whose first batch axis runs over the inputs."""
    if isinstance(likelihood, str) and not isinstance(output, Tensor):
        raise TypeError(
            f"The net must return a tensor, or something with logits, not {type(output).__name__}. "
            "Wrap it in a module that does, or give a likelihood function that reads this output."
        )
    build = _NAMED[likelihood] if isinstance(likelihood, str) else likelihood
    result = build(output) if sigma is None else build(output, sigma)
    if not isinstance(result, dist.torch_distribution.TorchDistributionMixin):
        raise TypeError(
            f"The likelihood must return one of pyro.distributions, not {type(result).__name__}."
        )
    targets: Any = result
    _targets.check_batch_shape(targets.batch_shape, rows)
    return targets


def checked_targets(targets: Any, y: Tensor, like: Tensor) -> Tensor:
    """All of ``y``, checked against the distribution of one batch of it, and ready for that."""
    base, expected = wrappers(targets)[-1], (len(y), *targets.shape()[1:])
    # A column of targets beside a column of outputs is how torch's own losses take them.
    y = y[..., 0] if tuple(y.shape) == (*expected, 1) else y
    categorical = isinstance(base, dist.Categorical)
    _targets.check_shape(tuple(y.shape), expected, categorical=categorical)
    if categorical or isinstance(base, dist.Bernoulli):
        _targets.check_labels(y.numpy(force=True), base.param_shape[-1] if categorical else 2)
    y = y.to(like.device, torch.int64 if categorical else like.dtype)
    # A support that depends on the net's output says nothing about the data alone.
    if has_fixed_bounds(targets.support) and not (inside := targets.support.check(y)).all():
        row = int((~inside).nonzero()[0, 0])
        raise ValueError(
            f"y is {y[row].tolist()} in row {row}, outside the likelihood's support, "
            f"{targets.support}. Mend the data or choose another likelihood."
        )
    return y


def log_likelihood(targets: Any, y: Tensor) -> Tensor:
    """Of each row."""
    values = targets.log_prob(y)
    return values.flatten(1).sum(1) if values.ndim > 1 else values


def summarize(targets: Any) -> dict[str, Tensor]:
    """The variables of the ``predictions`` group: ``probs``, or ``mu`` and ``sigma``."""
    while isinstance(targets, torch.distributions.Independent):
        targets = targets.base_dist
    if isinstance(targets, dist.Categorical):
        return {"probs": targets.probs}
    if isinstance(targets, dist.Bernoulli):
        # 1 − p would round a small probability of class 0 to nothing.
        return {"probs": torch.stack([-targets.logits, targets.logits], dim=-1).sigmoid()}
    try:
        return {"mu": targets.mean, "sigma": targets.stddev}
    except NotImplementedError:
        raise ValueError(
            f"{type(targets).__name__} has no mean and variance to report. Draw from it with "
            "pyro.infer.Predictive instead."
        ) from None
