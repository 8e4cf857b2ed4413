import sys

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import ndimage
from scipy.special import expit, softmax

from pp_bounded import models
from pp_bounded.experiments import _page
from pp_bounded.experiments._cli import main
from pp_bounded.experiments._data import LabeledImages
from pp_bounded.experiments._page import Page
from pp_bounded.experiments._typicality import command, deep_decoder, report, sweep
from pp_bounded.experiments._typicality.command import PRESETS
from pp_bounded.experiments._typicality.deep_decoder import PICTURE_BETA, Picture
from pp_bounded.experiments._typicality.sweep import Chains, Sweep

TINY = (
    Chains(num_test=100, epochs=100, betas=(0.1, 3.0), length=20, num_draws=10),
    Picture(side=8, channels=4, steps=300, length=40),
)


def linear_net(key):
    return models.MLP([20, 3], key=key)


def rows(split, data_dir=None):
    x = np.random.default_rng(len(split)).normal(size=(300, 20)).astype("float32")
    return LabeledImages(x, x[:, :3].argmax(axis=1).astype("int32"))


@pytest.fixture(scope="module")
def study(tmp_path_factory, quick_compilation):
    """The whole command on small nets. Then one fit is deleted, and the command is run again."""
    folder, made, at = tmp_path_factory.mktemp("typicality"), [], Sweep.at
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(PRESETS, "quick", TINY)
        patch.setattr(command, "load_mnist", rows)
        patch.setattr(sweep, "CNN", linear_net)
        patch.setattr(deep_decoder, "_DOUBLINGS", 1)
        patch.setattr(_page, "_image", lambda _, caption: caption)
        patch.setattr(Sweep, "at", lambda self, job: made.append((self, job[1])) or at(self, job))
        assert main(["typicality", "--out", str(folder)]) == 0
        first = (folder / "scores.csv").read_text()
        (folder / "beta-0.1.nc").unlink()
        # The first run's compiled chain saves the time of another.
        patch.setattr(Sweep, "__init__", lambda self, *_: vars(self).update(vars(made[0][0])))
        patch.delattr(deep_decoder.Denoiser, "sample")
        assert main(["typicality", "--out", str(folder)]) == 0
    return folder, first, [beta for _, beta in made]


def test_a_rerun_makes_only_the_missing_fit_and_gives_the_same_scores(study):
    folder, first, made = study
    assert made == [0.1, 3.0, 0.1]
    assert (folder / "scores.csv").read_text() == first
    assert "pp-bounded typicality --preset quick --seed 0" in (folder / "report.html").read_text()


def test_the_maps_scores_are_those_of_its_saved_weights(study):
    weights = xr.load_dataset(study[0] / "mode.nc", group="weights")
    x, y = (part[:100] for part in rows("test"))
    probs = softmax(x @ weights["output.kernel"].values + weights["output.bias"].values, axis=1)
    found = pd.read_csv(study[0] / "scores.csv").iloc[0]
    assert found["nll"] == pytest.approx(-np.log(probs[np.arange(100), y]).mean(), rel=1e-4)
    assert found["accuracy"] == pytest.approx(np.mean(probs.argmax(axis=1) == y))


def test_laplace_draws_lie_at_beta_and_a_chain_at_its_wall_or_else_the_annulus(study):
    scores = pd.read_csv(study[0] / "scores.csv").set_index(["method", "beta"])
    distance = scores["distance"]
    # Four standard errors of the mean length of 10 draws in 63 dimensions.
    assert distance["laplace", 3.0] == pytest.approx(3, rel=4 / np.sqrt(2 * 630))
    assert 0.09 < distance["bounded", 0.1] <= 0.1
    assert 0.8 < distance["bounded", 3.0] < 1.5
    assert scores["draw_nll"]["bounded", 3.0] < scores["draw_nll"]["laplace", 3.0]


def test_the_noise_has_its_stated_level_and_only_the_bounded_chain_keeps_close(study):
    table = pd.read_csv(study[0] / "psnr.csv").set_index("picture")
    # Noise of sd 0.1 is 20 dB, with a standard error of 0.44 dB over 192 values.
    assert table["psnr"]["noisy"] == pytest.approx(20, abs=1.8)
    assert 0.1 < table["distance"]["bounded"] <= PICTURE_BETA < table["distance"]["unbounded"]


def test_the_decoder_equals_its_definition():
    rng = np.random.default_rng(0)
    weights = jax.tree.map(lambda a: rng.normal(size=a.shape), deep_decoder.decoder_weights(3))
    code = rng.normal(size=(1, 3, 2, 2))
    h = code[0].transpose(1, 2, 0)
    for layer in weights["layers"]:
        h = ndimage.zoom(h @ layer["kernel"], (2, 2, 1), order=1, mode="nearest", grid_mode=True)
        h = np.maximum(h, 0)
        h = (h - h.mean((0, 1))) / np.sqrt(h.var((0, 1)) + 1e-6) * layer["scale"] + layer["bias"]
    found = jax.jit(deep_decoder.decode)(weights, code).reshape(32, 32, 3)
    np.testing.assert_allclose(found, expit(h @ weights["output"]["kernel"]), atol=1e-3)


def test_the_spheres_share_of_the_cube_matches_known_volumes_and_the_simulation():
    np.testing.assert_allclose(report.share_in_sphere(np.arange(1, 4)), [1, np.pi / 4, np.pi / 6])
    report.add_geometry(page := Page(""), 0)
    exact, simulated = (line.get_ydata() for line in page._parts[-1][0].axes[0].lines)
    np.testing.assert_allclose(simulated, exact, atol=4 * 0.5 / np.sqrt(20_000))


@pytest.mark.parametrize("preset", PRESETS.values(), ids=PRESETS)
def test_a_presets_chains_keep_as_many_draws_as_laplace_makes(preset):
    assert preset[0].length % preset[0].num_draws == 0


@pytest.mark.parametrize("missing", ["scikit-image", "train-images"])
def test_what_is_missing_is_named_before_the_folder_is_made(missing, tmp_path, monkeypatch, capsys):
    if missing == "scikit-image":
        monkeypatch.setitem(sys.modules, "skimage", None)
    assert main(["typicality", "--out", str(tmp_path / "out"), "--data-dir", str(tmp_path)]) == 2
    assert missing in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
