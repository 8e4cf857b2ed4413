"""Warnings at the end of a plain ``MCMC`` run, sent from inside its compiled loop."""

import warnings
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from pp_bounded._sampler import wall
from pp_bounded._sampler.options import Options
from pp_bounded._sampler.state import Clock

from .layout import Layout
from .state import BoundedMALAState


def pressure_by_site(layout: Layout, pressure: Any) -> dict[str, Any]:
    return {name: pressure[..., part].sum(axis=-1) for name, part in layout.slices.items()}


def announce(
    options: Options, layout: Layout, state: BoundedMALAState, clock: Clock, *, fitted: bool
) -> BoundedMALAState:
    """Warn after the last draw if the default wall bound, or if a ``fitted`` region is stale.

    A callback with a declared effect would put every step of MCMC's progress bar on JAX's slow
    dispatch, at milliseconds each. So this one claims to be pure, and the state depends on it.
    """

    def warn(ended: Any, near: Any, contact: Any, pressure: dict[str, Any], changed: Any) -> Any:
        # Under vmap the branch below becomes unconditional.
        if not ended:
            return changed
        if fitted and np.any(changed):
            warnings.warn(wall.STALE_REGION, wall.WallWarning, stacklevel=1)
        bound = wall.binds(near, contact)
        if options.default_wall and bound.any():
            shares = {name: float(np.sum(value)) for name, value in pressure.items()}
            text = wall.notice(float(np.mean(near)), wall.pressing_sites(shares))
            warnings.warn(text, wall.WallWarning, stacklevel=1)
        return changed

    def send() -> jax.Array:
        tally, changed = state.tally, state.data_changed
        shares = (tally.mean("near_wall"), tally.mean("contact"))
        pressure = pressure_by_site(layout, tally.pressure)
        like = jax.ShapeDtypeStruct(changed.shape, changed.dtype)
        values = (ended, *shares, pressure, changed)
        return jax.pure_callback(warn, like, *values, vmap_method="sequential")

    ended = (clock.remaining == 1) & (clock.done >= clock.num_warmup)
    return replace(state, data_changed=jax.lax.cond(ended, send, lambda: state.data_changed))
