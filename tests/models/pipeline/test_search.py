"""The search for β and the temperature, on made-up scores."""

import math

import pytest

from pp_bounded.models._pipeline.search import Cycle, Search, Verdict

FREE = Search(1.0, 0.25, fixed_beta=False, fixed_temperature=False, misfit=1.0)


def run(search, judge, count=16):
    done = []
    for _ in range(count):
        setting = search.next(done)
        done.append(Cycle(*setting, *judge(*setting[:2])))
    return done


def test_a_neighbour_that_wins_by_less_than_the_noise_is_not_taken():
    done = run(FREE, lambda beta, _: Verdict(True, 1.0, 0.4 + 0.01 * beta, 0.01 * beta))
    assert [cycle.beta for cycle in done].count(1.0) == 15
    assert FREE.choice(done) == (1.0, 0.25)


@pytest.mark.parametrize(("start", "best"), [(1.0, 0.125), (0.1, 0.4)])
def test_clear_gains_lead_to_the_best_pair(start, best):
    def judge(beta, temperature):
        return Verdict(True, 1.0, abs(math.log(beta / best)) + abs(temperature - 2), 0.01)

    search = FREE._replace(beta=start)
    assert search.choice(run(search, judge)) == pytest.approx((best, 2.0))


def test_without_scores_rejections_halve_beta_and_the_misfit_steers_the_temperature():
    done = run(FREE, lambda beta, temperature: Verdict(beta < 0.3, (temperature / 2) ** 0.5))
    assert FREE.choice(done) == pytest.approx((0.25, 2.0))


def test_the_users_settings_stay():
    search = Search(0.7, 0.0, fixed_beta=True, fixed_temperature=True, misfit=1.0)
    for verdict in (Verdict(False, 9.0), Verdict(False, 9.0, 1.0, 0.1)):
        assert {cycle[:2] for cycle in run(search, lambda *_, v=verdict: v)} == {(0.7, 0.0)}
