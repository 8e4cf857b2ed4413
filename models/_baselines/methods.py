"""The methods that the lbMALA paper compares, behind one call."""

import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax

from pp_bounded import InexactWarning
from pp_bounded._arguments import one_of, positive, whole
from pp_bounded._io.inference_data import InferenceData
from pp_bounded._memory import check_fits
from pp_bounded.models._jax.model import NetModel
from pp_bounded.models._net.labelled import fitted_to
from pp_bounded.models._net.mode import Mode
from pp_bounded.models._pipeline.markov import Paper
from pp_bounded.models._pipeline.modes import Modes
from pp_bounded.models._pipeline.sampling import sample_net
from pp_bounded.models._pipeline.training import fine_tune

from .dropout import dropout
from .laplace import fixed_noise, laplace
from .swag import swag
from .task import Task, mixture


def _modes_alone(task: Task) -> InferenceData:
    return mixture([[mode] for mode in task.modes()])


def _sampled(task: Task, **options: Any) -> InferenceData:
    return sample_net(
        task.model, task.data, seed=task.seed(0), modes=task.modes(),
        progress_bar=task.progress_bar, **options,
    )  # fmt: skip


def _algorithm_1(
    settings: dict[str, Any],
    task: Task,
    *,
    num_warmup: int = Paper.num_warmup,
    num_samples: int = Paper.num_samples,
    fine_tune_epochs: float = 10,
) -> InferenceData:
    """``num_draws`` evenly spaced states of a chain in each mode, each fine-tuned."""
    positive("fine_tune_epochs", fine_tune_epochs, "To leave that stage out, call sample_net.")
    thinning = whole("num_samples", num_samples, task.num_draws) // task.num_draws
    # Whoever names the paper's method wants it as it is. The result is marked inexact.
    with warnings.catch_warnings(action="ignore", category=InexactWarning):
        return _sampled(
            task, preset="paper", num_warmup=num_warmup, num_samples=thinning * task.num_draws,
            thinning=thinning, fine_tune_epochs=fine_tune_epochs, **settings,
        )  # fmt: skip


def _fine_tuning_alone(task: Task, *, fine_tune_epochs: float = 10) -> InferenceData:
    positive("fine_tune_epochs", fine_tune_epochs, "The paper's is 10.")
    copies = mixture([[mode] * task.num_draws for mode in task.modes()])
    return fine_tune(
        task.model, copies, task.data, seed=task.seed(0), num_draws=task.num_draws,
        epochs=fine_tune_epochs, optimizer=Paper.fine_tuning.optimizer,
        progress_bar=task.progress_bar,
    )  # fmt: skip


def _our_recipe(task: Task, **options: Any) -> InferenceData:
    """The cycles, whose first draw is the mode. Modes that were trained here get the wide wall."""
    if clash := sorted({"thinning", "preset"} & set(options)):
        raise TypeError(
            f'method="bounded_mala" sets {clash} itself. Give num_draws, or call sample_net.'
        )
    if "cycles" not in options:
        options["cycles"] = whole("num_draws", task.num_draws, 2) - 1
    if task.wanted.are_fresh and not {"beta", "radius", "held_out"} & set(options):
        options["beta"] = 1.0
    return _sampled(task, **options)


class _Method(NamedTuple):
    """``draws`` is for each mode; None if the modes are the draws.

    A method with a number of ``modes`` trains those even if it is given a trained net.
    """

    fit: Callable[..., InferenceData]
    draws: int | None
    modes: int | None = None


_METHODS = {
    "map": _Method(_modes_alone, None),
    "ensemble": _Method(_modes_alone, None, modes=5),
    "dropout": _Method(dropout, 30),
    "swag": _Method(swag, 30),
    "multiswag": _Method(swag, 10, modes=5),
    "laplace": _Method(laplace, 10),
    "laplace_fixed": _Method(fixed_noise, 10),
    # Without a wall nothing needs the curvature.
    "mala": _Method(partial(_algorithm_1, {"radius": math.inf, "curvature": 1.0}), 5),
    "lbmala_paper": _Method(partial(_algorithm_1, {}), 5),
    "bounded_mala": _Method(_our_recipe, 3),
    "fine_tuned": _Method(_fine_tuning_alone, 5),
}


def fit_posterior(
    model: NetModel,
    x: Any,
    y: Any = None,
    *,
    method: str,
    key: jax.Array | None = None,
    seed: int | None = None,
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
        seed: A number in place of the key.
        sample_weight: How much each row counts.
        modes: How many nets to train, or modes that are trained already, which methods can share.
            By default the net's own weights, as for ``sample_net``, but ``"ensemble"`` and
            ``"multiswag"`` train five. Dropout has to train, and goes on from given modes.
        epochs: Of training, for each mode; by default as for :func:`train`.
        num_draws: For each mode.
        progress_bar: Whether to show progress.
        **options: The method's own, which the page on the benchmark lists.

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
    if not isinstance(model, NetModel):
        raise TypeError(f"model must come from as_model(a JAX net); got {type(model).__name__}.")
    one_of("method", method, tuple(_METHODS))
    chosen = _METHODS[method]
    _check_options(method, chosen.fit, options)
    if num_draws is not None and chosen.draws is None:
        raise ValueError(f"{method!r} has one draw for each mode. Drop num_draws, and set modes.")
    num_draws = whole("num_draws", (chosen.draws or 1) if num_draws is None else num_draws)
    with model._seeded(key, seed) as (entropy, _):
        model, data, _ = fitted_to(model, x, y, sample_weight)

    modes = chosen.modes if modes is None else modes
    wanted = Modes.of(model, data, modes, None if method == "dropout" else epochs)
    count = len(wanted.given)
    if count > 1 and method in ("map", "swag"):
        several = "ensemble" if method == "map" else "multiswag"
        raise ValueError(f"{method!r} takes one mode. For {count}, choose {several!r}.")
    size = sum(value.nbytes for value in model.weights.values())
    # Twice, because joining the draws copies them.
    what = f"Keeping {count * num_draws:,} draws"
    check_fits(2 * count * num_draws * size, what, "Lower num_draws, or modes.")
    return chosen.fit(
        Task(model, data, entropy, wanted, epochs, num_draws, progress_bar), **options
    )


def _check_options(method: str, fit: Callable[..., Any], options: dict[str, Any]) -> None:
    parameters = inspect.signature(fit).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    if unknown := sorted(set(options) - set(known)):
        raise TypeError(f"{method!r} has no option {unknown}. It has {known or 'none'}.")
