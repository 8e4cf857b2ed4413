import numpy as np
import pytest

from pp_bounded import evaluation as ev


@pytest.mark.parametrize("rho", [0.0, 0.8])
def test_r_hat_and_ess_match_arviz(autoregressive, rho):
    import arviz

    draws = np.exp(autoregressive(rho, (4, 501, 3)))
    result = ev.convergence(draws).sel(mode=0)
    for column in range(3):
        assert result.r_hat[column] == pytest.approx(float(arviz.rhat(draws[..., column])), 1e-3)
        # ArviZ adds half of the first negative pair of autocorrelations; we stop before it.
        assert result.ess[column] == pytest.approx(float(arviz.ess(draws[..., column])), rel=0.05)


def test_modes_that_differ_are_not_a_failure_but_replicates_that_differ_are(rng, make_idata):
    mu = rng.normal(size=(4, 400, 2)) + np.array([0, 0, 10, 13])[:, None, None]
    predictions = {"mu": mu, "sigma": np.ones((4, 400))}
    idata = make_idata(predictions=predictions, weight=[0.25] * 4, mode=[0, 0, 1, 1])
    r_hat = ev.convergence(idata).r_hat
    assert r_hat.dims == ("mode", "input")
    assert r_hat.sel(mode=0).max() < 1.02
    assert r_hat.sel(mode=1).min() > 1.5


def test_a_stuck_chain_does_not_look_converged():
    result = ev.convergence(np.full((2, 50), 0.1))
    assert (result.r_hat.item(), result.ess.item()) == (np.inf, 1)


def test_three_draws_are_too_few():
    with pytest.raises(ValueError, match="Too few draws"):
        ev.convergence(np.eye(3))
