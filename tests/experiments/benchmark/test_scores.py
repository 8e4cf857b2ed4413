import numpy as np
import pandas as pd
import pytest
from scipy import stats

from pp_bounded.experiments._benchmark.distortions import AMOUNTS
from pp_bounded.experiments._benchmark.scores import aucs, gains, over_seeds, weighted_rank


def table(aucs_by_level):
    rows = [
        ["cnn", method, 0, "auc", score, kind, level, value]
        for (method, score), values in aucs_by_level.items()
        for kind in AMOUNTS
        for level, value in enumerate(values, 1)
    ]
    names = ["backbone", "method", "seed", "metric", "score", "kind", "level", "value"]
    return pd.DataFrame(rows, columns=names)


def test_the_mildest_severity_counts_most_in_the_rank_and_ties_share_it():
    rows = table({("map", "entropy"): [0.6, 0.7, 0.8], ("swag", "entropy"): [0.5, 0.7, 0.9]})
    ranks = weighted_rank(rows)
    assert ranks["map", 0] == pytest.approx((3 * 1 + 2 * 1.5 + 1 * 2) / 6)
    assert ranks["swag", 0] == pytest.approx((3 * 2 + 2 * 1.5 + 1 * 1) / 6)


def test_a_seed_that_lacks_a_method_gives_no_ranks():
    both = table({("map", "entropy"): [0.5] * 3, ("swag", "entropy"): [0.6] * 3})
    alone = both[both["method"] == "map"].assign(seed=1)
    assert weighted_rank(pd.concat([both, alone]))["map"].to_dict() == {0: 2}


def test_each_method_is_judged_by_its_first_score():
    pairs = [
        ("swag", "entropy"),
        ("swag", "mutual_information"),
        ("map", "entropy"),
        ("ink", "ink"),
    ]
    rows = aucs(table({pair: [0.5] for pair in pairs}))
    assert set(zip(rows["method"], rows["score"], strict=True)) == {pairs[0], *pairs[2:]}


def test_paired_intervals_are_those_of_the_paired_t_test():
    values = np.random.default_rng(0).normal(size=(2, 5))
    index = pd.MultiIndex.from_product([["ensemble", "swag"], range(5)], names=["method", "seed"])
    figures = pd.DataFrame({"auc": values.ravel()}, index).sample(frac=1, random_state=0)
    mean, half = (part.loc["swag", "auc"] for part in over_seeds(gains(figures)))
    interval = stats.ttest_rel(values[1], values[0]).confidence_interval()
    assert [mean - half, mean + half] == pytest.approx(list(interval))
