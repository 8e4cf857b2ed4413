"""A Bayesian MLP on scikit-learn's digits, with two classes that it never sees."""

from typing import NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure
from numpyro.infer import MCMC
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from pp_bounded import BoundedMALA, diagnose, to_inference_data
from pp_bounded import evaluation as ev
from pp_bounded._io.inference_data import InferenceData
from pp_bounded.models import MLP, Mode, as_model, predict

KNOWN = 8


class Digits(NamedTuple):
    """``inputs`` holds the test digits, whose labels are ``test_y``, and then the 8s and 9s."""

    x: np.ndarray
    y: np.ndarray
    inputs: np.ndarray
    test_y: np.ndarray


def split_digits(seed: int) -> Digits:
    images, labels = load_digits(return_X_y=True)
    images, known = images / 16, labels < KNOWN
    x, test_x, y, test_y = train_test_split(
        images[known], labels[known], test_size=0.25, stratify=labels[known], random_state=seed
    )
    return Digits(x, y, np.concatenate([test_x, images[~known]]), test_y)


def sample(digits: Digits, seed: int) -> tuple[InferenceData, np.ndarray]:
    """The run with its predictions, and the predictions of the mode alone."""
    net_key, chain_key = jax.random.split(jax.random.key(seed))
    model = as_model(MLP([64, 10, KNOWN], key=net_key, activation="tanh"))
    mcmc = MCMC(BoundedMALA(model), num_warmup=200, num_samples=400)
    mcmc.run(chain_key, digits.x, digits.y)

    idata = predict(model, to_inference_data(mcmc), digits.inputs, progress_bar=False)
    mode = Mode({name: idata["center"][name].values[0] for name in model.weights}, {})
    at_mode = predict(model, mode, digits.inputs, progress_bar=False)
    return idata, at_mode["predictions"]["probs"].values


def _entropies(digits: Digits, probs: np.ndarray) -> list[np.ndarray]:
    return np.split(ev.entropy(probs)["total"].values, [len(digits.test_y)])


def report(digits: Digits, idata: InferenceData, mode_probs: np.ndarray) -> str:
    count = len(digits.test_y)
    lines = [
        f"\nTrained on {len(digits.y)} digits from 0 to {KNOWN - 1}. Tested on {count} more, "
        f"and on {len(digits.inputs) - count} held-out 8s and 9s.\n",
        f"{'':<16}{'accuracy':>10}{'NLL':>8}{'entropy AUC':>14}",
    ]
    for name, probs in [
        ("BoundedMALA", idata["predictions"]["probs"].values),
        ("its mode alone", mode_probs),
    ]:
        fit = ev.classification_metrics(probs[:, :, :count], digits.test_y)
        auc = ev.ood_auc(*_entropies(digits, probs))
        lines.append(f"{name:<16}{fit.accuracy:>10.3f}{fit.nll:>8.3f}{auc:>14.3f}")
    ess = float(ev.convergence(idata)["ess"].median())
    closing = (
        "\nHidden units can trade places, so a net's weights mix far more slowly than its "
        f"predictions.\nThe predictions have a median effective sample size of {ess:.0f}."
    )
    return "\n".join([*lines, "", str(diagnose(idata)), closing])


def figure(digits: Digits, idata: InferenceData) -> Figure:
    inside, outside = _entropies(digits, idata["predictions"]["probs"].values)
    result = Figure(figsize=(12, 3.6), layout="constrained")
    left, middle, right = result.subplots(1, 3)
    ev.plot_entropy(inside, {"held-out 8s and 9s": outside}, ax=left).set_title(
        "Predictive entropy"
    )
    ev.plot_roc(inside, outside, ax=middle).set_title("Telling the held-out digits apart")
    ev.plot_radial_profile(idata, ax=right).set_title("Where the draws lie")
    return result
