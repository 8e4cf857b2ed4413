"""``sample_net``: from a net and its data to a mixture of bounded posteriors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, ClassVar

import xarray as xr

from pp_bounded._arguments import one_of, whole
from pp_bounded._host import Host
from pp_bounded._io.atomic import PathLike
from pp_bounded._io.groups import Groups, Request, region_groups
from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded._io.labels import DRAWS, Labels
from pp_bounded._mixture.join import ModeRun, combine
from pp_bounded._mixture.plan import Chains, Plan, Resumable, sample_modes
from pp_bounded._mixture.weights import check_weighting, log_predictive
from pp_bounded._run.checkpoint import Checkpoint, saved_settings
from pp_bounded._run.fingerprint import Fingerprint
from pp_bounded._run.jobs import checked_executor
from pp_bounded._run.store import Record
from pp_bounded._sampler.refusals import check_correction
from pp_bounded.models._net.data import Data, held_out_pair
from pp_bounded.models._net.mode import OBSERVED_SITE, Arrays, Mode
from pp_bounded.models._net.model import BaseModel
from pp_bounded.models._serving.draws import predictions_group, stacked
from pp_bounded.models._serving.prediction import inputs_to_predict, layout_of

from .calibration import TEMPERATURES, UNTEMPERED, calibrated
from .cycles import SETTINGS, Cycles, warn_if_all_failed, with_choices
from .mode_host import ModeHost
from .modes import Modes, warn_of_another_loss, with_fitted_noise
from .placing import Placer
from .recipes import PRESETS, Recipe, default_epochs
from .training import Descent, Training, batch_size_of

_TRAINED = "trained.nc"


class BackEnd(ABC):
    """What ``sample_net`` needs of JAX or torch beside the model, with the user's key or seed."""

    descent: ClassVar[type[Descent]]

    @abstractmethod
    def host(self, model: Any, data: Data, temperature: float, count: int) -> Host:
        """The model bound to its data, for a run of ``count`` modes."""

    @staticmethod
    @abstractmethod
    def rebound(host: Any, model: Any, data: Data, frozen: Arrays) -> Host:
        """The host, with its random numbers, for another model of the same weights."""

    @abstractmethod
    def training_seed(self, number: int, count: int) -> Any:
        """For the training of one of ``count`` modes."""

    @abstractmethod
    def tuning_seed(self, state: Any) -> Any:
        """For the fine-tuning of a chain's present draw."""

    @abstractmethod
    def digest(self, model: Any, data: Data, x: Any, y: Any) -> Any:
        """What a checkpoint knows ``data`` by, which was read from ``x`` and ``y``."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """The key or seed, by its name."""


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """Those of ``sample_net``, as the user gave them."""

    x: Any
    y: Any
    sample_weight: Any
    modes: Any
    preset: str
    epochs: float | None
    num_warmup: int | None
    num_samples: int | None
    thinning: int | None
    cycles: int | None
    cycle_epochs: float | None
    chains_per_mode: int
    fine_tune_epochs: float | None
    mode_weights: Any
    held_out: Any
    predict_at: Any
    keep_weights: bool
    executor: Executor | None
    checkpoint: PathLike | None
    progress_bar: bool
    settings: Mapping[str, Any]


def sample_net(model: BaseModel[Any], back_end: BackEnd, call: Arguments) -> InferenceData:
    # A run that an earlier release began goes on under the choices made then.
    begun = saved_settings(call.checkpoint)
    of_format_1 = bool(begun) and "buffers" not in begun
    preset = _preset(call, of_format_1=of_format_1)
    recipe = PRESETS.get(preset, PRESETS["steady"]).with_epochs(call.epochs, call.fine_tune_epochs)
    schedule = recipe.schedule(call.num_warmup, call.num_samples, call.thinning)
    chains = whole("chains_per_mode", call.chains_per_mode)
    executor = checked_executor(call.executor)
    if call.predict_at is None and call.held_out is None and not call.keep_weights:
        raise ValueError("With keep_weights=False nothing would be kept. Give predict_at.")
    modes = None if call.modes is None else Modes.of(model, call.modes)

    data = model._labelled(call.x, call.y, "The training data", call.sample_weight)
    if not model.batch_size:
        model = model._with(batch_size=batch_size_of(model, data))
    validation = inputs = None
    if call.held_out is not None:
        validation = model._labelled(*held_out_pair(call.held_out), "held_out", weighted=False)
    if call.predict_at is not None:
        inputs = inputs_to_predict(model, call.predict_at)
    model._check_net(data)

    if of_format_1 and "by_layers" not in begun:
        recipe = replace(recipe, prefers_layers=False)
    if of_format_1 and modes is None:
        modes = Modes.of(model, recipe.modes if isinstance(begun.get("modes"), int) else model.mode)
    placer = None if preset == "cycles" else Placer.of(model, data, recipe, call.settings)
    if modes is None:
        seed = back_end.training_seed(0, 1)
        modes = Modes.by_default(model, data, recipe.modes, back_end.descent, seed)
    modes.check_epochs(call.epochs)
    count = len(modes.given)
    check_weighting(call.mode_weights, count, held_out=validation is not None)
    if modes.given[0] is not None:
        warn_of_another_loss(model, modes.given[0], data)
    walk = placer or _cycles(model, data, modes, call)

    job = _Job(
        back_end=back_end, model=model, walk=walk, recipe=recipe, modes=modes,
        validation=validation, inputs=inputs, keep_weights=call.keep_weights,
        of_format_1=of_format_1, watches=preset != "paper" and not of_format_1,
        chains_per_mode=chains, progress_bar=call.progress_bar and executor is None,
    )  # fmt: skip
    base = back_end.host(walk.model, data, walk.temperature, count)
    if placer:
        check_correction(placer.options, base.density.plate)
    host: Any = ModeHost(base, walk, back_end.rebound, validation, inputs, model.frozen)
    plan = Plan(
        host=host, sampler=walk.sampler, count=count,
        schedule=walk.schedule if isinstance(walk, Cycles) else schedule,
        chains_per_mode=chains, mode_weights=call.mode_weights, progress_bar=call.progress_bar,
        prepare=job.prepare, keep=job.keep, finish=job.finish,
    )  # fmt: skip
    resumable = None
    if call.checkpoint is not None:
        resumable = Resumable(call.checkpoint, "sample_net", _fingerprint(call, job, plan, preset))

    def join(runs: list[ModeRun]) -> Groups:
        groups = combine(runs, call.mode_weights, count, apart=plan.partitioned)
        region = groups["region"]
        region.attrs |= {"preset": preset, "trained_modes": sum(m is None for m in modes.given)}
        if placer and placer.sets_beta:
            region.attrs["beta"] = float((region["radius"] / region["annulus"]).mean())
        if "posterior" in groups and model._observed.class_axis:
            groups["posterior"].attrs["class_axis"] = model._observed.class_axis
        return groups

    remedy = "Raise thinning" if placer else "Run fewer cycles"
    groups = sample_modes(
        plan,
        join,
        bytes_per_draw=job.bytes_per_draw(),
        remedy=f"{remedy}, or keep only predictions: predict_at with keep_weights=False.",
        executor=executor,
        resumable=resumable,
    )
    if isinstance(walk, Cycles):
        groups = with_choices(groups, walk.search)
        if validation is None:
            warn_if_all_failed(groups)
        else:
            groups = calibrated(groups)
    return assemble(groups)


def _preset(call: Arguments, *, of_format_1: bool) -> str:
    """By default the cycles, unless the call asks for what only a Markov chain has."""
    one_of("preset", call.preset, ("default", "cycles", *PRESETS))
    given = {name: value for name, value in vars(call).items() if value is not None}
    of_cycles = [name for name in ("cycles", "cycle_epochs") if name in given]
    of_chains = only_for_chains(given | dict(call.settings))
    preset = call.preset
    if preset == "default":
        preset = "steady" if (of_chains or of_format_1) and not of_cycles else "cycles"
    if foreign := of_chains if preset == "cycles" else of_cycles:
        raise TypeError(
            f'The preset {preset!r} has no {", ".join(foreign)}. The length of "cycles" is set by '
            "cycles and cycle_epochs, and that of the others by num_warmup, num_samples and "
            f"thinning. Only those take settings of BoundedMALA beside {', '.join(SETTINGS)}."
        )
    return preset


def only_for_chains(arguments: Mapping[str, Any]) -> list[str]:
    """Those of ``sample_net``'s arguments that the cycles cannot honour."""
    general = {*(field.name for field in fields(Arguments)), *SETTINGS}
    general -= {"num_warmup", "num_samples", "thinning"}
    words = {"beta": ("auto",), "mode_weights": ("mass", "evidence")}
    return [
        f"{name}={value!r}" if name in general else name
        for name, value in arguments.items()
        if name not in general or (isinstance(value, str) and value in words.get(name, ()))
    ]


def _cycles(model: BaseModel[Any], data: Data, modes: Modes, call: Arguments) -> Cycles:
    return Cycles.of(
        model, data, call.settings, first=modes.given[0] or modes.start,
        num_modes=len(modes.given), held_out=call.held_out is not None, cycles=call.cycles,
        cycle_epochs=call.cycle_epochs,
    )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class _Job:
    """What is done with each mode and each kept draw, here or on a worker.

    ``model`` is the one that is trained. ``watches`` says to score each draw on some training rows.
    """

    back_end: BackEnd
    model: BaseModel[Any]
    walk: Placer | Cycles
    recipe: Recipe
    modes: Modes
    validation: Data | None
    inputs: Any
    keep_weights: bool
    of_format_1: bool
    watches: bool
    chains_per_mode: int
    progress_bar: bool

    def prepare(self, number: int, job: Checkpoint | None) -> tuple[Arrays, Callable[[Host], Any]]:
        mode = self.modes.given[number]
        if mode is not None:
            mode = with_fitted_noise(self.model, mode, self.walk.data)
        elif job and job.has(_TRAINED):
            mode = self.model._checked_mode(Mode(**job.read_arrays(_TRAINED)[0]), "A saved mode")
        else:
            mode = self._trained(number)
            if job:
                on_host = Mode(*map(self.model._library.on_host, mode))
                job.write_arrays(_TRAINED, on_host._asdict())
        return {"frozen": mode.frozen}, partial(self.walk.place, mode)

    def _trained(self, number: int) -> Mode:
        options, least = dict(self.recipe.training), self.recipe.least_epochs
        if default_epochs(self.walk.data.size, self.model.batch_size or 1) < least:
            options.setdefault("epochs", least)
        if self.modes.learning_rate and "optimizer" not in options:
            options["learning_rate"] = self.modes.learning_rate
        seed = self.back_end.training_seed(number, len(self.modes.given))
        return self._train(seed, self.modes.start, **options)

    def _train(self, seed: Any, start: Mode | None, **options: Any) -> Mode:
        training = Training(progress_bar=self.progress_bar, **options)
        return training.run(self.back_end.descent, self.model, self.walk.data, seed, start)

    def keep(self, host: Any, state: Any) -> Record:
        model, mode, kept = self.model, host.draw(state), Record()
        epochs = self.recipe.fine_tune_epochs
        if epochs:
            seed = self.back_end.tuning_seed(state)
            tuned = self._train(seed, mode, epochs=epochs, **self.recipe.fine_tuning)
            mode = tuned if model._learns_statistics else Mode(tuned.weights, mode.frozen)
        if self.keep_weights:
            kept["posterior"] = model._library.on_host(mode.weights)
            if host.normalizes or (epochs and model._learns_statistics):
                kept["frozen"] = self._stored(mode.frozen)
        if self.inputs is not None:
            kept["predictions"] = host.predictions(mode)
        if self.watches:
            kept["training_fit"] = {OBSERVED_SITE: host.watched.plain(mode)}
        if isinstance(self.walk, Cycles):
            kept["cycles"] = self.walk.cycle_of(host, state)
            if self.validation is not None:
                kept["held_out"] = {"tempered": host.held_out.tempered(mode)}
        elif self.validation is not None:
            kept["held_out"] = {OBSERVED_SITE: host.held_out.plain(mode)}
        return {section: dict(sorted(arrays.items())) for section, arrays in kept.items()}

    def _stored(self, frozen: Arrays) -> Arrays:
        left_out = self.model._network.optional if self.of_format_1 else ()
        return self.model._library.on_host({n: v for n, v in frozen.items() if n not in left_out})

    def finish(self, chains: Chains) -> tuple[Groups, Any]:
        """A mode's groups, and its score for stacking."""
        host: Any = chains.host
        kept, labels = chains.kept, Request().labels(host)
        tuned = {"fine_tuned": 1} if self.recipe.fine_tune_epochs else {}
        marks = {"exact": int(self.walk.exact and not tuned), **tuned}
        weights, groups = kept.get("posterior", {}), {}
        if self.keep_weights:
            groups["posterior"] = labels.dataset(weights, DRAWS).assign_attrs(marks)
        y = self.model._library.numpy(self.walk.data.y)
        groups["observed_data"] = labels.dataset({OBSERVED_SITE: y}, ())
        groups |= region_groups(host, self.walk.describe(), chains.end, weights, labels)
        if "frozen" in kept:
            groups["frozen"] = Labels().dataset(kept["frozen"], DRAWS)
        elif frozen := self._stored(host.frozen):
            groups["frozen"] = stacked([frozen] * self.chains_per_mode)
        if "predictions" in kept:
            groups["predictions"] = predictions_group(kept["predictions"], xr.Dataset(attrs=marks))
        rows = Labels(dims={OBSERVED_SITE: ["input"], "tempered": ["calibration", "input"]})
        for name in ("training_fit", "cycles", "held_out"):
            groups |= {name: rows.dataset(kept[name], DRAWS)} if name in kept else {}
        if (scores := kept.get("held_out")) is None:
            return groups, None
        plain = scores["tempered"][:, :, UNTEMPERED] if "tempered" in scores else scores["y"]
        return groups, log_predictive(plain)

    def bytes_per_draw(self) -> int:
        size = self.keep_weights * sum(value.nbytes for value in self.model.weights.values())
        if self.inputs is not None:
            size += sum(value.nbytes for value in layout_of(self.model, self.inputs).values())
        scores = len(TEMPERATURES) if isinstance(self.walk, Cycles) else 1
        return size + (0 if self.validation is None else 8 * scores * self.validation.size)


def _fingerprint(call: Arguments, job: _Job, plan: Plan, preset: str) -> Fingerprint:
    """These names are part of the format. One that a checkpoint lacks is not compared."""
    model, data, optional = job.model, job.walk.data, job.model._network.optional

    def part(arrays: Arrays, *, buffers: bool) -> Arrays:
        return model._library.on_host(
            {n: v for n, v in arrays.items() if (n in optional) == buffers}
        )

    digest, given = partial(job.back_end.digest, model), [m for m in job.modes.given if m]
    settings = plan.host.identity(
        data=digest(data, call.x, call.y),
        held_out=job.validation and digest(job.validation, *held_out_pair(call.held_out)),
        predict_at=job.inputs and digest(Data(job.inputs), call.predict_at, None),
        sample_weight=None if data.weights is None else model._library.numpy(data.weights),
        batch_size=model.batch_size,
        preset=call.preset,
        recipe=preset,
        modes=[(m.weights, part(m.frozen, buffers=False)) for m in given] or plan.count,
        buffers=[part(m.frozen, buffers=True) for m in given or [model.mode]],
        epochs=call.epochs,
        fine_tune_epochs=job.recipe.fine_tune_epochs,
        chains_per_mode=plan.chains_per_mode,
        keep_weights=call.keep_weights,
        **job.back_end.identity(),
        **vars(plan.schedule),
        **job.walk.identity(),
    )
    probes = {
        "the model": plan.host.probe(),
        "the net's initial values": part(model._values, buffers=False),
    }
    return Fingerprint(settings, probes, {"mode_weights": call.mode_weights})
