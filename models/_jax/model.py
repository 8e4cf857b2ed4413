"""A JAX net, a prior and a likelihood as an ordinary NumPyro model."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pp_bounded._jax.sharding import compiler_sharded
from pp_bounded.models._net.data import Data, Inputs, from_arrays
from pp_bounded.models._net.mode import Arrays
from pp_bounded.models._net.mode import Mode as Mode
from pp_bounded.models._net.model import STANDARD_NORMAL, BaseModel, Cut
from pp_bounded.models._net.outputs import outline, probe_inputs
from pp_bounded.models._net.priors import Prior

from .cutting import cut, each_draw
from .layer_inputs import visit_layers
from .library import JAX
from .network import Network, from_function


@dataclass(frozen=True, eq=False, repr=False)
class NetModel(BaseModel[Network]):
    """A net as a NumPyro model, ``model(x, y=None)``. :func:`as_model` makes one.

    Each sampled array is a site, and the targets are the site ``y`` in the plate ``data``.
    """

    _library = JAX

    @staticmethod
    def _cast(value: Any, like: Any) -> jax.Array:
        return jnp.asarray(value, float if jnp.issubdtype(like.dtype, jnp.floating) else like.dtype)

    def _read(self, x: Any, y: Any, *, scan: bool = True) -> Data:
        # A scan happens only while tracing, so it is always affordable.
        return compiler_sharded(from_arrays(JAX, self._network.signature, x, y, scan=True))

    def _placed(self, data: Data, predicted: Any) -> Data:
        y, weights = data.y, data.weights
        return Data(
            data.inputs.map(jnp.asarray),
            None if y is None else jnp.asarray(y),
            None if weights is None else jnp.asarray(weights, float),
        )

    def _jit(self, function: Callable[..., Any], **options: Any) -> Any:
        """Compiled once, and freed with the model."""
        if function not in self._compiled:
            self._compiled[function] = jax.jit(partial(function, self), **options)
        return self._compiled[function]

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
        found = each_draw(self._summary, draws, frozen, network.sites, inputs, watched=bool(visit))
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

    def _pullback(self, weights: Arrays, frozen: Arrays, inputs: Inputs) -> tuple[Any, Any]:
        logits, pull = jax.vjp(lambda w: self._output(w, frozen, inputs).astype(float), weights)
        return logits, lambda cotangent: pull(cotangent)[0]

    def _cut(self, frozen: Arrays, batch: Inputs) -> Cut | None:
        key = "cut", tuple((array.shape[1:], array.dtype) for array in batch.arrays)
        if key not in self._compiled:
            self._compiled[key] = cut(self._output, self.mode, self._network.sites, batch)
        return self._compiled[key]

    def _normalizing(self) -> "NetModel | None":
        if self._network.normalize is not None and "normalizing" not in self._compiled:
            network = self._network.on_batch_statistics()
            self._compiled["normalizing"] = replace(self, _network=network)
        return self._compiled.get("normalizing")

    def _statistics(self, mode: Mode, inputs: Any, batches: np.ndarray) -> Arrays:
        return mode.frozen | self._jit(_average_statistics)(
            mode.frozen | mode.weights, inputs, batches
        )

    @property
    def _learns_statistics(self) -> bool:
        return self._network.normalize is not None and len(self._moments) == len(
            self._network.sites
        )

    def _check(self, x: Any, y: Any) -> None:
        """Let the model see the data's values once; compiled code hides them."""
        self._labelled(x, y, "The data")


def _average_statistics(model: NetModel, values: Arrays, inputs: Inputs, rows: jax.Array) -> Arrays:
    found = jax.lax.map(
        lambda part: model._network.batch_statistics(values, inputs.take(part)), rows
    )
    return {name: value.mean(axis=0) for name, value in found.items()}


def as_model(
    net: Any,
    params: Any = None,
    *,
    likelihood: str | Callable[..., Any] = "categorical",
    sigma: Any = None,
    prior: Prior = STANDARD_NORMAL,
    layers: str | Sequence[str] | None = None,
    batch_size: int | None = None,
    class_weight: Any = None,
    class_axis: int | None = None,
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
        prior: The prior of the sampled weights. Unless it is given, ``sample_net``'s default recipe
            takes it from the trained net, and all else takes N(0, 1).
        layers: The layers to sample; by default all. The others keep their values.
        batch_size: Subsample the data in batches of this size.
        class_weight: The weights of the classes in the loss that the net was trained on: one for
            each class, class → weight, or ``"balanced"``. Only their ratios count.
        class_axis: The axis of the output that holds the classes, where shapes do not show it.

    Example:
        >>> from pp_bounded.models import MLP
        >>> model = as_model(MLP([4, 8, 3], key=jax.random.key(0)), layers="output")
        >>> list(model.weights), list(model.frozen)
        (['output.bias', 'output.kernel'], ['hidden.0.bias', 'hidden.0.kernel'])
    """
    nnx = sys.modules.get("flax.nnx")
    if nnx is not None and isinstance(net, nnx.Module):
        if params is not None:
            raise TypeError("An NNX module holds its own weights: leave params out.")
        from .flax_nets import from_module

        network, values = from_module(net)
    elif callable(net) and params is not None:
        network, values = from_function(net, params)
    else:
        raise TypeError(
            f"net must be an NNX module, or a function with its params; got {type(net).__name__}"
            f"{' without params' * (params is None)}. For Linen: as_model(net.apply, variables). "
            "For Equinox: as_model(lambda net, x: jax.vmap(net)(x), net)."
        )
    return NetModel._of(
        network, values, likelihood, sigma, prior=prior, layers=layers, batch_size=batch_size,
        class_weight=class_weight, class_axis=class_axis,
    )  # fmt: skip
