"""The methods that the lbMALA paper compares, behind one call."""

import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax

from pp_bounded._arguments import one_of, positive, whole
from pp_bounded._io.inference_data import InferenceData
from pp_bounded._memory import check_fits
from pp_bounded._sampler.options import InexactWarning
from pp_bounded.models._jax.checks import check_key
from pp_bounded.models._jax.model import NetModel
from pp_bounded.models._jax.pipeline import sample_net
from pp_bounded.models._jax.training import OptaxDescent, fine_tune
from pp_bounded.models._net.mode import Mode
from pp_bounded.models._pipeline.modes import Modes
from pp_bounded.models._pipeline.recipes import BATCH_SIZE, PRESETS
from pp_bounded.models._pipeline.sampling import only_for_chains

from .dropout import dropout
from .laplace import fixed_noise, laplace
from .swag import swag
from .task import Task, mixture

_PAPER, _OURS = PRESETS["paper"], PRESETS["steady"]


def _modes_alone(task: Task) -> InferenceData:
    return mixture([[mode] for mode in task.modes()])


def _sampled(task: Task, num_samples: int, **options: Any) -> InferenceData:
    """``num_draws`` evenly spaced states of a chain in each mode."""
    thinning = whole("num_samples", num_samples, task.num_draws) // task.num_draws
    return sample_net(
        task.model, task.data, key=task.method_key(0), modes=task.modes(), thinning=thinning,
        num_samples=thinning * task.num_draws, progress_bar=task.progress_bar, **options,
    )  # fmt: skip


def _tuned(task: Task, idata: InferenceData, epochs: float) -> InferenceData:
    return fine_tune(
        task.model, idata, task.data, key=task.method_key(1), num_draws=task.num_draws,
        epochs=epochs, progress_bar=task.progress_bar, **_PAPER.fine_tuning,
    )  # fmt: skip


def _algorithm_1(
    settings: dict[str, Any],
    task: Task,
    *,
    num_warmup: int = _PAPER.num_warmup,
    num_samples: int = _PAPER.num_samples,
    fine_tune_epochs: float = _PAPER.fine_tune_epochs,
) -> InferenceData:
    positive("fine_tune_epochs", fine_tune_epochs, "To leave that stage out, call sample_net.")
    with warnings.catch_warnings():
        # Whoever names the paper's method wants it as it is. The result is marked inexact.
        warnings.simplefilter("ignore", InexactWarning)
        options = {"preset": "paper", "num_warmup": num_warmup, "fine_tune_epochs": 0, **settings}
        idata = _sampled(task, num_samples, **options)
    return _tuned(task, idata, fine_tune_epochs)


def _fine_tuning_alone(
    task: Task, *, fine_tune_epochs: float = _PAPER.fine_tune_epochs
) -> InferenceData:
    positive("fine_tune_epochs", fine_tune_epochs, "The paper's is 10.")
    copies = mixture([[mode] * task.num_draws for mode in task.modes()])
    return _tuned(task, copies, fine_tune_epochs)


def _our_recipe(task: Task, **options: Any) -> InferenceData:
    """The cycles, whose first draw is the mode; or the steady chain, if the options are its own."""
    if clash := sorted({"thinning", "preset"} & set(options)):
        raise TypeError(
            f'method="bounded_mala" sets {clash} itself. Give num_draws, or call sample_net.'
        )
    if only_for_chains(options):
        return _sampled(task, **{"num_samples": _OURS.num_samples} | options)
    if "cycles" not in options:
        options["cycles"] = whole("num_draws", task.num_draws, 2) - 1
    return sample_net(
        task.model, task.data, key=task.method_key(0), modes=task.modes(),
        progress_bar=task.progress_bar, **options,
    )  # fmt: skip


class _Method(NamedTuple):
    """``draws`` is for each mode; None if the modes are the draws.

    A method that ``needs_several`` nets trains them even if it is given a trained one.
    """

    fit: Callable[..., InferenceData]
    modes: int
    draws: int | None
    needs_several: bool = False


_METHODS = {
    "map": _Method(_modes_alone, 1, None),
    "ensemble": _Method(_modes_alone, 5, None, needs_several=True),
    "dropout": _Method(dropout, 1, 30),
    "swag": _Method(swag, 1, 30),
    "multiswag": _Method(swag, 5, 10, needs_several=True),
    "laplace": _Method(laplace, 5, 10),
    "laplace_fixed": _Method(fixed_noise, 5, 10),
    # Without a wall nothing needs the curvature.
    "mala": _Method(partial(_algorithm_1, {"radius": math.inf, "curvature": 1.0}), 1, 5),
    "lbmala_paper": _Method(partial(_algorithm_1, {}), 1, 5),
    "bounded_mala": _Method(_our_recipe, _OURS.modes, 3),
    "fine_tuned": _Method(_fine_tuning_alone, 1, 5),
}


def fit_posterior(
    model: NetModel,
    x: Any,
    y: Any = None,
    *,
    method: str,
    key: jax.Array,
    sample_weight: Any = None,
    modes: int | Mode | Sequence[Mode] | None = None,
    epochs: float | None = None,
    num_draws: int | None = None,
    progress_bar: bool = True,
    **options: Any,
) -> InferenceData:
    """Draws of a net's weights by one of the benchmark's methods, with a chain for each mode.

    Args:
        model: From :func:`as_model`. Without a ``batch_size``, batches have 64 rows.
        x: The training inputs, one in each row.
        y: Their targets.
        method: ``"map"``, ``"ensemble"``, ``"dropout"``, ``"swag"``, ``"multiswag"``,
            ``"laplace"``, ``"laplace_fixed"``, ``"mala"``, ``"lbmala_paper"``,
            ``"bounded_mala"`` or ``"fine_tuned"``.
        key: The random key. Under the same key, methods train the same modes.
        sample_weight: How much each row counts.
        modes: How many nets to train, or modes that are trained already, which methods can share.
            By default the net's own weights if they are trained, but ``"ensemble"`` and
            ``"multiswag"`` train five. Dropout has to train, and goes on from given modes.
        epochs: Of training, for each mode; by default as for :func:`train`.
        num_draws: For each mode.
        progress_bar: Whether to show progress.
        **options: The method's own, which the guide to nets lists.

    Example:
        >>> import numpy as np
        >>> from pp_bounded.models import MLP, as_model
        >>> model, key = as_model(MLP([1, 2], key=jax.random.key(0))), jax.random.key(1)
        >>> idata = fit_posterior(
        ...     model, np.ones((4, 1)), [0, 1, 0, 1], method="laplace_fixed", key=key,
        ...     modes=model.mode, num_draws=3,
        ... )
        >>> idata["posterior"]["output.bias"].shape
        (1, 3, 2)
    """
    NetModel._require(model)
    check_key(key)
    one_of("method", method, tuple(_METHODS))
    chosen = _METHODS[method]
    _check_options(method, chosen.fit, options)
    if num_draws is not None and chosen.draws is None:
        raise ValueError(f"{method!r} has one draw for each mode. Drop num_draws, and set modes.")
    num_draws = whole("num_draws", (chosen.draws or 1) if num_draws is None else num_draws)
    model = model if model.batch_size else model._with(batch_size=BATCH_SIZE)
    data = model._labelled(x, y, "The training data", sample_weight)
    model._check_net(data)

    if modes is None and not chosen.needs_several:
        wanted = Modes.by_default(model, data, chosen.modes, OptaxDescent, key)
    else:
        wanted = Modes.of(model, chosen.modes if modes is None else modes)
    count = len(wanted.given)
    if count > 1 and method in ("map", "swag"):
        several = "ensemble" if method == "map" else "multiswag"
        raise ValueError(f"{method!r} takes one mode. For {count}, choose {several!r}.")
    wanted.check_epochs(None if method == "dropout" else epochs)
    size = sum(value.nbytes for value in model.weights.values())
    # Twice, because joining the draws copies them.
    what = f"Keeping {count * num_draws:,} draws"
    check_fits(2 * count * num_draws * size, what, "Lower num_draws, or modes.")
    return chosen.fit(Task(model, data, key, wanted, epochs, num_draws, progress_bar), **options)


def _check_options(method: str, fit: Callable[..., Any], options: dict[str, Any]) -> None:
    parameters = inspect.signature(fit).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    if unknown := sorted(set(options) - set(known)):
        raise TypeError(f"{method!r} has no option {unknown}. It has {known or 'none'}.")
