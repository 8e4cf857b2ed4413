"""``sample_net`` for a JAX net."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from pp_bounded._io.atomic import PathLike
from pp_bounded._io.inference_data import InferenceData
from pp_bounded._jax.binding import Binder
from pp_bounded._jax.host import Host
from pp_bounded.models._net.data import Data
from pp_bounded.models._net.mode import Arrays, Mode
from pp_bounded.models._pipeline import sampling, tuning
from pp_bounded.models._pipeline.layer_region import Blocks

from .checks import check_key
from .model import NetModel
from .training import OptaxDescent

jax.tree_util.register_static(Blocks)


def host_of(
    model: NetModel,
    data: Data,
    key: jax.Array,
    temperature: float = 1.0,
    frozen: Arrays | None = None,
) -> Host:
    """Its compiled code lasts as long as the model. Frozen arrays are an input of that code."""
    binder, keywords = (
        model._compiled.setdefault(Binder, Binder()),
        {"frozen": frozen or model.frozen},
    )
    return Host.of(model, (data,), keywords, key, temperature=temperature, binder=binder)


@dataclass(frozen=True)
class _Jax(sampling.BackEnd):
    key: jax.Array

    descent = OptaxDescent

    def host(self, model: NetModel, data: Data, temperature: float, count: int) -> Host:
        return host_of(model, data, jax.random.split(self.key, count + 1)[0], temperature)

    @staticmethod
    def rebound(host: Host, model: NetModel, data: Data, frozen: Arrays) -> Host:
        return host_of(model, data, host.key, host.density.temperature, frozen)

    def training_seed(self, number: int, count: int) -> jax.Array:
        return jax.random.split(self.key, count + 1)[number + 1]

    def tuning_seed(self, state: Any) -> jax.Array:
        return jax.random.fold_in(state.rng_key, 0)

    def digest(self, model: NetModel, data: Data, x: Any, y: Any) -> Any:
        if data.y is None:
            return data.inputs.arrays[0] if len(data.inputs.arrays) == 1 else data.inputs.arrays
        # The targets in the type that they came in.
        return *data.inputs.arrays, data.y if y is None else jnp.asarray(model._library.array(y))

    def identity(self) -> dict[str, Any]:
        return {"key": self.key}


def sample_net(
    model: NetModel,
    x: Any,
    y: Any = None,
    *,
    key: jax.Array,
    sample_weight: Any = None,
    modes: int | Mode | Sequence[Mode] | None = None,
    preset: str = "default",
    epochs: float | None = None,
    num_warmup: int | None = None,
    num_samples: int | None = None,
    thinning: int | None = None,
    cycles: int | None = None,
    cycle_epochs: float | None = None,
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
    """Sample a bounded region around a trained net, or around each of several, and predict.

    An argument that is None takes the preset's value. A mode whose training or chain blows up is
    left out with a ``ModeWarning``.

    Args:
        model: From :func:`as_model`. Without a ``batch_size``, batches have 64 rows.
        x: The training inputs, one in each row: an array, or a tuple or dict of arrays.
        y: Their targets, unless the dict holds them.
        key: The random key.
        sample_weight: How much each row counts. Only the ratios matter.
        modes: Modes that are trained already, or how many nets to train afresh. By default the
            net's own weights; if those have not learned the data, it is trained first, with a
            warning.
        preset: ``"cycles"`` goes out to a wide wall and cools there, again and again. It predicts
            best, but its draws are no posterior's. ``"steady"`` is one Markov chain in a narrow
            region, and ``"paper"`` the lbMALA paper's Algorithm 1. ``"default"`` is the first,
            or the second if an argument is given that only it has.
        epochs: Of training, for each mode.
        num_warmup: As for ``MCMC``, for each Markov chain. A transition is ``num_steps`` gradients.
        num_samples: As for ``MCMC``.
        thinning: As for ``MCMC``.
        cycles: For each chain. Its draws are its mode and the end of each cycle. By default the
            modes share 8, or 16 with ``held_out``.
        cycle_epochs: A cycle's length. By default about half of a usual training's.
        chains_per_mode: Chains that share each mode's region.
        fine_tune_epochs: Train each kept draw for this long. It is then no posterior draw.
        mode_weights: Of the modes, as for ``sample_mixture``.
        held_out: Validation data ``(x, y)``. Each draw's log likelihood of each row goes into the
            group ``held_out``. The cycles choose ``beta`` and ``temperature`` on it, and calibrate
            their mixture; if that is no better than the calibrated modes, those are the result.
        predict_at: Inputs at which to predict while sampling, into the ``predictions`` group.
        keep_weights: If False, keep only the predictions.
        executor: Runs the modes as jobs: a ``concurrent.futures.Executor`` or a Dask ``Client``.
        checkpoint: A folder that keeps the trained modes, and the draws as they come; the result is
            read from it as it is used. The same call goes on where a stopped run left off.
        progress_bar: Whether to show progress.
        **settings: Arguments of ``BoundedMALA`` in place of the preset's. The cycles take ``beta``,
            ``radius`` and ``temperature``.

    Raises:
        MemoryError: At the start, if what is to be kept cannot fit in memory.
    """
    NetModel._require(model)
    check_key(key)
    call = sampling.Arguments(
        x=x, y=y, sample_weight=sample_weight, modes=modes, preset=preset, epochs=epochs,
        num_warmup=num_warmup, num_samples=num_samples, thinning=thinning, cycles=cycles,
        cycle_epochs=cycle_epochs,
        chains_per_mode=chains_per_mode, fine_tune_epochs=fine_tune_epochs,
        mode_weights=mode_weights, held_out=held_out, predict_at=predict_at,
        keep_weights=keep_weights, executor=executor, checkpoint=checkpoint,
        progress_bar=progress_bar, settings=settings,
    )  # fmt: skip
    return sampling.sample_net(model, _Jax(key), call)


def choose_settings(
    model: NetModel,
    x: Any,
    y: Any = None,
    *,
    held_out: Any,
    key: jax.Array,
    modes: Mode | Sequence[Mode] | None = None,
    prior_scales: Sequence[float] | None = None,
    betas: Sequence[float] = tuning.BETAS,
    **options: Any,
) -> tuning.Choice:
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
        modes: Trained weights; by default the model's own.
        prior_scales: Values for the prior's ``scale``; by default only the present one.
        betas: Values for β.
        **options: Further arguments of :func:`sample_net`.
    """
    NetModel._require(model)
    sample = partial(sample_net, x=x, y=y, key=key)
    return tuning.choose_settings(sample, model, held_out, modes, prior_scales, betas, options)
