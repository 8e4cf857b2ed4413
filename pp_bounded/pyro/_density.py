"""The potential, −log π / T, as a function of one flat vector: on all the data or on a batch."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.infer.mcmc.util import TraceEinsumEvaluator
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor

from pp_bounded._sampler.backend import Energy, Plate, fold, num_sums

from . import _sites
from ._backend import backend_for
from ._layout import Layout, Values
from ._sites import Call, Recorder, Site
from ._structure import Structure, inspect

Terms = dict[str, tuple[Tensor, Any]]
"""Site → its pointwise log density, and what that is multiplied by: a number or a tensor."""


class Rows(NamedTuple):
    """Rows of the subsampled plate, and how often each counts. None stands for size / rows.

    The indices stay on the host, from where they can index a tensor on any device.
    """

    indices: Tensor
    weights: Tensor | None = None


def gradient_of(total: Tensor, position: Tensor, **options: Any) -> Tensor:
    """Zero where ``total`` does not depend on ``position``, as for a flat density."""
    if not total.requires_grad:
        return torch.zeros_like(position)
    (gradient,) = torch.autograd.grad(total, position, allow_unused=True, **options)
    return torch.zeros_like(position) if gradient is None else gradient


class Density:
    """See ``pp_bounded._sampler.backend.Density``. A subclass gives ``log_terms``.

    The parts of a density are ``"all"``, the ``"prior"``, the ``"rows"`` of the subsampled plate,
    and what is ``"shared"`` among those.
    """

    rows_are_checked = False
    """Whether the data is known to hold no NaN and no impossible observation."""

    def __init__(self, layout: Layout, temperature: float, structure: Structure | None) -> None:
        self.layout, self.temperature, self.structure = layout, temperature, structure
        self.slices, self.backend = layout.slices, backend_for(layout.dtype, layout.device)
        self.plate: Plate | None = structure.plate if structure else None
        pointwise = structure is not None and structure.enumeration is None
        self.num_sums = num_sums(structure.num_terms) if structure and pointwise else 1
        self.num_chunks = math.ceil(self.plate.size / self.plate.batch_size) if self.plate else 1

    def widened(self) -> Self:
        """With every parameter in float64."""
        wide, structure = copy.copy(self), self.structure
        origin = {n: x.double() for n, x in self.layout.unflatten(self.layout.zeros()).items()}
        structure = structure and replace(structure, origin=origin)
        Density.__init__(wide, Layout(origin), self.temperature, structure)
        return wide

    def stored_bytes(self) -> int:
        """The size of one kept draw."""
        return self.layout.size * self.layout.dtype.itemsize

    def log_terms(self, position: Tensor, rows: Rows | None, part: str) -> Terms:
        raise NotImplementedError

    def batch(self, key: Any) -> Rows | None:
        """A mini-batch, drawn with replacement so that it costs O(batch) and not O(data)."""
        if self.plate is None:
            return None
        indices = np.random.default_rng(key).integers(self.plate.size, size=self.plate.batch_size)
        return Rows(torch.from_numpy(indices))

    def chunks(self) -> Iterator[Rows | None]:
        """All the data. A plate takes only its own number of rows, so the last ones are masked."""
        if self.plate is None:
            yield None
            return
        _, size, count = self.plate
        for begin in range(0, size, count):
            indices = torch.arange(begin, begin + count, device="cpu")
            yield Rows(indices % size, (indices < size).to(self.layout.device, self.layout.dtype))

    def sums(self, position: Tensor, rows: Rows | None, part: str) -> tuple[Tensor, Tensor]:
        """The potential, and its partial sums without their history."""
        try:
            found = self.log_terms(position, rows, part)
        except (ValueError, torch.linalg.LinAlgError) as error:
            if not _sites.is_invalid_parameter(error):
                raise
            found = {"": (position * torch.nan, 1)}
        totals, terms = [], position.new_zeros(self.num_sums)
        for values, weight in found.values():
            if isinstance(weight, Tensor):
                values, weight = values * weight, 1
            factor = -weight / self.temperature
            totals.append(values.sum() * factor)
            if self.num_sums > 1:
                terms.add_(fold(torch, values.detach(), self.num_sums), alpha=factor)
        total = sum(totals[1:], totals[0]) if totals else terms[0]
        return total, terms if self.num_sums > 1 else terms.add_(total.detach())

    def potential(self, position: Tensor, rows: Rows | None, part: str = "all") -> Tensor:
        return self.sums(position, rows, part)[0]

    def over_data(self, operation: Callable[[Rows | None, str], Tensor]) -> Tensor:
        """Apply something linear, such as a derivative, to the potential on all the data."""
        if self.plate is None:
            return operation(None, "all")
        total = operation(next(self.chunks()), "shared")
        for rows in self.chunks():
            total = total + operation(rows, "rows")
        return total

    def estimate(self, position: Tensor, rows: Rows | None, part: str = "all") -> Energy:
        """The energy on a batch, which for a model that is not subsampled is all the data."""
        with torch.enable_grad():
            position = position.detach().requires_grad_()
            total, terms = self.sums(position, rows, part)
            return Energy(terms, gradient_of(total, position))

    def energy(self, position: Tensor) -> Energy:
        """The energy on all the data."""
        if self.plate is None:
            return self.estimate(position, None)
        shared, gradient = self.estimate(position, next(self.chunks()), "shared")
        chunks = []
        for rows in self.chunks():
            energy = self.estimate(position, rows, "rows")
            chunks.append(energy.terms)
            gradient = gradient + energy.gradient
        return Energy(self._joined(shared, chunks), gradient)

    def terms(self, position: Tensor) -> Tensor:
        """The potential on all the data, as partial sums."""
        with torch.no_grad():
            if self.plate is None:
                return self.sums(position, None, "all")[1]
            shared = self.sums(position, next(self.chunks()), "shared")[1]
            return self._joined(shared, [self.sums(position, r, "rows")[1] for r in self.chunks()])

    def _joined(self, shared: Tensor, chunks: list[Tensor]) -> Tensor:
        return shared + torch.stack(chunks).sum(0)


class PotentialDensity(Density):
    """A ``potential_fn``, which takes a dict of tensors."""

    def __init__(
        self, function: Callable[[Values], Any], layout: Layout, temperature: float
    ) -> None:
        super().__init__(layout, temperature, None)
        self.function = function

    def log_terms(self, position: Tensor, rows: Rows | None, part: str) -> Terms:
        if part == "prior":
            return {}
        value = self.function(self.layout.unflatten(position))
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(
                f"potential_fn must return one number, as a tensor, not {found}. Sum it."
            )
        return {"potential_fn": (value, -1)}


class ModelDensity(Density):
    """A Pyro model with its data."""

    structure: Structure

    def __init__(
        self,
        model: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        temperature: float,
    ) -> None:
        self.call = Call(model, args, kwargs)
        structure = inspect(self.call)
        super().__init__(Layout(structure.origin), temperature, structure)

    def run(self, position: Tensor, rows: Rows | None) -> Recorder:
        return Recorder(self.layout.unflatten(position), rows.indices if rows else None).of(
            self.call
        )

    def run_at(self, choose: Callable[[Site], Any], rows: Rows | None = None) -> Recorder:
        """A run whose latent values, in their own space, are what ``choose`` gives."""
        return Recorder(None, rows.indices if rows else None, choose).of(self.call)

    def weight(self, site: Site, rows: Rows | None) -> Any:
        dim = _sites.plate_dim(site, self.plate)
        if dim is None or rows is None or rows.weights is None or self.plate is None:
            return site["scale"]
        # The plate has scaled the site by size / rows already.
        weights = rows.weights * (self.plate.batch_size / self.plate.size)
        return site["scale"] * weights.reshape((-1,) + (1,) * (-dim - 1))

    def log_terms(self, position: Tensor, rows: Rows | None, part: str) -> Terms:
        if self.structure.enumeration is not None and part != "prior":
            return self._summed_out(position, self.structure.enumeration.nesting)
        run, terms = self.run(position, rows), {}
        for name, site in run.sites.items():
            if part == "prior":
                wanted = name in run.latent
            else:
                in_plate = _sites.plate_dim(site, self.plate) is not None
                wanted = part == "all" or in_plate == (part == "rows")
            if wanted and not _sites.is_deterministic(site):
                terms[name] = _sites.log_prob(site), self.weight(site, rows)
                if name in run.jacobians:
                    # As in Pyro's own potential, neither scaled nor masked with its site.
                    terms[f"{name}'s Jacobian"] = run.jacobians[name], 1
        return terms

    def _summed_out(self, position: Tensor, nesting: int) -> Terms:
        run, call = Recorder(self.layout.unflatten(position)), self.call.enumerated(nesting)
        with poutine.trace() as handler, pyro.validation_enabled(False):
            run.of(call)
        trace = prune_subsample_sites(handler.trace)
        total = TraceEinsumEvaluator(trace, True, nesting).log_prob(trace)
        jacobians = {f"{name}'s Jacobian": (value, 1) for name, value in run.jacobians.items()}
        return {"the sum over the discrete sites": (total, 1), **jacobians}

    def simulated_terms(self, position: Tensor, rows: Rows | None) -> Terms:
        """As ``log_terms``, for observations that are drawn from the model."""
        run, terms = self.run(position, rows), {}
        for name in self.structure.observed:
            site = run.sites[name] | {"value": _sites.simulated(run.sites[name])}
            terms[name] = _sites.log_prob(site), self.weight(site, rows)
        return terms

    def constrain(self, position: Tensor) -> Values:
        """The latent sites in their own space."""
        free, latent = self.layout.unflatten(position), self.structure.latent
        transforms = {n: site.transform for n, site in latent.items() if site.transform is not None}
        with torch.no_grad():
            if len(transforms) < len(latent):
                return dict(sorted(self.run(position, None).latent.items()))
            return {name: transform(free[name]) for name, transform in transforms.items()}

    def unconstrain(self, values: Values) -> Tensor:
        """The inverse of :meth:`constrain`; NaN where a value is not in its support."""
        origin = self.structure.origin
        with torch.no_grad():
            run = self.run_at(lambda site: values[site["name"]].to(origin[site["name"]]))
            return self.layout.flatten(run.unconstrained())


class GaussianPriorDensity(ModelDensity):
    """A model of which some sites have independent Gaussian priors, whose gradient needs no graph.

    A subclass names them to :meth:`set_prior`, and its ``other_terms`` are all the rest.
    """

    def set_prior(self, moments: Mapping[str, tuple[Tensor, float]]) -> None:
        """From site → mean and sd."""
        mean, self._precision, self._constant = self.layout.zeros(), self.layout.zeros(), 0.0
        for name, (center, sd) in moments.items():
            part = self.slices[name]
            mean[part], self._precision[part] = center.reshape(-1), sd**-2
            self._constant += (part.stop - part.start) * math.log(sd * math.sqrt(2 * math.pi))
        self._mean = mean if mean.any() else None

    def other_terms(self, position: Tensor, rows: Rows | None, part: str) -> Terms:
        raise NotImplementedError

    def _deviation(self, position: Tensor) -> Tensor:
        return position if self._mean is None else position - self._mean

    def log_terms(self, position: Tensor, rows: Rows | None, part: str) -> Terms:
        """One more part, ``"rest"``, is all but the Gaussian priors."""
        terms = Terms()
        if part not in ("rows", "rest"):
            terms["the weights' prior"] = self._precision * self._deviation(position) ** 2, -0.5
            terms["its normaliser"] = position.new_full((), self._constant), -1
        return terms | self.other_terms(position, rows, part)

    def estimate(self, position: Tensor, rows: Rows | None, part: str = "all") -> Energy:
        if part != "all":
            return super().estimate(position, rows, part)
        terms, gradient = super().estimate(position, rows, "rest")
        deviation, share = self._deviation(position), 1 / self.temperature
        pull = self._precision * deviation
        gradient.add_(pull, alpha=share)
        terms.add_(fold(torch, pull.mul_(deviation), self.num_sums), alpha=share / 2)
        return Energy(terms.add_(share * self._constant / self.num_sums), gradient)
