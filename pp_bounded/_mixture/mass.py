"""The posterior's mass in a mode's cell, estimated from that mode's draws.

It is bridge sampling (Meng and Wong, 1996) against a Student's t that is fitted to half of the
draws. Where that fits badly, as it does a skewed mode in many dimensions, both sets of points are
annealed towards each other (Neal, 2001), and the same estimator is applied to the work done on
them (Bennett, 1976; Crooks, 2000).
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from pp_bounded._ensemble.lockstep import Batched
from pp_bounded._sampler.scale import Scale
from pp_bounded.evaluation._convergence import effective_size

from .gaussians import Gaussian, log_volume

WANTED_ERROR = 0.02
"""Of a log mass. A mode's weight is then uncertain by 0.007 at most."""

MOST_LEVELS = 256

_POINTS = 500


class Mass(NamedTuple):
    """The log of the unnormalised density's integral over a cell, and its standard error."""

    log_mass: float
    error: float


class _Student(NamedTuple):
    """``mean`` + ``scale`` · z, for a standard t variable z with ``df`` degrees of freedom."""

    mean: np.ndarray
    scale: Scale
    log_volume: float
    df: float

    def whitened(self, positions: np.ndarray) -> np.ndarray:
        return self.scale.solve(positions - self.mean)

    def positions(self, z: np.ndarray) -> np.ndarray:
        return self.mean + self.scale.times(z)

    def log_density(self, z: np.ndarray) -> np.ndarray:
        return _log_student(np.sum(z**2, axis=1), z.shape[1], self.df) - self.log_volume

    def score(self, z: np.ndarray) -> np.ndarray:
        return -(self.df + z.shape[1]) / (self.df + np.sum(z**2, axis=1, keepdims=True)) * z

    def sample(self, generator: np.random.Generator, count: int) -> np.ndarray:
        spread = np.sqrt(self.df / generator.chisquare(self.df, (count, 1)))
        return spread * generator.normal(size=(count, self.mean.size))

    def widened(self, factor: float, df: float) -> "_Student":
        root, inverse = self.scale
        scale = Scale(factor * root, None if inverse is None else inverse / factor)
        return _Student(self.mean, scale, self.log_volume + self.mean.size * np.log(factor), df)


def _log_student(squared: np.ndarray, size: int, df: float) -> np.ndarray:
    constant = special.gammaln((df + size) / 2) - special.gammaln(df / 2)
    return constant - size / 2 * np.log(df * np.pi) - (df + size) / 2 * np.log1p(squared / df)


def _frames(laplace: _Student, draws: np.ndarray) -> Iterator[_Student]:
    """The Laplace approximation, and that moved ever closer to the draws' mean and covariance."""
    yield laplace
    z = laplace.whitened(draws)
    variances = z.var(axis=0)
    if len(z) < 8 or not (variances > 0).all():
        return
    moved = laplace._replace(mean=draws.mean(axis=0))
    yield moved
    factor, inverse = laplace.scale
    for share in (0.5, 0.95):
        if inverse is None:
            sd = np.sqrt(share * variances + (1 - share) * variances.mean())
            scale, volume = Scale(factor * sd), np.log(sd).sum()
        else:
            covariance = np.atleast_2d(np.cov(z.T, bias=True))
            root = np.linalg.cholesky(
                share * covariance + (1 - share) * variances.mean() * np.eye(z.shape[1])
            )
            scale = Scale(factor @ root, np.linalg.solve(root, inverse))
            volume = np.log(np.diag(root)).sum()
        yield moved._replace(scale=scale, log_volume=laplace.log_volume + volume)


def _radial_fits(frame: _Student, draws: np.ndarray, potential: np.ndarray) -> Iterator[_Student]:
    """The width and tails that make the draws likeliest, and those that best match the density.

    The second fit is exact for a t or a Gaussian, even from a chain that has mixed slowly.
    """
    squared, size = np.sum(frame.whitened(draws) ** 2, axis=1), frame.mean.size
    width = np.log(np.median(squared) / size + 1e-30) / 2

    def log_density(logs: np.ndarray) -> np.ndarray:
        return _log_student(squared * np.exp(-2 * logs[0]), size, np.exp(logs[1])) - size * logs[0]

    losses: list[Callable[[np.ndarray], float]] = [
        lambda logs: -np.mean(log_density(logs)),
        lambda logs: np.var(log_density(logs) + potential),
    ]
    for loss in losses:
        bounds = [(width - 3, width + 3), (0, 12)]
        logs = optimize.minimize(loss, [width, 3], method="Nelder-Mead", bounds=bounds).x
        yield frame.widened(*np.exp(logs))


def _proposal(laplace: _Student, draws: np.ndarray, potential: np.ndarray) -> _Student:
    """Of the candidates that are fitted to two thirds of the draws, the best on the rest."""
    split = -(-2 * len(draws) // 3)
    fitted, held_out = draws[:split], draws[min(split, len(draws) - 1) :]
    candidates = (
        fit
        for frame in _frames(laplace, fitted)
        for fit in _radial_fits(frame, fitted, potential[:split])
    )
    return max(candidates, key=lambda one: one.log_density(one.whitened(held_out)).mean())


class _Points(NamedTuple):
    """Points in the proposal's coordinates, with log(π/q) and its gradient."""

    z: np.ndarray
    ratio: np.ndarray
    slope: np.ndarray


class _Bridge(NamedTuple):
    """The densities q·(π/q)^t in the cell, from the ``proposal`` q to the posterior π."""

    density: Batched
    cell: Callable[[np.ndarray], np.ndarray]
    proposal: _Student
    generator: np.random.Generator

    def at(self, z: np.ndarray) -> _Points:
        proposal, positions = self.proposal, self.proposal.positions(z)
        potential, gradient = self.density.at(positions)
        inside = self.cell(positions) & np.isfinite(potential)
        ratio = np.where(inside, -potential - proposal.log_density(z), -np.inf)
        slope = -proposal.scale.transpose_times(gradient) - proposal.score(z)
        return _Points(z, ratio, np.where(inside[:, None], slope, 0))

    def moved(self, points: _Points, level: np.ndarray, step: float) -> tuple[_Points, float]:
        """One step of MALA for each point at its own level, and the share that were accepted."""

        def force(at: _Points) -> np.ndarray:
            return self.proposal.score(at.z) + level[:, None] * at.slope

        def energy(at: _Points, velocity: np.ndarray) -> np.ndarray:
            return np.sum(velocity**2, 1) / 2 - self.proposal.log_density(at.z) - level * at.ratio

        launch = self.generator.normal(size=points.z.shape)
        velocity = launch + step / 2 * force(points)
        new = self.at(points.z + step * velocity)
        rise = energy(new, velocity + step / 2 * force(new)) - energy(points, launch)
        taken = self.generator.exponential(size=len(rise)) > rise
        chosen = (np.where(taken, a.T, b.T).T for a, b in zip(new, points, strict=True))
        return _Points(*chosen), float(taken.mean())

    def tuned_step(self, draws: _Points) -> float:
        some = _Points(*(array[:: 1 + len(array) // 64] for array in draws))
        step = 1.2 * some.z.shape[1] ** (-1 / 6)
        for _ in range(12):
            step *= np.exp(1.2 * (self.moved(some, np.ones(len(some.z)), step)[1] - 0.57))
        return step

    def work(self, start: _Points, levels: np.ndarray, step: float) -> np.ndarray:
        """The mean of log(π/q) along each point's way through these levels."""
        points, total = start, start.ratio
        for level in levels:
            points = self.moved(points, np.full(len(total), level), step)[0]
            total = total + points.ratio
        return total / (len(levels) + 1)


def bennett(forward: np.ndarray, backward: np.ndarray) -> Mass:
    """From the work on points that began at the proposal, and on (chain, draw) from the posterior.

    The error counts the autocorrelation of the latter (Frühwirth-Schnatter, 2004).
    """
    finite = np.concatenate([forward[np.isfinite(forward)], backward.ravel()])

    def shares(log_mass: float) -> tuple[np.ndarray, np.ndarray]:
        return special.log_expit(forward - log_mass), special.log_expit(log_mass - backward)

    def imbalance(log_mass: float) -> float:
        ahead, behind = (special.logsumexp(s) - np.log(s.size) for s in shares(log_mass))
        return ahead - behind

    if not np.isfinite(forward).any():
        raise FloatingPointError('Its mass could not be estimated. Use mode_weights="evidence".')
    log_mass = optimize.brentq(imbalance, finite.min() - 50, finite.max() + 50)
    ahead, behind = (np.exp(s - s.max()) for s in shares(log_mass))
    count = effective_size(behind[..., None])[0] if behind.shape[1] >= 4 else len(behind)
    variance = ahead.var() / ahead.mean() ** 2 / ahead.size
    return Mass(log_mass, np.sqrt(variance + behind.var() / behind.mean() ** 2 / count))


def estimate(
    density: Batched,
    cell: Callable[[np.ndarray], np.ndarray],
    first: Gaussian,
    draws: np.ndarray,
    generator: np.random.Generator,
    error: float = WANTED_ERROR,
) -> Mass:
    """The mass of a cell, from unconstrained ``draws`` in it, laid out (chain, draw, parameter).

    ``first`` is the Gaussian from which the proposal's fit begins.
    """
    chains, length, size = draws.shape
    points = max(_POINTS, chains * length // 4)
    early = draws[:, : max(length // 2, 1)].swapaxes(0, 1).reshape(-1, size).astype(float)
    late = draws[:, length // 2 :: 1 + (chains * length - 1) // (2 * points)].astype(float)
    laplace = _Student(first.center, first.scale, log_volume(first.scale), np.inf)
    potential = density.at(early)[0]
    proposal = _proposal(laplace, early, potential - potential.mean())
    bridge = _Bridge(density, cell, proposal, generator)
    # The effort stays in proportion to the chains': short ones could not reach the error anyway.
    held = late.shape[0] * late.shape[1]
    count, most_levels = min(points, max(2**22 // size, 16), max(held, 64)), min(MOST_LEVELS, held)

    posterior = bridge.at(proposal.whitened(late.reshape(-1, size)))
    # Rounding can leave a draw that lay on the border just outside it.
    inside = np.isfinite(posterior.ratio)
    rows = np.where(inside, np.arange(inside.size), inside.argmax())
    posterior = _Points(*(array[rows] for array in posterior))
    count_of_levels, step = 1, 0.0
    while True:
        levels = np.arange(1, count_of_levels) / count_of_levels
        forward = bridge.work(bridge.at(proposal.sample(generator, count)), levels, step)
        backward = bridge.work(posterior, levels[::-1], step)
        mass = bennett(forward, backward.reshape(chains, -1))
        if mass.error <= error or count_of_levels >= most_levels:
            return mass
        # The work's variance falls about as the number of levels rises.
        growth = np.clip(2 * (mass.error / error) ** 2, 4, 32)
        count_of_levels = int(min(growth * count_of_levels, most_levels))
        step = step or bridge.tuned_step(posterior)
