"""Highest density regions and their unions: choose the method that fits the input."""

from typing import Any

import numpy as np
import xarray as xr

from pp_bounded.evaluation._credal.agreement import chance_gap, labels_agree
from pp_bounded.evaluation._credal.credal_set import check_layout, check_same_inputs, members_of
from pp_bounded.evaluation._draws import (
    as_numbers,
    check_share,
    draw_weights,
    groups_of,
    read_draws,
    template_of,
)
from pp_bounded.evaluation._predictions import least_mass, mean_probs, read_gaussians, read_probs

from .density import distribution_hdr, gaussian_mixture_hdr, is_distribution
from .draws import are_counts, continuous_hdr, integer_hdr
from .intervals import join
from .regions import HDR, LabelSet


def hdr(
    draws: Any,
    prob: float = 0.95,
    *,
    sigma: Any = None,
    weights: Any = None,
    bounds: tuple[float, float] | None = None,
    var_name: str | None = None,
    group: str | None = None,
) -> Any:
    """The smallest region that holds `prob`, for each input: an :class:`HDR` or :class:`LabelSet`.

    Args:
        draws: draws laid out (chain, draw, ...); a continuous SciPy distribution; or inference
            data. Predictions with `mu` and `sigma` are read as an exact mixture of Gaussians, and
            those with `probs` give label sets.
        prob: the mass inside.
        sigma: makes each draw the mean of a Gaussian with this sd.
        weights: one per chain, or (chain, draw), for draws that carry none.
        bounds: the support. A density is restricted to it; draws must lie in it.
        var_name, group: the variable to take. By default the first of `predictions`,
            `posterior_predictive` and `posterior` that holds it.

    >>> hdr([-3.0, 3.0], sigma=1.0).intervals.round(3).tolist()
    [[-4.959, -1.04], [1.04, 4.959]]
    """
    check_share(prob)
    support = (-np.inf, np.inf) if bounds is None else tuple(map(float, bounds))
    if len(support) != 2 or not support[0] < support[1]:
        raise ValueError(f"bounds must be (lower, upper) with lower < upper, but is {bounds}.")
    if is_distribution(draws):
        _refuse("a distribution", sigma=sigma, weights=weights, var_name=var_name, group=group)
        return HDR._from_batch(distribution_hdr(draws, prob, support), xr.DataArray(0.0), prob)

    if weights is None:
        check_layout(draws)
    array, sd = read_values(draws, sigma, weights, var_name, group)
    if _are_probs(array):
        _refuse("class probabilities", sigma=sigma, bounds=bounds)
        return label_set(array, prob)

    share = draw_weights(array).ravel()
    used = slice(None) if share.all() else share > 0
    rows = array.values.reshape(len(share), -1).T[:, used]
    if sd is not None:
        sds = sd.reshape(len(share), -1).T[:, used]
        batch = gaussian_mixture_hdr(rows, sds, share[used], prob, support)
    else:
        batch = _from_draws(rows, share[used], prob, support)
    return HDR._from_batch(batch, template_of(array), prob)


def label_set(probs: Any, prob: float = 0.95) -> LabelSet:
    """The fewest labels whose predictive probabilities reach `prob`, for each input.

    >>> label_set([[[0.6, 0.05, 0.35]]], prob=0.9).labels
    [0, 2]
    """
    check_share(prob)
    mean = mean_probs(probs)
    order = np.argsort(-mean.values, axis=-1, kind="stable")
    ranked = np.take_along_axis(mean.values, order, -1)
    needed = ranked.cumsum(-1) - ranked < least_mass(mean, prob)
    mask = np.take_along_axis(needed, order.argsort(-1), -1)
    return LabelSet._from_mask(mask, mean.values[None], mean, prob)


def ihdr(members: Any, prob: float = 0.95, **options: Any) -> Any:
    """The union of the members' highest density regions; its gaps stay gaps.

    It holds at least `prob` under every member, and so under every mixture of them.

    Args:
        members: a :class:`CredalSet`, or a list or name → member mapping of anything that
            :func:`hdr` takes or returns.
        prob: the mass inside each member's region.
        options: passed to :func:`hdr` for each member.

    >>> from scipy.stats import norm
    >>> ihdr({"low": norm(0), "high": norm(5)})
    HDR(95% of ['low', 'high']: [-1.96, 1.96] ∪ [3.04, 6.96])
    """
    check_share(prob)
    regions: dict[str, Any] = {}
    sampled = []
    reading = {name: value for name, value in options.items() if name != "bounds"}
    for name, member in members_of(members).items():
        if not isinstance(member, HDR | LabelSet):
            given, member = member, hdr(member, prob, **options)
            if not is_distribution(given):
                sampled.append(read_values(given, **reading))
        elif member.prob != prob or options:
            raise ValueError(
                f"Member {name!r} is a finished region with prob={member.prob}. "
                "Pass that prob and no other option, or pass its draws."
            )
        regions[name] = member
    if all(isinstance(region, LabelSet) for region in regions.values()):
        check_same_inputs({name: region.included for name, region in regions.items()})
        union = LabelSet._union(regions)
        if len(sampled) < len(regions):
            return union
        return union._agreeing(labels_agree([read_probs(draws) for draws, _ in sampled]))
    if any(isinstance(region, LabelSet) for region in regions.values()):
        raise ValueError("Some members give labels and others intervals; supply one kind.")
    check_same_inputs({name: region._inputs for name, region in regions.items()})
    joined = HDR._union(regions)
    if len(sampled) < len(regions):
        return joined
    count, width = np.asarray(joined.count), np.asarray(joined.width)
    gap = np.minimum(count * chance_gap(sampled, width / count, prob), width / 2)
    return joined._agreeing(np.asarray(joined.disagreement) * width < gap)


def read_values(
    draws: Any,
    sigma: Any = None,
    weights: Any = None,
    var_name: str | None = None,
    group: str | None = None,
) -> tuple[xr.DataArray, np.ndarray | None]:
    """The draws and, if they are the means of Gaussians, their sds."""
    predictions = _predictions(draws, group)
    if predictions is not None and var_name is None and "probs" in predictions:
        var_name = "probs"
    if predictions is not None and var_name is None and "mu" in predictions:
        array, sd = read_gaussians(predictions, sigma)
    elif sigma is not None:
        plain = var_name is None and group is None and predictions is None and not groups_of(draws)
        array, sd = read_gaussians(draws if plain else read_draws(draws, var_name, group), sigma)
    else:
        array, sd = read_draws(draws, var_name, group), None
    return _with_weights(array, weights), sd


def _are_probs(draws: xr.DataArray) -> bool:
    return draws.name == "probs" and "class" in draws.dims


def _predictions(data: Any, group: str | None) -> xr.Dataset | None:
    groups = groups_of(data)
    if groups is not None:
        return groups.get(group or "predictions")
    if group is not None:
        return None
    data = data.to_dataset() if isinstance(data, xr.DataTree) else data
    return data if isinstance(data, xr.Dataset) else None


def _refuse(kind: str, **arguments: Any) -> None:
    given = [name for name, value in arguments.items() if value is not None]
    if given:
        raise ValueError(f"{' and '.join(given)} cannot apply to {kind}; leave it out.")


def _with_weights(draws: xr.DataArray, weights: Any) -> xr.DataArray:
    if weights is None:
        return draws
    if "chain_weight" in draws.coords:
        raise ValueError("The draws already carry weights; leave the argument out.")
    values = as_numbers(weights, "weights")
    if values.shape == draws.shape[:1]:
        return draws.assign_coords(chain_weight=("chain", values))
    if np.atleast_2d(values).shape != draws.shape[:2]:
        raise ValueError(
            f"weights has shape {values.shape}; supply one per chain, {draws.shape[:1]}, "
            f"or one per draw, {draws.shape[:2]}."
        )
    return draws.assign_coords(chain_weight=(("chain", "draw"), np.atleast_2d(values)))


def _from_draws(
    rows: np.ndarray, weights: np.ndarray, prob: float, bounds: tuple[float, float]
) -> np.ndarray:
    have, need = 1 / np.sum(weights**2), max(20, 1 / min(prob, 1 - prob))
    if have < need - 1e-6:
        raise ValueError(
            f"Too few draws: prob={prob} needs at least {need:.0f}, and these count as "
            f"{have:.0f}. Supply more, laid out (chain, draw, ...), or give sigma if each draw "
            "is the mean of a Gaussian."
        )
    if np.isfinite(bounds).any() and (rows.min() < bounds[0] or rows.max() > bounds[1]):
        raise ValueError(
            f"The draws run from {rows.min():.4g} to {rows.max():.4g}, outside bounds={bounds}. "
            "Widen the bounds."
        )
    counts = are_counts(rows)
    if counts.all():
        return integer_hdr(rows, weights, prob)
    batch = continuous_hdr(rows, weights, prob, bounds)
    if not counts.any():
        return batch
    source = np.where(counts, len(rows) + counts.cumsum() - 1, np.arange(len(rows)))
    return join([batch, integer_hdr(rows[counts], weights, prob)])[source]
