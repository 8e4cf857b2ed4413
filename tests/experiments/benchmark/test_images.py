import numpy as np

from pp_bounded.experiments._benchmark.images import CHANGES, images_of
from pp_bounded.experiments._benchmark.plan import CLOTHES, PRESETS, Replicate, Sources
from pp_bounded.experiments._data import LabeledImages


def test_the_further_changes_move_a_dot_where_they_should():
    dot, rng = np.zeros((1, 28, 28)), np.random.default_rng(0)
    dot[0, 13, 20] = 255
    places = {n: divmod(int(CHANGES[n](dot, rng).argmax()), 28) for n in list(CHANGES)[:3]}
    assert places == {"rotation": (9, 18), "shift": (16, 23), "mirroring": (13, 7)}
    assert (CHANGES["occlusion"](np.ones((9, 28, 28)), rng).sum(axis=(1, 2)) == 28**2 - 8**2).all()


def test_no_garment_serves_twice_and_the_net_never_sees_a_strange_class():
    # An image's first two pixels spell its number, and the number's last digit is its class.
    numbers, x = np.arange(10_000), np.zeros((10_000, 2, 1, 1), np.float32)
    x[:, :, 0, 0] = np.transpose(divmod(numbers, 100)) / 255
    sources = Sources(None, LabeledImages(x, numbers % 10))
    replicate = Replicate(CLOTHES, PRESETS["full"][CLOTHES], 1)
    scored = images_of(None, replicate, sources, None)
    parts = [replicate.training(sources).x, replicate.validation(sources).x, scored.inputs]
    found = np.rint(255 * np.concatenate(parts)[:, :, 0, 0] @ [100, 1]).astype(int)
    assert sorted(found) == list(numbers)
    assert not set(found[:6000] % 10) & set(found[6000:] % 10)
    np.testing.assert_array_equal(replicate.classes[scored.y], found[5000:6000] % 10)
