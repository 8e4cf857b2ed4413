"""``pp-bounded demo``: a small net's mode, and exact draws without and with a wall.

The prior's sd and the radius were chosen on rows that are never among the test digits.
"""

import argparse
import itertools
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure
from numpyro.infer import MCMC
from sklearn.datasets import load_digits

from pp_bounded import BoundedMALA, diagnose, to_inference_data
from pp_bounded import evaluation as ev
from pp_bounded._io.inference_data import InferenceData
from pp_bounded.models import MLP, GaussianPrior, Mode, as_model, predict, train

PRIOR_SD = 10.0
REACH = 0.5
"""The radius, as a share of the length of the mode's weights."""

MODE, UNBOUNDED, BOUNDED = "the mode", "unbounded draws", "bounded draws"
_FOLDER, _DATA, _FIGURE = "pp-bounded-demo", "digits.nc", "digits.png"


class Comparison(NamedTuple):
    """Each run has its predictions. Distances are from the mode, in units of its length."""

    runs: dict[str, InferenceData]
    distances: dict[str, np.ndarray]


def run(args: argparse.Namespace) -> None:
    out = _folder(args.out)
    print("Sampling a net on handwritten digits, without and with a wall.", flush=True)
    images, labels = load_digits(return_X_y=True)
    # The test digits are always the same. The seed chooses among the others.
    others, test = np.split(np.random.default_rng(100).permutation(len(labels)), [900])
    rows = np.random.default_rng(args.seed).permutation(others)[:300]
    comparison = compare(images[rows] / 16, labels[rows], images[test] / 16, args.seed)
    comparison.runs[BOUNDED].to_netcdf(str(out / _DATA), engine="h5netcdf")
    print(f"\nTrained on {len(rows)} digits under a vague prior, and tested on {len(test)} others.")
    print(report(labels[test], comparison))
    figure(labels[test], comparison).savefig(out / _FIGURE, dpi=110)
    print(f"\nSaved {out / _DATA} and {out / _FIGURE}.")


def _folder(out: Path | None) -> Path:
    """A folder that can be written to and holds no earlier results, found before any work."""

    def taken(folder: Path) -> bool:
        return any((folder / name).exists() for name in (_DATA, _FIGURE))

    if out is None:
        names = itertools.chain([_FOLDER], (f"{_FOLDER}-{n}" for n in itertools.count(2)))
        out = next(folder for folder in map(Path, names) if not taken(folder))
    elif taken(out):
        raise FileExistsError(f"{out} holds results already. Move them, or choose another --out.")
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise OSError(f"Cannot write to {out}: {error.strerror}. Choose another --out.") from error
    return out


def compare(x: np.ndarray, y: np.ndarray, inputs: np.ndarray, seed: int) -> Comparison:
    net_key, chain_key = jax.random.split(jax.random.key(seed))
    model = as_model(
        MLP([64, 32, 10], key=net_key, activation="tanh"), prior=GaussianPrior(PRIOR_SD)
    )
    mode: Mode = train(model, x, y, key=net_key, learning_rate=0.02)
    length = float(np.sqrt(sum(np.sum(np.square(w)) for w in mode.weights.values())))

    runs, distances = {MODE: predict(model, mode, inputs, progress_bar=False)}, {}
    for name, radius in {UNBOUNDED: np.inf, BOUNDED: REACH * length}.items():
        kernel = BoundedMALA(
            model, center=mode.weights, radius=radius, curvature=1.0, num_steps=60,
            adapt_mass_matrix=False,
        )  # fmt: skip
        mcmc = MCMC(kernel, num_warmup=200, num_samples=400, thinning=4)
        mcmc.run(chain_key, x, y)
        runs[name] = predict(model, to_inference_data(mcmc), inputs, progress_bar=False)
        moves = (np.asarray(v - mode.weights[site]) for site, v in mcmc.get_samples().items())
        distances[name] = np.sqrt(sum((m**2).reshape(len(m), -1).sum(1) for m in moves)) / length
    return Comparison(runs, distances)


def report(labels: np.ndarray, comparison: Comparison) -> str:
    lines = [f"\n{'':<16}{'accuracy':>10}{'NLL':>8}{'distance from the mode':>25}"]
    for name, idata in comparison.runs.items():
        fit = ev.classification_metrics(idata, labels)
        distance = np.mean(comparison.distances.get(name, 0))
        lines.append(f"{name:<16}{fit.accuracy:>10.3f}{fit.nll:>8.3f}{distance:>25.1f}")
    near_wall = diagnose(comparison.runs[BOUNDED]).near_wall
    lines += [
        "\nNLL is the negative log likelihood of the true labels, so lower is better.",
        "Distances are in lengths of the mode's weights.",
        f"{near_wall:.0%} of the bounded draws lie in the outer tenth of the radius.",
    ]
    return "\n".join(lines)


def figure(labels: np.ndarray, comparison: Comparison) -> Figure:
    result = Figure(figsize=(12, 3.6), layout="constrained")
    left, middle, right = result.subplots(1, 3)
    colors = {MODE: "0.4", UNBOUNDED: "C1", BOUNDED: "C0"}
    for name, distances in comparison.distances.items():
        left.semilogy(distances, color=colors[name], label=name)
        probs = comparison.runs[name]["predictions"]["probs"].values[0]
        running = probs[:, np.arange(len(labels)), labels].astype(float).cumsum(axis=0)
        counts = np.arange(1, len(probs) + 1)
        nll = -np.log(np.maximum(running / counts[:, None], 1e-300)).mean(axis=1)
        middle.loglog(counts, nll, color=colors[name], label=name)
    left.axhline(REACH, color="k", linestyle=":", label="the wall")
    left.set(title="Where the draws lie", xlabel="draw", ylabel="distance from the mode")
    left.legend()

    fits = {
        name: ev.classification_metrics(idata, labels) for name, idata in comparison.runs.items()
    }
    middle.axhline(fits[MODE].nll, color=colors[MODE], label=MODE)
    middle.set(title="Averaging more draws", xlabel="number of draws", ylabel="test NLL")
    middle.legend()
    middle.set_yticks([0.2, 0.5, 1, 2, 5], ["0.2", "0.5", "1", "2", "5"])
    middle.tick_params(which="minor", labelleft=False)
    middle.xaxis.set_major_formatter("{x:g}")
    left.yaxis.set_major_formatter("{x:g}")
    # Unbounded draws may all rule out a true label, which gives an infinite NLL.
    heights = [fit.nll for fit in fits.values()]
    names = [name.replace(" draws", "\ndraws") for name in fits]
    bars = right.bar(names, np.nan_to_num(heights, posinf=1), color=list(colors.values()))
    right.bar_label(bars, [f"{height:.3f}" for height in heights])
    right.set_title("Test NLL, lower is better")
    right.margins(y=0.1)
    return result
