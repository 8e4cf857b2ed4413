"""Plots of prediction regions, layer variances and conflict checks. Each takes and returns axes."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from scipy.ndimage import median_filter

from pp_bounded.evaluation._conflict.check import SITE_PREFIX, ConflictCheck
from pp_bounded.evaluation._credal.comparison import UNION, compared
from pp_bounded.evaluation._credal.credal_set import CredalSet
from pp_bounded.evaluation._credal.union import ihdr
from pp_bounded.evaluation._draws import as_array, as_numbers, draw_weights, groups_of
from pp_bounded.evaluation._gaussian import Gaussian, layer_moments, read_source
from pp_bounded.evaluation._hdr.dispatch import hdr, read_values
from pp_bounded.evaluation._hdr.intervals import join
from pp_bounded.evaluation._hdr.regions import HDR

from .uncertainty import axes

_MOST_PANELS = 40


def plot_bands(
    draws: Any,
    x: Any = None,
    prob: float | Sequence[float] = (0.5, 0.95),
    *,
    label: str | None = None,
    color: str = "C0",
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Nested highest density regions of a prediction along one input.

    Gaps that are no more than the draws' own noise are not drawn.

    Args:
        draws, options: as for :func:`hdr`.
        x: each input's place on the horizontal axis; by default its label or position.
        prob: one mass per band.
    """
    regions = [_band(draws, float(mass), options) for mass in np.sort(np.atleast_1d(prob))[::-1]]
    places, name = _places(regions[0], x)
    ax = axes(ax)
    for number, region in enumerate(regions):
        text = f"{label or ''} {100 * region.prob:g}%".strip()
        _fill(ax, region, places, facecolor=color, alpha=1 - 0.7 ** (number + 1), label=text)
    ax.set(xlabel=name, ylabel="prediction")
    ax.legend()
    return ax


def _band(draws: Any, prob: float, options: dict[str, Any]) -> Any:
    """The region, without the gaps that only show where one draw ends and the next begins.

    Gaussians that are narrower than the spacing of their means give a comb. There the region is
    that of one value from each, whose estimate splits only where the evidence calls for it.
    """
    region = hdr(draws, prob, **options)
    if not isinstance(region, HDR) or np.max(region.count) == 1 or "bounds" in options:
        return region
    mu, sd = read_values(draws, **options)
    if sd is None or 1 / np.sum(draw_weights(mu) ** 2) < max(20, 1 / min(prob, 1 - prob)):
        return region
    # One noise for each draw at all the inputs, so that the band's edge stays smooth.
    noise = np.random.default_rng(0).normal(size=mu.shape[:2] + (1,) * (mu.ndim - 2))
    sampled = hdr(mu + sd * noise, prob)
    bandwidth = 1.5 * mu.values.std((0, 1)) * noise.size**-0.2
    combed = np.ravel((region.count > sampled.count) & (sd.mean((0, 1)) < bandwidth))
    batch = join([region._batch, sampled._batch])[np.arange(len(combed)) + len(combed) * combed]
    return HDR._from_batch(batch, region._inputs, prob)


def plot_ihdr(region: Any, x: Any = None, *, ax: Sequence[Axes] | None = None) -> np.ndarray:
    """Each prior's region on the left and their union on the right; gaps stay gaps.

    Args:
        region: the result of :func:`ihdr`, or the members for a 95% one.
        x: each input's place on the horizontal axis; by default its label or position.
        ax: a pair of axes. The pair is returned.
    """
    region = region if isinstance(region, HDR) else ihdr(region)
    places, name = _places(region, x)
    if ax is None:
        ax = plt.subplots(1, 2, sharex=True, sharey=True, figsize=(10, 4), layout="constrained")[1]
    pair = np.ravel(np.array(ax, dtype=object))
    if len(pair) != 2:
        raise ValueError("ax must be a pair of axes: one for the members and one for the union.")
    for number, (prior, member) in enumerate((region.members or {"region": region}).items()):
        _fill(pair[0], member, places, facecolor=f"C{number}", alpha=0.45, label=prior)
    _fill(pair[1], region, places, facecolor="0.3", alpha=0.6)
    pair[0].set(xlabel=name, ylabel="prediction", title=f"{100 * region.prob:g}% HDR of each prior")
    pair[1].set(xlabel=name, title="Their union")
    pair[0].legend()
    return pair


def plot_priors(
    members: Any,
    prob: float = 0.95,
    *,
    var_name: str | Sequence[str] | None = None,
    group: str = "posterior",
    ax: Sequence[Axes] | None = None,
) -> np.ndarray:
    """A forest plot of :func:`compare_priors`: each prior's mean and region, and their union.

    Each quantity has a panel with its own scale. A prior in conflict has a cross for its mean.

    Args:
        members, prob, var_name, group: as for :func:`compare_priors`.
        ax: one axes for each quantity. They are returned.
    """
    table, intervals = compared(members, prob, var_name, group)
    quantities = list(table.index.unique("quantity"))
    priors = [*(prior for prior in table.index.unique("prior") if prior != UNION), UNION]
    if len(quantities) > _MOST_PANELS:
        raise ValueError(
            f"{len(quantities)} quantities are too many to plot; choose at most {_MOST_PANELS} "
            "with var_name."
        )
    if ax is None:
        columns = min(len(quantities), 4)
        lines = -(-len(quantities) // columns)
        size = (2 + 2.2 * columns, lines * (0.8 + 0.3 * len(priors)))
        grid = plt.subplots(lines, columns, sharey=True, figsize=size, layout="constrained")[1]
        for spare in np.ravel(grid)[len(quantities) :]:
            spare.remove()
        ax = list(np.ravel(grid)[: len(quantities)])
    panels = np.ravel(np.array(ax, dtype=object))
    if len(panels) != len(quantities):
        raise ValueError(f"ax must hold {len(quantities)} axes, one for each of {quantities}.")
    labels = dict(zip(priors, priors, strict=True))
    for ((quantity, prior), row), ends in zip(table.iterrows(), intervals, strict=True):
        panel, place = panels[quantities.index(quantity)], priors.index(prior)
        color = "0.2" if prior == UNION else f"C{place}"
        panel.hlines([place] * len(ends), *ends.T, color=color, linewidth=2 + 2 * (prior == UNION))
        marker = "X" if row["verdict"].startswith("misplaced") else "o"
        panel.plot(row["mean"], place, marker, color=color, markersize=8)
        if prior != UNION and row["verdict"] != "not checked":
            labels[prior] = f"{prior} ({row['verdict']})"
    for panel, quantity in zip(panels, quantities, strict=True):
        panel.set_yticks(range(len(priors)), list(labels.values()), parse_math=False)
        panel.set_title(quantity, parse_math=False)
        panel.set_ylim(len(priors) - 0.5, -0.5)
        panel.tick_params(axis="y", length=0)
    return panels


def _places(region: Any, x: Any) -> tuple[np.ndarray, str]:
    if not isinstance(region, HDR):
        raise ValueError("Label sets have no bands; plot a regression's predictions.")
    inputs = region._inputs
    if inputs.ndim > 1 and inputs.size != inputs.shape[0]:
        raise ValueError(
            f"Bands need one dimension of inputs, but got {dict(inputs.sizes)}; select one output."
        )
    if x is None:
        x = inputs[inputs.dims[0]] if inputs.ndim else 0.0
    places = as_array(x).ravel()
    if len(places) != inputs.size:
        raise ValueError(f"x has shape {np.shape(x)}; supply {inputs.size} numbers, one per input.")
    return places, str(getattr(x, "name", None) or "x")


def _fill(ax: Axes, region: HDR, places: np.ndarray, **style: Any) -> None:
    """Draw each interval over the half-steps either side of its input.

    An interval leans towards its counterpart at the next input only where both inputs have the
    same number of intervals. Where a region splits or joins there is a step, not a bridge.
    """
    ax.xaxis.update_units(places)  # they may be dates or names
    places = as_numbers(ax.convert_xunits(places), "x").astype(float)
    order = np.argsort(places, kind="stable")
    x, batch = places[order], _without_streaks(region._batch[order])
    count = np.isfinite(batch[..., 0]).sum(-1)
    inner = (x[1:] + x[:-1]) / 2
    borders = np.concatenate([x[:1], inner, x[-1:]]) if np.ptp(x) else x[0] + np.array([-0.5, 0.5])
    starts = np.flatnonzero(np.diff(count, prepend=-1))
    outlines = []
    for start, stop in zip(starts, np.append(starts[1:], len(x)), strict=True):
        along = np.concatenate(
            [[borders[start]], x[start:stop], [borders[min(stop, len(borders) - 1)]]]
        )
        for interval in range(count[start]):
            lower, upper = np.pad(batch[start:stop, interval], ((1, 1), (0, 0)), mode="edge").T
            ring = np.array([np.append(along, along[::-1]), np.append(lower, upper[::-1])]).T
            outlines.append(Path(np.vstack([ring, ring[:1]]), closed=True))
    # One compound path leaves no seams between the pieces.
    ax.add_patch(PathPatch(Path.make_compound_path(*outlines), linewidth=0, **style))
    ax.autoscale_view()


def _without_streaks(batch: np.ndarray) -> np.ndarray:
    """Regions in which no gap or bridge lasts for less than a thirtieth of the inputs.

    Where a density is nearly level, chance decides at each input whether a region splits. An
    input that has another number of intervals than most around it takes its nearest usual
    neighbour's, moved to its own centre.
    """
    count, reach = np.isfinite(batch[..., 0]).sum(-1), len(batch) // 30
    usual = median_filter(count, 2 * reach + 1, mode="mirror")
    lengths = np.diff(batch)[..., 0] + 1e-300
    center = np.nansum(batch.mean(-1) * lengths, 1) / np.nansum(lengths, 1)
    steady = batch.copy()
    for odd in np.flatnonzero(count != usual):
        alike = np.flatnonzero(count == usual[odd])
        nearest = alike[np.abs(alike - odd).argmin()]
        steady[odd] = batch[nearest] + center[odd] - center[nearest]
    return steady


def plot_layer_variance(
    posterior: Any,
    *,
    var_name: str | Sequence[str] | None = None,
    by: Literal["layer", "site"] = "layer",
    ax: Axes | None = None,
) -> Axes:
    """Box plots of the weights' posterior variances in each layer; whiskers span the full range.

    A dot marks the median, and is all that a scalar site shows.

    Args:
        posterior: as for :func:`layer_summary`; or a :class:`CredalSet`, or a mapping from names
            to inference data or Gaussians, whose members stand side by side.
    """
    several = isinstance(posterior, CredalSet) or (
        isinstance(posterior, Mapping)
        and not isinstance(posterior, xr.Dataset | xr.DataTree)
        and groups_of(posterior) is None
        and all(isinstance(one, Gaussian | Mapping) for one in posterior.values())
    )
    members = {
        name: layer_moments([read_source(member, "posterior")], var_name, by)
        for name, member in (posterior if several else {"": posterior}).items()
    }
    layers = list(dict.fromkeys(layer for member in members.values() for layer in member))
    if not layers:
        raise ValueError("The set is empty; supply at least one posterior.")
    ax = axes(ax)
    width = 0.8 / len(members)
    for number, (name, member) in enumerate(members.items()):
        variances = [rows[1] for rows in member.values()]
        positions = [layers.index(layer) - 0.4 + (number + 0.5) * width for layer in member]
        ax.boxplot(
            variances,
            positions=positions,
            widths=0.85 * width,
            whis=(0, 100),
            patch_artist=True,
            boxprops={"facecolor": f"C{number}"},
            medianprops={"linewidth": 0},
            manage_ticks=False,
        )
        # A scalar site's box has no height, so the medians' dots carry the colour and the name.
        medians = [np.median(values) for values in variances]
        ax.scatter(positions, medians, color=f"C{number}", edgecolors="black", zorder=3, label=name)
    if all(rows[1].min() > 0 for member in members.values() for rows in member.values()):
        ax.set_yscale("log")
    ax.set_xticks(range(len(layers)), layers, rotation=30, ha="right")
    ax.set_ylabel("posterior variance")
    if several:
        ax.legend()
    return ax


def plot_conflict(
    check: ConflictCheck,
    statistic: str | None = None,
    *,
    num_bins: int = 50,
    ax: Axes | None = None,
) -> Axes:
    """A statistic's reference distribution under the prior, and its observed value.

    For a site, these are its prior and what the data say.

    Args:
        check: the result of :func:`prior_conflict` or :func:`divergence_conflict`.
        statistic: a name from the check's table; by default the one behind the verdict.
    """
    statistic = statistic or check.statistic
    names = check.table["statistic"].values.tolist()
    if statistic not in names:
        raise ValueError(f"The check has no statistic {statistic!r}; choose one of {names}.")
    row = check.table.sel(statistic=statistic)
    reference, observed = row["reference"].values, float(row["observed"])
    weights = row["weight"].values if "weight" in row.coords else np.ones(len(reference))
    ax = axes(ax)
    least = min(reference.min(), observed)
    if least > 0 and max(reference.max(), observed) > 100 * least:
        edges = np.exp(np.histogram_bin_edges(np.log(reference), num_bins))
        ax.set_xscale("log")
    else:
        edges = np.histogram_bin_edges(reference, num_bins)
        # Far from the observed value, bins over the reference alone would be too thin to see.
        both = np.append(reference, observed)
        if np.ptp(both) > 5 * np.ptp(reference):
            edges = np.histogram_bin_edges(both, num_bins)
    shares = weights / weights.sum()
    ax.hist(reference, edges.tolist(), weights=shares, alpha=0.7, label="under the prior")
    mark, names_of_axes = "observed", {"xlabel": statistic, "ylabel": "share of data sets"}
    if check.site_table is not None and statistic.startswith(SITE_PREFIX):
        site = check.site_table.sel(site=statistic.removeprefix(SITE_PREFIX))
        names_of_axes = {"xlabel": site["quantity"].item(), "ylabel": "share of draws"}
        mark, reach = "posterior mean", 2 * float(site["data_sd"])
        if np.isfinite(reach):
            mark = "the data ± 2 sd"
            ax.axvspan(observed - reach, observed + reach, color="C3", alpha=0.15, linewidth=0)
    ax.axvline(observed, color="C3", label=f"{mark}, p = {float(row['p_value']):.2g}")
    title = f"{check.verdict.capitalize()}: p = {check.p_value:.2g} ± {check.mcse:.1g} overall"
    ax.set(**names_of_axes, title=title)
    ax.legend()
    return ax
