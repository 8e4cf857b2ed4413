"""``sample_net`` for a torch net."""

import zlib
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pp_bounded._io.atomic import PathLike
from pp_bounded._io.inference_data import InferenceData
from pp_bounded.models._net.data import Data, windows
from pp_bounded.models._net.mode import Arrays
from pp_bounded.models._pipeline import sampling, tuning
from pp_bounded.models._pipeline.recipes import BATCH_SIZE
from pp_bounded.pyro._host import Host
from pp_bounded.pyro._noise import new_seed, seeded

from ._model import NetModel
from ._training import TorchDescent


@dataclass(frozen=True)
class _Torch(sampling.BackEnd):
    """Seeds come from torch's global generator, which each job has seeded for its mode."""

    seed: int

    descent = TorchDescent

    def host(self, model: NetModel, data: Data, temperature: float, count: int) -> Host:
        return Host.of(model, (data,), {}, self.seed, temperature=temperature)

    @staticmethod
    def rebound(host: Host, model: NetModel, data: Data, frozen: Arrays) -> Host:
        temperature = host.density.temperature
        other = Host.of(model, (data,), {"frozen": frozen}, host.seed, temperature=temperature)
        return replace(other, stream=host.stream)

    def training_seed(self, number: int, count: int) -> int:
        return new_seed()

    def tuning_seed(self, state: Any) -> int:
        return new_seed()

    def digest(self, model: NetModel, data: Data, x: Any, y: Any) -> int:
        total = 0
        for rows, _ in windows(data.size, BATCH_SIZE, overlap=False):
            batch = data.take(rows)
            for part in batch.inputs.arrays + ([] if batch.y is None else [batch.y]):
                total = zlib.crc32(part.double().numpy(force=True).tobytes(), total)
        return total

    def identity(self) -> dict[str, Any]:
        return {"seed": self.seed}


def sample_net(
    model: NetModel,
    x: Any,
    y: Any = None,
    *,
    seed: int,
    sample_weight: Any = None,
    modes: Any = None,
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

    The presets, the result and the other arguments are those of ``pp_bounded.models.sample_net``.

    Args:
        model: From :func:`as_model`. Without a ``batch_size``, batches have the loader's, or 64.
        x: The training inputs, or a data set or loader with the targets.
        y: The targets.
        seed: For all that is random. Torch's global generator is left as it was.
        modes: Also a list of modules or state dicts of the same architecture. A number says how
            many times to :func:`train` the sampled layers afresh.
        held_out: Validation data: ``(x, y)``, a data set or a loader.
        predict_at: Inputs at which to predict while sampling, in any form that ``x`` can have.

    Raises:
        MemoryError: At the start, if what is to be kept cannot fit in memory.
    """
    NetModel._require(model)
    call = sampling.Arguments(
        x=x, y=y, sample_weight=sample_weight, modes=modes, preset=preset, epochs=epochs,
        num_warmup=num_warmup, num_samples=num_samples, thinning=thinning, cycles=cycles,
        cycle_epochs=cycle_epochs,
        chains_per_mode=chains_per_mode, fine_tune_epochs=fine_tune_epochs,
        mode_weights=mode_weights, held_out=held_out, predict_at=predict_at,
        keep_weights=keep_weights, executor=executor, checkpoint=checkpoint,
        progress_bar=progress_bar, settings=settings,
    )  # fmt: skip
    with seeded(seed):
        return sampling.sample_net(model, _Torch(seed), call)


def choose_settings(
    model: NetModel,
    x: Any,
    y: Any = None,
    *,
    held_out: Any,
    seed: int,
    modes: Any = None,
    prior_scales: Sequence[float] | None = None,
    betas: Sequence[float] = tuning.BETAS,
    **options: Any,
) -> tuning.Choice:
    """Sample for each prior scale and β, as ``pp_bounded.models.choose_settings`` does."""
    NetModel._require(model)
    sample = partial(sample_net, x=x, y=y, seed=seed)
    return tuning.choose_settings(sample, model, held_out, modes, prior_scales, betas, options)
