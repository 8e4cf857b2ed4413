"""A linear map S that carries a unit sphere to a spread of parameters, with covariance S Sᵀ.

It gives both the region its shape and the sampler its metric.
"""

from typing import Any, NamedTuple, TypeAlias

Array: TypeAlias = Any
"""An array of any library that follows the array API standard."""

Namespace: TypeAlias = Any
"""That library's functions, as ``array_api_compat.array_namespace`` returns them."""


def dot(xp: Namespace, a: Array, b: Array) -> Array:
    # Sums are taken pairwise; a BLAS dot product of 10⁷ floats is far less accurate.
    return xp.sum(a * b)


def norm(xp: Namespace, vector: Array) -> Array:
    return xp.sqrt(dot(xp, vector, vector))


def eigh(xp: Namespace, matrix: Array) -> tuple[Array, Array]:
    """Alike in all array libraries, which differ in the axes' signs and in what NaN gives."""
    finite = xp.all(xp.isfinite(matrix))
    values, axes = xp.linalg.eigh(xp.where(finite, matrix, 0))
    return xp.where(finite, values, xp.nan), xp.where(xp.sum(axes**3, axis=0) < 0, -axes, axes)


class Scale(NamedTuple):
    """S as a scalar, a diagonal, or a matrix together with its inverse.

    The vectors that it acts on may have leading axes.
    """

    factor: Array
    inverse: Array | None = None

    @property
    def dense(self) -> bool:
        return self.inverse is not None

    def times(self, vector: Array) -> Array:
        """S v."""
        return vector @ self.factor.T if self.dense else self.factor * vector

    def transpose_times(self, vector: Array) -> Array:
        """Sᵀ v."""
        return vector @ self.factor if self.dense else self.factor * vector

    def solve(self, vector: Array) -> Array:
        """S⁻¹ v."""
        return vector / self.factor if self.inverse is None else vector @ self.inverse.T

    def transpose_solve(self, vector: Array) -> Array:
        """S⁻ᵀ v."""
        return vector @ self.inverse if self.dense else vector / self.factor

    def sd(self, xp: Namespace) -> Array:
        """The marginal standard deviations, √diag(S Sᵀ)."""
        return xp.sqrt(xp.sum(self.factor**2, axis=1)) if self.dense else self.factor


def from_covariance(xp: Namespace, covariance: Array) -> Scale:
    """A dense scale for a positive definite matrix; zero blocks stay zero."""
    # Through the correlations, so that unlike units cost no precision.
    sd = xp.sqrt(xp.linalg.diagonal(covariance))
    root = xp.linalg.cholesky(covariance / sd[:, None] / sd)
    return Scale(sd[:, None] * root, xp.linalg.inv(root) / sd)


def as_dense(xp: Namespace, scale: Scale, like: Array) -> Scale:
    """The same map as a matrix that acts on vectors like ``like``."""
    if scale.dense:
        return scale
    identity = xp.eye(like.shape[0], dtype=like.dtype, device=getattr(like, "device", None))
    return Scale(identity * scale.factor, identity / scale.factor)


def stretch(xp: Namespace, scale: Scale, axes: Array, lengths: Array) -> Scale:
    """S V diag(lengths) Vᵀ for a dense S and orthonormal columns V."""
    return Scale(
        scale.factor @ ((axes * lengths) @ axes.T), ((axes / lengths) @ axes.T) @ scale.inverse
    )
