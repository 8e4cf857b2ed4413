"""The ``pp-bounded`` command."""

import argparse
import sys
from collections.abc import Sequence

from . import _conflict, _demo

_COMMANDS = {
    "demo": (_demo, "sample a Bayesian neural net on handwritten digits, in about a minute"),
    "conflict": (_conflict, "run the study of prior-data conflict and write its report"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand. Faults in the user's input end in one line, not in a traceback."""
    parser = argparse.ArgumentParser(
        prog="pp-bounded", description="Langevin sampling inside a reflecting wall."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    try:
        _COMMANDS[args.command][0].run(args)
    except (OSError, ValueError, MemoryError) as error:
        print(f"pp-bounded {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
