"""``pp-bounded fit``: from a table to a saved run."""

import argparse
import hashlib
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from pp_bounded.experiments._cluster import add_scheduler_argument, executor_at
from pp_bounded.experiments._options import add_seed

from .options import Habits, add_habits, share

_SETTINGS = ("modes", "num_warmup", "num_samples", "prior_scale")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table", type=Path, help="a CSV file, or one with another separator")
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
    for name, meaning in {"ignore": "to leave out", "text": "to read as categories"}.items():
        parser.add_argument(
            f"--{name}",
            action="append",
            default=[],
            metavar="COLUMN",
            help=f"a column {meaning}; may be repeated",
        )
    parser.add_argument(
        "--held-out",
        type=share,
        default=0.2,
        metavar="SHARE",
        help="of the rows, up to 2,000, kept from the fit to score it (default: %(default)s)",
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
    add_habits(parser)
    group = parser.add_argument_group("the estimator (default: its own settings)")
    group.add_argument("--modes", type=int, help="nets to train and sample around")
    group.add_argument("--num-warmup", type=int, help="transitions before each chain's draws")
    group.add_argument("--num-samples", type=int, help="draws from each chain")
    group.add_argument("--prior-scale", type=float, help="multiplies the prior's sds")


def run(args: argparse.Namespace) -> None:
    if args.num_samples is not None and args.num_samples < 8:
        raise ValueError("--num-samples must be 8 or more, or the chains cannot be judged.")
    # Each import comes as late as it can, so that a fault in the table is found at once.
    from .cells import Cells
    from .columns import encode, learn_columns, read_target
    from .table import read_table

    table = read_table(args.table, [args.target, *args.ignore, *args.text], Habits.of(args))
    place = table.place(args.target)
    ignored, text = ([table.place(name) for name in names] for names in (args.ignore, args.text))
    if place in ignored or set(ignored) & set(text):
        raise ValueError("--ignore names a column that is also given as --target or --text.")
    table, task, y = read_target(table, args.target, args.task, is_text=place in text)
    cells = Cells(table)
    columns = learn_columns(cells, [place, *ignored], text)
    x = encode(cells, columns).x
    print(f"Read {len(x):,} rows and {len(columns):,} columns for a {task}.", file=sys.stderr)
    print(*(f"- {note}\n" for note in table.notes), sep="", end="", file=sys.stderr)
    about = {"table": args.table.name, "target": table.names[place], "task": task}
    _fit(args, x, y, columns, about | {"notes": table.notes})


def _fit(args: argparse.Namespace, x: Any, y: Any, columns: list[Any], about: dict) -> None:
    from pp_bounded.experiments._folder import StudyFolder
    from pp_bounded.models import BoundedClassifier, BoundedRegressor, load, save

    from .distance import fit_distance
    from .held_out import score, scores_table, split_rows
    from .run import CHECKPOINT, MODEL, TABLE, Run

    kind = BoundedRegressor if about["task"] == "regression" else BoundedClassifier
    given = {name: value for name in _SETTINGS if (value := getattr(args, name)) is not None}
    estimator = kind(random_state=args.seed, progress_bar=True, **given)
    estimator._check_settings()
    training, held_out = split_rows(y, about["task"], args.held_out, args.seed)
    distance = fit_distance(x[training], args.false_alarm, args.seed)

    # Of what was read, so that the same table saved in another way counts as the same.
    digest = hashlib.sha256(x.tobytes() + repr((y.tolist(), columns)).encode()).hexdigest()
    settings = {name: getattr(args, name) for name in ("held_out", "false_alarm", "seed")}
    settings |= {name: getattr(estimator, name) for name in _SETTINGS}
    out = args.out or Path(f"{args.table.stem}-run")
    with executor_at(args.scheduler) as executor:
        StudyFolder(out, "fit", {"table": digest, "target": about["target"], **settings})
        if not (out / MODEL).exists():
            checkpoint = None if args.no_checkpoint else out / CHECKPOINT
            try:
                estimator.fit(x[training], y[training], checkpoint=checkpoint, executor=executor)
            except FileNotFoundError as error:
                if executor is None:
                    raise
                raise FileNotFoundError(f"{error} Or give --no-checkpoint.") from error
            save(estimator, out / MODEL)
    if (out / TABLE).exists():
        print(f"{out} holds this fit already.", file=sys.stderr)
    else:
        estimator = load(out / MODEL)
        scores = score(estimator, x[held_out], y[held_out], y[training])
        distances = distance(x[held_out])
        scores["distance"] = ("input", distances)
        scores["flagged"] = ("input", distance.flags(distances))
        conflict = estimator.prior_conflict(x[training], y[training])
        about |= {"training_rows": len(training), "false_alarm": args.false_alarm}
        about |= {"conflict": {"verdict": conflict.verdict, "p_value": conflict.p_value}}
        Run(out, columns, distance, scores, about).write()
    shutil.rmtree(out / CHECKPOINT, ignore_errors=True)

    print(f"On {len(held_out):,} held-out rows:")
    for name, value, comparison in scores_table(Run.read(out).held_out, args.false_alarm):
        print(f"  {name:<28}{value.replace('±', '+-'):<18}({comparison})")
    folder = shlex.quote(str(out))
    print(f"Next: pp-bounded report {folder}, or pp-bounded predict {folder} NEW.csv")
