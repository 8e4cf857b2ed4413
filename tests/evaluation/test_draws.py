import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from pp_bounded import evaluation as ev


@pytest.fixture
def mixture(rng, make_idata):
    probs = rng.dirichlet(np.ones(3), (3, 5, 4))
    return probs, make_idata(predictions={"probs": probs}, weight=[0.5, 0.25, 0.25])


def test_every_container_gives_the_result_of_repeating_the_heavy_chain(mixture):
    probs, idata = mixture
    expected = ev.entropy(probs[[0, 0, 1, 2]]).epistemic.values
    array = idata["predictions"]["probs"]
    forms = [idata, idata["predictions"], array, array.T, array.stack(sample=["chain", "draw"])]
    forms.append(xr.DataTree.from_dict({"predictions": array.to_dataset()}))
    for form in forms:
        result = ev.entropy(form).epistemic
        assert result.dims == ("input",)
        assert_allclose(result, expected)


def test_weights_are_renormalised_after_chains_are_selected(mixture):
    probs, idata = mixture
    array = idata["predictions"]["probs"]
    assert_allclose(ev.entropy(array.isel(chain=[1, 2])).total, ev.entropy(probs[1:]).total)
    assert_allclose(ev.entropy(array.isel(chain=1)).total, ev.entropy(probs[1:2]).total)


def test_labelled_targets_are_matched_by_label_not_position():
    mu = xr.DataArray([[1.0, 2.0]], dims=["draw", "input"], coords={"input": ["a", "b"]})
    y = xr.DataArray([2.0, 1.0], coords={"input": ["b", "a"]})
    assert ev.regression_metrics(mu, y, sigma=1).rmse == 0
    with pytest.raises(ValueError, match="different 'input' labels"):
        ev.regression_metrics(mu, y.assign_coords(input=["b", "c"]), sigma=1)


def test_a_missing_group_or_variable_is_named(make_idata, rng):
    idata = make_idata(posterior={"a": rng.normal(size=(1, 50)), "b": rng.normal(size=(1, 50))})
    with pytest.raises(ValueError, match="no 'predictions' group"):
        ev.entropy(idata)
    with pytest.raises(ValueError, match=r"\['a', 'b'\] with var_name"):
        ev.hdr(idata)
    with pytest.raises(ValueError, match="no 'c'"):
        ev.hdr(idata, var_name="c")


def test_an_array_without_a_draw_dimension_is_refused():
    with pytest.raises(ValueError, match="no 'draw'"):
        ev.entropy(xr.DataArray([[0.5, 0.5]], dims=["input", "class"]))


def test_negative_weights_are_refused(rng):
    with pytest.raises(ValueError, match="non-negative"):
        ev.hdr(rng.normal(size=(2, 50)), weights=[2, -1])


def _conflict(draws, order):
    y = 3 * draws.isel(chain=0, draw=0, drop=True)
    return ev.prior_conflict(draws, y=y[order], x=(y**2)[order]).table["observed"]


def _sites(draws, order):
    groups = {"prior": draws[..., order], "posterior": 0.5 * draws}
    idata = xr.DataTree.from_dict({name: xr.Dataset({"a": one}) for name, one in groups.items()})
    return ev.prior_conflict(idata, "sites").site_table["z"]


@pytest.mark.parametrize(
    "score",
    [
        lambda draws, order: ev.risk_coverage(draws[0, 0], draws[0, 1, order]).risk,
        lambda draws, order: ev.variance(draws, sigma=abs(draws[..., order])).total,
        lambda draws, order: ev.divergence(2 * draws, draws[..., order], dense=True),
        lambda draws, order: ev.layer_summary(2 * draws, draws[..., order]).mean_shift,
        _conflict,
        _sites,
    ],
)
def test_labelled_arguments_are_matched_by_label_and_not_by_position(rng, score):
    draws = xr.DataArray(rng.normal([0, 3, 9, 5], 1, (1, 100, 4)), dims=["chain", "draw", "row"])
    draws["row"] = list("abcd")
    np.testing.assert_allclose(score(draws, [2, 0, 3, 1]), score(draws, [0, 1, 2, 3]))


def test_boolean_classes_are_matched_by_label():
    probs = xr.DataArray([[[0.8, 0.2], [0.3, 0.7]]], dims=["draw", "input", "class"])
    probs["class"] = [True, False]
    assert ev.classification_metrics(probs, [True, False]).accuracy == 1
