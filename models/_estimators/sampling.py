"""Running a table's chains, one for each mode, and reporting them as inference data.

Compiling takes as long as sampling a small table. So rows, columns and classes are padded to a few
sizes, whose programs later fits reuse. Padding adds nothing to the likelihood, and never moves.
"""

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr
from tqdm.auto import tqdm

from pp_bounded._placement.fit import Curvature, Search
from pp_bounded._run.checkpoint import Checkpoint, opened
from pp_bounded._run.fingerprint import Fingerprint
from pp_bounded._run.jobs import run_jobs
from pp_bounded._sampler import flight, wall

from .dynamics import Problem, State, advance, descend, sites
from .net import LOG_NOISE, PRIOR_MEANS, TableNet

_LEAST_ROWS, _LEAST_COLUMNS, _LEAST_CLASSES = 2048, 16, 4
_BATCH_SIZES = (64, 128, 256)
_IMPOSSIBLE = -1e9
_LEARNING_RATE = 0.03
_STEP_SIZE = 0.06
# One call of the compiled chain takes this many blocks of this many steps.
_BLOCKS, _STEPS = 20, 10
# Calls in a transition on 1,000 rows. A classifier's posterior is wider, and is crossed sooner.
_CALLS = {"regression": 4, "classification": 2}
_DRAWS_FILE = "draws.nc"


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
        batch_noise = 1 + (batches - 1) * np.average(weights, weights=rows.weights)

        length = bucket(len(visits) + 1, _LEAST_ROWS)
        self.problem = Problem(
            _pad(rows.x, (length, self.padded.sizes[0])),
            *(_pad(values, (length,)) for values in (rows.y, weights * batches, rows.rounding)),
            self.flat(settings.prior_sds),
            _pad(np.zeros(net.sizes[-1]), (outputs,), _IMPOSSIBLE),
            np.float32(batch_noise),
        )
        # The batches' noise heats the chain in proportion to the step's square.
        self.step_size = _STEP_SIZE * min(1, math.sqrt(2 / batch_noise))
        self.calls = math.ceil(_CALLS[net.task] * (len(order) / 1000) ** 0.4)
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

    def train(self, problem: Problem, generator: np.random.Generator) -> tuple[Any, Any]:
        """A mode, with the gains held at 1 and the noise at the target's own sd.

        On few rows the joint mode passes through every target with next to no noise, and a chain
        hardly ever climbs out of that funnel. From a smooth fit it finds the posterior quickly.
        """
        shapes, epochs = self.net.shapes, self.settings.epochs
        is_free = {n: n.endswith(("kernel", "bias")) and n != "noise.kernel" for n in shapes}
        start = {name: is_free[name] * generator.normal(0, 0.5, s) for name, s in shapes.items()}
        if self.net.is_regression:
            start[LOG_NOISE] = -PRIOR_MEANS[LOG_NOISE] / self.settings.prior_sds[LOG_NOISE]
        rates = np.linspace(_LEARNING_RATE, _LEARNING_RATE / 10, epochs, dtype=np.float32)
        batches = next(self.batches(generator, epochs))
        return descend(self.padded, problem, self.flat(start), self.flat(is_free), batches, rates)

    def sample(self, mode: int, progress_bar: bool) -> dict[str, np.ndarray]:
        """One mode's center, and its chain's state after each transition past the warm-up."""
        settings, problem = self.settings, jax.device_put(self.problem)
        generator = np.random.default_rng([settings.seed, mode])
        center, squares = self.train(problem, generator)
        radius, step_size, zero = np.float32([self.radius, self.step_size, 0])
        at_rest = np.zeros(center.shape, np.float32)
        state = State(flight.Particle(at_rest, at_rest, radius**2, zero), squares)
        batches, records = self.batches(generator, _BLOCKS * _STEPS), []
        description = f"mode {mode + 1} of {settings.modes}"
        transitions = range(-settings.num_warmup, settings.num_samples)
        for number in tqdm(transitions, description, leave=False, disable=not progress_bar):
            state, values = state._replace(particle=state.particle._replace(contacts=zero)), []
            for _ in range(self.calls):
                rows = next(batches).reshape(_BLOCKS, _STEPS, -1)
                noise = generator.standard_normal((_BLOCKS, len(at_rest)), np.float32)
                state, value = advance(
                    self.padded, problem, center, radius, step_size, state, rows, noise
                )
                values.append(float(value))
            if not np.isfinite(values).all():
                raise FloatingPointError(
                    "The net's density overflows. Bring prior_scale and sample_weight nearer to 1."
                )
            if number >= 0 and (number + 1) % settings.thinning == 0:
                records.append((state.particle.offset, state.particle.contacts, -np.mean(values)))
        offsets, contacts, lp = map(np.array, zip(*records, strict=True))
        return {"center": np.asarray(center), "offsets": offsets, "contacts": contacts, "lp": lp}


def _sample_mode(shared: tuple[Chains, Checkpoint | None, bool], mode: int) -> dict[str, Any]:
    chains, checkpoint, progress_bar = shared
    if checkpoint is None:
        return chains.sample(mode, progress_bar)
    with checkpoint.job(f"mode-{mode + 1}") as own:
        if not own.has(_DRAWS_FILE):
            own.write_arrays(_DRAWS_FILE, {"chain": chains.sample(mode, progress_bar)})
        return own.read_arrays(_DRAWS_FILE)[0]["chain"]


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
            probes["prior_scale"] = {"sds": list(settings.prior_sds.values())}
            known = asdict(net) | asdict(replace(settings, prior_sds={}))
            folder = exits.enter_context(opened(checkpoint, "fit", Fingerprint(known, probes, {})))
        shared = chains, folder, progress_bar and executor is None
        jobs = run_jobs(_sample_mode, shared, {mode: mode for mode in modes}, executor=executor)
        found = dict(tqdm(jobs, "modes", len(modes), disable=not progress_bar))
    return _groups(chains, **{name: np.stack([found[m][name] for m in modes]) for name in found[0]})


def _groups(
    chains: Chains, center: np.ndarray, offsets: np.ndarray, contacts: np.ndarray, lp: np.ndarray
) -> dict[str, xr.Dataset]:
    net, settings = chains.net, chains.settings
    count, draws = lp.shape
    by_chain = {
        "chain": np.arange(count),
        "mode": ("chain", np.arange(count)),
        "chain_weight": ("chain", np.full(count, 1 / count)),
    }

    def group(arrays: Mapping[str, Any], shape: tuple[int, ...], **attrs: Any) -> xr.Dataset:
        """Arrays of the net's sites keep their own axes, after those of ``shape``."""
        variables = {}
        for name, values in arrays.items():
            own = net.shapes.get(name, ())
            dims = [*("chain", "draw")[: len(shape)], *(f"{name}_dim_{i}" for i in range(len(own)))]
            variables[name] = (dims, np.broadcast_to(values, (*shape, *own)).copy())
        by_draw = {"draw": np.arange(draws)} if len(shape) > 1 else {}
        return xr.Dataset(variables, by_chain | by_draw, attrs)

    distance = np.linalg.norm(offsets, axis=-1) / chains.radius
    near_wall, contact = np.mean(distance > wall.NEAR, axis=1), np.mean(contacts > 0, axis=1)
    moves = np.diff(offsets, axis=1, prepend=0)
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
    region = {
        "radius": chains.radius,
        "annulus": math.sqrt(net.size),
        "travel": chains.radius * np.sqrt(np.mean(distance**2, axis=1)),
        "path": np.sqrt(np.sum(moves**2, axis=(1, 2))),
        "acceptance": 1.0,
        "divergences": 0,
        "contact": contact,
        "near_wall": near_wall,
        "binds": wall.binds(near_wall, contact),
        "search": int(Search.GIVEN),
        "curvature": int(Curvature.USABLE),
        "stale": False,
    }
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
