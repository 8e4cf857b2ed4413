"""The ``pp-bounded`` command and all its options. It imports nothing slow before it has parsed."""

import argparse
import codecs
import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

Parser = argparse.ArgumentParser
TIMES = {
    "benchmark": {
        "quick": "5 minutes",
        "laptop": "30 minutes",
        "full": "12 hours",
        "paper": "weeks",
    },
    "typicality": {"quick": "5 minutes", "full": "90 minutes"},
    "conflict": {"quick": "6 minutes", "full": "30 minutes"},
}
"""Of each study's presets, on one core."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand. Faults in the user's input end in one line, not in a traceback."""
    words = list(sys.argv[1:] if argv is None else argv)
    args = parser().parse_args(words or ["--help"])
    try:
        importlib.import_module(args.module, __package__).run(args)
    except (OSError, ValueError, MemoryError, FloatingPointError, ImportError) as error:
        print(f"pp-bounded {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def parser() -> Parser:
    root = Parser(prog="pp-bounded", description="Langevin sampling inside a reflecting wall.")
    root.add_argument("--version", action="version", version=f"%(prog)s {version('pp-bounded')}")
    commands = root.add_subparsers(dest="command", required=True)

    def command(name: str, module: str, summary: str) -> Parser:
        # An abbreviation would stop working when a later release adds an option that shares it.
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.set_defaults(module=module, scheduler=None)
        return added

    def study(name: str, summary: str) -> Parser:
        added = command(name, f"._{name}.command", summary)
        added.add_argument(
            "--out",
            type=Path,
            default=Path(f"pp-bounded-{name}"),
            metavar="FOLDER",
            help="for the results and report.html; a rerun goes on there (default: %(default)s)",
        )
        times = ", ".join(f"{preset} {time}" for preset, time in TIMES[name].items())
        meaning = f"on one core, roughly: {times} (default: %(default)s)"
        added.add_argument("--preset", choices=list(TIMES[name]), default="quick", help=meaning)
        return added

    demo = command("demo", "._demo", "sample a net on handwritten digits, in about a minute")
    demo.add_argument("--out", type=Path, metavar="FOLDER", help="(default: a new pp-bounded-demo)")
    _add_seed(demo, "the split, the net and the chain")

    _add_fit(command("fit", "._tables.fit", "fit a table, and save the run"))

    predict = command("predict", "._tables.predict", "predict new rows, with their uncertainty")
    _add_run(predict, "./TABLE-predictions.csv")
    predict.add_argument("table", type=Path, help="new rows, with the columns that the run uses")
    _add_share(predict, "--prob", 0.9, "the probability inside each region or label set")
    _add_reading(predict)

    report = command("report", "._tables.report", "write a page of a saved run's diagnostics")
    _add_run(report, "RUN/report.html")

    benchmark = study("benchmark", "run the lbMALA paper's benchmark and write its report")
    benchmark.add_argument(
        "--backbone",
        choices=["cnn", "cnn_clothes", "resnet18"],
        help="run only this net for now (default: all that the preset has)",
    )
    benchmark.add_argument(
        "--search",
        action="store_true",
        help="instead, try the other methods' settings on validation digits, and write search.csv",
    )
    _add_data_dir(benchmark, "mnist/ and fashion-mnist/")
    _add_scheduler(benchmark)

    typicality = study("typicality", "draw the figures that show why a wall helps")
    _add_seed(typicality, "the noise and every fit")
    _add_data_dir(typicality, "mnist/")

    conflict = study("conflict", "run the study of prior-data conflict and write its report")
    _add_seed(conflict, "the data and every fit")
    _add_scheduler(conflict)
    return root


def _add_fit(fit: Parser) -> None:
    fit.add_argument("table", type=Path, help="CSV with any separator, .xlsx or Parquet")
    fit.add_argument("--target", required=True, metavar="COLUMN", help="the column to predict")
    fit.add_argument(
        "--out",
        type=Path,
        metavar="RUN",
        help="the run's folder; an interrupted fit goes on there (default: ./TABLE-run)",
    )
    tasks = ["classification", "regression"]
    fit.add_argument("--task", choices=tasks, help="(default: told from the target)")
    lists = {
        "--ignore": ("COLUMN", "a column to leave out"),
        "--text": ("COLUMN", "a column to read as categories"),
        "--keep": ("COLUMN", "a column to use, although it seems only to number or name the rows"),
        "--missing": ("VALUE", 'a target that means "not measured", or none if all are real'),
    }
    for option, (what, meaning) in lists.items():
        meaning += "; may be repeated"
        fit.add_argument(option, action="append", default=[], metavar=what, help=meaning)
    _add_share(fit, "--held-out", 0.2, "of the rows, up to 2,000, kept from the fit to score it")
    fit.add_argument("--group", metavar="COLUMN", help="hold out whole groups of its values")
    fit.add_argument("--time", metavar="COLUMN", help="hold out the rows that are latest by it")
    _add_share(fit, "--false-alarm", 0.05, "of ordinary rows that may be flagged as strange")
    _add_seed(fit, "the split and the fit")
    _add_scheduler(fit)
    fit.add_argument(
        "--no-checkpoint",
        action="store_true",
        help="for workers that do not share RUN's folder; an interrupted fit then starts afresh",
    )
    _add_reading(fit)
    group = fit.add_argument_group("the estimator (default: its own settings)")
    group.add_argument("--modes", type=int, help="nets to train and sample around")
    group.add_argument("--num-warmup", type=int, help="transitions before each chain's draws")
    group.add_argument("--num-samples", type=int, help="draws from each chain")
    group.add_argument("--prior-scale", type=float, help="multiplies the prior's sds")


def _add_reading(command: Parser) -> None:
    group = command.add_argument_group("how the table is written (default: told from the file)")
    group.add_argument("--encoding", type=_encoding, help="such as cp1251 or mac_roman")
    group.add_argument("--separator", type=_separator, help='one character, or "tab"')
    group.add_argument("--decimal", choices=["point", "comma"])
    group.add_argument("--date-order", choices=["day-first", "month-first", "year-first"])
    meaning = "the latest year that two digits can stand for"
    group.add_argument("--last-year", type=_whole(1800, 2200), metavar="YEAR", help=meaning)
    group.add_argument("--sheet", metavar="NAME", help="of a workbook")


def _add_run(command: Parser, out: str) -> None:
    command.add_argument("run", type=Path, help="the folder that `pp-bounded fit` wrote")
    command.add_argument("--out", type=Path, metavar="FILE", help=f"(default: {out})")
    command.add_argument("--overwrite", action="store_true", help="replace that file if it exists")


def _add_seed(command: Parser, use: str) -> None:
    meaning = f"for {use} (default: %(default)s)"
    command.add_argument("--seed", type=_whole(0, 2**32 - 1), default=0, help=meaning)


def _add_share(command: Parser, option: str, default: float, meaning: str) -> None:
    meaning += " (default: %(default)s)"
    command.add_argument(option, type=share, default=default, metavar="SHARE", help=meaning)


def _add_data_dir(command: Parser, holds: str) -> None:
    meaning = f"holds {holds} (default: $PP_BOUNDED_DATA, or else a download)"
    command.add_argument("--data-dir", type=Path, metavar="FOLDER", help=meaning)


def _add_scheduler(command: Parser) -> None:
    meaning = "run the jobs on a Dask cluster, such as tcp://HOST:8786 (default: in this process)"
    command.add_argument("--scheduler", metavar="ADDRESS", help=meaning)


def _whole(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and low <= int(text) <= high):
            raise argparse.ArgumentTypeError(
                f"give a whole number from {low} to {high}, not {text!r}"
            )
        return int(text)

    return parse


def share(text: str) -> float:
    if not 0 < (value := float(text)) < 1:
        raise argparse.ArgumentTypeError(f"give a number between 0 and 1, not {text}")
    return value


def _encoding(text: str) -> str:
    try:
        "a".encode(text)
    except LookupError:
        raise argparse.ArgumentTypeError(f"Python knows no text encoding {text!r}") from None
    return codecs.lookup(text).name


def _separator(text: str) -> str:
    text = "\t" if text in ("tab", "\\t") else text
    if len(text) != 1 or not text.isascii() or text in '"\r\n':
        raise argparse.ArgumentTypeError(f'give one ASCII character or "tab", not {text!r}')
    return text
