"""A net model's density, computed without Pyro's handlers and with the prior in closed form."""

import torch
from torch import Tensor
from torch.distributions import biject_to
from torch.nn.attention import SDPBackend, sdpa_kernel

from pp_bounded.models._net.data import Data
from pp_bounded.models._net.mode import NOISE_SITE, OBSERVED_SITE, Arrays
from pp_bounded.models._net.model import BaseModel
from pp_bounded.pyro._density import GaussianPriorDensity, Rows, Terms

from ._network import Network


class NetDensity(GaussianPriorDensity):
    """The density of ``model._run``. Through Pyro, a small net's prior costs as much as the net."""

    rows_are_checked = True

    def __init__(
        self, model: BaseModel[Network], data: Data, frozen: Arrays, temperature: float
    ) -> None:
        super().__init__(model._run, (data, frozen, model.batch_size), {}, temperature)
        if extra := sorted(set(self.structure.latent) - set(model.weights)):
            raise ValueError(
                f"The net declares the sites {extra}. Give the model that has "
                "them to BoundedMALA itself, or learn a scale with sigma=<its prior>."
            )
        self.model, self.data, self.frozen = model, data, frozen
        self.set_prior(
            {n: (model._like_own({n: mean})[n], sd) for n, (mean, sd) in model._moments.items()}
        )

    def other_terms(self, position: Tensor, rows: Rows | None, part: str) -> Terms:
        model, weights, terms = self.model, self.layout.unflatten(position), Terms()
        if model._learns_noise:
            transform, free = biject_to(model.sigma.support), weights[NOISE_SITE]
            weights[NOISE_SITE] = sigma = transform(free)
            if part != "rows":
                jacobian = transform.log_abs_det_jacobian(free, sigma).sum()
                terms[NOISE_SITE] = model.sigma.log_prob(sigma) + jacobian, 1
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

    def constrain(self, position: Tensor) -> Arrays:
        weights = self.layout.unflatten(position)
        if self.model._learns_noise:
            weights[NOISE_SITE] = biject_to(self.model.sigma.support)(weights[NOISE_SITE])
        return self.model._network.with_padding(weights, self.frozen)
