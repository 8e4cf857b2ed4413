"""A classifier and a regressor for tables, with scikit-learn's conventions."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import ndtr, softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from pp_bounded import evaluation as ev
from pp_bounded.evaluation._draws import check_share, draw_weights
from pp_bounded.evaluation._hdr import density, intervals
from pp_bounded.evaluation._metrics import mixture_at

from .base import BoundedEstimator
from .scaling import TargetScaling, isolated_target

_DIMS = ("chain", "draw", "input")
_NODES = 300


def _mean(draws: xr.DataArray) -> np.ndarray:
    return np.tensordot(draws["chain_weight"].values, draws.values.mean(axis=1), 1)


class BoundedClassifier(ClassifierMixin, BoundedEstimator):
    """A Bayesian MLP for labels, sampled inside a wall around each of several modes.

    Args:
        hidden_layer_sizes: The number of units in each hidden layer. By default (64, 32), and
            (32, 16, 16) for the regressor.
        activation: ``"tanh"``, ``"relu"``, ``"gelu"`` or ``"silu"``. By default ``"silu"``, and
            ``"tanh"`` for the regressor.
        prior_scale: Multiplies the prior sd of every kernel. Lower is smoother.
        beta: The wall's radius: how far the weights may go from their mode, as a root mean square
            in prior sds. By default 2. From 1.5 on, the wall is hardly ever met.
        modes: How many nets to train. Each gets one chain.
        epochs: Adam's steps for each mode, each on a batch of up to 256 rows.
        num_warmup: As for ``MCMC``, for each chain. On 1,000 rows a transition is 200 steps, or
            800 for the regressor. It grows 2.5-fold for ten times the rows, and is shorter on a
            table of over 48 inputs.
        num_samples: As for ``MCMC``.
        thinning: As for ``MCMC``.
        random_state: An integer makes the fit repeatable.
        progress_bar: Whether to show progress.

    Attributes:
        classes_: The labels, in the order of ``predict_proba``'s columns.
        input_mean_: What is subtracted from each input column.
        input_scale_: What each is then divided by.
    """

    classes_: np.ndarray
    _default_layers, _default_activation = (64, 32), "silu"

    def predict(self, X: Any) -> np.ndarray:
        """Each input's most probable label."""
        positions = self.predict_proba(X).argmax(axis=1)
        return self.classes_[positions]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The posterior predictive probabilities, (input, class)."""
        return np.concatenate([_mean(block["probs"]) for block in self._blocks(X)])

    def uncertainty(self, X: Any) -> xr.Dataset:
        """Each input's entropy, in nats: ``total``, ``aleatoric`` and ``epistemic``."""
        return self._by_input(ev.entropy, X)

    def _checked_targets(self, y: Any) -> np.ndarray:
        check_classification_targets(y)
        return y

    def _learn_targets(
        self, y: np.ndarray, inputs: np.ndarray, weights: np.ndarray, earlier: bool
    ) -> tuple[int, np.ndarray]:
        self.classes_ = np.unique(y)
        if len(self.classes_) < 2:
            raise ValueError(f"y has only one class, {y[0]}. Give examples of two or more.")
        return len(self.classes_), np.zeros(len(y))

    def _encode(self, y: np.ndarray) -> np.ndarray:
        if not (known := np.isin(y, self.classes_)).all():
            raise ValueError(f"y has the label {y[~known][0]}, which is not among classes_.")
        return np.searchsorted(self.classes_, y)

    def _predictions(self, output: np.ndarray) -> xr.Dataset:
        group = self._labelled({"probs": ((*_DIMS, "class"), softmax(output.mT, axis=-1))})
        return group.assign_coords({"class": self.classes_})

    def _simulate(self, output: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        return (output + generator.gumbel(size=output.mT.shape).mT).argmax(axis=0)

    def _describe_targets(self) -> dict[str, Any]:
        is_time = self.classes_.dtype.kind in "mM"
        classes = self.classes_.astype(np.int64) if is_time else self.classes_
        return {"classes": classes.tolist(), "dtype": self.classes_.dtype.str}

    def _restore_targets(self, description: Mapping[str, Any]) -> None:
        self.classes_ = np.array(description["classes"], description["dtype"])


class BoundedRegressor(RegressorMixin, BoundedEstimator):
    """A Bayesian MLP for one numeric target, whose noise is learned too and depends on the input.

    Its arguments are those of :class:`BoundedClassifier`. A skewed target that is never negative
    is fitted on a scale between the logarithmic and the linear, so its regions stay positive.

    Attributes:
        input_mean_: What is subtracted from each input column.
        input_scale_: What each is then divided by.
        target_mean_: The same for the target, on the scale on which it is fitted.
        target_scale_: The same for the target.
    """

    _target: TargetScaling
    _default_layers, _default_activation = (32, 16, 16), "tanh"

    @property
    def target_mean_(self) -> float:
        return self._target.mean

    @property
    def target_scale_(self) -> float:
        return self._target.scale

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean and, if asked for, the sd of a new target, noise included."""
        if not return_std:
            return np.concatenate([_mean(block["mu"]) for block in self._blocks(X)])
        parts = [(_mean(b["mu"]), ev.variance(b)["total"].values) for b in self._blocks(X)]
        mean, variance = np.concatenate(parts, axis=1)
        return mean, np.sqrt(variance)

    def uncertainty(self, X: Any) -> xr.Dataset:
        """Each input's variance: ``total``, ``aleatoric`` and ``epistemic``."""
        return self._by_input(ev.variance, X)

    def log_density(self, X: Any, y: Any) -> np.ndarray:
        """The log of the predictive density at each row's target. Its negative mean is the NLL."""
        return self._density_and_cdf(X, y)[0]

    def hdr(self, X: Any, prob: float = 0.95) -> ev.HDR:
        """Each input's smallest region that holds ``prob``, as one or more intervals."""
        check_is_fitted(self)
        if self._target.is_linear:
            return super().hdr(X, prob)
        check_share(prob)
        batch = intervals.join([self._warped_hdr(output, prob) for output in self._outputs(X)])
        inputs = xr.DataArray(np.zeros(len(batch)), {"input": np.arange(len(batch))})
        return ev.HDR._from_batch(batch, inputs, prob)

    def _outputs(self, X: Any) -> Iterator[np.ndarray]:
        return (np.minimum(o, [[np.inf], [self._target.most_noise]]) for o in super()._outputs(X))

    def _warped_hdr(self, output: np.ndarray, prob: float) -> np.ndarray:
        """From a table of each input's mixture, which is finest where most of its draws lie."""
        means, sds = output.reshape(self._num_draws, 2, -1, 1).swapaxes(0, 1)
        middle, unit = np.median(means, axis=0), np.median(sds, axis=0)
        ends = np.hstack([(means - 7 * sds).min(axis=0), (means + 7 * sds).max(axis=0)])
        low, high = np.arcsinh((ends - middle) / unit).T
        grid = middle + unit * np.sinh(np.linspace(low, high, _NODES).T)
        height, below = np.zeros_like(grid), np.zeros_like(grid)
        for mean, sd in zip(means, sds, strict=True):
            z = (grid - mean) / sd
            height += np.exp(-(z**2) / 2) / sd
            below += ndtr(z)
        nodes = (target := self._target).inverse(grid)
        # Free of units, and capped, so that the heights' squares stay in range.
        height *= np.minimum(target.slope(nodes) * (target.knee or target.scale), 1e100)
        found = density._level_set(nodes, height, np.diff(below), prob)
        return intervals.covered([found.clip(min=target.least)])

    def _density_and_cdf(self, X: Any, y: Any) -> np.ndarray:
        """Each row's log density, and the probability below its target."""
        y, parts = column_or_1d(self._checked_targets(y)), []
        check_consistent_length(X, y)
        for output in self._outputs(X):
            (own, y), (mean, sd) = np.split(y, [output.shape[-1]]), np.moveaxis(output, -2, 0)
            weights = draw_weights(self._groups["posterior"])
            log_density, below = mixture_at(self._target(own), mean, sd, weights)
            parts.append([log_density + np.log(self._target.slope(own)), below])
        return np.concatenate(parts, axis=1)

    def _checked_targets(self, y: Any) -> np.ndarray:
        return check_array(y, dtype=np.float64, ensure_2d=False, input_name="y", estimator=self)

    def _learn_targets(
        self, y: np.ndarray, inputs: np.ndarray, weights: np.ndarray, earlier: bool
    ) -> tuple[int, np.ndarray]:
        if value := isolated_target(y, weights):
            warnings.warn(
                f"The target {value:g} stands far from all the others, and counts as real. If it "
                'is a code for "not measured", leave its rows out.',
                stacklevel=3,
            )
        if earlier:
            self._target = TargetScaling.warp_for(y, inputs, weights, rounded=float)
        else:
            self._target = TargetScaling.learn(y, inputs, weights)
        return 1, self._target.rounding(y, weights)

    def _encode(self, y: np.ndarray) -> np.ndarray:
        return self._target(self._checked_targets(y))

    def _predictions(self, output: np.ndarray) -> xr.Dataset:
        mu, sigma = self._target.moments(*np.moveaxis(output, -2, 0))
        return self._labelled({"mu": (_DIMS, mu), "sigma": (_DIMS, sigma)})

    def _simulate(self, output: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        return generator.normal(*output)

    def _describe_targets(self) -> dict[str, Any]:
        return asdict(self._target)

    def _restore_targets(self, description: Mapping[str, Any]) -> None:
        self._target = TargetScaling(**description)


def _from_saved(groups: Mapping[str, xr.Dataset], description: Mapping[str, Any]) -> Any:
    """The fitted estimator that ``save`` wrote in this form."""
    kind = BoundedRegressor if description["task"] == "regression" else BoundedClassifier
    return kind._from_saved(groups, description)
