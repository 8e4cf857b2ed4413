"""Lower and upper expectations and entropies over a credal set, and the decisions they support.

An expectation is linear in the distribution, so over the hull it is extreme at a member.
"""

import warnings
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import entr

from pp_bounded.evaluation._convergence import mean_error
from pp_bounded.evaluation._draws import (
    as_dataset,
    as_draws,
    as_numbers,
    draw_weights,
    epsilon_of,
    groups_of,
    in_order_of,
    labelled,
    read_draws,
    sample_coords,
    template_of,
    weighted_mean,
)
from pp_bounded.evaluation._hdr.dispatch import check_layout
from pp_bounded.evaluation._predictions import mean_probs

from .credal_set import check_same_inputs, members_of
from .union import means_differ

_TOLERANCE = 1e-6  # nats
_BARRIERS = np.append(0.5 ** np.arange(34), np.full(4, 0.5**33))


def credal_expectation(
    members: Any,
    function: Callable[[Any], Any] | None = None,
    *,
    var_name: str | None = None,
    group: str | None = None,
) -> xr.Dataset:
    """The `lower` and `upper` expectation of a function of the draws, or probability of an event.

    `lower_prior` and `upper_prior` name the members that attain them, and `lower_mcse` and
    `upper_mcse` are those members' Monte Carlo errors. `expectation` and `mcse` hold every
    member's, along `prior`. `differs` says whether the members differ by more than those errors;
    where it is false, the gap between the bounds is no sign that the prior matters.

    Args:
        members: a :class:`CredalSet`, or a list or mapping of inference data or draws.
        function: maps the draws of `var_name` to values per draw; true and false make an event.
            Without `var_name` it gets the whole `group` (`posterior` by default), or a member
            that is a single array. Without a function, the bounds are those of the mean.

    >>> members = {"a": [0.0, 1.0, 2.0, 3.0], "b": [2.0, 3.0, 4.0, 5.0]}
    >>> bounds = credal_expectation(members, lambda theta: theta > 2.5)
    >>> float(bounds.lower), float(bounds.upper), bounds.upper_prior.item()
    (0.25, 0.75, 'b')
    """
    draws = {
        name: _apply(function, member, var_name, group)
        for name, member in members_of(members).items()
    }
    check_same_inputs(draws)
    names, inputs = np.array(list(draws)), template_of(next(iter(draws.values())))
    mean = np.array([_mean(own) for own in draws.values()])
    error = np.array([mean_error(own) for own in draws.values()])
    result = {}
    for side, best in (("lower", mean.argmin(0)), ("upper", mean.argmax(0))):
        result[side] = labelled(np.take_along_axis(mean, best[None], 0), inputs)
        result[f"{side}_mcse"] = labelled(np.take_along_axis(error, best[None], 0), inputs)
        result[f"{side}_prior"] = labelled(names[best], inputs)
    result["differs"] = labelled(means_differ(mean, error), inputs)
    each = inputs.expand_dims(prior=names)
    return xr.Dataset(result | {"expectation": labelled(mean, each), "mcse": labelled(error, each)})


def _mean(draws: xr.DataArray) -> np.ndarray:
    """Kept within the draws' range, or rounding could give a probability above one."""
    values = draws.values
    return np.clip(
        weighted_mean(values, draw_weights(draws)), values.min((0, 1)), values.max((0, 1))
    )


def _apply(
    function: Callable[[Any], Any] | None, member: Any, var_name: str | None, group: str | None
) -> xr.DataArray:
    check_layout(member)
    if groups_of(member) is not None and var_name is None:
        member, group = as_dataset(member, group or "posterior"), None
    if function is None:
        return read_draws(member, var_name, group)
    whole = isinstance(member, xr.Dataset) and var_name is None and group is None
    source = member if whole else read_draws(member, var_name, group)
    values = as_draws(function(source), "The function's result")
    if values.shape[:2] != (source.sizes.get("chain", 1), source.sizes["draw"]):
        raise ValueError(
            f"The function must keep the (chain, draw) dimensions, but gave shape {values.shape}."
        )
    # A function that returns a NumPy array has dropped the weights.
    return values.assign_coords(sample_coords(source))


def member_probs(members: Any) -> tuple[np.ndarray, xr.DataArray]:
    """The members' predictive distributions (member, ..., class), and one of them with labels."""
    means = {name: mean_probs(member) for name, member in members_of(members).items()}
    check_same_inputs(means)
    return np.array([mean.values for mean in means.values()]), max(means.values(), key=epsilon_of)


def credal_decision(members: Any, loss: Any) -> xr.Dataset:
    """Each input's `maximal` actions and its `gamma_maximin` action.

    An action is maximal unless one other has a lower expected loss under every member. The
    Γ-maximin action has the least `upper_loss`. `lower_loss` is given too.

    Args:
        members: a :class:`CredalSet`, list or mapping of classifiers' inference data or `probs`.
        loss: a matrix (action, class). A DataArray's `action` labels name the actions.

    >>> members = [[[[0.9, 0.1]]], [[[0.3, 0.7]]]]
    >>> decision = credal_decision(members, [[0, 1], [1, 0], [0.4, 0.4]])
    >>> decision.maximal.values.tolist(), int(decision.gamma_maximin)
    ([True, True, True], 2)
    """
    probs, classes = member_probs(members)
    if isinstance(loss, xr.DataArray) and set(loss.dims) == {"action", "class"}:
        loss = in_order_of(classes, loss).transpose("action", "class")
        have, want = loss.indexes.get("class"), classes.indexes.get("class")
        if have is not None and want is not None and not have.equals(want):
            raise ValueError(f"loss must have the classes {want.tolist()}.")
    matrix = as_numbers(loss, "loss")
    if matrix.ndim != 2 or matrix.shape[1] != probs.shape[-1]:
        raise ValueError(
            f"loss must be a matrix (action, class) with {probs.shape[-1]} columns, "
            f"but has shape {matrix.shape}."
        )
    named = isinstance(loss, xr.DataArray)
    actions = loss[loss.dims[0]].values if named else np.arange(len(matrix))
    expected = probs @ matrix.T
    rounding = 1e-12 * np.abs(matrix).max()
    beaten = np.zeros(expected.shape[1:], dtype=bool)
    for rival in range(len(actions)):
        beaten |= (expected - expected[..., [rival]]).min(0) > rounding
    inputs = template_of(classes, without=["class"])
    each = inputs.expand_dims({"action": actions}, axis=-1)
    return xr.Dataset(
        {
            "maximal": labelled(~beaten, each),
            "gamma_maximin": labelled(actions[expected.max(0).argmin(-1)], inputs),
            "lower_loss": labelled(expected.min(0), each),
            "upper_loss": labelled(expected.max(0), each),
        }
    )


def credal_entropy(members: Any) -> xr.Dataset:
    """Each input's `lower` and `upper` entropy over all mixtures of the members, in nats.

    Entropy is concave, so the lower one belongs to a member and the upper one, in general, to a
    mixture. Their difference measures how much the choice of prior matters.

    >>> bounds = credal_entropy([[[[1.0, 0.0]]], [[[0.0, 1.0]]]])
    >>> float(bounds.lower), round(float(bounds.upper), 4)
    (0.0, 0.6931)
    """
    probs, classes = member_probs(members)
    vertices = probs.reshape(len(probs), -1, probs.shape[-1]).swapaxes(0, 1)
    inputs = template_of(classes, without=["class"])
    bounds = {"lower": entr(vertices).sum(-1).min(-1), "upper": _upper_entropy(vertices)}
    return xr.Dataset(
        {name: labelled(bound, inputs) for name, bound in bounds.items()}, attrs={"units": "nats"}
    )


def _upper_entropy(vertices: np.ndarray) -> np.ndarray:
    """Maximise H(wP) + μ Σ log w by Newton steps as μ falls, on (input, member, class).

    First-order methods stall here: a confident classifier's entropy is very badly conditioned.
    """
    num_members = vertices.shape[1]
    shares = np.full(vertices.shape[:2], 1 / num_members)
    for previous, barrier in pairwise(_BARRIERS):
        parts = shares[..., None] * vertices
        mixture = np.maximum(parts.sum(1, keepdims=True), 1e-300)
        # The unknowns are relative changes of the shares, which keeps the system well scaled. With
        # the previous μ in the Hessian, a share bound for zero falls in step with μ.
        hessian = (parts / mixture) @ parts.swapaxes(1, 2) + previous * np.eye(num_members)
        gradient = barrier - (parts * np.log(mixture)).sum(-1)
        free, normal = np.linalg.solve(hessian, np.stack([gradient, shares], -1)).transpose(2, 0, 1)
        step = free - normal * ((shares * free).sum(1) / (shares * normal).sum(1))[:, None]
        shares *= 1 + step / np.maximum(-step.min(1, keepdims=True) / 0.9, 1)
        shares /= shares.sum(1, keepdims=True)
    mixture = np.einsum("nk,nkc->nc", shares, vertices)
    found = np.maximum(entr(mixture).sum(-1), entr(vertices).sum(-1).max(-1))
    # For any q, the members' largest cross-entropy against q bounds the maximum from above.
    bound = -np.einsum("nkc,nc->nk", vertices, np.log(np.maximum(mixture, 1e-300))).min(-1)
    gap = np.max(bound - found)
    if gap > _TOLERANCE:
        warnings.warn(f"The upper entropy may be up to {gap:.1e} too low.", stacklevel=3)
    return found
