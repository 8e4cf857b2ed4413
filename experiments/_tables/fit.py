"""``pp-bounded fit``: from a table to a saved run."""

import argparse
import shlex
import shutil
import sys
import warnings
from pathlib import Path
from typing import Any

from pp_bounded import models
from pp_bounded._io.atomic import DamagedFile
from pp_bounded._run.checkpoint import saved_settings
from pp_bounded.experiments._cluster import executor_at
from pp_bounded.experiments._study import claim

from .distance import fit_distance
from .files import Reading, stem
from .prepare import Prepared, Roles, prepare
from .run import CHECKPOINT, HELD_OUT, MODEL, TABLE, HeldOut, TableModel

_SETTINGS = ("modes", "num_warmup", "num_samples", "prior_scale")


def run(args: argparse.Namespace) -> None:
    if args.num_samples is not None and args.num_samples < 8:
        raise ValueError("--num-samples must be 8 or more, or the chains cannot be judged.")
    roles = Roles(*(getattr(args, name) for name in Roles._fields))
    out = args.out or Path(f"{stem(args.table)}-run")
    earlier = saved_settings(out / CHECKPOINT).get("earlier_scaling", False)
    data = prepare(args.table, roles, Reading.of(args), args.held_out, args.seed, medians=earlier)
    if earlier:
        data.notes.append("An earlier release began this fit. Its modes and its scaling are kept.")
    rows, columns = len(data.y), len(data.columns)
    print(f"Read {rows:,} rows and {columns:,} column(s) for a {data.task}.", file=sys.stderr)
    print(*(f"- {note}\n" for note in data.notes), sep="", end="", file=sys.stderr)
    _fit(args, data, out)
    folder = shlex.quote(str(out))
    print(f"Next: pp-bounded report {folder}, or pp-bounded predict {folder} NEW.csv")


def _fit(args: argparse.Namespace, data: Prepared, out: Path) -> None:
    # Only now, so that a fault in the table is found before scikit-learn is imported.
    from .held_out import score, summary

    kind = models.BoundedRegressor if data.task == "regression" else models.BoundedClassifier
    given = {name: value for name in _SETTINGS if (value := getattr(args, name)) is not None}
    estimator = kind(random_state=args.seed, progress_bar=True, **given)
    estimator._check_settings()
    x, y = data.x[data.training], data.y[data.training]
    distance = fit_distance(x, args.false_alarm, args.seed)

    settings = {n: getattr(args, n) for n in ("held_out", "group", "time", "false_alarm", "seed")}
    settings |= {name: getattr(estimator, name) for name in _SETTINGS}
    with executor_at(args.scheduler) as executor:
        claim(out, "fit", {"table": data.digest, "target": data.target, **settings})
        is_finished = all((out / name).exists() for name in (MODEL, TABLE, HELD_OUT))
        if not (out / MODEL).exists():
            _sample(estimator, x, y, None if args.no_checkpoint else out / CHECKPOINT, executor)
            models.save(estimator, out / MODEL)
    try:
        estimator = models.load(out / MODEL)
        if is_finished:
            HeldOut.read(out)
    except DamagedFile as error:
        raise DamagedFile(f"{error} Or delete it, and repeat this command.") from None
    if is_finished:
        print(f"{out} holds this fit already.", file=sys.stderr)
    else:
        about = {"target": data.target, "task": data.task, "false_alarm": args.false_alarm}
        scores = score(estimator, data.x[data.held_out], data.y[data.held_out], y)
        scores["distance"] = ("input", distances := distance(data.x[data.held_out]))
        scores["flagged"] = ("input", distance.flags(distances))
        conflict = estimator.prior_conflict(x, y)
        facts = {
            "table": args.table.name,
            "notes": data.notes,
            "training_rows": len(y),
            "group": args.group,
            "time": args.time,
            "conflict": {"verdict": conflict.verdict, "p_value": conflict.p_value},
        }
        HeldOut(scores, about | facts).write(out)
        TableModel(estimator, data.columns, distance, about).write(out)
    shutil.rmtree(out / CHECKPOINT, ignore_errors=True)
    print(summary(HeldOut.read(out), estimator))


def _sample(estimator: Any, x: Any, y: Any, checkpoint: Path | None, executor: Any) -> None:
    try:
        # The command itself speaks of all that it warns of, in terms of its own options.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            estimator.fit(x, y, checkpoint=checkpoint, executor=executor)
    except FileNotFoundError as error:
        if executor is None:
            raise
        raise FileNotFoundError(f"{error} Or give --no-checkpoint.") from error
