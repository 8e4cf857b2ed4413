"""The conflict study's page. Its text describes the method; every outcome is computed."""

from pp_bounded.experiments._page import Page

from . import figures
from .plan import METHODS, NOISE, PRIORS
from .scores import CLAIMS, PROB, Study, span, verdicts

_BY_PRIOR = {"RMSE": "rmse", "sd": "sd", "Coverage": "coverage", "p": "p_value", "R-hat": "r_hat"}


def report(study: Study) -> Page:
    preset, by_title = study.preset, study.scores.groupby("title", sort=False)
    page = Page("Prior-data conflict in a Bayesian neural network")
    page.paragraph(
        "Marquardt, Rodemann and Augustin's poster fits a net by variational inference (VI) under "
        "two priors: one centred on zero, and one on the weights of the teacher that made the "
        "data. It finds that the first fits worse while its posterior variances look the same, "
        "and proposes the union of both priors' highest density regions. This report repeats "
        "that, and asks the same of true posteriors."
    )
    page.code(f"pp-bounded conflict --preset {preset.name} --seed {study.seed}")
    page.heading("Findings")
    page.table(
        ["Fit", *CLAIMS],
        ([title, *verdicts(rows)] for title, rows in by_title),
        f"A claim holds if it does in every repeat, of which there are {preset.repeats}. The ratio "
        "of variances is that of the layer whose mean variances differ most.",
    )
    columns = {f"{n}, {prior}": f"{s}_{prior}" for n, s in _BY_PRIOR.items() for prior in PRIORS}
    columns |= {"Coverage, union": "coverage_union", "Width, union": "width_union"}
    page.table(
        ["Fit", *columns],
        ([title, *(span(rows[name]) for name in columns.values())] for title, rows in by_title),
        "RMSE is the posterior mean's distance from the teacher, and sd the posterior's of the "
        f"output. Coverage is the exact chance that a new observation falls in the {PROB:.0%} "
        "region. p is the conflict check's, and R-hat the outputs' median.",
    )
    page.heading("The data")
    page.paragraph(
        f"{preset.num_rows:,} inputs are uniform on [−10, 10], and enter as x, |x| and x², "
        "standardised. The first data are cos x/(|x| + 1), an offset, and noise of sd 0.5. A "
        f"ReLU net, the teacher, is fitted to them. Its outputs with noise of sd {NOISE} are the "
        "data of the fits. Repeats differ in their random draws and, where rows are few, in "
        "their rows. Figures show the first repeat."
    )
    page.figure(figures.stages(study.data["poster"]), "The three stages that make the data.")
    for name, case in preset.cases.items():
        page.heading(case.title)
        page.paragraph(
            f"A 3-{'-'.join(map(str, case.hidden))}-1 net, {case.num_rows:,} rows around "
            f"{case.offset:g}, and priors of sd {case.prior_sd:g}. VI takes "
            f"{case.vi_steps:,} steps."
        )
        page.figure(figures.checks(study.pair(name, "auto")), "The check of both priors.")
        for method in case.methods:
            pair, data, label = study.pair(name, method), study.data[name], METHODS[method]
            page.figure(figures.regions(pair, data), f"{label}: each region, and their union.")
            page.figure(figures.variances(pair), f"{label}: the weights' posterior variances.")
    notices = {name: fit.attrs["warnings"] for name, fit in study.fits.items()}
    if any(notices.values()):
        page.heading("Warnings")
        page.bullets((name, text) for name, text in notices.items() if text)
    return page
