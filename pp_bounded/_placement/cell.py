"""A mode's cell: the points that count for that mode of a mixture, and for no other."""

from typing import NamedTuple

from pp_bounded._sampler.scale import Array, Namespace


class Cell(NamedTuple):
    """The points where the mode marked in ``own`` stands highest, of those whose walls hold them.

    Each mode stands for ``height`` − (m/2)·log(1 + r²/m), which is Student's log density. There r
    is the length of ``whitening`` · (x − ``center``), and m is ``tail``. The arrays have a leading
    axis of modes. A mode's wall holds x if r ≤ ``whitened_radius`` and ‖x − center‖ ≤ ``radius``.
    """

    own: Array
    center: Array
    whitening: Array
    height: Array
    tail: Array
    radius: Array
    whitened_radius: Array

    def standing(self, xp: Namespace, position: Array) -> Array:
        """Each mode's, at a position or, along leading axes, at many."""
        offset = position[..., None, :] - self.center
        dense = self.whitening.ndim == 3
        whitened = (
            (self.whitening @ offset[..., None])[..., 0] if dense else self.whitening * offset
        )
        squared = xp.sum(whitened**2, axis=-1)
        held = (squared <= self.whitened_radius**2) & (xp.sum(offset**2, axis=-1) <= self.radius**2)
        standing = self.height - self.tail / 2 * xp.log1p(squared / self.tail)
        return xp.where(held, standing, -xp.inf)

    def contains(self, xp: Namespace, position: Array) -> Array:
        """Where rounding leaves a point inside no wall, it stays with the mode that has it."""
        standing = self.standing(xp, position)
        return xp.sum(xp.where(self.own > 0, standing, 0), axis=-1) >= xp.max(standing, axis=-1)
