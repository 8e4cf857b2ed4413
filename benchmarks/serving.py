"""The size of a saved mixture, the time to load it, and its latency for one input.

    taskset -c 0 python benchmarks/serving.py

Times are CPU time on one core. The draws are random numbers: no figure depends on their values.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr

from pp_bounded import evaluation as ev
from pp_bounded._io.labels import DRAWS, Labels
from pp_bounded.models import CNN, MLP, as_model, load_predictor, save

CHAINS, KEPT, REPEATS = 5, 10, 15


def timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    began = time.process_time()
    return jax.block_until_ready(function(*args, **kwargs)), time.process_time() - began


def row(name: str, net: Any, shape: tuple[int, ...], folder: Path) -> str:
    rng, model, path = np.random.default_rng(0), as_model(net), folder / f"{name}.nc"
    draws = {
        site: 0.05 * rng.standard_normal((CHAINS, KEPT, *value.shape), "f4")
        for site, value in model.weights.items()
    }
    idata = xr.DataTree.from_dict({"posterior": Labels().dataset(draws, DRAWS)})
    threshold = ev.ood_threshold(rng.random(99))
    _, saving = timed(save, idata, path, model=model, threshold=threshold, score="total")
    predictor, loading = timed(load_predictor, path, net)
    x = rng.random((1, *shape), "f4")
    _, first = timed(predictor, x)
    # The same code on one draw, side by side.
    save(idata.isel(chain=[0], draw=[0]), folder / f"{name}-one.nc", model=model)
    single = load_predictor(folder / f"{name}-one.nc", net)
    single(x)
    pairs = [[timed(one, x)[1] for one in (predictor, single)] for _ in range(REPEATS)]
    mixture, one = (1e3 * statistics.median(times) for times in zip(*pairs, strict=True))
    weights = sum(value.size for value in model.weights.values())
    return (
        f"| {name} | {weights:,} | {path.stat().st_size / 1e6:.2f} | {saving:.2f} | {loading:.2f} "
        f"| {first:.1f} | {mixture:.2f} | {one:.2f} |"
    )


def main() -> None:
    key = jax.random.key(0)
    nets = {"MLP": (MLP([64, 32, 10], key=key), (64,)), "CNN": (CNN(key=key), (28, 28, 1))}
    print(f"{CHAINS} chains of {KEPT} draws, JAX {jax.__version__}")
    print(
        "| Net | Weights | File, MB | Save, s | Load, s | First call, s | One input, ms "
        "| With one draw, ms |"
    )
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name, (net, shape) in nets.items():
            print(row(name, net, shape, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
