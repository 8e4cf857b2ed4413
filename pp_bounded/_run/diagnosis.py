"""A run's health, in plain words."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pp_bounded._ensemble.causes import MOST_ROUNDING
from pp_bounded._io.export import groups_of_run
from pp_bounded._io.groups import Request, by_parameter
from pp_bounded._io.inference_data import Groups, groups_of
from pp_bounded._mixture.cells import MOST_UNREACHED
from pp_bounded._mixture.weights import MOST_WEIGHT_ERROR, coincide
from pp_bounded._placement.faults import Curvature, Search
from pp_bounded._sampler import wall
from pp_bounded.evaluation._mixing import MAX_R_HAT, MIN_ESS, Mixing, mixing_of

from . import net_diagnosis

_MIN_BFMI = 0.3


class SamplingWarning(UserWarning):
    """``sample`` ended with chains that have not mixed, or with another fault that it names."""


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What :func:`diagnose` found. Printing it gives ``findings`` and ``advice``.

    Attributes:
        wall_binds: Whether the wall narrows any chain's draws.
        near_wall: The share of draws in the outer tenth of the radius.
        sites: The sites that press against the wall, if it binds.
        moved: Whether every chain's steps add up to the width of what it had to explore.
        shared_mode: Whether the chains have the same centre, as those of a mixture's mode do.
        mode_converged: Whether every mode search converged; None if the centres were given.
        r_hat: The largest rank-normalised split R-hat within a mode; None with too few draws.
        ess: The smallest bulk effective sample size within a mode; None with too few draws.
        tail_ess: The same for the 5% and 95% quantiles.
        divergences: Proposals rejected for an energy error that was huge or not finite.
    """

    wall_binds: bool
    near_wall: float
    sites: tuple[str, ...]
    moved: bool
    shared_mode: bool
    mode_converged: bool | None
    r_hat: float | None
    ess: float | None
    tail_ess: float | None
    divergences: int
    findings: tuple[str, ...]
    advice: tuple[str, ...]

    @property
    def healthy(self) -> bool:
        """Whether there is nothing to change."""
        return not self.advice

    def __repr__(self) -> str:
        def wrap(line: str, bullet: str = "") -> str:
            return textwrap.fill(line, 100, initial_indent=bullet, subsequent_indent="  ")

        advice = ["What to change:", *(wrap(line, "- ") for line in self.advice)]
        return "\n".join(
            [*map(wrap, self.findings), *(advice if self.advice else ["Nothing to change."])]
        )


class _Notes:
    def __init__(self) -> None:
        self.findings: list[str] = []
        self.advice: list[str] = []

    def add(self, finding: str, advice: str | None = None) -> None:
        self.findings.append(finding)
        if advice:
            self.advice.append(advice)


def _wall_notes(notes: _Notes, region: xr.Dataset, sites: tuple[str, ...]) -> None:
    near, contact = float(region["near_wall"].mean()), float(region["contact"].mean())
    if region.attrs.get("beta") == "auto":
        notes.add("Wall: it cuts nothing. The target is the full posterior.")
    elif np.isinf(region["radius"]).all():
        notes.add("Wall: none. The target is the full posterior.")
    elif region["binds"].any():
        advice = "Sample again without beta and radius, for the full posterior."
        notes.add(
            f"Wall: it binds. {contact:.0%} of the proposals met it and {near:.0%} of the draws "
            f"lie in the outer tenth of the radius, mostly through {', '.join(sites)}. The draws "
            "come from a restricted posterior, narrower than the full one.",
            # A wall that the user chose is meant to bind. Old results have default walls that do.
            advice if region.attrs["default_wall"] else None,
        )
    elif contact > 0:
        notes.add(
            f"Wall: touched by {contact:.2%} of the proposals, too rarely to narrow the draws."
        )
    else:
        notes.add("Wall: never touched.")
    if region["stale"].any():
        notes.add("Region: fitted to other data than the draws.", wall.STALE_REGION)


def _movement_notes(notes: _Notes, region: xr.Dataset) -> bool:
    # Without a curvature there is no annulus to compare with.
    measured = (region["curvature"] != Curvature.SINGULAR) & (region["search"] != Search.NO_MODE)
    reach = np.where(measured, np.minimum(region["radius"], region["annulus"]), 0)
    stuck = np.flatnonzero(~(region["path"] > reach))
    text = f"The draws lie {float(region['travel'].mean()):.3g} from the centre"
    if np.isfinite(region["radius"]).all():
        text += f", {float((region['travel'] / region['radius']).mean()):.1%} of the radius"
    text += f"; {float(region['acceptance'].mean()):.0%} of the proposals were accepted."
    if stuck.size:
        notes.add(
            f"Movement: chains {stuck.tolist()} hardly moved, so their spread is not the "
            f"posterior's. {text}",
            "Let the warm-up adapt the step size and num_steps, or run for longer.",
        )
    else:
        notes.add(f"Movement: every chain moved. {text}")
    return not stuck.size


def _search_notes(notes: _Notes, region: xr.Dataset) -> bool | None:
    search = region["search"].values
    if (search == Search.GIVEN).all():
        notes.add("Mode search: not run, because the centre was given.")
        return None
    if searches := region.attrs.get("searches"):
        # A basin that holds 3/n of the starts is missed by n of them once in twenty times.
        notes.add(
            f"Mode search: there were {searches} starts. A mode may have been missed if under "
            f"{min(3 / searches, 1):.1%} of such starts would lead to it."
        )
    elif (search == Search.NO_MODE).any():
        notes.add("Mode search: it found no finite mode, so the chain began where the search did.")
    # Without a fixed wall the centre is only where the chain begins.
    if region.attrs.get("beta") != "auto" and np.isfinite(region["radius"]).all():
        if (search == Search.UNFINISHED).any():
            notes.add(
                "Centre: the search did not converge, as is usual for a net or a density with "
                "kinks. The centre is the best point that it reached.",
                "If the centre matters, optimise the model yourself and pass center.",
            )
        if (region["curvature"] == Curvature.INDEFINITE).any():
            notes.add("Curvature: the Hessian is indefinite, so the scales come from its diagonal.")
    return bool((search == Search.CONVERGED).all())


def _faults(region: xr.Dataset) -> Iterator[tuple[str, str]]:
    """What is wrong whatever R-hat says, each with its remedy."""
    if sites := region.attrs.get("improper"):
        yield (
            f"The posterior is improper in {sites}, or nearly so: the density does not fall, "
            "however far the chains go that way.",
            f"Give {sites} a proper prior. No length of run will help.",
        )
    elif "rounding" in region and (region["rounding"] > MOST_ROUNDING).any():
        single = region.attrs["precision"] == "float32"
        yield (
            "The log density does not follow its own gradient, so the draws are wrong. With huge "
            f"counts or values, {region.attrs['precision']} is too coarse for it.",
            "Use float64. For NumPyro, call numpyro.enable_x64() before anything else; for Pyro, "
            "call torch.set_default_dtype(torch.float64), and convert the data with .double()."
            if single
            else "Centre and scale the data, and check any gradient that you wrote yourself.",
        )
    if "weight_error" in region and (error := region["weight_error"].max()) > MOST_WEIGHT_ERROR:
        yield (
            f"The modes' masses are uncertain by {float(error):.2f}.",
            "Take more draws, for better weights.",
        )
    if (unreached := region.attrs.get("unreached", 0)) >= MOST_UNREACHED:
        yield (
            f"The modes are so entwined that {unreached:.0%} of one's mass was left out.",
            "Break the model's symmetries, or reparameterise it so that the modes are rounder.",
        )
    if unexamined := region.attrs.get("unexamined"):
        yield (
            f"There are more modes than can be sampled: {unexamined} searches ended in others.",
            "Break the model's symmetries, or choose the modes with sample_mixture.",
        )
    if divergences := int(region["divergences"].sum()):
        yield (
            f"{divergences} proposals diverged: they were rejected for a huge or non-finite "
            "energy. The chains may have missed a narrow part, such as a funnel's neck.",
            "Raise target_accept_prob, or reparameterise: a hierarchy samples better non-centred.",
        )


def faults_of(region: xr.Dataset) -> list[str]:
    return [f"{finding} {advice}" for finding, advice in _faults(region)]


def _are_relabellings(groups: Groups, weights: np.ndarray) -> bool:
    """Whether the modes weigh alike, and have the same values in another order."""
    posterior, labels = groups["posterior"], groups["sample_stats"]["mode"].values
    sites = [posterior[name].values.reshape(*labels.shape, -1) for name in groups["scale"]]
    draws = [np.concatenate([x[labels == mode] for x in sites], 1) for mode in np.unique(labels)]
    means = np.array([own.mean(axis=0) for own in draws])
    room = draws[0].std(axis=0)[np.argsort(means[0])] / 2
    alike = (np.abs(np.sort(means) - np.sort(means[0])) <= room).all()
    return bool(alike and len(draws) > 1 and weights.max() < 1.5 * weights.min())


def _mixture_notes(notes: _Notes, groups: Groups, modes: list[np.ndarray]) -> None:
    region, count = groups["region"], len(modes)
    attrs, weights = region.attrs, np.array([region["chain_weight"][own].sum() for own in modes])
    text = f"Mixture: {count} mode{'s' * (count > 1)}, worth {attrs['effective_modes']:.1f}"
    text += " of equal weight (1/Σw²)."
    if "weight_error" in region:
        text += " The weights are the modes' masses."
    if attrs["lost_modes"]:
        text += f" {attrs['lost_modes']} more failed or were negligible, and were left out."
    lopsided = attrs["mode_weights"] == "evidence" and count > 1 and attrs["effective_modes"] < 1.1
    notes.add(text, 'One mode has all the evidence; for nets use "stacking".' if lopsided else None)
    centers = by_parameter(groups, "center")
    site = _site_at(groups, int(np.argmax(centers.std(0) / by_parameter(groups, "scale").mean(0))))
    for number, (chain, *_) in enumerate(modes):
        own, text = region.isel(chain=chain), f"Mode {number}: weight {weights[number]:.3f}"
        if "weight_error" in own:
            text += f" ± {float(own['weight_error']):.1g}"
        values = np.array2string(groups["center"][site].values[chain], precision=3, threshold=6)
        text += f", at {site} = {values}"
        if "ess" in own:
            text += f"; R-hat {float(own['r_hat']):.3f}, ESS {float(own['ess']):.0f}"
        notes.add(f"{text}.")
    if "mode" in groups["sample_stats"] and _are_relabellings(groups, weights):
        notes.add(
            "The modes are relabellings of each other, so they predict alike, and a mean over "
            "them says little of any one label. To select one, take "
            f'idata.posterior["{site}"].where(idata.sample_stats["mode"] == 0), or order the '
            "labels in the model."
        )
    if "overlap" in region and (overlap := float(region["overlap"] @ region["chain_weight"])) > 0:
        notes.add(
            f"Overlap: {overlap:.0%} of the draws lie in another mode's region too, where the "
            "mixture counts the posterior twice.",
            'Use mode_weights="mass", or lower beta until the regions are apart.',
        )


def _site_at(groups: Groups, column: int) -> str:
    ends = np.cumsum([values[0].size for values in groups["scale"].values()])
    return str(list(groups["scale"])[np.searchsorted(ends, column, "right")])


def _mode_notes(notes: _Notes, groups: Groups, modes: list[np.ndarray]) -> bool:
    region = groups["region"]
    if "effective_modes" in region.attrs:
        _mixture_notes(notes, groups, modes)
        return True
    if "searches" in region.attrs or (region["search"] == Search.NO_MODE).any():
        return True
    if region.sizes["chain"] == 1:
        notes.add("Modes: there is one chain, so other modes would go unnoticed.")
        return True
    distinct: list[tuple[np.ndarray, np.ndarray]] = []
    for mode in zip(by_parameter(groups, "center"), by_parameter(groups, "scale"), strict=True):
        if not any(coincide(*mode, *other) for other in distinct):
            distinct.append(mode)
    if len(distinct) > 1:
        notes.add(
            f"Modes: the chains found {len(distinct)} different modes, so they are not replicates.",
            "Use sample or sample_mixture, which weigh the modes, or give the chains one center.",
        )
    else:
        notes.add("Modes: the chains share their mode.")
    return len(distinct) == 1


def _mixing(groups: Groups, modes: list[np.ndarray]) -> Mixing | None:
    """A mixture keeps only a share of a light mode's draws, so each was judged as it ran."""
    region = groups["region"]
    if "ess" not in region:
        return mixing_of(groups, modes)
    region = region.isel(chain=~region["light"].values) if "light" in region else region
    ess, tail_ess = region["ess"].values, region["tail_ess"].values
    slowest = f"mode {int(region['mode'][np.minimum(ess, tail_ess).argmin()])}"
    return Mixing(float(region["r_hat"].max()), float(ess.min()), float(tail_ess.min()), slowest)


def _mixing_notes(notes: _Notes, mixing: Mixing | None) -> None:
    longer = "Run a longer warm-up and more draws before trusting summaries"
    if mixing is None:
        notes.add("Mixing: too few distinct draws to judge.", f"{longer}.")
        return
    notes.add(
        f"Mixing: the largest R-hat is {mixing.r_hat:.3f}. The smallest effective sample size is "
        f"{mixing.ess:.0f} in the bulk and {mixing.tail_ess:.0f} in the tails; the slowest is "
        f"{mixing.site}.",
        None
        if mixing.good
        else f"{longer}: R-hat should be under {MAX_R_HAT}, and both sizes at least {MIN_ESS}.",
    )


def _energy_notes(notes: _Notes, stats: xr.Dataset) -> None:
    """Betancourt's (2016) check that fresh velocities carry the chain through all energies."""
    if "energy" not in stats or "mode" in stats or stats.sizes["draw"] < 8:
        return
    energy = stats["energy"].values.astype(float)
    jumps, spread = np.mean(np.diff(energy) ** 2, axis=1), energy.var(axis=1)
    if (low := jumps < _MIN_BFMI * spread).any():
        notes.add(
            f"Energy: the BFMI is only {np.min(jumps[low] / spread[low]):.2f}, so the chain is "
            "slow to pass between the narrow and the wide parts of the posterior.",
            "Reparameterise, or take many more draws.",
        )


def _pressing_sites(region: xr.Dataset) -> tuple[str, ...]:
    """The sites that carry the draws near the wall out to it, the largest share first."""
    if "pressure" not in region or not (total := float(region["pressure"].sum())) > 0:
        return ()
    shares = region["pressure"].sum("chain").to_series().sort_values(ascending=False) / total
    return tuple(
        str(site) for n, (site, share) in enumerate(shares.items()) if not n or share >= 0.1
    )


def diagnose(run: Any) -> Diagnosis:
    """Say how far the wall binds, whether the chains moved and agree, and what to change.

    Args:
        run: NumPyro's or Pyro's ``MCMC`` that has run ``BoundedMALA``, or inference data from
            such a run.
    """
    if hasattr(run, "sampler"):
        groups = groups_of_run(run, Request())
    elif isinstance(run, xr.DataTree) or hasattr(run, "groups"):
        groups = groups_of(run)
    else:
        raise TypeError(f"diagnose takes an MCMC or inference data, not {type(run).__name__}.")
    if "region" not in groups:
        raise ValueError(
            "The run has no region group. Give an MCMC whose kernel is BoundedMALA, or the result "
            "of pp_bounded.to_inference_data."
        )
    region, notes = groups["region"], _Notes()
    if net_diagnosis.is_net(groups):
        for note in net_diagnosis.notes(groups):
            notes.add(*note)
        unjudged = False, 0.0, (), True, True, None, None, None, None, 0
        return Diagnosis(*unjudged, tuple(notes.findings), tuple(notes.advice))
    labels = region["mode"].values if "mode" in region.coords else np.zeros(region.sizes["chain"])
    modes = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    binds = bool(region["binds"].any())
    sites = _pressing_sites(region) if binds else ()

    _wall_notes(notes, region, sites)
    # Where rounding or an improper posterior is at fault, other advice would only mislead.
    futile = region.attrs.get("improper") or np.any(region.get("rounding", 0) > MOST_ROUNDING)
    symptoms = _Notes() if futile else notes
    moved = _movement_notes(symptoms, region)
    converged = _search_notes(notes, region)
    shared = _mode_notes(symptoms, groups, modes)
    if estimator := region.attrs.get("curvature") == "prior":
        mixing = None
        notes.add(*net_diagnosis.estimator_mixing(region))
    else:
        _mixing_notes(symptoms, mixing := _mixing(groups, modes))
        _energy_notes(symptoms, groups["sample_stats"])
    for finding, advice in _faults(region):
        notes.add(finding, advice)
    divergences = int(region["divergences"].sum())
    if not (region.attrs["exact"] or estimator):
        notes.add(
            "Exactness: these settings are biased, even for the restricted posterior.",
            'For exact draws use boundary="reflect" and correction="full".',
        )
    if any(group.attrs.get("fine_tuned") for group in groups.values()):
        notes.add("Fine-tuning: the weights kept are no longer posterior draws.")
    near_wall = float(region["near_wall"].mean())
    r_hat, ess, tail_ess, _ = mixing or (None,) * 4
    return Diagnosis(
        binds, near_wall, sites, moved, shared, converged, r_hat, ess, tail_ess, divergences,
        tuple(notes.findings), tuple(notes.advice),
    )  # fmt: skip
