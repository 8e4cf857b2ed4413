"""Training and sampling a JAX net."""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from pp_bounded._arguments import jax_key
from pp_bounded._io.atomic import PathLike
from pp_bounded._io.inference_data import InferenceData
from pp_bounded.models._net.mode import Arrays, Mode
from pp_bounded.models._pipeline import distillation, sampling, selection, training
from pp_bounded.models._pipeline.training import Training

from .model import NetModel


def entropy_of(key: jax.Array | None, seed: int | None) -> list[int]:
    """All that is random in the pipeline comes from NumPy's generators, which this seeds."""
    return np.asarray(jax.random.key_data(jax_key(key, seed))).tolist()


def sample_net(
    model: NetModel,
    x: Any,
    y: Any = None,
    *,
    key: jax.Array | None = None,
    seed: int | None = None,
    sample_weight: Any = None,
    modes: int | Mode | Sequence[Mode] | None = None,
    preset: str = "cycles",
    epochs: float | None = None,
    chains_per_mode: int = 1,
    fine_tune_epochs: float | None = None,
    mode_weights: str | Sequence[float] = "equal",
    held_out: Any = None,
    predict_at: Any = None,
    keep_weights: bool = True,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
    progress_bar: bool = True,
    **settings: Any,
) -> InferenceData:
    """Draw other weights around a trained net, or around each of several, inside a wall.

    A mode whose training or chain blows up is left out with a ``ModeWarning``.

    Args:
        model: From :func:`as_model`. Without a ``batch_size``, batches have 64 rows.
        x: The training inputs, one in each row: an array, or a tuple or dict of arrays. For
            augmented data, a function from a key to one epoch's batches, each ``(x, y)``.
        y: Their targets, unless the dict or the batches hold them.
        key: The random key.
        seed: A number in place of the key.
        sample_weight: How much each row counts. Only the ratios matter.
        modes: Modes that are trained already, or how many nets to train afresh. By default the
            net's own weights. If those fit no better than a constant, training goes on from them.
        preset: ``"cycles"`` flies out to the wall and trains there, again and again. It predicts
            best, but its draws are no posterior's. ``"steady"`` is a Langevin chain on batches,
            and ``"paper"`` the lbMALA paper's Algorithm 1.
        epochs: Of training, for each mode.
        chains_per_mode: Chains that share each mode's wall.
        fine_tune_epochs: Train each kept draw for this long; by default 10 under ``"paper"``.
        mode_weights: ``"equal"``, a number for each mode, or ``"stacking"`` on ``held_out``.
        held_out: Validation data ``(x, y)``. Each draw's log likelihood of each row goes into the
            group ``held_out``. The cycles choose ``beta`` on it, and calibrate their mixture; if
            that is no better than the calibrated modes, those are the result.
        predict_at: Inputs at which to predict while sampling, into the ``predictions`` group.
        keep_weights: If False, keep only the predictions.
        executor: Runs the modes as jobs: a ``concurrent.futures.Executor`` or a Dask ``Client``.
        checkpoint: A folder that keeps the trained modes, and the draws as they come; the result is
            read from it as it is used. The same call goes on where a stopped run left off.
        progress_bar: Whether to show progress.
        **settings: The preset's own, below. One that it does not have is an error.

    Keyword Args:
        beta: For ``"cycles"`` and ``"steady"``: the wall's distance from the mode, as a root mean
            square over the weights, each in units of its array's spread. Infinity is no wall. The
            cycles choose among 1, 0.6, 0.3 and 0.1, and ``"steady"`` has 0.25.
        radius: In place of ``beta``, that times the root of the number of weights.
        temperature: For ``"cycles"``, how much noise the prior adds during the training; by default
            enough to fit as closely as the mode does. For ``"steady"``, the posterior's, 1.
        cycles: In each chain, whose draws are its mode and the end of each cycle. By default the
            modes share 7, and each has at least 2.
        cycle_epochs: A cycle's length. Half of the net's own training suits it.
        loss: For ``"cycles"``: ``loss(output, y)``, the mean loss that the net was trained on.
        optimizer: For ``"cycles"``: the optimiser that it was trained with, at its peak rate.
        num_warmup: For ``"steady"`` and ``"paper"``, as for ``MCMC``; 30 and 1,000.
        num_samples: The same; 150 and 400.
        thinning: The same; 15 and 80.
        num_steps: For ``"steady"``, the gradients in a transition, 20. It also takes a
            ``step_size``, and ``"paper"`` takes any setting of ``BoundedMALA``, with its meaning.

    Raises:
        MemoryError: At the start, if what is to be kept cannot fit in memory.
    """
    NetModel._require(model)
    entropy = entropy_of(key, seed)
    identity = {"key": np.asarray(entropy, np.uint32), "precision": jnp.result_type(float).name}
    return sampling.sample_net(
        model, x, y, entropy, identity, sample_weight=sample_weight, modes=modes, preset=preset,
        epochs=epochs, chains_per_mode=chains_per_mode, fine_tune_epochs=fine_tune_epochs,
        mode_weights=mode_weights, held_out=held_out, predict_at=predict_at,
        keep_weights=keep_weights, executor=executor, checkpoint=checkpoint,
        progress_bar=progress_bar, **settings,
    )  # fmt: skip


def choose_settings(
    model: NetModel,
    x: Any,
    y: Any = None,
    *,
    held_out: Any,
    key: jax.Array | None = None,
    seed: int | None = None,
    modes: Mode | Sequence[Mode] | None = None,
    prior_scales: Sequence[float] | None = None,
    betas: Sequence[float] = selection.BETAS,
    **options: Any,
) -> selection.Choice:
    """Run :func:`sample_net` around trained weights for each prior scale and β, and keep the best.

    Nothing is trained, and every setting gets the same key. The best has the lowest negative log
    predictive density on ``held_out``. For one prior, ``sample_net(held_out=…)`` chooses β itself,
    in a single run.

    Args:
        model: From :func:`as_model`, with a ``GaussianPrior``.
        x: The training inputs.
        y: Their targets.
        held_out: Validation data ``(x, y)``.
        key: The random key.
        seed: A number in place of the key.
        modes: Trained weights; by default the model's own.
        prior_scales: Values for the prior's ``scale``; by default only the present one.
        betas: Values for β.
        **options: Further arguments of :func:`sample_net`.
    """
    NetModel._require(model)
    sample = partial(sample_net, x=x, y=y, key=key, seed=seed)
    return selection.choose_settings(sample, model, held_out, modes, prior_scales, betas, options)


def train(
    model: NetModel,
    x: Any,
    y: Any = None,
    *,
    key: jax.Array | None = None,
    seed: int | None = None,
    sample_weight: Any = None,
    start: Mode | Arrays | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    optimizer: optax.GradientTransformation | None = None,
    progress_bar: bool = True,
) -> Mode:
    """Find a mode of the model's posterior by stochastic gradient descent.

    The loss is the sampler's potential energy over the number of rows, so the prior is the only
    regulariser and dropout stays off. While every layer is trained, an NNX module's BatchNorm uses
    each batch's statistics, and their averages at the final weights go into the mode.

    Args:
        model: From :func:`as_model`. Calls with the same model, shapes and ``optimizer`` object
            share one compiled program.
        x: The inputs, as for :func:`sample_net`.
        y: Their targets.
        key: Draws the initial weights and the order of the rows.
        seed: A number in place of the key.
        sample_weight: How much each row counts. Only the ratios matter.
        start: A mode, or its weights, to go on from; unsampled layers then stay as they are. By
            default all layers start afresh and are trained, the unsampled ones without a prior.
        epochs: Passes over the data, or a fraction of one. By default, enough for 2,500 steps.
        batch_size: By default the model's, or else 64.
        learning_rate: Adam's peak rate, by default 0.005. It rises over the first twentieth of
            the steps, and falls to zero along a cosine.
        optimizer: An optax optimiser, in place of Adam and its schedule.
        progress_bar: Whether to show one.

    Raises:
        FloatingPointError: If training diverges.

    Example:
        >>> from pp_bounded.models import MLP, as_model
        >>> key, x = jax.random.key(0), np.linspace(-1, 1, 50)
        >>> model = as_model(MLP([1, 1], key=key), likelihood="gaussian", sigma=0.01)
        >>> mode = train(model, x, 2 * x, key=key, progress_bar=False)
        >>> round(mode.weights["output.kernel"].item(), 2)
        2.0
    """
    NetModel._require(model)
    options = Training(epochs, batch_size, learning_rate, optimizer, progress_bar)
    data = model._labelled(x, y, "The training data", sample_weight)
    return training.train(model, data, options, entropy_of(key, seed), start)


def fine_tune(
    model: NetModel,
    draws: InferenceData,
    x: Any,
    y: Any = None,
    *,
    key: jax.Array | None = None,
    seed: int | None = None,
    sample_weight: Any = None,
    num_draws: int = 5,
    epochs: float = 1,
    learning_rate: float | None = None,
    optimizer: optax.GradientTransformation | None = None,
    progress_bar: bool = True,
) -> InferenceData:
    """Choose ``num_draws`` evenly spaced draws of each chain, and train each further.

    The result is an ensemble, no longer posterior draws, and its ``posterior`` is marked with
    ``fine_tuned`` = 1. Groups computed from the old draws are dropped; those that describe the
    chains stay. The other arguments are those of :func:`train`, with a rate of 0.001 by default.
    """
    NetModel._require(model)
    options = Training(epochs, None, learning_rate, optimizer, progress_bar)
    data = model._labelled(x, y, "The training data", sample_weight)
    return training.fine_tune(model, draws, data, options, entropy_of(key, seed), num_draws)


def distill(
    model: NetModel,
    draws: InferenceData | Sequence[Mode],
    x: Any,
    *,
    key: jax.Array | None = None,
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
    NetModel._require(model)
    options = Training(epochs, progress_bar=progress_bar)
    return distillation.distill(model, draws, x, options, entropy_of(key, seed))
