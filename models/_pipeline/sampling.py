"""``sample_net``: from a net and its data to a mixture of bounded posteriors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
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
from pp_bounded._sampler.sampler import Sampler
from pp_bounded.models._net.data import Data
from pp_bounded.models._net.mode import OBSERVED_SITE, Arrays, Mode
from pp_bounded.models._net.model import BaseModel

from .draws import predictions_group, stacked
from .modes import Modes, warn_of_another_loss, with_fitted_noise
from .placing import Placer
from .prediction import inputs_to_predict, layout_of, log_likelihood_of_mode, predict_mode
from .recipes import PRESETS, Recipe, default_epochs
from .training import Descent, Training, batch_size_of

_TRAINED = "trained.nc"


class BackEnd(ABC):
    """What ``sample_net`` needs of JAX or torch beside the model, with the user's key or seed."""

    descent: ClassVar[type[Descent]]

    @abstractmethod
    def host(self, model: Any, data: Data, temperature: float, count: int) -> Host:
        """The model bound to its data, for a run of ``count`` modes."""

    @abstractmethod
    def frozen_in(self, host: Any) -> Arrays:
        """The frozen arrays to which a mode's host is bound."""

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

    @property
    def held_out_pair(self) -> tuple[Any, Any]:
        if isinstance(self.held_out, tuple | list) and len(self.held_out) == 2:
            if not all(isinstance(part, Mapping) for part in self.held_out):
                return self.held_out[0], self.held_out[1]
        elif hasattr(self.held_out, "shape") or isinstance(self.held_out, tuple):
            raise TypeError("held_out must be inputs and their targets, (x, y), or hold both.")
        return self.held_out, None


def sample_net(model: BaseModel[Any], back_end: BackEnd, call: Arguments) -> InferenceData:
    one_of("preset", call.preset, tuple(PRESETS))
    recipe = PRESETS[call.preset].with_epochs(call.epochs, call.fine_tune_epochs)
    schedule = recipe.schedule(call.num_warmup, call.num_samples, call.thinning)
    chains, executor = (
        whole("chains_per_mode", call.chains_per_mode),
        checked_executor(call.executor),
    )
    if call.predict_at is None and call.held_out is None and not call.keep_weights:
        raise ValueError("With keep_weights=False nothing would be kept. Give predict_at.")
    modes = None if call.modes is None else Modes.of(model, call.modes)

    data = model._labelled(call.x, call.y, "The training data", call.sample_weight)
    if not model.batch_size:
        model = model._in_batches(batch_size_of(model, data))
    validation = inputs = None
    if call.held_out is not None:
        validation = model._labelled(*call.held_out_pair, "held_out", weighted=False)
    if call.predict_at is not None:
        inputs = inputs_to_predict(model, call.predict_at)
    model._check_net(data)

    # A run that an earlier release began goes on under the choices made then.
    begun = saved_settings(call.checkpoint)
    of_format_1 = bool(begun) and "buffers" not in begun
    if of_format_1 and "by_layers" not in begun:
        recipe = replace(recipe, prefers_layers=False)
    if of_format_1 and modes is None:
        modes = Modes.of(model, recipe.modes if isinstance(begun.get("modes"), int) else model.mode)
    placer = Placer.of(model, data, recipe, call.settings)
    if modes is None:
        seed = back_end.training_seed(0, 1)
        modes = Modes.by_default(model, data, recipe.modes, back_end.descent, seed)
    modes.check_epochs(call.epochs)
    count = len(modes.given)
    check_weighting(call.mode_weights, count, held_out=validation is not None)
    if modes.given[0] is not None:
        warn_of_another_loss(model, modes.given[0], data)

    job = _Job(
        back_end=back_end, placer=placer, recipe=recipe, modes=modes, validation=validation,
        inputs=inputs, keep_weights=call.keep_weights, keeps_buffers=not of_format_1,
        chains_per_mode=chains, progress_bar=call.progress_bar and executor is None,
    )  # fmt: skip
    host = back_end.host(model, data, placer.options.temperature, count)
    check_correction(placer.options, host.density.plate)
    plan = Plan(
        host=host, sampler=Sampler.of(placer.options), count=count, schedule=schedule,
        chains_per_mode=chains, mode_weights=call.mode_weights, progress_bar=call.progress_bar,
        prepare=job.prepare, keep=job.keep, finish=job.finish,
    )  # fmt: skip
    resumable = None
    if call.checkpoint is not None:
        resumable = Resumable(call.checkpoint, "sample_net", _fingerprint(call, job, plan))

    def join(runs: list[ModeRun]) -> Groups:
        groups = combine(runs, call.mode_weights, count, apart=plan.partitioned)
        region = groups["region"]
        region.attrs |= {
            "preset": call.preset,
            "trained_modes": sum(m is None for m in job.modes.given),
        }
        if placer.sets_beta:
            region.attrs["beta"] = float((region["radius"] / region["annulus"]).mean())
        if "posterior" in groups and model._observed.class_axis:
            groups["posterior"].attrs["class_axis"] = model._observed.class_axis
        return groups

    groups = sample_modes(
        plan,
        join,
        bytes_per_draw=job.bytes_per_draw(),
        remedy="Raise thinning, or keep only predictions: predict_at with keep_weights=False.",
        executor=executor,
        resumable=resumable,
    )
    return assemble(groups)


@dataclass(frozen=True, kw_only=True)
class _Job:
    """What is done with each mode and each kept draw, here or on a worker."""

    back_end: BackEnd
    placer: Placer
    recipe: Recipe
    modes: Modes
    validation: Data | None
    inputs: Any
    keep_weights: bool
    keeps_buffers: bool
    chains_per_mode: int
    progress_bar: bool

    @property
    def model(self) -> BaseModel[Any]:
        return self.placer.model

    def prepare(self, number: int, job: Checkpoint | None) -> tuple[Arrays, Callable[[Host], Any]]:
        mode = self.modes.given[number]
        if mode is not None:
            mode = with_fitted_noise(self.model, mode, self.placer.data)
        elif job and job.has(_TRAINED):
            mode = self.model._checked_mode(Mode(**job.read_arrays(_TRAINED)[0]), "A saved mode")
        else:
            mode = self._trained(number)
            if job:
                on_host = Mode(*map(self.model._library.on_host, mode))
                job.write_arrays(_TRAINED, on_host._asdict())
        return {"frozen": mode.frozen}, partial(self.placer.place, mode)

    def _trained(self, number: int) -> Mode:
        options, least = dict(self.recipe.training), self.recipe.least_epochs
        if default_epochs(self.placer.data.size, self.model.batch_size or 1) < least:
            options.setdefault("epochs", least)
        if self.modes.learning_rate and "optimizer" not in options:
            options["learning_rate"] = self.modes.learning_rate
        seed = self.back_end.training_seed(number, len(self.modes.given))
        return self._train(seed, self.modes.start, **options)

    def _train(self, seed: Any, start: Mode | None, **options: Any) -> Mode:
        training = Training(progress_bar=self.progress_bar, **options)
        return training.run(self.back_end.descent, self.model, self.placer.data, seed, start)

    def keep(self, host: Host, state: Any) -> Record:
        model, values, kept = self.model, host.values(state), Record()
        weights = model._like_own({name: values[name] for name in model.weights})
        mode = Mode(weights, self.back_end.frozen_in(host))
        if epochs := self.recipe.fine_tune_epochs:
            seed = self.back_end.tuning_seed(state)
            mode = self._train(seed, mode, epochs=epochs, **self.recipe.fine_tuning)
            if self.keep_weights and model._learns_statistics:
                kept["frozen"] = self._stored(mode.frozen)
        if self.keep_weights:
            kept["posterior"] = model._library.on_host(mode.weights)
        if self.inputs is not None:
            kept["predictions"] = predict_mode(model, mode, self.inputs)
        if self.validation is not None:
            kept["held_out"] = {OBSERVED_SITE: log_likelihood_of_mode(model, mode, self.validation)}
        return {section: dict(sorted(arrays.items())) for section, arrays in kept.items()}

    def _stored(self, frozen: Arrays) -> Arrays:
        left_out = () if self.keeps_buffers else self.model._network.optional
        return self.model._library.on_host({n: v for n, v in frozen.items() if n not in left_out})

    def finish(self, chains: Chains) -> tuple[Groups, Any]:
        """A mode's groups, and its score for stacking."""
        host, kept, labels = chains.host, chains.kept, Request().labels(chains.host)
        tuned = {"fine_tuned": 1} if self.recipe.fine_tune_epochs else {}
        marks = {"exact": int(self.placer.options.exact and not tuned), **tuned}
        weights, groups = kept.get("posterior", {}), {}
        if self.keep_weights:
            groups["posterior"] = labels.dataset(weights, DRAWS).assign_attrs(marks)
        y = self.model._library.numpy(self.placer.data.y)
        groups["observed_data"] = labels.dataset({OBSERVED_SITE: y}, ())
        groups |= region_groups(host, self.placer.describe(), chains.end, weights, labels)
        if "frozen" in kept:
            groups["frozen"] = Labels().dataset(kept["frozen"], DRAWS)
        elif frozen := self._stored(self.back_end.frozen_in(host)):
            groups["frozen"] = stacked([frozen] * self.chains_per_mode)
        if "predictions" in kept:
            groups["predictions"] = predictions_group(kept["predictions"], xr.Dataset(attrs=marks))
        if "held_out" not in kept:
            return groups, None
        groups["held_out"] = Labels(dims={OBSERVED_SITE: ["input"]}).dataset(
            kept["held_out"], DRAWS
        )
        return groups, log_predictive(kept["held_out"][OBSERVED_SITE])

    def bytes_per_draw(self) -> int:
        size = self.keep_weights * sum(value.nbytes for value in self.model.weights.values())
        if self.inputs is not None:
            size += sum(value.nbytes for value in layout_of(self.model, self.inputs).values())
        return size + (0 if self.validation is None else 8 * self.validation.size)


def _fingerprint(call: Arguments, job: _Job, plan: Plan) -> Fingerprint:
    """These names are part of the format. One that a checkpoint lacks is not compared."""
    model, data, optional = job.model, job.placer.data, job.model._network.optional

    def part(arrays: Arrays, *, buffers: bool) -> Arrays:
        return model._library.on_host(
            {n: v for n, v in arrays.items() if (n in optional) == buffers}
        )

    digest, given = partial(job.back_end.digest, model), [m for m in job.modes.given if m]
    settings = plan.host.identity(
        data=digest(data, call.x, call.y),
        held_out=job.validation and digest(job.validation, *call.held_out_pair),
        predict_at=job.inputs and digest(Data(job.inputs), call.predict_at, None),
        sample_weight=None if data.weights is None else model._library.numpy(data.weights),
        batch_size=model.batch_size,
        preset=call.preset,
        modes=[(m.weights, part(m.frozen, buffers=False)) for m in given] or plan.count,
        buffers=[part(m.frozen, buffers=True) for m in given or [model.mode]],
        epochs=call.epochs,
        fine_tune_epochs=job.recipe.fine_tune_epochs,
        chains_per_mode=plan.chains_per_mode,
        keep_weights=call.keep_weights,
        **job.back_end.identity(),
        **vars(plan.schedule),
        **job.placer.identity(),
    )
    probes = {
        "the model": plan.host.probe(),
        "the net's initial values": part(model._values, buffers=False),
    }
    return Fingerprint(settings, probes, {"mode_weights": call.mode_weights})
