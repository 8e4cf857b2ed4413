"""From a trained module and its data to a mixture of bounded posteriors, in one call."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from torch import nn

from pp_bounded._io.atomic import PathLike
from pp_bounded._io.export import Request
from pp_bounded._io.inference_data import InferenceData
from pp_bounded._io.labels import DRAWS
from pp_bounded._mixture.join import Groups
from pp_bounded._mixture.plan import Chains, Resumable, Seed
from pp_bounded._run.checkpoint import Checkpoint
from pp_bounded._run.store import Record
from pp_bounded._sampler.state import ChainState
from pp_bounded.models._net.mode import OBSERVED_SITE, Arrays, Mode
from pp_bounded.models._pipeline.recipe_rules import RecipeRules
from pp_bounded.models._pipeline.recipes import BATCH_SIZE
from pp_bounded.models._pipeline.run import NetRun, given_modes
from pp_bounded.pyro import BoundedMALA, _export
from pp_bounded.pyro._backend import to_numpy
from pp_bounded.pyro._density import Density
from pp_bounded.pyro._modes import Plan
from pp_bounded.pyro._noise import new_seed, seeded

from . import _prediction
from ._data import Data
from ._density import NetDensity
from ._model import NetModel, check_model
from ._training import train


@dataclass(frozen=True)
class _Pipeline:
    """What is done with each mode and each kept draw."""

    model: NetModel
    run: NetRun
    rules: RecipeRules
    kernel: BoundedMALA
    data: Data
    validation: Data | None
    inputs: Data | None
    progress_bar: bool

    def _train(self, **options: Any) -> Mode:
        return train(
            self.model, self.data, seed=new_seed(), progress_bar=self.progress_bar, **options
        )

    def density(self, frozen: Arrays) -> Density:
        return self.kernel._bind((self.data,), {"frozen": frozen}, None, None)

    def seed(self, number: int, job: Checkpoint | None) -> Seed:
        options = self.run.training(self.data.size, self.model.batch_size)
        mode = self.run.mode(number, job, lambda: to_numpy(self._train(**options)))
        weights, frozen = map(self.model._tensors, mode)
        return Seed(weights, None, {"frozen": frozen})

    def prepare(self, density: Density, state: ChainState) -> ChainState:
        return self.rules.prepare(density.backend.xp, self.kernel._options, density.slices, state)

    def keep(self, density: NetDensity, state: ChainState) -> Record:
        mode, kept = Mode(density.constrain(state.position), density.frozen), Record()
        if epochs := self.run.recipe.fine_tune_epochs:
            mode = self._train(start=mode, epochs=epochs, **self.run.recipe.fine_tuning)
        if self.run.keep_weights:
            kept["posterior"] = mode.weights
        if self.inputs is not None:
            kept["predictions"] = _prediction.predict_draw(self.model, mode, self.inputs)
        if self.validation is not None:
            values = _prediction.log_likelihood_of_draw(self.model, mode, self.validation)
            kept["held_out"] = {OBSERVED_SITE: values}
        return kept

    def finish(self, chains: Chains) -> tuple[Groups, Any]:
        kept, density, options = chains.kept, chains.density, self.kernel._options
        labels, weights = _export.labels_of(Request(), density), kept.get("posterior", {})
        groups = _export.region_groups(options, density, chains.end, weights, labels)
        groups["observed_data"] = labels.dataset({OBSERVED_SITE: to_numpy(self.data.y)}, ())
        groups["posterior"] = labels.dataset(weights, DRAWS)
        return self.run.finish(groups, kept, to_numpy(density.frozen), exact=options.exact)

    def bytes_per_draw(self) -> int:
        size = self.run.keep_weights * sum(value.nbytes for value in self.model.weights.values())
        if self.inputs is not None:
            size += sum(v.nbytes for v in _prediction.layout_of(self.model, self.inputs).values())
        return size + (0 if self.validation is None else 8 * self.validation.size)

    def identity(self) -> dict[str, Any]:
        """For a checkpoint: what decides the draws, beyond the plan."""
        given = {"data": self.data, "held_out": self.validation, "predict_at": self.inputs}
        return {name: data and data.digest() for name, data in given.items()} | {
            **self.run.identity(),
            "batch_size": self.model.batch_size,
            "the net's values": self.model.mode,
        }


def _held_out(model: NetModel, held_out: Any) -> Data | None:
    if held_out is None:
        return None
    is_pair = isinstance(held_out, tuple | list)
    if is_pair and len(held_out) != 2:
        raise TypeError("held_out must be inputs and their targets, (x, y), or a loader.")
    x, y = held_out if is_pair else (held_out, None)
    return model._labelled(x, y, "held_out")


def sample_net(
    model: NetModel,
    x: Any,
    y: Any = None,
    *,
    seed: int,
    modes: Any = None,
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

    The presets, the result and the other arguments are those of ``pp_bounded.models.sample_net``.

    Args:
        model: From :func:`as_model`. Without a ``batch_size``, batches have the loader's, or 64.
        x: The training inputs, or a data set or loader with the targets.
        y: The targets.
        seed: For all that is random. Torch's global generator is left as it was.
        modes: By default the net's own weights. Or a list of modules, state dicts or modes of
            the same architecture; or how many times to :func:`train` the sampled layers afresh.
        held_out: Validation data: ``(x, y)``, a data set or a loader.
        predict_at: Inputs at which to predict while sampling, in any form that ``x`` can have.

    Raises:
        MemoryError: At the start, if what is to be kept cannot fit in memory.
    """
    check_model(model)
    modes = model.mode if modes is None else modes
    given = given_modes(model, [modes] if isinstance(modes, nn.Module) else modes)
    run = NetRun.of(given, locals())
    with seeded(seed):
        data, validation = model._labelled(x, y, "The training data"), _held_out(model, held_out)
        inputs = None if predict_at is None else _prediction.read_inputs(model, predict_at)
        model = model.replace(batch_size=model.batch_size or data.batch_size or BATCH_SIZE)
        rules = RecipeRules.of(model, run.recipe, settings, data.size)
        kernel, shown = rules.kernel(BoundedMALA), progress_bar and executor is None
        pipeline = _Pipeline(model, run, rules, kernel, data, validation, inputs, shown)
        plan = Plan(
            kernel=kernel,
            seed=seed,
            bind=pipeline.density,
            progress_bar=progress_bar,
            seed_of=pipeline.seed,
            keep=pipeline.keep,
            finish=pipeline.finish,
            prepare=pipeline.prepare,
            **run.sizes(),
        )
        resumable = None
        if checkpoint is not None:
            own = pipeline.identity() | {"settings": settings}
            fingerprint = plan.fingerprint(pipeline.density(model.frozen), {}, **own)
            resumable = Resumable(checkpoint, "sample_net", fingerprint)
        return run.sample(
            plan,
            bytes_per_draw=pipeline.bytes_per_draw(),
            sets_beta=rules.sets_beta,
            attrs={},
            executor=executor,
            resumable=resumable,
        )
