"""CPU time of all 13 distortions, side by side with a direct use of scikit-image.

Usage: python benchmarks/distortions.py [--data-dir FOLDER] [--digits 100] [--rounds 5]
"""

import argparse
import time

import numpy as np
from scipy import ndimage
from skimage import draw, morphology, transform

from pp_bounded.experiments import load_mnist
from pp_bounded.experiments._benchmark.distortions import AMOUNTS, CONDITIONS, distort_all


def swollen(ink: np.ndarray, centre: np.ndarray, radius: float) -> np.ndarray:
    def source(xy: np.ndarray) -> np.ndarray:
        offset = xy - centre[::-1]
        share = np.linalg.norm(offset, axis=1, keepdims=True) / radius
        return centre[::-1] + offset * np.minimum(share, 1) ** 2

    return transform.warp(ink, source)


def fractured(
    ink: np.ndarray, axis: np.ndarray, depth: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    count = ndimage.convolve(axis.astype(int), np.ones((3, 3)), mode="constant") - 1
    clear = axis & ~morphology.dilation(axis & (count != 2), morphology.disk(8))
    points, broken, stages = np.argwhere(axis), ink.copy(), []
    for place in rng.choice(np.argwhere(clear if clear.any() else axis), 5):
        nearby = points[abs(points - place).max(axis=1) <= 8]
        across = np.linalg.eigh(np.cov(nearby.T, bias=True))[1][:, 0] * (depth[tuple(place)] + 2)
        for point in zip(*draw.line_nd(place - across, place + across), strict=True):
            broken[draw.disk(point, 3.1, shape=ink.shape)] = False
        stages.append(broken.copy())
    return [stages[int(cuts) - 1] for cuts in AMOUNTS["fracture"]]


def direct(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The definitions, one call each. Like ours it finds the medial axis only once."""
    large = (255 * transform.pyramid_expand(image, 4, order=3)).astype("uint8")
    ink = large >= (int(large.min()) + int(large.max())) / 2
    axis, depth = morphology.medial_axis(ink, return_distance=True, rng=rng)
    thickness, centre = depth[axis].mean() / 2, rng.choice(np.argwhere(axis))
    parts = [ink]
    for kind, operation in (("thinning", morphology.erosion), ("thickening", morphology.dilation)):
        parts += [operation(ink, morphology.disk(int(2 * a * thickness))) for a in AMOUNTS[kind]]
    parts += [swollen(ink, centre, 2 * r * thickness**0.5) for r in AMOUNTS["swelling"]]
    parts += fractured(ink, axis, depth, rng)
    return np.array([255 * transform.pyramid_reduce(part, 4, order=3) for part in parts], "uint8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir")
    parser.add_argument("--digits", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    digits = load_mnist("test", data_dir=args.data_dir).x[: args.digits, ..., 0]
    batches = np.array_split(np.rint(255 * digits).astype("uint8"), args.rounds)

    times, equal = [], []
    # The first round only warms both up.
    for images in [batches[0][:1], *batches]:
        start = time.process_time()
        ours = distort_all(images, seed=0)
        middle = time.process_time()
        theirs = [direct(image, np.random.default_rng([0, i])) for i, image in enumerate(images)]
        times.append(np.diff([start, middle, time.process_time()]) * 1e3 / len(images))
        gaps = ours.swapaxes(0, 1).astype(int) - theirs
        equal.append(abs(gaps).max(axis=(2, 3)) <= 1)
    fast, slow = np.median(times[1:], axis=0)
    print(f"ms of CPU a digit: ours {fast:.1f}, scikit-image {slow:.1f}")
    print(f"ratio {slow / fast:.1f}\n\nShare of digits equal to one grey level:")
    for condition, share in zip(CONDITIONS, np.concatenate(equal[1:]).mean(axis=0), strict=True):
        if condition.kind != "fracture":
            print(f"  {condition.name:<16}{share:.2f}")


if __name__ == "__main__":
    main()
