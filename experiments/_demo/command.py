"""``pp-bounded demo``: its arguments and files. The experiment itself is in ``digits``."""

import argparse
import itertools
import tempfile
from pathlib import Path

from pp_bounded.experiments._options import add_seed

_FOLDER = "pp-bounded-demo"
_DATA, _FIGURE = "digits.nc", "digits.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, metavar="FOLDER", help=f"for the results (default: a new ./{_FOLDER})"
    )
    add_seed(parser, "the split, the net and the chain")


def _folder(out: Path | None) -> Path:
    """A folder that can be written to and holds no earlier results, found before any work."""

    def taken(folder: Path) -> bool:
        return any((folder / name).exists() for name in (_DATA, _FIGURE))

    if out is None:
        names = itertools.chain([_FOLDER], (f"{_FOLDER}-{n}" for n in itertools.count(2)))
        out = next(folder for folder in map(Path, names) if not taken(folder))
    elif taken(out):
        raise FileExistsError(f"{out} holds results already. Move them, or choose another --out.")
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise OSError(f"Cannot write to {out}: {error.strerror}. Choose another --out.") from error
    return out


def run(args: argparse.Namespace) -> None:
    out = _folder(args.out)
    print(
        "Sampling a net on handwritten digits, without and with a wall. This takes about a minute.",
        flush=True,
    )
    # Only now, so that --help and mistakes are answered without waiting for JAX.
    from .digits import BOUNDED, compare, figure, report, split_digits

    digits = split_digits(args.seed)
    comparison = compare(digits.train, digits.test[0], args.seed)
    comparison.runs[BOUNDED].to_netcdf(str(out / _DATA), engine="h5netcdf")
    print(report(digits, comparison))
    figure(digits, comparison).savefig(out / _FIGURE, dpi=110)
    print(f"\nSaved {out / _DATA} and {out / _FIGURE}.")
