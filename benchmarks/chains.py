"""Two chains on two cores, against one after the other. Run it on an idle machine.

Each time is by the clock, of a whole ``MCMC.run`` in which compiling is counted apart.
"""

import time

import jax
import numpy as np
import numpyro
from efficiency_targets import logistic
from numpyro.infer import MCMC

from pp_bounded import BoundedMALA


def seconds(method: str) -> float:
    kernel = BoundedMALA(logistic(np.random.default_rng(0)).model)
    mcmc = MCMC(
        kernel, num_warmup=1000, num_samples=100_000, thinning=100, num_chains=2,
        chain_method=method, progress_bar=False,
    )  # fmt: skip
    compiling = []

    def listen(event: str, duration: float, **_: object) -> None:
        compiling.append(duration * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    begin = time.perf_counter()
    mcmc.run(jax.random.key(0))
    jax.block_until_ready(mcmc.get_samples())
    whole = time.perf_counter() - begin
    jax.monitoring.unregister_event_duration_listener(listen)
    print(f"{method}: {whole:.1f} s, of which compiling {sum(compiling):.1f} s", flush=True)
    return whole - sum(compiling)


if __name__ == "__main__":
    numpyro.set_host_device_count(2)
    print(f"Compiling aside, {seconds('sequential') / seconds('parallel'):.2f} times as fast")
