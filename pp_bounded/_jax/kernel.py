"""``BoundedMALA``: the adapter between the pure chain and NumPyro's ``MCMC``."""

import copy
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from numpyro.infer import MCMC
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import identity, is_prng_key

from pp_bounded._arguments import flag
from pp_bounded._io.export import NO_DRAWS, Finished
from pp_bounded._io.groups import Summary
from pp_bounded._memory import check_fits
from pp_bounded._progress import heartbeat
from pp_bounded._refusals import check_correction, check_no_data, checked_function
from pp_bounded._run.call import Settings
from pp_bounded._sampler.options import Options
from pp_bounded._sampler.sampler import Sampler
from pp_bounded._sampler.state import FIELDS, Clock

from . import binding, chain, checks, gibbs, sites
from .arguments import Arguments
from .chain import BoundedMALAState, arguments_of, current_call
from .density import Density
from .host import Host, given_of
from .layout import Layout, named_leaves
from .start import Given, first_states

_MESSAGE_SECONDS = 0.05

Args = tuple[Any, ...]
Kwargs = Mapping[str, Any] | None


class BoundedMALA(MCMCKernel):
    """Metropolis-adjusted Langevin sampling inside a reflecting wall around a mode.

    By default the draws are the full posterior's: the warm-up moves the wall out beyond the mass.
    With a number for ``beta`` or ``radius`` the wall is fixed, and the target is the posterior
    restricted to a region of NumPyro's unconstrained space. The centre is the mode of the density
    in that space, Jacobian included.

    Args:
        model: A NumPyro model. Discrete latent sites are summed out, or one plate is subsampled.
        potential_fn: In place of a model, −log π as a function of a pytree.
        center: Site → value in the model's own space. By default each chain finds a mode.
        beta: A number fixes the radius: β‖σ‖₂ for the ball, β√d for the ellipsoid. With ``"auto"``
            the wall never cuts the posterior.
        radius: The radius itself. ``float("inf")`` is no wall at all.
        region: ``"ball"``, or ``"ellipsoid"``: a ball in Laplace-whitened coordinates.
        curvature: Where σ comes from: ``"full"`` (Laplace marginals), ``"fisher"``,
            ``"diagonal"`` (the paper's H_ii^−½), ``"auto"``, or the scales themselves.
        boundary: At a fixed wall: ``"reflect"`` or ``"reject"``, both exact, or the paper's biased
            ``"project"``.
        num_steps: Langevin steps per Metropolis test. 1 is plain MALA; ``"auto"`` adapts it.
        correction: The Metropolis test of a subsampled model: ``"full"`` (exact, and what
            ``"auto"`` means), ``"batch"`` or ``"none"``. The last two need a ``step_size``.
        temperature: Samples π^(1/T).
        step_size: The first step, or the only one. Under the identity metric, the paper's ε.
        adapt_step_size: On by default, unless the correction is inexact.
        inverse_mass_matrix: The first metric, as for ``NUTS``, or one number. By default it
            comes from the curvature.
        adapt_mass_matrix: On by default, unless the correction is inexact.
        dense_mass: As for ``NUTS``. By default dense for a small model's full Hessian.
        target_accept_prob: By default 0.85; with a fixed ``num_steps``, 0.574 for one and 0.75
            for more.
        init_strategy: Where the mode search begins; with a ``center`` or without a fixed wall,
            where the chain begins.
        forward_mode_differentiation: As for ``NUTS``: for a model with a ``while_loop``.

    Example:
        >>> import jax, numpyro, numpyro.distributions as dist
        >>> from numpyro.infer import MCMC
        >>> def model():
        ...     numpyro.sample("x", dist.Normal(3, 1))
        >>> mcmc = MCMC(BoundedMALA(model, beta=1), num_warmup=100, num_samples=100,
        ...             progress_bar=False)
        >>> mcmc.run(jax.random.key(0))
        >>> bool(abs(mcmc.get_samples()["x"] - 3).max() < 1.001)
        True
    """

    # MCMC calls init again, mode search and all, before it continues a kernel that lacks this.
    _sample_fn = True

    def __init__(
        self,
        model: Callable[..., Any] | None = None,
        potential_fn: Callable[[Any], Any] | None = None,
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
        forward_mode_differentiation: bool = False,
    ) -> None:
        function = checked_function(model, potential_fn, init_strategy, "init_params to run()")
        self._function, self._is_model = function, model is not None
        self._center, self._strategy = center, init_strategy
        self._forward = flag("forward_mode_differentiation", forward_mode_differentiation)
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
        ).for_kernel()
        self._sampler = Sampler.of(self._options)
        self._binder = binding.Binder()
        self._subsampled = False
        self._shown = -math.inf, ""

    @property
    def model(self) -> Callable[..., Any] | None:
        """The model, for ArviZ and Gibbs; a subsampled one is seen on all its data."""
        if not self._is_model:
            return None
        return sites.Repeatable(self._function) if self._subsampled else self._function

    @property
    def sample_field(self) -> str:
        return "z"

    @property
    def default_fields(self) -> tuple[str, ...]:
        return ("z", *FIELDS)

    def get_diagnostics_str(self, state: BoundedMALAState) -> str:
        # A bar asks at every draw, and reading a value waits for the device.
        if (now := time.monotonic()) > self._shown[0] + _MESSAGE_SECONDS:
            averages = state.averages._replace(means=np.asarray(state.averages.means))
            shown = self._sampler.progress(state.step_size.item(), averages)
            self._shown = now, ", ".join(map("=".join, shown.items()))
        return self._shown[1]

    def _bind(self, args: Args, kwargs: Kwargs) -> Density:
        temperature = self._options.temperature
        density = self._binder.model(self._function, args, kwargs or {}, temperature, self._forward)
        if density.structure and density.structure.objection:
            raise ValueError(density.structure.objection)
        self._subsampled = density.plate is not None
        return density

    def _density(self, state: BoundedMALAState, args: Args, kwargs: Kwargs) -> Density:
        """The density that ``state`` is to be moved under, which may be on other data."""
        layout = Layout.of(state.z, state.distance.ndim)
        if not self._is_model:
            return binding.potential(
                self._function, layout, self._options.temperature, self._forward
            )
        density = self._bind(args, kwargs)
        if density.layout != layout:
            raise ValueError(
                "The latent sites differ from those of the state that is being continued. Run "
                "the warm-up again: set post_warmup_state to None."
            )
        return binding.with_sums(density, state.point.terms.shape[-1])

    def _first_density(
        self, center: Any, init_params: Any, chains: tuple[int, ...], args: Args, kwargs: Kwargs
    ) -> Density:
        if self._is_model:
            density = self._bind(args, kwargs)
            if density.arguments.arrays:
                # Compiled code hides the inputs' values, so a model's own checks get this one look.
                concrete = Arguments.of(*density.arguments.unpack(), traceable=False)
                sites.inspect(self._function, concrete)
        else:
            check_no_data(args, kwargs)
            layout = checks.layout_of_potential(center, init_params, chains)
            density = binding.potential(
                self._function, layout, self._options.temperature, self._forward
            )
            checks.check_potential(density)
        check_correction(self._options, density.plate)
        checks.check_strategy(density, self._strategy, gibbs.siblings(kwargs or {}))
        if density.structure:
            density.structure.warn_of_omissions()
        return density

    def _given(self, density: Density, center: Any, start: Any, args: Args, kwargs: Any) -> Given:
        given = given_of(self._options, density, center)
        if gibbs.siblings(kwargs) is None:
            return given
        gibbs.check_supports(self._function, density.arguments, kwargs)
        given = replace(given, in_gibbs=True)
        if not self._fits_region(center):
            return given
        joint_kwargs, values = gibbs.free_siblings(kwargs)
        return replace(given, joint=self._bind(args, joint_kwargs), joint_start=values | start)

    def _fits_region(self, center: Any) -> bool:
        """Whether the region depends on the data."""
        options = self._options
        measured = options.region_needs_curvature and isinstance(options.curvature, str)
        return options.bounded and (center is None or measured)

    def init(
        self,
        rng_key: jax.Array,
        num_warmup: int,
        init_params: Any = None,
        model_args: Args = (),
        model_kwargs: Kwargs = None,
    ) -> BoundedMALAState:
        call, kwargs = current_call(), model_kwargs or {}
        binder = self._binder = binding.Binder()
        self._shown = -math.inf, ""
        chains = () if is_prng_key(rng_key) else rng_key.shape[:1]
        density = self._first_density(self._center, init_params, chains, model_args, kwargs)
        in_gibbs = gibbs.siblings(kwargs) is not None
        start = checks.checked_start(density, init_params, chains, constrained=in_gibbs)
        given = self._given(density, self._center, start, model_args, kwargs)
        # MCMC holds about three copies of the draws at its peak.
        check_fits(
            3 * call.stored * density.stored_bytes(call.dropped),
            f"Keeping {call.stored:,} draws",
            "Raise thinning, or lower num_samples or num_chains.",
        )
        clock = Clock._make(
            [*np.array([0, num_warmup, call.length, call.thinning], "i4"), np.False_]
        )
        if in_gibbs and self._strategy is not None:
            start = None
        with heartbeat("Finding the mode and its curvature", shown=call.progress_bar):
            state = first_states(
                self._options, self._strategy, binder, density, given, clock, rng_key, start
            )
        return BoundedMALAState.of(state)

    def sample(
        self, state: BoundedMALAState, model_args: Args = (), model_kwargs: Kwargs = None
    ) -> BoundedMALAState:
        density = self._density(state, model_args, model_kwargs)
        return state.of(chain.step(self._sampler, density, state.chain))

    def postprocess_fn(self, model_args: Args, model_kwargs: Kwargs) -> Callable[[Any], Any]:
        if not self._is_model:
            return identity
        # Compiled, so that the parts of the model that no stored site needs are never run.
        constrain = self._binder.jit("constrain", Density.constrain)
        return partial(constrain, self._bind(model_args, model_kwargs))

    def get_constrain_fn(self, model_args: Args, model_kwargs: Kwargs) -> Callable[[Any], Any]:
        if not self._is_model:
            return identity
        arguments = Arguments.of(model_args, model_kwargs, traceable=False)
        return partial(gibbs.constrain_block, self._function, arguments)

    def refresh(
        self, state: BoundedMALAState, model_args: Args, model_kwargs: Kwargs
    ) -> BoundedMALAState:
        return state.of(chain.refresh(self._density(state, model_args, model_kwargs), state.chain))

    def wrap_model(self, wrapper: Callable[[Any], Any]) -> "BoundedMALA":
        if not self._is_model:
            raise ValueError("A kernel with a potential_fn cannot be a Gibbs block. Give a model.")
        kernel = copy.copy(self)
        kernel._function, kernel._binder = wrapper(self._function), binding.Binder()
        return kernel


def settings_of(kernel: BoundedMALA) -> Settings:
    kernel = copy.copy(kernel)
    kernel._binder = binding.Binder()

    def bind(
        args: Args, kwargs: Kwargs, key: Any = None, center: Any = None, start: Any = None
    ) -> Host:
        density = kernel._first_density(center, start, (), args, kwargs)
        return Host(kernel._binder, density, key, kernel._strategy)

    return Settings(kernel._options, kernel._center, kernel._strategy, bind)


def finished(mcmc: MCMC) -> Finished:
    kernel, state = mcmc.sampler, mcmc.last_state
    ours = isinstance(kernel, BoundedMALA)
    # After warmup() alone, MCMC holds draws of zeros.
    if state is None or (ours and np.all(state.clock.done <= state.clock.num_warmup)):
        raise ValueError(NO_DRAWS)
    args, kwargs = arguments_of(mcmc)
    draws = named_leaves(jax.device_get(mcmc.get_samples(group_by_chain=True)))
    fields = mcmc.get_extra_fields(group_by_chain=True)
    if not ours:
        model = getattr(kernel, "model", None)
        return Finished(None if model is None else Host.of(model, args, kwargs), draws, fields)
    summary = jax.device_get(Summary.of(state.chain))
    if mcmc.num_chains == 1:
        summary = jax.tree.map(lambda leaf: leaf[None], summary)
    summary = summary._replace(stale=summary.stale & kernel._fits_region(kernel._center))
    host = Host(binding.Binder(), kernel._density(state, args, kwargs))
    return Finished(host, draws, fields, kernel._options, summary)
