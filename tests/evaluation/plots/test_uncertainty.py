import numpy as np
import pytest

from pp_bounded import evaluation as ev

pytestmark = pytest.mark.usefixtures("close_figures")


def test_entropy_histograms_lose_no_input_even_at_zero():
    ax = ev.plot_entropy([0.0, 1e-3], {"near": [0.1], "far": [1.0]}, num_bins=12)
    inside = [bar.get_height() * bar.get_width() for bar in ax.containers[0]]
    assert (inside[0], inside[9]) == (0.5, 0.5)
    assert ax.get_legend_handles_labels()[1] == ["inside", "near", "far"]


def test_the_roc_curve_encloses_the_auc_on_the_axes_given():
    ax = ev.plot_roc([0, 1], [2, 3])
    assert ev.plot_roc([0.1, 0.4], [0.3, 0.9], label="net", ax=ax) is ax
    (line,) = [line for line in ax.lines if line.get_label() == "net: AUC 0.750"]
    assert np.trapezoid(line.get_ydata(), line.get_xdata()) == 0.75


def test_reliability_plots_accuracy_against_confidence():
    ax = ev.plot_reliability([[[[0.9, 0.1], [0.9, 0.1]]]], [0, 1])
    assert ax.lines[0].get_xydata().tolist() == [[0.9, 0.5]]
    assert ax.lines[0].get_label() == "ECE 0.400"


def test_the_radial_profile_marks_annulus_and_wall(make_idata):
    idata = make_idata(
        sample_stats={"distance": [[0.5, 0.99]]}, region={"radius": [2.0], "annulus": [4.0]}
    )
    marks = {line.get_label(): line.get_xdata()[0] for line in ev.plot_radial_profile(idata).lines}
    assert marks == {"Gaussian annulus": 1, "wall": 0.5}
