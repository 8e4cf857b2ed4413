"""Denoising one picture with a Deep Decoder (Heckel and Hand, 2019): the paper's Figure 1."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from numpyro.infer import MCMC
from scipy import ndimage

from pp_bounded import BoundedMALA
from pp_bounded._io.inference_data import Labels
from pp_bounded.experiments._data import scikit_image
from pp_bounded.models import Mode, as_model, predict, train

from .sweep import STEPS_PER_TRAJECTORY, arrays_of

PICTURE_NOISE, PICTURE_BETA = 0.1, 0.5
_DOUBLINGS = 4
_LEARNING_RATE = 0.02
_DRAWS = 50
_PICTURE = ("row", "column", "colour")


@dataclass(frozen=True)
class Picture:
    """``steps`` are Adam's. A chain warms up for ``length`` trajectories, and samples as many."""

    side: int
    channels: int
    steps: int
    length: int


def decoder_weights(channels: int) -> dict[str, Any]:
    """Weights of the right shapes. ``train`` draws the kernels afresh."""
    layer = {
        "kernel": np.zeros((channels, channels)),
        "scale": np.ones(channels),
        "bias": np.zeros(channels),
    }
    return {"layers": [layer] * _DOUBLINGS, "output": {"kernel": np.zeros((channels, 3))}}


def decode(weights: dict[str, Any], code: jax.Array) -> jax.Array:
    """From one code (1, channels, s, s) to one flattened colour picture, 16 s pixels a side.

    Each layer mixes the channels, doubles the size, and applies ReLU and channel normalisation.
    Channels come first and resizing is a matrix product, which on a CPU is faster.
    """
    channels, side = code.shape[1:3]
    h = code.reshape(channels, -1)
    for layer in weights["layers"]:
        double = ndimage.zoom(np.eye(side), (2, 1), order=1, mode="nearest", grid_mode=True)
        mixed = (layer["kernel"].T @ h).reshape(channels, side, side)
        h = jax.nn.relu(double @ mixed @ double.T).reshape(channels, -1)
        h = h - h.mean(axis=1, keepdims=True)
        gain = layer["scale"] * jax.lax.rsqrt(jnp.mean(h**2, axis=1) + 1e-6)
        h, side = gain[:, None] * h + layer["bias"][:, None], 2 * side
    return jax.nn.sigmoid(h.T @ weights["output"]["kernel"]).reshape(1, -1)


def psnr(pictures: Any, clean: Any) -> np.ndarray:
    """In decibels, for pictures (…, row, column, colour) whose white is 1."""
    return -10 * np.log10(np.mean((np.asarray(pictures) - np.asarray(clean)) ** 2, (-3, -2, -1)))


class Denoiser:
    """The noisy picture, its MAP, and chains that start there."""

    def __init__(self, sizes: Picture, key: jax.Array) -> None:
        code_key, noise_key, self._train_key, self._chain_key = jax.random.split(key, 4)
        self._sizes, side = sizes, sizes.side >> _DOUBLINGS
        # The face in NASA's portrait of Eileen Collins, which is installed with scikit-image.
        face = scikit_image().data.astronaut()[:256, 96:352]
        self._clean = scikit_image().transform.resize(face, (sizes.side, sizes.side))
        # Not clipped, so that the likelihood is the true one.
        noisy = self._clean + PICTURE_NOISE * jax.random.normal(noise_key, self._clean.shape)
        self._code = jax.random.normal(code_key, (1, sizes.channels, side, side))
        self._target = jnp.reshape(noisy, (1, -1))
        weights = decoder_weights(sizes.channels)
        self._model = as_model(decode, weights, likelihood="gaussian", sigma=PICTURE_NOISE)

    def fit(self) -> xr.DataTree:
        """The ``pictures`` clean, noisy and map, and the MAP's ``weights``."""
        options: dict[str, Any] = {"key": self._train_key, "learning_rate": _LEARNING_RATE}
        mode = train(self._model, self._code, self._target, epochs=self._sizes.steps, **options)
        pictures: dict[str, Any] = {"clean": self._clean, "noisy": self._target}
        pictures["map"] = self._render(mode.weights)
        shaped = {
            name: (_PICTURE, np.reshape(a, self._clean.shape)) for name, a in pictures.items()
        }
        return xr.DataTree.from_dict(
            {"pictures": xr.Dataset(shaped), "weights": Labels().dataset(mode.weights, ())}
        )

    def sample(self, fit: xr.DataTree, bounded: bool) -> xr.DataTree:
        """An exact chain's ``last`` draw, the ``mean`` of its pictures, and their course."""
        center = arrays_of(fit["weights"])
        wall: dict[str, Any] = (
            {"region": "ellipsoid", "beta": PICTURE_BETA} if bounded else {"radius": np.inf}
        )
        kernel = BoundedMALA(
            self._model, center=center, curvature="fisher", num_steps=STEPS_PER_TRAJECTORY, **wall
        )
        length = self._sizes.length
        thinning = max(length // _DRAWS, 1)
        mcmc = MCMC(kernel, num_warmup=length, num_samples=length, thinning=thinning)
        mcmc.run(self._chain_key, self._code, self._target)
        draws, stats = jax.device_get((mcmc.get_samples(), mcmc.get_extra_fields()))
        count = len(stats["accept_prob"])
        pictures = np.stack(
            [self._render({k: v[i] for k, v in draws.items()}) for i in range(count)]
        )
        offset = np.concatenate(
            [np.ravel(draws[name][-1] - center[name]) for name in sorted(center)]
        )
        course = {
            "last": (_PICTURE, pictures[-1]),
            "mean": (_PICTURE, pictures.mean(axis=0)),
            "psnr": ("trajectory", psnr(pictures, self._clean)),
            "acceptance": stats["accept_prob"].mean(),
            "distance": np.sqrt(np.mean((offset / np.asarray(mcmc.last_state.fit.sigma)) ** 2)),
        }
        done = 2 * length - thinning * np.arange(count)[::-1]
        return xr.DataTree(xr.Dataset(course, coords={"trajectory": done}))

    def _render(self, weights: dict[str, Any]) -> np.ndarray:
        found = predict(self._model, Mode(weights, {}), self._code, progress_bar=False)
        return found["predictions"]["mu"].values.reshape(self._clean.shape)
