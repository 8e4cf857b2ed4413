"""How an adaptive wall moves, and when a fixed one counts as binding."""

import numpy as np

from .scale import Array, Namespace

MARGIN = 4
"""An adaptive wall stands at least this many times as far out as any draw of the warm-up."""

MIN_WARMUP = 100
"""A shorter warm-up cannot tell where the mass ends, so the chain has no adaptive wall."""

NEAR = 0.9
"""A draw is near the wall beyond this share of the radius."""

BINDING = 0.01
"""The share of draws near the wall past which it binds. At that share a Gaussian has lost a few
percent of its variance in one direction."""


class WallWarning(UserWarning):
    """A fixed wall stands where other data put it."""


def first_radius(xp: Namespace, radius: Array, distance: Array, num_warmup: Array) -> Array:
    """Of an adaptive wall that is placed at ``radius``, for a chain that starts at ``distance``."""
    return xp.where(num_warmup < MIN_WARMUP, xp.inf, xp.maximum(radius, MARGIN * distance))


def moved_out(xp: Namespace, radius: Array, reached: Array, warming: Array) -> Array:
    """An adaptive wall's radius, after a proposal at distance ``reached`` has passed its test.

    In the warm-up the wall refuses a proposal beyond it, so that one wild step cannot carry the
    chain away, and then moves out. Afterwards it refuses none: if one ever passes it, the warm-up
    has misjudged the tails, and the wall is taken down. So the draws are the full posterior's.
    """
    wider = xp.where(reached > radius, 2 * radius, xp.maximum(radius, MARGIN * reached))
    return xp.where(warming, wider, xp.where(reached > radius, xp.inf, radius))


def is_near(radius: Array, squared_distance: np.ndarray) -> np.ndarray:
    return squared_distance > (NEAR * radius) ** 2


def binds(near_wall: np.ndarray, contact: np.ndarray) -> np.ndarray:
    """Whether the wall binds, from the shares of draws near it and of proposals that met it.

    Both are needed: in high dimensions all draws can lie near a wall that they never reach.
    """
    return (np.asarray(near_wall) > BINDING) & (np.asarray(contact) > 0)


STALE_REGION = (
    "The data changed after the region was fitted, so the draws are restricted to the earlier "
    "data's region. Run the warm-up again on the new data: set post_warmup_state to None."
)
