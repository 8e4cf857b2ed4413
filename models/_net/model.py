"""A net, a prior and a likelihood as a probabilistic model, written once for both back ends."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import cloudpickle
import numpy as np

from pp_bounded._arguments import whole

from . import likelihoods, outputs
from .data import BATCH_SIZE, Data, Inputs, inputs_of, with_row_weights
from .library import Library
from .mode import (
    CALIBRATION,
    NOISE_SITE,
    OBSERVED_SITE,
    PLATE,
    Arrays,
    Mode,
    belongs,
    check_arrays,
    check_finite,
    checked_layers,
    count_of,
)
from .network import Cut, Net
from .priors import GaussianPrior, Moments, Prior, check_prior, matched, spreads_of

STANDARD_NORMAL = GaussianPrior()


class Seed(NamedTuple):
    """A key or seed as ``entropy`` for NumPy's generators, and as a checkpoint names it."""

    entropy: list[int]
    identity: dict[str, Any]


AnyNet = TypeVar("AnyNet", bound=Net)


@dataclass(frozen=True, eq=False, repr=False)
class BaseModel(ABC, Generic[AnyNet]):
    """``sigma`` is None, a float, or the back end's distribution under which it is learned.

    A model with a ``_head`` takes the features of a :class:`Cut` as its inputs.
    """

    _library: ClassVar[Library]
    _descent: ClassVar[Any]
    _learns_statistics: ClassVar[bool]
    """Whether ``train`` updates BatchNorm when it goes on from a mode."""

    _network: AnyNet
    _values: Arrays
    likelihood: Any
    sigma: Any
    prior: Prior | None
    layers: Any
    batch_size: int | None
    class_weight: Any
    class_axis: int | None
    pretrained: Arrays | None = None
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
        if rest.get("pretrained") is not None:
            rest["pretrained"] = matched(library, rest["pretrained"], values, network.sites)
        return cls(network, values | learned, likelihood, sigma, **rest)

    def __post_init__(self) -> None:
        if self.prior is not None:
            check_prior(self.prior, "prior")
        if self._learns_noise and (shape := self._values[NOISE_SITE].shape) != self.sigma.shape():
            object.__setattr__(self, "sigma", self.sigma.expand(shape).to_event())
        if self.batch_size is not None:
            whole("batch_size", self.batch_size)
        if self.class_axis is not None:
            if self.likelihood != "categorical":
                raise ValueError("class_axis is for the categorical likelihood. Leave it out.")
            if not isinstance(self.class_axis, int) or not self.class_axis:
                raise ValueError(f"class_axis must be such as 1 or -1, not {self.class_axis!r}.")
        network, chosen = self._network, set(self._network.default_sites)
        if self.layers is not None:
            if not (layers := checked_layers(self.layers, network.aliases, "layers")):
                raise ValueError("layers is empty. Name a layer, or leave it out to sample all.")
            chosen = {s for n, s in network.aliases.items() if any(belongs(n, k) for k in layers)}
            object.__setattr__(self, "layers", layers)
        sites = {name: site for name, site in network.sites.items() if name in chosen}
        object.__setattr__(self, "_moments", (self.prior or STANDARD_NORMAL)._moments(sites))
        if self.prior is None and self.pretrained:
            spreads = self._spreads(self._values)
            self._moments.update({n: spreads[n] for n in sites if n in self.pretrained})
        class_weight = likelihoods.checked_class_weight(self._likelihood, self.class_weight)
        object.__setattr__(self, "class_weight", class_weight)

    def __call__(
        self, x: Any, y: Any = None, *, sample_weight: Any = None, frozen: Arrays | None = None
    ) -> None:
        """Run the model. ``frozen`` stands in for the model's own, as in another mode.

        Only a run with targets is subsampled, so that ``Predictive`` covers every input.
        """
        frozen, checked = self._checked_frozen(frozen, "frozen"), isinstance(x, Data)
        data = x if checked else self._read(x, y, scan=False)
        data = with_row_weights(self._library, data, sample_weight)
        batch_size = None if data.y is None else self.batch_size
        self._run(data.settled(), frozen, batch_size, checked=checked)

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
    def _seeded(self, key: Any, seed: int | None) -> AbstractContextManager[Seed]:
        """While a public call runs. Whatever global state it seeds is put back afterwards."""

    @abstractmethod
    def _read(self, x: Any, y: Any, *, scan: bool = True) -> Data:
        """Data in any form that the back end takes. Without ``scan``, NaN may go unnoticed."""

    @abstractmethod
    def _placed(self, data: Data, predicted: Any) -> Data:
        """The data in the types and places from which batches are taken fastest."""

    @abstractmethod
    def _digest(self, data: Data) -> Any:
        """What a checkpoint knows the data by. It is a part of the format."""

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
    def _cut(self, frozen: Arrays, batch: Inputs) -> Cut | None:
        """The net cut above its frozen layers, for batches of this size, if that can be done."""

    @abstractmethod
    def _fresh_weights(self, generator: np.random.Generator) -> Arrays:
        """The net's arrays that a training from scratch trains, newly initialised."""

    @abstractmethod
    def _in_training(self, data: Data, *, dropout: bool, normalize: bool) -> Self:
        """This model with its dropout on, and with BatchNorm on each batch's own statistics."""

    @abstractmethod
    def _mcmc(
        self, data: Data, mode: Mode, seed: int, kernel: Arrays, lengths: Arrays, shown: bool
    ) -> Any:
        """Inference data of a chain of ``BoundedMALA`` around a mode, by the host's ``MCMC``."""

    @abstractmethod
    def _statistics(self, mode: Mode, inputs: Any, batches: np.ndarray) -> Arrays:
        """The mode's frozen arrays, with BatchNorm's statistics averaged over these batches."""

    @property
    def _changes_buffers(self) -> bool:
        """Whether a training may give its end other frozen arrays than its start had."""
        return self._network.has_norms and not self._has_frozen_layers

    def _arrays(self, weights: Arrays, frozen: Arrays) -> Arrays:
        return frozen | weights

    # The statements of the model.

    def _run(
        self, data: Data, frozen: Arrays, batch_size: int | None, *, checked: bool = True
    ) -> None:
        library, weights = self._library, {}
        for name, (mean, sd) in self._moments.items():
            like = self._values[name]
            prior = library.dist.Normal(self._cast(mean, like), sd, validate_args=False)
            weights[name] = library.sample(name, prior.expand(like.shape).to_event())
        if self._learns_noise:
            weights[NOISE_SITE] = library.sample(NOISE_SITE, self.sigma)

        if batch_size is not None and batch_size >= data.size:
            batch_size = None
        with library.plate(data.size, batch_size) as indices:
            rows = slice(None) if batch_size is None and len(indices) == data.size else indices
            inputs = self._placed(Data(data.inputs), None).inputs.take(rows)
            unchecked = None if checked else data.y
            predicted = self._targets(weights, frozen, inputs, y=unchecked)
            if unchecked is not None:
                data = self._placed(
                    self._with_targets(data, predicted, self.class_weight), predicted
                )
            y, counts = (None if part is None else part[rows] for part in (data.y, data.weights))
            self._likelihood.observe(predicted, y, counts)

    def _targets(self, weights: Arrays, frozen: Arrays, x: Any, *, y: Any = None) -> Any:
        """The targets' distribution under one setting of the net. ``y`` may show the class axis."""
        inputs = inputs_of(self._library, self._network.signature, x)[0]
        sigma = weights[NOISE_SITE] if self._learns_noise else self.sigma
        output = self._output(weights, frozen, inputs, y=y)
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

    def _own_output(self, weights: Arrays, frozen: Arrays, inputs: Inputs) -> Any:
        """The output as the net gives it, which is what its owner's loss takes."""
        if self._head is not None:
            return self._output(weights, frozen, inputs)
        return self._network(self._arrays(weights, frozen), inputs)

    def _output(self, weights: Arrays, frozen: Arrays, inputs: Inputs, *, y: Any = None) -> Any:
        """The net's output; of a classifier, the logits, with the classes last."""
        if self._head is not None:
            return self._head(weights, {name: frozen[name] for name in self.frozen}, inputs.args)
        network, observed = self._network, self._observed
        arrays = self._arrays(weights, frozen)
        if observed.inputs is None:
            observed.inputs = outputs.outline(inputs)
        if observed.activation is None and self._likelihood.classifies:
            values = {name: self._library.known(value) for name, value in self._values.items()}
            if not any(value is None for value in values.values()):
                trial = partial(self._trial, inputs=inputs)
                observed.find_activation(network, values, trial, self.likelihood == "categorical")
        output = network.before_activation(arrays, inputs) if observed.bypassed else None
        if output is None:
            output = network(arrays, inputs)
            if isinstance(self.likelihood, str):
                outputs.check_array(output)
            # A last layer that could be bypassed, and is not there now, is left out in training.
            if observed.activation not in (None, "none") and not observed.bypassed:
                output = outputs.inverted(self._library, str(observed.activation), output)
        if self.likelihood != "categorical" or output.ndim < 3:
            return output
        if y is not None and self.class_axis is None:
            found = outputs.class_axis_from(tuple(output.shape), self._library.values_or_tracer(y))
            if found and found != observed.class_axis:
                observed.class_axis = found
                self._compiled.clear()
        return self._library.xp.moveaxis(output, self._class_axis(output.shape), -1)

    def _class_axis(self, shape: tuple[int, ...]) -> int:
        return outputs.class_axis(self._network, shape, self.class_axis, self._observed.class_axis)

    # Checks of data, modes and the net.

    def _batch_size(self, data: Data) -> int:
        return min(self.batch_size or data.batch_size or BATCH_SIZE, data.size)

    def _with_targets(self, data: Data, predicted: Any, class_weight: Any) -> Data:
        """Check all the targets against one batch's distribution, and weigh each."""
        values_of = self._library.values_or_tracer
        y = given = values_of(data.y)
        soft = y.ndim > 2 and self.likelihood == "categorical" and y.ndim == predicted.logits.ndim
        if soft and y.shape[1] > 1 and y.shape[-1] > 1:
            y = y.__array_namespace__().moveaxis(y, self._class_axis(y.shape), -1)
        y, weights = self._likelihood.targets(predicted, y, class_weight)
        if data.weights is not None or class_weight is not None:
            # Only their ratios count, as in a loss that is a weighted mean.
            rows: Any = 1.0 if data.weights is None else values_of(data.weights)
            share = 1.0 if weights is None else (weights > 0).mean()
            weights = rows if weights is None else (weights.T * rows).T
            if isinstance(weights, np.ndarray) and not weights.any():
                raise ValueError("Every target has a weight of zero. Let at least one count.")
            weights = weights * (share / weights.mean())
        return data._replace(y=data.y if y is given else y, weights=weights)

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
        if isinstance(weights, Mapping) and self._learns_noise and self.sigma.shape():
            # A mode with one noise serves a model that has one for each target.
            ones = self._library.xp.ones_like(self._values[NOISE_SITE])
            weights = {
                name: self._cast(value, ones) * ones if name == NOISE_SITE else value
                for name, value in weights.items()
            }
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
        return self._once(("with", *changes.items()), lambda: self.replace(**changes))

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._compiled:
            self._compiled[key] = make()
        return self._compiled[key]

    def _like_own(self, arrays: Mapping[str, Any]) -> Arrays:
        own = self._values | {CALIBRATION: self._like}
        return {name: self._cast(value, own[name]) for name, value in arrays.items()}

    def _spreads(self, weights: Arrays) -> dict[str, Moments]:
        """The centre and the unit of each sampled array, about which a wall's β is measured."""
        on_host = self._library.on_host({name: weights[name] for name in self._moments})
        spreads = spreads_of(on_host, self.pretrained or {})
        return {n: Moments(self._cast(mean, weights[n]), sd) for n, (mean, sd) in spreads.items()}

    def _reals(self, arrays: Arrays) -> Arrays:
        return {name: self._cast(values, self._like) for name, values in arrays.items()}

    @property
    def _like(self) -> Any:
        """An array with the weights' type, on their device."""
        return self._values[next(iter(self._moments))]

    @property
    def _has_frozen_layers(self) -> bool:
        return len(self._moments) < len(self._network.sites)

    @property
    def _likelihood(self) -> likelihoods.Likelihood:
        return likelihoods.likelihood_of(self._library, self.likelihood)

    @property
    def _num_weights(self) -> int:
        return sum(math.prod(value.shape) for value in self.weights.values())

    def _lacks_noise(self, mode: Mode) -> bool:
        """A checkpoint comes without any, and so holds the prior's first value."""
        own = mode.weights.get(NOISE_SITE)
        return self._learns_noise and np.allclose(
            self._library.numpy(own), self._first_noise, 1e-6, 0
        )

    @property
    def _first_noise(self) -> np.ndarray:
        return likelihoods.initial_noise(self._library, self.sigma)

    def _is_sampled(self, name: str) -> bool:
        return name in self._moments or (name == NOISE_SITE and self._learns_noise)

    @property
    def _learns_noise(self) -> bool:
        return not isinstance(self.sigma, float | None)


def check_model(model: object) -> None:
    if not isinstance(model, BaseModel):
        raise TypeError(f"model must come from as_model(net); got {type(model).__name__}.")
