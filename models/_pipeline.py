"""From a net and its data to a mixture of bounded posteriors, in one call."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import xarray as xr

from pp_bounded._checkpoint import Checkpoint
from pp_bounded._draw_store import Record
from pp_bounded._fingerprint import Fingerprint
from pp_bounded._inference_data import InferenceData, assemble
from pp_bounded._jax import export, identity
from pp_bounded._jax.density import Density
from pp_bounded._jax.kernel import BoundedMALA
from pp_bounded._jax.modes import Chains, Plan, Resumable, Seed, sample_modes
from pp_bounded._jax.sharding import compiler_sharded
from pp_bounded._jax.state import BoundedMALAState
from pp_bounded._jobs import checked_executor
from pp_bounded._labels import DRAWS, Labels
from pp_bounded._mixture import Groups, ModeRun, combine
from pp_bounded._options import one_of, whole
from pp_bounded._sealed import PathLike
from pp_bounded._weights import check_weighting, log_predictive

from ._checks import check_key, checked_rows
from ._draws import stacked
from ._model import Mode, NetModel, check_model
from ._net_sampler import NetSampler
from ._prediction import bytes_per_draw, log_likelihood_of_draw, predict_draw, predictions_group
from ._recipes import BATCH_SIZE, PRESETS, Recipe
from ._training import default_epochs, train

_TRAINED = "trained.nc"


def checked_pair(model: NetModel, data: Any, name: str) -> tuple[jax.Array, jax.Array]:
    """Inputs and targets on the device, once the model has seen their values."""
    if not isinstance(data, tuple | list) or len(data) != 2 or data[1] is None:
        raise TypeError(f"{name} must be inputs and their targets, (x, y).")
    data = compiler_sharded(data)
    x, y = (jnp.asarray(checked_rows(part, n)) for part, n in zip(data, "xy", strict=True))
    model._check(x, y)
    return x, y


@dataclass(frozen=True)
class _Pipeline:
    """What is done with each mode and each kept draw."""

    model: NetModel
    recipe: Recipe
    kernel: BoundedMALA
    data: tuple[jax.Array, jax.Array]
    validation: tuple[jax.Array, jax.Array] | None
    inputs: Any
    keep_weights: bool
    progress_bar: bool

    def seed(self, mode: Mode | None, key: jax.Array, job: Checkpoint | None) -> Seed:
        if mode is None and job and job.has(_TRAINED):
            mode = Mode(**jax.tree.map(jnp.asarray, job.read_arrays(_TRAINED)[0]))
        if mode is None:
            options = dict(self.recipe.training)
            if (
                default_epochs(len(self.data[0]), self.model.batch_size or 1)
                < self.recipe.least_epochs
            ):
                options.setdefault("epochs", self.recipe.least_epochs)
            mode = train(self.model, *self.data, key=key, progress_bar=self.progress_bar, **options)
            if job:
                job.write_arrays(_TRAINED, mode._asdict())
        return Seed(mode.weights, None, {"frozen": mode.frozen})

    def keep(self, density: Density, state: BoundedMALAState) -> Record:
        args, kwargs = density.arguments.unpack()
        mode = Mode(self.kernel.postprocess_fn(args, kwargs)(state.z), kwargs["frozen"])
        kept: Record = {}
        if epochs := self.recipe.fine_tune_epochs:
            key = jax.random.fold_in(state.rng_key, 0)
            options = {
                "epochs": epochs,
                "progress_bar": self.progress_bar,
                **self.recipe.fine_tuning,
            }
            mode = train(self.model, *self.data, key=key, start=mode, **options)
            if self.keep_weights and self.model._learns_statistics:
                kept["frozen"] = mode.frozen
        if self.keep_weights:
            kept["posterior"] = mode.weights
        if self.inputs is not None:
            kept["predictions"] = predict_draw(self.model, *mode, self.inputs)
        if self.validation is not None:
            kept["held_out"] = {"y": log_likelihood_of_draw(self.model, *mode, *self.validation)}
        return {section: dict(sorted(arrays.items())) for section, arrays in kept.items()}

    def finish(self, chains: Chains) -> tuple[Groups, Any]:
        kept, density, request = chains.kept, chains.density, export.Request()
        labels, weights = request.labels(density), kept.get("posterior", {})
        groups = export.draw_groups(density, weights, labels, request)
        groups |= export.region_groups(self.kernel, density, chains.state, weights, labels)

        tuned = {"fine_tuned": 1} if self.recipe.fine_tune_epochs else {}
        marks = {"exact": int(self.kernel._options.exact and not tuned), **tuned}
        groups["posterior"].attrs |= marks
        frozen = density.arguments.unpack()[1]["frozen"]
        if "frozen" in kept:
            groups["frozen"] = labels.dataset(kept["frozen"], DRAWS)
        elif frozen:
            groups["frozen"] = stacked([frozen] * len(chains.state.distance))
        if "predictions" in kept:
            groups["predictions"] = predictions_group(kept["predictions"], xr.Dataset(attrs=marks))
        if not self.keep_weights:
            del groups["posterior"]
        if "held_out" not in kept:
            return groups, None
        groups["held_out"] = Labels(dims={"y": ["input"]}).dataset(kept["held_out"], DRAWS)
        return groups, log_predictive(kept["held_out"]["y"])

    def fingerprint(self, key: jax.Array, weights: Any, **settings: Any) -> Fingerprint:
        model = self.model
        settings = identity.settings_of(
            key,
            data=self.data,
            held_out=self.validation,
            predict_at=self.inputs,
            keep_weights=self.keep_weights,
            fine_tune_epochs=self.recipe.fine_tune_epochs,
            batch_size=model.batch_size,
            **settings,
            **identity.options_of(self.kernel._options),
        )
        probes = {
            "the model": identity.probe(self.kernel._bind(self.data, {"frozen": model.frozen})),
            "the net's initial values": model.weights | model.frozen,
        }
        return Fingerprint(settings, probes, {"weights": weights})


def _given_modes(model: NetModel, modes: Any) -> list[Mode | None]:
    if isinstance(modes, Mode | Mapping):
        modes = [modes]
    if not isinstance(modes, list | tuple):
        return [None] * whole("modes (unless it gives trained weights)", modes)
    if not modes:
        raise ValueError("modes is an empty list. Give a Mode, or the number of nets to train.")
    return [model._checked_mode(mode, "A mode") for mode in modes]


def sample_net(
    model: NetModel,
    x: Any,
    y: Any,
    *,
    key: jax.Array,
    modes: int | Mode | Sequence[Mode] | None = None,
    preset: str = "default",
    epochs: int | None = None,
    num_warmup: int | None = None,
    num_samples: int | None = None,
    thinning: int | None = None,
    chains_per_mode: int = 1,
    fine_tune_epochs: int | None = None,
    weights: str | Sequence[float] = "equal",
    held_out: tuple[Any, Any] | None = None,
    predict_at: Any = None,
    keep_weights: bool = True,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
    progress_bar: bool = True,
    **settings: Any,
) -> InferenceData:
    """Train a net to several modes, sample a bounded region around each, and predict.

    An argument that is None takes the preset's value. A mode whose training or chain blows up is
    left out with a ``ModeWarning``.

    Args:
        model: From :func:`as_model`. Without a ``batch_size``, batches have 64 rows.
        x: The training inputs, one in each row.
        y: Their targets.
        key: The random key.
        modes: How many nets to train, or modes that are trained already. For a net that came with
            its weights, give ``model.mode``.
        preset: ``"default"``, in which the wall binds and the chain crosses the region, or
            ``"paper"``, the lbMALA paper's Algorithm 1.
        epochs: Of training, for each mode.
        num_warmup: As for ``MCMC``, for each chain. A transition is ``num_steps`` gradients.
        num_samples: As for ``MCMC``.
        thinning: As for ``MCMC``.
        chains_per_mode: Chains that share each mode's region.
        fine_tune_epochs: Train each kept draw for this long. It is then no posterior draw.
        weights: Of the modes, as for ``sample_mixture``.
        held_out: Validation data ``(x, y)``, which ``weights="stacking"`` needs. Each draw's log
            likelihood of each row goes into the group ``held_out``.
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
    check_model(model)
    check_key(key)
    executor = checked_executor(executor)
    one_of("preset", preset, tuple(PRESETS))
    recipe = PRESETS[preset]
    given = _given_modes(model, recipe.modes if modes is None else modes)
    if epochs is not None and given[0] is not None:
        raise ValueError("epochs is for training, but modes gives trained weights. Drop it.")
    recipe = recipe.with_epochs(epochs, fine_tune_epochs)
    schedule = recipe.schedule(num_warmup, num_samples, thinning)
    chains = whole("chains_per_mode", chains_per_mode)
    check_weighting(weights, len(given), held_out=held_out is not None)
    if predict_at is None and held_out is None and not keep_weights:
        raise ValueError("With keep_weights=False nothing would be kept. Give predict_at.")

    model = model if model.batch_size else model.replace(batch_size=BATCH_SIZE)
    data = checked_pair(model, (x, y), "The training data")
    validation = None if held_out is None else checked_pair(model, held_out, "held_out")
    inputs = (
        None if predict_at is None else checked_rows(compiler_sharded(predict_at), "predict_at")
    )
    size = keep_weights * sum(value.nbytes for value in model.weights.values())
    size += 0 if inputs is None else bytes_per_draw(model, inputs)
    size += 0 if validation is None else 4 * len(validation[0])

    sampler = NetSampler.of(model, recipe, settings, len(data[0]))
    shown = progress_bar and executor is None
    pipeline = _Pipeline(
        model, recipe, sampler.kernel, data, validation, inputs, keep_weights, shown
    )
    resumable = None
    if checkpoint is not None:
        fingerprint = pipeline.fingerprint(
            key,
            weights,
            preset=preset,
            modes=len(given) if given[0] is None else given,
            epochs=epochs,
            chains_per_mode=chains,
            beta_rule=sampler.rules.sets_beta,
            step_rule=sampler.rules.sets_step,
            by_layers=sampler.by_layers,
            layers_beta=sampler.beta,
            **vars(schedule),
        )
        resumable = Resumable(checkpoint, "sample_net", fingerprint)

    def join(runs: list[ModeRun]) -> Groups:
        groups = combine(runs, weights, len(given))
        region = groups["region"]
        region.attrs |= {"preset": preset, **sampler.attrs}
        if sampler.sets_beta:
            region.attrs["beta"] = float((region["radius"] / region["annulus"]).mean())
        return groups

    run_key, *keys = jax.random.split(key, len(given) + 1)
    plan = Plan(
        kernel=sampler.kernel,
        key=run_key,
        args=data,
        kwargs={},
        seeds=[partial(pipeline.seed, *pair) for pair in zip(given, keys, strict=True)],
        schedule=schedule,
        chains_per_mode=chains,
        evidence=isinstance(weights, str) and weights == "evidence",
        progress_bar=progress_bar,
        keep=pipeline.keep,
        finish=pipeline.finish,
        prepare=partial(sampler.fitted, data[0]),
    )
    remedy = "Raise thinning, or keep only predictions: predict_at with keep_weights=False."
    return assemble(
        sample_modes(
            plan, join, bytes_per_draw=size, remedy=remedy, executor=executor, resumable=resumable
        )
    )
