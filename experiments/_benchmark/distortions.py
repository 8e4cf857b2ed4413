"""The distortions of Morpho-MNIST (Castro et al., 2019), at three severities each."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
from scipy import ndimage
from scipy.spatial.distance import cdist
from tqdm.auto import tqdm

from pp_bounded._arguments import whole
from pp_bounded._io.atomic import writing

from .strokes import LARGE, SCALE, SIDE, Strokes, find_strokes, neighbours, scikit_image, shrink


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

_DIGITS_PER_TASK = 100
# Part of each cache file's name: raise it whenever the outputs change.
_REVISION = 1


def distort_all(
    images: np.ndarray,
    *,
    seed: int,
    cache: Path | None = None,
    workers: int | None = None,
    progress_bar: bool = True,
) -> dict[str, np.ndarray]:
    """The images under each of ``CONDITIONS``, by its name.

    Args:
        images: uint8, of shape (n, 28, 28). The results have the same type and shape.
        seed: With a digit's position in ``images``, it decides where that digit swells and breaks.
        cache: A folder, which keeps one file for each choice of images and seed.
        workers: The number of processes; by default one for each core.
    """
    images = np.asarray(images)
    if images.dtype != np.uint8 or images.shape[1:] != (SIDE, SIDE):
        raise ValueError(
            f"images must be uint8 of shape (n, {SIDE}, {SIDE}), not {images.dtype} of shape "
            f"{images.shape}. For x from load_mnist, give np.rint(255 * x[..., 0]).astype('uint8')."
        )
    seed = whole("seed", seed, least=0)
    workers = joblib.cpu_count() if workers is None else whole("workers", workers)
    file = None
    if cache is not None:
        Path(cache).mkdir(parents=True, exist_ok=True)
        digest = hashlib.sha256(repr((_REVISION, CONDITIONS, seed)).encode() + images.tobytes())
        file = Path(cache) / f"distortions-{digest.hexdigest()[:16]}.npz"
        if (saved := _read(file)) is not None:
            return saved
    stack = _in_parallel(images, seed, workers, progress_bar)
    result = {condition.name: part for condition, part in zip(CONDITIONS, stack, strict=True)}
    if file is not None:
        _write(file, result)
    return result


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
    return shrink(np.stack(large))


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
    count = neighbours(axis)[axis]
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


def _in_parallel(images: np.ndarray, seed: int, workers: int, progress_bar: bool) -> np.ndarray:
    scikit_image()
    starts = range(0, len(images), _DIGITS_PER_TASK)
    result = np.empty((len(CONDITIONS), *images.shape), np.uint8)
    # joblib starts fresh processes. A fork would copy JAX's threads, and may hang.
    parts = joblib.Parallel(max(min(workers, len(starts)), 1), return_as="generator")(
        joblib.delayed(_task)(images[start : start + _DIGITS_PER_TASK], start, seed)
        for start in starts
    )
    with tqdm(total=len(images), desc="distorting", unit="digit", disable=not progress_bar) as bar:
        for start, part in zip(starts, parts, strict=True):
            result[:, start : start + _DIGITS_PER_TASK] = part
            bar.update(part.shape[1])
    return result


def _task(images: np.ndarray, start: int, seed: int) -> np.ndarray:
    return np.stack(
        [
            distort(image, np.random.default_rng([seed, position]))
            for position, image in enumerate(images, start)
        ],
        axis=1,
    )


def _read(file: Path) -> dict[str, np.ndarray] | None:
    """None if the file is missing or damaged, which the archive's checksums show."""
    try:
        with file.open("rb") as stream, np.load(stream) as saved:
            return {condition.name: saved[condition.name] for condition in CONDITIONS}
    # zipfile, zlib and NumPy's header parser raise a dozen types between them.
    except Exception:
        return None


def _write(file: Path, result: dict[str, np.ndarray]) -> None:
    with writing(file) as part, part.open("wb") as stream:
        np.savez_compressed(stream, allow_pickle=False, **result)
