"""The conflict study's page. Its text describes the method; every outcome is computed."""

import numpy as np

from pp_bounded.experiments._page import Page

from . import figures
from .findings import describe, findings, span
from .plan import NARROW, NOISE, PRIORS, cases
from .scores import PROB, Study, check_of


def report(study: Study) -> Page:
    page = Page("Prior-data conflict in a Bayesian neural network")
    page.paragraph(
        "Marquardt, Rodemann and Augustin's poster fits a net under two priors: one centred on "
        "zero, and one on the weights of the teacher that made the data. It finds that the first "
        "fits worse while its posterior variances look the same, and proposes the union of both "
        "priors' highest density regions. This report repeats that, and varies what the poster "
        "held fixed."
    )
    page.code(f"pp-bounded conflict --preset {study.preset.name} --seed {study.seed}")
    page.heading("Findings")
    if study.preset.repeats == 1:
        page.paragraph("Each case ran once, and briefly. Use the full preset for firm verdicts.")
    page.table(
        ["Claim", "Verdict", "Evidence"],
        findings(study.scores),
        "A claim holds if it does in every repeat.",
    )
    _add_scores(page, study)
    _add_poster(page, study)
    _add_narrow(page, study)
    _add_sampler(page, study)
    _add_method(page, study)
    return page


def _add_scores(page: Page, study: Study) -> None:
    page.heading("All cases")
    page.figure(figures.overview(study), "One mark for each repeat.")
    columns = {
        "RMSE, zero": "rmse_zero",
        "RMSE, teacher": "rmse_teacher",
        "Coverage, zero": "coverage_zero",
        "Coverage, teacher": "coverage_teacher",
        "Coverage, union": "coverage_union",
        "Width, teacher": "width_teacher",
        "Width, union": "width_union",
    }
    page.table(
        ["Case", *columns],
        (
            [title, *(span(rows[column]) for column in columns.values())]
            for title, rows in study.scores.groupby("title", sort=False)
        ),
        "Ranges over repeats. RMSE is the posterior mean's distance from the teacher. Coverage is "
        f"the exact chance that a new observation falls in the {PROB:.0%} region.",
    )
    rows = []
    for score in study.scores.itertuples():
        pair, cells = study.pair(score.case, score.repeat), []
        if "check" not in pair["zero"]:
            continue
        for fit in pair.values():
            check = check_of(fit)
            mean = float(check.table["p_value"].sel(statistic="mean"))
            cells += [
                f"{check.verdict}, p = {check.p_value:.3f} ({check.statistic})",
                f"{mean:.3f}",
            ]
        rows.append([score.title, score.repeat + 1, *cells])
    page.table(
        ["Case", "Repeat", "Zero prior", "p of the mean", "Teacher prior", "p of the mean"],
        rows,
        "The prior-predictive check on the mean, the spread and the slope on each input, adjusted "
        f"for their number, from {study.preset.num_prior_draws} simulated data sets.",
    )


def _add_poster(page: Page, study: Study) -> None:
    page.heading("The poster's figures")
    page.figure(figures.regions(study, "poster"), "Figure 1. Each prior's region, and their union.")
    page.figure(figures.stages(study), "Figure 2. The three stages that make the data.")
    page.figure(figures.predictions(study, "poster"), "Figure 3. Draws of the net's output.")
    page.figure(figures.variances(study, "poster"), "Figure 4. The weights' posterior variances.")
    page.figure(figures.checks(study, "poster"), "The check of the poster's priors.")
    page.figure(figures.losses(study), "The loss of the poster's case and of the long run.")


def _add_narrow(page: Page, study: Study) -> None:
    page.heading("Narrow priors and few data")
    page.paragraph(f"The same figures with prior sd {NARROW} and {study.preset.few_rows} rows.")
    page.figure(figures.regions(study, "narrow"), "Each prior's region, and their union.")
    page.figure(figures.predictions(study, "narrow"), "Draws of the net's output.")
    page.figure(figures.variances(study, "narrow"), "The weights' posterior variances.")
    page.figure(figures.checks(study, "narrow"), "The check of the narrow priors.")


def _add_sampler(page: Page, study: Study) -> None:
    page.heading("BoundedMALA beside VI")
    rows = []
    for case in cases(study.preset).values():
        if not case.after:
            continue
        page.figure(figures.predictions(study, case.name), f"{case.title}: draws.")
        for prior in PRIORS:
            chain, vi = study.pair(case.name)[prior], study.pair(case.after)[prior]
            sampler = chain["sampler"]
            sds = (fit["predictions"]["mu"].std(["chain", "draw"]).mean() for fit in (vi, chain))
            rows.append(
                [
                    case.title,
                    prior,
                    *(f"{float(sd):.3f}" for sd in sds),
                    f"{float(sampler['acceptance'].mean()):.2f}",
                    f"{float(sampler['contact'].mean()):.0%}",
                    f"{np.median(sampler['r_hat']):.2f} / {float(sampler['r_hat'].max()):.2f}",
                ]
            )
    page.table(
        ["Case", "Prior", "sd, VI", "sd, sampler", "Accepted", "Met the wall", "R-hat"],
        rows,
        "The posterior sd of the net's output, averaged over inputs; the shares of proposals; and "
        "the median and largest R-hat of the output.",
    )


def _add_method(page: Page, study: Study) -> None:
    preset, grid = study.preset, study.data["grid"]
    error = float(np.sqrt(((grid["teacher"] - grid["curve"]) ** 2).mean()))
    page.heading("Method")
    page.paragraph(
        f"{preset.num_rows:,} inputs are uniform on [−10, 10], and enter as x, |x| and x², "
        "standardised. The first data are cos x/(|x| + 1) + 100 with noise of variance 0.25. A "
        f"3-{'-'.join(map(str, preset.hidden))}-1 ReLU net, the teacher, is fitted to them (RMSE "
        f"to that curve: {error:.3f}). Its outputs with noise of sd {NOISE} are the data of all "
        f"fits. Batches have up to {preset.batch_size:,} rows. Repeats differ in their start, "
        "their random draws and, with small n, their rows. Figures show the first repeat."
    )
    page.table(
        ["Case", "n", "Prior sd", "Fit", "Repeats"],
        (
            [case.title, f"{case.num_rows:,}", case.prior_sd, describe(case, preset), case.repeats]
            for case in cases(preset).values()
        ),
        "Both priors of a repeat get the same settings, rows and start.",
    )
    notices = {name: fit.attrs["warnings"] for name, fit in study.fits.items()}
    if any(notices.values()):
        page.heading("Warnings")
        page.bullets((name, text) for name, text in notices.items() if text)
