import sys

import numpy as np
import pytest
from scipy import ndimage
from skimage import draw, morphology, transform

from pp_bounded.experiments import load_mnist
from pp_bounded.experiments._benchmark import distortions
from pp_bounded.experiments._benchmark.distortions import CONDITIONS, distort_all, find_strokes

RANDOM = [c.name for c in CONDITIONS if c.kind in ("swelling", "fracture")]
FIXED = [c.name for c in CONDITIONS if c.name not in RANDOM]


def run(images, seed=0, first=0):
    return dict(zip([c.name for c in CONDITIONS], distort_all(images, seed, first), strict=True))


def ring():
    radius = np.hypot(*np.indices((28, 28)) - 13.3)
    return (255 * np.clip(1.9 - abs(radius - 8), 0, 1)).astype("uint8")


def bar():
    image = np.zeros((28, 28), "uint8")
    image[12:15, 3:25] = 255
    return image


def strokes_of(image):
    return find_strokes(image, np.random.default_rng([0, 0]))


@pytest.mark.parametrize("width", [2, 3, 5])
def test_a_bars_thickness_is_its_width(width):
    image = np.zeros((28, 28), "uint8")
    image[10 : 10 + width] = 255
    assert strokes_of(image).thickness == pytest.approx(width, rel=0.05)


def test_without_scikit_image_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "skimage", None)
    with pytest.raises(ImportError, match=r"needs scikit-image.*\[studies\]"):
        run(bar()[None])


def test_thinning_and_thickening_are_erosion_and_dilation_by_a_disc():
    strokes, found = strokes_of(ring()), run(ring()[None])
    operations = {"thinning": ndimage.binary_erosion, "thickening": ndimage.binary_dilation}
    for condition in CONDITIONS[1:7]:
        disc = morphology.disk(int(2 * condition.amount * strokes.thickness))
        large = operations[condition.kind](strokes.ink, disc)
        expected = 255 * transform.pyramid_reduce(large, 4, order=3)
        np.testing.assert_allclose(found[condition.name][0], expected, atol=1.001)


def test_swelling_moves_an_edge_from_r_to_the_cube_root_of_r_times_the_radius_squared():
    distance = np.hypot(*np.indices((112, 112)) - 50)
    swollen = distortions.swell(distance <= 10, np.array([50, 50]), 40)
    assert np.sqrt(swollen.sum() / np.pi) == pytest.approx((10 * 40**2) ** (1 / 3), abs=0.3)


@pytest.mark.parametrize("turned", [False, True])
def test_a_cut_crosses_the_stroke_and_is_as_wide_as_its_disc(turned):
    strokes = strokes_of(bar().T if turned else bar())
    places = distortions.places_to_cut(strokes.axis)
    removed = distortions.cut(strokes, places[len(places) // 2]) & strokes.ink
    assert ndimage.label(strokes.ink & ~removed, np.ones((3, 3)))[1] == 2
    assert removed.sum() == pytest.approx(7 * 12, abs=4)


def test_cuts_keep_clear_of_tips_and_forks_unless_there_is_no_room():
    axis = np.zeros((112, 112), bool)
    axis[draw.line(10, 10, 10, 40)] = True
    assert distortions.places_to_cut(axis)[:, 1].tolist() == list(range(19, 32))
    axis[draw.line(10, 25, 20, 25)] = True
    assert len(distortions.places_to_cut(axis)) == axis.sum()


def test_each_severity_moves_the_ink_further():
    ink = {name: images.mean() for name, images in run(np.stack([ring()] * 5)).items()}
    for kind, sign in {"thinning": -1, "thickening": 1, "swelling": 1, "fracture": -1}.items():
        series = [ink[c.name] for c in CONDITIONS if c.kind in ("plain", kind)]
        assert (sign * np.diff(series) > 0).all()


def test_blank_faint_dotted_and_full_images_give_images():
    images = np.zeros((7, 28, 28), "uint8")
    images[1, 14, 14], images[2, 0, 0], images[3, 5, 5] = 255, 255, 1
    images[4], images[5], images[6] = 255, 255 - images[1], 255 - images[3]
    for found in run(images).values():
        assert found.shape == images.shape
        assert not found[0].any()
        assert found[3].max() <= 1
        assert found[4].min() == 255
    assert run(images)["plain"][1].argmax() == 14 * 28 + 14


def test_the_seed_and_a_digits_number_decide_its_distortions_and_its_block_does_not():
    images = np.stack([ring()] * 4)
    whole, last, other = run(images), run(images[3:], first=3), run(images, seed=1)
    for name in RANDOM:
        np.testing.assert_array_equal(whole[name][3:], last[name])
        assert (whole[name][0] != whole[name][3]).any()
        assert (whole[name] != other[name]).any()


@pytest.fixture(scope="module")
def compared(data_dir):
    if not (data_dir / "morpho-reference.npz").exists():
        pytest.skip("needs morpho-reference.npz beside the MNIST files")
    with np.load(data_dir / "morpho-reference.npz") as saved:
        theirs = dict(saved)
    digits = load_mnist("test", data_dir=data_dir).x[theirs["index"], ..., 0]
    ours = run(np.rint(255 * digits).astype("uint8"))
    return {name: np.array([ours[name], theirs[name]], float) for name in ours}


@pytest.mark.parametrize("name", FIXED)
def test_the_fixed_distortions_equal_the_toolkits_pixel_by_pixel(compared, name):
    # The axis breaks ties at random, which tips a few digits' discs over to the next radius.
    equal = abs(np.subtract(*compared[name])).max(axis=(1, 2)) <= 1
    assert equal.mean() >= (1 if name == "plain" else 0.97)


@pytest.mark.parametrize("name", RANDOM)
def test_the_random_distortions_have_the_toolkits_statistics(compared, name):
    change = compared[name] - compared["plain"]
    for statistic in (change, change**2):
        gaps = np.subtract(*statistic.sum(axis=(2, 3)))
        assert abs(gaps.mean()) < 4 * gaps.std() / np.sqrt(len(gaps))
