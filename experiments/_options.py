"""The options that several commands have, each defined once. It imports nothing slow."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path


def add_seed(parser: argparse.ArgumentParser, use: str) -> None:
    parser.add_argument(
        "--seed", type=whole(0, 2**32 - 1), default=0, help=f"for {use} (default: %(default)s)"
    )


def add_study(parser: argparse.ArgumentParser, name: str, minutes: Mapping[str, float]) -> None:
    """``minutes`` has each preset's time."""
    parser.add_argument(
        "--out",
        type=Path,
        default=Path(f"pp-bounded-{name}"),
        metavar="FOLDER",
        help="where the results and report.html go; a rerun goes on there (default: %(default)s)",
    )
    times = ", ".join(f"{preset} {duration(time)}" for preset, time in minutes.items())
    parser.add_argument(
        "--preset",
        choices=list(minutes),
        default="quick",
        help=f"on one core: {times} (default: %(default)s)",
    )


def add_data_dir(parser: argparse.ArgumentParser, holds: str) -> None:
    parser.add_argument(
        "--data-dir",
        type=Path,
        metavar="FOLDER",
        help=f"holds {holds} (default: $PP_BOUNDED_DATA, or else a download)",
    )


def duration(minutes: float) -> str:
    if minutes < 180:
        return f"about {minutes:.0f} minutes"
    return f"about {minutes / 60:.0f} hours" if minutes < 4320 else f"{minutes / 1440:.0f} days"


def whole(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and low <= int(text) <= high):
            raise argparse.ArgumentTypeError(
                f"give a whole number from {low} to {high}, not {text!r}"
            )
        return int(text)

    return parse
