"""A saved run as a function of new inputs: what the back ends share."""

import importlib
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pp_bounded._io import netcdf
from pp_bounded._io.atomic import PathLike
from pp_bounded._io.labels import DRAWS
from pp_bounded._memory import check_fits
from pp_bounded._sampler.scale import Namespace
from pp_bounded.evaluation._draws import draw_weights
from pp_bounded.evaluation._ood import Threshold

from .storage import Groups, likelihood_of, members_of, read_result


class Prediction(NamedTuple):
    """The mixture's prediction, with a row for each input.

    Attributes:
        mean: The class probabilities, or a regression's mean.
        total: The predictive entropy in nats, or a regression's variance.
        aleatoric: The part of it that each draw has by itself.
        epistemic: The part that comes from the draws' disagreement.
        flagged: Whether the input's score is above the saved threshold, or is NaN. None if no
            threshold was saved.
    """

    mean: Any
    total: Any
    aleatoric: Any
    epistemic: Any
    flagged: Any


@dataclass(frozen=True)
class SavedNet:
    """What a file holds of a net.

    ``weights`` and ``shares`` have the leading axes (chain, draw), and ``frozen`` has (chain,).
    Where each draw has frozen arrays of its own, it counts as a chain.
    """

    path: PathLike
    weights: dict[str, np.ndarray]
    frozen: dict[str, np.ndarray]
    shares: np.ndarray
    likelihood: str | None
    sigma: float | None
    threshold: Threshold | None
    score: str

    def check_likelihood(self, model: Any) -> None:
        """Refuse a model with another likelihood; for None, a file that does not name its own."""
        saved = {"likelihood": self.likelihood, "sigma": self.sigma}
        if model is None and self.likelihood in (None, "custom"):
            cause = "a likelihood of your own" if self.likelihood else "no model=, so no likelihood"
            raise ValueError(
                f"{self.path} was saved with {cause}. Give as_model(net, likelihood=…) as the net."
            )
        if model is not None and self.likelihood and likelihood_of(model) != saved:
            raise ValueError(
                f"{self.path} was saved with {saved}, but the model has {likelihood_of(model)}. "
                "Give the model that was sampled."
            )


def load_predictor(
    path: PathLike, net: Any, params: Any = None, *, member: str | None = None
) -> Any:
    """A function from a batch of inputs to the saved mixture's prediction.

    The prediction is a named tuple of ``mean``, ``total``, ``aleatoric``, ``epistemic`` and
    ``flagged``. For a JAX net the function is compiled, and can be used under ``jax.jit``, ``vmap``
    and ``grad``. For a torch net it is a ``torch.nn.Module``. Either has the saved ``threshold``.

    Args:
        path: A file from :func:`save`.
        net: The architecture that was sampled, with any weights, as for ``as_model``. If the file
            was saved without ``model``, or has a likelihood of your own, the model itself.
        params: For a net that is a function, as for ``as_model``.
        member: Which member, if the file holds a credal set.
    """
    torch = sys.modules.get("torch")
    is_torch = type(net).__module__.startswith("pp_bounded.models.torch.") or (
        torch is not None and isinstance(net, torch.nn.Module)
    )
    if is_torch and params is not None:
        raise TypeError("A torch module holds its own weights: leave params out.")
    contents = read_result(path)
    try:
        saved = _saved_net(path, _chosen(path, contents, member), contents.header)
    finally:
        netcdf.close(contents.groups)
    if is_torch:
        return importlib.import_module("pp_bounded.models.torch._predictor").predictor_of(
            net, saved
        )
    from pp_bounded.models._jax.predictor import predictor_of

    return predictor_of(net, params, saved)


def mixture_prediction(
    xp: Namespace, outputs: dict[str, Any], shares: Any, threshold: Threshold | None, score: str
) -> Prediction:
    """Join each draw's ``probs``, or ``mu`` and ``sigma``, laid out (chain, draw, input, …)."""

    def average(values: Any) -> Any:
        spread = xp.reshape(shares, (*shares.shape, *[1] * (values.ndim - 2)))
        return xp.sum(spread * values, axis=(0, 1))

    def entropy(probs: Any) -> Any:
        return -xp.sum(probs * xp.log(xp.where(probs > 0, probs, xp.ones_like(probs))), axis=-1)

    if "probs" in outputs:
        mean = average(outputs["probs"])
        # In float32 the shares sum to just over one, and a sure input's entropy would be negative.
        mean = mean / xp.sum(mean, axis=-1, keepdims=True)
        total = entropy(mean)
        aleatoric = xp.minimum(average(entropy(outputs["probs"])), total)
        epistemic = total - aleatoric
    else:
        mean, aleatoric = average(outputs["mu"]), average(outputs["sigma"] ** 2)
        epistemic = average((outputs["mu"] - mean) ** 2)
        total = aleatoric + epistemic
    prediction = Prediction(mean, total, aleatoric, epistemic, None)
    if threshold is None:
        return prediction
    scores = getattr(prediction, score)
    if scores.ndim > 1:
        scores = xp.sum(scores, axis=tuple(range(1, scores.ndim)))
    return prediction._replace(flagged=~(scores <= threshold.value))


def _chosen(path: PathLike, contents: netcdf.Contents, member: str | None) -> Groups:
    if contents.header["kind"] == "estimator":
        raise ValueError(f"{path} holds an estimator, which has its own net. Use load.")
    if contents.header["kind"] != "credal set":
        if member is not None:
            raise ValueError(f"{path} holds no credal set. Leave member out.")
        return contents.groups
    members = members_of(contents)
    if member not in members:
        raise ValueError(f"{path} holds a credal set. Give one of {list(members)} as member.")
    return members[member]


def _saved_net(path: PathLike, groups: Groups, header: dict[str, Any]) -> SavedNet:
    if "posterior" not in groups:
        raise ValueError(f"{path} has no posterior group. Keep the weights when sampling.")
    model = header.get("model", {})
    posterior, frozen = groups["posterior"], groups.get("frozen", xr.Dataset())
    posterior = posterior[model.get("sites", list(posterior))]
    remedy = "Save fewer draws, as in idata.isel(draw=slice(None, None, 10))."
    check_fits(2 * (posterior.nbytes + frozen.nbytes), f"The weights in {path}", remedy)
    # The posterior may be a selection from the run.
    frozen = frozen.sel({dim: posterior[dim].values for dim in DRAWS if dim in frozen.coords})
    shares, lead = draw_weights(posterior), DRAWS if "draw" in frozen.dims else DRAWS[:1]
    weights = {str(k): v.transpose(*DRAWS, ...).values for k, v in posterior.items()}
    fixed = {}
    for name, array in frozen.items():
        sizes = {dim: posterior.sizes[dim] for dim in lead} | dict(array.sizes)
        values = array.variable.set_dims(sizes).values
        fixed[str(name)] = values.reshape(-1, *values.shape[len(lead) :])
    if lead == DRAWS:
        weights = {k: v.reshape(-1, 1, *v.shape[2:]) for k, v in weights.items()}
        shares = shares.reshape(-1, 1)
    threshold = Threshold(**header["threshold"]) if "threshold" in header else None
    likelihood, sigma = model.get("likelihood"), model.get("sigma")
    score = header.get("score", "total")
    return SavedNet(path, weights, fixed, shares, likelihood, sigma, threshold, score)
