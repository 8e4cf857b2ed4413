"""A warm-up in which all the chains of a mode learn together, in windows that grow.

With many chains a few transitions show what one chain needs hundreds to see. The warm-up ends as
soon as each chain has forgotten its start within one window.
"""

import math

import numpy as np

from pp_bounded._sampler.harmonic import WIDEST_TURN
from pp_bounded._sampler.low_rank import LowRank
from pp_bounded._sampler.metric import block_mask
from pp_bounded._sampler.region import confine, longest_step
from pp_bounded._sampler.sampler import Sampler
from pp_bounded._sampler.scale import Scale
from pp_bounded._sampler.transition import MAX_STEPS, Pace

from . import causes
from .chains import Block, Chains
from .lockstep import NUMPY
from .metric import next_metric, recentred, widest, with_arrow, within_spread
from .walk import Walk, expecting

LONGEST = 1000
"""The most transitions of a warm-up whose length is not given."""

_WINDOWS = (1, 1, 2, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_KEPT_VALUES, _WATCHED = 2**22, 48


def first_pace(step_size: float | None, size: int, longest: float) -> Pace:
    """What suits a Gaussian of the metric's width, with a step that is on the safe side."""
    step_size = step_size or min(longest, 1.5 * size**-0.25)
    return Pace(step_size, min(longest, 1.6), 1.0, 1.0)


def _length(warmed: int, asked: int | None) -> int:
    ends = np.cumsum(_WINDOWS)
    length = _WINDOWS[min(int(np.searchsorted(ends, warmed, "right")), len(_WINDOWS) - 1)]
    left = (LONGEST if asked is None else asked) - warmed
    return left if left < 2 * length else length


def window(sampler: Sampler, walk: Walk, chains: Chains, asked: int | None, ess: float) -> Chains:
    """The chains after one more window. ``asked`` is the user's ``num_warmup``.

    The higher the ``ess`` that they are to reach, the more a closer fit repays.
    """
    length, (width, size) = _length(chains.warmed, asked), chains.point.offset.shape
    if not length:
        return chains._replace(warm=True, settled=True)
    thinning = min(math.ceil(length * width * size / _KEPT_VALUES), length)
    # Until the windows are long, the coordinates and the metric may still change their form.
    ahead = 4 * (length * (chains.warmed >= 24) + chains.settled * ess / walk.density.widest)
    chains = expecting(chains, walk.density, ahead)
    chains, block = walk(chains, length // thinning, thinning, hasty=chains.warmed < 10)
    chains = chains._replace(warmed=chains.warmed + length)
    chains, block = _without_laggards(chains, block, walk.generator)
    earlier, (chains, slowest) = chains, _adapted(sampler, walk, chains, block)

    alike = (earlier.centring is None) == (chains.centring is None)
    memory = _memory(block, slowest) if alike else np.inf
    settled = block.offsets[..., 0].size / memory >= min(12 * width, 100)
    rounding = causes.rounding(walk.density, chains.positions, chains.metric, walk.generator)
    jumps = causes.jumps(walk.density, chains.positions, chains.metric, walk.generator, rounding)
    long = chains.warmed >= 64 or chains.pace.duration > 64 * chains.pace.step_size
    if long and not settled and not sampler.bounded:
        travel = chains.positions - chains.region.center
        runaway = causes.runaway(walk.density, chains.positions, travel, chains.metric, rounding)
        chains = chains._replace(runaway=runaway)
    chains = chains._replace(rounding=rounding, jumps=jumps, settled=settled or asked is not None)
    if chains.coarse and chains.warmed >= 10 and walk.density.widens:
        raise causes.TooCoarse
    lost = chains.coarse and chains.warmed >= 64 and not settled
    if lost or chains.runaway.any():
        return chains._replace(warm=True, pace=chains.pace._replace(duration=chains.pace.step_size))
    ended = not _length(chains.warmed, asked)
    enough = settled and chains.warmed * width / (memory * thinning) >= ess / 20
    # A metric that is still growing has not yet seen the slowest directions.
    growth = np.mean(np.log(chains.metric.sd(np) / earlier.metric.sd(np)))
    enough &= growth < 0.1
    if not ended and not (enough and asked is None):
        return chains
    # A target that needs several steps is not Gaussian. It has slower motions than its widths show.
    pace = chains.pace
    longer = 1.4 if walk.dynamics.halved and pace.duration > pace.step_size else 1.0
    pace = pace._replace(duration=longer * pace.duration)
    # Draws that are worth a quarter of an independent one each keep memory and diagnosis small.
    memory = memory * thinning / longer if settled else 1
    return chains._replace(warm=True, pace=pace, thinning=max(round(memory / 4), 1))


def _without_laggards(
    chains: Chains, block: Block, generator: np.random.Generator
) -> tuple[Chains, Block]:
    """Put a copy of another chain in place of one that is stuck, or far above the others."""
    potential, moves = (
        block.reports["potential"],
        np.count_nonzero(block.reports["squared_jump"], 0),
    )
    low, high = np.quantile(potential, [0.25, 0.75])
    lagging = potential.min(axis=0) > high + 3 * (high - low) + 5
    lagging |= (moves == 0) & (np.median(moves) >= 4)
    if not lagging.any():
        return chains, block
    good, rows = np.flatnonzero(~lagging), np.arange(len(lagging))
    rows[lagging] = generator.choice(good, lagging.sum())
    reports = {name: values[:, good] for name, values in block.reports.items()}
    return chains.rows(rows), Block(block.offsets[:, good], block.gradients[:, good], reports)


def _adapted(
    sampler: Sampler, walk: Walk, chains: Chains, block: Block
) -> tuple[Chains, np.ndarray]:
    """With a new metric and pace, and the draws along the direction in which they spread most."""
    region, metric, pace, size = chains.region, chains.metric, chains.pace, walk.density.size
    # Chain by chain, so that the two halves of the rows are independent.
    offsets, gradients = (a.swapaxes(0, 1).reshape(-1, size) for a in block[:2])
    draws = region.position(offsets)
    before = _frequency(metric, draws, gradients)
    if sampler.adapts_metric and len(draws) >= 8:
        free = walk.dynamics.halved and chains.warmed >= 6 and len(draws) >= 24
        blocks = block_mask(sampler.blocks, walk.density.slices)
        # Where one step makes a trajectory, other coordinates have nothing to save.
        plain = chains.centring is None and pace.duration < pace.step_size
        if free and len(draws) >= 48 and not plain:
            chains, draws, gradients = recentred(walk.density, chains, draws, gradients, blocks)
        metric = next_metric(chains.metric, draws, gradients, blocks)
        if free and isinstance(metric, LowRank):
            metric = with_arrow(walk.density, chains.centring, metric, draws, gradients)
        metric = within_spread(metric, draws) if free else metric
        metric = confine(NUMPY.xp, region, metric) if sampler.bounded else metric
    frequency = _frequency(metric, draws, gradients)
    width, slowest = widest(metric.solve(draws - draws.mean(axis=0)))

    step_size, reports = pace.step_size, block.reports
    # A step that had to be halved was too long, even if the trajectory was then accepted.
    if (target := sampler.target(NUMPY.xp, walk.dynamics, pace, together=True)) is not None:
        passed = np.mean(reports["acceptance"] * (1 - reports["halved"]))
        wanted = target * math.erfc(chains.rounding / 2)
        most = 4 if len(draws) >= 64 else 2
        factor = np.clip(((1 - wanted) / (1 - passed + 1e-3)) ** 0.5, 0.25, most)
        factor = min(factor, passed + 0.1) if passed < min(0.3, wanted / 2) else factor
        longest = min(longest_step(NUMPY.xp, region, metric), WIDEST_TURN / frequency)
        step_size = min(step_size * factor * before / frequency, longest)
    # A quarter of a period, after which a Gaussian has forgotten where it was.
    # At first the chains' spread is that of their starts, and says little.
    steps = min(MAX_STEPS, 8 + 4 * chains.warmed)
    duration = np.clip(1.6 * width, step_size / 2.5, steps * step_size)
    at_wall = pace.at_wall
    if sampler.wall == "reflect" and reports["contacts"].any():
        at_wall = _at_wall(chains, metric) / frequency**2
    turns = chains.turns * min((duration / step_size + 1) / (pace.duration / pace.step_size + 1), 1)
    pace = Pace(step_size, duration, frequency, at_wall)
    chains = chains._replace(metric=metric, pace=pace, turns=turns)
    return chains, slowest.reshape(-1, len(block.offsets)).T


def _frequency(metric: Scale, draws: np.ndarray, gradients: np.ndarray) -> float:
    """The root of the mean curvature, from pairs of draws. A funnel's neck would rule a mean."""
    half = len(draws) // 2
    moves, changes = (a[:half] - a[len(a) - half :] for a in (draws, gradients))
    pull = np.sum(metric.transpose_times(changes) ** 2, axis=1)
    squared = np.median(pull) / np.median(np.abs(np.sum(moves * changes, axis=1)))
    return float(squared**0.5) if 0 < squared < np.inf else 1.0


def _at_wall(chains: Chains, metric: Scale) -> float:
    """ω² of the spring about the centre that pushes as hard at the wall as the target does."""
    offset, gradient = chains.point.offset, chains.point.gradient
    normal = metric.transpose_times(chains.region.shape.transpose_solve(offset))
    force = np.sum(metric.transpose_times(gradient) * normal)
    return max(float(force / np.sum(offset**2)), 0.0)


def _memory(block: Block, slowest: np.ndarray) -> float:
    """The draws that one independent one takes, or ∞ if the window is too short to tell.

    That is so if its second half remembers the first, or lies elsewhere. The potential is watched,
    the widest direction, and some parameters.
    """
    length, width, size = block.offsets.shape
    if length < 6:
        return np.inf
    potential = block.reports["potential"][:: len(block.reports["potential"]) // length]
    some = block.offsets[..., :: -(-size // _WATCHED)]
    values = np.concatenate([potential[..., None], slowest[..., None], some], axis=-1)
    values = values[..., values.std(axis=(0, 1)) > 0]
    values = values / values.std(axis=(0, 1))
    near, far = (values[lag:] - values[:-lag] for lag in (1, length // 2))
    kept, remembered = (1 - np.mean(moves**2, axis=(0, 1)) / 2 for moves in (near, far))
    # Few chains measure both figures poorly, and the worst of many is then mostly noise.
    noise = 2 / np.sqrt(length * width)
    error = np.maximum(far.mean(axis=0).std(axis=0) / width**0.5, noise)
    drift = np.abs(far.mean(axis=(0, 1))) - 3 * error
    if not values.size or remembered.max() > np.clip(3.5 * noise, 0.4, 0.7) or drift.max() > 0.2:
        return np.inf
    return max((1 + kept.max()) / (1 - kept.max()), 1)
