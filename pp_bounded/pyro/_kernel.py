"""``BoundedMALA``: the adapter between the pure chain and Pyro's ``MCMC``."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch.distributions import Transform
from torch.distributions.transforms import identity_transform

from pp_bounded import _refusals as refusals
from pp_bounded._arguments import check_names, whole
from pp_bounded._io.export import Finished
from pp_bounded._io.groups import Summary, stacked, statistics
from pp_bounded._memory import check_fits
from pp_bounded._placement.placement import around
from pp_bounded._progress import heartbeat
from pp_bounded._run.call import Settings
from pp_bounded._sampler.options import Options
from pp_bounded._sampler.sampler import Sampler
from pp_bounded._sampler.state import FIELDS, ChainState

from . import _caller, _chain, _checks, _start
from ._backend import seeded, to_numpy
from ._density import Density, ModelDensity, PotentialDensity
from ._host import Host, bind
from ._layout import Values
from ._sites import Call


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
        beta: float | str = "auto",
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
            inverse_mass_matrix=to_numpy(inverse_mass_matrix),
            adapt_mass_matrix=adapt_mass_matrix,
            dense_mass=dense_mass,
            target_accept_prob=target_accept_prob,
        ).for_kernel()
        self._sampler = Sampler.of(self._options)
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
            density = bind(Call(self.model, args, kwargs), self._options.temperature)
            if density.structure.objection:
                raise ValueError(density.structure.objection)
        refusals.check_correction(self._options, density.plate)
        return density

    def _first_state(self, density: Density) -> ChainState:
        if density.structure:
            density.structure.warn_of_omissions()
        options, strategy, initial = self._options, self._strategy, self._initial
        mode, origin = _start.locate(options, density, strategy, self._center, initial)
        with _start.preparing():
            chosen = initial is not None or strategy is not None
            placement = around(options, density, mode, origin, chosen=chosen)
        return _start.init(self._sampler, density, placement, self._num_warmup)

    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:
        """Read the model. The mode search waits until the first draw is asked for."""
        initial = vars(_caller.start_holder(self)).pop("_waiting_start", None)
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
        given = _caller.current_call().transforms or {}
        if twice := [
            n for n in self._bounded if given.get(n) not in (None, identity_transform.inv)
        ]:
            raise ValueError(f"The kernel constrains {twice} itself. Drop MCMC's transforms.")

    def _begin(self) -> tuple[Density, ChainState]:
        if self._density is None:
            raise ValueError("The kernel has no chain. Run it through MCMC, or call setup first.")
        if self._state is None:
            run, layout = _caller.current_call(), self._density.layout
            parts = [layout.slices[n] for n in getattr(self, "save_params", layout.slices)]
            size = sum(part.stop - part.start for part in parts) * layout.dtype.itemsize
            # MCMC holds three copies of the draws at its peak.
            check_fits(
                3 * run.stored * size * (layout.device.type == "cpu"),
                f"Keeping {run.stored:,} draws",
                "Lower num_samples or num_chains, name save_params, or use StreamingMCMC.",
            )
            with heartbeat("Finding the mode and its curvature", shown=run.progress_bar):
                start = self._first_state(self._density)
            self._move_to(self._density, start)
            return self._density, start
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
        _caller.start_holder(self)._waiting_start = params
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
        state = _chain.step(self._sampler, density, state)
        self._move_to(density, state)
        if state.clock.done > self._num_warmup:
            self._statistics.append(statistics(state))
        return self._params

    def logging(self) -> dict[str, str]:
        return {} if self._state is None else _chain.progress(self._sampler, self._state)

    def diagnostics(self) -> dict[str, Any]:
        """The chain's statistics, on the host: tensors cannot leave a process that is ending."""
        density, state = self._begin()
        fields = {name: np.array([draw[name] for draw in self._statistics]) for name in FIELDS}
        summary = to_numpy(Summary.of(state))
        return {
            "divergences": np.flatnonzero(fields["diverging"]).tolist(),
            "acceptance rate": float(summary.averages.mean("acceptance")),
            "sample stats": fields,
            "unconstrained center": density.layout.split(summary.center),
            "last state": summary,
        }

    def cleanup(self) -> None:
        self._density = self._state = self._initial = None
        self._params, self._statistics = {}, []


def _same(a: Values, b: Values) -> bool:
    return set(a) == set(b) and all(torch.equal(a[name], b[name]) for name in b)


def settings_of(kernel: BoundedMALA) -> Settings:
    def bound(args: Any, kwargs: Any, seed: int = 0, center: Any = None, start: Any = None) -> Host:
        with seeded(seed):
            density = kernel._bind(args, kwargs, center, start)
        if density.structure:
            density.structure.warn_of_omissions()
        return Host(density, seed, kernel._strategy)

    return Settings(kernel._options, kernel._center, kernel._strategy, bound)


def finished(mcmc: Any) -> Finished:
    kernel, run = mcmc.kernel, _caller.finished(mcmc)
    draws, host = to_numpy(run.samples), None
    if getattr(kernel, "model", None) is not None:
        host = Host.of(kernel.model, run.args, run.kwargs)
    if not isinstance(kernel, BoundedMALA):
        if "divergences" not in run.diagnostics[0]:
            return Finished(host, draws, {})
        numbers = np.arange(mcmc.num_samples)
        diverging = np.stack([np.isin(numbers, chain["divergences"]) for chain in run.diagnostics])
        return Finished(host, draws, {"diverging": diverging})
    if host is None:
        device = next((value.device for value in run.samples.values()), "cpu")
        center = run.diagnostics[0]["unconstrained center"]
        like = {name: torch.tensor(value, device=device) for name, value in center.items()}
        maps = {name: to_free.inv for name, to_free in (mcmc.transforms or {}).items()}
        maps = {n: own for n, own in maps.items() if n in like and own != identity_transform}
        host = Host(kernel._bind((), {}, like, None), transforms=maps)
    fields, summary = (
        stacked([chain[entry] for chain in run.diagnostics])
        for entry in ("sample stats", "last state")
    )
    return Finished(host, draws, fields, kernel._options, summary)
