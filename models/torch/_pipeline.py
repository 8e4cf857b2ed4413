"""From a trained module and its data to a mixture of bounded posteriors, in one call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import xarray as xr
from torch import nn

from pp_bounded._checkpoint import Checkpoint
from pp_bounded._draw_store import Record
from pp_bounded._export import Request
from pp_bounded._inference_data import InferenceData, assemble
from pp_bounded._labels import DRAWS, Labels
from pp_bounded._mixture import Groups, ModeRun, combine
from pp_bounded._options import one_of, whole
from pp_bounded._sealed import PathLike
from pp_bounded._state import ChainState
from pp_bounded._weights import check_weighting, log_predictive
from pp_bounded.models._draws import predictions_group, stacked
from pp_bounded.models._mode import OBSERVED_SITE, Mode
from pp_bounded.models._recipe_rules import RecipeRules
from pp_bounded.models._recipes import BATCH_SIZE, PRESETS, Recipe, default_epochs
from pp_bounded.pyro import BoundedMALA, _export
from pp_bounded.pyro._backend import to_numpy
from pp_bounded.pyro._density import Density
from pp_bounded.pyro._modes import Chains, Plan, Seed, sample_modes
from pp_bounded.pyro._noise import new_seed, seeded

from . import _prediction
from ._data import Data
from ._density import NetDensity
from ._model import NetModel, check_model
from ._training import train

_TRAINED = "trained.nc"


@dataclass(frozen=True)
class _Pipeline:
    """What is done with each mode and each kept draw."""

    model: NetModel
    recipe: Recipe
    rules: RecipeRules
    kernel: BoundedMALA
    data: Data
    validation: Data | None
    inputs: Data | None
    keep_weights: bool
    progress_bar: bool

    def _train(self, **options: Any) -> Mode:
        return train(
            self.model, self.data, seed=new_seed(), progress_bar=self.progress_bar, **options
        )

    def density(self, mode: Mode) -> Density:
        return self.kernel._bind((self.data,), {"frozen": mode.frozen}, None, None)

    def seed(self, mode: Mode | None, job: Checkpoint | None) -> Seed:
        if mode is None and job and job.has(_TRAINED):
            mode = Mode(**job.read_arrays(_TRAINED)[0])
        if mode is None:
            options, least = dict(self.recipe.training), self.recipe.least_epochs
            if default_epochs(self.data.size, self.model.batch_size or 1) < least:
                options.setdefault("epochs", least)
            mode = self._train(**options)
            if job:
                job.write_arrays(_TRAINED, to_numpy(mode._asdict()))
        return Seed(self.density(mode), mode.weights)

    def prepare(self, density: Density, state: ChainState) -> ChainState:
        return self.rules.prepare(density.backend.xp, self.kernel._options, density.slices, state)

    def keep(self, density: NetDensity, state: ChainState) -> Record:
        mode, kept = Mode(density.constrain(state.position), density.frozen), Record()
        if epochs := self.recipe.fine_tune_epochs:
            mode = self._train(start=mode, epochs=epochs, **self.recipe.fine_tuning)
        if self.keep_weights:
            kept["posterior"] = mode.weights
        if self.inputs is not None:
            kept["predictions"] = _prediction.predict_draw(self.model, mode, self.inputs)
        if self.validation is not None:
            values = _prediction.log_likelihood_of_draw(self.model, mode, self.validation)
            kept["held_out"] = {OBSERVED_SITE: values}
        return kept

    def finish(self, chains: Chains) -> tuple[Groups, Any]:
        kept, density, options = chains.kept, chains.density, self.kernel._options
        assert isinstance(density, NetDensity)
        labels, weights = _export.labels_of(Request(), density), kept.get("posterior", {})
        groups = _export.region_groups(options, density, chains.summary, weights, labels)
        groups["observed_data"] = labels.dataset({OBSERVED_SITE: to_numpy(self.data.y)}, ())
        tuned = {"fine_tuned": 1} if self.recipe.fine_tune_epochs else {}
        marks = {"exact": int(options.exact and not tuned), **tuned}
        if self.keep_weights:
            groups["posterior"] = labels.dataset(weights, DRAWS).assign_attrs(marks)
        if density.frozen:
            groups["frozen"] = stacked([to_numpy(density.frozen)] * len(chains.summary.center))
        if "predictions" in kept:
            groups["predictions"] = predictions_group(kept["predictions"], xr.Dataset(attrs=marks))
        if "held_out" not in kept:
            return groups, None
        labels = Labels(dims={OBSERVED_SITE: ["input"]})
        groups["held_out"] = labels.dataset(kept["held_out"], DRAWS)
        return groups, log_predictive(kept["held_out"][OBSERVED_SITE])

    def bytes_per_draw(self) -> int:
        size = self.keep_weights * sum(value.nbytes for value in self.model.weights.values())
        if self.inputs is not None:
            size += sum(v.nbytes for v in _prediction.layout_of(self.model, self.inputs).values())
        return size + (0 if self.validation is None else 8 * self.validation.size)

    def identity(self) -> dict[str, Any]:
        """For a checkpoint: what decides the draws, beyond the plan."""
        given = {"data": self.data, "held_out": self.validation, "predict_at": self.inputs}
        return {name: data and data.digest() for name, data in given.items()} | {
            "keep_weights": self.keep_weights,
            "fine_tune_epochs": self.recipe.fine_tune_epochs,
            "batch_size": self.model.batch_size,
            "the net's values": self.model.mode,
        }


def _given_modes(model: NetModel, modes: Any) -> list[Mode | None]:
    if modes is None:
        return [model.mode]
    if isinstance(modes, Mode | Mapping | nn.Module):
        modes = [modes]
    if not isinstance(modes, list | tuple):
        return [None] * whole("modes (unless it gives trained weights)", modes)
    if not modes:
        raise ValueError("modes is an empty list. Leave it out to sample around the net's weights.")
    return [model._checked_mode(mode, "A mode") for mode in modes]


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
    epochs: int | None = None,
    num_warmup: int | None = None,
    num_samples: int | None = None,
    thinning: int | None = None,
    chains_per_mode: int = 1,
    fine_tune_epochs: int | None = None,
    weights: str | Sequence[float] = "equal",
    held_out: Any = None,
    predict_at: Any = None,
    keep_weights: bool = True,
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
        modes: By default the net's own weights. Or a list of modules, ``state_dict``s or modes of
            the same architecture; or how many times to :func:`train` the sampled layers afresh.
        held_out: Validation data: ``(x, y)``, a data set or a loader.
        predict_at: Inputs at which to predict while sampling, in any form that ``x`` can have.

    Raises:
        MemoryError: At the start, if what is to be kept cannot fit in memory.
    """
    check_model(model)
    one_of("preset", preset, tuple(PRESETS))
    recipe, given = PRESETS[preset], _given_modes(model, modes)
    if epochs is not None and given[0] is not None:
        raise ValueError("epochs is for training: drop it, or give modes as a number.")
    recipe = recipe.with_epochs(epochs, fine_tune_epochs)
    schedule = recipe.schedule(num_warmup, num_samples, thinning)
    chains = whole("chains_per_mode", chains_per_mode)
    check_weighting(weights, len(given), held_out=held_out is not None)
    if predict_at is None and held_out is None and not keep_weights:
        raise ValueError("With keep_weights=False nothing would be kept. Give predict_at.")

    with seeded(seed):
        data, validation = model._labelled(x, y, "The training data"), _held_out(model, held_out)
        inputs = None if predict_at is None else _prediction.read_inputs(model, predict_at)
        model = model.replace(batch_size=model.batch_size or data.batch_size or BATCH_SIZE)
        rules = RecipeRules.of(model, recipe, settings, data.size)
        kernel = rules.kernel(BoundedMALA)
        pipeline = _Pipeline(
            model, recipe, rules, kernel, data, validation, inputs, keep_weights, progress_bar
        )
        plan = Plan(
            kernel=kernel,
            seed=seed,
            seeds=[partial(pipeline.seed, mode) for mode in given],
            schedule=schedule,
            chains_per_mode=chains,
            evidence=isinstance(weights, str) and weights == "evidence",
            progress_bar=progress_bar,
            keep=pipeline.keep,
            finish=pipeline.finish,
            prepare=pipeline.prepare,
        )
        resumable = None
        if checkpoint is not None:
            own = {"preset": preset, "modes": given, "epochs": epochs, "settings": settings}
            density, output = pipeline.density(model.mode), {"weights": weights}
            fingerprint = plan.fingerprint(density, output, **own, **pipeline.identity())
            resumable = checkpoint, "sample_net", fingerprint

        def join(runs: list[ModeRun]) -> Groups:
            groups = combine(runs, weights, len(given))
            region = groups["region"]
            region.attrs["preset"] = preset
            if rules.sets_beta:
                region.attrs["beta"] = float((region["radius"] / region["annulus"]).mean())
            return groups

        size = pipeline.bytes_per_draw()
        remedy = "Raise thinning, or keep only predictions: predict_at with keep_weights=False."
        return assemble(
            sample_modes(plan, join, bytes_per_draw=size, remedy=remedy, resumable=resumable)
        )
