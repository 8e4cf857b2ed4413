"""Effective draws per gradient at a binding wall: reflection against rejection.

The target is a standard normal in d = 1000 with R = 0.5√d, and each test takes one step. Both
boundaries get the same search over step sizes, on a seed of its own, and start from exact draws.
"""

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC
from scipy import stats

from pp_bounded import BoundedMALA

SIZE = 1000
RADIUS = 0.5 * SIZE**0.5
STEPS = (0.01, 0.02, 0.04, 0.08, 0.16, 0.32)
WATCHED, THINNING = 100, 100


def exact_draw(seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    radii = RADIUS - np.linspace(0, 0.5, 5001)[1:]
    weights = np.exp(stats.chi(SIZE).logpdf(radii) - stats.chi(SIZE).logpdf(RADIUS))
    direction = rng.normal(size=SIZE)
    return rng.choice(radii, p=weights / weights.sum()) * direction / np.linalg.norm(direction)


def efficiency(boundary: str, step_size: float | None, seed: int, length: int) -> float:
    """The median ESS of the first coordinates, per gradient. A step of None is adapted."""
    kernel = BoundedMALA(
        potential_fn=lambda x: 0.5 * jnp.sum(x**2),
        center=np.zeros(SIZE),
        radius=RADIUS,
        curvature=1.0,
        boundary=boundary,
        num_steps=1,
        step_size=step_size,
        adapt_step_size=step_size is None,
        inverse_mass_matrix=1.0,
        adapt_mass_matrix=False,
    )
    mcmc = MCMC(
        kernel,
        num_warmup=2000,
        num_samples=length,
        thinning=THINNING if boundary == "reject" else THINNING // 10,
        postprocess_fn=lambda x: x[:WATCHED],
        progress_bar=False,
    )
    mcmc.run(jax.random.key(seed), init_params=exact_draw(seed))
    ess = np.median(effective_sample_size(np.asarray(mcmc.get_samples(group_by_chain=True))))
    return float(ess / mcmc.get_extra_fields()["num_gradients"].sum())


if __name__ == "__main__":
    tuned, adapted = {}, {}
    for boundary, length in (("reflect", 50_000), ("reject", 500_000)):
        best = max(
            STEPS, key=lambda step: np.nan_to_num(efficiency(boundary, step, 0, length // 2))
        )
        tuned[boundary] = efficiency(boundary, best, 1, length)
        adapted[boundary] = efficiency(boundary, None, 1, length)
        print(
            f"{boundary:<8} ESS per gradient: {tuned[boundary]:.5f} at the best step, {best}; "
            f"{adapted[boundary]:.5f} with the step adapted",
            flush=True,
        )
    peer = max(tuned["reject"], adapted["reject"])
    print(f"Reflection over the better rejection: {tuned['reflect'] / peer:.1f}× at its best step,")
    print(f"and {adapted['reflect'] / peer:.1f}× adapted.")
