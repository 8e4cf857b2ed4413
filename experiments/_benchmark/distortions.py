"""The distortions of Morpho-MNIST (Castro et al., 2019), at three severities each.

With t the strokes' thickness in original pixels, and all else in pixels of the enlarged image:
thinning and thickening by a erode and dilate by a disc of radius ⌊2at⌋; swelling by r acts within
2r√t of a random point of the medial axis; and a fracture's amount is its number of cuts.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial.distance import cdist

from pp_bounded.experiments._data import scikit_image

SCALE = 4
LARGE = 28 * SCALE


class Condition(NamedTuple):
    """``level`` runs from 1, the mildest, to 3; it is 0 for ``plain``, which distorts nothing."""

    kind: str
    level: int
    amount: float

    @property
    def name(self) -> str:
        return f"{self.kind}_{self.amount}" if self.level else self.kind


AMOUNTS: dict[str, tuple[float, ...]] = {
    "thinning": (0.3, 0.5, 0.7),
    "thickening": (0.5, 1.0, 1.5),
    "swelling": (5, 7, 11),
    "fracture": (1, 3, 5),
}
CONDITIONS = (
    Condition("plain", 0, 0),
    *(
        Condition(kind, level, amount)
        for kind, amounts in AMOUNTS.items()
        for level, amount in enumerate(amounts, 1)
    ),
)

# In enlarged pixels.
_CUT_DISC = np.array([(i, j) for i in range(-3, 4) for j in range(-3, 4) if i * i + j * j <= 9])
_CUT_OVERSHOOT = 2
_CUT_CLEARANCE = 8
_DIRECTION_WINDOW = 8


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
    large = _to_bytes(scikit_image().transform.pyramid_expand(image, SCALE, order=3))
    ink = large >= (int(large.min()) + int(large.max())) / 2
    if ink.all():
        return None
    return Strokes(ink, *scikit_image().morphology.medial_axis(ink, return_distance=True, rng=rng))


def _to_bytes(shades: np.ndarray) -> np.ndarray:
    # Rounded down, as in Morpho-MNIST. The margin keeps 254.999... from depending on the machine.
    return np.clip(255 * shades + 1e-6, 0, 255).astype(np.uint8)


def distort_all(images: np.ndarray, seed: int, first: int = 0) -> np.ndarray:
    """Bytes (n, 28, 28) under each of ``CONDITIONS``, laid out (condition, input, row, column).

    The seed and a digit's number, counted from ``first``, decide where it swells and breaks.
    """
    numbered = enumerate(images, first)
    return np.stack([distort(one, np.random.default_rng([seed, n])) for n, one in numbered], axis=1)


def distort(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One image under each of ``CONDITIONS``, of shape (13, 28, 28).

    A digit's severities share their random places, so that they differ in severity alone.
    """
    strokes = find_strokes(image, rng)
    if strokes is None:
        return np.repeat(image[None], len(CONDITIONS), axis=0)
    thickness = strokes.thickness
    gap = ndimage.distance_transform_edt(~strokes.ink)
    centre = np.asarray(rng.choice(np.argwhere(strokes.axis)))
    places = rng.choice(places_to_cut(strokes.axis), int(max(AMOUNTS["fracture"])))
    cuts = np.stack([cut(strokes, place) for place in places])

    def disc(amount: float) -> int:
        return int(amount * SCALE * thickness / 2)

    large = [
        strokes.ink,
        *(strokes.depth > disc(amount) for amount in AMOUNTS["thinning"]),
        *(gap <= disc(amount) for amount in AMOUNTS["thickening"]),
        *(swell(strokes.ink, centre, r * SCALE * thickness**0.5 / 2) for r in AMOUNTS["swelling"]),
        *(strokes.ink & ~cuts[: int(count)].any(axis=0) for count in AMOUNTS["fracture"]),
    ]
    reduce = scikit_image().transform.pyramid_reduce
    return _to_bytes(np.stack([reduce(ink.astype(float), SCALE, order=3) for ink in large]))


def swell(ink: np.ndarray, centre: np.ndarray, radius: float) -> np.ndarray:
    """Within the radius, the pixel at offset u from the centre reads from u (|u| / radius)²."""
    window, rows, columns = _around(centre, radius)
    factor = np.minimum((rows**2 + columns**2) / radius**2, 1)
    swollen = ink.copy()
    swollen[window] = ink[
        centre[0] + np.rint(rows * factor).astype(int),
        centre[1] + np.rint(columns * factor).astype(int),
    ]
    return swollen


def places_to_cut(axis: np.ndarray) -> np.ndarray:
    """The points of the axis that are clear of its tips and forks, or all if none is."""
    points = np.argwhere(axis)
    count = ndimage.convolve(axis.astype(int), np.ones((3, 3), int), mode="constant")[axis] - 1
    clear = (cdist(points, points[(count == 1) | (count > 2)]) > _CUT_CLEARANCE).all(axis=1)
    return points[clear] if clear.any() else points


def cut(strokes: Strokes, place: np.ndarray) -> np.ndarray:
    """The pixels that a disc covers as it crosses the stroke at a right angle."""
    window, _, _ = _around(place, _DIRECTION_WINDOW)
    nearby = np.argwhere(strokes.axis[window])
    spread = nearby - nearby.mean(axis=0)
    # The direction in which the axis spreads least.
    across = np.linalg.eigh(spread.T @ spread)[1][:, 0]
    reach = strokes.depth[tuple(place)] + _CUT_OVERSHOOT
    start, end = (np.floor(place + side * reach * across).astype(int) for side in (-1, 1))
    line = np.stack(scikit_image().draw.line(*start, *end), axis=1)
    rows, columns = (line[:, None] + _CUT_DISC).clip(0, LARGE - 1).T
    covered = np.zeros_like(strokes.ink)
    covered[rows, columns] = True
    return covered


def _around(point: np.ndarray, radius: float) -> tuple[tuple[slice, ...], np.ndarray, np.ndarray]:
    """The square about a point, as far as the image goes, and its rows' and columns' offsets."""
    window = tuple(
        slice(max(at - int(radius), 0), min(at + int(radius) + 1, LARGE)) for at in point
    )
    rows, columns = (np.arange(s.start, s.stop) - at for s, at in zip(window, point, strict=True))
    return window, rows[:, None], columns
