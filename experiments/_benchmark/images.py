"""The images that a seed scores: clean ones, and strange ones under each condition."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy import ndimage

from pp_bounded.experiments._data import LabeledImages
from pp_bounded.experiments._study import Study

from .distortions import CONDITIONS, distort_all
from .plan import CLOTHES, KNOWN_CLASSES, Replicate, Sources

CLEAN, FASHION, UNKNOWN_CLASS = "clean", "fashion", "unknown_class"
_DIGITS_PER_JOB = 500
_DIMS = ("condition", "input", "row", "column")


class ScoredImages(NamedTuple):
    """What is scored: bytes laid out (condition, input, row, column), and more clean images.

    ``y`` labels the first condition's images, which are the clean ones, and then ``others``.
    """

    images: xr.DataArray
    others: np.ndarray
    y: np.ndarray

    @property
    def inputs(self) -> np.ndarray:
        clean, *strange = self.images.values
        return np.concatenate([clean, self.others, *strange])[..., None] / np.float32(255)

    def by_condition(self, scores: dict[str, Any]) -> xr.Dataset:
        """Scores of ``inputs``, without those of ``others``."""
        conditions, count = self.images.shape[:2]
        values = np.delete(np.stack(list(scores.values())), slice(count, len(self.y)), axis=1)
        values = values.reshape(len(scores), conditions, count).astype(np.float32)
        coords = {"score": list(scores), **self.images["condition"].coords}
        return xr.Dataset({"values": (("score", "condition", "input"), values)}, coords)


def _occluded(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    corners, places = rng.integers(6, 15, (2, len(images), 1)), np.arange(images.shape[-1])
    rows, columns = (corners <= places) & (places < corners + 8)
    return images * ~(rows[:, :, None] & columns[:, None, :])


CHANGES: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "rotation": lambda images, _: ndimage.rotate(images, 45, (1, 2), reshape=False, order=1),
    "shift": lambda images, _: ndimage.shift(images, (0, 3, 3), order=0),
    "mirroring": lambda images, _: images[:, :, ::-1],
    "noise": lambda images, rng: images + rng.normal(0, 25.5, images.shape),
    "occlusion": _occluded,
}
"""Further changes to images of grey levels from 0 to 255. No setting was chosen on them."""


def as_bytes(x: np.ndarray) -> np.ndarray:
    return np.rint(255 * x[..., 0]).astype(np.uint8)


def distorted(
    study: Study, name: str, digits: LabeledImages, count: int, seed: int
) -> ScoredImages:
    """The first ``count`` digits under every distortion, which the study keeps under this name."""
    clean, others = np.split(as_bytes(digits.x), [count])
    jobs = {
        f"distorted-{name}-{first}": (clean[first : first + _DIGITS_PER_JOB], seed, first)
        for first in range(0, count, _DIGITS_PER_JOB)
    }
    blocks = study.results(_distort, jobs, "distorting").values()
    found = np.concatenate([block["images"].values for block in blocks], axis=1)
    parts = [
        _labelled(x, one.name, one.kind, one.level)
        for x, one in zip(found, CONDITIONS, strict=True)
    ]
    return ScoredImages(xr.concat([_labelled(clean, CLEAN), *parts], "condition"), others, digits.y)


def _distort(_: Sources, job: tuple[np.ndarray, int, int]) -> xr.DataTree:
    return xr.DataTree(xr.Dataset({"images": (_DIMS, distort_all(*job))}))


def images_of(
    study: Study, replicate: Replicate, sources: Sources, test: LabeledImages
) -> ScoredImages:
    """Seeds start at evenly spaced places in the test sets, so that they distort other digits."""
    budget, seed, clothes = replicate.budget, replicate.seed, sources.clothes
    count = budget.strange_images
    if replicate.backbone == CLOTHES:
        known = replicate.test_clothes(sources)
        clean, others = np.split(as_bytes(known.x), [count])
        parts = [
            _labelled(as_bytes(clothes.x[clothes.y == label][:count]), str(label), UNKNOWN_CLASS, n)
            for n, label in enumerate(replicate.classes[KNOWN_CLASSES:], 1)
        ]
        return ScoredImages(
            xr.concat([_labelled(clean, CLEAN), *parts], "condition"), others, known.y
        )
    rows = (seed * len(test.y) // budget.seeds + np.arange(budget.test_images)) % len(test.y)
    digits = distorted(study, f"{replicate.backbone}-{seed}", test._rows(rows), count, seed)
    clean, rng = digits.images.values[0].astype(float), np.random.default_rng(seed)
    parts = [
        _labelled(np.rint(change(clean, rng).clip(0, 255)).astype(np.uint8), name)
        for name, change in CHANGES.items()
    ]
    parts.append(_labelled(as_bytes(clothes.x[rows[:count]]), FASHION))
    return digits._replace(images=xr.concat([digits.images, *parts], "condition"))


def _labelled(images: np.ndarray, name: str, kind: str = "", level: int = 0) -> xr.DataArray:
    labels = {"kind": ("condition", [kind or name]), "level": ("condition", [level])}
    return xr.DataArray(images[None], {"condition": [name], **labels}, _DIMS, "images")
