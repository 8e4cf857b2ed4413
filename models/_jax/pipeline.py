"""From a net and its data to a mixture of bounded posteriors, in one call."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from pp_bounded._io.atomic import PathLike
from pp_bounded._io.inference_data import InferenceData
from pp_bounded._jax import export, identity
from pp_bounded._jax.density import Density
from pp_bounded._jax.kernel import BoundedMALA
from pp_bounded._jax.modes import Plan
from pp_bounded._jax.sharding import compiler_sharded
from pp_bounded._jax.state import BoundedMALAState
from pp_bounded._mixture.join import Groups
from pp_bounded._mixture.plan import Chains, Resumable, Seed
from pp_bounded._run.checkpoint import Checkpoint
from pp_bounded._run.fingerprint import Fingerprint
from pp_bounded._run.store import Record
from pp_bounded.models._pipeline.recipes import BATCH_SIZE
from pp_bounded.models._pipeline.run import NetRun, given_modes, recipe_of

from .checks import check_key, checked_rows
from .kernel import NetSampler
from .model import Mode, NetModel, check_model
from .prediction import bytes_per_draw, log_likelihood_of_draw, predict_draw
from .training import train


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
    run: NetRun
    kernel: BoundedMALA
    data: tuple[jax.Array, jax.Array]
    validation: tuple[jax.Array, jax.Array] | None
    inputs: Any
    progress_bar: bool

    def seed(self, keys: Sequence[jax.Array], number: int, job: Checkpoint | None) -> Seed:
        def trained() -> Mode:
            options = self.run.training(len(self.data[0]), self.model.batch_size)
            key, shown = keys[number], self.progress_bar
            return train(self.model, *self.data, key=key, progress_bar=shown, **options)

        mode = jax.tree.map(jnp.asarray, self.run.mode(number, job, trained))
        return Seed(mode.weights, None, {"frozen": mode.frozen})

    def keep(self, density: Density, state: BoundedMALAState) -> Record:
        args, kwargs = density.arguments.unpack()
        mode = Mode(self.kernel.postprocess_fn(args, kwargs)(state.z), kwargs["frozen"])
        kept: Record = {}
        if epochs := self.run.recipe.fine_tune_epochs:
            key = jax.random.fold_in(state.rng_key, 0)
            options = {
                "epochs": epochs,
                "progress_bar": self.progress_bar,
                **self.run.recipe.fine_tuning,
            }
            mode = train(self.model, *self.data, key=key, start=mode, **options)
            if self.run.keep_weights and self.model._learns_statistics:
                kept["frozen"] = mode.frozen
        if self.run.keep_weights:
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
        groups |= export.region_groups(self.kernel, density, chains.end, weights, labels)
        frozen = density.arguments.unpack()[1]["frozen"]
        return self.run.finish(groups, kept, frozen, exact=self.kernel._options.exact)

    def bytes_per_draw(self) -> int:
        size = self.run.keep_weights * sum(value.nbytes for value in self.model.weights.values())
        size += 0 if self.inputs is None else bytes_per_draw(self.model, self.inputs)
        return size + (0 if self.validation is None else 4 * len(self.validation[0]))

    def fingerprint(self, key: jax.Array, sampler: NetSampler) -> Fingerprint:
        model = self.model
        settings = identity.settings_of(
            key,
            data=self.data,
            held_out=self.validation,
            predict_at=self.inputs,
            batch_size=model.batch_size,
            beta_rule=sampler.rules.sets_beta,
            step_rule=sampler.rules.sets_step,
            by_layers=sampler.by_layers,
            layers_beta=sampler.beta,
            **self.run.identity(),
            **identity.options_of(self.kernel._options),
        )
        probes = {
            "the model": identity.probe(self.kernel._bind(self.data, {"frozen": model.frozen})),
            "the net's initial values": model.weights | model.frozen,
        }
        return Fingerprint(settings, probes, {"mode_weights": self.run.mode_weights})


def sample_net(
    model: NetModel,
    x: Any,
    y: Any,
    *,
    key: jax.Array,
    modes: int | Mode | Sequence[Mode] | None = None,
    preset: str = "default",
    epochs: float | None = None,
    num_warmup: int | None = None,
    num_samples: int | None = None,
    thinning: int | None = None,
    chains_per_mode: int = 1,
    fine_tune_epochs: float | None = None,
    mode_weights: str | Sequence[float] = "equal",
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
    check_model(model)
    check_key(key)
    given = given_modes(model, recipe_of(preset).modes if modes is None else modes)
    run = NetRun.of(given, locals())
    model = model if model.batch_size else model.replace(batch_size=BATCH_SIZE)
    data = checked_pair(model, (x, y), "The training data")
    validation = None if held_out is None else checked_pair(model, held_out, "held_out")
    inputs = (
        None if predict_at is None else checked_rows(compiler_sharded(predict_at), "predict_at")
    )
    sampler = NetSampler.of(model, run.recipe, settings, len(data[0]))
    shown = progress_bar and executor is None
    pipeline = _Pipeline(model, run, sampler.kernel, data, validation, inputs, shown)
    resumable = None
    if checkpoint is not None:
        resumable = Resumable(checkpoint, "sample_net", pipeline.fingerprint(key, sampler))

    run_key, *keys = jax.random.split(key, len(given) + 1)
    plan = Plan(
        kernel=sampler.kernel,
        key=run_key,
        args=data,
        kwargs={},
        progress_bar=progress_bar,
        seed_of=partial(pipeline.seed, keys),
        keep=pipeline.keep,
        finish=pipeline.finish,
        prepare=partial(sampler.fitted, data[0]),
        **run.sizes(),
    )
    return run.sample(
        plan,
        bytes_per_draw=pipeline.bytes_per_draw(),
        sets_beta=sampler.sets_beta,
        attrs=sampler.attrs,
        executor=executor,
        resumable=resumable,
    )
