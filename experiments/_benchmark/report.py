"""The benchmark's page. Its text describes the method; every outcome is computed."""

from collections.abc import Mapping, Sequence
from itertools import cycle

import numpy as np
import pandas as pd
import xarray as xr

from pp_bounded.experiments._page import Page, legend_below

from .distortions import AMOUNTS
from .images import CHANGES, CLEAN
from .plan import CLOTHES, KNOWN_CLASSES, LABELS, Budget
from .scores import HELD_OUT_KINDS, MEANS, SEARCHED_KINDS, aucs, gains, over_seeds, summary, tidy

_BACKBONES = {"cnn": "CNN", CLOTHES: "CNN on clothes", "resnet18": "ResNet18"}
_LEAST_ENTROPY = 1e-10
_LINES = {
    method: {"color": f"C{number % 10}", "ls": ("-", "--", ":")[number // 10], "marker": marker}
    for (number, method), marker in zip(enumerate(LABELS), cycle("os^"))
}


def report(
    cells: Sequence[xr.Dataset], gallery: xr.DataArray, budgets: Mapping[str, Budget]
) -> Page:
    page = Page("Telling strange images from ordinary ones")
    page.paragraph(
        "This is the lbMALA paper's benchmark. Nets learn from undistorted MNIST digits, and each "
        "method scores how strange an image looks. An AUC is the chance that a strange test image "
        "scores higher than a clean one: 0.5 is a guess, and 1 is perfect. A ± is Student's 95% "
        "interval over the seeds. A figure without one comes from one seed."
    )
    page.paragraph(
        "Near OOD is the mean AUC of the twelve distortions. Settings were chosen on validation "
        f"digits under {' and '.join(SEARCHED_KINDS)} (searched), so "
        f"{' and '.join(HELD_OUT_KINDS)} (held out) and the further changes are the real test. The "
        f"CNN on clothes learns {KNOWN_CLASSES} classes of Fashion-MNIST; the rest are strange."
    )
    _add_gallery(page, gallery)
    for backbone, rows in tidy(cells).groupby("backbone", sort=False):
        page.heading(_BACKBONES[str(backbone)])
        _add_scores(page, rows)
        if backbone != CLOTHES:
            _add_severities(page, aucs(rows))
            _add_histograms(page, [cell for cell in cells if cell.backbone == backbone])
    page.heading("Budgets")
    sizes = pd.DataFrame({_BACKBONES[name]: vars(one) for name, one in budgets.items()}, dtype=str)
    page.table(sizes.rename_axis("Setting"), "Results under other budgets cannot be compared.")
    return page


def _add_gallery(page: Page, images: xr.DataArray) -> None:
    """The paper's Figure 3."""
    kinds = images["kind"].values
    titles = np.where(np.isin(kinds, list(CHANGES)), "further changes", kinds)
    groups = {str(title): titles == title for title in titles}
    axes = page.panels(
        "Test digits at each severity. Plain is enlarged, thresholded and shrunk like the others, "
        "but not distorted.",
        len(groups),
        height=3.1,
        width_ratios=[at.sum() for at in groups.values()],
    )
    for ax, (title, at) in zip(axes, groups.items(), strict=True):
        sheet = np.hstack([np.vstack(digits) for digits in images.values[at]])
        ax.imshow(sheet, cmap="gray_r", vmin=0, vmax=255, interpolation="nearest")
        labels = AMOUNTS.get(title, kinds[at] if at.sum() > 1 else [""])
        ax.set_xticks((np.arange(at.sum()) + 0.5) * images.shape[-1], labels, fontsize="x-small")
        ax.set(title=title, yticks=[])


def _add_estimates(page: Page, figures: pd.DataFrame, caption: str, sign: str = "") -> None:
    mean, half = over_seeds(figures.dropna(how="all"))
    text = mean.map(f"{{:{sign}.3f}}".format, na_action="ignore").astype(object)
    text += half.map(lambda width: "" if np.isnan(width) else f"\xa0±\xa0{width:.3f}")
    page.table(text.rename(LABELS), caption)


def _add_scores(page: Page, rows: pd.DataFrame) -> None:
    """The tables, and the paper's Figures 7 to 12."""
    scores = summary(rows)
    means = scores.filter(MEANS)
    if "ensemble" in scores.index:
        gain = gains(means).iloc[:, 0].groupby("method").mean()
        scores = scores.loc[gain.sort_values(ascending=False).index]
        means = scores.filter(MEANS)
        caption = "Each AUC minus the deep ensemble's in the same seed. The best method is first."
        _add_estimates(page, gains(means), caption, "+")
    _add_estimates(
        page,
        means,
        "The AUCs. The score is the predictive entropy, unless the name gives another. The "
        "detectors of features average over the ensemble's nets. The amount of ink needs no net.",
    )
    if len(theirs := rows[rows["score"] == "mutual_information"]):
        _add_estimates(page, summary(theirs).filter(MEANS), "The AUCs of the mutual information.")
    _add_estimates(page, scores.filter(["accuracy", "nll", "ece"]), "On the clean test images.")

    mean, half = over_seeds(
        scores.filter(["rank", "Fashion", "training_seconds", "evaluation_seconds"])
    )
    axes = page.panels(
        "The rank is by AUC in each distortion, where 1 is best and the severities count 3, 2 and "
        "1 from the mildest. Times are of the CPU. Training includes the shared modes that a "
        "method uses, and the first seed includes compiling.",
        mean.shape[1],
        height=1 + 0.25 * len(mean),
        sharey=True,
    )
    for ax, name in zip(axes, mean, strict=True):
        ax.errorbar(mean[name], mean.index.map(LABELS), xerr=half[name].fillna(0), fmt="o")
        ax.set(
            xlabel=name.replace("_", " ").replace("Fashion", "AUC on Fashion"),
            ylim=(len(mean) - 0.4, -0.6),
        )
        ax.grid(color="0.92")


def _add_severities(page: Page, rows: pd.DataFrame) -> None:
    """The paper's Figure 4."""
    means = rows.pivot_table("value", ["kind", "level"], "method", sort=False)
    axes = page.panels("The AUCs, as means over the seeds.", len(AMOUNTS), height=5.5)
    for ax, (kind, amounts) in zip(axes, AMOUNTS.items(), strict=True):
        for method, values in means.loc[kind].items():
            ax.plot(list(map(str, amounts)), values, label=LABELS[method], ms=3, **_LINES[method])
        ax.set(title=kind, xlabel="severity")
    axes[0].set_ylabel("AUC")
    legend_below(axes[0], 5)
    each = means.loc[["plain", *CHANGES]].droplevel("level").T.rename_axis(columns=None)
    page.table(each.rename(LABELS), "The further changes' AUCs. Plain should be near 0.5.")


def _add_histograms(page: Page, cells: Sequence[xr.Dataset]) -> None:
    """The paper's Figures 5 and 6."""
    logs: dict[str, list[xr.DataArray]] = {}
    for cell in (cell for cell in cells if "entropy" in cell["score"].values):
        entropy = cell["values"].sel(score="entropy").clip(min=_LEAST_ENTROPY)
        logs.setdefault(cell.method, []).append(xr.ufuncs.log10(entropy))
    axes = page.panels(
        "Histograms of the test digits' entropies, over all seeds. Each panel has its own height. "
        f"Entropies under {_LEAST_ENTROPY:g} are drawn there.",
        len(AMOUNTS),
        len(logs),
        height=1.1 + 0.85 * len(logs),
        squeeze=False,
        sharex=True,
    )
    edges = np.histogram_bin_edges([one.values for seeds in logs.values() for one in seeds], 40)
    for row, (method, seeds) in zip(axes, logs.items(), strict=True):
        values, kinds = xr.concat(seeds, "input").values, seeds[0]["kind"].values
        counts = np.array([np.histogram(one, edges)[0] for one in values])
        for ax, kind in zip(row, AMOUNTS, strict=True):
            ax.stairs(counts[0], edges, fill=True, color="0.8", label=CLEAN)
            for level, colour in enumerate(("#f0a830", "#d6452c", "#5a1a78")):
                own = counts[kinds == kind][level]
                ax.stairs(own, edges, color=colour, label=f"severity {level + 1}")
            ax.set_yticks([])
        row[0].set_ylabel(LABELS[method], rotation=0, ha="right", va="center")
    for top, bottom, kind in zip(axes[0], axes[-1], AMOUNTS, strict=True):
        top.set_title(kind)
        bottom.set_xlabel("log₁₀ entropy (nats)")
    legend_below(axes[0, 0], 4)
