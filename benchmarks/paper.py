"""The benchmark's `paper` preset for the CNN, on fewer digits and in one seed.

    python benchmarks/paper.py FOLDER [--workers 8] [--digits 20000] [--strange 2000]

Modes, epochs, draws and chains are the preset's. The workers are processes, which share a GPU if
there is one. The same command goes on after an interruption.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--digits", type=int, default=20_000, help="to train on")
    parser.add_argument("--strange", type=int, default=2000, help="digits in each condition")
    args = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

    from pp_bounded.experiments import _cli, _study
    from pp_bounded.experiments._benchmark.plan import PRESETS

    reduced = replace(
        PRESETS["paper"]["cnn"],
        seeds=1,
        training_images=args.digits,
        detector_images=args.digits // 2,
        test_images=min(5 * args.strange, 10_000),
        strange_images=args.strange,
    )
    spawn = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(args.workers, spawn) if args.workers else nullcontext()
    with (
        patch.dict(PRESETS, paper={"cnn": reduced}),
        patch.object(_study, "executor_at", lambda _: pool),
    ):
        return _cli.main(["benchmark", "--preset", "paper", "--out", args.out])


if __name__ == "__main__":
    raise SystemExit(main())
