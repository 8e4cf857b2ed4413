"""``sample_net`` for a JAX net."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from pp_bounded._io.atomic import PathLike
from pp_bounded._io.inference_data import InferenceData
from pp_bounded._jax.binding import Binder
from pp_bounded._jax.host import Host
from pp_bounded.models._net.data import Data
from pp_bounded.models._net.mode import Arrays, Mode
from pp_bounded.models._pipeline import sampling
from pp_bounded.models._pipeline.layer_region import Blocks

from .checks import check_key
from .model import NetModel
from .training import OptaxDescent

jax.tree_util.register_static(Blocks)


def host_of(model: NetModel, data: Data, key: jax.Array, temperature: float = 1.0) -> Host:
    """Its compiled code lasts as long as the model. Frozen arrays are an input of that code."""
    binder, keywords = model._compiled.setdefault(Binder, Binder()), {"frozen": model.frozen}
    return Host.of(model, (data,), keywords, key, temperature=temperature, binder=binder)


@dataclass(frozen=True)
class _Jax(sampling.BackEnd):
    key: jax.Array

    descent = OptaxDescent

    def host(self, model: NetModel, data: Data, temperature: float, count: int) -> Host:
        return host_of(model, data, jax.random.split(self.key, count + 1)[0], temperature)

    def frozen_in(self, host: Host) -> Arrays:
        return host.density.arguments.unpack()[1]["frozen"]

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
        preset: ``"default"``, in which the wall binds and the chain crosses the region, or
            ``"paper"``, the lbMALA paper's Algorithm 1.
        epochs: Of training, for each mode.
        num_warmup: As for ``MCMC``, for each chain. A transition is ``num_steps`` gradients.
        num_samples: As for ``MCMC``.
        thinning: As for ``MCMC``.
        chains_per_mode: Chains that share each mode's region.
        fine_tune_epochs: Train each kept draw for this long. It is then no posterior draw.
        mode_weights: Of the modes, as for ``sample_mixture``.
        held_out: Validation data ``(x, y)``, which ``mode_weights="stacking"`` needs. Each draw's
            log likelihood of each row goes into the group ``held_out``.
        predict_at: Inputs at which to predict while sampling, into the ``predictions`` group.
        keep_weights: If False, keep only the predictions.
        executor: Runs the modes as jobs: a ``concurrent.futures.Executor`` or a Dask ``Client``.
        checkpoint: A folder that keeps the trained modes, and the draws as they come; the result is
            read from it as it is used. The same call goes on where a stopped run left off.
        progress_bar: Whether to show progress.
        **settings: Arguments of ``BoundedMALA``, such as ``beta`` or ``correction``, in place of
            the preset's.

    Raises:
        MemoryError: At the start, if what is to be kept cannot fit in memory.
    """
    NetModel._require(model)
    check_key(key)
    call = sampling.Arguments(
        x=x, y=y, sample_weight=sample_weight, modes=modes, preset=preset, epochs=epochs,
        num_warmup=num_warmup, num_samples=num_samples, thinning=thinning,
        chains_per_mode=chains_per_mode, fine_tune_epochs=fine_tune_epochs,
        mode_weights=mode_weights, held_out=held_out, predict_at=predict_at,
        keep_weights=keep_weights, executor=executor, checkpoint=checkpoint,
        progress_bar=progress_bar, settings=settings,
    )  # fmt: skip
    return sampling.sample_net(model, _Jax(key), call)
