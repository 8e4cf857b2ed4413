"""``BoundedMALA``: the adapter between the pure chain and NumPyro's ``MCMC``."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import identity, is_prng_key

from pp_bounded._memory import check_fits
from pp_bounded._progress import heartbeat
from pp_bounded._sampler.metric import given_metric, given_scales
from pp_bounded._sampler.options import DEFAULT_BETA, Options
from pp_bounded._sampler.refusals import check_correction, check_no_data, checked_function
from pp_bounded._sampler.state import FIELDS, Clock

from . import binding, chain, gibbs, inputs, sites
from .arguments import Arguments
from .checks import require
from .density import Density
from .driver import Run, current_run
from .layout import Layout
from .notices import announce
from .start import Given, Start, first_states
from .state import BoundedMALAState

Args = tuple[Any, ...]
Kwargs = Mapping[str, Any] | None


class BoundedMALA(MCMCKernel):
    """Metropolis-adjusted Langevin sampling inside a reflecting wall around a mode.

    The target is the posterior restricted to a region of NumPyro's unconstrained space, so the
    draws are narrower than the full posterior's wherever the wall binds. The centre is the mode of
    the density in that space, Jacobian included. The region is fixed before the warm-up.

    Args:
        model: A NumPyro model with continuous latent sites. One plate may be subsampled.
        potential_fn: In place of a model, −log π as a function of a pytree.
        center: Site → value in the model's own space. By default each chain finds a mode.
        beta: Sets the radius: β‖σ‖₂ for the ball, β√d for the ellipsoid.
        radius: The radius itself. ``float("inf")`` samples the full posterior.
        region: ``"ball"``, or ``"ellipsoid"``: a ball in Laplace-whitened coordinates.
        curvature: Where σ comes from: ``"full"`` (Laplace marginals), ``"fisher"``,
            ``"diagonal"`` (the paper's H_ii^−½), ``"auto"``, or the scales themselves.
        boundary: ``"reflect"`` or ``"reject"``, both exact, or the paper's biased ``"project"``.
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
        init_strategy: Where the mode search begins; with a ``center`` or without a wall, where
            the chain begins.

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
        function = checked_function(model, potential_fn, init_strategy, "init_params to run()")
        self._function, self._is_model = function, model is not None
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
        self._binder = binding.Binder()
        self._subsampled = False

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
        # MCMC asks at every step, and this takes a fraction of device_get's time.
        shown = (state.step_size, state.tally._replace(pressure=None))
        step_size, tally = jax.tree.map(np.asarray, shown)
        text = f"step size {step_size:.2e}. acc. prob={tally.mean('acceptance'):.2f}"
        return text + (f". wall={tally.mean('contact'):.0%}" if self._options.bounded else "")

    def _bind(self, args: Args, kwargs: Kwargs) -> Density:
        density = self._binder.model(self._function, args, kwargs or {}, self._options.temperature)
        if density.structure and density.structure.objection:
            raise ValueError(density.structure.objection)
        self._subsampled = density.plate is not None
        return density

    def _density(self, state: BoundedMALAState, args: Args, kwargs: Kwargs) -> Density:
        """The density that ``state`` is to be moved under, which may be on other data."""
        layout = Layout.of(state.z, state.distance.ndim)
        if not self._is_model:
            return binding.potential(self._function, layout, self._options.temperature)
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
            # Compiled code hides the data's values, so a model's own checks get this one look.
            sites.inspect(
                self._function, Arguments.of(*density.arguments.unpack(), traceable=False)
            )
        else:
            check_no_data(args, kwargs)
            layout = inputs.layout_of_potential(center, init_params, chains)
            density = binding.potential(self._function, layout, self._options.temperature)
            inputs.check_potential(density)
        check_correction(self._options, density.plate)
        return density

    def _given(self, density: Density, center: Any, start: Any, args: Args, kwargs: Any) -> Given:
        options, layout = self._options, density.layout
        scales = None
        if not isinstance(options.curvature, str):
            shapes = dict(zip(layout.names, layout.shapes, strict=True))
            scales = given_scales(options.curvature, shapes)
        metric = given_metric(options.inverse_mass_matrix, layout.slices)
        given = Given(inputs.checked_center(density, center), scales, metric)
        if gibbs.siblings(kwargs) is None:
            return given
        gibbs.check_supports(self._function, density.arguments, kwargs)
        given = replace(given, in_gibbs=True)
        if not self._fits_region(center):
            return given
        joint_kwargs, values = gibbs.free_siblings(kwargs)
        joint = self._binder.model(self._function, args, joint_kwargs, options.temperature)
        return replace(given, joint=joint, joint_start=values | start)

    def _fits_region(self, center: Any) -> bool:
        """Whether the region depends on the data."""
        options = self._options
        measured = options.region_needs_curvature and isinstance(options.curvature, str)
        return options.bounded and (center is None or measured)

    def _start(
        self,
        key: jax.Array,
        num_warmup: int,
        init_params: Any,
        args: Args,
        kwargs: Kwargs,
        center: Any,
        run: Run,
    ) -> Start:
        """``init`` for any centre and driver. Chains with other centres share compiled code."""
        options, kwargs = self._options, kwargs or {}
        chains = () if is_prng_key(key) else key.shape[:1]
        density = self._first_density(center, init_params, chains, args, kwargs)
        siblings = gibbs.siblings(kwargs)
        start = inputs.checked_start(density, init_params, chains, constrained=siblings is not None)
        inputs.check_strategy(density, self._strategy, siblings)
        given = self._given(density, center, start, args, kwargs)
        if structure := density.structure:
            sites.warn_of_fixed_weights(structure)
        # MCMC holds about three copies of the draws at its peak.
        check_fits(
            3 * run.stored * density.stored_bytes(run.dropped),
            f"Keeping {run.stored:,} draws",
            "Raise thinning, or lower num_samples or num_chains.",
        )

        counts = np.array([0, num_warmup, run.length, run.thinning], np.int32)
        clock = Clock._make([*counts, np.False_])
        if siblings is not None and self._strategy is not None:
            start = None
        (state, laplace), findings = first_states(
            options, self._strategy, self._binder, density, given, clock, key, start
        )
        slack = require(options, findings, state.point.slack)
        return Start(replace(state, point=state.point._replace(slack=slack)), laplace)

    def init(
        self,
        rng_key: jax.Array,
        num_warmup: int,
        init_params: Any = None,
        model_args: Args = (),
        model_kwargs: Kwargs = None,
    ) -> BoundedMALAState:
        run = current_run()
        if run.mcmc is not None:
            self._binder.serve(run.mcmc, Arguments.of(model_args, model_kwargs))
        with heartbeat("Finding the mode and its curvature", shown=run.progress_bar):
            return self._start(
                rng_key, num_warmup, init_params, model_args, model_kwargs, self._center, run
            ).state

    def _step(self, density: Density, state: BoundedMALAState) -> BoundedMALAState:
        step, clock = partial(chain.step, self._options, density), state.clock
        if state.distance.ndim:
            step, clock = jax.vmap(step, in_axes=(0, None)), jax.tree.map(lambda a: a[0], clock)
        return step(state, clock)

    def sample(
        self, state: BoundedMALAState, model_args: Args = (), model_kwargs: Kwargs = None
    ) -> BoundedMALAState:
        density = self._density(state, model_args, model_kwargs)
        new = self._step(density, state)
        fitted = self._is_model and self._fits_region(self._center)
        if fitted or self._options.default_wall:
            clock = jax.tree.map(lambda a: a.ravel()[0], state.clock)
            fitted &= gibbs.siblings(model_kwargs or {}) is None
            new = announce(self._options, density.layout, new, clock, fitted=fitted)
        return new

    def postprocess_fn(self, model_args: Args, model_kwargs: Kwargs) -> Callable[[Any], Any]:
        if not self._is_model:
            return identity
        # Compiled, so that the parts of the model that no stored site needs are never run.
        constrain = self._binder.jit("constrain", partial(sites.constrain, self._function))
        return partial(constrain, self._bind(model_args, model_kwargs).arguments)

    def get_constrain_fn(self, model_args: Args, model_kwargs: Kwargs) -> Callable[[Any], Any]:
        if not self._is_model:
            return identity
        arguments = Arguments.of(model_args, model_kwargs, traceable=False)
        return partial(gibbs.constrain_block, self._function, arguments)

    def refresh(
        self, state: BoundedMALAState, model_args: Args, model_kwargs: Kwargs
    ) -> BoundedMALAState:
        return chain.refresh(self._density(state, model_args, model_kwargs), state)

    def wrap_model(self, wrapper: Callable[[Any], Any]) -> "BoundedMALA":
        if not self._is_model:
            raise ValueError("A kernel with a potential_fn cannot be a Gibbs block. Give a model.")
        kernel = copy.copy(self)
        kernel._function, kernel._binder = wrapper(self._function), binding.Binder()
        return kernel
