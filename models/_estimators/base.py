"""What the classifier and the regressor share: settings, scaling, fitting and storage."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, Self

import numpy as np
import xarray as xr
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from pp_bounded import evaluation as ev
from pp_bounded._arguments import one_of, positive, whole
from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded._memory import check_fits

from .net import ACTIVATIONS, TableNet

_VALUES_PER_BLOCK = 2**22
_PRIOR_DRAWS = 999
_ROWS_FOR_CONFLICT = 2000


def location_and_scale(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and sd; for a constant column, its size in place of the sd."""
    size = np.abs(values).max(axis=0)
    size = np.where(size > 0, size, 1.0)
    # In units of the size, so that squares neither overflow nor vanish.
    mean, sd = (values / size).mean(axis=0), (values / size).std(axis=0)
    return mean * size, np.where(sd > 1e-12, sd, 1.0) * size


def input_scaling(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As above, but two-valued columns get half their gap, or a rare category would be huge."""
    mean, sd = location_and_scale(x)
    low, high = x.min(axis=0), x.max(axis=0)
    two_valued = ((x == low) | (x == high)).all(axis=0)
    return mean, np.where(two_valued, np.maximum(sd, high / 2 - low / 2), sd)


class BoundedEstimator(BaseEstimator, ABC):
    """An MLP's posterior, sampled inside a wall around each of several modes."""

    _groups: dict[str, xr.Dataset]
    _net: TableNet
    n_features_in_: int

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = (32,),
        *,
        activation: str = "tanh",
        prior_scale: float = 1.0,
        beta: float | None = None,
        modes: int = 4,
        epochs: int = 400,
        num_warmup: int = 30,
        num_samples: int = 50,
        thinning: int = 1,
        random_state: int | np.random.RandomState | None = None,
        progress_bar: bool = False,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.activation = activation
        self.prior_scale = prior_scale
        self.beta = beta
        self.modes = modes
        self.epochs = epochs
        self.num_warmup = num_warmup
        self.num_samples = num_samples
        self.thinning = thinning
        self.random_state = random_state
        self.progress_bar = progress_bar

    @abstractmethod
    def _learn_targets(self, y: np.ndarray) -> int:
        """Set the attributes that describe the targets, and give the number of outputs."""

    @abstractmethod
    def _encode(self, y: np.ndarray) -> np.ndarray:
        """Targets as the net sees them."""

    @abstractmethod
    def _predictions(self, output: np.ndarray) -> xr.Dataset:
        """The ``predictions`` group for the net's output, (chain, draw, input, output)."""

    @abstractmethod
    def _simulate(self, output: np.ndarray, weights: Any, generator: Any) -> np.ndarray:
        """Encoded targets, one for each row of one draw's output."""

    @abstractmethod
    def _describe_targets(self) -> dict[str, Any]:
        """What ``_learn_targets`` found, for JSON."""

    @abstractmethod
    def _restore_targets(self, description: Mapping[str, Any]) -> None:
        """The inverse of ``_describe_targets``."""

    def _check_settings(self) -> tuple[int, ...]:
        """The hidden layers' sizes, once every setting has been checked."""
        one_of("activation", self.activation, tuple(ACTIVATIONS))
        positive("prior_scale", self.prior_scale, "1 suits most tables.")
        if self.beta is not None:
            positive("beta", self.beta, "From 1.5 on, the wall is hardly ever met.")
        for name in ("modes", "epochs", "num_warmup", "thinning"):
            whole(name, getattr(self, name))
        whole("num_samples", self.num_samples, self.thinning)
        sizes: Any = self.hidden_layer_sizes
        sizes = sizes if np.iterable(sizes) else [sizes]
        return tuple(whole("Each of hidden_layer_sizes", size) for size in sizes)

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        checkpoint: str | Path | None = None,
        executor: Executor | None = None,
    ) -> Self:
        """Train the modes and sample around them. No training row is kept.

        Args:
            X: Numbers, with one input in each row.
            y: Their targets.
            checkpoint: A folder from which a killed fit goes on, as for :func:`sample_net`. It
                needs an integer ``random_state``.
            executor: Samples the modes, as for :func:`sample_net`.
        """
        hidden = self._check_settings()
        if checkpoint is not None and not isinstance(self.random_state, numbers.Integral):
            raise ValueError("Only a fit with an integer random_state can be resumed. Set one.")
        # A fit that fails must not leave the last one's draws beside its own scaling.
        self.__dict__.pop("_groups", None)
        x, y = validate_data(self, X, y, dtype=np.float64, ensure_min_samples=2)
        net = TableNet((x.shape[1], *hidden, self._learn_targets(y)), self.activation)
        self.input_mean_, self.input_scale_ = input_scaling(x)
        # Only now, so that a loaded estimator predicts without waiting for JAX.
        from .sampling import sample_table

        self._net, self._prior_scale = net, float(self.prior_scale)
        self._seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        self._groups = sample_table(
            net,
            net.prior(self._prior_scale),
            self._scaled(x),
            self._encode(y),
            seed=self._seed,
            beta=None if self.beta is None else float(self.beta),
            modes=self.modes,
            epochs=self.epochs,
            num_warmup=self.num_warmup,
            num_samples=self.num_samples,
            thinning=self.thinning,
            progress_bar=self.progress_bar,
            checkpoint=checkpoint,
            executor=executor,
        )
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_groups")

    def to_inference_data(self, X: Any = None) -> InferenceData:
        """The draws and their diagnostics and, given inputs, each draw's ``predictions``.

        The weights are those of an :class:`MLP` on the scaled inputs and targets; a classifier
        multiplies its logits by exp(``log_gain``). Predictions are in the targets' own terms.
        """
        check_is_fitted(self)
        groups = {name: group.copy(deep=True) for name, group in self._groups.items()}
        return assemble(groups if X is None else groups | {"predictions": self._predict_draws(X)})

    def hdr(self, X: Any, prob: float = 0.95) -> Any:
        """Each input's smallest region that holds ``prob``: intervals, or a set of labels."""
        return ev.hdr(self._predict_draws(X), prob)

    def prior_conflict(self, X: Any, y: Any, **options: Any) -> ev.ConflictCheck:
        """Whether these data, such as the training data, are surprising under the prior.

        Above 2,000 rows, that many are taken at random. ``options`` go to
        :func:`pp_bounded.evaluation.prior_conflict`, whose statistics see the scaled targets, or
        the labels' positions in ``classes_``.
        """
        check_is_fitted(self)
        x, y = validate_data(self, X, y, dtype=np.float64, reset=False)
        generator, net = np.random.default_rng(self._seed), self._net
        rows = np.sort(generator.permutation(len(x))[:_ROWS_FOR_CONFLICT])
        x, y, prior = self._scaled(x[rows]), self._encode(y[rows]), net.prior(self._prior_scale)
        simulated = []
        for _ in range(_PRIOR_DRAWS):
            weights = {n: generator.normal(*prior[n], shape) for n, shape in net.shapes.items()}
            simulated.append(self._simulate(net.output(np, weights, x), weights, generator))
        if not net.is_regression:
            # Left to itself, the check could take labels for counts.
            association = ["association"] * bool(np.ptp(x, axis=0).any())
            options.setdefault("statistic", ["frequencies", *association])
        return ev.prior_conflict(np.stack(simulated)[None], y=y, x=x, **options)

    def _scaled(self, x: np.ndarray) -> np.ndarray:
        return x / self.input_scale_ - self.input_mean_ / self.input_scale_

    def _outputs(self, X: Any) -> Iterator[np.ndarray]:
        """The net's output, (chain, draw, input, output), for a block of inputs at a time."""
        check_is_fitted(self)
        x = validate_data(self, X, dtype=np.float64, reset=False)
        posterior, net = self._groups["posterior"], self._net
        weights = {name: posterior[name].values.astype(float) for name in net.shapes}
        step = max(1, _VALUES_PER_BLOCK // (self._num_draws * max(net.sizes[1:])))
        for start in range(0, len(x), step):
            with np.errstate(over="ignore", invalid="ignore"):
                output = net.output(np, weights, self._scaled(x[start : start + step]))
            # The bound leaves room for a variance.
            if not (usable := (np.abs(output) < 1e100).all(axis=(0, 1, 3))).all():
                raise ValueError(
                    f"Row {start + usable.argmin()} of X is so far from the training data that the "
                    "net overflows. Check its units."
                )
            yield output

    @property
    def _num_draws(self) -> int:
        sizes = self._groups["posterior"].sizes
        return sizes["chain"] * sizes["draw"]

    def _blocks(self, X: Any) -> Iterator[xr.Dataset]:
        """Each draw's predictions in blocks, so that a summary's memory does not grow with X."""
        return (self._predictions(output) for output in self._outputs(X))

    def _predict_draws(self, X: Any) -> xr.Dataset:
        check_is_fitted(self)
        rows = len(validate_data(self, X, reset=False))
        check_fits(
            24 * rows * self._num_draws * self._net.sizes[-1],
            f"Predictions of {self._num_draws:,} draws at {rows:,} inputs",
            "Pass a part of the inputs at a time.",
        )
        group = self._predictions(np.concatenate(list(self._outputs(X)), axis=2))
        return group.assign_coords(input=np.arange(rows))

    def _labelled(self, variables: Mapping[str, Any]) -> xr.Dataset:
        """A group with the posterior's chains, draws and weights."""
        posterior = self._groups["posterior"]
        coords = {
            name: posterior[name].variable for name in ("chain", "draw", "mode", "chain_weight")
        }
        return xr.Dataset(variables, coords, {"exact": posterior.attrs["exact"]})

    def _joined(self, parts: Iterator[xr.Dataset]) -> xr.Dataset:
        joined = xr.concat(list(parts), "input")
        return joined.assign_coords(input=np.arange(joined.sizes["input"]))

    def _to_saved(self) -> tuple[dict[str, xr.Dataset], dict[str, Any]]:
        """What ``save`` writes: groups, and a description for JSON."""
        check_is_fitted(self)
        settings = {name: np.asarray(value).tolist() for name, value in self.get_params().items()}
        if not isinstance(self.random_state, numbers.Integral):
            settings["random_state"] = None
        names = getattr(self, "feature_names_in_", None)
        description = {
            "task": self._net.task,
            "settings": settings,
            "sizes": self._net.sizes,
            "activation": self._net.activation,
            "prior_scale": self._prior_scale,
            "seed": self._seed,
            "feature_names": None if names is None else names.tolist(),
            "targets": self._describe_targets(),
        }
        scaling = {"mean": ("feature", self.input_mean_), "scale": ("feature", self.input_scale_)}
        return self._groups | {"input_scaling": xr.Dataset(scaling)}, description

    @classmethod
    def _from_saved(cls, groups: Mapping[str, xr.Dataset], description: Mapping[str, Any]) -> Self:
        self = cls(**description["settings"])
        if isinstance(self.hidden_layer_sizes, list):
            self.hidden_layer_sizes = tuple(self.hidden_layer_sizes)
        self._net = TableNet(tuple(description["sizes"]), description["activation"])
        self._prior_scale, self._seed = description["prior_scale"], description["seed"]
        self.n_features_in_ = self._net.sizes[0]
        if description["feature_names"] is not None:
            self.feature_names_in_ = np.array(description["feature_names"], object)
        self._groups = dict(groups)
        scaling = self._groups.pop("input_scaling")
        self.input_mean_, self.input_scale_ = scaling["mean"].values, scaling["scale"].values
        self._restore_targets(description["targets"])
        return self
