"""The check of each site: did the data move it further than its prior would let them?

On the scale where a quantity's prior is standard normal, let its posterior have mean m and
variance v. In a linear Gaussian model z = m / √(1 − v) is standard normal over data drawn from the
prior. It is the score test for a shift of that prior (Nott et al., 2021), and equally the gap
between the prior and what the rest of the model says, in their joint sd (Presanis et al., 2013).
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy.special import ndtr, ndtri

from pp_bounded.evaluation._convergence import effective_size
from pp_bounded.evaluation._draws import (
    as_draws,
    draw_weights,
    element_names,
    find_group,
    in_order_of,
    table_of_rows,
)

from .normal_scores import NormalScale

SCORES_GROUP = "site_scores"
DETERMINISTIC = "deterministic"
"""The attribute that marks a site which is computed from the others."""
SCALE, LOCATION = "scaled_by", "shifted_by"
"""The attributes of a non-centred hierarchy's offsets in `prior`, which name its other sites."""

_ARRAYS_OF_A_LAYER = ("kernel", "weight", "bias", "scale", "embedding")
_MOST_ELEMENTS = 500
_LEAST_PRIOR_DRAWS = 100
# A posterior that is not Gaussian can move without narrowing, so 1 − v counts as at least this.
_LEAST_INFORMATION = 0.15
# Each element of draws that are not exact may be off by this many prior sds, all the same way.
_BIAS = 0.1
# Twice the log likelihood ratio from which one site explains a conflict better than another.
_CLEARLY_BETTER = 4.0


class _Quantity(NamedTuple):
    """One number for each draw: an element of a site, or a summary of all its elements."""

    name: str
    prior: np.ndarray
    posterior: np.ndarray
    role: str = ""  # of a summary: LOCATION for the mean, and SCALE for the spread
    known: tuple[float, ...] = (np.nan,) * 3  # from the model: z, and the data's value and sd


@dataclass(frozen=True)
class _Score:
    quantity: _Quantity
    scale: NormalScale
    prior: np.ndarray
    posterior: np.ndarray
    mean: float
    variance: float
    information: float
    z: float
    z_error: float

    def p_value(self, z: float | None = None) -> float:
        z = self.z if z is None else z
        one_sided = self.quantity.role == SCALE or self.scale.dense_at_zero
        return float(ndtr(-z) if one_sided else 2 * ndtr(-abs(z)))


@dataclass(frozen=True)
class _Site:
    name: str
    size: int
    scores: list[_Score]
    hierarchy: Mapping[str, str]
    scatter: np.ndarray  # the range of its elements, in each draw from the prior

    @property
    def worst(self) -> _Score:
        return min(self.scores, key=lambda score: (score.p_value(), -abs(score.z)))

    @property
    def p_value(self) -> float:
        return at_least_one(self.worst.p_value(), len(self.scores))


@dataclass(frozen=True)
class SiteChecks:
    """Every site's check, worst first."""

    _sites: list[_Site]
    _weights: np.ndarray

    @property
    def p_value(self) -> float:
        return at_least_one(self._sites[0].p_value, len(self._sites))

    @property
    def mcse(self) -> float:
        site = self._sites[0]
        worst, count = site.worst, len(site.scores) * len(self._sites)
        ends = [at_least_one(worst.p_value(worst.z + s * worst.z_error), count) for s in (-1, 1)]
        return abs(ends[1] - ends[0]) / 2

    def at_fault(self, false_alarm: float) -> tuple[str, ...]:
        """The sites in conflict, less those whose conflict is another's at second hand."""
        found: list[_Site] = []
        for site in self._sites:
            if at_least_one(site.p_value, len(self._sites) - len(found)) > false_alarm:
                break
            found.append(site)
        level = false_alarm / len(self._sites)
        parents = [b for b in found if not any(_is_parent(a, b) for a in found)]
        causes = [b for b in parents if not any(self._explains(a, b, level) for a in parents)]
        # Offsets that all lean one way, or are all too large, stand in for a site that cannot move.
        names = (b.hierarchy.get(b.worst.quantity.role, b.name) for b in causes)
        return tuple(dict.fromkeys(names))

    def _explains(self, a: _Site, b: _Site, level: float) -> bool:
        """Whether ``b`` would be in order if the prior of ``a`` were free to move."""
        cause = a.worst
        if cause.z**2 < b.worst.z**2 + _CLEARLY_BETTER:
            return False
        for score in b.scores:
            # The two posterior means covary as the prior does, less the posterior.
            moved = self._weights @ ((cause.posterior - cause.mean) * score.posterior)
            shared = np.corrcoef(cause.prior, score.prior)[0, 1] - moved
            rho = np.clip(shared / np.sqrt(cause.information * score.information), -0.9, 0.9)
            rest = (score.z - rho * cause.z) / np.sqrt(1 - rho**2)
            if at_least_one(max(score.p_value(rest), score.p_value()), len(b.scores)) <= level:
                return False
        return True

    def table(self) -> xr.Dataset:
        rows = {}
        for site in self._sites:
            score = site.worst
            low, high = np.quantile(score.quantity.prior, [0.025, 0.975])
            data, data_sd = _what_the_data_say(score)
            if _is_held_in(score.quantity.prior, data, data_sd):
                data = data_sd = np.nan
            rows[site.name] = {
                "quantity": score.quantity.name,
                "z": score.z,
                "p_value": site.p_value,
                "prior_low": low,
                "prior_high": high,
                "posterior": self._weights @ score.quantity.posterior.ravel(),
                "data": data,
                "data_sd": data_sd,
            }
        return table_of_rows(rows, "site")

    def prior_draws(self, count: int) -> np.ndarray:
        """Of each site's least usual quantity."""
        return np.array([np.resize(site.worst.quantity.prior, count) for site in self._sites])


def at_least_one(p_value: float, count: float) -> float:
    """Šidák's chance that one of ``count`` tests is as extreme. It holds for correlated z too."""
    return float(-np.expm1(count * np.log1p(-min(p_value, 1 - 1e-16))))


def can_check_sites(groups: Mapping[str, xr.Dataset]) -> bool:
    if "prior" not in groups or "posterior" not in groups:
        return False
    prior, posterior = (
        groups[name].sizes.get("chain", 1) * groups[name].sizes.get("draw", 0)
        for name in ("prior", "posterior")
    )
    return prior >= _LEAST_PRIOR_DRAWS and posterior > 0


def unchecked_sites(groups: Mapping[str, xr.Dataset]) -> dict[str, str]:
    """The sites whose prior draws say too little, each with the reason."""
    prior, reasons = groups["prior"], {}
    for name, draws in groups.get("posterior", xr.Dataset()).items():
        if not _is_continuous(draws):
            continue
        if name not in prior:
            reasons[str(name)] = "whose prior is flat, or was not drawn from"
        elif _overflows(prior[name]):
            reasons[str(name)] = "whose prior is so wide that its draws overflow or round to 0"
    return reasons


def _is_continuous(draws: xr.DataArray) -> bool:
    return draws.dtype.kind == "f" and draws.size > 0 and not draws.attrs.get(DETERMINISTIC)


def _overflows(draws: xr.DataArray) -> bool:
    values, limits = draws.values, np.finfo(draws.dtype)
    if not np.isfinite(values).all() or np.abs(values).max() > np.sqrt(limits.max):
        return True
    # An entry that is always 0, as in a Cholesky factor, has not been rounded.
    rounded = (abs(draws) < 1000 * limits.tiny).mean({"chain", "draw"} & set(draws.dims))
    return bool(((rounded > 0.05) & (rounded < 1)).any())


def check_sites(groups: dict[str, xr.Dataset]) -> SiteChecks | None:
    """None if no site is continuous and has draws from both the prior and the posterior."""
    prior, posterior = find_group(groups, "prior"), find_group(groups, "posterior")
    if not can_check_sites(groups):
        raise ValueError(f"Checking the sites needs at least {_LEAST_PRIOR_DRAWS} prior draws.")
    members: dict[str, list[str]] = {}
    skipped = unchecked_sites(groups)
    for name in map(str, posterior):
        if _is_continuous(posterior[name]) and name not in skipped:
            layer, _, array = name.rpartition(".")
            site = layer if layer and array in _ARRAYS_OF_A_LAYER else name
            members.setdefault(site, []).append(name)
    sites, weights = [], np.empty(0)
    for name, arrays in members.items():
        after = [as_draws(posterior[array]) for array in arrays]
        before = [as_draws(in_order_of(posterior[array], prior[array])) for array in arrays]
        weights, is_layer = draw_weights(after[0]), arrays != [name]
        first, second = (
            np.concatenate([one.values.reshape(*one.shape[:2], -1) for one in part], -1)
            for part in (before, after)
        )
        first = first.reshape(-1, first.shape[-1])
        varies = np.flatnonzero(np.ptp(first, axis=0) > 0)
        quantities = list(_summaries(name, first, second, varies)) if len(varies) > 1 else []
        # A net's weights can trade places, so that one of them alone means nothing.
        if len(varies) == 1 or (not is_layer and len(varies) <= _MOST_ELEMENTS):
            names = [label for one in after for label in element_names(one)]
            stored = groups.get(SCORES_GROUP, xr.Dataset()).get(
                name, np.full(3 * len(names), np.nan)
            )
            known = np.asarray(stored).reshape(3, -1)
            for at in varies:
                given = tuple(known[:, at])
                quantities.append(_Quantity(names[at], first[:, at], second[..., at], known=given))
        if quantities:
            # Draws that are not exact, such as a net's, may be too narrow or too wide.
            exact = bool(posterior.attrs.get("exact", 1))
            scores = [_score(one, weights, len(varies), exact=exact) for one in quantities]
            roles = {role: prior[arrays[0]].attrs.get(role) for role in (SCALE, LOCATION)}
            hierarchy = {role: other for role, other in roles.items() if other in members}
            sites.append(_Site(name, len(varies), scores, hierarchy, np.ptp(first, axis=1)))
    sites.sort(key=lambda site: (site.p_value, -abs(site.worst.z)))
    return SiteChecks(sites, weights.ravel()) if sites else None


def _summaries(
    name: str, prior: np.ndarray, posterior: np.ndarray, varies: np.ndarray
) -> Iterator[_Quantity]:
    """The elements' mean, and their root mean square distance from the prior's centre."""
    if len(varies) < prior.shape[-1]:
        prior, posterior = prior[:, varies], posterior[..., varies]
    fitted = prior[: len(prior) // 2]
    low, center, high = np.quantile(fitted, [0.16, 0.5, 0.84], axis=0)
    width = np.where(high > low, high - low, np.ptp(prior, axis=0))
    # Elements count by their own prior's width; equal widths leave the model's units as they are.
    weight = (1 / width / np.sum(1 / width)).astype(prior.dtype)
    means = prior @ weight
    if np.std(means) > 1e-4 * width.min() / np.sqrt(len(width)):  # a simplex's mean is fixed
        yield _Quantity(f"mean of {name}", means, posterior @ weight, LOCATION)

    def distance(draws: np.ndarray) -> np.ndarray:
        return np.sqrt((draws - center.astype(draws.dtype)) ** 2 @ weight**2 * len(weight))

    # The draws that have set the centre lie nearer to it than any others would.
    spread = distance(prior)
    spread[: len(fitted)] *= np.median(spread[len(fitted) :]) / np.median(spread[: len(fitted)])
    label = f"rms distance of {name} from its prior's centre"
    yield _Quantity(label, spread, distance(posterior), SCALE)


def _score(quantity: _Quantity, weights: np.ndarray, elements: int, *, exact: bool) -> _Score:
    before, after = (np.asarray(part, float) for part in (quantity.prior, quantity.posterior))
    scale = NormalScale(before, after)
    prior, draws = scale.scores(before), scale.scores(after.ravel())
    mean = weights.ravel() @ draws
    variance = weights.ravel() @ (draws - mean) ** 2
    size = 1 / np.sum(weights**2)
    if weights.shape[1] >= 4:
        size = min(size, effective_size(draws.reshape(*weights.shape, 1))[0])
    noise = variance / size + 1 / len(prior)
    doubt = variance * np.sqrt(2 / size + 2 / len(prior))  # of the variance, as a share of 1
    information = min(max(1 - variance, _LEAST_INFORMATION) + doubt, 1.0)
    if not exact:
        information = 1 + _BIAS**2 * (elements if quantity.role else 1)
    information += noise
    z = mean / np.sqrt(information)
    error = np.sqrt(
        noise / information + z**2 * (0.5 / len(prior) + (doubt / information / 2) ** 2)
    )
    if np.isfinite(quantity.known[0]):
        z, error = quantity.known[0], 0.05
    return _Score(quantity, scale, prior, draws, mean, variance, information, z, error)


def _is_parent(a: _Site, b: _Site) -> bool:
    """Whether ``b`` has the offsets of ``a``, or follows it under the prior as its groups do."""
    if a.size >= b.size:
        return False
    if a.name in b.hierarchy.values():
        return True
    cause, effects = a.worst.prior, (b.worst.prior, b.scatter.argsort().argsort())
    strength = max(abs(np.corrcoef(cause, effect)[0, 1]) for effect in effects)
    return bool(strength > -ndtri(1e-5) / np.sqrt(len(cause)))


def _is_held_in(prior: np.ndarray, value: float, sd: float) -> bool:
    """Whether it lies against a sharp end of the prior, beyond which the data may point.

    Zero is a scale's own end, and no choice of its prior's.
    """
    for side in (1, -1):
        end, inner, low, high = np.quantile(side * prior, [0, 0.01, 0.25, 0.75])
        if inner - end < (high - low) / 10 < abs(end) and side * value < end + 1.5 * sd:
            return True
    return False


def _what_the_data_say(score: _Score) -> tuple[float, float]:
    """The posterior with the prior divided out, as a value and its sd in the model's units."""
    given = score.quantity.known
    if np.isfinite(given[1]):
        return given[1], given[2]
    if not 0 < score.variance < 0.7 or score.quantity.role == SCALE:
        return np.nan, np.nan
    sd, mean = np.sqrt(score.variance / (1 - score.variance)), score.mean / (1 - score.variance)
    # This takes the likelihood for a Gaussian on the prior's scale. Unless that is the model's own
    # scale, it holds only near the posterior, and where the prior's draws have shown its shape.
    near = abs(mean - score.mean) < sd and score.prior.min() < mean < score.prior.max()
    if not (score.scale.is_gaussian or near):
        return np.nan, np.nan
    low, middle, high = score.scale.values(mean + sd * np.arange(-1, 2))
    return (middle, (high - low) / 2) if high > low else (np.nan, np.nan)
