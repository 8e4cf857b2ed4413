"""``pp-bounded fit``: from a table to a saved run."""

from __future__ import annotations

import argparse
import shlex
import shutil
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pp_bounded.experiments._cluster import add_scheduler_argument, executor_at
from pp_bounded.experiments._options import add_seed

from .options import Reading, add_reading, share, stem

if TYPE_CHECKING:
    from .prepare import Prepared

_SETTINGS = ("modes", "num_warmup", "num_samples", "prior_scale")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "table",
        type=Path,
        help="CSV with any separator, gzipped or not; an .xlsx workbook; or Parquet",
    )
    parser.add_argument("--target", required=True, metavar="COLUMN", help="the column to predict")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="RUN",
        help="the run's folder; an interrupted fit goes on there (default: ./TABLE-run)",
    )
    parser.add_argument(
        "--task", choices=["classification", "regression"], help="(default: told from the target)"
    )
    lists = {
        "--ignore": ("COLUMN", "a column to leave out"),
        "--text": ("COLUMN", "a column to read as categories"),
        "--keep": ("COLUMN", "a column to use, although it seems only to number or name the rows"),
        "--missing": ("VALUE", 'a target that means "not measured", or none if all are real'),
    }
    for option, (what, meaning) in lists.items():
        meaning += "; may be repeated"
        parser.add_argument(option, action="append", default=[], metavar=what, help=meaning)
    parser.add_argument(
        "--held-out",
        type=share,
        default=0.2,
        metavar="SHARE",
        help="of the rows, up to 2,000, kept from the fit to score it (default: %(default)s)",
    )
    parser.add_argument(
        "--group", metavar="COLUMN", help="hold out whole groups: the rows that share a value here"
    )
    parser.add_argument(
        "--time", metavar="COLUMN", help="hold out the latest rows, by these dates or numbers"
    )
    parser.add_argument(
        "--false-alarm",
        type=share,
        default=0.05,
        metavar="SHARE",
        help="of ordinary rows that may be flagged as unlike training (default: %(default)s)",
    )
    add_seed(parser, "the split and the fit")
    add_scheduler_argument(parser)
    parser.add_argument(
        "--no-checkpoint",
        action="store_true",
        help="for workers that do not share RUN's folder; an interrupted fit then starts afresh",
    )
    add_reading(parser)
    group = parser.add_argument_group("the estimator (default: its own settings)")
    group.add_argument("--modes", type=int, help="nets to train and sample around")
    group.add_argument("--num-warmup", type=int, help="transitions before each chain's draws")
    group.add_argument("--num-samples", type=int, help="draws from each chain")
    group.add_argument("--prior-scale", type=float, help="multiplies the prior's sds")


def run(args: argparse.Namespace) -> None:
    if args.num_samples is not None and args.num_samples < 8:
        raise ValueError("--num-samples must be 8 or more, or the chains cannot be judged.")
    # Each import comes as late as it can, so that a fault in the table is found at once.
    from .prepare import Roles, prepare

    roles = Roles(*(getattr(args, name) for name in Roles._fields))
    data = prepare(args.table, roles, Reading.of(args), args.held_out, args.seed)
    rows, columns = len(data.y), len(data.columns)
    print(f"Read {rows:,} rows and {columns:,} columns for a {data.task}.", file=sys.stderr)
    print(*(f"- {note}\n" for note in data.notes), sep="", end="", file=sys.stderr)
    out = args.out or Path(f"{stem(args.table)}-run")
    _fit(args, data, out)
    _print_scores(out)


def _fit(args: argparse.Namespace, data: Prepared, out: Path) -> None:
    from pp_bounded._io.atomic import DamagedFile
    from pp_bounded.experiments._folder import StudyFolder
    from pp_bounded.models import BoundedClassifier, BoundedRegressor, load, save

    from .distance import fit_distance
    from .held_out import score
    from .run import CHECKPOINT, HELD_OUT, MODEL, TABLE, HeldOut, TableModel

    kind = BoundedRegressor if data.task == "regression" else BoundedClassifier
    given = {name: value for name in _SETTINGS if (value := getattr(args, name)) is not None}
    estimator = kind(random_state=args.seed, progress_bar=True, **given)
    estimator._check_settings()
    x, y = data.x[data.training], data.y[data.training]
    distance = fit_distance(x, args.false_alarm, args.seed)

    settings = {n: getattr(args, n) for n in ("held_out", "group", "time", "false_alarm", "seed")}
    settings |= {name: getattr(estimator, name) for name in _SETTINGS}
    with executor_at(args.scheduler) as executor:
        StudyFolder(out, "fit", {"table": data.digest, "target": data.target, **settings})
        is_finished = all((out / name).exists() for name in (MODEL, TABLE, HELD_OUT))
        if not (out / MODEL).exists():
            _sample(estimator, x, y, None if args.no_checkpoint else out / CHECKPOINT, executor)
            save(estimator, out / MODEL)
    try:
        estimator = load(out / MODEL)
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


def _sample(estimator: Any, x: Any, y: Any, checkpoint: Path | None, executor: Any) -> None:
    try:
        # The command itself speaks of all that it warns of, in terms of its own options.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            estimator.fit(x, y, checkpoint=checkpoint, executor=executor)
    except FileNotFoundError as error:
        if executor is None:
            raise
        raise FileNotFoundError(f"{error} Or give --no-checkpoint.") from error


def _print_scores(out: Path) -> None:
    from .held_out import coverage_faults, how_held_out, mixing_fault, scores_table
    from .run import HeldOut, TableModel

    held_out, estimator = HeldOut.read(out), TableModel.read(out).estimator
    print(f"On {held_out.scores.sizes['input']:,} rows, held out {how_held_out(held_out.about)}:")
    for name, value, comparison in scores_table(held_out.scores, held_out.about["false_alarm"]):
        print(f"  {name:<28}{value.replace('±', '+-'):<18}({comparison})")
    for fault in filter(None, [*coverage_faults(held_out.scores), mixing_fault(estimator)]):
        print(fault)
    folder = shlex.quote(str(out))
    print(f"Next: pp-bounded report {folder}, or pp-bounded predict {folder} NEW.csv")
