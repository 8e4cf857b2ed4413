import numpy as np
import pytest
import xarray as xr

from pp_bounded import evaluation as ev

pytestmark = pytest.mark.usefixtures("close_figures")


def painted(patch, x, y):
    return bool(patch.get_path().contains_point((x, y)))


def test_the_unions_gap_is_left_unpainted_whatever_the_order_of_x(rng):
    x = rng.permutation(np.linspace(0, 10, 21))
    left, right = ev.plot_ihdr(ev.ihdr({"a": 0 * x[None, None], "b": x[None, None]}, sigma=1), x)
    (union,) = right.patches
    assert [painted(union, 8.1, y) for y in (0, 4, 8)] == [True, False, True]
    assert painted(union, 2.1, 3)
    assert [painted(member, 8.1, 8) for member in left.patches] == [False, True]


def test_bands_are_nested():
    outer, inner = ev.plot_bands(np.zeros((1, 1, 3)), sigma=1).patches
    assert [painted(outer, 0.5, y) for y in (0, 1.9, 2)] == [True, True, False]
    assert [painted(inner, 0.5, y) for y in (0, 0.67, 0.68)] == [True, True, False]
    with pytest.raises(ValueError, match="one per input"):
        ev.plot_bands(np.zeros((1, 1, 3)), [0, 1], sigma=1)


def test_each_prior_has_a_box_at_each_layers_variance():
    sites = {"in.kernel": np.zeros(4), "out.kernel": np.zeros(4)}
    ax = ev.plot_layer_variance({"a": ev.Gaussian(sites, 0.5), "b": ev.Gaussian(sites, 2.0)})
    assert [box.get_path().vertices[0, 1] for box in ax.patches] == [0.25, 0.25, 4, 4]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["in", "out"]


def test_the_observed_value_is_marked_on_the_whole_reference(rng):
    check = ev.prior_conflict(rng.normal(size=(1, 99, 5)), y=np.arange(5.0))
    ax = ev.plot_conflict(check, "mean")
    assert ax.lines[0].get_xdata()[0] == 2
    assert sum(bar.get_height() for bar in ax.patches) == pytest.approx(1)
    with pytest.raises(ValueError, match="choose one of"):
        ev.plot_conflict(check, "median")


def test_a_reference_far_from_the_observed_value_stays_visible(rng):
    check = ev.prior_conflict(0.01 * rng.normal(size=(1, 99, 5)), "mean", y=np.full(5, 100.0))
    ax = ev.plot_conflict(check)
    tallest = max(ax.patches, key=lambda bar: bar.get_height())
    assert tallest.get_width() > np.ptp(ax.get_xlim()) / 100


def test_a_gap_at_one_input_alone_leaves_no_streak():
    apart = np.where((np.arange(90) == 20) | (np.arange(90) >= 60), 3.0, 0.0)
    (band,) = ev.plot_bands(np.array([[-apart, apart]]), prob=0.9, sigma=1).patches
    assert [painted(band, x, 0) for x in (19, 20, 59, 60, 80)] == [True, True, True, False, False]


def test_scalar_sites_show_the_colours_of_the_legend():
    ax = ev.plot_layer_variance({"a": ev.Gaussian({"s": 0}, 0.5), "b": ev.Gaussian({"s": 0}, 2)})
    legend = ax.get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["a", "b"]
    assert [dots.get_offsets()[0, 1] for dots in ax.collections] == [0.25, 4]
    for handle, dots in zip(legend.legend_handles, ax.collections, strict=True):
        assert (handle.get_facecolor() == dots.get_facecolor()).all()


def test_the_forest_plot_has_a_panel_for_each_quantity_and_keeps_the_unions_gap(rng):
    members = {"low": rng.normal(0, 1, (2, 2000, 2)), "high": rng.normal([9, 0], 1, (2, 2000, 2))}
    first, second = ev.plot_priors(members)
    assert [label.get_text() for label in first.get_yticklabels()] == ["low", "high", "union"]
    ends = np.array(first.collections[-1].get_segments())[..., 0]
    assert ends.ravel() == pytest.approx([-1.96, 1.96, 7.04, 10.96], abs=0.15)
    assert len(second.collections[-1].get_segments()) == 1


def test_few_narrow_gaussians_give_one_band_and_not_a_comb(rng):
    means = rng.normal(size=(1, 50, 1)) * np.ones(3)
    assert ev.hdr(means, sigma=0.01).count.min() > 10
    (band,) = ev.plot_bands(means, prob=0.95, sigma=0.01).patches
    assert all(painted(band, 1, y) for y in np.linspace(-1, 1, 50))


def test_a_sites_plot_shows_what_the_data_say_with_its_doubt(rng, make_idata):
    # A standard normal prior, and data that say 6 ± 0.5.
    prior, posterior = rng.normal(size=(1, 4000)), rng.normal(4.8, 0.2**0.5, (4, 1000))
    idata = make_idata(prior={"slope": prior}, posterior={"slope": posterior})
    ax = ev.plot_conflict(ev.prior_conflict(idata, "sites"))
    band = ax.patches[-1]
    assert ax.get_xlabel() == "slope"
    assert (band.get_x(), band.get_width()) == pytest.approx((5, 2), abs=0.2)


@pytest.mark.parametrize(
    ("labels", "ends"), [(np.array([10, 11, 13], "datetime64[D]"), (10, 13)), (list("cab"), (0, 2))]
)
def test_bands_lie_along_dates_or_names(rng, labels, ends):
    draws = xr.DataArray(rng.normal(size=(100, 3)), {"day": labels}, ["draw", "day"])
    assert tuple(ev.plot_bands(draws).dataLim.intervalx) == ends
