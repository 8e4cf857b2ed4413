"""A net, a prior and a likelihood as a probabilistic model, written once for both back ends."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from inspect import Signature
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import cloudpickle
import numpy as np

from pp_bounded._arguments import whole

from . import likelihoods, outputs
from .data import Data, Inputs, as_rows, inputs_of
from .layers import belongs, check_layers
from .library import Library
from .mode import (
    CALIBRATION,
    NOISE_SITE,
    OBSERVED_SITE,
    PLATE,
    Arrays,
    Mode,
    check_arrays,
    count_of,
)
from .priors import DefaultPrior, Moments, Prior, Site, check_prior

STANDARD_NORMAL = DefaultPrior()


class Net(Protocol):
    """A net as a pure function of named arrays."""

    @property
    def sites(self) -> Mapping[str, Site]:
        """The arrays that are weights."""

    @property
    def aliases(self) -> Mapping[str, str]:
        """Each name by which ``layers`` may choose a site → that site."""

    @property
    def default_sites(self) -> Collection[str]:
        """Those that are sampled unless ``layers`` says otherwise."""

    @property
    def optional(self) -> Collection[str]:
        """Frozen arrays, such as integer buffers, that a mode or a format 1 file may lack."""

    @property
    def signature(self) -> Signature: ...

    def has_channels_first(self, ndim: int) -> bool:
        """Whether, by its library's custom, an output with so many axes may have them first."""

    def __call__(self, arrays: Arrays, inputs: Inputs, /) -> Any:
        """The output on a batch, in evaluation mode."""

    def before_activation(self, arrays: Arrays, inputs: Inputs) -> Any:
        """What the net's last softmax or sigmoid was given; None if that cannot be found."""


@dataclass
class Cut:
    """A net in two parts, of which only the upper has sampled weights.

    Attributes:
        below: From frozen arrays and a batch to a list of features, each with a row for each
            input. None for a batch on which the net takes another path.
        above: From weights, frozen arrays and those features to the output.
        model: The model of the upper part, once there is one.
    """

    below: Callable[[Arrays, Inputs], list[Any] | None]
    above: Callable[[Arrays, Arrays, Any], Any]
    model: Any = None


AnyNet = TypeVar("AnyNet", bound=Net)


@dataclass(frozen=True, eq=False, repr=False)
class BaseModel(ABC, Generic[AnyNet]):
    """``sigma`` is None, a float, or the back end's distribution under which it is learned.

    A model with a ``_head`` takes the features of a :class:`Cut` as its inputs.
    """

    _library: ClassVar[Library]

    _network: AnyNet
    _values: Arrays
    likelihood: Any
    sigma: Any
    prior: Prior
    layers: Any
    batch_size: int | None
    class_weight: Any
    class_axis: int | None
    _observed: outputs.Observed = field(default_factory=outputs.Observed)
    _head: Callable[[Arrays, Arrays, Any], Any] | None = None
    _moments: dict[str, Moments] = field(init=False)
    _compiled: dict[Any, Any] = field(init=False, default_factory=dict)

    @classmethod
    def _of(cls, network: AnyNet, values: Arrays, likelihood: Any, sigma: Any, **rest: Any) -> Self:
        """The model for ``as_model``'s arguments."""
        library, like = cls._library, values[next(iter(network.sites))]
        check_finite(library, values, network.sites, "The net")
        zero = cls._cast(0.0, like)
        sigma = likelihoods.checked_noise(
            likelihoods.likelihood_of(library, likelihood), sigma, zero
        )
        learned = {}
        if not isinstance(sigma, float | None):
            learned[NOISE_SITE] = cls._cast(likelihoods.initial_noise(library, sigma), like)
        if clash := sorted({OBSERVED_SITE, PLATE, CALIBRATION, *learned} & set(values)):
            raise ValueError(
                f"The model needs the name {clash[0]!r} itself. Rename the net's array."
            )
        return cls(network, values | learned, likelihood, sigma, **rest)

    def __post_init__(self) -> None:
        check_prior(self.prior, "prior")
        if self.batch_size is not None:
            whole("batch_size", self.batch_size)
        if self.class_axis is not None:
            if self.likelihood != "categorical":
                raise ValueError("class_axis is for the categorical likelihood. Leave it out.")
            if not isinstance(self.class_axis, int) or not self.class_axis:
                raise ValueError(f"class_axis must be such as 1 or -1, not {self.class_axis!r}.")
        network, chosen = self._network, set(self._network.default_sites)
        if self.layers is not None:
            layers = (self.layers,) if isinstance(self.layers, str) else tuple(self.layers)
            if not layers:
                raise ValueError("layers is empty. Name a layer, or leave it out to sample all.")
            check_layers(layers, network.aliases, "layers")
            chosen = {s for n, s in network.aliases.items() if any(belongs(n, k) for k in layers)}
            object.__setattr__(self, "layers", layers)
        sites = {name: site for name, site in network.sites.items() if name in chosen}
        object.__setattr__(self, "_moments", self.prior._moments(sites))
        class_weight = likelihoods.checked_class_weight(self._likelihood, self.class_weight)
        object.__setattr__(self, "class_weight", class_weight)

    def __call__(
        self, x: Any, y: Any = None, *, sample_weight: Any = None, frozen: Arrays | None = None
    ) -> None:
        """Run the model. ``frozen`` stands in for the model's own, as in another mode.

        Only a run with targets is subsampled, so that ``Predictive`` covers every input.
        """
        frozen, checked = self._checked_frozen(frozen, "frozen"), isinstance(x, Data)
        data = x if checked else self._weighted(self._read(x, y, scan=False), sample_weight)
        self._run(data, frozen, None if data.y is None else self.batch_size, checked=checked)

    @property
    def weights(self) -> Arrays:
        """Site → present value of all that is sampled: a sampler's ``center``."""
        return {name: value for name, value in self._values.items() if self._is_sampled(name)}

    @property
    def frozen(self) -> Arrays:
        """Name → present value of the unsampled layers, and of buffers such as BatchNorm's."""
        return {name: value for name, value in self._values.items() if not self._is_sampled(name)}

    @property
    def mode(self) -> Mode:
        """``weights`` and ``frozen`` together."""
        return Mode(self.weights, self.frozen)

    def replace(self, **changes: Any) -> Self:
        """A copy with another ``prior``, ``batch_size``, ``layers``, ``class_weight`` or ``mode``.

        It shares this model's arrays.
        """
        if unknown := sorted(
            set(changes) - {"prior", "batch_size", "layers", "class_weight", "mode"}
        ):
            raise TypeError(
                "replace takes prior, batch_size, layers, class_weight and mode, not "
                f"{', '.join(unknown)}. Call as_model again for anything else."
            )
        if "mode" in changes:
            weights, frozen = self._checked_mode(changes.pop("mode"), "mode")
            changes["_values"] = self._values | weights | frozen
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        likelihood = getattr(self.likelihood, "__name__", self.likelihood)
        return (
            f"NetModel(weights=<{count_of(self.weights)}>, frozen=<{count_of(self.frozen)}>, "
            f"likelihood={likelihood!r}, prior={self.prior}, batch_size={self.batch_size})"
        )

    def __getstate__(self) -> bytes:
        # Plain pickle refuses what nets commonly hold: lambdas, jax.nn.relu, a notebook's classes.
        return cloudpickle.dumps(self.__dict__ | {"_compiled": {}})

    def __setstate__(self, state: bytes) -> None:
        self.__dict__.update(cloudpickle.loads(state))

    # What a back end supplies.

    @staticmethod
    @abstractmethod
    def _cast(value: Any, like: Any) -> Any:
        """``value`` with the type and on the device of one of the net's arrays."""

    @abstractmethod
    def _read(self, x: Any, y: Any, *, scan: bool = True) -> Data:
        """Data in any form that the back end takes. Without ``scan``, NaN may go unnoticed."""

    @abstractmethod
    def _placed(self, data: Data, predicted: Any) -> Data:
        """The data in the types and places from which batches are taken fastest."""

    @abstractmethod
    def _jit(self, function: Callable[..., Any]) -> Any:
        """``function(self, …)`` for repeated calls that need no gradient."""

    @abstractmethod
    def _dry_run(self, function: Callable[[], Any]) -> Any:
        """Call it for its checks and its result's shapes, if possible without computing."""

    @abstractmethod
    def _trial(self, method: Callable[..., Any], inputs: Inputs) -> Callable[[Arrays], Any]:
        """A function from arrays to what a method of the net gives on a few rows like ``inputs``.

        It takes and gives NumPy's arrays, even while JAX is tracing.
        """

    @abstractmethod
    def _summaries(
        self, draws: Arrays, frozen: Arrays, inputs: Inputs, visit: Any = None
    ) -> tuple[Arrays, dict[str, Any]]:
        """What each of some stacked draws predicts, (draw, input, …), with frozen layers run once.

        A draw may have frozen arrays of its own. The second result is ``visit(name, input)`` of
        each layer of the last draw, as ``LayerInput`` describes.
        """

    def _summary(self, draw: Arrays, frozen: Arrays, inputs: Inputs) -> Arrays:
        return likelihoods.summarize(self._library, self._targets(draw, frozen | draw, inputs))

    @abstractmethod
    def _unused_sites(self, data: Data) -> list[str]:
        """The sampled arrays to which no gradient of the output leads."""

    @abstractmethod
    def _pullback(self, weights: Arrays, frozen: Arrays, inputs: Inputs) -> tuple[Any, Any]:
        """The logits, and a function from a cotangent of them to the weights' gradient."""

    @abstractmethod
    def _cut(self, frozen: Arrays, batch: Inputs) -> Cut | None:
        """The net cut above its frozen layers, for batches of this size, if that can be done."""

    @abstractmethod
    def _normalizing(self) -> Self | None:
        """This model with BatchNorm on each batch's own statistics; None if it has no such form."""

    @abstractmethod
    def _statistics(self, mode: Mode, inputs: Any, batches: np.ndarray) -> Arrays:
        """The mode's frozen arrays, with BatchNorm's statistics averaged over these batches.

        Unlike running averages, they owe nothing to earlier weights, however short the run.
        """

    @property
    @abstractmethod
    def _learns_statistics(self) -> bool:
        """Whether training from a mode updates BatchNorm."""

    def _arrays(self, weights: Arrays, frozen: Arrays) -> Arrays:
        return frozen | weights

    # The statements of the model.

    def _run(
        self,
        data: Data,
        frozen: Arrays,
        batch_size: int | None,
        *,
        checked: bool = True,
        network: Any = None,
    ) -> None:
        """Training shares these, with a ``network`` of its own, so that it has the same density."""
        library, weights = self._library, {}
        for name, (mean, sd) in self._moments.items():
            like = self._values[name]
            flat = math.isinf(sd)
            prior = library.dist.Normal(
                self._cast(mean, like), 1.0 if flat else sd, validate_args=False
            ).expand(like.shape)
            weights[name] = library.sample(name, (prior.mask(False) if flat else prior).to_event())
        if self._learns_noise:
            weights[NOISE_SITE] = library.sample(NOISE_SITE, self.sigma)

        if batch_size is not None and batch_size >= data.size:
            batch_size = None
        with library.plate(data.size, batch_size) as indices:
            rows = slice(None) if batch_size is None and len(indices) == data.size else indices
            inputs = self._placed(Data(data.inputs), None).inputs.take(rows)
            unchecked = None if checked else data.y
            predicted = self._targets(weights, frozen, inputs, y=unchecked, network=network)
            if unchecked is not None:
                data = self._placed(self._with_targets(data, predicted), predicted)
            y, counts = (None if part is None else part[rows] for part in (data.y, data.weights))
            self._observe(predicted, y, counts)

    def _observe(self, predicted: Any, y: Any, weights: Any) -> None:
        library, xp = self._library, self._library.xp
        if weights is None:
            library.sample(OBSERVED_SITE, predicted.to_event(len(predicted.batch_shape) - 1), obs=y)
            return
        # As much as can be goes through the site's scale, which the Fisher curvature understands.
        largest = xp.max(xp.reshape(weights, (len(y), -1)), axis=1)
        scale = xp.where(largest > 0, largest, 1)
        rest = weights / xp.reshape(scale, (-1,) + (1,) * (weights.ndim - 1))
        score = partial(self._log_likelihood, predicted, weights=rest)
        with library.scale(scale):
            scored = library.scored(self._likelihood.like(predicted, y), score)
            library.sample(OBSERVED_SITE, scored, obs=y)

    def _log_likelihood(self, predicted: Any, y: Any, weights: Any) -> Any:
        """Of each row."""
        xp = self._library.xp
        values = (
            predicted.log_prob(y) if weights is None else self._likelihood.log_prob(predicted, y)
        )
        if weights is not None:
            values = values * xp.reshape(
                weights, weights.shape + (1,) * (values.ndim - weights.ndim)
            )
        return values if values.ndim == 1 else xp.sum(xp.reshape(values, (len(y), -1)), axis=1)

    def _targets(
        self, weights: Arrays, frozen: Arrays, x: Any, *, y: Any = None, network: Any = None
    ) -> Any:
        """The targets' distribution under one setting of the net. ``y`` may show the class axis."""
        inputs = inputs_of(self._library, self._network.signature, x)[0]
        sigma = weights[NOISE_SITE] if self._learns_noise else self.sigma
        output = self._output(weights, frozen, inputs, y=y, network=network)
        predicted = self._likelihood.distribution(output, sigma)
        if tuple(predicted.batch_shape[:1]) != (inputs.rows,):
            raise ValueError(
                f"The likelihood's batch shape is {tuple(predicted.batch_shape)}, but it must "
                f"start with the number of inputs, {inputs.rows}. Keep the first axis of the net's "
                "output."
            )
        if CALIBRATION in frozen:
            return likelihoods.tempered(self._library, predicted, frozen[CALIBRATION])
        return predicted

    def _output(
        self, weights: Arrays, frozen: Arrays, inputs: Inputs, *, y: Any = None, network: Any = None
    ) -> Any:
        """The net's output; of a classifier, the logits, with the classes last."""
        if self._head is not None:
            return self._head(weights, {name: frozen[name] for name in self.frozen}, inputs.args)
        network, observed = network or self._network, self._observed
        arrays = self._arrays(weights, frozen)
        if observed.inputs is None:
            observed.inputs = outputs.outline(inputs)
        if observed.activation is None and self._likelihood.classifies:
            self._find_activation(inputs)
        output = network.before_activation(arrays, inputs) if observed.bypassed else None
        if output is None:
            output = network(arrays, inputs)
            if isinstance(self.likelihood, str):
                _check_array(output)
            if observed.activation not in (None, "none"):
                output = outputs.inverted(self._library, str(observed.activation), output)
        if self.likelihood != "categorical" or output.ndim < 3:
            return output
        if y is not None and self.class_axis is None:
            found = outputs.class_axis_from(tuple(output.shape), self._values_or_tracer(y))
            if found and found != observed.class_axis:
                observed.class_axis = found
                self._compiled.clear()
        return self._library.xp.moveaxis(output, self._class_axis(output.shape), -1)

    def _class_axis(self, shape: tuple[int, ...]) -> int:
        if self.class_axis and not -len(shape) < self.class_axis < len(shape):
            raise ValueError(
                f"class_axis is {self.class_axis}, but the net's output has shape {tuple(shape)}. "
                "Name one of its axes after the first."
            )
        first = self._network.has_channels_first(len(shape))
        known = self.class_axis or self._observed.class_axis
        return known or outputs.usual_class_axis(shape, self._network.sites, channels_first=first)

    def _find_activation(self, inputs: Inputs) -> None:
        network, observed = self._network, self._observed
        if any(self._library.known(value) is None for value in self._values.values()):
            return
        values, run = self._library.on_host(self._values), self._trial(network, inputs)
        activation = outputs.last_activation(
            lambda arrays: _check_array(run(arrays)),
            values,
            partial(outputs.shaken, values, network.sites),
            categorical=self.likelihood == "categorical",
        )
        if activation != "none":
            before, shaken = self._trial(network.before_activation, inputs), outputs.shaken
            pairs = ((before(a), run(a)) for a in (values, next(shaken(values, network.sites))))
            observed.bypassed = all(
                logits is not None and outputs.are_logits_of(activation, logits, output)
                for logits, output in pairs
            )
        observed.activation = activation

    # Checks of data, modes and the net.

    def _labelled(
        self, x: Any, y: Any, name: str, sample_weight: Any = None, *, weighted: bool = True
    ) -> Data:
        """Data whose targets fit the likelihood. Unless ``weighted``, each counts once or never."""
        if isinstance(x, Data):
            return x
        data = self._read(x, y)
        if data.y is None:
            raise ValueError(
                f"{name} has no targets. Give y, or batches that end with them or name them labels."
            )
        data = self._weighted(data, sample_weight) if weighted else data._replace(weights=None)
        found = []

        def check() -> None:
            predicted = self._targets(*self.mode, data.inputs.take(slice(2)), y=data.y)
            found.extend([self._with_targets(data, predicted, weighted=weighted), predicted])

        self._dry_run(check)
        return self._placed(*found)

    def _weighted(self, data: Data, sample_weight: Any) -> Data:
        if sample_weight is None:
            return data
        if data.weights is not None:
            raise ValueError("The loader's sampler weighs the rows already. Drop sample_weight.")
        weights = as_rows(self._library, sample_weight, "sample_weight")
        known = self._library.known(weights)
        if tuple(weights.shape) != (data.size,) or not (
            known is None or likelihoods.are_weights(known)
        ):
            raise ValueError(
                f"sample_weight must hold a finite weight for each of the {data.size} rows, none "
                f"negative and not all zero. It has shape {tuple(weights.shape)}."
            )
        return data._replace(weights=weights)

    def _with_targets(self, data: Data, predicted: Any, *, weighted: bool = True) -> Data:
        """Check all the targets against one batch's distribution, and weigh each."""
        y = given = self._values_or_tracer(data.y)
        class_weight = self.class_weight if weighted else None
        soft = y.ndim > 2 and self.likelihood == "categorical" and y.ndim == predicted.logits.ndim
        if soft and y.shape[1] > 1 and y.shape[-1] > 1:
            y = y.__array_namespace__().moveaxis(y, self._class_axis(y.shape), -1)
        y, weights = self._likelihood.targets(predicted, y, class_weight)
        if data.weights is not None or class_weight is not None:
            # Only their ratios count, as in a loss that is a weighted mean.
            rows: Any = 1.0 if data.weights is None else self._values_or_tracer(data.weights)
            share = 1.0 if weights is None else (weights > 0).mean()
            weights = rows if weights is None else (weights.T * rows).T
            if isinstance(weights, np.ndarray) and not weights.any():
                raise ValueError("Every target has a weight of zero. Let at least one count.")
            weights = weights * (share / weights.mean())
        return data._replace(y=data.y if y is given else y, weights=weights)

    def _values_or_tracer(self, array: Any) -> Any:
        values = self._library.known(array)
        return array if values is None else values

    def _check_net(self, data: Data) -> None:
        """Refuse a net on which sampling would be pretence."""
        if unused := self._unused_sites(data):
            listed = ", ".join(unused[:8]) + (f" and {len(unused) - 8} more" * (len(unused) > 8))
            raise ValueError(
                f"These sampled arrays do not move the net's output, or no gradient reaches them: "
                f"{listed}. Leave them out of layers. If the net does use them, it reads a copy "
                "that it has kept elsewhere, or stops their gradient."
            )

    def _checked_mode(self, mode: Any, what: str) -> Mode:
        """A :class:`Mode`, or its weights alone, as a complete mode that fits this model."""
        weights, frozen = mode if isinstance(mode, Mode) else (mode, None)
        check_arrays(weights, self.weights, what)
        mode = Mode(
            self._like_own(weights), self._checked_frozen(frozen, f"The frozen part of {what}")
        )
        check_finite(self._library, mode.weights | mode.frozen, self._network.sites, what)
        return mode

    def _checked_frozen(self, frozen: Any, what: str) -> Arrays:
        if frozen is None:
            return self.frozen
        if isinstance(frozen, Mapping):
            frozen = {name: value for name, value in frozen.items() if name != CALIBRATION}
        check_arrays(frozen, self.frozen, what, self._network.optional)
        return self.frozen | self._like_own(frozen)

    def _with(self, **changes: Any) -> Self:
        """As ``replace``, but the same object each time, which keeps what is compiled for it."""
        if (key := ("with", *changes.items())) not in self._compiled:
            self._compiled[key] = self.replace(**changes)
        return self._compiled[key]

    def _like_own(self, arrays: Mapping[str, Any]) -> Arrays:
        own = self._values | {CALIBRATION: self._values[next(iter(self._moments))]}
        return {name: self._cast(value, own[name]) for name, value in arrays.items()}

    @property
    def _likelihood(self) -> likelihoods.Likelihood:
        return likelihoods.likelihood_of(self._library, self.likelihood)

    @property
    def _num_weights(self) -> int:
        return sum(math.prod(value.shape) for value in self.weights.values())

    def _is_sampled(self, name: str) -> bool:
        return name in self._moments or (name == NOISE_SITE and self._learns_noise)

    @property
    def _learns_noise(self) -> bool:
        return not isinstance(self.sigma, float | None)

    @classmethod
    def _require(cls, model: object) -> None:
        """Refuse anything that this back end's ``as_model`` did not make."""
        if not isinstance(model, cls):
            package = cls.__module__.partition("._")[0]
            raise TypeError(
                f"model must come from {package}.as_model(net); got {type(model).__name__}."
            )


def _check_array(output: Any) -> Any:
    if not hasattr(output, "ndim"):
        raise TypeError(
            f"The net must return an array, or something with logits, not {type(output).__name__}. "
            "Wrap it in a net that does, or give a likelihood function that reads this output."
        )
    return output


def check_finite(library: Library, arrays: Arrays, sites: Collection[str], what: str) -> None:
    """What is not a weight may be infinite, as an attention mask is."""
    for name, value in arrays.items():
        known = library.known(value)
        if known is not None and (~np.isfinite(known) if name in sites else np.isnan(known)).any():
            raise ValueError(
                f"{what} holds NaN or infinity in {name!r}. Use weights from a run that did not "
                "diverge."
            )
