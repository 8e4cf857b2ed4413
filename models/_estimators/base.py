"""What the classifier and the regressor share: settings, fitting, predicting and storage."""

import numbers
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, Self

import numpy as np
import xarray as xr
from sklearn.base import BaseEstimator, is_regressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from pp_bounded import evaluation as ev
from pp_bounded._arguments import one_of, positive, whole
from pp_bounded._io import migrations
from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded._memory import check_fits
from pp_bounded.evaluation._convergence import DRIFTING

from .net import ACTIVATIONS, PRIOR_MEANS, TableNet
from .scaling import Input, Moments

_VALUES_PER_BLOCK = 2**22
_PRIOR_DRAWS = 999
_ROWS_FOR_CONFLICT = 2000
_ROWS_FOR_MIXING = 100
_LEAST_DRAWS_FOR_MIXING = 8
_NUMBERS: dict[str, Any] = {"dtype": np.float64, "ensure_all_finite": "allow-nan"}


def _merged(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One of each set of equal rows, in an order of their own, and the set's summed weight.

    So a fit depends neither on the rows' order, nor on whether they are repeated or weighted.
    """
    table = np.ascontiguousarray(np.column_stack([x, np.unique(y, return_inverse=True)[1]]))
    keys = table.view(np.dtype((np.void, table.strides[0]))).ravel()
    _, first, codes = np.unique(keys, return_index=True, return_inverse=True)
    return first, np.bincount(codes, weights)


def unmixed_chains(region: xr.Dataset) -> str:
    """A sentence on the chains that have not mixed, or nothing if all have."""
    if not (poor := np.flatnonzero(region["r_hat"] > DRIFTING)).size:
        return ""
    return (
        f"{len(poor)} of {region.sizes['chain']} chains have not mixed: the predictions of mode(s) "
        f"{', '.join(map(str, poor + 1))} still drift, with an R-hat of up to "
        f"{float(region['r_hat'].max()):.2f}."
    )


class BoundedEstimator(BaseEstimator, ABC):
    """An MLP's posterior, sampled inside a wall around each of several modes."""

    _groups: dict[str, xr.Dataset]
    _net: TableNet
    _inputs: Input
    _default_layers: tuple[int, ...]
    _default_activation: str
    n_features_in_: int

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] | None = None,
        *,
        activation: str | None = None,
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

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    @abstractmethod
    def _checked_targets(self, y: Any) -> np.ndarray:
        """Targets of the right kind, or an error."""

    @abstractmethod
    def _learn_targets(
        self, y: np.ndarray, inputs: np.ndarray, weights: np.ndarray, earlier: bool
    ) -> tuple[int, np.ndarray]:
        """Set the targets' attributes, without tails or rounding if ``earlier``.

        Gives the number of outputs, and the variance that rounding adds to each encoded target.
        """

    @abstractmethod
    def _encode(self, y: np.ndarray) -> np.ndarray:
        """Targets as the net sees them."""

    @abstractmethod
    def _predictions(self, output: np.ndarray) -> xr.Dataset:
        """The ``predictions`` group for the net's output, (chain, draw, output, input)."""

    @abstractmethod
    def _simulate(self, output: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """Encoded targets, one for each row of one draw's output."""

    @abstractmethod
    def _describe_targets(self) -> dict[str, Any]:
        """What ``_learn_targets`` found, for JSON."""

    @abstractmethod
    def _restore_targets(self, description: Mapping[str, Any]) -> None:
        """The inverse of ``_describe_targets``."""

    def _check_settings(self) -> tuple[tuple[int, ...], str]:
        """The hidden layers' sizes and the activation, once every setting has been checked."""
        activation = self._default_activation if self.activation is None else self.activation
        one_of("activation", activation, tuple(ACTIVATIONS))
        positive("prior_scale", self.prior_scale, "1 suits most tables.")
        if self.beta is not None:
            positive("beta", self.beta, "From 1.5 on, the wall is hardly ever met.")
        for name in ("modes", "epochs", "num_warmup", "thinning"):
            whole(name, getattr(self, name))
        whole("num_samples", self.num_samples, self.thinning)
        sizes: Any = self.hidden_layer_sizes
        sizes = self._default_layers if sizes is None else sizes if np.iterable(sizes) else [sizes]
        return tuple(whole("Each of hidden_layer_sizes", size) for size in sizes), activation

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        checkpoint: str | Path | None = None,
        executor: Executor | None = None,
    ) -> Self:
        """Train the modes and sample around them. No training row is kept.

        A ``ConvergenceWarning`` says when a chain has not mixed.

        Args:
            X: Numbers, with one input in each row, and NaN where a value is missing.
            y: Their targets.
            sample_weight: One for each row, which multiplies its log likelihood: a weight of 2
                counts as two such rows.
            checkpoint: A folder that keeps each finished mode, so that a killed fit goes on from
                there. It needs an integer ``random_state``.
            executor: Samples the modes, as for :func:`sample_net`.
        """
        hidden, activation = self._check_settings()
        if checkpoint is not None and not isinstance(self.random_state, numbers.Integral):
            raise ValueError("Only a fit with an integer random_state can be resumed. Set one.")
        # A fit that fails must not leave the last one's draws beside its own scaling.
        self.__dict__.pop("_groups", None)
        # Only now, so that a loaded estimator predicts without waiting for JAX.
        from .sampling import Rows, Settings, has_earlier_scaling, sample_table

        earlier = has_earlier_scaling(checkpoint)
        x, y, weights = self._training_rows(X, y, sample_weight, earlier)
        if earlier:
            self._inputs = Input.from_group(migrations.earlier_scaling(x, weights, Moments.of))
        else:
            self._inputs = Input.learn(x, weights)
        blocks = np.array_split(x, 1 + x.size // _VALUES_PER_BLOCK)
        inputs = np.concatenate([self._inputs(block).astype(np.float32) for block in blocks])
        outputs, rounding = self._learn_targets(y, inputs, weights, earlier)
        self._net = TableNet((inputs.shape[1], *hidden, outputs), activation)
        self._seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        variance = np.average(np.einsum("ij,ij->i", inputs, inputs), weights=weights)
        settings = Settings(
            self._net.prior_sds(float(self.prior_scale), max(float(variance), 1)),
            beta=2.0 if self.beta is None else float(self.beta),
            modes=self.modes,
            epochs=self.epochs,
            num_warmup=self.num_warmup,
            num_samples=self.num_samples,
            thinning=self.thinning,
            seed=self._seed,
        )
        self._groups = sample_table(
            self._net,
            Rows(inputs, self._encode(y), weights, rounding),
            settings,
            progress_bar=self.progress_bar,
            checkpoint=checkpoint,
            executor=executor,
        )
        self._judge_mixing(inputs[:: 1 + len(inputs) // _ROWS_FOR_MIXING])
        return self

    def _training_rows(
        self, X: Any, y: Any, sample_weight: Any, earlier: bool
    ) -> tuple[np.ndarray, ...]:
        x, y = validate_data(self, X, y, ensure_min_samples=2, **_NUMBERS)
        weights = _check_sample_weight(sample_weight, x, dtype=np.float64, ensure_non_negative=True)
        if not weights.any():
            raise ValueError("sample_weight is zero for every row. Give some row a weight.")
        y = self._checked_targets(y)
        if earlier:
            weights = migrations.earlier_weights(y, weights, is_regressor(self))
        rows, weights = _merged(x, y, weights)
        rows, weights = rows[weights > 0], weights[weights > 0]
        return x[rows], y[rows], weights

    def _judge_mixing(self, inputs: np.ndarray) -> None:
        """Each chain's R-hat is the median over the predictions for these inputs."""
        region = self._groups["region"]
        region["r_hat"] = ("chain", np.full(region.sizes["chain"], np.nan))
        if self._groups["posterior"].sizes["draw"] >= _LEAST_DRAWS_FOR_MIXING:
            draws = self._predictions(self._net.output(np, self._weights(), inputs))
            r_hat = ev.convergence(draws)["r_hat"].values.reshape(region.sizes["chain"], -1)
            region["r_hat"] = ("chain", np.median(r_hat, axis=1))
        if finding := unmixed_chains(region):
            advice = "Raise num_warmup and num_samples."
            warnings.warn(f"{finding} {advice}", ConvergenceWarning, stacklevel=3)

    @property
    def input_mean_(self) -> np.ndarray:
        return self._inputs.origin[: self.n_features_in_]

    @property
    def input_scale_(self) -> np.ndarray:
        return self._inputs.unit[: self.n_features_in_]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_groups")

    def to_inference_data(self, X: Any = None) -> InferenceData:
        """The draws and their diagnostics and, given inputs, each draw's ``predictions``.

        The weights act on the scaled inputs and targets. Predictions are in the targets' own terms:
        a regressor's ``mu`` and ``sigma`` are the mean and sd of a new target under each draw.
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
        x, y = validate_data(self, X, y, reset=False, **_NUMBERS)
        generator, net, scale = np.random.default_rng(self._seed), self._net, self._groups["scale"]
        rows = np.sort(generator.permutation(len(x))[:_ROWS_FOR_CONFLICT])
        x, y = self._inputs(x[rows]), self._encode(y[rows])
        sds = {name: scale[name].values[0] if name in scale else 0 for name in net.shapes}
        simulated = []
        for _ in range(_PRIOR_DRAWS):
            weights = {
                name: generator.normal(PRIOR_MEANS.get(name, 0), sds[name], shape)
                for name, shape in net.shapes.items()
            }
            simulated.append(self._simulate(net.output(np, weights, x), generator))
        if not net.is_regression:
            # Left to itself, the check could take labels for counts.
            association = ["association"] * bool(np.ptp(x, axis=0).any())
            options.setdefault("statistic", ["frequencies", *association])
        return ev.prior_conflict(np.stack(simulated)[None], y=y, x=x, **options)

    def _weights(self) -> dict[str, np.ndarray]:
        posterior = self._groups["posterior"]
        return {name: posterior[name].values.astype(float) for name in self._net.shapes}

    def _outputs(self, X: Any) -> Iterator[np.ndarray]:
        """The net's output, (chain, draw, output, input), for a block of inputs at a time."""
        check_is_fitted(self)
        x = validate_data(self, X, reset=False, **_NUMBERS)
        weights, net = self._weights(), self._net
        step = max(1, _VALUES_PER_BLOCK // (self._num_draws * max(*net.sizes[1:], 16)))
        for start in range(0, len(x), step):
            with np.errstate(over="ignore", invalid="ignore"):
                output = net.output(np, weights, self._inputs(x[start : start + step]))
            # The bound leaves room for a variance.
            if not (usable := (np.abs(output) < 1e100).all(axis=(0, 1, 2))).all():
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
        """The same for all the inputs at once."""
        check_is_fitted(self)
        rows = len(validate_data(self, X, reset=False, **_NUMBERS))
        check_fits(
            24 * rows * self._num_draws * max(self._net.sizes[-1], 3),
            f"Predictions of {self._num_draws:,} draws at {rows:,} inputs",
            "Pass a part of the inputs at a time.",
        )
        group = self._predictions(np.concatenate(list(self._outputs(X)), axis=-1))
        return group.assign_coords(input=np.arange(rows))

    def _labelled(self, variables: Mapping[str, Any]) -> xr.Dataset:
        """A group with the posterior's chains, draws and weights."""
        posterior = self._groups["posterior"]
        coords = {
            name: posterior[name].variable for name in ("chain", "draw", "mode", "chain_weight")
        }
        return xr.Dataset(variables, coords, {"exact": posterior.attrs["exact"]})

    def _by_input(self, summary: Callable[[xr.Dataset], xr.Dataset], X: Any) -> xr.Dataset:
        joined = xr.concat([summary(block) for block in self._blocks(X)], "input")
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
            "least_noise": self._net.least_noise,
            "seed": self._seed,
            "feature_names": None if names is None else names.tolist(),
            "targets": self._describe_targets(),
        }
        return self._groups | {"input_scaling": self._inputs.to_group()}, description

    @classmethod
    def _from_saved(cls, groups: Mapping[str, xr.Dataset], description: Mapping[str, Any]) -> Self:
        self = cls(**description["settings"])
        if isinstance(self.hidden_layer_sizes, list):
            self.hidden_layer_sizes = tuple(self.hidden_layer_sizes)
        sizes, activation = tuple(description["sizes"]), description["activation"]
        self._net = TableNet(sizes, activation, description["least_noise"])
        self._seed, self._groups = description["seed"], dict(groups)
        self._inputs = Input.from_group(self._groups.pop("input_scaling"))
        self.n_features_in_ = int(self._inputs.column.max()) + 1
        if description["feature_names"] is not None:
            self.feature_names_in_ = np.array(description["feature_names"], object)
        self._restore_targets(description["targets"])
        return self
