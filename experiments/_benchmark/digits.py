"""The images that a seed scores: clean, distorted, and clothes."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from pp_bounded.experiments._data import LabeledImages
from pp_bounded.experiments._folder import StudyFolder

from .cells import Digits
from .distortions import CONDITIONS, distort_all
from .modes import Run
from .results import CLEAN, FASHION


def as_bytes(x: np.ndarray) -> np.ndarray:
    return np.rint(255 * x[..., 0]).astype(np.uint8)


def distorted(
    folder: StudyFolder, digits: LabeledImages, count: int, seed: int, kinds: Sequence[str] = ()
) -> Digits:
    """The first ``count`` digits in every condition, or in those of some ``kinds``."""
    clean, others = np.split(as_bytes(digits.x), [count])
    found = distort_all(clean, seed=seed, cache=folder.path / "distortions", progress_bar=False)
    chosen = [condition for condition in CONDITIONS if not kinds or condition.kind in kinds]
    parts = [_labelled(found[one.name], one.name, one.kind, one.level) for one in chosen]
    images = xr.concat([_labelled(clean, CLEAN, CLEAN, 0), *parts], "condition")
    return Digits(images, others, digits.y)


def digits_of(folder: StudyFolder, run: Run, test: LabeledImages, clothes: LabeledImages) -> Digits:
    """Seeds start at evenly spaced places in the test sets, so that they distort other digits."""
    budget, first = run.budget, run.seed * len(test.y) // run.budget.seeds
    rows = (first + np.arange(budget.test_digits)) % len(test.y)
    count = budget.distorted_digits
    digits = distorted(folder, LabeledImages(test.x[rows], test.y[rows]), count, run.seed)
    fashion = _labelled(as_bytes(clothes.x[rows[:count]]), FASHION, FASHION, 0)
    return digits._replace(images=xr.concat([digits.images, fashion], "condition"))


def _labelled(images: np.ndarray, name: str, kind: str, level: int) -> xr.DataArray:
    coords = {"condition": [name], "kind": ("condition", [kind]), "level": ("condition", [level])}
    return xr.DataArray(images[None], coords, ("condition", "input", "row", "column"), "images")
