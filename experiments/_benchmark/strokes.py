"""A digit as a large binary image with a medial axis, and the way back to 28 by 28 pixels."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

SIDE = 28
SCALE = 4
LARGE = SIDE * SCALE
# The k-th neighbour is opposite the (7 - k)-th.
_RING = np.array([(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j])


class Strokes(NamedTuple):
    """Enlarged maps: the ink, its medial axis, and each pixel's distance to the paper."""

    ink: np.ndarray
    axis: np.ndarray
    depth: np.ndarray

    @property
    def thickness(self) -> float:
        """The mean width of the strokes, in original pixels."""
        return 2 * float(self.depth[self.axis].mean()) / SCALE


def find_strokes(image: np.ndarray, rng: np.random.Generator) -> Strokes | None:
    """The strokes of a uint8 image, or None if it is of one shade once it is enlarged."""
    large = enlarge(image)
    ink = large >= (int(large.min()) + int(large.max())) / 2
    if ink.all():
        return None
    depth = ndimage.distance_transform_edt(ink)
    return Strokes(ink, medial_axis(ink, depth, rng), depth)


def enlarge(image: np.ndarray) -> np.ndarray:
    """scikit-image's cubic ``pyramid_expand``, from bytes to bytes."""
    up, _, smooth = _pyramid()
    large = np.clip(up @ image @ up.T, image.min(), image.max())
    return _to_bytes(smooth @ large @ smooth.T)


def shrink(ink: np.ndarray) -> np.ndarray:
    """scikit-image's cubic ``pyramid_reduce`` of binary images (n, 112, 112), as bytes."""
    _, down, _ = _pyramid()
    return _to_bytes(np.stack([down @ one.astype(float) @ down.T for one in ink]) * 255)


def _to_bytes(values: np.ndarray) -> np.ndarray:
    # Rounded down, as in Morpho-MNIST. The margin keeps 254.999... from depending on the BLAS.
    return np.clip(values + 1e-6, 0, 255).astype(np.uint8)


@cache
def _pyramid() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Resizing and smoothing act linearly on each axis, so the identity gives their matrices."""
    resize = scikit_image().transform.resize
    cubic = {"order": 3, "mode": "reflect", "clip": False, "anti_aliasing": False}
    smooth = ndimage.gaussian_filter1d(np.eye(LARGE), SCALE / 3, axis=0)
    up = resize(np.eye(SIDE), (LARGE, SIDE), **cubic)
    return up, resize(np.eye(LARGE), (SIDE, LARGE), **cubic) @ smooth, smooth


def scikit_image() -> Any:
    try:
        import skimage
    except ImportError as error:
        raise ImportError(
            "This study needs scikit-image. In a clone of pp_bounded: pip install '.[studies]'"
        ) from error
    return skimage


def neighbours(mask: np.ndarray) -> np.ndarray:
    """How many of each pixel's eight neighbours are set."""
    padded = np.pad(mask, 1).view(np.uint8)
    rows = padded[:-2] + padded[1:-1] + padded[2:]
    return rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:] - mask


def medial_axis(ink: np.ndarray, depth: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Peel the ink from the outside in, and keep the pixels that end or join a stroke.

    It equals ``skimage.morphology.medial_axis``, which spends most of each call on its table.
    """
    padded = np.pad(ink, 1)
    pixels = np.flatnonzero(padded)
    # At equal depth corners go last, so that their branches survive.
    order = np.lexsort((rng.permutation(len(pixels)), 8 - neighbours(ink)[ink], depth[ink]))
    pixels, turns = pixels[order], np.arange(len(pixels))
    turn = np.full(padded.size, -1)
    turn[pixels] = turns
    around = turn[pixels[:, None] + _RING @ (padded.shape[1], 1)]
    # Most pixels go, so each ring starts as if all before it had, and those that stay mend it.
    rings = ((around > turns[:, None]) @ (1 << np.arange(8))).tolist()
    needed, axis = _needed(), np.zeros(padded.size, bool)
    for now, ring in enumerate(rings):
        if needed[ring]:
            axis[pixels[now]] = True
            for side, later in enumerate(around[now].tolist()):
                if later > now:
                    rings[later] |= 128 >> side
    return axis.reshape(padded.shape)[1:-1, 1:-1]


@cache
def _needed() -> list[bool]:
    """For each ring of neighbours, a bit each, whether the pixel in it ends or joins strokes."""
    rings = (np.arange(256)[:, None] >> np.arange(8)) & 1
    blocks = np.insert(rings, 4, 0, axis=1).reshape(-1, 3, 3)
    return [bool(b.sum() < 2 or ndimage.label(b, np.ones((3, 3)))[1] != 1) for b in blocks]
