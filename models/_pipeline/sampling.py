"""``sample_net``: from a net and its data to a mixture of chains, one or more around each mode."""

import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from pp_bounded import ModeWarning
from pp_bounded._arguments import PathLike, one_of, positive, whole
from pp_bounded._io import migrations
from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded._memory import check_fits
from pp_bounded._mixture.weights import check_weighting
from pp_bounded._run.checkpoint import RESULT, Checkpoint, opened
from pp_bounded._run.jobs import run_jobs
from pp_bounded.models._net.data import BATCH_SIZE, Data
from pp_bounded.models._net.labelled import fitted_to, held_out_rows
from pp_bounded.models._net.mode import Arrays, Mode
from pp_bounded.models._net.model import BaseModel, check_model
from pp_bounded.models._serving.prediction import inputs_to_predict

from . import results
from .calibration import TEMPERATURES, Scorer, calibrated
from .chain import Chain, Job, Preset, beta_of
from .cycles import Cycles
from .markov import Paper, Steady
from .modes import Modes, check_not_by_heart, with_noise
from .training import Training, default_epochs

PRESETS: dict[str, type[Preset]] = {preset.name: preset for preset in (Cycles, Steady, Paper)}

_WEIGHTINGS = ("equal", "stacking")
_TRAINED = "trained.nc"
_LEAST_EPOCHS = 8


def sample_net(
    model: BaseModel[Any],
    x: Any,
    y: Any = None,
    *,
    key: Any = None,
    seed: int | None = None,
    sample_weight: Any = None,
    modes: Any = None,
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
        model: From :func:`as_model`. Without a ``batch_size``, batches have the loader's, or 64.
        x: The training inputs, one in each row: an array, or a tuple or dict of arrays. In torch
            also a data set or loader, which is read anew at each epoch if it augments its rows. In
            JAX also a function from a key to one epoch's batches, each ``(x, y)``.
        y: Their targets, unless the dict or the batches hold them.
        key: The random key, in JAX.
        seed: A number in place of the key. Torch's global generator is left as it was.
        sample_weight: How much each row counts. Only the ratios matter.
        modes: Modes that are trained already, or how many nets to train afresh. By default the
            net's own weights. If those fit no better than a constant, training goes on from them.
            In torch a mode may be a module or a state dict.
        preset: ``"cycles"`` forgets a part of the weights and trains on, again and again. It
            predicts best, but its draws are no posterior's. ``"steady"`` is a Langevin chain on
            batches, and ``"paper"`` the lbMALA paper's Algorithm 1.
        epochs: Of training, for each mode.
        chains_per_mode: Chains that share each mode's wall.
        fine_tune_epochs: Train each kept draw for this long; by default 10 under ``"paper"``.
        mode_weights: ``"equal"``, a number for each mode, or ``"stacking"`` on ``held_out``.
        held_out: Validation data: ``(x, y)``, a data set or a loader. Each draw's log likelihood of
            each row goes into the group ``held_out``. The cycles choose their flights on it, and
            calibrate their mixture; if that is no better than the calibrated modes, those are the
            result.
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
            cycles have 2, or 0.1 where that might do harm, and ``"steady"`` has 0.25.
        radius: In place of ``beta``, that times the root of the number of weights.
        temperature: For ``"cycles"``, how much noise the prior adds during the training; by default
            none. For ``"steady"``, the posterior's, 1.
        cycles: In each chain, whose draws are its mode and the end of each cycle. By default the
            modes share 7, and each has at least 2.
        cycle_epochs: A cycle's length. Half of the net's own training suits it.
        loss: For ``"cycles"``: ``loss(output, y)``, the mean loss that the net was trained on.
        optimizer: For ``"cycles"``: the optimiser that it was trained with, at its peak rate, in
            the form that :func:`train` takes.
        num_warmup: For ``"steady"`` and ``"paper"``, as for ``MCMC``; 30 and 1,000.
        num_samples: The same; 150 and 400.
        thinning: The same; 15 and 80.
        num_steps: For ``"steady"``, the gradients in a transition, 20. It also takes a
            ``step_size``, and ``"paper"`` takes any setting of ``BoundedMALA``, with its meaning.

    Raises:
        MemoryError: At the start, if what is to be kept cannot fit in memory.
        ValueError: Under the cycles without ``held_out``, if a regression has learned its rows by
            heart, so that nothing shows its noise.
    """
    check_model(model)
    one_of("preset", preset, tuple(PRESETS))
    recipe, chains = PRESETS[preset].of(settings), whole("chains_per_mode", chains_per_mode)
    beta_of(model, getattr(recipe, "beta", None), getattr(recipe, "radius", None))
    if predict_at is None and held_out is None and not keep_weights:
        raise ValueError("With keep_weights=False nothing would be kept. Give predict_at.")
    shown = progress_bar and executor is None
    tuning = replace(recipe.fine_tuning, progress_bar=shown)
    if fine_tune_epochs is not None:
        length = fine_tune_epochs and positive("fine_tune_epochs", fine_tune_epochs, "0 is none.")
        tuning = replace(tuning, epochs=length)

    with model._seeded(key, seed) as (entropy, identity):
        model, data, own_data = fitted_to(model, x, y, sample_weight)
        validation = None if held_out is None else held_out_rows(model, held_out)
        inputs = None if predict_at is None else inputs_to_predict(model, predict_at)
        wanted = Modes.of(model, data, modes, epochs)
        count = len(wanted.given)
        check_weighting(mode_weights, count, held_out=validation is not None, names=_WEIGHTINGS)
        job = Job(
            model, recipe, data, own_data, validation, inputs, keep_weights, tuning,
            recipe.count(count), wanted.are_fresh, entropy,
        )  # fmt: skip
        if isinstance(recipe, Cycles) and recipe.is_cautious(job):
            warnings.warn(
                "Without held_out the draws stay close to the checkpoint, and understate how "
                "unsure it is: give held_out for the gain and the true spread, or beta=1 if these "
                "are all the rows that it was trained on.",
                stacklevel=2,
            )
        run = _Run(job, wanted, _training(job, epochs, shown), chains, shown)
        draws = count * chains * job.count
        size, what = draws * _bytes_per_draw(job), f"Keeping {draws:,} draws"
        if checkpoint is None:
            remedy = "Keep fewer, give predict_at with keep_weights=False, or give a checkpoint."
            check_fits(size, what, remedy)
            return assemble(results.joined(job, run.modes(executor, progress_bar), mode_weights))
        with run.opened(checkpoint, identity | {"epochs": epochs}, mode_weights) as folder:
            if not folder.has(RESULT):
                # The result is a copy of the draws' own files, which also hold the chain's state.
                folder.check_room(3 * size, what)
                found = replace(run, checkpoint=folder).modes(executor, progress_bar)
                results.write(folder, job, found, mode_weights)
            groups = folder.read(RESULT).groups
            folder.remove(*(f"mode-*/{name}" for name in ("chain-*", "draws.nc", "finished.nc")))
    # A result may have been stored before its calibration.
    return assemble(calibrated(groups) if "tempered" in groups.get("held_out", ()) else groups)


def _training(job: Job, epochs: float | None, shown: bool) -> Training:
    training = job.preset.training
    usual = default_epochs(job.data.size, job.model._batch_size(job.data))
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
            warnings.warn(text, ModeWarning, stacklevel=3)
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
        mode = with_noise(model, mode, job.data)
        if job.validation is None or not job.preset.calibrates:
            check_not_by_heart(model, mode, job.data, keeps_noise=job.preset.calibrates)
        return mode

    def _chain(
        self, mode: Mode, numbers: tuple[int, int], folder: Checkpoint | None
    ) -> results.Drawn:
        name = f"mode {numbers[0] + 1} of {len(self.wanted.given)}"
        with tqdm(desc=name, unit="step", disable=not self.progress_bar) as bar:
            room = {} if folder else results.room_for(self.job)
            chain = Chain(self.job, mode, numbers, bar, room)
            if folder:
                earlier = migrations.earlier_net_draws(folder, numbers[1], self.job.count)
                for number, record in enumerate(earlier):
                    folder.write_arrays(results.draw_file(numbers[1], number), record)
                while folder.has(name := results.draw_file(numbers[1], len(chain.done))):
                    chain.keep(folder.read_arrays(name)[0])
            for record in self.job.preset.draws(chain):
                if folder:
                    folder.write_arrays(results.draw_file(numbers[1], len(chain.done)), record)
                chain.keep(record)
        return results.Drawn(chain.done, room, chain.groups)

    def opened(
        self, folder: PathLike, identity: dict[str, Any], mode_weights: Any
    ) -> AbstractContextManager[Checkpoint]:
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
        return opened(folder, "sample_net", settings, probes, {"mode_weights": mode_weights})
