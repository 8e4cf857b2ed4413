"""The contenders of ``efficiency.py``, behind one interface and one compiled loop."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.mcmc import adjusted_mclmc_dynamic
from efficiency_targets import Target
from jax.flatten_util import ravel_pytree
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import NUTS
from numpyro.infer.util import initialize_model

from pp_bounded import BoundedMALA

BLOCK = 1000
"""The warm-up's length, and the draws in one call of the compiled loop."""

SINGLE_STEP_THINNING = 10


class Wall(NamedTuple):
    center: jax.Array
    radius: float


class Problem:
    """A target as a potential of one flat vector, and perhaps a wall around it."""

    def __init__(self, target: Target, wall: Wall | None = None) -> None:
        self.target, self.wall = target, wall
        self._info = initialize_model(jax.random.key(0), target.model)
        start, self.unravel = ravel_pytree(self._info.param_info.z)
        self.size = start.size

    def potential(self, x: jax.Array) -> jax.Array:
        return self._info.potential_fn(self.unravel(x))

    def quantities(self, x: jax.Array) -> jax.Array:
        """With a wall, the logarithm of the gap to it is judged too."""
        values = self.target.quantities(self.unravel(x))
        if self.wall is None:
            return values
        gap = 1 - jnp.sum((x - self.wall.center) ** 2) / self.wall.radius**2
        return jnp.append(values, jnp.log(jnp.maximum(gap, 0) + 0.01 / self.size))

    def constrained(self, x: jax.Array) -> Any:
        return self._info.postprocess_fn(self.unravel(x))


class Draws(NamedTuple):
    """One chain's draws, and the processor seconds of each phase."""

    quantities: np.ndarray
    positions: np.ndarray
    gradients: int
    compiling: float
    warming: float
    sampling: float


def moments(quantities: np.ndarray, mean: np.ndarray) -> np.ndarray:
    return np.c_[quantities, (quantities - mean) ** 2].astype(float)


def effective_sizes(values: np.ndarray) -> np.ndarray:
    """From the chain's two halves, so that a drift counts against it."""
    with np.errstate(all="ignore"):
        sizes = effective_sample_size(values.reshape(2, -1, values.shape[1]))
    # Strongly antithetic draws can make the estimate negative, and a stuck chain makes it NaN.
    return np.nan_to_num(np.where(sizes < 0, len(values), sizes), nan=1)


@dataclass
class Sampler:
    """``step`` gives the next state and its number of gradients. The first BLOCK steps adapt."""

    problem: Problem
    init: Callable[[jax.Array], Any]
    step: Callable[[Any], tuple[Any, Any]]
    position: Callable[[Any], jax.Array]
    thinning: int = 1
    _loop: Any = None
    _compiling: float = 0.0

    def _block(self, state: Any) -> Any:
        def draw(state: Any, _: None) -> Any:
            if self.thinning == 1:
                state, gradients = self.step(state)
            else:
                state, gradients = jax.lax.scan(
                    lambda s, _: self.step(s), state, None, self.thinning
                )
            x = self.position(state)
            return state, (x, self.problem.quantities(x), gradients)

        return jax.lax.scan(draw, state, None, BLOCK)

    def run(self, seed: int, blocks: int) -> Draws:
        key = jax.random.key(seed)
        if self._loop is None:
            begin = time.process_time()
            self._loop = jax.jit(self._block).lower(self.init(key)).compile()
            self._compiling = time.process_time() - begin
        begin = time.process_time()
        state, _ = jax.block_until_ready(self._loop(self.init(key)))
        warm, parts = time.process_time(), []
        for _ in range(blocks):
            state, part = jax.block_until_ready(self._loop(state))
            parts.append(part)
        end, self.last_state = time.process_time(), state
        positions, quantities, gradients = map(np.concatenate, zip(*parts, strict=True))
        times = (self._compiling, warm - begin, end - warm)
        return Draws(quantities, positions, int(gradients.sum()), *times)


def bounded_mala(problem: Problem, **settings: Any) -> Sampler:
    if wall := problem.wall:
        settings |= {"center": problem.constrained(wall.center), "radius": wall.radius}
    kernel = BoundedMALA(problem.target.model, **settings)
    thinning = SINGLE_STEP_THINNING if settings.get("boundary") == "reject" else 1

    def step(state: Any) -> tuple[Any, Any]:
        state = kernel.sample(state)
        return state, state.num_gradients

    def init(key: jax.Array) -> Any:
        return kernel.init(key, BLOCK * thinning)

    return Sampler(problem, init, step, lambda state: state.chain.position, thinning)


def _onto_ball(wall: Wall, z: jax.Array) -> tuple[jax.Array, jax.Array]:
    """c + R·z / (1 + ‖z‖^p)^(1/p), and the log of its Jacobian.

    With p = 1.8√d a shell at the wall comes from a shell as thick as a Gaussian's. The usual
    p = 2 would give z heavy tails, which NUTS explores far more slowly.
    """
    power = max(2, 1.8 * z.size**0.5)
    log_shrink = -jax.nn.softplus(power / 2 * jnp.log(jnp.sum(z**2))) / power
    return wall.center + wall.radius * jnp.exp(log_shrink) * z, (z.size + power) * log_shrink


def nuts(problem: Problem, *, dense_mass: bool) -> Sampler:
    wall = problem.wall

    def mapped(z: jax.Array) -> jax.Array:
        x, log_jacobian = _onto_ball(wall, z)
        return problem.potential(x) - log_jacobian

    kernel = NUTS(potential_fn=mapped if wall else problem.potential, dense_mass=dense_mass)

    def init(key: jax.Array) -> Any:
        # NumPyro's own start, or one near the wall's centre.
        key, start_key = jax.random.split(key)
        reach = 0.1 / problem.size**0.5 if wall else 2
        start = jax.random.uniform(start_key, (problem.size,), minval=-reach, maxval=reach)
        return kernel.init(key, BLOCK, start, (), {})

    def step(state: Any) -> tuple[Any, Any]:
        state = kernel.sample(state, (), {})
        return state, state.num_steps

    return Sampler(problem, init, step, lambda s: _onto_ball(wall, s.z)[0] if wall else s.z)


class Whitening(NamedTuple):
    """A preconditioner from a long reference run, which BlackJAX's samplers get for nothing."""

    mean: jax.Array
    factor: jax.Array

    def __call__(self, y: jax.Array) -> jax.Array:
        return self.mean + (self.factor @ y if self.factor.ndim == 2 else self.factor * y)


class _Tuned(NamedTuple):
    inner: Any
    key: jax.Array
    log_step: jax.Array
    done: jax.Array
    mean_steps: jax.Array


def _tuned(
    problem: Problem, white: Whitening, begin: Any, move: Any, acceptance: float, thinning: int
) -> Sampler:
    """A BlackJAX kernel whose step size follows Robbins and Monro's rule during the warm-up."""

    def log_density(y: jax.Array) -> jax.Array:
        return -problem.potential(white(y))

    @jax.jit
    def init(key: jax.Array, mean_steps: float = 1.0) -> _Tuned:
        key, start_key, inner_key = jax.random.split(key, 3)
        inner = begin(0.1 * jax.random.normal(start_key, (problem.size,)), log_density, inner_key)
        return _Tuned(inner, key, jnp.float32(-2), jnp.int32(0), jnp.float32(mean_steps))

    def step(state: _Tuned) -> tuple[_Tuned, Any]:
        key, step_key = jax.random.split(state.key)
        size = jnp.exp(state.log_step)
        inner, rate, gradients = move(step_key, state.inner, log_density, size, state.mean_steps)
        gain = (state.done < BLOCK * thinning) * 5 * (state.done + 10.0) ** -0.7
        log_step = state.log_step + gain * (jnp.nan_to_num(rate) - acceptance)
        return _Tuned(inner, key, log_step, state.done + 1, state.mean_steps), gradients

    return Sampler(problem, init, step, lambda state: white(state.inner.position), thinning)


def mala(problem: Problem, white: Whitening) -> Sampler:
    kernel = blackjax.mala.build_kernel()

    def move(key: jax.Array, inner: Any, log_density: Any, size: jax.Array, _: Any) -> Any:
        inner, info = kernel(key, inner, log_density, size)
        return inner, info.acceptance_rate, 1

    def begin(y: jax.Array, log_density: Any, _: jax.Array) -> Any:
        return blackjax.mala.init(y, log_density)

    return _tuned(problem, white, begin, move, 0.574, SINGLE_STEP_THINNING)


def microcanonical(problem: Problem, white: Whitening, pilot_seed: int) -> Sampler:
    """The adjusted sampler, with the mean number of steps that did best in pilot runs."""
    lengths = adjusted_mclmc_dynamic.make_random_trajectory_length_fn(True)
    kernel = adjusted_mclmc_dynamic.build_kernel(lengths)

    def move(key: jax.Array, inner: Any, log_density: Any, size: jax.Array, steps: Any) -> Any:
        inner, info = kernel(key, inner, log_density, size, integration_steps_params=(steps,))
        # Its integrator takes two gradients a step.
        return inner, info.acceptance_rate, 2 * info.num_integration_steps

    sampler = _tuned(problem, white, adjusted_mclmc_dynamic.init, move, 0.9, 1)
    init, speeds = sampler.init, {}
    for steps in (1.5, 2.0, 3.0, 5.0, 8.0, 14.0, 25.0, 50.0):
        sampler.init = jax.tree_util.Partial(init, mean_steps=steps)
        draws = sampler.run(pilot_seed, 2)
        values = moments(draws.quantities, draws.quantities.mean(axis=0))
        speeds[steps] = effective_sizes(values).min() / draws.sampling
        if speeds[steps] < max(speeds.values()) / 2 and effective_sizes(values).min() > 100:
            break
    sampler.init = jax.tree_util.Partial(init, mean_steps=max(speeds, key=speeds.__getitem__))
    return sampler
