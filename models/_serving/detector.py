"""How strange a batch of inputs is, by what each layer of the net meets.

A layer whose training inputs have the second moment C varies, as far as those inputs allow, in
proportion to the leverage aᵀC⁻¹a of its input a. Too little is as strange as too much. So each
layer's leverage is described by a few numbers, and the first score is their Mahalanobis distance
from those of the training inputs of the same predicted class. The second is that of the inputs'
directions from the nearest class's, and the third is the predictive entropy.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pp_bounded.evaluation._uncertainty import NOVELTY_GROUP
from pp_bounded.models._net.data import Inputs
from pp_bounded.models._net.mode import Arrays
from pp_bounded.models._net.model import BaseModel

from .layer_inputs import LayerInput, by_input, counted, real_tokens

GROUP = "novelty_detector"
# Below this, an entropy in single precision is rounding.
_LEAST_ENTROPY = 1e-5


@dataclass(frozen=True)
class Layers:
    """The layers that are watched, and whether each has the batch or the positions first.

    To JAX this is a constant, and no tree of arrays.
    """

    sites: tuple[str, ...]
    batch_first: tuple[bool, ...]

    @property
    def names(self) -> list[str]:
        short = [site.removesuffix(".weight").removesuffix(".kernel") for site in self.sites]
        return short if len(set(short)) == len(short) else list(self.sites)

    def visit(
        self,
        model: BaseModel[Any],
        draws: Arrays,
        frozen: Arrays,
        inputs: Inputs,
        visit: Callable[[int, LayerInput], Any],
    ) -> tuple[Arrays, list[Any]]:
        """What the draws predict, and ``visit(number, input)`` of each layer of the last."""

        def watched(site: str, given: LayerInput) -> Any:
            return visit(self.sites.index(site), given) if site in self.sites else None

        outputs, found = model._summaries(draws, frozen, inputs, watched)
        if missing := [site for site in self.sites if site not in found]:
            raise ValueError(
                f"Novelty watches {missing[0]!r}, but the net does not use it on these inputs. "
                "Call fit_novelty with this net, on inputs of this form."
            )
        return outputs, [found[site] for site in self.sites]


class Watcher(NamedTuple):
    """One mode's part of a detector.

    Attributes:
        net: Its weights, and those frozen arrays that the draws do not all share.
        axes: For each layer, C's leading eigenvectors, (inputs, rank).
        bands: For each layer, (rank + 1, band): what the square along each axis, and last the
            squared length, adds to the leverage in each band of C's spectrum.
        gaussians: The leverages' ``mean``, (class, layer, feature), and for each group of classes
            the matrices that whiten them: all together (``joint``) and by layer (``each``). For
            each layer the mean ``direction`` and the matrix that whitens directions (``spread``);
            and the classes' whitened ``centres``, (class, layer × axis).
    """

    net: Arrays
    axes: Arrays
    bands: Arrays
    gaussians: Arrays

    def features(
        self, model: BaseModel[Any], layers: Layers, draws: Arrays, frozen: Arrays, inputs: Inputs
    ) -> tuple[Arrays, Any, Any]:
        """What the draws predict; and the last's leverages and directions, (input, layer, …).

        The leverages are the mean in each band, the mean root, and the maximum. Each is 1 + that,
        as a logarithm. Without the 1, an input near the training data's centre would look strange
        wherever a band has only an axis or two. A direction is that of the mean along the axes.
        """
        xp, tokens = model._library.xp, real_tokens(model, inputs, self.bands["0"])
        rows, rank = inputs.rows, max(axes.shape[1] for axes in self.axes.values())

        def describe(number: int, given: LayerInput) -> Any:
            axes, bands = self.axes[str(number)], self.bands[str(number)]
            along, layout = given.times(axes), (rows, layers.batch_first[number])
            leverage = (along * along @ bands[:-1] + given.squared_lengths() * bands[-1]).clip(
                min=0
            )
            leverage, count = counted(tokens, by_input(leverage, *layout))
            whole = leverage.sum(2, keepdims=True)
            means = [leverage.sum(1) / count, xp.sqrt(whole).sum(1) / count, xp.max(whole, axis=1)]
            means.append(counted(tokens, by_input(along, *layout))[0].sum(1))
            if spare := rank - axes.shape[1]:
                means.append(xp.tile(0 * means[1], (1, spare)))
            return xp.concat(means, axis=1)

        outputs, found = layers.visit(model, draws, frozen, inputs, describe)
        stacked = xp.stack(found, axis=1)
        leverages, sums = stacked[..., :-rank], stacked[..., -rank:]
        lengths = xp.sqrt((sums * sums).sum(2, keepdims=True))
        return outputs, xp.log1p(leverages), sums / lengths.clip(min=1e-12)

    def to_nearest_class(self, xp: Any, directions: Any) -> Any:
        """The squared distance, (input, 1)."""
        offsets, centres = directions - self.gaussians["direction"], self.gaussians["centres"].T
        white = (offsets.swapaxes(0, 1) @ self.gaussians["spread"]).swapaxes(0, 1)
        white = white.reshape(-1, centres.shape[0])
        rest = xp.min((centres * centres).sum(0) - 2 * white @ centres, axis=1, keepdims=True)
        return ((white * white).sum(1, keepdims=True) + rest).clip(min=0)

    def squared_distances(self, xp: Any, seen: Any, label: Any, group: Any) -> Any:
        """(input, 2 + layer): of all the leverages, of the directions, and of each layer's."""
        leverages, nearest = seen
        offsets, joint = leverages - self.gaussians["mean"][label], self.gaussians["joint"]
        each = (offsets[..., None] * self.gaussians["each"][group]).sum(2)
        # Under every group's matrix, since a copy of its own for each input could take gigabytes.
        joint = ((offsets.reshape(-1, joint.shape[1]) @ joint) ** 2).sum(2)
        joint = joint[group, xp.arange(group.shape[0])][:, None]
        return xp.concat([joint, nearest, (each * each).sum(2)], axis=1)


class Detector(NamedTuple):
    """What ``fit_novelty`` adds to inference data.

    Attributes:
        tables: Each class's ``group``. The scores are the logarithms of the entropy and of the
            squared distances. ``trend``, (2, power, score), has their mean and their log sd as
            polynomials in the log length, within the ``lengths`` that were seen. With that taken
            off, they have the ``surprise`` −log p among ordinary inputs at the ``knots``. The first
            three p-values have ``log_shares`` in a harmonic mean.
    """

    layers: Layers
    watchers: tuple[Watcher, ...]
    tables: Arrays

    def log_scores(
        self, model: BaseModel[Any], inputs: Inputs, mean: Any, total: Any, seen: Sequence[Any]
    ) -> tuple[Any, Any]:
        """(input, score), and the inputs' lengths, as logarithms.

        It takes the mixture's ``mean`` prediction and ``total`` uncertainty, and each watcher's
        leverages and distance to the nearest class.
        """
        xp, tokens = model._library.xp, real_tokens(model, inputs, total)
        # All inputs count as one class, unless the net gives each input one.
        label = xp.argmax(mean.reshape(inputs.rows, -1), axis=1) * (len(self.tables["group"]) > 1)
        group = xp.astype(self.tables["group"], label.dtype)[label]
        pairs = zip(self.watchers, seen, strict=True)
        squares = sum(one.squared_distances(xp, found, label, group) for one, found in pairs) / len(
            seen
        )
        total = total.reshape(*(*total.shape, 1)[:2], -1).mean(2, keepdims=True)
        total, count = counted(tokens, total)
        total = total.sum(1) / count + (_LEAST_ENTROPY if model._likelihood.classifies else 1e-30)
        length = (*inputs.arrays[0].shape, 1)[1] if tokens is None else tokens.sum(1).clip(min=1)
        scores = xp.concat([total, squares + 1e-3], axis=1)
        return xp.log(scores), xp.log(xp.ones_like(total[:, 0]) * length)

    def calibrated(self, xp: Any, scores: Any, lengths: Any) -> Arrays:
        """Each input's ``novelty``, and each layer's own, ``by_layer``.

        A surprise is linear between the knots, and beyond the last as before it.
        """
        knots, levels = self.tables["knots"], self.tables["surprise"]
        scores = without_trend(xp, self.tables, scores, lengths)
        past = ((scores[:, None] - knots[:-1]) / (knots[1:] - knots[:-1])).clip(min=0)
        past = xp.concat([past[:, :-1].clip(max=1), past[:, -1:]], axis=1)
        surprise = (past * (levels[1:] - levels[:-1])[:, None]).sum(1)
        terms = surprise[:, :3] + self.tables["log_shares"]
        largest = xp.max(terms, axis=1)
        joined = largest + xp.log(xp.exp(terms - largest[:, None]).sum(1))
        return {"novelty": joined, "by_layer": surprise[:, 3:]}

    def dataset(self) -> xr.Dataset:
        """Of a detector on the host. It has no chains or draws, so a selection leaves it whole."""
        arrays = {f"tables.{name}": values for name, values in self.tables.items()}
        for part, modes in zip(Watcher._fields, zip(*self.watchers, strict=True), strict=True):
            arrays |= {
                f"{part}.{name}": np.stack([one[name] for one in modes]) for name in modes[0]
            }
        variables = {n: ([f"{n}_dim_{i}" for i in range(a.ndim)], a) for n, a in arrays.items()}
        variables["batch_first"] = ["layer"], np.array(self.layers.batch_first, np.int8)
        return xr.Dataset(variables, {"layer": list(self.layers.sites)})

    @classmethod
    def read(cls, model: BaseModel[Any], groups: dict[str, xr.Dataset]) -> "Detector | None":
        """The one in inference data, in the back end's arrays but for the nets."""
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
            watchers.append(Watcher(net, *(model._reals(one) for one in rest)))
        layers = Layers(tuple(map(str, sites)), tuple(map(bool, first)))
        return cls(layers, tuple(watchers), model._reals(parts["tables"]))

    def results(self, found: dict[str, np.ndarray]) -> dict[str, xr.Dataset]:
        """What ``calibrated`` gave, as a group of inference data."""
        variables = {
            "novelty": ("input", found["novelty"]),
            "by_layer": (("input", "layer"), found["by_layer"]),
        }
        coords = {"input": np.arange(len(found["novelty"])), "layer": self.layers.names}
        return {NOVELTY_GROUP: xr.Dataset(variables, coords)}


def powers_of(xp: Any, tables: Arrays, lengths: Any) -> Any:
    """(input, power) of the log length, which is held within those that were seen."""
    low, high = tables["lengths"][:1], tables["lengths"][1:]
    offset = xp.minimum(xp.maximum(lengths, low), high) - (low + high) / 2
    return xp.stack([xp.ones_like(offset), offset, offset * offset], axis=1)


def without_trend(xp: Any, tables: Arrays, scores: Any, lengths: Any) -> Any:
    trend = powers_of(xp, tables, lengths) @ tables["trend"]
    return (scores - trend[0]) * xp.exp(-trend[1])
