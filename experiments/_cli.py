"""The ``pp-bounded`` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from importlib.metadata import version

# Each module has add_arguments and run. Only the one that is asked for is imported.
_COMMANDS = {
    "demo": (
        "_demo.command",
        "sample a Bayesian net on handwritten digits, in about a minute",
    ),
    "fit": ("_tables.fit", "fit a table, and save the run"),
    "predict": ("_tables.predict", "predict new rows from a saved run, with their uncertainty"),
    "report": ("_tables.report", "write a page of a saved run's diagnostics and calibration"),
    "benchmark": ("_benchmark.command", "run the lbMALA paper's benchmark and write its report"),
    "typicality": ("_typicality.command", "draw the figures that show why a wall helps"),
    "conflict": ("_conflict.command", "run the study of prior-data conflict and write its report"),
}


def parser_for(name: str | None) -> argparse.ArgumentParser:
    """All the commands, but with arguments only for the one of this name."""
    parser = argparse.ArgumentParser(
        prog="pp-bounded", description="Langevin sampling inside a reflecting wall."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('pp-bounded')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for each, (source, summary) in _COMMANDS.items():
        # An abbreviation would stop working when a later release adds an option that shares it.
        command = commands.add_parser(each, help=summary, description=summary, allow_abbrev=False)
        if each == name:
            module = importlib.import_module(f".{source}", __package__)
            module.add_arguments(command)
            command.set_defaults(function=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand. Faults in the user's input end in one line, not in a traceback."""
    words = list(sys.argv[1:] if argv is None else argv)
    args = parser_for(words[0] if words else None).parse_args(words or ["--help"])
    try:
        args.function(args)
    except (OSError, ValueError, MemoryError, FloatingPointError, ImportError) as error:
        print(f"pp-bounded {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
