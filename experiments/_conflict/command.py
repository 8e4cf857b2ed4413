"""Repeat and extend the poster on prior-data conflict in Bayesian neural networks."""

import argparse
from dataclasses import asdict
from itertools import product

import numpy as np
import pandas as pd

from pp_bounded.experiments._page import Page
from pp_bounded.experiments._study import study_of

from . import report
from .fits import METHODS, PRESETS, PRIORS, Run, fit, teacher_data


def run(args: argparse.Namespace) -> None:
    preset = PRESETS[args.preset]
    cases = preset.cases
    pairs = [
        (name, method, repeat)
        for name, case in cases.items()
        for method, repeat in product(case.methods, range(preset.repeats))
    ]
    with study_of(args, (preset, args.seed), preset=asdict(preset), seed=args.seed) as study:
        data = study.results(teacher_data, cases, "teachers")
        runs = [Run(*pair, prior) for pair in pairs for prior in PRIORS]
        fits = study.results(fit, {one.name: (one, data[one.case]) for one in runs}, "fits")

    def pair(case: str, method: str, repeat: int = 0) -> report.Pair:
        return {prior: fits[Run(case, method, repeat, prior).name] for prior in PRIORS}

    scores = pd.DataFrame(
        {"case": name, "method": method, "title": f"{cases[name].title}: {METHODS[method]}"}
        | report.scores_of(pair(name, method, repeat), np.asarray(data[name]["grid/teacher"]))
        for name, method, repeat in pairs
    )
    study.write_table("scores", scores)

    page = Page("Prior-data conflict in a Bayesian neural network")
    page.paragraph(
        "Marquardt, Rodemann and Augustin's poster fits a net by variational inference (VI) under "
        "two priors: one centred on zero, and one on the weights of the teacher that made the "
        "data. It finds that the first fits worse while its posterior variances look the same, "
        "and proposes the union of both priors' highest density regions. This report repeats "
        "that, and asks the same of true posteriors."
    )
    page.code(f"pp-bounded conflict --preset {args.preset} --seed {args.seed}")
    report.add_findings(page, scores)
    report.add_data(page, data["poster"])
    for name, case in cases.items():
        page.heading(case.title)
        page.paragraph(
            f"A 3-{'-'.join(map(str, case.hidden))}-1 net, {case.num_rows:,} rows around "
            f"{case.offset:g}, and priors of sd {case.prior_sd:g}. VI takes "
            f"{case.vi_steps:,} steps."
        )
        report.add_checks(page, pair(name, "auto"))
        for method in case.methods:
            report.add_fits(page, METHODS[method], pair(name, method), data[name])
    if notices := [f"{n}: {text}" for n, one in fits.items() if (text := one.attrs["warnings"])]:
        page.heading("Warnings")
        page.bullets(notices)
    study.write_report(page.html())
