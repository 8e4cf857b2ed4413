"""The verdicts that follow from the conflict study's scores, by fixed rules."""

from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd

from .plan import INITIAL_SD, NARROW, PRIORS, Case, Preset
from .scores import PROB

WORSE = 1.5
"""The ratio of RMSEs from which a fit counts as worse."""
SIMILAR = 2.0
"""The ratio up to which two layers' variances count as similar."""
LOST = 0.9
"""The coverage under which a 95% region counts as having lost it."""
FLAGGED = 0.01
MIXED = 1.1
"""The R-hat up to which chains count as having mixed."""


class Finding(NamedTuple):
    """A claim, what became of it, and the numbers behind that."""

    claim: str
    verdict: str
    evidence: str


def span(values: Iterable[float], style: str = ".3f") -> str:
    """The range of some repeats."""
    numbers = list(values)
    low, high = format(min(numbers), style), format(max(numbers), style)
    return low if low == high else f"{low}–{high}"


def outcome(holds: Iterable[bool]) -> str:
    """What a claim comes to over its repeats."""
    votes = list(holds)
    if not votes:
        return "Not tested"
    return "Holds" if all(votes) else "Holds in some repeats" if any(votes) else "Does not hold"


def findings(scores: pd.DataFrame) -> list[Finding]:
    """The poster's four claims, and what the further cases add."""
    ratio = scores.rmse_zero / scores.rmse_teacher
    poster = scores[scores.case == "poster"]
    checked = poster.iloc[0]
    return [
        Finding(
            "N(0, I) is in the wrong place for the poster's data.",
            outcome([checked.verdict_zero == "misplaced"]) + ".",
            " ".join(
                f"The check calls the {prior} prior {checked[f'verdict_{prior}']} (p = "
                f"{checked[f'p_value_{prior}']:.3f}; least usual: {checked[f'statistic_{prior}']})."
                for prior in PRIORS
            ),
        ),
        _by_case(
            f"The prior centred on zero fits worse (RMSE at least {WORSE} times the other's).",
            scores,
            ratio >= WORSE,
            ratio,
        ),
        *(
            _by_case(
                f"Posterior variances are similar (each layer's {average} within a factor of "
                f"{SIMILAR:g}).",
                scores,
                scores[f"{average}_variance_ratio"] <= SIMILAR,
                scores[f"{average}_variance_ratio"],
            )
            for average in ("median", "mean")
        ),
        _unmoved(scores),
        _by_case(
            "The union is wider where the fits differ (by a tenth or more, between the halves of "
            "the inputs where they differ most and least).",
            scores,
            scores.widening >= 1.1,
            scores.widening,
        ),
        _against_poster("Starting at the teacher", scores, "start"),
        _unequal_starts(scores),
        _against_poster("A long run", scores, "long"),
        _against_poster("Dividing the KL by N", scores, "rows"),
        _rescue(scores),
        _sampler(scores),
    ]


def _by_case(claim: str, scores: pd.DataFrame, holds: pd.Series, ratio: pd.Series) -> Finding:
    listed: dict[str, list[str]] = {}
    for title, rows in scores.groupby("title", sort=False):
        text = f"{title} ({span(ratio[rows.index], '.2f')})"
        listed.setdefault(outcome(holds[rows.index]), []).append(text)
    evidence = " ".join(f"{verdict}: {'; '.join(titles)}." for verdict, titles in listed.items())
    verdict = outcome(holds[scores.case == "poster"])
    return Finding(claim, f"{verdict} in the poster's setting.", f"Ratios by case. {evidence}")


def _against_poster(change: str, scores: pd.DataFrame, case: str) -> Finding:
    """Repeats are paired: they share their start, unless the case changes it, and their keys."""
    columns = [f"rmse_{prior}" for prior in PRIORS]
    after = scores.loc[scores.case == case, columns].to_numpy()
    before = scores.loc[scores.case == "poster", columns].to_numpy()[: len(after)]
    return Finding(
        f"{change} improves both fits (RMSE lower by a factor of {WORSE} or more).",
        outcome((before >= WORSE * after).all(axis=1)) + ".",
        f"The RMSE goes from {span(before.ravel())} to {span(after.ravel())}.",
    )


def _unequal_starts(scores: pd.DataFrame) -> Finding:
    at_random = scores.rmse_zero[scores.case == "poster"].to_numpy()
    ratios = at_random / scores.rmse_teacher[scores.case == "start"].to_numpy()
    return Finding(
        "The zero prior seems to fit worse if only the teacher prior's fit starts at the teacher.",
        outcome(ratios >= WORSE) + ".",
        f"The ratio of RMSEs is then {span(ratios, '.2f')}.",
    )


def _unmoved(scores: pd.DataFrame) -> Finding:
    shares = scores.dropna(subset="unmoved_zero").set_index(["case", "title"])
    shares = shares[[f"unmoved_{prior}" for prior in PRIORS]]
    listed = (
        f"{title} ({span(rows.to_numpy().ravel(), '.0%')})"
        for title, rows in shares.groupby("title", sort=False)
    )
    return Finding(
        f"VI's variances owe little to their start (most sds end over a factor of 2 from "
        f"{INITIAL_SD}).",
        f"{outcome((shares.loc['poster'] < 0.5).all(axis=1))} in the poster's setting.",
        f"The share of sds still that near it: {'; '.join(listed)}.",
    )


def _rescue(scores: pd.DataFrame) -> Finding:
    """Cases are chosen by their prior and coverage, so that the check can be seen to miss one."""
    claim = (
        f"Where the narrow zero prior covers under {LOST:.0%}, the check gives p < {FLAGGED} and "
        f"the union covers at least {PROB:.0%}."
    )
    lost = scores[(scores.coverage_zero < LOST) & (scores.prior_sd == NARROW)]
    verdict = outcome((lost.p_value_zero < FLAGGED) & (lost.coverage_union >= PROB)) + "."
    evidence = " ".join(
        f"{title}: coverage {span(rows.coverage_zero)}, p = {span(rows.p_value_zero)}, union "
        f"{span(rows.coverage_union)}."
        for title, rows in lost.groupby("title", sort=False)
    )
    return Finding(claim, verdict, evidence or "It covered at least that much in every case.")


def _sampler(scores: pd.DataFrame) -> Finding:
    agree, evidence = [], []
    for chain in scores.dropna(subset="r_hat_zero").itertuples():
        vi = scores[scores.case == chain.case.removesuffix("-mala")].iloc[0]
        ratios = chain.rmse_zero / chain.rmse_teacher, vi.rmse_zero / vi.rmse_teacher
        agree.append((ratios[0] >= WORSE) == (ratios[1] >= WORSE))
        r_hat = max(chain.r_hat_zero, chain.r_hat_teacher)
        mixing = "" if r_hat <= MIXED else ", so some chains have not mixed and are no reference"
        evidence.append(
            f"{vi.title}: the ratio of RMSEs is {ratios[0]:.2f} against VI's {ratios[1]:.2f}; the "
            f"largest R-hat of a prediction is {r_hat:.2f}{mixing}."
        )
    verdict = outcome(agree).replace("repeats", "cases")
    claim = "BoundedMALA agrees with VI on whether the zero prior fits worse."
    return Finding(claim, f"{verdict}.", " ".join(evidence))


def describe(case: Case, preset: Preset) -> str:
    """How a case is fitted."""
    if case.after:
        return (
            f"{preset.num_chains} chains from the VI fit, {preset.num_warmup:,} + "
            f"{preset.num_samples:,} transitions of {preset.langevin_steps} steps"
        )
    start = "the teacher" if case.at_teacher else "a random start"
    batches = max(1, case.num_rows // preset.batch_size)
    divisor = batches if case.kl_scale == "batches" else case.num_rows
    return f"VI, {case.num_steps:,} steps from {start}, KL/{divisor:,}"
