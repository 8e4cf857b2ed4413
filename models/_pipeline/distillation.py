"""One net that is trained to predict what a mixture of draws does."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded.models._net.data import Data, Inputs
from pp_bounded.models._net.labelled import for_targets
from pp_bounded.models._net.mode import NOISE_SITE, Mode
from pp_bounded.models._net.model import BaseModel
from pp_bounded.models._serving.draws import NOISE_UNKNOWN, NetDraws, groups_of_chains
from pp_bounded.models._serving.prediction import BATCH_SIZE, inputs_to_predict, streamed
from pp_bounded.models._serving.predictor import mixed

from .training import Training

# Blends of two inputs fill the rows up to this many values, or this many rows.
_MOST_VALUES, _MOST_ROWS = 2**26, 40_000
# Adam's peak rate, in units of how far the draws of each array lie apart.
_RATE, _NOISE_RATE = 0.05, 0.01


def distill(
    model: BaseModel[Any],
    draws: InferenceData | Sequence[Mode],
    x: Any,
    *,
    key: Any = None,
    seed: int | None = None,
    epochs: float | None = None,
    progress_bar: bool = True,
) -> InferenceData:
    """Train one net to predict what the mixture of the draws does, so that serving takes one pass.

    It starts from the first draw, and needs no targets. Give all the inputs that you have, labelled
    or not. Blends of real-valued ones are added.

    Args:
        model: From :func:`as_model`.
        draws: As for :func:`predict`.
        x: Inputs, as for :func:`predict`.
        key: Draws the blends and the order of the rows.
        seed: A number in place of the key.
        epochs: Passes over the inputs and their blends. By default, enough for 2,500 steps.
        progress_bar: Whether to show one.

    Returns:
        Inference data of one draw, which has no epistemic uncertainty.
    """
    given = NetDraws.of(model, draws)
    with model._seeded(key, seed) as (entropy, _):
        inputs, generator = inputs_to_predict(model, x).in_memory(), np.random.default_rng(entropy)
        mode = _distilled(given, inputs, Training(epochs, progress_bar=progress_bar), generator)
    groups = groups_of_chains([[Mode(*map(model._library.on_host, mode))]])
    if given.lacks_noise:
        groups["posterior"].attrs[NOISE_UNKNOWN] = 1
    return assemble(groups)


def _distilled(
    draws: NetDraws, inputs: Inputs, training: Training, generator: np.random.Generator
) -> Mode:
    model = draws.model
    if not isinstance(model.likelihood, str):
        raise ValueError("distill cannot give targets to a likelihood of your own. Use best_draws.")
    first, last = draws.mode_at((0, 0)), draws.mode_at((draws.shape[0] - 1, draws.shape[1] - 1))
    apart = {n: np.sqrt(np.mean((w - last.weights[n]) ** 2)) for n, w in first.weights.items()}
    if not any(apart.values()):
        raise ValueError("distill needs draws that differ. One net is its own distillation.")
    inputs = _with_blends(model, inputs, generator)
    results = streamed(draws, None, inputs, BATCH_SIZE, training.progress_bar)[0]
    flat = {name: values.reshape(-1, *values.shape[2:]) for name, values in results.items()}
    mixture = mixed(np, draws.shares.ravel(), flat)
    y = mixture["mean"][..., 1] if model.likelihood == "bernoulli" else mixture["mean"]
    if "mu" in results:
        # A Gaussian's mean loss on these two targets is its expected loss under the mixture.
        y = np.concatenate([y - np.sqrt(mixture["total"]), y + np.sqrt(mixture["total"])])
        inputs = inputs.map(lambda array: model._library.xp.concat([array, array]))
    # All rows count alike: the mixture has the classes' weights in it already.
    data = model._placed(Data(inputs, y.astype(np.float32), np.ones(len(y))), None)
    rates = {n: _NOISE_RATE if n == NOISE_SITE else _RATE * float(a) for n, a in apart.items()}
    training = dataclasses.replace(training, rates=rates, prior=False, normalize=False)
    return training.run(for_targets(model, data), data, generator, first)


def _with_blends(model: BaseModel[Any], inputs: Inputs, generator: np.random.Generator) -> Inputs:
    """The draws all agree on the training rows, but not between them. Tokens cannot be blended."""
    library, size = model._library, sum(np.prod(a.shape[1:]) for a in inputs.arrays)
    count = int(min(_MOST_ROWS, _MOST_VALUES // size)) - inputs.rows
    if count < 1 or not all(library.xp.isdtype(a.dtype, "real floating") for a in inputs.arrays):
        return inputs
    first, second = generator.integers(inputs.rows, size=(2, count))
    shares = generator.random(count, np.float32)

    def extended(array: Any) -> Any:
        values = library.numpy(array)
        blends = values[first] + (shares * (values[second] - values[first]).T).T
        return library.array(np.concatenate([values, blends]))

    return inputs.map(extended)
