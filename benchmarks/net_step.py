"""A whole Langevin step on the CNN and on ResNet18, against the bare gradient of the same density.

Both run in compiled loops, on batches of 64 random images, in interleaved rounds. The step includes
its noise, its flight inside a binding wall and the chain's statistics. Times are processor seconds.
"""

import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pp_bounded import BoundedMALA, InexactWarning
from pp_bounded.models import CNN, ResNet18, as_model
from pp_bounded.models._jax.layer_scale import layer_region

NETS = {"CNN": (CNN, 20, 5), "ResNet18": (ResNet18, 4, 3)}
"""Each with its steps per trajectory and its number of rounds."""


def seconds(run: Callable[[], Any]) -> float:
    begin = time.process_time()
    jax.block_until_ready(run())
    return time.process_time() - begin


def compare(name: str) -> None:
    net, steps, rounds = NETS[name]
    key, rng = jax.random.key(0), np.random.default_rng(0)
    data = (jnp.asarray(rng.random((1024, 28, 28, 1), np.float32)), jnp.arange(1024) % 10)
    model = as_model(net(key=key), batch_size=64)
    with warnings.catch_warnings(category=InexactWarning, action="ignore"):
        kernel = BoundedMALA(
            model, center=model.weights, beta=1e-5, region="ellipsoid", correction="none",
            curvature={site: np.full(w.shape, 0.1) for site, w in model.weights.items()},
            step_size=1e-5, num_steps=steps,
        )  # fmt: skip
    state = kernel.init(key, 0, None, data)
    density = kernel._density(state, data, {})

    @jax.jit
    def gradients(density: Any, position: jax.Array) -> jax.Array:
        def descend(number: jax.Array, position: jax.Array) -> jax.Array:
            rows = density.batch(jax.random.fold_in(key, number))
            return position - 1e-12 * density.estimate(position, rows).gradient

        return jax.lax.fori_loop(0, steps, descend, position)

    step = jax.jit(kernel._step)
    states = {"a diagonal region": state}
    if name == "CNN":
        shape, _ = layer_region(model, model.mode, data[0], key, None)
        region = state.region._replace(shape=shape)
        states["the layers' region"] = replace(state, region=region, metric=shape)
    runs = [partial(gradients, density, state.region.center)]
    runs += [partial(step, density, one) for one in states.values()]
    for after in jax.block_until_ready([run() for run in runs])[1:]:
        assert after.num_gradients == steps
        assert after.num_reflections > 0
    times = np.array([[seconds(run) / steps for run in runs] for _ in range(rounds)])
    print(f"{name}: a gradient takes {1e3 * np.median(times[:, 0]):.1f} ms")
    for region, ratio in zip(states, np.median(times[:, 1:] / times[:, :1], axis=0), strict=True):
        print(f"  a step in {region} takes {ratio:.2f} times that", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or NETS:
        compare(name)
