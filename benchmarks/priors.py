"""What five priors cost beside one in `fit_priors`, with its defaults and with compiling counted.

Usage: python benchmarks/priors.py
"""

import time

import jax
import numpy as np
import numpyro.distributions as dist
from conflict import cases

from pp_bounded.models import fit_priors


def main() -> None:
    rng = np.random.default_rng(0)
    case = cases(rng)["regression"]
    y = rng.normal(26 + case.x @ [5.9, 0.56], 18)

    def seconds(count: int) -> float:
        priors = {str(n): {"school": dist.Normal(0, 5 + 10 * n)} for n in range(count)}
        start, key = time.process_time(), jax.random.key(0)
        fit_priors(priors, case.wide, case.x, y, model=case.model, key=key, progress_bar=False)
        return time.process_time() - start

    print(f"One prior, as the process's first call: {seconds(1):.1f} CPU s")
    one, five = seconds(1), seconds(5)
    print(f"Then one: {one:.1f} CPU s; five: {five:.1f} CPU s; ratio {five / one:.2f}")


if __name__ == "__main__":
    main()
