"""One run of a Pyro model, at given values of its latent sites and on given rows."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.infer import config_enumerate
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints

from pp_bounded._sampler.backend import Plate

from ._backend import elementary, has_fixed_bounds
from ._layout import Values

Site = dict[str, Any]


class Call(NamedTuple):
    """A model with its arguments."""

    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def enumerated(self, nesting: int) -> "Call":
        """In which each discrete site takes all its values, as under NUTS."""
        return self._replace(model=poutine.enum(config_enumerate(self.model), -1 - nesting))


class Recorder(Messenger):
    """Records the sites, at a small part of the cost of ``poutine.trace`` and ``condition``.

    Latent sites take the unconstrained values ``free``, or else what ``choose`` gives in their own
    space. The subsampled plate takes ``indices``, by default its first rows. A discrete site that
    is not being enumerated is drawn.
    """

    def __init__(
        self,
        free: Values | None = None,
        indices: Tensor | None = None,
        choose: Callable[[Site], Any] | None = None,
    ) -> None:
        self.free, self.indices, self.choose = free, indices, choose
        self.sites: dict[str, Site] = {}
        self.latent: Values = {}
        self.discrete: list[str] = []
        self.jacobians: Values = {}
        self.plates: dict[str, Plate] = {}
        self.parameters: dict[str, None] = {}

    def of(self, call: Call) -> "Recorder":
        with self:
            call.model(*call.args, **call.kwargs)
        if self.free is not None and len(self.latent) < len(self.free):
            raise _changing(sorted(set(self.free) - set(self.latent))[0])
        return self

    def _process_message(self, msg: Any) -> None:
        name = msg["name"]
        if msg["type"] == "sample":
            if site_is_subsample(msg):
                self._fill_plate(msg)
            elif name in self.sites:
                raise ValueError(f"The model has two sites called {name!r}. Rename one.")
            else:
                self.sites[name] = msg
                if msg["value"] is None and msg["fn"].support.is_discrete:
                    self.discrete.append(name)
                    msg["value"] = msg["fn"].sample()
                elif msg["value"] is None:
                    self.latent[name] = msg["value"] = self._value(msg)
        elif msg["type"] == "param":
            self.parameters[name] = None

    def _postprocess_message(self, msg: Any) -> None:
        """Nothing, faster than the inherited method does it."""

    def _fill_plate(self, msg: Site) -> None:
        size, batch_size, device = msg["fn"].size, msg["fn"].subsample_size, msg["fn"].device
        if msg["value"] is not None or batch_size is None or batch_size >= size:
            return
        self.plates[msg["name"]] = Plate(msg["name"], int(size), int(batch_size))
        first = self.indices is None
        msg["value"] = torch.arange(batch_size, device=device) if first else self.indices

    def _value(self, msg: Site) -> Tensor:
        if self.free is None:
            assert self.choose is not None
            return self.choose(msg)
        if msg["name"] not in self.free:
            raise _changing(msg["name"])
        free, support = self.free[msg["name"]], msg["fn"].support
        if is_real(support):
            return free
        # From this run's own support, whose bounds may depend on earlier sites.
        transform = bijection(support)
        value = transform(free)
        self.jacobians[msg["name"]] = transform.log_abs_det_jacobian(free, value)
        return value

    def unconstrained(self) -> Values:
        """The latent values in the unconstrained space; NaN where one is not in its support."""
        values = {}
        for name, value in self.latent.items():
            support = self.sites[name]["fn"].support
            free = bijection(support).inv(value)
            values[name] = free if support.check(value).all() else free * torch.nan
        return values


def _changing(name: str) -> ValueError:
    return ValueError(
        f"The latent site {name!r} is there in some runs of the model and not in others. "
        "BoundedMALA needs the same sites every time: sample it always."
    )


def is_invalid_parameter(error: Exception) -> bool:
    """Whether torch raised where JAX would have given NaN."""
    checked = isinstance(error, ValueError) and "but found invalid values" in str(error)
    return checked or isinstance(error, torch.linalg.LinAlgError)


def log_prob(site: Site) -> Tensor:
    values = site["fn"].log_prob(site["value"], *site["args"], **site["kwargs"])
    return values if site["mask"] is None else scale_and_mask(values, mask=site["mask"])


def bijection(support: Any) -> Transform:
    """From the unconstrained space. Torch itself has none for a mixture."""
    return biject_to(elementary(support) if has_fixed_bounds(support) else support)


def is_real(support: Any) -> bool:
    return elementary(support) is constraints.real


def wrappers(distribution: Any) -> list[Any]:
    """The distribution, and each one that it masks, expands or reshapes."""
    kinds = (dist.ExpandedDistribution, dist.MaskedDistribution, torch.distributions.Independent)
    chain = [distribution]
    while isinstance(chain[-1], kinds):
        chain.append(chain[-1].base_dist)
    return chain


def is_deterministic(site: Site) -> bool:
    return bool(site["infer"].get("_deterministic"))


def is_reparameterised(site: Site) -> bool:
    """Whether it is a latent site that ``poutine.reparam`` computes from others.

    Pyro marks such a site as observed, at a Delta on its own value.
    """
    base = wrappers(site["fn"])[-1]
    if not (site["is_observed"] and isinstance(base, dist.Delta)):
        return False
    return base.v.data_ptr() == site["value"].data_ptr()


def unmasked(site: Site) -> Tensor:
    """An observed site's value, with NaN where a mask hides it."""
    value, fn = site["value"], site["fn"]
    masks = [(d._mask, d) for d in wrappers(fn) if isinstance(d, dist.MaskedDistribution)]
    for mask, of in masks + ([] if site["mask"] is None else [(site["mask"], fn)]):
        mask = torch.as_tensor(mask, device=value.device)[(..., *[None] * len(of.event_shape))]
        value = torch.where(mask, value, torch.nan)
    return value


def is_factor(site: Site) -> bool:
    return isinstance(wrappers(site["fn"])[-1], dist.Unit)


def plate_dim(site: Site, plate: Plate | None) -> int | None:
    """The site's batch axis along the subsampled plate, if it lies in that."""
    if plate is not None:
        for frame in site["cond_indep_stack"]:
            if frame.name == plate.name:
                return frame.dim
    return None


def simulated(site: Site) -> Tensor:
    """New observations. They may broadcast against their distribution; each needs its own draw."""
    fn = site["fn"]
    shape = torch.broadcast_shapes(site["value"].shape, fn.batch_shape + fn.event_shape)
    return fn.expand(shape[: len(shape) - len(fn.event_shape)]).sample()


def outside_support(site: Site) -> bool:
    """Whether an observation that counts is impossible, which torch would not notice."""
    chain = wrappers(site["fn"])
    if is_deterministic(site) or any(isinstance(d, dist.MaskedDistribution) for d in chain):
        return False
    try:
        inside = site["fn"].support.check(site["value"])
    except (NotImplementedError, AttributeError, ValueError):
        return False
    if site["mask"] is not None:
        inside = inside | ~torch.as_tensor(site["mask"], device=inside.device)
    return not inside.all()
