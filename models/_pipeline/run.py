"""What ``sample_net`` does with its arguments and its result, in either back end."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import xarray as xr

from pp_bounded._arguments import one_of, whole
from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded._io.labels import DRAWS, Labels
from pp_bounded._mixture.join import Groups, ModeRun, combine
from pp_bounded._mixture.plan import ModePlan, Resumable, sample_modes
from pp_bounded._mixture.weights import check_weighting, log_predictive
from pp_bounded._run.checkpoint import Checkpoint
from pp_bounded._run.jobs import checked_executor
from pp_bounded._run.schedule import Schedule
from pp_bounded._run.store import Record
from pp_bounded.models._net.mode import OBSERVED_SITE, Arrays, Mode

from .draws import predictions_group, stacked
from .recipes import PRESETS, Recipe, default_epochs

_TRAINED = "trained.nc"


def recipe_of(preset: str) -> Recipe:
    one_of("preset", preset, tuple(PRESETS))
    return PRESETS[preset]


def given_modes(model: Any, modes: Any) -> list[Mode | None]:
    """Each trained mode, or None for each that is to be trained."""
    if isinstance(modes, Mode | Mapping):
        modes = [modes]
    if not isinstance(modes, list | tuple):
        return [None] * whole("modes (unless it gives trained weights)", modes)
    if not modes:
        raise ValueError("modes is an empty list. Give a Mode, or the number of nets to train.")
    return [model._checked_mode(mode, "A mode") for mode in modes]


@dataclass(frozen=True)
class NetRun:
    """The checked arguments that concern neither the data nor the kernel."""

    preset: str
    recipe: Recipe
    given: list[Mode | None]
    epochs: float | None
    schedule: Schedule
    chains_per_mode: int
    mode_weights: Any
    keep_weights: bool

    @classmethod
    def of(cls, given: list[Mode | None], call: Mapping[str, Any]) -> "NetRun":
        """``call`` holds the arguments of ``sample_net``, by name."""
        epochs, keep_weights = call["epochs"], call["keep_weights"]
        if epochs is not None and given[0] is not None:
            raise ValueError(
                "epochs is for training, but the modes are trained already. Drop it, or give "
                "modes as a number."
            )
        recipe = recipe_of(call["preset"]).with_epochs(epochs, call["fine_tune_epochs"])
        schedule = recipe.schedule(call["num_warmup"], call["num_samples"], call["thinning"])
        chains, weights = whole("chains_per_mode", call["chains_per_mode"]), call["mode_weights"]
        check_weighting(weights, len(given), held_out=call["held_out"] is not None)
        checked_executor(call["executor"])
        if call["predict_at"] is None and call["held_out"] is None and not keep_weights:
            raise ValueError("With keep_weights=False nothing would be kept. Give predict_at.")
        return cls(call["preset"], recipe, given, epochs, schedule, chains, weights, keep_weights)

    def sizes(self) -> dict[str, Any]:
        """The fields of a ``ModePlan`` that these arguments settle."""
        names = ("schedule", "chains_per_mode", "mode_weights")
        return {"count": len(self.given)} | {name: getattr(self, name) for name in names}

    def identity(self) -> dict[str, Any]:
        """For a checkpoint: those of them that decide the draws."""
        return {
            "preset": self.preset,
            "modes": len(self.given) if self.given[0] is None else self.given,
            "epochs": self.epochs,
            "fine_tune_epochs": self.recipe.fine_tune_epochs,
            "chains_per_mode": self.chains_per_mode,
            "keep_weights": self.keep_weights,
            **vars(self.schedule),
        }

    def training(self, rows: int, batch_size: int | None) -> dict[str, Any]:
        options, least = dict(self.recipe.training), self.recipe.least_epochs
        if default_epochs(rows, batch_size or 1) < least:
            options.setdefault("epochs", least)
        return options

    def mode(self, number: int, job: Checkpoint | None, train: Callable[[], Mode]) -> Mode:
        """The given mode, the one in the checkpoint, or a new one; ``train`` gives host arrays."""
        if (mode := self.given[number]) is not None:
            return mode
        if job and job.has(_TRAINED):
            return Mode(**job.read_arrays(_TRAINED)[0])
        mode = train()
        if job:
            job.write_arrays(_TRAINED, mode._asdict())
        return mode

    def finish(
        self, groups: Groups, kept: Record, frozen: Arrays, *, exact: bool
    ) -> tuple[Groups, Any]:
        """A mode's groups with those that only a net has, and its score for stacking."""
        tuned = {"fine_tuned": 1} if self.recipe.fine_tune_epochs else {}
        marks = {"exact": int(exact and not tuned), **tuned}
        groups["posterior"].attrs |= marks
        if not self.keep_weights:
            del groups["posterior"]
        if "frozen" in kept:
            groups["frozen"] = Labels().dataset(kept["frozen"], DRAWS)
        elif frozen:
            groups["frozen"] = stacked([frozen] * self.chains_per_mode)
        if "predictions" in kept:
            groups["predictions"] = predictions_group(kept["predictions"], xr.Dataset(attrs=marks))
        if "held_out" not in kept:
            return groups, None
        labels = Labels(dims={OBSERVED_SITE: ["input"]})
        groups["held_out"] = labels.dataset(kept["held_out"], DRAWS)
        return groups, log_predictive(kept["held_out"][OBSERVED_SITE])

    def sample(
        self,
        plan: ModePlan,
        *,
        bytes_per_draw: int,
        sets_beta: bool,
        attrs: Mapping[str, Any],
        executor: Executor | None,
        resumable: Resumable | None,
    ) -> InferenceData:
        """``attrs`` are settings for which the kernel has only stand-ins, as β may be too."""

        def join(runs: list[ModeRun]) -> Groups:
            groups = combine(runs, self.mode_weights, len(self.given))
            region = groups["region"]
            region.attrs |= {"preset": self.preset, **attrs}
            if sets_beta:
                region.attrs["beta"] = float((region["radius"] / region["annulus"]).mean())
            return groups

        groups = sample_modes(
            plan,
            join,
            bytes_per_draw=bytes_per_draw,
            remedy="Raise thinning, or keep only predictions: predict_at with keep_weights=False.",
            executor=executor,
            resumable=resumable,
        )
        return assemble(groups)
