"""A JAX net, a prior and a likelihood as a NumPyro model, and its draws as one function."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import MCMC

from pp_bounded import BoundedMALA, to_inference_data
from pp_bounded._arguments import jax_key
from pp_bounded._jax.backend import compiler_sharded
from pp_bounded._memory import check_fits
from pp_bounded.models._net.data import Data, Fresh, Inputs, from_arrays
from pp_bounded.models._net.mode import Arrays, Mode
from pp_bounded.models._net.model import BaseModel, Seed
from pp_bounded.models._net.network import Cut
from pp_bounded.models._net.outputs import outline, probe_inputs
from pp_bounded.models._net.priors import Prior
from pp_bounded.models._serving.detector import Layers
from pp_bounded.models._serving.predictor import Contents, Prediction, Predictor, Rules

from .cutting import cut, each_draw
from .layer_inputs import visit_layers
from .library import JAX
from .network import Network, from_function
from .training import OptaxDescent, joined


@dataclass(frozen=True, eq=False, repr=False)
class NetModel(BaseModel[Network]):
    """A net as a NumPyro model, ``model(x, y=None)``. :func:`as_model` makes one.

    Each sampled array is a site, and the targets are the site ``y`` in the plate ``data``.
    """

    _library, _descent, _learns_statistics = JAX, OptaxDescent, True

    @staticmethod
    def _cast(value: Any, like: Any) -> jax.Array:
        return jnp.asarray(value, float if jnp.issubdtype(like.dtype, jnp.floating) else like.dtype)

    @contextmanager
    def _seeded(self, key: Any, seed: int | None) -> Iterator[Seed]:
        entropy = np.asarray(jax.random.key_data(jax_key(key, seed)))
        yield Seed(entropy.tolist(), {"key": entropy, "precision": jnp.result_type(float).name})

    def _read(self, x: Any, y: Any, *, scan: bool = True) -> Data:
        if callable(x):
            return self._from_epochs(x, y)
        # A scan happens only while tracing, so it is always affordable.
        return compiler_sharded(from_arrays(JAX, self._network.signature, x, y, scan=True))

    def _from_epochs(self, batches: Callable[[jax.Array], Any], y: Any) -> Data:
        """The rows of one epoch, and a way to read more."""
        if y is not None:
            raise TypeError("A function's batches bring their own targets. Leave y out.")

        def epoch(seed: Any) -> Data:
            parts, held = list[Data](), 0
            for batch in batches(jax.random.key(seed)):
                *x, y = batch if isinstance(batch, tuple | list) else (batch, None)
                inputs = x[0] if len(x) == 1 else tuple(x)
                parts.append(from_arrays(JAX, self._network.signature, inputs, y, scan=True))
                held += sum(array.nbytes for array in parts[-1].inputs.arrays)
                if len(parts) % 100 == 0:
                    check_fits(held, "Joining an epoch", "Let the function end after one epoch.")
            if len({tuple(a.shape[1:] for a in part.inputs.arrays) for part in parts}) != 1:
                raise ValueError("The function must give some batches, with rows of one shape.")
            return joined(parts)._replace(batch_size=parts[0].size)

        def read(asked: list[np.ndarray], generator: np.random.Generator) -> Iterator[Data]:
            """In full batches, since each new shape would be compiled anew."""
            rows, size = epoch(generator.integers(2**31)), len(asked[0])
            return (rows.take(slice(end - size, end)) for end in range(size, rows.size + 1, size))

        return epoch(0)._replace(fresh=Fresh(read))

    def _placed(self, data: Data, predicted: Any) -> Data:
        y, weights = data.y, data.weights
        return data._replace(
            inputs=data.inputs.map(jnp.asarray),
            y=None if y is None else jnp.asarray(y),
            weights=None if weights is None else jnp.asarray(weights, float),
        )

    def _digest(self, data: Data) -> Any:
        arrays = [*data.inputs.arrays, *([] if data.y is None else [jnp.asarray(data.y)])]
        return arrays[0] if len(arrays) == 1 else arrays

    def _jit(self, function: Callable[..., Any], **options: Any) -> Any:
        """Compiled once, and freed with the model."""
        return self._once(function, lambda: jax.jit(partial(function, self), **options))

    def _dry_run(self, function: Callable[[], Any]) -> Any:
        return jax.eval_shape(function)

    def _trial(self, method: Callable[..., Any], inputs: Inputs) -> Callable[[Arrays], Any]:
        rows, compiled = probe_inputs(outline(inputs)), jax.jit(partial(method))

        def run(arrays: Arrays) -> Any:
            with jax.core.eval_context():
                return jax.tree.map(lambda leaf: np.asarray(leaf, float), compiled(arrays, rows))

        return run

    def _summaries(
        self, draws: Arrays, frozen: Arrays, inputs: Inputs, visit: Any = None
    ) -> tuple[Arrays, dict[str, Any]]:
        network, last = self._network, {name: values[-1] for name, values in draws.items()}
        written = replace(self, _network=replace(network, in_loops=False), pretrained=None)
        found = each_draw(
            written._summary, draws, frozen, network.sites, inputs, watched=bool(visit)
        )
        return found, visit_layers(network, frozen | last, inputs, visit) if visit else {}

    def _unused_sites(self, data: Data) -> list[str]:
        """Read off the traced gradient, so that nothing is compiled."""
        inputs, weights = data.inputs.take(slice(1)), {n: self._values[n] for n in self._moments}

        def total(factor: jax.Array, weights: Arrays) -> jax.Array:
            output = self._network.apply(self._values | weights, inputs)
            return factor * sum(jnp.sum(leaf, dtype=float) for leaf in jax.tree.leaves(output))

        jaxpr = jax.make_jaxpr(jax.grad(total, argnums=1))(1.0, weights).jaxpr
        reached = {id(jaxpr.invars[0])}
        for equation in jaxpr.eqns:
            if not reached.isdisjoint(map(id, equation.invars)):
                reached.update(map(id, equation.outvars))
        gradients = zip(sorted(weights), jaxpr.outvars, strict=True)
        return [name for name, gradient in gradients if id(gradient) not in reached]

    def _cut(self, frozen: Arrays, batch: Inputs) -> Cut | None:
        key = "cut", tuple((array.shape[1:], array.dtype) for array in batch.arrays)
        return self._once(key, lambda: cut(self._output, self.mode, self._network.sites, batch))

    def _fresh_weights(self, generator: np.random.Generator) -> Arrays:
        """Every layer, sampled or not."""
        return self._jit(_initial_weights)(generator.integers(2**31), self._values)

    def _in_training(self, data: Data, *, dropout: bool, normalize: bool) -> "NetModel":
        if self._head or self._network.train is None or not (dropout or normalize):
            return self
        network = replace(self._network, dropout=dropout, normalize=normalize)
        return self._once(("training", dropout, normalize), lambda: replace(self, _network=network))

    def _mcmc(
        self, data: Data, mode: Mode, seed: int, kernel: Arrays, lengths: Arrays, shown: bool
    ) -> Any:
        mcmc = MCMC(BoundedMALA(self, center=mode.weights, **kernel), **lengths, progress_bar=shown)
        mcmc.run(jax.random.key(seed), data.settled(), frozen=mode.frozen)
        return to_inference_data(mcmc)

    def _statistics(self, mode: Mode, inputs: Any, batches: np.ndarray) -> Arrays:
        return mode.frozen | self._jit(_average_statistics)(
            mode.frozen | mode.weights, inputs, batches
        )


def _initial_weights(model: NetModel, seed: jax.Array, present: Arrays) -> Arrays:
    return model._network.initial_weights(jax.random.key(seed), present)


def _average_statistics(model: NetModel, values: Arrays, inputs: Inputs, rows: jax.Array) -> Arrays:
    found = jax.lax.map(
        lambda part: model._network.batch_statistics(values, inputs.take(part)), rows
    )
    return {name: value.mean(axis=0) for name, value in found.items()}


jax.tree_util.register_dataclass(Prediction)


@jax.tree_util.register_dataclass
@dataclass(eq=False, repr=False)
class NetPredictor(Predictor):
    """It is a pytree. Passed to a jitted function as an argument, its draws are not compiled in."""

    _model: NetModel = field(metadata={"static": True})
    _layers: Layers | None = field(metadata={"static": True})
    _rules: Rules = field(metadata={"static": True})
    _contents: Contents

    def __call__(self, *args: Any, **kwargs: Any) -> Prediction:
        return Prediction._of(self._model._jit(_fields)(self, self._inputs(args, kwargs)))

    def export(self, *args: Any, **kwargs: Any) -> jax.export.Exported:
        """For any number of rows like these arguments. It gives the fields as a dict."""
        self(*args, **kwargs)
        (rows,) = jax.export.symbolic_shape("rows")
        shapes = Inputs(args, kwargs).map(
            lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), jax.typeof(x).dtype)
        )
        fields = jax.jit(lambda *args, **kwargs: self._fields(self._inputs(args, kwargs)))
        try:
            return jax.export.export(fields)(*shapes.args, **shapes.kwargs)
        except TypeError as error:
            error.add_note("The number of rows is a symbol here: write x.shape[0] for len(x).")
            raise


def _fields(model: NetModel, predictor: NetPredictor, inputs: Inputs) -> Arrays:
    return predictor._fields(inputs)


def as_model(
    net: Any,
    params: Any = None,
    *,
    likelihood: str | Callable[..., Any] = "categorical",
    sigma: Any = None,
    prior: Prior | None = None,
    layers: str | Sequence[str] | None = None,
    batch_size: int | None = None,
    class_weight: Any = None,
    class_axis: int | None = None,
    pretrained: Any = None,
    train_fn: Callable[..., Any] | None = None,
) -> NetModel:
    """Turn a net into a NumPyro model ``model(x, y=None)``. The net itself is left unchanged.

    Args:
        net: An NNX module, whose dropout and BatchNorm are put in evaluation mode, or a function
            ``apply_fn(params, x)``. Either maps a batch of inputs to a batch of outputs.
        params: The function's parameters: a pytree, Linen's variables or an Equinox module.
        likelihood: ``"categorical"`` or ``"bernoulli"`` for a classifier, whose outputs may be
            logits or probabilities; ``"gaussian"`` for outputs that are means;
            ``"heteroscedastic"`` for the means and then as many outputs whose softplus is the
            noise's sd; or a function from the output to a NumPyro distribution.
        sigma: The noise's sd if it is known, or the prior under which it is learned as the
            site ``sigma``; by default LogNormal(0, 1). Given with a likelihood of your own, the
            sd is that function's second argument.
        prior: The prior of the sampled weights. Without one, ``sample_net``'s cycles take theirs
            from the trained net, and all else takes N(0, 1).
        layers: The layers to sample; by default all. The others keep their values.
        batch_size: Subsample the data in batches of this size.
        class_weight: The weights of the classes in the loss that the net was trained on: one for
            each class, class → weight, or ``"balanced"``. Only their ratios count.
        class_axis: The axis of the output that holds the classes, where shapes do not show it.
        pretrained: The module or the params from which the net was fine-tuned. The wall and the
            default prior are then centred on them, in units of what the fine-tuning changed.
        train_fn: For a function, its form in training, ``train_fn(params, key, x)``, with dropout
            on. An NNX module needs none.

    Example:
        >>> from pp_bounded.models import MLP
        >>> model = as_model(MLP([4, 8, 3], key=jax.random.key(0)), layers="output")
        >>> list(model.weights), list(model.frozen)
        (['output.bias', 'output.kernel'], ['hidden.0.bias', 'hidden.0.kernel'])
    """
    nnx = sys.modules.get("flax.nnx")
    if nnx is not None and isinstance(net, nnx.Module):
        if params is not None or train_fn is not None:
            raise TypeError(
                "An NNX module has its own weights and modes. Drop params and train_fn."
            )
        from .flax_nets import from_module

        network, values = from_module(net)
        base = None if pretrained is None else from_module(pretrained)[1]
    elif callable(net) and params is not None:
        network, values = from_function(net, params, train_fn)
        base = None if pretrained is None else from_function(net, pretrained)[1]
    else:
        raise TypeError(
            f"net must be an NNX module, or a function with its params; got {type(net).__name__}"
            f"{' without params' * (params is None)}. For Linen: as_model(net.apply, variables). "
            "For Equinox: as_model(lambda net, x: jax.vmap(net)(x), net)."
        )
    return NetModel._of(
        network, values, likelihood, sigma, prior=prior, layers=layers, batch_size=batch_size,
        class_weight=class_weight, class_axis=class_axis, pretrained=base,
    )  # fmt: skip
