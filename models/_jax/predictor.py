"""A saved mixture of JAX nets as one compiled function."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from pp_bounded.evaluation._ood import Threshold
from pp_bounded.models._net.mode import check_arrays
from pp_bounded.models._pipeline.predictor import Prediction, SavedNet, mixture_prediction

from .checks import check_finite
from .likelihoods import summarize
from .model import NOISE_SITE, NetModel, as_model
from .network import Arrays


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """Call it with a batch of inputs.

    It is a pytree. Passed to a jitted function as an argument, its draws are not compiled in.
    """

    _weights: Arrays
    _frozen: Arrays
    _shares: jax.Array
    _model: NetModel = field(metadata={"static": True})
    threshold: Threshold | None = field(metadata={"static": True})
    score: str = field(metadata={"static": True})

    def __call__(self, x: Any) -> Prediction:
        return self._model._jit(_predict)(self, x if hasattr(x, "dtype") else jnp.asarray(x))

    def __repr__(self) -> str:
        return f"Predictor({self._shares.size:,} draws, threshold={self.threshold})"


def _predict(model: NetModel, predictor: Predictor, x: jax.Array) -> Prediction:
    def of_chain(chain: tuple[Arrays, Arrays]) -> Arrays:
        draws, frozen = chain
        # One draw after another, as in predict: vmap would multiply the activations' memory.
        return jax.lax.map(lambda weights: summarize(model._targets(weights, frozen, x)), draws)

    outputs = jax.lax.map(of_chain, (predictor._weights, predictor._frozen))
    return mixture_prediction(jnp, outputs, predictor._shares, predictor.threshold, predictor.score)


def predictor_of(net: Any, params: Any, saved: SavedNet) -> Predictor:
    if isinstance(net, NetModel):
        if params is not None:
            raise TypeError("A model holds its own weights: leave params out.")
        saved.check_likelihood(net)
        model = net
    else:
        saved.check_likelihood(None)
        sigma: Any = saved.sigma
        if saved.likelihood == "gaussian" and sigma is None:
            # Of a learned noise's prior, only the shape matters here.
            sigma = dist.LogNormal().expand(saved.weights[NOISE_SITE].shape[2:])
        model = as_model(net, params, likelihood=str(saved.likelihood), sigma=sigma)
    # Which arrays were sampled is the file's to say. Only a file without a model may have sites
    # that are not the net's, or lack the frozen ones.
    weights: Arrays = saved.weights
    frozen: Arrays = saved.frozen
    if saved.likelihood is None:
        weights = {name: value for name, value in weights.items() if name in model._values}
        chains = len(saved.shares)
        frozen = frozen or {k: jnp.stack([v] * chains) for k, v in model.frozen.items()}
    one = {k: v[0, 0] for k, v in weights.items()} | {k: v[0] for k, v in frozen.items()}
    check_arrays(one, model._values, f"The net in {saved.path}")
    check_finite(weights | frozen, str(saved.path))
    weights, frozen = jax.tree.map(lambda array: jnp.asarray(array, float), (weights, frozen))
    return Predictor(
        weights, frozen, jnp.asarray(saved.shares, float), model, saved.threshold, saved.score
    )
