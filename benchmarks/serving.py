"""What a prediction from eight draws costs, in passes of the bare net, for one input and for 256.

Usage: python benchmarks/serving.py [--rows 1 256] [--onnx] [NET ...]

"all" adds the novelty, the flag and the label set. Times are CPU time on one thread, side by side.
The draws are random numbers: no figure depends on their values.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
import xarray as xr
from flax import nnx
from torch import nn

from pp_bounded import evaluation as ev
from pp_bounded import models
from pp_bounded._io.inference_data import DRAWS, Labels
from pp_bounded.models import torch as in_torch

ENCODER, TOKENS, NUM_DRAWS, SECONDS = "sentence-transformers/all-MiniLM-L6-v2", 12, 8, 3.0
RNG, QUIET = np.random.default_rng(0), {"progress_bar": False}


class Case(NamedTuple):
    model: Any
    net: Any
    x: dict[str, Any]


def text(*, adapters: bool) -> Case:
    import peft
    import transformers

    net = transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=30)
    if adapters:
        net = peft.get_peft_model(net, peft.LoraConfig(task_type="SEQ_CLS", r=8))
    ids = torch.randint(1000, 9000, (256, TOKENS))
    model = in_torch.as_model(net, layers=None if adapters else "classifier")
    return Case(model, net.eval(), {"input_ids": ids, "attention_mask": torch.ones_like(ids)})


def torch_cnn() -> Case:
    blocks = [
        nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        for a, b in ((1, 16), (16, 32))
    ]
    net = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(1568, 64), nn.ReLU(), nn.Linear(64, 10))
    return Case(in_torch.as_model(net), net, {"input": torch.rand(256, 1, 28, 28)})


def jax_cnn(layers: str | None) -> Case:
    net = models.CNN(key=jax.random.key(0))
    graph, state = nnx.split(net)
    bare = jax.jit(lambda state, x: nnx.merge(graph, state)(x))
    x = jax.numpy.asarray(RNG.random((256, 28, 28, 1), np.float32))
    return Case(
        models.as_model(net, layers=layers), partial(bare, nnx.to_pure_dict(state)), {"x": x}
    )


CASES: dict[str, Callable[[], Case]] = {
    "minilm-head": partial(text, adapters=False),
    "minilm-lora": partial(text, adapters=True),
    "torch-cnn": torch_cnn,
    "jax-cnn-head": partial(jax_cnn, "output"),
    "jax-cnn": partial(jax_cnn, None),
}


def predictors(model: Any, x: dict[str, Any]) -> list[Any]:
    draws = {
        site: np.asarray(value) + 0.01 * RNG.standard_normal((1, NUM_DRAWS, *value.shape), "f4")
        for site, value in model.weights.items()
    }
    idata = xr.DataTree.from_dict({"posterior": Labels().dataset(draws, DRAWS)})
    few = {name: values[:64] for name, values in x.items()}
    fitted = models.fit_novelty(model, idata, few, **QUIET)
    rules = {"threshold": ev.Threshold(3.0, 0.05, "novelty")}
    rules["conformal"] = ev.Conformal("classification", 0.9, 0.9, 100)
    return [models.as_predictor(model, idata), models.as_predictor(model, fitted, **rules)]


def under_onnx_runtime(predictor: Any, x: dict[str, Any]) -> Callable[..., Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        predictor.export_onnx(f"{folder}/net.onnx", **{name: v[:2] for name, v in x.items()})
        session = onnxruntime.InferenceSession(f"{folder}/net.onnx", options)
    return lambda **batch: session.run(None, {name: v.numpy() for name, v in batch.items()})


def seconds(functions: list[Any], batch: dict[str, Any]) -> list[float]:
    """The medians of rounds in which each has its turn. The first round compiles."""
    rounds: list[list[float]] = []
    while len(rounds) < 2 or sum(map(sum, rounds[1:])) < SECONDS:
        rounds.append([])
        for function in functions:
            began = time.process_time()
            jax.block_until_ready(function(**batch))
            rounds[-1].append(time.process_time() - began)
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 256])
    parser.add_argument("--onnx", action="store_true", help="time torch's exported files too")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{'net':<14}{'rows':>5}{'bare, ms':>10}{'prediction':>12}{'all':>8}{'all, ONNX':>11}")
    for name in args.nets:
        model, net, x = CASES[name]()
        functions = [net, *predictors(model, x)]
        if args.onnx and isinstance(net, nn.Module):
            functions.append(under_onnx_runtime(functions[-1], x))
        for rows in args.rows:
            bare, *ours = seconds(functions, {key: values[:rows] for key, values in x.items()})
            ratios = (f"{one / bare:>{n}.2f}" for one, n in zip(ours, (12, 8, 11), strict=False))
            print(f"{name:<14}{rows:>5}{1e3 * bare:>10.2f}{''.join(ratios)}", flush=True)


if __name__ == "__main__":
    main()
