"""Prediction regions, one per input: unions of intervals, or sets of labels."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import xarray as xr

from pp_bounded.evaluation._draws import (
    as_array,
    as_numbers,
    counted,
    labelled,
    per_input,
    template_of,
    unmasked,
)
from pp_bounded.evaluation._predictions import class_positions

from .intervals import covered, length


def _per_region(values: np.ndarray, inputs: xr.DataArray) -> Any:
    """A labelled array, or a plain number where there is one region."""
    return labelled(values, inputs) if inputs.ndim else values.item()


def _coverage(region: "HDR | LabelSet", inputs: xr.DataArray, y: Any) -> float:
    filled, counts = unmasked(y)
    inside = np.asarray(region.contains(filled))
    return float(
        np.mean(inside, where=counted(y, inputs) if inputs.ndim and np.ndim(y) else counts)
    )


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
    _agree: xr.DataArray | None = None  # where the members differ within Monte Carlo error

    @classmethod
    def _from_batch(cls, batch: np.ndarray, inputs: xr.DataArray, prob: float) -> Self:
        limits = xr.DataArray(
            batch.reshape(*inputs.shape, -1, 2),
            dims=[*inputs.dims, "interval", "bound"],
            coords=inputs.coords,
        )
        return cls(limits.assign_coords(bound=["lower", "upper"]), prob)

    @classmethod
    def _union(cls, members: Mapping[str, "HDR"], agree: np.ndarray | bool) -> "HDR":
        first = next(iter(members.values()))
        batch = covered([member._batch for member in members.values()])
        union, inputs = cls._from_batch(batch, first._inputs, first.prob), first._inputs
        where = labelled(np.broadcast_to(agree, inputs.size), inputs)
        return replace(union, members=dict(members), _agree=where)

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
        """The share of the width that some member leaves out; 1 if the members are disjoint.

        It is 0 where members that were given as draws differ only by Monte Carlo error.
        """
        batches = [member._batch for member in self.members.values()] or [self._batch]
        common, width = covered(batches, times=len(batches)), length(self._batch)
        # Regions without width are points, which agree or do not.
        shared = np.isfinite(common[..., 0]).sum(-1) / np.isfinite(self._batch[..., 0]).sum(-1)
        np.divide(length(common), width, out=shared, where=width > 0)
        shared[False if self._agree is None else self._agree.values.ravel()] = 1
        return _per_region(1 - shared, self._inputs)

    def contains(self, y: Any) -> Any:
        """Whether `y`, a number or one per input, lies inside. One quantity takes any array."""
        inputs, ends = self._inputs, self._limits.values
        each = per_input(y, inputs, "y") if inputs.ndim and np.ndim(y) else as_numbers(y, "y")
        values = each[..., None]
        inside = np.any((ends[..., 0] <= values) & (values <= ends[..., 1]), axis=-1)
        if inputs.ndim or not np.ndim(y):
            return _per_region(inside, inputs)
        return y.copy(data=inside) if isinstance(y, xr.DataArray) else inside

    def coverage(self, y: Any) -> float:
        """The share of `y` that lies inside. Masked observations do not count."""
        return _coverage(self, self._inputs, y)

    def isel(self, **indexers: Any) -> "HDR":
        """The regions of some inputs, chosen by position as in xarray."""
        members = {name: member.isel(**indexers) for name, member in self.members.items()}
        agree = None if self._agree is None else self._agree.isel(indexers)
        return HDR(self._limits.isel(indexers), self.prob, members, agree)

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
        smallest: for each input, whether it is proved that no smaller set holds `prob`. A union
            makes no such claim, and has None.
    """

    included: xr.DataArray
    mass: xr.DataArray
    prob: float
    members: Mapping[str, "LabelSet"] = field(default_factory=dict)
    smallest: xr.DataArray | None = None
    _probs: np.ndarray | None = None  # the predictive that a union needs for its lower probability
    _agree: np.ndarray | bool = False  # where the members differ within Monte Carlo error

    @classmethod
    def _from_mask(
        cls,
        mask: np.ndarray,
        probs: np.ndarray,
        classes: xr.DataArray,
        prob: float,
        smallest: Any = True,
    ) -> Self:
        """`probs` is laid out (member, ..., class), and `classes` has the labels of one member."""
        included = labelled(mask, template_of(classes))
        mass = labelled((probs * included.values).sum(-1).min(0), template_of(classes, ["class"]))
        proved = labelled(np.broadcast_to(smallest, mass.size), mass)
        return cls(included, mass, prob, {}, proved, probs)

    @classmethod
    def _union(cls, members: Mapping[str, "LabelSet"], agree: np.ndarray | bool) -> "LabelSet":
        sets = list(members.values())
        mask = np.asarray(np.any([member.included.values for member in sets], axis=0))
        probs = np.concatenate([np.asarray(member._probs) for member in sets])
        union = cls._from_mask(mask, probs, sets[0].included, sets[0].prob)
        return replace(union, members=dict(members), smallest=None, _agree=agree)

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
        """The share of the labels that some member leaves out; 0 within Monte Carlo error."""
        masks = [member.included.values for member in self.members.values()]
        common = np.all(masks or [self.included.values], axis=0).sum(-1)
        return _per_region(
            np.where(self._agree, 0, 1 - common / self.included.values.sum(-1)), self.mass
        )

    def contains(self, y: Any) -> Any:
        """Whether each input's label `y` is in its set."""
        y = y if np.ndim(y) else np.full(self.mass.shape, as_array(y))
        position = class_positions(y, self.included)[..., None]
        return _per_region(np.take_along_axis(self.included.values, position, -1), self.mass)

    def coverage(self, y: Any) -> float:
        """The share of inputs whose label is in their set. Masked labels do not count."""
        return _coverage(self, self.mass, y)

    def __repr__(self) -> str:
        head = f"LabelSet({100 * self.prob:g}%"
        head += f" of {list(self.members)}" if self.members else ""
        unproved = 0 if self.smallest is None else int((~self.smallest).sum())
        if self.mass.ndim == 0:
            doubt = ", not proved the smallest" * unproved
            return f"{head}: {self.labels}, mass {float(self.mass):.4g}{doubt})"
        doubt = f", {unproved} not proved the smallest" if unproved else ""
        width = float(self.width.mean())
        return f"{head}, {dict(self.mass.sizes)}, {width:.3g} labels on average{doubt})"
