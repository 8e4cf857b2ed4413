"""The conflict study's scores, the verdicts that follow by fixed rules, and its figures."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.stats import norm

from pp_bounded import evaluation as ev
from pp_bounded.experiments._page import Page

from .fits import NOISE, PRIORS

_BY_PRIOR = {"RMSE": "rmse", "sd": "sd", "Coverage": "coverage", "p": "p_value", "R-hat": "r_hat"}
PROB = 0.95
Pair = Mapping[str, xr.DataTree]
"""A fit under each of the two priors."""

CLAIMS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "The zero prior is misplaced": ("verdict_zero", lambda verdict: verdict == "misplaced"),
    "It fits worse (RMSE 1.5 times or more)": ("rmse_ratio", lambda ratio: ratio >= 1.5),
    "Variances are similar (within 2 times)": ("variance_ratio", lambda ratio: ratio <= 2),
    "The union is wider where fits differ (by a tenth)": ("widening", lambda ratio: ratio >= 1.1),
}
"""Each of the poster's claims, with the score that decides it and the rule."""


def span(values: Iterable[Any]) -> str:
    """The range of some repeats."""
    ordered = sorted(values)
    ends = (ordered[0], ordered[-1])
    return "–".join(dict.fromkeys(v if isinstance(v, str) else f"{v:.3g}" for v in ends))


def verdicts(repeats: pd.DataFrame) -> pd.Series:
    """What each claim comes to over the repeats of one case and method."""
    found = {}
    for claim, (score, rule) in CLAIMS.items():
        holds = rule(repeats[score])
        outcome = "Holds" if holds.all() else "Sometimes" if holds.any() else "Does not hold"
        found[claim] = f"{outcome} ({span(repeats[score])})"
    return pd.Series(found)


def gaussian(fit: xr.DataTree) -> ev.Gaussian:
    """The weights' posterior means and sds."""
    weights = fit["weights"].to_dataset()
    mean, sd = ({str(name): v.values[row] for name, v in weights.items()} for row in (0, 1))
    return ev.Gaussian(mean, sd)


def coverage(region: ev.HDR, truth: np.ndarray) -> float:
    """The exact chance that a new observation falls inside, averaged over the inputs."""
    below = norm.cdf(region.intervals.values, truth[:, None, None], NOISE)
    return float(np.nansum(np.diff(below), axis=1).mean())


def scores_of(pair: Pair, truth: np.ndarray) -> dict[str, Any]:
    union, scores, means, variances = ev.ihdr(pair, PROB), dict[str, Any](), [], []
    for prior, fit in pair.items():
        mu = np.asarray(fit["predictions/mu"], float)
        means.append(mu.mean(axis=(0, 1)))
        variances.append(ev.layer_summary(gaussian(fit), ev.Gaussian(0, 1))["variance"].values)
        own = {
            "rmse": np.sqrt(np.mean((means[-1] - truth) ** 2)),
            "sd": mu.std(axis=(0, 1)).mean(),
            "coverage": coverage(union.members[prior], truth),
            "r_hat": fit.attrs["r_hat"],
        }
        own |= {name: fit["check"].attrs[name] for name in ("p_value", "verdict")}
        scores |= {f"{name}_{prior}": value for name, value in own.items()}
    agreeing, differing = np.array_split(np.argsort(np.abs(means[0] - means[1])), 2)
    width = union.width.values
    return scores | {
        "rmse_ratio": scores["rmse_zero"] / scores["rmse_teacher"],
        "variance_ratio": np.exp(np.abs(np.log(variances[0] / variances[1])).max()),
        "coverage_union": coverage(union, truth),
        "width_union": width.mean(),
        "widening": width[differing].mean() / width[agreeing].mean(),
    }


def add_findings(page: Page, scores: pd.DataFrame) -> None:
    by_fit = scores.set_index(scores["title"].rename("Fit")).groupby("Fit", sort=False)
    page.heading("Findings")
    page.table(
        by_fit.apply(verdicts),
        "A claim holds if it does in every repeat. The ratio of variances is that of the layer "
        "whose mean variances differ most.",
    )
    columns = {f"{s}_{prior}": f"{n}, {prior}" for n, s in _BY_PRIOR.items() for prior in PRIORS}
    columns |= {"coverage_union": "Coverage, union", "width_union": "Width, union"}
    page.table(
        by_fit[list(columns)].agg(span).rename(columns=columns),
        "RMSE is the posterior mean's distance from the teacher, and sd the posterior's of the "
        f"output. Coverage is the exact chance that a new observation falls in the {PROB:.0%} "
        "region. p is the conflict check's, and R-hat the outputs' median.",
    )


def add_data(page: Page, data: xr.DataTree) -> None:
    """The poster's Figure 2."""
    page.heading("The data")
    page.paragraph(
        "The inputs are uniform on [−10, 10], and enter as x, |x| and x², standardised. The first "
        "data are cos x/(|x| + 1), an offset, and noise of sd 0.5. A ReLU net, the teacher, is "
        f"fitted to them. Its outputs with noise of sd {NOISE} are the data of the fits. Repeats "
        "differ in their draws and, where rows are few, in their rows. Figures show the first."
    )
    first, middle, last = page.panels("The three stages that make the data.", 3)
    rows, teacher = data["rows"].to_dataset().head(2000), data["teacher"].to_dataset()
    for ax, name in ((first, "first"), (last, "y")):
        ax.scatter(rows["x"], rows[name], s=3, color="0.7", linewidths=0)
    first.set(title="First data", xlabel="x", ylabel="y")
    middle.boxplot([array.values.ravel() for array in teacher.values()], whis=(0, 100))
    middle.set_xticklabels(list(teacher), rotation=35, ha="right")
    middle.set(title="The teacher's weights")
    _draw_teacher(last, data)
    last.set(title="The teacher's data", xlabel="x", ylim=first.get_ylim())


def add_checks(page: Page, pair: Pair) -> None:
    axes = page.panels("The check of both priors.", 2)
    for ax, (prior, fit) in zip(axes, pair.items(), strict=True):
        table = fit["check"].to_dataset()
        ev.plot_conflict(ev.ConflictCheck(**table.attrs, table=table), ax=ax)
        ax.set_title(f"{prior.capitalize()} prior. {ax.get_title()}", fontsize="medium")


def add_fits(page: Page, method: str, pair: Pair, data: xr.DataTree) -> None:
    """The poster's Figures 1 and 4."""
    axes = page.panels(f"{method}: each region, and their union.", 2, sharex=True, sharey=True)
    for ax in ev.plot_ihdr(ev.ihdr(pair, PROB), data["grid"]["x"], ax=axes):
        _draw_teacher(ax, data)
    axes[0].legend()
    ax = page.panels(f"{method}: the weights' posterior variances.")
    fits = {f"{prior} prior": gaussian(fit) for prior, fit in pair.items()}
    ev.plot_layer_variance(fits, by="site", ax=ax).legend(loc="upper left", bbox_to_anchor=(1, 1))


def _draw_teacher(ax: Any, data: xr.DataTree) -> None:
    ax.plot(data["grid"]["x"], data["grid"]["teacher"], color="black", linewidth=1, label="truth")
