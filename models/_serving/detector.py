"""How strange a batch of inputs is, by the spread that the layers' region gives each layer.

A layer whose training inputs have the second moment C varies, across that region, in proportion
to the leverage aᵀC⁻¹a of its input a. Too little is as strange as too much. So each layer's
leverage is described by a few numbers, and the score is their Mahalanobis distance from those of
the training inputs of the same predicted class, joined with the predictive entropy.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pp_bounded.evaluation._uncertainty import NOVELTY_GROUP
from pp_bounded.models._net.data import Inputs
from pp_bounded.models._net.mode import Arrays
from pp_bounded.models._net.model import BaseModel

from .layer_inputs import LayerInput, by_input, in_parts, real_tokens, shares_of, visit_layers

GROUP = "novelty_detector"
# The entropy's share in the harmonic mean of the two p-values. Whatever the layers say, the joint
# p-value is at most the entropy's over this share.
_ENTROPY_SHARE = 1 / 3
# Below this, an entropy in single precision is rounding.
_LEAST_ENTROPY = 1e-5


@dataclass(frozen=True)
class Layers:
    """The layers that are watched, and whether each has the batch or the positions first.

    To JAX this is a constant, and no tree of arrays.
    """

    sites: tuple[str, ...]
    batch_first: tuple[bool, ...]
    rows_at_once: int

    @property
    def names(self) -> list[str]:
        short = [site.removesuffix(".weight").removesuffix(".kernel") for site in self.sites]
        return short if len(set(short)) == len(short) else list(self.sites)

    def visit(self, model: BaseModel[Any], arrays: Arrays, inputs: Inputs, visit: Any) -> list[Any]:
        """``visit(number, input)`` of each."""

        def watched(site: str, given: LayerInput) -> Any:
            return visit(self.sites.index(site), given) if site in self.sites else None

        found = visit_layers(model._network, arrays, inputs, watched)
        if missing := [site for site in self.sites if site not in found]:
            raise ValueError(
                f"Novelty watches {missing[0]!r}, but the net does not use it on these inputs. "
                "Call fit_novelty with this net, on inputs of this form."
            )
        return [found[site] for site in self.sites]


class Watcher(NamedTuple):
    """One mode's part of a detector.

    Attributes:
        net: Its weights, and those frozen arrays that the draws do not all share.
        axes: For each layer, C's leading eigenvectors, (inputs, rank).
        bands: For each layer, (rank + 1, band): what the square along each axis, and last the
            squared length, adds to the leverage in each band of C's spectrum.
        gaussians: For each group of classes the features' ``mean``, (group, layer, feature), and
            the matrices that whiten them: all together (``joint``) and by layer (``each``).
    """

    net: Arrays
    axes: Arrays
    bands: Arrays
    gaussians: Arrays


class Detector(NamedTuple):
    """What ``fit_novelty`` adds to inference data.

    Attributes:
        tables: Each class's ``group``; and the ``knots`` (knot, score) at which the logarithms of
            the entropy, the joint distance and each layer's have the ``surprise`` −log p among
            ordinary inputs.
    """

    layers: Layers
    watchers: tuple[Watcher, ...]
    tables: Arrays

    def log_scores(
        self, model: BaseModel[Any], frozen: Arrays, inputs: Inputs, mean: Any, total: Any
    ) -> Any:
        """(input, score), given the mixture's ``mean`` prediction and its ``total`` uncertainty."""
        xp, measure = model._library.xp, model._jit(_squared_distances)
        group = groups_of_inputs(xp, self.tables["group"], mean)
        squares = sum(measure(self.layers, one, frozen, inputs, group) for one in self.watchers)
        return model._jit(_logarithms)(inputs, total, squares / len(self.watchers))

    def score(
        self, model: BaseModel[Any], frozen: Arrays, inputs: Inputs, mean: Any, total: Any
    ) -> Arrays:
        """Each input's ``novelty``, and each layer's share in it, ``by_layer``."""
        scores = self.log_scores(model, frozen, inputs, mean, total)
        return model._jit(_calibrated)(self.tables, scores)

    def dataset(self) -> xr.Dataset:
        """Of a detector on the host. It has no chains or draws, so a selection leaves it whole."""
        arrays = {f"tables.{name}": values for name, values in self.tables.items()}
        for part, modes in zip(Watcher._fields, zip(*self.watchers, strict=True), strict=True):
            arrays |= {
                f"{part}.{name}": np.stack([one[name] for one in modes]) for name in modes[0]
            }
        variables = {n: ([f"{n}_dim_{i}" for i in range(a.ndim)], a) for n, a in arrays.items()}
        variables["batch_first"] = ["layer"], np.array(self.layers.batch_first, np.int8)
        return xr.Dataset(
            variables,
            {"layer": list(self.layers.sites)},
            {"rows_at_once": self.layers.rows_at_once},
        )

    @classmethod
    def read(cls, model: BaseModel[Any], groups: dict[str, xr.Dataset]) -> "Detector | None":
        """The one in inference data, in the back end's arrays."""
        if (group := groups.get(GROUP)) is None:
            return None
        parts: dict[str, Arrays] = {part: {} for part in ("tables", *Watcher._fields)}
        for key, array in group.drop_vars("batch_first").data_vars.items():
            part, _, name = str(key).partition(".")
            parts[part][name] = array.values
        if set(model.weights) - set(parts["net"]) or set(parts["net"]) - set(model._values):
            raise ValueError("The novelty was fitted for another model. Call fit_novelty again.")
        sites, first = group["layer"].values, group["batch_first"].values
        watchers = []
        for mode in range(len(parts["gaussians"]["mean"])):
            net, *rest = ({n: a[mode] for n, a in parts[part].items()} for part in Watcher._fields)
            watchers.append(Watcher(model._like_own(net), *(placed(model, one) for one in rest)))
        layers = Layers(
            tuple(map(str, sites)), tuple(map(bool, first)), int(group.attrs["rows_at_once"])
        )
        return cls(layers, tuple(watchers), placed(model, parts["tables"]))

    def results(self, found: dict[str, np.ndarray]) -> dict[str, xr.Dataset]:
        """What ``score`` found, as a group of inference data."""
        variables = {
            "novelty": ("input", found["novelty"]),
            "by_layer": (("input", "layer"), found["by_layer"]),
        }
        coords = {"input": np.arange(len(found["novelty"])), "layer": self.layers.names}
        return {NOVELTY_GROUP: xr.Dataset(variables, coords)}


def placed(model: BaseModel[Any], arrays: Arrays) -> Arrays:
    """With the weights' type, and on their device."""
    like = next(iter(model.weights.values()))
    return {name: model._cast(values, like) for name, values in arrays.items()}


def groups_of_inputs(xp: Any, group_of_class: Any, mean: Any) -> Any:
    """There is one entry, for all inputs, unless the net gives each input one class."""
    if len(group_of_class) == 1:
        return xp.broadcast_to(group_of_class, mean.shape[:1])
    return group_of_class[xp.argmax(mean, axis=1)]


def features(
    model: BaseModel[Any], layers: Layers, watcher: Watcher, frozen: Arrays, inputs: Inputs
) -> Any:
    """(input, layer, feature): the mean leverage in each band, its mean root, and its maximum.

    Each is 1 + that, as a logarithm. Without the 1, an input near the training data's centre would
    look strange wherever a band has only an axis or two.
    """
    arrays = model._arrays(watcher.net, frozen | watcher.net)
    describe = partial(_features, model, layers, watcher, arrays)
    return in_parts(model._network, describe, inputs, layers.rows_at_once)


def _features(
    model: BaseModel[Any], layers: Layers, watcher: Watcher, arrays: Arrays, inputs: Inputs
) -> Any:
    xp, tokens = model._library.xp, real_tokens(model, inputs)

    def describe(number: int, given: LayerInput) -> Any:
        axes, bands = watcher.axes[str(number)], watcher.bands[str(number)]
        # With the positions last, so that the sums over a few bands run along whole rows.
        leverage = bands[:-1].T @ xp.square(given.times(axes)).T
        if axes.shape[0] > axes.shape[1]:
            leverage += bands[-1][:, None] * given.squared_lengths()
        leverage = xp.clip(leverage, min=0.0).T
        leverage = by_input(leverage, inputs.rows, layers.batch_first[number])
        shares, whole = shares_of(tokens, leverage), xp.sum(leverage, axis=2)
        rest = xp.sum(shares * xp.sqrt(whole), axis=1), xp.max(xp.sign(shares) * whole, axis=1)
        return xp.concat(
            [xp.sum(shares[..., None] * leverage, axis=1), xp.stack(rest, axis=1)], axis=1
        )

    return xp.log1p(xp.stack(layers.visit(model, arrays, inputs, describe), axis=1))


def _squared_distances(
    model: BaseModel[Any],
    layers: Layers,
    watcher: Watcher,
    frozen: Arrays,
    inputs: Inputs,
    group: Any,
) -> Any:
    """(input, 1 + layer): over all the layers together, and then over each."""
    xp, gaussians = model._library.xp, watcher.gaussians
    found = features(model, layers, watcher, frozen, inputs)
    group = xp.astype(group, xp.int32)
    offsets = found - gaussians["mean"][group]
    each = xp.sum(offsets[..., None] * gaussians["each"][group], axis=2)
    # Under every group's matrix, since a copy of its own for each input could take gigabytes.
    joint = xp.reshape(offsets, (inputs.rows, -1)) @ gaussians["joint"]
    joint = xp.sum(joint**2, axis=2)[group, xp.arange(inputs.rows)]
    return xp.concat([joint[:, None], xp.sum(each**2, axis=2)], axis=1)


def _logarithms(model: BaseModel[Any], inputs: Inputs, total: Any, squares: Any) -> Any:
    xp = model._library.xp
    total = xp.reshape(total, (*(*total.shape, 1)[:2], -1))
    total = xp.sum(shares_of(real_tokens(model, inputs), total) * xp.mean(total, axis=2), axis=1)
    least = _LEAST_ENTROPY if model._likelihood.classifies else 1e-30
    return xp.log(xp.concat([total[:, None] + least, squares + 1e-3], axis=1))


def _calibrated(model: BaseModel[Any], tables: Arrays, scores: Any) -> Arrays:
    """Linear between the knots, and beyond the last as before it."""
    xp, knots, levels = model._library.xp, tables["knots"], tables["surprise"]
    past = xp.clip((scores[:, None] - knots[:-1]) / (knots[1:] - knots[:-1]), min=0.0)
    past = xp.concat([xp.clip(past[:, :-1], max=1.0), past[:, -1:]], axis=1)
    surprise = xp.sum(past * (levels[1:] - levels[:-1])[:, None], axis=1)
    joined = xp.logaddexp(
        surprise[:, 0] + float(np.log(_ENTROPY_SHARE)),
        surprise[:, 1] + float(np.log(1 - _ENTROPY_SHARE)),
    )
    return {"novelty": joined, "by_layer": surprise[:, 2:]}
