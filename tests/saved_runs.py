"""The calls that wrote the files in models/pipeline/saved/."""

import numpy as np

X = np.random.default_rng(0).normal(size=(40, 2)).astype("f4")
Y = (X[:, 0] > 0).astype("i8")
SHORT = {"modes": 2, "epochs": 3, "num_warmup": 2, "num_samples": 4, "thinning": 2, "num_steps": 2}
SHORT |= {"preset": "steady", "predict_at": X[:4], "progress_bar": False}


def jax_net(seed=0):
    import jax

    from pp_bounded.models import MLP

    return MLP([2, 3, 2], key=jax.random.key(seed))


def jax_run(**options):
    import jax

    from pp_bounded.models import as_model, sample_net

    model = as_model(jax_net(), layers="output", batch_size=8)
    return model, sample_net(model, X, Y, key=jax.random.key(0), **SHORT | options)


def torch_net(seed=0, softmax=False):
    import torch
    from torch import nn

    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 2))
    net.register_buffer("order", torch.arange(2))
    return net.append(nn.Softmax(-1)) if softmax else net


def torch_run(softmax=False, **options):
    from pp_bounded.models.torch import as_model, sample_net

    model = as_model(torch_net(softmax=softmax), layers="3", batch_size=8)
    return model, sample_net(model, X, Y, seed=0, **SHORT | options)


TWO_LAYERS = {"low": X[:3].T, "top": X[3:6]}


def two_layers(params, x):
    """The net of format-2-novelty.nc, which has draws of "top" and predictions at 2 * X[:8]."""
    return abs(x @ params["low"]) @ params["top"]


def cycles_run(**options):
    import jax

    from pp_bounded.models import as_model, sample_net

    model, sizes = as_model(jax_net(), batch_size=8), {"modes": 2, "cycles": 2, "cycle_epochs": 10}
    sizes["epochs"] = 3
    return sample_net(
        model, X, Y, key=jax.random.key(0), held_out=(-X, 1 - Y), progress_bar=False,
        **sizes | options,
    )  # fmt: skip
