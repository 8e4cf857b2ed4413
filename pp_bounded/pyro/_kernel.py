"""``BoundedMALA``: the adapter between the pure chain and Pyro's ``MCMC``."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyro
import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch.distributions import Transform
from torch.distributions.transforms import identity_transform

from pp_bounded._arguments import check_names, whole
from pp_bounded._io import report
from pp_bounded._io.labels import Labels
from pp_bounded._memory import check_fits
from pp_bounded._progress import heartbeat
from pp_bounded._sampler import refusals
from pp_bounded._sampler.options import DEFAULT_BETA, Options
from pp_bounded._sampler.state import ChainState

from . import _chain, _checks, _driver
from ._density import Density, ModelDensity, PotentialDensity
from ._layout import Values
from ._sites import Call
from ._start import Start, first_state
from ._structure import inspect, warn_of_fixed_weights


@contextmanager
def _preparing() -> Iterator[None]:
    """Without torch's validation, whose errors name no site."""
    with _chain.arithmetic(), pyro.validation_enabled(False):
        yield


def bind(call: Call, temperature: float) -> ModelDensity:
    """A model's density. A net's model brings one that runs without Pyro's handlers."""
    with _preparing():
        if hasattr(type(call.model), "_density"):
            model: Any = call.model
            return model._density(temperature, *call.args, **call.kwargs)
        return ModelDensity(call, inspect(call), temperature)


class BoundedMALA(MCMCKernel):
    """Metropolis-adjusted Langevin sampling inside a reflecting wall around a mode, for Pyro.

    The arguments, their defaults and the target are those of ``pp_bounded.BoundedMALA``. The
    ``model`` is a Pyro model, a ``potential_fn`` takes a dict of tensors, and an ``init_strategy``
    is one of ``pyro.infer.autoguide``'s. Random numbers come from torch's global generator.

    Example:
        >>> import pyro, pyro.distributions as dist
        >>> from pyro.infer import MCMC
        >>> def model():
        ...     pyro.sample("x", dist.Normal(3.0, 1.0))
        >>> mcmc = MCMC(BoundedMALA(model, beta=1), num_samples=100, disable_progbar=True)
        >>> mcmc.run()
        >>> bool(abs(mcmc.get_samples()["x"] - 3).max() < 1.001)
        True
    """

    def __init__(
        self,
        model: Callable[..., Any] | None = None,
        potential_fn: Callable[[Values], Any] | None = None,
        *,
        center: Any = None,
        beta: float = DEFAULT_BETA,
        radius: float | None = None,
        region: str = "ball",
        curvature: Any = "auto",
        boundary: str = "reflect",
        num_steps: int | str = "auto",
        correction: str = "auto",
        temperature: float = 1.0,
        step_size: float | None = None,
        adapt_step_size: bool | None = None,
        inverse_mass_matrix: Any = None,
        adapt_mass_matrix: bool | None = None,
        dense_mass: bool | Sequence[Sequence[str]] | None = None,
        target_accept_prob: float | None = None,
        init_strategy: Callable[..., Any] | None = None,
    ) -> None:
        refusals.checked_function(model, potential_fn, init_strategy, "initial_params to MCMC")
        self.model, self.potential_fn = model, potential_fn
        self.transforms: dict[str, Transform] | None = None
        self._center, self._strategy = center, init_strategy
        self._options = Options(
            beta=beta,
            radius=radius,
            region=region,
            curvature=curvature,
            boundary=boundary,
            num_steps=num_steps,
            correction=correction,
            temperature=temperature,
            step_size=step_size,
            adapt_step_size=adapt_step_size,
            inverse_mass_matrix=inverse_mass_matrix,
            adapt_mass_matrix=adapt_mass_matrix,
            dense_mass=dense_mass,
            target_accept_prob=target_accept_prob,
        )
        self._saved: list[str] | None = None
        self._density: Density | None = None
        self._state: ChainState | None = None
        self._initial: Any = None
        self._params: Values = {}
        self._statistics: list[dict[str, Any]] = []

    def _bind(self, args: Any, kwargs: Mapping[str, Any], center: Any, initial: Any) -> Density:
        density: Density
        if self.model is None:
            assert self.potential_fn is not None
            refusals.check_no_data(args, kwargs)
            layout = _checks.layout_of_potential(center, initial)
            density = PotentialDensity(self.potential_fn, layout, self._options.temperature)
        else:
            with _checks.evaluation_mode_required():
                density = bind(Call(self.model, args, kwargs), self._options.temperature)
            if density.structure.objection:
                raise ValueError(density.structure.objection)
        refusals.check_correction(self._options, density.plate)
        return density

    def _start(self, density: Density, center: Any, initial: Any, num_warmup: int) -> Start:
        warn_of_fixed_weights(density.structure)
        with _preparing():
            return first_state(self._options, density, self._strategy, center, initial, num_warmup)

    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:
        """Read the model. The mode search waits until the first draw is asked for."""
        initial = vars(_driver.start_holder(self)).pop("_waiting_start", None)
        self.cleanup()
        self._initial, self._num_warmup = initial, whole("warmup_steps", warmup_steps, 0)
        self._density = density = self._bind(args, kwargs, self._center, initial)
        check_names("save_params", self._saved or (), density.slices)

        # MCMC maps the draws once, at the end. No one map serves a site whose bounds move with
        # the data or with other sites, so such a site is handed over in its own space.
        latent = density.structure.latent if density.structure else {}
        self._bounded = [name for name, site in latent.items() if site.transform is None]
        # In place, because an MCMC that is run again keeps the dict that it first saw.
        self.transforms = {} if self.transforms is None else self.transforms
        self.transforms.clear()
        for name, site in latent.items():
            self.transforms[name] = (site.transform or identity_transform).inv
        given = _driver.current_run().transforms or {}
        if twice := [
            n for n in self._bounded if given.get(n) not in (None, identity_transform.inv)
        ]:
            raise ValueError(f"The kernel constrains {twice} itself. Drop MCMC's transforms.")

    def _begin(self) -> tuple[Density, ChainState]:
        if self._density is None:
            raise ValueError("The kernel has no chain. Run it through MCMC, or call setup first.")
        if self._state is None:
            run, layout = _driver.current_run(), self._density.layout
            parts = [layout.slices[n] for n in getattr(self, "save_params", layout.slices)]
            size = sum(part.stop - part.start for part in parts) * layout.dtype.itemsize
            # MCMC holds three copies of the draws at its peak.
            check_fits(
                3 * run.stored * size * (layout.device.type == "cpu"),
                f"Keeping {run.stored:,} draws",
                "Lower num_samples or num_chains, name save_params, or use StreamingMCMC.",
            )
            with heartbeat("Finding the mode and its curvature", shown=run.progress_bar):
                start = self._start(self._density, self._center, self._initial, self._num_warmup)
            self._move_to(self._density, start.state)
            return self._density, start.state
        return self._density, self._state

    def _move_to(self, density: Density, state: ChainState) -> None:
        self._state, position = state, state.position
        self._params = density.layout.unflatten(position)
        if self._bounded and isinstance(density, ModelDensity):
            values = density.constrain(position)
            self._params |= {name: values[name] for name in self._bounded}

    @property
    def initial_params(self) -> Values:
        """Where the chain stands. Set it, in the unconstrained space, to choose the start."""
        self._begin()
        return self._params

    @initial_params.setter
    def initial_params(self, params: Values) -> None:
        _driver.start_holder(self)._waiting_start = params
        self._initial, self._state = params, None

    @property
    def save_params(self) -> list[str]:
        if self._saved is None:
            raise AttributeError("save_params was not given, so every site is saved.")
        return self._saved

    @save_params.setter
    def save_params(self, names: Iterable[str]) -> None:
        # MCMC joins the sites in this order, but takes them apart in sorted order.
        self._saved = [names] if isinstance(names, str) else sorted(set(names))

    def sample(self, params: Values) -> Values:
        density, state = self._begin()
        if params is not self._params and not _same(params, self._params):
            raise ValueError(
                "sample continues the chain from the values that it last returned. To start "
                "elsewhere, set initial_params."
            )
        state = _chain.step(self._options, density, state)
        self._move_to(density, state)
        if state.clock.done > self._num_warmup:
            self._statistics.append(_chain.statistics(state))
        return self._params

    def logging(self) -> dict[str, str]:
        return {} if self._state is None else _chain.progress(self._options, self._state)

    def diagnostics(self) -> dict[str, Any]:
        """The chain's statistics. ``MCMC`` asks once, at its end, so this warns of the wall."""
        density, state = self._begin()
        fields, summary = _chain.by_field(self._statistics), _chain.summary(state)
        if self._options.default_wall:
            alone = _chain.stacked([summary])
            groups = report.region_groups(
                self._options, alone, [False], density.layout, (), Labels()
            )
            report.warn_of_wall(groups["region"])
        return {
            "divergences": np.flatnonzero(fields["diverging"]).tolist(),
            "acceptance rate": float(summary.tally.mean("acceptance")),
            "sample stats": fields,
            "unconstrained center": density.layout.split(summary.center),
            "last state": summary,
        }

    def cleanup(self) -> None:
        self._density = self._state = self._initial = None
        self._params, self._statistics = {}, []


def _same(a: Values, b: Values) -> bool:
    return set(a) == set(b) and all(torch.equal(a[name], b[name]) for name in b)
