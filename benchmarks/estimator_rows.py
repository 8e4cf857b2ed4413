"""How a regression's time and error change with its rows, up to the command's limit.

    python benchmarks/estimator_rows.py

The table is Friedman's first problem, with noise of sd 1. One mode is fitted, since each takes as
long as the others. Compiling is left out, because it would flatter the ratios.
"""

import time

import numpy as np
from sklearn.datasets import make_friedman1

from pp_bounded.models import BoundedRegressor


def main() -> None:
    new_x, new_y = make_friedman1(5000, noise=1, random_state=1)
    last = np.nan
    for rows in (100, 1000, 10_000, 100_000):
        x, y = make_friedman1(rows, noise=1, random_state=0)
        BoundedRegressor(modes=1, num_warmup=1, num_samples=1).fit(x, y)
        start = time.process_time()
        model = BoundedRegressor(modes=1, random_state=0).fit(x, y)
        seconds, mean = time.process_time() - start, model.predict(new_x)
        covered = model.hdr(new_x, 0.9).contains(new_y).values[np.argsort(mean)]
        print(
            f"{rows:>7,} rows: {seconds:5.1f} s; "
            + f"{seconds / last:.1f} times the last; " * (rows > 100),
            f"RMSE {np.sqrt(np.mean((mean - new_y) ** 2)):.3f};",
            f"coverage by fifth {covered.reshape(5, -1).mean(axis=1).round(2)}",
            flush=True,
        )
        last = seconds


if __name__ == "__main__":
    main()
