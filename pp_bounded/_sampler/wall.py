"""When a wall counts as binding, and the notice that says so."""

from collections.abc import Mapping

import numpy as np

NEAR = 0.9
"""A draw is near the wall beyond this share of the radius."""

BINDING = 0.01
"""The share of draws near the wall past which it binds. At that share a Gaussian has lost a few
percent of its variance in one direction."""


class WallWarning(UserWarning):
    """A wall that the user did not set narrows the draws."""


def binds(near_wall: np.ndarray, contact: np.ndarray) -> np.ndarray:
    """Whether the wall binds, from the shares of draws near it and of proposals that met it.

    Both are needed: in high dimensions all draws can lie near a wall that they never reach.
    """
    return (np.asarray(near_wall) > BINDING) & (np.asarray(contact) > 0)


def pressing_sites(shares: Mapping[str, float]) -> tuple[str, ...]:
    """The sites that carry the draws near the wall out to it, the largest share first."""
    total = sum(shares.values())
    if not total > 0:
        return ()
    ranked = sorted(shares, key=lambda site: -shares[site])
    return (ranked[0], *(site for site in ranked[1:] if shares[site] >= 0.1 * total))


def notice(near_wall: float, sites: tuple[str, ...]) -> str:
    return (
        f"The wall binds: {near_wall:.0%} of the draws lie in the outer tenth of the radius, "
        f"mostly through {', '.join(map(repr, sites))}. The draws come from a restricted "
        "posterior, narrower than the full one and possibly shifted. For the full posterior pass "
        'radius=float("inf"); to keep the wall, set beta or radius yourself.'
    )


STALE_REGION = (
    "The data changed after the region was fitted, so the draws are restricted to the earlier "
    "data's region. Run the warm-up again on the new data: set post_warmup_state to None."
)
