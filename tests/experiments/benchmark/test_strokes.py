import sys

import numpy as np
import pytest
from scipy import ndimage
from skimage import morphology, transform

from pp_bounded.experiments._benchmark import strokes


def blots(seed):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(28, 28)), 1.5)
    return (255 * np.clip(8 * noise, 0, 1)).astype("uint8")


@pytest.mark.parametrize("seed", range(3))
def test_enlarging_and_shrinking_equal_scikit_images_pyramid(seed):
    large = strokes.enlarge(blots(seed))
    theirs = 255 * transform.pyramid_expand(blots(seed), 4, order=3)
    np.testing.assert_allclose(large + 0.5, theirs, atol=0.5001)
    theirs = 255 * transform.pyramid_reduce(large > 127, 4, order=3)
    np.testing.assert_allclose(strokes.shrink([large > 127])[0] + 0.5, theirs, atol=0.5001)


@pytest.mark.parametrize("seed", range(3))
def test_the_medial_axis_equals_scikit_images(seed):
    found = strokes.find_strokes(blots(seed), np.random.default_rng(seed))
    np.testing.assert_array_equal(found.axis, morphology.medial_axis(found.ink, rng=seed))


@pytest.mark.parametrize("width", [2, 3, 5])
def test_a_bars_thickness_is_its_width(width):
    bar = np.zeros((28, 28), "uint8")
    bar[10 : 10 + width] = 255
    found = strokes.find_strokes(bar, np.random.default_rng(0))
    assert found.thickness == pytest.approx(width, rel=0.05)


def test_without_scikit_image_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "skimage", None)
    with pytest.raises(ImportError, match=r"needs scikit-image.*\[studies\]"):
        strokes.scikit_image()
