"""Each tutorial runs as it is written, and what its prose says of the results is true."""

import numpy as np
import pages
import pytest

pytestmark = pytest.mark.usefixtures("quick_compilation")

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture
def follow(tmp_path, monkeypatch):
    def run(name):
        page = pages.TUTORIALS / f"{name}.md"
        outcome = pages.run_page(page)
        assert len(outcome.pictures) == len(pages.PICTURE.findall(pages.text_of(page)))
        shown = [bool(block["output"]) for block in pages.blocks_of(page)]
        assert [bool(output) for output in outcome.outputs] == shown
        return outcome.names

    monkeypatch.chdir(tmp_path)
    return run


def test_nuts_agrees_with_the_default_and_a_fixed_wall_cuts_one_directions_tails(follow):
    page = follow("nuts")
    summary = page["summary"]
    # Both samplers have an effective size above 400, so a mean's difference has an sd below 0.07.
    assert (abs(summary["mean"] - summary["NUTS mean"]) < 0.28 * summary["sd"]).all()
    assert summary["r_hat"].max() < 1.02
    walled, nuts = (page[name]["posterior"]["w"].sel(feature="s1") for name in ("walled", "nuts"))
    assert np.ptp(walled.values) < 0.85 * np.ptp(nuts.values)


def test_the_mixture_weighs_two_modes_as_quadrature_does_and_nuts_does_not(follow):
    positive = follow("modes")["positive"]
    assert positive["sample"] == pytest.approx(positive["quadrature"], abs=0.02)
    assert positive["NUTS"] < positive["quadrature"] - 0.08


def test_draws_press_on_the_wall_and_a_nets_draws_gain_more_from_a_wide_one(follow):
    page = follow("typical-set")
    for name, distance in {"free": 1, "walled": 0.5}.items():
        ratio = page["ev"].radial_profile(page[name])["mean_ratio"].item()
        assert ratio == pytest.approx(distance, abs=0.01)
    narrow, wide = page["choice"].nll[0].sel(beta=[0.1, np.inf]).values
    # The page shows a gain of 3 to 5%.
    assert min(wide, page["choice"].nll[0].sel(beta=1.0)) < 0.98 * min(narrow, page["alone"])


def test_the_flax_draws_beat_their_checkpoint_and_both_rules_keep_their_rates(follow):
    page = follow("flax")
    assert page["fits"]["draws"].nll < 0.95 * page["fits"]["checkpoint"].nll
    checkpoint, draws = (page["ev"].ood_auc(*pair) for pair in page["scores"].values())
    assert draws > checkpoint + 0.01
    # Rules from 300 inputs, tried on 693: their rates have sds of 0.015 and 0.007.
    assert page["predictor"](page["x_test"]).flagged.mean() < 0.05 + 3 * 0.015
    assert page["covered"] > 0.99 - 3 * 0.007
    assert page["predictor"](page["x_strange"]).flagged.mean() > 0.4


def test_the_pytorch_draws_have_the_lowest_nll_at_every_noise(follow):
    pytest.importorskip("pyro.infer", reason="needs the pyro extra")
    nll = follow("pytorch")["nll"]
    assert (nll.pop("draws") < np.min(list(nll.values()), axis=0)).all()


def test_the_sceptical_prior_alone_is_named_and_the_wider_ones_agree(follow):
    page = follow("conflict")
    assert page["check"].sites == ("pressure",)
    # Least squares gives 1.38 ± 0.23.
    assert page["check"].site_table["data"].sel(site="pressure") == pytest.approx(1.38, abs=0.03)
    verdicts = page["comparison"].loc["pressure", "verdict"].tolist()
    assert verdicts == ["misplaced: pressure", "compatible", "compatible", "priors differ"]
    assert page["every"].lower < 0.05 < 0.95 < page["rest"].lower


def test_a_table_resumes_and_runs_on_a_cluster_and_the_wrong_unit_is_flagged(
    follow, tmp_path, optimised
):
    assert follow("table")["new"]["unlike_training"].iloc[-1]
    files = ["new-predictions.csv", "cluster.csv"]
    assert len({(tmp_path / name).read_bytes() for name in files}) == 1


def test_the_served_file_routes_requests_and_flags_as_the_predictor_does(follow):
    for needed in ("pyro.infer", "peft", "onnxruntime", "onnxscript"):
        pytest.importorskip(needed, reason="needs the pyro, onnx and test-torch extras")
    try:
        pytest.importorskip("transformers").AutoModel.from_pretrained(ENCODER)
    except OSError:
        pytest.skip(f"{ENCODER} cannot be downloaded")
    page = follow("text")
    expected = page["predictor"](**page["batch"])
    assert page["flagged"].tolist() == expected.flagged.tolist()
    assert page["sets"].tolist() == expected.label_sets.tolist()
    assert page["flagged"][3]
    assert expected.novelty[3] > expected.novelty[:2].max() + 1
    assert page["sets"][[0, 1], [0, 3]].all()
