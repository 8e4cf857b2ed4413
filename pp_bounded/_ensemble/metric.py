"""The coordinates and the metric that suit a window's draws and gradients, as (draw, parameter)."""

from typing import Any

import numpy as np

from pp_bounded._sampler import low_rank
from pp_bounded._sampler.adaptation import adapt_metric
from pp_bounded._sampler.backend import Energy
from pp_bounded._sampler.low_rank import LowRank
from pp_bounded._sampler.scale import Scale, as_dense

from . import centring
from .centring import Centring
from .chains import Chains
from .lockstep import NUMPY, Batched


def next_metric(metric: Scale, draws: np.ndarray, gradients: np.ndarray, blocks: object) -> Scale:
    """By the rule of a single chain's warm-up."""
    xp, count = NUMPY.xp, len(draws)
    spread = metric.solve(draws - draws.mean(axis=0))
    slopes = metric.transpose_times(gradients - gradients.mean(axis=0))
    squares = [a.T @ a if metric.dense else np.einsum("ij,ij->j", a, a) for a in (spread, slopes)]
    new = adapt_metric(xp, metric, squares[0], squares[1], count, blocks)
    if not isinstance(metric, LowRank):
        return new
    some = np.linspace(0, count - 1, low_rank.num_rows(draws.shape[1])).astype(int)
    rows = low_rank.Rows(draws[some], gradients[some])
    return low_rank.estimate(xp, new.factor, rows, len(some))


def within_spread(metric: Scale, draws: np.ndarray) -> Scale:
    """No parameter's width over three times the draws', which a smooth density never calls for.

    Gradients do not see the jumps that hold in a parameter such as the time of a change.
    """
    spread = draws.std(axis=0)
    share = np.where(spread > 0, np.minimum(3 * spread / metric.sd(np), 1), 1)
    if metric.dense:
        return Scale(share[:, None] * metric.factor, metric.inverse / share)
    return metric._replace(factor=share * metric.factor)


def _afresh(like: Scale, draws: np.ndarray, gradients: np.ndarray, blocks: object) -> Scale:
    """A metric of the same kind that owes nothing to one for other coordinates."""
    metric: Any = next_metric(Scale(np.ones(draws.shape[1])), draws, gradients, None)
    if isinstance(like, LowRank):
        metric = low_rank.from_diagonal(NUMPY.xp, metric.factor)
    metric = as_dense(NUMPY.xp, metric, draws[0]) if like.dense else metric
    # A round goes only part of the way to a strong correlation. On few draws, more would overfit.
    for _ in range(3 if like.dense and len(draws) >= 8 * draws.shape[1] else 1):
        metric = next_metric(metric, draws, gradients, blocks)
    return metric


def widest(deviations: np.ndarray) -> tuple[float, np.ndarray]:
    """The largest sd in any direction, and the rows along it.

    Half of the rows propose the direction and the others measure it, because noise always looks
    wide on the rows that proposed it.
    """
    first, second = np.array_split(deviations, 2)
    direction = first[np.argmax(np.sum(first**2, axis=1))]
    for _ in range(10):
        direction = first.T @ (first @ direction)
        direction = direction / (np.linalg.norm(direction) or 1)
    along = second @ direction if len(second) else first @ direction
    width = max(np.sqrt(np.mean(along**2)), np.sqrt(np.mean(deviations**2)))
    return float(width), deviations @ direction


def _strain(metric: Scale, draws: np.ndarray, gradients: np.ndarray, heads: np.ndarray) -> float:
    """About the steps that a trajectory needs: how far it has to go, times how stiff the way is.

    A large model's window cannot show the worst direction, so those of the ``heads`` count too.
    """
    spread, slopes = metric.solve(draws - draws.mean(axis=0)), metric.transpose_times(gradients)
    axes = metric.transpose_times(heads)
    along = (spread @ axes.T).std(axis=0) * (slopes @ axes.T).std(axis=0) / np.sum(axes**2, axis=1)
    strain = max(widest(spread)[0] * widest(slopes)[0], along.max())
    return strain if np.isfinite(strain) else np.inf


def recentred(
    density: Batched, chains: Chains, draws: np.ndarray, gradients: np.ndarray, blocks: object
) -> tuple[Chains, np.ndarray, np.ndarray]:
    """In whichever coordinates strain least: the model's, the present ones, or new ones."""
    x, energy, present = draws, Energy(draws[:, :1], gradients), chains.centring
    if present is not None:
        x, energy = present.outward(x, energy)
    fitted = [one for one in (centring.fitted(density, x, energy.gradient), present) if one]
    best, chosen = np.inf, (chains, draws, gradients)
    for one in [*fitted, None] if fitted else []:
        u, (_, slopes) = (x, energy) if one is None else one.inward(x, energy)
        metric = _afresh(chains.metric, u, slopes, blocks)
        if (strain := _strain(metric, u, slopes, fitted[0].heads)) < best:
            metric = chains.metric if one is present else metric
            best, chosen = strain, (chains._replace(centring=one, metric=metric), u, slopes)
    return chosen


def with_arrow(
    density: Batched, by: Centring | None, metric: LowRank, draws: np.ndarray, gradients: np.ndarray
) -> LowRank:
    """With axes for the parameters of small sites, which in a large model all the others share.

    Each trades off against thousands of effects at once, which a window has too few draws to show.
    Its column of the Hessian gives that direction, and the draws need only measure it.
    """

    def gradient(u: np.ndarray) -> np.ndarray:
        x = u if by is None else by.position(np, u)
        found = density.at(x)[1]
        return found if by is None else by.inward(x, Energy(x[:, :1], found))[1].gradient

    shared = centring.shared(density.shapes)
    known = metric.axes[metric.lengths != 1]
    if not shared or len(draws) < 2 * (2 * len(shared) + len(known)):
        return metric
    rows = np.linspace(0, len(draws) - 1, 16).astype(int)
    units = np.zeros((len(shared), density.size))
    units[np.arange(len(shared)), shared] = 1
    moves = units / 2 / gradients.std(axis=0)[shared, None]
    columns = [np.mean(gradient(draws[rows] + move) - gradients[rows], axis=0) for move in moves]
    if not np.isfinite(columns).all():
        return metric
    span = np.linalg.qr(np.vstack([units, columns * metric.factor, known]).T)[0]
    inner = Scale(np.eye(span.shape[1]), np.eye(span.shape[1]))
    along = draws @ (span / metric.factor[:, None]), gradients @ (span * metric.factor[:, None])
    for _ in range(2):
        inner = next_metric(inner, *along, None)
    axes, lengths, _ = np.linalg.svd(inner.factor)
    rank = low_rank.rank_for(density.size) + len(shared)
    kept = np.argsort(-np.abs(np.log(lengths)))[:rank]
    found = LowRank(metric.factor, np.zeros((rank, density.size)), np.ones(rank))
    found.axes[: len(kept)], found.lengths[: len(kept)] = (span @ axes).T[kept], lengths[kept]
    return found
