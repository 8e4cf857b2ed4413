"""The benchmark command on made-up strokes and a tiny net. As a script, it runs the command."""

import sys
from dataclasses import replace

import numpy as np
import pytest

from pp_bounded.experiments._benchmark import command, plan
from pp_bounded.experiments._cli import main
from pp_bounded.experiments._data import LabeledImages
from pp_bounded.models import MLP

BUDGET = replace(
    plan.PRESETS["quick"]["cnn"],
    seeds=2, training_images=128, validation_images=24, epochs=20, start_epochs=20,
    dropout_epochs=20, swag_epochs=2, cycle_epochs=10, test_images=20, strange_images=4,
)  # fmt: skip


def strokes(split="test", *, data_dir=None):
    """Class 0 is an upright bar, and class 1 a level one."""
    rng = np.random.default_rng(len(split))
    y, x = rng.integers(2, size=160, dtype=np.int32), np.zeros((160, 28, 28, 1), np.float32)
    for image, label, place in zip(x, y, rng.integers(8, 17, 160), strict=True):
        (image.swapaxes(0, 1) if label else image)[4:24, place : place + 3] = 1
    return LabeledImages(x, y)


class Coarse(MLP):
    def __init__(self, *, key):
        super().__init__([49, 8, 2], key=key)

    def __call__(self, x):
        return super().__call__(x.reshape(-1, 7, 4, 7, 4).mean(axis=(2, 4)))


def install(patch):
    patch.setattr(command, "load_mnist", strokes)
    patch.setattr(command, "load_fashion_mnist", strokes)
    patch.setitem(plan.NETS, "cnn", Coarse)
    patch.setattr(plan, "TRAINING_DIGITS", 128)
    patch.setitem(plan.PRESETS, "quick", {"cnn": BUDGET})
    plan.model_of.cache_clear()


if __name__ == "__main__":
    install(pytest.MonkeyPatch())
    sys.exit(main(sys.argv[1:]))
