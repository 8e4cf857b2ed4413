"""Warnings at the end of a plain ``MCMC`` run, sent from inside its compiled loop."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pp_bounded import _wall
from pp_bounded._jax.layout import Layout
from pp_bounded._jax.state import BoundedMALAState
from pp_bounded._options import Options
from pp_bounded._state import Clock


def pressure_by_site(layout: Layout, pressure: Any) -> dict[str, Any]:
    return {name: pressure[..., part].sum(axis=-1) for name, part in layout.slices.items()}


def announce(
    options: Options, layout: Layout, state: BoundedMALAState, clock: Clock, *, fitted: bool
) -> None:
    """Warn after the last draw if the default wall bound, or if a ``fitted`` region is stale."""

    def warn(ended: Any, near: Any, contact: Any, pressure: dict[str, Any], changed: Any) -> None:
        # Under vmap the branch below becomes unconditional.
        if not ended:
            return
        if fitted and np.any(changed):
            warnings.warn(_wall.STALE_REGION, _wall.WallWarning, stacklevel=1)
        bound = _wall.binds(near, contact)
        if options.default_wall and bound.any():
            shares = {name: float(np.sum(value)) for name, value in pressure.items()}
            text = _wall.notice(float(np.mean(near)), _wall.pressing_sites(shares))
            warnings.warn(text, _wall.WallWarning, stacklevel=1)

    def send() -> None:
        tally = state.tally
        shares = (tally.mean("near_wall"), tally.mean("contact"))
        pressure = pressure_by_site(layout, tally.pressure)
        jax.debug.callback(warn, ended, *shares, pressure, jnp.any(state.data_changed))

    ended = (clock.remaining == 1) & (clock.done >= clock.num_warmup)
    jax.lax.cond(ended, send, lambda: None)
