"""Running a table's chains, one for each mode, and reporting them as inference data.

Compiling takes as long as sampling a small table. So rows, columns and classes are padded to a few
sizes, whose programs later fits reuse. Padding adds nothing to the likelihood, and never moves.
Whatever differs between tables is an argument of those programs, the random numbers included:
drawing them there would double the time to compile. Positions are flat vectors in prior sds.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray as xr
from scipy.special import log_softmax
from tqdm.auto import tqdm

from pp_bounded._io.groups import untested_region
from pp_bounded._io.inference_data import DRAWS, Labels, with_weights
from pp_bounded._jax.backend import JAX
from pp_bounded._run.checkpoint import Checkpoint, opened, saved_settings
from pp_bounded._run.jobs import run_jobs
from pp_bounded._sampler import langevin
from pp_bounded.models._pipeline.selection import best, mixture_losses

from .net import LOG_NOISE, PRIOR_MEANS, TableNet

_LEAST_ROWS, _LEAST_COLUMNS, _LEAST_CLASSES = 2048, 16, 4
_BATCH_SIZES = (64, 128, 256)
_IMPOSSIBLE = -1e9
_LEARNING_RATE = 0.03
# One call of the compiled chain takes this many blocks of this many steps.
_BLOCKS, _STEPS = 20, 10
# Calls in a transition on 1,000 rows. A classifier's posterior is wider, and is crossed sooner.
_CALLS = {"regression": 4, "classification": 1}
# Past this many inputs a step's cost grows in proportion to them, so a transition gets fewer.
_WIDE = 48
_DRAWS_FILE = "draws.nc"
_FOLDS, _TRUSTED_HELD_OUT, _ENOUGH_HELD_OUT = 4, 500, 2000
# A trial chain is this many times shorter than a real one.
_TRIAL_DIVISOR = 5
# XLA_FLAGS may ask for JAX 0.10's older code generator, whose steps take up to twice as long.
_FASTEST = {"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else None


class Rows(NamedTuple):
    """The training rows as the net sees them, with the variance that rounding added to each y."""

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    rounding: np.ndarray


@dataclass(frozen=True)
class Settings:
    """What decides the draws, beside the net and the rows."""

    prior_sds: Mapping[str, float]
    beta: float
    modes: int
    epochs: int
    num_warmup: int
    num_samples: int
    thinning: int
    seed: int


class Regime(NamedTuple):
    """A chain's temperature, and the gain at which it holds every layer, or None to sample them."""

    temperature: float
    gain: float | None


POSTERIOR = Regime(1.0, None)
# Where classes hardly overlap, the posterior's draws only blur right answers, and chains that stay
# near a mode predict better. Where labels are noisy, those overfit.
_COLD = tuple(Regime(0.05, gain) for gain in (1.0, 2.0, 4.0))


class Problem(NamedTuple):
    """A table and its prior, padded to a size that other tables share.

    Attributes:
        row_weights: What a row counts for in a batch. Zero for padding.
        rounding: The variance that rounding has added to each target.
        prior_sds: For each weight. Zero for padding, which neither moves nor counts.
        class_mask: Added to the logits, to rule out the padding's classes.
    """

    x: Any
    y: Any
    row_weights: Any
    rounding: Any
    prior_sds: Any
    class_mask: Any


def sites(net: TableNet, vector: Any) -> dict[str, Any]:
    """A flat vector's parts by site. It may have leading axes."""
    ends = accumulate(map(math.prod, net.shapes.values()))
    return {
        name: vector[..., end - math.prod(shape) : end].reshape((*vector.shape[:-1], *shape))
        for (name, shape), end in zip(net.shapes.items(), ends, strict=True)
    }


def _negative_log_likelihood(
    weights: dict[str, Any], net: TableNet, problem: Problem, rows: Any
) -> Any:
    weights = {name: value + PRIOR_MEANS.get(name, 0) for name, value in weights.items()}
    x, y, counts, rounding = (array.at[rows].get(mode="promise_in_bounds") for array in problem[:4])
    output = net.output(jnp, weights, x)
    if net.is_regression:
        # Averaged over the values that round to y, or the noise could collapse onto equal targets.
        mean, sd = output
        each = jnp.log(sd * math.sqrt(2 * math.pi)) + ((y - mean) ** 2 + rounding) / (2 * sd**2)
    else:
        log_probs = jax.nn.log_softmax(output + problem.class_mask[:, None], axis=0)
        each = -jnp.where(jnp.arange(len(output))[:, None] == y, log_probs, 0).sum(axis=0)
    return each @ counts


def potential(net: TableNet, problem: Problem, position: Any, rows: Any) -> tuple[Any, Any]:
    """A batch's estimate of the negative log posterior density, and of its gradient."""
    weights = sites(net, problem.prior_sds * position)
    value, parts = jax.value_and_grad(_negative_log_likelihood)(weights, net, problem, rows)
    gradient = jnp.concatenate([parts[name].ravel() for name in net.shapes])
    return value + position @ position / 2, problem.prior_sds * gradient + position


@partial(jax.jit, static_argnums=0)
def descend(
    net: TableNet, problem: Problem, start: Any, free: Any, batches: Any, rates: Any
) -> tuple[Any, Any]:
    """Adam on the ``free`` weights, a step for each batch. Also gives the mean squared gradient."""
    adam = optax.scale_by_adam(b2=0.99)

    def step(carry: Any, inputs: Any) -> tuple[Any, None]:
        (position, moments), (rows, rate) = carry, inputs
        update, moments = adam.update(potential(net, problem, position, rows)[1], moments)
        return (position - rate * free * update, moments), None

    (position, moments), _ = jax.lax.scan(step, (start, adam.init(start)), (batches, rates))
    return position, moments.nu


@partial(jax.jit, static_argnums=0, compiler_options=_FASTEST)
def advance(
    net: TableNet,
    problem: Problem,
    center: Any,
    tuning: langevin.Tuning,
    state: langevin.State,
    batches: Any,
    noise: Any,
) -> tuple[langevin.State, langevin.Info]:
    """The state after ``batches``, (block, step, row), with ``noise`` for each block."""

    def block(state: langevin.State, inputs: Any) -> tuple[langevin.State, langevin.Info]:
        rows, fresh = inputs

        def on_batch(offset: Any, step: Any) -> tuple[Any, Any]:
            return potential(net, problem, center + offset, rows[step])

        return langevin.advance(JAX, on_batch, tuning, state, fresh, len(rows))

    return jax.lax.scan(block, state, (batches, noise))


def bucket(count: int, least: int) -> int:
    """The first of 2, 3, 4, 6, 8, 12, … that is neither under ``count`` nor under ``least``."""
    count = max(count, least)
    power = 2 ** math.ceil(math.log2(count))
    return power * 3 // 4 if count <= power * 3 // 4 else power


def _pad(values: Any, shape: tuple[int, ...], fill: float = 0.0) -> np.ndarray:
    result = np.full(shape, fill, np.float32)
    result[tuple(map(slice, np.shape(values)))] = values
    return result


class Chains:
    """What the chains on one table share."""

    def __init__(self, net: TableNet, rows: Rows, settings: Settings) -> None:
        self.net, self.settings = net, settings
        inputs, *hidden, outputs = net.sizes
        outputs = 1 if net.is_regression else bucket(outputs, _LEAST_CLASSES)
        self.padded = replace(net, sizes=(bucket(inputs, _LEAST_COLUMNS), *hidden, outputs))

        # A heavy row is visited several times in a pass, so that no batch depends on it alone.
        visits = np.ceil(rows.weights / rows.weights.mean() / 2).astype(int)
        order, weights = np.repeat(np.arange(len(visits)), visits), rows.weights / visits
        self.batch_size = next((s for s in _BATCH_SIZES if s >= len(order)), _BATCH_SIZES[-1])
        filling = np.full(max(self.batch_size - len(order), 0), len(visits))
        self.order = np.concatenate([order, filling]).astype(np.int32)
        batches = len(self.order) / self.batch_size
        # The variance that taking a batch adds to the gradient, in units of the curvature.
        self.batch_noise = (batches - 1) * np.average(weights, weights=rows.weights)

        height = bucket(len(visits) + 1, _LEAST_ROWS)
        self.problem = Problem(
            _pad(rows.x, (height, self.padded.sizes[0])),
            _pad(rows.y, (height,)),
            _pad(weights * batches, (height,)),
            _pad(rows.rounding, (height,)),
            self.flat(settings.prior_sds),
            _pad(np.zeros(net.sizes[-1]), (outputs,), _IMPOSSIBLE),
        )
        self.step_size = langevin.default_step_size(self.batch_noise)
        length = (len(order) / 1000) ** 0.4 * min(1, math.sqrt(_WIDE / inputs))
        self.calls = max(round(_CALLS[net.task] * length), 1)
        self.radius = settings.beta * math.sqrt(net.size)

    def flat(self, values: Mapping[str, Any]) -> np.ndarray:
        """A padded vector, from each site's array or number."""
        wide = self.padded.shapes
        parts = (_pad(np.broadcast_to(values[n], s), wide[n]) for n, s in self.net.shapes.items())
        return np.concatenate([part.ravel() for part in parts])

    def weights(self, positions: np.ndarray) -> dict[str, np.ndarray]:
        """The real net's weights: without the padding, and no longer in prior sds."""
        parts = sites(self.padded, positions * self.problem.prior_sds)
        return {
            name: parts[name][(..., *map(slice, shape))] + np.float32(PRIOR_MEANS.get(name, 0))
            for name, shape in self.net.shapes.items()
        }

    def batches(self, generator: np.random.Generator, steps: int) -> Iterator[np.ndarray]:
        """Rows for ``steps`` steps at a time. Over a whole pass the batches' errors cancel."""
        size, waiting = steps * self.batch_size, self.order[:0]
        while True:
            passes = math.ceil((size - len(waiting)) / len(self.order))
            fresh = np.tile(self.order, (max(passes, 0), 1))
            if len(self.order) > self.batch_size:
                generator.permuted(fresh, axis=1, out=fresh)
            ready, waiting = np.split(np.append(waiting, fresh), [size])
            yield ready.reshape(steps, self.batch_size)

    def train(self, problem: Problem, generator: np.random.Generator, gain: float = 1) -> Any:
        """A mode and its mean squared gradient, with the gains and the noise held fixed.

        The noise is the target's own sd. On few rows the joint mode passes through every target
        with next to no noise, and a chain hardly ever climbs out of that funnel.
        """
        shapes, epochs, sds = self.net.shapes, self.settings.epochs, self.settings.prior_sds
        is_free = {n: n.endswith(("kernel", "bias")) and n != "noise.kernel" for n in shapes}
        start: dict[str, Any] = {
            name: is_free[name] * generator.normal(0, 0.5, s) for name, s in shapes.items()
        }
        for name in shapes:
            if name == LOG_NOISE:
                start[name] = -PRIOR_MEANS[name] / sds[name]
            elif not shapes[name]:
                start[name] = math.log(gain) / sds[name]
        rates = np.linspace(_LEARNING_RATE, _LEARNING_RATE / 10, epochs, dtype=np.float32)
        batches = next(self.batches(generator, epochs))
        return descend(self.padded, problem, self.flat(start), self.flat(is_free), batches, rates)

    def sample(
        self,
        problem: Problem,
        regime: Regime,
        generator: np.random.Generator,
        is_kept: Iterable[bool],
    ) -> dict[str, np.ndarray]:
        """A new mode, and its chain's state after each transition that ``is_kept``."""
        problem = jax.device_put(problem)
        center, squares = self.train(problem, generator, regime.gain or 1)
        moving = self.flat({n: regime.gain is None or "gain" not in n for n in self.net.shapes})
        numbers = self.step_size, regime.temperature, self.batch_noise, self.radius
        tuning = langevin.Tuning(*np.array(numbers, np.float32))._replace(moving=moving)
        state = langevin.at_rest(np, squares)
        batches, records = self.batches(generator, _BLOCKS * _STEPS), []
        for keep in is_kept:
            infos = []
            for _ in range(self.calls):
                rows = next(batches).reshape(_BLOCKS, _STEPS, -1)
                noise = generator.standard_normal((_BLOCKS, len(moving)), np.float32)
                state, info = advance(self.padded, problem, center, tuning, state, rows, noise)
                infos.append(info)
            values, contacts = np.swapaxes(infos, 0, 1)
            if not np.isfinite(values).all():
                raise FloatingPointError(
                    "The net's density overflows. Bring prior_scale and sample_weight nearer to 1."
                )
            if keep:
                records.append((state.offset, contacts.sum(), -values.mean()))
        offsets, contacts, lp = map(np.array, zip(*records, strict=True))
        return {"center": np.asarray(center), "offsets": offsets, "contacts": contacts, "lp": lp}


def choose_regimes(chains: Chains, rows: Rows, progress_bar: bool) -> list[Regime]:
    """One for each mode. A classifier's are those whose mixture does best in cross-validation.

    On few rows the first of several samples the posterior, as a guard against a lucky validation.
    """
    settings, net = chains.settings, chains.net
    if net.is_regression or len(rows.y) < 2 * _FOLDS:
        return [POSTERIOR] * settings.modes
    generator, regimes = np.random.default_rng(settings.seed), [POSTERIOR, *_COLD]
    folds = np.array_split(generator.permutation(len(rows.y)), _FOLDS)
    folds = folds[: min(settings.modes, math.ceil(_ENOUGH_HELD_OUT / len(folds[0])))]
    folds = [fold[:_ENOUGH_HELD_OUT] for fold in folds]
    warmup, draws = (
        math.ceil(n / _TRIAL_DIVISOR) for n in (settings.num_warmup, settings.num_samples)
    )

    def log_likelihoods(regime: Regime, fold: np.ndarray) -> np.ndarray:
        row_weights = chains.problem.row_weights.copy()
        row_weights[fold] = 0
        problem = chains.problem._replace(row_weights=row_weights)
        found = chains.sample(problem, regime, generator, [False] * warmup + [True] * draws)
        logits = net.output(np, chains.weights(found["center"] + found["offsets"]), rows.x[fold])
        return -mixture_losses(log_softmax(logits, axis=1)[:, rows.y[fold], range(len(fold))])

    trials = tqdm(regimes, "cross-validation", leave=False, disable=not progress_bar)
    table = np.array([np.concatenate([log_likelihoods(r, fold) for fold in folds]) for r in trials])
    weights = rows.weights[np.concatenate(folds)]
    chosen = [0] * (settings.modes > 1 and len(weights) < _TRUSTED_HELD_OUT)
    while len(chosen) < settings.modes:
        mixtures = [table[[*chosen, number]] for number in range(len(regimes))]
        chosen.append(best([weights * mixture_losses(mixture) for mixture in mixtures]))
    return [regimes[number] for number in chosen]


def _sample_mode(
    shared: tuple[Chains, Checkpoint | None, bool], job: tuple[int, Regime]
) -> dict[str, Any]:
    (chains, checkpoint, progress_bar), (mode, regime) = shared, job

    def sample() -> dict[str, Any]:
        settings = chains.settings
        counts = range(1 - settings.num_warmup, 1 + settings.num_samples)
        is_kept = [count > 0 and count % settings.thinning == 0 for count in counts]
        shown = tqdm(is_kept, f"mode {mode + 1}", leave=False, disable=not progress_bar)
        generator = np.random.default_rng([settings.seed, mode + 1])
        return chains.sample(chains.problem, regime, generator, shown)

    if checkpoint is None:
        return sample()
    with checkpoint.job(f"mode-{mode + 1}") as own:
        if not own.has(_DRAWS_FILE):
            own.write_arrays(_DRAWS_FILE, {"chain": sample()})
        return own.read_arrays(_DRAWS_FILE)[0]["chain"]


def has_earlier_scaling(checkpoint: str | Path | None) -> bool:
    return saved_settings(checkpoint).get("earlier_scaling", False)


def sample_table(
    net: TableNet,
    rows: Rows,
    settings: Settings,
    *,
    progress_bar: bool,
    checkpoint: str | Path | None,
    executor: Executor | None,
) -> dict[str, xr.Dataset]:
    """Draws within β√d prior sds of each mode, as groups of inference data."""
    chains, modes = Chains(net, rows, settings), range(settings.modes)
    with ExitStack() as exits:
        folder = None
        if checkpoint is not None:
            probes = {"X": {"x": rows.x}, "y": {"y": rows.y}, "sample_weight": {"w": rows.weights}}
            probes["prior_scale"] = {"sds": np.array([*settings.prior_sds.values()])}
            known = asdict(net) | asdict(replace(settings, prior_sds={}))
            known["earlier_scaling"] = has_earlier_scaling(checkpoint)
            folder = exits.enter_context(opened(checkpoint, "fit", known, probes, {}))
        shared = chains, folder, progress_bar and executor is None
        regimes = choose_regimes(chains, rows, progress_bar)
        jobs = run_jobs(
            _sample_mode, shared, {m: (m, regimes[m]) for m in modes}, executor=executor
        )
        found = dict(tqdm(jobs, "modes", len(modes), disable=not progress_bar))
    groups = _groups(chains, **{n: np.stack([found[m][n] for m in modes]) for n in found[0]})
    groups["region"]["temperature"] = ("chain", [regime.temperature for regime in regimes])
    return groups


def _groups(
    chains: Chains, center: np.ndarray, offsets: np.ndarray, contacts: np.ndarray, lp: np.ndarray
) -> dict[str, xr.Dataset]:
    net, settings, count = chains.net, chains.settings, len(lp)

    def group(arrays: Mapping[Any, Any], lead: tuple[int, ...], **attrs: Any) -> xr.Dataset:
        """Arrays of the net's sites keep their own axes, after those of ``lead``."""
        whole = {n: np.full((*lead, *net.shapes.get(n, ())), a) for n, a in arrays.items()}
        labelled = Labels().dataset(whole, DRAWS[: len(lead)]).assign_attrs(attrs)
        return with_weights(labelled, np.arange(count), np.full(count, 1 / count))

    distance = np.linalg.norm(offsets, axis=-1) / chains.radius
    stats = {
        "lp": lp,
        "step_size": chains.step_size,
        "num_gradients": chains.calls * _BLOCKS * _STEPS,
        "num_reflections": contacts.astype(np.int32),
        "distance": distance,
        # No step is tested, so none is rejected.
        "acceptance_rate": 1.0,
        "diverging": False,
    }
    region = untested_region(offsets, contacts, chains.radius, math.sqrt(net.size))
    shape = {"region": "ellipsoid", "beta": settings.beta, "curvature": "prior", "default_wall": 0}
    mixture = {
        "mode_weights": "equal",
        "effective_modes": count,
        "merged_modes": 0,
        "lost_modes": 0,
    }
    return {
        "posterior": group(chains.weights(center[:, None] + offsets), lp.shape, exact=0),
        "center": group(chains.weights(center), (count,)),
        "scale": group(settings.prior_sds, (count,)),
        "region": group(region, (count,), exact=0, **shape, **mixture),
        "sample_stats": group(stats, lp.shape),
    }
