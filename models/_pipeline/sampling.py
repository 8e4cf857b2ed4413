"""``sample_net``: from a net and its data to a mixture of chains, one or more around each mode."""

import warnings
from concurrent.futures import Executor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from pp_bounded import ModeWarning
from pp_bounded._arguments import one_of, positive, whole
from pp_bounded._io import migrations
from pp_bounded._io.atomic import PathLike
from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded._memory import check_fits
from pp_bounded._run.checkpoint import RESULT, Checkpoint, opened
from pp_bounded._run.fingerprint import Fingerprint
from pp_bounded._run.jobs import run_jobs
from pp_bounded.models._net.data import BATCH_SIZE, Data, held_out_pair
from pp_bounded.models._net.mode import Arrays, Mode
from pp_bounded.models._net.model import BaseModel
from pp_bounded.models._serving.prediction import inputs_to_predict

from . import results
from .calibration import TEMPERATURES, Scorer, calibrated
from .chain import Chain, Job, Preset, beta_of
from .cycles import Cycles
from .markov import Paper, Steady
from .modes import Modes, has_own_noise, with_fitted_noise
from .training import Training, batch_size_of, default_epochs

PRESETS: dict[str, type[Preset]] = {preset.name: preset for preset in (Cycles, Steady, Paper)}

_TRAINED = "trained.nc"
_LEAST_EPOCHS = 8


def sample_net(
    model: BaseModel[Any],
    x: Any,
    y: Any,
    entropy: list[int],
    identity: dict[str, Any],
    *,
    sample_weight: Any,
    modes: Any,
    preset: str,
    epochs: float | None,
    chains_per_mode: int,
    fine_tune_epochs: float | None,
    mode_weights: Any,
    held_out: Any,
    predict_at: Any,
    keep_weights: bool,
    executor: Executor | None,
    checkpoint: PathLike | None,
    progress_bar: bool,
    **settings: Any,
) -> InferenceData:
    """``entropy`` comes from the user's key or seed, which ``identity`` names for a checkpoint."""
    one_of("preset", preset, tuple(PRESETS))
    recipe, chains = PRESETS[preset].of(settings), whole("chains_per_mode", chains_per_mode)
    beta_of(model, getattr(recipe, "beta", None), getattr(recipe, "radius", None))
    if predict_at is None and held_out is None and not keep_weights:
        raise ValueError("With keep_weights=False nothing would be kept. Give predict_at.")
    shown, tuning = progress_bar and executor is None, recipe.fine_tuning
    if fine_tune_epochs is not None:
        length = fine_tune_epochs and positive("fine_tune_epochs", fine_tune_epochs, "0 is none.")
        tuning = replace(tuning, epochs=length)

    own_data = x if isinstance(x, Data) else model._weighted(model._read(x, y), sample_weight)
    data = x if own_data is x else model._checked(own_data, "The training data")
    model = model._for_targets(data)._with(
        batch_size=model.batch_size or batch_size_of(model, data)
    )
    validation = inputs = None
    if held_out is not None:
        validation = model._labelled(*held_out_pair(held_out), "held_out", weighted=False)
    if predict_at is not None:
        inputs = inputs_to_predict(model, predict_at)
    model._check_net(data)
    wanted = Modes.of(model, data, modes, epochs)
    count = len(wanted.given)
    results.check_weights(mode_weights, count, held_out=validation is not None)

    own_data, tuning = own_data._replace(inputs=data.inputs), replace(tuning, progress_bar=shown)
    job = Job(
        model, recipe, data, own_data, validation, inputs, keep_weights, tuning,
        recipe.count(count), wanted.are_fresh, entropy,
    )  # fmt: skip
    run = _Run(job, wanted, _training(job, epochs, shown), chains, shown)
    draws = count * chains * job.count
    size, what = draws * _bytes_per_draw(job), f"Keeping {draws:,} draws"
    if isinstance(recipe, Cycles) and recipe.is_cautious(job):
        warnings.warn(
            "Without held_out the draws stay close to the checkpoint, and understate how unsure "
            "it is: give held_out for the gain and the true spread, or beta=1 if these are all "
            "the rows that it was trained on.",
            stacklevel=3,
        )
    if checkpoint is None:
        remedy = "Keep fewer, give predict_at with keep_weights=False, or give a checkpoint folder."
        check_fits(size, what, remedy)
        return assemble(results.joined(job, run.modes(executor, progress_bar), mode_weights))
    fingerprint = run.fingerprint(identity | {"epochs": epochs}, mode_weights)
    with opened(checkpoint, "sample_net", fingerprint) as folder:
        if not folder.has(RESULT):
            # Twice, because the result is a copy of the draws' own files.
            folder.check_room(2 * size, what)
            found = replace(run, checkpoint=folder).modes(executor, progress_bar)
            results.write(folder, job, found, mode_weights)
        groups = folder.read(RESULT).groups
        folder.remove(*(f"mode-*/{name}" for name in ("chain-*", "draws.nc", "finished.nc")))
    # A result may have been stored before its calibration.
    return assemble(calibrated(groups) if "tempered" in groups.get("held_out", ()) else groups)


def _training(job: Job, epochs: float | None, shown: bool) -> Training:
    training = job.preset.training
    usual = default_epochs(job.data.size, batch_size_of(job.model, job.data))
    if epochs is None and training.epochs is None and usual < _LEAST_EPOCHS:
        epochs = _LEAST_EPOCHS
    return replace(
        training, epochs=training.epochs if epochs is None else epochs, progress_bar=shown
    )


def _bytes_per_draw(job: Job) -> int:
    model = job.model
    size = job.keep_weights * sum(value.nbytes for value in model.weights.values())
    if job.inputs is not None:
        first = Scorer.of(model, None, Data(job.inputs.take(slice(1)))).predictions(model.mode)
        size += job.inputs.rows * sum(values.nbytes for values in first.values())
    scores = len(TEMPERATURES) if job.preset.calibrates else 1
    return size + (0 if job.validation is None else 8 * scores * job.validation.size)


@dataclass(frozen=True)
class _Run:
    """The modes as jobs, with the same outcome wherever and in whatever order they run."""

    job: Job
    wanted: Modes
    training: Training
    chains_per_mode: int
    progress_bar: bool
    checkpoint: Checkpoint | None = None

    def modes(self, executor: Executor | None, progress_bar: bool) -> list[results.Sampled | None]:
        """A mode that blows up is reported and left out, as None, unless all do."""
        numbers = range(len(self.wanted.given))
        outcomes = run_jobs(_Run._attempt, self, {n: n for n in numbers}, executor=executor)
        hidden = executor is None or not progress_bar
        found = dict(tqdm(outcomes, "sampling", len(numbers), unit="mode", disable=hidden))
        failures = {n: found.pop(n) for n in numbers if isinstance(found[n], Exception)}
        if not found:
            raise failures[0]
        for number, error in failures.items():
            text = f"Mode {number + 1} is left out of the mixture. {error}"
            warnings.warn(text, ModeWarning, stacklevel=4)
        return [found.get(number) for number in numbers]

    def _attempt(self, number: int) -> Any:
        held = self.checkpoint.job(f"mode-{number + 1}") if self.checkpoint else nullcontext()
        try:
            with held as folder:
                mode = self._mode(number, folder)
                chains = [
                    self._chain(mode, (number, n), folder) for n in range(self.chains_per_mode)
                ]
        except FloatingPointError as error:
            # Without its traceback, which would keep the mode's arrays alive.
            return error.with_traceback(None)
        frozen = self.job.model._library.on_host(mode.frozen)
        return results.Sampled(frozen, chains, trained=self.wanted.given[number] is None)

    def _mode(self, number: int, folder: Checkpoint | None) -> Mode:
        job, model, mode = self.job, self.job.model, self.wanted.given[number]
        if mode is None and folder and folder.has(_TRAINED):
            mode = model._checked_mode(Mode(**folder.read_arrays(_TRAINED)[0]), "A saved mode")
        elif mode is None:
            data = job.data if self.training.loss is None else job.own_data
            mode = self.wanted.trained(model, data, self.training, job.generator(number))
            if folder:
                folder.write_arrays(_TRAINED, Mode(*map(model._library.on_host, mode))._asdict())
        return mode if has_own_noise(model, mode) else with_fitted_noise(model, mode, job.data)

    def _chain(self, mode: Mode, numbers: tuple[int, int], folder: Checkpoint | None) -> Any:
        name = f"mode {numbers[0] + 1} of {len(self.wanted.given)}"
        with tqdm(desc=name, unit="step", disable=not self.progress_bar) as bar:
            chain = Chain(self.job, mode, numbers, bar)

            def keep(record: dict[str, Arrays]) -> None:
                if chain.done:
                    chain.done[-1].pop("state", None)
                chain.done.append(results.light(record) if folder else record)

            if folder:
                earlier = migrations.earlier_net_draws(folder, numbers[1], self.job.count)
                for number, record in enumerate(earlier):
                    folder.write_arrays(results.draw_file(numbers[1], number), record)
                while folder.has(name := results.draw_file(numbers[1], len(chain.done))):
                    keep(folder.read_arrays(name)[0])
            for record in self.job.preset.draws(chain):
                if folder:
                    folder.write_arrays(results.draw_file(numbers[1], len(chain.done)), record)
                keep(record)
        chain.done[-1].pop("state", None)
        return chain.done, chain.groups

    def fingerprint(self, identity: dict[str, Any], mode_weights: Any) -> Fingerprint:
        """These names are part of the format. One that a checkpoint lacks is not compared."""
        job, model, library = self.job, self.job.model, self.job.model._library
        given = [mode for mode in self.wanted.given if mode]

        def part(arrays: Arrays, *, buffers: bool) -> Arrays:
            optional = model._network.optional
            return library.on_host({n: v for n, v in arrays.items() if (n in optional) == buffers})

        def digest(data: Data) -> Any:
            """Rows that differ at each reading are known only by their number."""
            return data.size if data.fresh else model._digest(data)

        modes = [(library.on_host(m.weights), part(m.frozen, buffers=False)) for m in given]
        settings = identity | {
            "data": digest(job.own_data if library.fixed_shapes else job.data),
            "held_out": job.validation and digest(job.validation),
            "predict_at": job.inputs and digest(Data(job.inputs)),
            "sample_weight": None if job.data.weights is None else library.numpy(job.data.weights),
            "the prior": model.prior,
            "the pretrained weights": model.pretrained,
            "batch_size": model.batch_size,
            "recipe": job.preset.name,
            "modes": modes or len(self.wanted.given),
            "buffers": [part(mode.frozen, buffers=True) for mode in given or [model.mode]],
            "fine_tune_epochs": job.fine_tuning.epochs,
            "chains_per_mode": self.chains_per_mode,
            "keep_weights": job.keep_weights,
            **{f"the preset's {name}": value for name, value in vars(job.preset).items()},
        }
        first = job.data.part(np.arange(min(job.data.size, BATCH_SIZE)))
        fit = {} if job.data.fresh else {"y": Scorer.of(model, None, first).plain(model.mode)}
        values = {n: v for n, v in model._values.items() if n in model._network.sites}
        probes = {"the net's fit": fit, "the net's weights": library.on_host(values)}
        return Fingerprint(settings, probes, {"mode_weights": mode_weights})
