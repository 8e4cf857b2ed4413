"""From a net's output to the distribution of the targets. To add one, list its class in NAMED."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pp_bounded._arguments import positive

from .data import are_weights
from .library import Library
from .mode import OBSERVED_SITE

IGNORED = -100
"""The label of a target that does not count, as in torch and Hugging Face's libraries."""

_LEAST_NOISE = 1e-6


@dataclass(frozen=True)
class Likelihood:
    """A function of the user's, unless a subclass says otherwise.

    The methods that look at all the targets get them as a NumPy array if their values are known.
    """

    library: Library
    function: Callable[..., Any] | None = None

    classifies = False
    """Whether the net's outputs are logits."""

    def default_noise(self, zero: Any) -> Any:
        """What ``sigma`` is unless it is given."""
        return None

    def distribution(self, output: Any, sigma: Any) -> Any:
        """The targets' distribution, whose first batch axis runs over the inputs."""
        assert self.function is not None
        with self.library.without_sites():
            result = self.function(output) if sigma is None else self.function(output, sigma)
        if not isinstance(result, self.library.dist.Distribution):
            raise TypeError(
                f"The likelihood must return a {self.library.name} distribution, not "
                f"{type(result).__name__}."
            )
        return result

    def targets(self, predicted: Any, y: Any, class_weight: Any) -> tuple[Any, Any]:
        """All of ``y``, checked against one batch's distribution, and each target's weight."""
        y = _shaped(y, predicted, "Give the net one output for each column of y.")
        if isinstance(predicted, self.library.categorical + self.library.bernoulli):
            categorical = isinstance(predicted, self.library.categorical)
            _check_labels(y, predicted.probs.shape[-1] if categorical else 2, ignorable=False)
            return _as_integers(y), None
        inside = self.library.in_support(predicted, y) if isinstance(y, np.ndarray) else None
        if inside is not None and not inside.all():
            row = np.argwhere(~inside)[0, 0]
            raise ValueError(
                f"y is {y[row]} in row {row}, outside the likelihood's support, "
                f"{predicted.support}. Mend the data or choose another likelihood."
            )
        return y, None

    def log_prob(self, predicted: Any, y: Any) -> Any:
        """Of each target. That of an ignored one need only be finite."""
        return predicted.log_prob(y)

    def like(self, predicted: Any, y: Any) -> Any:
        """The distribution whose draws have the form of ``y``."""
        return predicted

    def of_rows(self, predicted: Any, y: Any, weights: Any) -> Any:
        """Each row's log likelihood."""
        xp = self.library.xp
        if weights is None:
            values = predicted.log_prob(y)
        else:
            values = self.log_prob(predicted, y)
            values = values * weights.reshape(weights.shape + (1,) * (values.ndim - weights.ndim))
        return values if values.ndim == 1 else xp.sum(xp.reshape(values, (len(y), -1)), axis=1)

    def observe(self, predicted: Any, y: Any, weights: Any) -> None:
        """The model's statement for the targets."""
        library, xp = self.library, self.library.xp
        if weights is None:
            library.sample(OBSERVED_SITE, predicted.to_event(len(predicted.batch_shape) - 1), obs=y)
            return
        # As much as can be goes through the site's scale, which the Fisher curvature understands.
        largest = xp.max(xp.reshape(weights, (len(y), -1)), axis=1)
        scale = xp.where(largest > 0, largest, 1)
        rest = weights / xp.reshape(scale, (-1,) + (1,) * (weights.ndim - 1))
        score = partial(self.of_rows, predicted, weights=rest)
        with library.scale(scale):
            library.sample(OBSERVED_SITE, library.scored(self.like(predicted, y), score), obs=y)


class Gaussian(Likelihood):
    def default_noise(self, zero: Any) -> Any:
        return self.library.dist.LogNormal(zero, 1.0)

    def distribution(self, output: Any, sigma: Any) -> Any:
        return self.library.dist.Normal(_without_unit_axis(output), sigma, validate_args=False)


class Heteroscedastic(Likelihood):
    """The net gives the means, and then as many values whose softplus is the noise's sd."""

    def distribution(self, output: Any, sigma: Any) -> Any:
        if output.ndim < 2 or output.shape[-1] % 2:
            raise ValueError(
                "The heteroscedastic likelihood needs two outputs for each target, the means and "
                f"then the noise, but the net's output has shape {tuple(output.shape)}."
            )
        xp, half = self.library.xp, output.shape[-1] // 2
        mean, raw = (_without_unit_axis(p) for p in (output[..., :half], output[..., half:]))
        sd = xp.logaddexp(raw, xp.zeros_like(raw)) + _LEAST_NOISE
        return self.library.dist.Normal(mean, sd, validate_args=False)


class Bernoulli(Likelihood):
    classifies = True

    def distribution(self, output: Any, sigma: Any) -> Any:
        return self.library.dist.Bernoulli(logits=_without_unit_axis(output), validate_args=False)

    def targets(self, predicted: Any, y: Any, class_weight: Any) -> tuple[Any, Any]:
        y = _shaped(y, predicted, "Give the net one output for each column of y.")
        y = _as_integers(y) if y.dtype.kind in "bu" else y
        xp, known = y.__array_namespace__(), isinstance(y, np.ndarray)
        _check_labels(y, 2, ignorable=True, fractions=True)
        if known and class_weight is None and np.isin(y, (0, 1)).all():
            return _as_integers(y), None
        counted = y != IGNORED
        if class_weight is None:
            return y, counted
        shares = xp.stack([counted * (1.0 - y), counted * (1.0 * y)], axis=-1)
        # Each of several labels has two classes of its own, but an image's pixels share theirs.
        rows = 0 if y.ndim < 3 else tuple(range(y.ndim))
        shares, weights = _weighted(xp, shares, class_weight, rows)
        return xp.where(counted, shares[..., 1], IGNORED), weights

    def log_prob(self, predicted: Any, y: Any) -> Any:
        return predicted.log_prob(self.library.xp.where(y == IGNORED, 0, y))


class Categorical(Likelihood):
    classifies = True

    def distribution(self, output: Any, sigma: Any) -> Any:
        if output.ndim < 2 or output.shape[-1] < 2:
            raise ValueError(
                "The categorical likelihood needs a logit for each of two or more classes, but the "
                "net has one output. Choose likelihood='bernoulli' or likelihood='gaussian'."
            )
        return self.library.dist.Categorical(logits=output, validate_args=False)

    def targets(self, predicted: Any, y: Any, class_weight: Any) -> tuple[Any, Any]:
        xp, count = y.__array_namespace__(), predicted.logits.shape[-1]
        if y.shape[1:] == tuple(predicted.logits.shape[1:]):
            _check_shares(y)
            class_weight = np.ones(count) if class_weight is None else class_weight
            return _weighted(xp, 1.0 * y, class_weight, tuple(range(y.ndim - 1)))
        y = _shaped(y, predicted, "Give class numbers, or each class's probability.")
        _check_labels(y, count, ignorable=True)
        y = _as_integers(y)
        counted = y != IGNORED
        if class_weight is None:
            return y, None if isinstance(y, np.ndarray) and counted.all() else counted
        labels = xp.where(counted, y, 0)
        totals = xp.histogram(labels, xp.arange(count + 1), weights=1.0 * counted)[0]
        return y, counted * _class_weights(xp, class_weight, totals)[labels]

    def log_prob(self, predicted: Any, y: Any) -> Any:
        xp = self.library.xp
        if y.ndim < predicted.logits.ndim:
            return predicted.log_prob(xp.where(y == IGNORED, 0, y))
        log_probs = self.library.log_softmax(predicted.logits, -1)
        return xp.sum(y * xp.where(y > 0, log_probs, 0), axis=-1)

    def like(self, predicted: Any, y: Any) -> Any:
        if y.ndim < predicted.logits.ndim:
            return predicted
        return self.library.dist.Multinomial(1, logits=predicted.logits, validate_args=False)


NAMED: dict[str, type[Likelihood]] = {
    "categorical": Categorical,
    "bernoulli": Bernoulli,
    "gaussian": Gaussian,
    "heteroscedastic": Heteroscedastic,
}


def likelihood_of(library: Library, choice: Any) -> Likelihood:
    if isinstance(choice, str) and choice in NAMED:
        return NAMED[choice](library)
    # A distribution is callable too.
    if isinstance(choice, library.dist.Distribution) or not callable(choice):
        raise ValueError(
            f"likelihood must be one of {list(NAMED)} or a function from the net's output to a "
            f"distribution, not {choice!r}."
        )
    return Likelihood(library, choice)


def checked_noise(likelihood: Likelihood, sigma: Any, zero: Any) -> Any:
    """None, a fixed sd, or the prior under which it is learned. ``zero`` is like the weights."""
    library = likelihood.library
    if sigma is None:
        return likelihood.default_noise(zero)
    if likelihood.classifies:
        raise ValueError(
            "A classifier's likelihood has no noise. Drop sigma, or choose 'gaussian'."
        )
    if isinstance(likelihood, Heteroscedastic):
        raise ValueError("The net gives this likelihood's noise. Drop sigma, or choose 'gaussian'.")
    if not isinstance(sigma, library.dist.Distribution):
        return positive(f"sigma, unless it is a {library.name} distribution,", sigma)
    lowest: Any = getattr(sigma.support, "lower_bound", -1)
    if sigma.support.is_discrete or float(lowest.min() if np.ndim(lowest) else lowest) < 0:
        raise ValueError(
            "sigma is the prior of an sd, so it must be continuous and positive, such as "
            f"HalfNormal(1.0); {type(sigma).__name__} is not."
        )
    return sigma.to_event()


def initial_noise(library: Library, prior: Any) -> np.ndarray:
    """The prior's mean or, where a heavy tail leaves it none, the unconstrained origin."""
    origin = library.numpy(library.biject_to(prior.support)(library.xp.zeros(prior.shape())))
    try:
        mean = library.numpy(prior.mean)
    except NotImplementedError:
        return origin
    return np.where(np.isfinite(mean), mean, origin)


def tempered(library: Library, predicted: Any, temperature: Any) -> Any:
    """With its logits divided, or its scale multiplied. Any other distribution stays as it is."""
    dist, unchecked = library.dist, {"validate_args": False}
    if type(predicted) is dist.Independent:
        inner = tempered(library, predicted.base_dist, temperature)
        return inner.to_event(predicted.reinterpreted_batch_ndims)
    if isinstance(predicted, library.categorical + library.bernoulli):
        kind = dist.Categorical if isinstance(predicted, library.categorical) else dist.Bernoulli
        return kind(logits=predicted.logits / temperature, **unchecked)
    if type(predicted) in (dist.Normal, dist.Laplace, dist.StudentT):
        shape = [predicted.df] if isinstance(predicted, dist.StudentT) else []
        return type(predicted)(*shape, predicted.loc, predicted.scale * temperature, **unchecked)
    return predicted


def summarize(library: Library, predicted: Any) -> dict[str, Any]:
    """The variables of the ``predictions`` group: ``probs``, or ``mu`` and ``sigma``."""
    xp = library.xp
    while isinstance(predicted, library.dist.Independent):
        predicted = predicted.base_dist
    if isinstance(predicted, library.categorical):
        return {"probs": predicted.probs}
    if isinstance(predicted, library.bernoulli):
        # 1 − p would round a small probability of class 0 to nothing.
        return {"probs": library.sigmoid(xp.stack([-predicted.logits, predicted.logits], axis=-1))}
    try:
        moments = {"mu": predicted.mean, "sigma": xp.sqrt(predicted.variance)}
    except NotImplementedError:
        raise ValueError(
            f"{type(predicted).__name__} has no mean and variance to report. Draw from it with "
            f"{library.name}'s Predictive instead."
        ) from None
    return {name: xp.broadcast_to(value, predicted.shape()) for name, value in moments.items()}


def checked_class_weight(likelihood: Likelihood, class_weight: Any) -> Any:
    """None, "balanced", class → weight, or an array whose last axis runs over the classes."""
    if class_weight is None:
        return None
    if not likelihood.classifies:
        raise ValueError(
            "class_weight is for the categorical and Bernoulli likelihoods. Give sample_weight."
        )
    if isinstance(class_weight, str) and class_weight == "balanced":
        return class_weight
    by_class = isinstance(class_weight, dict)
    values = likelihood.library.numpy([*class_weight.values()] if by_class else class_weight)
    if not (values.ndim and values.dtype.kind in "iuf" and are_weights(values)):
        raise ValueError(
            'class_weight must be "balanced", or for each class a finite weight that is not '
            f"negative, not {class_weight!r}."
        )
    return class_weight if by_class else values.astype(float)


class Balanced:
    """``"balanced"`` for rows that are read anew: the counts are those of the first reading."""

    totals: Any = None


def _class_weights(xp: Any, class_weight: Any, totals: Any) -> Any:
    """``totals`` says how often each class occurs."""
    count = totals.shape[-1]
    if isinstance(class_weight, Balanced):
        totals = class_weight.totals = (
            totals if class_weight.totals is None else class_weight.totals
        )
    if isinstance(class_weight, str | Balanced):
        return xp.sum(totals, axis=-1, keepdims=True) / xp.where(totals > 0, totals, xp.inf)
    if isinstance(class_weight, dict) and set(class_weight) <= set(range(count)):
        return xp.asarray([float(class_weight.get(label, 1)) for label in range(count)])
    if isinstance(class_weight, dict) or class_weight.shape not in ((count,), totals.shape):
        raise ValueError(
            f"class_weight is {class_weight}, but the net has {count} classes, numbered from 0. "
            "Give one weight for each."
        )
    return xp.asarray(class_weight)


def _weighted(xp: Any, shares: Any, class_weight: Any, rows: Any) -> tuple[Any, Any]:
    """Soft labels tilted by their classes' weights, so that each target needs but one weight."""
    shares = shares * _class_weights(xp, class_weight, xp.sum(shares, axis=rows))
    weights = xp.sum(shares, axis=-1)
    return shares / xp.where(weights > 0, weights, 1)[..., None], weights


def _without_unit_axis(output: Any) -> Any:
    return output[:, 0] if tuple(output.shape[1:]) == (1,) else output


def _as_integers(y: Any) -> Any:
    return y if np.issubdtype(y.dtype, np.signedinteger) else y.astype(np.int32)


def _shaped(y: Any, predicted: Any, remedy: str) -> Any:
    """A column of targets, or a mask with one channel, is how losses commonly take them."""
    expected = (len(y), *predicted.shape()[1:])
    if y.shape == expected:
        return y
    if y.shape in ((*expected, 1), (len(y), 1, *expected[1:])):
        return y.reshape(expected)
    if expected == (*y.shape, 1):
        remedy = "It would broadcast in silence: build the likelihood from output[..., 0]."
    raise ValueError(f"y has shape {y.shape}, but the likelihood expects {expected}. {remedy}")


def _check_labels(y: Any, count: int, *, ignorable: bool, fractions: bool = False) -> None:
    if not isinstance(y, np.ndarray):
        return
    y = y if y.dtype.kind in "if" else y.astype(np.int64)
    wrong = (y < 0) | (y > count - 1) | ((y % 1 != 0) & (not fractions))
    if ignorable and (y != IGNORED).any():
        wrong &= y != IGNORED
    if wrong.any():
        where = tuple(np.argwhere(wrong)[0])
        raise ValueError(
            f"y has the label {y[where]} in row {where[0]}, but the net's {count} classes are "
            f"numbered 0 to {count - 1}. Renumber the labels, with {IGNORED} for any that is to be "
            "ignored, or change the net's outputs; for regression choose likelihood='gaussian'."
        )


def _check_shares(y: Any) -> None:
    if isinstance(y, np.ndarray) and (wrong := (abs(y.sum(-1) - 1) > 0.01) | (y < 0).any(-1)).any():
        raise ValueError(
            f"y has a value for each class, but those of row {np.argwhere(wrong)[0, 0]} are not "
            "probabilities that sum to one. For several labels on one input choose "
            "likelihood='bernoulli', and for regression 'gaussian'."
        )
