import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

from pp_bounded.evaluation import divergence_conflict
from pp_bounded.models import refit_conflict
from pp_bounded.models._prior_sets import refits

pytestmark = pytest.mark.usefixtures("quick_compilation")

KEY = jax.random.key(0)
N = 10


def normal_mean(y, batch_size=None):
    mean = numpyro.sample("mean", dist.Normal())
    with numpyro.plate("row", N, subsample_size=batch_size) as rows:
        numpyro.sample("y", dist.Normal(mean), obs=y[rows])


def check(y, model=normal_mean, **options):
    return refit_conflict(model, y, **({"key": KEY, "progress_bar": False} | options))


def test_divergences_and_the_p_value_match_the_conjugate_model_in_mini_batches():
    result = check(
        np.full(N, 1.5),
        num_refits=199,
        options={"num_steps": 1000, "learning_rate": 0.03},
        model_kwargs={"batch_size": 5},
    )
    # The posterior is N(Σy / 11, 1/11), and under the prior Σy / 11 is N(0, 10/11).
    floor = 0.5 * (1 / 11 - 1 + np.log(11))
    observed = result.table["observed"].item()
    assert observed == pytest.approx(floor + 0.5 * (15 / 11) ** 2, abs=0.15)
    exact = 2 * stats.norm.sf(1.5 / np.sqrt(1.1))
    assert result.p_value == pytest.approx(exact, abs=4 * result.mcse)
    assert result.table["reference"].mean() == pytest.approx(
        floor + 5 / 11, abs=4 * np.sqrt(2) * 5 / 11 / np.sqrt(199)
    )


@pytest.mark.filterwarnings("ignore:Some of the fits")
def test_the_real_data_are_fitted_as_the_simulated_are_however_roughly():
    rough = {"num_refits": 19, "options": {"num_steps": 20, "initial_sd": 0.3}}
    table = check(np.zeros(N), **rough).table
    # Unfinished fits are too narrow, which adds about 0.7 to the least divergence of 0.74.
    assert 1.2 < table["observed"].item() == pytest.approx(table["reference"].min().item(), abs=0.1)


@pytest.mark.filterwarnings("ignore:Some of the fits")
def test_p_values_are_uniform_without_conflict(monkeypatch):
    """One call, and so one compiled program, makes the fits of 120 checks with 4 refits each."""
    rng, simulate = np.random.default_rng(0), refits._data_sets

    def with_real_data_at_every_fifth(*arguments):
        sets = simulate(*arguments)
        sets[::5] = [{"y": jnp.asarray(rng.normal(rng.normal(), size=N))} for _ in range(120)]
        return sets

    monkeypatch.setattr(refits, "_data_sets", with_real_data_at_every_fifth)
    table = check(np.zeros(N), num_refits=599, options={"num_steps": 20}).table
    checks = np.append(table["observed"], table["reference"]).reshape(120, 5)
    p_values = [divergence_conflict(real, rest, false_alarm=0.2).p_value for real, *rest in checks]
    counts = np.bincount(np.rint(5 * np.array(p_values)).astype(int), minlength=6)[1:]
    assert stats.chisquare(counts).pvalue > 0.001


def with_factor(y):
    numpyro.factor("fit", -((y - numpyro.sample("mean", dist.Normal())) ** 2).sum())


def improper(y):
    mean = numpyro.sample("mean", dist.ImproperUniform(dist.constraints.real, (), ()))
    numpyro.sample("y", dist.Normal(mean), obs=y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_refits": 5}, "at least 19"),
        ({"false_alarm": 5}, "between 0 and 1"),
        ({"model": with_factor}, "numpyro.sample"),
        ({"model": improper}, "improper"),
    ],
)
def test_bad_input_is_refused_with_its_remedy(options, message):
    with pytest.raises(ValueError, match=message):
        check(np.zeros(N), **options)
