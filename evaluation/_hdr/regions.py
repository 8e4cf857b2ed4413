"""Prediction regions, one per input: unions of intervals, or sets of labels."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import xarray as xr

from pp_bounded.evaluation._draws import as_numbers, labelled, per_input, template_of
from pp_bounded.evaluation._predictions import class_positions

from .intervals import covered, length


def _per_region(values: np.ndarray, inputs: xr.DataArray) -> Any:
    """A labelled array, or a plain number where there is one region."""
    return labelled(values, inputs) if inputs.ndim else values.item()


@dataclass(frozen=True, eq=False, repr=False)
class HDR:
    """A union of closed intervals for each input; the result of :func:`hdr` and :func:`ihdr`.

    Attributes:
        prob: the mass inside; for a union, the least mass under any member.
        members: for a union, each prior's own region.
    """

    _limits: xr.DataArray
    prob: float
    members: Mapping[str, "HDR"] = field(default_factory=dict)

    @classmethod
    def _from_batch(cls, batch: np.ndarray, inputs: xr.DataArray, prob: float) -> Self:
        limits = xr.DataArray(
            batch.reshape(*inputs.shape, -1, 2),
            dims=[*inputs.dims, "interval", "bound"],
            coords=inputs.coords,
        )
        return cls(limits.assign_coords(bound=["lower", "upper"]), prob)

    @classmethod
    def _union(cls, members: Mapping[str, "HDR"]) -> "HDR":
        first = next(iter(members.values()))
        batch = covered([member._batch for member in members.values()])
        return replace(cls._from_batch(batch, first._inputs, first.prob), members=dict(members))

    @property
    def _inputs(self) -> xr.DataArray:
        return template_of(self._limits, without=["interval", "bound"])

    @property
    def _batch(self) -> np.ndarray:
        return self._limits.values.reshape(-1, *self._limits.shape[-2:])

    @property
    def intervals(self) -> Any:
        """Ascending: k×2 for one quantity; otherwise (..., interval, bound), padded with NaN."""
        return self._limits if self._limits.ndim > 2 else self._limits.values[: self.count]

    @property
    def count(self) -> Any:
        """The number of intervals."""
        return _per_region(np.isfinite(self._batch[..., 0]).sum(-1), self._inputs)

    @property
    def width(self) -> Any:
        """The intervals' total length; gaps do not count."""
        return _per_region(length(self._batch), self._inputs)

    @property
    def disagreement(self) -> Any:
        """The share of the width that some member leaves out: 0 if all agree, 1 if disjoint."""
        batches = [member._batch for member in self.members.values()] or [self._batch]
        common, width = covered(batches, times=len(batches)), length(self._batch)
        # Regions without width are points, which agree or do not.
        shared = np.isfinite(common[..., 0]).sum(-1) / np.isfinite(self._batch[..., 0]).sum(-1)
        np.divide(length(common), width, out=shared, where=width > 0)
        return _per_region(1 - shared, self._inputs)

    def contains(self, y: Any) -> Any:
        """Whether `y`, a number or one per input, lies inside. One quantity takes any array."""
        inputs, ends = self._inputs, self._limits.values
        if inputs.ndim and np.ndim(y):
            values = per_input(y, inputs, "y")[..., None]
        else:
            values = as_numbers(y, "y")[..., None]
        inside = np.any((ends[..., 0] <= values) & (values <= ends[..., 1]), axis=-1)
        if inputs.ndim or not np.ndim(y):
            return _per_region(inside, inputs)
        return y.copy(data=inside) if isinstance(y, xr.DataArray) else inside

    def coverage(self, y: Any) -> float:
        """The share of `y` that lies inside."""
        return float(np.mean(self.contains(y)))

    def isel(self, **indexers: Any) -> "HDR":
        """The regions of some inputs, chosen by position as in xarray."""
        members = {name: member.isel(**indexers) for name, member in self.members.items()}
        return HDR(self._limits.isel(indexers), self.prob, members)

    def __repr__(self) -> str:
        head = f"HDR({100 * self.prob:g}%" + (f" of {list(self.members)}" if self.members else "")
        if self._limits.ndim == 2:
            return f"{head}: " + " ∪ ".join(f"[{a:.5g}, {b:.5g}]" for a, b in self.intervals) + ")"
        return (
            f"{head}, {dict(self._inputs.sizes)}, mean width {float(self.width.mean()):.4g}, "
            f"intervals per input ≤ {int(self.count.max())})"
        )


@dataclass(frozen=True, eq=False, repr=False)
class LabelSet:
    """A set of labels for each input: a classifier's counterpart of :class:`HDR`.

    Attributes:
        included: (..., class), true for the labels in the set.
        mass: the set's probability; over a credal set, its lower probability.
        prob: the mass asked for.
        members: for a union, each prior's own set.
    """

    included: xr.DataArray
    mass: xr.DataArray
    prob: float
    members: Mapping[str, "LabelSet"] = field(default_factory=dict)
    _probs: np.ndarray | None = None  # the predictive that a union needs for its lower probability

    @classmethod
    def _from_mask(
        cls, mask: np.ndarray, probs: np.ndarray, classes: xr.DataArray, prob: float
    ) -> Self:
        """`probs` is laid out (member, ..., class), and `classes` has the labels of one member."""
        included = labelled(mask, classes)
        mass = (probs * included.values).sum(-1).min(0)
        return cls(included, labelled(mass, template_of(classes, ["class"])), prob, {}, probs)

    @classmethod
    def _union(cls, members: Mapping[str, "LabelSet"]) -> "LabelSet":
        sets = list(members.values())
        mask = np.asarray(np.any([member.included.values for member in sets], axis=0))
        probs = np.concatenate([np.asarray(member._probs) for member in sets])
        union = cls._from_mask(mask, probs, sets[0].included, sets[0].prob)
        return replace(union, members=dict(members))

    @property
    def labels(self) -> list[Any]:
        """The labels as a list for one input, and as nested lists for several."""
        names = self.included["class"].values

        def listed(mask: np.ndarray) -> list[Any]:
            return names[mask].tolist() if mask.ndim == 1 else [listed(row) for row in mask]

        return listed(self.included.values)

    @property
    def width(self) -> Any:
        """The number of labels."""
        return _per_region(np.asarray(self.included.values.sum(-1)), self.mass)

    @property
    def disagreement(self) -> Any:
        """The share of the labels that some member leaves out."""
        masks = [member.included.values for member in self.members.values()]
        common = np.all(masks or [self.included.values], axis=0).sum(-1)
        return _per_region(np.asarray(1 - common / self.included.values.sum(-1)), self.mass)

    def contains(self, y: Any) -> Any:
        """Whether each input's label `y` is in its set."""
        y = y if np.ndim(y) else np.full(self.mass.shape, y)
        position = class_positions(y, self.included)[..., None]
        return _per_region(np.take_along_axis(self.included.values, position, -1), self.mass)

    def coverage(self, y: Any) -> float:
        """The share of inputs whose label is in their set."""
        return float(np.mean(self.contains(y)))

    def __repr__(self) -> str:
        head = f"LabelSet({100 * self.prob:g}%"
        head += f" of {list(self.members)}" if self.members else ""
        if self.mass.ndim == 0:
            return f"{head}: {self.labels}, mass {float(self.mass):.4g})"
        return f"{head}, {dict(self.mass.sizes)}, {float(self.width.mean()):.3g} labels on average)"
