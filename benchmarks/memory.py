"""Peak memory of sampling and prediction. Each case runs in a process of its own (Linux)."""

import resource
import subprocess
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from numpyro.infer import MCMC

from pp_bounded import BoundedMALA
from pp_bounded.models import CNN, ResNet18, as_model, predict, sample_net

KEY = jax.random.key(0)


def images(count: int) -> np.ndarray:
    return np.random.default_rng(0).random((count, 28, 28, 1), np.float32)


def gaussian(size: int) -> int:
    """The default kernel, mode search and warm-up included, keeping two draws."""
    kernel = BoundedMALA(potential_fn=lambda x: 0.5 * jnp.sum((x - 1) ** 2), beta=2, num_steps=1)
    mcmc = MCMC(kernel, num_warmup=50, num_samples=10, thinning=5, progress_bar=False)
    mcmc.run(KEY, init_params=jnp.zeros(size))
    return int(mcmc.get_samples().block_until_ready().nbytes)


def prediction(draws: int, inputs: int) -> int:
    """The CNN. Returns the bytes of what goes in and what comes out."""
    model, x = as_model(CNN(key=KEY)), images(inputs)
    posterior: dict[str, Any] = {
        name: (
            ["chain", "draw", *(f"{name}_{axis}" for axis in range(value.ndim))],
            np.repeat(np.asarray(value)[None, None], draws, axis=1),
        )
        for name, value in model.weights.items()
    }
    idata = xr.DataTree.from_dict({"posterior": xr.Dataset(posterior)})
    result = predict(model, idata, x, progress_bar=False)
    return int(x.nbytes + result["posterior"].nbytes + result["predictions"].nbytes)


def resnet(draws: int) -> int:
    """Cycles around one checkpoint. Memory does not depend on their length."""
    model, x = as_model(ResNet18(key=KEY)), images(4096)
    y = np.arange(len(x)) % 10
    idata = sample_net(
        model, x, y, key=KEY, modes=model.mode, beta=0.1, cycles=draws - 1, cycle_epochs=0.03,
        progress_bar=False,
    )  # fmt: skip
    result = predict(model, idata, x[:512], progress_bar=False)
    return int(result["posterior"].nbytes)


CASES = {
    "gaussian": [(10**5,), (10**6,), (10**7,)],
    "prediction": [(10, 1000), (100, 1000), (10, 10_000)],
    "resnet": [(10,)],
}

if __name__ == "__main__":
    if sys.argv[2:] and sys.argv[2].isdigit():
        begin = time.perf_counter()
        data = globals()[sys.argv[1]](*map(int, sys.argv[2:]))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(
            f"{' '.join(sys.argv[1:]):<24} peak {peak / 2**20:7,.0f} MiB, without draws, inputs "
            f"and result {(peak - data) / 2**20:7,.0f} MiB, {time.perf_counter() - begin:.0f} s"
        )
    else:
        for name in sys.argv[1:] or CASES:
            for arguments in CASES[name]:
                subprocess.run([sys.executable, __file__, name, *map(str, arguments)], check=True)
