"""The draws of several modes as one posterior, whose chains visit each as often as it weighs."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pp_bounded._ensemble.chains import Block, Chains
from pp_bounded._io.groups import (
    Summary,
    draw_groups,
    region_groups,
    sample_stats,
    stacked,
    with_causes,
)
from pp_bounded._io.inference_data import DRAWS, Groups, with_weights
from pp_bounded._io.simulated import simulator_of
from pp_bounded._mixture import weights as weighing
from pp_bounded._mixture.cells import holds
from pp_bounded._sampler import wall
from pp_bounded._sampler.state import FIELD_TYPES, FIELDS, MEANS, Averages
from pp_bounded.evaluation._mixing import Mixing, mixing_of_columns, watched

from .checkpoint import RESULT, Checkpoint
from .modes import Modes
from .places import Place
from .store import Draws
from .windows import write_windows

NEGLIGIBLE = 1e-3
"""A mode with less of the mass is left out."""

_WITNESS_VALUES, _MOST_EFFORT = 2**22, 8


def rows_of(chains: Chains, block: Block, temperature: float) -> tuple[np.ndarray, np.ndarray]:
    """Each draw's position and ``FIELDS``, and each chain's sums over its transitions.

    The sums are of one, of ``MEANS``, and of each parameter's pressure on the wall.
    """
    region, (count, width, _), reports = chains.region, block.offsets.shape, block.reports
    since = {name: values.reshape(count, -1, width) for name, values in reports.items()}
    last = {name: values[:, -1] for name, values in since.items()}
    positions, potential = block.in_model(chains)
    fields = {
        "potential_energy": temperature * potential,
        "energy": temperature * (last["potential"] + last["kinetic_energy"]),
        "accept_prob": last["acceptance"],
        "step_size": np.full((count, width), chains.pace.step_size),
        "diverging": since["diverging"].any(axis=1),
        "num_gradients": since["num_gradients"].sum(axis=1),
        "num_reflections": since["contacts"].sum(axis=1),
        "distance": np.minimum(np.sqrt(last["squared_distance"]) / region.radius, 1),
    }
    rows = np.dstack([positions, *(fields[name] for name in FIELDS)])
    near = wall.is_near(region.radius, reports["squared_distance"])
    summed = reports | {"contact": reports["contacts"] > 0, "near_wall": near}
    totals = [np.full(width, len(near)), *(summed[name].sum(axis=0) for name in MEANS)]
    if np.isfinite(region.radius):
        spread, shape = block.offsets, region.shape
        spread = shape.times(spread) / chains.fit.sigma if shape.dense else spread
        totals.append(np.einsum("tkc,tcp->cp", near.reshape(count, -1, width), spread**2))
    return rows, np.column_stack(totals)


@dataclass
class Stratum:
    """One mode, whose chains have ``length`` draws each. Its ``score`` decides its weight.

    The ``effort`` is a factor on the draws from which a mass is estimated.
    """

    number: int
    place: Place
    draws: Draws
    length: int
    thinning: int
    mixing: Mixing | None = None
    score: Any = None
    judged: int = 0
    effort: int = 1

    @property
    def chains(self) -> Chains:
        assert self.place.chains is not None
        return self.place.chains

    def mean(self, name: str) -> np.ndarray:
        assert self.place.sums is not None
        return self.place.sums[:, 1 + MEANS.index(name)] / self.place.sums[:, 0]

    def read(self, num_chains: int, count: int, columns: Any) -> np.ndarray:
        """Up to ``count`` evenly spaced draws of each chain."""
        places = np.unique(np.linspace(0, self.length - 1, min(count, self.length)).astype(int))
        read = self.draws.read
        return np.stack(
            [read(num_chains, self.length, n, places, columns) for n in range(num_chains)]
        )

    def witnesses(self, num_chains: int, effort: int = 1) -> np.ndarray:
        size = self.chains.region.center.size
        count = max(min(_WITNESS_VALUES // size, 2000 * effort) // num_chains, 1)
        return self.read(num_chains, count, np.s_[:size]).astype(float)

    def summary(self, num_chains: int) -> Summary:
        assert self.place.sums is not None
        sums = self.place.sums.reshape(num_chains, -1, self.place.sums.shape[1]).sum(axis=1)
        means, pressure = np.split(sums[:, 1:] / sums[:, :1], [len(MEANS)], axis=1)
        averages = Averages(sums[:, 0], means, pressure if pressure.size else None)
        (center, _, radius), fit = self.chains.region, self.chains.fit
        shared = stacked([Summary(None, fit, center, radius, np.False_)] * num_chains)  # type: ignore[arg-type]
        return shared._replace(averages=averages)


def _score(modes: Modes, stratum: Stratum) -> Any:
    (host, _, goal, wanted, _, held_out, _), number = modes.call, stratum.number
    gaussian, region = stratum.place.gaussian, stratum.chains.region
    if wanted.weighs_by("mass") and (cell := modes.cell(number)):
        # Only here, because SciPy's optimisers are slow to import.
        from pp_bounded._mixture import mass

        draws = stratum.witnesses(goal.num_chains, stratum.effort)
        # A rough mass will do for a light mode, and for one that is to get more draws.
        last = goal.met_by(stratum.mixing, 0) or stratum.length >= goal.max_samples
        error = mass.WANTED_ERROR * (1 if last and not stratum.place.light else 10)
        return mass.estimate(
            modes.density, cell, gaussian, draws, modes.generator(number, 8), error
        )
    if wanted.weighs_by("evidence"):
        potential, ellipsoid = (
            modes.density.at(gaussian.center[None])[0][0],
            region.shape.factor.ndim,
        )
        scale = gaussian.scale
        return weighing.log_evidence(scale.factor, scale.dense, ellipsoid, region.radius, potential)
    if held_out is None:
        return None
    sites = host.constrain(stratum.witnesses(goal.num_chains).reshape(-1, modes.density.size))
    latent = {name: sites[name][None] for name in host.density.slices}
    values = simulator_of(held_out).log_likelihood(latent)
    return np.concatenate([weighing.log_predictive(each) for each in values.values()])


@dataclass(frozen=True)
class Mixture:
    """The ``strata`` that matter, with their ``weights``."""

    modes: Modes
    strata: list[Stratum]
    weights: np.ndarray

    @classmethod
    def of(cls, modes: Modes, strata: list[Stratum]) -> "Mixture":
        """Judge and weigh the draws that there are."""
        (host, _, goal, wanted, *_), size = modes.call, modes.density.size
        for stratum in (one for one in strata if one.judged != one.length):
            names, columns = watched(host.density.slices, goal.num_chains * stratum.length)
            values = stratum.read(goal.num_chains, stratum.length, [size, *columns])
            stratum.mixing = mixing_of_columns(names, values)
            stratum.score, stratum.judged = _score(modes, stratum), stratum.length
        members = [
            [n for one in modes.state.places if one.owner == stratum.number for n in one.members]
            for stratum in strata
        ]
        weights = weighing.mode_weights(wanted.weighting, [one.score for one in strata], members)
        kept = weights > NEGLIGIBLE * wanted.weighs_by("mass")
        return cls(modes, [*itertools.compress(strata, kept)], weights[kept] / weights[kept].sum())

    @property
    def mixing(self) -> Mixing | None:
        return Mixing.worst([stratum.mixing for stratum in self.strata])

    @cached_property
    def light(self) -> np.ndarray:
        """Which modes weigh too little for their mixing to matter."""
        return weighing.lightest(self.weights, self.modes.call.goal.slight)

    @cached_property
    def underrated(self) -> list[Stratum]:
        """Those that were taken to be light, and are not."""
        return [one for one in itertools.compress(self.strata, ~self.light) if one.place.light]

    def unmixed(self) -> Iterator[tuple[Stratum, float]]:
        for stratum, weight, light in zip(self.strata, self.weights, self.light, strict=True):
            if not (light or self.modes.call.goal.met_by(stratum.mixing, weight)):
                yield stratum, weight

    def least_sure(self) -> Stratum | None:
        """The mode that does most to make the weights too uncertain, if more effort would help."""
        if len(self.strata) == 1 or not self.modes.call.wanted.weighs_by("mass"):
            return None
        errors = np.array([one.score.error for one in self.strata])
        worst = self.strata[np.argmax(errors * self.weights * (1 - self.weights))]
        unsure = weighing.weight_errors(self.weights, errors).max() > weighing.MOST_WEIGHT_ERROR
        return worst if unsure and worst.effort < _MOST_EFFORT else None

    def shortfalls(self) -> Iterator[str]:
        for stratum, _ in itertools.islice(self.unmixed(), 1):
            found = "too few of them differ to judge"
            if mixing := stratum.mixing:
                found = f"R-hat is {mixing.r_hat:.3f}, and the ESS of {mixing.site} is "
                found += f"{mixing.least:.0f}"
            yield f"The chains have not mixed in the {stratum.length:,} draws made: {found}."

    @cached_property
    def length(self) -> int:
        """The longest chains that repeat no draw."""
        most = min(one.length / w for one, w in zip(self.strata, self.weights, strict=True))
        goal = self.modes.call.goal
        return int(most + 1e-6) if goal.ess is None else min(int(most + 1e-6), goal.max_samples)

    @cached_property
    def _labels(self) -> np.ndarray:
        """Each draw's mode, as (chain, draw). The shares are the weights, to within one draw."""
        num_chains, generator = self.modes.call.goal.num_chains, self.modes.generator(9)
        quantiles = np.arange(self.length) + (np.arange(num_chains)[:, None] + 0.5) / num_chains
        labels = np.searchsorted(np.cumsum(self.weights)[:-1], quantiles / self.length)
        return generator.permuted(labels, axis=1)

    def _rows(self, window: slice) -> np.ndarray:
        (num_chains, _), density = self._labels.shape, self.modes.density
        count = window.stop - window.start
        rows = np.empty((num_chains, count, density.size + len(FIELDS)), density.dtype)
        for (label, stratum), chain in itertools.product(enumerate(self.strata), range(num_chains)):
            own = self._labels[chain] == label
            places = ((np.cumsum(own) - 1) * stratum.length // max(own.sum(), 1))[window]
            found = stratum.draws.read(num_chains, stratum.length, chain, places[own[window]])
            rows[chain, own[window]] = found
        return rows

    def groups(self, window: slice) -> Groups:
        """The inference data of these draws of each chain."""
        host, options, _, _, request, *_ = self.modes.call
        rows, size, labels = self._rows(window), self.modes.density.size, request.labels(host)
        positions, columns = rows[..., :size], np.moveaxis(rows[..., size:], -1, 0)
        flat = host.constrain(positions.reshape(-1, size))
        draws = {n: np.reshape(x, (*rows.shape[:2], *x.shape[1:])) for n, x in flat.items()}
        groups = draw_groups(host, draws, labels, request, window, self.length)
        fields = {
            n: x.astype(FIELD_TYPES.get(n, x.dtype)) for n, x in zip(FIELDS, columns, strict=True)
        }
        mixed = len(self.strata) > 1 or self.modes.call.wanted.listed
        groups["sample_stats"] = sample_stats(
            fields | {"mode": self._labels[:, window]} if mixed else fields
        )
        groups |= self._regions(labels, mixed=mixed)
        if bent := host.constrained:
            free = host.density.layout.split(positions)
            free = {name: free[name] for name in bent}
            groups["unconstrained_posterior"] = labels.dataset(free, DRAWS, space="free")
        groups["posterior"].attrs["exact"] = int(
            options.exact and not groups["region"]["binds"].any()
        )
        if not window.start:
            labels.warn_of_unused()
        return groups

    def _regions(self, labels: Any, *, mixed: bool) -> Groups:
        """With an entry for each chain of each mode."""
        (host, options, goal, wanted, *_), state = self.modes.call, self.modes.state
        count, density = goal.num_chains, self.modes.density
        summary = _joined([stratum.summary(count) for stratum in self.strata], density.dtype)
        groups = region_groups(host, options.describe(), summary, {}, labels)
        chains = [stratum.chains for stratum in self.strata]
        runaway = np.any([one.runaway for one in chains], axis=0)
        region = with_causes(
            groups["region"], density, [one.rounding * (not one.jumps) for one in chains], runaway
        )
        groups["region"], by_mode = region, {}
        region.attrs |= {"searches": state.searches, "unexamined": state.unexplained}
        if mixed:
            by_mode = self._by_mode()
            members = [len(place.members) for place in state.places if place.owner is not None]
            negligible = len(state.modes) - len(self.strata)
            region.attrs |= {
                "mode_weights": wanted.weighting if isinstance(wanted.weighting, str) else "given",
                "effective_modes": float(1 / np.sum(self.weights**2)),
                "unreached": state.unreached,
                "merged_modes": sum(members) - len(state.modes),
                "lost_modes": negligible + wanted.listed * ((wanted.searches or 0) - sum(members)),
            }
        for name, values in by_mode.items():
            region[name] = "chain", np.repeat(values, count)
        if not mixed:
            return groups
        mode = np.repeat(np.arange(len(self.strata)), count)
        return {n: with_weights(g, mode, self.weights[mode] / count) for n, g in groups.items()}

    def _by_mode(self) -> dict[str, Any]:
        wanted, scores = self.modes.call.wanted, [stratum.score for stratum in self.strata]
        mixings = [one.mixing or Mixing(np.inf, 0, 0, "") for one in self.strata]
        found = {name: [getattr(m, name) for m in mixings] for name in ("r_hat", "ess", "tail_ess")}
        found["overlap"] = [self._overlap(stratum) for stratum in self.strata]
        found["light"] = list(self.light)
        if wanted.weighs_by("evidence"):
            found["log_evidence"] = scores
        if wanted.weighs_by("mass") and scores[0] is not None:
            found["log_mass"], errors = np.transpose(scores)
            found["weight_error"] = list(weighing.weight_errors(self.weights, errors))
        return found

    def _overlap(self, stratum: Stratum) -> float:
        """The share of a mode's draws that lie inside another mode's wall too."""
        if self.modes.partitioned:
            return 0.0
        positions = stratum.witnesses(self.modes.call.goal.num_chains)
        others = [holds(one.chains.region, positions) for one in self.strata if one is not stratum]
        return float(np.mean(np.any(others, axis=0)))

    def write(self, checkpoint: Checkpoint) -> None:
        host, _, goal, _, request, *_ = self.modes.call
        size = goal.num_chains * (host.density.stored_bytes() + request.derived_bytes(host))
        write_windows(checkpoint, RESULT, self.length, size, self.groups)


def _joined(parts: list[Any], dtype: np.dtype) -> Any:
    """Alike nests of arrays, end to end."""
    if isinstance(parts[0], tuple):
        return type(parts[0])(*(_joined([*same], dtype) for same in zip(*parts, strict=True)))
    if parts[0] is None:
        return None
    joined = np.concatenate(parts)
    return joined.astype(dtype) if joined.dtype.kind == "f" else joined
