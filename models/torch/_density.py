"""A net model's density, computed without Pyro's handlers and with the prior in closed form."""

import math

import torch
from torch import Tensor
from torch.distributions import biject_to
from torch.nn.attention import SDPBackend, sdpa_kernel

from pp_bounded._sampler.backend import Energy, fold
from pp_bounded.models._net.data import Data
from pp_bounded.models._net.mode import NOISE_SITE, OBSERVED_SITE, Arrays
from pp_bounded.models._net.model import BaseModel
from pp_bounded.pyro._density import ModelDensity, Rows, Terms
from pp_bounded.pyro._sites import Call
from pp_bounded.pyro._structure import inspect

from ._network import Network


class NetDensity(ModelDensity):
    """The density of ``model._run``. Through Pyro, a small net's prior costs as much as the net."""

    rows_are_checked = True

    def __init__(
        self, model: BaseModel[Network], data: Data, frozen: Arrays, temperature: float
    ) -> None:
        call = Call(model._run, (data, frozen, model.batch_size), {})
        super().__init__(call, inspect(call), temperature)
        if extra := sorted(set(self.structure.latent) - set(model.weights)):
            raise ValueError(
                f"The net declares the sites {extra}. Give the model that has "
                "them to BoundedMALA itself, or learn a scale with sigma=<its prior>."
            )
        self.model, self.data, self.frozen = model, data, frozen
        mean, self._precision, self._constant = self.layout.zeros(), self.layout.zeros(), 0.0
        for name, (center, sd) in model._moments.items():
            part = self.slices[name]
            mean[part] = model._like_own({name: center})[name].reshape(-1)
            self._precision[part] = sd**-2
            self._constant += (part.stop - part.start) * math.log(sd * math.sqrt(2 * math.pi))
        self._mean = mean if mean.any() else None

    def _deviation(self, position: Tensor) -> Tensor:
        return position if self._mean is None else position - self._mean

    def log_terms(self, position: Tensor, rows: Rows | None, part: str) -> Terms:
        """One more part, ``"rest"``, is all but the weights' prior."""
        model, weights, terms = self.model, self.layout.unflatten(position), Terms()
        if model._learns_noise:
            transform, free = biject_to(model.sigma.support), weights[NOISE_SITE]
            weights[NOISE_SITE] = sigma = transform(free)
            if part != "rows":
                jacobian = transform.log_abs_det_jacobian(free, sigma).sum()
                terms[NOISE_SITE] = model.sigma.log_prob(sigma) + jacobian, 1
        if part not in ("rows", "rest"):
            terms["the weights' prior"] = self._precision * self._deviation(position) ** 2, -0.5
            terms["its normaliser"] = position.new_full((), self._constant), -1
        if part not in ("prior", "shared"):
            batch = self.data.take(slice(None) if rows is None else rows.indices)
            predicted = model._targets(weights, self.frozen, batch.inputs)
            values = model._likelihood.of_rows(predicted, batch.y, batch.weights)
            given = None if rows is None else rows.weights
            terms[OBSERVED_SITE] = values, self.data.size / len(values) if given is None else given
        return terms

    def potential(self, position: Tensor, rows: Rows | None, part: str = "all") -> Tensor:
        """For second derivatives, which fused attention and cuDNN's recurrent layers lack."""
        with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
            return super().potential(position, rows, part)

    def estimate(self, position: Tensor, rows: Rows | None, part: str = "all") -> Energy:
        if part != "all":
            return super().estimate(position, rows, part)
        terms, gradient = super().estimate(position, rows, "rest")
        deviation, share = self._deviation(position), 1 / self.temperature
        pull = self._precision * deviation
        gradient.add_(pull, alpha=share)
        terms.add_(fold(torch, pull.mul_(deviation), self.num_sums), alpha=share / 2)
        return Energy(terms.add_(share * self._constant / self.num_sums), gradient)

    def constrain(self, position: Tensor) -> Arrays:
        weights = self.layout.unflatten(position)
        if self.model._learns_noise:
            weights[NOISE_SITE] = biject_to(self.model.sigma.support)(weights[NOISE_SITE])
        return self.model._network.with_padding(weights, self.frozen)
