"""A classifier and a regressor for tables, with scikit-learn's conventions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import check_array
from sklearn.utils.multiclass import check_classification_targets

from pp_bounded import evaluation as ev

from .base import BoundedEstimator, location_and_scale
from .net import noise_sd

_DIMS = ("chain", "draw", "input")


def _mean(draws: xr.DataArray) -> np.ndarray:
    return np.tensordot(draws["chain_weight"].values, draws.values.mean(axis=1), 1)


class BoundedClassifier(ClassifierMixin, BoundedEstimator):
    """A Bayesian MLP for labels, sampled inside a wall around each of several modes.

    Args:
        hidden_layer_sizes: The number of units in each hidden layer.
        activation: ``"tanh"``, ``"relu"``, ``"gelu"`` or ``"silu"``.
        prior_scale: Multiplies the prior sd of every kernel. Lower is smoother.
        beta: The wall's radius: how far the weights may go from their mode, as a root mean square
            in prior sds. By default twice the modes' own length, or 1 for the regressor. From 1.5
            on, the wall is hardly ever met.
        modes: How many nets to train. Each gets one chain.
        epochs: Adam's steps for each mode, each on all the rows.
        num_warmup: As for ``MCMC``, for each chain. A transition is 32 gradients on all the rows,
            or 64 for the regressor.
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

    def predict(self, X: Any) -> np.ndarray:
        """Each input's most probable label."""
        positions = self.predict_proba(X).argmax(axis=1)
        return self.classes_[positions]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The posterior predictive probabilities, (input, class)."""
        return np.concatenate([_mean(block["probs"]) for block in self._blocks(X)])

    def uncertainty(self, X: Any) -> xr.Dataset:
        """Each input's entropy, in nats: ``total``, ``aleatoric`` and ``epistemic``."""
        return self._joined(map(ev.entropy, self._blocks(X)))

    def _learn_targets(self, y: np.ndarray) -> int:
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        if len(self.classes_) < 2:
            raise ValueError(f"y has only one class, {y[0]}. Give examples of two or more.")
        return len(self.classes_)

    def _encode(self, y: np.ndarray) -> np.ndarray:
        if not (known := np.isin(y, self.classes_)).all():
            raise ValueError(f"y has the label {y[~known][0]}, which is not among classes_.")
        return np.searchsorted(self.classes_, y)

    def _predictions(self, output: np.ndarray) -> xr.Dataset:
        group = self._labelled({"probs": ((*_DIMS, "class"), softmax(output, axis=-1))})
        return group.assign_coords({"class": self.classes_})

    def _simulate(self, output: np.ndarray, weights: Any, generator: Any) -> np.ndarray:
        return (output + generator.gumbel(size=output.shape)).argmax(axis=-1)

    def _describe_targets(self) -> dict[str, Any]:
        is_time = self.classes_.dtype.kind in "mM"
        classes = self.classes_.astype(np.int64) if is_time else self.classes_
        return {"classes": classes.tolist(), "dtype": self.classes_.dtype.str}

    def _restore_targets(self, description: Mapping[str, Any]) -> None:
        self.classes_ = np.array(description["classes"], description["dtype"])


class BoundedRegressor(RegressorMixin, BoundedEstimator):
    """A Bayesian MLP for one numeric target, whose Gaussian noise is learned too.

    Its arguments are those of :class:`BoundedClassifier`.

    Attributes:
        input_mean_: What is subtracted from each input column.
        input_scale_: What each is then divided by.
        target_mean_: The same for the target.
        target_scale_: The same for the target.
    """

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean and, if asked for, the sd of a new target, noise included."""
        if not return_std:
            return np.concatenate([_mean(block["mu"]) for block in self._blocks(X)])
        parts = [(_mean(b["mu"]), ev.variance(b)["total"].values) for b in self._blocks(X)]
        mean, variance = np.concatenate(parts, axis=1)
        return mean, np.sqrt(variance)

    def uncertainty(self, X: Any) -> xr.Dataset:
        """Each input's variance: ``total``, ``aleatoric`` and ``epistemic``."""
        return self._joined(map(ev.variance, self._blocks(X)))

    def _learn_targets(self, y: np.ndarray) -> int:
        self.target_mean_, self.target_scale_ = map(float, location_and_scale(self._numbers(y)))
        return 1

    def _numbers(self, y: np.ndarray) -> np.ndarray:
        return check_array(y, dtype=np.float64, ensure_2d=False, input_name="y", estimator=self)

    def _encode(self, y: np.ndarray) -> np.ndarray:
        return (self._numbers(y) - self.target_mean_) / self.target_scale_

    def _predictions(self, output: np.ndarray) -> xr.Dataset:
        mu = self.target_mean_ + self.target_scale_ * output[..., 0]
        sigma = self.target_scale_ * self._groups["posterior"]["sigma"].values.astype(float)
        return self._labelled(
            {"mu": (_DIMS, mu), "sigma": (_DIMS, sigma[..., None].repeat(mu.shape[-1], axis=-1))}
        )

    def _simulate(self, output: np.ndarray, weights: Any, generator: Any) -> np.ndarray:
        return generator.normal(output[:, 0], noise_sd(np, weights))

    def _describe_targets(self) -> dict[str, Any]:
        return {"mean": self.target_mean_, "scale": self.target_scale_}

    def _restore_targets(self, description: Mapping[str, Any]) -> None:
        self.target_mean_, self.target_scale_ = description["mean"], description["scale"]


def _from_saved(groups: Mapping[str, xr.Dataset], description: Mapping[str, Any]) -> Any:
    """The fitted estimator that ``save`` wrote in this form."""
    kind = BoundedRegressor if description["task"] == "regression" else BoundedClassifier
    return kind._from_saved(groups, description)
